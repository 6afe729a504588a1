"""One commit of a repo, as a store that cannot change."""

import io
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, Any

from cocoshard.base.errors import MissingFileError, StorageError
from cocoshard.hub.address import Address
from cocoshard.hub.repo import Repo
from cocoshard.storage.read_only import ReadOnly
from cocoshard.storage.store import Stat, Store

# A row group's small columns lie side by side, and one request should get them all.
_READ_AHEAD = 1 << 20


class Snapshot(ReadOnly, Store):
    threads = 8

    def __init__(self, repo: Repo) -> None:
        self.repo, self.url = repo, repo.address.url
        try:
            self.head = repo.head()
        except StorageError as error:
            if not repo.address.is_guess:
                raise
            raise type(error)(
                f"The path {repo.address.repo_id} does not exist, so it was taken for a dataset "
                f"on the Hub. {error}"
            ) from error
        self._folders: dict[str, dict[str, Stat | None]] = {}

    def locate(self, path: str = "") -> str:
        pinned = Address(self.repo.address.repo_id, self.head.commit)
        return f"{pinned.url}/{path}" if path else self.url

    def entries(self, folder: str) -> dict[str, Stat | None]:
        if folder not in self._folders:
            self._folders[folder] = self.repo.entries(self.head.commit, folder)
        return self._folders[folder]

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        for path, stat in self.entries(folder).items():
            if stat is not None:
                yield path, stat
            elif enter(path):
                yield from self.walk(path, enter)

    def stat(self, path: str) -> Stat | None:
        return self.entries(posixpath.dirname(path)).get(path)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        size = self._size(path)
        end = size if end is None else min(end, size)
        return self.repo.download(self.head.commit, path, start, end) if start < end else b""

    def open(self, path: str) -> IO[bytes]:
        return io.BufferedReader(_RangedFile(self, path, self._size(path)), _READ_AHEAD)

    def _size(self, path: str) -> int:
        if (stat := self.stat(path)) is None:
            raise MissingFileError(
                f"Cannot read {self.locate(path)}: it does not exist. Push the dataset again."
            )
        return stat.size


class _RangedFile(io.RawIOBase):
    def __init__(self, store: Store, path: str, size: int) -> None:
        self._store, self._path, self._size, self._position = store, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        data = self._store.read(self._path, self._position, self._position + count)
        self._position += len(data)
        return data
