"""The columns of a dataset, fixed from all of its records before any image is read."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any, Literal
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from cocoshard.base import limits
from cocoshard.base.text import is_unicode
from cocoshard.base.values import EXACT_FLOAT, INT64, Record, id_text
from cocoshard.rows.arrays import IMAGE, leaf_types

# A source's key of one of these names never becomes a column of its own.
ROW_COLUMNS = frozenset(
    "image_id file_name image width height objects captions caption_ids "
    "panoptic_mask segments extra".split()
)
# The column that only a dataset of several sources has.
SOURCE_NAME = "source_name"
OBJECT_COLUMNS = frozenset(
    "id category category_id bbox area iscrowd segmentation rle "
    "keypoints num_keypoints extra".split()
)
# The box format of a file whose annotations each name their own.
BY_RECORD = "by record"
# The keys of an image's record that may name its file, in the order in which they are tried.
NAME_KEYS = ("file_name", "coco_url", "filename", "path")
# The key under which an image's record holds its own YOLO, VOC or LabelMe file. It is never a
# column. The value has the file's `path` and content, and `as_displayed` if the format says that
# its coordinates are those of the image once EXIF has turned it.
LABEL_FILE = "cocoshard:label_file"
# In that value, each object's line or number in the file, unless those are 1, 2, 3 and so on. It is
# only for the wording of problems, and no row keeps it.
PLACES = "places"
# LabelMe's shapes that need not have a width or a height.
THIN_SHAPES = ("point", "points", "line", "linestrip")


class Kind(IntEnum):
    """What an annotation is, told from its own keys. One file may hold several kinds."""

    OBJECT = 0
    CAPTION = 1
    PANOPTIC = 2


# "empty" is a source whose `segmentation` is only ever `[]`: it has no column, but is implied.
Masks = Literal["none", "empty", "polygons", "rle"]


@dataclass(frozen=True)
class ObjectSchema:
    """The members of `objects`, or of `segments`, whose records have no `image_id`."""

    id: pa.DataType
    category_id: pa.DataType
    image_id: pa.DataType | None
    masks: Masks
    keypoints: bool
    extras: tuple[pa.Field, ...]

    @property
    def has_polygons(self) -> bool:
        return self.masks in ("polygons", "rle")

    def item_types(self) -> dict[str, pa.DataType]:
        numbers = pa.list_(pa.float64())
        types = {
            "id": self.id,
            "category": pa.int64(),
            "category_id": self.category_id,
            "bbox": pa.list_(pa.float64(), 4),
            "area": pa.float64(),
            "iscrowd": pa.int64(),
        }
        if self.has_polygons:
            types["segmentation"] = pa.list_(numbers)
        if self.masks == "rle":
            types["rle"] = pa.string()
        if self.keypoints:
            types |= {"keypoints": numbers, "num_keypoints": pa.int64()}
        return types | {field.name: field.type for field in self.extras} | {"extra": pa.string()}

    def arrow_type(self) -> pa.DataType:
        features = {field.name: field.metadata for field in self.extras}
        items = self.item_types().items()
        return pa.struct([pa.field(n, pa.list_(k), metadata=features.get(n)) for n, k in items])


@dataclass(frozen=True)
class RowSchema:
    image_id: pa.DataType
    image_extras: tuple[pa.Field, ...]
    objects: ObjectSchema
    caption_id: pa.DataType | None
    segments: ObjectSchema | None
    metadata: tuple[pa.Field, ...] = ()

    def arrow_schema(self) -> pa.Schema:
        types = {
            "image_id": self.image_id,
            "file_name": pa.string(),
            "image": IMAGE,
            "width": pa.int32(),
            "height": pa.int32(),
            "objects": self.objects.arrow_type(),
        }
        if self.caption_id is not None:
            types |= {"captions": pa.list_(pa.string()), "caption_ids": pa.list_(self.caption_id)}
        if self.segments is not None:
            types |= {"panoptic_mask": IMAGE, "segments": self.segments.arrow_type()}
        others = (*self.image_extras, *self.metadata, ("extra", pa.string()))
        return pa.schema([*types.items(), *others])


@dataclass(frozen=True, eq=False)
class SourceFile:
    """What turning a COCO file's records into columns needs to know about the file."""

    path: str
    split: str
    task: str
    # Its name in `extra`, unique within its split.
    role: str
    # The kinds of annotation that are taken to come from it unless `extra` says otherwise.
    usual_for: frozenset[Kind]
    # The class name of each `category_id`, as the column spells the id.
    class_names: dict[int | str | None, str]
    # One of `BoxFormat`, or `BY_RECORD`.
    box_format: str = "xywh"
    has_rotation: bool = False
    # False for a file of bare labels.
    checks_boxes: bool = True
    # The `Frame` of the boxes on a resized picture: outright, and where their values do not tell.
    boxes_in: str | None = None
    usual_frame: str | None = None
    # Which of the objects that it marks as crowds are none.
    false_crowds: Literal["none", "painted", "all"] = "none"

    @property
    def has_plain_boxes(self) -> bool:
        return self.box_format == "xywh" and not self.has_rotation

    def key(self) -> list[object]:
        """All of it that may decide a row's values, as JSON."""
        about = [self.path, self.role, sorted(self.usual_for), list(self.class_names.items())]
        boxes = [self.box_format, self.has_rotation, self.checks_boxes]
        return [*about, *boxes, self.boxes_in, self.usual_frame, self.false_crowds]

    def usual_roles(self, kind: Kind) -> list[str]:
        return [self.role] if kind in self.usual_for else []


