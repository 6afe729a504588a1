"""COCO JSON files of any size, written a few records at a time."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO

from cocoshard.base.values import Record, dump_bytes


class CocoFiles:
    """Records are spooled into a local folder, and joined with each file's tables at the end."""

    def __init__(self, folder: str, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._spools: dict[tuple[str, str], IO[bytes]] = {}

    def add(self, path: str, table: str, records: list[Record]) -> None:
        if not records:
            return
        spool = self._spools.get((path, table))
        if spool:
            spool.write(b",")
        else:
            name = os.path.join(self._folder, f"spool-{len(self._spools)}")
            spool = self._stack.enter_context(open(name, "w+b", 1 << 18))  # noqa: SIM115
            self._spools[path, table] = spool
        spool.write(dump_bytes(records)[1:-1])

    def has(self, path: str, table: str) -> bool:
        return (path, table) in self._spools

    def finish(self, tables: Mapping[str, Record]) -> dict[str, str]:
        """The local path of each whole file. `tables` has empty lists where the records go."""
        local_paths = {}
        for number, (path, members) in enumerate(tables.items()):
            local_paths[path] = os.path.join(self._folder, f"file-{number}")
            with open(local_paths[path], "wb") as file:
                for position, (key, value) in enumerate(members.items()):
                    file.write((b"," if position else b"{") + dump_bytes(key) + b":")
                    self._write_value(file, self._spools.get((path, key)), value)
                file.write(b"}\n")
        return local_paths

    @staticmethod
    def _write_value(file: IO[bytes], spool: IO[bytes] | None, value: object) -> None:
        if spool is None:
            file.write(dump_bytes(value))
            return
        file.write(b"[")
        spool.seek(0)
        shutil.copyfileobj(spool, file, 1 << 20)
        spool.truncate(0)
        file.write(b"]")
