"""An object's polygons, keypoints and box: reading the forms that sources have, and geometry."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, cycle, starmap
from operator import mul, sub
from typing import Annotated, Any

import msgspec

from cocoshard.base.options import BoxFormat, choices_of
from cocoshard.base.values import Record, without
from cocoshard.rows import rle
from cocoshard.rows.columns import BY_RECORD, SourceFile
from cocoshard.rows.records import (
    NOTES,
    Field,
    Float,
    misfits,
    replace_value,
    to_float,
    to_floats,
)

# The members of Detectron2's `BoxMode`, whose name or number it writes in each record.
_MODE_NAMES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")
_MODES: dict[Any, str] = dict(enumerate(("xyxy", "xywh", "xyxyn", "xywhn", "cxcywha")))
_MODES |= {name: _MODES[number] for number, name in enumerate(_MODE_NAMES)}
DECLARING_KEYS = ("bbox_format", "box_format", "bbox_mode", "bounding_box_format")
# Other tools' names for each box format, in lower case and without punctuation.
_ALIASES = {
    "xywh": ("ltwh", "coco", "xywidthheight", "xminyminwidthheight"),
    "xyxy": ("ltrb", "x1y1x2y2", "pascalvoc", "xminyminxmaxymax"),
    "yxyx": ("tlbr", "y1x1y2x2", "yminxminymaxxmax"),
    "yxyxn": ("relyxyx",),
    "xyxyn": ("albumentations", "relxyxy"),
    "xywhn": ("relxywh",),
    "cxcywhn": ("yolo",),
    "cxcywh": ("centerxywh",),
}
_DECLARED = {
    name: form for form in choices_of(BoxFormat) for name in (form, *_ALIASES.get(form, ()))
}
# The keys of a box that is written as an object, in lower case and without underscores.
BOX_KEYS = {
    "xywh": ("x y w h", "x y width height", "left top width height", "xmin ymin width height"),
    "xyxy": ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom"),
    "cxcywh": ("cx cy w h", "cx cy width height", "xcenter ycenter width height"),
}
# The largest number that is taken for a share of the size, since shares pass the edge a little.
MOST_SHARE = 1.05


def to_mask(value: Any) -> Any:
    """Return a `segmentation` as polygons or RLE, or None if it is neither."""
    if type(value) is list and len(value) == 1 and type(value[0]) is dict:
        value = value[0]
    if type(value) is dict:
        return rle.from_json(value)
    if type(value) is not list:
        return None
    if value and (flat := to_floats(value)) is not None:
        return [flat]
    polygons = [to_floats(polygon) or flatten_numbers(polygon) for polygon in value]
    if len(polygons) > 2 and all(p is not None and len(p) == 2 for p in polygons):
        return [flatten_numbers(polygons)]  # One polygon, as a list of points.
    return [polygon for polygon in polygons if polygon is not None]


def is_painted(segmentation: Any) -> bool:
    """Whether a `segmentation` is RLE."""
    return dict in map(type, segmentation if type(segmentation) is list else [segmentation])


def flatten_numbers(value: Any) -> list[float] | None:
    """Return the numbers of a list of lists, such as points, or None for any other value."""
    if type(value) is not list or not {list}.issuperset(map(type, value)):
        return None
    return to_floats(list(chain.from_iterable(value)))


def is_polygon(points: list[float]) -> bool:
    return len(points) >= 6 and not len(points) % 2


def box_and_area(mask: Any) -> tuple[list[float], float] | None:
    """Return the box and the area of polygons or RLE, or None if they outline nothing."""
    if type(mask) is dict:
        runs = rle.runs_of(mask["counts"])
        return None if runs is None else rle.box_and_area(runs, mask["size"][0])
    outlines = [(p[0 : len(p) - 1 : 2], p[1::2]) for p in mask or () if len(p) >= 4]
    if not outlines:
        return None
    axes = (list(chain(*axis)) for axis in zip(*outlines, strict=True))
    box = box_around(*(axes if outlines[1:] else outlines[0]))
    return box, sum(starmap(_shoelace_area, outlines))


def box_around(xs: list[float], ys: list[float]) -> list[float]:
    left, top = min(xs), min(ys)
    return [left, top, max(xs) - left, max(ys) - top]


def _shoelace_area(xs: list[float], ys: list[float]) -> float:
    ahead, behind = map(mul, xs[-1:] + xs, ys), map(mul, xs, ys[-1:] + ys)
    return float(abs(sum(map(sub, ahead, behind))) / 2)


def _to_keypoints(value: Any) -> list[float] | None:
    """Flatten keypoints. JavaScript and pandas write NaN as null; such a point becomes 0, 0, 0."""
    if type(value) is not list:
        return None
    if list in map(type, value):
        if any(point is not None and type(point) is not list for point in value):
            return None
        value = [n for point in value for n in ([None] * 3 if point is None else point)]
    if None in value:
        points = [value[start : start + 3] for start in range(0, len(value), 3)]
        value = [n for point in points for n in ([0] * len(point) if None in point else point)]
    return to_floats(value)


def finite_keypoints(points: list[float]) -> list[float]:
    """Replace each point that has a NaN with 0, 0, 0, which is COCO's "not labelled"."""
    if math.isfinite(sum(points)):
        return points
    triples = (points[start : start + 3] for start in range(0, len(points), 3))
    return [n for t in triples for n in (t if all(map(math.isfinite, t)) else [0.0] * len(t))]


