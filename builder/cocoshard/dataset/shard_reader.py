"""Reading a Parquet or Arrow file, ours or another program's, a few megabytes at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.base.errors import DatasetError
from cocoshard.dataset.manifest import Format
from cocoshard.storage.faults import explained
from cocoshard.storage.store import Store

_BATCH_BYTES = 4 << 20


class ShardReader:
    """`columns` may name a struct's member, as `objects.id`. Parquet fetches no other column.

    A group is one of Parquet's row groups, or a batch of an Arrow stream.
    """

    def __init__(
        self, store: Store, path: str, form: Format = "parquet", size: int | None = None
    ) -> None:
        self._store, self._path, self._form, self._size = store, path, form, size

    def schema(self) -> pa.Schema:
        with self._opened() as file:
            return (
                pa.ipc.open_stream(file).schema if self._form == "arrow" else pq.read_schema(file)
            )

    def footer(self) -> pq.FileMetaData:
        with self._opened() as file:
            return pq.read_metadata(file)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        if self._form == "arrow":
            with self._opened() as file:
                yield from (_selected(batch, columns) for batch in pa.ipc.open_stream(file))
            return
        with self._opened(exactly=columns is not None) as file:
            parquet = pq.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
            # Sized by the rows as they come: a footer counts a repeated image only once.
            rows = 4
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                most = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                rows = max(1, min(rows, most))
                for batch in parquet.iter_batches(rows, [number], columns, use_threads=False):
                    if batch.num_rows >= rows:  # Not the short end of a row group.
                        rows = next_row_count(batch, min(most, 1 << 14))
                        parquet.reader.set_batch_size(rows)
                    yield batch

    @cached_property
    def group_sizes(self) -> list[int]:
        """The number of rows in each group."""
        with self._explained():
            if self._form == "arrow":
                return [rows for _, _, rows in self._arrow_index[1]]
            footer = self._parquet.metadata
        return [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]

    def group(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        with self._explained():
            if self._form == "parquet":
                return self._parquet.read_row_group(number, columns, use_threads=False)
            schema, spans = self._arrow_index
            data = pa.py_buffer(self._store.read(self._path, *spans[number][:2]))
            return pa.Table.from_batches(
                [_selected(pa.ipc.read_record_batch(data, schema), columns)]
            )

    @cached_property
    def _parquet(self) -> pq.ParquetFile:
        return pq.ParquetFile(self._open(exactly=True), pre_buffer=False)

    @cached_property
    def _arrow_index(self) -> tuple[pa.Schema, list[tuple[int, int, int]]]:
        """A stream has no index, so Arrow steps through a blank copy that has only the headers."""
        blank = np.zeros(self._size or 0, np.uint8)  # Its pages take no memory until written.
        stream, spans = pa.BufferReader(pa.py_buffer(blank)), []

        def fetch_header() -> bool:
            start = stream.tell()
            length = int.from_bytes(self._store.read(self._path, start + 4, start + 8), "little")
            header = self._store.read(self._path, start, start + 8 + length)
            blank[start : start + len(header)] = np.frombuffer(header, np.uint8)
            return length > 0

        fetch_header()
        schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
        while fetch_header():
            start, rows = (
                stream.tell(),
                len(pa.ipc.read_record_batch(pa.ipc.read_message(stream), schema)),
            )
            spans.append((start, stream.tell(), rows))
        return schema, spans

    def _open(self, exactly: bool) -> IO[bytes]:
        """A store's own files read far ahead, which would fetch every image."""
        if exactly and self._size is not None:
            return self._store.open_ranges(self._path, self._size)
        return self._store.open(self._path)

    @contextmanager
    def _opened(self, exactly: bool = False) -> Iterator[IO[bytes]]:
        with self._explained(), self._open(exactly) as file:
            yield file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        location = self._store.locate(self._path)
        try:
            with explained("read", location):
                yield
        except (pa.ArrowException, EOFError, ValueError) as error:
            raise DatasetError(
                f"{location} is damaged or is not a data file ({error}). Write it again."
            ) from None


def next_row_count(last: pa.RecordBatch, most: int) -> int:
    """Grows slowly, since the next rows may be far larger than the last."""
    fitting = _BATCH_BYTES * last.num_rows // max(1, last.nbytes)
    return int(max(1, min(fitting, 2 * last.num_rows, most)))


def _selected(batch: pa.RecordBatch, columns: Sequence[str] | None) -> pa.RecordBatch:
    if columns is None:
        return batch
    names = (c if c in batch.schema.names else c.partition(".")[0] for c in columns)
    return batch.select(list(dict.fromkeys(names)))
