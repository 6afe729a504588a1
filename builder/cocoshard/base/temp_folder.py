"""Temporary folders that do not pile up when their process is killed."""

import os
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_PREFIX = "cocoshard-scratch-"
_LOCK = "in-use"


class TempFolder:
    """A temporary folder, removed on `close`, when collected, or by the next run after a kill."""

    def __init__(self) -> None:
        from filelock import FileLock

        _remove_abandoned()
        self.path = tempfile.mkdtemp(prefix=_PREFIX)
        lock = FileLock(os.path.join(self.path, _LOCK), thread_local=False)
        lock.acquire()
        self.close = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> str:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _remove(path: str, lock: Any, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not remove its parent's folder.
        lock.release()
        shutil.rmtree(path, ignore_errors=True)


def _remove_abandoned() -> None:
    from filelock import FileLock

    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # In use (a Timeout is an OSError), gone, or another user's.
            lock = folder / _LOCK
            # A lock file this new may belong to a process that is about to take it.
            if folder.is_symlink() or time.time() - lock.stat().st_mtime < 0.1:
                continue
            with FileLock(lock, timeout=0):
                shutil.rmtree(folder, ignore_errors=True)


def close_quietly(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, which has been reported.
        file.close()
