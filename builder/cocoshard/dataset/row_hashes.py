"""A number for what each row says, whatever its ids, its class indices and its columns' types.

Nulls and empty lists count as 0, so a new column changes no row's hash. Row indexes store these
numbers: if a bit of them changes, every row of an existing dataset shows as changed.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from textwrap import wrap
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cocoshard.base.packed import Indices, hashes_of
from cocoshard.base.values import EXACT_FLOAT
from cocoshard.rows.arrays import OBJECT_LISTS, to_values
from cocoshard.rows.columns import ROW_COLUMNS, SOURCE_NAME

Hashes: TypeAlias = npt.NDArray[np.uint64]

# Ids, and what follows from other members.
NOT_COMPARED = ("id", "category_id", "num_keypoints", "extra")
# Tools write these anew with each export.
_NOT_CELLS = ROW_COLUMNS | {SOURCE_NAME, "flickr_url", "date_captured"}
# A number as widening writes it in a column of text.
_NUMBER = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?(e[-+][0-9]{2})?$"
_PICTURES = (("lengths", "image", "bytes"), ("values", "image", "bytes"))


def cell_columns(names: Iterable[str], name_columns: Collection[str]) -> list[str]:
    """The columns that `of_cells` covers: the table's, and the image record's other keys."""
    return [name for name in names if name not in _NOT_CELLS and name not in name_columns]


def of_cells(batch: pa.RecordBatch, name_columns: Collection[str]) -> Hashes:
    names = cell_columns(batch.schema.names, name_columns)
    return _of_members(((name, of_values(batch[name])) for name in names), batch.num_rows)


def of_annotations(batch: pa.RecordBatch, class_names: Sequence[str]) -> Hashes:
    """Hash each row's annotations and size. The order of objects and captions does not count."""
    names, parts = batch.schema.names, []
    classes = hashes_of(name.encode() for name in class_names)
    for name in filter(names.__contains__, OBJECT_LISTS):
        lists = dict(zip((m.name for m in batch[name].type), batch[name].flatten(), strict=True))
        members = [
            (key, classes[items.flatten().to_numpy()] if key == "category" else _items(key, items))
            for key, items in lists.items()
            if key not in NOT_COMPARED
        ]
        offsets = _offsets(lists["category"])
        parts.append((name, _sums(_of_members(members, int(offsets[-1])), offsets)))
    if "captions" in names:
        captions = batch["captions"]
        parts.append(("captions", _sums(of_values(captions.flatten()), _offsets(captions))))
    if "panoptic_mask" in names:
        parts.append(("panoptic_mask", of_values(batch["panoptic_mask"].flatten()[0])))
    # A shrunk image is known by its original's bytes, and has changed all the same.
    parts += [(name, of_values(batch[name])) for name in ("width", "height") if name in names]
    return _of_members(parts, batch.num_rows)


def _items(member: str, lists: pa.Array) -> Hashes:
    items = lists.flatten()
    if member not in ("segmentation", "keypoints") or items.null_count:
        return of_values(items)
    # Polygons and keypoints are most of the numbers, and each is hashed whole.
    runs = items.flatten() if member == "segmentation" else items
    offsets = _offsets(runs)
    buffers = [None, pa.py_buffer(8 * offsets), pa.py_buffer(runs.flatten().to_numpy())]
    hashes = of_bytes(pa.Array.from_buffers(pa.large_binary(), len(runs), buffers))
    hashes *= (np.diff(offsets) > 0).astype(np.uint64)
    return _of_lists(hashes, _offsets(items)) if member == "segmentation" else hashes


def of_values(array: pa.Array) -> Hashes:
    """Hash each value, so that a number is the same as an integer, a float or its text."""
    kind = array.type
    if array.null_count == len(array):
        return np.zeros(len(array), np.uint64)
    if array.null_count:
        hashes = np.zeros(len(array), np.uint64)
        hashes[array.is_valid().to_numpy(zero_copy_only=False)] = of_values(array.drop_null())
        return hashes
    if pa.types.is_struct(kind):
        children = zip(kind, array.flatten(), strict=True)
        return _of_members(((m.name, of_values(child)) for m, child in children), len(array))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return _of_lists(of_values(array.flatten()), _offsets(array))
    if kind == pa.binary():
        return hashes_of(views(array))
    if kind == pa.string():
        hashes = of_bytes(array.view(pa.binary()))
        if len(places := _numbers_among(array)):
            hashes[places] = of_values(array.take(places).cast(pa.float64()))
        return hashes
    if kind == pa.bool_():
        truths: Indices = array.cast(pa.int64()).to_numpy()
        return hashes_of([b"false", b"true"])[truths]
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return hashes_of(str(value).lower().encode() for value in to_values(array))
    values = array.to_numpy()
    hashes = mixed(values.astype(np.float64).view(np.uint64) + np.uint64(1))
    if pa.types.is_integer(kind) and (is_wide := np.abs(values) > EXACT_FLOAT).any():
        hashes[is_wide] = hashes_of(str(value).encode() for value in values[is_wide].tolist())
    return hashes


