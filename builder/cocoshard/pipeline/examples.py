"""A source kept open for `CocoBuilder`, and its rows as Python examples."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cocoshard.base.errors import CocoshardError
from cocoshard.base.options import PathLike, SourceOptions, SplitOptions, StorageOptions
from cocoshard.base.problems import Problem, require_none, summarize
from cocoshard.base.values import Record, digest
from cocoshard.base.version import VERSION
from cocoshard.dataset.features import IMAGE_COLUMNS
from cocoshard.dataset.manifest import Manifest
from cocoshard.files.listing import Listing, list_source
from cocoshard.files.tree import are_local
from cocoshard.join.rows import Rows
from cocoshard.join.source import Source, read_source
from cocoshard.pipeline.batches import Conversion, to_batches
from cocoshard.pipeline.building import run_build
from cocoshard.pipeline.prepare import Prepared, prepare
from cocoshard.pipeline.updating import BuildSettings
from cocoshard.storage.locations import copyable

_logger = logging.getLogger("cocoshard")
# Enough for `num_proc` and a DataLoader's workers to share.
_PIECES = 32
_WRITER_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Piece:
    """Some rows of a split, from the one at `start`."""

    start: int
    rows: Rows
    conversion: Conversion
    strict: bool


class LiveSource:
    """Parses the source again only when its listing has changed."""

    def __init__(
        self,
        location: PathLike,
        options: SourceOptions,
        splitting: SplitOptions,
        strict: bool,
        storage: StorageOptions,
    ) -> None:
        self._location, self._options, self._splitting = location, options, splitting
        self._notes: list[str] = []
        self._strict, self.storage = strict, copyable(storage)
        self._parsed: Source | None = None
        self._planned: Prepared | None = None
        self.fingerprint = ""
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        # The builder is pickled to each worker, which needs only its pieces.
        return {**self.__dict__, "_parsed": None, "_planned": None}

    def _list(self) -> Listing:
        return list_source(self._location, self._options, self.storage)

    def _read(self, listing: Listing) -> Source:
        fingerprint = digest([VERSION, listing.fingerprint(), repr(self._splitting), self._strict])
        self._notes, known = listing.notes, listing.known_splits
        files = self._parsed.files if self._parsed else ()
        if any(known.get(file.path, file.split) != file.split for file in files):
            return read_source(listing)  # The output has settled a split that was in doubt.
        if self._parsed is None or fingerprint != self.fingerprint:
            self._parsed, self._planned = read_source(listing), None
            self.fingerprint = fingerprint
        return self._parsed

    def refresh(self) -> Prepared:
        listing = self._list()
        source = self._read(listing)
        self._planned = self._planned or prepare(listing, self._splitting, read=lambda _: source)
        return self._planned

    @property
    def prepared(self) -> Prepared:
        return self._planned or self.refresh()

    def is_local(self) -> bool:
        return are_local(self.prepared.source.rows.image_files)

    def rows_per_batch(self) -> int:
        """The parent's writer counts rows and not bytes."""
        return int(np.clip(_WRITER_BYTES // self.prepared.source.rows.image_bytes().max(), 1, 1000))

    def pieces(self) -> dict[str, list[Piece]]:
        prepared, rows = self.prepared, self.prepared.source.rows
        _announce(prepared.problems, self._strict, [*self._notes, *prepared.notes])
        pieces: dict[str, list[Piece]] = {}
        for split, positions in prepared.splits.items():
            step, conversion = -(-len(positions) // _PIECES), prepared.conversion(split)
            pieces[split] = [
                Piece(start, rows.take(positions[start : start + step]), conversion, self._strict)
                for start in range(0, len(positions), step)
            ]
        return pieces

    def build(self, output: PathLike, storage: StorageOptions, settings: BuildSettings) -> Manifest:
        settings = replace(settings, splitting=self._splitting, strict=self._strict)
        outcome = run_build(self._list, output, storage, settings, self._read)
        _announce(outcome.problems, self._strict, outcome.notes)
        return outcome.manifest


def examples(piece: Piece) -> Iterator[tuple[str, Record]]:
    problems: list[Problem] = []
    number = piece.start
    for batch in to_batches(piece.rows, piece.conversion, problems.append):
        if piece.strict:
            require_none(problems)
        for row in batch.to_pylist():
            for image in filter(None, map(row.get, IMAGE_COLUMNS)):
                # `datasets` drops the bytes when their path happens to exist.
                if os.path.isfile(image["path"]):
                    image["path"] = None
            yield str(number), row
            number += 1
    _announce(problems, piece.strict)


@contextmanager
def own_errors() -> Iterator[None]:
    """`datasets` wraps whatever a generator raises in an error that says nothing."""
    try:
        yield
    except Exception as error:
        if isinstance(error.__cause__, CocoshardError):
            raise error.__cause__ from None
        raise


def _announce(problems: Sequence[Problem], strict: bool, notes: Iterable[str] = ()) -> None:
    if strict:
        require_none(problems)
    if problems:
        _logger.warning("cocoshard found problems in the source:\n%s", summarize(problems))
    for note in notes:
        _logger.warning("cocoshard: %s", note)
