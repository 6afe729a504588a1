"""A row's objects as trainers take them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import numpy.typing as npt

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import require_choice
from cocoshard.base.text import listed, shown
from cocoshard.base.values import Record, is_int_text
from cocoshard.rows.arrays import each_object
from cocoshard.rows.columns import derived_id
from cocoshard.rows.rle import RunMask
from cocoshard.rows.shapes import finite_keypoints, usable_polygons

Target = Literal["torchvision", "detr"]
# Each target's label for class 0. torchvision's detectors take 0 for the background.
FIRST_LABEL = {None: 0, "torchvision": 1, "detr": 0}
# A box must be this share of its image's side, or its corners could be equal in float32.
_LEAST_SHARE = 2**-20
_REQUIRED = ("category", "bbox", "area", "iscrowd")
_OPTIONAL = ("id", "segmentation", "rle", "keypoints", "extra")
# All that a target is made from, beside the image.
TARGET_COLUMNS = ("image_id", "file_name", *(f"objects.{name}" for name in _REQUIRED + _OPTIONAL))


class PlainRow(dict[str, Any]):
    """A row straight from Arrow, whose many numbers need no conversion."""


def require_target(target: Target | None) -> None:
    if target is not None:
        require_choice("target", target, get_args(Target))


def to_annotations(row: Mapping[str, Any], *, crowds: bool = False) -> dict[str, Any]:
    """A row's objects as the image processors of transformers' DETR family take them.

    Crowds and boxes of no size are left out: neither is something to learn to detect, and the
    processors fail on a crowd when masks are on. Boxes are clipped to the row's width and height.

    Args:
        row: One row of a dataset, in any of the formats of `datasets`.
        crowds: Keep crowds, as ordinary objects. CVAT marks every painted mask as one.

    Returns:
        `{"image_id", "annotations"}`. Each annotation has `id`, `category_id` (the class index),
        `bbox`, `area` and `iscrowd`; `segmentation` if the dataset has masks; and `keypoints` if
        any of them has some. A text `image_id` becomes a number that `to_results` knows.

    Example:
        >>> row = datasets.load_dataset("out")["train"][0]
        >>> [target["category_id"] for target in cocoshard.to_annotations(row)["annotations"]]
        [3, 1]
    """
    cells, size = _objects(row, crowds), _size(row)
    image_id = id_number(plain(row["image_id"]))
    # The processors stack keypoints, so all need as many. Zeros are COCO's "not labelled".
    length = 3 * math.ceil(max((len(cell.get("keypoints", ())) for cell in cells), default=0) / 3)
    annotations = []
    for cell in cells:
        annotation = {"id": cell.get("id"), "image_id": image_id, "category_id": cell["category"]}
        annotation |= {"bbox": cell["bbox"], "area": cell["area"], "iscrowd": 0}
        if "segmentation" in cell:
            annotation["segmentation"] = _segmentation(cell, *size)
        if length:
            annotation["keypoints"] = _keypoints(cell, length)
        annotations.append(annotation)
    return {"image_id": image_id, "annotations": annotations}


def to_masks(row: Mapping[str, Any]) -> npt.NDArray[np.bool_]:
    """A mask for each of a row's objects, crowds too, in the order of `row["objects"]`.

    Args:
        row: One row of a dataset that has masks, in any of the formats of `datasets`.

    Returns:
        An (objects, height, width) array. An object with no usable mask has an empty one.

    Example:
        >>> cocoshard.to_masks(datasets.load_dataset("out")["train"][0]).shape
        (2, 256, 256)
    """
    cells = _cells(row, "to_masks", [])
    if cells and "segmentation" not in row["objects"]:
        raise DatasetError(
            "to_masks: the row's objects have no `segmentation`, as its source has no masks. "
            'The boxes are in row["objects"]["bbox"].'
        )
    return _masks(cells, *_size(row))


def to_arrays(row: Record, keypoints: int) -> dict[str, npt.NDArray[Any]]:
    """Return what torchvision's detectors take, with so many keypoints for each object."""
    cells = _objects(row)
    boxes = np.array([cell["bbox"] for cell in cells]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    labels = np.array([cell["category"] for cell in cells], np.int64) + FIRST_LABEL["torchvision"]
    arrays: Record = {"boxes": boxes.astype(np.float32), "labels": labels}
    if "segmentation" in row["objects"]:
        arrays["masks"] = _masks(cells, *_size(row)).view(np.uint8)
    if keypoints:
        points = np.array([_keypoints(cell, 3 * keypoints) for cell in cells], np.float32)
        arrays["keypoints"] = points.reshape(-1, keypoints, 3)
    return arrays


def _keypoints(cell: Record, length: int) -> list[float]:
    points = finite_keypoints(cell.get("keypoints", []))
    return points + [0.0] * (length - len(points))


def _masks(cells: Sequence[Record], width: int, height: int) -> npt.NDArray[np.bool_]:
    from pycocotools import mask as coco_mask

    masks = np.zeros((len(cells), height, width), np.bool_)
    for pixels, cell in zip(masks, cells, strict=True):
        mask = RunMask.of(cell, width, height)
        if polygons := usable_polygons(cell.get("segmentation", ()), width, height):
            # pycocotools decides which pixels a polygon has, as it will when evaluating.
            merged = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
            mask = RunMask.of({"rle": merged["counts"].decode()}, width, height)
        if mask:
            pixels[:] = mask.pixels(width, height)
    return masks


def _objects(row: Mapping[str, Any], crowds: bool = False) -> list[Record]:
    """Return the objects to learn: those with a size inside the image, cut at its edges."""
    cells, (width, height), kept = _cells(row, "to_annotations", ["image_id"]), _size(row), []
    for cell in cells:
        x, y, across, down = box = cell["bbox"]
        if x < 0 or x + across > width:
            x, across = max(x, 0.0), min(x + across, width) - max(x, 0.0)
        if y < 0 or y + down > height:
            y, down = max(y, 0.0), min(y + down, height) - max(y, 0.0)
        has_size = across > width * _LEAST_SHARE and down > height * _LEAST_SHARE
        if has_size and all(map(math.isfinite, box)) and (crowds or not cell["iscrowd"]):
            area = cell["area"] if [across, down] == box[2:] else min(cell["area"], across * down)
            kept.append(cell | {"bbox": [x, y, across, down], "area": area})
    return kept


def _segmentation(cell: Record, width: int, height: int) -> Any:
    """Return polygons or uncompressed RLE, since the processors fail on compressed RLE and `[]`."""
    if polygons := usable_polygons(cell["segmentation"], width, height):
        return polygons
    mask = RunMask.of(cell, width, height)
    counts = mask.counts(width, height) if mask else [width * height]
    return {"counts": counts, "size": [height, width]}


def _cells(row: Mapping[str, Any], function: str, columns: Sequence[str]) -> list[Record]:
    """Return a dict for each object of a row that a user gave to `function`, with `columns`."""
    _require(row, ["objects", *columns])
    objects, image_id = row["objects"], plain(row.get("image_id", "?"))
    if not isinstance(objects, Mapping) or np.ndim(image_id):
        raise UsageError(
            f"{function} takes one row, and this is a batch. Call it for each row: "
            "[dict(zip(batch, values)) for values in zip(*batch.values())]."
        )
    _require(objects, _REQUIRED)
    column = {name: objects[name] for name in _REQUIRED + _OPTIONAL if name in objects}
    column = column if type(row) is PlainRow else plain(column)
    if len(set(map(len, column.values()))) > 1:
        lengths = listed((f"{name} {len(values)}" for name, values in column.items()), 9)
        raise UsageError(
            f"The lists in `objects` of image {shown(image_id)} differ in "
            f"length ({lengths}). When you drop an object, drop it from all of them."
        )
    return list(each_object(column))


def _size(row: Mapping[str, Any]) -> tuple[int, int]:
    _require(row, ["width", "height"])
    return int(plain(row["width"])), int(plain(row["height"]))


def _require(row: Any, names: Sequence[str]) -> None:
    if missing := [name for name in names if not hasattr(row, "keys") or name not in row]:
        raise UsageError(
            f"The row has no {listed(map(shown, missing))}. Give one row of a dataset that "
            "cocoshard built, such as dataset['train'][0], with those columns kept."
        )


def plain(value: Any) -> Any:
    """Convert arrays and tensors of any library, at any depth, to Python's lists and numbers."""
    if type(value) in (int, float, str) or value is None:
        return value
    if hasattr(value, "tolist"):
        # Only an array of objects, such as ragged polygons, can have more arrays in it.
        is_ragged = getattr(getattr(value, "dtype", None), "kind", "") == "O"
        return plain(value.tolist()) if is_ragged else value.tolist()
    if hasattr(value, "numpy"):
        return plain(value.numpy())
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def id_number(image_id: int | str) -> int:
    """Return an image's id as a number, which a tensor can hold."""
    if isinstance(image_id, str):
        return int(image_id) if is_int_text(image_id) else derived_id(image_id)
    return image_id
