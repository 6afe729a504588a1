"""What a source's objects show, taken together, of how they are meant.

That is their form of boxes, the size that those are on, and whether a crowd is one. COCO's files
and other programs' datasets are judged alike.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from cocoshard.base.problems import Code, Note, Problem, ask
from cocoshard.base.text import counted, shown
from cocoshard.base.values import Record
from cocoshard.rows.frames import SLACK, Size, boxes_of, is_turned, shown_frame
from cocoshard.rows.records import to_float, to_floats, to_int
from cocoshard.rows.shapes import (
    MOST_SHARE,
    box_and_area,
    flatten_numbers,
    in_pixels,
    is_painted,
    to_mask,
)

_FORMS = {
    "xywh": "x, y, width, height",
    "xyxy": "two corners",
    "yxyx": "two corners with y first",
    "cxcywh": "the centre, width, height",
}
# A form is ruled out if this share of the boxes misfits it, and stands if under half of that does.
_MANY = 0.2
# A form fits better than another if this share of the boxes more fits it.
_SOME = 0.02
# A smaller area is within a pixel of the corners' by chance.
_LEAST_AREA = 20
# Shares are judged on this size where a record has none.
_ANY_SIZE = (1000, 1000)


@dataclass
class BoxEvidence:
    """What some objects show of how their boxes are written."""

    # Their file in words, such as " of train.json", or nothing for a whole dataset.
    place: str
    # Whether their format prescribes x, y, width and height, which then stand unless refuted.
    is_coco: bool
    # How many boxes are four numbers. For each form: how many of those cannot be a box in their
    # image, how many have an area or a mask of another form, and how many are either.
    count: int = 0
    outside: Counter[str] = field(default_factory=Counter)
    belied: Counter[str] = field(default_factory=Counter)
    misfits: Counter[str] = field(default_factory=Counter)
    largest: float = 0.0
    has_fractions: bool = False
    # A box as it is written, with its image's size.
    example: tuple[Any, Size | None] | None = None

    def add(self, objects: Iterable[tuple[Record, Size | None]]) -> None:
        """Take in objects, each with its image's size."""
        rows = []
        for record, size in objects:
            box = record.get("bbox")
            values = list(box.values()) if type(box) is dict else box
            numbers = to_floats(values) or flatten_numbers(values) or []
            if len(numbers) < 4 or not (any(numbers) and math.isfinite(sum(numbers))):
                continue
            self.largest = max(self.largest, *map(abs, numbers))
            self.has_fractions = self.has_fractions or not all(map(float.is_integer, numbers))
            # At the corner of the image, the forms would read alike.
            if self.example is None or (not _is_inner(self.example[0]) and _is_inner(box)):
                self.example = (box, size)
            if len(numbers) == 4 and type(box) is list:  # Other boxes say what they are.
                mask = box_and_area(to_mask(record.get("segmentation")))
                area = math.nan if mask else to_float(record.get("area")) or math.nan
                others = [*(mask[0] if mask else [math.nan] * 4), *(size or [math.nan] * 2)]
                rows.append([*numbers, area, len(box) == 2, *others])
        if not rows:
            return
        self.count += len(rows)
        table = np.array(rows).T
        boxes, area, is_pair, masks, sizes = table[:4], table[4], table[5], table[6:10], table[10:]
        with np.errstate(all="ignore"):
            self._count("", boxes, area, is_pair > 0, masks, sizes)
            masks[:, np.isnan(sizes[0]) & (masks.max(0) > MOST_SHARE)] = math.nan
            sizes = np.nan_to_num(sizes, nan=_ANY_SIZE[0])
            masks *= np.where(masks.max(0) <= MOST_SHARE, np.tile(sizes, (2, 1)), 1)
            area *= np.where(area <= 1, sizes.prod(0), 1)
            self._count("n", boxes, area, is_pair > 0, masks, sizes)

    def _count(
        self, ending: str, boxes: Any, area: Any, is_pair: Any, masks: Any, sizes: Any
    ) -> None:
        """Count the boxes that speak against each form. The arrays have a column for each box."""
        a, b, c, d = boxes
        units, room = np.tile(sizes, (2, 1)) if ending else 1, 1 + SLACK * sizes
        readings = {
            "xywh": [a, b, a + c, b + d],
            "xyxy": [a, b, c, d],
            "yxyx": [b, a, d, c],
            "cxcywh": [a - c / 2, b - d / 2, a + c / 2, b + d / 2],
        }
        corners = {form: np.array(own) * units for form, own in readings.items()}
        outline = np.vstack([masks[:2], masks[:2] + masks[2:]])
        gaps = {form: np.abs(own - outline).max(0) for form, own in corners.items()}
        nearest = np.min(list(gaps.values()), 0)
        spanned, between = (
            (own[2:] - own[:2]).prod(0) for own in (corners["xywh"], corners["xyxy"])
        )
        is_spanned, is_between = (np.abs(area - own) <= 1 + own / 100 for own in (spanned, between))
        # A mask's area is less than its box's, and so can only speak against the smaller reading.
        is_telling = is_between & ~is_spanned & (between >= _LEAST_AREA)
        shows_corners = (c > a) & (d > b) & (is_pair | is_telling)
        is_too_small = (area > 1 + 1.05 * between) | (is_spanned & ~is_between)
        for form, own in corners.items():
            is_outside = (own[2:] > sizes + room).any(0)
            if form == "cxcywh":  # For the others, a corner before the edge is the same corner.
                is_outside |= (own[:2] < -np.nan_to_num(room, nan=1)).any(0)
            is_belied = (nearest <= 1) & (gaps[form] > 3)
            if form in ("xyxy", "yxyx"):
                is_outside |= (c < a) | (d < b)
                is_belied |= is_too_small
            else:
                is_belied |= shows_corners
            self.outside[form + ending] += int(is_outside.sum())
            self.belied[form + ending] += int(is_belied.sum())
            self.misfits[form + ending] += int((is_outside | is_belied).sum())

    @property
    def ending(self) -> str:
        """It is "n" if the boxes are shares of the size, and else empty."""
        return "n" if self.has_fractions and self.largest <= MOST_SHARE else ""

    def fits(self, form: str) -> bool:
        is_alike = form.endswith("n") == bool(self.ending)
        return is_alike and self.misfits[form] <= _MANY / 2 * self.count

    def form(self) -> str | None:
        """The one form that the boxes have, or None if they do not settle it."""
        ending, count = self.ending, self.count
        if not count:
            return "xywh" + ending if self.is_coco or not ending else None
        misfits = {form: self.misfits[form + ending] for form in _FORMS}
        # One box in pixels that leaves its image is a slip, and no evidence.
        is_doubted = misfits["xywh"] > max(not ending, _SOME * count)
        if self.is_coco and not (is_doubted or 2 * self.belied["xywh" + ending] > count):
            return "xywh" + ending
        left = [form for form in _FORMS if misfits[form] < max(min(2, count / 4), _MANY * count)]
        for form, twin in (("xyxy", "yxyx"), ("yxyx", "xyxy")):
            if form in left and misfits[form] > misfits[twin] + _SOME * count:
                left.remove(form)
        if self.is_coco and "xywh" in left:
            left = [form for form in left if form == "xywh" or not misfits[form]]
        # Centres in pixels are rare. They are never taken, and count only if they fit better.
        if not ending and "cxcywh" in left:
            if {"xyxy", "yxyx"} & {*left} or misfits["cxcywh"] or not is_doubted:
                left.remove("cxcywh")
            elif left == ["cxcywh"]:
                return None
        if len(left) == 1 and self.fits(left[0] + ending):
            return left[0] + ending
        # COCO's boxes that would leave their images in any form are merely doubtful.
        rivals = (self.outside[form] <= _SOME * count for form in list(_FORMS)[1:])
        is_left = left == ["xywh"] or not any(rivals)
        return "xywh" if self.is_coco and not ending and is_left else None

    def question(self) -> Problem:
        assert self.example is not None
        (box, size), lines = self.example, []
        for form, meaning in _FORMS.items():
            read = in_pixels({"bbox": box}, form + self.ending, *size or _ANY_SIZE)["bbox"]
            if numbers := to_floats(read):
                x, y, across, down = (f"{number:.6g}" for number in numbers[:4])
                lines.append(
                    f"\n  --bbox-format {form + self.ending:<8}{meaning}: {across} x {down} pixels "
                    f"from ({x}, {y})"
                )
        width, height = size or _ANY_SIZE
        message = (
            f"The boxes{self.place} do not settle how they are written. Say which it is with "
            f"--bbox-format. On a {width} x {height} image, the box {shown(box)} would be:"
            + "".join(lines)
        )
        return Problem(Code.DOUBTFUL_BOX_FORMAT, "", "", message)


