"""A source kept open for `CocoBuilder`, and its rows as Python examples."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cocoshard.base.errors import CocoshardError
from cocoshard.base.options import PathLike, SourceOptions, SplitOptions, StorageOptions
from cocoshard.base.problems import Problem, require_none, summarize
from cocoshard.base.values import Record, digest
from cocoshard.base.version import VERSION
from cocoshard.commands.hub_build import build_on_hub
from cocoshard.join.batches import Conversion, conversions, to_batches
from cocoshard.join.rows import Rows
from cocoshard.join.source import Source, read_source
from cocoshard.join.splits import divide
from cocoshard.output.features import IMAGE_COLUMNS, features_of
from cocoshard.output.manifest import Manifest
from cocoshard.shards.pipeline import Settings, run_build
from cocoshard.source.listing import Listing, list_source
from cocoshard.storage.local import LocalStore
from cocoshard.storage.places import is_hub_url, open_store
from cocoshard.storage.sharing import copyable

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
        self._strict, self.storage = strict, copyable(storage)
        self._parsed: Source | None = None
        self.fingerprint = ""
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        # The builder is pickled to each worker, which needs only its pieces.
        return {**self.__dict__, "_parsed": None}

    def _list(self) -> Listing:
        return list_source(self._location, self._options, self.storage)

    def _read(self, listing: Listing) -> Source:
        fingerprint = digest([VERSION, listing.fingerprint(), repr(self._splitting), self._strict])
        if self._parsed is None or fingerprint != self.fingerprint:
            self._parsed, self.fingerprint = read_source(listing), fingerprint
        return self._parsed

    def refresh(self) -> Source:
        return self._read(self._list())

    @property
    def _source(self) -> Source:
        return self._parsed or self.refresh()

    def is_local(self) -> bool:
        volumes = {entry.volume for entry in self._source.rows.pictures}
        return all(isinstance(volume.store, LocalStore) for volume in volumes)

    def features(self) -> Record:
        return features_of(self._source.schema.arrow_schema(), self._source.class_names)

    def rows_per_batch(self) -> int:
        """The parent's writer counts rows and not bytes."""
        return int(np.clip(_WRITER_BYTES // self._source.rows.picture_bytes().max(), 1, 1000))

    def pieces(self) -> dict[str, list[Piece]]:
        source = self._source
        problems = list(source.problems)
        splits = divide(source, self._splitting, {}, problems.append).rows
        _announce(problems, self._strict)
        how = conversions(source, splits, source.class_names, self._options.exif)
        pieces: dict[str, list[Piece]] = {}
        for split, positions in splits.items():
            step = -(-len(positions) // _PIECES)
            pieces[split] = [
                Piece(
                    start,
                    source.rows.take(positions[start : start + step]),
                    how[split],
                    self._strict,
                )
                for start in range(0, len(positions), step)
            ]
        return pieces

    def build(self, output: PathLike, storage: StorageOptions, settings: Settings) -> Manifest:
        settings = replace(settings, splitting=self._splitting, strict=self._strict)
        if is_hub_url(output):
            _, outcome = build_on_hub(self._list, output, storage, settings, self._read)
        else:
            outcome = run_build(self._list, open_store(output, storage), settings, self._read)
        _announce(outcome.problems, self._strict)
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


def _announce(problems: list[Problem], strict: bool) -> None:
    if strict:
        require_none(problems)
    if problems:
        _logger.warning("cocoshard found problems in the source:\n%s", summarize(problems))
