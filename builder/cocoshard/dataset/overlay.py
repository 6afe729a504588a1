"""A temporary folder that stands for a dataset, for a change that must not touch it yet."""

import posixpath
from collections.abc import Callable, Iterator
from typing import IO

from cocoshard.dataset.manifest import File, Manifest
from cocoshard.dataset.publish import present_files
from cocoshard.dataset.versions import commit
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Stat, Store


class Overlay(LocalStore):
    """Lists a dataset's files without having them, and reads one there only when it must."""

    def __init__(self, path: str, store: Store | None, manifest: Manifest | None) -> None:
        super().__init__(path)
        # For each file that is only listed: the store that has it, and its path and size there.
        self._links: dict[str, tuple[Store, str, Stat]] = {}
        if store and manifest:
            commit(self, manifest)
            present = present_files(store, manifest)
            for file in manifest.files():
                if present.get(file.path) == file.size:
                    self.link(store, file, file.path)

    def link(self, store: Store, file: File, path: str) -> None:
        """List another store's file under a path."""
        self._links[path] = store, file.path, Stat(file.size, file.checksum)

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        for path, (_, _, stat) in list(self._links.items()):
            if posixpath.dirname(path) == folder:
                yield path, stat
        yield from super().walk(folder, enter)

    def delete(self, path: str) -> None:
        self._links.pop(path, None)
        super().delete(path)

    def move(self, old_path: str, new_path: str) -> None:
        if old_path in self._links:
            self._links[new_path] = self._links.pop(old_path)
        else:
            super().move(old_path, new_path)

    def stat(self, path: str) -> Stat | None:
        return self._links[path][2] if path in self._links else super().stat(path)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        store, place = self._holder(path)
        return store.read(place, start, end)

    def open(self, path: str) -> IO[bytes]:
        store, place = self._holder(path)
        return store.open(place)

    def blocks(self, path: str, start: int, end: int) -> Iterator[bytes]:
        store, place = self._holder(path)
        return store.blocks(place, start, end)

    def open_ranges(self, path: str, size: int, read_ahead: int = 0) -> IO[bytes]:
        store, place = self._holder(path)
        return store.open_ranges(place, size, read_ahead)

    def fetch(self, path: str, local_path: str) -> None:
        store, place = self._holder(path)
        store.fetch(place, local_path)

    def _holder(self, path: str) -> tuple[Store, str]:
        return self._links[path][:2] if path in self._links else (LocalStore(self.url), path)
