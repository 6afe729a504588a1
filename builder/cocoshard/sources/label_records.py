"""What a label file says, as COCO records, and how those reach the join.

The process that reads a file packs its records as JSON. They lack the ids and the image's name,
which a `RecordSpool` puts in front once all the images and all the classes are known.
"""

import pickle
import posixpath
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices, Texts
from cocoshard.base.problems import Code
from cocoshard.base.process import TempFolder
from cocoshard.base.text import as_unicode
from cocoshard.base.values import Record, dump_bytes, loads
from cocoshard.base.workers import current_pool, map_ahead
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import LABEL_FILE, OBJECT_COLUMNS, PLACES, ROW_COLUMNS
from cocoshard.rows.shapes import DECLARING_KEYS, box_and_area
from cocoshard.sources.coco.json_text import ArraySpan, JsonText, write_lists
from cocoshard.storage.faults import explained

# Keys that mean something in COCO, and so cannot be a field of another meaning.
_TAKEN = {*OBJECT_COLUMNS, *ROW_COLUMNS, LABEL_FILE, *DECLARING_KEYS}
_TAKEN |= {"caption", "segments_info", "source_name"}
# So many bytes of a split's records are completed at a time.
_LOT_BYTES = 2 << 20
_ENCODER = msgspec.json.Encoder()
_LABEL_FILE_KEY = dump_bytes(LABEL_FILE)


class Fault(NamedTuple):
    """A problem with one record of a label file, whose `place` is its line or its number."""

    place: int
    message: str
    code: Code = Code.UNREADABLE_ANNOTATION


@dataclass
class Labels:
    """What a label file says of its image, as COCO records without ids."""

    # The image's `width`, `height` and other members.
    fields: Record = field(default_factory=dict)
    # An object's `category_id` is a key of its class, which `LabelReader.categories` resolves.
    # Its `id` is its line or its number in the file, until it is packed.
    objects: list[Record] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


class PackedLabels(NamedTuple):
    # The label file, or "" for an image that has none.
    path: str
    # The image's record and the objects' records, a line each.
    image: bytes
    objects: bytes
    # The key of each object's class.
    classes: list[Any]
    faults: list[Fault]

    def label_file(self) -> Record:
        return dict(loads(self.image)[LABEL_FILE])


class LabelledImage(NamedTuple):
    path: str
    # None if nothing names one.
    split: str | None
    labels: PackedLabels


def pack(path: str, label_file: Record, labels: Labels) -> PackedLabels:
    """Pack labels, which uses them up, with the copy of their file that `keep` has made."""
    classes, places = [], []
    for found in labels.objects:
        classes.append(found.pop("category_id"))
        places.append(found.pop("id"))
        found.setdefault("iscrowd", 0)
        found.setdefault("segmentation", [])
    if places and places[-1] != len(places):
        label_file = label_file | {PLACES: places}
    image = image_line(labels.fields, label_file)
    return PackedLabels(path, image, _json_lines(labels.objects), classes, labels.faults)


def image_line(fields: Record, label_file: Record) -> bytes:
    text = dump_bytes(fields)
    if not label_file:
        return text + b"\n"
    # A copy has no NaN, so the word "null" in its text need not send it the slow way.
    parts = text[:-1], b"," if fields else b"", _LABEL_FILE_KEY, _ENCODER.encode(label_file)
    return b"%b%b%b:%b}\n" % parts


def _json_lines(values: list[Any]) -> bytes:
    """What `dump_bytes` gives for each value, a line each."""
    with suppress(UnicodeError, OverflowError):
        if b"null" not in (text := _ENCODER.encode_lines(values)):
            return text
    return b"".join(dump_bytes(value) + b"\n" for value in values)


def field_name(key: str) -> str:
    """The name under which a format's own key is stored."""
    return f"own_{key}" if key in _TAKEN else key


def outlined(polygons: list[list[float]]) -> Record:
    """An object with these polygons, and their extent and area."""
    box, area = box_and_area(polygons) or ([0.0] * 4, 0.0)
    return {"bbox": box, "area": area, "segmentation": polygons}


