"""Another builder's shards as Arrow files that need nothing else, on any version of `datasets`."""

import os
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import xxhash

from cocoshard.base.errors import DatasetError
from cocoshard.base.options import StorageOptions
from cocoshard.base.progress import Advance
from cocoshard.foreign.casting import MisfitError, cast, cast_batch
from cocoshard.foreign.features import (
    FILE_TYPE,
    Leaf,
    Place,
    leaves,
    portable_json,
    stored_features,
)
from cocoshard.foreign.fitting import Evidence, fit
from cocoshard.foreign.links import Embedder, links_in
from cocoshard.foreign.reading import foreign_batches, next_row_count, read_schema
from cocoshard.foreign.stock_output import RERUN, StockOutput, StockSplit
from cocoshard.output.features import with_features
from cocoshard.output.writers import batch_writer
from cocoshard.storage.faults import explained

_MOST_EMBEDDED_ROWS = 64


class Copier:
    def __init__(self, output: StockOutput, storage_options: StorageOptions) -> None:
        self.output, self.store = output, output.store
        self.embedder = Embedder(output.store, storage_options)
        first = next((s for s in output.splits if s.shards and s.rows), None)
        if first is None:
            raise DatasetError(f"{self.store.url} has no rows. Check what its builder yields.")
        stored = read_schema(self.store, first.shards[0], first.form)
        hints = output.features or stored_features(stored)
        self.features = {
            f.name: fit(f.type, hints.get(f.name), (f.name,), Evidence()) for f in stored
        }
        self.spelling = portable_json(self.features)
        types = {name: feature.type for name, feature in self.features.items()}
        self.schema = with_features(pa.schema(types), self.spelling)
        self._file_columns = [
            name
            for name, feature in self.features.items()
            if any(leaf.type == FILE_TYPE for _, leaf in leaves(feature))
        ]

    def copy(self, split: StockSplit, shard: str | None, local: str, advance: Advance) -> int:
        """Write a shard, or for None a file of no rows, and count the rows."""
        rows = 0
        with explained("write", local), batch_writer("arrow", local, self.schema) as writer:
            for batch in self._batches(split, shard) if shard else ():
                writer.write_batch(batch)
                rows += batch.num_rows
                advance(batch.num_rows)
        return rows

    def _batches(self, split: StockSplit, shard: str) -> Iterator[pa.RecordBatch]:
        embed = partial(self.embedder.embed, shard=shard) if self._file_columns else None
        rows = 1
        for batch in foreign_batches(self.store, shard, split.form):
            if sorted(batch.schema.names) != sorted(self.features):
                raise self._mismatch(shard, "it has other columns")
            while batch.num_rows:
                # A batch of paths may stand for gigabytes.
                part = batch.slice(0, rows) if embed else batch
                try:
                    copy = cast_batch(part, self.features, self.schema, embed)
                except MisfitError as error:
                    raise self._mismatch(shard, error) from None
                if copy.num_rows == rows:
                    rows = next_row_count(copy, _MOST_EMBEDDED_ROWS)
                batch = batch.slice(copy.num_rows)
                yield copy

    def _mismatch(self, shard: str, reason: object) -> DatasetError:
        return DatasetError(
            f"{self.store.locate(shard)} is not what dataset_info.json describes: {reason}. {RERUN}"
        )

    def linked_files_stamp(self) -> str | None:
        """Differs when a local file that rows name does; None once one of them is gone."""
        hasher = xxhash.xxh3_128()

        def note(_leaf: Leaf, array: pa.Array, _place: Place) -> pa.Array:
            for path in filter(None, map(self.embedder.local_path, links_in(array).values())):
                status = os.stat(path)
                hasher.update(b"%d %d\n" % (status.st_size, status.st_mtime_ns))
            return array

        shards = ((s.form, shard) for s in self.output.splits if s.rows for shard in s.shards)
        try:
            for form, shard in shards:
                for batch in foreign_batches(self.store, shard, form, self._file_columns):
                    for name in self._file_columns:
                        cast(batch[name], self.features[name], (name,), note)
        except OSError:
            return None
        return hasher.hexdigest()
