"""A row as a picture with marks on it, for the preview page and the card's contact sheet."""

import colorsys
import io
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont, ImageOps, UnidentifiedImageError

from cocoshard.base.values import Record, id_text, is_int_text
from cocoshard.rows.arrays import each_object, rows_of
from cocoshard.rows.image_header import read_header
from cocoshard.rows.labels import declared_categories, name_of
from cocoshard.rows.rle import RunMask
from cocoshard.rows.shapes import usable_polygons

Colour: TypeAlias = tuple[int, int, int]
Bones: TypeAlias = list[tuple[int, int]]
Point: TypeAlias = tuple[float, float]
Box: TypeAlias = tuple[float, float, float, float]

_GOLDEN_TURN = 0.381966
# The opacity of a mask's inside, out of 255.
MASK_OPACITY = 100
# The largest picture to decode, which is just under the size at which Pillow warns.
MOST_PIXELS = 89_000_000


@dataclass(frozen=True)
class Legend:
    """What drawing needs to know of the classes."""

    names: Sequence[str]
    # By class name: the keypoints to join, counted from 0.
    skeletons: Mapping[str, Bones]
    # Panoptic classes such as sky, round which a box would say nothing.
    stuff: frozenset[str]

    @classmethod
    def of(cls, names: Sequence[str], tables: Mapping[str, Record]) -> "Legend":
        """Make a legend from each source file's `categories`, which `tables` has by path."""
        skeletons: dict[str, Bones] = {}
        stuff = set()
        for category_id, category in chain(*map(declared_categories, tables.values())):
            name = name_of(category_id, category)
            if bones := _bones(category):
                skeletons.setdefault(name, bones)
            if category.get("isthing") == 0:
                stuff.add(name)
        return cls(names, skeletons, frozenset(stuff))


def colour_of(label: int) -> Colour:
    """Return a class's colour. Neighbours are far apart in hue, and all suit black text."""
    hue, lightness = (0.47 + label * _GOLDEN_TURN) % 1, (0.58, 0.7, 0.64)[label % 3]
    if 0.6 < hue < 0.78:  # Blue looks darker than it is.
        lightness += 0.08
    red, green, blue = colorsys.hls_to_rgb(hue, lightness, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


def _bones(category: Record) -> Bones:
    skeleton, names = category.get("skeleton"), category.get("keypoints")
    if type(skeleton) is not list:
        return []
    pairs = [pair for pair in skeleton if type(pair) is list and len(pair) == 2]
    numbered = [(a, b) for a, b in pairs if type(a) is type(b) is int and min(a, b) >= 0]
    # COCO counts from 1, and some tools from 0.
    first = 0 if any(0 in pair for pair in numbered) else 1
    known = names if type(names) is list else []
    named = [(a, b) for a, b in pairs if type(a) is str and a in known and b in known]
    return [(a - first, b - first) for a, b in numbered] + [
        (known.index(a), known.index(b)) for a, b in named
    ]


class Limits(NamedTuple):
    width: int
    height: int
    pixels_decoded: int
    marks: int

    def fitting(self, row: Record, most_scale: float = math.inf) -> tuple[int, int]:
        """Return the largest size within these limits that has the shape of a row's picture."""
        scale = min(self.width / row["width"], self.height / row["height"], most_scale)
        return max(1, round(row["width"] * scale)), max(1, round(row["height"] * scale))


class Mark:
    """One object or panoptic segment, in the pixels of its scene."""

    def __init__(self, cell: Record, scene: "Scene", legend: Legend) -> None:
        self.label, self.id = cell["category"], id_text(cell["id"])
        self.is_crowd = bool(cell["iscrowd"])
        # The box's width and height in the pixels of its row, and its sides in those of the scene.
        self.extent, self.box = cell["bbox"][2:], scene.box(cell["bbox"])
        # Where the class's name is written.
        self.anchor = self.box and self.box[:2]
        outlines = usable_polygons(cell.get("segmentation", ()), scene.width, scene.height)
        self.polygons = [list(map(scene.point, flat[::2], flat[1::2])) for flat in outlines]
        # A mask that has no polygons is a see-through picture, with its top left at `corner`.
        self.overlay: Image.Image | None = None
        if mask := RunMask.of(cell, scene.width, scene.height):
            self.cover(mask.pixels(*scene.size))
        numbers = cell.get("keypoints", [])
        triples = zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=False)
        joints = {
            number: scene.inside(x, y)
            for number, (x, y, visibility) in enumerate(triples)
            if visibility > 0 and math.isfinite(x + y)
        }
        skeleton = legend.skeletons.get(legend.names[self.label], ())
        self.joints = list(joints.values())
        self.bones = [(joints[a], joints[b]) for a, b in skeleton if a in joints and b in joints]

    def cover(self, pixels: npt.NDArray[np.bool_]) -> None:
        """Make the overlay from a mask of the scene's size."""
        rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
        if len(rows):
            inside = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            around = np.pad(inside, 1)
            core = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
            # A pixel is 0 outside the mask, 1 inside it and 2 on its edge.
            self.overlay = Image.fromarray(inside.astype(np.uint8) + (inside & ~core))
            self.overlay.putpalette(colour_of(self.label) * 3)
            self.overlay.info["transparency"] = bytes([0, MASK_OPACITY, 255])
            self.corner = int(columns[0]), int(rows[0])

    def area(self) -> float:
        left, top, right, bottom = self.box or (0, 0, math.inf, math.inf)
        return (right - left) * (bottom - top)


