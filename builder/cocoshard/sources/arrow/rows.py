"""The rows of a dataset's local copy.

COCO's own keys become records, a batch at a time, so that boxes, masks and keypoints are judged as
those of any source are. The other columns and the objects' other members stay in Arrow.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from cocoshard.base.packed import Indices
from cocoshard.base.problems import Report
from cocoshard.base.values import Record, digest
from cocoshard.dataset.features import features_of
from cocoshard.dataset.row_hashes import ValueDigest
from cocoshard.rows import rle
from cocoshard.rows.arrays import (
    ObjectLists,
    indices,
    is_list,
    is_number,
    leaf_types,
    list_lengths,
    to_values,
)
from cocoshard.rows.columns import Kind, SourceFile, derived_id
from cocoshard.rows.encode import convert_records, image_reader, to_batch
from cocoshard.rows.frames import Size, recorded_size
from cocoshard.rows.objects import Annotations
from cocoshard.rows.records import PendingRow
from cocoshard.rows.shapes import DECLARING_KEYS, in_pixels, rotation_in, without_declaration
from cocoshard.sources.arrow.columns import IMAGE_KEYS, distinct_classes, json_values
from cocoshard.sources.arrow.decoding import unquoted
from cocoshard.sources.arrow.local_copy import Label, LocalCopy, read_chunk
from cocoshard.sources.files.tree import Entry
from cocoshard.sources.rows import ImageRecords, Masks, RecordRows
from cocoshard.sources.source import picked
from cocoshard.storage.local import LocalStore

T = TypeVar("T")
# The members of an object that making its record may change, and all that judging its box reads.
EDITED_MEMBERS = ("attributes", *DECLARING_KEYS)
READ_MEMBERS = (*EDITED_MEMBERS, "shape_type")


class Image(NamedTuple):
    """A row that has a picture."""

    # Its number among all the rows of the copy.
    number: int
    id: Any
    name: str
    file: Entry
    mask: Entry | None


class Reading(NamedTuple):
    """How the values of a copy are to be read."""

    box_format: str
    # Whether the columns are cocoshard's own.
    is_own: bool
    category_ids: Mapping[Label, Any]


def column_values(batch: pa.RecordBatch, name: str) -> list[Any]:
    """The values of a column that a chunk may lack."""
    return json_values(batch[name]) if name in batch.schema.names else [None] * len(batch)


def both_sizes(batch: pa.RecordBatch) -> list[tuple[Size | None, Size | None]]:
    """Each row's size as its columns say, and as its picture is displayed."""
    given = zip(column_values(batch, "width"), column_values(batch, "height"), strict=True)
    sides = (to_values(batch["picture"].field(key)) for key in ("width", "height"))
    return [
        (recorded_size({"width": width, "height": height}), own if min(own) > 0 else None)
        for (width, height), own in zip(given, zip(*sides, strict=True), strict=True)
    ]


def may_be_quoted(key: str, items: pa.Array) -> bool:
    """Whether a member of the objects has masks that may be JSON text."""
    return key == "segmentation" and pa.string() in leaf_types(items.type)


def plain_records(objects: ObjectLists, keys: Collection[str]) -> list[Record]:
    """Some members of each object, with any mask that was JSON text parsed."""
    members = {key: items for key, items in objects.members.items() if key in keys}
    if not members:
        return [{} for _ in objects.rows]
    records = json_values(pa.record_batch(members).to_struct_array())
    for key in (key for key, items in members.items() if may_be_quoted(key, items)):
        records = [own | {key: unquoted(own[key])} if key in own else own for own in records]
    return records


def _are_four_numbers(boxes: pa.Array | None) -> bool:
    is_numeric = boxes is not None and is_list(boxes.type) and is_number(boxes.type.value_type)
    return is_numeric and bool((list_lengths(boxes, 4) == 4).all())