def image_name(record: Record) -> str:
    """Return the file name in an image's record: `file_name`, or else the path of `coco_url`."""
    for key in NAME_KEYS:
        if (value := record.get(key)) not in (None, ""):
            name = value if type(value) is str else id_text(value)
            return url_tail(name) if key == "coco_url" else name
    return ""


def url_tail(url: str) -> str:
    path = url.partition("?")[0].split("://", 1)[-1]
    return unquote(path.partition("/")[2] if "://" in url else path)


def derived_id(*parts: object) -> int:
    """Return an id that depends only on a record's own place, so that edits move no other id."""
    return xxhash.xxh3_64_intdigest(ascii(parts).encode()) >> 11


# Arrow and Parquet readers refuse deep schemas, and every leaf costs memory in every row.
_DEEPEST = 6
_MOST_LEAVES = 256
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def is_column_name(key: str) -> bool:
    # `datasets` takes a field called `_type` for its own markup.
    return key not in ("", "_type") and len(key) <= 256 and key.isprintable()


class InferredType:
    """The one Arrow type, if any, that holds all the values of a key without changing them.

    Values may be added in any number of lots. Nulls fit every type.
    """

    def __init__(self, depth: int = 0) -> None:
        self._types: set[type] = set()
        self._fits = depth <= _DEEPEST
        self._has_wide_ints = False
        # The types of the dicts' values by key, or of the lists' items under "".
        self._members: dict[str, InferredType] = defaultdict(partial(InferredType, depth + 1))

    def add(self, values: list[Any]) -> "InferredType":
        types = set(map(type, values)) if self._fits else set()
        if type(None) in types:
            types.remove(type(None))
            values = [value for value in values if value is not None]
        self._types |= types
        if len(self._types) > 1 and self._types != {int, float}:
            self._fits = False
        elif int in types:
            ints = values if len(types) == 1 else [v for v in values if type(v) is int]
            low, high = min(ints), max(ints)
            self._fits = low in INT64 and high in INT64
            self._has_wide_ints |= max(-low, high) >= EXACT_FLOAT
        elif str in types:
            self._fits = is_unicode("".join(values))
        elif list in types:
            self._members[""].add(list(chain.from_iterable(values)))
        elif dict in types:
            for key in self._admitted(filter(is_column_name, set().union(*values))):
                self._members[key].add([item.get(key) for item in values])
        return self

    def merge(self, other: "InferredType") -> None:
        """Take in another's values, as if they had been added here."""
        self._types |= other._types
        self._has_wide_ints |= other._has_wide_ints
        self._fits &= other._fits and (len(self._types) < 2 or self._types == {int, float})
        for key in self._admitted(other._members):
            self._members[key].merge(other._members[key])

    def _admitted(self, keys: Iterable[str]) -> set[str]:
        """Return the keys, or none if the type does not fit with them."""
        own = set(keys)
        self._fits &= len(own | self._members.keys()) <= _MOST_LEAVES
        return own if self._fits else set()

    def arrow_type(self) -> pa.DataType | None:
        """Return the type, or None. A struct leaves out the fields that have no type."""
        if not self._fits or not self._types:
            return None
        if len(self._types) == 2:
            return None if self._has_wide_ints else pa.float64()
        if list in self._types:
            item = self._members[""].arrow_type()
            return None if item is None else pa.list_(item)
        if dict in self._types:
            struct = pa.struct(_typed_fields(self._members))
            return struct if 0 < len(leaf_types(struct)) <= _MOST_LEAVES else None
        return _SCALARS[next(iter(self._types))]

    def type_with_text(self) -> pa.DataType:
        """Return the type that leaves nothing out: it has text where no other type fits."""
        if self._fits and self._types == {list}:
            return pa.list_(self._members[""].type_with_text())
        if self._fits and self._types == {dict} and self._members:
            return pa.struct({k: self._members[k].type_with_text() for k in sorted(self._members)})
        kind = self.arrow_type() if self._types else pa.null()
        return pa.string() if kind is None else kind


class ExtraColumns:
    """Infers the columns for the keys that one kind of record has beyond COCO's own."""

    def __init__(self, reserved: Collection[str]) -> None:
        self._reserved = reserved
        self._inferred: dict[str, InferredType] = defaultdict(InferredType)

    def add(self, keys: Iterable[str], column: Callable[[str], list[Any]]) -> None:
        for key in filter(self._has_room_for, keys):
            if key not in self._reserved and is_column_name(key):
                self._inferred[key].add(column(key))

    def merge(self, later: "ExtraColumns") -> None:
        for key in filter(self._has_room_for, later._inferred):
            self._inferred[key].merge(later._inferred[key])

    def _has_room_for(self, key: str) -> bool:
        return key in self._inferred or not self.is_full()

    def is_full(self) -> bool:
        return len(self._inferred) >= limits.EXTRA_COLUMNS

    def fields(self) -> tuple[pa.Field, ...]:
        return tuple(_typed_fields(self._inferred))


def _typed_fields(inferred: dict[str, InferredType]) -> list[pa.Field]:
    # Sorted, so that the schema does not depend on the order of the records.
    types = ((key, inferred[key].arrow_type()) for key in sorted(inferred))
    return [pa.field(key, kind) for key, kind in types if kind is not None]
