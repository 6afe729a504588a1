"""Opening a built dataset with stock `datasets`."""

import glob
from typing import Any

import datasets

from cocoshard.base.errors import DatasetError
from cocoshard.base.options import StorageOptions
from cocoshard.hub.snapshot import Snapshot
from cocoshard.output.reading import Dataset
from cocoshard.storage.sharing import copyable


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
    if isinstance(store, Snapshot):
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


def load_foreign(hub: Snapshot, split: Any, streaming: bool, **more: Any) -> Any:
    """A dataset on the Hub that cocoshard did not build."""
    return datasets.load_dataset(
        hub.repo.address.repo_id,
        revision=hub.repo.address.revision,
        token=hub.repo.token,
        split=split,
        streaming=streaming,
        **more,
    )
