"""Making a dataset's visible files those of its latest commit, and the safe swap behind that.

Every step may be repeated by any process, and after each a reader gets the old data, the new
data or an error. Two devices see to that, here and wherever else several files are replaced:

- A *marker* is a file that a glob of the shards finds and cannot read. It stands while they change.
- The *state files* lead `datasets` to the shards. `switch_state_files` changes them as one.

`docs/reliability.md` gives the argument.
"""

import errno
import json
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from cocoshard.base.errors import CocoshardError, DatasetError, MissingFileError, StorageError
from cocoshard.base.progress import progress
from cocoshard.base.text import listed
from cocoshard.base.values import Record, digest
from cocoshard.base.workers import for_each, map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.card import Card, dataset_info, is_ours
from cocoshard.dataset.manifest import File, Manifest
from cocoshard.dataset.versions import latest_generation, read_latest, settle_manifests
from cocoshard.storage.local import LocalStore, clear_partial_files, is_partial
from cocoshard.storage.store import Store

MARKER_START = b"This is not data. cocoshard "
MARKER_TEXT = MARKER_START + (
    b"is replacing the files in this folder, or was stopped while it did,\n"
    b"and this file keeps readers from mixing old and new. Run the command again to finish.\n"
)


class IncompleteError(DatasetError):
    """Files of the latest commit are gone. A build writes them again."""


def publish(store: Store, manifest: Manifest) -> None:
    """Publish a commit. If it is published already, nothing is written."""
    while True:
        try:
            _reconcile(store, manifest)
        except CocoshardError:
            if latest_generation(store) <= manifest.generation:
                raise
        # A slow process may have just undone a newer commit's files; it puts them right.
        if latest_generation(store) <= manifest.generation:
            return
        manifest = read_latest(store) or manifest


def present_files(store: Store, manifest: Manifest | None) -> dict[str, int]:
    """The size of each file in the folders that a commit's files are or were in."""
    known = [*(file.path for file in manifest.files()), *manifest.retired] if manifest else []
    folders = sorted({paths.DATA, *map(posixpath.dirname, known)})
    found = map_ahead(store.sizes, folders, store.threads)
    # On a disk with no room for its attributes, macOS puts a `._` file beside each file.
    return {path: size for sizes in found for path, size in sizes.items() if "/._" not in path}


def lost_files(store: Store, files: Sequence[File]) -> list[str]:
    """The paths of those files that are absent, or have another size."""
    present: dict[str, int] = {}
    for folder in {posixpath.dirname(file.path) for file in files}:
        present |= store.sizes(folder)
    return [file.path for file in files if present.get(file.path) != file.size]


def _reconcile(store: Store, manifest: Manifest) -> None:
    generation = manifest.generation
    # Staging is listed first, so that a file that another process moves shows in one of the two.
    staged = store.sizes(paths.staging_folder(generation))
    present = present_files(store, manifest)
    arriving = [file for file in manifest.files() if present.get(file.path) != file.size]
    if lost := [f.path for f in arriving if paths.staged_path(generation, f) not in staged]:
        raise IncompleteError(
            f"{store.url} has lost or cut-off files: {listed(lost, 3)}. `cocoshard verify` says "
            "how to mend it."
        )
    kept = manifest.history.files() if manifest.history else []
    arriving += (file for file in kept if paths.staged_path(generation, file) in staged)
    retired = [path for path in manifest.retired if path in present]
    markers = marker_paths(manifest, [*(file.path for file in arriving), *retired])
    for_each(lambda path: store.write(path, MARKER_TEXT), markers, store.threads)
    # Those that a killed run left go too, but not a later commit's.
    markers += [p for p in present if 0 < (paths.marker_generation(p) or 0) <= generation]
    with progress("Publishing", len(arriving), "file") as advance:
        for _ in map_ahead(lambda file: _move_in(store, generation, file), arriving, store.threads):
            advance(1)
    _switch_readers(store, manifest, present)
    _retire_all(store, manifest, retired)
    _drop_old_versions(store, manifest, present)
    settle_manifests(store, manifest)
    if markers:
        for folder in sorted({"", *map(posixpath.dirname, filter(is_partial, present))}):
            clear_partial_files(store, folder)
    for_each(store.delete, sorted(set(markers)), store.threads)
    for folder in {posixpath.dirname(path) for path in retired}:
        store.prune(folder)
    _clear_staging(store, generation)


def marker_paths(manifest: Manifest, changing: Iterable[str]) -> list[str]:
    """Where markers must stand while the files at these paths come or go.

    Every split of a format gets one, so that no two splits are read from different commits.
    """
    kinds = set(filter(None, map(paths.shard_kind, changing)))
    kinds |= {(form, split) for form, _ in kinds for split in manifest.splits()}
    return [paths.marker_path(form, split, manifest.generation) for form, split in sorted(kinds)]


def _move_in(store: Store, generation: int, file: File) -> None:
    try:
        store.move(paths.staged_path(generation, file), file.path)
    except MissingFileError:
        if (stat := store.stat(file.path)) is None or stat.size != file.size:
            raise  # Otherwise another process moved it.


def _drop_old_versions(store: Store, manifest: Manifest, present: Iterable[str]) -> None:
    """Delete the kept files that no version needs, unless a later commit may have kept them."""
    needed = {*map(paths.kept_path, manifest.kept), *(file.path for file in manifest.all_files())}
    old = [path for path in present if path.startswith((paths.KEPT, paths.SPARE))]
    old = [path for path in old if path not in needed]
    if old and latest_generation(store) <= manifest.generation:
        for_each(lambda p: _discard(store, p, manifest.generation), old, store.threads)


