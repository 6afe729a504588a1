"""The row index: what tells each row from the others, without reading a shard."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from cocoshard.base.packed import Indices, Mask, spilled_column, unload
from cocoshard.base.problems import Code, Problem
from cocoshard.base.values import Record, id_text
from cocoshard.dataset.manifest import Origin
from cocoshard.dataset.row_hashes import of_annotations, of_cells, views
from cocoshard.rows.columns import NAME_KEYS, SOURCE_NAME
from cocoshard.rows.image_header import with_orientation
from cocoshard.rows.records import RowExtra, default_source_split

HASH = pa.binary(16)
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
        "image_hash": HASH,
        "annotations_hash": pa.uint64(),
        # Of the file's path, size and stamp, so that an unchanged one need not be read again.
        "file_key": pa.uint64(),
        "cells_hash": pa.uint64(),
        # With several sources: whose row it is, its id there, and whose rows it covers.
        "source_name": pa.string(),
        "source_image_id": pa.string(),
        "covered": pa.list_(pa.string()),
        # The number of its objects, if its image was shrunk.
        "shrunk": pa.int32(),
        # Of the image in the row, if that is not the source's file.
        "stored_size": pa.int64(),
        "stored_hash": HASH,
        # The parts of the row that are not as its source's files have them. Beside `covered`, it is
        # null only where format 2 keeps the other sources' claims in the row.
        "borrowed": pa.list_(pa.string()),
    }
)
NAMING = "split source_split image_id file_name path source_name source_image_id".split()
FILE_KEYS = ["source_name", "path", "file_key"]
PICTURE_COLUMNS = ["image_size", "image_hash", "stored_size", "stored_hash"]
_GROUP_ROWS = 1 << 17
# The `file_key` of each image file, by its source and its path.
FileKeys: TypeAlias = dict[tuple[str | None, str], int]


@dataclass(frozen=True)
class Indexing:
    """What it takes to index a dataset's rows."""

    class_names: tuple[str, ...]
    # The splits of each source's annotation files. A dataset's only source is called None.
    source_splits: dict[str | None, list[str]]
    # The tables' key columns, which only name an image and so are left out of `cells_hash`.
    name_columns: frozenset[str]

    @classmethod
    def of(cls, class_names: Iterable[str], origins: Mapping[str | None, Origin]) -> "Indexing":
        keys = (o.table_columns[o.table_key] for o in origins.values() if o.table_key)
        names = set(NAME_KEYS).difference(*(o.table_columns.values() for o in origins.values()))
        splits = {name: [file.split for file in o.files] for name, o in origins.items()}
        return cls(tuple(class_names), splits, frozenset(filter(None, keys)).union(names))


class RowIndexer:
    """Indexes one shard from its batches, while their images' bytes are in hand."""

    def __init__(
        self,
        split: str,
        label: str,
        indexing: Indexing,
        keys: FileKeys | None = None,
        pictures: pa.Table | None = None,
    ) -> None:
        """If the batches' pictures are blank, give the `PICTURE_COLUMNS` of the real ones."""
        self._pictures = pictures
        self._split, self._label, self._indexing, self._keys = split, label, indexing, keys or {}
        self._source_splits = {
            n: default_source_split(split, own) for n, own in indexing.source_splits.items()
        }
        self._batches: list[pa.RecordBatch] = []

    def add(self, batch: pa.RecordBatch) -> None:
        count, paths = batch.num_rows, batch["image"].field("path").to_pylist()
        sources = [None] * count if None in self._source_splits else batch[SOURCE_NAME].to_pylist()
        splits = list(map(self._source_splits.__getitem__, sources))
        own_ids: list[str | None] = [None] * count
        covered: list[list[str] | None] = [None] * count
        borrowed: list[list[str] | None] = [None] * count
        shrunk: list[int | None] = [None] * count
        parsed = {}
        extras = batch["extra"].to_pylist() if "extra" in batch.schema.names else ()
        for row, text in enumerate(extras):
            if text:
                parsed[row] = extra = RowExtra.parse(text)
                splits[row] = extra.source_split or splits[row]
                if extra.ids and "image" in extra.ids:
                    own_ids[row] = id_text(extra.ids["image"])
                if extra.original:
                    shrunk[row] = len(batch["objects"].field("category")[row])
                if extra.covered:
                    covered[row] = [entry["source"] for entry in extra.covered]
                if extra.claims:
                    covered[row] = [source for source, *_ in extra.claims[-2::-1]]
                    borrowed[row] = []
                borrowed[row] = extra.borrowed or borrowed[row]
        if self._pictures is None:
            pictures = _picture_columns(batch, parsed)
        else:
            pictures = [own.combine_chunks() for own in self._pictures[:count].columns]
            self._pictures = self._pictures[count:]
        columns = [
            [self._split] * count,
            [self._label] * count,
            splits,
            batch["image_id"].cast(pa.string()),
            batch["file_name"],
            paths,
            *pictures[:2],
            of_annotations(batch, self._indexing.class_names),
            list(map(self._keys.get, zip(sources, paths, strict=True))),
            of_cells(batch, self._indexing.name_columns),
            sources,
            own_ids,
            covered,
            shrunk,
            *pictures[2:],
            borrowed,
        ]
        self._batches.append(pa.record_batch(columns, schema=SCHEMA))

    def table(self) -> pa.Table:
        return pa.Table.from_batches(self._batches, SCHEMA)


