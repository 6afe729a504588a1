"""Giving back a source that has a label file for each image."""

from collections.abc import Iterator
from dataclasses import replace

from cocoshard.base.problems import Note
from cocoshard.base.text import listed
from cocoshard.base.values import Record, without
from cocoshard.dataset.opening import Dataset
from cocoshard.formats.coco.writers import SourceWriter, Spools
from cocoshard.formats.protocols import LabelFile
from cocoshard.formats.sidecars.kept import KEPT, kept_bytes, kept_files, source_format
from cocoshard.metadata.table_writer import table_row
from cocoshard.schema.label_file import LABEL_FILE
from cocoshard.schema.restore import Restored


def label_of(image: Restored) -> Record:
    """Empty for an image that had no label file."""
    records = (record for records in image.images.values() for record in records)
    return next((r[LABEL_FILE] for r in records if "path" in r.get(LABEL_FILE, ())), {})


class KeptWriter:
    def __init__(self, dataset: Dataset, folder: str, is_whole: bool, note: Note) -> None:
        self._origin, self._folder, self._spools = dataset.manifest.origin, folder, Spools(folder)
        tables = dataset.tables()
        self._files = kept_files(tables, "shared")
        if is_whole:
            self._files += kept_files(tables, "unused")
        elif self._files:
            names = listed((file["path"] for file in self._files), 3)
            note(f"As the source had them, {names} may name images that this export leaves out.")

    def paths(self) -> list[str]:
        return [file["path"] for file in self._files]

    def add(self, image: Restored) -> Iterator[tuple[str, bytes]]:
        row, key, label = image.row, self._origin.table_key, label_of(image)
        if key and (values := table_row(self._origin, row, image.extra)):
            self._spools.table.add(values, key, image.source_split)
        if label:
            copy = image.image_file() if "image_at" in label else b""
            yield LabelFile(label["path"], kept_bytes(label, copy))
        if not label.get("holds_image"):
            yield row["image"]["path"], image.image_file()

    def finish(self) -> dict[str, str]:
        local_paths = self._spools.finish({})
        for number, kept in enumerate(self._files):
            local_paths[kept["path"]] = f"{self._folder}/kept-{number}"
            with open(local_paths[kept["path"]], "wb") as file:
                file.write(kept_bytes(kept))
        return local_paths


class CuratedWriter(SourceWriter):
    """The kept label files are stale once rows are edited, so the records are written as COCO."""

    def __init__(self, dataset: Dataset, folder: str, is_whole: bool, note: Note) -> None:
        super().__init__(dataset, folder, is_whole)
        note(
            f"The source's {source_format(self._tables)} files do not show the curation, so its "
            "records were written as COCO. --layout yolo writes them as YOLO."
        )
        self._tables = {path: without(table, [KEPT]) for path, table in self._tables.items()}
        self._paths = {f.path: f"annotations/instances_{f.split}.json" for f in self._origin.files}

    def paths(self) -> list[str]:
        return list(self._paths.values())

    def finish(self) -> dict[str, str]:
        return {self._paths.get(path, path): local for path, local in super().finish().items()}

    def add(self, image: Restored) -> Iterator[tuple[str, bytes]]:
        row = image.row
        own = {"file_name": row["image"]["path"], "width": row["width"], "height": row["height"]}
        images = {
            path: [without(record, [LABEL_FILE]) | own for record in records]
            for path, records in image.images.items()
        }
        # With the embedded copy, whose orientation agrees with that size.
        for path, _ in super().add(replace(image, images=images)):
            yield path, row["image"]["bytes"]
