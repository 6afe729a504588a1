"""The Parquet files at a path, and the other files around them."""

import os
import posixpath
from dataclasses import dataclass, replace

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.storage.local import LocalStore
from cocoshard.storage.locations import open_parent, open_store, protocol_of
from cocoshard.storage.store import Stat, Store

_ENDINGS = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class ParquetFiles:
    # The folder that was named, or the one that holds the file that was.
    store: Store
    location: str
    data: dict[str, Stat]
    # The other files in and below the folder; for one file, those beside it.
    others: frozenset[str]


def find_parquet(location: PathLike, storage_options: StorageOptions) -> ParquetFiles:
    store = open_store(location, storage_options)
    if _may_be_file(store.url):
        parent, name = open_parent(location, storage_options)
        if stat := parent.stat(name):
            is_download = protocol_of(location) in ("http", "https")
            beside = () if is_download else parent.sizes("")
            return ParquetFiles(parent, store.url, {name: stat}, frozenset(beside) - {name})
    files = dict(sorted(store.walk(enter=_is_visible)))
    data = {path: stat for path, stat in files.items() if is_parquet(path)}
    return ParquetFiles(store, store.url, data, frozenset(files.keys() - data.keys()))


def no_parquet_error(location: str) -> DatasetError:
    return DatasetError(
        f"{location} does not exist, or holds no file that ends in .parquet. Check the path."
    )


def is_parquet(path: str) -> bool:
    return path.lower().endswith(_ENDINGS) and not posixpath.basename(path).startswith(".")


def _may_be_file(url: str) -> bool:
    if protocol_of(url) == "file":
        return os.path.isfile(url)
    return "/" in url.partition("://")[2].strip("/") or is_parquet(url)


def _is_visible(folder: str) -> bool:
    """As Parquet readers see it: `_temporary` is hidden, and the partition `_year=2020` is not."""
    name = posixpath.basename(folder)
    return "=" in name or not name.startswith((".", "_"))


def apart_from(files: ParquetFiles, output: Store) -> ParquetFiles:
    """The input without the output folder, which may lie inside it."""
    inner, outer = (
        os.path.join(os.path.realpath(s.url) if isinstance(s, LocalStore) else s.url, "")
        for s in (output, files.store)
    )
    if inner == outer:
        raise UsageError("--output is the input's own folder. Leave it out to repair in place.")
    if not inner.startswith(outer):
        return files
    return replace(
        files, data={p: s for p, s in files.data.items() if not (outer + p).startswith(inner)}
    )
