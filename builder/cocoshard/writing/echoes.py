"""Whether a row of a dataset's own export says anything new, beyond what the export did to it."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.values import Record, same
from cocoshard.dataset.row_hashes import NOT_COMPARED
from cocoshard.rows.arrays import OBJECT_LISTS, rows_of
from cocoshard.rows.claims import OBJECTS, objects_in
from cocoshard.rows.scaling import may_have_points, rescaled

# Writing a number with fewer digits moves it by less than this many pixels, and a hand by more.
_PIXELS = 0.05
_COORDINATES = ("segmentation", "keypoints")


@dataclass(frozen=True)
class Echo:
    """A row that has come back, scaled to the stored picture."""

    row: Record
    # The size of the picture that it came with.
    size: tuple[int, int]
    # Its source's own schema, and the dataset's.
    own: pa.Schema
    merged: pa.Schema
    format: str

    @property
    def is_yolo(self) -> bool:
        return self.format == "yolo"

    def repeats(self, other: Record, part: str) -> bool:
        """Whether its objects or segments are what an export makes of another row's."""
        if part not in OBJECT_LISTS:
            return False
        row, size = self.row, (other["width"], other["height"])
        kinds = self.merged.field(part).type
        has_points = any(may_have_points(own.name, own.type.value_type) for own in kinds)
        if size != self.size and (part != OBJECTS or has_points or any(other[part].get("rle", ()))):
            # A mask loses pixels on its way there and back, and whole numbers are rounded.
            batch = pa.RecordBatch.from_pylist([other], self.merged)
            (other,) = rows_of(rescaled(rescaled(batch, {0: self.size}), {0: size}))
        if part != OBJECTS:
            masks = [(own["panoptic_mask"] or {}).get("bytes") for own in (row, other)]
            if masks[0] != masks[1]:
                return False
        given, back = objects_in(other[part]), objects_in(row[part])
        if not self.is_yolo and len(given) != len(back):
            return False
        boxes, boxes_back = self._corners(given), self._corners(back)
        wanted = set(range(len(given)))
        if self.is_yolo:  # It has no crowds, and no box without a size.
            has_size = (boxes[:, 2:] - boxes[:, :2]).min(1) > _PIXELS
            wanted = {n for n in wanted if has_size[n] and not given[n]["iscrowd"]}
        members = set(self.own.field(part).type.names) - {*NOT_COMPARED, "bbox"}
        for found, box in zip(back, boxes_back, strict=True):
            near = np.flatnonzero(np.abs(boxes - box).max(1) <= _PIXELS).tolist()
            if not (twins := {n for n in near if self._is_same(given[n], found, members)}):
                return False
            wanted -= twins
        return not wanted

    def _corners(self, objects: list[Record]) -> Any:
        boxes = np.array([found["bbox"] for found in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return boxes.clip(0, [self.row["width"], self.row["height"]] * 2) if self.is_yolo else boxes

    def _is_same(self, given: Record, back: Record, members: Collection[str]) -> bool:
        if self.is_yolo and not (given.get("segmentation") or given.get("rle")):
            left, top, right, bottom = self._corners([given])[0]
            given = given | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
        for name in members:
            if name in _COORDINATES:
                ours, theirs = (np.array(list(_numbers(own[name]))) for own in (given, back))
                is_same = not (ours.any() or theirs.any()) or (
                    len(ours) == len(theirs) and np.allclose(ours, theirs, 0, _PIXELS, True)
                )
            elif name == "area":
                areas = given[name] or 0, back[name] or 0
                is_same = self.is_yolo or math.isclose(*areas, rel_tol=1e-4)
            else:
                is_same = same(given[name], back[name])
            if not is_same:
                return False
        return True


def _numbers(values: Any) -> Iterator[float]:
    for value in values or ():
        yield from _numbers(value) if type(value) is list else [value]
