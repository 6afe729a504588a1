"""Which numbers in an object's other members are pixel coordinates, and scaling those.

A member's name may tell. Otherwise its numbers must: coordinates lie where their object does.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, cycle
from typing import Any, NamedTuple

from cocoshard.base.problems import Code, Problem, ask
from cocoshard.base.text import shown, words_of
from cocoshard.base.values import Record
from cocoshard.rows import rle
from cocoshard.rows.shapes import BOX_KEYS, MOST_SHARE

# What a name says, with its words joined by underscores. The first that fits counts.
_MEANINGS = {
    "other": r"(^|_)(3_d(_|$)|(ids?|indices|labels|classes|categories|attributes|tags|flags|scores"
    r"|probs|probabilities|logits|weights|embeddings?|features?|descriptors?|colou?rs?|rgba?"
    r"|histogram|visibility|frames|dimensions|rotation|quaternion|values)$)",
    # COCO-WholeBody has `face_kpts` and `face_box`, and CrowdHuman `vbox`.
    "triples": "(keypoints|kpts)$",
    "pairs": "(box|points|polygon|segmentation)$",
    "likely": "box|obb|poly|point|kpt|joint|landmark|corner|quad|vertices|contour|outline|segm|mask"
    "|coord|cent(er|re|roid)|(^|_)(r?rect|roi|xy)",
}
# The axis of each number in turn: across, down, or neither, as a visibility, an angle or a score.
_PAIRS, _TRIPLES, _TURNED_BOX = (0, 1), (0, 1, 2), (0, 1, 0, 1, 2)
_KEYS = [*(keys.split() for keys in chain(*BOX_KEYS.values())), ["x", "y"]]


class Scale(NamedTuple):
    old: tuple[int, int]
    new: tuple[int, int]

    @property
    def factors(self) -> tuple[float, float]:
        return self.new[0] / self.old[0], self.new[1] / self.old[1]


@lru_cache(maxsize=256)
def _meaning(name: str) -> str | None:
    words = "_".join(words_of(name))
    return next((meaning for meaning, names in _MEANINGS.items() if re.search(names, words)), None)


def names_other_numbers(name: str) -> bool:
    """Whether a member's name says that its lists hold no coordinates."""
    return _meaning(name) == "other"


