"""Chosen rows of a dataset's shards, which any process that reaches the store can read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.packed import Indices
from cocoshard.base.values import Record
from cocoshard.dataset.integrity import require_whole
from cocoshard.dataset.manifest import File, Format, Shard, checksum
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import PICTURE_COLUMNS
from cocoshard.dataset.shards import ShardReader
from cocoshard.dataset.splicing import OldPictures
from cocoshard.dataset.upgrading import with_claims_apart
from cocoshard.rows.arrays import indices
from cocoshard.rows.claims import CLAIMS
from cocoshard.storage.store import Store


@dataclass(frozen=True, eq=False)
class StoredRows:
    store: Store
    form: Format
    shards: tuple[Shard, ...]
    # For each row, its shard's place in `shards` and its own place in that shard.
    file_numbers: Indices
    places: Indices
    # Each source's features and the label map, for the claims that format 2 kept in the rows.
    features: Mapping[str, Record]
    class_names: Sequence[str]
    # Whether whole rows are read with empty pictures, since the real ones are to be spliced in.
    has_blank_pictures: bool = False

    @classmethod
    def of(cls, dataset: Dataset, only: Shard | None = None) -> "StoredRows":
        """All of a dataset's rows or of one shard's, in the order of its row index."""
        shards = [only] if only else [shard for shard in dataset.manifest.shards if shard.rows]
        form = dataset.manifest.main_format
        counts = indices(shard.rows for shard in shards)
        numbers = np.repeat(np.arange(len(shards)), counts)
        places = np.arange(len(numbers)) - (np.cumsum(counts) - counts)[numbers]
        features = {source.name: source.features for source in dataset.manifest.sources}
        names = dataset.manifest.class_names
        return cls(dataset.store, form, tuple(shards), numbers, places, features, names)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def files(self) -> list[File]:
        return [shard.files[self.form] for shard in self.shards]

    @property
    def claims(self) -> list[File]:
        return [shard.claims for shard in self.shards if shard.claims]

    def take(self, rows: Indices) -> "StoredRows":
        used, numbers = np.unique(self.file_numbers[rows], return_inverse=True)
        shards = tuple(self.shards[number] for number in used.tolist())
        return replace(self, shards=shards, file_numbers=numbers, places=self.places[rows])

    def apart(self, index: pa.Table) -> tuple["StoredRows", OldPictures] | None:
        """These rows with blank pictures, and the real ones, if they are all of one Parquet shard.

        `index` has their lines of the row index.
        """
        shard, *others = self.shards
        is_whole = not others and np.array_equal(self.places, np.arange(shard.rows))
        if not (is_whole and self.form == "parquet" and shard.pictures):
            return None
        pictures = OldPictures(self.store, shard, index.select(PICTURE_COLUMNS))
        return replace(self, has_blank_pictures=True), pictures

    def identity(self) -> object:
        """A value that differs whenever the rows do."""
        return [
            [f.checksum for f in (*self.files, *self.claims)],
            self.file_numbers.tolist(),
            self.places.tolist(),
        ]

    def require_whole(self) -> None:
        """Refuse damaged files, since a copy would get a checksum that vouches for the damage."""
        for file in () if self.has_blank_pictures else self.files:  # Splicing checks its file.
            require_whole(self.store, file)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """The rows in order, a row group at a time."""
        files = self.files
        for run in _runs(self.file_numbers):
            file, places = files[self.file_numbers[run[0]]], self.places[run]
            reader = ShardReader(self.store, file.path, self.form, file.size)
            starts = np.cumsum([0, *reader.group_sizes])
            groups = np.searchsorted(starts, places, side="right") - 1
            for part in _runs(groups):
                number = int(groups[part[0]])
                is_blank = self.has_blank_pictures and columns is None
                table = reader.blank_group(number) if is_blank else reader.group(number, columns)
                rows = places[part] - starts[number]
                is_whole = np.array_equal(rows, np.arange(len(table)))
                yield from (table if is_whole else table.take(rows)).to_batches()

    def batches_with_claims(
        self, batches: Iterable[pa.RecordBatch] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows in order, or some `batches` of them, each with its claims in one more column."""
        histories = dict(pair for file in self.claims for pair in read_claims(self.store, file))
        for stored in self.batches() if batches is None else batches:
            batch, inline = with_claims_apart(stored, self.features, self.class_names)
            ids = enumerate(batch["image_id"].cast(pa.string()).to_pylist())
            claims = [inline.get(row) or histories.get(image_id) for row, image_id in ids]
            yield batch.append_column(CLAIMS, pa.array(claims, pa.large_string()))


def encode_claims(histories: Mapping[str, str]) -> bytes:
    """A shard's claims as Parquet, by the images' ids."""
    claims, sink = pa.array(histories.values(), pa.large_string()), pa.BufferOutputStream()
    table = pa.table({"image_id": list(histories), "claims": claims})
    pq.write_table(table, sink, compression="zstd", write_statistics=False)
    return bytes(sink.getvalue())


def read_claims(store: Store, file: File) -> Iterable[tuple[str, str]]:
    """What `encode_claims` was given. If that is lost or damaged, each row stands for itself."""
    with suppress(DatasetError, MissingFileError):
        if checksum(data := store.read(file.path)) == file.checksum:
            table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
            return zip(table["image_id"].to_pylist(), table["claims"].to_pylist(), strict=True)
    return ()


def _runs(values: Indices) -> list[Indices]:
    """The positions of each run of equal values."""
    runs = np.split(np.arange(len(values)), np.flatnonzero(np.diff(values)) + 1)
    return runs if len(values) else []
