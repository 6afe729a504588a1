"""Reading chosen parts of a shard, and no more: Parquet's row groups, or Arrow's batches."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.base.errors import DatasetError
from cocoshard.output.manifest import File, Shard
from cocoshard.output.reading import Dataset
from cocoshard.storage.faults import explained
from cocoshard.storage.store import Store


class Groups(Protocol):
    # The number of rows in each group.
    sizes: list[int]

    def read(self, group: int, columns: Sequence[str] | None = None) -> pa.Table: ...


def open_groups(dataset: Dataset, shard: Shard) -> Groups:
    form = dataset.manifest.main_format
    kind = _RowGroups if form == "parquet" else _Batches
    return kind(dataset.store, shard.files[form])


class _RowGroups:
    def __init__(self, store: Store, file: File) -> None:
        self._location = store.locate(file.path)
        with _reading(self._location):
            self._parquet = pq.ParquetFile(_ExactFile(store, file), pre_buffer=False)
        metadata = self._parquet.metadata
        self.sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]

    def read(self, group: int, columns: Sequence[str] | None = None) -> pa.Table:
        with _reading(self._location):
            return self._parquet.read_row_group(group, columns, use_threads=False)


class _Batches:
    """An IPC stream has no index, so one is made by stepping from each header to the next."""

    def __init__(self, store: Store, file: File) -> None:
        self._store, self._path = store, file.path
        self._spans: list[tuple[int, int]] = []
        self.sizes: list[int] = []
        start = 0
        with _reading(store.locate(file.path)):
            while length := struct.unpack("<4xI", store.read(file.path, start, start + 8))[0]:
                header = store.read(file.path, start, start + 8 + length)
                body, rows = _body_and_rows(header[8:], is_batch=start > 0)
                if start:
                    self._spans.append((start, start + len(header) + body))
                    self.sizes.append(rows)
                else:
                    self._schema = pa.ipc.read_schema(pa.py_buffer(header))
                start += len(header) + body

    def read(self, group: int, columns: Sequence[str] | None = None) -> pa.Table:
        with _reading(self._store.locate(self._path)):
            data = pa.py_buffer(self._store.read(self._path, *self._spans[group]))
            table = pa.Table.from_batches([pa.ipc.read_record_batch(data, self._schema)])
        # A column is read whole even when only `column.field` is asked for.
        names = table.column_names if columns is None else (c.partition(".")[0] for c in columns)
        return table.select(list(dict.fromkeys(names)))


def _body_and_rows(message: bytes, is_batch: bool) -> tuple[int, int]:
    """`bodyLength` and `header.length` of the flatbuffer in Arrow's Message.fbs."""

    def number(kind: str, position: int | None) -> int:
        return 0 if position is None else int(struct.unpack_from(kind, message, position)[0])

    def field(table: int, index: int) -> int | None:
        slots, slot = table - number("<i", table), 4 + 2 * index
        offset = number("<H", slots + slot) if slot < number("<H", slots) else 0
        return table + offset if offset else None

    root = number("<I", 0)
    header = field(root, 2) if is_batch else None
    rows = number("<Q", field(header + number("<I", header), 0)) if header else 0
    return number("<Q", field(root, 3)), rows


class _ExactFile(io.RawIOBase):
    """A store's own files read far ahead, which here would fetch every picture."""

    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file, self._position = store, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def read(self, size: Any = -1) -> bytes:
        end = self._file.size if size < 0 else min(self._position + size, self._file.size)
        start, self._position = self._position, max(end, self._position)
        return self._store.read(self._file.path, start, end) if start < end else b""


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        with explained("read", location):
            yield
    except (pa.ArrowException, struct.error, EOFError) as error:
        raise DatasetError(
            f"{location} is damaged ({error}). Delete it, and build the dataset again."
        ) from None
