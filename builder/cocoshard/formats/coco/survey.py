"""One pass over a COCO file: where its records are, whose they are, and what types they need."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from cocoshard.base.errors import SourceError
from cocoshard.base.progress import Advance
from cocoshard.base.text import listed, shown
from cocoshard.base.values import INT64, Record, id_text, is_int64, is_int_text, same
from cocoshard.formats.coco.json_text import JsonText, Records
from cocoshard.formats.coco.scanning import ArraySpan, Chunk, parse_span, read_chunks
from cocoshard.schema.arrays import Indices, indices
from cocoshard.schema.boxes import rotation_in
from cocoshard.schema.columns import (
    OBJECT_COLUMNS,
    ROW_COLUMNS,
    Kind,
    Masks,
    ObjectSchema,
    RowSchema,
)
from cocoshard.schema.fields import parse_record
from cocoshard.schema.images import NAME_KEYS, derived_id, image_name
from cocoshard.schema.inferred_types import ExtraColumns
from cocoshard.schema.label_file import LABEL_FILE

GEOMETRY_KEYS = ("bbox", "segmentation", "keypoints")
_BULKY = (*GEOMETRY_KEYS, "area", "iscrowd", "num_keypoints")
_DIGIT = re.compile(rb"[0-9]")
_NO_SPAN = ArraySpan(0, 0, indices(()), indices(()))
# The code of an annotation that has no id.
NO_ID = INT64.start


@dataclass(eq=False)
class Document:
    """A surveyed COCO file."""

    text: JsonText
    # The file with its `images` and `annotations` lists emptied.
    tables: Record
    images: Records = field(init=False)
    # Each image's id as text, and the name of its image.
    image_ids: list[str] = field(default_factory=list)
    image_names: list[str] = field(default_factory=list)
    annotations: Records = field(init=False)
    # For each annotation: its image's position or -1, its `Kind`, and a number for its id.
    owners: Indices = field(init=False)
    kinds: npt.NDArray[np.int8] = field(init=False)
    id_codes: Indices = field(init=False)
    # The share of the annotations' text that is not white space.
    density: float = 1.0
    has_keypoints: bool = False
    # False if its objects are only labels, with no box, mask or keypoints.
    has_geometry: bool = False
    # How many boxes have CVAT's `rotation`.
    rotated_boxes: int = 0
    # How often each `category_id` is used, by its text; None stands for none at all.
    category_uses: Counter[str | None] = field(default_factory=Counter)
    # The mask's file name for an image's position.
    mask_names: dict[int, str] = field(default_factory=dict)
    # The name that an image had before Roboflow renamed it, by the name that it has.
    original_names: dict[str, str] = field(default_factory=dict)
    # For one that a reader made from another format: the folder that its names start from.
    image_folder: str | None = None


class _IdType:
    def __init__(self) -> None:
        self.all_integers = True

    def add(self, values: list[Any]) -> None:
        if self.all_integers and not are_plain_ints(values):
            self.all_integers = all(value is None or is_int64(value) for value in values)

    def arrow_type(self) -> pa.DataType:
        return pa.int64() if self.all_integers else pa.string()


class _ObjectTypes:
    def __init__(self, reserved: frozenset[str]) -> None:
        self.id, self.category_id, self.extras = _IdType(), _IdType(), ExtraColumns(reserved)

    def add(self, keys: list[str], column: Any, document: Document) -> None:
        self.id.add(column("id"))
        categories = column("category_id")
        self.category_id.add(categories)
        if set(map(type, categories)) == {int}:
            document.category_uses.update({str(k): n for k, n in Counter(categories).items()})
        else:
            document.category_uses.update(v if v is None else id_text(v) for v in categories)
        self.extras.add(keys, column)

    def schema(self, image_id: pa.DataType | None, masks: Masks, keypoints: bool) -> ObjectSchema:
        ids = self.id.arrow_type(), self.category_id.arrow_type()
        return ObjectSchema(*ids, image_id, masks, keypoints, self.extras.fields())


class Survey:
    """Reads each file of a source in turn, and then knows the schema that fits them all."""

    def __init__(self) -> None:
        self._image_id, self._caption_id = _IdType(), _IdType()
        self._image_extras = ExtraColumns(ROW_COLUMNS | {"id", LABEL_FILE})
        self._objects = _ObjectTypes(OBJECT_COLUMNS | {"image_id"})
        self._segments = _ObjectTypes(OBJECT_COLUMNS)
        self._seen: set[Kind | str] = set()

    def schema(self) -> RowSchema:
        image_id, seen = self._image_id.arrow_type(), self._seen
        forms: tuple[Masks, ...] = ("rle", "polygons", "empty")
        masks: Masks = next((form for form in forms if form in seen), "none")
        return RowSchema(
            image_id,
            self._image_extras.fields(),
            self._objects.schema(image_id, masks, "keypoints" in seen),
            self._caption_id.arrow_type() if Kind.CAPTION in seen else None,
            self._segments.schema(None, "none", False) if Kind.PANOPTIC in seen else None,
        )

    def add(self, text: JsonText, members: Record, advance: Advance) -> Document:
        """Survey a file whose outline has an `images` array."""
        tables = dict(members)
        for key, span in members.items():
            if type(span) is ArraySpan:
                holds_records = key in ("images", "annotations")
                tables[key] = [] if holds_records else parse_span(text, span.start, span.end)
        document = Document(text, tables)
        self._add_images(document, members["images"])
        span = members.get("annotations")
        self._add_annotations(document, span if type(span) is ArraySpan else _NO_SPAN, advance)
        return document

    def _add_images(self, document: Document, span: ArraySpan) -> None:
        hashes = []
        for chunk in read_chunks(document.text, "images", span, ()):
            ids, names = chunk.column("id"), chunk.column("file_name")
            if set(map(type, names)) != {str} or not all(names):
                columns = zip(*map(chunk.column, NAME_KEYS), strict=True)
                names = [image_name(dict(zip(NAME_KEYS, row, strict=True))) for row in columns]
            self._image_id.add(ids)
            if are_plain_ints(ids):
                document.image_ids += map(str, ids)
            else:
                pairs = zip(ids, names, strict=True)
                document.image_ids += (id_text(derived_id(n) if i is None else i) for i, n in pairs)
            document.image_names += names
            for name, extra in (
                zip(names, chunk.column("extra"), strict=True) if "extra" in chunk.keys else ()
            ):
                if type(extra) is dict and type(extra.get("name")) is str:
                    document.original_names[name] = extra["name"]
            self._image_extras.add(chunk.keys, chunk.column)
            hashes.append(chunk.hashes)
        document.images = _records(document.text, span, hashes)

    def _add_annotations(self, document: Document, span: ArraySpan, advance: Advance) -> None:
        owner_of = _Owners(document)
        hashes, owners, kinds, codes, densities = [], [], [], [], []
        chunks: Iterator[Chunk] = iter(())
        if span is not _NO_SPAN:
            chunks = read_chunks(document.text, "annotations", span, _BULKY)
        done = 0
        for chunk in chunks:
            hashes.append(chunk.hashes)
            densities.append(chunk.density)
            owners.append(owner_of(chunk.column("image_id")))
            codes.append(id_codes(chunk.column("id")))
            kinds.append(_kinds(chunk))
            self._add_chunk(document, chunk, kinds[-1], owners[-1])
            first, done = done, done + len(chunk.records)
            advance(int(span.item_ends[done - 1] - span.item_starts[first]))
        document.annotations = _records(document.text, span, hashes)
        document.owners, document.id_codes = _joined(owners, np.int64), _joined(codes, np.int64)
        document.kinds = _joined(kinds, np.int8)
        document.density = sum(densities) / len(densities) if densities else 1.0

    def _add_chunk(
        self, document: Document, chunk: Chunk, kinds: npt.NDArray[np.int8], owners: Indices
    ) -> None:
        for kind in map(Kind, np.flatnonzero(np.bincount(kinds)).tolist()):
            self._seen.add(kind)
            chosen = kinds == kind
            part = chunk
            if not chosen.all():
                records = list(compress(chunk.records, chosen.tolist()))
                part = Chunk(chunk.keys, records, chunk.hashes[chosen], chunk.density)
            if kind is Kind.OBJECT:
                self._add_objects(document, part)
            elif kind is Kind.CAPTION:
                self._caption_id.add(part.column("id"))
            else:
                self._add_panoptic(document, part, owners[chosen])

    def _add_objects(self, document: Document, chunk: Chunk) -> None:
        self._objects.add(chunk.keys, chunk.column, document)
        for key in () if document.has_geometry else GEOMETRY_KEYS:
            # Datumaro gives a label a box of zeros.
            texts = b"".join(filter(None, chunk.texts(key))).replace(b"null", b"")
            document.has_geometry |= bool(texts.strip(b'[], \t\r\n"0.'))
        if "attributes" in chunk.keys:
            document.rotated_boxes += sum(map(bool, map(rotation_in, chunk.column("attributes"))))
        if "rle" not in self._seen and "segmentation" in chunk.keys:
            masks = b"".join(filter(None, chunk.texts("segmentation")))
            found = {
                "rle": b'"counts"' in masks,
                "polygons": _DIGIT.search(masks),
                "empty": b"[" in masks,
            }
            self._seen.update(form for form, is_found in found.items() if is_found)
        may_have_keypoints = not document.has_keypoints and "keypoints" in chunk.keys
        if may_have_keypoints and _DIGIT.search(b"".join(filter(None, chunk.texts("keypoints")))):
            document.has_keypoints = True
            self._seen.add("keypoints")

    def _add_panoptic(self, document: Document, chunk: Chunk, owners: Indices) -> None:
        for owner, name in zip(owners.tolist(), chunk.column("file_name"), strict=True):
            document.mask_names.setdefault(owner, name if type(name) is str else "")
        segments = [s for info in chunk.column("segments_info") for s in info if type(s) is dict]
        keys = list(dict.fromkeys(key for segment in segments for key in segment))
        self._segments.add(keys, lambda key: [s.get(key) for s in segments], document)


def _kinds(chunk: Chunk) -> npt.NDArray[np.int8]:
    kinds = np.zeros(len(chunk.records), np.int8)
    if "caption" in chunk.keys:
        is_caption = np.array([type(value) is str for value in chunk.column("caption")])
        for key in set(GEOMETRY_KEYS).intersection(chunk.keys):
            is_caption &= [text is None or bytes(text) == b"null" for text in chunk.texts(key)]
        kinds[is_caption] = Kind.CAPTION
    if "segments_info" in chunk.keys:
        kinds[[type(value) is list for value in chunk.column("segments_info")]] = Kind.PANOPTIC
    return kinds


def _joined(arrays: list[npt.NDArray[Any]], dtype: type) -> npt.NDArray[Any]:
    return np.concatenate(arrays) if arrays else np.zeros(0, dtype)


def _records(text: JsonText, span: ArraySpan, hashes: list[npt.NDArray[np.uint64]]) -> Records:
    lengths = span.item_ends - span.item_starts
    return Records(text, span.item_starts, lengths, _joined(hashes, np.uint64))


class _Owners:
    """From `image_id` values to positions in a file's `images`."""

    def __init__(self, document: Document) -> None:
        ids = document.image_ids
        self._by_text = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))
        for again, text in enumerate(ids) if len(self._by_text) < len(ids) else ():
            if (first := self._by_text[text]) != again:
                _require_same_image(document, first, again)
        numbered = [(int(t), p) for t, p in self._by_text.items() if is_int_text(t)]
        self._numbers, self._positions = (
            np.array(sorted(numbered), np.int64).reshape(-1, 2).T.copy()
        )

    def __call__(self, image_ids: list[Any]) -> Indices:
        if not (len(self._numbers) and are_plain_ints(image_ids)):
            return indices(map(self._by_text.get, map(id_text, image_ids), repeat(-1)))
        wanted = np.array(image_ids, np.int64)
        at = np.searchsorted(self._numbers, wanted).clip(max=len(self._numbers) - 1)
        return np.where(self._numbers[at] == wanted, self._positions[at], -1)