def _is_inner(box: Any) -> bool:
    return type(box) is list and len(box) == 4 and all(box)


def settle_forms(parts: Sequence[BoxEvidence], note: Note) -> list[str]:
    """The form of each part of a source. One that fits another's unusual form has that too."""
    found = [part.form() for part in parts]
    unusual = set(found) - {None, "xywh", "xywhn"} or set(found) - {None, "xywh"}
    forms = []
    for part, form in zip(parts, found, strict=True):
        if len(unusual) == 1 and part.count and part.fits(other := str(*unusual)):
            form = other
        if form is None:
            ask(part.question())
            form = "xywh" + part.ending
        elif part.example and (form != "xywh" or (part.count and not part.is_coco)):
            note(
                f"The boxes{part.place} were read as {form} ({_FORMS[form.removesuffix('n')]}, "
                f"{'as shares of the size' if part.ending else 'in pixels'}), as their values "
                "show. --bbox-format overrides that."
            )
        forms.append(form)
    return forms


class Resized(NamedTuple):
    """An image whose file is not the size that its record says, with its parsed objects."""

    recorded: Size
    size: Size
    objects: list[Record]


def room_for_boxes(recorded: Size | None, size: Size | None) -> Size | None:
    """The size that boxes must lie in, whether they are on a record's size or on its file's."""
    if not (recorded and size) or is_turned(recorded, size):
        return recorded or size
    return max(recorded[0], size[0]), max(recorded[1], size[1])


