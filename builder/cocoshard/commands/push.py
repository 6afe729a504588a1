"""`cocoshard push`."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from cocoshard import hub_history
from cocoshard.base.errors import DatasetError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.progress import silenced
from cocoshard.base.text import listed
from cocoshard.dataset import paths
from cocoshard.dataset.exposure import require_nothing_private
from cocoshard.dataset.manifest import Manifest
from cocoshard.dataset.opening import Dataset, open_dataset
from cocoshard.dataset.versions import read_latest
from cocoshard.hub import (
    PushPlan,
    create_repo,
    find_repo,
    push_dataset,
    require_pushable,
    without_history,
)
from cocoshard.storage.hub import HubSnapshot, Repo
from cocoshard.storage.locations import destination, token_in

# The Hub's viewer shows no dataset that has more.
_VIEWED_SPLITS = 30


@dataclass(frozen=True)
class PushResult:
    """What `push` did.

    Attributes:
        repo: ORG/NAME, as `datasets.load_dataset` takes it.
        url: The repo's web page.
        commit: The commit that holds the dataset. Pass it as `revision` to pin this version.
        changed: False if the repo was up to date, so that no commit was made.
        private: Whether the repo is private.
        rows: The number of rows in each split.
        shards_uploaded: Shards that this push added to the repo.
        shards_reused: Shards that the repo had already.
        shards_removed: Shards of earlier pushes that this one deleted.
        foreign_shards: Others' Parquet files in `data/`. They stay, and a glob finds them too.
        notes: Advice, which fails nothing.

    Example:
        >>> cocoshard.push("out", "my-org/my-coco").shards_uploaded
        3
    """

    repo: str
    url: str
    commit: str
    changed: bool
    private: bool
    rows: dict[str, int]
    shards_uploaded: int
    shards_reused: int
    shards_removed: int
    foreign_shards: tuple[str, ...]
    notes: tuple[str, ...] = ()


def push(
    dataset: PathLike,
    repo: str,
    *,
    public: bool = False,
    as_is: bool = False,
    squash: bool = False,
    allow_loss: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> PushResult:
    """Publish a built dataset on the Hugging Face Hub, uploading only what the repo lacks.

    The token is that of `huggingface_hub`: HF_TOKEN, or the saved login.

    Args:
        dataset: A folder or an fsspec URL.
        repo: `ORG/NAME`, or `ORG/NAME@BRANCH` for a branch that exists.
        public: Make a new repo public. A repo that exists keeps its visibility.
        as_is: Go on though a public repo would get GPS coordinates or a home folder's path.
        squash: Then clear the repo's history, with its earlier versions and their tags. A push
            stops without it while that history has a picture that was erased.
        allow_loss: Go on though that removes a source which was added directly on the Hub.
        storage_options: Passed to fsspec. `{"hf": {"token": ...}}` gives the Hub another token.
        quiet: Show no progress bars.

    Example:
        >>> result = cocoshard.push("s3://bucket/coco", "my-org/shapes")
        >>> dataset = datasets.load_dataset("my-org/shapes", revision=result.commit)
    """
    remote = Repo(destination(repo), token_in(storage_options))
    with silenced(quiet):
        built = open_dataset(dataset, storage_options)
        if built.store.url != remote.address.url:  # A repo keeps what it has of its history.
            built = Dataset(built.store, without_history(built.manifest))
        require_pushable(built)
        if (hub := find_repo(remote)) is None and public and not as_is:
            require_nothing_private(built, built.manifest.files(), remote.address.url)
            as_is = True  # It need not be read again.
        hub = hub or create_repo(remote, public)
        if not squash and hub_history.must_squash(built, hub):
            source = shlex.quote(built.store.url)
            raise hub_history.squash_error(hub, source, "so nothing was pushed")
        if not allow_loss:
            _require_sources_stay(built.manifest, read_latest(hub), remote.address.url)
        plan, commit = push_dataset(built, hub, quiet, as_is, squash)
        notes = list(_notes(plan, remote.address.url))
        if squash:
            hub, said = hub_history.squash(HubSnapshot(remote))
            commit, notes = hub.head.commit, notes + said
        if built.manifest.tags:
            notes += hub_history.push_tags(built, Dataset(hub.at(commit), plan.manifest))
    uploaded = sum(paths.is_parquet_data(file.path) for file in plan.additions)
    return PushResult(
        repo=remote.address.repo_id,
        url=remote.page,
        commit=commit,
        changed=bool(plan.changes()),
        private=hub.head.private,
        rows=plan.manifest.rows(),
        shards_uploaded=uploaded,
        shards_reused=sum(map(len, plan.manifest.splits().values())) - uploaded,
        shards_removed=sum(map(paths.is_parquet_data, plan.deletions)),
        foreign_shards=tuple(plan.foreign_shards),
        notes=tuple(notes),
    )


def _taken_away(manifest: Manifest, previous: Manifest | None) -> list[str]:
    sources = previous.sources if previous else ()
    return [source.name for source in sources if source.name not in manifest.origins]


def _require_sources_stay(manifest: Manifest, previous: Manifest | None, url: str) -> None:
    """Only a repo that was changed directly has a history, and it may have the only copy too."""
    gone = _taken_away(manifest, previous)
    if previous and gone and previous != without_history(previous):
        raise DatasetError(
            f"{url} was changed on the Hub, and has {listed(gone)}, which this push would take "
            "away, so nothing was pushed. Add that to the dataset too, or go on with --allow-loss."
        )


def _notes(plan: PushPlan, url: str) -> Iterator[str]:
    """Name the sources that the push took from the repo, and say if its viewer will be empty."""
    if (count := len(plan.manifest.splits())) > _VIEWED_SPLITS:
        yield (
            f"The dataset has {count} splits, and the Hub's viewer shows no dataset with over "
            f"{_VIEWED_SPLITS}. It loads all the same. `cocoshard move` joins splits."
        )
    if gone := _taken_away(plan.manifest, plan.previous):
        undo = f"`cocoshard restore {url}` undoes" if plan.manifest.versions else "Its history has"
        yield f"The repo had {listed(gone)}, which this push took away. {undo} that."