def _require_same_image(document: Document, first: int, again: int) -> None:
    """A record that is listed twice is one image."""
    path, image_id = document.text.name, document.image_ids[first]
    a, b = (
        parse_record(text, path) for text in document.images.take(indices([first, again])).read()
    )
    names = document.image_names[first], document.image_names[again]
    if names[0] != names[1]:
        raise same_id_error(path, image_id, *names)
    if not same(a, b):
        keys = [key for key in a | b if key not in a or key not in b or not same(a[key], b[key])]
        raise SourceError(
            f"{path} lists the image {shown(names[0])} twice with the id {shown(image_id)}, and "
            f"the records differ in {listed(map(shown, keys))}. Keep one of them."
        )


def same_id_error(where: str, image_id: str, *names: str) -> SourceError:
    return SourceError(
        f"{where}: the images {' and '.join(map(shown, names))} both have the id "
        f"{shown(image_id)}, so their annotations cannot be told apart. Give each its own id."
    )


def are_plain_ints(values: list[Any]) -> bool:
    return set(map(type, values)) == {int} and min(values) in INT64 and max(values) in INT64


def id_codes(ids: list[Any]) -> Indices:
    def code(value: Any) -> int:
        text = id_text(value)
        return int(text) if is_int_text(text) else xxhash.xxh3_64_intdigest(text.encode()) >> 1

    if are_plain_ints(ids):
        return np.array(ids, np.int64)
    return indices(NO_ID if value is None else code(value) for value in ids)
