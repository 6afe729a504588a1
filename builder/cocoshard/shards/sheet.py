"""Choosing the card's pictures from a shard as it is written, so that none is read twice."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from cocoshard.base.values import Record
from cocoshard.coco.restore import rows_of

_PICTURES = 8
_MOST_BYTES = 64 << 20


class SheetRows:
    """Rows spread evenly over the shard."""

    def __init__(self, total: int) -> None:
        self._marks = sorted({total * number // _PICTURES for number in range(_PICTURES)})
        self._rows: list[Record] = []
        self._seen = self._bytes = 0

    def add(self, batch: pa.RecordBatch) -> None:
        for mark in self._marks:
            if 0 <= mark - self._seen < batch.num_rows:
                row = batch.slice(mark - self._seen, 1)
                if self._bytes + row.nbytes <= _MOST_BYTES:
                    self._bytes += row.nbytes
                    self._rows += rows_of(row)
        self._seen += batch.num_rows

    def draw(self, class_names: Sequence[str], tables: Mapping[str, Record]) -> bytes | None:
        from cocoshard.drawing.contact_sheet import contact_sheet

        return contact_sheet(self._rows, class_names, tables)
