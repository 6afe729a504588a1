"""What each column of a dataset holds, and the name and type that it gets."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from cocoshard.base.errors import SourceError
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Note
from cocoshard.base.text import listed, shown
from cocoshard.base.values import Record, without
from cocoshard.dataset.features import (
    FILE_FEATURES,
    Features,
    Struct,
    feature_field,
    feature_of,
    leaves,
    list_feature,
)
from cocoshard.rows.arrays import (
    FEATURE_KEY,
    IMAGE,
    InexactError,
    ObjectLists,
    as_column,
    is_bytes,
    is_file,
    is_list,
    is_number,
    is_text,
    leaf_types,
    list_lengths,
    to_values,
    widest,
)

# The `datasets` features that say more than their Arrow type, by the names that lead to each.
# Lists are no step of such a path, since the versions of `datasets` spell them differently.
LeafFeatures: TypeAlias = dict[tuple[str, ...], Record]

_HOLDERS = ("objects", "annotations", "faces")
_IMAGES = ("image", "img", "jpg", "png", "image_bytes")
_PATHS = ("file_name", "image_file_name", "image_path", "filename", "file_path", "path")
# The names that each key of a COCO annotation goes by, the likeliest first.
_OBJECT_KEYS = {
    "bbox": "bbox bboxes boxes box bounding_box bounding_boxes",
    "category": "category categories label labels class classes category_name class_name "
    "category_names class_names label_name label_names class_labels name category_id "
    "category_ids class_id",
    "category_id": "category_id category_ids class_id category",
    "id": "id bbox_id ids annotation_id",
    "area": "area areas",
    "iscrowd": "iscrowd is_crowd",
    "segmentation": "segmentation segmentations",
    "keypoints": "keypoints",
}
_SPELLINGS = {key: names.split() for key, names in _OBJECT_KEYS.items()}
# A column of such a name and type is a key of COCO's record of the image.
IMAGE_KEYS = {
    "license": pa.int64(),
    "coco_url": pa.string(),
    "flickr_url": pa.string(),
    "date_captured": pa.string(),
}
# A shard cannot hold the first of each pair.
_STORED_AS = {
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time32("ms"),
}


@dataclass(frozen=True)
class ObjectColumns:
    """Where a dataset has its objects, or its panoptic segments."""

    # The column that holds them, or None if each member is a column of its own.
    holder: str | None
    # The dataset's name for each member, by its key in a COCO annotation.
    names: dict[str, str]
    # Whether each row is one object.
    is_single: bool = False

    def path(self, key: str) -> tuple[str, ...]:
        """The names that lead to a member, as in `LeafFeatures`."""
        name = self.names.get(key, "")
        return (self.holder, name) if self.holder else (name,)

    def read(self, batch: pa.RecordBatch, fragment: str, first_row: int) -> ObjectLists:
        """A batch's objects, with COCO's names for their members, in whatever shape they came."""
        if self.holder:
            column = batch[self.holder]
        else:
            column = batch.select(list(self.names.values())).to_struct_array()
        rows = np.arange(len(column))
        if not self.names:
            return ObjectLists({}, rows[:0], len(column))
        if is_list(column.type):
            members = self._renamed(column.flatten())
            objects = ObjectLists(members, np.repeat(rows, list_lengths(column)), len(column))
            objects.keep(np.any([np.asarray(items.is_valid()) for items in members.values()], 0))
        elif self.is_single:
            objects = ObjectLists(self._renamed(column), rows, len(column))
            objects.keep(np.fromiter(map(bool, objects.values("bbox")), np.bool_))
        else:
            objects = self._zipped(column, fragment, first_row)
        return objects

    def _renamed(self, records: pa.StructArray) -> dict[str, pa.Array]:
        return {key: pc.struct_field(records, [name]) for key, name in self.names.items()}

    def _zipped(self, column: pa.StructArray, fragment: str, first_row: int) -> ObjectLists:
        """The objects of a record of lists. A null list is a member that the row's objects lack."""
        lists = {key: own for key, own in self._renamed(column).items() if is_list(own.type)}
        lengths = np.array([list_lengths(own, -1) for own in lists.values()], np.int64)
        lengths = lengths.reshape(-1, len(column))
        counts = lengths.max(0, initial=0)
        if len(uneven := np.flatnonzero(((lengths >= 0) & (lengths < counts)).any(0))):
            pairs = zip(lists, lengths[:, uneven[0]], strict=True)
            found = (
                f"{length} in {shown(self.names[key])}" for key, length in pairs if length >= 0
            )
            raise SourceError(
                f"Row {first_row + uneven[0]:,} of {fragment} has lists of different lengths for "
                f"its objects: {listed(found, 20)}. Keep or drop an object in all of them."
            )
        members = {}
        for (key, own), own_lengths in zip(lists.items(), lengths, strict=True):
            members[key] = own.flatten()
            if own.null_count:
                is_given = np.repeat(own_lengths >= 0, counts)
                members[key] = members[key].take(pa.array(np.cumsum(is_given) - 1, mask=~is_given))
        return ObjectLists(members, np.repeat(np.arange(len(column)), counts), len(column))


