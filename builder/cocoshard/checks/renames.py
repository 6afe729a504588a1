"""An earlier version under today's names for its classes, so that a rename changes no image."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from cocoshard.base.packed import Indices
from cocoshard.base.values import Record
from cocoshard.checks.image_changes import paired_rows
from cocoshard.dataset.changes import compare
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_hashes import Hashes, of_annotations
from cocoshard.rows.arrays import OBJECT_LISTS, each_object
from cocoshard.rows.labels import declared_categories, name_of
from cocoshard.rows.pairing import Outline, pair_objects

# Fewer objects than this may well have been relabelled one by one, and hide no other change.
_LEAST_OBJECTS = 3
# It takes these to pair objects, also on a picture that was shrunk.
_MEMBERS = ("id", "category", "bbox", "area", "extra")
_COLUMNS = ["width", "height", *(f"{name}.{own}" for name in OBJECT_LISTS for own in _MEMBERS)]


@dataclass(frozen=True)
class _Renamed(Dataset):
    index: pa.Table

    @cached_property
    def stored_index(self) -> pa.Table:
        return self.index


def with_new_names(old: Dataset, new: Dataset) -> tuple[Dataset, dict[str, str]]:
    """Return `old` with the names that its classes have in `new`, and those that differ."""
    index, features = old.row_index, copy.deepcopy(old.manifest.features)
    pairs = compare(index, new.row_index, features, new.manifest.features).changed
    names = former = old.manifest.class_names
    for rule in new.manifest.rules or ():
        if rule not in (old.manifest.rules or ()):
            names = [dict(rule.curation.rename).get(name, name) for name in names]
    seen = _renamed_in_sources(old, names, new, pairs)
    names = [seen.get(name, name) for name in names]
    renames = {a: b for a, b in zip(former, names, strict=True) if a != b}
    if not renames:
        return old, {}
    for column in filter(features.__contains__, OBJECT_LISTS):
        features[column]["feature"]["category"]["names"] = names
    # After a swap, a row that seems unchanged may be the one that was relabelled.
    columns, hashes = [name for name in features if name != "image"], list[Hashes]()
    for shard in old.manifest.shards:
        if any(former[label] in renames for label in shard.classes):
            hashes += (of_annotations(batch, names) for batch in old.batches(shard, columns))
        else:
            hashes.append(old.index_of(shard)["annotations_hash"].to_numpy())
    place = index.schema.get_field_index("annotations_hash")
    index = index.set_column(place, index.schema[place], pa.array(np.concatenate(hashes)))
    return _Renamed(old.store, replace(old.manifest, features=features), index), renames


def _renamed_in_sources(
    old: Dataset, names: list[str], new: Dataset, pairs: Indices
) -> dict[str, str]:
    """Return the heir of each class that no source has any more, where its objects show one."""
    now, tables = new.manifest.class_names, new.tables().values()
    present = {name_of(*pair) for table in tables for pair in declared_categories(table)}
    present.update(now[label] for shard in new.manifest.shards for label in shard.classes)
    if not (gone := {names[n] for shard in old.manifest.shards for n in shard.classes} - present):
        return {}
    renamed = dict(zip(old.manifest.class_names, names, strict=True))
    fates = defaultdict[str, Counter[str]](Counter)
    for earlier, later, _ in paired_rows(old, new, pairs, _COLUMNS):
        before, after = _outlines(earlier, renamed), _outlines(later, {})
        for place, former in pair_objects(before, after).items():
            fates[str(before[former].label)][str(after[place].label)] += 1
    return {name: heir for name in gone if (heir := _heir(fates[name], names))}


def _heir(fates: Mapping[str, int], known: list[str]) -> str | None:
    """Return the one new class that a class's objects have, or else the only class."""
    heirs = [name for name in fates if name not in known] or list(fates)
    return heirs[0] if len(heirs) == 1 and fates[heirs[0]] >= _LEAST_OBJECTS else None


def _outlines(row: Record, renamed: Mapping[str, str]) -> list[Outline]:
    cells = (cell for column in OBJECT_LISTS for cell in each_object(row.get(column, {})))
    return [Outline(renamed.get(c["category"], c["category"]), c["bbox"]) for c in cells]
