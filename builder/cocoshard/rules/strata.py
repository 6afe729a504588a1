"""`--stratify`: dealing groups of images so that each class is spread as the ratios ask."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.packed import Indices, Spool
from cocoshard.base.problems import ignore_problem
from cocoshard.base.progress import progress
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_hashes import mixed
from cocoshard.rows.arrays import OBJECT_LISTS, indices, object_lists
from cocoshard.rules.editing import Editor, curate, subsets_of
from cocoshard.sources.source import Source

Matrix: TypeAlias = npt.NDArray[np.float64]

# Close enough, as a share of all rows. Stopping here leaves the seed its say.
TOLERANCE = 0.005
# Every image is in the stratum `_ANY`. One without objects is also in `_BACKGROUND`, and any other
# in that of each of its classes.
_ANY, _BACKGROUND, _FIRST_CLASS = range(3)
_LOT = 1 << 16
# What a class that a split lacks weighs, beside the squared errors, for each share of that split.
_LACK = 1e4
# To give it a class, a split may miss its size by this share of the dataset, by two images, or by
# half of a mean group.
_SLACK = 0.01
# A small dataset is dealt several times, since a few groups easily stick in a poor division.
_MOST_TRIES, _GROUPS_TRIED = 16, 3000
_MOST_ROUNDS = 20
# After so many rounds, sizes that are within the slack will do.
_PATIENCE = 5


@dataclass
class Holdings:
    """How many images of each stratum each split has, beginning with those of a dataset."""

    dataset: Dataset | None = None

    @cached_property
    def counts(self) -> dict[str, Counter[int]]:
        counts = defaultdict[str, Counter[int]](Counter)
        if not (dataset := self.dataset):
            return counts
        columns = [f"{n}.category" for n in OBJECT_LISTS if n in dataset.manifest.features]
        for shard in (shard for shard in dataset.manifest.shards if shard.rows):
            with suppress(DatasetError, MissingFileError):  # Whoever needs its rows reports it.
                for batch in dataset.batches(shard, columns):
                    counts[shard.split].update(_strata_in(batch)[1].tolist())
        return counts


@dataclass(frozen=True)
class Strata:
    """The classes of a source's rows, as the `editor` leaves them."""

    source: Source
    editor: Editor
    held: Holdings

    def hold(self, rows: Indices, split: str) -> None:
        """Count some rows that have their split already."""
        for _, strata in self._read(rows):
            self.held.counts[split].update(strata.tolist())

    def deal(
        self, rows: Indices, groups: Indices, ratios: Mapping[str, float], room: Sequence[float]
    ) -> Indices:
        """Give the number of a split for each group of these rows, and count them as held.

        The groups are numbered in the seed's order. `room` has the images that each split needs.
        """
        spool, width = Spool(np.int64), _FIRST_CLASS + len(self.editor.class_names)
        for positions, strata in self._read(rows):
            spool.add((groups[positions] * width + strata)[strata != _ANY])
        spool.add(groups * width + _ANY)  # Also for a row that cannot be read.
        table = _Table(spool.finish(), width)
        before = np.array([[self.held.counts[s][n] for n in range(width)] for s in ratios])
        shares, fresh = np.array([*ratios.values()])[:, None], table.totals
        # A class makes up for its past only as far as that was more lopsided than the sizes were.
        sizes = before[:, [_ANY]] / max(1, before[:, _ANY].sum())
        needs = shares * fresh + sizes * before.sum(0) - before
        needs[:, _ANY] = room
        slack = max(2, _SLACK * (before[:, _ANY].sum() + len(rows)), len(rows) / table.count / 2)
        scales = shares * (fresh + before.sum(0)).clip(1)
        scales[:, _ANY] = shares[:, 0] * len(rows)
        lacks = _LACK * shares * (before == 0) * (fresh > 0)
        lacks[:, _BACKGROUND] = 0
        tries = range(min(_MOST_TRIES, 1 + _GROUPS_TRIED // table.count))
        deals = (_dealt(table, table.order(n), needs, scales, lacks, slack) for n in tries)
        _, splits, counts = min(deals, key=lambda deal: deal[0])
        for split, own in zip(ratios, counts.tolist(), strict=True):
            self.held.counts[split].update(dict(enumerate(own)))
        return splits

    def _read(self, positions: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Yield places in `positions` beside their rows' strata."""
        source, curators = self.source, self.editor.curators
        # Only a least size of boxes makes the classes depend on the pictures.
        with_images = any(c.curation.min_box for c in curators) and (
            any(c.curation.max_side for c in curators[:-1])
            or (source.has_relative_boxes and not source.rows.is_stored)
        )
        if not with_images:
            steps = (
                msgspec.structs.replace(c.curation, max_side=None, scrub=False) for c in curators
            )
            curators = tuple(replace(c, curation=s) for c, s in zip(curators, steps, strict=True))
        with progress("Reading classes", len(positions)) as advance:
            for start in range(0, len(positions), _LOT):
                rows = source.rows.take(positions[start : start + _LOT])
                for own, batch in rows.read(ignore_problem, with_images):
                    subsets, names = subsets_of(rows.images, own), self.editor.class_names
                    found, strata = _strata_in(
                        curate(batch, subsets, curators, names, ignore_problem)
                    )
                    yield start + own[found], strata
                    advance(len(own))


def _strata_in(batch: pa.RecordBatch) -> tuple[Indices, Indices]:
    """Each row's position beside each of its strata."""
    keys = ((own.rows << 32) + own.labels() + _FIRST_CLASS for own in object_lists(batch))
    classes, rows = np.unique(np.concatenate([*keys])), np.arange(len(batch))
    bare = np.setdiff1d(rows, classes >> 32)
    pairs = np.concatenate([classes, (bare << 32) + _BACKGROUND, (rows << 32) + _ANY])
    return np.divmod(pairs, 1 << 32)


class _Table:
    """How many images each group has of each stratum, without the zeros."""

    def __init__(self, keys: Indices, width: int) -> None:
        """There is a key for each image and stratum: its group times `width`, plus the stratum."""
        keys, self._images = np.unique(keys, return_counts=True)
        self._strata = keys % width
        self._bounds = np.append(np.flatnonzero(self._strata == _ANY), len(keys))
        self.count, self.totals = len(self._bounds) - 1, np.zeros(width)
        np.add.at(self.totals, self._strata, self._images)

    def order(self, attempt: int) -> Indices:
        """The groups of rare classes first. Odd attempts mix them all, to find other divisions."""
        rarity = np.minimum.reduceat(np.bincount(self._strata)[self._strata], self._bounds[:-1])
        shuffled = mixed(np.arange(self.count, dtype=np.uint64) + np.uint64(attempt << 32))
        return np.lexsort((shuffled, rarity * (1 - attempt % 2)))

    def groups(self, order: Indices) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Yield each group's number, and its strata beside their numbers of images."""
        bounds, strata, images = self._bounds.data, self._strata.data, self._images.data
        for group in order.data:
            own = slice(bounds[group], bounds[group + 1])
            yield group, list(zip(strata[own], images[own], strict=True))


def _dealt(
    table: _Table, order: Indices, needs: Matrix, scales: Matrix, lacks: Matrix, slack: float
) -> tuple[tuple[float, float], Indices, Indices]:
    """Return a division's cost, the split of each group, and its images by split and stratum.

    The cost is the squared distance from the `needs` over the `scales`, and the `lacks` that stay.
    Each round gives each group the split where it costs least, and weighs the sizes twice as much
    as the round before, so that the moves which set those right are the ones that cost least.
    """
    splits = [-1] * table.count
    sides: list[Any] = np.stack([np.zeros(needs.shape), needs, 1 / scales, lacks], 1).tolist()
    is_close = False
    for turn in range(_MOST_ROUNDS):
        # Once the sizes are right, only the first groups, which are the rarest, have much to gain.
        for group, strata in table.groups(order[:_GROUPS_TRIED] if is_close else order):
            costs = []
            for split, (have, need, weight, lack) in enumerate(sides):
                cost = 0.0
                for n, images in strata:
                    if split == splits[group]:
                        have[n] -= images
                    cost += images * (images + 2 * (have[n] - need[n])) * weight[n]
                    if not have[n]:
                        cost -= lack[n]
                costs.append(cost)
            splits[group] = best = costs.index(min(costs))
            for n, images in strata:
                sides[best][0][n] += images
        miss = max(abs(have[_ANY] - need[_ANY]) for have, need, *_ in sides)
        close = slack if turn >= _PATIENCE else max(1, TOLERANCE * table.totals[_ANY])
        if (is_close := miss <= close) and turn > 1:
            break
        for _, _, weight, _ in sides:
            weight[_ANY] *= 2
    found = np.array(sides)[:, 0].astype(np.int64)
    errors = (found - needs) ** 2 / scales
    errors[:, _ANY] *= 2**_PATIENCE
    return (max(miss, slack), errors.sum() + lacks[found == 0].sum()), indices(splits), found