class Scene:
    """A row's reduced picture and the marks to draw on it."""

    def __init__(
        self, row: Record, legend: Legend, limits: Limits, size: tuple[int, int] | None = None
    ) -> None:
        """Without a `size`, the scene is as large as the row's picture and the limits allow."""
        self.width, self.height, self._limits = row["width"], row["height"], limits
        self.size = size or limits.fitting(row, 1)
        # Why the image or the panoptic mask does not decode, by its path.
        self.damage: dict[str, str] = {}
        # The picture is None if the image is absent, damaged or too large.
        self.picture = self._decoded(row["image"]) if row["image"] else None
        marks = (Mark(cell, self, legend) for cell in each_object(row["objects"]))
        first = islice(chain(marks, self._segment_marks(row, legend)), limits.marks)
        # The largest come first, so that small things are drawn on top.
        self.marks = sorted(first, key=Mark.area, reverse=True)

    def point(self, x: float, y: float) -> Point:
        """Scale a point from the pixels of the row to those of the scene."""
        return x * self.size[0] / self.width, y * self.size[1] / self.height

    def inside(self, x: float, y: float) -> Point:
        return self.point(min(max(x, 0), self.width), min(max(y, 0), self.height))

    def box(self, xywh: list[float]) -> Box | None:
        """Return a box's sides. One that overshoots stops at the edge, where it can be seen."""
        if not (all(map(math.isfinite, xywh)) and any(xywh)):
            return None
        x, y, width, height = xywh
        (left, right), (top, bottom) = sorted((x, x + width)), sorted((y, y + height))
        return (*self.inside(left, top), *self.inside(right, bottom))

    def _decoded(self, file: Record, is_mask: bool = False) -> Image.Image | None:
        image = decode(file["bytes"], self.size, self._limits.pixels_decoded, is_mask)
        if isinstance(image, str):
            self.damage[file["path"]] = image
            return None
        return image

    def _segment_marks(self, row: Record, legend: Legend) -> Iterator[Mark]:
        if "segments" not in row:
            return
        png = row["panoptic_mask"] and self._decoded(row["panoptic_mask"], is_mask=True)
        ids: Any = np.asarray(png, np.int64) if png else None
        if ids is not None and ids.ndim == 3:
            ids = ids @ [1, 1 << 8, 1 << 16]
        # A source with instances too has each thing twice.
        objects = each_object(row["objects"])
        drawn = {
            cell["category"] for cell in objects if cell.get("segmentation") or cell.get("rle")
        }
        for cell in each_object(row["segments"]):
            if cell["category"] in drawn:
                continue
            mark = Mark(cell, self, legend)
            if ids is not None and is_int_text(mark.id) and (pixels := ids == int(mark.id)).any():
                mark.cover(pixels)
                if legend.names[mark.label] in legend.stuff:
                    mark.box, mark.anchor = None, _point_within(pixels)
            yield mark


