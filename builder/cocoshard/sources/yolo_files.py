"""YOLO's label files, which any core reads, and then packs by their images' sizes."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import msgspec
import pyarrow as pa

from cocoshard.base.options import Exif
from cocoshard.base.packed import Texts
from cocoshard.base.values import Record
from cocoshard.sources.files.tree import Entries, read_entries
from cocoshard.sources.label_records import Fault, Labels, PackedLabels, image_line, pack
from cocoshard.sources.labels import Size, headers_of, keep, labelled_size, lines_of
from cocoshard.sources.yolo_rows import Reading, parse_rows

# Each line is a class and a box of shares, as nearly every tool writes them.
_PLAIN = r"^((0|[1-9]\d{0,8})( (0\.\d+|1\.0+)){4}(\r?\n|$))*$"
_DECODER = msgspec.json.Decoder(list[tuple[int, float, float, float, float]])
_LONG_ROW = re.compile(r"\s*(\S+\s+){5}\S")
_ENCODER = msgspec.json.Encoder()
# What a file's lines are: plain boxes, none with more than a box, or some with more.
PLAIN, SHORT, LONG = range(3)


class Lot(NamedTuple):
    """Some images, and the path, the bytes and the form of each one's label file."""

    images: Entries
    paths: Texts
    contents: Texts
    forms: list[int]


def read_texts(entries: Entries) -> Iterator[tuple[Texts, list[int]]]:
    """Some label files' bytes, and what the lines of each are, as one item."""
    texts = Texts(pa.array(contents := list(read_entries(entries)), pa.large_binary()))
    forms = [
        PLAIN if is_plain else LONG if any(map(_LONG_ROW.match, lines_of(data))) else SHORT
        for data, is_plain in zip(contents, texts.matches(_PLAIN).tolist(), strict=True)
    ]
    yield texts, forms


class Packer(NamedTuple):
    """How a source's label files are read."""

    reading: Reading
    exif: Exif
    # The classes that have a name, and a number that every class is under.
    named: frozenset[int]
    most_classes: int

    def pack(self, lot: Lot) -> Iterator[tuple[PackedLabels, list[tuple[int, int]]]]:
        """Each image's labels, and the class and the line of each object of an unnamed class."""
        columns = headers_of(lot.images), lot.paths, lot.contents.array.to_pylist(), lot.forms
        for header, path, data, form in zip(*columns, strict=True):
            label_file = keep(path, data) if path else {}
            if header is None:  # Reading its row will report it, with the cause.
                yield pack(path, label_file, Labels()), []
                continue
            if header.orientation != 1:
                label_file["as_displayed"] = True
            size = labelled_size(header, self.exif)
            fields = {"width": size[0], "height": size[1]}
            classes, boxes = _plain_boxes(data if form == PLAIN else b"", size)
            lines: Iterable[int] = count(1)
            if form == PLAIN and max(classes, default=0) < self.most_classes:
                packed = PackedLabels(path, image_line(fields, label_file), boxes, classes, [])
            else:
                labels = Labels(fields, *self._objects(path, data, size))
                lines = [found["id"] for found in labels.objects]
                packed = pack(path, label_file, labels)
            is_named = self.named.issuperset(packed.classes)
            pairs = () if is_named else zip(packed.classes, lines, strict=False)
            yield packed, [pair for pair in pairs if pair[0] not in self.named]

    def _objects(self, path: str, data: bytes, size: Size) -> tuple[list[Record], list[Fault]]:
        """The objects of any label file, and its other lines."""
        objects, (rows, faults) = [], parse_rows(path, data, self.most_classes)
        for _, line, label, numbers, _ in rows:
            try:
                found = self.reading.object_of(numbers, size)
                objects.append(found | {"category_id": label, "id": line})
            except ValueError as error:
                faults.append(Fault(line, f"line {line} is left out: {error}"))
        return objects, sorted(faults)


class _Box(msgspec.Struct, gc=False):
    bbox: tuple[float, float, float, float]
    area: float
    iscrowd: int = 0
    segmentation: tuple[()] = ()


def _plain_boxes(data: bytes, size: Size) -> tuple[list[int], bytes]:
    """The classes and the packed objects of a plain file, which passes every check."""
    if not data:
        return [], b""
    width, height = float(size[0]), float(size[1])
    rows = _DECODER.decode(b"[[%b]]" % data.rstrip().replace(b" ", b",").replace(b"\n", b"],["))
    classes, boxes = [], []
    for label, x, y, across, down in rows:
        own_width, own_height = across * width, down * height
        box = (x - across / 2) * width, (y - down / 2) * height, own_width, own_height
        classes.append(label)
        boxes.append(_Box(box, own_width * own_height))
    return classes, _ENCODER.encode_lines(boxes)