def usual_frame(path: str, images: Iterable[Resized], note: Note) -> str | None:
    """The `Frame` that a file's resized images show, whose boxes are in pixels, if they agree."""
    frames: Counter[str | None] = Counter()
    for recorded, size, objects in images:
        frame = shown_frame(objects, recorded, size)
        if boxes_of(objects) and not (frame == "record" and is_turned(recorded, size)):
            frames[frame] += 1
    frame, other = sorted(("record", "file"), key=frames.__getitem__, reverse=True)
    # Among very many images, one box that slipped past an edge shows nothing.
    if frames[frame] <= max(frames[other] / (_MANY / 2), frames.total() / 100):
        return None
    if frame == "record":
        note(
            f"Pictures of {path} were resized after labelling, as the boxes of "
            f"{counted(frames[frame], 'image')} show, so their annotations were scaled to them. "
            "--boxes-in overrides that."
        )
    return frame


def false_crowds(
    path: str, given: str | None, objects: Sequence[Record], beside: Iterable[Record], note: Note
) -> Literal["none", "painted", "all"]:
    """Which of a file's crowds are objects, by a sample of it and of the files `beside` it.

    `given` is the option `--crowds`.
    """
    if given:
        return "all" if given == "object" else "none"
    crowds = [own for own in objects if to_int(own.get("iscrowd")) and own.get("segmentation")]
    are_all = 0 < len(crowds) == len(objects) and all(to_int(own.get("iscrowd")) for own in beside)
    # CVAT says of every shape whether it is occluded.
    is_cvat = any(type(own := r.get("attributes")) is dict and "occluded" in own for r in objects)
    if are_all or (is_cvat and any(is_painted(own["segmentation"]) for own in crowds)):
        note(
            f"The masks of {path} are marked as crowds, as CVAT's brush writes them, and were "
            "taken as objects. --crowds crowd overrides that."
        )
    return "all" if are_all else "painted" if is_cvat else "none"
