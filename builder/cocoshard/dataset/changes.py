"""What changed between two commits, by their row indexes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.errors import DatasetError, StorageError
from cocoshard.base.joins import turns
from cocoshard.base.packed import Indices, unload
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record
from cocoshard.dataset.features import class_names_of, flat_features
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_hashes import Hashes, mixed, of_bytes, of_values
from cocoshard.dataset.row_index import SCHEMA
from cocoshard.dataset.stored_rows import StoredRows

_ROWS_AT_ONCE = 1 << 17
_CONTENT = ("annotations_hash", "cells_hash")
# Rows are paired by each of these in turn, so that each copy of an image finds its own.
_PAIRINGS = (
    ("image_hash", "split", "file_name", *_CONTENT),
    ("image_hash", "split", *_CONTENT),
    ("image_hash", "split", "file_name"),
    ("image_hash", *_CONTENT),
    ("image_hash", "file_name"),
    ("image_hash",),
    # Exports reuse ids and names, so only with its annotations is this an image that was edited.
    ("image_id", "file_name", "annotations_hash"),
)


@dataclass(frozen=True)
class Changes:
    """The rows, classes and columns in which two commits differ."""

    # Positions in the new index, and in the old.
    added: Indices
    removed: Indices
    # Pairs of an old position and a new one.
    changed: Indices
    moved: Indices
    classes_added: tuple[str, ...]
    classes_removed: tuple[str, ...]
    columns_added: tuple[str, ...]
    columns_removed: tuple[str, ...]
    # Whether the rows are known to differ at all.
    rows_differ: bool = False
    # Those of the images that came or went, and of the changed ones those whose ids did.
    objects_added: int = 0
    objects_removed: int = 0
    # The classes that have another index.
    classes_moved: tuple[str, ...] = ()
    # Further phrases for the summary.
    remarks: tuple[str, ...] = ()

    def counts(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in ("added", "removed", "changed", "moved")}

    def fields(self) -> dict[str, Any]:
        """The changes as keyword arguments of a command's result."""
        names = (
            f"{kind}_{verb}"
            for kind in ("objects", "classes", "columns")
            for verb in ("added", "removed")
        )
        own = {name: getattr(self, name) for name in names}
        return {"changes": self.counts(), **own, "summary": self.summary()}

    def summary(self) -> str:
        _, removed, changed, moved = (f"{n:,}" if n else "none" for n in self.counts().values())
        first = counted(len(self.added), "image") if len(self.added) else "no images"
        parts = [f"{first} added, {changed} changed, {removed} removed"]
        if len(self.moved):
            parts[0] += f", {moved} moved to another split"
        if self.objects_added or self.objects_removed:
            added = counted(self.objects_added, "object") if self.objects_added else "no objects"
            gone = f"{self.objects_removed:,}" if self.objects_removed else "none"
            parts.append(f"{added} added, {gone} removed")
        for one, several, names in (
            ("new class", "new classes", self.classes_added),
            ("class removed", "classes removed", self.classes_removed),
            ("class with another index", "classes with other indices", self.classes_moved),
            ("new column", "new columns", self.columns_added),
            ("column removed", "columns removed", self.columns_removed),
        ):
            if names:
                texts = (n if n.isprintable() and len(n) < 60 else shown(n) for n in names)
                parts.append(f"{several if len(names) > 1 else one}: {listed(texts)}")
        if self.rows_differ and len(parts) == 1 and not any(self.counts().values()):
            parts.append("only ids, names, the order, or what `extra` holds may differ")
        return "; ".join([*parts, *self.remarks])


def differences(old: Dataset | None, new: Dataset, index: pa.Table | None = None) -> Changes:
    """How two commits differ. `index` is the new one's row index, if that is not stored yet."""
    index = new.row_index if index is None else index
    objects = sum(shard.objects for shard in new.manifest.shards)
    if old is None:
        changes = compare(SCHEMA.empty_table(), index, None, new.manifest.features)
        return replace(changes, objects_added=objects)
    changes = compare(old.row_index, index, old.manifest.features, new.manifest.features)
    growth = objects - sum(shard.objects for shard in old.manifest.shards)
    removed = max(0, -growth)
    with suppress(DatasetError, StorageError):  # A damaged shard leaves only the totals.
        removed = max(removed, _objects_removed(old, new, changes))
    places = {name: place for place, name in enumerate(new.manifest.class_names)}
    names = enumerate(old.manifest.class_names)
    return replace(
        changes,
        rows_differ=old.manifest.content != new.manifest.content,
        objects_added=growth + removed,
        objects_removed=removed,
        classes_moved=tuple(name for place, name in names if places.get(name, place) != place),
    )


