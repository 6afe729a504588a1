"""What is drawn for a row, and where. The page and the contact sheet only ink it in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
from PIL import Image

from cocoshard.base.values import Record, id_text, is_int_text
from cocoshard.coco.objects import each_object
from cocoshard.coco.regions import RunMask, usable_polygons
from cocoshard.drawing.decoding import segment_ids, thumbnail
from cocoshard.drawing.legend import Legend, colour_of

Point: TypeAlias = tuple[float, float]
Box: TypeAlias = tuple[float, float, float, float]

# Of a mask's inside, out of 255.
MASK_OPACITY = 100


class Limits(NamedTuple):
    width: int
    height: int
    pixels_decoded: int
    marks: int


class Patch(NamedTuple):
    """A mask that has no polygons, as a see-through picture."""

    left: int
    top: int
    image: Image.Image


@dataclass
class Mark:
    """One object or panoptic segment, in the pixels of its scene."""

    label: int
    id: str
    is_crowd: bool
    # Left, top, right and bottom.
    box: Box | None = None
    # Where the class's name is written.
    anchor: Point | None = None
    polygons: list[list[Point]] = field(default_factory=list)
    patch: Patch | None = None
    joints: list[Point] = field(default_factory=list)
    bones: list[tuple[Point, Point]] = field(default_factory=list)


@dataclass(frozen=True)
class Scene:
    size: tuple[int, int]
    # None if it is damaged or too large.
    picture: Image.Image | None
    marks: list[Mark]


def scene_of(row: Record, legend: Legend, limits: Limits, enlarge: bool = False) -> Scene:
    width, height = row["width"], row["height"]
    scale = min(limits.width / width, limits.height / height, math.inf if enlarge else 1)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    frame = _Frame(width, height, size)
    objects = (_object_mark(cell, frame, legend) for cell in each_object(row["objects"]))
    marks = islice(chain(objects, _segment_marks(row, frame, legend, limits)), limits.marks)
    picture = thumbnail(row["image"]["bytes"], size, limits.pixels_decoded)
    return Scene(size, picture, sorted(marks, key=_largest_first))


class _Frame(NamedTuple):
    """From the pixels of a row to those of its scene."""

    width: int
    height: int
    size: tuple[int, int]

    def point(self, x: float, y: float) -> Point:
        return x * self.size[0] / self.width, y * self.size[1] / self.height

    def inside(self, x: float, y: float) -> Point:
        return self.point(min(max(x, 0), self.width), min(max(y, 0), self.height))

    def box(self, xywh: list[float]) -> Box | None:
        """A box that overshoots stops at the edge, where it can still be seen."""
        if not (all(map(math.isfinite, xywh)) and any(xywh)):
            return None
        x, y, width, height = xywh
        (left, right), (top, bottom) = sorted((x, x + width)), sorted((y, y + height))
        return (*self.inside(left, top), *self.inside(right, bottom))


def _object_mark(cell: Record, frame: _Frame, legend: Legend) -> Mark:
    mark = _plain_mark(cell, frame.box(cell["bbox"]))
    for flat in usable_polygons(cell.get("segmentation", ()), frame.width, frame.height):
        mark.polygons.append(list(map(frame.point, flat[::2], flat[1::2])))
    if mask := RunMask.of(cell, frame.width, frame.height):
        mark.patch = _patch(mask.pixels(*frame.size), mark.label)
    numbers = cell.get("keypoints", [])
    joints = {
        number: frame.inside(x, y)
        for number, (x, y, visibility) in enumerate(zip(*[iter(numbers)] * 3, strict=False))
        if visibility > 0 and math.isfinite(x + y)
    }
    skeleton = legend.skeletons.get(legend.names[mark.label], ())
    mark.joints = list(joints.values())
    mark.bones = [(joints[a], joints[b]) for a, b in skeleton if a in joints and b in joints]
    return mark


def _segment_marks(row: Record, frame: _Frame, legend: Legend, limits: Limits) -> Iterator[Mark]:
    if "segments" not in row:
        return
    png = row["panoptic_mask"]
    ids = segment_ids(png["bytes"], frame.size, limits.pixels_decoded) if png else None
    # A source with instances too has each thing twice.
    objects = each_object(row["objects"])
    drawn = {cell["category"] for cell in objects if cell.get("segmentation") or cell.get("rle")}
    for cell in each_object(row["segments"]):
        if cell["category"] in drawn:
            continue
        mark = _plain_mark(cell, frame.box(cell["bbox"]))
        if ids is not None and is_int_text(mark.id) and (pixels := ids == int(mark.id)).any():
            mark.patch = _patch(pixels, mark.label)
            if legend.names[mark.label] in legend.stuff:
                mark.box, mark.anchor = None, _point_within(pixels)
        yield mark


def _plain_mark(cell: Record, box: Box | None) -> Mark:
    anchor = box and box[:2]
    return Mark(cell["category"], id_text(cell["id"]), bool(cell["iscrowd"]), box, anchor)


def _patch(pixels: npt.NDArray[np.bool_], label: int) -> Patch | None:
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    if not len(rows):
        return None
    inside = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    around = np.pad(inside, 1)
    core = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
    # 0 outside, 1 inside and 2 on the edge.
    image = Image.fromarray(inside.astype(np.uint8) + (inside & ~core))
    image.putpalette(colour_of(label) * 3)
    image.info["transparency"] = bytes([0, MASK_OPACITY, 255])
    return Patch(int(columns[0]), int(rows[0]), image)


def _point_within(pixels: npt.NDArray[np.bool_]) -> Point:
    """The middle of a ring or a crescent is not in it, so take the median along the fullest row."""
    fullness = pixels.sum(1)
    rows: Any = np.flatnonzero(fullness >= 0.8 * fullness.max())
    y = rows[len(rows) // 2]
    columns = np.flatnonzero(pixels[y])
    return float(columns[len(columns) // 2]), float(y)


def _largest_first(mark: Mark) -> float:
    """So that small things are drawn on top."""
    if mark.box is None:
        return -math.inf
    left, top, right, bottom = mark.box
    return -(right - left) * (bottom - top)
