"""A source's own rows as rows of a dataset of several sources, and back.

A merged row has the dataset's ids and types, and its `extra` has the source's ids.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from cocoshard.base.values import Record, id_text
from cocoshard.rows.arrays import (
    OBJECT_LISTS,
    indices,
    lists_of,
    recast_batch,
    shared_feature,
    to_values,
    widest,
)
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.records import RowExtra

# For a source's own column of that name.
_OWN_SOURCE_NAME = f"metadata_{SOURCE_NAME}"


def merged_name(own_name: str) -> str:
    return _OWN_SOURCE_NAME if own_name == SOURCE_NAME else own_name


def merged_schema(
    sources: Iterable[tuple[pa.Schema, Collection[str]]], first: pa.Schema, text: Collection[str]
) -> pa.Schema:
    """For sources' schemas, each with its blank columns. The ids have the types in `first`."""
    filled: dict[str, list[pa.Field]] = {}
    firsts: dict[str, pa.Field] = {}
    for schema, blanks in sources:
        for field in schema:
            firsts.setdefault(name := merged_name(field.name), field)
            if field.name not in blanks:
                filled.setdefault(name, []).append(field)
    merged = []
    for name, field in firsts.items():
        found = filled.get(name, [field])
        kind = pa.string() if name in text else widest(f.type for f in found)
        if name == "image_id":
            kind = first.field(name).type
        elif name in OBJECT_LISTS:
            members = {
                m.name: pa.list_(pa.string()) if f"{name}.{m.name}" in text else m.type
                for m in kind
            }
            members["extra"] = members.pop("extra")
            if name == "objects":
                members["id"] = first.field(name).type.field("id").type
            own = [member for f in found for member in f.type]
            kind = pa.struct(
                shared_feature(n, k, [m for m in own if m.name == n]) for n, k in members.items()
            )
        merged.append(shared_feature(name, kind, found))
    merged.sort(key=lambda field: field.name == "extra")
    return pa.schema([*merged[:-1], pa.field(SOURCE_NAME, pa.string()), merged[-1]])


def to_merged(
    own: pa.RecordBatch,
    source: str,
    schema: pa.Schema,
    image_ids: Sequence[Any],
    object_ids: Sequence[list[Any]],
) -> pa.RecordBatch:
    own_ids = zip(to_values(own["image_id"]), to_values(own["objects"].field("id")), strict=True)
    extras = own["extra"].to_pylist()
    for row, (image_id, objects) in enumerate(own_ids):
        ids: Record = {}
        if id_text(image_id) != id_text(image_ids[row]):
            ids["image"] = image_id
        if objects != object_ids[row]:
            ids["objects"] = objects
        if ids:
            extra = RowExtra.parse(extras[row])
            extra.ids = ids
            extras[row] = extra.encode()
    own = with_source_name(own, source)
    return recast_batch(_with_ids(own, schema, image_ids, object_ids, extras), schema)


def with_source_name(own: pa.RecordBatch, source: str) -> pa.RecordBatch:
    own = own.rename_columns(list(map(merged_name, own.schema.names)))
    return own.append_column(SOURCE_NAME, pa.array([source] * own.num_rows, pa.string()))


def to_own(merged: pa.RecordBatch, own_schema: pa.Schema) -> pa.RecordBatch:
    """For rows of one source. Columns and members that were not read stay away, but for `extra`."""
    names = {merged_name(name): name for name in own_schema.names}
    merged = merged.select([name for name in merged.schema.names if name in names])
    merged = merged.rename_columns([names[name] for name in merged.schema.names])
    schema = pa.schema([_as_read(f, merged) for f in own_schema if f.name in merged.schema.names])
    has_objects = "objects" in schema.names and "id" in schema.field("objects").type.names
    image_ids = to_values(merged["image_id"]) if "image_id" in schema.names else None
    object_ids = to_values(merged["objects"].field("id")) if has_objects else None
    extras = merged["extra"].to_pylist()
    for row, text in enumerate(extras):
        if text:
            extra = RowExtra.parse(text)
            ids, extra.ids = extra.ids or {}, None
            extra.covered = extra.claims = extra.borrowed = None
            extras[row] = extra.encode()
            if image_ids:
                image_ids[row] = ids.get("image", image_ids[row])
            if object_ids:
                object_ids[row] = ids.get("objects", object_ids[row])
    return recast_batch(_with_ids(merged, schema, image_ids, object_ids, extras), schema)


def _as_read(field: pa.Field, batch: pa.RecordBatch) -> pa.Field:
    if field.name not in OBJECT_LISTS:
        return field
    read = batch[field.name].type.names
    return field.with_type(pa.struct([member for member in field.type if member.name in read]))


def _with_ids(
    batch: pa.RecordBatch,
    schema: pa.Schema,
    image_ids: Sequence[Any] | None,
    object_ids: Sequence[list[Any]] | None,
    extras: Sequence[str | None],
) -> pa.RecordBatch:
    def typed(values: Iterable[Any], kind: pa.DataType) -> pa.Array:
        return pa.array(list(map(int if kind == pa.int64() else str, values)), kind)

    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns["extra"] = pa.array(extras, pa.string())
    if image_ids is not None:
        columns["image_id"] = typed(image_ids, schema.field("image_id").type)
    if object_ids is not None:
        kind = schema.field("objects").type.field("id").type.value_type
        names = batch["objects"].type.names
        members = dict(zip(names, batch["objects"].flatten(), strict=True))
        items = typed(chain.from_iterable(object_ids), kind)
        members["id"] = lists_of(items, indices(map(len, object_ids)))
        columns["objects"] = pa.StructArray.from_arrays(list(members.values()), names)
    return pa.record_batch(columns)
