"""Reading data files of unknown make a few megabytes at a time."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.output.manifest import Format
from cocoshard.output.reading import opened, read_batches
from cocoshard.storage.store import Store

_BATCH_BYTES = 4 << 20


def next_row_count(last: pa.RecordBatch, most: int) -> int:
    """Grows slowly, since the next rows may be far larger than the last."""
    fitting = _BATCH_BYTES * last.num_rows // max(1, last.nbytes)
    return int(max(1, min(fitting, 2 * last.num_rows, most)))


def read_schema(store: Store, path: str, form: Format = "parquet") -> pa.Schema:
    with opened(store, path) as file:
        return pa.ipc.open_stream(file).schema if form == "arrow" else pq.read_schema(file)


def read_footer(store: Store, path: str) -> pq.FileMetaData:
    with opened(store, path) as file:
        return pq.read_metadata(file)


def foreign_batches(
    store: Store, path: str, form: Format = "parquet", columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Sized by the rows as they come: a footer's sizes count a repeated image only once."""
    if form == "arrow":
        yield from read_batches(store, path, form, columns)
        return
    with opened(store, path) as file:
        parquet = pq.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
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
