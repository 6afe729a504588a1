"""`datasets` features, without importing `datasets`.

A feature has three forms. Its *spelling* is the JSON in manifests, info files and a data file's
metadata. A card has the same in YAML. The tree of `Leaf`, `ListOf` and `Struct` is what either
means, whichever version of `datasets` wrote it.

Versions 4 and later spell a list as `List`, which 3.6 cannot read. All of them read `Sequence`, so
that is what this module writes.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import pyarrow as pa

from cocoshard.base.values import Record
from cocoshard.rows.arrays import FEATURE_KEY, IMAGE, OBJECT_LISTS

IMAGE_COLUMNS = ("image", "panoptic_mask")
# The features whose values are a file's bytes and path.
FILE_FEATURES = ("Image", "Audio", "Video", "Pdf")
METADATA_KEY = b"huggingface"
# What parsing raises for JSON or YAML that has not the form that it should.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
# The types for which `datasets` has another name than Arrow has.
_DTYPES = {"double": "float64", "float": "float32", "halffloat": "float16"}
_DTYPES |= {"date32[day]": "date32", "date64[ms]": "date64"}
_YAML_LISTS = {"sequence": "Sequence", "list": "List", "large_list": "LargeList"}
# A card gives these by their name alone when they have no settings.
_YAML_NAMES = ("image", "audio", "video", "pdf", "nifti", "json", "mesh")


@dataclass(frozen=True)
class Leaf:
    """A feature that holds no other, such as a `Value`, a `ClassLabel` or an `Image`."""

    # None for an Arrow type that `datasets` has no feature for.
    spelling: Record | None = field(compare=False)
    # What two leaves are compared by.
    meaning: Any
    # None if the reader of the leaf does not know how it is stored.
    type: pa.DataType | None = field(compare=False)

    @property
    def name(self) -> str:
        return str(self.spelling["_type"]) if self.spelling else "Value"


@dataclass(frozen=True)
class ListOf:
    item: "Feature"
    # -1 unless every list has the same length.
    length: int = -1
    is_large: bool = False
    # Spelled `[item]`, which 3.6 tells from a `Sequence`.
    is_bracketed: bool = field(default=False, compare=False)

    @cached_property
    def type(self) -> pa.DataType:
        item = self.item.type
        return pa.large_list(item) if self.is_large else pa.list_(item, self.length)


@dataclass(frozen=True)
class Struct:
    members: "Features"
    # Spelled as a `Sequence` of a dict, which decides how 3.6 users reach the members.
    is_sequence: bool = field(default=False, compare=False)

    @cached_property
    def type(self) -> pa.DataType:
        return pa.struct({name: member.type for name, member in self.members.items()})


Feature: TypeAlias = Leaf | ListOf | Struct
Features: TypeAlias = dict[str, Feature]
# Where a feature is in a row: the names that lead to it, with None for a list's items.
Place: TypeAlias = tuple[str | None, ...]
LeafReader: TypeAlias = Callable[[Record], Leaf]


def place_name(place: Place) -> str:
    return ".".join(part for part in place if part is not None)


def leaves(feature: Feature, place: Place = ()) -> Iterator[tuple[Place, Leaf]]:
    if isinstance(feature, Leaf):
        yield place, feature
    elif isinstance(feature, ListOf):
        yield from leaves(feature.item, (*place, None))
    else:
        for name, member in feature.members.items():
            yield from leaves(member, (*place, name))


def _own_leaf(spelling: Record) -> Leaf:
    """Read a leaf as it is spelled. It has a type if cocoshard's datasets can hold its like."""
    if spelling["_type"] in FILE_FEATURES:
        return Leaf(spelling, spelling, IMAGE)
    if spelling["_type"] == "ClassLabel":
        return Leaf(spelling, spelling, pa.int64())
    kind = _value_type(str(spelling.get("dtype"))) if spelling["_type"] == "Value" else None
    return Leaf(spelling, spelling, kind)


def _value_type(dtype: str) -> pa.DataType | None:
    try:
        if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", dtype):
            return pa.timestamp(*zoned.groups())
        if decimal := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", dtype):
            return getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
        return pa.type_for_alias(dtype)
    except MALFORMED:
        return None


def parse_features(spelling: Record, read_leaf: LeafReader = _own_leaf) -> Features:
    """Make the tree of each column. A bad spelling raises one of `MALFORMED`."""
    return {name: _parse(member, read_leaf) for name, member in spelling.items()}


