"""An export: the rows that `--split` and `--where` choose, through a layout's writer."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from cocoshard.base.errors import DatasetError, StorageError, UsageError
from cocoshard.base.problems import Note
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import progress
from cocoshard.base.text import listed, shown
from cocoshard.base.values import Record, digest
from cocoshard.dataset.integrity import require_whole
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView, covered_rows, source_views
from cocoshard.exporting.destination import Destination
from cocoshard.formats.coco.writers import SourceWriter
from cocoshard.formats.protocols import Writer
from cocoshard.formats.registry import WRITERS, normaliser_for
from cocoshard.metadata.table_writer import TABLE
from cocoshard.schema.arrays import rows_of
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore, clear_partial_files

Where: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None


class ChosenRows:
    """A row passes if, for every column named, it has one of the values named."""

    def __init__(self, dataset: Dataset, split: str | None, where: Where) -> None:
        self.dataset, self.splits = dataset, dataset.splits(split)
        schema, renamed = dataset.schema(), dataset.manifest.origin.table_columns
        kinds = {field.name: field.type for field in schema if not pa.types.is_nested(field.type)}
        self._wanted: dict[str, set[Any]] = defaultdict(set)
        for column, value in _conditions(where):
            name = column if column in kinds else renamed.get(column)
            if name is None or name not in kinds:
                raise DatasetError(
                    f"--where: there is no column {shown(column)} of plain values. "
                    f"The columns are: {listed(map(shown, kinds), 40)}."
                )
            self._wanted[name].add(_typed(value, kinds[name], column))
        self.is_whole, self.is_one_split = split is None and not self._wanted, split is not None

    def subject(self) -> object:
        """Differs when other rows are chosen, unless only by naming another split."""
        conditions = {name: sorted(map(repr, values)) for name, values in self._wanted.items()}
        return [[s.digest for s in self.dataset.manifest.shards], conditions, self.is_one_split]

    def filter(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, values in self._wanted.items():
            passes = [value in values for value in batch.column(name).to_pylist()]
            batch = batch.filter(pa.array(passes, pa.bool_()))
        return batch


def _conditions(where: Where) -> list[tuple[str, Any]]:
    if isinstance(where, Mapping):
        several = (list, tuple, set, frozenset)
        return [
            (c, v) for c, vs in where.items() for v in (vs if isinstance(vs, several) else [vs])
        ]
    conditions = [where] if isinstance(where, str) else list(where or ())
    for condition in conditions:
        if "=" not in condition:
            raise UsageError(
                f"--where {shown(condition)}: write it as COLUMN=VALUE, such as country=KE."
            )
    return [(column.strip(), value) for column, _, value in (c.partition("=") for c in conditions)]


def _typed(value: Any, kind: pa.DataType, column: str) -> Any:
    if value is None or value == "":
        return None
    if kind == pa.string():
        return str(value)
    with suppress(KeyError, ValueError):
        if kind == pa.bool_():
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        return int(value) if str(value).lstrip("-").isdigit() else float(value)
    raise UsageError(
        f"--where: the column {shown(column)} holds {kind}, and {shown(value)} is not one."
    )


def write_export(
    chosen: ChosenRows, layout: str, destination: Destination, with_images: bool, note: Note
) -> dict[str, int]:
    """Gives the number of rows from each split."""
    dataset, store = chosen.dataset, destination.store
    if subclass := dataset.manifest.origin.subclass:
        subclass.require_unedited(dataset.store.url)
        if added := [c for c in subclass.added_columns if c in dataset.manifest.features]:
            note(f"The export leaves out what {subclass.name} added: {listed(added)}.")
    if layout != "source":
        destination.require_no_source(file.path for file in dataset.manifest.origin.files)
    clear_partial_files(store)
    try:
        with explained("write in", store.url), store.workspace("") as folder:
            parts = list(_open_parts(chosen, layout, folder, destination, note))
            destination.require_free(path for part in parts for path in part.paths())
            rows: Counter[str] = Counter()
            for split, batch in _batches(chosen):
                with gc_paused():
                    files = [file for part in parts for file in part.add(batch, split)]
                rows += {split: batch.num_rows}
                (destination.write_all if with_images else destination.keep_all)(files)
            if not rows:
                raise DatasetError(
                    f"No row of {dataset.store.url} has the values that --where names."
                )
            destination.put_all(dict(file for part in parts for file in part.finish()))
            destination.remove_earlier(
                digest([layout, chosen.subject()]), chosen.is_one_split, note
            )
    except BaseException:
        with suppress(StorageError):
            destination.save_receipt()
        raise
    return dict(rows)


class _Part(NamedTuple):
    """One writer, and the folder of the export that it fills."""

    dataset: Dataset
    to_image: Callable[[Record, str], Any]
    writer: Writer[Any]
    folder: str = ""

    def paths(self) -> list[str]:
        has_table = bool(self.dataset.manifest.origin.table_key)
        return [self.folder + path for path in [*self.writer.paths(), *[TABLE] * has_table]]

    def add(self, batch: pa.RecordBatch, split: str) -> Iterator[tuple[str, bytes]]:
        own = self.dataset.own_rows(batch) if isinstance(self.dataset, SourceView) else batch
        for row in rows_of(own):
            for path, data in self.writer.add(self.to_image(row, split)):
                yield self.folder + path, data

    def finish(self) -> Iterator[tuple[str, str]]:
        return ((self.folder + path, local) for path, local in self.writer.finish().items())


def _open_parts(
    chosen: ChosenRows, layout: str, workspace: str, destination: Destination, note: Note
) -> Iterator[_Part]:
    dataset = chosen.dataset
    if layout != "source":
        normaliser = normaliser_for(layout, dataset, chosen.splits)
        yield _Part(dataset, normaliser.normalise, WRITERS[layout].writer(normaliser, workspace))
        return
    views: dict[str, Dataset] = {f"{name}/": view for name, view in source_views(dataset).items()}
    for number, (folder, own) in enumerate((views or {"": dataset}).items()):
        os.mkdir(local := os.path.join(workspace, str(number)))
        writer = SourceWriter(own, local, chosen.is_whole)
        yield _Part(own, destination.with_safe_names(own.restorer(), folder), writer, folder)
    if covered := covered_rows(dataset):
        counts = listed(f"{count:,} of {name}" for name, count in covered.items())
        note(f"Images that a later source has too are only in that one's folder: {counts}.")


def _batches(chosen: ChosenRows) -> Iterator[tuple[str, pa.RecordBatch]]:
    dataset, shards = chosen.dataset, list(chain.from_iterable(chosen.splits.values()))
    with progress("Exporting", sum(shard.rows for shard in shards)) as advance:
        for shard in shards:
            if isinstance(dataset.store, LocalStore):  # Elsewhere this would double the download.
                require_whole(dataset.store, shard.files[dataset.manifest.main_format])
            for batch in dataset.batches(shard):
                yield shard.split, chosen.filter(batch)
                advance(batch.num_rows)