def _objects_removed(old: Dataset, new: Dataset, changes: Changes) -> int:
    had, has = StoredRows.of(old), StoredRows.of(new)

    def objects(stored: StoredRows, rows: Indices) -> Hashes:
        """A key for each object of these rows, from its id and its row's place among them."""
        order, start, keys = np.argsort(rows), 0, [np.empty(0, np.uint64)]
        for batch in stored.take(rows[order]).batches(["objects.id"]):
            ids, places = batch["objects"].field("id"), order[start : start + len(batch)]
            owners = np.repeat(places, np.diff(ids.offsets.to_numpy())).astype(np.uint64)
            keys.append(mixed(of_values(ids.flatten()) + mixed(owners)))
            start += len(batch)
        return _numbered(np.concatenate(keys))

    pairs, removed = changes.changed, 0
    for start in range(0, len(pairs), _ROWS_AT_ONCE):
        before, after = pairs[start : start + _ROWS_AT_ONCE].T
        removed += int(np.isin(objects(had, before), objects(has, after), True, True).sum())
    batches = had.take(changes.removed).batches(["objects.id"])
    return removed + sum(len(batch["objects"].field("id").flatten()) for batch in batches)


def compare(
    old: pa.Table, new: pa.Table, old_features: Record | None, new_features: Record
) -> Changes:
    """Compare two row indexes. A first commit has no old features, and no class of it is new."""
    removed, added = np.arange(len(old)), np.arange(len(new))
    found = [np.empty((0, 2), np.int64)]
    for names in _PAIRINGS:
        if not (len(removed) and len(added)):
            break
        keys = _numbered(_keys(old, names, removed)), _numbered(_keys(new, names, added))
        _, in_old, in_new = np.intersect1d(*keys, assume_unique=True, return_indices=True)
        if names is not _PAIRINGS[0]:  # The first pairing leaves nothing to differ.
            found.append(np.stack([removed[in_old], added[in_new]], 1))
        removed, added = np.delete(removed, in_old), np.delete(added, in_new)
    pairs = np.concatenate(found)
    pairs = pairs[np.argsort(pairs[:, 1])]

    def differing(*names: str) -> Indices:
        before, after = _keys(old, names, pairs[:, 0]), _keys(new, names, pairs[:, 1])
        return pairs[np.flatnonzero(before != after)]

    old_features = old_features or new_features
    old_classes, new_classes = class_names_of(old_features), class_names_of(new_features)
    old_columns, new_columns = flat_features(old_features), flat_features(new_features)
    return Changes(
        added=added,
        removed=removed,
        changed=differing("image_hash", *_CONTENT),
        moved=differing("split"),
        classes_added=_only_in(new_classes, old_classes),
        classes_removed=_only_in(old_classes, new_classes),
        columns_added=_only_in(new_columns, old_columns),
        columns_removed=_only_in(old_columns, new_columns),
    )


def _only_in(names: Iterable[str], others: Iterable[str]) -> tuple[str, ...]:
    known = set(others)
    return tuple(name for name in names if name not in known)


def _keys(index: pa.Table, names: Sequence[str], rows: Indices) -> Hashes:
    """A hash of these columns for each of these rows."""
    keys = np.zeros(len(rows), np.uint64)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        for name in names:
            column = index[name].take(rows[part]).combine_chunks()
            own = column.to_numpy() if name in _CONTENT else of_bytes(column.cast("binary"))
            keys[part] = mixed(keys[part] + own + np.uint64(1))
        unload()
    return keys


def _numbered(keys: Hashes) -> Hashes:
    """Make equal keys distinct, so that the n-th on one side meets the n-th on the other."""
    return keys + turns(keys).astype(np.uint64)
