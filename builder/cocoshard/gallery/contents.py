"""What a preview shows: a few of a dataset's row groups, or a sample of a source's rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.progress import progress
from cocoshard.base.values import id_text
from cocoshard.dataset.manifest import Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.shard_reader import ShardReader
from cocoshard.drawing.scene import Legend
from cocoshard.gallery.sampling import (
    COLUMNS,
    Candidate,
    Contents,
    ImageKey,
    Scan,
    Shown,
    choose,
    in_turns,
    problems_by_image,
    spread,
)
from cocoshard.join.source import no_rows_error
from cocoshard.pipeline.prepare import Prepared
from cocoshard.schema.arrays import indices, rows_of
from cocoshard.schema.columns import SOURCE_NAME

# A row group is some 24 MB, so fetching one is worth several pictures.
_PICTURES_PER_GROUP = 15
# Doubtful boxes come to light only as pictures are read, so a source this small is read whole.
SCAN_BYTES = 500_000_000
# How many bytes of pictures take as long to read as one of annotations takes to convert.
_JSON_COST = 10


class _Group(NamedTuple):
    split: str
    shard: int
    number: int


def of_dataset(dataset: Dataset, limit: int) -> Contents:
    manifest, problems = dataset.manifest, [problem for problem, _ in dataset.problems()]
    doubtful = problems_by_image(problems)
    scan = Scan(dataset.indexing().source_splits)
    reader = _Reader(dataset, scan)
    columns = [name for name in COLUMNS if name in manifest.features]
    groups = reader.pick(doubtful, limit)
    with progress("Reading", len(groups), "row group") as advance:
        for group in groups:
            table = reader.read(group, columns)
            scan.add(group.split, table, group, range(len(table)))
            advance(1)
    chosen = choose(scan.candidates, doubtful, limit)
    return Contents(
        location=dataset.store.url,
        is_dataset=True,
        legend=Legend.of(manifest.class_names, dataset.tables()),
        rows=manifest.rows(),
        classes={split: _classes(shards) for split, shards in manifest.splits().items()},
        problems=problems,
        scan=scan,
        count=len(chosen),
        shown=reader.rows(chosen),
    )


def _classes(shards: Sequence[Shard]) -> Counter[int]:
    total: Counter[int] = Counter()
    for shard in shards:
        total.update(shard.classes)
    return total


class _Reader:
    def __init__(self, dataset: Dataset, scan: Scan) -> None:
        self._dataset, self._scan, self._splits = dataset, scan, dataset.splits()
        self._groups = cache(self._open)

    def read(self, group: _Group, columns: Sequence[str] | None = None) -> pa.Table:
        return self._groups(group.split, group.shard).group(group.number, columns)

    def pick(self, doubtful: Iterable[ImageKey], limit: int) -> list[_Group]:
        """Some groups that hold doubtful rows, and others from all over each split."""
        budget = -(-limit // _PICTURES_PER_GROUP)
        picked: set[_Group] = set()
        for key in islice(doubtful, -(-limit // 2)):
            if len(picked) < -(-budget // 2):
                picked.update(self._holding(key))
        rows = sum(map(self._size, picked))
        for turn, group in enumerate(in_turns(map(self._all_over, self._splits))):
            if len(picked) >= budget and rows >= limit and turn >= min(len(self._splits), limit):
                break
            rows += 0 if group in picked else self._size(group)
            picked.add(group)
        order = list(self._splits)
        return sorted(picked, key=lambda group: (order.index(group.split), group))

    def rows(self, chosen: Sequence[Candidate]) -> Iterator[Shown]:
        for group, candidates in groupby(chosen, lambda candidate: candidate.group):
            assert isinstance(group, _Group)
            table = self.read(group).take([candidate.place for candidate in candidates])
            for batch in table.to_batches():
                yield from (Shown(group.split, row) for row in rows_of(batch))

    def _open(self, split: str, shard: int) -> ShardReader:
        return self._dataset.reader(self._splits[split][shard])

    def _size(self, group: _Group) -> int:
        return self._groups(group.split, group.shard).group_sizes[group.number]

    def _all_over(self, split: str) -> Iterator[_Group]:
        def within(shard: int) -> Iterator[_Group]:
            for number in spread(range(len(self._groups(split, shard).group_sizes))):
                yield _Group(split, shard, number)

        # Not `in_turns`, which would open every shard before giving the first group.
        shards = list(map(within, spread(range(len(self._splits[split])))))
        while shards:
            for groups in list(shards):
                if (group := next(groups, None)) is None:
                    shards.remove(groups)
                else:
                    yield group

    def _holding(self, key: ImageKey) -> Iterator[_Group]:
        if (index := self._index) is None:
            return
        own_ids = pc.coalesce(index["source_image_id"], index["image_id"])
        found = pc.and_(pc.equal(own_ids, key[1]), pc.equal(index["source_split"], key[0]))
        found = pc.and_(found, pc.equal(index[SOURCE_NAME], key[2])) if key[2] else found
        if (row := pc.index(found, True).as_py()) < 0:
            return
        for split, shards in self._splits.items():
            for number, shard in enumerate(shards):
                if 0 <= row < shard.rows:
                    ends = np.cumsum(self._groups(split, number).group_sizes)
                    yield _Group(split, number, int(np.searchsorted(ends, row, side="right")))
                row -= shard.rows

    @cached_property
    def _index(self) -> pa.Table | None:
        """Making one would read every image."""
        return self._dataset.stored_index


def of_source(prepared: Prepared, limit: int, whole: bool) -> Contents:
    source = prepared.source
    problems, scan = list(prepared.problems), Scan(prepared.indexing().source_splits)
    splits = {row: split for split, own in prepared.splits.items() for row in own.tolist()}
    rows = Counter(splits.values())
    picked = list(splits) if whole else _sample(prepared, problems_by_image(problems), limit)
    with progress("Reading", len(picked)) as advance:
        for split, group in groupby(picked, splits.__getitem__):
            places = {source.rows.ids[position]: position for position in group}
            rows[split] -= len(places)
            for batch in prepared.batches(
                split, indices(places.values()), problems.append, advance
            ):
                found = [places[image_id] for image_id in batch["image_id"].to_pylist()]
                scan.add(split, pa.Table.from_batches([batch]), split, found)
                rows[split] += len(found)
    if not scan.candidates:
        raise no_rows_error(source.location, problems)
    chosen = choose(scan.candidates, problems_by_image(problems), limit)
    return Contents(
        location=source.location,
        is_dataset=False,
        legend=Legend.of(source.class_names, source.tables),
        rows=+rows,
        classes=scan.classes,
        problems=problems,
        scan=scan,
        count=len(chosen),
        shown=_rows(prepared, chosen),
    )


def _sample(prepared: Prepared, doubtful: Iterable[ImageKey], limit: int) -> list[int]:
    """Rows known to be doubtful, then others from all over each split, as the budget allows."""
    rows = prepared.source.rows
    keys = zip(rows.source_splits, map(id_text, rows.ids), [None] * len(rows), strict=True)
    positions: dict[ImageKey, int] = {key: position for position, key in enumerate(keys)}
    flagged = [positions[key] for key in doubtful if key in positions][: -(-limit // 2)]
    splits = [own.tolist() for own in prepared.splits.values()]
    order = list(dict.fromkeys([*flagged, *in_turns(map(spread, splits))]))
    costs = np.cumsum((rows.image_bytes() + _JSON_COST * rows.annotation_bytes)[order])
    picked = set(order[: max(limit, int(np.searchsorted(costs, SCAN_BYTES)))])
    return [row for row in chain.from_iterable(splits) if row in picked]


def _rows(prepared: Prepared, chosen: Sequence[Candidate]) -> Iterator[Shown]:
    for split, group in groupby(chosen, lambda candidate: candidate.split):
        # Their problems were reported when they were scanned.
        for batch in prepared.batches(split, indices(c.place for c in group), lambda _: None):
            yield from (Shown(split, row) for row in rows_of(batch))
