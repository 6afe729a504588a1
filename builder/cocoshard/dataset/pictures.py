"""Fetching stored pictures by their hashes, from shards and from the history's packs.

A picture lies whole and uncompressed in its file, so one range of bytes is all that it takes, and
its hash proves the read.
"""

import re
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.packed import Indices, Mask
from cocoshard.base.workers import map_ahead
from cocoshard.dataset.manifest import File, Format, Pack
from cocoshard.dataset.shards import ShardReader
from cocoshard.dataset.splicing import ParquetParts
from cocoshard.storage.store import Store

# A pack is some pictures, one after another, and then one of these for each.
PACK_ENTRY = np.dtype([("hash", "S16"), ("size", "<i8")])
# Pictures that are closer together than this share a request, up to that size.
_GAP_BYTES, _REQUEST_BYTES = 1 << 16, 8 << 20
# Before each value, Parquet has its length.
_PREFIX = 4

Entries = np.ndarray[Any, np.dtype[np.void]]


def entries_of(index: pa.Table) -> Entries:
    """The hash and the size of the picture that each row of a row index has stored."""
    hashes = pc.coalesce(index["stored_hash"], index["image_hash"]).combine_chunks()
    entries = np.empty(len(index), PACK_ENTRY)
    data = hashes.buffers()[1] or b""
    entries["hash"] = np.frombuffer(data, "S16", len(index), 16 * hashes.offset)
    sizes = pc.coalesce(index["stored_size"], index["image_size"]).combine_chunks()
    entries["size"] = np.from_dlpack(sizes) if len(index) else 0  # `to_numpy` imports pandas.
    return entries


def is_picture(data: bytes, content: bytes) -> bool:
    """Whether some bytes have a hash, from which numpy may have dropped the last zeros."""
    return xxhash.xxh3_128_digest(data) == content.ljust(16, b"\0")


@dataclass(eq=False)
class Holder:
    """The pictures of a shard, in each of its formats, or those of a pack."""

    store: Store
    entries: Entries
    # A pack has no format.
    files: Mapping[Any, File]
    _offsets: dict[int, Indices] = field(default_factory=dict)

    @classmethod
    def of_pack(cls, store: Store, pack: Pack) -> "Holder":
        """One that is lost or cut off has no pictures."""
        length, data = pack.pictures * PACK_ENTRY.itemsize, b""
        with suppress(MissingFileError):
            data = store.read(pack.file.path, pack.file.size - length, pack.file.size)
        entries = np.frombuffer(data if len(data) == length else b"", PACK_ENTRY).copy()
        entries["size"] = entries["size"].clip(0, pack.file.size)
        return cls(store, entries, {None: pack.file})

    @property
    def ways(self) -> list[tuple[Format | None, Callable[..., Indices]]]:
        """How the pictures can be found, the cheapest first."""
        quick = {None: _in_pack, "parquet": _by_page_index, "arrow": _by_batches}
        ways: list[Any] = [(form, quick[form]) for form in self.files]
        return ways + [("parquet", _by_search)] * ("parquet" in self.files)

    def offsets(self, way: int = 0) -> tuple[File, Indices]:
        """A file, and where each picture should start in it. -1 is for one that is not found."""
        form, find = self.ways[way]
        if way not in self._offsets:
            found = np.full(len(self.entries), -1)
            with suppress(MissingFileError, DatasetError, LookupError, ValueError, TypeError):
                found[:] = find(self.store, self.files[form], self.entries)
            self._offsets[way] = found
        return self.files[form], self._offsets[way]

    def fetch(self, rows: Collection[int]) -> dict[int, bytes]:
        """Those of these pictures that are whole, by their positions."""
        found: dict[int, bytes] = {}
        for way in range(len(self.ways)):
            if wanted := sorted({*rows} - found.keys()):
                found.update(self._read(wanted, *self.offsets(way)))
        return found

    def _read(self, rows: list[int], file: File, starts: Indices) -> Iterator[tuple[int, bytes]]:
        sizes, runs = self.entries["size"], list[list[int]]()
        for row in (row for row in rows if 0 <= starts[row] <= file.size - sizes[row]):
            if runs and (
                0 <= starts[row] - starts[runs[-1][-1]] - sizes[runs[-1][-1]] <= _GAP_BYTES
                and starts[row] + sizes[row] - starts[runs[-1][0]] <= _REQUEST_BYTES
            ):
                runs[-1].append(row)
            else:
                runs.append([row])

        def read(run: list[int]) -> list[tuple[int, bytes]]:
            first, data = int(starts[run[0]]), b""
            with suppress(MissingFileError):
                data = self.store.read(file.path, first, int(starts[run[-1]] + sizes[run[-1]]))
            spans = ((row, starts[row] - first) for row in run)
            pictures = ((row, data[at : at + sizes[row]]) for row, at in spans)
            return [pair for pair in pictures if is_picture(pair[1], self.entries["hash"][pair[0]])]

        for pictures in map_ahead(read, runs, min(len(runs), self.store.threads)):
            yield from pictures


