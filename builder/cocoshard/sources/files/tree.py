"""The files of a source as one tree, wherever each part of it lives.

An `Entry` is one file, and `Entries` are many as columns. `Files` looks them up by path or name,
without a Python object for each of a million. A `Tree` is the files that can be part of a source.
"""

import os
import posixpath
import re
import sys
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import chain
from operator import or_
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt
import xxhash

from cocoshard.base.errors import SourceChangedError, SourceError
from cocoshard.base.packed import (
    Indices,
    Lookup,
    Mask,
    Packed,
    Spool,
    Texts,
    TextSpool,
    gathered,
    lots,
    spilled,
)
from cocoshard.base.text import human_size
from cocoshard.base.workers import map_ahead
from cocoshard.storage.local import INODE, LocalStore
from cocoshard.storage.store import BLOCK_BYTES, UNSTAMPED, Stat, Store

T = TypeVar("T")

OUTPUT_FOLDER = ".cocoshard"
IMAGEFOLDER_TABLES = ("metadata.jsonl", "metadata.parquet")
# Of the files that describe a YOLO source.
CONFIG_ENDINGS = (".yaml", ".yml", ".data")
EXPORT_RECEIPT = ".cocoshard-export.json"
_JUNK_FOLDERS = (
    "__MACOSX",
    "__pycache__",
    "node_modules",
    "lost+found",
    "System Volume Information",
    "$RECYCLE.BIN",
)
# What a build writes in its output, beside `OUTPUT_FOLDER`.
_OUTPUT_FILE = re.compile(
    r"README\.md|dataset_(infos|dict)\.json|data/[^/]+\.parquet"
    r"|[^/]+/(state\.json|dataset_info\.json|[^/]+\.arrow)"
)
# The bits in which three capital letters differ from small ones.
_ANY_CASE = 0x202020
# So many files are listed before any is looked at.
_LISTED = 2000
# A disk is asked for so many files at once, and for so much of each.
_ASKED_FILES, _ASKED_BYTES = 48, 1 << 18
# How much this process had read from disks when `ask_for` last looked.
_blocks_read = 0


class Entry(NamedTuple):
    """One file as it was listed. It can be read in any process that can reach its store."""

    path: str
    size: int
    stamp: str
    volume: "Volume"
    # Whatever else the volume needs to find the bytes.
    address: str = ""

    @property
    def location(self) -> str:
        return self.volume.locate(self)

    def read(self) -> bytes:
        return self.volume.read(self)

    def read_large(self) -> bytes:
        """Read the file in ranges, which a remote store fetches side by side."""
        return b"".join(self.volume.blocks(self))

    def key(self) -> int:
        """A hash of the path, size and stamp, which differs when the file may have changed."""
        return next(_keys([self[:3]]))


class Volume(Protocol):
    """What entries are read from, such as a folder or an archive."""

    @property
    def store(self) -> Store: ...

    def locate(self, entry: Entry) -> str: ...

    def read(self, entry: Entry) -> bytes: ...

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        """The bytes in pieces, for a file that may not fit in memory."""
        yield self.read(entry)

    def is_unchanged(self, entry: Entry) -> bool: ...


