"""Arrow arrays of rows: making them, taking them apart, reading them, and changing their types."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import time, timedelta
from functools import reduce
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import CocoshardError
from cocoshard.base.packed import HUGE_BYTES, Indices, Mask, Spool
from cocoshard.base.values import EXACT_FLOAT, Record, dumps, loads

IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# The key, in a field's metadata, of its `datasets` feature (its items', for a member of `objects`).
FEATURE_KEY = b"cocoshard:feature"
# The columns that are structs of equally long lists, with an item for each object.
OBJECT_LISTS = ("objects", "segments")
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def indices(values: Iterable[int]) -> Indices:
    return np.fromiter(values, np.int64)


def lists_of(items: pa.Array, lengths: Indices, is_null: pa.Array | None = None) -> pa.ListArray:
    """Return the items as lists of these lengths."""
    offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=is_null)


def list_lengths(lists: pa.Array, of_null: int = 0) -> Any:
    return pc.list_value_length(lists).fill_null(of_null).to_numpy()


def with_items(lists: pa.Array, items: pa.Array) -> pa.ListArray:
    """Return the lists with these in place of their flattened items."""
    return lists_of(items, list_lengths(lists), lists.is_null())


class ImageColumn:
    """Builds an image column of at most `size` bytes, with one copy of each file."""

    def __init__(self, size: int) -> None:
        self._spool = Spool(np.uint8) if size >= HUGE_BYTES else None
        self._room = np.empty(0 if self._spool else size, np.uint8).data
        self._bounds = [0]

    def add(self, data: bytes) -> None:
        start = self._bounds[-1]
        self._bounds.append(end := start + len(data))
        if self._spool:
            self._spool.add(np.frombuffer(data, np.uint8))
        else:
            self._room[start:end] = data

    def finish(self, paths: Sequence[str | None]) -> pa.StructArray:
        content = self._spool.finish() if self._spool else self._room
        buffers = [None, pa.py_buffer(np.array(self._bounds, np.int32)), pa.py_buffer(content)]
        data = pa.Array.from_buffers(pa.binary(), len(paths), buffers)
        return pa.StructArray.from_arrays([data, pa.array(paths, pa.string())], fields=list(IMAGE))


def image_array(contents: Sequence[bytes | None], paths: Sequence[str | None]) -> pa.StructArray:
    """Return an image column, which is null where there is no content."""
    pairs = zip(contents, paths, strict=True)
    cells = [None if data is None else {"bytes": data, "path": path} for data, path in pairs]
    return pa.array(cells, IMAGE)


def to_values(array: pa.Array) -> list[Any]:
    """Like `to_pylist`, but far faster on numbers, and a struct omits its null fields."""
    kind = array.type
    if array.null_count == len(array):
        return [None] * len(array)
    if array.null_count and (pa.types.is_struct(kind) or pa.types.is_list(kind)):
        filled = iter(to_values(array.drop_null()))
        return [next(filled) if valid else None for valid in array.is_valid().to_pylist()]
    if pa.types.is_struct(kind):
        records: list[Record] = [{} for _ in range(len(array))]
        for name, items in zip(kind.names, array.flatten(), strict=True):
            for record, value in zip(records, to_values(items), strict=True):
                if value is not None:
                    record[name] = value
        return records
    if pa.types.is_list(kind):
        offsets, items = array.offsets.to_numpy(), to_values(array.flatten())
        return [items[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
    if pa.types.is_fixed_size_list(kind) and not array.null_count:
        items, size = to_values(array.flatten()), kind.list_size
        return [items[start : start + size] for start in range(0, len(items), size)]
    if pa.types.is_temporal(kind) and "[ns" in str(kind):  # Python has no nanoseconds.
        micros = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else None
        return to_values(array.cast(micros or str(kind).replace("[ns", "[us"), safe=False))
    if array.null_count or pa.types.is_temporal(kind):
        return array.to_pylist()  # type: ignore[no-any-return]
    return array.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]


def rows_of(batch: pa.RecordBatch) -> Iterator[Record]:
    columns = zip(*map(to_values, batch.columns), strict=True)
    return (dict(zip(batch.schema.names, values, strict=True)) for values in columns)


@dataclass
class ObjectLists:
    """A batch's `objects` or `segments`, taken apart to be edited and put together again."""

    # Each member of the struct, with an item for each object.
    members: dict[str, pa.Array]
    # The row that each object is in.
    rows: Indices
    row_count: int

    @classmethod
    def of(cls, column: pa.StructArray) -> "ObjectLists":
        lists = column.flatten()
        members = {m.name: own.flatten() for m, own in zip(column.type, lists, strict=True)}
        rows = np.repeat(np.arange(len(column)), np.diff(lists[0].offsets.to_numpy()))
        return cls(members, rows, len(column))

    def labels(self) -> Indices:
        return np.asarray(self.members["category"].to_numpy())

    def boxes(self) -> npt.NDArray[np.float64]:
        return np.asarray(self.members["bbox"].flatten().to_numpy()).reshape(-1, 4)

    def values(self, name: str) -> list[Any]:
        return to_values(self.members[name])

    def put(self, name: str, values: Any) -> None:
        self.members[name] = pa.array(values, self.members[name].type)

    def keep(self, chosen: Mask) -> None:
        if not chosen.all():
            self.members = {name: items.filter(chosen) for name, items in self.members.items()}
            self.rows = self.rows[chosen]

    def column(self) -> pa.StructArray:
        counts = np.bincount(self.rows, minlength=self.row_count)
        lists = [lists_of(items, counts) for items in self.members.values()]
        return pa.StructArray.from_arrays(lists, list(self.members))


