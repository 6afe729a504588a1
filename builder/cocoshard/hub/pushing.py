"""A push, from a dataset to the commit that readers of the repo then get."""

from dataclasses import dataclass

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from cocoshard.base.errors import ConflictError, DatasetError, MissingFileError, StorageError
from cocoshard.base.progress import ignore, progress
from cocoshard.base.text import counted, listed
from cocoshard.hub.faults import RETRY_DELAYS
from cocoshard.hub.plan import Plan, plan_push
from cocoshard.hub.repo import Operation, Repo, UnsettledCommitError, client_output
from cocoshard.hub.snapshot import Snapshot
from cocoshard.hub.steps import Step, require_room, steps_of
from cocoshard.hub.uploads import upload
from cocoshard.output import paths
from cocoshard.output.manifest import File
from cocoshard.output.publish import present_files
from cocoshard.output.reading import Dataset


@dataclass(frozen=True)
class Pushed:
    plan: Plan
    commit: str
    changed: bool


def find_repo(repo: Repo) -> Snapshot | None:
    try:
        return Snapshot(repo)
    except MissingFileError:
        if repo.address.revision not in (None, "main"):  # A new repo has no other branch.
            raise
        return None


def create_repo(repo: Repo, public: bool) -> Snapshot:
    repo.create(public)
    return Snapshot(repo)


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


def push_dataset(dataset: Dataset, hub: Snapshot, quiet: bool) -> Pushed:
    """Plans again when a commit is refused or its outcome unknown, keeping what was uploaded."""
    plan = first = plan_push(dataset, hub)
    sender, delays = _Sender(dataset, hub.repo), list(RETRY_DELAYS)
    with client_output(bars=True, warnings=not quiet):
        while True:
            landed = sender.landed
            try:
                return Pushed(first, sender.send(plan, hub), changed=bool(steps_of(first)))
            except UnsettledCommitError as error:
                if sender.landed > landed:
                    delays = list(RETRY_DELAYS)
                if not delays:
                    raise StorageError(str(error)) from error
                error.fault.wait(delays.pop(0))
            hub = Snapshot(hub.repo)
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

    def send(self, plan: Plan, hub: Snapshot) -> str:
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
            self._uploaded.update(upload(self._store, waiting, self._repo, advance))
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


def _summary(plan: Plan) -> str:
    if plan.manifest == plan.previous:
        return "Update the dataset's files with cocoshard"
    return f"Push {counted(sum(plan.manifest.rows().values()), 'image')} with cocoshard"