@dataclass(frozen=True, eq=False)
class Entries(Packed[Entry]):
    """A sequence of entries, held as a column for each of their fields."""

    paths: Texts
    stamps: Texts
    addresses: Texts
    sizes: Indices
    keys: npt.NDArray[np.uint64]
    # Each entry's volume, as a position in `volumes`.
    volume_numbers: npt.NDArray[np.int32]
    volumes: tuple[Volume, ...]

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Entries":
        if isinstance(entries, Entries):
            return entries
        return cls.joined(_as_columns(*zip(*lot, strict=True)) for lot in lots(entries))

    @classmethod
    def joined(cls, parts: Iterable["Entries"]) -> "Entries":
        paths, stamps, addresses = TextSpool(), TextSpool(), TextSpool()
        sizes, keys, numbers = Spool(np.int64), Spool(np.uint64), Spool(np.int32)
        volumes: dict[Volume, int] = {}
        for part in parts:
            paths.add(part.paths)
            stamps.add(part.stamps)
            addresses.add(part.addresses)
            sizes.add(part.sizes)
            keys.add(part.keys)
            own = [volumes.setdefault(volume, len(volumes)) for volume in part.volumes]
            numbers.add(np.array(own, np.int32)[part.volume_numbers])
        texts = paths.finish(), stamps.finish(), addresses.finish()
        return cls(*texts, sizes.finish(), keys.finish(), numbers.finish(), tuple(volumes))

    def __len__(self) -> int:
        return len(self.sizes)

    def _item(self, position: int) -> Entry:
        path, size = self.paths[position], int(self.sizes[position])
        volume = self.volumes[self.volume_numbers[position]]
        return Entry(path, size, self.stamps[position], volume, self.addresses[position])

    def _list(self, start: int, end: int) -> list[Entry]:
        paths, stamps, addresses = (
            texts._list(start, end) for texts in (self.paths, self.stamps, self.addresses)
        )
        volumes = map(self.volumes.__getitem__, self.volume_numbers[start:end].tolist())
        rows = zip(paths, self.sizes[start:end].tolist(), stamps, volumes, addresses, strict=True)
        return list(map(Entry._make, rows))

    def take(self, positions: Indices) -> "Entries":
        """The entries at these positions, without the other volumes, which may not pickle."""
        taken = Entries(
            self.paths.take(positions),
            self.stamps.take(positions),
            self.addresses.take(positions),
            gathered(self.sizes, positions),
            gathered(self.keys, positions),
            self.volume_numbers[positions],
            self.volumes,
        )
        if len(self.volumes) < 2:
            return taken
        used, numbers = np.unique(taken.volume_numbers, return_inverse=True)
        volumes = tuple(self.volumes[number] for number in used.tolist())
        return replace(taken, volume_numbers=numbers.astype(np.int32), volumes=volumes)

    def inside(self, folder: str) -> "Entries":
        """The same files, standing in this folder of the tree."""
        return Entries.of(own._replace(path=posixpath.join(folder, own.path)) for own in self)

    def with_items(self, items: Mapping[int, Entry]) -> "Entries":
        """A copy with other entries at some positions."""
        if not items:
            return self
        positions = np.arange(len(self))
        positions[list(items)] = len(self) + np.arange(len(items))
        return Entries.joined([self, Entries.of(items.values())]).take(positions)


def _as_columns(*columns: Sequence[Any]) -> Entries:
    """Entries from a sequence for each of their fields."""
    paths, sizes, stamps, own_volumes, addresses = columns
    volumes = {volume: number for number, volume in enumerate(dict.fromkeys(own_volumes))}
    numbers = np.fromiter(map(volumes.__getitem__, own_volumes), np.int32)
    keys = np.fromiter(_keys(zip(paths, sizes, stamps, strict=True)), np.uint64)
    texts = Texts.of(paths), Texts.of(stamps), Texts.of(addresses)
    return Entries(*texts, np.array(sizes, np.int64), keys, numbers, tuple(volumes))


def _keys(files: Iterable[tuple[str, int, str]]) -> Iterator[int]:
    return map(xxhash.xxh3_64_intdigest, map(str.encode, map(ascii, files)))


def _volumes(entries: Iterable[Entry]) -> Iterable[Volume]:
    return entries.volumes if isinstance(entries, Entries) else {e.volume for e in entries}


def threads_for(entries: Sequence[Entry]) -> int:
    """How many of these files to read at a time."""
    return max((volume.store.threads for volume in _volumes(entries)), default=1)


def read_each(
    read: Callable[[Entry], T], entries: Sequence[Entry], wanted: int = _ASKED_BYTES
) -> Iterator[T]:
    """What `read` makes of each file, in order, where it reads at least the first `wanted` bytes.

    Remote files are fetched side by side, and a disk is asked for many at once.
    """
    asked = chain.from_iterable(ask_for(lot, wanted) for lot in lots(entries, _ASKED_FILES))
    return map_ahead(read, asked, threads_for(entries), lambda entry: entry.size)


def read_entries(entries: Sequence[Entry]) -> Iterator[bytes]:
    return read_each(Entry.read, entries)


