"""A build, from a listed source to a published commit."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from cocoshard.base.errors import DatasetError, MissingFileError, SourceError, UsageError
from cocoshard.base.options import PathLike, SplitOptions, StorageOptions
from cocoshard.base.problems import Problem, require_none
from cocoshard.base.temp_folder import TempFolder
from cocoshard.base.text import as_unicode, counted, shown
from cocoshard.base.values import digest, dumps
from cocoshard.base.version import VERSION
from cocoshard.dataset import paths
from cocoshard.dataset.manifest import (
    Format,
    Manifest,
    StoredSplitOptions,
    class_counts,
    converted,
)
from cocoshard.dataset.opening import Dataset, StoredProblem, encode_problems
from cocoshard.dataset.row_index import copies_across_splits, decode_index, encode_index
from cocoshard.dataset.transaction import Transaction, changing
from cocoshard.files.listing import Listing
from cocoshard.files.tree import require_unchanged
from cocoshard.join.source import Source, no_rows_error, read_source
from cocoshard.join.splits import missing_classes
from cocoshard.pipeline.local_runner import LocalRunner
from cocoshard.pipeline.origin import origin_of
from cocoshard.pipeline.planning import (
    DEFAULT_MAX_SHARD_SIZE,
    Byproducts,
    Runner,
    gather_shards,
    plan_shards,
)
from cocoshard.pipeline.prepare import Prepared, ReadSource, prepare
from cocoshard.pipeline.rebuilds import (
    chosen_splitting,
    mention_forgotten_options,
    mention_lost_files,
    require_no_loss,
)
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore
from cocoshard.storage.locations import is_hub_url, open_store
from cocoshard.storage.store import Store


@dataclass(frozen=True)
class BuildSettings:
    formats: tuple[Format, ...]
    workers: int
    # Left unset, these two stay as the dataset has them.
    max_shard_size: int | None = None
    splitting: SplitOptions = SplitOptions()
    strict: bool = False
    # A Dask client.
    cluster: Any = None
    quiet: bool = False
    allow_loss: bool = False


@dataclass(frozen=True)
class BuildOutcome:
    url: str
    manifest: Manifest
    shards_written: int
    problems: list[Problem]
    notes: list[str]


def run_build(
    list_files: Callable[[], Listing],
    output: PathLike,
    storage_options: StorageOptions,
    settings: BuildSettings,
    read: ReadSource = read_source,
) -> BuildOutcome:
    if not is_hub_url(output):
        return _build_in(open_store(output, storage_options), list_files, settings, read)
    from cocoshard.hub.draft import Draft  # The Hub's client is slow to import.

    if settings.formats != ("parquet",):
        raise UsageError("The Hub gets only Parquet. Ask for that format, or build into a folder.")

    def read_and_claim(listing: Listing) -> Source:
        # Late enough that a wrong source leaves no empty repo, and before the long work.
        source = read(listing)
        draft.claim_repo(may_create=not (settings.strict and source.problems))
        return source

    with explained("write", "the temporary folder"):
        temporary = TempFolder()
    with temporary as folder:
        draft = Draft(folder, output, storage_options)
        outcome = _build_in(draft, list_files, settings, read_and_claim)
        manifest = draft.push(outcome.manifest, settings.quiet)
    return replace(outcome, url=draft.repo.address.url, manifest=manifest)


def _build_in(
    store: Store, list_files: Callable[[], Listing], settings: BuildSettings, read: ReadSource
) -> BuildOutcome:
    """The output is opened first, so that a wrong bucket shows before any long work."""
    with changing(store) as transaction:
        listing = list_files()
        _require_apart(listing, store, [])
        return _Build(transaction, listing, settings).run(read)


class _Build:
    def __init__(self, transaction: Transaction, listing: Listing, settings: BuildSettings) -> None:
        self.transaction, self.listing, self.settings = transaction, listing, settings
        previous = transaction.previous
        self.old = Dataset(transaction.store, previous) if previous else None
        wanted = {*settings.formats, *(previous.formats if previous else ())}
        self.formats: tuple[Format, ...] = tuple(sorted(wanted, reverse=True))
        self.max_shard_size = settings.max_shard_size or (
            previous.max_shard_size if previous else DEFAULT_MAX_SHARD_SIZE
        )
        # Those about this run; the source's own are kept in the manifest.
        self.notes = list(listing.notes)
        self.splitting = chosen_splitting(settings.splitting, previous, self.notes.append)
        if previous:
            mention_forgotten_options(previous, listing, self.notes.append)
        self.fingerprint = digest(
            [VERSION, listing.fingerprint(), self.max_shard_size, repr(self.splitting)]
        )

    def run(self, read: ReadSource) -> BuildOutcome:
        transaction, previous = self.transaction, self.transaction.previous
        byproducts = self._byproducts()
        if (
            previous
            and byproducts
            and (previous.fingerprint, previous.formats) == (self.fingerprint, self.formats)
            and all(map(transaction.is_in_place, previous.files()))
        ):
            problems = [problem for problem, _ in byproducts.stored_problems]
            transaction.require_room(previous.splits(), self.formats)
            self._require_no_problems(problems)
            transaction.clear_dead_run()
            return self._outcome(previous, 0, problems)
        with self._runner() as runner:
            prepared = prepare(self.listing, self.splitting, self.old, read)
            return self._write(prepared, byproducts, runner)

    def _byproducts(self) -> Byproducts | None:
        """None if they are lost, and then every shard is encoded again to find them."""
        with suppress(DatasetError, MissingFileError):
            if (old := self.old) and (index := old.stored_index()) is not None:
                has_sheet = "contact-sheet" in old.manifest.attachments
                sheet = old.attachment("contact-sheet") if has_sheet else None
                return Byproducts(old.problems(), index, sheet)
        return None

    def _require_no_loss(self, index: pa.Table, problems: Sequence[Problem]) -> None:
        if self.old and not self.settings.allow_loss:
            known = []
            with suppress(DatasetError, MissingFileError):
                known = [problem for problem, _ in self.old.problems()]
            require_no_loss(self.old, index, problems, known)

    def _write(
        self, prepared: Prepared, byproducts: Byproducts | None, runner: Runner
    ) -> BuildOutcome:
        transaction, source, names = self.transaction, prepared.source, prepared.class_names
        problems = list(prepared.problems)
        self._require_no_problems(problems)
        transaction.require_room(prepared.splits, self.formats)
        _require_outside(self.listing, transaction.store, source)
        if "arrow" in self.formats:
            _require_apart(self.listing, transaction.store, prepared.splits)
        plans = plan_shards(transaction, prepared, self.formats, self.max_shard_size)
        transaction.lease.take()
        gathered = gather_shards(transaction, plans, byproducts, runner)

        shards = tuple(written.shard for written in gathered.shards)
        index = pa.concat_tables(decode_index(written.index) for written in gathered.shards)
        problems += missing_classes(
            class_counts(shards, names), self.splitting, source.files[0].path
        )
        stored_problems: list[StoredProblem] = [(problem, None) for problem in problems]
        stored_problems += [(p, w.shard.key) for w in gathered.shards for p in w.problems]
        problems = [problem for problem, _ in stored_problems]
        try:
            self._require_no_problems(problems)
            if not any(shard.rows for shard in shards):
                raise no_rows_error(source.location, problems)
            self._require_no_loss(index, problems)
        except SourceError:
            transaction.discard()
            raise

        if byproducts:
            mention_lost_files(byproducts.index, index, self.notes.append)
        tables = {as_unicode(path): table for path, table in source.tables.items()}
        attachments = {
            "tables": transaction.attach("tables", "json", dumps(tables).encode()),
            "rows": transaction.attach("rows", "index", encode_index(index)),
            "problems": transaction.attach("problems", "jsonl", encode_problems(stored_problems)),
        }
        if sheet := gathered.shards[0].sheet:
            attachments["contact-sheet"] = transaction.attach("contact-sheet", "jpg", sheet)
        if prepared.groups:
            groups = dumps(prepared.groups, sort_keys=True).encode()
            attachments["groups"] = transaction.attach("groups", "json", groups)
        manifest = Manifest(
            generation=transaction.generation,
            fingerprint=self.fingerprint,
            formats=self.formats,
            max_shard_size=self.max_shard_size,
            splitting=converted(self.splitting, StoredSplitOptions),
            features=prepared.features(),
            origin=origin_of(prepared, self.listing, [*prepared.notes, *_leak_notes(index)]),
            shards=shards,
            attachments=attachments,
        )
        require_unchanged(source.inputs)
        return self._outcome(transaction.finish(manifest), gathered.written, problems)

    def _outcome(self, manifest: Manifest, written: int, problems: list[Problem]) -> BuildOutcome:
        notes = [*self.notes, *manifest.origin.notes]
        return BuildOutcome(self.transaction.store.url, manifest, written, problems, notes)

    def _require_no_problems(self, problems: Sequence[Problem]) -> None:
        if self.settings.strict:
            require_none(problems)

    def _runner(self) -> AbstractContextManager[Runner]:
        store, settings = self.transaction.store, self.settings
        if settings.cluster is None:
            return closing(LocalRunner(store, settings.workers, self.listing))
        from cocoshard.pipeline.dask_runner import run_on_cluster

        return nullcontext(partial(run_on_cluster, store, settings.cluster))


def _leak_notes(index: pa.Table) -> Iterator[str]:
    copies = copies_across_splits(index)
    if first := next(copies, None):
        copy, original = (f"{shown(row['path'])} of {row['split']}" for row in first)
        yield (
            f"{counted(1 + sum(1 for _ in copies), 'image')} also in another split, such as "
            f"{copy}, "
            f"which is identical to {original}. `cocoshard check` lists them all."
        )


def _real(url: str, store: Store) -> str:
    return os.path.realpath(url) if isinstance(store, LocalStore) and "://" not in url else url


def _require_apart(listing: Listing, store: Store, arrow_splits: Iterable[str]) -> None:
    written = [_real(store.locate(folder), store) for folder in ("", paths.DATA, *arrow_splits)]
    if listing.root_url and _real(listing.root_url, store) in written:
        raise _in_the_source(store, "the source folder")


def _require_outside(listing: Listing, store: Store, source: Source) -> None:
    """An output may lie in the source, but not in a folder whose files are read."""
    root, output = (
        _real(url, store).replace(os.sep, "/") + "/" for url in (listing.root_url, store.url)
    )
    if listing.root_url and output.startswith(root):
        inside = output[len(root) :]
        for entry in chain(source.inputs, source.rows.image_files):
            if entry.path.startswith(inside):
                raise _in_the_source(store, f"the source folder that holds {entry.path}")


def _in_the_source(store: Store, where: str) -> UsageError:
    return UsageError(
        f"Building into {store.url} would write in {where}, and cocoshard never does. Choose "
        "another output, such as a new folder inside or beside the source."
    )
