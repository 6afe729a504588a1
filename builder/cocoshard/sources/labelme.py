"""LabelMe: a row for each JSON file, whose image may be inside it."""

import base64
import json
import math
import pickle
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from cocoshard.base import limits
from cocoshard.base.errors import SourceChangedError
from cocoshard.base.options import Exif
from cocoshard.base.problems import Note, Report
from cocoshard.base.text import counted, decode, shown
from cocoshard.base.values import Record, id_text, levels, loads
from cocoshard.rows import rle
from cocoshard.rows.frames import is_resized
from cocoshard.rows.image_header import DECODABLE_PIXELS
from cocoshard.rows.records import to_int
from cocoshard.rows.shapes import box_around, flatten_numbers, usable_polygons
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import Entry, Volume, path_parts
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
    ENDINGS,
    Size,
    decoded_png,
    header_of,
    keep,
    labelled_size,
    split_by_folders,
    starts_like_labelme,
    stem_key,
    without_ending,
)
from cocoshard.storage.store import Store

# The fewest points that each type of shape needs.
_POINTS = {"polygon": 3, "oriented_rectangle": 4, "rotation": 4, "rectangle": 2, "circle": 2}
_POINTS |= {"mask": 2, "point": 1, "points": 1, "line": 1, "linestrip": 1}
_SHAPE_KEYS = frozenset(("label", "points", "mask", "shape_type"))
_EMPTY: tuple[object, ...] = (None, "", {}, [])
_CIRCLE_POINTS = 64
# The label of an area that is neither an object nor background.
_IGNORE = "__ignore__"
_FILE_KEYS = "version shapes imagePath imageData imageWidth imageHeight lineColor fillColor".split()
# A larger JSON file may well be COCO's, so its start is looked at before it is read whole.
_SMALL_BYTES = 8 << 20


class _File(NamedTuple):
    """What a core makes of a file, on a guess at which its image is."""

    labels: PackedLabels
    # Its `imagePath` if that is text, and the size of its `imageData`.
    image_path: str | None
    inside_size: int
    # Whether another image would give other labels.
    needs_image: bool
    # The classes of its objects other than points, and the names of each class's keypoints.
    classes: set[str]
    joints: list[tuple[str, list[str]]]
    # Its `Labels`, compressed, if they must wait until all classes and keypoints are known.
    waiting: bytes


