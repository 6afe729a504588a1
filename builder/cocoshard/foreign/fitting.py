"""The feature that a stored column should have, given its type and what is known of it."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from cocoshard.foreign.features import (
    IMAGE,
    Feature,
    Leaf,
    ListOf,
    Place,
    Struct,
    is_rich,
    leaves,
    plain_leaf,
)
from cocoshard.foreign.kinds import is_file, is_list

# `datasets` 3.6 cannot load views.
_WITHOUT_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}


@dataclass
class Evidence:
    """What reading the values has shown."""

    images: set[Place] = field(default_factory=set)
    # Where values, stored with this type id, cannot become what they were hinted to be.
    misfits: set[tuple[Place, int]] = field(default_factory=set)


def fit(kind: pa.DataType, hint: Feature | None, place: Place, evidence: Evidence) -> Feature:
    """A hint stands even against the type, since a column of nulls may be stored as anything."""
    if (place, kind.id) in evidence.misfits:
        hint = replace(hint, length=-1) if isinstance(hint, ListOf) and is_list(kind) else None
    elif place in evidence.images and is_file(kind) and not (hint and is_rich(hint)):
        return IMAGE
    if pa.types.is_struct(kind) and (hint is None or isinstance(hint, Struct)):
        return _fit_struct(kind, hint or Struct({}), place, evidence)
    if is_list(kind) and (hint is None or isinstance(hint, ListOf)):
        return _fit_list(kind, hint, place, evidence)
    if isinstance(hint, Leaf) and hint.type is None:
        return replace(hint, type=kind)
    if hint and all(leaf.type is not None for _, leaf in leaves(hint)):
        return hint
    if pa.types.is_dictionary(kind):
        if len(place) == 1:  # Such as a pandas category, which `datasets` decodes by itself.
            return Leaf(None, str(kind), kind)
        kind = kind.value_type
    return plain_leaf(_WITHOUT_VIEWS.get(kind, kind))


def _fit_struct(kind: pa.DataType, hint: Struct, place: Place, evidence: Evidence) -> Struct:
    stored = {member.name: member.type for member in kind}
    members = {
        name: fit(stored[name], hint.members.get(name), (*place, name), evidence)
        for name in dict.fromkeys([*hint.members, *stored])
        if name in stored
    }
    return Struct(members, hint.is_sequence)


def _fit_list(kind: pa.DataType, hint: ListOf | None, place: Place, evidence: Evidence) -> ListOf:
    item = fit(kind.value_type, hint.item if hint else None, (*place, None), evidence)
    shape = hint or ListOf(item, getattr(kind, "list_size", -1), pa.types.is_large_list(kind))
    # `datasets` 3.6 has no spelling for a fixed number of structs.
    return replace(shape, item=item, length=-1 if isinstance(item, Struct) else shape.length)
