"""Pascal VOC: a row for each XML file, with the masks of `SegmentationObject`."""

import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count, takewhile
from operator import attrgetter
from typing import NamedTuple, TypeAlias
from xml.etree.ElementTree import Element, ParseError, fromstring

import numpy as np

from cocoshard.base import limits
from cocoshard.base.problems import Code
from cocoshard.base.text import counted, decode, shown
from cocoshard.base.values import Record
from cocoshard.rows import rle
from cocoshard.rows.pairing import Outline, pair_objects
from cocoshard.rows.records import to_float, to_int
from cocoshard.sources.files.image_names import base_name
from cocoshard.sources.files.tree import Entry
from cocoshard.sources.label_index import Pairs
from cocoshard.sources.label_reader import FilePerRowReader
from cocoshard.sources.label_records import (
    Fault,
    LabelledImage,
    Labels,
    PackedLabels,
    field_name,
    outlined,
    pack,
)
from cocoshard.sources.labels import (
    decoded_png,
    files_ending,
    keep,
    split_by_folders,
    starts_like_voc,
    without_ending,
)
from cocoshard.sources.voc_splits import VocSplits

_DECLARED = re.compile(rb"\s*<\?xml[^>]{0,200}?encoding\s*=\s*[\"']([\w.-]+)")
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(?!\d{3}$)")
_FLAGS = ("difficult", "truncated", "occluded")
_SHAPES = ("name", "bndbox", "robndbox", "polygon")
_NAMED_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
_NAMES_FILES = ("labelmap.txt", "labels.txt", "label_list.txt", "classes.txt", ".pbtxt")
_MASK_FOLDERS = ("SegmentationObject", "SegmentationClass")
# The colour of the rim around each object, which belongs to none.
_VOID_INDEX, _VOID_RGB = 255, 0xE0E0C0
_MOST_MASKS = 1000
_LARGEST = 1e12
# The PNG of a file's objects, and that of their classes.
_Masks: TypeAlias = tuple[Entry, Entry | None]


class _File(NamedTuple):
    labels: PackedLabels
    # Its `filename`.
    image_name: str
    # The PNG files that were read for it, and what did not fit in the first.
    masks: list[str]
    doubt: str


class VocReader(FilePerRowReader):
    name, ending = "voc", ".xml"
    starts_like = staticmethod(starts_like_voc)

    def images(self) -> Iterator[LabelledImage]:
        self.keep_shared(files_ending(self.listing, *_NAMES_FILES))
        lists, most = VocSplits(self), limits.LABEL_BYTES
        self.given = {**lists.splits, **{path: own for path, own in self.given.items() if own}}
        has_masks = any(f"/{_MASK_FOLDERS[0]}/" in f"/{own}" for own in self.files.folders)

        def masks_of(pairs: Pairs) -> list[_Masks | None]:
            return [self._masks_of(path) if has_masks else None for path in pairs.labels]

        for path, fits, file in self.read_files(read_xml, _packed, masks_of, most + 1, most):
            if image := self.claim(file.labels, self._images_of(path, fits, file.image_name)):
                given = self.given.get(path) or self.index.given_split(image)
                split = given or split_by_folders(path, image)
                if not given and (other := lists.of_other_tasks.get(path)):
                    why = f"only {other} names it, and the splits are those of other lists"
                    self.leave_out(Code.UNLISTED_IMAGE, path, self.bytes_of(file.labels), why)
                    continue
                if not given and path.startswith(lists.bases):
                    split = split or "train"
                    message = f"no list names it, so it is in {split}"
                    self.report(Code.NO_SPLIT_VALUE, path, path, message, split)
                if file.masks:
                    self.used.append(file.masks)
                if file.doubt:
                    self.report(Code.DOUBTFUL_MASK, file.masks[0], file.masks[0], file.doubt)
                yield LabelledImage(image, split, file.labels)
        self.report_unlabelled()
        for line, (path, split) in lists.lost_lines.items():
            # If the line names an image, that has its own problem.
            if not self.index.named(line, posixpath.dirname(path)):
                self.report_line(path, line, [], split)

    def _masks_of(self, path: str) -> _Masks | None:
        parts = without_ending(path).split("/")
        # The masks' folder is beside that of the XML files, and has the same folders inside it.
        for place in range(len(parts) - 1, -1, -1):
            above, inside = parts[: max(0, place - 1)], parts[place:]
            own = ("/".join([*above, folder, *inside]) + ".png" for folder in _MASK_FOLDERS)
            of_objects, of_classes = map(self.files.get, own)
            if of_objects and of_objects.size <= limits.LABEL_BYTES:
                return of_objects, of_classes
        return None

    def _images_of(self, path: str, fits: list[str], file_name: str) -> list[str]:
        """The images that fit a file. Its stem comes first, since a renaming leaves `filename`."""
        if len(fits) == 1:
            return fits
        if fits:
            ending = posixpath.splitext(file_name)[1].lower()
            return [fit for fit in fits if fit.lower().endswith(ending)] or fits
        return self.index.named_in(path, base) if (base := base_name(file_name)) else []


