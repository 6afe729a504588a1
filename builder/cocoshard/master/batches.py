"""The selected rows as Arrow batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.values import INT64, dumps, loads
from cocoshard.coco.fields import to_float
from cocoshard.coco.records import indices
from cocoshard.master.selection import PLACE_COLUMNS, Row, Selection

SCHEMA = pa.schema(
    {
        "image_id": pa.int64(),
        **dict.fromkeys(("filename", *PLACE_COLUMNS), pa.string()),
        "width": pa.int64(),
        "height": pa.int64(),
        "image_bytes": pa.binary(),
        "coco_annotations": pa.string(),
        "coco_categories": pa.string(),
    }
)
# Each batch becomes a row group.
_BATCH_BYTES = 16 << 20


class Batcher:
    def __init__(self, selection: Selection) -> None:
        self._selection, self._document = selection, selection.document
        owners = self._document.owners
        self._order = np.argsort(owners, kind="stable")
        images = np.arange(len(self._document.image_ids) + 1)
        # An image's annotations are `_order[_starts[image] : _starts[image + 1]]`.
        self._starts = np.searchsorted(owners[self._order], images)
        ends = np.append(0, self._document.annotations.lengths[self._order].cumsum())
        self._text_sizes = np.diff(ends[self._starts]).tolist()
        self._categories = dumps(self._document.tables.get("categories") or [])

    def batches(self, rows_per_shard: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each with the number of its shard."""
        rows: list[Row] = []
        pictures: list[bytes] = []
        size = position = 0
        for position, (row, picture) in enumerate(self._selection.with_pictures()):
            rows.append(row)
            pictures.append(picture)
            size += len(picture) + self._text_sizes[row.image] + len(self._categories)
            if size >= _BATCH_BYTES or (position + 1) % rows_per_shard == 0:
                yield position // rows_per_shard, self._batch(rows, pictures)
                rows, pictures, size = [], [], 0
        if rows:
            yield position // rows_per_shard, self._batch(rows, pictures)

    def _batch(self, rows: Sequence[Row], pictures: Sequence[bytes]) -> pa.RecordBatch:
        selection, document = self._selection, self._document
        images = [row.image for row in rows]
        records = list(map(loads, document.images.take(indices(images)).read()))
        cells: tuple[Sequence[str | None], ...] = (selection.table.keys, *selection.places.values())
        columns = [
            [int(document.image_ids[image]) for image in images],
            *([column[row.record] for row in rows] for column in cells),
            *([_side(record.get(key)) for record in records] for key in ("width", "height")),
            pictures,
            list(self._annotations(images)),
            [self._categories] * len(rows),
        ]
        return pa.record_batch(columns, schema=SCHEMA)

    def _annotations(self, images: Sequence[int]) -> Iterator[str]:
        groups = [self._order[self._starts[image] : self._starts[image + 1]] for image in images]
        texts, done = self._document.annotations.take(np.concatenate(groups)).read(), 0
        for group in groups:
            yield self._compact(b"[%b]" % b",".join(texts[done : done + len(group)]))
            done += len(group)

    def _compact(self, text: bytes) -> str:
        """The source's own text without its white space, so that no number is spelled anew."""
        try:
            is_compact = self._document.density == 1
            return (text if is_compact else msgspec.json.format(text, indent=-1)).decode()
        except (msgspec.DecodeError, UnicodeError):  # NaN, or a lone surrogate.
            return dumps(loads(text))


def _side(value: Any) -> int:
    number = to_float(value)
    return int(number) if number is not None and abs(number) < INT64.stop else -1
