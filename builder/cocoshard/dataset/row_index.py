"""The row index: what tells each row from the others, without reading a shard."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from cocoshard.base.text import as_unicode
from cocoshard.base.values import Record
from cocoshard.files.tree import Entry
from cocoshard.schema.arrays import Indices
from cocoshard.schema.extra import RowExtra
from cocoshard.schema.image_header import with_orientation

SCHEMA = pa.schema(
    {
        "split": pa.string(),
        "shard": pa.string(),
        "source_split": pa.string(),
        "image_id": pa.string(),
        "file_name": pa.string(),
        "path": pa.string(),
        "image_size": pa.int64(),
        # XXH3-128 of the file as the source had it.
        "image_hash": pa.binary(16),
        "annotations_hash": pa.uint64(),
        # Of the file's path, size and stamp, so that an unchanged one need not be read again.
        "file_key": pa.uint64(),
    }
)
_NAMING = ["split", "source_split", "image_id", "path"]
_ANNOTATIONS = ("objects", "captions", "panoptic_mask", "segments")
# Ids and names, and what follows from other members.
_NOT_HASHED = ("id", "category_id", "num_keypoints", "extra", "path")
Hashes: TypeAlias = npt.NDArray[np.uint64]


class IndexedRows(NamedTuple):
    """The index as lists, in the order of `SCHEMA`."""

    splits: list[str]
    shards: list[str]
    source_splits: list[str]
    image_ids: list[str]
    file_names: list[str]
    paths: list[str]
    image_sizes: list[int]
    image_hashes: list[bytes]
    annotations_hashes: list[int]
    file_keys: list[int | None]

    @classmethod
    def of(cls, index: pa.Table) -> "IndexedRows":
        return cls(*(column.to_pylist() for column in index.columns))


def file_key(entry: Entry) -> int:
    return xxhash.xxh3_64_intdigest(ascii(entry[:3]).encode())


class RowIndexer:
    """Takes one shard's batches while their bytes are in hand."""

    def __init__(
        self,
        split: str,
        label: str,
        home_split: str,
        class_names: Sequence[str],
        files: Iterable[Entry] = (),
    ) -> None:
        self._split, self._label, self._home = split, label, home_split
        self._classes = _of_texts(name.encode() for name in class_names)
        self._keys = {as_unicode(entry.path): file_key(entry) for entry in files}
        self._batches: list[pa.RecordBatch] = []

    def add(self, batch: pa.RecordBatch) -> None:
        count, paths = batch.num_rows, batch["image"].field("path").to_pylist()
        files: list[Any] = _views(batch["image"].field("bytes"))
        sources = [self._home] * count
        for row, text in enumerate(batch["extra"].to_pylist()):
            if text:
                extra = RowExtra.parse(text)
                sources[row] = extra.source_split or self._home
                if extra.exif:
                    files[row] = with_orientation(bytes(files[row]), extra.exif)
        annotations = pa.StructArray.from_arrays(
            [batch[name] for name in _ANNOTATIONS if name in batch.schema.names],
            [name for name in _ANNOTATIONS if name in batch.schema.names],
        )
        columns = [
            [self._split] * count,
            [self._label] * count,
            sources,
            batch["image_id"].cast(pa.string()),
            batch["file_name"],
            paths,
            list(map(len, files)),
            list(map(xxhash.xxh3_128_digest, files)),
            self._hashes(annotations, depth=0),
            list(map(self._keys.get, paths)),
        ]
        self._batches.append(pa.record_batch(columns, schema=SCHEMA))

    def table(self) -> pa.Table:
        return pa.Table.from_batches(self._batches, SCHEMA)

    def _hashes(self, array: pa.Array, depth: int) -> Hashes:
        """One for each item. Nulls and empty lists have 0, so a new column changes no row's."""
        kind = array.type
        if array.null_count == len(array):
            return np.zeros(len(array), np.uint64)
        if array.null_count:
            hashes = np.zeros(len(array), np.uint64)
            hashes[array.is_valid().to_numpy(zero_copy_only=False)] = self._hashes(
                array.drop_null(), depth
            )
            return hashes
        if pa.types.is_struct(kind):
            hashes = np.zeros(len(array), np.uint64)
            for member, child in zip(kind, array.flatten(), strict=True):
                if depth == 1 and member.name == "category":  # By name, whatever its index.
                    own = _of_lists(self._classes[child.flatten().to_numpy()], _offsets(child))
                elif depth == 1 and member.name in _NOT_HASHED:
                    continue
                else:
                    own = self._hashes(child, depth + 1)
                hashes += _mixed(
                    own * np.uint64(xxhash.xxh3_64_intdigest(member.name.encode()) | 1)
                )
            return hashes
        if pa.types.is_nested(kind):
            items, offsets = array.flatten(), _offsets(array)
            if (
                pa.types.is_list(kind)
                and items.type == pa.float64()
                and not items.null_count
                and depth > 2
            ):
                # Polygons and keypoints are most of the numbers, and are hashed whole.
                numbers = items.to_numpy().view(np.uint8).data
                hashes = _of_texts(numbers[a:b] for a, b in pairwise((8 * offsets).tolist()))
                return hashes * (np.diff(offsets) > 0).astype(np.uint64)
            return _of_lists(self._hashes(items, depth + 1), offsets)
        if kind in (pa.string(), pa.binary()):
            return _of_texts(_views(array))
        bits = array.to_numpy(zero_copy_only=False).astype(np.float64).view(np.uint64)
        return _mixed(bits + np.uint64(1))


def _views(array: pa.Array) -> list[memoryview]:
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset).tolist()
    view = memoryview(data or b"")
    return [view[start:end] for start, end in pairwise(bounds)]


def _offsets(array: pa.Array) -> Indices:
    if pa.types.is_fixed_size_list(array.type):
        return np.arange(len(array) + 1) * int(array.type.list_size)
    offsets: Indices = array.offsets.to_numpy().astype(np.int64)
    return offsets - int(offsets[0])


def _of_texts(texts: Iterable[Any]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)


def _of_lists(items: Hashes, offsets: Indices) -> Hashes:
    places = np.arange(len(items)) - np.repeat(offsets[:-1], np.diff(offsets))
    sums = np.zeros(len(items) + 1, np.uint64)
    np.cumsum(_mixed(items * (2 * places + 1).astype(np.uint64)), out=sums[1:])
    return np.diff(sums[offsets])


def _mixed(values: Hashes) -> Hashes:
    """Spreads each bit over all, and leaves 0 as it is."""
    values = (values ^ (values >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))


def encode_index(index: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    repeating = ["split", "shard", "source_split"]
    pq.write_table(
        index.combine_chunks(),
        sink,
        compression="zstd",
        use_dictionary=repeating,
        write_statistics=False,
    )
    return bytes(sink.getvalue())


def decode_index(data: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)


def copies_across_splits(index: pa.Table) -> Iterator[tuple[Record, Record]]:
    """The `_NAMING` columns of each row whose image an earlier split has too, and of that row."""
    splits, firsts, pairs = index["split"].to_pylist(), dict[bytes, int](), []
    for row, content in enumerate(index["image_hash"].to_pylist() if len(set(splits)) > 1 else ()):
        if splits[first := firsts.setdefault(content, row)] != splits[row]:
            pairs.append((row, first))
    columns = index.select(_NAMING).to_pydict() if pairs else {}
    for copy, first in pairs:
        yield {n: c[copy] for n, c in columns.items()}, {n: c[first] for n, c in columns.items()}
