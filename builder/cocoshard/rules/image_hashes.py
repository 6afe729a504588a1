"""The hashes of a source's images, for which as few files as possible are read."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices, lots
from cocoshard.base.progress import progress
from cocoshard.dataset.row_index import HASH, SCHEMA
from cocoshard.rows.arrays import indices
from cocoshard.sources.source import Rows


class ImageHashes:
    """The hashes of images that may be known already, or may be copies of one another.

    Only files of equal size can be equal, and one that was read before is not read again.
    """

    def __init__(self, index: pa.Table | None, sizes: Iterable[int] = ()) -> None:
        """The images that are known are those of a row index, and others of these sizes."""
        index = SCHEMA.empty_table() if index is None else index
        # A row that borrows may have another source's picture, and not that of its file.
        is_own = pc.equal(pc.list_value_length(index["borrowed"]).fill_null(0), 0)
        self._known = index.select(["file_key", "image_hash"]).filter(is_own).drop_null()
        stored = (index[name].unique().drop_null() for name in ("image_size", "stored_size"))
        self._sizes = np.unique(np.concatenate([indices(sizes), *stored]))

    def remember(self, rows: Rows, hashes: pa.Array) -> None:
        """Know these rows' images from now on, where they have a hash."""
        self._learn(rows.images.file_keys, hashes)
        self._sizes = np.union1d(self._sizes, rows.images.sizes[hashes.is_valid()])

    def _learn(self, keys: pa.Array, hashes: pa.Array) -> None:
        # What is learnt last stands first, where it is found.
        new = pa.table([keys, hashes], schema=self._known.schema).drop_null()
        self._known = pa.concat_tables([new, self._known])

    def of(self, parts: Sequence[Rows], with_copies: bool = True) -> list[pa.Array]:
        """Each row's hash, or null if no known image and no other of these rows can have it."""
        sizes = self._sizes
        if with_copies:
            every = np.concatenate([sizes, *(rows.images.sizes for rows in parts)])
            sizes, counts = np.unique(every, return_counts=True)
            sizes = sizes[counts > 1]
        return [self._of(rows, sizes) for rows in parts]

    def _of(self, rows: Rows, sizes: Indices) -> pa.Array:
        keys, known = rows.images.file_keys, self._known
        known = known.filter(pc.is_in(known["file_key"], keys)).combine_chunks()
        hashes = known["image_hash"].take(pc.index_in(keys, known["file_key"])).combine_chunks()
        is_wanted = np.asarray(hashes.is_null()) & np.isin(rows.images.sizes, sizes)
        if not len(unknown := np.flatnonzero(is_wanted)):
            return hashes
        found = []
        with progress("Looking for copies", len(unknown)) as advance:
            for lot in lots(rows.image_hashes(unknown), 256):
                found.append(pa.array(lot, HASH))
                advance(len(lot))
        self._learn(keys.take(unknown), new := pa.concat_arrays(found))
        return pc.replace_with_mask(hashes, is_wanted, new)
