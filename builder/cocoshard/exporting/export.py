"""An export: the rows that `--split` and `--where` choose, through a layout's writers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import pyarrow as pa

from cocoshard.base.errors import DatasetError, StorageError
from cocoshard.base.options import Condition, Layout, choices_of
from cocoshard.base.problems import Note
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import progress
from cocoshard.base.text import listed, shown
from cocoshard.base.values import digest
from cocoshard.dataset.features import IMAGE_COLUMNS
from cocoshard.dataset.integrity import require_whole
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView
from cocoshard.exporting.coco import CocoWriter
from cocoshard.exporting.destination import Destination
from cocoshard.exporting.sharing import FileBytes, is_heavy, portable, shared_out, slices
from cocoshard.exporting.source import source_writers
from cocoshard.exporting.writer import TABLE, EncodedRows, Encoder, ImageFile, Writer
from cocoshard.exporting.yolo import YoloWriter
from cocoshard.rows.labels import keypoint_conflicts
from cocoshard.rules.conditions import RowFilter
from cocoshard.sources.labels import telltale_paths
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore, clear_partial_files

LAYOUTS = choices_of(Layout)


@dataclass
class Export:
    """One export of a dataset. After `run`, `rows` and `counts` say what it wrote."""

    dataset: Dataset
    destination: Destination
    layout: str
    task: str
    split: str | None
    where: Sequence[Condition]
    with_images: bool
    note: Note

    def __post_init__(self) -> None:
        manifest = self.dataset.manifest
        self._splits = self.dataset.splits(self.split)
        self._filter = RowFilter(self.where, manifest.features, manifest.origin.table_columns)
        # An earlier export's images may stay only if their bytes are right.
        self._needs_images = self.with_images or self.destination.has_images()
        self.rows: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()

    def run(self) -> None:
        destination, store = self.destination, self.destination.store
        self._check_dataset()
        clear_partial_files(store)
        try:
            with explained("write in", store.url), store.workspace("") as workspace:
                writers = self._writers(workspace)
                destination.require_free(_final_paths(writers))
                self._write_rows(writers)
                self._write_final_files(writers)
                destination.remove_earlier(self._subject(), self.split is not None, self.note)
            if self.layout == "roboflow":
                self._note_missing_folders()
        except BaseException:
            with suppress(StorageError):
                destination.save_receipt()
            raise

    def _writers(self, workspace: str) -> list[Writer]:
        dataset, note = self.dataset, self.note
        if self.layout == "source":
            has_all_rows = self.split is None and not self.where
            return list(source_writers(dataset, self.destination, workspace, has_all_rows, note))
        if self.layout == "yolo":
            earlier = self.destination.staying(self._subject(), self.split is not None)
            return [YoloWriter(dataset, workspace, earlier, self.task, note)]
        return [CocoWriter(dataset, workspace, self._splits, self.layout)]

    def _check_dataset(self) -> None:
        """Refuse a dataset that cannot be exported here, and note what the export will lose."""
        dataset = self.dataset
        if subclass := dataset.manifest.origin.subclass:
            subclass.require_unedited(dataset.store.url)
            if added := [c for c in subclass.added_columns if c in dataset.manifest.features]:
                self.note(f"The export leaves out what {subclass.name} added: {listed(added)}.")
        if self.layout != "source":
            self.destination.require_no_source(telltale_paths(dataset.tables()))
            for label, first, other in keypoint_conflicts(dataset.tables()):
                self.note(
                    f"{shown(label)} has other keypoints in {other} than in {first}, and the "
                    "export names the first's for all. Export one source at a time, with --where."
                )

    def _note_missing_folders(self) -> None:
        paths = (f"{folder}/_annotations.coco.json" for folder in ("train", "valid", "test"))
        if missing := [path for path in paths if not self.destination.store.stat(path)]:
            self.note(
                f"The export has no {listed(missing)}, which trainers such as rfdetr open. "
                "`cocoshard curate --split-ratios` divides a dataset."
            )

    def _subject(self) -> str:
        """Digest what is exported, but for the split's name, so that splits can add up."""
        shards = [shard.digest for shard in self.dataset.manifest.shards]
        return digest([self.layout, [shards, self._filter.identity(), self.split is not None]])

    def _write_rows(self, writers: Sequence[Writer]) -> None:
        dataset = self.dataset
        reads_images = self._needs_images or any(own.labels_hold_images() for own in writers)
        columns = self._columns(writers[0], reads_images)
        shards = [shard for shards in self._splits.values() for shard in shards]

        def tasks() -> Iterator[tuple[_Task, tuple[Writer, FileBytes]]]:
            for shard in shards:
                # Elsewhere this would double the download, or read images that are not wanted.
                if isinstance(dataset.store, LocalStore) and reads_images:
                    require_whole(dataset.store, shard.files[dataset.manifest.main_format])
                for read in slices(dataset.batches(shard, columns)):
                    batch = read
                    if self._filter:
                        batch = read.filter(self._filter.passes(read, [shard.split] * len(read)))
                    if len(batch):
                        self.rows[shard.split] += len(batch)
                    for writer in writers:
                        if len(own := _own_rows(writer.dataset, batch)):
                            task = writer.encoder(own, shard.split), portable(own)
                            yield task, (writer, FileBytes(own))
                    advance(len(read))

        with (
            progress("Exporting", sum(shard.rows for shard in shards)) as advance,
            closing(shared_out(_encode, tasks(), is_heavy(shards, reads_images))) as results,
        ):
            for encoded, (writer, contents) in results:
                writer.collect(encoded)
                self._write_row_files(writer, encoded, contents)
        if not self.rows:
            raise DatasetError(f"No row of {dataset.store.url} has the values that --where names.")

    def _columns(self, writer: Writer, reads_images: bool) -> list[str] | None:
        """List the columns to read, or give None for all of them."""
        names = writer.columns and list(dict.fromkeys([*writer.columns, *self._filter.columns]))
        if reads_images:
            return names
        names = names or list(self.dataset.manifest.features)
        return [f"{name}.path" if name in IMAGE_COLUMNS else name for name in names]

    def _write_row_files(self, writer: Writer, encoded: EncodedRows, contents: FileBytes) -> None:
        written, kept = [], []
        for file in encoded.files:
            if not isinstance(file, ImageFile):
                written.append(file)
            elif self.with_images or file.label:
                written.append(writer.convert(file, contents.of(file.column, file.row)))
            elif self._needs_images:
                kept.append(writer.convert(file, contents.of(file.column, file.row)))
        self.destination.write_all((writer.folder + path, data) for path, data in written)
        self.destination.keep_all((writer.folder + path, data) for path, data in kept)

    def _write_final_files(self, writers: Iterable[Writer]) -> None:
        local_paths = {}
        for writer in writers:
            for path, pieces in writer.final_files().items():
                local_paths[writer.folder + path] = local = writer.scratch_file()
                with open(local, "wb") as file:
                    file.writelines(pieces)
            self.counts.update(+writer.counts)
        self.destination.put_all(local_paths)


_Task = tuple[Encoder, pa.RecordBatch]


@gc_paused()
def _encode(task: _Task) -> EncodedRows:
    encoder, batch = task
    return encoder(batch)


def _own_rows(dataset: Dataset, batch: pa.RecordBatch) -> pa.RecordBatch:
    return dataset.own_rows(batch) if isinstance(dataset, SourceView) else batch


def _final_paths(writers: Iterable[Writer]) -> Iterator[str]:
    for writer in writers:
        yield from (writer.folder + path for path in writer.final_paths())
        if writer.dataset.manifest.origin.table_key:
            yield writer.folder + TABLE
