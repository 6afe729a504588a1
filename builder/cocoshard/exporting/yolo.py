"""The layout `yolo`: a folder that Ultralytics trains on as it is.

Ultralytics drops an image for one bad row, so what it would refuse is mended or left out here.
"""

import cmath
import json
import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import compress, pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import DatasetError
from cocoshard.base.packed import Indices, Texts, TextSpool
from cocoshard.base.problems import Note
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import source_views
from cocoshard.exporting.coco import category_table
from cocoshard.exporting.holdout import held_out, row_keys
from cocoshard.exporting.writer import EncodedRows, Encoder, FinalFiles, ImageFile, Writer
from cocoshard.rows.arrays import ObjectLists, each_object, to_values
from cocoshard.rows.frames import Size
from cocoshard.rows.records import parse_patches, to_floats
from cocoshard.rows.rle import RunMask
from cocoshard.rows.shapes import rotation_in, usable_polygons
from cocoshard.rules.shrinking import trainable
from cocoshard.sources.files.image_names import PlainNames
from cocoshard.sources.labels import source_setting
from cocoshard.sources.yolo_config import is_setting

_YAML = "data.yaml"
# These list the images to train and to validate on, where both are of one split.
_LISTS = {"train": "train.txt", "val": "val.txt"}
_LEAST_SIDE = 10
_OUTLINED = ("segmentation", "rle", "attributes", "extra")
# The members of `objects` that each task reads, beside the class, the box and `iscrowd`.
_MEMBERS = {"detect": (), "segment": _OUTLINED, "obb": _OUTLINED, "pose": ("keypoints",)}
# What each count means, in the order in which they are told.
_LOSSES = {
    "crowds": "Crowds left out, since YOLO has none: {}.",
    "without_size": "Objects left out for having no size inside their image: {}.",
    "repeats": "Repeated rows written once: {}.",
    "clipped": "Objects clipped to their image: {}.",
    "joined": "Objects whose parts were joined into one outline: {}.",
    "traced": "RLE masks traced as outlines: {}.",
    "holes": "Masks whose holes were filled: {}.",
    "fitted": "Outlines written as the smallest rotated box around them: {}.",
    "boxes_as_outlines": "Objects with only a box, written as its four corners: {}.",
    "without_keypoints": "Objects with no keypoints, written with 0 0 0 for each: {}.",
    "keypoints_outside": "Keypoints outside their image, written as 0 0 0: {}.",
    "captions": "Captions left out: {}.",
    "segments": "Panoptic segments left out: {}.",
    "small_images": "Images left out for being under 10 pixels a side, as Ultralytics would: {}.",
    "converted_images": "Images saved as PNG, which Ultralytics would not see or not turn: {}.",
}

# Each point is a complex number, x + yj, in pixels.
Outline = list[complex]

# Less than this part of a pixel is rounding: it is no size, and no cause to speak of clipping.
_SLIGHT = 0.005
# Joining compares every pair of points, so of a long outline only so many are tried.
_JOINTS = 500


