"""One pass over COCO records: where they are, whose they are, and what types they need.

The parts of a file are surveyed on all cores, and their findings are then added up. Ids are
compared as codes: a whole number is its own code, and any other id has a hash of its text.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from cocoshard.base.errors import SourceError
from cocoshard.base.packed import Indices, Spool, Texts, TextSpool
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import Advance
from cocoshard.base.text import listed, shown
from cocoshard.base.values import INT64, Record, id_text, is_int64, is_int_text, same
from cocoshard.base.workers import spread
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import (
    LABEL_FILE,
    NAME_KEYS,
    OBJECT_COLUMNS,
    ROW_COLUMNS,
    ExtraColumns,
    Kind,
    Masks,
    ObjectSchema,
    RowSchema,
    derived_id,
    image_name,
)
from cocoshard.rows.shapes import rotation_in
from cocoshard.sources.coco.json_text import (
    ArraySpan,
    Chunk,
    JsonText,
    Records,
    parse_span,
    read_chunks,
)

GEOMETRY_KEYS = ("bbox", "segmentation", "keypoints")
# The survey needs only the text of these keys' values, so they are not parsed.
_BULKY = (*GEOMETRY_KEYS, "area", "iscrowd", "num_keypoints")
_DIGIT = re.compile(rb"[0-9]")
# The code of an annotation that has no id.
NO_ID = INT64.start
_PART_BYTES = 8 << 20
_LOT = 1 << 16
_LISTS = ("images", "annotations")


class RecordFile(NamedTuple):
    """COCO records that are ready to be surveyed: a source's own file, or what a reader spooled."""

    text: JsonText
    # The top-level members, with an `ArraySpan` for each list that is still in the text.
    members: Record
    # Its split, where the format or an option says; otherwise its path decides.
    split: str | None = None
    # The folder that its images' names start from, if a reader has found the images itself.
    image_folder: str | None = None


class Types:
    """The types of a source's ids and other keys, from which its schema follows."""

    def __init__(self) -> None:
        # The kinds of id, such as `image`, of which some are not whole numbers.
        self.text_ids: set[str] = set()
        self.extras = {
            "image": ExtraColumns(ROW_COLUMNS | {"id", LABEL_FILE}),
            "object": ExtraColumns(OBJECT_COLUMNS | {"image_id"}),
            "segment": ExtraColumns(OBJECT_COLUMNS),
        }
        # The kinds of annotation, the forms of mask, and `keypoints`, that any record has.
        self.seen: set[Kind | str] = set()

    def add_ids(self, name: str, values: list[Any]) -> Indices | None:
        """Note the type of some ids, and give them as an array if all are plain integers."""
        numbers = _plain_ints(values)
        if numbers is None and not all(value is None or is_int64(value) for value in values):
            self.text_ids.add(name)
        return numbers

    def merge(self, later: "Types") -> None:
        self.text_ids |= later.text_ids
        self.seen |= later.seen
        for name, extras in self.extras.items():
            extras.merge(later.extras[name])

    def schema(self) -> RowSchema:
        def id_type(name: str) -> pa.DataType:
            return pa.string() if name in self.text_ids else pa.int64()

        def objects(name: str, image_id: Any, masks: Masks, keypoints: bool) -> ObjectSchema:
            ids = id_type(name), id_type(f"{name} category")
            return ObjectSchema(*ids, image_id, masks, keypoints, self.extras[name].fields())

        forms: tuple[Masks, ...] = ("rle", "polygons", "empty")
        masks: Masks = next((form for form in forms if form in self.seen), "none")
        return RowSchema(
            id_type("image"),
            self.extras["image"].fields(),
            objects("object", id_type("image"), masks, "keypoints" in self.seen),
            id_type("caption") if Kind.CAPTION in self.seen else None,
            objects("segment", None, "none", False) if Kind.PANOPTIC in self.seen else None,
        )


