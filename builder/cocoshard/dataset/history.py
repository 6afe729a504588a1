"""Reading the files that only earlier versions have. `writing/keeping.py` stores them.

A kept shard is *hollow*: its pictures are cut out, and come back by their hashes, from the current
shards or from a pack. Any other file is compressed, often as a difference from its predecessor, so
that a thousand versions do not repeat what they share. Either gives back the file's very bytes.
"""

import io
import posixpath
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import IO, NoReturn

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.packed import Indices
from cocoshard.base.workers import map_ahead
from cocoshard.dataset.manifest import File, History, Kept, checksum
from cocoshard.dataset.pictures import Entries, Holder, Pictures, entries_of
from cocoshard.dataset.row_index import decode_index
from cocoshard.dataset.versions import lost_file_error
from cocoshard.storage.store import Stat, Store

# The column that a kept shard's part of the row index has more: where its picture was cut out.
OFFSET = "offset"
_PIECE = re.compile(rb"[^}\n]*[}\n]?")
_READ_AHEAD = 4 << 20

# Each step is some new bytes, or a range of the base to copy.
_Steps = list[bytes | tuple[int, int]]


def index_path(shard_path: str) -> str:
    """The name under which a shard's part of the row index is kept."""
    return f"{shard_path}.index"


def compressed(data: bytes, base: bytes = b"") -> bytes:
    """A file as the steps that make it from a base. JSON is compared in pieces of a few members."""
    pieces = _PIECE.findall(base)
    starts = dict(zip(pieces, accumulate(map(len, pieces), initial=0), strict=False))
    steps: _Steps = [] if base else [data]
    for piece in _PIECE.findall(data) if base else ():
        last = steps[-1] if steps else None
        if type(last) is tuple and base.startswith(piece, last[1]):
            steps[-1] = last[0], last[1] + len(piece)
        else:
            steps.append((starts[piece], starts[piece] + len(piece)) if piece in starts else piece)
    return zlib.compress(msgspec.msgpack.encode(steps), 6 if base else 3)


def _decompressed(data: bytes, base: bytes) -> bytes:
    steps = msgspec.msgpack.decode(zlib.decompress(data), type=_Steps)
    return b"".join(step if isinstance(step, bytes) else base[step[0] : step[1]] for step in steps)


class KeptFiles:
    """The history of one commit."""

    def __init__(
        self, store: Store, history: History | None, shards: Callable[[], list[Holder]]
    ) -> None:
        """`shards` gives that commit's own, whose pictures the history shares."""
        self.store, self._history, self._shards = store, history or History(), shards
        self.entries = {kept.path: kept for kept in self._history.kept}
        # The last few that were read, since each may be the base of the next.
        self._recent: dict[str, bytes] = {}

    @cached_property
    def packs(self) -> list[Holder]:
        packs, store = self._history.packs, self.store
        return list(map_ahead(lambda pack: Holder.of_pack(store, pack), packs, store.threads))

    @cached_property
    def pictures(self) -> Pictures:
        return Pictures([*self._shards(), *self.packs])

    def chain(self, path: str) -> list[Kept]:
        """A kept file, its base, and so on."""
        chain = []
        while path:
            if path not in self.entries:
                raise lost_file_error(self.store, path, "is lost from the history")
            chain.append(self.entries[path])
            path = chain[-1].base
        return chain

    def read(self, path: str) -> bytes:
        """A kept file that is not a shard."""
        chain, recent, data = self.chain(path), self._recent, b""
        for number, kept in enumerate(chain):
            if kept.path in recent:
                chain, data = chain[:number], recent[kept.path]
                break
        for stored in map_ahead(self._checked, chain[::-1], min(len(chain), self.store.threads)):
            data = _decompressed(stored, data)
        self._recent = dict([*recent.items(), (path, data)][-8:])
        return data

    def _checked(self, kept: Kept) -> bytes:
        data = self.store.read_if_present(kept.file.path)
        if data is None or checksum(data) != kept.file.checksum:
            fault = "is missing" if data is None else "has changed since it was written"
            raise lost_file_error(self.store, kept.file.path, fault)
        return data

    def shard_paths(self) -> list[str]:
        return [path for path in self.entries if index_path(path) in self.entries]

    def index(self, shard_path: str) -> pa.Table:
        """A kept shard's part of the row index, with its `OFFSET`."""
        return decode_index(self.read(index_path(shard_path)))


