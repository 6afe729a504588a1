"""Finding another program's Parquet files, and the features that cards and info files give them."""

import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

import yaml

from cocoshard.base.errors import DatasetError, StorageError, UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.problems import Note
from cocoshard.base.values import as_list
from cocoshard.dataset import paths
from cocoshard.dataset.card import Card
from cocoshard.dataset.features import (
    MALFORMED,
    Features,
    features_from_yaml,
    parse_features,
    stored_features,
)
from cocoshard.dataset.opening import find_dataset
from cocoshard.dataset.shards import ShardReader
from cocoshard.interop.casting import datasets_leaf
from cocoshard.storage.local import LocalStore
from cocoshard.storage.locations import open_parent, open_store, protocol_of
from cocoshard.storage.store import Stat, Store

_ENDINGS = (".parquet", ".parq", ".pq")
_DESCRIBING_FILES = (paths.CARD, paths.INFOS, paths.SPLIT_INFO)


@dataclass(frozen=True)
class ParquetFiles:
    """The Parquet files at the location that a user named, and the other files around them."""

    # The folder that was named, or the one that holds the file that was.
    store: Store
    location: str
    data: dict[str, Stat]
    # The other files in and below the folder; for one file, those beside it.
    others: frozenset[str]


def find_parquet(location: PathLike, storage_options: StorageOptions) -> ParquetFiles:
    store = open_store(location, storage_options)
    if _may_be_file(store.url):
        parent, name = open_parent(location, storage_options)
        if stat := parent.stat(name):
            is_download = protocol_of(location) in ("http", "https")
            beside = () if is_download else parent.sizes("")
            return ParquetFiles(parent, store.url, {name: stat}, frozenset(beside) - {name})
    files = dict(sorted(store.walk(enter=_is_visible)))
    data = {path: stat for path, stat in files.items() if is_parquet(path)}
    return ParquetFiles(store, store.url, data, frozenset(files.keys() - data.keys()))


def is_parquet(path: str) -> bool:
    return path.lower().endswith(_ENDINGS) and not posixpath.basename(path).startswith(".")


def _may_be_file(url: str) -> bool:
    if protocol_of(url) == "file":
        return os.path.isfile(url)
    return "/" in url.partition("://")[2].strip("/") or is_parquet(url)


def _is_visible(folder: str) -> bool:
    """Whether Parquet readers enter a folder: not `_temporary`, but the partition `_year=2020`."""
    name = posixpath.basename(folder)
    return "=" in name or not name.startswith((".", "_"))


def apart_from(files: ParquetFiles, output: Store) -> ParquetFiles:
    """The input without the output folder, which may lie inside it."""
    inner, outer = (
        os.path.join(os.path.realpath(s.url) if isinstance(s, LocalStore) else s.url, "")
        for s in (output, files.store)
    )
    if inner == outer:
        raise UsageError("--output is the input's own folder. Leave it out to repair in place.")
    if not inner.startswith(outer):
        return files
    data = {path: stat for path, stat in files.data.items() if not (outer + path).startswith(inner)}
    return replace(files, data=data)


@dataclass(frozen=True, eq=False)
class Description:
    """What a card, an info file or a data file says of one configuration of a dataset."""

    location: str
    name: str
    features: Features
    # Globs of its data files, from the folder that describes it.
    patterns: tuple[str, ...] = ()

    def claims(self, path: str) -> bool:
        if self.patterns:
            return any(fnmatchcase(path, pattern) for pattern in self.patterns)
        return self.name in path.split("/")


def _read_descriptions(store: Store, path: str) -> list[Description]:
    """Read a card or an info file. One that is absent or has no features gives none."""
    if (data := store.read_if_present(path)) is None:
        return []
    location = store.locate(path)
    try:
        if path.endswith(paths.CARD):
            return list(_in_card(data, location))
        infos = json.loads(data) if path.endswith(paths.INFOS) else {"default": json.loads(data)}
        return [
            Description(location, name, parse_features(info["features"], datasets_leaf))
            for name, info in infos.items()
            if info.get("features")
        ]
    except (*MALFORMED, yaml.YAMLError) as error:
        raise DatasetError(f"The features in {location} cannot be read ({error!r}).") from None