@dataclass
class Facts:
    """What the checks and the table need to know of one file's records as a whole."""

    has_keypoints: bool = False
    # False if its objects are only labels, with no box, mask or keypoints.
    has_geometry: bool = False
    # How many boxes have CVAT's `rotation`.
    rotated_boxes: int = 0
    # How often each `category_id` is used, by its text; None stands for none at all.
    category_uses: Counter[str | None] = field(default_factory=Counter)
    # The name that an image had before Roboflow renamed it, by the name that it has.
    original_names: dict[str, str] = field(default_factory=dict)
    # For each chunk of annotations, the share of its text that is not white space.
    densities: list[float] = field(default_factory=list)

    def merge(self, later: "Facts") -> None:
        self.has_keypoints |= later.has_keypoints
        self.has_geometry |= later.has_geometry
        self.rotated_boxes += later.rotated_boxes
        self.category_uses += later.category_uses
        self.original_names |= later.original_names
        self.densities += later.densities


class _Part(NamedTuple):
    """A stretch of one of a file's two lists, which one core surveys."""

    text: JsonText
    # `images` or `annotations`.
    name: str
    span: ArraySpan


@dataclass
class Findings:
    """What the records of one part show."""

    types: Types
    facts: Facts = field(default_factory=Facts)
    # What is known of each record, by name, in a piece for each chunk.
    columns: dict[str, list[Any]] = field(default_factory=partial(defaultdict, list))
    # A panoptic mask's file name, by the code of its image.
    mask_names: dict[int, str] = field(default_factory=dict)

    def add_images(self, chunk: Chunk) -> None:
        ids, names = chunk.column("id"), chunk.column("file_name")
        if set(map(type, names)) != {str} or not all(names):
            columns = zip(*map(chunk.column, NAME_KEYS), strict=True)
            names = [image_name(dict(zip(NAME_KEYS, row, strict=True))) for row in columns]
        if (codes := self.types.add_ids("image", ids)) is None:
            pairs = zip(ids, names, strict=True)
            texts = [id_text(derived_id(name) if own is None else own) for own, name in pairs]
            self.columns["ids"].append(Texts.of(texts))
            codes = indices(map(_code, texts))
        else:
            self.columns["ids"].append(Texts.of_arrow(pa.array(codes)))
        self.columns["image codes"].append(codes)
        self.columns["names"].append(Texts.of(names))
        if "extra" in chunk.keys:
            for name, extra in zip(names, chunk.column("extra"), strict=True):
                if type(extra) is dict and type(extra.get("name")) is str:
                    self.facts.original_names[name] = extra["name"]
        self.types.extras["image"].add(chunk.keys, chunk.column)

    def add_annotations(self, chunk: Chunk) -> None:
        owners, ids, kinds = chunk.column("image_id"), chunk.column("id"), _kinds(chunk)
        if (owner_codes := _plain_ints(owners)) is None:
            owner_codes = indices(_code(id_text(owner)) for owner in owners)
        numbers = _plain_ints(ids)
        self.columns["owner codes"].append(owner_codes)
        self.columns["id codes"].append(id_codes(ids) if numbers is None else numbers)
        self.columns["kinds"].append(kinds)
        self.facts.densities.append(chunk.density)
        for kind in map(Kind, np.flatnonzero(np.bincount(kinds)).tolist()):
            self.types.seen.add(kind)
            part = chunk.only(kinds == kind)
            if numbers is None and kind is not Kind.PANOPTIC:
                self.types.add_ids(kind.name.lower(), part.column("id"))
            if kind is Kind.OBJECT:
                self.add_objects(part.keys, part.column, part.joined_texts)
            elif kind is Kind.PANOPTIC:
                self._add_panoptic(part, owner_codes[kinds == kind])

    def add_members(self, name: str, keys: list[str], column: Callable[[str], list[Any]]) -> None:
        """Note the classes and the other keys of some objects or segments."""
        categories, uses = column("category_id"), self.facts.category_uses
        if self.types.add_ids(f"{name} category", categories) is None:
            uses.update(value if value is None else id_text(value) for value in categories)
        else:
            uses.update({str(value): count for value, count in Counter(categories).items()})
        self.types.extras[name].add(keys, column)

    def add_objects(
        self, keys: list[str], column: Callable[[str], list[Any]], text: Callable[[str], bytes]
    ) -> None:
        """Note what some objects have. `text` gives all the values of a bulky key as JSON."""
        facts, seen = self.facts, self.types.seen
        self.add_members("object", keys, column)
        for key in GEOMETRY_KEYS:
            if not facts.has_geometry:  # Datumaro gives a label a box of zeros.
                texts = text(key).replace(b"null", b"")
                facts.has_geometry = bool(texts.strip(b'[], \t\r\n"0.'))
        if "attributes" in keys:
            facts.rotated_boxes += sum(map(bool, map(rotation_in, column("attributes"))))
        if "rle" not in seen and "segmentation" in keys:
            masks = text("segmentation")
            if b'"counts"' in masks:
                seen.add("rle")
            elif _DIGIT.search(masks):
                seen.add("polygons")
            elif b"[" in masks:
                seen.add("empty")
        may_have_keypoints = not facts.has_keypoints and "keypoints" in keys
        if may_have_keypoints and _DIGIT.search(text("keypoints")):
            facts.has_keypoints = True
            seen.add("keypoints")

    def _add_panoptic(self, chunk: Chunk, owner_codes: Indices) -> None:
        for owner, name in zip(owner_codes.tolist(), chunk.column("file_name"), strict=True):
            self.mask_names.setdefault(owner, name if type(name) is str else "")
        segments = [s for info in chunk.column("segments_info") for s in info if type(s) is dict]
        keys = list(dict.fromkeys(key for segment in segments for key in segment))
        self.types.add_ids("segment", [segment.get("id") for segment in segments])
        self.add_members("segment", keys, lambda key: [s.get(key) for s in segments])