def _parse(spelling: Any, read_leaf: LeafReader = _own_leaf) -> Feature:
    if type(spelling) is list:
        return ListOf(_parse(spelling[0], read_leaf), is_bracketed=True)
    name = spelling.get("_type")
    if type(name) is not str:
        return Struct(parse_features(spelling, read_leaf))
    if name not in _YAML_LISTS.values():
        return read_leaf(spelling)
    item, length = _parse(spelling["feature"], read_leaf), int(spelling.get("length", -1))
    if name == "Sequence" and isinstance(item, Struct):
        return Struct({key: ListOf(m, length) for key, m in item.members.items()}, is_sequence=True)
    return ListOf(item, length, name == "LargeList")


def stored_features(schema: pa.Schema, read_leaf: LeafReader = _own_leaf) -> Features:
    """The features in a data file's metadata, or none if they are absent or cannot be read."""
    return _stored_features((schema.metadata or {}).get(METADATA_KEY, b""), read_leaf)


@lru_cache(16)  # The files of a dataset all carry the same.
def _stored_features(metadata: bytes, read_leaf: LeafReader) -> Features:
    try:
        return parse_features(json.loads(metadata)["info"]["features"], read_leaf)
    except MALFORMED:
        return {}


def portable_json(features: Features) -> Record:
    """Spell features for every version. `datasets` infers a column that has no spelling."""
    return {
        name: _spell(feature)
        for name, feature in features.items()
        if all(leaf.spelling for _, leaf in leaves(feature))
    }


def _spell(feature: Feature) -> Any:
    if isinstance(feature, Leaf):
        return feature.spelling
    if isinstance(feature, ListOf):
        item = _spell(feature.item)
        if feature.is_large:
            return {"feature": item, "_type": "LargeList"}
        is_bracketed = feature.is_bracketed or isinstance(feature.item, Struct)
        return [item] if is_bracketed else _sequence(item, feature.length)
    lists = {k: m for k, m in feature.members.items() if isinstance(m, ListOf) and not m.is_large}
    lengths = {member.length for member in lists.values()}
    if feature.is_sequence and len(lists) == len(feature.members) and len(lengths) == 1:
        return _sequence({name: _spell(member.item) for name, member in lists.items()}, *lengths)
    return {name: _spell(member) for name, member in feature.members.items()}


def _sequence(item: Any, length: int = -1) -> Record:
    fixed = {"length": length} if length >= 0 else {}
    return {"feature": item, **fixed, "_type": "Sequence"}


def list_feature(item: Any, length: int) -> Any:
    """Spell a list. One of structs loses its length, since a `Sequence` would turn it around."""
    is_struct = type(item) is dict and "_type" not in item
    return [item] if is_struct else _sequence(item, length)


def feature_of(kind: pa.DataType) -> Any:
    """Spell the feature that an Arrow type has when nothing more is known of it."""
    if kind == IMAGE:
        return {"_type": "Image"}
    if pa.types.is_struct(kind):
        return {member.name: feature_of(member.type) for member in kind}
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return list_feature(feature_of(kind.value_type), getattr(kind, "list_size", -1))
    return {"dtype": _DTYPES.get(str(kind), str(kind)), "_type": "Value"}


def feature_field(name: str, spelling: Any) -> pa.Field:
    """Make a field, with the feature as metadata if its type does not tell it, as for a label."""
    kind = _parse(spelling).type
    metadata = None if spelling == feature_of(kind) else {FEATURE_KEY: json.dumps(spelling)}
    return pa.field(name, kind, metadata=metadata)


def _carried(column: pa.Field) -> Any:
    """The feature that `feature_field` put in a field's metadata, or None."""
    return json.loads((column.metadata or {}).get(FEATURE_KEY, "null"))


def features_of(schema: pa.Schema, class_names: Sequence[str]) -> Record:
    """Spell the features of a dataset whose rows have this schema."""
    features: Record = {}
    for column in schema:
        if column.name in IMAGE_COLUMNS:
            features[column.name] = {"_type": "Image"}
        elif column.name in OBJECT_LISTS:
            # A sequence of a dict is a struct of lists, with the accessor that each version's
            # own examples use.
            items = {m.name: _carried(m) or feature_of(m.type.value_type) for m in column.type}
            items["category"] = {"names": list(class_names), "_type": "ClassLabel"}
            features[column.name] = _sequence(items)
        else:
            features[column.name] = _carried(column) or feature_of(column.type)
    return features


