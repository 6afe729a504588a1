"""The layout `source`: the files that a dataset was built from, at their own paths."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from cocoshard.base.options import Curation
from cocoshard.base.problems import Note
from cocoshard.base.text import listed
from cocoshard.base.values import Record, without
from cocoshard.dataset.features import IMAGE_COLUMNS
from cocoshard.dataset.manifest import Origin
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView, covered_rows, source_views
from cocoshard.exporting.coco import CocoWriter
from cocoshard.exporting.destination import Destination
from cocoshard.exporting.writer import (
    EncodedRows,
    Encoder,
    FinalFiles,
    ImageFile,
    Writer,
    table_row,
)
from cocoshard.rows.arrays import to_values
from cocoshard.rows.claims import CAPTIONS, OBJECTS, SEGMENTS
from cocoshard.rows.columns import LABEL_FILE
from cocoshard.rows.restore import Restored, Restorer, source_image
from cocoshard.sources.labels import KEPT, kept_bytes, kept_files, kept_masks, source_format

# Adds one restored row, whose position in the batch comes first.
_AddRow = Callable[[int, Restored, EncodedRows], None]


def source_writers(
    dataset: Dataset, destination: Destination, workspace: str, has_all_rows: bool, note: Note
) -> Iterator[Writer]:
    """Yield a writer for each of the dataset's sources. Of several, each gets a folder."""
    views: dict[str, Dataset] = {f"{name}/": view for name, view in source_views(dataset).items()}
    for folder, own in (views or {"": dataset}).items():
        curation = own.manifest.origin.curation
        steps = {*curation, *(rule.curation for rule in dataset.manifest.rules or ())}
        is_whole = has_all_rows and steps <= {Curation(scrub=True)}
        is_edited = any(step.edits_rows for step in curation)
        if isinstance(own, SourceView):  # A label file goes once one of its fields is overridden.
            is_edited |= not own.borrowed.isdisjoint(own.manifest.origin.image_keys)
        form = source_format(own.tables())
        if isinstance(own, SourceView) and own.borrowed & {OBJECTS, CAPTIONS, SEGMENTS}:
            note(
                f"Some rows of {own.name} have annotations that its own files cannot hold, such as "
                "another source's, so its folder is laid out as by --layout coco."
            )
            yield CocoWriter(own, workspace, own.splits(), "coco", folder)
            continue
        writer: type[_SourceWriter] = _LabelFilesWriter
        if form == "coco":
            writer = _CocoFilesWriter
        elif is_edited:
            writer = _EditedLabelsWriter
            note(
                f"The source's {form} files do not show the curation, so its records were written "
                "as COCO. --layout yolo writes them as YOLO."
            )
        elif not has_all_rows and (shared := kept_files(own.tables(), "shared")):
            names = listed((file["path"] for file in shared), 3)
            note(f"As the source had them, {names} may name images that this export leaves out.")
        yield writer(own, workspace, folder, destination, is_whole)
    if covered := {n: count for n, count in covered_rows(dataset).items() if f"{n}/" in views}:
        counts = listed(f"{count:,} of {name}" for name, count in covered.items())
        note(f"Images that a later source has too are only in that one's folder: {counts}.")


class _SourceWriter(Writer):
    """Restores the records of one source. A subclass says which files they go to."""

    _add_row: _AddRow

    def __init__(
        self,
        dataset: Dataset,
        workspace: str,
        folder: str,
        destination: Destination,
        is_whole: bool,
    ) -> None:
        super().__init__(dataset, workspace, folder)
        self._destination, self._is_whole = destination, is_whole
        self._restorer = dataset.restorer()
        self._tables: dict[str, Record] = dataset.tables()

    def encoder(self, batch: pa.RecordBatch, split: str) -> Encoder:
        columns = (batch[name] for name in IMAGE_COLUMNS if name in batch.schema.names)
        paths = zip(*(to_values(pc.struct_field(own, "path")) for own in columns), strict=True)
        renamed = self._destination.renamed(self.folder, filter(None, chain(*paths)))
        origin = replace(self.dataset.manifest.origin, files=(), notes=())
        restorer = self._restorer.narrowed(batch, split)
        return partial(_encode_restored, self._add_row, restorer, origin, split, renamed)

    def convert(self, file: ImageFile, data: bytes) -> tuple[str, bytes]:
        image = source_image(data, file.exif)
        return file.path, kept_bytes(file.label, image) if file.label else image


def _encode_restored(
    add_row: _AddRow,
    restorer: Restorer,
    origin: Origin,
    split: str,
    renamed: dict[str, tuple[str, str]],
    batch: pa.RecordBatch,
) -> EncodedRows:
    encoded = EncodedRows()
    for row, image in enumerate(restorer.restore_batch(batch, split)):
        if renamed:
            _follow_renames(image, renamed)
        if origin.table_key and (values := table_row(origin, image.row, image.extra)):
            encoded.add_table_row(values, origin.table_key, image.source_split)
        add_row(row, image, encoded)
    return encoded


