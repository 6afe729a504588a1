"""Pushing a dataset: planning what must change in the repo, and the commits that change it.

Most pushes are one commit. One that is past the Hub's limit first adds its files under names that
the card does not list, then replaces the card and the manifest in one commit, then deletes.
Meanwhile `data/` holds old and new shards, so markers make a glob fail there as in a folder.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import msgspec
from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from msgspec.structs import replace

from cocoshard.base.errors import ConflictError, DatasetError, MissingFileError, StorageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.process import TempFolder
from cocoshard.base.progress import ignore, progress
from cocoshard.base.text import counted, listed
from cocoshard.base.values import without
from cocoshard.base.workers import map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.card_merge import card_files
from cocoshard.dataset.exposure import require_nothing_private
from cocoshard.dataset.integrity import file_fault, require_whole
from cocoshard.dataset.manifest import (
    COVERED_PROBLEMS,
    THUMBNAILS,
    File,
    Manifest,
    Shard,
    encode_manifest,
)
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.overlay import Overlay
from cocoshard.dataset.publish import MARKER_TEXT, infos_file, lost_files, marker_paths
from cocoshard.dataset.versions import conflict, lost_file_error, read_latest, versions_after
from cocoshard.hub_history import must_squash, squash_error, with_tags
from cocoshard.storage.faults import explained
from cocoshard.storage.hub import (
    RETRY_DELAYS,
    HubSnapshot,
    Operation,
    Repo,
    UnsettledCommitError,
    client_output,
)
from cocoshard.storage.local import LocalStore
from cocoshard.storage.locations import destination, token_in
from cocoshard.storage.store import Store

# A receipt lists files that a commit added ahead of their manifest, and so makes them ours.
_RECEIPT = re.compile(rf"{re.escape(paths.PRIVATE)}/pushing-(\d+)\.json")
_MOST_IN_COMMIT = 100
_MOST_IN_FOLDER = 10_000
_MOST_IN_REPO = 100_000
# A batch costs a few of the requests that the Hub rations, and its size in temporary files.
_BATCH_FILES = 100
_BATCH_BYTES = 2 << 30
_THREADS = 4

# One commit. For each path it has a file of the dataset, the bytes to write, or None to delete.
_Step: TypeAlias = dict[str, File | bytes | None]


@dataclass(frozen=True)
class PushPlan:
    """What turns a repo that has the manifest `previous` into one that has `manifest`."""

    previous: Manifest | None
    manifest: Manifest
    # Files of the dataset that the repo lacks.
    additions: list[File]
    # The card, the manifest and the like, whose commit switches readers over.
    switch: dict[str, bytes]
    # In a safe order: the receipts come after the files that they list.
    deletions: list[str]
    # The markers that a push left when it was cut off.
    markers: list[str]
    next_receipt: int
    # Other programs' Parquet files in `data/`, which stay.
    foreign_shards: list[str]

    def changes(self) -> _Step:
        added: _Step = {file.path: file for file in self.additions}
        return added | self.switch | dict.fromkeys([*self.deletions, *self.markers])


def parquet_only(manifest: Manifest) -> Manifest:
    """A manifest as a repo has it: with no Arrow copy. Its versions and tags are git's."""
    shards = tuple(
        replace(shard, files={form: f for form, f in shard.files.items() if form == "parquet"})
        for shard in manifest.shards
    )
    return replace(
        manifest, formats=("parquet",), shards=shards, retired=(), kept=(), history=None, tags={}
    )


def without_history(manifest: Manifest) -> Manifest:
    """A manifest without what its rows no longer say, which a push leaves behind."""
    thumbnails = (kind for kind in manifest.attachments if kind.startswith(THUMBNAILS))
    return replace(
        manifest,
        shards=tuple(replace(shard, claims=None) for shard in manifest.shards),
        attachments=without(manifest.attachments, [COVERED_PROBLEMS, *thumbnails]),
        summary=re.sub("^remove [^:]+", "remove a source", manifest.summary),
    )