def _numbers_among(texts: pa.Array) -> Indices:
    """Find the texts that spell a number.

    Arrow compiles the expression anew each time, so the texts' ends are looked at first.
    """
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    filled, characters = np.flatnonzero(np.diff(bounds)), np.frombuffer(data or b"", np.uint8)
    ends = characters[bounds[filled]], characters[bounds[filled + 1] - 1]
    if len(near := filled[(ends[0] <= ord("9")) & (ends[1] <= ord("9"))]):
        return near[pc.match_substring_regex(texts.take(near), _NUMBER).to_numpy(False)]  # type: ignore[no-any-return]
    return near


def _of_members(members: Iterable[tuple[str, Hashes]], count: int) -> Hashes:
    hashes = np.zeros(count, np.uint64)
    for name, own in members:
        hashes += mixed(own * np.uint64(xxhash.xxh3_64_intdigest(name.encode()) | 1))
    return hashes


def views(array: pa.Array) -> list[memoryview]:
    """The values of a binary array, without copying them."""
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset).tolist()
    view = memoryview(data or b"")
    return [view[start:end] for start, end in pairwise(bounds)]


def _offsets(array: pa.Array) -> Indices:
    if pa.types.is_fixed_size_list(array.type):
        return np.arange(len(array) + 1) * int(array.type.list_size)
    offsets: Indices = array.offsets.to_numpy().astype(np.int64)
    return offsets - int(offsets[0])


def of_bytes(array: pa.Array) -> Hashes:
    """Hash each value of a binary array of small ones, which are sooner copied than viewed."""
    return hashes_of(array.to_numpy(zero_copy_only=False))


def _of_lists(items: Hashes, offsets: Indices) -> Hashes:
    places = np.arange(len(items)) - np.repeat(offsets[:-1], np.diff(offsets))
    return _sums(items * (2 * places + 1).astype(np.uint64), offsets)


def _sums(items: Hashes, offsets: Indices) -> Hashes:
    sums = np.zeros(len(items) + 1, np.uint64)
    np.cumsum(mixed(items), out=sums[1:])
    return np.diff(sums[offsets])


def mixed(values: Hashes) -> Hashes:
    """Spread each bit of a hash over all of them. 0 stays 0."""
    values = (values ^ (values >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))


class ValueDigest:
    """A digest of some columns' values, however they are cut into batches."""

    def __init__(self, seed: str = "") -> None:
        self._seed = seed
        self._streams: dict[tuple[str, ...], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self._counts: Counter[tuple[str, ...]] = Counter()

    def add(self, name: str, array: pa.Array) -> None:
        self._add((name,), array)

    def _add(self, path: tuple[str, ...], array: pa.Array) -> None:
        if array.null_count:
            nulls = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
            self._update(path, "nulls", (nulls + self._counts[path]).tobytes())
        self._counts[path] += len(array)
        array, kind = array.drop_null() if array.null_count else array, array.type
        if not len(array):
            return
        if pa.types.is_struct(kind):
            for member, child in zip(kind, array.flatten(), strict=True):
                self._add((*path, member.name), child)
        elif pa.types.is_fixed_size_list(kind):
            self._add((*path, ""), array.flatten())
        elif pa.types.is_list(kind):
            self._update(path, "lengths", np.diff(array.offsets.to_numpy()).tobytes())
            self._add((*path, ""), array.flatten())
        elif pa.types.is_string(kind) or pa.types.is_binary(kind):
            _, offset_buffer, data = array.buffers()
            offsets = np.frombuffer(offset_buffer, np.int32, len(array) + 1, 4 * array.offset)
            self._update(path, "lengths", np.diff(offsets).tobytes())
            self._update(path, "values", memoryview(data or b"")[offsets[0] : offsets[-1]])
        elif pa.types.is_decimal(kind) or pa.types.is_time(kind):
            self._add((*path, ""), array.cast(pa.string()))
        else:
            self._update(path, "values", array.to_numpy(zero_copy_only=False).view(np.uint8).data)

    def _update(self, path: tuple[str, ...], part: str, data: bytes | memoryview) -> None:
        self._streams[(part, *path)].update(data)

    def of_pictures(self) -> str:
        """The part of the digest that the rows' pictures give."""
        return "".join(self._streams[key].hexdigest() for key in _PICTURES if key in self._streams)

    def hexdigest(self, pictures: str = "") -> str:
        """If the rows came with blank pictures, give what `of_pictures` was for the real ones."""
        streams = {key: stream.hexdigest() for key, stream in self._streams.items()}
        streams.update(zip(_PICTURES, wrap(pictures, 32), strict=False))
        return xxhash.xxh3_128_hexdigest(ascii((self._seed, sorted(streams.items()))).encode())