class Pictures:
    """All the pictures that some shards and packs have."""

    def __init__(self, holders: Sequence[Holder]) -> None:
        self.holders = holders

    @cached_property
    def _sorted(self) -> tuple[Any, Indices, list[int]]:
        """All hashes in order, each one's position among all, and where each holder's start."""
        hashes = np.concatenate([np.empty(0, "S16"), *(h.entries["hash"] for h in self.holders)])
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order, [0, *accumulate(len(h.entries) for h in self.holders)]

    def has(self, hashes: Any) -> Mask:
        """Which of an array of hashes a shard or a pack lists, whole or not."""
        known = self._sorted[0]
        return np.asarray(known.searchsorted(hashes) < known.searchsorted(hashes, "right"))

    def fetch(self, hashes: Any) -> list[bytes | None]:
        """The picture for each of an array of hashes, or None if no copy of it is whole."""
        known, order, starts = self._sorted
        turns, ends = (known.searchsorted(hashes, side).tolist() for side in ("left", "right"))
        found: list[bytes | None] = [None] * len(hashes)
        while True:
            # For each holder: its row, by the place of a hash that is to be tried there next.
            asked: dict[Holder, dict[int, int]] = {}
            for place, (turn, end) in enumerate(zip(turns, ends, strict=True)):
                if turn < end and found[place] is None:
                    number = bisect(starts, position := int(order[turn])) - 1
                    asked.setdefault(self.holders[number], {})[place] = position - starts[number]
                    turns[place] += 1
            if not asked:
                return found
            threads = min(len(asked), *(holder.store.threads for holder in asked))
            fetched = map_ahead(lambda own: own[0].fetch(own[1].values()), asked.items(), threads)
            for rows, pictures in zip(asked.values(), fetched, strict=True):
                for place, row in rows.items():
                    found[place] = pictures.get(row)


def _in_pack(_store: Store, _file: File, entries: Entries) -> Indices:
    return np.asarray(np.cumsum(entries["size"]) - entries["size"])


def _by_batches(store: Store, file: File, entries: Entries) -> Indices:
    """In a batch of Arrow, the pictures follow one another."""
    starts, row = _in_pack(store, file, entries), 0
    for count, start in ShardReader(store, file.path, "arrow", file.size).picture_runs():
        starts[row : row + count] += start - starts[row]
        row += count
    return starts


def _by_page_index(store: Store, file: File, entries: Entries) -> Indices:
    """A page of Parquet ends with its values, and the page index says where. None is read."""
    ends, done = np.cumsum(entries["size"] + _PREFIX), 0
    for rows, pages in ParquetParts(store, file.path, file.size).picture_pages():
        for page, following in zip(pages, [*(page[3] for page in pages[1:]), rows], strict=True):
            own = ends[done + page[3] : done + following]
            own += page[1] + page[2] - own[-1]
        done += rows
    return np.asarray(ends - entries["size"])


def _by_search(store: Store, file: File, entries: Entries) -> Indices:
    """Look for each picture after its length, in a Parquet file whose end is damaged or lost."""
    data, starts, at = store.read(file.path), np.full(len(entries), -1), 0
    for row, (content, size) in enumerate(entries.tolist()):
        for found in re.compile(re.escape(size.to_bytes(_PREFIX, "little"))).finditer(data, at):
            if is_picture(data[found.end() : found.end() + size], content):
                starts[row], at = found.end(), found.end() + size
                break
    return starts