def count_labelled(points: list[float]) -> int:
    return sum(visibility > 0 for visibility in finite_keypoints(points)[2::3])


def settle_keypoints(cell: Record) -> None:
    """Make an object what the columns imply: both keys, or neither if it has no keypoints."""
    if points := cell.get("keypoints"):
        if "num_keypoints" not in cell:
            cell["num_keypoints"] = count_labelled(points)
    else:
        cell.pop("keypoints", None)
        cell.pop("num_keypoints", None)


def box_of_keypoints(points: list[float]) -> list[float] | None:
    points = finite_keypoints(points)
    labelled = [start for start in range(0, len(points) - 2, 3) if points[start + 2] > 0]
    if not labelled:
        return None
    return box_around([points[i] for i in labelled], [points[i + 1] for i in labelled])


def declared_format(record: Record) -> str | None:
    """Return the box format that an annotation, a file or its `info` names, if any."""
    for key in DECLARING_KEYS:
        if type(value := record.get(key)) in (int, str):
            mode = str(value).rpartition(".")[2].upper() if type(value) is str else value
            if found := _MODES.get(mode) or _DECLARED.get(re.sub(r"[\W_]", "", str(value).lower())):
                return found
    return None


def rotation_in(attributes: Any) -> float:
    """Return the degrees by which CVAT turns a box about its centre, or 0 if it stays as it is."""
    given = attributes.get("rotation") if type(attributes) is dict else None
    angle = to_float(given) if given else None
    return angle if angle and abs(angle) < 1e6 and angle % 180 else 0


def without_declaration(record: Record) -> Record:
    """Remove the box format from an annotation or an `info`, so that boxes are converted once."""
    if record.keys().isdisjoint(DECLARING_KEYS) or declared_format(record) == "xywh":
        return record
    return without(record, DECLARING_KEYS)


def convert_box(record: Record, file: SourceFile, width: int, height: int) -> None:
    """Make a decoded record's box x, y, width and height in pixels, and note the source's."""
    form = file.box_format
    if form == BY_RECORD:
        form = declared_format(record | misfits(record)) or "xywh"
    box = _plain_box(record.get("bbox") or misfits(record).get("bbox"), form, width, height)
    angle = rotation_in(misfits(record).get("attributes") or record.get("attributes"))
    if box and angle and not record.get("segmentation"):  # Beside a mask, the box is the mask's.
        box = _enclosing(box, angle)
    if box:
        replace_value(record, "bbox", box)
    if form.endswith("n"):
        _scale_shares(record, width, height)


def in_pixels(record: Record, form: str, width: int, height: int) -> Record:
    """Return a parsed record with its box converted, and no note of what the box was."""
    record = dict(record)
    if box := _plain_box(record.get("bbox"), form, width, height):
        record["bbox"] = box
    if form.endswith("n"):
        with suppress(TypeError):  # What is not numbers is reported when the row is made.
            _scale_shares(record, width, height)
    record.pop(NOTES, None)
    return record


def _plain_box(value: Any, form: str, width: int, height: int) -> list[float] | None:
    """Return a box as x, y, width and height in pixels, or None if its form is not certain.

    A fifth number, for one, may be a score, degrees or radians.
    """
    across, down = (width, height) if form.endswith("n") else (1, 1)
    form = form.removesuffix("n")
    if type(value) is dict:
        form, value = _keyed_box(value, form)
    numbers = to_floats(value) or flatten_numbers(value) or []
    if form == "yxyx" and not len(numbers) % 2:
        form, numbers = "xyxy", [numbers[n ^ 1] for n in range(len(numbers))]
    xs, ys = [x * across for x in numbers[0::2]], [y * down for y in numbers[1::2]]
    if len(numbers) == 8:
        return box_around(xs, ys) if _are_corners(xs, ys) else None
    is_turned = len(numbers) == 5 and form == "cxcywha" and math.isfinite(numbers[4])
    if len(numbers) != 4 and not is_turned:
        return None
    if form == "xyxy":
        return [xs[0], ys[0], xs[1] - xs[0], ys[1] - ys[0]]
    if form.startswith("cxcywh"):
        box = [xs[0] - xs[1] / 2, ys[0] - ys[1] / 2, xs[1], ys[1]]
        return _enclosing(box, numbers[4]) if is_turned else box
    return [xs[0], ys[0], xs[1], ys[1]]


