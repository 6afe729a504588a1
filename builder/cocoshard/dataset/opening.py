"""A built dataset, and opening one wherever it is."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from cocoshard.base.errors import DatasetError, MissingFileError, UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.problems import Problems, StoredProblem
from cocoshard.base.split_names import split_name
from cocoshard.base.text import listed
from cocoshard.base.values import loads
from cocoshard.base.workers import map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.features import schema_of
from cocoshard.dataset.groups import Groups
from cocoshard.dataset.history import OFFSET, KeptFiles, VersionStore
from cocoshard.dataset.manifest import (
    COVERED_PROBLEMS,
    File,
    History,
    Manifest,
    Shard,
    checksum,
    decode_manifest,
)
from cocoshard.dataset.pictures import Holder, entries_of
from cocoshard.dataset.row_hashes import cell_columns, of_cells
from cocoshard.dataset.row_index import SCHEMA, Indexing, RowIndexer, joined_index
from cocoshard.dataset.shards import ShardReader, measure
from cocoshard.dataset.versions import (
    find_version,
    latest_generation,
    lost_file_error,
    read_commit,
    read_latest,
)
from cocoshard.rows.columns import NAME_KEYS
from cocoshard.rows.restore import Restorer, RoleFile
from cocoshard.storage.faults import explained
from cocoshard.storage.locations import (
    find_address,
    is_single_file,
    open_store,
    path_text,
    token_in,
)
from cocoshard.storage.store import BLOCK_BYTES, Store


@dataclass(frozen=True)
class Dataset:
    """One commit of a dataset, and the store that has its files."""

    store: Store
    manifest: Manifest

    def splits(self, only: str | None = None) -> dict[str, list[Shard]]:
        splits = self.manifest.splits()
        if only is None:
            return splits
        name = only if only in splits else split_name(only)
        if name not in splits:
            raise DatasetError(f"{self.store.url} has no split {only!r}. It has {listed(splits)}.")
        return {name: splits[name]}

    def reader(self, shard: Shard) -> ShardReader:
        form = self.manifest.main_format
        return ShardReader(self.store, shard.files[form].path, form, shard.files[form].size)

    def batches(
        self, shard: Shard, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        return self.reader(shard).batches(columns)

    def attachment(self, kind: str) -> bytes:
        """An attachment's bytes, from its spare copy if need be, or as it waits to be published."""
        file: File = self.manifest.attachments[kind]
        spare = (self.manifest.history or History()).spares.get(kind)
        staged = paths.staged_path(self.manifest.generation, file)
        for path in (file.path, *([spare.path] if spare else ()), staged):
            data = self.store.read_if_present(path)
            if data is not None and checksum(data) == file.checksum:
                return data
        is_there = self.store.stat(file.path)
        raise lost_file_error(self.store, file.path, "is damaged" if is_there else "is missing")

    def tables(self) -> Any:
        return loads(self.attachment("tables"))

    def contact_sheet(self) -> bytes | None:
        has_one = "contact-sheet" in self.manifest.attachments
        return self.attachment("contact-sheet") if has_one else None

    def covered_problems(self) -> bytes:
        """As JSON Lines, the problems of annotations that another source overrides."""
        with suppress(DatasetError, MissingFileError, KeyError):  # No row depends on them.
            return self.attachment(COVERED_PROBLEMS)
        return b""

    def problems(self) -> list[StoredProblem]:
        return list(self.problem_log().stored())

    def problem_log(self) -> Problems:
        with suppress(DatasetError, MissingFileError):  # No row depends on them.
            return self.stored_problems()
        return Problems()

    def stored_problems(self) -> Problems:
        file = self.manifest.attachments["problems"]
        if file.size <= BLOCK_BYTES:
            return Problems.parse(self.attachment("problems").splitlines())
        with explained("read", self.store.locate(file.path)), self.store.open(file.path) as lines:
            if measure(lines)[1] != file.checksum:
                raise lost_file_error(self.store, file.path, "is damaged")
            lines.seek(0)
            return Problems.parse(lines)

    @cached_property
    def stored_index(self) -> pa.Table | None:
        """The row index, unless it is lost or the dataset is from before there was one."""
        with suppress(DatasetError, MissingFileError):
            if "rows" in self.manifest.attachments:
                data = self.attachment("rows")
                names = pq.read_schema(pa.BufferReader(data)).names
                if names == SCHEMA.names[:-1]:
                    return self._upgraded(joined_index([data], SCHEMA.remove(len(names))))
                return joined_index([data]) if names == SCHEMA.names else None
        return None

    def _upgraded(self, index: pa.Table) -> pa.Table:
        """Format 2's index, which lacks a column, and takes a table's `path` for a mere name."""
        index = index.append_column(SCHEMA[-1], pa.nulls(len(index), SCHEMA[-1].type))
        unhashed, names = self.indexing().name_columns, self.manifest.features
        if not set(NAME_KEYS[1:]).intersection(cells := cell_columns(names, unhashed)):
            return index
        shards = (shard for shard in self.manifest.shards if shard.rows)
        hashes = [of_cells(batch, unhashed) for s in shards for batch in self.batches(s, cells)]
        place = SCHEMA.get_field_index("cells_hash")
        return index.set_column(place, SCHEMA[place], pa.array(np.concatenate(hashes)))

    @cached_property
    def row_index(self) -> pa.Table:
        """The stored row index, or else one that is made from the shards that can be read."""
        if (stored := self.stored_index) is not None:
            return stored
        tables, indexing = [SCHEMA.empty_table()], self.indexing()
        for split, shards in self.manifest.splits().items():
            for shard in shards:
                indexer = RowIndexer(split, shard.label, indexing)
                with suppress(DatasetError, MissingFileError):
                    for batch in self.batches(shard):
                        indexer.add(batch)
                tables.append(indexer.table())
        return pa.concat_tables(tables)

    def index_of(self, shard: Shard) -> pa.Table:
        """A shard's part of the row index."""
        index = self.row_index
        if len(index) == self._starts[-1]:
            return index.slice(self._starts[self._numbers[shard.split, shard.label]], shard.rows)
        return index.filter((pc.field("split") == shard.split) & (pc.field("shard") == shard.label))

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((shard.rows for shard in self.manifest.shards), initial=0))

    @cached_property
    def _numbers(self) -> dict[tuple[str, str], int]:
        return {(shard.split, shard.label): n for n, shard in enumerate(self.manifest.shards)}

    def holder(self, shard: Shard) -> Holder:
        files = {form: shard.files[form] for form in sorted(shard.files, reverse=True)}
        return Holder(self.store, entries_of(self.index_of(shard)), files)

    def holders(self) -> list[Holder]:
        return [self.holder(shard) for shard in self.manifest.shards if shard.rows]

    @cached_property
    def history(self) -> KeptFiles:
        return KeptFiles(self.store, self.manifest.history, self.holders)

    def indexing(self) -> Indexing:
        return Indexing.of(self.manifest.class_names, self.manifest.origins)

    def groups(self) -> Groups:
        with suppress(DatasetError, MissingFileError, KeyError):  # The rows show where they are.
            return Groups(self.attachment("groups"))
        return Groups()

    def at(self, revision: int | str | None) -> "Dataset":
        """A version, by its number or its tag; with neither, the last that differs from this."""
        store, manifest = self.store, self.manifest
        version = find_version(store.url, manifest, revision)
        if version.number == manifest.generation:
            return self
        # Its own earlier ones are there only if this commit keeps them too.
        versions = tuple(v for v in manifest.versions if v.number < version.number)
        own = {"versions": versions, "tags": manifest.tags, "history": None}
        if version.commit:
            store = _hub_at(store, version.commit)
            return Dataset(store, replace(read_commit(store, version.number), **own))
        if not manifest.history:  # Format 2 has the files whole.
            earlier, present = read_commit(store, version.number), store.sizes(paths.PRIVATE)
            kept = ((file.path, paths.kept_path(file.path)) for file in earlier.files())
            places = {path: (store, place) for path, place in kept if place in present}
            return Dataset(VersionStore(store, places), replace(earlier, **own))
        history, path = self.history, paths.commit_path(version.number)
        earlier = replace(decode_manifest(history.read(path), store.locate(path)), **own)
        files = {file.path: file for file in earlier.files() if file.path in history.entries}
        lost = {file.path for file in set(earlier.files()) - set(manifest.files())} - files.keys()
        places = {path: (store, paths.kept_path(path)) for path in lost}
        return Assembled(VersionStore(store, places, history, files), earlier, self._part_of, self)

    def _part_of(self, shard: Shard) -> pa.Table:
        """The part of the row index for a shard of any version."""
        (file,) = shard.files.values()
        if own := [own for own in self.manifest.shards if file in own.files.values()]:
            return self.index_of(own[0])
        return self.history.index(file.path).drop_columns(OFFSET)

    def every_index(self) -> Iterator[pa.Table]:
        """The rows that any version has, in parts. Some come more than once."""
        yield self.row_index
        for path in self.history.shard_paths():
            with suppress(DatasetError):
                yield self.history.index(path).drop_columns(OFFSET)
        for version in () if self.manifest.history else self.manifest.versions:
            with suppress(DatasetError, MissingFileError):
                yield self.at(version.number).row_index

    def restorer(self) -> Restorer:
        origin = self.manifest.origin
        files: dict[str, dict[str, RoleFile]] = {}
        for file in origin.files:
            files.setdefault(file.split, {})[file.role] = RoleFile(file.path, file.usual_for)
        return Restorer(files, origin.image_keys, origin.empty_masks)

    def schema(self) -> pa.Schema:
        return schema_of(self.manifest.features)


