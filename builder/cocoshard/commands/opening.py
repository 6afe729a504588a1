"""From what a user typed to a built dataset."""

from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.output.commits import read_latest
from cocoshard.output.reading import Dataset
from cocoshard.source.listing import is_single_file
from cocoshard.storage.places import open_store


def open_dataset(location: PathLike, storage_options: StorageOptions) -> Dataset:
    return Dataset.open(open_store(location, storage_options))


def find_dataset(location: PathLike, storage_options: StorageOptions) -> Dataset | None:
    """None for what may be a source instead."""
    if is_single_file(location):
        return None
    store = open_store(location, storage_options)
    manifest = read_latest(store)
    return manifest and Dataset(store, manifest)
