"""Putting annotations on a picture of another size.

That is done for `--max-side`, for pictures that were resized after labelling, and for exports that
come back.
"""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices
from cocoshard.base.values import Record, without
from cocoshard.rows import rle
from cocoshard.rows.arrays import (
    ObjectLists,
    is_list,
    is_number,
    leaf_types,
    list_lengths,
    with_columns,
    with_items,
)
from cocoshard.rows.columns import OBJECT_COLUMNS
from cocoshard.rows.coordinates import ObjectScaler, Scale, names_other_numbers
from cocoshard.rows.image_header import open_any_size
from cocoshard.rows.records import (
    RowExtra,
    edit_object_extra,
    edit_patches,
    parse_patches,
    to_float,
    to_int,
)
from cocoshard.rows.rle import RunMask
from cocoshard.rows.shapes import MOST_SHARE

# COCO's own members that hold coordinates, with how many numbers a point has.
POINT_LENGTHS = {"bbox": 2, "segmentation": 2, "keypoints": 3}


def rescaled(batch: pa.RecordBatch, sizes: Mapping[int, tuple[int, int]]) -> pa.RecordBatch:
    """The rows with the annotations of some on a picture of another size. No image is touched."""
    own = list(zip(batch["width"].to_pylist(), batch["height"].to_pylist(), strict=True))
    scales = {row: Scale(own[row], size) for row, size in sizes.items()}
    extras = batch["extra"].to_pylist()
    for row, size in sizes.items():
        extra = RowExtra.parse(extras[row])
        extra.image = extra.image and edit_patches(
            extra.image, partial(without, keys=("width", "height"))
        )
        forget_segments(extra)
        extras[row], own[row] = extra.encode(), size
    columns = {
        "width": [width for width, _ in own],
        "height": [height for _, height in own],
        "objects": scaled(batch["objects"], scales, batch["file_name"].to_pylist()).column(),
        "extra": extras,
    }
    if "segments" in batch.schema.names:
        columns |= _shrunk_panoptic(batch, scales)
    return with_columns(batch, columns)


def may_have_points(name: str, kind: pa.DataType) -> bool:
    """Whether one of the objects' other members, with items of this type, may hold coordinates."""
    if name in OBJECT_COLUMNS or not any(map(is_number, leaf_types(kind))):
        return False
    return "struct<" in str(kind) or (is_list(kind) and not names_other_numbers(name))


def unscaled_members(schema: pa.Schema) -> list[str]:
    """Name the lists of numbers that are taken for no coordinates by their names alone."""
    items = {member.name: member.type.value_type for member in schema.field("objects").type}
    return [
        f"objects.{name}"
        for name, kind in items.items()
        if is_list(kind) and is_number(kind.value_type) and names_other_numbers(name)
    ]


def scaled(
    column: pa.StructArray,
    scales: Mapping[int, Scale],
    names: Sequence[str],
    keeps_source: bool = False,
) -> ObjectLists:
    """Return `objects` or `segments`, with those of the rows in `scales` scaled.

    `names` are the rows' images. With `keeps_source`, the source's own values in `extra` stay.
    """
    lists, by_row = ObjectLists.of(column), np.ones((len(column), 3))
    for row, scale in scales.items():
        by_row[row, :2] = scale.factors
    members, factors, boxes = lists.members, by_row[lists.rows], lists.boxes().tolist()
    lists.put("area", members["area"].to_numpy() * factors.prod(1))
    for name in POINT_LENGTHS.keys() & members.keys():
        members[name] = _scaled_points(members[name], factors[:, : POINT_LENGTHS[name]])
    others = {n: own.to_pylist() for n, own in members.items() if may_have_points(n, own.type)}
    ids, extras = lists.values("id"), lists.values("extra")
    counts = lists.values("rle") if "rle" in members else [None] * len(extras)
    for place, row in enumerate(lists.rows.tolist()):
        if row not in scales or not (others or extras[place] or counts[place]):
            continue
        scale, gone = scales[row], list[str]()
        scaler = ObjectScaler(scale, boxes[place], ids[place], names[row])
        for name, values in others.items():
            values[place] = scaler.scaled(name, values[place])
        if mask := RunMask.of({"rle": counts[place], "extra": extras[place]}, *scale.old):
            counts[place], gone = rle.compress(mask.counts(*scale.new)), ["size"]
        edit: Callable[[Record], Record] = dict
        if not keeps_source:
            sizes = (own["on"] for own in parse_patches(extras[place]).values() if "on" in own)
            edit = partial(_scaled_values, scaler, next(sizes, scale.old))
            gone.append("on")
        extras[place] = edit_object_extra(extras[place], edit, *gone)
    for name, values in {**others, "extra": extras, "rle": counts}.items():
        if name in members:
            lists.put(name, values)
    return lists