def _switch_readers(store: Store, manifest: Manifest, present: Iterable[str]) -> None:
    """Make the card and the state files those of a commit, unless a later one has appeared."""
    states = state_files(manifest)
    names = [paths.CARD, paths.INFOS, *states]
    contents = zip(names, map_ahead(store.read_if_present, names, store.threads), strict=True)
    found = {name: data for name, data in contents if data is not None}
    found |= {name: b"" for name in _states_of_former_splits(manifest) if name in present}
    card = own_card(store, found.get(paths.CARD)).describing(manifest)
    wanted = {paths.CARD: card.render(), paths.INFOS: infos_file(manifest), **states}
    if found != wanted and latest_generation(store) <= manifest.generation:
        switch_state_files(store, found, wanted)


def switch_state_files(
    store: Store, found: Mapping[str, bytes], wanted: Mapping[str, bytes]
) -> None:
    """Replace the files that were found by those that are wanted, which are written in order.

    The files at which readers start are deleted first, so that a reader that needs several files
    finds one of them absent until all agree.
    """
    stale = [name for name in wanted if found.get(name) != wanted[name]]
    gone = [name for name in found if name not in wanted]
    splits = sorted({posixpath.dirname(name) for name in stale if "/" in name})
    entries = [paths.INFOS] if paths.INFOS in stale else []
    if splits or gone:
        entries += [paths.DATASET_DICT, *(f"{split}/{paths.STATE}" for split in splits)]
    for name in entries + gone:
        store.delete(name)
    for name, data in wanted.items():
        if name in stale or name in entries:
            store.write(name, data)


def _states_of_former_splits(manifest: Manifest) -> list[str]:
    kinds = set(filter(None, map(paths.shard_kind, manifest.retired)))
    splits = {split for form, split in kinds if form == "arrow"} - manifest.splits().keys()
    return [f"{split}/{name}" for split in sorted(splits) for name in paths.SPLIT_FILES]


def _retire_all(store: Store, manifest: Manifest, retired: Sequence[str]) -> None:
    """Delete the files that a commit has retired, but for those that format 2 keeps whole."""
    kept = set(manifest.kept)

    def retire(path: str) -> bool:
        if path in kept:
            return _unless_open(store, lambda: store.move(path, paths.kept_path(path)))
        return _discard(store, path, manifest.generation)

    outcomes = zip(retired, map_ahead(retire, retired, store.threads), strict=True)
    if still_there := [path for path, is_gone in outcomes if not is_gone]:
        store.note(
            "Another program, such as a notebook that has loaded the dataset, holds the old "
            f"{listed(still_there, 3)} open. `load_dataset` and `load_from_disk` of the folder get "
            "the new rows, but a glob of its files finds the old ones too. Close that program, and "
            "run the command again."
        )


def _discard(store: Store, path: str, generation: int) -> bool:
    """Delete a file, and say whether it is gone."""
    if _unless_open(store, lambda: store.delete(path)):
        return True
    # A file that may not be deleted can often be renamed, and is then out of readers' way.
    aside = f"{paths.staging_folder(generation)}/held-{posixpath.basename(paths.kept_path(path))}"
    return _unless_open(store, lambda: store.move(path, aside))


def _unless_open(store: Store, change: Callable[[], None]) -> bool:
    """Change a file, or return False if that is refused, as by Windows while it is open."""
    try:
        with suppress(MissingFileError):  # Another process was first.
            change()
    except StorageError as error:
        cause = error.__cause__
        is_open = isinstance(cause, PermissionError) or getattr(cause, "errno", 0) == errno.EBUSY
        if not (is_open and isinstance(store, LocalStore)):
            raise
        return False
    return True


def _clear_staging(store: Store, generation: int) -> None:
    """Remove what was staged for this commit and earlier ones."""
    folders = store.subfolders(paths.STAGING)
    for folder in folders:
        number = posixpath.basename(folder)
        if number.isdigit() and int(number) <= generation:
            store.delete_folder(folder)
    if folders:
        store.prune(paths.STAGING)


def own_card(store: Store, data: bytes | None) -> Card:
    """Parse a dataset's card, or refuse one that another program wrote."""
    if data is not None and not is_ours(data):
        raise foreign_file_error(store, paths.CARD)
    return Card.parse(data, store.locate(paths.CARD))


def foreign_file_error(store: Store, path: str) -> DatasetError:
    return DatasetError(
        f"{store.locate(path)} was not written by cocoshard, and is in the way of the dataset. "
        "Move it, or choose another output folder."
    )


def infos_file(manifest: Manifest) -> bytes:
    return json_file({"default": {"config_name": "default", **dataset_info(manifest)}})


def split_state_files(
    split: str, info: Record, names: Sequence[str], content: object
) -> dict[str, Record]:
    """What `load_from_disk` reads beside a split's Arrow files, by path.

    `content` must differ when the rows do, or `Dataset.map` would return its cached result.
    """
    state: Record = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": digest([split, content])[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": split,
    }
    return {f"{split}/{paths.SPLIT_INFO}": info, f"{split}/{paths.STATE}": state}


def state_files(manifest: Manifest) -> dict[str, bytes]:
    """A commit's files for `load_from_disk`. Each comes after all that it leads a reader to."""
    if "arrow" not in manifest.formats:
        return {}
    files: dict[str, Record] = {}
    for split, shards in manifest.splits().items():
        names = [posixpath.basename(shard.files["arrow"].path) for shard in shards]
        info = {"features": manifest.features}
        files |= split_state_files(split, info, names, [shard.digest for shard in shards])
    files[paths.DATASET_DICT] = {"splits": list(manifest.splits())}
    return {path: json_file(value) for path, value in files.items()}


def json_file(value: Record) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
