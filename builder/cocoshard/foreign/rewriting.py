"""Writing repaired files, over the damaged ones or into another folder."""

import json
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa

from cocoshard.base.errors import DatasetError, SourceChangedError
from cocoshard.base.progress import progress
from cocoshard.base.values import digest
from cocoshard.foreign import summaries
from cocoshard.foreign.casting import MisfitError, cast_batch
from cocoshard.foreign.diagnosis import Cure
from cocoshard.foreign.features import MALFORMED, portable_json
from cocoshard.foreign.parquet_files import ParquetFiles, is_parquet
from cocoshard.foreign.reading import foreign_batches, read_schema
from cocoshard.output.features import with_features
from cocoshard.output.writers import write_batches
from cocoshard.source.tree import is_as_listed
from cocoshard.storage.faults import explained
from cocoshard.storage.litter import clear_litter
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

# In a copy's metadata: a digest of the place that it came from, then one of what was there.
_ORIGIN = b"cocoshard.repaired_from"


def rewrite_in_place(
    files: ParquetFiles, cures: Sequence[Cure], warn: Callable[[str], None]
) -> int:
    store, changing = files.store, {cure.path: cure for cure in cures if cure.damaged}
    clear_litter(store)
    stale = summaries.set_aside(store, files.others, changing)
    with progress("Repairing", len(changing), "file") as advance:
        for path, cure in changing.items():
            with _rewritten(files, cure, _schema(cure), store) as local:
                folder, name = posixpath.split(path)
                # Hadoop refuses a file that differs from the checksum beside it.
                if (checksum := posixpath.join(folder, f".{name}.crc")) in files.others:
                    store.delete(checksum)
                if isinstance(store, LocalStore):
                    with suppress(OSError):
                        shutil.copymode(store.locate(path), local)
                store.put(local, path)
            advance(1)
    for path in stale:
        summaries.renew(store, path, files.data, warn)
    return len(changing)


def rewrite_into(files: ParquetFiles, cures: Sequence[Cure], output: Store) -> int:
    """Replaces or deletes only the copies that an earlier run made of the same input."""
    source = digest(files.location).encode()
    found = {path: _origin(output, path) for path, _ in output.walk() if is_parquet(path)}
    ours = {path for path, origin in found.items() if origin.startswith(source)}
    if others := sorted((found.keys() - ours) & files.data.keys()):
        raise DatasetError(
            f"{output.locate(others[0])} exists, and is not a repaired copy from {files.location}. "
            "Move it, or choose another --output."
        )
    clear_litter(output)
    written = 0
    with progress("Repairing", len(cures), "file") as advance:
        for cure in cures:
            schema = _schema(cure)
            origin = source + digest([files.data[cure.path], portable_json(cure.features)]).encode()
            if found.get(cure.path) != origin:
                schema = schema.with_metadata({**schema.metadata, _ORIGIN: origin})
                with _rewritten(files, cure, schema, output) as local:
                    output.put(local, cure.path)
                written += 1
            advance(1)
    for path in ours - files.data.keys():
        output.delete(path)
    return written


def _origin(store: Store, path: str) -> bytes:
    try:
        return bytes((read_schema(store, path).metadata or {}).get(_ORIGIN, b""))
    except DatasetError:
        return b""


@contextmanager
def _rewritten(files: ParquetFiles, cure: Cure, schema: pa.Schema, target: Store) -> Iterator[str]:
    """A finished local file."""
    store, path = files.store, cure.path
    batches = (cast_batch(batch, cure.features, schema) for batch in foreign_batches(store, path))
    with target.workspace("") as folder:
        local = os.path.join(folder, "repaired")
        try:
            with explained("write", target.locate(path)):
                write_batches("parquet", local, schema, batches)
        except (MisfitError, pa.ArrowException) as error:
            raise DatasetError(
                f"{store.locate(path)} cannot be rewritten, and stays as it is: {error}."
            ) from None
        if not is_as_listed(store, path, *files.data[path]):
            raise SourceChangedError.about(store.locate(path))
        yield local


def _schema(cure: Cure) -> pa.Schema:
    fields = [f.with_type(cure.features[f.name].type).with_nullable(True) for f in cure.stored]
    retyped = {
        new.name for old, new in zip(cure.stored, fields, strict=True) if old.type != new.type
    }
    fields = [field.remove_metadata() if field.name in retyped else field for field in fields]
    metadata = {k: v for k, v in (cure.stored.metadata or {}).items() if k != _ORIGIN}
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
    return with_features(pa.schema(fields, metadata), portable_json(cure.features))
