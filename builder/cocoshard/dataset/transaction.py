"""One change to a dataset, from reading its latest commit to publishing the next."""

import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO

import xxhash
from msgspec.structs import replace

from cocoshard.base.errors import CocoshardError, ConflictError, DatasetError, StorageError
from cocoshard.base.values import digest
from cocoshard.base.workers import for_each
from cocoshard.dataset import paths
from cocoshard.dataset.history import VersionStore
from cocoshard.dataset.integrity import damaged_files
from cocoshard.dataset.manifest import File, Format, Manifest, Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.overlay import Overlay
from cocoshard.dataset.publish import (
    IncompleteError,
    foreign_file_error,
    own_card,
    present_files,
    publish,
    state_files,
)
from cocoshard.dataset.versions import commit, conflict, latest_generation, read_latest
from cocoshard.storage.faults import explained
from cocoshard.storage.store import Store

_IN_MEMORY_BYTES = 16 << 20
_LEASE = re.compile(r".*/lease-(\d+)-([0-9a-f]+)-(\d+)-[0-9a-f]+")
_LONGEST_RUN_SECONDS = 7 * 24 * 3600
# The leases of this process, which outlives its failed builds.
_held: set[str] = set()


class Transaction:
    """Stages files for the next commit. Opening one first finishes publishing the last."""

    def __init__(self, store: Store, is_only_copy: bool) -> None:
        """A first commit is flushed only if it `is_only_copy`, and cannot simply be made again."""
        self.store = store
        self.previous = read_latest(store)
        store.is_durable = not isinstance(store, Overlay) and bool(self.previous or is_only_copy)
        self.generation = self.previous.generation + 1 if self.previous else 1
        self._folder, self._is_committed = paths.staging_folder(self.generation), False
        self._staged_here: list[str] = []
        self.lease = Lease(store, self.generation)
        # Whether the run that made the last commit was stopped before it had published it.
        self.found_unfinished = False
        # The files that were checked, and are not as they were written.
        self.damaged: set[File] = set()
        if self.previous:
            self.found_unfinished = bool(store.sizes(paths.staging_folder(self.generation - 1)))
            with suppress(IncompleteError):  # The lost files are written again.
                publish(store, self.previous)
        self.present = present_files(store, self.previous)
        # What an earlier run, killed before its commit, had finished.
        self.staged = store.sizes(self._folder)

    def is_in_place(self, file: File) -> bool:
        return self.present.get(file.path) == file.size and file not in self.damaged

    def is_at_hand(self, file: File) -> bool:
        """Whether a file is in place or staged."""
        staged = self.staged.get(paths.staged_path(self.generation, file))
        return self.is_in_place(file) or staged == file.size

    def has_shard(self, shard: Shard, formats: Sequence[Format]) -> bool:
        """Whether the next commit can list a shard as it is."""
        has_formats = not shard.rows or shard.files.keys() == set(formats)
        return has_formats and all(map(self.is_at_hand, shard.all_files()))

    def require_room(self, splits: Iterable[str], formats: Sequence[Format]) -> None:
        """Refuse to write over, or in among, another program's files."""
        previous, store = self.previous, self.store
        own_card(store, store.read_if_present(paths.CARD))
        known = {f.path for f in previous.files()}.union(previous.retired) if previous else set()
        for path in self.present:
            is_known = path in known or paths.marker_generation(path) is not None
            if paths.is_parquet_data(path) and not is_known:
                raise foreign_file_error(store, path)
        wanted = [] if previous else [paths.INFOS]
        if "arrow" in formats:
            wanted += (f"{split}/{name}" for split in splits for name in paths.SPLIT_FILES)
            wanted.append(paths.DATASET_DICT)
        ours = state_files(previous) if previous else {}
        for path in wanted:
            if path not in ours and store.stat(path):
                raise foreign_file_error(store, path)

    def attach(self, kind: str, ending: str, data: bytes) -> File:
        return self.attach_blocks(kind, ending, lambda: [data])

    def attach_blocks(self, kind: str, ending: str, blocks: Callable[[], Iterable[bytes]]) -> File:
        """Stage a file of these blocks, unless the previous commit has the same one."""
        hasher = xxhash.xxh3_128()
        for block in blocks():
            hasher.update(block)
        old = self.previous.attachments.get(kind) if self.previous else None
        if old and old.checksum == hasher.hexdigest() and self.is_in_place(old):
            return old
        return self.stage(partial(paths.attachment_path, kind, ending, self.generation), blocks())

    def stage(self, name: Callable[[str], str], blocks: Iterable[bytes]) -> File:
        """Stage a file of these blocks. `name` gives its path, from its checksum."""
        hasher, held, size = xxhash.xxh3_128(), list[bytes](), 0
        with ExitStack() as stack:
            sink = None
            for block in blocks:
                hasher.update(block)
                held.append(block)
                size += len(block)
                if size > _IN_MEMORY_BYTES:
                    sink = sink or self._local_file(stack)
                    sink.writelines(held)
                    held.clear()
            file = File(name(hasher.hexdigest()), size, hasher.hexdigest())
            if sink:
                sink.close()
                self.put(sink.name, file)
            else:
                self.store.write(self._staging(file), b"".join(held))
        return file

    def put(self, local_path: str, file: File) -> None:
        """Stage a finished local file."""
        self.store.put(local_path, self._staging(file))

    def _staging(self, file: File) -> str:
        self.note_staged([path := paths.staged_path(self.generation, file)])
        self.staged[path] = file.size
        return path

    def _local_file(self, stack: ExitStack) -> IO[bytes]:
        folder = stack.enter_context(self.store.workspace(self._folder))
        stack.enter_context(explained("write in", folder))
        return stack.enter_context(open(f"{folder}/file", "wb"))

    def place_of(self, file: File) -> tuple[Store, str]:
        """Where a file of the next commit is now."""
        staged = paths.staged_path(self.generation, file)
        return self.store, file.path if self.is_in_place(file) else staged

    def staged_version(self, manifest: Manifest) -> Dataset:
        """The next commit, as it can be read before it is made."""
        places = {file.path: self.place_of(file) for file in manifest.files()}
        return Dataset(VersionStore(self.store, places), replace(manifest, history=None))

    def check(self, files: Iterable[File]) -> None:
        """Read these files, and count those that are not whole among the `damaged`."""
        self.damaged.update(damaged_files(self.store, list(files)))

    def note_staged(self, staged_paths: Iterable[str]) -> None:
        self._staged_here += staged_paths

    def finish(self, manifest: Manifest, with_history: Callable[[Manifest], Manifest]) -> Manifest:
        """Commit and publish, unless the previous commit says the same."""
        previous = self.previous
        if (
            previous
            and not self.damaged
            and all(map(self.is_in_place, manifest.files()))
            and previous.says_the_same(manifest)
        ):
            self.clear_dead_run()
            return previous
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        manifest = with_history(replace(manifest, time=now))
        former = [*(file.path for file in previous.files()), *previous.retired] if previous else []
        retired = (self.present.keys() & former) - {file.path for file in manifest.files()}
        manifest = replace(manifest, retired=tuple(sorted(retired)))
        self.staged = self.store.sizes(self._folder)
        earlier = set(previous.all_files() if previous else ()) - set(manifest.files())
        if not all(file in earlier or self.is_at_hand(file) for file in manifest.all_files()):
            raise DatasetError(
                f"Files staged in {self.store.url} have vanished. Run the command again."
            )
        if previous and self.store.is_durable:  # A first build has flushed nothing.
            self.store.flush(f.path for f in manifest.files() if self.is_in_place(f))
        commit(self.store, manifest)
        self._is_committed = True
        self.lease.forget()  # It goes with the staging folder, and so marks an unfinished commit.
        publish(self.store, manifest)
        return manifest

    def clear_dead_run(self) -> None:
        """Remove what a killed run staged, when this one has nothing to commit."""
        self.lease.release()
        if not (self.staged or self._staged_here):
            return
        # The lease of a run that starts now is not in this listing, and nor is anything of its.
        workspaces, staged = self.store.subfolders(self._folder), self.store.sizes(self._folder)
        if any(map(_is_live_lease, staged)) or latest_generation(self.store) >= self.generation:
            return
        for_each(self.store.delete, staged, self.store.threads)
        for workspace in workspaces:
            self.store.delete_folder(workspace)
        self.store.prune(self._folder)
        self.store.prune(paths.STAGING)

    def discard(self) -> None:
        """Remove what this transaction staged and no commit has taken."""
        self.lease.release()
        latest = read_latest(self.store)
        taken = latest.all_files() if latest else []
        needed = {paths.staged_path(self.generation, file) for file in taken}
        for_each(self.store.delete, set(self._staged_here) - needed, self.store.threads)
        for folder in (self._folder, paths.STAGING, paths.PRIVATE):
            self.store.prune(folder)

    def was_overtaken(self) -> bool:
        with suppress(StorageError):
            return not self._is_committed and latest_generation(self.store) >= self.generation
        return False


@contextmanager
def changing(store: Store, is_only_copy: bool) -> Iterator[Transaction]:
    """A transaction, whose errors become a conflict if another run has committed meanwhile."""
    transaction = Transaction(store, is_only_copy)
    try:
        yield transaction
    except (DatasetError, StorageError) as error:
        # The winner of a race clears staging and adds files, which the loser may trip over first.
        if not transaction.was_overtaken():
            raise
        with suppress(CocoshardError):
            # What is staged for a generation that is taken is its winner's, or nobody's.
            transaction.note_staged(store.sizes(paths.staging_folder(transaction.generation)))
            transaction.discard()
        raise (error if isinstance(error, ConflictError) else conflict(store)) from None
    finally:
        with suppress(CocoshardError):
            transaction.lease.release()


class Lease:
    """Tells a running change's staged files from a dead one's.

    A run that stages files first leaves an empty one whose name says who it is, and since when. On
    the same machine its process can be looked for. Elsewhere, it counts for longer than any run.
    """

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


def _is_live_lease(path: str) -> bool:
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
    """A name for the space of this process's id. Containers may share a host's name."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return digest([socket.gethostname(), namespace])[:12]