def _plan_push(dataset: Dataset, hub: HubSnapshot, will_squash: bool) -> PushPlan:
    previous = read_latest(hub)
    present = hub.sizes(paths.DATA) | hub.sizes(paths.PRIVATE)
    receipts = {path: int(m[1]) for path in sorted(present) if (m := _RECEIPT.fullmatch(path))}
    known = {file.path: file for path in receipts for file in _read_receipt(hub, path)}
    if previous:
        known |= {file.path: file for file in previous.files()}
    in_place = {file for file in known.values() if present.get(file.path) == file.size}

    manifest = parquet_only(dataset.manifest)
    if previous:
        manifest = _reusing(manifest, previous, in_place)
    needed = {file.path for file in manifest.files()}
    ours = known.keys() | (previous.retired if previous else ())
    retired = tuple(sorted((ours & present.keys()) - needed))
    # It becomes the repo's next version, whatever its number was in its own folder.
    if previous is None:
        manifest = replace(manifest, retired=retired, versions=())
    elif previous.says_the_same(manifest) and not (will_squash and previous.versions):
        manifest = previous
    else:
        generation = max(manifest.generation, previous.generation + 1)
        versions = () if will_squash else versions_after(previous, manifest, hub.head.commit)
        manifest = replace(manifest, generation=generation, retired=retired, versions=versions)

    switch = card_files(dataset, hub, previous, manifest)
    # Another program's info file can stay, because `datasets` lets the card override it.
    if hub.read_if_present(paths.INFOS) in (None, previous and infos_file(previous)):
        switch[paths.INFOS] = infos_file(manifest)
    if will_squash:
        switch[paths.UNSQUASHED] = b"`cocoshard push --squash` is yet to clear the history.\n"
    switch = {path: data for path, data in switch.items() if hub.read_if_present(path) != data}
    commit_path = paths.commit_path(manifest.generation)
    if manifest != previous:
        switch[commit_path] = encode_manifest(manifest)
    # Earlier manifests go, since the repo's history keeps them.
    old_commits = sorted(hub.sizes(paths.COMMITS).keys() - {commit_path})
    markers = [path for path in present if paths.marker_generation(path) is not None]
    others = sorted(present.keys() - ours - needed - set(markers))
    return PushPlan(
        previous,
        manifest,
        additions=[file for file in manifest.files() if file not in in_place],
        switch=switch,
        deletions=[*old_commits, *retired, *receipts],
        markers=markers,
        next_receipt=max(receipts.values(), default=0) + 1,
        foreign_shards=[p for p in others if paths.is_parquet_data(p)],
    )


def _reusing(manifest: Manifest, previous: Manifest, in_place: set[File]) -> Manifest:
    """Name the repo's files where they hold the same, though another build wrote them."""
    old_shards = {(s.split, s.label, s.digest): s.files.get("parquet") for s in previous.shards}

    def reused(shard: Shard) -> Shard:
        old = old_shards.get((shard.split, shard.label, shard.digest))
        return replace(shard, files={"parquet": old}) if old in in_place else shard

    attachments = dict(manifest.attachments)
    for kind, old in previous.attachments.items():
        if old in in_place and kind in attachments and attachments[kind].checksum == old.checksum:
            attachments[kind] = old
    return replace(manifest, shards=tuple(map(reused, manifest.shards)), attachments=attachments)


def _read_receipt(hub: HubSnapshot, path: str) -> list[File]:
    try:
        return msgspec.json.decode(hub.read(path), type=list[File])
    except msgspec.MsgspecError as error:
        raise DatasetError(
            f"{hub.url}/{path} is damaged ({error}). Delete it, and push again."
        ) from None


def _steps(plan: PushPlan) -> list[_Step]:
    """Divide a plan into commits that each stay within the Hub's limit."""
    whole = plan.changes()
    if len(whole) <= _MOST_IN_COMMIT:
        return [whole] if whole else []
    steps: list[_Step] = [{}]
    for part in _indivisible_changes(plan):
        if len(steps[-1]) + len(part) > _MOST_IN_COMMIT:
            steps.append({})
        for path, change in part.items():
            if change is None and path in steps[-1]:  # It would come and go in one commit.
                del steps[-1][path]
            else:
                steps[-1][path] = change
    return steps


def _indivisible_changes(plan: PushPlan) -> Iterator[Mapping[str, File | bytes | None]]:
    """In order, the changes that must not be divided between commits."""
    changing = [*(file.path for file in plan.additions), *plan.deletions]
    marked = set(map(paths.shard_kind, plan.markers))
    needed = marker_paths(plan.manifest, filter(paths.is_parquet_data, changing))
    markers = [path for path in needed if paths.shard_kind(path) not in marked]
    yield from ({path: MARKER_TEXT} for path in markers)
    size, receipts = _MOST_IN_COMMIT * 9 // 10, []
    for number, start in enumerate(range(0, len(plan.additions), size), plan.next_receipt):
        files = plan.additions[start : start + size]
        receipts.append(f"{paths.PRIVATE}/pushing-{number:05d}.json")
        yield {**{file.path: file for file in files}, receipts[-1]: msgspec.json.encode(files)}
    yield plan.switch
    yield from ({path: None} for path in [*plan.deletions, *receipts, *plan.markers, *markers])


