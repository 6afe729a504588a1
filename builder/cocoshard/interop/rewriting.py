"""Writing repaired files, over the damaged ones or into another folder.

The `_metadata` summaries of Dask and Spark repeat their data files' footers, and a stale one sends
readers to wrong offsets. So it is set aside before the first data file changes, and made anew after
the last, by the next run if this one is killed.
"""

import io
import json
import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.base.errors import DatasetError, SourceChangedError, StorageError
from cocoshard.base.options import StorageOptions
from cocoshard.base.problems import Note
from cocoshard.base.progress import progress
from cocoshard.base.values import digest
from cocoshard.dataset import paths
from cocoshard.dataset.features import MALFORMED, portable_json, with_features
from cocoshard.dataset.integrity import file_fault
from cocoshard.dataset.shards import ShardReader, write_batches
from cocoshard.dataset.versions import read_latest
from cocoshard.interop.casting import MisfitError, cast_batch
from cocoshard.interop.diagnosis import RepairPlan
from cocoshard.interop.finding import ParquetFiles, is_parquet
from cocoshard.sources.files.tree import is_as_listed
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore, clear_partial_files
from cocoshard.storage.locations import open_parent
from cocoshard.storage.store import Store

# In a copy's metadata: a digest of the place that it came from, then one of what was there.
_ORIGIN = b"cocoshard.repaired_from"
_SUMMARIES = ("_metadata", "_common_metadata")
# Starts the name of a summary that is set aside.
_ASIDE = ".cocoshard-stale"


def rewrite_in_place(
    files: ParquetFiles,
    plans: Sequence[RepairPlan],
    storage_options: StorageOptions,
    warn: Note,
) -> int:
    """Replace each damaged file atomically, and count them."""
    store, changing = files.store, {plan.path: plan for plan in plans if plan.damaged}
    _require_unmanaged(store, changing, storage_options)
    clear_partial_files(store)
    stale = set()  # With those that a killed run set aside.
    for path in files.others:
        folder, name = posixpath.split(path)
        if name in _SUMMARIES and _below(folder, changing):
            store.move(path, posixpath.join(folder, _ASIDE + name))
            stale.add((folder, name))
        elif name.startswith(_ASIDE) and name.removeprefix(_ASIDE) in _SUMMARIES:
            stale.add((folder, name.removeprefix(_ASIDE)))
    with progress("Repairing", len(changing), "file") as advance:
        for path, plan in changing.items():
            with _rewritten(files, plan, _schema(plan), store) as local:
                folder, name = posixpath.split(path)
                # Hadoop refuses a file that differs from the checksum beside it.
                if (checksum := posixpath.join(folder, f".{name}.crc")) in files.others:
                    store.delete(checksum)
                if isinstance(store, LocalStore):
                    with suppress(OSError):
                        shutil.copymode(store.locate(path), local)
                store.put(local, path)
            advance(1)
    for folder, name in sorted(stale):
        _renew_summary(files, folder, name, warn)
    return len(changing)


def _require_unmanaged(
    store: Store, changing: Collection[str], storage_options: StorageOptions
) -> None:
    """Refuse to change files in place whose sizes or checksums a table format has recorded."""
    remedy = "Write the repaired files elsewhere with --output."
    if changing and store.sizes("_delta_log"):
        raise DatasetError(f"{store.url} is a Delta table, whose log lists its files. {remedy}")
    for folder in {os.path.dirname(store.locate(path)) for path in changing}:
        if posixpath.basename(folder) != paths.DATA:
            continue
        root, _ = open_parent(folder, storage_options)
        try:
            manifest = None if root.url.endswith("://") else read_latest(root)
        except StorageError:  # The folder above need not be open to this user.
            continue
        built = {root.locate(file.path): file for file in manifest.files()} if manifest else {}
        for location in map(store.locate, changing):
            if location in built and not file_fault(root, built[location]):
                raise DatasetError(
                    f"{location} is an intact shard of a dataset that cocoshard built, and these "
                    f"options would change it. {remedy}"
                )


