"""The numbered manifests of a dataset. Creating the next one is the commit."""

import re

from cocoshard.base.errors import ConflictError
from cocoshard.dataset import paths
from cocoshard.dataset.manifest import Manifest, decode_manifest, encode_manifest
from cocoshard.storage.store import Store


def latest_generation(store: Store) -> int:
    """0 if there is no commit."""
    matches = (re.search(r"/(\d{8})\.json$", path) for path in store.sizes(paths.COMMITS))
    return max((int(match[1]) for match in matches if match), default=0)


def read_latest(store: Store) -> Manifest | None:
    generation = latest_generation(store)
    return read_commit(store, generation) if generation else None


def read_commit(store: Store, generation: int) -> Manifest:
    path = paths.commit_path(generation)
    return decode_manifest(store.read(path), store.locate(path))


def commit(store: Store, manifest: Manifest) -> None:
    if not store.create(paths.commit_path(manifest.generation), encode_manifest(manifest)):
        raise conflict(store)


def conflict(store: Store) -> ConflictError:
    return ConflictError(
        f"Conflict: another build committed to {store.url} while this one ran, so this one "
        "published nothing. Run the command again to go on from that commit."
    )
