"""`columns=` and `filters=`, and reading no more of a shard than they need."""

import difflib
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.text import listed, shown
from cocoshard.dataset.manifest import File, Format, checksum
from cocoshard.dataset.shard_reader import ShardReader
from cocoshard.storage.store import Store

# A Parquet file ends with its footer's length and four letters.
_TAIL = 8


@dataclass(frozen=True, eq=False)
class Selection:
    columns: tuple[str, ...]
    condition: Any
    # The columns that the condition looks at.
    tested: tuple[str, ...]
    is_everything: bool

    @classmethod
    def parse(cls, schema: pa.Schema, columns: Sequence[str] | None, filters: Any) -> "Selection":
        """`filters` is as in pyarrow: an expression, or a list of (column, operator, value)."""
        names = [columns] if isinstance(columns, str) else columns
        wanted = tuple(dict.fromkeys(schema.names if names is None else names))
        for name in wanted or [""]:
            if name not in schema.names:
                near = difflib.get_close_matches(str(name), schema.names, 1)
                raise UsageError(
                    f"columns: there is no column {shown(name)}. "
                    + (f"Did you mean {shown(near[0])}? " if near else "")
                    + f"There are {listed(schema.names, 30)}."
                )
        if not isinstance(filters, pc.Expression) and not filters:
            return cls(wanted, None, (), wanted == tuple(schema.names))
        empty = schema.empty_table()
        try:
            condition = pq.filters_to_expression(filters)
            empty.filter(condition)
        except (pa.ArrowException, ValueError, TypeError, LookupError) as error:
            # pyarrow goes on to print the whole schema.
            reason = str(error).partition("\n")[0].partition(" in image_id")[0]
            raise UsageError(
                f"filters: cannot apply {shown(filters)} ({reason}). Write them like "
                f'[("width", ">=", 640)], on the columns {listed(schema.names, 30)}.'
            ) from None
        tested = (name for name in schema.names if _needs(condition, empty, name))
        return cls(wanted, condition, tuple(tested), False)

    @property
    def key(self) -> list[Any]:
        """An expression's text leaves out the middle of a long list, and its pickle does not."""
        condition = b"" if self.condition is None else pickle.dumps(self.condition)
        return [self.columns, checksum(condition)]

    def apply(self, rows: pa.Table | pa.RecordBatch) -> pa.Table:
        table = pa.table(rows)
        table = table if self.condition is None else table.filter(self.condition)
        return table.select(self.columns)


def _needs(condition: Any, empty: pa.Table, column: str) -> bool:
    """An expression does not tell which columns it names."""
    try:
        empty.drop_columns(column).filter(condition)
    except pa.ArrowInvalid:
        return True
    return False


def read_selected(
    store: Store, file: File, form: Format, selection: Selection
) -> Iterator[pa.Table]:
    if form == "arrow" or selection.is_everything:
        return map(selection.apply, ShardReader(store, file.path, form, file.size).batches())
    return _ColumnReader(store, file).selected(selection)


class _ColumnReader:
    """Fetches exactly the bytes of some columns, in one request for neighbours.

    pyarrow by itself reads the end of the images along with the footer, and then asks for each
    member of a struct in turn.
    """

    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file = store, file

    def selected(self, selection: Selection) -> Iterator[pa.Table]:
        try:
            footer = self._footer()
            numbers: Sequence[int] = range(footer.metadata.num_row_groups)
            if selection.tested and not set(selection.columns) <= set(selection.tested):
                groups = zip(numbers, self._groups(footer, numbers, selection.tested), strict=True)
                numbers = [n for n, rows in groups if len(rows.filter(selection.condition))]
            names = [*selection.columns, *selection.tested]
            yield from map(selection.apply, self._groups(footer, numbers, names))
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DatasetError(
                f"{self._store.locate(self._file.path)} is damaged ({error}). Write it again."
            ) from None

    def _footer(self) -> pq.ParquetFile:
        path, size = self._file.path, self._file.size
        length = int.from_bytes(self._store.read(path, size - _TAIL, size)[:4], "little")
        if length + _TAIL > size:
            raise ValueError("it does not end as Parquet does")
        return pq.ParquetFile(pa.BufferReader(self._store.read(path, size - _TAIL - length, size)))

    def _groups(
        self, footer: pq.ParquetFile, numbers: Sequence[int], names: Sequence[str]
    ) -> Iterator[pa.Table]:
        leaves = [n for n, path in enumerate(footer.reader.column_paths) if path[0] in names]
        spans = [list(_spans(footer.metadata.row_group(number), leaves)) for number in numbers]
        fetched = map_ahead(
            lambda span: self._store.read(self._file.path, *span),
            (span for group in spans for span in group),
            self._store.threads,
            lambda span: span[1] - span[0],
        )
        for number, group in zip(numbers, spans, strict=True):
            blank = np.zeros(self._file.size, np.uint8)  # Its pages take no memory until written.
            for start, end in group:
                blank[start:end] = np.frombuffer(next(fetched), np.uint8)
            parquet = pq.ParquetFile(pa.BufferReader(pa.py_buffer(blank)), metadata=footer.metadata)
            yield parquet.reader.read_row_group(number, leaves, use_threads=False)


def _spans(group: pq.RowGroupMetaData, leaves: list[int]) -> Iterator[tuple[int, int]]:
    for _, run in groupby(enumerate(leaves), lambda pair: pair[1] - pair[0]):
        chunks = [group.column(leaf) for _, leaf in run]
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        yield starts[0], starts[-1] + chunks[-1].total_compressed_size
