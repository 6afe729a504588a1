"""Getting rid of old files, which Windows refuses while a program has them open."""

import errno
import posixpath
from collections.abc import Callable
from contextlib import suppress

from cocoshard.base.errors import MissingFileError, StorageError
from cocoshard.base.text import listed
from cocoshard.dataset import paths
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store


def retire(store: Store, path: str, is_kept: bool, generation: int) -> bool:
    """Delete a file, or keep it for an earlier version. False if it has to stay for now."""
    if is_kept:
        return _unless_held(store, lambda: store.move(path, paths.kept_path(path)))
    # A file that may not be deleted can often be renamed, and is then out of readers' way.
    aside = f"{paths.staging_folder(generation)}/held-{posixpath.basename(paths.kept_path(path))}"
    return _unless_held(store, lambda: store.delete(path)) or _unless_held(
        store, lambda: store.move(path, aside)
    )


def _unless_held(store: Store, change: Callable[[], None]) -> bool:
    try:
        with suppress(MissingFileError):  # Another process was first.
            change()
    except StorageError as error:
        cause = error.__cause__
        is_held = isinstance(cause, PermissionError) or getattr(cause, "errno", 0) == errno.EBUSY
        if not (is_held and isinstance(store, LocalStore)):
            raise
        return False
    return True


def mention_held(store: Store, held: list[str]) -> None:
    if held:
        store.note(
            "Another program, such as a notebook that has loaded the dataset, holds the old "
            f"{listed(held, 3)} open. `load_dataset` and `load_from_disk` of the folder get the "
            "new rows, but a glob of its files finds the old ones too. Close that program, and "
            "run the command again."
        )
