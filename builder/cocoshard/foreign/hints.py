"""Where the features of files that lost theirs can be learned."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from cocoshard.base.errors import DatasetError, StorageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.foreign.descriptions import (
    DESCRIBING_FILES,
    Description,
    choose,
    read_descriptions,
)
from cocoshard.foreign.features import stored_features
from cocoshard.foreign.parquet_files import ParquetFiles, find_parquet
from cocoshard.foreign.reading import read_schema
from cocoshard.output import paths
from cocoshard.storage.places import open_parent
from cocoshard.storage.store import Store


def described_at(location: PathLike, storage_options: StorageOptions) -> list[Description]:
    """The configurations of a dataset that cocoshard did not build, or of one of its files."""
    files = find_parquet(location, storage_options)
    store = files.store
    if files.location == store.url:
        of_splits = [p for p in sorted(files.others) if p.partition("/")[2] == paths.SPLIT_INFO]
        names = [name for name in DESCRIBING_FILES if name in files.others] + of_splits[:1]
    else:
        names = [name for name in files.data if name.endswith((".json", ".md"))]
    for name in names:
        if found := read_descriptions(store, name):
            return found
    for path in files.data:
        features = stored_features(read_schema(store, path))
        return [Description(store.locate(path), "default", features)] if features else []
    return []


class Neighbours:
    """The cards and info files in the data files' folders, and in those above them."""

    def __init__(
        self, files: ParquetFiles, storage_options: StorageOptions, warn: Callable[[str], None]
    ) -> None:
        self._files, self._warn = files, warn
        self._parent, self._name = open_parent(files.store.url, storage_options)
        self._read = cache(self._read_once)

    def describing(self, path: str, columns: Sequence[str]) -> Description | None:
        try:
            for found, relative in self._nearest_first(path):
                if description := choose(found, columns, relative):
                    return description
        except DatasetError as error:
            self._warn(f"{error} It was not used; name the features with --like.")
        return None

    def _nearest_first(self, path: str) -> Iterator[tuple[list[Description], str]]:
        parts = path.split("/")
        for depth in reversed(range(len(parts))):
            for name in DESCRIBING_FILES:
                if (beside := posixpath.join(*parts[:depth], name)) in self._files.others:
                    yield self._read(self._files.store, beside), "/".join(parts[depth:])
        # Outside the folder that was named, a description may well be about something else.
        relative = f"{self._name}/{path}"
        for name in DESCRIBING_FILES if not self._parent.url.endswith("://") else ():
            found = self._read(self._parent, name)
            yield [d for d in found if self._name == paths.DATA or d.claims(relative)], relative

    def _read_once(self, store: Store, path: str) -> list[Description]:
        try:
            return read_descriptions(store, path)
        except (DatasetError, StorageError) as error:
            if store is not self._parent:
                self._warn(f"{error} It was not used.")
            return []