@gc_paused()
def _survey_part(part: _Part, types: Types | None = None) -> Findings:
    findings, of_images = Findings(types or Types()), part.name == "images"
    for chunk in read_chunks(*part, (LABEL_FILE,) if of_images else _BULKY):
        findings.columns[f"{part.name} hashes"].append(chunk.hashes)
        (findings.add_images if of_images else findings.add_annotations)(chunk)
    findings.columns[f"{part.name} lengths"].append(part.span.item_ends - part.span.item_starts)
    return findings


def _kinds(chunk: Chunk) -> npt.NDArray[np.int8]:
    """The `Kind` of each annotation."""
    kinds = np.zeros(len(chunk.records), np.int8)
    if "caption" in chunk.keys:
        is_caption = np.array([type(value) is str for value in chunk.column("caption")])
        for key in set(GEOMETRY_KEYS).intersection(chunk.keys):
            is_caption &= [text is None or bytes(text) == b"null" for text in chunk.texts(key)]
        kinds[is_caption] = Kind.CAPTION
    if "segments_info" in chunk.keys:
        kinds[[type(value) is list for value in chunk.column("segments_info")]] = Kind.PANOPTIC
    return kinds


def _plain_ints(values: list[Any]) -> Indices | None:
    try:
        return np.fromiter(values, np.int64) if set(map(type, values)) == {int} else None
    except OverflowError:
        return None


def id_codes(ids: list[Any]) -> Indices:
    """The code of each id, or `NO_ID` for None."""
    if (numbers := _plain_ints(ids)) is not None:
        return numbers
    return indices(NO_ID if own is None else _code(id_text(own)) for own in ids)


def _code(text: str) -> int:
    """The code of an id's text."""
    return int(text) if is_int_text(text) else xxhash.xxh3_64_intdigest(text.encode()) >> 1


