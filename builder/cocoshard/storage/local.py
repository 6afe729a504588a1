"""A folder on this machine."""

import errno
import os
import shutil
import stat as modes
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from cocoshard.base.errors import StorageError
from cocoshard.storage.faults import explained
from cocoshard.storage.store import Stat, Store

# Starts the name of a file or a workspace that is still being written.
PARTIAL = ".cocoshard-partial-"
# In a stamp, what follows may differ between two machines that see one file.
INODE = "#inode"
# This much stays in the processor's cache while it is hashed and written.
_CACHED_BYTES = 1 << 18
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_NEW_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)


def _stamp(status: os.stat_result) -> str:
    # The change time catches tools that restore the modification time, and the inode files that
    # were written in one tick of the clock and have changed places.
    return f"{status.st_mtime_ns}-{status.st_ctime_ns}{INODE}{status.st_ino}"


def is_partial(path: str) -> bool:
    """Whether a file is a write that a killed process never finished."""
    return path.rpartition("/")[2].startswith(PARTIAL)


def _rename(old: str, new: str) -> None:
    try:
        os.replace(old, new)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        raise StorageError(
            f"Cannot write {new}: its file system will not rename a file ({error.strerror}). If "
            "it is a mounted bucket, give the bucket's own URL, such as s3://BUCKET/PREFIX."
        ) from error