class LabelMeReader(FilePerRowReader):
    name, ending = "labelme", ".json"
    starts_like = staticmethod(starts_like_labelme)

    def __init__(self, listing: Listing, report: Report, note: Note) -> None:
        # An earlier reading of this listing has added the images that are inside JSON files.
        files = listing.tree.files
        is_own = np.array([type(own) is not _InsideJson for own in files.entries.volumes])
        if not is_own.all():
            files.keep(np.flatnonzero(is_own[files.entries.volume_numbers]))
        super().__init__(listing, report, note)
        # The names of each class's keypoints.
        self._joints: dict[str, list[str]] = {}
        # The files whose `imagePath` names another image than their own.
        self._stale: list[str] = []
        # The images that are inside JSON files.
        self._inner: dict[str, Entry] = {}

    def categories(self, keys: Collection[str]) -> Mapping[str, Record]:
        found = super().categories(keys)
        for name in self._joints.keys() & found.keys():
            found[name]["keypoints"] = self._joints[name]
        return found

    def images(self) -> Iterator[LabelledImage]:
        waiting, classes, joints = [], set(), defaultdict(set)
        for image, file in self._images():
            classes |= file.classes
            for name, own in file.joints:
                joints[name].update(own)
            if file.waiting:
                waiting.append((image.path, image.split, image.labels.path, file.waiting))
            else:
                yield image
        self._joints = {name: sorted(own, key=_natural) for name, own in joints.items()}
        only_joints = set().union(*joints.values()) - classes
        for path, split, label_path, compressed in waiting:
            kept, labels = pickle.loads(zlib.decompress(compressed))
            self._finish(labels, only_joints, min(classes - {_IGNORE}, default=_IGNORE))
            yield LabelledImage(path, split, pack(label_path, kept, labels))
        if self._stale:
            self.note(
                f"The imagePath of {counted(len(self._stale), 'file')}, such as {self._stale[0]}, "
                "names another image. Each was taken for the image that has its own name."
            )

    def _finish(self, labels: Labels, only_joints: set[str], first_class: str) -> None:
        """Put keypoints in their class's order, and give each ignored area a class."""
        for found in labels.objects:
            if (name := found["category_id"]) in only_joints:
                why = f"{shown(name)} is a keypoint, and needs a box's group_id to itself"
                labels.faults.append(Fault(found["id"], f"shape {found['id']} is left out: {why}"))
            elif points := found.get("keypoints"):
                ordered = (points.get(joint, (0, 0, 0)) for joint in self._joints[name])
                found.update(keypoints=list(chain(*ordered)), num_keypoints=len(points))
        labels.objects = [o for o in labels.objects if o["category_id"] not in only_joints]
        others = [found for found in labels.objects if "iscrowd" not in found]
        # COCO ignores an area for one class, as a crowd of it.
        for crowd in (found for found in labels.objects if "iscrowd" in found):
            gaps = ((math.dist(_centre(o), _centre(crowd)), o["category_id"]) for o in others)
            crowd["category_id"] = min(gaps, default=(0, first_class))[1]

    def _images(self) -> Iterator[tuple[LabelledImage, _File]]:
        def likely_images(pairs: Pairs) -> list[Entry | None]:
            found = self.files.find(pairs.joined_fits)
            entries = iter(self.files.entries.take(found[found >= 0]))
            return [next(entries) if position >= 0 else None for position in found.tolist()]

        read = partial(_read_file, self.listing.options.exif)
        files = self.read_files(_parse, read, likely_images, _SMALL_BYTES, limits.LABELME_BYTES)
        for path, by_stem, file in files:
            fits = self._images_of(path, by_stem, file.image_path)
            is_inside = bool(file.inside_size) and (len(fits) != 1 or fits[0] in self.owners)
            is_guessed = len(by_stem) != 1 if is_inside else fits == by_stem
            if is_inside:
                fits = [self._add_inner_image(path, file.image_path, file.inside_size)]
            if image := self.claim(file.labels, fits):
                if file.needs_image and not is_guessed:
                    data, own = self.bytes_of(file.labels), None if is_inside else self.files[image]
                    file = read(self.files[path], data, _parse(data) or {}, own)
                given = self.given.get(path) or self.index.given_split(image)
                split = given or split_by_folders(path, image)
                yield LabelledImage(image, split, file.labels), file
        self.files.add(self._inner.values())
        # Where --annotations names a few files, the other images have not lost their labels.
        if not any(item.path in self.files for item in self.listing.annotations):
            self.report_unlabelled()

    def _images_of(self, path: str, by_stem: list[str], image_path: str | None) -> list[str]:
        """The images that fit a file. Its stem comes first, since a renaming leaves `imagePath`."""
        by_name = [] if image_path is None else self.index.named_in(path, image_path, by_stem)
        if len(by_name) != 1 or not by_stem:
            return by_stem or by_name
        own, named = without_ending(path), without_ending(by_name[0])
        # Of the images with its stem, `imagePath` chooses, unless one lies beside the file.
        is_beside = own == without_ending(by_stem[0])
        if named == own or (stem_key(named) == stem_key(own) and not is_beside):
            return by_name
        self._stale.append(path)
        return by_stem

    def _add_inner_image(self, label_path: str, image_path: str | None, size: int) -> str:
        """List a file's `imageData` as an image beside it, and give that image's path."""
        ending = posixpath.splitext("/".join(path_parts(image_path or "")))[1]
        ending = ending if ending.lower() in ENDINGS else ".png"
        if (path := without_ending(label_path) + ending) in self._inner or path in self.files:
            path = label_path + ending
        self._inner[path] = _inner_image(self.files[label_path], path, size)
        return path


def _inner_image(label: Entry, path: str, size: int) -> Entry:
    address = json.dumps([label.path, label.size, label.address])
    return Entry(path, size, label.stamp, _InsideJson(label.volume), address)


def _read_file(
    exif: Exif, entry: Entry, data: bytes, content: Record, image: Entry | None
) -> _File:
    """A file's labels for this image, or with None for its own."""
    inside, name = _image_data(content), content.get("imagePath")
    kept, size = _kept(entry.path, data, inside, image), None
    has_masks = any(type(s) is dict and s.get("shape_type") == "mask" for s in content["shapes"])
    if has_masks:
        size = _mask_size(content, image or _inner_image(entry, "", len(inside)), exif)
    labels = read_shapes(content, size)
    objects, waiting = labels.objects, b""
    classes = {found["category_id"] for found in objects if not _is_point(found)}
    joints = [(o["category_id"], list(o["keypoints"])) for o in objects if "keypoints" in o]
    if joints or _IGNORE in classes or any(map(_is_point, objects)):
        waiting, labels = zlib.compress(pickle.dumps((kept, labels)), 1), Labels()
    name, needs_image = name if type(name) is str else None, has_masks or bool(inside)
    packed = pack(entry.path, kept, labels)
    return _File(packed, name, len(inside), needs_image, classes, joints, waiting)


def _mask_size(content: Record, image: Entry, exif: Exif) -> Size | None:
    """The image's size as the shapes see it."""
    header, declared = header_of(image), _declared_size(content)
    if header and exif == "auto" and min(declared) > 0 and is_resized(declared, header.displayed):
        return declared  # The picture is turned, or the mask is to be scaled with the shapes.
    return header and labelled_size(header, exif)