def _packed(entry: Entry, data: bytes, content: tuple[str, Labels], masks: _Masks | None) -> _File:
    """A file's labels with their masks, and its copy with those of the PNG files."""
    (image_name, labels), kept, read, doubt = content, keep(entry.path, data), {}, ""
    if masks:
        of_objects, of_classes = masks
        png = read[of_objects.path] = of_objects.read()
        doubt = _add_masks(labels, png)
        if of_classes and not doubt and of_classes.size <= limits.LABEL_BYTES:  # It says no more.
            read[of_classes.path] = of_classes.read()
        kept["masks"] = list(map(keep, read, read.values()))
    return _File(pack(entry.path, kept, labels), image_name, list(read), doubt)


def _add_masks(labels: Labels, png: bytes) -> str:
    """Give the objects their RLE from a PNG with a colour for each. Says what did not fit."""
    if (image := decoded_png(png)) is None:
        return "it is not a PNG, or is too large, so the objects have no masks"
    pixels, void = np.asarray(image), _VOID_INDEX
    if pixels.ndim == 3:
        pixels, void = np.asarray(image.convert("RGB")) @ np.array([1 << 16, 1 << 8, 1]), _VOID_RGB
    values = [value for value in np.unique(pixels).tolist() if value]
    # In a mask of black and white, the white is an object.
    values = values if values == [void] and image.mode == "L" else [v for v in values if v != void]
    if len(values) > _MOST_MASKS:
        return f"it has {len(values):,} colours, and so is no mask of objects"
    runs = [rle.mask_runs(pixels == value) for value in values]
    shapes = [rle.box_and_area(own, image.height) or ([], 0) for own in runs]
    # A colour's number is its object's, but only VOC's own files keep to that.
    lost = {fault.place for fault in labels.faults if fault.code == Code.UNREADABLE_ANNOTATION}
    numbers = (number for number in count(1) if number not in lost)
    by_number = dict(zip(numbers, labels.objects, strict=False))
    owners = {n: by_number[value] for n, value in enumerate(values) if value in by_number}
    if len(owners) < len(values) or not all(
        _lies_in(shapes[n][0], owner["bbox"]) for n, owner in owners.items()
    ):
        boxes = [Outline(None, found["bbox"]) for found in labels.objects]
        pairs = pair_objects(boxes, [Outline(None, box) for box, _ in shapes])
        owners = {n: labels.objects[place] for n, place in pairs.items()}
    for n, owner in owners.items():
        mask = {"size": [image.height, image.width], "counts": rle.compress(runs[n].tolist())}
        owner.update(segmentation=mask, area=shapes[n][1])
    if strays := len(values) - len(owners):
        return f"{counted(strays, 'colour')} of it fit no object's box, and gave no mask"
    return ""


def _lies_in(inner: list[float], outer: list[float]) -> bool:
    """Whether most of a box's width and height are within another's."""
    spans = ((inner[n], inner[n + 2], outer[n], outer[n + 2]) for n in (0, 1))
    return all(min(a + own, b + other) - max(a, b) >= 0.75 * own for a, own, b, other in spans)


def read_xml(data: bytes) -> tuple[str, Labels] | None:
    """The `filename` and the labels of a VOC file, or None for other XML.

    Raises `ValueError`, with the cause, for a file that is damaged.
    """
    root = _parse(data)
    if root.tag != "annotation":
        return None
    size = {key: _whole(_inner_text(root, "size", key)) or 0 for key in ("width", "height")}
    labels = Labels(size if min(size.values()) > 0 else {})
    # An object's parts, such as a hand, lie deeper and are not objects.
    grouped = (own for group in root.findall("objects") for own in group.findall("object"))
    for number, element in enumerate((*root.findall("object"), *grouped), 1):
        try:
            found, is_swapped = _object(element)
        except ValueError as error:
            labels.faults.append(Fault(number, f"object {number} is left out: {error}"))
            continue
        if is_swapped:
            about = f"object {number} ({shown(found['category_id'])})"
            message = f"{about} has a minimum past its maximum; they were put in order"
            labels.faults.append(Fault(number, message, Code.DOUBTFUL_BOX))
        found["id"] = number
        labels.objects.append(found)
    return _text_at(root, "filename"), labels