@dataclass(frozen=True, eq=False)
class RecordMaker:
    """Makes the COCO records of some rows of one schema. Lists have an item for each row."""

    batch: pa.RecordBatch
    image_ids: list[Any]
    reading: Reading

    def images(self) -> list[Record]:
        """Each image's record, but for its name."""
        keys = [key for key in ("width", "height", *IMAGE_KEYS) if key in self.batch.schema.names]
        # A size that was only measured is left out, or it would count as evidence of orientation.
        given = to_values(self.batch.select(keys).to_struct_array())
        return [{"id": own, **record} for own, record in zip(self.image_ids, given, strict=True)]

    def lists(self, column: str) -> ObjectLists:
        """The `objects` or the `segments`, with an item for each object."""
        if column in self.batch.schema.names:
            return ObjectLists.of(self.batch[column])
        return ObjectLists({}, indices(()), len(self.batch))

    def ids(self, objects: ObjectLists) -> list[Any]:
        """Each object's id, which is derived from its place if it has none."""
        rows = objects.rows
        ids = json_values(objects.members.get("id", pa.nulls(len(rows))))
        if None not in ids:
            return ids
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        return [
            derived_id(self.image_ids[row], place) if own is None else own
            for own, row, place in zip(ids, rows.tolist(), places.tolist(), strict=True)
        ]

    def category_ids(self, objects: ObjectLists) -> list[Any]:
        pairs, codes = distinct_classes(objects)
        ids = [self.reading.category_ids[n if name is None else name] for name, n in pairs]
        return list(map(ids.__getitem__, codes.tolist()))

    def objects(self, column: str = "objects", skipped: Collection[str] = ()) -> list[list[Record]]:
        """Each row's objects or segments, in pixels, without the `skipped` members."""
        records: list[list[Record]] = [[] for _ in self.image_ids]
        objects = self.lists(column)
        if not len(objects.rows):
            return records
        sizes = [given or measured or (0, 0) for given, measured in both_sizes(self.batch)]
        values = plain_records(objects, objects.members.keys() - {*skipped, "category"})
        ids, classes, rows = self.ids(objects), self.category_ids(objects), objects.rows.tolist()
        form = self.reading.box_format if column == "objects" else "xywh"
        are_plain = form == "xywh" and _are_four_numbers(objects.members.get("bbox"))
        for record, row, own, label in zip(values, rows, ids, classes, strict=True):
            record["id"], record["category_id"] = own, label
            record.setdefault("iscrowd", 0)
            if column == "objects":
                record["image_id"] = self.image_ids[row]
            if self.reading.is_own:
                _undo_own_columns(record, sizes[row])
            if not record.get("keypoints"):
                record.pop("keypoints", None)
                record.pop("num_keypoints", None)
            record = record if are_plain else in_pixels(record, form, *sizes[row])
            records[row].append(without_declaration(record))
        return records

    def captions(self) -> list[list[Record]]:
        columns = (column_values(self.batch, name) for name in ("captions", "caption_ids"))
        return [_captions(*row) for row in zip(self.image_ids, *columns, strict=True)]

    def panoptic(self) -> list[list[Record]]:
        """The one record of each row that names a mask or has segments, but for the mask's name."""
        masks = column_values(self.batch, "mask")
        rows = zip(self.image_ids, masks, self.objects("segments"), strict=True)
        return [
            [{"image_id": own, "segments_info": segments}]
            if (mask and mask["name"]) or segments
            else []
            for own, mask, segments in rows
        ]


def _undo_own_columns(record: Record, size: tuple[int, int]) -> None:
    """Make an object of cocoshard's own columns a COCO record. No value is taken from `extra`."""
    extra, counts = record.pop("extra", None), record.pop("rle", None)
    # Polygons beside RLE were put there by an edit, and win.
    if counts and type(counts) is str and not record.get("segmentation"):
        shape, has_size = [size[1], size[0]], type(extra) is str and '"size"' in extra
        if has_size and (runs := rle.decompress(counts)) is not None:
            noted = rle.rle_size({"extra": extra}, *shape)
            shape = noted if runs.sum() == noted[0] * noted[1] else shape
        record["segmentation"] = {"size": shape, "counts": counts}
    # The box already encloses the turned one.
    if rotation_in(record.get("attributes")) and not record.get("segmentation"):
        record["attributes"] = record["attributes"] | {"rotation": 0.0}


