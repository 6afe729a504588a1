"""An earlier version under today's names for its classes, so that a rename changes no image."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from cocoshard.base.packed import Indices
from cocoshard.dataset.changes import compare
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_hashes import Hashes, of_annotations
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.rows.arrays import OBJECT_LISTS, rows_of
from cocoshard.rows.labels import declared_categories, name_of
from cocoshard.rows.pairing import Outline, pair_objects

# Fewer objects than this may well have been relabelled one by one, and hide no other change.
_LEAST_OBJECTS = 3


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
    before = dict(_outlines(old, pairs[:, 0], names))
    earlier, fates = dict(pairs[:, ::-1].tolist()), defaultdict[str, Counter[str]](Counter)
    for row, objects in _outlines(new, pairs[:, 1], now):
        for place, former in pair_objects(before[earlier[row]], objects).items():
            fates[str(before[earlier[row]][former].label)][str(objects[place].label)] += 1
    return {name: heir for name in gone if (heir := _heir(fates[name], names))}


def _heir(fates: Mapping[str, int], known: list[str]) -> str | None:
    """Return the one new class that a class's objects have, or else the only class."""
    heirs = [name for name in fates if name not in known] or list(fates)
    return heirs[0] if len(heirs) == 1 and fates[heirs[0]] >= _LEAST_OBJECTS else None


def _outlines(
    dataset: Dataset, rows: Indices, names: list[str]
) -> Iterator[tuple[int, list[Outline]]]:
    lists = [name for name in OBJECT_LISTS if name in dataset.manifest.features]
    columns = [f"{name}.{member}" for name in lists for member in ("category", "bbox")]
    batches = StoredRows.of(dataset).take(rows := np.sort(rows)).batches(columns)
    for position, row in zip(rows.tolist(), (r for b in batches for r in rows_of(b)), strict=True):
        found = (zip(row[name]["category"], row[name]["bbox"], strict=True) for name in lists)
        yield position, [Outline(names[label], box) for own in found for label, box in own]
