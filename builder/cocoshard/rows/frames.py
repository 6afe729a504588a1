"""Pictures that are not the size that their records say, and which size their boxes are on."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import msgspec

from cocoshard.base.problems import Code, Problem, Report, ask
from cocoshard.base.text import shown
from cocoshard.base.values import Record, loads
from cocoshard.rows.columns import SourceFile
from cocoshard.rows.coordinates import ObjectScaler, Scale
from cocoshard.rows.image_header import has_same_shape
from cocoshard.rows.records import NOTES, PendingRow, note_misfit, to_floats, to_int
from cocoshard.rows.scaling import POINT_LENGTHS
from cocoshard.rows.shapes import box_and_area, box_of_keypoints, to_mask

Size: TypeAlias = tuple[int, int]
# Two sizes may differ by this share of a side, and a box may pass an edge by as much.
SLACK = 0.02


def recorded_size(record: Record) -> Size | None:
    width, height = (to_int(record.get(key)) or 0 for key in ("width", "height"))
    return (width, height) if min(width, height) > 0 and max(width, height) < 2**31 else None


def is_resized(recorded: Size | None, size: Size) -> bool:
    sides = zip(recorded or size, size, strict=True)
    return any(abs(said - real) > max(1, SLACK * said) for said, real in sides)


def is_turned(recorded: Size, size: Size) -> bool:
    """Whether one size has the shape of the other on its side."""
    return bool(has_same_shape(recorded, size[::-1]) and not has_same_shape(recorded, size))


def written(record: Record, key: str) -> Any:
    """A decoded record's value, also of a mask that has been left as text."""
    value = record.get(key)
    return loads(bytes(value)) if type(value) is msgspec.Raw else value


def boxes_of(objects: Iterable[Record]) -> list[list[float]]:
    """The boxes of objects whose `bbox` is in pixels, or else those of their masks or keypoints."""
    found = []
    for record in objects:
        box = to_floats(record.get("bbox"))
        if not box and (outlined := box_and_area(to_mask(written(record, "segmentation")))):
            box = outlined[0]
        box = box or box_of_keypoints(to_floats(record.get("keypoints")) or [])
        if box and len(box) == 4 and any(box):
            found.append(box)
    return found


def shown_frame(objects: Sequence[Record], recorded: Size, size: Size) -> str | None:
    """The one `Frame` that an image's objects fit, if they do not fit both or neither."""
    boxes = boxes_of(objects)
    fits_record, fits_file = (
        all(
            x + w <= 1 + (1 + SLACK) * width and y + h <= 1 + (1 + SLACK) * height
            for x, y, w, h in boxes
        )
        for width, height in (recorded, size)
    )
    if fits_record != fits_file:
        return "record" if fits_record else "file"
    masks = (written(record, "segmentation") for record in objects)
    is_painted_so = any(type(m) is dict and m.get("size") == [*recorded[::-1]] for m in masks)
    return "record" if fits_record and is_painted_so else None


def scale_to_picture(
    row: PendingRow, file: SourceFile, objects: Sequence[Record], report: Report
) -> Scale | None:
    """How to bring the objects of a resized picture onto it, unless they lie on it as they are.

    Their records keep the source's numbers in their notes.
    """
    assert row.other_size is not None
    scale, boxes = Scale(row.other_size, (row.width, row.height)), boxes_of(objects)
    frame = "file" if file.box_format.endswith("n") else file.boxes_in
    if boxes and not frame:
        frame = shown_frame(objects, *scale) or file.usual_frame
        # Nothing tells which way a picture was turned, and stretching it would be a guess.
        if frame is None or (frame == "record" and is_turned(*scale)):
            ask(_question(row, boxes[0], scale))
            return None
    if not file.boxes_in and (frame == "file" or file.usual_frame != "record"):
        outcome = "were scaled to it" if frame == "record" else "are as they were"
        report(size_mismatch(row, scale.old, f"; its boxes {outcome}" if boxes else ""))
    if frame != "record":
        return None
    for record in objects:
        box = next(iter(boxes_of([record])), [0.0] * 4)
        scaled = ObjectScaler(scale, box, record.get("id"), row.name).scaled
        for key in list(filter(None, record)):
            value = written(record, key)
            if key == "area" or key in POINT_LENGTHS or scaled(key, value) != value:
                note_misfit(record, key, value)
        record.setdefault(NOTES, {})["on"] = list(scale.old)
    return scale


def size_mismatch(row: PendingRow, recorded: Sequence[Any], outcome: str = "") -> Problem:
    message = (
        f"{shown(row.name)} is {row.width} x {row.height}, but its record says "
        f"{recorded[0]} x {recorded[1]}{outcome}"
    )
    return row.problem(Code.SIZE_MISMATCH, message)


def _question(row: PendingRow, box: list[float], scale: Scale) -> Problem:
    def spelled(factors: tuple[float, float]) -> str:
        x, y, across, down = (f"{n * f:.6g}" for n, f in zip(box, factors * 2, strict=True))
        return f"{across} x {down} pixels from ({x}, {y})"

    turned = " If the picture was turned, turn it back." if is_turned(*scale) else ""
    return size_mismatch(
        row,
        scale.old,
        ", and the boxes do not settle which size they are on."
        f"{turned} Say which it is. One box would be:\n"
        f"  --boxes-in record  scaled to the picture: {spelled(scale.factors)}\n"
        f"  --boxes-in file    as it is written: {spelled((1, 1))}",
    )