@dataclass(frozen=True)
class _InsideJson(Volume):
    """The volume of images that exist only as `imageData`. An address names the JSON file."""

    outer: Volume

    @property
    def store(self) -> Store:
        return self.outer.store

    def locate(self, entry: Entry) -> str:
        return self.outer.locate(self._label(entry))

    def read(self, entry: Entry) -> bytes:
        with suppress(ValueError):
            if len(image := _image_data(_parse(self._label(entry).read()) or {})) == entry.size:
                return image
        raise SourceChangedError.about(self.locate(entry))

    def is_unchanged(self, entry: Entry) -> bool:
        return self.outer.is_unchanged(self._label(entry))

    def _label(self, entry: Entry) -> Entry:
        path, size, address = json.loads(entry.address)
        return Entry(path, size, entry.stamp, self.outer, address)


def _parse(data: bytes) -> Record | None:
    """A LabelMe file's content, or None for other JSON. Raises `ValueError`, with the cause."""
    try:
        content = loads(decode(data))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged or cut off ({error})") from None
    is_labelme = type(content) is dict and ("shapes" in content or "imagePath" in content)
    if any(islice(levels(content), limits.JSON_NESTING // 2, None)):
        raise ValueError(f"it nests more than {limits.JSON_NESTING // 2} levels deep")
    if is_labelme and type(content.get("shapes")) is not list:
        raise ValueError("its `shapes` is not a list")
    return content if is_labelme else None


def _image_data(content: Record) -> bytes:
    """The bytes of `imageData`, which are empty if it is absent or not base64."""
    text = content.get("imageData")
    with suppress(ValueError):  # Some tools write a data URL.
        return base64.b64decode(text.rpartition(",")[2]) if type(text) is str else b""
    return b""


def _kept(path: str, data: bytes, inside: bytes, image: Entry | None) -> Record:
    """The copy of a label file. It lacks an `imageData` that the row's own image can put back."""
    facts = {"as_displayed": True} | ({"holds_image": True} if inside and not image else {})
    if inside and (not image or (len(inside) == image.size and inside == image.read())):
        before, found, after = data.partition(base64.b64encode(inside))
        if found:
            return keep(path, before + after) | facts | {"image_at": len(before)}
    return keep(path, data) | facts


@dataclass
class _Shape:
    number: int
    record: Record
    label: str
    kind: str
    points: list[float]
    # Empty for points, lines and masks.
    outline: list[float]
    # A mask's pixels, as an image of mode "1".
    pixels: Any = None


def read_shapes(content: Record, size: Size | None) -> Labels:
    """The labels in a file's content. Only masks need the image's size.

    Shapes with one label and one `group_id` are the parts of one object. A group's lone points of
    other labels are the `keypoints` of its largest object, by their names.
    """
    labels = Labels(_other_fields(content, _FILE_KEYS))
    width, height = _declared_size(content)
    if min(width, height) > 0:
        labels.fields.update(width=width, height=height)
    groups: dict[object, dict[str, list[_Shape]]] = defaultdict(dict)
    for number, record in enumerate(content["shapes"], 1):
        try:
            shape = _read_shape(number, record)
            if shape.pixels and (size is None or size[0] * size[1] > DECODABLE_PIXELS):
                raise ValueError("its image is unreadable, or too large for a mask")
        except ValueError as error:
            labels.faults.append(Fault(number, f"shape {number} is left out: {error}"))
            continue
        group = record.get("group_id")
        key = number if group in (None, "") else id_text(group)
        groups[key].setdefault(shape.label, []).append(shape)
    for group in groups.values():
        own = [_object(label, shapes, size) for label, shapes in group.items()]
        joints = [o for o in own if _is_point(o) and len(o["points"]) == 2]
        if joints and (bodies := [o for o in own if "segmentation" in o and "iscrowd" not in o]):
            body = max(bodies, key=lambda o: o["bbox"][2] * o["bbox"][3])
            body["keypoints"] = {joint["category_id"]: (*joint["points"], 2) for joint in joints}
            own = [o for o in own if o["category_id"] not in body["keypoints"]]
        labels.objects += own
    labels.objects.sort(key=lambda found: found["id"])
    return labels


def _object(label: str, shapes: list[_Shape], size: Size | None) -> Record:
    """The object that has these parts. Its `id` is the first one's number, until it is spooled."""
    found: Record = {"id": shapes[0].number}
    if label == _IGNORE:
        found["iscrowd"] = 1
    for shape in reversed(shapes):
        found |= _other_fields(shape.record, _SHAPE_KEYS)
        found["shape_type"] = shape.kind
    found["category_id"] = label
    found |= _geometry(shapes, size)
    return found


def _is_point(found: Record) -> bool:
    return found["shape_type"] == "point" and not {"segmentation", "iscrowd"} & found.keys()


def _centre(found: Record) -> tuple[float, float]:
    x, y, width, height = found["bbox"]
    return x + width / 2, y + height / 2


def _natural(name: str) -> tuple[str, str]:
    """A sort key that puts `p2` before `p10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _declared_size(content: Record) -> Size:
    return to_int(content.get("imageWidth")) or 0, to_int(content.get("imageHeight")) or 0


def _other_fields(record: Record, own_keys: Collection[str]) -> Record:
    """The members that are not empty, other than `own_keys`."""
    return {field_name(k): v for k, v in record.items() if k not in own_keys and v not in _EMPTY}


def _read_shape(number: int, record: Any) -> _Shape:
    if type(record) is not dict or type(record.get("label")) not in (str, int, float):
        raise ValueError("it has no label")
    # Other tools add types, such as a cuboid. Their points are kept as a line's are.
    kind, written = id_text(record.get("shape_type") or "polygon"), record.get("points")
    if kind not in _POINTS and (plain := kind.strip().lower()) in _POINTS:
        kind = plain
    if not (label := id_text(record["label"]).strip()):
        raise ValueError("its label is empty")
    points = flatten_numbers(written)
    if not points or set(map(len, written or ())) != {2} or not math.hypot(*points) < 1e12:
        raise ValueError(f"its points {shown(written, 60)} are not pairs of numbers")
    if len(points) < 2 * _POINTS.get(kind, 1):
        raise ValueError(f"it has too few points for a {kind}")
    shape = _Shape(number, record, label, kind, points, [])
    if kind == "rectangle":
        x, y, right, bottom = *map(min, _axes(points)), *map(max, _axes(points))
        shape.outline = [x, y, right, y, right, bottom, x, bottom]
    elif kind == "circle":
        shape.outline = _circle(points[0], points[1], math.dist(points[:2], points[2:4]))
    elif kind == "mask":
        shape.pixels = _decoded(record.get("mask"))
    elif _POINTS.get(kind, 1) > 2:
        shape.outline = points
    return shape


def _axes(points: list[float]) -> tuple[list[float], list[float]]:
    return points[0::2], points[1::2]


def _circle(x: float, y: float, radius: float) -> list[float]:
    angles = (2 * math.pi * n / _CIRCLE_POINTS for n in range(_CIRCLE_POINTS))
    return [n for a in angles for n in (x + radius * math.cos(a), y + radius * math.sin(a))]


def _decoded(text: Any) -> Any:
    """The pixels of a shape's `mask`."""
    from PIL import Image

    with suppress(ValueError, TypeError):
        if image := decoded_png(base64.b64decode(text)):
            return Image.fromarray(np.asarray(image.convert("L")) > 0)
    raise ValueError("its mask is not a PNG in base64")


def _geometry(shapes: list[_Shape], size: Size | None) -> Record:
    """The box, area, mask and points of the object that has these parts."""
    polygons, marks, has_pixels = [], [], False
    for shape in shapes:
        if shape.outline:
            polygons.append(shape.outline)
        elif shape.pixels:
            has_pixels = True
        else:
            marks += shape.points
    found: Record = {"points": marks} if marks else {}
    if size and has_pixels:
        found |= _masked(shapes, polygons, *size)
    elif polygons:
        found |= outlined(polygons)
    if len(shapes) == 1 and shapes[0].kind == "rectangle":
        found |= {"segmentation": [], "area": found["bbox"][2] * found["bbox"][3]}
    if marks:
        x, y, width, height = found.get("bbox") or (*marks[:2], 0, 0)
        box = found["bbox"] = box_around(*_axes([*marks, x, y, x + width, y + height]))
        found.setdefault("area", box[2] * box[3])
    return found


def _masked(shapes: list[_Shape], polygons: list[list[float]], width: int, height: int) -> Record:
    """One RLE of all the parts. A mask starts at the pixel that holds its top left corner."""
    from PIL import Image, ImageDraw

    canvas = Image.new("1", (width, height))
    for polygon in usable_polygons(polygons, width, height):
        ImageDraw.Draw(canvas).polygon(polygon, fill=1)
    for shape in (shape for shape in shapes if shape.pixels):
        x, y = (int(min(axis)) for axis in _axes(shape.points))
        if -shape.pixels.width < x < width and -shape.pixels.height < y < height:
            canvas.paste(1, (x, y), shape.pixels)
    runs = rle.mask_runs(np.asarray(canvas).astype(bool))
    box, area = rle.box_and_area(runs, height) or ([0.0] * 4, 0.0)
    mask = {"size": [height, width], "counts": rle.compress(runs.tolist())}
    return {"bbox": box, "area": area, "segmentation": mask}