class YoloWriter(Writer):
    """Writes `data.yaml`, `images/<split>/` and `labels/<split>/`."""

    def __init__(
        self, dataset: Dataset, workspace: str, earlier: Collection[str], task: str, note: Note
    ) -> None:
        """`earlier` has the paths of the other splits' exports, which this one adds to."""
        super().__init__(dataset, workspace)
        self._task, self._note, self._names = task, note, PlainNames()
        self._categories = category_table(dataset, keep_ids=False)
        self._keypoint_count = _keypoint_count(dataset) if task == "pose" else 0
        self._folders, self._earlier = _split_folders(list(dataset.splits())), earlier
        trained = [split for split in self._folders if split not in ("validation", "test")]
        self._trained = "train" if "train" in trained else next(iter(trained), None)
        # The trained split's rows and their images' paths, and the paths that `convert` changed.
        self._rows, self._paths = TextSpool(), TextSpool()
        self._converted: dict[str, str] = {}
        members = (f"objects.{name}" for name in ("category", "bbox", "iscrowd", *_MEMBERS[task]))
        columns = ["image", "image_id", "file_name", "width", "height", *members, "captions"]
        columns.append("segments.category")
        self.columns = [c for c in columns if c.partition(".")[0] in dataset.manifest.features]

    def encoder(self, batch: pa.RecordBatch, split: str) -> Encoder:
        names = list(map(self._names.of, to_values(batch["image"].field("path"))))
        folder = self._folders[split]
        if split == self._trained:
            kept = _large_enough(batch)
            self._rows.add(row_keys(batch).take(kept))
            self._paths.add(Texts.of(names).take(kept).prefixed(f"images/{folder}/"))
        return partial(_encode, self._task, self._keypoint_count, folder, names)

    def convert(self, file: ImageFile, data: bytes) -> tuple[str, bytes]:
        path, converted = trainable(file.path, data)
        self.counts["converted_images"] += converted is not data
        if path != file.path:
            self._converted[file.path] = path
        return path, converted

    def final_paths(self) -> Iterable[str]:
        return [_YAML, *(() if "validation" in self._folders else _LISTS.values())]

    def final_files(self) -> FinalFiles:
        if not self.splits:
            raise DatasetError("No image is 10 pixels a side or more, which Ultralytics needs.")
        there = self.splits | {p.split("/")[1] for p in self._earlier if p.startswith("labels/")}
        places = {own: f"images/{own}" for own in self._folders.values() if own in there}
        files: FinalFiles = {} if "val" in places else self._lists()
        if trained := places.pop(self._folders.get(self._trained or "", ""), None):
            places = {"train": trained, **places}
        if "val" not in places and (files or _LISTS["val"] in self._earlier):
            places |= _LISTS
        files[_YAML] = [f"{line}\n".encode() for line in self._yaml_lines(places)]
        self._tell_losses()
        return files

    def _lists(self) -> FinalFiles:
        """Hold some training images out to validate on, if they are not all alike."""
        if not (self._trained and (rows := self._rows.finish())):
            return {}
        if not (count := int((marks := held_out(self.dataset, self._trained, rows)).sum())):
            return {}
        self._note(
            f"The export has no validation split, so val.txt holds {counted(count, 'image')} "
            f"of {self._trained} out for that. `cocoshard curate --split-ratios` makes a split."
        )
        paths, converted = self._paths.finish(), self._converted
        return {
            name: (f"./{converted.get(path, path)}\n".encode() for path in compress(paths, own))
            for name, own in zip(_LISTS.values(), (~marks, marks), strict=True)
        }

    def _yaml_lines(self, places: dict[str, str]) -> Iterator[str]:
        """Yield `data.yaml`. It has no `path`, so Ultralytics starts from wherever it lies."""
        if "train" not in places:  # Such an export can still score a model.
            places.setdefault("val", next(iter(places.values())))
        for key in _LISTS:
            if key not in places:
                self._note(
                    f"No image can be spared for `{key}`, so {_YAML} leaves it empty, and "
                    "Ultralytics will not train on this export."
                )
                yield f"{key}: null"
        for key, place in places.items():
            is_plain = key in ("train", "val", "test") and place.isascii()
            yield ": ".join(text if is_plain else _quoted(text) for text in (key, place))
        sources = source_views(self.dataset).values() or [self.dataset]
        channels, *others = {source_setting(source.tables(), "channels") for source in sources}
        if type(channels) is int and not others:
            yield f"channels: {channels}"
        yield "names:" if self._categories else 'names: ["object"]'
        yield from (f"  {n}: {_quoted(c['name'])}" for n, c in enumerate(self._categories))
        if count := self._keypoint_count:
            yield f"kpt_shape: [{count}, 3]"
            if flips := _shared_flips(self._categories, count):
                yield f"flip_idx: {flips}"
            else:
                self._note("The keypoints' mirror images are unknown, so flips will be off.")
            named = {n: _keypoint_names(c) for n, c in enumerate(self._categories)}
            if all(len(names) == count for names in named.values()):
                yield "kpt_names:"
                yield from (f"  {n}: [{', '.join(map(_quoted, v))}]" for n, v in named.items())

    def _tell_losses(self) -> None:
        task, counts, note = self._task, self.counts, self._note
        members = self.dataset.manifest.features["objects"]["feature"]
        for name, sentence in _LOSSES.items():
            if counts[name]:
                note(sentence.format(f"{counts[name]:,}"))
        if unused := [c["name"] for n, c in enumerate(self._categories) if n not in self.classes]:
            note(
                f"Classes with no object here, which {_YAML} lists so that the indices stay the "
                f"dataset's: {listed(map(shown, unused))}. --classes can leave them out."
            )
        if "segmentation" in members and task in ("detect", "pose"):
            note(f"--task {task} writes no outlines. --task segment or obb does.")
        if "keypoints" in members and task != "pose":
            note(f"--task {task} writes no keypoints. --task pose does.")


