"""Folders that fsspec reaches: on SFTP and FTP servers, in Hub repos, and anywhere else."""

import logging
import os
import posixpath
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import IO, Any, NoReturn, TypeVar

from cocoshard.base.errors import (
    MissingFileError,
    StorageError,
    UsageError,
    split_login,
    without_secrets,
)
from cocoshard.base.process import TempFolder
from cocoshard.base.workers import for_each
from cocoshard.storage.faults import FIRST_REPLY_SECONDS, Backoff, detail_of, explained
from cocoshard.storage.local import PARTIAL
from cocoshard.storage.store import UNSTAMPED, Stat, Store

T = TypeVar("T")

_STAMP_KEYS = (
    *("ETag", "etag", "md5Hash", "blob_id"),
    *("LastModified", "updated", "mtime", "created", "modify"),
)
_SECRET_OPTION = re.compile("key|secret|token|password|passphrase|connection_string|credential")
_READ_AHEAD_BYTES = 32 << 20
_INHERITED: list[Any] = []
# What a store of any kind makes again in each process.
_NOT_PICKLED = ("_connection", "_lock", "_fetcher", "_unpacked")


class RemoteStore(Store):
    """A folder in an fsspec file system.

    `_call` repeats and explains each request. The private methods that subclasses override make
    one attempt, and take a *full* path: the one that the file system knows.
    """

    # cocoshard's extra that installs the client.
    extra: str | None = None

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        url = url if url.endswith("://") else url.rstrip("/")
        self.url = without_secrets(url)
        # aiohttp takes a password only from the URL.
        self._address, login = (url, {}) if url.startswith("http") else split_login(url)
        self.options = {**options, **login}
        self._secrets = list(_secrets_in(self.options))
        self._backoff = Backoff()
        self._connection: tuple[int, Any, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: None if name in _NOT_PICKLED else own for name, own in vars(self).items()}

    @property
    def threads(self) -> int:  # type: ignore[override]
        # Other file systems may hold one connection, which threads cannot share.
        return 32 if self.fs.async_impl else 1

    @property
    def fs(self) -> Any:
        return self._connected()[1]

    def _connected(self) -> tuple[int, Any, str]:
        """This process's id, its file system, and the folder's full path."""
        # A client does not survive a fork, so each process makes its own.
        if self._connection is None or self._connection[0] != os.getpid():
            if self._connection:
                _set_aside(self._connection[1])
            try:
                with explained("open", self.url, self._secrets):
                    self._connection = (os.getpid(), *self._open_client())
            except (ImportError, TypeError, ValueError, EOFError) as error:
                reason = f"{detail_of(error, self._secrets)}. Check the URL and the storage options"
                if isinstance(error, ImportError) and self.extra:
                    reason = (
                        f"its client is missing. Install cocoshard with its [{self.extra}] extra"
                    )
                raise StorageError(f"Cannot open {self.url}: {reason}.") from error
        return self._connection

    def _open_client(self, **own: Any) -> tuple[Any, str]:
        """Connect, with `own` over the user's options. Return the file system and the full path."""
        from fsspec.core import url_to_fs

        # A cached listing would hide what other clients write.
        fs, root = url_to_fs(self._address, **self.options | own | {"use_listings_cache": False})
        return fs, root

    def _full(self, path: str) -> str:
        # Not `posixpath.join`, which drops the root before a key that starts with a slash.
        root = self._connected()[2]
        return f"{root.rstrip('/')}/{path}" if root and path else root or path

    def _call(self, action: str, path: str, operation: Callable[[str], T]) -> T:
        with explained(action, self.locate(path), self._secrets):
            return self._backoff.run(lambda: operation(self._full(path)))

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        # Not `fs.find`, which takes a listing that failed for an empty folder.
        try:
            found = self._call("list", folder, self._ls)
        except MissingFileError:
            return
        root = self._full("").strip("/")
        for info in found:
            path = info["name"].strip("/")[len(root) :].lstrip("/")
            if path != folder and info["type"] != "directory":
                yield path, _stat_of(info)
            elif path != folder and enter(path):
                yield from self.walk(path, enter)

    def _ls(self, full: str) -> list[dict[str, Any]]:
        return list(self.fs.ls(full, detail=True))

    def stat(self, path: str) -> Stat | None:
        try:
            return self._call("read", path, self._stat)
        except MissingFileError:
            return None

    def _stat(self, full: str) -> Stat | None:
        info = self.fs.info(full)
        return _stat_of(info) if info["type"] == "file" else None

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        if end is not None and end <= start:
            return b""
        return self._call("read", path, lambda full: self._cat(full, start, end))

    def _cat(self, full: str, start: int, end: int | None) -> bytes:
        span = {"start": start, "end": end} if start or end else {}
        return bytes(self.fs.cat_file(full, **span))

    def open(self, path: str) -> IO[bytes]:
        # Not the client's own file, whose reads would not be repeated.
        if (stat := self.stat(path)) is None:
            raise MissingFileError(
                f"Cannot read {self.locate(path)}: it does not exist. Check the path."
            )
        return self.open_ranges(path, stat.size, _READ_AHEAD_BYTES)

    def write(self, path: str, data: bytes) -> None:
        self._upload(path, lambda full: self.fs.pipe_file(full, data))

    def create(self, path: str, data: bytes) -> bool:
        # fsspec has no conditional write that every store honours.
        if self.stat(path) is None:
            self.write(path, data)
        return self.read(path) == data

    def workspace(self, folder: str) -> AbstractContextManager[str]:
        with explained("write", "the temporary folder"):
            return TempFolder()

    def put(self, local_path: str, path: str) -> None:
        self._put(local_path, path)
        os.remove(local_path)

    def _put(self, local_path: str, path: str) -> None:
        self._upload(path, lambda full: self.fs.put_file(local_path, full))

    def _upload(self, path: str, send: Callable[[str], object]) -> None:
        """Upload under another name and rename, since some stores show unfinished files."""
        partial = posixpath.join(posixpath.dirname(path), PARTIAL + uuid.uuid4().hex)
        self._make_parent(path)
        self._call("write", partial, send)
        self.move(partial, path)

    def move(self, old_path: str, new_path: str) -> None:
        self._make_parent(new_path)
        self._call("write", new_path, lambda full: self.fs.mv(self._full(old_path), full))

    def copy(self, old_path: str, new_path: str) -> None:
        if self.fs.async_impl:  # Only object stores copy on the server.
            self._call("copy", old_path, lambda full: self.fs.cp_file(full, self._full(new_path)))
        else:
            super().copy(old_path, new_path)

    def _make_parent(self, path: str) -> None:
        if not self.fs.async_impl:  # Object stores have no folders, and would create a bucket.
            self._call("write", posixpath.dirname(path), self._make_folders)

    def _make_folders(self, full: str) -> None:
        self.fs.makedirs(full, exist_ok=True)

    def delete(self, path: str) -> None:
        with suppress(MissingFileError):
            self._call("delete", path, self._delete)

    def _delete(self, full: str) -> None:
        self.fs.rm_file(full)

    def delete_folder(self, folder: str) -> None:
        for_each(self.delete, [path for path, _ in self.walk(folder)], self.threads)


