"""The dataset that a change is made to: opening it wherever it is, its settings, and its commit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from cocoshard.base.errors import SourceError, UsageError
from cocoshard.base.options import (
    Keep,
    PathLike,
    SplitKeywords,
    SplitOptions,
    StorageOptions,
    parse_size,
    require_choice,
    worker_count,
)
from cocoshard.base.problems import Note, Problems, UndoNote, require_none
from cocoshard.base.process import TempFolder
from cocoshard.base.progress import silenced
from cocoshard.base.text import as_unicode, counted, flag
from cocoshard.base.values import Record, dumps
from cocoshard.base.workers import workers
from cocoshard.dataset import paths
from cocoshard.dataset.changes import Changes, differences
from cocoshard.dataset.groups import Groups
from cocoshard.dataset.history import VersionStore
from cocoshard.dataset.integrity import damaged_files, require_whole
from cocoshard.dataset.manifest import (
    COVERED_PROBLEMS,
    FORMATS,
    AddedSource,
    File,
    Format,
    Manifest,
    NextIds,
    Origin,
    StoredSplitOptions,
    converted,
)
from cocoshard.dataset.opening import Dataset, split_version
from cocoshard.dataset.overlay import Overlay
from cocoshard.dataset.row_index import SCHEMA, encode_index
from cocoshard.dataset.transaction import Transaction, changing
from cocoshard.dataset.versions import lost_file_error, read_latest
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.scrubbing import Scrubber
from cocoshard.rules.lasting import Rules
from cocoshard.storage.faults import explained
from cocoshard.storage.locations import is_hub_url, open_store
from cocoshard.storage.store import BLOCK_BYTES, Store
from cocoshard.writing.cluster import connected
from cocoshard.writing.keeping import with_history
from cocoshard.writing.mending import healing, loss_note, salvaged
from cocoshard.writing.shards import Written

# A first build needs none of these, nor erasing, so each is imported where it is used.
if TYPE_CHECKING:
    from cocoshard.hub import Draft
    from cocoshard.rules.deciding import Decision
    from cocoshard.writing.own_exports import OwnExports
    from cocoshard.writing.thumbnails import Thumbnails

DEFAULT_MAX_SHARD_SIZE = 500_000_000


@dataclass(frozen=True)
class Settings:
    """A run's options, other than those that say how to read a source."""

    # A dataset remembers these four, and keeps its own where they are left unset. It never loses
    # a format.
    formats: tuple[Format, ...] = ()
    max_shard_size: int | None = None
    splitting: SplitOptions = SplitOptions()
    keep: Keep = None

    workers: int | None = None
    # A Dask scheduler's address, or a client.
    scheduler: Any = None
    strict: bool = False
    allow_loss: bool = False
    dry_run: bool = False
    quiet: bool = False

    @classmethod
    def parse(
        cls,
        format: str | None,
        max_shard_size: int | str | None,
        keep: Keep,
        workers: int | None,
        keywords: SplitKeywords,
        **others: Any,
    ) -> "Settings":
        """Check the arguments of a public function."""
        if format is not None:
            require_choice("format", format, list(FORMATS))
        if keep not in (None, "all") and (type(keep) is not int or keep < 0):
            raise UsageError(f"keep must be a whole number from 0 up, or 'all'; got {keep!r}.")
        return cls(
            FORMATS[format] if format else (),
            None if max_shard_size is None else parse_size(max_shard_size),
            SplitOptions.parse(keywords),
            keep,
            worker_count(workers),
            **others,
        )


@dataclass(frozen=True, kw_only=True)
class Contents:
    """All that a commit is to hold, once its shards are staged."""

    # How its summary starts, such as "add week-41".
    action: str
    written: Written
    features: Record
    origin: Origin
    tables: Mapping[str, Record]
    groups: Groups
    # All of the dataset's, and those of this change's sources.
    problems: Problems
    own_problems: Problems
    # These are as in a manifest.
    fingerprint: str = ""
    sources: tuple[AddedSource, ...] = ()
    next_ids: NextIds | None = None
    text_columns: tuple[str, ...] = ()
    # The problems of annotations that another source overrides. They are history.
    covered_problems: bytes = b""
    # About this run, if it does commit: phrases for its summary, and notes.
    remarks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """What a change did."""

    url: str
    # The latest commit, which is an earlier run's if nothing changed.
    manifest: Manifest
    changes: Changes
    shards_written: int = 0
    problems: Problems = field(default_factory=Problems)
    notes: tuple[str, ...] = ()
    # The number of the version that it brought back, if it did.
    restored: int = 0