class ObjectScaler(NamedTuple):
    """Scales the other members of one object, whose `box` is on the old size."""

    scale: Scale
    box: Sequence[float]
    # Its id, and its image's name.
    id: Any
    image: str

    def scaled(self, name: str, value: Any) -> Any:
        """A member's value with its coordinates scaled, at any depth. Whole numbers stay whole."""
        if type(value) is dict:
            return self._record(name, value)
        if type(value) is not list:
            return value
        if _are_numbers(value):
            return self._along(self._axes(name, value), value)
        lengths = {len(item) if _are_numbers(item) else 0 for item in value}
        if lengths in ({2}, {3}):  # These points are one shape, and are judged together.
            axes = self._axes(name, list(chain(*value)), lengths.pop())
            return [self._along(axes, point) for point in value]
        return [self.scaled(name, item) for item in value]

    def _record(self, name: str, record: Record) -> Record:
        if mask := rle.from_json(record):
            height, width = mask["size"]
            runs = rle.RunMask.of({"rle": rle.compressed(mask["counts"])}, width, height)
            if not runs or (width, height) != self.scale.old:
                return record
            counts = runs.counts(*self.scale.new)
            own = rle.compress(counts) if type(mask["counts"]) is str else counts
            return record | {"size": list(self.scale.new[::-1]), "counts": own}
        record = {key: self.scaled(f"{name}.{key}", item) for key, item in record.items()}
        named = {k.lower().replace("_", ""): k for k in record if type(record[k]) in (int, float)}
        spelling = next((keys for keys in _KEYS if named.keys() >= set(keys)), None)
        if not spelling or "z" in named:
            return record
        numbers = [record[named[key]] for key in spelling]
        numbers = self._along(self._axes(name, numbers, 2, is_keyed=True), numbers)
        return record | dict(zip(map(named.get, spelling), numbers, strict=True))

    def _along(self, axes: Sequence[int], numbers: list[Any]) -> list[Any]:
        factors = cycle([(*self.scale.factors, 1)[axis] for axis in axes] or [1])
        pairs = zip(numbers, factors, strict=False)
        return [round(n * f) if type(n) is int and f != 1 else n and n * f for n, f in pairs]

    def _axes(
        self, name: str, values: list[Any], length: int = 0, is_keyed: bool = False
    ) -> Sequence[int]:
        """The axes of some numbers, or none if they stay. `length` is a point's, if it is known."""
        meaning = _meaning(name) or ("likely" if is_keyed else None)
        if meaning == "other" or len(values) < 2:
            return ()
        numbers = [n if n and math.isfinite(n) else 0 for n in values]
        readings = list(_readings(numbers, length, meaning))
        if meaning in ("pairs", "triples") and readings:
            return () if _are_shares(numbers, readings[0]) else readings[0]
        if any(_are_shares(numbers, axes) for axes in (*readings, _PAIRS)):
            return ()
        # Pairs of whole numbers may be anything, such as the joints that a skeleton connects.
        may_be_part = bool(meaning or (length and any(n % 1 for n in numbers)))
        for axes in readings:
            if any(self._holds(box, may_be_part) for box in _extents(numbers, axes)):
                return axes
        # An embedding has many negative numbers, and a time or an id is beyond any picture.
        is_signed = len(numbers) > 16 and 4 * sum(n < 0 for n in numbers) > len(numbers)
        if not meaning and (is_signed or max(numbers) > 4 * max(self.scale.old)):
            return ()
        message = (
            f"it changes its size, and its object {self.id} has {shown(values)} in {shown(name)}, "
            "which may or may not be pixel coordinates. Rename that key in the source. One that "
            "ends in _points is scaled as x, y, one in _kpts as x, y, v, and one in _values stays "
            "as it is."
        )
        ask(Problem(Code.DOUBTFUL_BOX_FORMAT, self.image, "", message))
        return ()

    def _holds(self, extent: Sequence[float], may_be_part: bool) -> bool:
        """Whether an extent lies on the object. Unless it may be a part, it must be as large."""
        return all(
            start - side / 2 <= low <= high <= start + 1.5 * side
            and (may_be_part or high - low >= side / 2 > 0)
            for start, side, low, high in zip(
                self.box[:2], self.box[2:], extent[:2], extent[2:], strict=True
            )
        )


def _are_numbers(value: Any) -> bool:
    return type(value) is list and {int, float, type(None)}.issuperset(map(type, value))


def _are_shares(numbers: list[float], axes: Sequence[int]) -> bool:
    return all(abs(n) <= MOST_SHARE for n, axis in zip(numbers, cycle(axes)) if axis < 2)


def _readings(numbers: list[float], length: int, meaning: str | None) -> Iterator[Sequence[int]]:
    """The ways in which some numbers can be coordinates, the likeliest first."""
    are_pairs = length != 3 and not len(numbers) % 2
    are_triples = length != 2 and not len(numbers) % 3 and not (are_pairs and meaning == "pairs")
    if are_triples and (meaning == "triples" or all(0 <= n <= 2 for n in numbers[2::3])):
        yield _TRIPLES
    if are_pairs:
        yield _PAIRS
    elif len(numbers) == len(_TURNED_BOX):
        yield _TURNED_BOX


def _extents(numbers: list[float], axes: Sequence[int]) -> Iterator[Sequence[float]]:
    """The corners of what some numbers would cover, as points and as each form of box."""
    numbers, step = (numbers[:4], 2) if axes is _TURNED_BOX else (numbers, len(axes))
    # A point that is not labelled is at 0, 0 or at -1, -1.
    if points := [p for p in zip(numbers[::step], numbers[1::step], strict=True) if max(p) > 0]:
        xs, ys = zip(*points, strict=True)
        yield min(xs), min(ys), max(xs), max(ys)
    if len(numbers) == 4:
        x, y, width, height = numbers
        yield x, y, x + width, y + height
        # A turned box's width may lie along either axis.
        for across, down in ((width, height), (height, width)):
            yield x - across / 2, y - down / 2, x + across / 2, y + down / 2