@dataclass(frozen=True)
class Assembled(Dataset):
    """A version whose row index is not stored in one piece."""

    part_of: Callable[[Shard], pa.Table]
    # The dataset that has the versions before it.
    latest: Dataset

    def index_of(self, shard: Shard) -> pa.Table:
        return self.part_of(shard) if shard.rows else SCHEMA.empty_table()

    @cached_property
    def stored_index(self) -> pa.Table:
        parts = map_ahead(self.index_of, self.manifest.shards, self.store.threads)
        return pa.concat_tables([SCHEMA.empty_table(), *parts])

    def at(self, revision: int | str | None) -> Dataset:
        return self.latest.at(find_version(self.store.url, self.manifest, revision).number)


def open_dataset(location: PathLike, storage_options: StorageOptions) -> Dataset:
    if dataset := _named_version(location, storage_options):
        return dataset
    store = dataset_store(location, storage_options)
    if (dataset := dataset_in(store)) is None:
        raise no_dataset_error(store)
    return dataset


def no_dataset_error(store: Store) -> DatasetError:
    return DatasetError(
        f"{store.url} is not a dataset that cocoshard built: it has no {paths.COMMITS}. "
        "Check the path, and copy hidden folders too when you move a dataset. If it is a "
        "source, `cocoshard build` makes a dataset of it."
    )