class Output:
    """A dataset in a transaction, with the settings that the next commit will have."""

    def __init__(
        self,
        transaction: Transaction,
        settings: Settings,
        cluster: Any,
        home: Store,
        draft: "Draft | None" = None,
    ) -> None:
        """`home` is where the dataset lies, which in a dry run is not where it is changed."""
        self.home, self.is_repo = home, draft is not None
        self.transaction, self.store = transaction, transaction.store
        self.settings, self.cluster, self._draft = settings, cluster, draft
        # About this run. A source's own are kept in the manifest.
        self.notes: list[str] = []
        previous = transaction.previous
        # The last commit, and what is gone on from: the same, or what `mend` has saved of it.
        self.last = self.old = Dataset(self.store, previous) if previous else None
        # The row index of the rows that could not be saved.
        self.lost = SCHEMA.empty_table()
        # A digest of the curation that this change does in place.
        self.request = ""
        self.has_erased = False
        self.rules = Rules.of(self.old)
        # What a change in place has decided.
        self.decision: Decision | None = None
        wanted = {*settings.formats, *(previous.formats if previous else ())}
        self.formats: tuple[Format, ...] = tuple(sorted(wanted or {"parquet"}, reverse=True))
        self.max_shard_size = previous.max_shard_size if previous else DEFAULT_MAX_SHARD_SIZE
        self.max_shard_size = settings.max_shard_size or self.max_shard_size
        self.keep = previous.keep if previous and settings.keep is None else None
        self.keep = settings.keep if isinstance(settings.keep, int) else self.keep
        self.tags = previous.tags if previous else {}
        self.splitting = _chosen_splitting(settings.splitting, previous, self.notes.append)

    @cached_property
    def thumbnails(self) -> "Thumbnails":
        from cocoshard.writing.thumbnails import Thumbnails

        return Thumbnails(self.last)

    @cached_property
    def own_exports(self) -> "OwnExports":
        from cocoshard.writing.own_exports import OwnExports

        return OwnExports(self.last, self.thumbnails)

    def inherit(self, manifest: Manifest) -> None:
        """Cut and divide a new dataset as the one that it copies, unless options say otherwise."""
        if not self.old:
            self.max_shard_size = self.settings.max_shard_size or manifest.max_shard_size
            self.splitting = self.splitting or converted(manifest.splitting, SplitOptions)

    def remembered(self) -> dict[str, Any]:
        """The manifest's fields that hold settings and rules."""
        return {
            "formats": self.formats,
            "max_shard_size": self.max_shard_size,
            "splitting": converted(self.splitting, StoredSplitOptions),
            "keep": self.keep,
            "tags": self.tags,
            "request": self.request,
            **self.rules.fields(),
        }

    def is_whole(self) -> bool:
        """Whether the last commit has all of its files, in all the formats that are wanted."""
        previous, is_in_place = self.transaction.previous, self.transaction.is_in_place
        if previous is None or previous.formats != self.formats:
            return False
        return all(map(is_in_place, previous.files()))

    def mend(self, to_check: Iterable[File] = ()) -> None:
        """Go on from what is whole. Of the files that are there, only those to check are read."""
        if self.last:
            self.transaction.check(to_check)
            lost = [f for f in self.last.manifest.files() if not self.transaction.is_in_place(f)]
            self.old, self.lost = salvaged(self.last, lost, self.transaction)

    def saved(self, dataset: Dataset) -> Dataset:
        """What is whole of another dataset or version. Only --allow-loss lets a row go."""
        shards, form = dataset.manifest.shards, dataset.manifest.main_format
        damaged = damaged_files(dataset.store, [s.files[form] for s in shards if s.rows])
        dataset, lost = salvaged(dataset, damaged, self.transaction)
        self.accept_loss(lost, dataset)
        return dataset

    def accept_loss(self, lost: pa.Table, rest: Dataset | None = None) -> None:
        """Note the rows that damage has taken, or refuse to go on without them."""
        url = (rest.store if rest else self.home).url
        try:
            if len(lost):
                self.notes.append(loss_note(lost, url, self.settings.allow_loss))
            if rest and not rest.manifest.splits():
                raise SourceError(f"No row of {url} is whole. Go back with `cocoshard restore`.")
        except SourceError:
            self.transaction.discard()
            raise

    def claim(self, may_create: bool) -> None:
        """Fail now, and not after the long work, if a repo on the Hub cannot be written."""
        if self._draft and not self.settings.dry_run:
            self._draft.claim_repo(may_create)

    def require_no_problems(self, problems: Problems) -> None:
        if self.settings.strict:
            require_none(problems)

    def version(self, number: int | str | None) -> Dataset:
        """A version by its number or its tag; with neither, the one before the latest."""
        latest = self.last and Dataset(self.home, self.last.manifest)
        latest = self.last if self.home is self.store else latest
        latest = self._draft.pushed() if self._draft else latest
        assert latest is not None
        return latest.at(number)

    def stage_copy(self, version: Dataset, file: File, name: Callable[[str], str]) -> File:
        """Stage a file of an earlier version under a new name, and refuse one that is damaged."""
        transaction, store = self.transaction, version.store
        place = store.place_of(file.path) if isinstance(store, VersionStore) else (store, file.path)
        if place is None:  # Its pictures come from elsewhere.
            starts = range(0, file.size, BLOCK_BYTES)
            copy = transaction.stage(
                name, (store.read(file.path, n, n + BLOCK_BYTES) for n in starts)
            )
            if copy.checksum != file.checksum:
                raise lost_file_error(store, file.path, "has changed since it was written")
            return copy
        require_whole(store, file)
        copy = File(name(file.checksum), file.size, file.checksum)
        transaction.note_staged([staged := paths.staged_path(transaction.generation, copy)])
        if place[1] == staged:  # It was saved from a damaged one just now.
            return copy
        if self._draft:
            self._draft.link(store, file, staged)
        else:
            self.store.copy(place[1], staged)
        return copy

    def compare(self, contents: Contents) -> Changes:
        """How the next commit would differ from the last."""
        new = self.transaction.staged_version(self._manifest(contents))
        changes = differences(self.last, new, contents.written.index)
        return replace(changes, remarks=contents.remarks)

    def commit(self, contents: Contents, changes: Changes) -> Outcome:
        manifest = msgspec.structs.replace(
            self._manifest(contents),
            attachments=self._attach(contents),
            summary=f"{contents.action}: {changes.summary()}",
        )
        self.notes += contents.notes
        written = contents.written
        outcome = self.finish(
            manifest, changes, contents.own_problems, written.count, written.index
        )
        return replace(outcome, notes=(*outcome.notes, *outcome.manifest.origin.notes))

    def _manifest(self, contents: Contents) -> Manifest:
        return Manifest(
            generation=self.transaction.generation,
            fingerprint=contents.fingerprint,
            features=contents.features,
            origin=contents.origin,
            shards=contents.written.shards,
            attachments={},
            sources=contents.sources,
            next_ids=contents.next_ids,
            text_columns=contents.text_columns,
            **self.remembered(),
        )

    def finish(
        self,
        manifest: Manifest,
        changes: Changes,
        problems: Problems,
        shards_written: int,
        index: pa.Table | None = None,
    ) -> Outcome:
        """Commit and publish a manifest whose files are staged, unless the last says the same.

        `index` is its row index, if that is not the last one's.
        """
        manifest = self.transaction.finish(manifest, partial(self._with_history, index))
        notes = (*self.notes, *self.store.notes)
        return Outcome(self.store.url, manifest, changes, shards_written, problems, notes)

    def _with_history(self, index: pa.Table | None, manifest: Manifest) -> Manifest:
        transaction, amend = self.transaction, None
        with ExitStack() as stack:

            def folder() -> str:
                staging = paths.staging_folder(transaction.generation)
                return stack.enter_context(self.store.workspace(staging))

            erased = sorted(self.rules.erased - Rules.of(self.last).erased)
            # The rules that a restore brings back have done their work.
            if self.last and erased and not manifest.restored:
                from cocoshard.writing.erasing import Eraser

                last, allow_loss = (
                    self.version(self.last.manifest.generation),
                    self.settings.allow_loss,
                )
                eraser = Eraser(last, erased, folder(), allow_loss, self.notes.append)
                manifest, amend = eraser.next_commit(transaction, manifest), eraser.version
                self.has_erased = True
            if isinstance(self.store, Overlay):  # A repo has its own, and a dry run needs none.
                return msgspec.structs.replace(manifest, versions=(), history=None, kept=())
            heal = healing(self.last, manifest, transaction, folder) if self.last else None
            return with_history(transaction, self.last, manifest, index, heal, amend)

    def _attach(self, contents: Contents) -> dict[str, File]:
        attach = self.transaction.attach
        tables = {as_unicode(path): table for path, table in contents.tables.items()}
        problems, covered = contents.problems, contents.covered_problems
        origins = contents.origin, *(source.origin for source in contents.sources)
        if any(step.scrub for origin in origins for step in origin.curation):
            # Some are found only once the rows are curated.
            problems = _scrubbed(problems)
            covered = b"".join(_scrubbed(Problems.parse(covered.splitlines())).file_blocks())
        attachments = {
            "tables": attach("tables", "json", dumps(tables).encode()),
            "problems": self.transaction.attach_blocks("problems", "jsonl", problems.file_blocks),
        }
        if sheet := contents.written.sheet:
            attachments["contact-sheet"] = attach("contact-sheet", "jpg", sheet)
        if contents.groups:
            attachments["groups"] = attach("groups", "json", contents.groups.encode())
        if covered:
            attachments[COVERED_PROBLEMS] = attach(COVERED_PROBLEMS, "jsonl", covered)
        return attachments | self.attach_for(contents.written.index)

    def attach_for(self, index: pa.Table) -> dict[str, File]:
        """Stage a row index, and what is known of its pictures and of those that the rules name."""
        attachments = {"rows": self.transaction.attach("rows", "index", encode_index(index))}
        if self.last or not index[SOURCE_NAME].null_count:  # A first `build` has looked at none.
            attachments |= self.thumbnails.attach(self.transaction, index)
            attachments |= self.own_exports.attach(self.transaction, index, self.rules)
        return attachments | self.attach_pictures()

    def attach_pictures(self) -> dict[str, File]:
        """Stage the hashes of the pictures that the rules name, if there are any."""
        if not self.rules.pictures:
            return {}
        data = msgspec.json.encode(self.rules.pictures)
        return {"pictures": self.transaction.attach("pictures", "json", data)}