def _require_room(hub: HubSnapshot, steps: list[_Step]) -> None:
    """Refuse a push at any step of which the repo would have more files than the Hub allows."""
    in_data, in_repo = len(hub.entries(paths.DATA)), hub.head.file_count
    for step in steps:
        changes = {p: -1 if new is None else int(not hub.stat(p)) for p, new in step.items()}
        growth = sum(change for path, change in changes.items() if paths.is_parquet_data(path))
        in_data, in_repo = in_data + growth, in_repo + sum(changes.values())
        if growth > 0 and (in_data > _MOST_IN_FOLDER or in_repo >= _MOST_IN_REPO):
            raise DatasetError(
                f"The Hub allows {_MOST_IN_FOLDER:,} files in a folder and under {_MOST_IN_REPO:,} "
                f"in a repo. {hub.url} would have more, counting the old shards, which stay until "
                "the new ones are in. Build with a larger --max-shard-size, or push to a new repo."
            )


def find_repo(repo: Repo) -> HubSnapshot | None:
    """The repo's latest commit, or None if the repo is yet to be created."""
    try:
        return HubSnapshot(repo)
    except MissingFileError:
        if repo.address.revision not in (None, "main"):  # A new repo has no other branch.
            raise
        return None


def create_repo(repo: Repo, public: bool) -> HubSnapshot:
    repo.create(public)
    return HubSnapshot(repo)


def require_pushable(dataset: Dataset) -> None:
    store, manifest = dataset.store, dataset.manifest
    if "parquet" not in manifest.formats:
        raise DatasetError(
            f"{store.url} has only Arrow files, and the Hub gets Parquet. Add it with "
            f"`cocoshard build SOURCE {store.url}`, which keeps the Arrow copy, and push again."
        )
    if lost := lost_files(store, list(parquet_only(manifest).files())):
        raise DatasetError(
            f"{store.url} is unfinished, or has lost or cut-off files: {listed(lost, 3)}. "
            "`cocoshard verify` says how to mend it."
        )


def push_dataset(
    dataset: Dataset, hub: HubSnapshot, quiet: bool, as_is: bool, will_squash: bool
) -> tuple[PushPlan, str]:
    """Make a repo hold a dataset, and return what that took and the commit that holds it.

    If a commit is refused or its outcome is unknown, it plans again and keeps what was uploaded.
    """
    plan = first = _plan_push(dataset, hub, will_squash)
    if not (as_is or hub.head.private):
        require_nothing_private(dataset, plan.additions, hub.url)
    uploaded: dict[File, CommitOperationAdd] = {}
    delays = list(RETRY_DELAYS)
    with client_output(bars=True, warnings=not quiet):
        while True:
            commit = hub.head.commit
            try:
                for commit in _carry_out(plan, dataset.store, hub, uploaded):  # noqa: B007
                    delays = list(RETRY_DELAYS)
                return first, commit
            except UnsettledCommitError as error:
                if not delays:
                    raise StorageError(str(error)) from error
                error.fault.wait(delays.pop(0))
            hub = HubSnapshot(hub.repo)
            plan = _plan_push(dataset, hub, will_squash)
            if plan.previous not in (first.previous, plan.manifest):
                raise ConflictError(
                    f"Conflict: another push changed {hub.url} while this one ran, and readers "
                    "get that one's data. Run the command again to replace it."
                )


