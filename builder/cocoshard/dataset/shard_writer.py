"""Local Parquet and Arrow files, written a batch at a time."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from cocoshard.base.spilling import HUGE_BYTES, copying_huge
from cocoshard.dataset.manifest import Format

# Far below the 300 MB that the Hub's viewer will scan, and enough for dictionaries to pay.
ROW_GROUP_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 18
# These hardly repeat, so a dictionary would cost time and room.
_DISTINCT = {"image_id", "file_name", "image.path"} | {
    f"objects.{member}.list.element" for member in ("id", "rle")
}


class BatchWriter(Protocol):
    def write_batch(self, batch: pa.RecordBatch) -> None: ...

    def close(self) -> None: ...


class _ParquetWriter:
    def __init__(self, sink: pa.NativeFile, schema: pa.Schema) -> None:
        self._sink, self._schema = sink, schema
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    def _open(self, first: pa.Table) -> pq.ParquetWriter:
        schema = self._schema
        leaves = {path: kind for field in schema for path, kind in _leaves(field.name, field.type)}
        # Image files are compressed already, and never repeat.
        packed = [path for path, kind in leaves.items() if not _is_bytes(kind)]
        image_bytes = first["image"].nbytes if "image" in schema.names else 0
        return pq.ParquetWriter(
            self._sink,
            schema,
            compression={path: "zstd" if path in packed else "none" for path in leaves},
            use_dictionary=[path for path in packed if path not in _DISTINCT],
            write_statistics=[path for path in packed if path in schema.names],
            write_page_index=True,
            write_batch_size=16384,
            # Pages end where their values say, so Xet uploads less of an edited shard. It knows
            # image files again without that.
            use_content_defined_chunking=image_bytes < 0.9 * first.nbytes,
        )

    def write_batch(self, batch: pa.RecordBatch) -> None:
        self._pending.append(batch)
        self._pending_bytes += batch.nbytes
        if self._pending_bytes >= ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        is_huge = self._pending_bytes >= HUGE_BYTES
        table = pa.Table.from_batches(self._pending, self._schema)
        self._pending, self._pending_bytes = [], 0
        self._writer = self._writer or self._open(table)
        if table.num_rows:
            with copying_huge() if is_huge else nullcontext():
                self._writer.write_table(_in_pages(table))

    def close(self) -> None:
        try:
            self._flush()
        finally:
            if self._writer:
                self._writer.close()


def _in_pages(table: pa.Table) -> pa.Table:
    """A page can end where a chunk does. It is copied twice, and so should fit in the cache."""
    if "image" not in table.schema.names:
        return table
    images, place = table["image"], table.schema.get_field_index("image")
    step = max(1, len(images) * _CHUNK_BYTES // max(1, images.nbytes))
    chunks = [own.slice(n, step) for own in images.chunks for n in range(0, len(own), step)]
    return table.set_column(place, table.field(place), pa.chunked_array(chunks, images.type))


@contextmanager
def batch_writer(form: Format, path: str, schema: pa.Schema) -> Iterator[BatchWriter]:
    with pa.OSFile(os.fsencode(path), "wb") as sink:
        # `load_from_disk` reads only IPC streams, and maps them only if they are not compressed.
        writer = (
            _ParquetWriter(sink, schema) if form == "parquet" else pa.ipc.new_stream(sink, schema)
        )
        try:
            yield writer
        except BaseException:
            with suppress(Exception):
                writer.close()
            raise
        writer.close()


def write_batches(
    form: Format, path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> None:
    with batch_writer(form, path, schema) as writer:
        for batch in batches:
            # Parquet gives a timestamp in seconds back in milliseconds.
            writer.write_batch(batch if batch.schema.equals(schema) else batch.cast(schema))


def measure(file: IO[bytes]) -> tuple[int, str]:
    """A file's size and checksum."""
    hasher, size = xxhash.xxh3_128(), 0
    while block := file.read(1 << 18):
        hasher.update(block)
        size += len(block)
    return size, hasher.hexdigest()


def _is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _leaves(path: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """Parquet's options name a nested column by the path of each leaf."""
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(f"{path}.{field.name}", field.type)
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        yield from _leaves(f"{path}.list.element", kind.value_type)
    else:
        yield path, kind