def rewrite_into(files: ParquetFiles, plans: Sequence[RepairPlan], output: Store) -> int:
    """Copy each file, repaired, into another folder, and count those that were written.

    Only the copies that an earlier run made of the same input are replaced or deleted.
    """
    source = digest(files.location).encode()
    found = {path: _origin(output, path) for path, _ in output.walk() if is_parquet(path)}
    ours = {path for path, origin in found.items() if origin.startswith(source)}
    if others := sorted((found.keys() - ours) & files.data.keys()):
        raise DatasetError(
            f"{output.locate(others[0])} exists, and is not a repaired copy from {files.location}. "
            "Move it, or choose another --output."
        )
    clear_partial_files(output)
    written = 0
    with progress("Repairing", len(plans), "file") as advance:
        for plan in plans:
            schema = _schema(plan)
            origin = source + digest([files.data[plan.path], portable_json(plan.features)]).encode()
            if found.get(plan.path) != origin:
                schema = schema.with_metadata({**schema.metadata, _ORIGIN: origin})
                with _rewritten(files, plan, schema, output) as local:
                    output.put(local, plan.path)
                written += 1
            advance(1)
    for path in ours - files.data.keys():
        output.delete(path)
    return written


def _origin(store: Store, path: str) -> bytes:
    """The `_ORIGIN` in a file's metadata, which is empty unless it is a repaired copy."""
    with suppress(DatasetError):
        return bytes((ShardReader(store, path).schema().metadata or {}).get(_ORIGIN, b""))
    return b""


@contextmanager
def _rewritten(
    files: ParquetFiles, plan: RepairPlan, schema: pa.Schema, target: Store
) -> Iterator[str]:
    """Write a repaired file locally, and give its path for `target` to put."""
    store, path = files.store, plan.path
    reader = ShardReader(store, path)
    batches = (cast_batch(batch, plan.features, schema) for batch in reader.batches())
    with target.workspace("") as folder:
        local = os.path.join(folder, "repaired")
        try:
            with explained("write", target.locate(path)):
                write_batches("parquet", local, schema, batches)
        except (MisfitError, pa.ArrowException) as error:
            raise DatasetError(f"{reader.location} cannot be rewritten: {error}.") from None
        if not is_as_listed(store, path, *files.data[path]):
            raise SourceChangedError.about(reader.location)
        yield local


def _schema(plan: RepairPlan) -> pa.Schema:
    """The repaired file's schema, with other libraries' notes on it brought up to date."""
    fields = [f.with_type(plan.features[f.name].type).with_nullable(True) for f in plan.stored]
    retyped = {field.name for field in plan.stored if field.type != plan.features[field.name].type}
    fields = [field.remove_metadata() if field.name in retyped else field for field in fields]
    metadata = {k: v for k, v in (plan.stored.metadata or {}).items() if k != _ORIGIN}
    # Spark and pandas trust their own notes on the types above the file's.
    if retyped:
        metadata.pop(b"org.apache.spark.sql.parquet.row.metadata", None)
    with suppress(*MALFORMED):
        notes = json.loads(metadata[b"pandas"])
        for column in notes["columns"]:
            # pandas cannot read back its own note on a nested Arrow type.
            if column["field_name"] in retyped or "<" in column["numpy_type"]:
                column.update(pandas_type="object", numpy_type="object", metadata=None)
        metadata[b"pandas"] = json.dumps(notes)
    return with_features(pa.schema(fields, metadata), portable_json(plan.features))


def _renew_summary(files: ParquetFiles, folder: str, name: str, warn: Note) -> None:
    store = files.store
    path, aside = posixpath.join(folder, name), posixpath.join(folder, _ASIDE + name)
    sink = io.BytesIO()
    try:
        old = ShardReader(store, aside).footer()
        if name == "_metadata":
            _joined_footers(store, folder, old).write_metadata_file(sink)
        else:
            schema = ShardReader(store, _below(folder, files.data)[0]).schema()
            # It also has the partition columns, which the files leave to their folders' names.
            keys = [f for f in old.schema.to_arrow_schema() if f.name not in schema.names]
            pq.write_metadata(pa.schema([*schema, *keys], schema.metadata), sink)
    except (DatasetError, RuntimeError, IndexError) as error:
        warn(f"{store.locate(path)} was out of date, and was removed: {error}")
    else:
        store.write(path, sink.getvalue())
    store.delete(aside)


def _joined_footers(store: Store, folder: str, old: pq.FileMetaData) -> pq.FileMetaData:
    groups = map(old.row_group, range(old.num_row_groups))
    footers = []
    for name in dict.fromkeys(group.column(0).file_path for group in groups):
        path = posixpath.join(folder, name)
        if name.startswith("/") or ".." in name.split("/") or not store.stat(path):
            raise DatasetError(f"it lists {name!r}, which is not in its folder.")
        footers.append(ShardReader(store, path).footer())
        footers[-1].set_file_path(name)
    for footer in footers[1:]:
        footers[0].append_row_groups(footer)
    return footers[0]


def _below(folder: str, files: Iterable[str]) -> list[str]:
    return [path for path in files if not folder or path.startswith(f"{folder}/")]
