"""What object stores share: a flat listing, writes that are whole, and a create on condition."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from cocoshard.base.errors import MissingFileError, StorageError
from cocoshard.storage.faults import status_of
from cocoshard.storage.remote import RemoteStore
from cocoshard.storage.store import Stat

T = TypeVar("T")

# How servers say that they do not know a header.
_NOT_UNDERSTOOD = (400, 405, 501)


class Page(NamedTuple):
    files: list[tuple[str, Stat]]
    prefixes: list[str]
    next_token: str | None


class BucketStore(RemoteStore):
    """Keys are sent as they are, and not as fsspec paths, in which `?`, `#` and `//` have meanings.

    Nor is fsspec's listing used, which takes a missing bucket for an empty folder.
    """

    def _request(self, action: str, path: str, request: Callable[[str, str], T]) -> T:
        """`request` gets the bucket and the key."""
        return self._call(action, path, lambda full: request(*full.partition("/")[::2]))

    def _pages(self, folder: str, is_deep: bool) -> Iterator[Page]:
        token = None

        def next_page(bucket: str, key: str) -> Page:
            return self._page(bucket, key and f"{key}/", None if is_deep else "/", token)

        while True:
            yield (page := self._request("list", folder, next_page))
            if not (token := page.next_token):
                return

    def _files(self, folder: str, is_deep: bool) -> Iterator[tuple[str, Stat]]:
        start = self._key_start()
        for page in self._pages(folder, is_deep):
            yield from ((key[start:], stat) for key, stat in page.files if not key.endswith("/"))

    def _key_start(self) -> int:
        """Where in a key the path in this store begins."""
        root = self._full("").partition("/")[2]
        return len(root) + bool(root)

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        return (file for file in self._files(folder, True) if _is_entered(file[0], folder, enter))

    def sizes(self, folder: str) -> dict[str, int]:
        return {path: stat.size for path, stat in self._files(folder, False)}

    def subfolders(self, folder: str) -> set[str]:
        start = self._key_start()
        return {name[start:-1] for page in self._pages(folder, False) for name in page.prefixes}

    def stat(self, path: str) -> Stat | None:
        try:
            return self._request("read", path, self._head)
        except MissingFileError:
            return None

    def read_unchanged(self, path: str, size: int, stamp: str) -> bytes | None:
        try:
            data = self._request("read", path, lambda b, k: self._get_unchanged(b, k, stamp))
        except MissingFileError:
            return None
        return data if data is not None and len(data) == size else None

    def write(self, path: str, data: bytes) -> None:
        self._write(path, data, is_new=False)

    def create(self, path: str, data: bytes) -> bool:
        # Some servers ignore the condition, and would write over an earlier winner.
        if (found := self.read_if_present(path)) is not None:
            return found == data
        try:
            self._write(path, data, is_new=True)
        except StorageError as error:
            # Servers refuse in different words, and a write whose reply was lost may have
            # landed. Only the object itself tells.
            if (found := self.read_if_present(path)) is not None:
                return found == data
            if status_of(error) not in _NOT_UNDERSTOOD:
                raise
            self.write(path, data)
            self.note(
                f"The server of {self.url} refuses conditional writes (If-None-Match), so it "
                "cannot keep two writers apart. Let only one command at a time write there."
            )
            return self.read(path) == data
        return True

    def put(self, local_path: str, path: str) -> None:
        self._put(local_path, path)
        os.remove(local_path)

    def move(self, old_path: str, new_path: str) -> None:
        self.copy(old_path, new_path)
        self.delete(old_path)

    @abstractmethod
    def _page(self, bucket: str, prefix: str, delimiter: str | None, token: str | None) -> Page: ...

    @abstractmethod
    def _head(self, bucket: str, key: str) -> Stat | None: ...

    @abstractmethod
    def _get_unchanged(self, bucket: str, key: str, stamp: str) -> bytes | None: ...

    @abstractmethod
    def _write(self, path: str, data: bytes, is_new: bool) -> None:
        """With `is_new`, the server is to refuse if there is such an object."""

    @abstractmethod
    def _put(self, local_path: str, path: str) -> None: ...


def _is_entered(path: str, folder: str, enter: Callable[[str], bool]) -> bool:
    """Whether `walk` reaches a path, although a bucket lists everything under a prefix at once."""
    position = len(folder)
    while (position := path.find("/", position + 1)) > 0:
        if not enter(path[:position]):
            return False
    return True