def _large_enough(batch: pa.RecordBatch) -> Indices:
    return np.flatnonzero(np.minimum(batch["width"], batch["height"]) >= _LEAST_SIDE)


def _encode(
    task: str, keypoint_count: int, folder: str, names: list[str], whole: pa.RecordBatch
) -> EncodedRows:
    batch = whole.take(kept := _large_enough(whole))
    encoded = EncodedRows(splits={folder} if len(kept) else set())
    counts, objects = encoded.counts, ObjectLists.of(batch["objects"])
    counts["small_images"] = len(whole) - len(kept)
    if "captions" in batch.schema.names:
        counts["captions"] = len(batch["captions"].flatten())
    if "segments" in batch.schema.names:
        counts["segments"] = len(batch["segments"].field("category").flatten())
    is_crowd = np.array(objects.values("iscrowd"), np.bool_)
    objects.keep(~is_crowd)
    sizes = np.column_stack([batch["width"], batch["height"]])
    shapes = _shapes(task, objects, sizes[objects.rows], keypoint_count, counts)
    labels, is_posed = objects.values("category"), task == "pose"
    counts["crowds"], counts["without_size"] = int(is_crowd.sum()), shapes.count([])
    encoded.classes.update(compress(labels, shapes))
    spans = pairwise(np.searchsorted(objects.rows, np.arange(len(batch) + 1)).tolist())
    for row, side, (start, end) in zip(kept.tolist(), sizes.max(1).tolist(), spans, strict=True):
        # This is enough for a thousandth of a pixel or so.
        digits, name = max(6, len(str(side)) + 3), names[row]
        lines = dict.fromkeys(
            _row_pattern(len(numbers), digits, is_posed) % (label, *numbers)
            for label, numbers in zip(labels[start:end], shapes[start:end], strict=True)
            if numbers
        )
        counts["objects"] += len(lines)
        encoded.files.append(
            (f"labels/{folder}/{posixpath.splitext(name)[0]}.txt", b"".join(lines))
        )
        encoded.files.append(ImageFile(row, f"images/{folder}/{name}"))
    counts["repeats"] = len(shapes) - counts["without_size"] - counts["objects"]
    return encoded