def _point_within(pixels: npt.NDArray[np.bool_]) -> Point:
    """Return the median of a mask's fullest row, since the middle of a ring is not in it."""
    fullness = pixels.sum(1)
    rows: Any = np.flatnonzero(fullness >= 0.8 * fullness.max())
    y = rows[len(rows) // 2]
    columns = np.flatnonzero(pixels[y])
    return float(columns[len(columns) // 2]), float(y)


def decode(
    data: bytes, size: tuple[int, int], most_pixels: int, is_mask: bool = False
) -> Image.Image | str | None:
    """Return an image at a size, or why it does not decode, or None if it has too many pixels.

    A picture comes as RGB. A panoptic mask keeps its values, as RGB or in one band.
    """
    header = read_header(data)
    if header is None or header.width * header.height > MOST_PIXELS:
        return None
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        image.draft(None, size[::-1] if header.orientation > 4 else size)
        if image.width * image.height > most_pixels:
            return None
        image.load()
        if header.orientation != 1:
            ImageOps.exif_transpose(image, in_place=True)
        if is_mask:
            small = image.resize(size, Image.Resampling.NEAREST)
            return small if small.mode[0] == "I" or small.mode == "L" else small.convert("RGB")
        small = in_colour(image).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    except UnidentifiedImageError:  # Its own text is only an address in memory.
        return "Pillow cannot identify it"
    except Exception as error:  # Pillow's readers raise all sorts of errors on damaged files.
        return str(error) or type(error).__name__
    small.info = {}  # Pillow would otherwise save the file's comment with the thumbnail.
    return small


def in_colour(image: Image.Image) -> Image.Image:
    """Return an image of any mode as RGB, on white where it is transparent."""
    if image.mode == "F" or image.mode.startswith("I"):
        # Thermal and medical pictures use a small part of their range, and would clip to white.
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        values -= values.min()
        image = Image.fromarray((values * (255 / (values.max() or 1))).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


# The contact sheet is a few annotated pictures for the card, since the Hub's viewer draws no boxes.
_SHEET_PICTURES = 8
_SHEET_COLUMNS = 4
_SHEET_LIMITS = Limits(width=256, height=192, pixels_decoded=9_000_000, marks=60)
_MOST_BYTES = 64 << 20
_GAP = 4
# More labels would hide the picture.
_MOST_LABELS = 8
_LABEL_HEIGHT = 13
_DARK = (20, 23, 31)


class ContactSheetRows:
    """Collects rows spread evenly over a shard as it is written, so that none is read twice."""

    def __init__(self, total: int) -> None:
        self._places = sorted({total * n // _SHEET_PICTURES for n in range(_SHEET_PICTURES)})
        self._rows: list[Record] = []
        self._seen = self._bytes = 0

    def add(self, batch: pa.RecordBatch) -> None:
        for place in self._places:
            if 0 <= place - self._seen < batch.num_rows:
                row = batch.slice(place - self._seen, 1)
                if self._bytes + row.nbytes <= _MOST_BYTES:
                    self._bytes += row.nbytes
                    self._rows += rows_of(row)
        self._seen += batch.num_rows

    def draw(self, class_names: Sequence[str], tables: Mapping[str, Record]) -> bytes | None:
        return contact_sheet(self._rows, class_names, tables)


def contact_sheet(
    rows: Iterable[Record], class_names: Sequence[str], tables: Mapping[str, Record] | None = None
) -> bytes | None:
    """Return a JPEG of the first rows, or None if none can be drawn.

    `tables` are the source's, by file. Without them, keypoints are not joined up.
    """
    legend, tiles = Legend.of(class_names, tables or {}), []
    for row in islice(rows, _SHEET_PICTURES):
        with suppress(Exception):  # An illustration is never worth a failed build.
            scene = Scene(row, legend, _SHEET_LIMITS, _SHEET_LIMITS.fitting(row))
            if scene.picture is not None:
                tiles.append(_drawn(scene.picture, scene, legend))
    if not tiles:
        return None
    columns = min(len(tiles), _SHEET_COLUMNS)
    across, down = _SHEET_LIMITS.width + _GAP, _SHEET_LIMITS.height + _GAP
    size = (columns * across + _GAP, -(-len(tiles) // columns) * down + _GAP)
    sheet = Image.new("RGB", size, _DARK)
    for number, tile in enumerate(tiles):
        left = number % columns * across + (across + _GAP - tile.width) // 2
        sheet.paste(tile, (left, number // columns * down + (down + _GAP - tile.height) // 2))
    file = io.BytesIO()
    sheet.save(file, "JPEG", quality=80, subsampling=0)
    return file.getvalue()


def _drawn(picture: Image.Image, scene: Scene, legend: Legend) -> Image.Image:
    pen = ImageDraw.Draw(picture, "RGBA")
    for mark in scene.marks:
        if mark.overlay:
            overlay = mark.overlay.convert("RGBA")
            picture.paste(overlay, mark.corner, overlay)
        for polygon in mark.polygons:
            pen.polygon(polygon, (*colour_of(mark.label), MASK_OPACITY), colour_of(mark.label))
    for mark in scene.marks:
        if mark.box:
            pen.rectangle(mark.box, outline=colour_of(mark.label), width=1 if mark.is_crowd else 2)
        for bone in mark.bones:
            pen.line(bone, "white")
        for x, y in mark.joints:
            pen.ellipse((x - 2, y - 2, x + 2, y + 2), "white", _DARK)
    font = ImageFont.load_default(10)
    for mark in scene.marks[:_MOST_LABELS]:
        if mark.anchor:
            text = _printable(legend.names[mark.label]) or f"class {mark.label}"
            width = pen.textlength(text, font) + 5
            x = max(0, min(mark.anchor[0], picture.width - width))
            y = max(0, mark.anchor[1] - _LABEL_HEIGHT)
            pen.rectangle((x, y, x + width, y + _LABEL_HEIGHT), colour_of(mark.label))
            pen.text((round(x) + 3, round(y)), text, _DARK, font)
    return picture


def _printable(name: str) -> str:
    """Return a name in the ASCII that Pillow's own font has, or "" if it has no such form."""
    letters = unicodedata.normalize("NFKD", name[:24])
    text = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return text if text.isascii() and text.isprintable() else ""
