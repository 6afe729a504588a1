"""A built dataset, and opening one wherever it is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.problems import Problem
from cocoshard.base.split_names import split_name
from cocoshard.base.text import listed
from cocoshard.base.values import dumps, loads
from cocoshard.dataset import paths
from cocoshard.dataset.commits import read_latest
from cocoshard.dataset.features import schema_of
from cocoshard.dataset.manifest import File, Manifest, Shard, checksum
from cocoshard.dataset.row_index import SCHEMA, RowIndexer, decode_index
from cocoshard.dataset.shard_reader import ShardReader
from cocoshard.files.listing import is_single_file
from cocoshard.schema.extra import home_split
from cocoshard.schema.restore import Restorer
from cocoshard.storage.hub_address import find_address, token_in
from cocoshard.storage.locations import open_store
from cocoshard.storage.store import Store

# A problem, with the key of the shard that found it if one did.
StoredProblem = tuple[Problem, str | None]


@dataclass(frozen=True)
class Dataset:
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
        file: File = self.manifest.attachments[kind]
        data = self.store.read(file.path)
        if checksum(data) != file.checksum:
            raise DatasetError(
                f"{self.store.locate(file.path)} is damaged. Delete it, and build again."
            )
        return data

    def tables(self) -> Any:
        return loads(self.attachment("tables"))

    def problems(self) -> list[StoredProblem]:
        lines = map(loads, self.attachment("problems").splitlines())
        return [
            (Problem(**{k: v for k, v in line.items() if k != "shard"}), line.get("shard"))
            for line in lines
        ]

    def stored_index(self) -> pa.Table | None:
        """None if it is lost, or if the dataset is from before there was one."""
        with suppress(DatasetError, MissingFileError):
            if "rows" in self.manifest.attachments:
                return decode_index(self.attachment("rows"))
        return None

    @cached_property
    def row_index(self) -> pa.Table:
        """Without a stored one, it is made from the shards that can be read."""
        if (stored := self.stored_index()) is not None:
            return stored
        tables, names = [SCHEMA.empty_table()], self.manifest.class_names
        source_splits = [file.split for file in self.manifest.origin.files]
        for split, shards in self.manifest.splits().items():
            for shard in shards:
                indexer = RowIndexer(split, shard.label, home_split(split, source_splits), names)
                with suppress(DatasetError, MissingFileError):
                    for batch in self.batches(shard):
                        indexer.add(batch)
                tables.append(indexer.table())
        return pa.concat_tables(tables)

    def restorer(self) -> Restorer:
        origin = self.manifest.origin
        return Restorer(origin.files, origin.image_keys, origin.empty_masks)

    def schema(self) -> pa.Schema:
        return schema_of(self.manifest.features)


def encode_problems(problems: Sequence[StoredProblem]) -> bytes:
    lines = ({**vars(problem), **({"shard": key} if key else {})} for problem, key in problems)
    return "".join(f"{dumps(line)}\n" for line in lines).encode()


def open_dataset(location: PathLike, storage_options: StorageOptions) -> Dataset:
    store = dataset_store(location, storage_options)
    if (dataset := dataset_in(store)) is None:
        raise DatasetError(
            f"{store.url} is not a dataset that cocoshard built: it has no {paths.COMMITS}. "
            "Check the path, and copy hidden folders too when you move a dataset."
        )
    return dataset


def find_dataset(location: PathLike, storage_options: StorageOptions) -> Dataset | None:
    """None for what may be a source instead."""
    if is_single_file(location):
        return None
    if (address := find_address(location)) and address.is_guess:  # No source is named so.
        return open_dataset(location, storage_options)
    return dataset_in(dataset_store(location, storage_options))


def dataset_in(store: Store) -> Dataset | None:
    manifest = read_latest(store)
    return Dataset(store, manifest) if manifest else None


def dataset_store(location: PathLike, storage_options: StorageOptions) -> Store:
    """A Hub repo is read at one commit, so that a push cannot come between two of its files."""
    if (address := find_address(location)) is None:
        return open_store(location, storage_options)
    # Imported here, because the Hub's client is slow to import and few commands need it.
    from cocoshard.storage.hub_repo import HubSnapshot, Repo

    return HubSnapshot(Repo(address, token_in(storage_options)))
