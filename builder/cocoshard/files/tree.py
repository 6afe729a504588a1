"""The files of a source as one tree, wherever each part of it lives."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.errors import SourceChangedError, SourceError
from cocoshard.storage.local import INODE, LocalStore
from cocoshard.storage.store import UNSTAMPED, Stat, Store

BLOCK_BYTES = 8 << 20
OUTPUT_FOLDER = ".cocoshard"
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


class Entry(NamedTuple):
    """One file as it was listed. It can be read in any process that can reach its store."""

    path: str
    size: int
    stamp: str
    volume: "Volume"
    # Whatever else the volume needs to find the bytes.
    address: Any = None

    @property
    def location(self) -> str:
        return self.volume.locate(self)

    def read(self) -> bytes:
        return self.volume.read(self)

    def read_large(self) -> bytes:
        """In ranges, which a remote store fetches side by side."""
        return b"".join(self.volume.blocks(self))


class Volume(Protocol):
    """A folder or an archive."""

    @property
    def store(self) -> Store: ...

    def locate(self, entry: Entry) -> str: ...

    def read(self, entry: Entry) -> bytes: ...

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        """The bytes in pieces, for a file that may not fit in memory."""

    def is_unchanged(self, entry: Entry) -> bool: ...


@dataclass(frozen=True, eq=False)
class Folder:
    store: Store
    # Where the folder stands in the tree: empty, or ending in "/".
    mount: str = ""

    def entries(self, unreadable: dict[str, str]) -> Iterator[Entry]:
        mount = self.mount

        def stepped_over(path: str, why: str) -> None:
            if not is_junk_folder(posixpath.basename(path)):
                unreadable[mount + path] = why

        stats, odd_keys = {}, {}
        for path, stat in self.store.walk_source(self._may_hold_source, stepped_over):
            if "//" in path or path[0] == "/":
                odd_keys[path] = stat
            else:
                stats[path] = stat
                yield Entry(mount + path, *stat, self)
        # A key with `//` stands where a download would put it, unless another file does.
        for key, stat in odd_keys.items():
            if (path := "/".join(filter(None, key.split("/")))) not in stats:
                stats[path] = stat
                yield Entry(mount + path, *stat, self, key)
            elif stats[path] != stat:
                raise SourceError(
                    f"{self.store.locate(key)} and another file there are both {path} but for "
                    "repeated slashes, and may differ. Remove the one that is not meant."
                )

    def entry(self, name: str) -> Entry | None:
        stat = self.store.stat(name)
        return stat and Entry(self.mount + name.lstrip("/"), stat.size, stat.stamp, self, name)

    def _may_hold_source(self, folder: str) -> bool:
        name = posixpath.basename(folder)
        # An output's folder is entered so that `Tree.add` can tell what it is.
        return name == OUTPUT_FOLDER or not is_junk_folder(name)

    def inner(self, entry: Entry) -> str:
        """The path in the store."""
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

    files: dict[str, Entry] = field(default_factory=dict)
    # Why each path that the listing could not look at or into is not in `files`.
    unreadable: dict[str, str] = field(default_factory=dict)
    # The folders below the top that `export` wrote, each ending in "/".
    exports: tuple[str, ...] = ()

    def add(self, entries: Iterable[Entry]) -> list[Entry]:
        """Add what can be part of a source: no resource forks, and no dataset built inside it."""
        kept, outputs = [], set()
        for entry in entries:
            path = f"/{entry.path}"
            if "/." in path:
                before, found, _ = path.partition(f"/{OUTPUT_FOLDER}/")
                if found and before:
                    outputs.add(f"{before[1:]}/")
                if path.endswith(f"/{EXPORT_RECEIPT}") and "/" in entry.path:
                    self.exports += (entry.path.removesuffix(EXPORT_RECEIPT),)
                if found or "/._" in path or "/.cocoshard" in path:
                    continue
            kept.append(entry)
        for output in outputs:
            start = len(output)
            kept = [
                entry
                for entry in kept
                if not (entry.path.startswith(output) and _OUTPUT_FILE.fullmatch(entry.path, start))
            ]
        self.files.update((entry.path, entry) for entry in kept)
        return kept

    def has_folder(self, folder: str) -> bool:
        prefix = f"{folder}/" if folder else ""
        return any(path.startswith(prefix) for path in self.files)

    def why_unreadable(self, path: str) -> str | None:
        """Such as "images may not be read", for a path in that folder."""
        while path and path not in self.unreadable:
            path = path.rpartition("/")[0]
        return f"{path} {self.unreadable[path]}" if path else None


def read_entries(entries: list[Entry]) -> Iterator[bytes]:
    """Each file's bytes in order; remote ones are fetched concurrently."""
    threads = max((volume.store.threads for volume in {e.volume for e in entries}), default=1)
    return map_ahead(Entry.read, entries, threads, lambda entry: entry.size)


def are_local(entries: Iterable[Entry]) -> bool:
    return all(isinstance(volume.store, LocalStore) for volume in {e.volume for e in entries})


def require_unchanged(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if not entry.volume.is_unchanged(entry):
            raise SourceChangedError.about(entry.location)


def path_parts(name: str) -> list[str]:
    """The meaningful parts of a path written on any system."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