def _scaled_points(lists: pa.Array, factors: Any) -> pa.Array:
    """Multiply each list's numbers in turn by the factors in its row of `factors`."""
    items, lengths = lists.flatten(), list_lengths(lists)
    owners = np.repeat(np.arange(len(lists)), lengths)
    if is_list(items.type):
        items = _scaled_points(items, factors[owners])
    else:
        turns = (np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]) % factors.shape[1]
        items = pc.multiply(items, factors[owners, turns])
    return with_items(lists, items).cast(lists.type)


def _scaled_values(scaler: ObjectScaler, on: Sequence[int], values: Record) -> Record:
    """Scale a patch's values, which are `on` a size. A box stays in the source's own form."""
    is_large, (old, new), size = max(scaler.box) > MOST_SHARE, scaler.scale, (on[0], on[1])
    box = np.multiply(scaler.box, Scale(old, size).factors * 2).tolist()
    scaler = scaler._replace(scale=Scale(size, new), box=box)
    values = {k: v if k in OBJECT_COLUMNS else scaler.scaled(k, v) for k, v in values.items()}
    numbers, factors = list(_numbers(values.get("bbox"))), scaler.scale.factors
    if is_large and numbers and max(map(abs, numbers)) <= MOST_SHARE:
        # Shares of the size hold as they are, and what else is in pixels has no patch.
        return values
    edited = without(values, ("segmentation", "keypoints"))
    if (area := to_float(values.get("area"))) is not None:
        edited["area"] = area * factors[0] * factors[1]
    if type(keyed := values.get("bbox")) is dict:
        is_down = {k: bool(re.search("^(?!wid).*(y|^h|top|bottom)", k.lower())) for k in keyed}
        edited["bbox"] = {k: (to_float(v) or 0) * factors[is_down[k]] for k, v in keyed.items()}
    elif numbers:
        lengths = [number * factors[place % 2] for place, number in enumerate(numbers)]
        # A fifth number is an angle or a score.
        edited["bbox"] = lengths[:4] + numbers[4:] if len(numbers) == 5 else lengths
    return edited


def _numbers(value: Any) -> Iterator[float]:
    if type(value) in (list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _numbers(item)
    elif (number := to_float(value)) is not None:
        yield number


def _shrunk_panoptic(batch: pa.RecordBatch, scales: dict[int, Scale]) -> dict[str, Any]:
    """Shrink the masks and segments. Tools take an area for a count of pixels, and refuse 0."""
    from PIL import Image

    masks = batch["panoptic_mask"].to_pylist()
    lists = scaled(batch["segments"], scales, batch["file_name"].to_pylist())
    ids, areas = lists.values("id"), lists.values("area")
    for row in (row for row in scales if masks[row]):
        try:
            image = open_any_size(masks[row]["bytes"]).convert("RGB")
        except Exception:  # It was of no use before either, which `check --decode` reports.
            continue
        before = set(np.unique(colour_ids(np.asarray(image))).tolist())
        image = image.resize(scales[row].new, Image.Resampling.NEAREST)
        image.save(file := io.BytesIO(), "PNG")
        masks[row]["bytes"] = file.getvalue()
        colours, counts = np.unique(colour_ids(np.asarray(image)), return_counts=True)
        pixels = dict(zip(colours.tolist(), counts.tolist(), strict=True))
        for place in np.flatnonzero(lists.rows == row).tolist():
            if to_int(ids[place]) in before:
                areas[place] = pixels.get(to_int(ids[place]))
    lists.put("area", areas)
    lists.keep(np.array([area is not None for area in areas], np.bool_))
    return {"panoptic_mask": masks, "segments": lists.column()}


def forget_segments(extra: RowExtra) -> None:
    """Drop the source's own lists of segments, which no longer fit an edited mask."""
    if extra.panoptic:
        edit = partial(without, keys=["segments_info"])
        extra.panoptic = [edit_patches(extra.panoptic[0], edit)]


def colour_ids(pixels: Any) -> Indices:
    """Return the segment's id at each pixel of a panoptic mask."""
    return np.asarray(pixels.astype(np.int64) @ [1, 256, 256 * 256])
