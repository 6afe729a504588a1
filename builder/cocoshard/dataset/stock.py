"""Opening a built dataset with stock `datasets`."""

import glob
import os
import tempfile
from typing import Any

import datasets

from cocoshard.base.errors import DatasetError, StorageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.temp_folder import TempFolder
from cocoshard.dataset.opening import Dataset
from cocoshard.storage.faults import explained
from cocoshard.storage.hub_repo import HubSnapshot
from cocoshard.storage.locations import copyable, protocol_of


def load_built(
    dataset: Dataset, split: Any, streaming: bool, storage: StorageOptions, **more: Any
) -> Any:
    """By the manifest's file names, which are never reused, so no cache can be stale."""
    manifest, store = dataset.manifest, dataset.store
    form = manifest.main_format
    files = {
        name: [glob.escape(store.locate(shard.files[form].path)) for shard in shards]
        for name, shards in manifest.splits().items()
    }
    if isinstance(store, HubSnapshot):
        storage, more = None, {**more, "token": store.repo.token}
    if fault := cache_fault(more.get("cache_dir")):  # It makes its folder, even to stream.
        if not streaming:
            raise fault
        spare = TempFolder()
        more = {**more, "cache_dir": spare.path}
    try:
        return datasets.load_dataset(
            form,
            data_files=files,
            features=datasets.Features.from_dict(manifest.features),
            split=split,
            streaming=streaming,
            storage_options=copyable({k: v for k, v in (storage or {}).items() if k != "hf"}),
            **more,
        )
    except FileNotFoundError as error:
        raise DatasetError(
            f"{store.url} is unfinished or has lost a file ({error}). Run its build again."
        ) from None


def cache_fault(cache_dir: PathLike | None) -> StorageError | None:
    """What keeps `datasets` from using its cache, if anything does."""
    folder = os.path.expanduser(cache_dir or datasets.config.HF_DATASETS_CACHE)
    try:
        with explained("write", f"the cache of `datasets`, {folder}"):
            if protocol_of(folder) == "file":
                os.makedirs(folder, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
    except StorageError as error:
        return StorageError(f"{error} Or pass another cache_dir, or streaming=True.")
    return None
