"""A build, from a listed source to a published commit."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from cocoshard.base.errors import DatasetError, MissingFileError, SourceError, UsageError
from cocoshard.base.options import SplitOptions
from cocoshard.base.problems import Problem, require_none
from cocoshard.base.text import as_unicode
from cocoshard.base.values import digest, dumps, loads
from cocoshard.base.version import VERSION
from cocoshard.coco.labels import extend_labels
from cocoshard.join.batches import conversions
from cocoshard.join.source import Source, no_rows_error, read_source
from cocoshard.join.splits import divide, missing_classes
from cocoshard.output import paths
from cocoshard.output.features import features_of
from cocoshard.output.manifest import Format, Manifest, class_counts
from cocoshard.output.plan import DEFAULT_MAX_SHARD_SIZE
from cocoshard.output.reading import Dataset, Finding, encode_problems
from cocoshard.output.transaction import Transaction, changing
from cocoshard.shards.local import LocalRunner
from cocoshard.shards.origin import origin_of
from cocoshard.shards.schedule import Leftovers, Runner, gather_shards, plan_shards
from cocoshard.source.listing import Listing
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store


@dataclass(frozen=True)
class Settings:
    formats: tuple[Format, ...]
    workers: int
    # Left unset, these two stay as the dataset has them.
    max_shard_size: int | None = None
    splitting: SplitOptions = SplitOptions()  # noqa: RUF009
    strict: bool = False
    # A Dask client.
    cluster: Any = None


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    shards_written: int
    problems: list[Problem]


def run_build(
    list_files: Callable[[], Listing],
    store: Store,
    settings: Settings,
    read: Callable[[Listing], Source] = read_source,
) -> Outcome:
    """The output is opened first, so that a wrong bucket shows before any long work."""
    with changing(store) as transaction:
        listing = list_files()
        _require_apart(listing, store, [])
        return _Build(transaction, listing, settings).run(read)


class _Build:
    def __init__(self, transaction: Transaction, listing: Listing, settings: Settings) -> None:
        self.transaction, self.listing, self.settings = transaction, listing, settings
        previous = transaction.previous
        self.old = Dataset(transaction.store, previous) if previous else None
        wanted = {*settings.formats, *(previous.formats if previous else ())}
        self.formats: tuple[Format, ...] = tuple(sorted(wanted, reverse=True))
        self.max_shard_size = settings.max_shard_size or (
            previous.max_shard_size if previous else DEFAULT_MAX_SHARD_SIZE
        )
        self.splitting = settings.splitting or (previous.splitting if previous else SplitOptions())
        self.fingerprint = digest(
            [VERSION, listing.fingerprint(), self.max_shard_size, repr(self.splitting)]
        )

    def run(self, read: Callable[[Listing], Source]) -> Outcome:
        transaction, previous = self.transaction, self.transaction.previous
        leftovers = self._leftovers()
        if (
            previous
            and leftovers
            and (previous.fingerprint, previous.formats) == (self.fingerprint, self.formats)
            and all(map(transaction.is_in_place, previous.files()))
        ):
            problems = [problem for problem, _ in leftovers.findings]
            transaction.require_room(previous.splits(), self.formats)
            self._require_no_problems(problems)
            transaction.clear_dead_run()
            return Outcome(previous, 0, problems)
        with self._runner() as runner:
            return self._write(read(self.listing), leftovers, runner)

    def _leftovers(self) -> Leftovers | None:
        """None if they are lost, and then every shard is encoded again to find them."""
        with suppress(DatasetError, MissingFileError):
            if old := self.old:
                has_sheet = "contact-sheet" in old.manifest.attachments
                return Leftovers(
                    old.problems(), old.attachment("contact-sheet") if has_sheet else None
                )
        return None

    def _write(self, source: Source, leftovers: Leftovers | None, runner: Runner) -> Outcome:
        transaction, previous = self.transaction, self.transaction.previous
        problems = list(source.problems)
        division = divide(source, self.splitting, self._settled_groups(), problems.append)
        self._require_no_problems(problems)
        transaction.require_room(division.rows, self.formats)
        if "arrow" in self.formats:
            _require_apart(self.listing, transaction.store, division.rows)
        names = extend_labels(previous.class_names if previous else (), source.class_names)
        how = conversions(source, division.rows, names, self.listing.options.exif)
        splits = {split: (rows, how[split]) for split, rows in division.rows.items()}
        plans = plan_shards(transaction, source, splits, self.formats, self.max_shard_size)
        gathered = gather_shards(transaction, plans, leftovers, runner)

        shards = tuple(written.shard for written in gathered.shards)
        if self.splitting:
            problems += missing_classes(class_counts(shards, names), source.files[0].path)
        findings: list[Finding] = [(problem, None) for problem in problems]
        findings += [(p, w.shard.key) for w in gathered.shards for p in w.problems]
        problems = [problem for problem, _ in findings]
        try:
            self._require_no_problems(problems)
            if not any(shard.rows for shard in shards):
                raise no_rows_error(source.location, problems)
        except SourceError:
            transaction.discard()
            raise

        tables = {as_unicode(path): table for path, table in source.tables.items()}
        attachments = {
            "tables": transaction.attach("tables", "json", dumps(tables).encode()),
            "problems": transaction.attach("problems", "jsonl", encode_problems(findings)),
        }
        if sheet := gathered.shards[0].sheet:
            attachments["contact-sheet"] = transaction.attach("contact-sheet", "jpg", sheet)
        if division.groups:
            groups = dumps(division.groups, sort_keys=True).encode()
            attachments["groups"] = transaction.attach("groups", "json", groups)
        manifest = Manifest(
            generation=transaction.generation,
            fingerprint=self.fingerprint,
            formats=self.formats,
            max_shard_size=self.max_shard_size,
            splitting=self.splitting,
            features=features_of(source.schema.arrow_schema(), names),
            origin=origin_of(source, self.listing),
            shards=shards,
            attachments=attachments,
        )
        source.require_unchanged()
        return Outcome(transaction.finish(manifest), gathered.written, problems)

    def _settled_groups(self) -> dict[str, str]:
        """Other ratios, groups or seed ask for a new division."""
        old = self.old
        if (
            old
            and old.manifest.splitting == self.splitting
            and "groups" in old.manifest.attachments
        ):
            return dict(loads(old.attachment("groups")))
        return {}

    def _require_no_problems(self, problems: Sequence[Problem]) -> None:
        if self.settings.strict:
            require_none(problems)

    def _runner(self) -> AbstractContextManager[Runner]:
        store, settings = self.transaction.store, self.settings
        if settings.cluster is None:
            return closing(LocalRunner(store, settings.workers, self.listing))
        from cocoshard.shards.cluster import run_on_cluster

        return nullcontext(partial(run_on_cluster, store, settings.cluster))


def _require_apart(listing: Listing, store: Store, arrow_splits: Iterable[str]) -> None:
    def real(url: str) -> str:
        return os.path.realpath(url) if isinstance(store, LocalStore) and "://" not in url else url

    written = [real(store.locate(folder)) for folder in ("", paths.DATA, *arrow_splits)]
    if listing.root_url and real(listing.root_url) in written:
        raise UsageError(
            f"Building into {store.url} would write in the source folder, and cocoshard never "
            "does. Choose another output, such as a new folder inside or beside it."
        )
