"""`verify`: a dataset's files against its manifest, and its rows against a source."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import AnySource, SourceOptions, StorageOptions
from cocoshard.base.text import counted, listed
from cocoshard.checks.comparison import Comparison, RecordComparison
from cocoshard.checks.count import SourceCount
from cocoshard.dataset.integrity import file_faults, incomplete_versions
from cocoshard.dataset.manifest import converted
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView, covered_rows, source_views
from cocoshard.rules.prepare import divide
from cocoshard.rules.selecting import curate_source
from cocoshard.sources.arrow.source import ListedArrow
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.join import ListedFiles
from cocoshard.sources.lone_table import find_table
from cocoshard.sources.opening import open_source
from cocoshard.sources.origin import default_name
from cocoshard.sources.source import ListedSource


@dataclass
class Verification:
    """One run of `verify`. `counts` and `notes` are whole once `differences` has ended."""

    dataset: Dataset
    strict: bool
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def differences(
        self, against: AnySource | None, options: SourceOptions, storage: StorageOptions
    ) -> Iterator[str]:
        """Yield each damaged file, and then each difference from the source, if one is named."""
        faults = list(file_faults(self.dataset))
        yield from faults
        if numbers := sorted(incomplete_versions(self.dataset)):
            self.notes.append(
                f"A lost shard has left {counted(len(numbers), 'earlier version')} incomplete: "
                f"{listed(map(str, numbers))}. `cocoshard restore --version N --allow-loss` brings "
                "back the rows that are whole."
            )
        if against is None:
            return
        if subclass := self.dataset.manifest.origin.subclass:
            subclass.require_unedited(self.dataset.store.url)
        _require_pictures(self.dataset, against, options, storage)
        given = open_source(against, options, storage)
        self.notes += given.notes
        try:
            for own, source in _counterparts(self.dataset, given):
                yield from self._compared(own, source)
        except Exception:
            # Damaged files can hold anything, and are reported already.
            if not faults:
                raise

    def _compared(self, own: Dataset, given: ListedSource) -> Iterator[str]:
        """Compare a source, read as the dataset read it and with the curation done since."""
        origin, name = own.manifest.origin, own.name if isinstance(own, SourceView) else ""
        curation = origin.curation[len(given.history.origin.curation) if given.history else 0 :]
        mixed = len(own.excluded) if isinstance(own, SourceView) else 0
        if covered := covered_rows(self.dataset)[name] + mixed:
            images = counted(covered, "image")
            self.notes.append(f"Excused: {images} of {name} that another source has too.")
        if listing := _listing_of(given):
            _fill_in_options(listing, own)
        source = given.read(origin)
        source = replace(source, options=replace(source.options, curation=curation))
        prepared = divide(*curate_source(source, None, name))
        # After curation, no record of the source is what an export gives.
        if isinstance(given, ListedFiles) and not curation:
            count = SourceCount.of(own, given.listing)
            self.counts = count.totals
            yield from RecordComparison(own, prepared, self.strict, count).differences()
        else:
            comparison = Comparison(own, prepared, self.strict)
            yield from comparison.differences()
            if listing and not curation:
                self.counts = comparison.totals(listing)


def _require_pictures(
    dataset: Dataset, against: AnySource, options: SourceOptions, storage: StorageOptions
) -> None:
    """Refuse a source that has no rows of its own to compare."""
    sources = dataset.manifest.sources
    labels = {s.name for s in sources if (s.options or {}).get("labels_only")}
    is_labels = isinstance(against, str | os.PathLike) and default_name(against) in labels
    own = options.source_storage_options
    if is_labels or (sources and find_table(against, storage if own is None else own)):
        raise UsageError(
            f"{against} came without pictures, so it has no rows of its own to compare. "
            "`cocoshard add --dry-run` shows whether the dataset has all that it says."
        )


def _listing_of(source: ListedSource) -> Listing | None:
    """Give the files and options that a source is read from, unless it is a built dataset."""
    return source.listing if isinstance(source, ListedFiles | ListedArrow) else None


def _counterparts(dataset: Dataset, given: ListedSource) -> list[tuple[Dataset, ListedSource]]:
    """Pair the given source, or each that it is made of, with the dataset's rows from it."""
    views = source_views(dataset, as_given=True)
    if not (given.history and given.history.sources):
        return [(_closest_view(dataset, views, given) if views else dataset, given)]
    members = given.named(None)
    if missing := [name for name in members if name not in views]:
        raise DatasetError(f"{dataset.store.url} has no source {listed(missing)}.")
    return [(views[name], member) for name, member in members.items()]


def _closest_view(dataset: Dataset, views: dict[str, SourceView], given: ListedSource) -> Dataset:
    """Find the dataset's source that has the given one's name, or else most of its files."""
    name, listing = default_name(given.location), _listing_of(given)
    if name in views or len(views) == 1:
        return views.get(name) or next(iter(views.values()))
    files = listing.tree.files if listing else {}
    pictures = given.copy.pictures if isinstance(given, ListedArrow) else {}
    columns = dataset.row_index.select(["source_name", "path", "image_size", "image_hash"])
    shared = Counter(
        owner
        for owner, path, size, content in zip(*columns.to_pydict().values(), strict=True)
        if (path in files and files[path].size == size) or content.hex() in pictures
    )
    fingerprint = given.fingerprint()
    scores = {
        s.name: (s.fingerprint == fingerprint, s.origin.name == name, shared[s.name])
        for s in dataset.manifest.sources
    }
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second]:
        raise DatasetError(
            f"{given.location} is none of the sources of {dataset.store.url}, which are "
            f"{listed(views)}. Name one of those, in a folder of that name."
        )
    return views[best]


def _fill_in_options(listing: Listing, dataset: Dataset) -> None:
    """Fill in the options that the build had and this call lacks, where their files are here."""
    origin, features = dataset.manifest.origin, dataset.manifest.features
    built, given, tree = converted(origin.options, SourceOptions), listing.options, listing.tree
    if not listing.annotations and all(item.path in tree.files for item in built.annotations):
        listing.annotations = list(built.annotations)
    if not listing.images and all(tree.has_folder(item.path) for item in built.images):
        listing.images = list(built.images)
    if listing.metadata is None and built.metadata in tree.files:
        listing.metadata = built.metadata
    own, defaults = vars(given), vars(SourceOptions())
    names = own.keys() - {"annotations", "images", "metadata", "curation"}
    listing.options = replace(
        given, **{n: getattr(built, n) for n in names if own[n] == defaults[n]}
    )
    # An earlier release kept some columns of numbers as text, which is as true to the source.
    listing.text_columns = frozenset(
        header
        for header, name in origin.table_columns.items()
        if name and features[name] == {"dtype": "string", "_type": "Value"}
    )