def choose(found: Iterable[Description], columns: Set[str], path: str) -> Description | None:
    """The configuration that a data file belongs to. A tie between unlike ones is an error."""
    merits = {
        item: (item.claims(path), shared, -len(item.features))
        for item in found
        if (shared := len(item.features.keys() & columns))
    }
    best = max(merits, key=merits.__getitem__, default=None)
    for other in merits:
        if best and merits[other] == merits[best] and other.features != best.features:
            raise DatasetError(
                f"{best.location} does not say whether {path} belongs to the configuration "
                f"{best.name!r} or {other.name!r}."
            )
    return best


def describe(location: PathLike, storage_options: StorageOptions) -> list[Description]:
    """The features of each configuration of a dataset, whichever program wrote it."""
    if dataset := find_dataset(location, storage_options):
        features = parse_features(dataset.manifest.features, datasets_leaf)
        return [Description(dataset.store.url, "default", features)]
    files = find_parquet(location, storage_options)
    store = files.store
    if files.location == store.url:
        of_splits = [p for p in sorted(files.others) if p.partition("/")[2] == paths.SPLIT_INFO]
        names = [name for name in _DESCRIBING_FILES if name in files.others] + of_splits[:1]
    else:
        names = [name for name in files.data if name.endswith((".json", ".md"))]
    for name in names:
        if found := _read_descriptions(store, name):
            return found
    first = next(iter(files.data), None)
    if first and (features := stored_features(ShardReader(store, first).schema(), datasets_leaf)):
        return [Description(store.locate(first), "default", features)]
    raise DatasetError(
        f"{location} does not exist, or does not say what its features are: no card, "
        "dataset_infos.json, dataset_info.json or Parquet file there has them. Give a dataset "
        "that still loads with its images."
    )


class NearbyDescriptions:
    """The cards and info files in the data files' folders, and in those above them."""

    def __init__(self, files: ParquetFiles, storage_options: StorageOptions, warn: Note) -> None:
        self._files, self._warn = files, warn
        self._parent, self._name = open_parent(files.store.url, storage_options)
        self._read = cache(self._read_once)

    def describing(self, path: str, columns: Set[str]) -> Description | None:
        """The nearest description that fits a data file with these columns."""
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
            for name in _DESCRIBING_FILES:
                if (beside := posixpath.join(*parts[:depth], name)) in self._files.others:
                    yield self._read(self._files.store, beside), "/".join(parts[depth:])
        if self._parent.url.endswith("://"):  # A bucket has no folder above it.
            return
        # Outside the folder that was named, a description may well be about something else.
        relative = f"{self._name}/{path}"
        for name in _DESCRIBING_FILES:
            found = self._read(self._parent, name)
            yield [d for d in found if self._name == paths.DATA or d.claims(relative)], relative

    def _read_once(self, store: Store, path: str) -> list[Description]:
        try:
            return _read_descriptions(store, path)
        except (DatasetError, StorageError) as error:
            if store is not self._parent:
                self._warn(f"{error} It was not used.")
            return []


def _in_card(data: bytes, location: str) -> Iterator[Description]:
    header = yaml.safe_load("".join(Card.parse(data, location).blocks.values())) or {}
    configs = {config.get("config_name"): config for config in as_list(header.get("configs"))}
    for info in as_list(header.get("dataset_info")):
        name = info.get("config_name", "default")
        files = as_list(configs.get(name, {}).get("data_files"))
        patterns = (p for f in files for p in as_list(f["path"] if type(f) is dict else f))
        if info.get("features"):
            features = parse_features(features_from_yaml(info["features"]), datasets_leaf)
            yield Description(location, str(name), features, tuple(map(str, patterns)))
