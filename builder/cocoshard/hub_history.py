"""A dataset's versions on the Hub, which are the repo's commits: their tags, and squashing them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from huggingface_hub import CommitOperationDelete
from msgspec.structs import replace

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.text import listed
from cocoshard.dataset import paths
from cocoshard.dataset.opening import Dataset, dataset_in
from cocoshard.rules.lasting import Rules
from cocoshard.storage.hub import HubSnapshot


def with_tags(dataset: Dataset) -> Dataset:
    """A dataset whose manifest has its repo's git tags, if it is on the Hub."""
    if not isinstance(hub := dataset.store, HubSnapshot):
        return dataset
    numbers = {version.commit: version.number for version in dataset.manifest.versions}
    numbers[hub.head.commit], tags = dataset.manifest.generation, {}
    for name, commit in hub.repo.refs()[1].items():
        # Someone may have edited the card since, in a commit of their own.
        if commit in numbers:
            tags[name] = numbers[commit]
        elif tagged := dataset_in(hub.at(commit)):
            tags[name] = tagged.manifest.generation
    return Dataset(hub, replace(dataset.manifest, tags=tags))


def set_tags(dataset: Dataset, tags: Mapping[str, int], names: Collection[str]) -> None:
    """Make or delete these git tags of a dataset that `with_tags` gave."""
    hub, manifest = dataset.store, dataset.manifest
    assert isinstance(hub, HubSnapshot)
    commits = {version.number: version.commit for version in manifest.versions}
    for name in names:
        if name not in tags and name in manifest.tags:
            hub.repo.delete_tag(name)
        elif name in tags and name not in manifest.tags:
            hub.repo.create_tag(name, commits.get(tags[name]) or hub.head.commit)


def push_tags(dataset: Dataset, pushed: Dataset) -> Iterator[str]:
    """Give a repo each of a dataset's tags whose rows it has had, and yield notes on the rest."""
    pushed, own = with_tags(pushed), dataset.manifest
    contents = {v.number: v.content for v in (own.as_version(), *own.versions)}
    versions = pushed.manifest.as_version(), *pushed.manifest.versions
    tags, absent, others = dict(pushed.manifest.tags), [], []
    for name, number in own.tags.items():
        alike = [version.number for version in versions if version.content == contents.get(number)]
        if name in tags and tags[name] not in alike and tags[name] in {v.number for v in versions}:
            others.append(name)
        elif name not in tags and not alike:
            absent.append(name)
        elif name not in tags:
            tags[name] = alike[0]
    set_tags(pushed, tags, own.tags)
    if others:
        yield f"The repo keeps its own tags {listed(others)}, which name other rows."
    if absent:
        yield f"The repo has no version with the rows of {listed(absent)}, and so lacks those tags."


def must_squash(dataset: Dataset, hub: HubSnapshot) -> bool:
    """Whether some commit of a repo has a picture that a dataset has erased."""
    if hub.stat(paths.UNSQUASHED):
        return True
    erased = Rules.of(dataset).erased
    if not (erased and (erased := erased - Rules.of(dataset_in(hub)).erased)):
        return False
    hashes, seen = {bytes.fromhex(picture.content) for picture in erased}, set()
    for commit in hub.repo.commits(hub.head.commit):
        with suppress(MissingFileError):
            if (earlier := dataset_in(hub.at(commit))) and earlier.manifest.content not in seen:
                seen.add(earlier.manifest.content)
                if not hashes.isdisjoint(earlier.row_index["image_hash"].to_pylist()):
                    return True
    return False


def squash_error(hub: HubSnapshot, source: str, done: str) -> DatasetError:
    return DatasetError(
        f"The history of {hub.url} has a picture that was erased, {done}. To clear that history, "
        f"with the repo's earlier versions and their tags, run: cocoshard push {source} "
        f"{hub.repo.address.repo_id} --squash"
    )


def squash(hub: HubSnapshot) -> tuple[HubSnapshot, list[str]]:
    """Leave a branch one commit, and give it with notes. Any step may be done again."""
    repo = hub.repo
    branches, tags = repo.refs()
    for name in tags:  # Each keeps its commit, and all those before it, in reach.
        repo.delete_tag(name)
    repo.squash()
    hub = HubSnapshot(repo)
    if hub.stat(paths.UNSQUASHED):
        gone = CommitOperationDelete(paths.UNSQUASHED, False)
        repo.commit([gone], "Finish an erasure with cocoshard", hub.head.commit)
    notes = [
        "The repo's history is cleared. Out of reach are others' clones and caches, pull requests, "
        "and large files that the Hub has not yet collected, which the repo's settings list."
    ]
    if others := [name for name in branches if name != (repo.address.revision or "main")]:
        notes.append(f"The branches {listed(others)} keep their own history. Delete them.")
    if tags:
        notes.append(f"These tags went with their commits: {listed(tags, 50)}.")
    return HubSnapshot(repo), notes
