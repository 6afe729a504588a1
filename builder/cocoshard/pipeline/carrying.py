"""The rows of a source that is a dataset, on their way into another or into the same."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from cocoshard.base.progress import Advance
from cocoshard.base.values import Record
from cocoshard.curation.steps import curate
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.join.rows import DatasetRows
from cocoshard.pipeline.conversion import Conversion
from cocoshard.schema.arrays import IMAGE, Indices, rows_of
from cocoshard.schema.extra import RowExtra
from cocoshard.schema.merged import Claim, batch_of, claims_of, covered_by, merged_name, to_own
from cocoshard.schema.object_lists import with_columns
from cocoshard.schema.widening import recast_batch

# Rows that are wanted in another order than they lie in are sorted this many bytes at a time.
_WINDOW_BYTES = 64 << 20


def read_rows(
    rows: DatasetRows, weights: Indices, schema: pa.Schema, with_images: bool, advance: Advance
) -> Iterator[tuple[Indices, pa.RecordBatch]]:
    """Each batch with its positions."""
    columns, start = None, 0
    if with_images:
        rows.stored.require_whole()
    else:
        schema = pa.schema([field for field in schema if field.type != IMAGE])
        columns = list(map(merged_name, schema.names)) if rows.only_source else schema.names
    for batch in _in_order(rows.stored, weights, columns):
        if rows.only_source:
            batch = to_own(batch, rows.schemas[rows.only_source])
        positions, start = np.arange(start, start + len(batch)), start + len(batch)
        advance(len(batch))
        yield positions, recast_batch(batch, schema)


def _in_order(
    stored: StoredRows, weights: Indices, columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    places = (stored.file_numbers << 32) + stored.places
    if (np.diff(places) > 0).all():
        yield from stored.batches(columns)
        return
    cuts = np.flatnonzero(np.diff(np.cumsum(weights) // _WINDOW_BYTES)) + 1
    for window in np.split(np.arange(len(stored)), cuts):
        order = np.argsort(places[window])
        table = pa.Table.from_batches(stored.take(window[order]).batches(columns))
        yield from table.take(np.argsort(order)).to_batches()


def carried(
    before: pa.RecordBatch,
    curated: pa.RecordBatch,
    rows: DatasetRows,
    homes: Sequence[tuple[str | None, str]],
    conversion: Conversion,
) -> pa.RecordBatch:
    """With an `extra` that suits the rows' new split, classes and objects."""
    extras = curated["extra"].to_pylist()
    for row, (source, source_split) in enumerate(homes):
        wanted = None if source_split == conversion.homes[source] else source_split
        if extras[row] or wanted:
            extra = RowExtra.parse(extras[row])
            extra.source_split = wanted
            if extra.covered and source:
                # What they say of the image's split in their sources would no longer hold.
                has_moved = rows.splits[row] != conversion.split
                was, now = before.slice(row, 1), curated.slice(row, 1)
                extra.covered = None if has_moved else _covered(was, now, source, rows, conversion)
            extras[row] = extra.encode()
    return with_columns(curated, {"extra": extras})


def _covered(
    before: pa.RecordBatch,
    after: pa.RecordBatch,
    source: str,
    rows: DatasetRows,
    conversion: Conversion,
) -> list[Record] | None:
    """The earlier sources' claims to one row, curated as it was."""
    schema = rows.schemas[source]
    claims = [Claim(source, next(rows_of(to_own(after, schema))), [])]
    for name, row, object_ids in next(claims_of(before, source, schema))[1:]:
        own_ids, extra = row["objects"]["id"], RowExtra.parse(row["extra"])
        # The objects go through under their places, which tells the ones that are left.
        numbered = row | {"objects": row["objects"] | {"id": list(range(len(own_ids)))}}
        home = (name, extra.source_split or conversion.homes[name])
        batch = batch_of([numbered], rows.schemas[name])
        (curated,) = rows_of(
            curate(batch, [home], conversion.curators, conversion.class_names, None)
        )
        places = list(map(int, curated["objects"]["id"]))
        curated["objects"]["id"] = [own_ids[place] for place in places]
        claims.append(Claim(name, curated, [object_ids[place] for place in places]))
    return covered_by(claims) or None