def _captions(image_id: Any, texts: list[str | None] | None, ids: list[Any] | None) -> list[Record]:
    texts = texts or []
    # After an edit that added or dropped captions, the ids are no longer theirs.
    ids = ids if ids and len(ids) == len(texts) else [None] * len(texts)
    return [
        {
            "id": derived_id(image_id, "caption", place) if own is None else own,
            "image_id": image_id,
            "caption": text,
        }
        for place, (own, text) in enumerate(zip(ids, texts, strict=True))
        if text is not None
    ]


@dataclass(frozen=True, eq=False)
class ChunkRows:
    """Some rows of a copy's chunks, in any order."""

    store: LocalStore
    # Each is a file in the store, or the batch itself for a process that cannot see that.
    chunks: Sequence[str | pa.RecordBatch]
    # The number of each chunk's first row.
    starts: Indices
    reading: Reading
    # For each row: its number in the chunks, and its image's id as its record has it.
    numbers: Indices
    image_ids: list[Any]

    @classmethod
    def of(cls, copy: LocalCopy, reading: Reading, images: Sequence[Image]) -> Self:
        chunks = copy.contents.chunks
        files, starts = [own.file for own in chunks], indices(own.start for own in chunks)
        numbers, ids = indices(own.number for own in images), [own.id for own in images]
        return cls(copy.store, files, starts, reading, numbers, ids)

    def take(self, positions: Indices) -> Self:
        ids = picked(self.image_ids, positions)
        return replace(self, numbers=self.numbers[positions], image_ids=ids)

    def pieces(self) -> Iterator[tuple[Indices, pa.RecordBatch]]:
        """Read the rows chunk by chunk. Each batch comes with its rows' positions."""
        order = np.argsort(self.numbers)
        by_chunk = np.split(order, np.searchsorted(self.numbers[order], self.starts[1:]))
        for chunk, start, positions in zip(self.chunks, self.starts, by_chunk, strict=True):
            if len(positions):
                batch = read_chunk(self.store, chunk) if isinstance(chunk, str) else chunk
                yield positions, batch.take(self.numbers[positions] - start)

    @cached_property
    def _makers(self) -> list[tuple[Indices, RecordMaker]]:
        """The rows in memory. Pieces of one schema are joined, since each has a fixed cost."""
        groups = defaultdict(list)
        for positions, batch in self.pieces():
            groups[batch.schema].append((positions, batch))
        makers = []
        for pieces in groups.values():
            positions = np.concatenate([own for own, _ in pieces])
            batch = pa.concat_batches([batch for _, batch in pieces])
            ids = picked(self.image_ids, positions)
            makers.append((positions, RecordMaker(batch, ids, self.reading)))
        return makers

    def each(self, make: Callable[[RecordMaker], list[T]]) -> list[T]:
        """What `make` gives for each row."""
        results: list[Any] = [None] * len(self.numbers)
        for positions, maker in self._makers:
            for position, result in zip(positions.tolist(), make(maker), strict=True):
                results[position] = result
        return results

    def member(self, field: pa.Field) -> pa.Array:
        """One member of the objects, with an item for each."""
        items, owners = [], []
        for positions, maker in self._makers:
            objects = maker.lists("objects")
            items.append(objects.members.get(field.name, pa.nulls(len(objects.rows), field.type)))
            owners.append(positions[objects.rows])
        return pa.concat_arrays(items).take(np.argsort(np.concatenate(owners), kind="stable"))

    def key(self) -> str:
        """A digest of all that the records are made from."""
        form, is_own, category_ids = self.reading
        values = ValueDigest(digest([form, is_own, list(category_ids.items()), self.image_ids]))
        for positions, batch in self.pieces():
            values.add("positions", pa.array(positions))
            values.add(str(batch.schema.types), batch.to_struct_array())
        return values.hexdigest()

    def in_memory(self) -> Self:
        chunks = [batch for _, batch in self.pieces()]
        starts = np.cumsum([0, *map(len, chunks)])[:-1]
        ranks = np.argsort(np.argsort(self.numbers))
        return replace(self, chunks=chunks, starts=starts, numbers=ranks)


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrowRows(RecordRows):
    """Rows whose records are made from chunks. Their `schema` lacks the members kept in Arrow."""

    chunks: ChunkRows
    files: tuple[SourceFile, ...]
    full_schema: pa.Schema
    arrow_members: tuple[pa.Field, ...]
    # How many annotations of each `Kind` each row has.
    counts: Indices

    def take(self, positions: Indices) -> Self:
        taken = super().take(positions)
        return replace(taken, chunks=self.chunks.take(positions), counts=self.counts[positions])

    def image_records(self) -> ImageRecords:
        pairs = zip(self.chunks.each(RecordMaker.images), self.names, strict=True)
        images = image_reader(self.schema).convert_all([own | {"file_name": n} for own, n in pairs])
        by_row = [
            [(file, record) for file in self.files if file.split == split]
            for record, split in zip(images, self.source_splits, strict=True)
        ]
        return ImageRecords(self.files, by_row)

    def _annotations(self) -> dict[Kind, list[Annotations]]:
        skipped = [field.name for field in self.arrow_members]
        records = {Kind.OBJECT: self.chunks.each(lambda maker: maker.objects(skipped=skipped))}
        if self.schema.caption_id:
            records[Kind.CAPTION] = self.chunks.each(RecordMaker.captions)
        if self.schema.segments:
            records[Kind.PANOPTIC] = self.chunks.each(RecordMaker.panoptic)
            for own, mask in zip(records[Kind.PANOPTIC], self.masks, strict=True):
                for record in own:
                    record["file_name"] = posixpath.basename(mask.path) if mask else ""
        found: dict[Kind, list[Annotations]] = {kind: [] for kind in Kind}
        for file in self.files:
            rows = [row for row, split in enumerate(self.source_splits) if split == file.split]
            for kind in file.usual_for:
                if owners := [row for row in rows for _ in records[kind][row]]:
                    own = [record for row in rows for record in records[kind][row]]
                    own = convert_records(self.schema, kind, own)
                    found[kind].append(Annotations(file, own, owners))
        return found

    def to_batch(
        self, rows: list[PendingRow], masks: Masks, given: dict[str, pa.Array], report: Report
    ) -> pa.RecordBatch:
        annotations = self._annotations()
        batch = to_batch(self.schema, self.class_names, rows, annotations, masks, given, report)
        objects = ObjectLists.of(batch["objects"])
        members = objects.members | {f.name: self.chunks.member(f) for f in self.arrow_members}
        objects.members = {n: members[n] for n in self.full_schema.field("objects").type.names}
        columns = [objects.column() if n == "objects" else batch[n] for n in batch.schema.names]
        return pa.RecordBatch.from_arrays(columns, schema=self.full_schema)

    def key(self) -> str:
        splits = set(self.source_splits)
        files = [file.key() for file in self.files if file.split in splits]
        features = features_of(self.full_schema, ())
        return digest([super().key(), self.chunks.key(), list(self.names), files, features])

    def values(self, column: str) -> list[Any]:
        if column not in IMAGE_KEYS or column in self.metadata:
            return super().values(column)
        values = np.empty(len(self), object)
        for positions, batch in self.chunks.pieces():
            values[positions] = column_values(batch, column)
        return list(values)

    def object_counts(self, with_segments: bool = False) -> Indices:
        kinds = [Kind.OBJECT, Kind.PANOPTIC] if with_segments else [Kind.OBJECT]
        return np.asarray(self.counts[:, kinds].sum(1))

    def portable(self, same_machine: bool) -> Self:
        return self if same_machine else replace(self, chunks=self.chunks.in_memory())
