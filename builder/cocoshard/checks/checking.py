"""Reading every row as a build would, and looking for images that are in two splits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa

from cocoshard.base.options import worker_count
from cocoshard.base.problems import Code, Problem
from cocoshard.base.progress import progress
from cocoshard.base.text import shown
from cocoshard.base.values import Record
from cocoshard.base.workers import map_ahead
from cocoshard.dataset.features import IMAGE_COLUMNS
from cocoshard.dataset.row_index import NAMING, RowIndexer, copies_across_splits, indexed_problem
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rules.prepare import Prepared
from cocoshard.writing.look_alikes import decode_thumbnail, look_alikes
from cocoshard.writing.shards import Counts

_file_of = itemgetter("split", SOURCE_NAME, "path")


def check_rows(
    prepared: Prepared, decode: bool, by_columns: bool
) -> tuple[dict[str, Counts], list[Problem], pa.Table]:
    """Each split's counts, the problems that only the rows show, and their row index.

    With `by_columns`, a leak names its rows by the columns that `--where` takes, and not by files.
    """
    problems: list[Problem] = []
    counts: dict[str, Counts] = defaultdict(Counts)
    indexes, decoded = [], list[_Decoded]()
    with progress("Checking", len(prepared.source.rows)) as advance:
        for split, positions in prepared.splits.items():
            indexer = RowIndexer(split, "", prepared.indexing())
            for batch in prepared.rows(split, positions).batches(problems.append, advance):
                counts[split].add(batch)
                indexer.add(batch)
                decoded += _decoded(batch) if decode else []
            indexes.append(indexer.table())
    index = pa.concat_tables(indexes)
    files = {file.split: file.path for file in reversed(prepared.source.origin.files)}
    leak = _leak_of_rows if by_columns else _leak_of_files
    for code, row, message in _image_faults(index, decoded, leak):
        problems.append(indexed_problem(code, row, message, files))
    return dict(counts), problems, index


class _Decoded(NamedTuple):
    thumbnail: Any
    errors: list[str]


def _decoded(batch: pa.RecordBatch) -> Iterator[_Decoded]:
    def decode(row: Record) -> _Decoded:
        found = [(file["path"], decode_thumbnail(file["bytes"])) for file in row.values() if file]
        errors = [
            f"{shown(path)} does not decode: {why}" for path, why in found if isinstance(why, str)
        ]
        return _Decoded(None if isinstance(found[0][1], str) else found[0][1], errors)

    columns = [name for name in IMAGE_COLUMNS if name in batch.schema.names]
    return map_ahead(decode, batch.select(columns).to_pylist(), worker_count(None))


def _leak_of_files(copy: Record, verb: str, first: Record) -> str:
    return f"{shown(copy['path'])} {verb} {shown(first['path'])} of {first['split']}"


def _leak_of_rows(copy: Record, verb: str, first: Record) -> str:
    def named(row: Record) -> str:
        values = (f"{name}={row[name]}" for name in ("image_id", SOURCE_NAME) if row[name])
        return f"{shown(row['file_name'])} of {row['split']} ({', '.join(values)})"

    return f"{named(copy)} {verb} {named(first)}"


def _image_faults(
    index: pa.Table, decoded: Sequence[_Decoded], leak: Callable[[Record, str, Record], str]
) -> Iterator[tuple[Code, Record, str]]:
    identical = set()
    for copy, first in copies_across_splits(index):
        identical.add(_file_of(copy))
        yield Code.IMAGE_IN_TWO_SPLITS, copy, leak(copy, "is identical to", first)
    if not decoded:
        return
    rows = index.select(NAMING).to_pylist()
    for row, (_, errors) in zip(rows, decoded, strict=True):
        yield from ((Code.UNDECODABLE_IMAGE, row, error) for error in errors)
    whole = (n for n, (thumbnail, _) in enumerate(decoded) if thumbnail is not None)
    earlier: list[int] = []
    for _, group in groupby(whole, lambda n: rows[n]["split"]):
        later = [n for n in group if _file_of(rows[n]) not in identical]
        pairs = look_alikes(*([decoded[n].thumbnail for n in side] for side in (later, earlier)))
        for copy, first in ((rows[later[a]], rows[earlier[b]]) for a, b in sorted(pairs.items())):
            yield Code.IMAGE_IN_TWO_SPLITS, copy, leak(copy, "looks like a copy of", first)
        earlier += later
