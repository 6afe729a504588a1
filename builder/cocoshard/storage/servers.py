"""A folder on an SFTP or FTP server, behind one connection that threads take turns to use."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from cocoshard.base.errors import StorageError
from cocoshard.storage.faults import FIRST_REPLY_SECONDS
from cocoshard.storage.remote import RemoteStore

T = TypeVar("T")

_READ_SECONDS = 60

# paramiko logs a traceback for errors that it also raises, which Python would print.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _ServerStore(RemoteStore):
    threads = 1

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._turn = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_turn": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _turn=threading.RLock())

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

        with self._turn:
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
        from fsspec.core import url_to_fs

        # Every option goes to paramiko, which refuses fsspec's own.
        waits = dict.fromkeys(("timeout", "banner_timeout"), FIRST_REPLY_SECONDS)
        fs, root = url_to_fs(self._address, **waits | self.options, skip_instance_cache=True)
        fs.ftp.get_channel().settimeout(_READ_SECONDS)
        return fs, root

    def _ls(self, full: str) -> list[dict[str, Any]]:
        """Links are followed, as on a disk, unless they lead nowhere or back up."""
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


class FtpStore(_ServerStore):
    def _open_client(self, **own: Any) -> tuple[Any, str]:
        fs, root = super()._open_client(timeout=self.options.get("timeout", FIRST_REPLY_SECONDS))
        fs.ftp.timeout = max(fs.timeout, _READ_SECONDS)
        fs.ftp.sock.settimeout(fs.ftp.timeout)
        return fs, root

    def _ls(self, full: str) -> list[dict[str, Any]]:
        found = super()._ls(full)
        # fsspec takes any refusal to list a folder for an empty one.
        if not found and self.fs.isdir(full):
            self.fs.ftp.retrlines(f"LIST {full}", lambda _: None)
        return found

    def _cat(self, full: str, start: int, end: int | None) -> bytes:
        """fsspec lists the folder for every range, and calls every refusal a missing file."""
        import ftplib

        ftp = self.fs.ftp
        ftp.voidcmd("TYPE I")
        try:
            transfer = ftp.transfercmd(f"RETR {full}", start or None)
        except ftplib.error_perm:
            self.fs.info(full)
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
            self._call("read", old_path, lambda full: self.fs.info(full))
            raise