def _set_aside(inherited: Any) -> None:
    """Keep a parent's client from being collected, which would close the parent's connections."""
    from fsspec import asyn

    _INHERITED.append(inherited)
    # An older fsspec would go on using the parent's event loop, whose thread is not here.
    if asyn.loop[0] is getattr(inherited, "_loop", False):
        asyn.reset_lock()


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    """The secrets to blot out of messages. A short one would blot out words, and so be guessed."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and len(value) >= 8 and _SECRET_OPTION.search(str(name)):
            yield value.strip()


def _stat_of(info: Mapping[str, Any]) -> Stat:
    stamp = "-".join(str(info[key]) for key in _STAMP_KEYS if info.get(key) is not None)
    # Without a stamp, a file must count as changed every time.
    return Stat(int(info.get("size") or 0), stamp or f"{UNSTAMPED}{uuid.uuid4().hex}")


class ReadOnly:
    """Makes a store on the Hub refuse writes, each of which would be a commit that readers see."""

    url: str

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            f"{self.url} is on the Hub, where only `cocoshard push`, `build`, `add` and `restore` "
            "write. Write to a folder or a bucket instead."
        )

    write = create = workspace = put = move = copy = delete = delete_folder = _refuse


class HubFolder(ReadOnly, RemoteStore):
    """Any folder of any repo, such as one that holds a COCO source."""

    def _open_client(self, **own: Any) -> tuple[Any, str]:
        # The Hub's file system remembers its listings, whatever it is told.
        return super()._open_client(skip_instance_cache=True)

    def fetch(self, path: str, local_path: str) -> None:
        # In one request, since the Hub allows only so many.
        self._call("read", path, lambda full: self.fs.get_file(full, local_path))

    def _ls(self, full: str) -> list[dict[str, Any]]:
        try:
            return super()._ls(full)
        except OSError as error:
            if type(error).__name__ == "EntryNotFoundError":  # From clients before 1.0.
                return []
            raise


_READ_SECONDS = 60
# These tell a dataset and an export from a source.
_OWN_DOT_FILES = (".cocoshard", ".cocoshard-export.json")

# paramiko logs a traceback for errors that it also raises, which Python would print.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _ServerStore(RemoteStore):
    """A folder behind one connection, which threads take turns to use."""

    threads = 1

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._lock = threading.RLock()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())

    def _call(self, action: str, path: str, operation: Callable[[str], T]) -> T:
        def connected(full: str) -> T:
            try:
                return operation(full)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception as error:
                # The server may have hung up, as it does on a client that is idle for long.
                self._connection = None
                if isinstance(error, EOFError):
                    raise ConnectionResetError("the server closed the connection") from error
                raise

        with self._lock:
            return super()._call(action, path, connected)

    def delete_folder(self, folder: str) -> None:
        for subfolder in self.subfolders(folder):
            self.delete_folder(subfolder)
        super().delete_folder(folder)
        self.prune(folder)

    def prune(self, folder: str) -> None:
        with suppress(StorageError):
            if not self._call("list", folder, self._ls):
                self._call("delete", folder, lambda full: self.fs.rmdir(full))


class SftpStore(_ServerStore):
    extra = "sftp"

    def _open_client(self, **own: Any) -> tuple[Any, str]:
        from cocoshard.storage.ssh import connect  # It needs paramiko, which is an extra.

        # Every option goes to paramiko, which refuses fsspec's own.
        waits = dict.fromkeys(("timeout", "banner_timeout"), FIRST_REPLY_SECONDS)
        fs, root = connect(self._address, waits | self.options | {"skip_instance_cache": True})
        fs.ftp.get_channel().settimeout(_READ_SECONDS)
        return fs, root

    def _ls(self, full: str) -> list[dict[str, Any]]:
        """List a folder. Links are followed, as on a disk, unless they lead nowhere or back up."""
        found = []
        for info in super()._ls(full):
            with suppress(FileNotFoundError):
                if info["type"] == "link":
                    goal = self.fs.ftp.normalize(info["name"]).rstrip("/")
                    if f"{self.fs.ftp.normalize(full)}/".startswith(f"{goal}/"):
                        continue
                    info = self.fs.info(info["name"])
                found.append(info)
        return found

    def _cat(self, full: str, start: int, end: int | None) -> bytes:
        with self.fs.ftp.open(full, "rb") as file:
            size = file.stat().st_size
            length = min(size, end or size) - start
            # Unlike `read`, this does not wait for each 32 kB before it asks for the next.
            return b"".join(file.readv([(start, length)])) if length > 0 else b""


def _ftp_listing(ftp: Any, path: str) -> list[tuple[str, dict[str, str]]]:
    """`mlsd`, or else `LIST`, of whose names the fsspec of `datasets` 3.6 keeps the last word."""
    import ftplib

    with suppress(ftplib.error_perm):
        return list(ftplib.FTP.mlsd(ftp, path))
    lines, found = list[str](), []
    ftp.dir(path, lines.append)
    for line in lines:
        if len(words := line.split(maxsplit=8)) == 9:
            name = words[8].partition(" -> ")[0] if line[0] == "l" else words[8]
            kind = "dir" if line[0] == "d" else "file"
            found.append((name, {"type": kind, "size": words[4], "modify": " ".join(words[5:8])}))
    return found


class FtpStore(_ServerStore):
    """A folder on an FTP server. Many leave dot files out of listings, so those are asked for."""

    def _open_client(self, **own: Any) -> tuple[Any, str]:
        fs, root = super()._open_client(timeout=self.options.get("timeout", FIRST_REPLY_SECONDS))
        fs.ftp.timeout = max(fs.timeout, _READ_SECONDS)
        fs.ftp.sock.settimeout(fs.ftp.timeout)
        fs.ftp.mlsd = partial(_ftp_listing, fs.ftp)
        return fs, root

    def _ls(self, full: str) -> list[dict[str, Any]]:
        found = super()._ls(full)
        # fsspec takes any refusal to list a folder for an empty one.
        if not found and (full == "/" or self._describe(full)):
            self.fs.ftp.retrlines(f"LIST {full}", lambda _: None)
        if not any(posixpath.basename(info["name"]).startswith(".") for info in found):
            found += filter(None, (self._describe(posixpath.join(full, n)) for n in _OWN_DOT_FILES))
        return found

    def _describe(self, full: str) -> dict[str, Any] | None:
        """Describe a file or a folder without a listing, or give None if there is none."""
        import ftplib

        ftp = self.fs.ftp
        with suppress(ftplib.error_perm):
            ftp.cwd(full)
            ftp.cwd("/")
            return {"name": full, "type": "directory"}
        with suppress(ftplib.error_perm):
            ftp.voidcmd("TYPE I")
            info = {"name": full, "type": "file", "size": ftp.size(full)}
            with suppress(ftplib.error_perm):
                info["modify"] = ftp.voidcmd(f"MDTM {full}").split()[-1]
            return info
        return None

    def _stat(self, full: str) -> Stat | None:
        try:
            return super()._stat(full)
        except FileNotFoundError:
            if (info := self._describe(full)) is None:
                raise
            return _stat_of(info) if info["type"] == "file" else None

    def _make_folders(self, full: str) -> None:
        if full != "/" and not self._describe(full):
            self._make_folders(posixpath.dirname(full))
            self.fs.ftp.mkd(full)

    def _cat(self, full: str, start: int, end: int | None) -> bytes:
        # fsspec would list the folder for every range, and call every refusal a missing file.
        import ftplib

        ftp = self.fs.ftp
        ftp.voidcmd("TYPE I")
        try:
            transfer = ftp.transfercmd(f"RETR {full}", start or None)
        except ftplib.error_perm:
            self._stat(full)
            raise
        with transfer, transfer.makefile("rb") as stream:
            data: bytes = stream.read(-1 if end is None else end - start)
        try:
            ftp.voidresp()
        except ftplib.error_temp:
            if len(data) + start != end:  # Otherwise it is this side that cut the transfer short.
                raise
        return data

    def delete(self, path: str) -> None:
        try:
            super().delete(path)
        except StorageError:
            if self.stat(path):  # FTP has one code for a missing file and a forbidden one.
                raise

    def move(self, old_path: str, new_path: str) -> None:
        try:
            super().move(old_path, new_path)
        except StorageError:
            self._call("read", old_path, self._stat)  # Raises if the reason is a missing file.
            raise