def with_columns(batch: pa.RecordBatch, columns: Mapping[str, Any]) -> pa.RecordBatch:
    """Return the batch with some columns replaced, by arrays or by values of their types."""
    arrays = [
        pa.array(columns[field.name], field.type) if field.name in columns else batch[field.name]
        for field in batch.schema
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)


def each_object(column: Record) -> Iterator[Record]:
    """Yield a dict for each object in one row's struct of lists, without its null values."""
    for values in zip(*column.values(), strict=True):
        yield {k: v for k, v in zip(column, values, strict=True) if v is not None}


def object_lists(rows: pa.RecordBatch | pa.Table) -> list[ObjectLists]:
    """Return those of `objects` and `segments` that some rows have."""
    columns = (rows[name] for name in OBJECT_LISTS if name in rows.schema.names)
    return [
        ObjectLists.of(c.combine_chunks() if isinstance(rows, pa.Table) else c) for c in columns
    ]


def counted_objects(rows: pa.RecordBatch | pa.Table) -> tuple[Indices, npt.NDArray[np.float64]]:
    """Return the class index and the box of each object and segment.

    A source with instances and panoptic data has each thing twice, so a segment counts only where
    its image has no object of its class.
    """
    labels, boxes, seen = [], [], indices(())
    for lists in object_lists(rows):
        keys = (lists.rows << 32) + lists.labels()
        is_new, seen = ~np.isin(keys, seen), keys
        labels.append(lists.labels()[is_new])
        boxes.append(lists.boxes()[is_new])
    return np.concatenate(labels), np.concatenate(boxes)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    is_fixed = bool(pa.types.is_fixed_size_binary(kind))
    return is_fixed or kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_list(kind: pa.DataType) -> bool:
    return type(kind) in _LISTS  # A map is a subclass of a list.


def leaf_types(kind: pa.DataType) -> list[pa.DataType]:
    if pa.types.is_struct(kind):
        return [leaf for member in kind for leaf in leaf_types(member.type)]
    return leaf_types(kind.value_type) if is_list(kind) else [kind]


def is_file(kind: pa.DataType) -> bool:
    """Whether a type has an image's members and no others, in any order and of any types."""
    return bool(pa.types.is_struct(kind)) and sorted(kind.names) in (["bytes"], ["bytes", "path"])


# What a row has from a source that lacks the column, where that is not null.
BLANKS: dict[str, Any] = {
    "captions": [],
    "caption_ids": [],
    "objects.segmentation": [],
    "objects.keypoints": [],
    "objects.num_keypoints": 0,
}
_UNITS = ("s", "ms", "us", "ns")