@cache
def _row_pattern(count: int, digits: int, is_posed: bool) -> bytes:
    """Give the `%` pattern for a row of so many numbers. A keypoint's mark is no share."""
    share = b" %%.%df" % digits
    numbers = share * 4 + (share * 2 + b" %g") * (count // 3 - 1) if is_posed else share * count
    return b"%d" + numbers + b"\n"


def _split_folders(splits: Sequence[str]) -> dict[str, str]:
    """Name each split's folder. It is also a key of the YAML, so it may not be a setting's name."""
    folders: dict[str, str] = {}
    for split in splits:
        folder = "val" if split == "validation" else split
        while is_setting(folder) or folder.lower() in {"images", *map(str.lower, folders.values())}:
            folder += "_split"
        folders[split] = folder
    return folders


def _quoted(text: str) -> str:
    """Quote text for YAML, and escape what is not printable, which Ultralytics would strip."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def _keypoint_count(dataset: Dataset) -> int:
    """Find the most keypoints that an object has, since every row must have as many."""
    most = 0
    if "keypoints" in dataset.manifest.features["objects"]["feature"]:
        for shard in dataset.manifest.shards:
            for batch in dataset.batches(shard, ["objects.keypoints"]) if shard.rows else ():
                lengths = batch["objects"].field("keypoints").flatten().value_lengths()
                most = max(most, (pc.max(lengths).as_py() or 0) // 3)
    if not most:
        raise DatasetError("--task pose needs keypoints, and no object has any. Use --task detect.")
    return most


def _keypoint_names(category: Record) -> list[str]:
    names = category.get("keypoints")
    return names if type(names) is list and set(map(type, names)) == {str} else []


def _shared_flips(categories: Sequence[Record], count: int) -> list[int] | None:
    """Find the one order of keypoints that mirrors every class that has any, if there is one."""
    posed = (c for c in categories if c.get("flip_idx") or _keypoint_names(c))
    orders = [_flips(category, count) for category in posed]
    return orders[0] if orders and all(order == orders[0] for order in orders) else None


def _flips(category: Record, count: int) -> list[int] | None:
    """Give a class's own `flip_idx`, or work it out from names with left and right."""
    flips = category.get("flip_idx")
    if type(flips) is list and set(map(type, flips)) == {int} and sorted(flips) == [*range(count)]:
        return flips
    names = [name.casefold() for name in _keypoint_names(category)]
    sides = {"left": "right", "right": "left", "l": "r", "r": "l"}
    side = r"left|right|(?<![a-z])[lr](?![a-z])"
    mirrored = [re.sub(side, lambda match: sides[match[0]], name) for name in names]
    if (
        mirrored == names
        or set(mirrored) != set(names)
        or not len(set(names)) == len(names) <= count
    ):
        return None
    return [*map(names.index, mirrored), *range(len(names), count)]


def _shapes(
    task: str, objects: ObjectLists, sizes: Indices, keypoint_count: int, counts: Counter[str]
) -> list[list[float]]:
    """Fit objects to a task, on pictures of these `sizes`, and count all that this loses.

    Each gets its numbers as shares of the size, or none if it is left out.
    """
    if task == "detect":
        return _boxes(objects.boxes(), sizes, counts)
    cells = each_object({name: objects.values(name) for name in objects.members})
    pairs = zip(cells, sizes.tolist(), strict=True)
    if task == "pose":
        boxes = zip(_boxes(objects.boxes(), sizes, counts), pairs, strict=True)
        return [box and box + _pose(*pair, keypoint_count, counts) for box, pair in boxes]
    return [(_segment if task == "segment" else _obb)(*pair, counts) for pair in pairs]


def _boxes(
    xywh: npt.NDArray[np.float64], sizes: Indices, counts: Counter[str]
) -> list[list[float]]:
    with np.errstate(all="ignore"):
        starts, ends = xywh[:, :2], xywh[:, :2] + xywh[:, 2:]
        beyond = np.maximum(-starts, ends - sizes).max(1)
        is_cut = ((starts <= 0) | (ends > sizes)).any(1, keepdims=True)
        sides = np.where(is_cut, np.minimum(ends, sizes) - starts.clip(0), xywh[:, 2:])
        has_size = (sides >= _SLIGHT).all(1) & np.isfinite(ends.sum(1))
        boxes: list[list[float]] = np.hstack(
            [(starts.clip(0) + sides / 2) / sizes, sides / sizes]
        ).tolist()
    counts["clipped"] += int((beyond[has_size] > _SLIGHT).sum())
    for place in np.flatnonzero(~has_size):
        boxes[place] = []
    return boxes


def _pose(cell: Record, size: Size, keypoint_count: int, counts: Counter[str]) -> list[float]:
    points, (width, height), numbers = cell.get("keypoints") or [], size, list[float]()
    counts["without_keypoints"] += not points
    for x, y, mark in zip(points[0::3], points[1::3], points[2::3], strict=False):
        is_inside = -_SLIGHT <= x <= width + _SLIGHT and -_SLIGHT <= y <= height + _SLIGHT
        if 0 < mark < math.inf and is_inside:
            numbers += min(max(0, x / width), 1), min(max(0, y / height), 1), mark
        else:
            counts["keypoints_outside"] += mark > 0
            numbers += 0, 0, 0
    return numbers + [0] * (3 * keypoint_count - len(numbers))


def _segment(cell: Record, size: Size, counts: Counter[str]) -> list[float]:
    parts, has_holes = _parts(cell, size)
    is_box = not parts
    parts = parts or _box_outline(cell, size)
    beyond = max((_overshoot(part, *size) for part in parts), default=0)
    parts = [_clipped(part, *size) for part in parts] if beyond else parts
    if not (parts := [part for part in parts if _has_size(part)]):
        return []
    _count(counts, clipped=beyond > _SLIGHT, boxes_as_outlines=is_box, holes=has_holes)
    _count(counts, joined=len(parts) > 1, traced="rle" in cell and not is_box)
    return _shares(_joined(parts), *size)


def _obb(cell: Record, size: Size, counts: Counter[str]) -> list[float]:
    parts, _ = _parts(cell, size)
    corners = [point for part in parts or _box_outline(cell, size) for point in part]
    if not _has_size(corners):
        return []
    is_fitted = len(corners) != 4 or len(parts) > 1
    corners = _smallest_rectangle(corners) if is_fitted else corners
    beyond = _overshoot(corners, *size)
    if beyond and not _has_size(_clipped(corners, *size)):
        return []
    is_upright = not (parts or rotation_in(cell.get("attributes")))
    _count(counts, clipped=beyond > _SLIGHT, boxes_as_outlines=is_upright, fitted=is_fitted)
    # The corners are moved inside and not cut, so that they stay four.
    return _shares(_clamped(corners, *size), *size)


def _count(counts: Counter[str], **happened: bool) -> None:
    for name, has_happened in happened.items():
        counts[name] += has_happened


def _parts(cell: Record, size: Size) -> tuple[list[Outline], bool]:
    """Give the outlines of an object's mask or polygons, and whether any had a hole."""
    if mask := RunMask.of(cell, *size):
        return _traced(mask.pixels(*size))
    return list(map(_to_outline, usable_polygons(cell.get("segmentation") or (), *size))), False


def _box_outline(cell: Record, size: Size) -> list[Outline]:
    """Give a box's corners as its only outline, or none if it has no size."""
    box = cell["bbox"]
    if not (min(box[2:]) > 0 and math.isfinite(sum(box))):
        return []
    corners = _box_corners(*box)
    # CVAT's turned box is a column's upright one, and its own sides are in `extra`.
    if angle := rotation_in(cell.get("attributes")):
        patches = parse_patches(cell.get("extra")).values()
        own = next((to_floats(p.get("set", {}).get("bbox")) for p in patches), None) or []
        if len(own) == 4 and 0 < min(own[2:]) <= max(own[2:]) < math.inf:
            corners = _turned_box(box, own[2], own[3], angle)
    flat = [number for point in corners for number in (point.real, point.imag)]
    return list(map(_to_outline, usable_polygons([flat], *size)))


def _shares(outline: Outline, width: int, height: int) -> list[float]:
    return [n for p in outline for n in (p.real / width + 0.0, p.imag / height + 0.0)]


def _to_outline(flat: Sequence[float]) -> Outline:
    points = list(map(complex, flat[0::2], flat[1::2]))
    return points[:-1] if len(points) > 3 and points[0] == points[-1] else points


def _box_corners(x: float, y: float, width: float, height: float) -> Outline:
    return _to_outline([x, y, x + width, y, x + width, y + height, x, y + height])


def _signed_area(outline: Outline) -> float:
    """Give the area, which is positive if the outline runs clockwise on the screen."""
    return sum((a.conjugate() * b).imag for a, b in pairwise(outline + outline[:1])) / 2


def _overshoot(outline: Outline, width: int, height: int) -> float:
    """Measure how far an outline goes past the image's edge."""
    xs, ys = [p.real for p in outline], [p.imag for p in outline]
    return max(-min(xs), -min(ys), max(xs) - width, max(ys) - height, 0)


def _has_size(outline: Outline) -> bool:
    xs, ys = [p.real for p in outline], [p.imag for p in outline]
    return len(outline) > 2 and min(max(xs) - min(xs), max(ys) - min(ys)) >= _SLIGHT


def _clipped(outline: Outline, width: int, height: int) -> Outline:
    """Cut an outline along the image's edges. Moving each point inside would bend the sides."""
    for normal, limit in ((-1, 0), (1, width), (-1j, 0), (1j, height)):
        beyond = [(point / normal).real - limit for point in outline]
        kept = []
        for n, (end, after) in enumerate(zip(outline, beyond, strict=True)):
            start, before = outline[n - 1], beyond[n - 1]
            if before * after < 0:
                kept.append(start + (end - start) * before / (before - after))
            if after <= 0:
                kept.append(end)
        outline = kept
    return _clamped(outline, width, height)


def _clamped(outline: Outline, width: int, height: int) -> Outline:
    return [complex(min(max(0, p.real), width), min(max(0, p.imag), height)) for p in outline]


def _joined(parts: Sequence[Outline]) -> Outline:
    """Make one outline that goes to each part from the nearest point so far, and comes back."""
    whole, *rest = parts
    for part in rest:
        steps = [len(outline) // _JOINTS + 1 for outline in (whole, part)]
        distances = np.abs(np.array(whole[:: steps[0]])[:, None] - np.array(part[:: steps[1]]))
        at, to = np.multiply(divmod(int(distances.argmin()), distances.shape[1]), steps).tolist()
        whole = whole[: at + 1] + part[to:] + part[: to + 1] + whole[at:]
    return whole


def _traced(mask: npt.NDArray[np.bool_]) -> tuple[list[Outline], bool]:
    """Trace a mask's regions along the pixels' outer sides, and tell whether any has a hole."""
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    if not len(rows):
        return [], False
    padded = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    # These are the four pixels around each corner.
    nw, ne, sw, se = padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]
    # From each corner, these are the steps that keep the mask on the right.
    ways: dict[complex, list[complex]] = defaultdict(list)
    for step, leaves in ((1, se & ~ne), (1j, sw & ~se), (-1, nw & ~sw), (-1j, ne & ~nw)):
        ys, xs = np.nonzero(leaves)
        for corner in (xs + columns[0] + 1j * (ys + rows[0])).tolist():
            ways[corner].append(step)
    rings = []
    for start in list(ways):
        while ways[start]:
            rings.append(_ring(ways, start))
    outer = [ring for ring in rings if _signed_area(ring) > 0]
    if len(outer) == len(rings):
        return outer, False
    # What lies in a hole is covered once the hole is filled.
    holes = [np.array(ring) for ring in rings if _signed_area(ring) < 0]
    return [ring for ring in outer if not any(_encloses(hole, ring) for hole in holes)], True


def _ring(ways: dict[complex, list[complex]], start: complex) -> Outline:
    """Follow the edge round, and keep the corners at which it turns."""
    ring, at, step = [], start, 0j
    while True:
        # Where two pixels touch at a corner, turning left keeps them in one region.
        onward = step * -1j if step * -1j in ways[at] else ways[at][0]
        ways[at].remove(onward)
        if onward != step:
            ring.append(at)
        at, step = at + onward, onward
        if at == start:
            return ring


def _encloses(hole: npt.NDArray[np.complex128], ring: Outline) -> bool:
    along = (ring[1] - ring[0]) / abs(ring[1] - ring[0])
    point, ends = ring[0] + along * (0.5 + 0.5j), np.roll(hole, 1)  # A pixel of the ring's region.
    crosses = (hole.real > point.real) & ((hole.imag < point.imag) != (ends.imag < point.imag))
    return bool(np.count_nonzero(crosses) % 2)


def _smallest_rectangle(points: Outline) -> Outline:
    """Find the smallest rectangle around points. One of its sides lies on their convex hull."""
    hull = np.array(_convex_hull(points))
    sides = hull - np.roll(hull, 1)
    directions = np.exp(1j * np.angle(sides[:: len(hull) // _JOINTS + 1]))
    turned = hull / directions[:, None]
    best = int((np.ptp(turned.real, axis=1) * np.ptp(turned.imag, axis=1)).argmin())
    xs, ys = turned[best].real, turned[best].imag
    corners = _box_corners(xs.min(), ys.min(), np.ptp(xs), np.ptp(ys))
    return [complex(corner * directions[best]) for corner in corners]


def _turned_box(enclosing: Sequence[float], width: float, height: float, degrees: float) -> Outline:
    """Turn a box of this shape clockwise, and scale it to fit the upright box around it."""
    turn = cmath.rect(1, cmath.pi * degrees / 180)
    corners = [corner * turn for corner in _box_corners(-width / 2, -height / 2, width, height)]
    x, y, across, down = enclosing
    scale = across / 2 / max(corner.real for corner in corners)
    return [complex(x + across / 2, y + down / 2) + corner * scale for corner in corners]


def _convex_hull(points: Outline) -> Outline:
    ordered, hull = sorted(set(points), key=lambda p: (p.real, p.imag)), []
    for run in (ordered, ordered[::-1]):
        half: Outline = []
        for point in run:
            while (
                len(half) > 1 and ((half[-1] - half[-2]).conjugate() * (point - half[-1])).imag <= 0
            ):
                half.pop()
            half.append(point)
        hull += half[:-1]
    return hull
