"""A dataset's numbered manifests. Creating the next is the commit; the others are versions."""

import re
from collections.abc import Iterator
from contextlib import suppress

from cocoshard.base.errors import (
    ConflictError,
    DamageError,
    DatasetError,
    MissingFileError,
    StorageError,
)
from cocoshard.base.text import flag, listed, shown
from cocoshard.dataset import paths
from cocoshard.dataset.manifest import Manifest, Version, decode_manifest, encode_manifest
from cocoshard.dataset.upgrading import upgraded
from cocoshard.storage.store import Store

# What is left of an earlier manifest. It keeps a slow run from committing under that number.
_SUPERSEDED = b'{"format_version":3,"superseded":true}'
_NUMBERED = re.compile(r".*/(\d{8})\.(json|spare)")


def latest_generation(store: Store) -> int:
    """The number of the latest commit, or 0 if there is none."""
    matches = map(_NUMBERED.fullmatch, store.sizes(paths.COMMITS))
    return max((int(match[1]) for match in matches if match), default=0)


def read_latest(store: Store) -> Manifest | None:
    generation = latest_generation(store)
    while generation:
        try:
            return read_commit(store, generation)
        except (DamageError, MissingFileError):
            if generation == (generation := latest_generation(store)):
                raise
    return None


def read_commit(store: Store, generation: int) -> Manifest:
    """A commit's manifest, or its spare copy if that is damaged."""
    try:
        manifest = _read(store, paths.commit_path(generation))
    except (DamageError, MissingFileError):
        with suppress(DamageError, MissingFileError):
            return _read(store, paths.spare_path(generation))
        raise
    return upgraded(manifest, _predecessors(store, generation))


def _read(store: Store, path: str) -> Manifest:
    return decode_manifest(store.read(path), store.locate(path))


def _predecessors(store: Store, generation: int) -> Iterator[Manifest]:
    with suppress(DatasetError, MissingFileError):  # The Hub has only the latest.
        yield from (_read(store, paths.commit_path(n)) for n in range(generation - 1, 0, -1))


def commit(store: Store, manifest: Manifest) -> None:
    if not store.create(paths.commit_path(manifest.generation), encode_manifest(manifest)):
        raise conflict(store)


def faulty_manifests(store: Store, manifest: Manifest) -> Iterator[str]:
    """Those of the latest commit's two manifests that cannot be read."""
    both = paths.commit_path(manifest.generation), paths.spare_path(manifest.generation)
    for path in both if manifest.history else ():
        try:
            _read(store, path)
        except (DamageError, MissingFileError):
            yield path


def settle_manifests(store: Store, manifest: Manifest) -> None:
    """Have the latest manifest twice, and the earlier ones only in the history."""
    if not manifest.history:  # An earlier release wrote it, and still reads its versions there.
        return
    for path in faulty_manifests(store, manifest):
        store.write(path, encode_manifest(manifest))
    for path, size in store.sizes(paths.COMMITS).items():
        if (match := _NUMBERED.fullmatch(path)) and int(match[1]) < manifest.generation:
            if match[2] == "spare":
                store.delete(path)
            elif size > len(_SUPERSEDED):
                store.write(path, _SUPERSEDED)


def conflict(store: Store) -> ConflictError:
    return ConflictError(
        f"Conflict: another build committed to {store.url} while this one ran, so this one "
        "published nothing. Run the command again to go on from that commit."
    )


def lost_file_error(store: Store, path: str, fault: str) -> DatasetError:
    """For a file that is not as it was listed: it is damaged, or a commit has just retired it."""
    with suppress(DatasetError, StorageError):
        latest = read_latest(store)
        is_retired = latest and path not in {file.path for file in latest.all_files()}
        if is_retired and fault == "is missing" and store.locate(path).endswith(path):
            return ConflictError(
                f"{store.url} changed while it was being read. Run the command again, or name a "
                "version as DATASET@N."
            )
    return DamageError(
        f"{store.locate(path)} {fault}. Leave it as it is: {flag('cocoshard verify', store.url)} "
        "says what is lost, and how to mend it."
    )


def versions_after(
    previous: Manifest, manifest: Manifest, commit: str | None = None
) -> tuple[Version, ...]:
    """The versions that a new manifest keeps. One that changes no row uses up none of `keep`."""
    versions = [previous.as_version(commit), *previous.versions]
    if manifest.keep is None:
        return tuple(versions)
    kept = versions[: min(1, manifest.keep)]
    room = manifest.keep - (previous.content != manifest.content)
    for version in versions[1:]:
        if room > 0 and version.content != kept[-1].content:
            kept.append(version)
            room -= 1
    return tuple(v for v in versions if v in kept or v.number in manifest.tags.values())


def find_version(url: str, latest: Manifest, revision: int | str | None) -> Version:
    """A version by its number or tag; with neither, the last that differs from the latest."""
    own, versions = latest.as_version(), latest.versions
    if revision is None:
        found = [*(v for v in versions if v.differs_from(own)), *versions]
    else:
        number = latest.tags.get(revision) if isinstance(revision, str) else revision
        found = [version for version in (own, *versions) if version.number == number]
    if found:
        return found[0]
    if revision is None and latest.generation == 1:
        raise DatasetError(f"{url} has no earlier version: it has not changed since it was made.")
    if revision is None:
        fault = "keeps no earlier version"
    elif isinstance(revision, str):
        fault = f"has no tag {shown(revision)}"
    elif 0 < revision < latest.generation:
        fault = f"no longer keeps version {revision}"
    else:
        fault = f"has no version {revision}"
    numbers = listed((str(version.number) for version in (own, *versions)), 20)
    hint = "" if latest.keep is None else " With --keep all, it keeps every one from then on."
    raise DatasetError(
        f"{url} {fault}. The versions that it has: {numbers}. Its tags: "
        f"{listed(latest.tags, 50) or 'none'}.{hint}"
    )
