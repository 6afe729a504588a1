"""Reading every row as a build would, and looking for images that are in two splits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.options import worker_count
from cocoshard.base.problems import Code, Problem
from cocoshard.base.progress import progress
from cocoshard.base.text import shown
from cocoshard.base.values import Record
from cocoshard.dataset.features import IMAGE_COLUMNS
from cocoshard.dataset.row_index import NAMING, copies_across_splits
from cocoshard.pipeline.prepare import Prepared
from cocoshard.pipeline.shard_task import Counts


def check_rows(
    prepared: Prepared, decode: bool
) -> tuple[dict[str, Counts], list[Problem], pa.Table]:
    problems: list[Problem] = []
    counts: dict[str, Counts] = defaultdict(Counts)
    indexes, decoded = [], list[_Decoded]()
    with progress("Checking", len(prepared.source.rows)) as advance:
        for split, positions in prepared.splits.items():
            indexer = prepared.indexer(split)
            for batch in prepared.batches(split, positions, problems.append, advance):
                counts[split].add(batch)
                indexer.add(batch)
                decoded += _decoded(batch) if decode else []
            indexes.append(indexer.table())
    index = pa.concat_tables(indexes)
    files = {file.split: file.path for file in reversed(prepared.source.files)}
    for code, row, message in _image_faults(index, decoded):
        split, source = row["source_split"], row["source_name"]
        image_id, file = (
            row["source_image_id"] or row["image_id"],
            row["path"] if source else files[split],
        )
        problems.append(Problem(code, file, image_id, message, split, image_id, source))
    return dict(counts), problems, index


class _Decoded(NamedTuple):
    thumbnail: Any
    errors: list[str]


def _decoded(batch: pa.RecordBatch) -> Iterator[_Decoded]:
    from cocoshard.pipeline.look_alikes import decode_thumbnail  # Only this needs Pillow.

    def decode(row: Record) -> _Decoded:
        found = [(file["path"], decode_thumbnail(file["bytes"])) for file in row.values() if file]
        errors = [
            f"{shown(path)} does not decode: {why}" for path, why in found if isinstance(why, str)
        ]
        return _Decoded(None if isinstance(found[0][1], str) else found[0][1], errors)

    columns = [name for name in IMAGE_COLUMNS if name in batch.schema.names]
    return map_ahead(decode, batch.select(columns).to_pylist(), worker_count(None))


def _image_faults(
    index: pa.Table, decoded: Sequence[_Decoded]
) -> Iterator[tuple[Code, Record, str]]:
    identical = set()
    for copy, first in copies_across_splits(index):
        identical.add((copy["split"], copy["path"]))
        message = (
            f"{shown(copy['path'])} is identical to {shown(first['path'])} of {first['split']}"
        )
        yield Code.IMAGE_IN_TWO_SPLITS, copy, message
    if not decoded:
        return
    from cocoshard.pipeline.look_alikes import look_alikes

    rows = index.select(NAMING).to_pylist()
    for row, (_, errors) in zip(rows, decoded, strict=True):
        yield from ((Code.UNDECODABLE_IMAGE, row, error) for error in errors)
    whole = (n for n, (thumbnail, _) in enumerate(decoded) if thumbnail is not None)
    earlier: list[int] = []
    for _, group in groupby(whole, lambda n: rows[n]["split"]):
        later = [n for n in group if (rows[n]["split"], rows[n]["path"]) not in identical]
        pairs = look_alikes(*([decoded[n].thumbnail for n in side] for side in (later, earlier)))
        for copy, first in ((rows[later[a]], rows[earlier[b]]) for a, b in sorted(pairs.items())):
            message = (
                f"{shown(copy['path'])} looks like a copy of {shown(first['path'])} of "
                f"{first['split']}"
            )
            yield Code.IMAGE_IN_TWO_SPLITS, copy, message
        earlier += later