def schema_of(features: Record) -> pa.Schema:
    """The Arrow schema of a dataset with these features. It is the inverse of `features_of`."""
    columns = []
    for name, feature in features.items():
        if name in OBJECT_LISTS and type(feature) is dict and feature.get("_type") == "Sequence":
            members = [feature_field(key, item) for key, item in feature["feature"].items()]
            # The class names are the dataset's, and not the field's.
            members = [m.remove_metadata() if m.name == "category" else m for m in members]
            lists = pa.struct([member.with_type(pa.list_(member.type)) for member in members])
            columns.append(pa.field(name, lists))
        else:
            columns.append(feature_field(name, feature))
    return with_features(pa.schema(columns), features)


def with_features(schema: pa.Schema, features: Record) -> pa.Schema:
    """The schema with the features in its metadata, where `datasets` looks for them."""
    described = json.dumps({"info": {"features": features}})
    return schema.with_metadata({**(schema.metadata or {}), METADATA_KEY: described})


def class_names_of(features: Record) -> list[str]:
    return list(features["objects"]["feature"]["category"]["names"])


def flat_features(features: Record) -> Record:
    """The features with each member of `objects` and `segments` as a column: `objects.bbox`."""
    flat: Record = {}
    for name, feature in features.items():
        if name in OBJECT_LISTS:
            flat |= {f"{name}.{member}": item for member, item in feature["feature"].items()}
        else:
            flat[name] = feature
    return flat


def type_name(spelling: Any, with_lengths: bool = False) -> str:
    """A feature's type in a few words: `list of float64`, or with lengths `4 float64`."""
    if type(spelling) is list:
        return f"list of {type_name(spelling[0], with_lengths)}"
    if spelling.get("_type") == "Sequence":
        count = spelling.get("length", "list of") if with_lengths else "list of"
        return f"{count} {type_name(spelling['feature'], with_lengths)}"
    name = spelling.get("_type", "struct")
    return str(spelling["dtype"] if name == "Value" else name)


def features_yaml(features: Record) -> list[Record]:
    """Spell a dataset's features as a card's `dataset_info.features` has them."""
    return [{"name": name, **_yaml(feature)} for name, feature in features.items()]


def _yaml(spelling: Any) -> Record:
    if type(spelling) is list:
        return {"list": features_yaml(spelling[0])}
    match spelling.get("_type"):
        case None:
            return {"struct": features_yaml(spelling)}
        case "Sequence":
            item = _yaml(spelling["feature"])
            plain = item["dtype"] if type(item.get("dtype")) is str else item.get("struct", item)
            if "length" in spelling:
                return {"sequence": plain, "length": spelling["length"]}
            return {"sequence": plain}
        case "ClassLabel":
            names = {str(index): name for index, name in enumerate(spelling["names"])}
            return {"dtype": {"class_label": {"names": names}}}
        case name if name in FILE_FEATURES:
            settings = {key: value for key, value in spelling.items() if key != "_type"}
            return {"dtype": {name.lower(): settings} if settings else name.lower()}
        case _:
            return {"dtype": spelling["dtype"]}


def features_from_yaml(node: Any) -> Record:
    """Spell the features in anyone's card as JSON. Bad ones raise one of `MALFORMED`.

    `datasets` is not asked, because 3.6 misreads what later versions write.
    """
    if type(node) is list:
        return {str(member["name"]): features_from_yaml(member) for member in node}
    if node in _YAML_NAMES:
        return {"_type": node.title()}
    if type(node) is str:
        return {"dtype": node, "_type": "Value"}
    for key, name in _YAML_LISTS.items():
        if key in node:
            item = features_from_yaml(node[key])
            return {"feature": item, "length": node.get("length", -1), "_type": name}
    if "struct" in node or "dtype" in node:
        return features_from_yaml(node.get("struct", node.get("dtype")))
    ((key, options),) = node.items()
    if key == "class_label" and (names := options.get("names")):
        ordered = [names[k] for k in sorted(names, key=int)] if type(names) is dict else names
        options = {"names": list(map(str, ordered))}
    # The way through JSON refuses the dates and sets that YAML can hold.
    return {**json.loads(json.dumps(options)), "_type": key.title().replace("_", "")}
