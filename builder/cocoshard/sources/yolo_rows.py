"""What the numbers of a YOLO source's rows mean.

Their count does not say: twelve are a hexagon, or a box and four landmarks. `choose_reading`
therefore finds the one `Reading` that fits the whole source, and a row that it does not fit is
unreadable.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from operator import mul
from typing import NamedTuple

from cocoshard.base.errors import SourceError
from cocoshard.base.text import shown
from cocoshard.base.values import Record
from cocoshard.rows.shapes import count_labelled
from cocoshard.sources.label_records import Fault, outlined
from cocoshard.sources.labels import Size, lines_of

# A rotated box's corners may lie well outside the image, but no share is this large.
_MOST_SHARE = 2.0
_VISIBILITIES = frozenset((0.0, 1.0, 2.0))
# The share of rows that a reading must fit. The others may be mistakes.
_NEARLY_ALL = 0.8
# How far from a box's centre its keypoints may lie, as a share of its size.
_REACH = 0.7
_SEVERAL_BOXES = "it holds several boxes; give each a line of its own"
_ANGLE = (
    "its box is followed by what seems to be an angle, whose unit and direction no file states; "
    "write each rotated box as its four corners, as Ultralytics does"
)
_IN_DOUBT = (
    "its last number may be {}, and nothing settles which; say so in the dataset's YAML, with {}"
)
_SCORE_OR_ID = _IN_DOUBT.format(
    "a confidence or a track id", "`last_number: score` or `last_number: track_id`"
)
_ID_OR_ANGLE = _IN_DOUBT.format(
    "a track id or an angle", "`last_number: track_id`, or write rotated boxes as four corners"
)
# If angles would have repeated within a file this often and these numbers never do, they are ids.
_TELLING_REPEATS = 5


class Row(NamedTuple):
    path: str
    line: int
    label: int
    # Those after the class.
    numbers: list[float]
    text: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line} ({shown(self.text.strip(), 60)})"


def parse_rows(path: str, data: bytes, classes: int) -> tuple[list[Row], list[Fault]]:
    """The rows of a label file, and its other lines. A class number must be under `classes`."""
    rows, faults = [], []
    for number, line in enumerate(lines_of(data), 1):
        if not (words := line.split()):
            continue
        try:
            label, *numbers = map(float, words)
        except ValueError:
            label, numbers = math.nan, []
        if not math.isfinite(sum(numbers, label)) or "_" in line:
            why = "is not numbers with spaces between them and points for decimals"
        elif len(numbers) < 4:
            why = "has too few numbers for a class and a box"
        elif not (label.is_integer() and 0 <= label < classes):
            why = f"does not start with a whole class number from 0 to {classes - 1:,}"
        else:
            rows.append(Row(path, number, int(label), numbers, line))
            continue
        faults.append(Fault(number, f"line {number} is left out: {shown(line.strip(), 60)} {why}"))
    return rows, faults


def looks_like_labels(head: bytes) -> bool:
    """Whether any of the first lines is a class and four or more numbers."""
    return bool(parse_rows("", head[:8192], 2**31)[0])


@dataclass(frozen=True)
class Reading:
    """How to read the rows that have more than a box. By default they are polygons."""

    # The field that stands before the shape, if one does.
    first: str = ""
    # How many keypoints follow the box, and how many numbers each has. A count of 0 is any count.
    keypoints: tuple[int, int] | None = None
    # The field that one more number after the shape is.
    last: str = "score"
    # Whether polygons have that number. If few do, those have lost one.
    polygons_have_last: bool = True
    # Whether a row with an even count of numbers ends in a score and a track id.
    is_tracked: bool = False
    # Why no such row can be read.
    refusal: str = ""

    def parts(self, numbers: list[float]) -> tuple[list[float], list[float]]:
        """A row's shape, and the numbers after it. Raises `ValueError`, with the cause."""
        count = len(numbers)
        if self.keypoints and count > 4:
            points, step = self.keypoints
            end = 4 + points * step if points else count
            if not (end <= count <= end + 2 if points else _has_visibilities(numbers)):
                raise ValueError(f"it has {count + 1} numbers, unlike the source's poses")
        else:
            end = count - (count % 2 or 2 * (self.is_tracked and count > 4))
            if 4 < end < count and not self.polygons_have_last:
                raise ValueError("its last point has no y")
        return numbers[:end], numbers[end:]

    def object_of(self, numbers: list[float], size: Size) -> Record:
        """The object of a row, in pixels. Raises `ValueError`, with the cause."""
        fields = []
        if self.refusal and len(numbers) > 4:
            raise ValueError(self.refusal)
        if self.first and len(numbers) > 4:
            fields, numbers = [(self.first, numbers[0])], numbers[1:]
        shape, rest = self.parts(numbers)
        if len(shape) == 4:
            found = _box(shape, size)
        elif self.keypoints:
            points = _keypoints(shape[4:], size, self.keypoints[1])
            found = _box(shape, size)
            found.update(keypoints=points, num_keypoints=count_labelled(points))
        else:
            _require_shares(shape)
            found = outlined([list(map(mul, shape, size * (len(shape) // 2)))])
        fields += zip(("score", "track_id") if rest[1:] else (self.last,), rest, strict=False)
        for name, value in fields:
            if not (_is_score if name == "score" else _is_id)(value):
                raise ValueError(f"it has {value:g} where a {name.replace('_', ' ')} belongs")
            found[name] = value if name == "score" else int(value)
        return found


def choose_reading(rows: Sequence[Row], kpt_shape: tuple[int, int] | None, last: str) -> Reading:
    """The reading that fits these rows, each of which has more than a box.

    `kpt_shape` and `last`, the field of one more number, are what the source's YAML says.
    """
    if not rows:
        return Reading(keypoints=kpt_shape)
    if first := _first_field(rows):
        rest = [row._replace(numbers=row.numbers[1:]) for row in rows if len(row.numbers) > 5]
        return replace(choose_reading(rest, kpt_shape, last), first=first)
    if kpt_shape:
        return _with_last(Reading(keypoints=kpt_shape), rows, last)
    if _share(rows, _holds_boxes) > 0.5:
        return Reading(refusal=_SEVERAL_BOXES)
    if _share(rows, lambda row: _has_visibilities(row.numbers)) > 0.5:
        return Reading(keypoints=(0, 3))
    if shape := _keypoint_shape(rows):
        return _with_last(Reading(keypoints=shape), rows, last)
    even = [row.numbers for row in rows if len(row.numbers) % 2 == 0]
    if _are_tracked(even):
        return _with_last(Reading(is_tracked=True), rows, last)
    if _share(rows, lambda row: len(row.numbers) == 6) >= _NEARLY_ALL and _are_angles(
        n[4] for n in even if _is_box(n) and _is_score(n[5])
    ):
        return Reading(refusal=_ANGLE)
    odd = [len(row.numbers) % 2 for row in rows if len(row.numbers) > 5]
    return _with_last(Reading(polygons_have_last=2 * sum(odd) >= len(odd)), rows, last)


def _share(rows: Sequence[Row], fits: Callable[[Row], bool]) -> float:
    return sum(map(fits, rows)) / len(rows)


def _is_score(number: float) -> bool:
    return 0 <= number <= 1


def _is_id(number: float) -> bool:
    """Trackers write -1 for an object that they do not know."""
    return number.is_integer() and -1 <= number < 2**53


def _is_box(numbers: Sequence[float]) -> bool:
    """Whether the first four numbers are the centre and the size of a box within the image."""
    x, y, across, down = numbers[:4]
    return min(across, down) > 0 and max(abs(x - 0.5) + across / 2, abs(y - 0.5) + down / 2) < 0.55


def _first_field(rows: Sequence[Row]) -> str:
    """The field that the rows have between the class and the shape, if any."""

    def has_id(row: Row) -> bool:
        return _is_id(row.numbers[0]) and max(map(abs, row.numbers[1:5])) < _MOST_SHARE

    are_boxes = _share(rows, lambda row: len(row.numbers) == 5) >= _NEARLY_ALL
    if _share(rows, has_id) >= _NEARLY_ALL:
        # A polygon may start on the image's edge, where x is 0 or 1. No box has its centre there.
        return "track_id" if are_boxes or not all(_is_score(r.numbers[0]) for r in rows) else ""
    fits = _share(rows, lambda row: _is_score(row.numbers[0]) and _is_box(row.numbers[-4:]))
    is_better = fits >= _NEARLY_ALL and fits > _share(rows, lambda row: _is_box(row.numbers))
    return "score" if are_boxes and is_better else ""


def _holds_boxes(row: Row) -> bool:
    """Whether a row is several that lack their line breaks."""
    numbers, count = row.numbers, len(row.numbers)
    if count % 5 == 4 and all(map(_is_id, numbers[4::5])):
        return all(_is_box(numbers[n : n + 4]) for n in range(0, count, 5))
    if count % 4 or not all(_is_box(numbers[n : n + 4]) for n in range(0, count, 4)):
        return False
    if count == 8 and abs(sum(numbers[:2] + numbers[4:6]) * 2 - sum(numbers)) < 0.01:
        return False  # It is a rotated box, whose diagonals have one middle.
    # With no space between them either, each class is a last digit of the height before it.
    digits = [len(word.partition(".")[2]) for word in row.text.split()[1:]]
    heights = digits[3:-1:4]
    del digits[3:-1:4]
    return min(heights, default=0) > max(digits)


def _has_visibilities(numbers: list[float]) -> bool:
    return len(numbers) % 3 == 1 and _VISIBILITIES.issuperset(numbers[6::3])


def _keypoint_shape(rows: Sequence[Row]) -> tuple[int, int] | None:
    """The `kpt_shape` of rows that are plainly a box and points, and no polygon."""
    ((count, _),) = Counter(len(row.numbers) for row in rows).most_common(1)
    alike = [row.numbers for row in rows if len(row.numbers) == count]
    shapes: list[tuple[int, int]] = []
    if len(alike) < _NEARLY_ALL * len(rows):
        return None
    has_ids = all(_is_id(n[-1]) for n in alike) and any(n[-1] > 1 for n in alike)
    for step in (2, 3):
        points, more = divmod(count - 4 - has_ids, step)
        # A lone triple and a score would fit wherever two pairs do.
        if more > 1 or points * len(rows) < 4 or (points == more == 1 and shapes):
            continue
        found = [_as_pose(numbers, points, step) for numbers in alike]
        fits = len(found) - found.count(None)
        if fits >= _NEARLY_ALL * len(rows) and 3 * found.count(True) >= fits:
            shapes.append((points, step))
    if shapes[1:]:
        ways = " or ".join(f"{n} points of {step} numbers" for n, step in shapes)
        raise SourceError(
            f"{rows[0]} is a box and {ways}, and the other rows fit both too. Say which in the "
            f"dataset's YAML, such as with `kpt_shape: {list(shapes[0])}`."
        )
    return shapes[0] if shapes else None


def _as_pose(numbers: list[float], count: int, step: int) -> bool | None:
    """True for a row that is plainly a box and keypoints, False if it may be, None if it is not."""
    x, y, across, down = numbers[:4]

    def distance(point: Sequence[float]) -> float:
        return max(abs(point[0] - x) / across, abs(point[1] - y) / down)

    every = (numbers[n : n + step] for n in range(4, 4 + count * step, step))
    # A point that is not labelled, or that a model is unsure of, may be anywhere.
    points = [p for p in every if max(p[:2]) > 0 and (step == 2 or not 0 <= p[2] < 0.1)]
    if not _is_box(numbers):
        return None
    if sum(distance(point) <= _REACH for point in points) < _NEARLY_ALL * len(points):
        return None
    if not points:
        return step == 2 or None
    # As a polygon, it would have a spike to the box's size, or cross itself.
    gap = min(math.dist((across, down), point[:2]) for point in ((x, y), *points))
    has_spike = gap > max(math.dist((x, y), point[:2]) for point in points)
    return (has_spike and distance((across, down)) > _REACH) or _crosses_itself(numbers[:24])


def _crosses_itself(numbers: list[float]) -> bool:
    """Whether two sides cross in the line through these points."""
    points = list(map(complex, numbers[::2], numbers[1::2]))

    def parts(a: complex, b: complex, c: complex, d: complex) -> bool:
        return ((c - a) * (b - a).conjugate()).imag * ((d - a) * (b - a).conjugate()).imag < -1e-12

    return any(parts(*p, *q) and parts(*q, *p) for p, q in combinations(pairwise(points), 2))


def _are_tracked(rows: Sequence[list[float]]) -> bool:
    """Whether these rows end in a score and a track id, and not in a point on the image's edge."""
    fitting = [n for n in rows if _is_score(n[-2]) and _is_id(n[-1])]
    is_evident = any(n[-1] > 1 for n in fitting) or all(len(n) == 6 and _is_box(n) for n in rows)
    return bool(fitting) and len(fitting) >= _NEARLY_ALL * len(rows) and is_evident


def _are_angles(numbers: Iterable[float]) -> bool:
    """Whether too many of these numbers lie outside 0 to 1 for scores or coordinates."""
    fits = [-0.05 < number < 1.05 for number in numbers if number]
    return sum(fits) < 0.9 * len(fits)


def _with_last(reading: Reading, rows: Sequence[Row], given: str) -> Reading:
    """The reading, with the field that one more number after the shape is."""
    if given:
        return replace(reading, last=given)
    (points, step), count = reading.keypoints or (0, 0), len(rows)
    if points:
        rows = [row for row in rows if len(row.numbers) == 5 + points * step]
    else:
        rows = [r for r in rows if len(r.numbers) % 2 and abs(r.numbers[0]) < _MOST_SHARE]
    # Among polygons, a few such rows are mistakes, each of which is refused by itself.
    are_boxes = 2 * sum(len(row.numbers) == 5 for row in rows) > count
    ids = [(row.path, row.label, row.numbers[-1]) for row in rows if _is_id(row.numbers[-1])]
    known, values = [own for own in ids if own[-1] >= 0], {own[-1] for own in ids}
    # No track is twice in one frame.
    are_apart = len(set(known)) >= 0.998 * len(known)
    if len(ids) >= _NEARLY_ALL * len(rows) and not all(map(_is_score, values)):
        # Nor are tracks numbered in steps of five.
        if are_apart and (max(values) <= 10 or any(n % 5 for n in values)):
            is_doubted = are_boxes and _may_be_degrees(known)
            return replace(reading, last="track_id", refusal=_ID_OR_ANGLE if is_doubted else "")
    elif 2 * len(ids) > count and len(ids) == len(rows):
        # Of zeros and ones, only ones that no tracker would write are plainly confidences.
        has_points = any("." in row.text.split()[-1] for row in rows)
        is_plain = values == {1} and (has_points or not are_apart)
        return reading if is_plain else replace(reading, refusal=_SCORE_OR_ID)
    elif not _are_angles(row.numbers[-1] for row in rows):
        return reading
    return replace(reading, refusal=_ANGLE) if are_boxes else reading


def _may_be_degrees(ids: Sequence[tuple[str, int, float]]) -> bool:
    """Whether whole numbers, each with its file and class, may differ within a file by chance."""

    def pairs(items: Iterable[object]) -> int:
        return sum(math.comb(count, 2) for count in Counter(items).values())

    numbers = [own[-1] for own in ids]
    if not 10 < max(numbers, default=0) <= 360:
        return False
    chance = max(1 / max(numbers), pairs(numbers) / max(1, math.comb(len(ids), 2)))
    return chance * pairs(own[:2] for own in ids) < _TELLING_REPEATS


def _keypoints(numbers: list[float], size: Size, step: int) -> list[float]:
    """Keypoints of `step` numbers each, as COCO has them."""
    xs, ys = numbers[::step], numbers[1::step]
    if step == 3:
        marks = numbers[2::3]
    else:
        marks = [2.0 * (min(x, y) >= 0 < x + y) for x, y in zip(xs, ys, strict=True)]
    points: list[float] = []
    for x, y, mark in zip(xs, ys, marks, strict=True):
        if mark:
            _require_shares([x, y])
        points += (x * size[0], y * size[1], mark) if mark or step == 3 else (0.0, 0.0, 0.0)
    return points


def _require_shares(numbers: list[float]) -> None:
    if max(numbers) >= _MOST_SHARE or min(numbers) <= -_MOST_SHARE:
        raise ValueError(
            f"it has {max(numbers, key=abs):g}, which looks like pixels, where YOLO has shares of "
            "the image's size from 0 to 1"
        )


def _box(numbers: list[float], size: Size) -> Record:
    width, height = size
    x, y, across, down = box = numbers[:4]
    _require_shares(box)
    box = [(x - across / 2) * width, (y - down / 2) * height, across * width, down * height]
    return {"bbox": box, "area": box[2] * box[3]}
