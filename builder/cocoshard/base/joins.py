"""What sets, dicts and counters do for Python's objects, for columns of a million values."""

from collections import Counter
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices, Mask

Column: TypeAlias = pa.Array | pa.ChunkedArray


def is_in(values: Column, *sets: Column) -> Mask:
    """Which of the values stand in any of the sets. A null stands in none."""
    found = np.zeros(len(values), np.bool_)
    for own in filter(len, sets if len(values) else ()):
        # Only what is searched gets a hash table, which takes 100 bytes for each value.
        if len(own) > 4 * len(values):
            own = own.filter(pc.is_in(own, values))
        found |= np.asarray(pc.is_in(values, own, skip_nulls=True))
    return found


def positions_in(values: Column, among: Column) -> Indices:
    """Where each value first stands among others, or -1, which is also what a null gets."""
    found = pc.index_in(values, among, skip_nulls=True).fill_null(-1)
    return np.asarray(found).astype(np.int64)


def paired(ours: pa.Table, theirs: pa.Table) -> Indices:
    """The positions of equal rows, in the order of ours. The n-th of a kind meets the n-th."""
    kinds = np.zeros(len(ours) + len(theirs), np.int64)
    for column in pa.concat_tables([ours, theirs]).columns:
        codes = column.combine_chunks().dictionary_encode("encode").indices.to_numpy()
        kinds = np.unique(kinds * len(kinds) + codes, return_inverse=True)[1]
    left, right = (own * len(kinds) + turns(own) for own in np.split(kinds, [len(ours)]))
    pairs = np.stack(np.intersect1d(left, right, assume_unique=True, return_indices=True)[1:], 1)
    return pairs[np.argsort(pairs[:, 0])]


def turns(keys: npt.NDArray[Any]) -> Indices:
    """For each key, how many equal ones come before it."""
    order, found = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    found[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return found


def shared_texts(column: Column) -> list[Any]:
    """A column of a few distinct texts as a list, in which equal ones are one object."""
    distinct = column.unique()
    texts = np.array([*distinct.to_pylist()], object)
    return list(texts[np.asarray(pc.index_in(column, distinct))])


def tally(column: Column) -> Counter[Any]:
    """How often each value stands in a column."""
    values, counts = (own.to_pylist() for own in column.value_counts().flatten())
    return Counter(dict(zip(values, counts, strict=True)))
