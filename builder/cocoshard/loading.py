"""Stand-ins for the two `datasets` calls that cannot take a COCO folder or an S3 prefix."""

import inspect
from dataclasses import replace
from typing import Any

import datasets

from cocoshard.base.errors import UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.builder import CocoBuilder
from cocoshard.dataset.opening import dataset_in, find_dataset
from cocoshard.dataset.stock import load_built
from cocoshard.storage.hub_address import find_address, token_in
from cocoshard.storage.hub_repo import HubSnapshot, Repo

_SOURCE_OPTIONS = inspect.signature(CocoBuilder).parameters.keys()


def load_dataset_builder(path: PathLike, **options: Any) -> CocoBuilder:
    """`CocoBuilder(data_dir=path, **options)`, on every version of `datasets`.

    Example:
        >>> cocoshard.load_dataset_builder("my-coco").download_and_prepare("out")
    """
    return CocoBuilder(data_dir=path, **options)


def load_dataset(
    path: PathLike,
    *,
    split: Any = None,
    streaming: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Any:
    """Open a COCO source or a built dataset, as it is now and never from a stale cache.

    Args:
        path: A folder, an archive, an fsspec URL such as `s3://`, or a dataset on the Hub. One
            there that cocoshard did not build goes to `datasets.load_dataset`.
        split: As for `datasets.load_dataset`; all splits by default.
        streaming: Read rows as they are asked for, and cache nothing.
        storage_options: Passed to fsspec.
        options: `cache_dir`; for the Hub, `revision` and `token`; and for a source, the options
            of `CocoBuilder`.

    Example:
        >>> cocoshard.load_dataset("s3://bucket/coco", split="train")[0]["image"].size
        (256, 256)
    """
    if address := find_address(path):
        if revision := options.pop("revision", None):
            address = replace(address, revision=revision)
        if token := options.pop("token", None):
            storage_options = {**(storage_options or {}), "hf": {"token": token}}
        hub = HubSnapshot(Repo(address, token_in(storage_options)))
        path, dataset = address.url, dataset_in(hub)
        if dataset is None and not options.keys() & _SOURCE_OPTIONS:
            where = {"revision": address.revision, "token": hub.repo.token}
            return datasets.load_dataset(
                address.repo_id, split=split, streaming=streaming, **where, **options
            )
    else:
        dataset = find_dataset(path, storage_options)
    if dataset:
        if unusable := sorted(options.keys() - {"cache_dir"}):
            raise UsageError(
                f"{path} is a built dataset, and {', '.join(unusable)} is for sources."
            )
        return load_built(dataset, split, streaming, storage_options, **options)
    builder = CocoBuilder(data_dir=path, storage_options=storage_options, **options)
    if streaming:
        return builder.as_streaming_dataset(split)
    builder.download_and_prepare()
    return builder.as_dataset(split)
