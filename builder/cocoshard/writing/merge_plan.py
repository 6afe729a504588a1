"""Which shards an `add` must write.

New images get new shards, so that no old one is read, until small shards pile up and are joined.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from cocoshard.base import VERSION
from cocoshard.base.packed import Indices, taken
from cocoshard.base.problems import Problems
from cocoshard.base.split_names import split_order
from cocoshard.base.values import Record, digest
from cocoshard.dataset.features import features_of
from cocoshard.dataset.manifest import Shard
from cocoshard.dataset.row_index import FILE_KEYS, PICTURE_COLUMNS, Indexing, claimed_by
from cocoshard.dataset.sources import covered_in
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.dataset.upgrading import has_inline_claims
from cocoshard.rows.claims import Traits
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rules.prepare import SplitRows
from cocoshard.writing.cutting import cut_split, is_small, row_weights, shard_limit
from cocoshard.writing.ids import IdCounter
from cocoshard.writing.merging import Merge, Schemas, Slots
from cocoshard.writing.output import Output
from cocoshard.writing.places import Arrival, Places
from cocoshard.writing.shards import ShardPlan, ShardResult

# A split may have this many small shards in a row, beside those that it has just been given.
_MOST_SMALL = 4
# By source: the positions in a shard that its rows go to, in order, and those rows' own.
_Arriving = dict[str, tuple[Indices, Indices]]


@dataclass(eq=False)
class _Draft:
    """A shard of the next commit, before it is known whether it changes."""

    split: str
    label: str
    shard: Shard | None
    # Its images, of which those that have a row already come first.
    places: Indices
    # The old shards that it is made of, if they are several.
    parts: tuple[Shard, ...] = ()

    @property
    def shards(self) -> tuple[Shard, ...]:
        return (self.shard,) if self.shard else self.parts

    @property
    def size(self) -> int:
        return sum(shard.arrow_bytes for shard in self.shards)

    def joined(self, later: "_Draft") -> "_Draft":
        places = np.append(self.places, later.places)
        return _Draft(self.split, self.label, None, places, self.shards + later.shards)


class MergePlanner:
    """Finds the shards that matched rows go to, and plans each that changes."""

    def __init__(
        self,
        output: Output,
        old_shards: Sequence[Shard],
        places: Places,
        arrivals: Sequence[Arrival],
        schemas: Schemas,
        indexing: Indexing,
        ids: IdCounter,
        traits: Mapping[str, Traits],
    ) -> None:
        self._output, self._old_shards, self._places = output, old_shards, places
        self._arrivals = {arrival.name: arrival for arrival in arrivals}
        self._keeping = {arrival.name for arrival in arrivals if arrival.keeps_unlisted}
        self._schemas, self._indexing, self._ids = schemas, indexing, ids
        self._traits, self._image_ids = traits, ids.of_places(places, schemas.has_text_ids)
        self._features = features_of(schemas.merged, indexing.class_names)
        self._stored = StoredRows.of(output.old) if output.old else None
        # By a source and its key in a shard that is joined with others, its key in the new one.
        self.joined_keys: dict[tuple[str | None, str | None], str] = {}

    def plan(self, tables: Mapping[str, Record]) -> list[ShardPlan | ShardResult]:
        """The dataset's shards in order: a plan for each that changes."""
        new = list(self._new_drafts())
        drafts = [*self._joined(self._old_drafts(), {draft.split for draft in new}), *new]
        drafts.sort(key=lambda draft: split_order(draft.split))
        planned: list[ShardPlan | ShardResult] = []
        first = next((shard for shard in self._old_shards if shard.rows), None)
        needs_sheet = True
        for draft, arriving in zip(drafts, self._arriving(drafts), strict=True):
            is_first = needs_sheet and bool(len(draft.places))
            if item := self._plan(draft, arriving, is_first and draft.shard is not first):
                if is_first and isinstance(item, ShardPlan):
                    item = item.illustrating(tables)
                planned.append(item)
                needs_sheet &= not is_first
        return planned

    def _arriving(self, drafts: Sequence[_Draft]) -> Iterator[_Arriving]:
        """The rows that go to each draft."""
        order, found = np.argsort(np.concatenate([draft.places for draft in drafts])), {}
        for name, arrival in self._arrivals.items():
            rows = np.argsort(order[arrival.places])
            found[name] = order[arrival.places[rows]], rows
        for start, end in pairwise(np.cumsum([0, *(len(draft.places) for draft in drafts)])):
            spans = {name: slice(*own[0].searchsorted([start, end])) for name, own in found.items()}
            yield {
                name: (found[name][0][span] - start, found[name][1][span])
                for name, span in spans.items()
                if span.start < span.stop
            }

    def _old_drafts(self) -> Iterator[_Draft]:
        start = 0
        for shard in self._old_shards:
            staying = np.flatnonzero(~self._places.has_moved[start : start + shard.rows])
            yield _Draft(shard.split, shard.label, shard, start + staying)
            start += shard.rows

    def _joined(self, drafts: Iterable[_Draft], growing: set[str]) -> list[_Draft]:
        """Join small neighbours in the splits that grow. Like sizes join, so that few rows move."""
        limit = shard_limit(self._output.max_shard_size, self._indexing.class_names)
        done, small = list[_Draft](), list[_Draft]()
        for draft in drafts:
            if small and small[-1].split != draft.split:
                done, small = done + small, []
            small.append(draft)
            is_full = len(small) > _MOST_SMALL and is_small(draft.size, limit)
            while is_full:
                small[-2:] = [small[-2].joined(small[-1])]
                is_like = len(small) > 1 and small[-2].size <= small[-1].size
                is_full = is_like and is_small(small[-1].size, limit)
            if not (draft.split in growing and is_small(small[-1].size, limit)):
                done, small = done + small, []
        return done + small

    def _old_keys(self, draft: _Draft) -> dict[str, str]:
        """A key of what each source has given the shards that a draft starts from."""
        found = defaultdict(list)
        for name, key in (pair for shard in draft.shards for pair in shard.source_keys.items()):
            found[name].append(key)
        keys = {name: digest(own) if len(own) > 1 else own[0] for name, own in found.items()}
        self.joined_keys |= {(name, key): keys[name] for name in found for key in found[name]}
        return keys

    def _new_drafts(self) -> Iterator[_Draft]:
        places, weights = self._places, np.zeros(len(self._places), np.int64)
        for arrival in self._arrivals.values():
            np.maximum.at(weights, arrival.places, row_weights(arrival.images))
        unplaced = np.append(np.flatnonzero(places.has_moved), places.new)
        limit = shard_limit(self._output.max_shard_size, self._indexing.class_names)
        for split in sorted(set(splits := places.splits[unplaced]), key=split_order):
            own = unplaced[splits == split]
            labels = (s.label.partition("_")[0] for s in self._old_shards if s.split == split)
            cuts = cut_split(range(len(own)), weights[own], (), limit)
            for number, (_, start, end) in enumerate(cuts, 1 + max(map(int, labels), default=-1)):
                yield _Draft(split, f"{number:05d}", None, own[start:end])

    def _old_rows(self, draft: _Draft) -> tuple[Indices, pa.Table]:
        """The places that a draft has a row for already, and who speaks of those."""
        index = self._places.index
        old = draft.places[draft.places < len(index)]
        return old, index.select([SOURCE_NAME, "covered", "borrowed"]).take(old)

    def _plan(
        self, draft: _Draft, found: _Arriving, must_write: bool
    ) -> ShardPlan | ShardResult | None:
        shard, output = draft.shard, self._output
        old_keys = self._old_keys(draft)
        if not draft.shards:  # A row that moves takes a table's cells along.
            old_keys = dict.fromkeys(covered_in(self._old_rows(draft)[1]), "moved")
        staying = self._traits.keys() - (self._arrivals.keys() - self._keeping)
        keys = {name: key for name, key in old_keys.items() if name in staying}
        arriving: dict[str | None, SplitRows] = {}
        slots = {}
        for name, (positions, own) in found.items():
            arrival = self._arrivals[name]
            rows = arrival.prepared.rows(draft.split, own)
            apart = rows.taken()
            keys[name] = digest([apart.key(), self._traits[name].key()])
            if keys[name] != old_keys.get(name):
                firsts = self._ids.reserve(arrival, apart.source_rows.object_counts())
                keeps_ids, copies = self._ids.keeps_object_ids(arrival), arrival.are_copies[own]
                slots[name] = Slots(
                    positions, firsts, keeps_ids, copies, arrival.is_echo, arrival.overridden_by
                )
                arriving[name] = rows
        if not any(self._traits[name].has_pictures for name in keys):
            return None
        if shard and keys == old_keys and not must_write and self._is_up_to_date(draft, shard):
            return ShardResult(shard, Problems())
        merge = self._merge(draft, slots, keys)
        inputs = [(n, s.places.tolist(), s.first_object_ids.tolist()) for n, s in slots.items()]
        old, order = merge.old and merge.old.identity(), list(self._schemas.own)
        return ShardPlan(
            split=draft.split,
            label=draft.label,
            first_id=shard.first_id if shard else merge.image_ids[0],
            key=digest([VERSION, self._features, keys, order, old, inputs, list(merge.image_ids)]),
            arriving=arriving,
            merge=merge,
            source_keys=keys,
            features=self._features,
            indexing=self._indexing,
            formats=output.formats,
            generation=output.transaction.generation,
        ).in_place_of(shard, output.transaction)

    def _is_up_to_date(self, draft: _Draft, shard: Shard) -> bool:
        output = self._output
        if has_inline_claims(self._old_rows(draft)[1]):
            return False
        is_alike = bool(output.old and output.old.manifest.features == self._features)
        return not shard.rows or (is_alike and output.transaction.has_shard(shard, output.formats))

    def _merge(self, draft: _Draft, slots: Mapping[str, Slots], keys: Mapping[str, str]) -> Merge:
        old_keys = self._old_keys(draft)
        replaced = (slots.keys() - self._keeping) | (old_keys.keys() - keys.keys())
        old, claims = self._old_rows(draft)
        touched = [
            np.flatnonzero(claimed_by(claims, replaced)),
            *(s.places for s in slots.values()),
        ]
        return Merge(
            self._schemas,
            self._stored.take(old) if self._stored and len(old) else None,
            np.concatenate(touched),
            taken(self._places.index.select([*FILE_KEYS, *PICTURE_COLUMNS]), old),
            slots,
            self._traits,
            self._indexing.class_names,
            frozenset(replaced),
            self._image_ids.take(draft.places),
        )
