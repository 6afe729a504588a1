"""What shows only in a whole annotation file: its ids, and how it writes boxes and masks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record, id_text
from cocoshard.formats.coco.json_text import Records
from cocoshard.formats.coco.layout import AnnotationFile
from cocoshard.formats.coco.survey import NO_ID
from cocoshard.schema.arrays import Indices
from cocoshard.schema.boxes import MOST_SHARE, declared_format
from cocoshard.schema.columns import BY_RECORD, Kind
from cocoshard.schema.fields import parse_record, to_float, to_floats, to_int
from cocoshard.schema.masks import flatten_numbers

# Enough annotations to judge a file by.
_SAMPLE = 400
# Tools that round coordinates overshoot the edge by up to a pixel.
_SLACK = 1.0


class BoxReading(NamedTuple):
    """The fields of a `SourceFile` that say how to read its boxes."""

    box_format: str
    has_rotation: bool
    checks_boxes: bool


def judge_geometry(
    file: AnnotationFile, given: str | None, report: Report, note: Note
) -> BoxReading:
    document = file.document
    positions = np.flatnonzero((document.kinds == Kind.OBJECT) & (document.owners >= 0))
    positions = positions[:: len(positions) // _SAMPLE + 1]
    records = list(_parsed(document.annotations, positions))
    _mention_crowds(file, records, note)
    if document.rotated_boxes:
        note(
            f"{file.path} has a `rotation` on {counted(document.rotated_boxes, 'object')}. Unless "
            "it has a mask, each gets the upright box that encloses its turned one."
        )
    form = given or _declared_format(file, records, note)
    # Panoptic segments always have boxes.
    checks_boxes = document.has_geometry or not records
    if form is None:
        images = _parsed(document.images, document.owners[positions])
        if suspicion := _other_format(list(zip(records, images, strict=True))):
            message = (
                f"{suspicion}; they were taken as they are, and --bbox-format xywh says that "
                "is right"
            )
            report(Problem(Code.DOUBTFUL_BOX_FORMAT, file.path, "", message, file.split))
            checks_boxes = False
    return BoxReading(form or "xywh", bool(document.rotated_boxes), checks_boxes)


def _declared_format(file: AnnotationFile, records: Sequence[Record], note: Note) -> str | None:
    tables, info = file.document.tables, file.document.tables.get("info")
    own = set(filter(None, map(declared_format, records)))
    form = declared_format(tables) or (declared_format(info) if type(info) is dict else None)
    if named := sorted((own or {form or "xywh"}) - {"xywh"}):
        note(
            f"{file.path} declares its boxes as {listed(named)}, so they were converted. "
            "--bbox-format overrides that."
        )
    return BY_RECORD if own - {"xywh"} else "xywh" if own else form


def _other_format(pairs: Sequence[tuple[Record, Record]]) -> str | None:
    """What the boxes seem to be, if all fit that and too many do not fit xywh pixels."""
    rows = [
        [
            *box,
            *(
                to_float(value) or math.nan
                for value in (image.get("width"), image.get("height"), record.get("area"))
            ),
        ]
        for record, image in pairs
        if len(box := to_floats(record.get("bbox")) or flatten_numbers(record.get("bbox")) or [])
        == 4
        and any(box)
        and math.isfinite(sum(box))
    ]
    if not rows:
        return None
    a, b, c, d, width, height, area = np.array(rows).T
    example = f"such as {shown([int(n) if n.is_integer() else n for n in rows[0][:4]])}"
    with np.errstate(all="ignore"):
        if np.abs([a, b, c, d]).max() <= MOST_SHARE and ((c < 1) & (d < 1) & (c > 0)).any():
            return (
                f"its boxes, {example}, seem to be shares of the image's size; convert them with "
                "--bbox-format xywhn, xyxyn or cxcywhn"
            )

        def is_past(left: Any, top: Any, right: Any, bottom: Any) -> Any:
            return (
                (np.minimum(left, top) < -_SLACK)
                | (right > width + _SLACK)
                | (bottom > height + _SLACK)
            )

        past = is_past(a, b, a + c, b + d).sum()
        are_many_past = past >= max(2, len(rows) / 5)
        has_corners_area = np.isclose(area, (c - a) * (d - b), 1e-3) & ~np.isclose(
            area, c * d, 0.02
        )
        fits_corners = (c > a) & (d > b) & ~is_past(a, b, c, d)
        if fits_corners.mean() >= 0.95 and (are_many_past or has_corners_area.mean() > 0.5):
            return (
                f"its boxes, {example}, seem to be two corners; convert them with "
                "--bbox-format xyxy"
            )
        if are_many_past and is_past(a - c / 2, b - d / 2, a + c / 2, b + d / 2).mean() <= 0.02:
            return (
                f"its boxes, {example}, seem to start at their centres; convert them with "
                "--bbox-format cxcywh"
            )
    return None


def _mention_crowds(file: AnnotationFile, records: Sequence[Record], note: Note) -> None:
    masked = [record for record in records if record.get("segmentation")]
    # Beside plain boxes, a few crowds with masks are usual, unless CVAT wrote them.
    is_odd = len(masked) == len(records) or any("attributes" in record for record in masked)
    if (
        masked
        and is_odd
        and file.task != "stuff"
        and all(to_int(record.get("iscrowd")) for record in masked)
    ):
        note(
            f"The masks of {file.path} are marked as crowds, as CVAT's brush writes them, and "
            "trainers leave crowds out. to_annotations(row, crowds=True) keeps them."
        )


def check_annotation_ids(file: AnnotationFile, report: Report) -> None:
    document = file.document
    for record in _parsed(document.annotations, np.flatnonzero(document.owners < 0)):
        own_id = "" if record.get("id") is None else id_text(record["id"])
        message = (
            f"annotation {own_id or 'without an id'} is left out: its image "
            f"{shown(record.get('image_id'))} is not listed"
        )
        report(Problem(Code.ORPHAN_ANNOTATION, file.path, own_id, message, file.split))
    for kind in np.flatnonzero(np.bincount(document.kinds)):
        positions = np.flatnonzero((document.kinds == kind) & (document.id_codes != NO_ID))
        ordered = np.sort(document.id_codes[positions])
        if not (ordered[1:] == ordered[:-1]).any():
            continue
        _, firsts = np.unique(document.id_codes[positions], return_index=True)
        for record in _parsed(document.annotations, np.delete(positions, firsts)):
            own_id, image_id = id_text(record["id"]), id_text(record.get("image_id"))
            message = f"the annotation id {own_id} is used again on image {image_id}; both are kept"
            report(
                Problem(
                    Code.REPEATED_ANNOTATION_ID, file.path, own_id, message, file.split, image_id
                )
            )


def _parsed(records: Records, positions: Indices) -> Iterator[Record]:
    for start in range(0, len(positions), 4096):
        for text in records.take(positions[start : start + 4096]).read():
            yield parse_record(text, records.text.name)
