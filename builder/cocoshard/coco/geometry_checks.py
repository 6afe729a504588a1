"""Boxes and masks that are kept as they are, but deserve a look."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cocoshard.base.values import Record
from cocoshard.coco import rle
from cocoshard.coco.records import Indices

# Tools that round coordinates overshoot the edge by up to a pixel.
_EDGE_TOLERANCE = 1.0


def doubtful_boxes(boxes: pa.Array, widths: Indices, heights: Indices) -> Iterator[tuple[int, str]]:
    x, y, width, height = boxes.flatten().to_numpy().reshape(-1, 4).T
    with np.errstate(all="ignore"):
        has_size = (width > 0) & (height > 0)
        overshoot = np.maximum.reduce([-x, -y, x + width - widths, y + height - heights])
        doubtful = ~(has_size & (overshoot <= _EDGE_TOLERANCE))
    for index in np.flatnonzero(doubtful).tolist():
        fault = f"goes past the edge of its {widths[index]} x {heights[index]} image"
        box = boxes[index].as_py()
        yield index, f"has the box {box}, which {fault if has_size[index] else 'has no size'}"


def doubtful_polygons(masks: pa.Array) -> Iterator[tuple[int, str]]:
    lengths = np.diff(masks.values.offsets.to_numpy())
    odd = np.flatnonzero((lengths < 6) | (lengths % 2 == 1))
    owners = np.searchsorted(masks.offsets.to_numpy(), odd, side="right") - 1
    for owner, length in dict(zip(owners.tolist(), lengths[odd].tolist(), strict=True)).items():
        yield owner, f"has a polygon of {length} numbers, which outlines nothing"


def rle_fault(mask: Record, height: int, width: int) -> str | None:
    if mask["size"] != [height, width]:
        return f"has a mask of size {mask['size']} on an image of size {[height, width]}"
    counts = mask["counts"]
    total: int | None
    if type(counts) is list:
        total = sum(counts)
    else:
        total = None if (runs := rle.decompress(counts)) is None else runs.sum()
    return None if total == height * width else "has RLE counts that do not add up to its size"