class _Hollow:
    """A kept shard, whose ranges are read as they were."""

    def __init__(self, files: KeptFiles, path: str) -> None:
        index = files.index(path)
        index = index.filter(index[OFFSET].to_numpy() >= 0)
        self._files, self._file, self._names = files, files.entries[path].file, index["file_name"]
        self._entries: Entries = entries_of(index)
        self._starts: Indices = index[OFFSET].to_numpy()
        self._ends: Indices = self._starts + self._entries["size"]
        self._cut = np.cumsum([0, *self._entries["size"]])
        # The picture in which the last range ended. It may be far larger than a range.
        self._last: dict[int, bytes] = {}

    def read(self, start: int, end: int, is_lenient: bool) -> bytes:
        first = int(np.searchsorted(self._ends, start, "right"))
        rows = range(first, int(np.searchsorted(self._starts, end)))
        low = min(start, int(self._starts[first])) if rows else start
        high = max(end, int(self._ends[rows[-1]])) if rows else end
        span = low - int(self._cut[first]), high - int(self._cut[first + len(rows)])
        rest = io.BytesIO(
            self._files.store.read(self._file.path, *span) if span[0] < span[1] else b""
        )
        pictures, parts, at = self._pictures(rows, is_lenient), list[bytes](), low
        for row in rows:
            parts += rest.read(int(self._starts[row]) - at), pictures[row]
            at = int(self._ends[row])
        self._last = {row: pictures[row] for row in rows[-1:]}
        if len(rows) == 1 and span[0] == span[1]:  # A part of one picture, which may be huge.
            return parts[1][start - low : end - low]
        return b"".join([*parts, rest.read()])[start - low : end - low]

    def _pictures(self, rows: range, is_lenient: bool) -> dict[int, bytes]:
        pictures = dict(self._last)
        wanted = [row for row in rows if row not in pictures]
        found = self._files.pictures.fetch(self._entries["hash"][wanted]) if wanted else []
        for row, data in zip(wanted, found, strict=True):
            if data is None and not is_lenient:
                name = f"the picture {self._names[row].as_py()!r}"
                raise lost_file_error(self._files.store, self._file.path, f"has lost {name}")
            pictures[row] = data or bytes(int(self._entries["size"][row]))
        return pictures


class VersionStore(Store):
    """Shows a version's files under their own names, wherever they lie. It is only read."""

    def __init__(
        self,
        store: Store,
        places: Mapping[str, tuple[Store, str]],
        history: KeptFiles | None = None,
        kept: Mapping[str, File] = {},
    ) -> None:
        """Some files lie whole at other `places`, and some are `kept` in a history."""
        self._store, self.url, self.threads = store, store.url, store.threads
        self._places, self._history, self._kept = places, history, kept
        self._hollows: dict[str, _Hollow] = {}
        self._is_lenient = False

    def lenient(self) -> "VersionStore":
        """The store with zeros in place of a picture that is lost, for one who checks each row."""
        other = VersionStore(self._store, self._places, self._history, self._kept)
        other._is_lenient = True
        return other

    def place_of(self, path: str) -> tuple[Store, str] | None:
        """Where a file lies whole, if it does."""
        if path in self._kept:
            return None
        store, place = self._holder(path)
        return store.place_of(place) if isinstance(store, VersionStore) else (store, place)

    def _holder(self, path: str) -> tuple[Store, str]:
        if self._history and path in self._kept:
            return self._store, self._history.entries[path].file.path
        return self._places.get(path, (self._store, path))

    def locate(self, path: str = "") -> str:
        store, place = self._holder(path)
        return store.locate(place)

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        yield from self._store.walk(folder, enter)
        own = [path for path in (*self._places, *self._kept) if posixpath.dirname(path) == folder]
        stats = zip(own, map_ahead(self.stat, own, self.threads), strict=True)
        yield from ((path, stat) for path, stat in stats if stat)

    def stat(self, path: str) -> Stat | None:
        store, place = self._holder(path)
        stat, file = store.stat(place), self._kept.get(path)
        return Stat(file.size, file.checksum) if stat and file else stat

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        if not (self._history and path in self._kept):
            store, place = self._holder(path)
            return store.read(place, start, end)
        if index_path(path) not in self._history.entries:
            return self._history.read(path)[start:end]
        if (hollow := self._hollows.get(path)) is None:
            hollow = _Hollow(self._history, path)
            self._hollows = dict([*self._hollows.items(), (path, hollow)][-4:])
        size = self._kept[path].size
        end = size if end is None else min(end, size)
        try:
            return hollow.read(start, end, self._is_lenient) if start < end else b""
        except MissingFileError:
            raise lost_file_error(self._store, self._holder(path)[1], "is missing") from None

    def open(self, path: str) -> IO[bytes]:
        if path in self._kept:
            return self.open_ranges(path, self._kept[path].size, _READ_AHEAD)
        store, place = self._holder(path)
        return store.open(place)

    def _refuse(self, *_arguments: object, **_keywords: object) -> NoReturn:
        raise DatasetError(f"An earlier version of {self.url} cannot be changed. Restore it first.")

    write = create = workspace = put = move = copy = delete = delete_folder = _refuse
