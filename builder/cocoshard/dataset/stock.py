"""Opening a built dataset with stock `datasets`."""

import glob
from typing import Any

import datasets

from cocoshard.base.errors import DatasetError
from cocoshard.base.options import StorageOptions
from cocoshard.dataset.opening import Dataset
from cocoshard.storage.hub_repo import HubSnapshot
from cocoshard.storage.locations import copyable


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
