"""The thumbnails of a dataset's pictures, by which `add` finds copies. Each is made once.

They are history: Parquet attachments, in which a picture is known by its hash. A search reads only
the coarse forms, and the thumbnails of a file in which one is near. What is lost is made again.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.joins import is_in
from cocoshard.base.packed import Indices, Spool, end_step, in_one_piece, spilled_table, taken
from cocoshard.base.problems import ignore_problem
from cocoshard.base.progress import progress
from cocoshard.base.workers import map_ahead, spread
from cocoshard.dataset.manifest import THUMBNAILS, File
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import HASH, decode_index, original_of
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.dataset.transaction import Transaction
from cocoshard.rows.image_header import read_header
from cocoshard.rows.records import RowExtra
from cocoshard.sources.source import Rows
from cocoshard.writing import look_alikes
from cocoshard.writing.look_alikes import COARSE_BYTES, SHAPE, Thumbnail

# A picture that does not decode has a black thumbnail, so that it is not tried again.
_BLANK = np.zeros(SHAPE, np.uint8)
_SCHEMA = pa.schema(
    {
        "hash": HASH,
        "width": pa.int64(),
        "height": pa.int64(),
        "coarse": pa.binary(COARSE_BYTES),
        "pixels": pa.binary(_BLANK.size),
    }
)
_SEARCHED = _SCHEMA.names[:-1]
_FILE_ROWS = 1 << 14
_TASK_ROWS = 256
# Fewer pictures, or fewer bytes of them, are done before a helper has started.
_HEAVY_ROWS, _HEAVY_BYTES = 2000, 50 << 20


@dataclass(eq=False)
class _Part:
    """Some thumbnails: an attachment's, whose pixels are read late, or those that are new."""

    table: pa.Table
    kind: str | None = None

    @cached_property
    def _sorted(self) -> tuple[Any, Indices]:
        hashes = _matrix(self.table["hash"]).view("S16")[:, 0]
        return hashes, np.argsort(hashes)

    def row_of(self, content: bytes) -> int | None:
        hashes, order = self._sorted
        rows = order[np.searchsorted(hashes, content, sorter=order) :][:1]
        return int(rows[0]) if hashes[rows].tobytes() == content else None