@dataclass(frozen=True)
class ColumnMap:
    """Which column of a dataset holds what."""

    image: str
    objects: ObjectColumns
    # These two come together, from columns named `segments` and `panoptic_mask`.
    segments: ObjectColumns | None
    # The column for `captions`, `caption_ids` and each key of COCO's record of an image.
    names: dict[str, str]
    others: list[str]
    # Whether these are cocoshard's own columns.
    is_own: bool


def map_columns(schema: pa.Schema, features: LeafFeatures, fragment: str) -> ColumnMap:
    """Find the columns' meanings by their names and types, which are `plain_type`s."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    image, objects = _image_column(kinds, fragment), _object_columns(kinds, features, fragment)
    is_own = objects.holder == "objects" and (
        {"category_id", "extra"} <= objects.names.keys()
        or {"image_id", "file_name", "extra"} <= kinds.keys()
    )
    used = {image, objects.holder} if objects.holder else {image, *objects.names.values()}
    free = {name: kind for name, kind in kinds.items() if name not in used}
    texts = [name for name, kind in free.items() if is_text(kind)]
    numbers = [name for name, kind in free.items() if is_number(kind)]
    found = {
        "id": _first(("image_id", "id"), texts + numbers),
        "file_name": _first(("file_name",), texts),
        "width": _first(("width",), numbers),
        "height": _first(("height",), numbers),
    }
    names = {key: name for key, name in found.items() if name}
    names |= {name: name for name, kind in free.items() if IMAGE_KEYS.get(name) == kind}
    if kinds.get("captions") == pa.list_(pa.string()):
        names["captions"] = "captions"
        if is_list(kinds.get("caption_ids", pa.null())):
            names["caption_ids"] = "caption_ids"
    segments = None
    if is_file(kinds.get("panoptic_mask", pa.null())) and "segments" in kinds:
        segments = _held("segments", kinds["segments"], features)
    used.update(names.values())
    if segments:
        used |= {"segments", "panoptic_mask"}
    if is_own:
        used.add("extra")
    # pandas and Dask write their index as a column.
    others = [n for n in free if n not in used and not re.fullmatch(r"__\w*index\w*__", n)]
    return ColumnMap(image, objects, segments, names, others, is_own)


def _first(wanted: Sequence[str], names: Collection[str]) -> str | None:
    """The one of `names` that comes first in `wanted`, in any letter case."""
    spelled = {name.lower(): name for name in sorted(names)}
    return next((spelled[name] for name in wanted if name in spelled), None)


def _image_column(kinds: dict[str, pa.DataType], fragment: str) -> str:
    files = [name for name, kind in kinds.items() if is_file(kind)]
    plain = [name for name, kind in kinds.items() if is_text(kind) or is_bytes(kind)]
    if name := _first(_IMAGES, files):
        return name
    files = [name for name in files if not re.search("mask|depth|segm", name, re.IGNORECASE)]
    if len(files) > 1:
        raise SourceError(
            f"In {fragment}, images are in the columns {listed(map(shown, files))}. Rename the one "
            "that the boxes are on to 'image'."
        )
    if name := (files[0] if files else _first((*_IMAGES, *_PATHS), plain)):
        return name
    raise SourceError(
        f"There is no column of images in {fragment}. Its columns are: {_described(kinds)}. "
        "Call the one with the images, their bytes or their paths 'image'."
    )


def _object_columns(
    kinds: dict[str, pa.DataType], features: LeafFeatures, fragment: str
) -> ObjectColumns:
    held = {name: found for name in kinds if (found := _held(name, kinds[name], features))}
    if holder := _first(_HOLDERS, held):
        return held[holder]
    if box := _first(_SPELLINGS["bbox"], [name for name in kinds if _depth(kinds[name])]):
        is_single = _depth(kinds[box]) == 1 and not types.is_null(kinds[box].value_type)
        # Beside the boxes, `id` and `name` are the image's.
        names = {name for key in _SPELLINGS.values() for name in key} - {"id", "name"}
        items = {
            name: kind if is_single else kind.value_type
            for name, kind in kinds.items()
            if name.lower() in names and (is_single or is_list(kind))
        }
        return ObjectColumns(None, _member_names((), items, features), is_single)
    if len(held) == 1:
        return held.popitem()[1]
    if held:
        raise SourceError(
            f"In {fragment}, boxes are in the columns {listed(map(shown, held))}. Rename the one "
            "to use to 'objects'."
        )
    raise SourceError(
        f"There is no column of boxes in {fragment}. Its columns are: {_described(kinds)}. Boxes "
        "are looked for as 'bbox', 'bboxes' or 'boxes', alone or inside a column such as 'objects'."
    )


def _held(name: str, kind: pa.DataType, features: LeafFeatures) -> ObjectColumns | None:
    """The objects in a list of records, a record of lists or one record, if that has boxes."""
    if name in _HOLDERS and kind == pa.list_(pa.null()):  # No row of this file has an object.
        return ObjectColumns(name, {})
    is_single, items = False, {}
    if is_list(kind) and types.is_struct(kind.value_type):
        items = {member.name: member.type for member in kind.value_type}
    elif types.is_struct(kind):
        is_single = not all(is_list(m.type) or types.is_null(m.type) for m in kind)
        items = {
            m.name: m.type.value_type if is_list(m.type) and not is_single else m.type for m in kind
        }
    if not (box := _first(_SPELLINGS["bbox"], items)):
        return None
    names, depth = _member_names((name,), items, features), _depth(items[box])
    if types.is_null(items[box]) or (depth and not is_single):
        return ObjectColumns(name, names)
    return ObjectColumns(name, names, is_single=True) if depth == 1 else None


def _depth(kind: pa.DataType) -> int:
    """How deep a type's lists go. A record counts as one more, since a box may be one."""
    return 1 + _depth(kind.value_type) if is_list(kind) else int(types.is_struct(kind))


