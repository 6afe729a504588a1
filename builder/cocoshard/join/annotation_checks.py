"""Problems that show in the annotations' ids alone."""

from collections.abc import Iterator

import numpy as np

from cocoshard.base.problems import Code, Problem, Report
from cocoshard.base.text import shown
from cocoshard.base.values import Record, id_text
from cocoshard.coco.fields import parse_record
from cocoshard.coco.ids import NO_ID
from cocoshard.coco.records import Indices
from cocoshard.join.layout import Placed


def check_annotations(file: Placed, report: Report) -> None:
    document = file.document
    for record in _parsed(file, np.flatnonzero(document.owners < 0)):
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
        for record in _parsed(file, np.delete(positions, firsts)):
            own_id, image_id = id_text(record["id"]), id_text(record.get("image_id"))
            message = f"the annotation id {own_id} is used again on image {image_id}; both are kept"
            report(
                Problem(
                    Code.REPEATED_ANNOTATION_ID, file.path, own_id, message, file.split, image_id
                )
            )


def _parsed(file: Placed, positions: Indices) -> Iterator[Record]:
    for start in range(0, len(positions), 4096):
        for text in file.document.annotations.take(positions[start : start + 4096]).read():
            yield parse_record(text, file.path)
