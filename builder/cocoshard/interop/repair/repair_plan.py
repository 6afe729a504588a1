"""From a path to its Parquet files, their known features, and what each should become."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import pyarrow as pa

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.errors import DatasetError, StorageError, UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.progress import progress
from cocoshard.base.text import listed, shown
from cocoshard.dataset import paths
from cocoshard.dataset.commits import read_latest
from cocoshard.dataset.integrity import file_fault
from cocoshard.dataset.opening import find_dataset
from cocoshard.dataset.shard_reader import ShardReader
from cocoshard.interop.feature_tree import parse_features, stored_features
from cocoshard.interop.repair.descriptions import (
    DESCRIBING_FILES,
    Description,
    choose,
    read_descriptions,
)
from cocoshard.interop.repair.diagnosis import Diagnosis, FeatureHints, RepairPlan
from cocoshard.storage.local import LocalStore
from cocoshard.storage.locations import open_parent, open_store, protocol_of
from cocoshard.storage.store import Stat, Store

_ENDINGS = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class ParquetFiles:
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


def no_parquet_error(location: str) -> DatasetError:
    return DatasetError(
        f"{location} does not exist, or holds no file that ends in .parquet. Check the path."
    )


def is_parquet(path: str) -> bool:
    return path.lower().endswith(_ENDINGS) and not posixpath.basename(path).startswith(".")


def _may_be_file(url: str) -> bool:
    if protocol_of(url) == "file":
        return os.path.isfile(url)
    return "/" in url.partition("://")[2].strip("/") or is_parquet(url)


def _is_visible(folder: str) -> bool:
    """As Parquet readers see it: `_temporary` is hidden, and the partition `_year=2020` is not."""
    name = posixpath.basename(folder)
    return "=" in name or not name.startswith((".", "_"))


def _described_at(location: PathLike, storage_options: StorageOptions) -> list[Description]:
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
        features = stored_features(ShardReader(store, path).schema())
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


def describe(location: PathLike, storage_options: StorageOptions) -> list[Description]:
    """The features of each configuration of any dataset."""
    if dataset := find_dataset(location, storage_options):
        features = parse_features(dataset.manifest.features)
        return [Description(dataset.store.url, "default", features)]
    if found := _described_at(location, storage_options):
        return found
    raise DatasetError(
        f"{location} does not exist, or does not say what its features are: no card, "
        "dataset_infos.json, dataset_info.json or Parquet file there has them. Give a dataset "
        "that still loads with its images."
    )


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
    return replace(
        files, data={p: s for p, s in files.data.items() if not (outer + p).startswith(inner)}
    )


def plan_repairs(
    files: ParquetFiles,
    like: Sequence[Description],
    image_columns: Sequence[str],
    storage_options: StorageOptions,
    warn: Callable[[str], None],
) -> list[RepairPlan]:
    store, schemas = files.store, _schemas(files, like, image_columns)
    neighbours = Neighbours(files, storage_options, warn)
    # A folder may hold several tables, such as the configurations of a dataset.
    tables: dict[object, dict[str, pa.Schema]] = defaultdict(dict)
    hints = {}
    for path, schema in schemas.items():
        given, nearby = choose(like, schema.names, path), neighbours.describing(path, schema.names)
        key = frozenset(schema.names), id(given), id(nearby)
        tables[key][path] = schema
        hints[key] = FeatureHints(given.features if given else {}, nearby, image_columns)
    with progress("Examining", len(schemas), "file") as advance:
        diagnoses = (Diagnosis(store, tables[key], known, warn) for key, known in hints.items())
        return [plan for diagnosis in diagnoses for plan in diagnosis.plans(advance)]


def _schemas(
    files: ParquetFiles, like: Sequence[Description], image_columns: Sequence[str]
) -> dict[str, pa.Schema]:
    store = files.store
    found = map_ahead(
        lambda path: ShardReader(store, path).schema(), files.data, min(8, store.threads)
    )
    schemas = dict(zip(files.data, found, strict=True))
    for path, schema in schemas.items():
        if len(set(schema.names)) < len(schema):
            raise DatasetError(f"{store.locate(path)} has two columns of one name. Rename one.")
    columns = dict.fromkeys(name for schema in schemas.values() for name in schema.names)
    has = f"Its columns are {listed(map(shown, columns), 20)}."
    for name in image_columns:
        if name not in columns:
            raise DatasetError(f"{files.location} has no column {shown(name)}. {has}")
    if like and not any(columns.keys() & description.features.keys() for description in like):
        raise DatasetError(
            f"{files.location} has none of the columns of {like[0].location}. {has} Check --like."
        )
    return schemas


def outdated_descriptions(plans: Sequence[RepairPlan]) -> Iterator[str]:
    """`load_dataset` believes a folder's card above its files, and the card is not ours to edit."""
    for plan in plans:
        if plan.nearby and not plan.nearby.location.endswith(paths.SPLIT_INFO):
            said, found = plan.nearby.features, plan.features
            if names := [name for name in found | said if said.get(name) != found.get(name)]:
                yield (
                    f"{plan.nearby.location} differs from the files in {listed(map(shown, names))}."
                    " Update or remove its features, which load_dataset(folder) follows."
                )


def require_unmanaged(
    files: ParquetFiles, plans: Sequence[RepairPlan], storage_options: StorageOptions
) -> None:
    """Refuse to change files in place whose sizes or checksums a table format has recorded."""
    changing = [plan.path for plan in plans if plan.damaged]
    store, remedy = files.store, "Write the repaired files elsewhere with --output."
    if changing and store.sizes("_delta_log"):
        raise DatasetError(f"{store.url} is a Delta table, whose log lists its files. {remedy}")
    for folder in {os.path.dirname(store.locate(path)) for path in changing}:
        if posixpath.basename(folder) != paths.DATA:
            continue
        root, _ = open_parent(folder, storage_options)
        try:
            manifest = None if root.url.endswith("://") else read_latest(root)
        except StorageError:  # The folder above need not be open to this user.
            continue
        built = {root.locate(file.path): file for file in manifest.files()} if manifest else {}
        for location in map(store.locate, changing):
            if location in built and not file_fault(root, built[location]):
                raise DatasetError(
                    f"{location} is an intact shard of a dataset that cocoshard built, and these "
                    f"options would change it. {remedy}"
                )
