"""Reading and writing Parquet and Arrow files, ours or another program's, in small batches."""

import mmap
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import accumulate, groupby
from typing import IO, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from cocoshard.base.errors import DatasetError, MissingFileError, StorageError
from cocoshard.base.packed import HUGE_BYTES, copying_huge
from cocoshard.base.workers import map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.manifest import Format
from cocoshard.dataset.versions import latest_generation, lost_file_error
from cocoshard.rows.arrays import IMAGE
from cocoshard.storage.faults import explained
from cocoshard.storage.store import Store

_BATCH_BYTES = 4 << 20
# A Parquet file ends with its footer's length and four letters.
_TAIL = 8
# Far below the 300 MB that the Hub's viewer will scan, and enough for dictionaries to pay.
ROW_GROUP_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 18
# These hardly repeat, so a dictionary would cost time and room.
_DISTINCT = {"image_id", "file_name", "image.path"} | {
    f"objects.{member}.list.element" for member in ("id", "rle")
}

_UNDECODED = re.compile(r"thrift|flatbuffer|ZSTD|page|column|Parquet|end of stream|buffer", re.I)

Span = tuple[int, int]


class _Message(NamedTuple):
    """One batch of an Arrow stream."""

    start: int
    end: int
    rows: int
    # Where each column of files, such as `image`, has their bytes.
    files: dict[str, Span]


