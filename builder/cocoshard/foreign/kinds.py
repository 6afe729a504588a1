"""Families of Arrow types. Each writer picks its own member of a family."""

import pyarrow as pa
from pyarrow import types


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    is_fixed = bool(types.is_fixed_size_binary(kind))
    return is_fixed or kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))


def is_list(kind: pa.DataType) -> bool:
    plain = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    # A map is a subclass of a list.
    return type(kind) in (*plain, pa.ListViewType, pa.LargeListViewType)


def is_file(kind: pa.DataType) -> bool:
    """Whether it has an image's members and no others, in any order and of any types."""
    return bool(types.is_struct(kind)) and sorted(kind.names) in (["bytes"], ["bytes", "path"])


def filled(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A type with its null parts taken from another file, which had values there."""
    if types.is_null(kind):
        return other
    if types.is_struct(kind) and types.is_struct(other):
        known = {member.name: member.type for member in other}
        return pa.struct([m.with_type(filled(m.type, known.get(m.name, m.type))) for m in kind])
    if is_list(kind) and is_list(other):
        item = filled(kind.value_type, other.value_type)
        return kind if item == kind.value_type else pa.list_(item)
    return kind
