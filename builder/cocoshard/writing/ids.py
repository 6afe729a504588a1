"""The ids of the images and objects that join a dataset."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.packed import Indices, Integers, Texts, spilled_column
from cocoshard.base.values import is_int_text
from cocoshard.base.workers import map_ahead
from cocoshard.dataset.manifest import NextIds, Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.rows.arrays import indices
from cocoshard.sources.pictureless import Pictureless
from cocoshard.writing.places import Arrival, Places

# New ids start where this many are free. Ids that are hashes, and COCO's crowds, lie far above.
_ROOM = 2**32


class IdCounter:
    """Gives out ids that nothing in the dataset has or ever had.

    The first source of a new dataset keeps its own, where they differ.
    """

    def __init__(self, old: Dataset | None, arrivals: Sequence[Arrival]) -> None:
        self._keeps_images = self._keeps_objects = None
        self._has_shared_ids = False
        if old:
            self.next = old.manifest.next_ids or ids_after(old)
            return
        first = next(a for a in arrivals if not isinstance(a.listed, Pictureless))
        source, images, objects = first.prepared.source, indices(()), indices(())
        if len(np.unique(source.images.ids.ranks())) == len(source.rows):
            self._keeps_images, images = first, np.sort(_numbers(source.images.ids))
        if source.object_ids is not None:
            self._keeps_objects, objects = first, source.object_ids
            self._has_shared_ids = bool((objects[1:] == objects[:-1]).any())
        self.next = NextIds(_first_free(images), _first_free(objects))

    def of_places(self, places: Places, as_text: bool) -> Integers | Texts:
        """The id of each place, for which the new ones get theirs."""
        kind = pa.large_binary() if as_text else pa.int64()

        def typed(ids: pa.Array) -> pa.Array:
            return (ids.cast(pa.large_string()) if as_text and ids.type != kind else ids).cast(kind)

        parts = [(np.arange(len(places.index)), places.index["image_id"].combine_chunks())]
        parts.append((indices(places.former_ids), pa.array(places.former_ids.values(), "string")))
        if first := self._keeps_images:
            ids = first.images.ids
            parts.append(
                (first.places, ids.array if isinstance(ids, Texts) else pa.array(ids.values))
            )
        rest = np.setdiff1d(places.new, np.concatenate([own for own, _ in parts[1:]]))
        parts.append((rest, pa.array(self.next.image + np.arange(len(rest)))))
        self.next = NextIds(self.next.image + len(rest), self.next.object)
        order = np.argsort(np.concatenate([own for own, _ in parts]))
        every = spilled_column(pa.concat_arrays([typed(ids) for _, ids in parts]).take(order))
        return Texts(every) if as_text else Integers(every.to_numpy())

    def keeps_object_ids(self, arrival: Arrival) -> bool:
        return arrival is self._keeps_objects

    def reserve(self, arrival: Arrival, counts: Indices) -> Indices:
        """The first of a run of object ids for each of its rows."""
        if self.keeps_object_ids(arrival) and not self._has_shared_ids:
            counts = np.zeros_like(counts)
        firsts = self.next.object + np.cumsum(counts) - counts
        self.next = NextIds(self.next.image, self.next.object + int(counts.sum()))
        return firsts


def ids_after(dataset: Dataset) -> NextIds:
    """Where new ids start in a dataset that does not say."""

    def object_ids(shard: Shard) -> list[Indices]:
        return list(_numbers_in(dataset.batches(shard, ["objects.id"])))

    shards = [shard for shard in dataset.manifest.shards if shard.rows]
    found = [ids for part in map_ahead(object_ids, shards, dataset.store.threads) for ids in part]
    images = _numbers(Texts.of_arrow(dataset.row_index["image_id"].combine_chunks()))
    return NextIds(_first_free(np.sort(images)), _first_free(np.sort(np.concatenate(found))))


def _numbers_in(batches: Iterable[pa.RecordBatch]) -> Iterator[Indices]:
    for batch in batches:
        ids = batch["objects"].field("id").flatten()
        yield ids.to_numpy().copy() if ids.type == pa.int64() else _numbers(ids.to_pylist())


def _numbers(ids: Iterable[Any]) -> Indices:
    return indices(int(own) for own in ids if type(own) is int or is_int_text(own))


def _first_free(ids: Indices) -> int:
    """The start of the first long run of numbers that are not among these sorted ids."""
    used = ids[np.searchsorted(ids, 1) :]
    if not len(used) or used[0] > _ROOM:
        return 1
    gaps = np.flatnonzero(np.diff(used) > _ROOM)
    return int(used[gaps[0] if len(gaps) else -1]) + 1