class RecordSpool:
    """One split's records, in temporary files."""

    def __init__(self, folder: TempFolder, classes: Mapping[Any, int]) -> None:
        """`classes` gives a number for the key of any class."""
        self._folder, self._classes = folder, classes
        self._images = SpooledTemporaryFile(1 << 18, dir=folder.path)  # noqa: SIM115
        self._objects = SpooledTemporaryFile(1 << 18, dir=folder.path)  # noqa: SIM115
        self._waiting: list[LabelledImage] = []
        self._waiting_bytes = 0
        # Each image's position among those of all the splits, and where each lot of them ends.
        self._positions, self._ends = array("q"), [0]
        # The first and the last path, which show what all of them share.
        self._image_bounds: list[str] = []
        self.label_bounds: list[str] = []
        self.is_named = False

    def add(self, image: LabelledImage, position: int) -> None:
        self._positions.append(position)
        self._waiting.append(image)
        self._waiting_bytes += len(image.labels.image) + len(image.labels.objects)
        if self._waiting_bytes > _LOT_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        paths, splits, labels = zip(*self._waiting, strict=True)
        files, images, objects, keys, _ = zip(*labels, strict=True)
        self._waiting, self._waiting_bytes = [], 0
        self._ends.append(len(self._positions))
        self.is_named |= set(splits) != {None}
        self._image_bounds = _bounds([*self._image_bounds, *paths])
        self.label_bounds = _bounds([*self.label_bounds, *map(as_unicode, filter(None, files))])
        classes = indices(map(self._classes.__getitem__, chain.from_iterable(keys)))
        with explained("write", "the temporary folder"):
            pickle.dump((b"".join(images), paths), self._images)
            pickle.dump((b"".join(objects), classes, indices(map(len, keys))), self._objects)

    @property
    def image_folder(self) -> str:
        return shared_folder(self._image_bounds)

    def finish(
        self, name: str, image_ids: Indices, category_ids: Indices
    ) -> tuple[JsonText, dict[str, ArraySpan]]:
        """COCO's two lists. The ids are by an image's position, and by a class's number."""
        lot_ids = np.split(image_ids[np.asarray(self._positions)], self._ends[1:-1])

        start, categories = len(self.image_folder), _digits(category_ids)

        def images(ids: Indices, lines: bytes, paths: list[str]) -> Texts:
            names = _json_lines([path[start:] for path in paths]).split(b"\n")[:-1]
            return _completed(lines, file_name=pa.array(names), id=_digits(ids))

        def objects(ids: Indices, lines: bytes, classes: Indices, counts: Indices) -> Texts:
            own = np.repeat(ids + 1 - (counts.cumsum() - counts), counts) + np.arange(len(classes))
            owners = _digits(ids).take(np.repeat(np.arange(len(ids)), counts))
            return _completed(
                lines, category_id=categories.take(classes), id=_digits(own), image_id=owners
            )

        def each(complete: Callable[..., Texts], file: Any) -> Iterator[Texts]:
            with file:  # Arrow and NumPy do the work, so two threads can share it.
                file.seek(0)
                stored = ((ids, *pickle.load(file)) for ids in lot_ids)
                yield from map_ahead(lambda lot: complete(*lot), stored, threads)

        threads = min(2, current_pool().count, len(lot_ids))
        lists = {"images": each(images, self._images), "annotations": each(objects, self._objects)}
        return write_lists(name, lists, self._folder)


def _digits(numbers: Indices) -> pa.Array:
    return Texts.of_arrow(pa.array(numbers)).array


def _completed(lines: bytes, **members: pa.Array) -> Texts:
    """Lines of JSON objects, each after a comma, and with these members' JSON in front."""
    data = np.frombuffer(bytearray(lines), np.uint8)
    bounds = np.append(0, np.flatnonzero(data == ord("\n")) + 1)
    data[bounds[:-1]] = np.where(np.diff(bounds) > len(b"{}\n"), ord(","), ord(" "))
    kind, buffers = pa.large_binary(), [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    parts: list[Any] = []
    for key, values in members.items():
        parts += (pa.scalar(f'{"," if parts else ",{"}"{key}":'.encode(), kind), values.cast(kind))
    rests = pa.Array.from_buffers(kind, len(bounds) - 1, buffers)
    return Texts(pc.binary_join_element_wise(*parts, rests, pa.scalar(b"", kind)))


def _bounds(paths: list[str]) -> list[str]:
    return [min(paths), max(paths)] if paths else []


def shared_folder(paths: Sequence[str]) -> str:
    """The deepest folder that holds all these paths. It is empty, or ends in "/"."""
    shared = posixpath.commonprefix(paths)
    return shared[: shared.rfind("/") + 1]
