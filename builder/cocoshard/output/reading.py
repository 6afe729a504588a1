"""Reading a built dataset."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from cocoshard.base.errors import DatasetError
from cocoshard.base.problems import Problem
from cocoshard.base.split_names import split_name
from cocoshard.base.text import listed
from cocoshard.base.values import dumps, loads
from cocoshard.coco.restore import Restorer
from cocoshard.output import paths
from cocoshard.output.commits import read_latest
from cocoshard.output.features import schema_of
from cocoshard.output.manifest import File, Format, Manifest, Shard, checksum
from cocoshard.storage.faults import explained
from cocoshard.storage.store import Store

_BATCH_BYTES = 4 << 20
_BLOCK_BYTES = 16 << 20

# A problem, with the key of the shard that found it if one did.
Finding = tuple[Problem, str | None]


@dataclass(frozen=True)
class Dataset:
    store: Store
    manifest: Manifest

    @classmethod
    def open(cls, store: Store) -> "Dataset":
        if (manifest := read_latest(store)) is None:
            raise DatasetError(
                f"{store.url} is not a dataset that cocoshard built: it has no {paths.COMMITS}. "
                "Check the path, and copy hidden folders too when you move a dataset."
            )
        return cls(store, manifest)

    def splits(self, only: str | None = None) -> dict[str, list[Shard]]:
        splits = self.manifest.splits()
        if only is None:
            return splits
        name = only if only in splits else split_name(only)
        if name not in splits:
            raise DatasetError(f"{self.store.url} has no split {only!r}. It has {listed(splits)}.")
        return {name: splits[name]}

    def batches(
        self, shard: Shard, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        form = self.manifest.main_format
        return read_batches(self.store, shard.files[form].path, form, columns)

    def attachment(self, kind: str) -> bytes:
        file: File = self.manifest.attachments[kind]
        data = self.store.read(file.path)
        if checksum(data) != file.checksum:
            raise DatasetError(
                f"{self.store.locate(file.path)} is damaged. Delete it, and build again."
            )
        return data

    def tables(self) -> Any:
        return loads(self.attachment("tables"))

    def problems(self) -> list[Finding]:
        lines = map(loads, self.attachment("problems").splitlines())
        return [
            (Problem(**{k: v for k, v in line.items() if k != "shard"}), line.get("shard"))
            for line in lines
        ]

    def restorer(self) -> Restorer:
        origin = self.manifest.origin
        return Restorer(origin.files, origin.image_keys, origin.empty_masks)

    def schema(self) -> pa.Schema:
        return schema_of(self.manifest.features)


def encode_problems(problems: Sequence[Finding]) -> bytes:
    lines = ({**vars(problem), **({"shard": key} if key else {})} for problem, key in problems)
    return "".join(f"{dumps(line)}\n" for line in lines).encode()


@contextmanager
def opened(store: Store, path: str) -> Iterator[IO[bytes]]:
    """A data file, with whatever goes wrong in reading it turned into an error that names it."""
    try:
        with explained("read", store.locate(path)), store.open(path) as file:
            yield file
    except pa.ArrowException as error:
        raise DatasetError(
            f"{store.locate(path)} is damaged or is not a data file ({error}). Write it again."
        ) from None


def read_batches(
    store: Store, path: str, form: Format, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Batches of a few megabytes, whatever the size of the file or its row groups."""
    with opened(store, path) as file:
        if form == "arrow":
            for batch in pa.ipc.open_stream(file):
                yield batch if columns is None else batch.select(columns)
            return
        parquet = pq.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            leaves = map(group.column, range(group.num_columns))
            size = group.total_byte_size + 8 * sum(leaf.num_values for leaf in leaves)
            rows = max(1, _BATCH_BYTES * group.num_rows // max(1, size))
            yield from parquet.iter_batches(rows, [number], columns, use_threads=False)


def file_fault(store: Store, file: File) -> str | None:
    """How a file differs from its entry in the manifest, if it does."""
    stat = store.stat(file.path)
    if stat is None:
        return "is missing"
    if stat.size != file.size:
        return f"has {stat.size:,} bytes, not {file.size:,}"
    hasher = xxhash.xxh3_128()
    for start in range(0, file.size, _BLOCK_BYTES):
        hasher.update(store.read(file.path, start, min(start + _BLOCK_BYTES, file.size)))
    return None if hasher.hexdigest() == file.checksum else "has changed since it was written"


def require_whole(store: Store, file: File) -> None:
    if fault := file_fault(store, file):
        raise DatasetError(
            f"{store.locate(file.path)} {fault}. Delete it if it is there, and build again."
        )