def ask_for(entries: list[Entry], wanted: int = _ASKED_BYTES) -> list[Entry]:
    """The same files. If the last ones came from a disk, Linux is told to fetch these at once.

    Small files then come in a third of the time, and those in the system's cache cost no more.
    """
    global _blocks_read
    if sys.platform == "linux":
        import resource

        before, _blocks_read = _blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        for entry in entries if before != _blocks_read else ():
            if isinstance(entry.volume, Folder) and (path := entry.volume.local_path(entry)):
                with suppress(OSError):  # Reading the file will say why.
                    descriptor = os.open(path, os.O_RDONLY)
                    try:
                        os.posix_fadvise(descriptor, 0, wanted, os.POSIX_FADV_WILLNEED)
                    finally:
                        os.close(descriptor)
    return entries


def are_local(entries: Iterable[Entry]) -> bool:
    return all(isinstance(volume.store, LocalStore) for volume in _volumes(entries))


def require_unchanged(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if not entry.volume.is_unchanged(entry):
            raise SourceChangedError.about(entry.location)


class Files(Mapping[str, Entry]):
    """Entries by their path, in the order of the paths.

    A position is one in `entries`, and is valid until files are added or dropped.
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = Entries.of(())
        self._by_name: dict[Callable[[str], str] | None, Lookup] = {}
        self.add(entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return Files, (self.entries,)

    def add(self, entries: Iterable[Entry]) -> None:
        """Add files. Of several with one path, the last stays."""
        if len(added := Entries.of(entries)):
            every = Entries.joined([self.entries, added]) if self else added
            order = every.paths.order()
            paths = every.paths.take(order)
            is_last = ~Texts(paths.array[:-1]).equal(Texts(paths.array[1:]))
            self._reset(every.take(order[np.append(is_last, True)]))

    def keep(self, positions: Indices) -> None:
        """Drop all files but those at these positions."""
        self._reset(self.entries.take(positions))

    def _reset(self, entries: Entries) -> None:
        self.__dict__ = {"entries": entries, "_by_name": {}}  # This drops the cached properties.

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries.paths)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and bool(self.entries.paths.lookup.positions(path))

    def __getitem__(self, path: str) -> Entry:
        for position in map(int, self.entries.paths.lookup.candidates(path)):
            if (entry := self.entries[position]).path == path:
                return entry
        raise KeyError(path)

    def find(self, paths: Texts) -> Indices:
        """Each path's position, or -1."""
        return self.entries.paths.lookup.find(paths)

    def entries_of(self, paths: Iterable[str]) -> Entries:
        """The entries of some paths, all of which must be here."""
        return self.entries.take(self.find(Texts.of(paths)))

    def under(self, prefix: str) -> range:
        """The positions of the paths that start with a prefix."""
        paths = self.entries.paths
        start = bisect_left(paths, prefix)
        return range(start, bisect_left(paths, True, start, key=lambda p: not p.startswith(prefix)))

    def paths_at(self, positions: range | Indices) -> Texts:
        return self.entries.paths.take(np.asarray(positions, np.int64))

    def ending(self, *endings: str) -> list[str]:
        """The paths that have one of these lower-case endings, in any case."""
        return list(self.paths_at(self.positions_ending(*endings)))

    def positions_ending(self, *endings: str) -> Indices:
        """The positions of those paths. An ending has three characters or more."""
        tails = [int.from_bytes(ending[-3:].encode(), "big") | _ANY_CASE for ending in endings]
        near = np.flatnonzero(reduce(or_, (self._tails == tail for tail in tails)))
        pattern = f"(?i)({'|'.join(map(re.escape, endings))})$"
        return near[self.paths_at(near).matches(pattern)] if len(near) else near

    @cached_property
    def _tails(self) -> npt.NDArray[np.uint32]:
        """The last three bytes of each path, as a number that is the same in any case."""
        (bounds, data), tails = self.entries.paths.buffers, np.zeros(len(self), np.uint32)
        for back in (3, 2, 1):
            tails = tails << 8 | data[(bounds[1:] - back).clip(0)]
        return spilled(tails | _ANY_CASE)

    @cached_property
    def _split_paths(self) -> tuple[list[str], Indices, Texts]:
        """The distinct folders, each file's position among them, and each file's name."""
        folders, names = self.entries.paths.split_paths()
        distinct, numbers = folders.distinct()
        return list(distinct), spilled(numbers), names

    @property
    def folders(self) -> list[str]:
        """The folders that directly hold a file. Each is empty, or ends in "/"."""
        return self._split_paths[0]

    def folder_numbers(self, positions: Indices) -> Indices:
        """Each file's position in `folders`."""
        return self._split_paths[1][positions]

    def named(
        self, names: Collection[str], name_of: Callable[[str], str] | None, scope: Iterable[str]
    ) -> Indices:
        """The positions of the files in `scope` whose last part `name_of` makes one of `names`.

        Very rarely another file is among them.
        """
        if name_of not in self._by_name:
            own = self._split_paths[2]
            self._by_name[name_of] = Lookup(Texts.of(map(name_of, own)) if name_of else own)
        ranges = list(map(self.under, scope))
        found = array("q")
        for positions in filter(len, map(self._by_name[name_of].candidates, names)):
            for start, end in (positions.searchsorted((r.start, r.stop)) for r in ranges):
                found.frombytes(positions[start:end].tobytes())
        return np.unique(np.frombuffer(found, np.int64))


@dataclass(frozen=True, eq=False)
class Folder:
    """A volume that is a folder in a store."""

    store: Store
    # Where the folder stands in the tree: empty, or ending in "/".
    mount: str = ""

    def entries(
        self, unreadable: dict[str, str], seen: Callable[[Entries], None] = lambda _: None
    ) -> Entries:
        """List the folder, and show `seen` each lot of its files.

        `unreadable` gets the paths that could not be listed, with the reason.
        """
        mount = self.mount

        def stepped_over(path: str, why: str) -> None:
            if not is_junk_folder(posixpath.basename(path)):
                unreadable[mount + path] = why

        def packed(lot: list[tuple[str, Stat]]) -> Entries:
            keys, stats = zip(*lot, strict=True)
            paths, count = [mount + key for key in keys], len(lot)
            own = _as_columns(paths, *zip(*stats, strict=True), [self] * count, [""] * count)
            seen(own)
            return own

        files = self.store.walk_source(self._may_hold_source, stepped_over)
        every = Entries.joined(map(packed, lots(files, _LISTED)))
        if not (is_odd := every.paths.containing("//") | every.paths.starting_with("/")).any():
            return every
        entries, others = every.take(np.flatnonzero(~is_odd)), dict[str, Entry]()
        # A key with `//` stands where a download would put it, unless another file does.
        for odd in every.take(np.flatnonzero(is_odd)):
            path = "/".join(filter(None, odd.path.split("/")))
            if taken := entries.paths.lookup.positions(path):
                first = entries[taken[0]]
            else:
                first = others.setdefault(path, odd._replace(path=path, address=self.inner(odd)))
            if (first.size, first.stamp) != (odd.size, odd.stamp):
                raise SourceError(
                    f"{odd.location} and another file there are both {path[len(mount) :]} but for "
                    "repeated slashes, and may differ. Remove the one that is not meant."
                )
        return Entries.joined([entries, Entries.of(others.values())])

    def entry(self, name: str) -> Entry | None:
        stat = self.store.stat(name)
        return stat and Entry(self.mount + name.lstrip("/"), stat.size, stat.stamp, self, name)

    def _may_hold_source(self, folder: str) -> bool:
        name = posixpath.basename(folder)
        # An output's folder is entered so that `Tree.add` can tell what it is.
        return name == OUTPUT_FOLDER or not is_junk_folder(name)

    def inner(self, entry: Entry) -> str:
        """A file's path in the store."""
        return entry.address or entry.path[len(self.mount) :]

    def locate(self, entry: Entry) -> str:
        return self.store.locate(self.inner(entry))

    def local_path(self, entry: Entry) -> str | None:
        return self.locate(entry) if isinstance(self.store, LocalStore) else None

    def read(self, entry: Entry) -> bytes:
        data = self.store.read_unchanged(self.inner(entry), entry.size, entry.stamp)
        if data is None:
            raise SourceChangedError.about(self.locate(entry))
        return data

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        def block(start: int) -> bytes:
            return self.store.read(self.inner(entry), start, min(start + BLOCK_BYTES, entry.size))

        starts = range(0, entry.size, BLOCK_BYTES)
        return map_ahead(block, starts, self.store.threads, lambda _: BLOCK_BYTES)

    def is_unchanged(self, entry: Entry) -> bool:
        return is_as_listed(self.store, self.inner(entry), entry.size, entry.stamp)


def is_junk_folder(name: str) -> bool:
    return name.startswith(".") or name in _JUNK_FOLDERS


def is_as_listed(store: Store, path: str, size: int, stamp: str) -> bool:
    """Whether a file still has the size and the stamp that it was listed with."""
    now = store.stat(path)
    if now is None or now.size != size:
        return False
    if now.stamp.partition(INODE)[0] == stamp.partition(INODE)[0] or UNSTAMPED in stamp:
        return True
    # Some file systems describe a file in other words when they list it.
    return (path, Stat(size, stamp)) in store.walk(posixpath.dirname(path), lambda _: False)


@dataclass
class Tree:
    """Files by their path in the source. A name is only ever looked up here, so none leads out."""

    files: Files = field(default_factory=Files)
    # Why each path that the listing could not look at or into is not in `files`.
    unreadable: dict[str, str] = field(default_factory=dict)
    # The folders below the top that `export` wrote, each ending in "/".
    exports: tuple[str, ...] = ()

    def add(self, entries: Iterable[Entry]) -> Texts:
        """Add the files that can be part of a source, and give their paths.

        Resource forks cannot, and nor can a dataset that was built inside the source.
        """
        given, outputs = Entries.of(entries), set()
        paths, is_kept = given.paths, np.ones(len(given), np.bool_)
        for position in np.flatnonzero(paths.containing("/.") | paths.starting_with(".")).tolist():
            path = f"/{paths[position]}"
            before, found, _ = path.partition(f"/{OUTPUT_FOLDER}/")
            if found and before:
                outputs.add(f"{before[1:]}/")
            if path.endswith(f"/{EXPORT_RECEIPT}") and "/" in path[1:]:
                self.exports += (path[1:].removesuffix(EXPORT_RECEIPT),)
            is_kept[position] = not (found or "/._" in path or "/.cocoshard" in path)
        for output in outputs:
            for position in np.flatnonzero(paths.starting_with(output)).tolist():
                is_kept[position] &= not _OUTPUT_FILE.fullmatch(paths[position], len(output))
        kept = given if is_kept.all() else given.take(np.flatnonzero(is_kept))
        self.files.add(kept)
        return kept.paths

    def outside_exports(self) -> Mask:
        """Whether each file is the source's own, and no part of an export inside it."""
        is_own = np.ones(len(self.files), np.bool_)
        for inside in map(self.files.under, self.exports):
            is_own[inside.start : inside.stop] = False
        return is_own

    def without_exports(self) -> "Tree":
        if not self.exports:
            return Tree(self.files)
        return Tree(Files(self.files.entries.take(np.flatnonzero(self.outside_exports()))))

    def has_folder(self, folder: str) -> bool:
        return bool(self.files.under(f"{folder}/" if folder else ""))

    def why_unreadable(self, path: str) -> str | None:
        """Why a path, or a folder above it, was not listed, such as "images may not be read"."""
        while path and path not in self.unreadable:
            path = path.rpartition("/")[0]
        return f"{path} {self.unreadable[path]}" if path else None


def path_parts(name: str) -> list[str]:
    """The meaningful parts of a path written on any system."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def require_small(entries: Iterable[Entry], limit: int) -> None:
    if isinstance(entries, Entries):
        entries = entries.take(np.flatnonzero(entries.sizes > limit))
    for entry in entries:
        if entry.size > limit:
            size = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
            raise SourceError(
                f"{entry.location} holds {human_size(entry.size)}, past the limit of {size} for "
                "such a file. Divide it, or take it out of the source."
            )