class Document:
    """A surveyed file of COCO records: where each lies, and which image it belongs to."""

    def __init__(self, file: RecordFile, types: Types, advance: Advance) -> None:
        """Survey a file, and add what it shows to the `types` of its source."""
        text = file.text
        self.path, self.given_split, self.image_folder = text.name, file.split, file.image_folder
        spans = {key: span for key, span in file.members.items() if type(span) is ArraySpan}
        # The file with its `images` and `annotations` lists emptied.
        self.tables: Record = file.members | {
            key: [] if key in _LISTS else parse_span(text, span.start, span.end)
            for key, span in spans.items()
        }
        self.facts, columns, masks = _survey(text, spans, types, advance)

        def records(name: str) -> Records:
            starts = spans[name].item_starts if name in spans else indices(())
            return Records(text, starts, columns[f"{name} lengths"], columns[f"{name} hashes"])

        self.images, self.annotations = map(records, _LISTS)
        # Each image's id as text, that id's code, and the name of its file.
        self.image_ids: Texts = columns["ids"]
        self.image_codes: Indices = columns["image codes"]
        self.image_names: Texts = columns["names"]
        # For each annotation: its `Kind`, its id's code, and its image's position or -1.
        self.kinds: npt.NDArray[np.int8] = columns["kinds"]
        self.id_codes: Indices = columns["id codes"]
        self.owners, masked = self._positions(columns["owner codes"], indices(masks))
        self.kind_counts = np.array([np.count_nonzero(self.kinds == kind.value) for kind in Kind])
        # The mask's file name for an image's position.
        self.mask_names: dict[int, str] = {}
        for owner, name in zip(masked.tolist(), masks.values(), strict=True):
            self.mask_names.setdefault(owner, name)
        # The share of the annotations' text that is not white space.
        self.density = sum(shares) / len(shares) if (shares := self.facts.densities) else 1.0

    def _positions(self, *arrays: Indices) -> Iterator[Indices]:
        """For each array of codes, the positions of their images, or -1."""
        codes, firsts = np.unique(self.image_codes, return_index=True)
        if len(codes) < len(self.images):
            for again in np.delete(np.arange(len(self.images)), firsts).tolist():
                first = firsts[np.searchsorted(codes, self.image_codes[again])]
                _require_same_image(self, int(first), again)
        # A search that runs past the last code finds this one, which has no image.
        ends, firsts = np.append(codes, 0), np.append(firsts, -1)
        for array in arrays:
            positions = Spool(np.int64)
            for wanted in np.split(array, range(_LOT, len(array), _LOT)):
                # In order, the search stays in the processor's cache.
                order, at = np.argsort(wanted), np.empty_like(wanted)
                at[order] = np.searchsorted(codes, wanted[order])
                positions.add(np.where(ends[at] == wanted, firsts[at], -1))
            yield positions.finish()


def _survey(
    text: JsonText, spans: dict[str, ArraySpan], types: Types, advance: Advance
) -> tuple[Facts, dict[str, Any], dict[int, str]]:
    """The facts, the columns and the masks' names of all the parts of a file."""
    lists = [(name, spans[name].parts(_PART_BYTES)) for name in _LISTS if name in spans]
    parts = [_Part(text.for_helpers(), name, part) for name, own in lists for part in own]
    spools: dict[str, Any] = {"ids": TextSpool(), "names": TextSpool(), "kinds": Spool(np.int8)}
    spools |= {f"{name} codes": Spool(np.int64) for name in ("image", "id", "owner")}
    for name in _LISTS:
        spools |= {f"{name} lengths": Spool(np.int64), f"{name} hashes": Spool(np.uint64)}
    facts, masks = Facts(), dict[int, str]()
    with closing(spread(_survey_part, parts, text.is_worth_helpers())) as results:
        for part, findings in zip(parts, results, strict=True):
            if any(extras.is_full() for extras in findings.types.extras.values()):
                # It may have had no room for a key that an earlier part made a column.
                _survey_part(part, types)
            else:
                types.merge(findings.types)
            facts.merge(findings.facts)
            masks |= {code: n for code, n in findings.mask_names.items() if code not in masks}
            for name, pieces in findings.columns.items():
                is_text = type(spools[name]) is TextSpool
                spools[name].add(Texts.joined(pieces) if is_text else np.concatenate(pieces))
            advance(part.span.end - part.span.start)
    return facts, {name: spool.finish() for name, spool in spools.items()}, masks


def _require_same_image(document: Document, first: int, again: int) -> None:
    """Require that two records with one id are the same record, listed twice."""
    path, image_id = document.path, document.image_ids[first]
    a, b = document.images.parsed(indices([first, again]))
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