class Thumbnails:
    """Those that the last commit has, and those that this run makes."""

    def __init__(self, old: Dataset | None) -> None:
        self._old = old
        self._arrived: set[bytes] = set()

    @cached_property
    def _parts(self) -> list[_Part]:
        if (old := self._old) is None:
            return []

        def read(kind: str) -> _Part | None:
            file = old.manifest.attachments[kind]
            with (
                suppress(MissingFileError, pa.ArrowException, OSError, ValueError),
                old.store.open_ranges(file.path, file.size) as ranges,
            ):
                parquet = pq.ParquetFile(ranges, pre_buffer=False, page_checksum_verification=True)
                if parquet.schema_arrow == _SCHEMA:
                    return _Part(parquet.read(_SEARCHED, use_threads=False), kind)
            return None

        kinds = [kind for kind in old.manifest.attachments if kind.startswith(THUMBNAILS)]
        return list(filter(None, map_ahead(read, kinds, old.store.threads)))

    def _searched(self) -> pa.Table:
        tables = (_SCHEMA.empty_table(), *(part.table for part in self._parts))
        return pa.concat_tables(table.select(_SEARCHED) for table in tables)

    def of(self, contents: pa.Array | pa.ChunkedArray) -> pa.Table:
        """The `width`, `height` and `coarse` form for each hash; null where there are none."""
        table = self._searched()
        if len(table) > 4 * len(contents):
            table = table.filter(is_in(table["hash"], contents))
        rows = pc.index_in(contents, table["hash"])
        found = spilled_table(table.drop_columns("hash").take(rows))
        end_step()
        return found

    def make_stored(self, dataset: Dataset, rows: Indices) -> None:
        """Make those that these rows of a version's index lack."""
        index = dataset.row_index
        contents = index["image_hash"].take(rows).combine_chunks()
        if (is_new := ~is_in(contents, self._searched()["hash"])).any():
            rows, hashes = rows[is_new], (own.as_py() for own in contents.filter(is_new))
            pictures = zip(hashes, stored_pictures(dataset, rows), strict=False)
            self._make(pictures, index["image_size"].take(rows).to_numpy())

    def make_arriving(self, rows: Rows) -> pa.Array:
        """Make those of a source's rows. Return their hashes, or null for what is no image."""
        contents: list[bytes | None] = [None] * len(rows)

        def pictures() -> Iterator[tuple[bytes, bytes]]:
            for positions, batch in rows.read(ignore_problem):
                files, extras = batch["image"].field("bytes").to_pylist(), batch["extra"]
                for row, data, extra in zip(positions, files, extras.to_pylist(), strict=True):
                    original = original_of(RowExtra.parse(extra), data)
                    contents[row] = own = original[1] if original else xxhash.xxh3_128_digest(data)
                    if own not in self._arrived:
                        self._arrived.add(own)
                        yield own, data

        self._make(pictures(), rows.images.sizes)
        return pa.array(contents, HASH)

    def _make(self, pictures: Iterator[tuple[bytes, bytes]], sizes: Indices) -> None:
        with progress("Looking at pictures", len(sizes)) as advance:

            def batches() -> Iterator[pa.RecordBatch]:
                for batch in spread(_thumbnails, _tasks(pictures, sizes), is_heavy(sizes)):
                    yield batch
                    advance(len(batch))

            self._parts.append(_Part(_spilled(batches())))

    def near(
        self, later: pa.Table, earlier: pa.Table, sides: Indices | None = None
    ) -> Iterator[tuple[int, Indices]]:
        """`look_alikes.near`, for two results of `of`."""
        columns = later["coarse"], earlier["coarse"]
        ours, theirs = (np.flatnonzero(pc.is_valid(column).to_numpy()) for column in columns)
        new, old = (_matrix(column.drop_null()) for column in columns)
        for row, found in look_alikes.near(new, old, None if sides is None else sides[ours]):
            yield int(ours[row]), theirs[found]

    def is_copy(self, content: bytes, other: bytes) -> bool:
        return look_alikes.is_copy(self._thumbnail(content), self._thumbnail(other))

    def _thumbnail(self, content: bytes) -> Thumbnail:
        for part in self._parts:
            if (row := part.row_of(content)) is not None:
                if self._whole(part) is None:
                    return self._thumbnail(content)
                return np.asarray(_matrix(part.table["pixels"][row : row + 1]).reshape(SHAPE))
        return _BLANK

    def _whole(self, part: _Part) -> pa.Table | None:
        """A part with its pixels. If its file is damaged, a new part takes its place."""
        if part.table.schema == _SCHEMA or not (part.kind and self._old):
            return part.table
        with suppress(DatasetError, MissingFileError):
            part.table = _spilled(decode_index(self._old.attachment(part.kind)).to_batches())
            return part.table
        self._parts.remove(part)
        had = is_in(self._old.row_index["image_hash"], part.table["hash"])
        self.make_stored(self._old, np.flatnonzero(had))
        return None

    def attach(self, transaction: Transaction, index: pa.Table) -> dict[str, File]:
        """Stage those of the pictures that a row index has. Most files stay as they are."""
        if not self._parts:
            return {}
        old, staying = self._old.manifest.attachments if self._old else {}, {}
        is_there = is_in(self._searched()["hash"], index["image_hash"])
        ends = np.cumsum([len(part.table) for part in self._parts])
        masks, count = dict(zip(self._parts, np.split(is_there, ends), strict=False)), 0
        for part in sorted(masks, key=lambda part: (part.kind is not None, len(part.table))):
            # A small file joins new ones that outnumber its own, so that the files stay few.
            is_small = len(part.table) <= min(count, _FILE_ROWS // 2)
            is_sound = part.kind and transaction.is_in_place(old[part.kind])
            if part.kind and is_sound and masks[part].all() and not is_small:
                staying[part.kind] = old[part.kind]
            elif masks[part].any():
                self._whole(part)
                count += int(masks[part].sum())
        tables = [
            p.table for p in self._parts if p.kind not in staying and p.table.schema == _SCHEMA
        ]
        new = pa.concat_tables([_SCHEMA.empty_table(), *tables])
        contents = index["image_hash"].filter(is_in(index["image_hash"], new["hash"]))
        wanted = pc.index_in(contents.unique(), new["hash"]).to_numpy()
        kinds = (kind for n in itertools.count() if (kind := f"{THUMBNAILS}{n}") not in old)
        for start in range(0, len(wanted), _FILE_ROWS):
            data = encoded(taken(new, wanted[start : start + _FILE_ROWS]).combine_chunks())
            kind = next(kinds)
            staying[kind] = transaction.attach(kind, "history", data)
        return staying


def stored_pictures(dataset: Dataset, rows: Indices) -> Iterator[bytes]:
    """The files of these rows, in order. They end early at a shard that cannot be read."""
    with suppress(DatasetError, MissingFileError):
        for batch in StoredRows.of(dataset).take(rows).batches(["image"]):
            yield from batch["image"].field("bytes").to_pylist()


def is_heavy(sizes: Indices) -> bool:
    """Whether decoding files of these sizes is worth helper processes."""
    return len(sizes) >= _HEAVY_ROWS or int(sizes.sum()) >= _HEAVY_BYTES


def encoded(table: pa.Table) -> bytes:
    """A table as Parquet, of which any column can be read and checked alone."""
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="none", **options)
    return bytes(sink.getvalue())


def _spilled(batches: Iterable[pa.RecordBatch]) -> pa.Table:
    """Thumbnails as one table. Keeping any small part of each batch would fragment the heap."""
    spools, count = [Spool(np.uint8) for _ in _SCHEMA], 0
    for batch in batches:
        count += len(batch)
        for spool, column in zip(spools, batch.columns, strict=True):
            spool.add(_matrix(pa.chunked_array([column])).ravel())
    buffers = ([None, pa.py_buffer(spool.finish())] for spool in spools)
    columns = map(pa.Array.from_buffers, _SCHEMA.types, itertools.repeat(count), buffers)
    return pa.table(list(columns), schema=_SCHEMA)


def _tasks(items: Iterator[Any], sizes: Indices) -> Iterable[list[Any]]:
    count = int(np.clip((4 << 20) // (sizes.mean() + 1), 1, _TASK_ROWS))
    return iter(lambda: list(itertools.islice(items, count)), [])


def _thumbnails(pictures: Sequence[tuple[bytes, bytes]]) -> pa.RecordBatch:
    decoded = (look_alikes.decode_thumbnail(data) for _, data in pictures)
    thumbnails = [_BLANK if isinstance(own, str) else own for own in decoded]
    headers = (read_header(data) for _, data in pictures)
    sizes = [header.displayed if header else (0, 0) for header in headers]
    columns = [
        [content for content, _ in pictures],
        *zip(*sizes, strict=True),
        [own.tobytes() for own in look_alikes.coarse(thumbnails)],
        [own.tobytes() for own in thumbnails],
    ]
    return pa.record_batch(columns, schema=_SCHEMA)


def _matrix(column: pa.ChunkedArray) -> Any:
    """Values of one length, each as a row of bytes."""
    array, width = in_one_piece(column), column.type.byte_width
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    return data[array.offset * width :][: len(array) * width].reshape(-1, width)
