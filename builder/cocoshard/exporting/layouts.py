"""What an export's layouts have in common, and the one that gives back the source."""

from collections.abc import Iterator
from typing import Protocol

from cocoshard.base.values import Record
from cocoshard.exporting.coco_files import CocoFiles
from cocoshard.exporting.table_file import TableFile, table_row
from cocoshard.output.reading import Dataset


class Layout(Protocol):
    def paths(self) -> list[str]:
        """The JSON files that it may write."""

    def add(
        self, row: Record, split: str, files: CocoFiles, table: TableFile
    ) -> Iterator[tuple[str, bytes]]:
        """Add a row's records, and yield its picture and mask with their paths."""

    def tables(self, files: CocoFiles) -> dict[str, Record]:
        """The JSON files to write, once all rows are in."""


class SourceLayout:
    def __init__(self, dataset: Dataset, is_whole: bool) -> None:
        self._origin, self._restorer = dataset.manifest.origin, dataset.restorer()
        self._tables: dict[str, Record] = dataset.tables()
        # A whole export also has the files none of whose images could be used.
        self._splits = {file.split for file in self._origin.files} if is_whole else set()

    def paths(self) -> list[str]:
        return list(self._tables)

    def add(
        self, row: Record, split: str, files: CocoFiles, table: TableFile
    ) -> Iterator[tuple[str, bytes]]:
        restored = self._restorer.restore(row, split)
        self._splits.add(restored.source_split)
        for path, record in restored.images.items():
            files.add(path, "images", [record])
        for path, records in restored.annotations.items():
            files.add(path, "annotations", records)
        if self._origin.table_key and (values := table_row(self._origin, row, restored.extra)):
            table.add(values, self._origin.table_key, restored.source_split)
        yield row["image"]["path"], restored.picture()
        if mask := row.get("panoptic_mask"):
            yield mask["path"], mask["bytes"]

    def tables(self, files: CocoFiles) -> dict[str, Record]:
        return {f.path: self._tables[f.path] for f in self._origin.files if f.split in self._splits}
