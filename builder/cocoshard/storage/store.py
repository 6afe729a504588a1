"""The operations that cocoshard needs of a place that holds files."""

import os
import posixpath
import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import IO, NamedTuple, cast

from cocoshard.base.errors import MissingFileError
from cocoshard.storage.faults import explained

# Starts the stamp of a file in a store that keeps no times or tags.
UNSTAMPED = "unstamped-"
# How much of a large file is read at a time.
BLOCK_BYTES = 8 << 20
_REQUEST_BYTES = 16 << 20


class Stat(NamedTuple):
    """A file's size and stamp."""

    size: int
    # Differs whenever the content may: times on a disk, the ETag in a bucket.
    stamp: str


class Store(ABC):
    """A folder, local or remote. Paths are relative to it and use `/`.

    Every failure is a `StorageError`. A file that is written appears whole or not at all.
    """

    url: str
    # How many operations are worth running at once.
    threads = 1
    # What the user should know of how the store has behaved.
    notes: tuple[str, ...] = ()
    # Whether each write must outlast a power cut before it returns. A server sees to that itself.
    is_durable = False

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes += (sentence,)

    def locate(self, path: str = "") -> str:
        """The path or URL by which users and other libraries know a file."""
        return f"{self.url.rstrip('/')}/{path}" if path else self.url

    def read_if_present(self, path: str) -> bytes | None:
        try:
            return self.read(path)
        except MissingFileError:
            return None

    def read_unchanged(self, path: str, size: int, stamp: str) -> bytes | None:
        """A file's bytes, or None if it is seen to be no longer as it was listed."""
        data = self.read_if_present(path)
        return data if data is not None and len(data) == size else None

    def write_new(self, path: str, data: bytes) -> None:
        """Write a file at a path that is free. Unlike `write`, a kill may leave it empty."""
        self.write(path, data)

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file directly in a folder, by its path in the store."""
        return {path: stat.size for path, stat in self.walk(folder, lambda _: False)}

    def walk_source(
        self, enter: Callable[[str], bool], unreadable: Callable[[str, str], None]
    ) -> Iterator[tuple[str, Stat]]:
        """Walk the whole store, and tell `unreadable` each path that is stepped over, and why."""
        return self.walk("", enter)

    def subfolders(self, folder: str) -> set[str]:
        """The folders directly in a folder, by their paths in the store."""
        found: set[str] = set()

        def note(subfolder: str) -> bool:
            found.add(subfolder)
            return False

        deque(self.walk(folder, note), maxlen=0)
        return found

    def blocks(self, path: str, start: int, end: int) -> Iterator[bytes]:
        """A range of a file, in the pieces that this store gives most quickly."""
        for at in range(start, end, _REQUEST_BYTES):
            yield self.read(path, at, min(at + _REQUEST_BYTES, end))

    def open_ranges(self, path: str, size: int, read_ahead: int = 0) -> IO[bytes]:
        """Open a file of known size, fetching only the ranges that are read."""
        from fsspec.spec import AbstractBufferedFile

        ranges = SimpleNamespace(cat_file=self.read)
        cache = "readahead" if read_ahead else "none"
        file = AbstractBufferedFile(
            ranges, path, block_size=read_ahead, cache_type=cache, size=size
        )
        return cast(IO[bytes], file)

    def copy(self, old_path: str, new_path: str) -> None:
        """Give a file a second path, in place of any file there. Its stamp may change."""
        with self.workspace(posixpath.dirname(new_path)) as folder:
            passing = os.path.join(folder, "copy")
            with explained("copy", self.locate(old_path)):
                self.fetch(old_path, passing)
            self.put(passing, new_path)

    def fetch(self, path: str, local_path: str) -> None:
        """Copy a whole file to this machine. Wrap it in `faults.explained`."""
        with self.open(path) as stored, open(local_path, "wb") as local:
            shutil.copyfileobj(stored, local, BLOCK_BYTES)

    @abstractmethod
    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        """The files under a folder, in the subfolders that `enter` accepts; none if absent."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """The size and stamp of the file at a path, or None if there is no file."""

    @abstractmethod
    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes: ...

    @abstractmethod
    def open(self, path: str) -> IO[bytes]:
        """A seekable file. Reads can fail too, so wrap them in `faults.explained`."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Write a file only if there is none, and say whether the file now holds `data`."""

    @abstractmethod
    def workspace(self, folder: str) -> AbstractContextManager[str]:
        """A local temporary folder in which to finish files that `put` will take."""

    @abstractmethod
    def put(self, local_path: str, path: str) -> None:
        """Move a finished local file into the store."""

    @abstractmethod
    def move(self, old_path: str, new_path: str) -> None: ...

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file if it is there."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None:
        """Delete a folder that holds only cocoshard's own files."""

    def flush(self, paths: Iterable[str]) -> None:  # noqa: B027
        """Make files outlast a power cut, which were written while the store was not durable."""

    def prune(self, folder: str) -> None:  # noqa: B027
        """Remove a folder if it is empty, where the store has folders at all."""
