"""`datasets` features as JSON and YAML, spelled so that every supported version reads them.

Versions 4 and later write `List`, which 3.6 cannot read; all of them read `Sequence`.
"""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from cocoshard.base.values import Record
from cocoshard.schema.arrays import IMAGE

IMAGE_COLUMNS = ("image", "panoptic_mask")
_OBJECT_COLUMNS = ("objects", "segments")
METADATA_KEY = b"huggingface"


def features_of(schema: pa.Schema, class_names: Sequence[str]) -> Record:
    features: Record = {}
    for field in schema:
        if field.name in IMAGE_COLUMNS:
            features[field.name] = {"_type": "Image"}
        elif field.name in _OBJECT_COLUMNS:
            # A sequence of a dict is a struct of lists, with the accessor that each version's
            # own examples use.
            items = {member.name: _feature(member.type.value_type) for member in field.type}
            items["category"] = {"names": list(class_names), "_type": "ClassLabel"}
            features[field.name] = {"feature": items, "_type": "Sequence"}
        else:
            features[field.name] = _feature(field.type)
    return features


def _feature(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {field.name: _feature(field.type) for field in kind}
    if pa.types.is_fixed_size_list(kind):
        return {"feature": _feature(kind.value_type), "length": kind.list_size, "_type": "Sequence"}
    if pa.types.is_list(kind):
        item = _feature(kind.value_type)
        return (
            [item]
            if pa.types.is_struct(kind.value_type)
            else {"feature": item, "_type": "Sequence"}
        )
    return {"dtype": "float64" if kind == pa.float64() else str(kind), "_type": "Value"}


def schema_of(features: Record) -> pa.Schema:
    """The Arrow schema of features that `features_of` made, carrying them as its metadata."""
    return with_features(
        pa.schema({name: _arrow_type(f) for name, f in features.items()}), features
    )


def with_features(schema: pa.Schema, features: Record) -> pa.Schema:
    described = json.dumps({"info": {"features": features}})
    return schema.with_metadata({**(schema.metadata or {}), METADATA_KEY: described})


def _arrow_type(feature: Any) -> pa.DataType:
    if type(feature) is list:
        return pa.list_(_arrow_type(feature[0]))
    match feature.get("_type"):
        case None:
            return pa.struct({name: _arrow_type(member) for name, member in feature.items()})
        case "Sequence" if type(item := feature["feature"]) is dict and "_type" not in item:
            return pa.struct({name: pa.list_(_arrow_type(member)) for name, member in item.items()})
        case "Sequence":
            return pa.list_(_arrow_type(feature["feature"]), feature.get("length", -1))
        case "Image":
            return IMAGE
        case _:
            return pa.type_for_alias(feature.get("dtype", "int64"))


def class_names_of(features: Record) -> list[str]:
    return list(features["objects"]["feature"]["category"]["names"])


def features_yaml(features: Record) -> list[Record]:
    """The form that a dataset card's `dataset_info.features` has."""
    return [{"name": name, **_yaml(feature)} for name, feature in features.items()]


def _yaml(feature: Any) -> Record:
    if type(feature) is list:
        return {"list": features_yaml(feature[0])}
    match feature.get("_type"):
        case None:
            return {"struct": features_yaml(feature)}
        case "Sequence":
            item = _yaml(feature["feature"])
            plain = item["dtype"] if type(item.get("dtype")) is str else item.get("struct", item)
            return {
                "sequence": plain,
                **({"length": feature["length"]} if "length" in feature else {}),
            }
        case "ClassLabel":
            names = {str(index): name for index, name in enumerate(feature["names"])}
            return {"dtype": {"class_label": {"names": names}}}
        case "Image":
            return {"dtype": "image"}
        case _:
            return {"dtype": feature["dtype"]}
