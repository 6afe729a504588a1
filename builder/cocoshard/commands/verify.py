"""`cocoshard verify`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from typing_extensions import Unpack

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import (
    PathLike,
    SourceKeywords,
    SourceOptions,
    StorageOptions,
    takes_options,
)
from cocoshard.base.progress import progress, silenced
from cocoshard.base.text import listed
from cocoshard.dataset.integrity import file_faults
from cocoshard.dataset.manifest import converted
from cocoshard.dataset.opening import Dataset, open_dataset
from cocoshard.dataset.sources import source_views
from cocoshard.exporting.census import Census
from cocoshard.exporting.comparison import differences
from cocoshard.files.listing import Listing, list_source
from cocoshard.pipeline.adding import source_fingerprint
from cocoshard.pipeline.prepare import prepare
from cocoshard.pipeline.source_names import default_name

_SHOWN = 20


@dataclass(frozen=True)
class VerifyResult:
    """What `verify` found. It is true exactly when `ok` is.

    Attributes:
        ok: Whether there is no difference.
        files: The number of files that the manifest lists.
        rows: The number of rows in each split.
        difference_count: The number of damaged files, and of differences from the source.
        differences: The first twenty of them.
        counts: With `against`, for `images`, `annotations`, `table_columns` and `image_files`: how
            many the `source` has, how many are `present`, and how many are `excused`.
        notes: Advice, which fails nothing.

    Example:
        >>> assert cocoshard.verify("out", against="my-coco").ok
    """

    ok: bool
    files: int
    rows: dict[str, int]
    difference_count: int
    differences: tuple[str, ...]
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok


@takes_options
def verify(
    dataset: PathLike,
    *,
    against: PathLike | None = None,
    strict: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
    **keywords: Unpack[SourceKeywords],
) -> VerifyResult:
    """Check that every file of a dataset is present and whole, and that it equals its source.

    Args:
        dataset: A folder, an fsspec URL, or a dataset on the Hub.
        against: The source to compare every record and image with. The source options are as
            for `build`; the dataset remembers those that named files inside the source.
        strict: Count the records that the build left out, and reported, as differences.

    Example:
        >>> cocoshard.verify("out", against="my-coco").differences
        ()
    """
    options = SourceOptions.parse(keywords)
    if against is None and options != SourceOptions():
        raise UsageError("The source options are for --against SOURCE. Name the source.")
    opened = open_dataset(dataset, storage_options)
    with silenced(quiet):
        faults = list(file_faults(opened))
        found: Iterator[str] = iter(())
        counts, notes = {}, []
        if against is not None:
            if subclass := opened.manifest.origin.subclass:
                subclass.require_unedited(opened.store.url)
            listing = list_source(against, options, storage_options)
            own = _view_of(opened, listing) if opened.manifest.sources else opened
            census = Census(own, _as_built(listing, own))
            counts, notes = census.counts, listing.notes
            found = _compared(own, listing, census, strict, is_damaged=bool(faults))
        first = [*faults, *islice(found, _SHOWN)]
        count = len(first) + sum(1 for _ in found)
    manifest = opened.manifest
    return VerifyResult(
        not count,
        len(list(manifest.files())),
        manifest.rows(),
        count,
        tuple(first[:_SHOWN]),
        counts,
        tuple(notes),
    )


def _view_of(dataset: Dataset, listing: Listing) -> Dataset:
    """The source that has this one's name, or else most of its files."""
    views, name, files = source_views(dataset), default_name(listing.location), listing.tree.files
    if name in views or len(views) == 1:
        return views.get(name) or next(iter(views.values()))
    columns = dataset.row_index.select(["source_name", "path", "image_size"]).to_pydict().values()
    shared = Counter(
        owner
        for owner, path, size in zip(*columns, strict=True)
        if path in files and files[path].size == size
    )
    fingerprint = source_fingerprint(listing)
    scores = {
        s.name: (s.fingerprint == fingerprint, s.origin.name == name, shared[s.name])
        for s in dataset.manifest.sources
    }
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second]:
        raise DatasetError(
            f"{listing.location} is none of the sources of {dataset.store.url}, which are "
            f"{listed(views)}. Name one of those, in a folder of that name."
        )
    return views[best]


def _compared(
    dataset: Dataset, listing: Listing, census: Census, strict: bool, is_damaged: bool
) -> Iterator[str]:
    source = prepare(listing).source
    with progress("Comparing", sum(dataset.manifest.rows().values())) as advance:
        try:
            yield from differences(dataset, source, census, strict, advance)
        except Exception:
            # Damaged files can hold anything, and are reported already.
            if not is_damaged:
                raise


def _as_built(listing: Listing, dataset: Dataset) -> Listing:
    """Fill in the options that the build had and this call lacks, where their files are here."""
    built, tree = converted(dataset.manifest.origin.options, SourceOptions), listing.tree
    if not listing.annotations and all(item.path in tree.files for item in built.annotations):
        listing.annotations = list(built.annotations)
    if not listing.images and all(tree.has_folder(item.path) for item in built.images):
        listing.images = list(built.images)
    if listing.metadata is None and built.metadata in tree.files:
        listing.metadata = built.metadata
    given = listing.options
    listing.options = replace(
        given,
        metadata_key=given.metadata_key or built.metadata_key,
        only_listed=given.only_listed or built.only_listed,
        metadata_encoding=given.metadata_encoding or built.metadata_encoding,
        source_format=given.source_format or built.source_format,
    )
    origin, features = dataset.manifest.origin, dataset.manifest.features
    listing.known_splits = {file.path: file.split for file in origin.files}
    # An earlier release kept some columns of numbers as text, which is as true to the source.
    listing.text_columns = frozenset(
        header
        for header, name in origin.table_columns.items()
        if name and features[name] == {"dtype": "string", "_type": "Value"}
    )
    return listing