def _scrubbed(problems: Problems) -> Problems:
    return Problems.of_stored((Scrubber().problem(own), key) for own, key in problems.stored())


def change_output(
    location: PathLike,
    storage_options: StorageOptions,
    settings: Settings,
    work: Callable[[Output], Outcome],
    is_only_copy: bool,
) -> Outcome:
    """Do the work in a transaction. A repo on the Hub is changed in a draft, which is pushed."""
    with ExitStack() as stack:
        stack.enter_context(silenced(settings.quiet))
        # A dry run writes to a folder that no worker could see.
        cluster = stack.enter_context(connected(None if settings.dry_run else settings.scheduler))
        stack.enter_context(workers(settings.workers))
        home: Store
        store: Store
        draft = None
        if is_hub_url(location):
            draft = _draft(location, storage_options, settings, stack)
            home = store = draft
        else:
            _require_latest(location, storage_options)
            home = store = open_store(location, storage_options)
            if settings.dry_run:
                store = Overlay(_temporary_folder(stack), home, read_latest(home))
        with changing(store, is_only_copy) as transaction:
            outcome = work(output := Output(transaction, settings, cluster, home, draft))
        outcome = replace(outcome, url=draft.repo.address.url if draft else home.url)
        if settings.dry_run:
            return outcome
        if draft:
            is_erasing = bool(output.decision and output.decision.action == "erase")
            outcome = replace(
                outcome, manifest=draft.push(outcome.manifest, settings.quiet, is_erasing)
            )
    undoing = () if output.has_erased else _undo_notes(outcome)
    return replace(outcome, notes=(*outcome.notes, *undoing))


