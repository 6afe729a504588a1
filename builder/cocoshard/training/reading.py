"""Any rows of one version of a split, read where they lie while other processes commit."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from cocoshard.base.errors import ConflictError, DamageError, DatasetError, MissingFileError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.text import flag, shown
from cocoshard.base.values import Record
from cocoshard.base.workers import map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.history import VersionStore
from cocoshard.dataset.manifest import Shard
from cocoshard.dataset.opening import (
    Assembled,
    Dataset,
    dataset_in,
    named_revision,
    no_dataset_error,
    open_dataset,
)
from cocoshard.dataset.pictures import Holder, Pictures
from cocoshard.dataset.versions import lost_file_error
from cocoshard.storage.locations import find_address
from cocoshard.storage.store import Store

# Each shard's own requests run side by side too.
_SHARDS_AT_ONCE = 4


class SplitRows:
    """Holds some columns of a split, and fetches each row's picture when it is asked for.

    A commit may take a picture's file away. The picture is then looked for by its hash in the
    latest commit, so it can be read for as long as any version has it.
    """

    def __init__(
        self,
        location: PathLike,
        split: str,
        revision: int | str | None,
        storage_options: StorageOptions,
        columns: Sequence[str] | None,
    ) -> None:
        place, revision = named_revision(location, revision, storage_options)
        if revision is not None and find_address(place):  # The Hub knows its own tags.
            place, revision = f"{place}@{quote(str(revision), safe='')}", None
        opened = open_dataset(place, storage_options)
        self._store = opened.store
        for latest in _while_changing(self._store, opened):
            self._generation = latest.manifest.generation
            try:
                self._load(latest if revision is None else latest.at(revision), split, columns)
                return
            except (DatasetError, MissingFileError) as error:
                failure = error
        raise failure

    def _load(self, dataset: Dataset, split: str, columns: Sequence[str] | None) -> None:
        (shards,) = dataset.splits(split).values()
        self.version, self.features = dataset.manifest.generation, dataset.manifest.features
        columns = columns or [name for name in self.features if name != "image"]
        holders = [dataset.holder(shard) for shard in shards]

        def read(pair: tuple[Shard, Holder]) -> list[pa.RecordBatch]:
            shard, holder = pair
            # Copied, to be rid of the room that a reader leaves around the values.
            batches = [pa.concat_batches([batch]) for batch in dataset.batches(shard, columns)]
            if not sum(map(len, batches)) == len(holder.entries) == shard.rows:
                path = shard.files[dataset.manifest.main_format].path
                raise lost_file_error(dataset.store, path, "is damaged")
            if not isinstance(dataset, Assembled):
                holder.offsets()  # Found here once, and not in each worker.
            return batches

        threads = min(_SHARDS_AT_ONCE, dataset.store.threads)
        self.batches = list(chain(*map_ahead(read, zip(shards, holders, strict=True), threads)))
        self._starts = [0, *accumulate(map(len, self.batches))]
        self._hashes = np.concatenate([holder.entries["hash"] for holder in holders])
        # A shard that only the history has is hollow, and its pictures lie in the latest commit.
        self._holders = (
            dataset.latest.history.pictures.holders if isinstance(dataset, Assembled) else holders
        )
        self._pictures = Pictures(self._holders)

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def url(self) -> str:
        return self._store.url

    def take(self, positions: list[int]) -> Iterator[tuple[Record, bytes]]:
        """Yield each row's columns and its picture. The pictures are fetched together."""
        pictures = self._pictures.fetch(self._hashes[positions])
        for position, picture in zip(positions, pictures, strict=True):
            number = bisect(self._starts, position) - 1
            (row,) = self.batches[number].slice(position - self._starts[number], 1).to_pylist()
            yield row, picture or self._moved(self._hashes[[position]], row["file_name"])

    def _moved(self, hashes: np.ndarray, name: str) -> bytes:
        """Fetch one picture that was not where it had been, or say why it cannot be had."""
        # An earlier row of the batch may have found where they all are now.
        if picture := self._pictures.fetch(hashes)[0]:
            return picture
        for latest in _while_changing(self._store):
            holders = latest.history.pictures.holders
            self._pictures = pictures = Pictures([*holders, *self._holders])
            if picture := pictures.fetch(hashes)[0]:
                return picture
        is_listed = any(np.isin(hashes, holder.entries["hash"])[0] for holder in holders)
        if not is_listed and latest.manifest.generation != self._generation:
            raise ConflictError(
                f"{self.url} has changed since version {self.version} was opened, and no version "
                f"has the picture {shown(name)} now: it was erased, or --keep let it go. Open the "
                "dataset again. A version that has a tag is always kept."
            )
        raise DamageError(
            f"The picture {shown(name)} in {self.url} is damaged or missing. "
            f"{flag('cocoshard verify', self.url)} says what is lost, and how to mend it."
        )


def _while_changing(store: Store, latest: Dataset | None = None) -> Iterator[Dataset]:
    """Yield the latest commit, and again each time that it or its files are found to have moved.

    A commit's files wait in its staging folder until they are published, and are read there.
    """
    seen = None
    while latest := latest or dataset_in(store):
        manifest, generation = latest.manifest, latest.manifest.generation
        staged = store.sizes(paths.staging_folder(generation))
        waiting = ((f.path, paths.staged_path(generation, f)) for f in manifest.all_files())
        places = {path: (store, place) for path, place in waiting if place in staged}
        if seen == (seen := (generation, places)):
            return
        yield Dataset(VersionStore(store, places), manifest) if places else latest
        latest = None
    raise no_dataset_error(store)
