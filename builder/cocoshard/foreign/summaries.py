"""The `_metadata` files that Dask and Spark write, which repeat their data files' footers.

A stale one sends readers to wrong offsets. So it is set aside before the first data file
changes, and made anew after the last, by the next run if this one is killed.
"""

import io
import posixpath
from collections.abc import Callable, Collection, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.base.errors import DatasetError
from cocoshard.foreign.reading import read_footer, read_schema
from cocoshard.storage.store import Store

_FULL, _COMMON = "_metadata", "_common_metadata"
_ASIDE = ".cocoshard-stale"


def set_aside(store: Store, others: Iterable[str], changing: Collection[str]) -> list[str]:
    """The paths of the summaries that have to be made anew."""
    stale = set()
    for path in others:
        folder, name = posixpath.split(path)
        if name in (_ASIDE + _FULL, _ASIDE + _COMMON):
            stale.add(posixpath.join(folder, name.removeprefix(_ASIDE)))
        elif name in (_FULL, _COMMON) and _below(folder, changing):
            store.move(path, _aside(path))
            stale.add(path)
    return sorted(stale)


def renew(store: Store, path: str, files: Collection[str], warn: Callable[[str], None]) -> None:
    folder, name = posixpath.split(path)
    sink = io.BytesIO()
    try:
        old = read_footer(store, _aside(path))
        if name == _FULL:
            _joined_footers(store, folder, old).write_metadata_file(sink)
        else:
            schema = read_schema(store, _below(folder, files)[0])
            # It also has the partition columns, which the files leave to their folders' names.
            keys = [f for f in old.schema.to_arrow_schema() if f.name not in schema.names]
            pq.write_metadata(pa.schema([*schema, *keys], schema.metadata), sink)
    except (DatasetError, RuntimeError, IndexError) as error:
        warn(f"{store.locate(path)} was out of date, and was removed: {error}")
    else:
        store.write(path, sink.getvalue())
    store.delete(_aside(path))


def _joined_footers(store: Store, folder: str, old: pq.FileMetaData) -> pq.FileMetaData:
    groups = map(old.row_group, range(old.num_row_groups))
    footers = []
    for name in dict.fromkeys(group.column(0).file_path for group in groups):
        path = posixpath.join(folder, name)
        if name.startswith("/") or ".." in name.split("/") or not store.stat(path):
            raise DatasetError(f"it lists {name!r}, which is not in its folder.")
        footers.append(read_footer(store, path))
        footers[-1].set_file_path(name)
    for footer in footers[1:]:
        footers[0].append_row_groups(footer)
    return footers[0]


def _below(folder: str, files: Iterable[str]) -> list[str]:
    return [path for path in files if not folder or path.startswith(f"{folder}/")]


def _aside(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, _ASIDE + name)