class ShardReader:
    """Reads one file, whole or by groups: Parquet's row groups, or the batches of an Arrow stream.

    `columns` may name a struct's member, as `objects.id`. Given the file's size, it fetches no
    other column of Parquet, and no unwanted image of Arrow.
    """

    def __init__(
        self, store: Store, path: str, form: Format = "parquet", size: int | None = None
    ) -> None:
        self._store, self._path, self._form, self._size = store, path, form, size
        self.location = store.locate(path)

    def schema(self) -> pa.Schema:
        with self._opened() as file:
            return (
                pa.ipc.open_stream(file).schema if self._form == "arrow" else pq.read_schema(file)
            )

    def footer(self) -> pq.FileMetaData:
        with self._opened() as file:
            return pq.read_metadata(file)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        if columns is not None and self._size is not None:
            with self._explained():
                if self._form == "arrow":
                    yield from self._arrow_columns(columns)
                else:
                    yield from _parquet_batches(self._fetched_groups(columns), columns)
            return
        with self._opened() as file:
            if self._form == "arrow":
                yield from (_selected(batch, columns) for batch in pa.ipc.open_stream(file))
            else:
                parquet = pq.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
                groups = ((parquet, number) for number in range(parquet.num_row_groups))
                yield from _parquet_batches(groups, columns)

    def groups(self, columns: Collection[str], numbers: list[int] | None) -> Iterator[pa.Table]:
        """Fetch these columns of some row groups of Parquet, or of all."""
        with self._explained():
            leaves = _leaf_numbers(self._footer, columns)
            for parquet, number in self._fetched_groups(columns, numbers):
                yield parquet.reader.read_row_group(number, leaves, use_threads=False)

    def _fetched_groups(
        self, columns: Collection[str], numbers: Sequence[int] | None = None
    ) -> Iterator[tuple[pq.ParquetFile, int]]:
        """Each group's number, after a file that has nothing but these columns of that group.

        pyarrow by itself reads the end of the images along with the footer, and then asks for each
        member of a struct in turn. Here neighbours share a request.
        """
        footer, leaves = self._footer.metadata, _leaf_numbers(self._footer, columns)
        numbers = range(footer.num_row_groups) if numbers is None else numbers
        spans = [list(_spans(footer.row_group(number), leaves)) for number in numbers]
        copies = self._copies([((0, self._size or 0), own) for own in spans])
        for number, copy in zip(numbers, copies, strict=True):
            yield pq.ParquetFile(pa.BufferReader(copy), metadata=footer, pre_buffer=False), number

    @cached_property
    def _footer(self) -> pq.ParquetFile:
        size = self._size or 0
        length = int.from_bytes(self._read((max(0, size - _TAIL), size))[:4], "little")
        if length + _TAIL > size:
            raise ValueError("it does not end as Parquet does")
        return pq.ParquetFile(pa.BufferReader(self._read((size - _TAIL - length, size))))

    def _arrow_columns(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema, messages = self._arrow_index
        unwanted = [n for n in _file_columns(schema) if not {n, f"{n}.bytes"} & set(columns)]
        parts = []
        for start, end, _, files in messages:
            edges = [start, *(at for n in unwanted for at in files.get(n, ())), end]
            parts.append(((start, end), list(zip(edges[::2], edges[1::2], strict=True))))
        for copy in self._copies(parts):
            batch = _selected(pa.ipc.read_record_batch(copy, schema), columns)
            yield without_bytes(batch, unwanted)

    def _copies(self, parts: Sequence[tuple[Span, list[Span]]]) -> Iterator[pa.Buffer]:
        """Fetch parts of the file. Each is blank but for the spans that come with it."""
        wanted = (span for _, spans in parts for span in spans)
        fetched = map_ahead(self._read, wanted, self._store.threads, lambda s: s[1] - s[0])
        for (first, last), spans in parts:
            blank = _blank(last - first)
            for start, end in spans:
                blank[start - first : end - first] = np.frombuffer(next(fetched), np.uint8)
            yield pa.py_buffer(blank)

    def _read(self, span: Span) -> bytes:
        data = self._store.read(self._path, *span) if span[0] < span[1] else b""
        if len(data) != span[1] - span[0]:
            raise EOFError("it is shorter than it was")
        return data

    @cached_property
    def group_sizes(self) -> list[int]:
        """The number of rows in each group."""
        with self._explained():
            if self._form == "arrow":
                return [message.rows for message in self._arrow_index[1]]
            footer = self._parquet.metadata
        return [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]

    def picture_runs(self) -> list[tuple[int, int]]:
        """For each batch of an Arrow file, its number of rows and where their pictures start."""
        with self._explained():
            return [(own.rows, own.files["image"][0]) for own in self._arrow_index[1] if own.rows]

    def group(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        with self._explained():
            if self._form == "parquet":
                return self._parquet.read_row_group(number, columns, use_threads=False)
            schema, messages = self._arrow_index
            data = pa.py_buffer(self._store.read(self._path, *messages[number][:2]))
            return pa.table(_selected(pa.ipc.read_record_batch(data, schema), columns))

    def blank_group(self, number: int) -> pa.Table:
        """A row group of Parquet, in which each picture is empty."""
        names = self._parquet.schema_arrow.names
        table = self.group(number, [*(name for name in names if name != "image"), "image.path"])
        paths = table["image"].combine_chunks().field("path")
        blank = pa.StructArray.from_arrays([pa.repeat(b"", len(table)), paths], fields=list(IMAGE))
        return table.drop_columns("image").add_column(names.index("image"), "image", blank)

    @cached_property
    def _parquet(self) -> pq.ParquetFile:
        """The file, opened by ranges: a store's own files read ahead, and so fetch every image."""
        store, path, size = self._store, self._path, self._size
        file = store.open(path) if size is None else store.open_ranges(path, size)
        return pq.ParquetFile(file, pre_buffer=False)

    @cached_property
    def _arrow_index(self) -> tuple[pa.Schema, list[_Message]]:
        """Find a stream's batches, by letting Arrow step through a copy of only its headers."""
        blank = _blank(self._size or 0)
        whole = pa.py_buffer(blank)
        stream, messages = pa.BufferReader(whole), []

        def fetch_header() -> bool:
            start = stream.tell()
            length = int.from_bytes(self._read((start + 4, start + 8)), "little")
            header = self._store.read(self._path, start, start + 8 + length)
            blank[start : start + len(header)] = np.frombuffer(header, np.uint8)
            return length > 0

        fetch_header()
        schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
        while fetch_header():
            start, files = stream.tell(), {}
            batch = pa.ipc.read_record_batch(pa.ipc.read_message(stream), schema)
            for name in _file_columns(schema):
                # Arrow copies nothing, so a buffer's address tells its place in the file.
                data = batch[name].field("bytes").buffers()[2]
                if data and start < (at := data.address - whole.address) < stream.tell():
                    files[name] = at, at + data.size
            messages.append(_Message(start, stream.tell(), len(batch), files))
        return schema, messages

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with self._explained(), self._store.open(self._path) as file:
            yield file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with explained("read", self.location):
                yield
        except MissingFileError:
            raise lost_file_error(self._store, self._path, "is missing") from None
        except (pa.ArrowException, EOFError, ValueError, StorageError) as error:
            cause = error.__cause__ if isinstance(error, StorageError) else error
            # pyarrow says with a bare OSError that a page or a footer does not decode.
            if cause is not error and not (
                type(cause) is OSError and _UNDECODED.search(str(cause))
            ):
                raise
            if paths.shard_kind(self._path) and latest_generation(self._store):
                raise lost_file_error(self._store, self._path, f"is damaged ({cause})") from None
            raise DatasetError(
                f"{self.location} is damaged or is not a data file ({cause}). Write it again."
            ) from None


def next_row_count(last: pa.RecordBatch, most: int) -> int:
    """The size of the next batch. It grows slowly, since later rows may be far larger."""
    fitting = _BATCH_BYTES * last.num_rows // max(1, last.nbytes)
    return int(max(1, min(fitting, 2 * last.num_rows, most)))


def without_bytes(batch: pa.RecordBatch, names: Iterable[str]) -> pa.RecordBatch:
    """The batch with only the paths in these columns of files."""
    for name in (name for name in names if name in batch.schema.names):
        column = batch[name]
        paths = pa.StructArray.from_arrays([column.field("path")], ["path"], mask=column.is_null())
        batch = batch.set_column(batch.schema.get_field_index(name), name, paths)
    return batch


def _parquet_batches(
    groups: Iterable[tuple[pq.ParquetFile, int]], columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    # Sized by the rows as they come: a footer counts a repeated image only once.
    rows, leaves = 4, None
    for parquet, number in groups:
        group = parquet.metadata.row_group(number)
        size = group.total_byte_size
        if columns is not None:
            leaves = leaves or _leaf_numbers(parquet, columns)
            size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        most = _BATCH_BYTES * group.num_rows // max(1, size)
        rows = max(1, min(rows, most))
        for batch in parquet.iter_batches(rows, [number], columns, use_threads=False):
            if batch.num_rows >= rows:  # Not the short end of a row group.
                rows = next_row_count(batch, min(most, 1 << 14))
                parquet.reader.set_batch_size(rows)
            yield batch


def _leaf_numbers(parquet: pq.ParquetFile, columns: Collection[str]) -> list[int]:
    """The numbers of the Parquet columns that lie under these names."""
    wanted, paths = set(columns), enumerate(parquet.reader.column_paths)
    return [n for n, path in paths if not wanted.isdisjoint(accumulate(path, "{}.{}".format))]


def _spans(group: pq.RowGroupMetaData, leaves: list[int]) -> Iterator[Span]:
    """The byte ranges of these columns in a row group, with neighbours joined."""
    for _, run in groupby(enumerate(leaves), lambda pair: pair[1] - pair[0]):
        chunks = [group.column(leaf) for _, leaf in run]
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        yield starts[0], starts[-1] + chunks[-1].total_compressed_size


def _blank(size: int) -> npt.NDArray[np.uint8]:
    """An array of zeros whose pages take no memory until they are written."""
    return np.frombuffer(mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY), np.uint8)


def _file_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.type == IMAGE]


def _selected(batch: pa.RecordBatch, columns: Sequence[str] | None) -> pa.RecordBatch:
    if columns is None:
        return batch
    names = (c if c in batch.schema.names else c.partition(".")[0] for c in columns)
    return batch.select(list(dict.fromkeys(names)))


class _ParquetWriter:
    """Gathers batches into row groups, and chooses the encodings by the first of them."""

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, ends: Collection[int]) -> None:
        self._sink, self._schema, self._ends, self._rows = sink, schema, ends, 0
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    def _open(self, first: pa.Table) -> pq.ParquetWriter:
        schema = self._schema
        leaves = dict(leaf for field in schema for leaf in _leaf_types(field.name, field.type))
        # Image files are compressed already, and never repeat.
        packed = [p for p, kind in leaves.items() if kind not in (pa.binary(), pa.large_binary())]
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
        self._rows += len(batch)
        if self._rows in self._ends if self._ends else self._pending_bytes >= ROW_GROUP_BYTES:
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
    """Cut the images into small chunks, at whose ends Parquet's pages can end.

    A page is copied twice, and so should fit in the processor's cache.
    """
    if "image" not in table.schema.names:
        return table
    images, place = table["image"], table.schema.get_field_index("image")
    step = max(1, len(images) * _CHUNK_BYTES // max(1, images.nbytes))
    chunks = [own.slice(n, step) for own in images.chunks for n in range(0, len(own), step)]
    return table.set_column(place, table.field(place), pa.chunked_array(chunks, images.type))


@contextmanager
def batch_writer(
    form: Format, path: str, schema: pa.Schema, group_ends: Collection[int] = ()
) -> Iterator[_ParquetWriter | pa.RecordBatchStreamWriter]:
    """Open a local file for batches, and finish it when the block ends.

    Parquet's row groups end after the numbers of rows in `group_ends`, or else by their size.
    """
    with pa.OSFile(os.fsencode(path), "wb") as sink:
        # `load_from_disk` reads only IPC streams, and maps them only if they are not compressed.
        is_stream = form == "arrow"
        writer = (
            pa.ipc.new_stream(sink, schema)
            if is_stream
            else _ParquetWriter(sink, schema, group_ends)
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


def _leaf_types(path: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """Each leaf of a column, with the path by which Parquet's options name it."""
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaf_types(f"{path}.{field.name}", field.type)
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        yield from _leaf_types(f"{path}.list.element", kind.value_type)
    else:
        yield path, kind