class _CocoFilesWriter(_SourceWriter):
    """Writes a source of COCO files."""

    @staticmethod
    def _add_row(row: int, image: Restored, into: EncodedRows) -> None:
        into.splits.add(image.source_split)
        for path, records in image.images.items():
            into.add_records(path, "images", records)
        for path, annotations in image.annotations.items():
            into.add_records(path, "annotations", annotations)
        into.files.append(ImageFile(row, image.row["image"]["path"], exif=image.extra.exif))
        if mask := image.row.get("panoptic_mask"):
            into.files.append(ImageFile(row, mask["path"], "panoptic_mask"))

    def final_paths(self) -> Iterable[str]:
        return self._tables

    def final_files(self) -> FinalFiles:
        # A whole export also has the files none of whose images could be used.
        files = self.dataset.manifest.origin.files
        paths = (file.path for file in files if self._is_whole or file.split in self.splits)
        return {
            path: self._json_file(path, self._tables[path]) for path in paths
        } | self._table_file()


class _LabelFilesWriter(_SourceWriter):
    """Writes a source that has a label file for each image, from the copies that the rows keep."""

    @staticmethod
    def _add_row(row: int, image: Restored, into: EncodedRows) -> None:
        label, exif = label_file_of(image), image.extra.exif
        if "image_at" in label:
            into.files.append(ImageFile(row, label["path"], exif=exif, label=label))
        elif label:
            into.files.append((label["path"], kept_bytes(label)))
        into.files += ((mask["path"], kept_bytes(mask)) for mask in kept_masks(label))
        if not label.get("holds_image"):
            into.files.append(ImageFile(row, image.row["image"]["path"], exif=exif))

    def labels_hold_images(self) -> bool:
        if source_format(self._tables) != "labelme":
            return False
        shards = self.dataset.manifest.shards
        batches = (batch for shard in shards for batch in self.dataset.batches(shard, ["extra"]))
        return any(pc.match_substring(own["extra"], '"image_at":').true_count for own in batches)

    def final_paths(self) -> Iterable[str]:
        return [file["path"] for file in self._files_of_no_row()]

    def final_files(self) -> FinalFiles:
        return self._table_file() | {f["path"]: [kept_bytes(f)] for f in self._files_of_no_row()}

    def _files_of_no_row(self) -> list[Record]:
        shared = kept_files(self._tables, "shared")
        return shared + kept_files(self._tables, "unused") if self._is_whole else shared


class _EditedLabelsWriter(_SourceWriter):
    """Writes a source of label files as COCO, since its kept copies do not show a curation."""

    @staticmethod
    def _add_row(row: int, image: Restored, into: EncodedRows) -> None:
        cells = image.row
        own = {
            "file_name": cells["image"]["path"],
            "width": cells["width"],
            "height": cells["height"],
        }
        for path, records in image.images.items():
            image.images[path] = [without(record, [LABEL_FILE]) | own for record in records]
        # The embedded copy is written, since its orientation agrees with the row's size.
        image.extra.exif = None
        _CocoFilesWriter._add_row(row, image, into)

    def final_paths(self) -> Iterable[str]:
        return [_instances_path(file.split) for file in self.dataset.manifest.origin.files]

    def final_files(self) -> FinalFiles:
        return {
            _instances_path(f.split): self._json_file(f.path, without(self._tables[f.path], [KEPT]))
            for f in self.dataset.manifest.origin.files
            if f.split in self.splits
        } | self._table_file()


def _instances_path(split: str) -> str:
    return f"annotations/instances_{split}.json"


def label_file_of(image: Restored) -> Record:
    """Give a row's copy of its label file, which is empty if the image had none."""
    records = chain.from_iterable(image.images.values())
    return next((r[LABEL_FILE] for r in records if "path" in r.get(LABEL_FILE, ())), {})


def _follow_renames(image: Restored, renamed: dict[str, tuple[str, str]]) -> None:
    """Point a row's records at the files that the disk renames, or they might name a twin."""
    if paths := renamed.get(image.row["image"]["path"]):
        _rename_in([*chain(*image.images.values()), image.row], *paths)
        if key := image.extra.metadata_key:
            image.extra.metadata_key = _renamed(key, *paths)
    if (mask := image.row.get("panoptic_mask")) and (paths := renamed.get(mask["path"])):
        _rename_in(chain(*image.annotations.values()), *paths)


def _rename_in(records: Iterable[Record | bytes], path: str, safe: str) -> None:
    for record in records:
        if isinstance(record, dict) and type(record.get("file_name")) is str:
            record["file_name"] = _renamed(record["file_name"], path, safe)


def _renamed(name: str, path: str, safe: str) -> str:
    """Make a record's name for the file at `path` lead to `safe`. It may lack the ending."""
    parts = re.split(r"([/\\])", name)
    pairs = zip(reversed(path.split("/")), reversed(safe.split("/")), strict=True)
    for position, (old, new) in zip(range(len(parts) - 1, -1, -2), pairs, strict=False):
        if parts[position] == old:
            parts[position] = new
        elif parts[position] == posixpath.splitext(old)[0]:
            parts[position] = posixpath.splitext(new)[0]
    return "".join(parts)
