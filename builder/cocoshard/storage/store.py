"""The operations that cocoshard needs of a place that holds files."""

import os
import posixpath
import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from types import SimpleNamespace
from typing import IO, NamedTuple, cast

from cocoshard.base.errors import MissingFileError
from cocoshard.storage.faults import explained

# Starts the stamp of a file in a store that keeps no times or tags.
UNSTAMPED = "unstamped-"


class Stat(NamedTuple):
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

    @cached_property
    def notes(self) -> list[str]:
        """What the user should know of how the store has behaved."""
        return []

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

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
        """For a path that is free, where a kill may leave an empty file."""
        self.write(path, data)

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file directly in a folder, by its path in the store."""
        return {path: stat.size for path, stat in self.walk(folder, lambda _: False)}

    def walk_source(
        self, enter: Callable[[str], bool], unreadable: Callable[[str, str], None]
    ) -> Iterator[tuple[str, Stat]]:
        """Like `walk`, and `unreadable` is told each path that it steps over, and why."""
        return self.walk("", enter)

    def subfolders(self, folder: str) -> set[str]:
        """The folders directly in a folder, by their paths in the store."""
        found: set[str] = set()

        def note(subfolder: str) -> bool:
            found.add(subfolder)
            return False

        deque(self.walk(folder, note), maxlen=0)
        return found

    def open_ranges(self, path: str, size: int, read_ahead: int = 0) -> IO[bytes]:
        """Like `open`, but it fetches only what is asked for, and each fetch is a `read`."""
        from fsspec.spec import AbstractBufferedFile

        ranges = SimpleNamespace(cat_file=self.read)
        cache = "readahead" if read_ahead else "none"
        file = AbstractBufferedFile(
            ranges, path, block_size=read_ahead, cache_type=cache, size=size
        )
        return cast(IO[bytes], file)

    def copy(self, old_path: str, new_path: str) -> None:
        """Give a file a second path, in place of any file there. The first one's stamp may change.

        Here the bytes pass through this machine; stores that can spare that do.
        """
        with self.workspace(posixpath.dirname(new_path)) as folder:
            passing = os.path.join(folder, "copy")
            with (
                explained("copy", self.locate(old_path)),
                self.open(old_path) as old,
                open(passing, "wb") as new,
            ):
                shutil.copyfileobj(old, new, 1 << 20)
            self.put(passing, new_path)

    @abstractmethod
    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        """The files under a folder, in the subfolders that `enter` accepts; none if absent."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """None unless there is a file at the path."""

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

    def prune(self, folder: str) -> None:  # noqa: B027
        """Remove a folder if it is empty, where the store has folders at all."""