def _member_names(
    path: tuple[str, ...], items: dict[str, pa.DataType], features: LeafFeatures
) -> dict[str, str]:
    """The name of each of the objects' members, by the key that it gets."""
    names: dict[str, str] = {}
    for key, spellings in _SPELLINGS.items():
        free = [name for name in items if name not in names.values()]
        if key == "category":
            free = [name for name in free if not _depth(items[name])]
            named = [name for name in free if (*path, name) in features or is_text(items[name])]
            # A member with names says more than one with numbers, but `name` may be the object's.
            named = [name for name in named if name != "name" or "category" not in free]
            if _first(spellings, named):
                free = named
        if name := _first(spellings, free):
            names[key] = name
    for name in items:
        if name not in names.values():
            is_taken = name in names or name in ("category", "segments_info", "caption")
            names[f"own_{name}" if is_taken else name] = name
    return names


def _described(kinds: dict[str, pa.DataType]) -> str:
    def described(name: str, kind: pa.DataType) -> str:
        kind = kind.value_type if is_list(kind) else kind
        has_members = types.is_struct(kind) and not is_file(kind)
        return shown(name) + (f" ({listed(map(shown, kind.names))})" if has_members else "")

    return listed(map(described, kinds, kinds.values()), 40) or "none"


def plain_batch(batch: pa.RecordBatch, fragment: str) -> pa.RecordBatch:
    """A batch with each column cast to its `plain_type`."""
    names = batch.schema.names
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SourceError(f"{fragment} has two columns called {shown(repeated[0])}. Rename one.")
    try:
        return pa.record_batch([own.cast(plain_type(own.type)) for own in batch.columns], names)
    except pa.ArrowException as error:
        raise SourceError(
            f"A column of {fragment} has a type that cannot be kept ({error}). Cast or remove it."
        ) from error


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The one type for a kind of value, whichever library wrote it."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_map(kind):
        pair = {"key": plain_type(kind.key_type), "value": plain_type(kind.item_type)}
        return pa.list_(pa.struct(pair))
    if is_list(kind):
        return pa.list_(plain_type(kind.value_type), getattr(kind, "list_size", -1))
    if types.is_struct(kind):
        return pa.struct([(member.name, plain_type(member.type)) for member in kind])
    if is_text(kind):
        return pa.string()
    return pa.binary() if is_bytes(kind) else _STORED_AS.get(kind, kind)


def is_json(kind: pa.DataType) -> bool:
    """Whether a type's values are all numbers, booleans and text, as those of COCO are."""
    others = (pa.string(), pa.bool_(), pa.null())
    return all(is_number(leaf) or leaf in others for leaf in leaf_types(kind))


