"""A first look at rows without their images, and the choice of some to show, always the same."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from cocoshard.base.packed import Indices
from cocoshard.base.problems import LEAVES_IMAGE_OUT, Problem
from cocoshard.base.values import Record, id_text
from cocoshard.drawing.scene import Legend
from cocoshard.schema.columns import SOURCE_NAME
from cocoshard.schema.extra import RowExtra
from cocoshard.schema.objects import counted_objects

# An image as problems name it: its split and its id in its source, and that source's name.
ImageKey: TypeAlias = tuple[str | None, str, str | None]

COLUMNS = ("image_id", "objects", "segments", SOURCE_NAME, "extra")
NAMING = ("image_id", SOURCE_NAME, "extra")
# A box's size is the side of a square of its area. COCO's small ends at 32, and medium at 96.
SIZE_EDGES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
T = TypeVar("T")


class Candidate(NamedTuple):
    split: str
    key: ImageKey
    labels: frozenset[int]
    # Where to find the row again.
    group: Hashable
    place: int


class Scan:
    def __init__(self, source_splits: Mapping[str | None, Sequence[str]]) -> None:
        self._source_splits = source_splits
        self.has_segments = False
        self.candidates: list[Candidate] = []
        # By split: objects by class index, and by class index and size.
        self.classes: dict[str, Counter[int]] = defaultdict(Counter)
        self.sizes: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)

    def add(self, split: str, table: pa.Table, group: Hashable, places: Sequence[int]) -> None:
        self.has_segments = "segments" in table.column_names
        labels: list[set[int]] = [set() for _ in places]
        for name in {"objects", "segments"}.intersection(table.column_names):
            column = table[name].combine_chunks()
            for found, more in zip(labels, column.field("category").to_pylist(), strict=True):
                found.update(more)
        categories, boxes = counted_objects(table)
        self.classes[split].update(categories.tolist())
        self.sizes[split].update(zip(categories.tolist(), _bins(boxes).tolist(), strict=True))
        for key, found, place in zip(self.keys_of(split, table), labels, places, strict=True):
            self.candidates.append(Candidate(split, key, frozenset(found), group, place))

    def keys_of(self, split: str, table: pa.Table) -> list[ImageKey]:
        names = [name for name in NAMING if name in table.column_names]
        return [self.key_of(split, row) for row in table.select(names).to_pylist()]

    def key_of(self, split: str, row: Record) -> ImageKey:
        source = None if None in self._source_splits else row[SOURCE_NAME]
        extra = RowExtra.parse(row["extra"])
        own_id = (extra.ids or {}).get("image", row["image_id"])
        return extra.split_in_source(split, self._source_splits[source]), id_text(own_id), source


def problems_by_image(problems: Sequence[Problem]) -> dict[ImageKey, list[Problem]]:
    """Codes take turns, the rarest first, so that a common one does not hide the others."""
    by_code = defaultdict(list)
    for problem in problems:
        if problem.image_id is not None and problem.code not in LEAVES_IMAGE_OUT:
            by_code[problem.code].append(
                ((problem.split, problem.image_id, problem.source), problem)
            )
    turns = [pair for group in sorted(by_code.values(), key=len) for pair in enumerate(group)]
    found: dict[ImageKey, list[Problem]] = {}
    for _, (key, problem) in sorted(turns, key=lambda turn: turn[0]):
        found.setdefault(key, []).append(problem)
    return found


def _bins(boxes: Any) -> Indices:
    with np.errstate(all="ignore"):
        sides = np.nan_to_num(np.sqrt(boxes[:, 2].clip(0) * boxes[:, 3].clip(0)))
    return np.asarray(np.searchsorted(SIZE_EDGES, sides, side="right"))


def choose(
    candidates: Sequence[Candidate], doubtful: Iterable[ImageKey], limit: int
) -> list[Candidate]:
    """Up to half are doubtful, some add a missing class, and the rest are spread."""
    by_key = {candidate.key: candidate for candidate in candidates}
    flagged = (by_key[key] for key in doubtful if key in by_key)
    chosen = dict.fromkeys(islice(flagged, -(-limit // 2)))
    by_split = defaultdict(list)
    for candidate in candidates:
        by_split[candidate.split].append(candidate)
    fair = list(in_turns(map(spread, by_split.values())))
    labels = {label for candidate in chosen for label in candidate.labels}
    for candidate in fair:
        if len(chosen) < limit * 3 // 4 and not candidate.labels <= labels:
            chosen[candidate] = None
            labels |= candidate.labels
    rest = (candidate for candidate in fair if candidate not in chosen)
    wanted = {*chosen, *islice(rest, limit - len(chosen))}
    return [candidate for candidate in candidates if candidate in wanted]


def spread(items: Sequence[T]) -> Iterator[T]:
    """All the items, in an order whose every beginning covers the whole evenly."""
    bits = (len(items) - 1).bit_length()
    places = (int(f"{number:0{bits}b}"[::-1], 2) for number in range(1 << bits))
    return (items[place] for place in places if place < len(items))


def in_turns(iterables: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for item in chain.from_iterable(zip_longest(*iterables)) if item is not None)


class Shown(NamedTuple):
    split: str
    row: Record


@dataclass(frozen=True)
class Contents:
    location: str
    is_dataset: bool
    legend: Legend
    rows: Mapping[str, int]
    # By split, then by class index: for all of a dataset, and for what was scanned of a source.
    classes: Mapping[str, Mapping[int, int]]
    problems: Sequence[Problem]
    scan: Scan
    count: int
    # Read as they are drawn, so that only a few pictures are held at their full size.
    shown: Iterator[Shown]