def _temporary_folder(stack: ExitStack) -> str:
    with explained("write", "the temporary folder"):
        return stack.enter_context(TempFolder())


def _draft(
    location: PathLike, storage_options: StorageOptions, settings: Settings, stack: ExitStack
) -> "Draft":
    from cocoshard.hub import Draft  # The Hub's client is slow to import.

    if "arrow" in settings.formats:
        raise UsageError("The Hub gets only Parquet. Ask for that format, or build into a folder.")
    return Draft(_temporary_folder(stack), location, storage_options)


def _require_latest(location: PathLike, storage_options: StorageOptions) -> None:
    place, number = split_version(location, storage_options)
    if number is not None:
        raise UsageError(
            f"{location} names a version, which cannot be changed. Name {place}, after "
            f"`cocoshard restore --version {number}` if that is the one to go on from."
        )


def _chosen_splitting(given: SplitOptions, previous: Manifest | None, note: Note) -> SplitOptions:
    """The split options that were given, with what the dataset remembers."""
    old = converted(previous.splitting, SplitOptions) if previous else SplitOptions()
    if not given:
        if given.has_seed and not old.ratios:
            note("--seed changes nothing without --split-ratios.")
        return replace(old, seed=given.seed) if given.has_seed and old.ratios else old
    if not given.has_seed and old.seed and replace(given, seed=old.seed) == old:
        note(
            f"The dataset was divided with --seed {old.seed}, which was kept so that no "
            "image moves."
        )
        return old
    grouping = old.group_by and not given.group_by and flag("--group-by", old.group_by)
    if given.ratios and (earlier := grouping or (old.stratify > given.stratify and "--stratify")):
        note(
            f"The last build had {earlier} and this one does not, so the images were "
            "divided afresh."
        )
    return given


def _undo_notes(outcome: Outcome) -> Iterator[str]:
    if removed := len(outcome.changes.removed):
        said = f"This run removed {counted(removed, 'image')}."
        if versions := outcome.manifest.versions:
            command = flag("cocoshard restore", outcome.url)
            yield UndoNote(f"{said} To undo this: {command} --version {versions[0].number}")
        else:
            yield f"{said} With --keep 0 no earlier version is kept, so this cannot be undone."
