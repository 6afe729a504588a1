"""A push, from a dataset to the commit that readers of the repo then get."""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.errors import ConflictError, DatasetError, MissingFileError, StorageError
from cocoshard.base.progress import Advance, ignore, progress
from cocoshard.base.temp_folder import TempFolder
from cocoshard.base.text import counted, listed
from cocoshard.dataset import paths
from cocoshard.dataset.integrity import file_fault, require_whole
from cocoshard.dataset.manifest import File
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.publish import present_files
from cocoshard.hub.push_plan import PushPlan, Step, plan_push, require_room, steps_of
from cocoshard.storage.faults import explained, retrying
from cocoshard.storage.hub_faults import RETRY_DELAYS
from cocoshard.storage.hub_repo import (
    HubSnapshot,
    Operation,
    Repo,
    UnsettledCommitError,
    client_output,
)
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

# A batch costs a few of the requests that the Hub rations, and its size in temporary files.
_BATCH_FILES = 100
_BATCH_BYTES = 2 << 30
_THREADS = 4


@dataclass(frozen=True)
class PushOutcome:
    plan: PushPlan
    commit: str
    changed: bool


def find_repo(repo: Repo) -> HubSnapshot | None:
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
    present = present_files(store, manifest)
    files = (file for file in manifest.files() if not file.path.endswith(".arrow"))
    if lost := [file.path for file in files if present.get(file.path) != file.size]:
        raise DatasetError(
            f"{store.url} is unfinished, or has lost or cut-off files: {listed(lost, 3)}. "
            "Build it again, and then push."
        )


def push_dataset(dataset: Dataset, hub: HubSnapshot, quiet: bool) -> PushOutcome:
    """Plans again when a commit is refused or its outcome unknown, keeping what was uploaded."""
    plan = first = plan_push(dataset, hub)
    sender, delays = _Sender(dataset, hub.repo), list(RETRY_DELAYS)
    with client_output(bars=True, warnings=not quiet):
        while True:
            landed = sender.landed
            try:
                return PushOutcome(first, sender.send(plan, hub), changed=bool(steps_of(first)))
            except UnsettledCommitError as error:
                if sender.landed > landed:
                    delays = list(RETRY_DELAYS)
                if not delays:
                    raise StorageError(str(error)) from error
                error.fault.wait(delays.pop(0))
            hub = HubSnapshot(hub.repo)
            plan = plan_push(dataset, hub)
            if plan.previous not in (first.previous, plan.manifest):
                raise ConflictError(
                    f"Conflict: another push changed {hub.url} while this one ran, and readers "
                    "get that one's data. Run the command again to replace it."
                )


class _Sender:
    def __init__(self, dataset: Dataset, repo: Repo) -> None:
        self._store, self._repo = dataset.store, repo
        self._uploaded: dict[File, CommitOperationAdd] = {}
        self.landed = 0

    def send(self, plan: PushPlan, hub: HubSnapshot) -> str:
        steps, commit = steps_of(plan), hub.head.commit
        require_room(hub, steps)
        if paths.CARD in plan.switch:
            self._repo.require_valid_card(plan.switch[paths.CARD])
        # Every byte goes first, so that the commits follow one another quickly.
        waiting = [file for file in plan.additions if file not in self._uploaded]
        with (
            progress("Uploading", sum(file.size for file in waiting), "B") as advance,
            client_output(bars=advance is not ignore, warnings=True),
        ):
            self._uploaded.update(_upload(self._store, waiting, self._repo, advance))
        with (
            progress("Committing", len(steps), "commit") as advance,
            client_output(bars=False, warnings=True),
        ):
            for number, step in enumerate(steps, 1):
                part = f" (step {number} of {len(steps)})" * (len(steps) > 1)
                commit = self._commit(step, _summary(plan) + part, commit)
                advance(1)
        return commit

    def _commit(self, step: Step, message: str, parent: str) -> str:
        files = [change for change in step.values() if isinstance(change, File)]
        small = [CommitOperationAdd(p, data) for p, data in step.items() if isinstance(data, bytes)]
        if small:
            self._repo.upload(small)
        operations: list[Operation] = [*map(self._uploaded.__getitem__, files), *small]
        operations += [CommitOperationDelete(p, False) for p, new in step.items() if new is None]
        commit = self._repo.commit(operations, message, parent)
        for file in files:  # The client refuses to commit an operation twice.
            del self._uploaded[file]
        self.landed += 1
        return commit


def _summary(plan: PushPlan) -> str:
    if plan.manifest == plan.previous:
        return "Update the dataset's files with cocoshard"
    return f"Push {counted(sum(plan.manifest.rows().values()), 'image')} with cocoshard"


def _upload(
    store: Store, files: Sequence[File], repo: Repo, advance: Advance
) -> Iterator[tuple[File, CommitOperationAdd]]:
    for batch in _batches(files):
        additions = _upload_batch(store, batch, repo)
        yield from zip(batch, additions, strict=True)
        advance(sum(file.size for file in batch))


def _batches(files: Sequence[File]) -> Iterator[list[File]]:
    batch: list[File] = []
    for file in files:
        if len(batch) == _BATCH_FILES or sum(f.size for f in batch) + file.size > _BATCH_BYTES:
            yield from [batch] if batch else []
            batch = []
        batch.append(file)
    yield from [batch] if batch else []


def _upload_batch(store: Store, files: list[File], repo: Repo) -> list[CommitOperationAdd]:
    with explained("push", store.url), TempFolder() as folder:

        def prepare(file: File) -> CommitOperationAdd:
            return CommitOperationAdd(file.path, _checked_path(store, file, folder))

        additions = list(map_ahead(prepare, files, _THREADS))
        repo.upload(additions)
        for addition in additions:
            # The Hub wants this one inside the commit, and its temporary copy is about to go.
            if isinstance(addition.path_or_fileobj, str):
                addition.path_or_fileobj = Path(addition.path_or_fileobj).read_bytes()
        return additions


def _checked_path(store: Store, file: File, folder: str) -> str:
    """A local path to the file, which is known to be what the manifest says.

    Given a remote file object, the client would download it twice, and older ones would skip Xet.
    """
    if isinstance(store, LocalStore):
        require_whole(store, file)
        return store.locate(file.path)
    path = os.path.join(folder, file.path)
    os.makedirs(os.path.dirname(path), exist_ok=True)

    def download() -> None:
        with store.open(file.path) as source, open(path, "wb") as target:
            shutil.copyfileobj(source, target, 16 << 20)

    with explained("copy", store.locate(file.path)):
        retrying(download)
    if file_fault(LocalStore(folder), file):
        raise DatasetError(
            f"{store.locate(file.path)} has changed since it was written. "
            "Delete it, and build the dataset again."
        )
    return path
