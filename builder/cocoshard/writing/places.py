"""The images that a dataset has or is to get, and the sources whose rows go to them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from cocoshard.base.packed import Indices, Mask
from cocoshard.dataset.groups import Splits, as_splits
from cocoshard.dataset.row_index import HASH, claimed_beyond, claimed_by
from cocoshard.rows.arrays import indices
from cocoshard.rules.prepare import Prepared
from cocoshard.sources.source import Images, ListedSource, Rows


@dataclass(eq=False)
class Arrival:
    """A source that is being added, once it is read and curated."""

    name: str
    listed: ListedSource
    prepared: Prepared
    # Whether the source, or a column of it, gives its rows their splits.
    names_splits: bool
    # The rows that its curation left out.
    dropped: Rows
    to_split: str | None
    # Whether its rows are the dataset's own, come back.
    is_echo: bool
    # The sources that may have overridden it in format 2 with no record of that.
    overridden_by: frozenset[str]
    # For each of its rows, once they are matched: its place, and whether it has only a copy of the
    # stored picture, as an export gave out.
    places: Indices = field(default_factory=lambda: indices(()))
    are_copies: Mask = field(default_factory=lambda: np.zeros(0, np.bool_))
    # The hashes of those that its curation or the rules left out.
    dropped_hashes: pa.Array = field(default_factory=lambda: pa.array([], HASH))
    # Whether what it said before of images that it does not list stays, as it has no pictures.
    keeps_unlisted: bool = False

    @property
    def images(self) -> Images:
        return self.prepared.source.images


class Places:
    """A *place* is one image's position: that of its row in the old index, or one after those."""

    def __init__(self, index: pa.Table, tables: Collection[str]) -> None:
        """`tables` are the sources that have only cells, and so no say in where an image goes."""
        self.index, self.tables = index, tables
        # The hash is that of its picture as it first came.
        self.images = index.select(["image_hash", "file_name", "source_split"])
        self.splits = as_splits(index["split"])
        self.has_moved = np.zeros(len(index), np.bool_)
        # How many arriving rows go to each.
        self.arrivals = np.zeros(len(index), np.int32)
        # The ids that some new ones had, before a damaged shard lost them.
        self.former_ids: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def new(self) -> Indices:
        return np.arange(len(self.index), len(self))

    def extend(self, images: pa.Table, splits: Splits) -> Indices:
        """Make a place for each of these."""
        self.images = pa.concat_tables([self.images, images])
        self.splits = np.append(self.splits, splits)
        self.has_moved, self.arrivals = self._padded(self.has_moved), self._padded(self.arrivals)
        return np.arange(len(self) - len(splits), len(self))

    def give(self, arrival: Arrival, places: Indices, are_copies: Mask) -> None:
        arrival.places, arrival.are_copies = places, are_copies
        self.arrivals[places] += 1

    def had(self, name: str) -> Mask:
        """Which of them this source had before."""
        return self._padded(claimed_by(self.index, [name]))

    def had_others(self, names: Collection[str]) -> Mask:
        """Which of them a source had before that is none of these, and no table."""
        return self._padded(claimed_beyond(self.index, [*names, *self.tables]))

    def name(self, place: int) -> str:
        return str(self.images["file_name"][int(place)].as_py())

    def _padded(self, values: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return np.pad(values, (0, len(self) - len(values)))
