"""Rows that are joined from annotation files, before any record is decoded or image read."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash
from typing_extensions import Self

from cocoshard.base.options import Exif
from cocoshard.base.packed import Indices, Integers, Mask, Texts
from cocoshard.base.problems import Code, Problem, Report, image_called
from cocoshard.base.process import gc_paused
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import Record, digest, dump_bytes, dumps, id_text
from cocoshard.dataset.features import features_of
from cocoshard.dataset.row_hashes import ValueDigest
from cocoshard.rows.arrays import ImageColumn, image_array, indices
from cocoshard.rows.columns import Kind, RowSchema, SourceFile
from cocoshard.rows.encode import AnnotationTexts, decode_texts, image_reader, start_row, to_batch
from cocoshard.rows.image_header import UNREAD, is_cut_off, read_header, unreadable_kind
from cocoshard.rows.records import PendingRow, parse_record
from cocoshard.sources.coco.json_text import Records
from cocoshard.sources.files.tree import Entries, Entry, read_entries
from cocoshard.sources.source import Images, PlacedBatch, Rows, picked

# A batch has a fixed cost of several milliseconds, so one of photographs is a whole row group.
# Its decoded JSON should stay in the processor's cache, so that counts for more than images do.
_BATCH_BYTES = 20 << 20
_JSON_WEIGHT = 7
_ROW_WEIGHT = 4000


# Each row's panoptic PNG and its path, if it has one.
Masks: TypeAlias = list[tuple[bytes, str] | None]


class ImageRecords(NamedTuple):
    """The annotation files of some rows' splits, and each image's record in each that lists it."""

    files: Sequence[SourceFile]
    by_row: list[list[tuple[SourceFile, Record]]]


@dataclass(frozen=True, eq=False)
class FileRows:
    """One COCO file's records, ordered by the row that each belongs to."""

    file: SourceFile
    images: Records
    image_rows: Indices
    annotations: Records
    annotation_rows: Indices
    kinds: npt.NDArray[np.int8]

    def take(self, rows: Indices) -> "FileRows":
        images, image_rows = _belonging_to(self.image_rows, rows)
        annotations, annotation_rows = _belonging_to(self.annotation_rows, rows)
        return FileRows(
            self.file,
            self.images.take(images),
            image_rows,
            self.annotations.take(annotations),
            annotation_rows,
            self.kinds[annotations],
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordRows(Rows):
    """Rows that are made of an image's file, a table's cells, and COCO records.

    A subclass says where the records come from.
    """

    schema: RowSchema
    class_names: tuple[str, ...]
    exif: Exif
    ids: Integers | Texts
    names: Texts
    # Each row's split in the source, which need not be its split in the dataset.
    source_splits: list[str]
    image_files: Entries
    masks: list[Entry | None]
    # An estimate of each row's annotations' size, in bytes.
    annotation_bytes: Indices
    metadata: dict[str, pa.Array]
    # A row's key in the table, where no column shows it.
    metadata_keys: list[str | None]
    has_table_row: Mask
    # The files of each column of `metadata` that has digests in place of its files' bytes.
    cell_files: dict[str, list[Entry | None]]

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def image_records(self) -> ImageRecords: ...

    @abstractmethod
    def to_batch(
        self, rows: list[PendingRow], masks: Masks, given: dict[str, pa.Array], report: Report
    ) -> pa.RecordBatch:
        """These rows, which have been started, with their annotations and the `given` columns."""

    def take(self, positions: Indices) -> Self:
        return replace(
            self,
            ids=self.ids.take(positions),
            names=self.names.take(positions),
            source_splits=picked(self.source_splits, positions),
            image_files=self.image_files.take(positions),
            masks=picked(self.masks, positions),
            annotation_bytes=self.annotation_bytes[positions],
            metadata={name: column.take(positions) for name, column in self.metadata.items()},
            metadata_keys=picked(self.metadata_keys, positions),
            has_table_row=self.has_table_row[positions],
            cell_files={name: picked(own, positions) for name, own in self.cell_files.items()},
        )

    def read_metadata(self) -> dict[str, pa.Array]:
        """The table's columns, with the bytes of any files in them."""
        columns = dict(self.metadata)
        for name, entries in self.cell_files.items():
            contents = [entry.read() if entry else None for entry in entries]
            columns[name] = image_array(contents, columns[name].flatten()[1].to_pylist())
        return columns

    def sample_files(self) -> list[Entry]:
        _, firsts = np.unique(self.image_files.volume_numbers, return_index=True)
        others = filter(None, chain(self.masks, *self.cell_files.values()))
        return list({e.volume: e for e in chain(self.image_files.take(firsts), others)}.values())

    def read_files(self) -> Iterator[bytes]:
        """Each row's image, and then its mask if it has one."""
        if not any(self.masks):
            return read_entries(self.image_files)
        pairs = zip(self.image_files, self.masks, strict=True)
        return read_entries([entry for pair in pairs for entry in pair if entry])

    @cached_property
    def images(self) -> Images:
        columns = filter(any, (self.masks, *self.cell_files.values()))
        sizes = (indices(entry.size if entry else 0 for entry in column) for column in columns)
        return Images(
            ids=self.ids,
            names=self.names,
            paths=self.image_files.paths,
            sizes=self.image_files.sizes,
            file_keys=pa.array(self.image_files.keys),
            source_splits=self.source_splits,
            splits=self.source_splits,
            image_bytes=sum(sizes, self.image_files.sizes),
            annotation_bytes=self.annotation_bytes,
            has_table_row=self.has_table_row,
            cells=self.metadata,
        )

    def read(self, report: Report, with_images: bool = True) -> Iterator[PlacedBatch]:
        """Without images, each row is one pixel in size."""
        contents = self.read_files() if with_images else None
        weights = _JSON_WEIGHT * self.annotation_bytes + _ROW_WEIGHT
        if with_images:
            weights += self.images.image_bytes
        cuts = np.flatnonzero(np.diff(np.cumsum(weights) // _BATCH_BYTES)) + 1
        for positions in np.split(np.arange(len(self)), cuts):
            kept, batch = _read_batch(self.take(positions), contents, report)
            if batch is not None:
                yield positions[kept], batch
            del batch  # It must not be in memory beside the next one.

    def key(self) -> str:
        settings = [self.exif, self.schema.objects.masks]
        values = ValueDigest(digest([*settings, features_of(self.schema.arrow_schema(), ())]))
        for name, column in self.metadata.items():
            values.add(name, column)
        hasher = xxhash.xxh3_128(values.hexdigest().encode())
        hasher.update(self.image_files.keys.tobytes())
        masks = [mask.key() for mask in filter(None, self.masks)]
        hasher.update(msgspec.json.encode([self.source_splits, masks]))
        hasher.update(dump_bytes(self.metadata_keys))
        return hasher.hexdigest()

    def image_hashes(self, positions: Indices) -> Iterator[bytes]:
        return map(xxhash.xxh3_128_digest, read_entries(self.image_files.take(positions)))


@dataclass(frozen=True, eq=False, kw_only=True)
class AnnotatedRows(RecordRows):
    """Rows whose records are places in JSON files."""

    files: tuple[FileRows, ...]

    def take(self, positions: Indices) -> Self:
        taken = super().take(positions)
        present = set(taken.source_splits)
        files = (part.take(positions) for part in self.files if part.file.split in present)
        return replace(taken, files=tuple(files))

    def image_records(self) -> ImageRecords:
        reader = image_reader(self.schema)
        by_row: list[list[tuple[SourceFile, Record]]] = [[] for _ in range(len(self))]
        for part in self.files:
            records = reader.read(part.images.read(), part.file.path) if len(part.images) else []
            for row, record in zip(part.image_rows.tolist(), records, strict=True):
                by_row[row].append((part.file, record))
        return ImageRecords([part.file for part in self.files], by_row)

    def to_batch(
        self, rows: list[PendingRow], masks: Masks, given: dict[str, pa.Array], report: Report
    ) -> pa.RecordBatch:
        texts = [
            AnnotationTexts(part.file, part.annotations.read(), part.annotation_rows, part.kinds)
            for part in self.files
            if len(part.kinds)
        ]
        annotations = decode_texts(self.schema, texts)
        return to_batch(self.schema, self.class_names, rows, annotations, masks, given, report)

    def key(self) -> str:
        hasher = xxhash.xxh3_128(super().key().encode())
        for part in self.files:
            counts = [len(part.images), len(part.annotations)]
            hasher.update(dumps([part.file.key(), counts]).encode())
            hasher.update(part.images.hashes.tobytes() + part.image_rows.tobytes())
            hasher.update(part.annotations.hashes.tobytes() + part.annotation_rows.tobytes())
        return hasher.hexdigest()

    def values(self, column: str) -> list[Any]:
        if column in self.metadata:
            return super().values(column)
        values = [None] * len(self)
        for part in reversed(self.files):
            for row, text in zip(part.image_rows.tolist(), part.images.read(), strict=True):
                values[row] = parse_record(text, part.file.path).get(column, values[row])
        return values

    def object_counts(self, with_segments: bool = False) -> Indices:
        kinds = [Kind.OBJECT, Kind.PANOPTIC] if with_segments else [Kind.OBJECT]
        owners = (part.annotation_rows[np.isin(part.kinds, kinds)] for part in self.files)
        return np.bincount(np.concatenate([indices(()), *owners]), minlength=len(self))

    def portable(self, same_machine: bool) -> Self:
        files = []
        for part in self.files:
            images, others = (r.for_helpers(same_machine) for r in (part.images, part.annotations))
            files.append(replace(part, images=images, annotations=others))
        return replace(self, files=tuple(files))


def _belonging_to(owners: Indices, rows: Indices) -> tuple[Indices, Indices]:
    """The positions in sorted `owners` that hold each of `rows`, and which of `rows` each holds."""
    starts = np.searchsorted(owners, rows)
    counts = np.searchsorted(owners, rows, side="right") - starts
    shifts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return np.arange(len(shifts)) + shifts, np.repeat(np.arange(len(rows)), counts)


@gc_paused()
def _read_batch(
    rows: RecordRows, contents: Iterator[bytes] | None, report: Report
) -> tuple[Indices, pa.RecordBatch | None]:
    """The positions of the rows whose file is an image, and those rows, if there are any."""
    sources, records = rows.image_records()
    roles: dict[str, list[str]] = {}
    for source in sources:
        roles.setdefault(source.split, []).append(source.role)
    files = ImageColumn(int(rows.image_files.sizes.sum()) if contents else 0)
    kept, started = [], []
    masks: Masks = []
    columns = (rows.ids, rows.names, rows.source_splits, rows.metadata_keys, rows.masks, records)
    for row, (image_id, name, split, key, mask_entry, own) in enumerate(zip(*columns, strict=True)):
        data = next(contents) if contents else b""
        mask = (next(contents), as_unicode(mask_entry.path)) if contents and mask_entry else None
        header = read_header(data) if contents else UNREAD
        if header is None or (contents and is_cut_off(data)):
            kind = "cut off; copy it again" if header else unreadable_kind(data)
            message = f"is left out: {shown(rows.image_files[row].path)} is {kind}"
            report(_problem(own[0][0], image_id, name, Code.UNREADABLE_IMAGE, message))
            continue
        if mask and (read_header(mask[0]) is None or is_cut_off(mask[0])):
            message = f"has no mask: {shown(mask[1])} is cut off, or is not an image"
            report(_problem(own[0][0], image_id, name, Code.MISSING_MASK, message))
            mask = None
        image, data = start_row(image_id, name, own, roles[split], data, header, rows.exif, report)
        image.extra.metadata_key = key
        drawn = read_header(mask[0]) if mask and image.other_size else None
        if drawn and drawn[:2] != (image.width, image.height):
            message = "has a panoptic mask of another size, which is as it was, with its segments"
            report(_problem(own[0][0], image_id, name, Code.DOUBTFUL_MASK, message))
        files.add(data)
        kept.append(row)
        started.append(image)
        masks.append(mask)
    data = b""  # The column has a copy of the last image, which may be very large.
    if not kept:
        return indices(kept), None
    if len(kept) < len(rows):
        rows = rows.take(indices(kept))
    given = {
        "file_name": rows.names.array.cast(pa.string()),
        "image": files.finish(list(rows.image_files.paths.as_unicode())),
        **rows.read_metadata(),
    }
    return indices(kept), rows.to_batch(started, masks, given, report)


def _problem(file: SourceFile, image_id: Any, name: str, code: Code, message: str) -> Problem:
    text = id_text(image_id)
    return Problem(code, file.path, text, f"{image_called(text, name)} {message}", file.split, text)
