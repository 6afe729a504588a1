"""An export: the rows that `--split` and `--where` choose, through a layout's writer."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from cocoshard.base.curation import Condition
from cocoshard.base.errors import DatasetError, StorageError
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import progress
from cocoshard.base.text import listed, shown
from cocoshard.base.values import Record, digest
from cocoshard.curation.conditions import RowFilter
from cocoshard.dataset.integrity import require_whole
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView, covered_rows, source_views
from cocoshard.exporting.destination import Destination
from cocoshard.formats.protocols import LabelFile, Request, Writer
from cocoshard.formats.registry import WRITERS, normaliser_for, source_writer
from cocoshard.formats.sidecars.kept import telltale_paths
from cocoshard.metadata.table_writer import TABLE
from cocoshard.schema.arrays import rows_of
from cocoshard.schema.labels import keypoint_conflicts
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore, clear_partial_files

_MOST_ROWS = 1024


class ChosenRows:
    def __init__(self, dataset: Dataset, split: str | None, where: Sequence[Condition]) -> None:
        self.dataset, self.splits, manifest = dataset, dataset.splits(split), dataset.manifest
        self._filter = RowFilter(where, manifest.features, manifest.origin.table_columns)
        self.columns = self._filter.columns
        self.is_whole, self.is_one_split = split is None and not where, split is not None

    def subject(self) -> object:
        """Differs when other rows are chosen, unless only by naming another split."""
        digests = [shard.digest for shard in self.dataset.manifest.shards]
        return [digests, self._filter.identity(), self.is_one_split]

    def filter(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.filter(self._filter.passes(batch)) if self._filter else batch


def write_export(
    chosen: ChosenRows, layout: str, destination: Destination, with_images: bool, request: Request
) -> dict[str, int]:
    """Gives the number of rows from each split."""
    dataset, store = chosen.dataset, destination.store
    if subclass := dataset.manifest.origin.subclass:
        subclass.require_unedited(dataset.store.url)
        if added := [c for c in subclass.added_columns if c in dataset.manifest.features]:
            request.note(f"The export leaves out what {subclass.name} added: {listed(added)}.")
    if layout != "source":
        destination.require_no_source(telltale_paths(dataset.tables()))
        for label, first, other in keypoint_conflicts(dataset.tables()):
            request.note(
                f"{shown(label)} has other keypoints in {other} than in {first}, and the export "
                "names the first's for all. Export one source at a time, with --where."
            )
    clear_partial_files(store)
    try:
        with explained("write in", store.url), store.workspace("") as folder:
            parts = list(_open_parts(chosen, layout, folder, destination, request))
            destination.require_free(path for part in parts for path in part.paths())
            rows: Counter[str] = Counter()
            # An earlier export's images stay only if their bytes are right.
            needs_images = with_images or destination.has_images()
            for split, batch in _batches(chosen, _columns(chosen, layout, request, needs_images)):
                with gc_paused():
                    files = [file for part in parts for file in part.add(batch, split)]
                rows += {split: batch.num_rows}
                destination.write_all(f for f in files if with_images or type(f) is LabelFile)
                if needs_images and not with_images:
                    destination.keep_all(f for f in files if type(f) is not LabelFile)
            if not rows:
                raise DatasetError(
                    f"No row of {dataset.store.url} has the values that --where names."
                )
            destination.put_all(dict(file for part in parts for file in part.finish()))
            destination.remove_earlier(
                digest([layout, chosen.subject()]), chosen.is_one_split, request.note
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
            for file in self.writer.add(self.to_image(row, split)):
                path, data = self.folder + file[0], file[1]
                yield LabelFile(path, data) if type(file) is LabelFile else (path, data)

    def finish(self) -> Iterator[tuple[str, str]]:
        return ((self.folder + path, local) for path, local in self.writer.finish().items())


def _open_parts(
    chosen: ChosenRows, layout: str, workspace: str, destination: Destination, request: Request
) -> Iterator[_Part]:
    dataset, note = chosen.dataset, request.note
    if layout != "source":
        normaliser = normaliser_for(layout, dataset, chosen.splits)
        to_image = normaliser.name if WRITERS[layout].columns else normaliser.normalise
        yield _Part(dataset, to_image, WRITERS[layout].writer(normaliser, workspace, request))
        return
    views: dict[str, Dataset] = {f"{name}/": view for name, view in source_views(dataset).items()}
    for number, (folder, own) in enumerate((views or {"": dataset}).items()):
        os.mkdir(local := os.path.join(workspace, str(number)))
        curation = own.manifest.origin.curation
        is_edited = any(step.edits_rows for step in curation)
        writer = source_writer(own, local, chosen.is_whole and not curation, note, is_edited)
        yield _Part(own, destination.with_safe_names(own.restorer(), folder), writer, folder)
    if covered := covered_rows(dataset):
        counts = listed(f"{count:,} of {name}" for name, count in covered.items())
        note(f"Images that a later source has too are only in that one's folder: {counts}.")


def _columns(
    chosen: ChosenRows, layout: str, request: Request, needs_images: bool
) -> list[str] | None:
    """None for all."""
    if layout == "source" or not (columns := WRITERS[layout].columns):
        return None
    features = chosen.dataset.manifest.features
    own = [name for name in columns(request.task) if name.partition(".")[0] in features]
    image = "image" if needs_images else "image.path"
    return list(dict.fromkeys([image, "width", "height", *own, *chosen.columns]))


def _batches(chosen: ChosenRows, columns: list[str] | None) -> Iterator[tuple[str, pa.RecordBatch]]:
    dataset, shards = chosen.dataset, list(chain.from_iterable(chosen.splits.values()))
    with progress("Exporting", sum(shard.rows for shard in shards)) as advance:
        for shard in shards:
            # Elsewhere this would double the download, or read the images that are not wanted.
            if isinstance(dataset.store, LocalStore) and "image.path" not in (columns or ()):
                require_whole(dataset.store, shard.files[dataset.manifest.main_format])
            for batch in dataset.batches(shard, columns):
                # A batch with no images has many rows, which are far larger as Python values.
                for start in range(0, batch.num_rows, _MOST_ROWS):
                    yield shard.split, chosen.filter(batch.slice(start, _MOST_ROWS))
                advance(batch.num_rows)
