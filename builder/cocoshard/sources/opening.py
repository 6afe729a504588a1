"""Listing a source of any kind. Nothing else tells the kinds apart.

Each kind's code is imported once a source turns out to be of it.
"""

import os
from dataclasses import replace

from cocoshard.base.errors import UsageError, without_secrets
from cocoshard.base.options import AnySource, SourceOptions, StorageOptions
from cocoshard.dataset.opening import Dataset, find_dataset
from cocoshard.sources.built import ListedDataset
from cocoshard.sources.source import ListedSource


def open_source(source: AnySource, options: SourceOptions, storage: StorageOptions) -> ListedSource:
    if dataset := source_dataset(source, options, storage):
        location = without_secrets(os.fspath(source))
        options = replace(options, source_storage_options=None)
        return ListedDataset(location=location, options=options, opened=dataset)
    own = storage if options.source_storage_options is None else options.source_storage_options
    if isinstance(source, str | os.PathLike):
        from cocoshard.sources.locating import list_path

        return list_path(source, options, own)
    from cocoshard.sources.arrow.source import list_object

    return list_object(source, options, own)


def source_dataset(
    source: AnySource, options: SourceOptions, storage: StorageOptions
) -> Dataset | None:
    """The source, if it is a cocoshard dataset. One may also hold files that options can name."""
    if not isinstance(source, str | os.PathLike):
        return None
    if options.annotations or options.source_format not in (None, "dataset"):
        return None
    own = options.source_storage_options
    dataset = find_dataset(source, storage if own is None else own, may_be_foreign=True)
    if dataset and replace(options, curation=(), source_format=None) != SourceOptions():
        raise UsageError(
            f"{source} is a built dataset, and options such as --images and --exif are for "
            "sources. Leave them out."
        )
    return dataset