def json_values(array: pa.Array) -> list[Any]:
    """An array's values as a COCO record can have them. Dates, bytes and the like become text."""
    return to_values(array) if is_json(array.type) else msgspec.to_builtins(to_values(array))


def distinct_classes(objects: ObjectLists) -> tuple[list[tuple[Any, Any]], Indices]:
    """The distinct pairs of `category` and `category_id` as they come, and each object's pair."""
    absent, codes = pa.nulls(len(objects.rows), pa.int64()), np.zeros(len(objects.rows), np.int64)
    columns = [objects.members.get(key, absent) for key in ("category", "category_id")]
    for column in columns:
        try:
            own = column.dictionary_encode("encode").indices.fill_null(-1).to_numpy() + 1
        except pa.ArrowNotImplementedError:  # Lists, for one, cannot be hashed.
            own = np.arange(len(column))
        codes = codes * (len(column) + 1) + own
    codes = pa.array(codes).dictionary_encode().indices.to_numpy().astype(np.int64)
    firsts = np.unique(codes, return_index=True)[1]
    return list(zip(*(json_values(own.take(firsts)) for own in columns), strict=True)), codes


def leaf_features(features: Features) -> LeafFeatures:
    return {
        tuple(name for name in place if name is not None): leaf.spelling
        for place, leaf in leaves(Struct(features))
        if leaf.spelling and leaf.name != "Value"
    }


def field_for(
    name: str, kind: pa.DataType, path: tuple[str, ...], features: LeafFeatures, note: Note
) -> pa.Field:
    """The field that a column or a member has in a shard, which carries its feature."""

    def feature(kind: pa.DataType, path: tuple[str, ...]) -> Any:
        leaf = features.get(path, {})
        if is_list(kind):
            return list_feature(feature(kind.value_type, path), getattr(kind, "list_size", -1))
        if is_file(kind) and leaf.get("_type") in FILE_FEATURES:
            # Not every version of `datasets` knows the settings, so the usual ones are left out.
            return {k: v for k, v in leaf.items() if v is not None and (k, v) != ("decode", True)}
        if is_file(kind):
            return {"_type": "Image"}
        if leaf.get("_type") == "ClassLabel" and types.is_integer(kind):
            return {"names": list(map(str, leaf.get("names") or ())), "_type": "ClassLabel"}
        if leaf:
            note(f"The column {shown(name)} keeps its values, without the feature {leaf['_type']}.")
        if types.is_struct(kind) and kind.num_fields and "_type" not in kind.names:
            return {member.name: feature(member.type, (*path, member.name)) for member in kind}
        return feature_of(pa.string() if types.is_null(kind) or types.is_struct(kind) else kind)

    return feature_field(name, feature(kind, path))


def common_field(fields: Sequence[pa.Field], note: Note) -> pa.Field:
    """One field for a column that has these in the several fragments."""

    def without_names(field: pa.Field) -> Any:
        feature = (field.metadata or {}).get(FEATURE_KEY, "null")
        return field.type, json.loads(feature, object_hook=partial(without, keys=["names"]))

    # A later fragment's labels start with the earlier ones' names.
    first = fields[0]
    if all(without_names(field) == without_names(first) for field in fields):
        return fields[-1]
    if any(field.metadata for field in fields):
        note(
            f"The feature of {shown(first.name)} is not the same in all files or splits, so it "
            "has their values without it. Cast them to one."
        )
    return pa.field(first.name, widest(field.type for field in fields))


def concatenated(batches: Sequence[pa.RecordBatch], note: Note) -> pa.RecordBatch:
    """One batch from those of all fragments, which need not have the same columns or types."""
    fields, columns = [], []
    for name in dict.fromkeys(name for batch in batches for name in batch.schema.names):
        having = [batch for batch in batches if name in batch.schema.names]
        filled = [batch for batch in having if batch[name].null_count < len(batch)] or having
        field = common_field([batch.schema.field(name) for batch in filled], note)
        refusal = SourceError(
            f"The column {shown(name)} cannot be kept: it holds over 2 GB, or values that no one "
            "type holds. Remove it from the dataset."
        )
        if field.type != IMAGE and any(batch[name].type == IMAGE for batch in filled):
            raise refusal
        try:
            pieces = [
                as_column(batch[name], field.type)
                if name in batch.schema.names
                else pa.nulls(len(batch), field.type)
                for batch in batches
            ]
            columns.append(pa.concat_arrays(pieces))
        except (InexactError, pa.ArrowException) as error:
            raise refusal from error
        fields.append(field)
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))
