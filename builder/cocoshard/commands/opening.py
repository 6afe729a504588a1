"""From what a user typed to a built dataset."""

from typing import TYPE_CHECKING

from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.hub.address import Address, find_address, token_in
from cocoshard.output.commits import read_latest
from cocoshard.output.reading import Dataset
from cocoshard.source.listing import is_single_file
from cocoshard.storage.places import open_store
from cocoshard.storage.store import Store

if TYPE_CHECKING:
    from cocoshard.hub.snapshot import Snapshot


def open_dataset(location: PathLike, storage_options: StorageOptions) -> Dataset:
    return Dataset.open(_store(location, storage_options))


def find_dataset(location: PathLike, storage_options: StorageOptions) -> Dataset | None:
    """None for what may be a source instead."""
    if is_single_file(location):
        return None
    if (address := find_address(location)) and address.is_guess:  # No source is named so.
        return open_dataset(location, storage_options)
    store = _store(location, storage_options)
    manifest = read_latest(store)
    return Dataset(store, manifest) if manifest else None


def open_hub(address: Address, storage_options: StorageOptions) -> "Snapshot":
    # Imported here, because the Hub's client is slow to import and few commands need it.
    from cocoshard.hub.repo import Repo
    from cocoshard.hub.snapshot import Snapshot

    return Snapshot(Repo(address, token_in(storage_options)))


def _store(location: PathLike, storage_options: StorageOptions) -> Store:
    if address := find_address(location):
        return open_hub(address, storage_options)
    return open_store(location, storage_options)