def _picture_columns(batch: pa.RecordBatch, extras: Mapping[int, RowExtra]) -> list[Any]:
    files = views(batch["image"].field("bytes"))
    sizes, hashes = list(map(len, files)), list(map(xxhash.xxh3_128_digest, files))
    columns: list[Any] = [sizes, hashes, [None] * len(files), [None] * len(files)]
    for row, extra in extras.items():
        if original := original_of(extra, files[row]):
            columns[2][row], columns[3][row] = sizes[row], hashes[row]
            sizes[row], hashes[row] = original
    return columns


def original_of(extra: RowExtra, stored: bytes | memoryview) -> tuple[int, bytes] | None:
    """The size and hash of the file that a row's image was made from, by the earliest source."""
    earlier = (entry["row"].get("extra") for entry in reversed(extra.covered or ()))
    for own in (*map(RowExtra.parse, filter(None, earlier)), extra):
        if first := own.unscrubbed or own.original:
            return first[0], bytes.fromhex(first[1])
        if own.exif:
            return len(stored), xxhash.xxh3_128_digest(with_orientation(bytes(stored), own.exif))
    return None


def file_keys_in(index: pa.Table) -> FileKeys:
    owners, paths, keys = index.select(FILE_KEYS).to_pydict().values()
    return dict(zip(zip(owners, paths, strict=True), keys, strict=True))


def claimants(index: pa.Table) -> tuple[Indices, pa.ChunkedArray]:
    """Each row's position and a source that speaks of it, for all such pairs. Owners come first."""
    covered = index["covered"].combine_chunks()
    rows = np.append(np.arange(len(index)), covered.value_parent_indices())
    return rows, pa.chunked_array([*index[SOURCE_NAME].chunks, covered.flatten()])


def claimed_by(index: pa.Table, names: Iterable[str | None]) -> Mask:
    """Which rows any of these sources speaks of. None stands for the one that `build` read."""
    return _claims(index, names, True)


def claimed_beyond(index: pa.Table, names: Iterable[str | None]) -> Mask:
    """Which rows a source speaks of that is none of these."""
    return _claims(index, names, False)


def _claims(index: pa.Table, names: Iterable[str | None], is_among: bool) -> Mask:
    (rows, sources), found = claimants(index), np.zeros(len(index), np.bool_)
    found[rows[np.asarray(pc.is_in(sources, pa.array(names, pa.string()))) == is_among]] = True
    return found


def encode_index(index: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    repeating = ["split", "shard", "source_split", "source_name"]
    options = {"compression": "zstd", "use_dictionary": repeating, "write_statistics": False}
    with pq.ParquetWriter(sink, index.schema, **options) as writer:
        for start in range(0, len(index), _GROUP_ROWS):
            # Combined, so that the bytes do not depend on how the index was put together.
            writer.write_table(index.slice(start, _GROUP_ROWS).combine_chunks())
            unload()
    return bytes(sink.getvalue())


def decode_index(data: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)


def joined_index(parts: Sequence[bytes | pa.Table], schema: pa.Schema = SCHEMA) -> pa.Table:
    """One row index of some parts, encoded or not. A large one is spilled, a column at a time."""
    files = [pq.ParquetFile(pa.BufferReader(p)) if isinstance(p, bytes) else p for p in parts]

    def column(field: pa.Field) -> pa.Array:
        own = (f if isinstance(f, pa.Table) else f.read([field.name], False) for f in files)
        chunks = [chunk for table in own for chunk in table[field.name].chunks]
        return spilled_column(pa.chunked_array(chunks, field.type).combine_chunks())

    return pa.table(list(map(column, schema)), schema=schema)


def copies_across_splits(index: pa.Table) -> Iterator[tuple[Record, Record]]:
    """The `NAMING` columns of each row whose image an earlier split has too, and of that row."""
    if len(index["split"].unique()) < 2:
        return
    splits, contents = (
        index[name].combine_chunks().dictionary_encode().indices.to_numpy()
        for name in ("split", "image_hash")
    )
    firsts = np.unique(contents, return_index=True)[1][contents]
    copies, named = np.flatnonzero(splits[firsts] != splits), index.select(NAMING)
    for start in range(0, len(copies), 10_000):
        rows = copies[start : start + 10_000]
        yield from zip(*(named.take(own).to_pylist() for own in (rows, firsts[rows])), strict=True)


def indexed_problem(code: Code, row: Record, message: str, files: Mapping[str, str]) -> Problem:
    """A problem with a row of `NAMING` columns. `files` has each split's annotation file."""
    split, source = row["source_split"], row["source_name"]
    image_id = row["source_image_id"] or row["image_id"]
    file = row["path"] if source else files[split]
    return Problem(code, file, image_id, message, split, image_id, source)
