"""Writing the shards out of sight, and then putting them in the place of the old ones.

The format fixes the names, so files must be replaced one by one. Meanwhile the first shard is
a note that is not Parquet: a reader of any glob gets the old rows, the new rows or an error.
"""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.base.concurrency import for_each
from cocoshard.base.errors import CocoshardError, DatasetError
from cocoshard.base.progress import Advance
from cocoshard.master.batches import SCHEMA
from cocoshard.output.reading import opened
from cocoshard.storage.faults import explained
from cocoshard.storage.litter import clear_litter
from cocoshard.storage.local import PARTIAL
from cocoshard.storage.store import Store

_SHARD = re.compile(r"all-[0-9]{5,}\.parquet")
_UNFINISHED = (
    b"This is not data. cocoshard master is replacing the files in this folder, or was stopped\n"
    b"while it did, and this file keeps readers from mixing old and new. Run it again to finish.\n"
)
# Dictionaries and statistics of images and annotations would cost time and save nothing.
_SMALL_COLUMNS = [n for n in SCHEMA.names if n not in ("image_bytes", "coco_annotations")]


def shard_name(number: int) -> str:
    return f"all-{number:05d}.parquet"


def require_room(store: Store) -> None:
    """Only files of this format are replaced, whether the script or this command wrote them."""

    def require_ours(path: str) -> None:
        with suppress(DatasetError), opened(store, path) as file:
            if file.read(len(_UNFINISHED) + 1) == _UNFINISHED:
                return
            if pq.read_schema(file).names == SCHEMA.names:
                return
        raise DatasetError(
            f"{store.locate(path)} is not a shard of the master format, and is in the way. "
            "Move it, or choose another --out_dir."
        )

    for_each(require_ours, _shards_in(store), min(8, store.threads))


def write_shards(
    store: Store, batches: Iterable[tuple[int, pa.RecordBatch]], advance: Advance
) -> int:
    """Returns the number of shards."""
    # This also takes away the staged files of a run that is still going, which then fails.
    clear_litter(store)
    staging = PARTIAL + uuid.uuid4().hex
    staged: list[str] = []
    try:
        with store.workspace(staging) as folder:
            for number, group in groupby(batches, lambda item: item[0]):
                local = os.path.join(folder, "shard")
                with explained("write", store.locate(shard_name(number))):
                    _write(local, (batch for _, batch in group), advance)
                # Without the ending, so that no glob finds it.
                staged.append(f"{staging}/{number}")
                store.put(local, staged[-1])
        if not store.sizes(staging).keys() >= set(staged):
            raise DatasetError(
                f"Another run began to write to {store.url}, so this one published nothing."
            )
        _publish(store, staged)
    finally:
        with suppress(CocoshardError):
            store.delete_folder(staging)
    return len(staged)


def _write(path: str, batches: Iterator[pa.RecordBatch], advance: Advance) -> None:
    options = {"use_dictionary": _SMALL_COLUMNS, "write_statistics": _SMALL_COLUMNS[:-1]}
    with (
        pa.OSFile(path, "wb") as sink,
        pq.ParquetWriter(sink, SCHEMA, compression="zstd", **options) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        batch = next(batches, None)
        while batch is not None:
            # One batch is compressed while the next is read.
            written = pool.submit(writer.write_batch, batch)
            advance(batch.num_rows)
            batch = next(batches, None)
            written.result()


def _publish(store: Store, staged: list[str]) -> None:
    names = list(map(shard_name, range(len(staged))))
    store.write(names[0], _UNFINISHED)
    for_each(lambda n: store.move(staged[n], names[n]), range(1, len(names)), store.threads)
    for_each(store.delete, set(_shards_in(store)).difference(names), store.threads)
    store.move(staged[0], names[0])


def _shards_in(store: Store) -> list[str]:
    return sorted(filter(_SHARD.fullmatch, store.sizes("")))
