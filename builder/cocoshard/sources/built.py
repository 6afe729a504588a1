"""A dataset that cocoshard built, as a source. Its rows are read as they lie."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import UsageError
from cocoshard.base.joins import shared_texts
from cocoshard.base.options import SplitOptions
from cocoshard.base.packed import (
    Indices,
    Integers,
    Spool,
    Texts,
    in_one_piece,
    spilled,
    spilled_table,
    taken,
)
from cocoshard.base.problems import Code, Note, Problems, Report, is_leak
from cocoshard.base.text import counted
from cocoshard.base.values import digest, without
from cocoshard.dataset.integrity import require_all_rows
from cocoshard.dataset.manifest import Manifest, Origin, converted
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView, covered_rows, source_views
from cocoshard.dataset.splicing import OldPictures
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.rows.arrays import IMAGE, indices, recast_batch
from cocoshard.rows.claims import CLAIMS
from cocoshard.rows.columns import ROW_COLUMNS, SOURCE_NAME
from cocoshard.rows.merged import merged_name, to_own
from cocoshard.sources.files.tree import Entry, Folder
from cocoshard.sources.source import Cut, Images, ListedSource, PlacedBatch, Rows, Source
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import UNSTAMPED, Store

# Rows that are wanted in another order than they lie in are sorted this many bytes at a time.
_WINDOW_BYTES = 64 << 20
# Most of the labels' bytes, which nothing that chooses or counts rows looks at.
_SHAPES = ("segmentation", "rle", "keypoints")
_CLAIMS = [SOURCE_NAME, "source_image_id", "covered"]


@dataclass(frozen=True, kw_only=True)
class ListedDataset(ListedSource):
    # A whole dataset, or one source of a larger one.
    opened: Dataset

    @property
    def dataset(self) -> Dataset:
        return self.opened

    @property
    def history(self) -> Manifest:
        return self.opened.manifest

    def fingerprint(self) -> str:
        manifest = self.history
        about = [manifest.origin, manifest.sources, manifest.attachments["tables"].checksum]
        return digest([manifest.content, msgspec.to_builtins(about), repr(self.options.given())])

    def is_at(self, store: Store) -> bool:
        own = self.opened.store
        # A draft stands for a repo.
        repos = [getattr(place, "repo", None) for place in (own, store)]
        if all(repos):
            return len({repo.address.repo_id for repo in repos if repo}) == 1
        return real_url(own.url, store).rstrip("/") == real_url(store.url, store).rstrip("/")

    def named(self, name: str | None) -> Mapping[str, ListedSource]:
        if not (views := source_views(self.opened)):
            return super().named(name)
        if name:
            raise UsageError(
                f"{self.location} has sources that keep their names. Leave out --name."
            )
        return {n: replace(self, opened=view) for n, view in views.items() if view.manifest.shards}

    def read(self, earlier: Origin | None = None) -> Source:
        dataset, manifest = self.opened, self.history
        if manifest.origin.subclass:
            manifest.origin.subclass.require_unedited(self.location)
        rows, object_ids = _rows(dataset)
        return _BuiltSource(
            location=self.location,
            options=self.options,
            schema=dataset.schema(),
            class_names=tuple(manifest.class_names),
            rows=rows,
            origin=manifest.origin,
            tables=dataset.tables(),
            problems=Problems.of(
                problem if manifest.sources else replace(problem, source=None)
                for problem, _ in dataset.problems()
                # These were about a division, which is judged again.
                if problem.code != Code.CLASS_MISSING_FROM_SPLIT and not is_leak(problem)
            ),
            notes=tuple(_covered_notes(dataset)),
            names_splits=list(manifest.splits()) != ["train"],
            object_ids=object_ids,
            splitting=converted(manifest.splitting, SplitOptions),
            groups=dataset.groups(),
            members=manifest.sources,
            next_ids=manifest.next_ids,
            text_columns=manifest.text_columns,
            max_shard_size=manifest.max_shard_size,
        )


def real_url(url: str, store: Store) -> str:
    """A URL with its links resolved, if it is a path on the same disk as the store."""
    return os.path.realpath(url) if isinstance(store, LocalStore) and "://" not in url else url


@dataclass(frozen=True, eq=False)
class _BuiltRows(Rows):
    stored: StoredRows
    schema: pa.Schema
    # Their lines of the row index, and their `image_id` with the columns that can split them.
    index: pa.Table
    plain_columns: pa.Table
    annotation_bytes: Indices
    objects: Indices
    # Whether they keep their sources apart, and whether they are cut out from among others.
    has_sources: bool
    is_one_of_several: bool
    keeps_claims: bool = False

    is_stored = True

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def images(self) -> Images:
        index, plain = self.index, self.plain_columns
        ids, sizes = in_one_piece(plain["image_id"]), index["image_size"].to_numpy()
        return Images(
            ids=Texts.of_arrow(ids) if ids.type == pa.string() else Integers(ids.to_numpy()),
            names=Texts.of_arrow(in_one_piece(index["file_name"])),
            paths=Texts.of_arrow(in_one_piece(index["path"]).fill_null("")),
            sizes=sizes,
            file_keys=in_one_piece(index["file_key"]),
            source_splits=shared_texts(index["source_split"]),
            splits=shared_texts(index["split"]),
            image_bytes=sizes,
            annotation_bytes=self.annotation_bytes,
            has_table_row=np.ones(len(index), np.bool_),
            cells={name: in_one_piece(plain[name]) for name in plain.column_names[1:]},
            claims=index.select(_CLAIMS) if self.has_sources else None,
        )

    def take(self, positions: Indices) -> "_BuiltRows":
        return replace(
            self,
            stored=self.stored.take(positions),
            index=taken(self.index, positions),
            plain_columns=taken(self.plain_columns, positions),
            annotation_bytes=self.annotation_bytes[positions],
            objects=self.objects[positions],
        )

    def read(self, report: Report, with_images: bool = True) -> Iterator[PlacedBatch]:
        schema, columns, start = self.schema, None, 0
        if with_images:
            self.stored.require_whole()
        else:
            objects = pa.struct(m for m in schema.field("objects").type if m.name not in _SHAPES)
            own = {field.name: field.type for field in schema if field.type != IMAGE}
            schema = pa.schema(own | {"objects": objects})
            names = [*without(own, ["objects"]), *(f"objects.{member.name}" for member in objects)]
            columns = list(map(merged_name, names)) if self.is_one_of_several else names
        for batch in self._in_order(columns):
            if self.is_one_of_several:
                batch = to_own(batch, self.schema)
            rows = recast_batch(batch, schema)
            if self.keeps_claims and with_images:
                rows = rows.append_column(CLAIMS, batch[CLAIMS])
            yield np.arange(start, start + len(batch)), rows
            start += len(batch)

    def _in_order(self, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        def read(rows: StoredRows) -> Iterator[pa.RecordBatch]:
            is_whole = self.has_sources and columns is None
            return rows.batches_with_claims() if is_whole else rows.batches(columns)

        stored = self.stored
        places = (stored.file_numbers << 32) + stored.places
        if (np.diff(places) > 0).all():
            yield from read(stored)
            return
        cuts = np.flatnonzero(np.diff(np.cumsum(self.images.sizes) // _WINDOW_BYTES)) + 1
        for window in np.split(np.arange(len(stored)), cuts):
            order = np.argsort(places[window])
            table = pa.Table.from_batches(read(stored.take(window[order])))
            yield from table.take(np.argsort(order)).to_batches()

    def apart(self) -> "tuple[_BuiltRows, OldPictures] | None":
        found = self.stored.apart(self.index)
        return found and (replace(self, stored=found[0]), found[1])

    def key(self) -> str:
        return digest([self.stored.identity(), self.is_one_of_several, self.keeps_claims])

    def image_hashes(self, positions: Indices) -> Iterator[bytes]:
        yield from self.index["image_hash"].take(positions).to_pylist()

    def object_counts(self, with_segments: bool = False) -> Indices:
        return self.objects

    def sample_files(self) -> list[Entry]:
        folder = Folder(self.stored.store)
        return [Entry(file.path, file.size, UNSTAMPED, folder) for file in self.stored.files[:1]]


@dataclass(frozen=True, eq=False, kw_only=True)
class _BuiltSource(Source):
    rows: _BuiltRows
    max_shard_size: int

    def with_history(self) -> Source:
        return replace(self, rows=replace(self.rows, keeps_claims=self.rows.has_sources))

    def own_splits(self, note: Note) -> list[str]:
        return self.images.splits

    def own_shards(self, positions: Indices, split: str, max_shard_size: int) -> list[Cut]:
        places = self.rows.index.select(["split", "shard"]).take(positions)
        numbers = self.rows.stored.file_numbers[positions]
        is_divided_anew = places["split"].unique().to_pylist() != [split]
        if max_shard_size != self.max_shard_size or is_divided_anew or (np.diff(numbers) < 0).any():
            return []
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        return [Cut(places["shard"][start].as_py(), start, end) for start, end in pairwise(bounds)]

    def describe(self, splits: Mapping[str, Indices]) -> Origin:
        return self.origin


def _covered_notes(dataset: Dataset) -> Iterator[str]:
    if isinstance(dataset, SourceView) and (count := covered_rows(dataset.whole)[dataset.name]):
        yield (
            f"{counted(count, 'image')} of it came only as a later source's rows. `cocoshard build`"
            " copies a dataset with the earlier annotations too."
        )


def _rows(dataset: Dataset) -> tuple[_BuiltRows, Indices | None]:
    """A dataset's rows, and their objects' ids in order if those are distinct numbers."""
    whole = dataset.whole if isinstance(dataset, SourceView) else dataset
    require_all_rows(whole)
    index, stored = whole.row_index, StoredRows.of(whole)
    # What a shard's mean row has beside its image stands for each row's annotations.
    shard_of = stored.file_numbers
    row_bytes = indices(s.arrow_bytes // s.rows for s in whole.manifest.shards if s.rows)
    image_bytes = np.bincount(shard_of, index["image_size"].to_numpy()) // np.bincount(shard_of)
    annotation_bytes = (row_bytes - image_bytes.astype(np.int64)).clip(0)[shard_of]
    if isinstance(dataset, SourceView):
        own = np.flatnonzero(pc.equal(index[SOURCE_NAME], dataset.name).to_numpy())
        index, stored, annotation_bytes = taken(index, own), stored.take(own), annotation_bytes[own]
    table, counts, numbers = _plain_columns(dataset)
    rows = _BuiltRows(
        stored,
        dataset.schema(),
        index,
        table,
        annotation_bytes,
        counts,
        has_sources=bool(dataset.manifest.sources),
        is_one_of_several=dataset is not whole,
    )
    return rows, numbers


def _plain_columns(dataset: Dataset) -> tuple[pa.Table, Indices, Indices | None]:
    """The images' ids with the columns that can group or split rows; and about their objects.

    That is how many each row has, and their ids in order if those are distinct numbers.
    """
    schema = dataset.schema()
    plain = [f for f in schema if not pa.types.is_nested(f.type) and f.name not in ROW_COLUMNS]
    tables = [pa.schema([schema.field("image_id"), *plain]).empty_table()]
    names, counts, numbers = tables[0].schema.names, Spool(np.int64), Spool(np.int64)
    has_numbers = schema.field("objects").type["id"].type.value_type == pa.int64()
    for shard in (shard for shard in dataset.manifest.shards if shard.rows):
        for batch in dataset.batches(shard, [*names, "objects.id"]):
            counts.add(np.diff((ids := batch["objects"].field("id")).offsets.to_numpy()))
            if has_numbers:
                numbers.add(ids.flatten().to_numpy().copy())
            # A copy, or an Arrow file's whole batch would stay in memory.
            own = pa.table([batch[name] for name in names], schema=tables[0].schema)
            tables.append(own.take(np.arange(len(own))))
    table, ids = spilled_table(pa.concat_tables(tables)), spilled(np.sort(numbers.finish()))
    return table, counts.finish(), ids if has_numbers and (ids[1:] != ids[:-1]).all() else None