def _flush(path: str) -> None:
    """Have the disk take a file's bytes, or a folder's names. Not every system will do that."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*_NO_RENAME, errno.EINVAL, errno.EACCES, errno.ENOENT):
            raise


class LocalStore(Store):
    """A folder on a disk. A file is written under another name, and then renamed."""

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(path))

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        return self._walk(folder, enter, lambda *_: None, frozenset())

    def walk_source(
        self, enter: Callable[[str], bool], unreadable: Callable[[str, str], None]
    ) -> Iterator[tuple[str, Stat]]:
        return self._walk("", enter, unreadable, frozenset())

    def _walk(
        self,
        folder: str,
        enter: Callable[[str], bool],
        unreadable: Callable[[str, str], None],
        ancestors: frozenset[str],
    ) -> Iterator[tuple[str, Stat]]:
        real = os.path.realpath(self.locate(folder))
        if not ancestors and os.path.isfile(self.url):
            raise StorageError(f"{self.url} is a file, where a folder is needed. Check the path.")
        if real in ancestors or not os.path.isdir(real):  # A link back up would never end.
            return
        prefix, subfolders = f"{folder}/" if folder else "", []
        with explained("list", self.locate(folder)):
            try:
                entries = os.scandir(real)
            except PermissionError:
                if not ancestors:
                    raise
                unreadable(folder, "may not be read")
                return
            with entries:
                for entry in entries:
                    try:
                        status = entry.stat()
                    except OSError as error:
                        if isinstance(error, PermissionError):
                            unreadable(prefix + entry.name, "may not be read")
                        elif entry.is_symlink():
                            unreadable(prefix + entry.name, "is a link to nothing")
                        elif not isinstance(error, FileNotFoundError):  # Not deleted just now.
                            unreadable(prefix + entry.name, f"cannot be read ({error.strerror})")
                        continue
                    if modes.S_ISREG(status.st_mode):
                        yield prefix + entry.name, Stat(status.st_size, _stamp(status))
                    elif modes.S_ISDIR(status.st_mode):
                        subfolders.append(prefix + entry.name)
        for subfolder in filter(enter, subfolders):
            yield from self._walk(subfolder, enter, unreadable, ancestors | {real})

    def stat(self, path: str) -> Stat | None:
        with explained("read", self.locate(path)):
            try:
                status = os.stat(self.locate(path))
            except (FileNotFoundError, NotADirectoryError):
                return None
        return Stat(status.st_size, _stamp(status)) if modes.S_ISREG(status.st_mode) else None

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        with explained("read", self.locate(path)), open(self.locate(path), "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def blocks(self, path: str, start: int, end: int) -> Iterator[bytes]:
        with self.open(path) as file, explained("read", self.locate(path)):
            file.seek(start)
            for at in range(start, end, _CACHED_BYTES):
                yield file.read(min(_CACHED_BYTES, end - at))

    def open_ranges(self, path: str, size: int, read_ahead: int = 0) -> IO[bytes]:
        with explained("read", self.locate(path)):  # Arrow reads such a file without the GIL.
            return cast(IO[bytes], pa.OSFile(os.fsencode(self.locate(path))))

    def read_unchanged(self, path: str, size: int, stamp: str) -> bytes | None:
        # Bare descriptors, because this runs once for every image.
        try:
            descriptor = os.open(f"{self.url}/{path}", _READ_FLAGS)
            try:
                data = os.read(descriptor, size)
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
            if status.st_size != size or not stamp.startswith(f"{status.st_mtime_ns}-"):
                return None
            # One read gives 2 GiB at most, and less on some file systems.
            return data if len(data) == size else super().read_unchanged(path, size, stamp)
        except FileNotFoundError:
            return None
        except OSError:
            with explained("read", self.locate(path)):
                raise

    def open(self, path: str) -> IO[bytes]:
        with explained("read", self.locate(path)):
            return open(self.locate(path), "rb")

    def write(self, path: str, data: bytes) -> None:
        with self._finished(path, data) as partial:
            _rename(partial, self.locate(path))

    def write_new(self, path: str, data: bytes) -> None:
        # No other name and a bare descriptor, because this runs for each of an export's many files.
        location = self.locate(path)
        with explained("write", location):
            try:
                descriptor = os.open(location, _NEW_FLAGS, 0o666)
            except FileNotFoundError:
                self._make_parent(path)
                descriptor = os.open(location, _NEW_FLAGS, 0o666)
            try:
                try:
                    while data:  # A write may take only a part.
                        data = data[os.write(descriptor, data) :]
                finally:
                    os.close(descriptor)
            except BaseException:
                os.remove(location)
                raise

    def create(self, path: str, data: bytes) -> bool:
        with self._finished(path, data) as partial:
            try:
                os.link(partial, self.locate(path))
            except FileExistsError:
                pass
            except OSError:  # No hard links here, so two writers are not kept apart.
                if not os.path.exists(self.locate(path)):
                    _rename(partial, self.locate(path))
        return self.read(path) == data

    @contextmanager
    def _finished(self, path: str, data: bytes) -> Iterator[str]:
        """Write the data beside `path` under a temporary name, and yield that name."""
        partial = os.path.join(os.path.dirname(self.locate(path)), PARTIAL + uuid.uuid4().hex)
        with explained("write", self.locate(path)):
            try:
                self._make_parent(path)
                with open(partial, "wb") as file:
                    file.write(data)
                with self._lasting(partial, path):
                    yield partial
            finally:
                with suppress(OSError):
                    os.remove(partial)

    @contextmanager
    def _lasting(self, local_path: str, path: str) -> Iterator[None]:
        """Flush a file before it gets a name, and the name afterwards."""
        if self.is_durable:
            _flush(local_path)
        yield
        if self.is_durable:
            _flush(os.path.dirname(self.locate(path)))

    def flush(self, paths: Iterable[str]) -> None:
        files = [Path(self.locate(path)) for path in paths]
        folders = {own for file in files for own in file.parents if own.is_relative_to(self.url)}
        with explained("write", self.url):
            for path in (*files, *folders, os.path.dirname(self.url)):
                _flush(str(path))

    @contextmanager
    def workspace(self, folder: str) -> Iterator[str]:
        # Inside the store, so that `put` is a rename and not a copy.
        path = os.path.join(self.locate(folder), PARTIAL + uuid.uuid4().hex)
        with explained("write", self.locate(folder)):
            self._make_parent(f"{folder}/")
            os.makedirs(path)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def put(self, local_path: str, path: str) -> None:
        with explained("write", self.locate(path)):
            self._make_parent(path)
            with self._lasting(local_path, path):
                _rename(local_path, self.locate(path))

    def move(self, old_path: str, new_path: str) -> None:
        self.put(self.locate(old_path), new_path)

    def fetch(self, path: str, local_path: str) -> None:
        # A hard link is as good as a copy, since no file here is ever changed in place.
        try:
            os.link(self.locate(path), local_path)
        except OSError:
            shutil.copyfile(self.locate(path), local_path)

    def delete(self, path: str) -> None:
        with explained("delete", self.locate(path)), suppress(FileNotFoundError):
            os.remove(self.locate(path))

    def delete_folder(self, folder: str) -> None:
        # Another writer may be adding or removing files; what stays is cleared next time.
        shutil.rmtree(self.locate(folder), ignore_errors=True)

    def prune(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.locate(folder))

    def _make_parent(self, path: str) -> None:
        folder = Path(os.path.dirname(self.locate(path)))
        new = [own for own in (folder, *folder.parents) if self.is_durable and not own.exists()]
        os.makedirs(folder, exist_ok=True)
        for own in new:
            _flush(str(own.parent))


def clear_partial_files(store: Store, folder: str = "") -> None:
    """Remove the unfinished files and workspaces that killed runs left directly in a folder."""
    for path in filter(is_partial, store.sizes(folder)):
        store.delete(path)
    for workspace in filter(is_partial, store.subfolders(folder)):
        store.delete_folder(workspace)