def split_version(
    location: PathLike, storage_options: StorageOptions
) -> tuple[PathLike, int | str | None]:
    """`DATASET@N` or `DATASET@TAG` as its two parts, unless a folder is itself named so."""
    found = re.fullmatch(r"(?!\w+://[^/]*/?$)(.+)@([\w.-]+)/?", path_text(location), re.DOTALL)
    if not found or is_single_file(found[1]):
        return location, None
    revision = revision_of(found[2])
    if find_address(location):  # The Hub knows its own tags.
        return (found[1], revision) if type(revision) is int else (location, None)
    if is_single_file(location) or any(open_store(location, storage_options).walk()):
        return location, None
    is_dataset = latest_generation(open_store(found[1], storage_options))
    return (found[1], revision) if is_dataset else (location, None)


def named_revision(
    location: PathLike, given: int | str | None, storage_options: StorageOptions
) -> tuple[PathLike, int | str | None]:
    """A dataset's place, and the one version that its name or an option gives, if either does."""
    place, named = split_version(location, storage_options)
    revision = named if given is None else revision_of(given)
    if type(revision) not in (int, str, type(None)) or named not in (None, revision):
        raise UsageError(f"Name one version, by its number or tag; got {location} and {given!r}.")
    return place, revision


def revision_of(text: int | str) -> int | str:
    """A version's number, or else its tag."""
    return int(text) if re.fullmatch(r"[0-9]{1,8}", str(text)) else text


def _named_version(location: PathLike, storage_options: StorageOptions) -> Dataset | None:
    place, number = split_version(location, storage_options)
    if number is None or (dataset := dataset_in(dataset_store(place, storage_options))) is None:
        return None
    # On the Hub a number may also be a tag.
    numbers = [dataset.manifest.generation, *(v.number for v in dataset.manifest.versions)]
    if number not in numbers and find_address(location):
        with suppress(MissingFileError):
            return dataset_in(dataset_store(location, storage_options))
    return dataset.at(number)


def find_dataset(
    location: PathLike, storage_options: StorageOptions, may_be_foreign: bool = False
) -> Dataset | None:
    """The dataset at a location, or None if that may be a source instead."""
    if is_single_file(location):
        return None
    if (address := find_address(location)) and address.is_guess and not may_be_foreign:
        return open_dataset(location, storage_options)
    named = _named_version(location, storage_options)
    return named or dataset_in(dataset_store(location, storage_options))


def dataset_in(store: Store) -> Dataset | None:
    manifest = read_latest(store)
    return Dataset(store, manifest) if manifest else None


def dataset_store(location: PathLike, storage_options: StorageOptions) -> Store:
    """A location's store. A repo is read at one commit, so that no push comes between files."""
    if (address := find_address(location)) is None:
        return open_store(location, storage_options)
    # Imported here, because the Hub's client is slow to import and few commands need it.
    from cocoshard.storage.hub import HubSnapshot, Repo

    return HubSnapshot(Repo(address, token_in(storage_options)))


def _hub_at(store: Store, commit: str) -> Store:
    from cocoshard.storage.hub import HubSnapshot

    if not isinstance(store, HubSnapshot):
        raise DatasetError(
            f"{store.url} is a copy of a repo on the Hub, which has its earlier versions. "
            "Name that."
        )
    return store.at(commit)


def writable_location(location: PathLike, storage_options: StorageOptions) -> PathLike:
    """Where an existing dataset is changed. A bare ORG/NAME that is no folder is a repo."""
    url = open_dataset(location, storage_options).store.url
    return url if find_address(location) else location
