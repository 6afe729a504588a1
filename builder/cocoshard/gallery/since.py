"""What `preview --since` shows: the images that were added or changed after a version."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from cocoshard.base.options import Curation
from cocoshard.base.packed import Indices
from cocoshard.base.problems import image_of
from cocoshard.base.progress import progress
from cocoshard.base.values import Record
from cocoshard.dataset.changes import Changes
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.gallery.census import census_columns
from cocoshard.gallery.contents import BuiltContents, Candidate, Shown
from cocoshard.rows.arrays import OBJECT_LISTS, indices, rows_of
from cocoshard.rows.labels import extend_labels

# What two changes of one kind may differ in: counts, plurals, classes and values.
_PARTICULARS = re.compile(r"[\d,]+|s\b|[(:].*")


class ChangedContents(BuiltContents):
    """Some rows of a dataset, each beside the annotations that an earlier version had for it.

    No picture of the earlier version is read, so one that was erased since cannot be shown.
    """

    def __init__(
        self,
        old: Dataset,
        new: Dataset,
        changes: Changes,
        details: Mapping[int, Sequence[str]],
        curation: Sequence[Curation],
        limit: int,
    ) -> None:
        """`details` says what changed in each row that may be shown. An added one has none."""
        super().__init__(new)
        self._old, self._new, self._details, self.curation = old, new, details, curation
        self._earlier: dict[int, int] = dict(changes.changed[:, ::-1].tolist())
        self.legend = replace(
            self.legend, names=extend_labels(self.legend.names, old.manifest.class_names)
        )
        columns = list(dict.fromkeys([*self._columns, *census_columns(new.schema())]))
        splits, stored = new.row_index["split"].to_pylist(), StoredRows.of(new)
        with progress("Reading", len(details)) as advance:
            for split, own in groupby(sorted(details), splits.__getitem__):
                rows = indices(own)
                for batch in stored.take(rows).batches(columns):
                    positions, rows = rows[: len(batch)], rows[len(batch) :]
                    self._count(split, pa.table(batch), positions)
                    advance(len(batch))
        self.rows = {split: count for split in new.splits() if (count := self.scanned[split])}
        self._keep_own_problems()
        self._choose(limit)

    def _count(self, split: str, table: pa.Table, positions: Indices) -> None:
        self._scan(split, table, positions.tolist())
        is_changed = np.array([position in self._earlier for position in positions.tolist()])
        for change, own in (("changed", is_changed), ("added", ~is_changed)):
            self.census.add(split, table.filter(own), positions[own].tolist(), change)

    def _keep_own_problems(self) -> None:
        """Keep the problems of these rows, and the new ones that are about no row."""
        theirs = {problem for own in self._problems_by_image().values() for problem in own}
        known = {replace(problem, source=None) for problem, _ in self._old.problems()}
        self.problems = [
            problem
            for problem in self.problems
            if problem in theirs
            or not (image_of(problem) or replace(problem, source=None) in known)
        ]

    def _kind_of(self, candidate: Candidate) -> Hashable:
        """Tell kinds of change apart, so that one made to every image crowds out no other."""
        details = self._details[candidate.position]
        return candidate.split, *(_PARTICULARS.sub("", text) for text in details)

    def shown(self) -> Iterator[Shown]:
        positions = [candidate.position for candidate in self.chosen]
        earlier = dict(self._earlier_rows([own for own in positions if own in self._earlier]))
        batches = StoredRows.of(self._new).take(indices(positions)).batches()
        for own, row in zip(self.chosen, (r for b in batches for r in rows_of(b)), strict=True):
            yield Shown(own.split, row, self._details[own.position], earlier.get(own.position))

    def _earlier_rows(self, positions: list[int]) -> Iterator[tuple[int, Record]]:
        """Yield these rows as they were, without their pictures and with the legend's indices."""
        manifest, positions = self._old.manifest, sorted(positions, key=self._earlier.__getitem__)
        places = {name: label for label, name in enumerate(self.legend.names)}
        labels = [places[name] for name in manifest.class_names]
        stored = StoredRows.of(self._old).take(indices(map(self._earlier.__getitem__, positions)))
        batches = stored.batches([name for name in manifest.features if name != "image"])
        for position, row in zip(positions, (r for b in batches for r in rows_of(b)), strict=True):
            for lists in (row[name] for name in OBJECT_LISTS if name in row):
                lists["category"] = [labels[label] for label in lists["category"]]
            yield position, row | {"image": None}
