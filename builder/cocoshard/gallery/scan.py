"""A first look at rows, without their pictures: what to choose from, and what to chart."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from cocoshard.base.problems import LEAVES_IMAGE_OUT, Problem
from cocoshard.base.values import id_text, loads
from cocoshard.coco.records import Indices
from cocoshard.coco.restore import home_split

# An image as problems name it: its split in the source, and its id as text.
ImageKey: TypeAlias = tuple[str | None, str]

COLUMNS = ("image_id", "objects", "segments", "extra")
# A box's size is the side of a square of its area. COCO's small ends at 32, and medium at 96.
SIZE_EDGES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024)


class Candidate(NamedTuple):
    split: str
    key: ImageKey
    labels: frozenset[int]
    # Where to find the row again.
    group: Hashable
    place: int


class Scan:
    def __init__(self, source_splits: Sequence[str]) -> None:
        self._source_splits = list(dict.fromkeys(source_splits))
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
            categories = column.field("category").flatten().to_numpy()
            boxes = column.field("bbox").flatten().flatten().to_numpy().reshape(-1, 4)
            self.classes[split].update(categories.tolist())
            self.sizes[split].update(zip(categories.tolist(), _bins(boxes).tolist(), strict=True))
        ids, extras = table["image_id"].to_pylist(), table["extra"].to_pylist()
        for image_id, extra, found, place in zip(ids, extras, labels, places, strict=True):
            key = self.key_of(split, image_id, extra)
            self.candidates.append(Candidate(split, key, frozenset(found), group, place))

    def key_of(self, split: str, image_id: Any, extra: str | None) -> ImageKey:
        named = extra and loads(extra).get("source_split")
        return named or home_split(split, self._source_splits), id_text(image_id)


def problems_by_image(problems: Sequence[Problem]) -> dict[ImageKey, list[Problem]]:
    """Codes take turns, the rarest first, so that a common one does not hide the others."""
    by_code = defaultdict(list)
    for problem in problems:
        if problem.image_id is not None and problem.code not in LEAVES_IMAGE_OUT:
            by_code[problem.code].append(((problem.split, problem.image_id), problem))
    turns = [pair for group in sorted(by_code.values(), key=len) for pair in enumerate(group)]
    found: dict[ImageKey, list[Problem]] = {}
    for _, (key, problem) in sorted(turns, key=lambda turn: turn[0]):
        found.setdefault(key, []).append(problem)
    return found


def _bins(boxes: Any) -> Indices:
    with np.errstate(all="ignore"):
        sides = np.nan_to_num(np.sqrt(boxes[:, 2].clip(0) * boxes[:, 3].clip(0)))
    return np.asarray(np.searchsorted(SIZE_EDGES, sides, side="right"))
