"""Telling a running build's staged files from a dead one's.

A run that stages files first leaves an empty one whose name says who it is, and since when. On the
same machine its process can be looked for. Elsewhere, it counts for longer than any build runs.
"""

import os
import re
import socket
import time
import uuid
from contextlib import suppress

from cocoshard.base.values import digest
from cocoshard.dataset import paths
from cocoshard.storage.store import Store

_LEASE = re.compile(r".*/lease-(\d+)-([0-9a-f]+)-(\d+)-[0-9a-f]+")
_LONGEST_RUN_SECONDS = 7 * 24 * 3600
# Those of this process, which outlives its failed builds.
_held: set[str] = set()


class Lease:
    def __init__(self, store: Store, generation: int) -> None:
        self._store, self._folder = store, paths.staging_folder(generation)
        name = f"lease-{int(time.time())}-{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._path = f"{self._folder}/{name}"

    def take(self) -> None:
        _held.add(self._path)
        self._store.write(self._path, b"")

    def release(self) -> None:
        if self._path in _held:
            self.forget()
            self._store.delete(self._path)
            for folder in (self._folder, paths.STAGING, paths.PRIVATE):
                self._store.prune(folder)

    def forget(self) -> None:
        _held.discard(self._path)


def is_live_lease(path: str) -> bool:
    if not (found := _LEASE.fullmatch(path)):
        return False
    since, machine, process = int(found[1]), found[2], int(found[3])
    if machine == _machine() and process == os.getpid():
        return path in _held
    if machine == _machine() and os.name == "posix":  # On Windows this call would end the process.
        try:
            os.kill(process, 0)
        except (ProcessLookupError, OverflowError):
            return False
        except PermissionError:  # Another user's.
            pass
    return time.time() - since < _LONGEST_RUN_SECONDS


def _machine() -> str:
    """Containers may share a host's name, and not its process ids."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return digest([socket.gethostname(), namespace])[:12]