def _parse(data: bytes) -> Element:
    """The root element, with every tag in lower case and without its namespace."""
    encoding = None
    # A declaration that can be read as ASCII is not in UTF-16, whatever it says.
    if (declared := _DECLARED.match(data)) and not declared[1].lower().startswith(b"utf"):
        encoding = declared[1].decode()
    try:
        # XML allows nothing before its declaration, and a line may end after a Ctrl-Z.
        text = decode(data, encoding).strip().rstrip("\x1a\0")
    except (LookupError, ValueError):
        raise ValueError(f"it is not {encoding or 'UTF-8'} text; save it as UTF-8") from None
    if "<!ENTITY" in text or "\0" in text:
        raise ValueError("it declares entities, which are never expanded, or is not text")
    try:
        root = fromstring(text)
    except (ParseError, ValueError) as error:
        raise ValueError(f"it is damaged or cut off ({error})") from None
    tags = "".join(set(map(attrgetter("tag"), root.iter())))
    for element in root.iter() if "}" in tags or tags != tags.lower() else ():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


_whole = lru_cache(maxsize=4096)(to_int)


def _text_at(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _inner_text(root: Element, outer: str, inner: str) -> str:
    """The text at the path `outer/inner`, which ElementTree takes far longer to follow."""
    texts = (element.findtext(inner) for element in root.findall(outer))
    return next((text.strip() for text in texts if text is not None), "")


def _object(element: Element) -> tuple[Record, bool]:
    """An object, and whether its corners were swapped. Raises `ValueError`, with the cause."""
    if not (name := _text_at(element, "name")):
        raise ValueError("it has no <name>")
    found: Record = _fields(element)
    found["category_id"] = name
    turned, box, polygon = element.find("robndbox"), element.find("bndbox"), element.find("polygon")
    if turned is not None:
        return found | outlined([_turned(turned)]), False
    if polygon is not None and len(points := _points(polygon)) >= 6:
        found |= outlined([points])
        if box is None:
            return found, False
    if box is None:
        raise ValueError("it has no <bndbox>")
    left, top, right, bottom = _numbers(box, "xmin", "ymin", "xmax", "ymax")
    width, height = abs(right - left), abs(bottom - top)
    found["bbox"] = [min(left, right), min(top, bottom), width, height]
    found.setdefault("area", width * height)
    return found, left > right or top > bottom


def _numbers(parent: Element, *tags: str) -> list[float]:
    try:
        numbers = list(map(float, map(parent.findtext, tags)))  # type: ignore[arg-type]
        if sum(map(abs, numbers)) < _LARGEST:
            return numbers
    except (TypeError, ValueError):
        pass
    return [_number(tag, _text_at(parent, tag)) for tag in tags]


def _number(tag: str, text: str) -> float:
    # One number to a tag, so a comma can only be its decimal mark, unless it groups thousands.
    text = _DECIMAL_COMMA.sub(r"\1.", text) if "," in text else text
    if (number := to_float(text)) is None or not abs(number) < _LARGEST:
        raise ValueError(f"its <{tag}> is {shown(text) if text else 'missing'}, not a number")
    return number


def _turned(box: Element) -> list[float]:
    """The corners of a rotated box, which is given by them or by a centre and an angle."""
    if box.find("x_left_top") is not None:
        return _numbers(box, *(f"{axis}_{corner}" for corner in _NAMED_CORNERS for axis in "xy"))
    x, y, width, height, angle = _numbers(box, "cx", "cy", "w", "h", "angle")
    cos, sin, points = math.cos(angle), math.sin(angle), []
    for across, down in ((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)):
        dx, dy = across * width, down * height
        points += [x + dx * cos - dy * sin, y + dx * sin + dy * cos]
    return points


def _points(polygon: Element) -> list[float]:
    """A polygon's points, from a `<pt>` for each or from Roboflow's `<x1>`, `<y1>` and so on."""
    if points := polygon.findall("pt"):
        return [number for point in points for number in _numbers(point, "x", "y")]
    texts = {child.tag: (child.text or "").strip() for child in polygon}
    places = takewhile(lambda n: f"x{n}" in texts, range(1, len(texts) + 1))
    return [_number(tag, texts.get(tag, "")) for n in places for tag in (f"x{n}", f"y{n}")]


def _fields(element: Element) -> Record:
    """An object's members other than its class and its shape."""
    found: Record = {}
    for child in element:
        if (tag := child.tag) in _SHAPES:
            continue
        text = (child.text or "").strip()
        if tag in _FLAGS:
            if (number := _whole(text)) is not None:
                found[tag] = number
        elif tag in ("score", "confidence"):
            with suppress(ValueError):
                found[tag] = _numbers(element, tag)[0]
        elif tag == "attributes" and len(child):  # CVAT writes these.
            found[tag] = {_text_at(item, "name"): _text_at(item, "value") for item in child}
        elif text:
            found[field_name(tag)] = text
    return found