def _carry_out(
    plan: PushPlan, store: Store, hub: HubSnapshot, uploaded: dict[File, CommitOperationAdd]
) -> Iterator[str]:
    """Upload the files that are not yet in `uploaded`, and yield each commit as it lands."""
    steps, repo, commit = _steps(plan), hub.repo, hub.head.commit
    _require_room(hub, steps)
    if paths.CARD in plan.switch:
        repo.require_valid_card(plan.switch[paths.CARD])
    # Every byte goes first, so that the commits follow one another quickly.
    waiting = [file for file in plan.additions if file not in uploaded]
    bar = progress("Uploading", sum(file.size for file in waiting), "B")
    with bar as advance, client_output(bars=advance is not ignore, warnings=True):
        for batch in _batches(waiting):
            uploaded.update(zip(batch, _upload_batch(store, batch, repo), strict=True))
            advance(sum(file.size for file in batch))
    summary = f"Push {counted(sum(plan.manifest.rows().values()), 'image')}"
    if plan.manifest == plan.previous:
        summary = "Update the dataset's files"
    bar = progress("Committing", len(steps), "commit")
    with bar as advance, client_output(bars=False, warnings=True):
        for number, step in enumerate(steps, 1):
            files = [change for change in step.values() if isinstance(change, File)]
            small = [CommitOperationAdd(p, new) for p, new in step.items() if type(new) is bytes]
            gone = [CommitOperationDelete(p, False) for p, new in step.items() if new is None]
            if small:
                repo.upload(small)
            operations: list[Operation] = [*(uploaded[file] for file in files), *small, *gone]
            part = f" (step {number} of {len(steps)})" if len(steps) > 1 else ""
            commit = repo.commit(operations, f"{summary} with cocoshard{part}", commit)
            for file in files:  # The client refuses to commit an operation twice.
                del uploaded[file]
            advance(1)
            yield commit


def _batches(files: Sequence[File]) -> Iterator[list[File]]:
    batch: list[File] = []
    for file in files:
        size = file.size + sum(other.size for other in batch)
        if batch and (len(batch) == _BATCH_FILES or size > _BATCH_BYTES):
            yield batch
            batch = []
        batch.append(file)
    if batch:
        yield batch


def _upload_batch(store: Store, files: list[File], repo: Repo) -> list[CommitOperationAdd]:
    with explained("push", store.url), TempFolder() as folder:
        additions = list(map_ahead(partial(_addition, store, folder), files, _THREADS))
        repo.upload(additions)
        for addition in additions:
            # The Hub wants this one inside the commit, and its temporary copy is about to go.
            if isinstance(addition.path_or_fileobj, str):
                addition.path_or_fileobj = Path(addition.path_or_fileobj).read_bytes()
        return additions


def _addition(store: Store, folder: str, file: File) -> CommitOperationAdd:
    """Add a file from a local path, once it is known to be what the manifest says.

    Given a remote file object, the client would download it twice, and older ones would skip Xet.
    """
    path = store.locate(file.path)
    # A draft lists files that only the repo's earlier commits have.
    if isinstance(store, LocalStore) and os.path.exists(path):
        require_whole(store, file)
        return CommitOperationAdd(file.path, path)
    copy = os.path.join(folder, file.path)
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    with explained("copy", path):
        store.fetch(file.path, copy)
    if fault := file_fault(LocalStore(folder), file):
        raise lost_file_error(store, file.path, fault)
    return CommitOperationAdd(file.path, copy)


class Draft(Overlay):
    """An overlay of a repo's last push, which is pushed in its turn."""

    def __init__(self, path: str, output: PathLike, storage_options: StorageOptions) -> None:
        self.repo = Repo(destination(output), token_in(storage_options))
        self._hub = hub = find_repo(self.repo)
        self._pushed = pushed = read_latest(hub) if hub else None
        has_parquet = pushed and "parquet" in pushed.formats
        super().__init__(path, hub, parquet_only(pushed) if pushed and has_parquet else None)

    def pushed(self) -> Dataset | None:
        """The dataset as the repo has it, with the versions in its history."""
        return with_tags(Dataset(self._hub, self._pushed)) if self._hub and self._pushed else None

    def claim_repo(self, may_create: bool) -> None:
        """Fail now, and not after the long work, if the repo cannot be written."""
        if self._hub:
            self.repo.require_write_access()
        elif may_create:
            self._hub = self._new_repo()

    def _new_repo(self) -> HubSnapshot:
        hub = create_repo(self.repo, public=False)
        if read_latest(hub):  # Another run made it meanwhile.
            raise conflict(hub)
        return hub

    def push(self, manifest: Manifest, quiet: bool, is_erasing: bool) -> Manifest:
        """Push the draft's commit, and return the manifest that the repo then has."""
        self.delete(paths.CARD)  # The repo's own card is the one to update.
        hub, dataset = self._hub or self._new_repo(), Dataset(self, manifest)
        # An erasure in the repo itself has no other copy from which it could be pushed.
        if (is_held := must_squash(dataset, hub)) and not is_erasing:
            source = hub.url if hub.stat(paths.UNSQUASHED) else "DATASET"
            raise squash_error(hub, source, "so nothing was pushed")
        manifest = push_dataset(dataset, hub, quiet, is_erasing, is_held)[0].manifest
        if is_held:
            raise squash_error(hub, hub.url, "though its latest commit no longer has")
        return manifest