def _keyed_box(box: Record, form: str) -> tuple[str, list[Any]]:
    """Return the form and the numbers of a box that is written as a JSON object."""
    named = {str(key).lower().replace("_", ""): number for key, number in box.items()}
    for own_form, spellings in BOX_KEYS.items():
        for keys in map(str.split, spellings):
            if set(keys) == named.keys():
                # `x` and `y` are the centre if the option says so.
                is_centre = keys[0] == "x" and form == "cxcywh"
                return form if is_centre else own_form, [named[key] for key in keys]
    return form, []


def _are_corners(xs: list[float], ys: list[float]) -> bool:
    """Whether four points, in any order, are a box that may be turned or seen from the side."""
    points = list(map(complex, xs, ys))
    rounds = ([points[n] for n in order] for order in ((0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 1, 3)))
    a, b, c, d = min(rounds, key=lambda p: _length(p[0] - p[1] + p[2] - p[3]))
    opposite = ((_length(a - b), _length(c - d)), (_length(a - d), _length(b - c)))
    return all(max(sides) <= 4 * min(sides) for sides in opposite)


def _length(side: complex) -> float:
    return math.hypot(side.real, side.imag)  # Unlike abs(), it cannot overflow.


def _enclosing(box: list[float], degrees: float) -> list[float]:
    """Return the upright box around one that is turned about its centre."""
    x, y, width, height = box
    # Rounded, so that a quarter turn is exact.
    cos, sin = (round(abs(f(math.radians(degrees))), 15) for f in (math.cos, math.sin))
    across, down = width * cos + height * sin, width * sin + height * cos
    return [x + (width - across) / 2, y + (height - down) / 2, across, down]


def _scale_shares(record: Record, width: int, height: int) -> None:
    """Scale the area, polygons and keypoints, where they are shares of the size as the box was."""

    def are_shares(numbers: Iterable[float]) -> bool:
        return not any(abs(number) > MOST_SHARE for number in numbers)

    def scaled(numbers: list[float], factors: tuple[int, ...]) -> list[float]:
        return [number * factor for number, factor in zip(numbers, cycle(factors))]

    if 0 < record.get("area", 0) <= 1:
        replace_value(record, "area", record["area"] * width * height)
    polygons, points = record.get("segmentation"), record.get("keypoints")
    if polygons and type(polygons) is list and are_shares(chain.from_iterable(polygons)):
        replace_value(record, "segmentation", [scaled(p, (width, height)) for p in polygons])
    if points and are_shares(points[0::3] + points[1::3]):
        replace_value(record, "keypoints", scaled(points, (width, height, 1)))


def usable_polygons(polygons: Sequence[list[float]], width: int, height: int) -> list[list[float]]:
    """Return the polygons that outline something, cut off far outside the image.

    A dataset keeps whatever numbers its source had, and rasterisers take time and memory in
    proportion to a polygon's coordinates.
    """
    reach = 4 * max(width, height)
    paired = (points[: len(points) // 2 * 2] for points in polygons)
    finite = (points for points in paired if len(points) >= 6 and all(map(math.isfinite, points)))
    near = (p if max(map(abs, p)) <= reach else _clipped(p, reach) for p in finite)
    return [points for points in near if len(points) >= 6]


def _clipped(flat: list[float], reach: int) -> list[float]:
    """Clip by Sutherland and Hodgman's method, in fractions because the numbers may be vast."""
    numbers = list(map(Fraction, flat))
    points = list(zip(numbers[::2], numbers[1::2], strict=True))
    for axis, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        kept = []
        for start, end in zip(points[-1:] + points[:-1], points, strict=True):
            before, after = sign * start[axis] - reach, sign * end[axis] - reach
            if (before > 0) != (after > 0):
                share = before / (before - after)
                x, y = (a + share * (b - a) for a, b in zip(start, end, strict=True))
                kept.append((x, y))
            if after <= 0:
                kept.append(end)
        points = kept
    return [float(number) for point in points for number in point]


def _to_box(value: Any) -> list[float] | None:
    numbers = to_floats(value) or flatten_numbers(value) or []
    return numbers if len(numbers) == 4 else None


def _to_polygons(value: Any) -> list[list[float]] | None:
    mask = to_mask(value)
    return mask if type(mask) is list else None


BOX_FIELD = Field(Annotated[list[Float], msgspec.Meta(min_length=4, max_length=4)], _to_box)
KEYPOINTS_FIELD = Field(list[Float], _to_keypoints)
# The field of `segmentation`, by the kinds of mask that a source has.
MASK_FIELDS = {
    "empty": Field(Annotated[list[Any], msgspec.Meta(max_length=0)], lambda _: []),
    "polygons": Field(list[list[Float]], _to_polygons),
    "rle": Field(list[list[Float]] | rle.PlainRle, to_mask),
}