class InexactError(CocoshardError):
    """A column has a whole number that a float would change, so the column must be text."""

    def __init__(self, message: str = "", column: str = "") -> None:
        super().__init__(message)
        # Its name, or `objects.<member>`. Empty for a value that is not in a column yet.
        self.column = column


def widest(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """Return one type that holds the values of all. Text is the last resort."""
    return reduce(_wider, kinds)


def _wider(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if a == b:
        return a
    if pa.types.is_timestamp(a) and pa.types.is_timestamp(b) and a.tz == b.tz:
        return max(a, b, key=lambda kind: _UNITS.index(kind.unit))
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        fields = [*a, *b]
        names = dict.fromkeys(field.name for field in fields)
        return pa.struct({n: widest(f.type for f in fields if f.name == n) for n in names})
    if is_list(a) and is_list(b):
        return pa.list_(_wider(a.value_type, b.value_type))
    if is_number(a) and is_number(b):
        return pa.int64() if pa.types.is_integer(a) and pa.types.is_integer(b) else pa.float64()
    return pa.string()


def recast_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return the batch in a schema whose types are wider or narrower, or that has more columns."""
    own = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = [_recast(f.name, own.get(f.name), f.type, len(batch)) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def as_column(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return _recast("", array, kind, len(array))


def shared_feature(name: str, kind: pa.DataType, fields: Sequence[pa.Field]) -> pa.Field:
    """Return a field that stands for several, with their `datasets` feature if they all agree."""
    agree = all(f.metadata == fields[0].metadata and f.type == kind for f in fields)
    return pa.field(name, kind, metadata=fields[0].metadata if agree else None)


def _recast(name: str, array: pa.Array | None, kind: pa.DataType, count: int) -> pa.Array:
    if array is not None and array.type == kind:
        return array
    if name in OBJECT_LISTS:
        lists = ObjectLists({}, indices(()), count) if array is None else ObjectLists.of(array)
        old, lists.members = lists.members, {}
        for member in kind:
            path, item = f"{name}.{member.name}", member.type.value_type
            lists.members[member.name] = _recast(path, old.get(member.name), item, len(lists.rows))
        return lists.column()
    if array is None:
        return pa.array([BLANKS[name]] * count, kind) if name in BLANKS else pa.nulls(count, kind)
    if pa.types.is_timestamp(array.type) and pa.types.is_timestamp(kind):
        return array.cast(kind)
    try:
        return pa.array([as_type(value, kind) for value in to_values(array)], kind)
    except InexactError as error:
        error.column = name
        raise


def as_type(value: Any, kind: pa.DataType) -> Any:
    """Convert a value to a type. Text holds any other value as JSON, so this undoes itself."""
    if value is None:
        return None
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return _as_text(value)
    if type(value) is str:
        if pa.types.is_binary(kind):
            return base64.b64decode(value)
        if pa.types.is_time(kind) or pa.types.is_duration(kind):
            return msgspec.convert(value, time if pa.types.is_time(kind) else timedelta)
        if not (pa.types.is_nested(kind) or is_number(kind) or kind == pa.bool_()):
            return pa.scalar(value).cast(kind).as_py()
        value = loads(value)
    if pa.types.is_struct(kind):
        return {field.name: as_type(value.get(field.name), field.type) for field in kind}
    if is_list(kind):
        return [as_type(item, kind.value_type) for item in value]
    if pa.types.is_floating(kind):
        if type(value) is int and abs(value) > EXACT_FLOAT:
            raise InexactError(f"The whole number {value} is too large for a column of floats.")
        return float(value)
    return int(value) if pa.types.is_integer(kind) else value


def _as_text(value: Any) -> str:
    # 3 is "3", also if it was 3.0 on the way.
    if type(value) is float and value.is_integer() and abs(value) <= EXACT_FLOAT:
        value = int(value)
    plain = msgspec.to_builtins(value)
    return plain if type(plain) is str else dumps(plain)
