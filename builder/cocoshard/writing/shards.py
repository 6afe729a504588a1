"""The unit of work and of retry: one shard, from its plan to its staged files."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.problems import Problems, Report
from cocoshard.base.progress import Advance, ignore
from cocoshard.base.values import Record, digest, dumps, loads
from cocoshard.dataset import paths
from cocoshard.dataset.features import schema_of
from cocoshard.dataset.integrity import require_whole
from cocoshard.dataset.manifest import File, Format, Shard, checksum
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.pictures import entries_of
from cocoshard.dataset.row_hashes import ValueDigest
from cocoshard.dataset.row_index import FileKeys, Indexing, RowIndexer, encode_index, file_keys_in
from cocoshard.dataset.shards import batch_writer, measure
from cocoshard.dataset.splicing import OldPictures
from cocoshard.dataset.stored_rows import StoredRows, encode_claims
from cocoshard.dataset.transaction import Transaction
from cocoshard.rows.arrays import counted_objects
from cocoshard.rows.claims import CLAIMS, Overlap, Overlaps
from cocoshard.rules.prepare import SplitRows
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

if TYPE_CHECKING:
    from cocoshard.writing.merging import Merge


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardPlan:
    """All that it takes to write one shard, in any process."""

    split: str
    label: str
    first_id: int | str
    # Of all that goes into it. It is empty if nothing can tell, and no earlier shard will then do.
    key: str
    # The rows that each source gives it, by the source's name, which is None for `build`.
    arriving: Mapping[str | None, SplitRows]
    # How those meet the rows that it had. Without one, a lone source's rows are the shard's.
    merge: "Merge | None" = None
    source_keys: dict[str, str] = field(default_factory=dict)
    features: Record
    indexing: Indexing
    formats: tuple[Format, ...]
    generation: int
    # The digest of the shard that this one replaces, and those of its files that are in place.
    # They are kept if the rows turn out the same, as after a `touch` or a reformatted JSON.
    old_digest: str | None = None
    old_files: dict[Format, File] = field(default_factory=dict)
    old_claims: File | None = None
    # The tables of categories, in the one plan whose rows illustrate the card.
    sheet_tables: dict[str, Record] | None = None

    def __len__(self) -> int:
        return len(self.merge.image_ids if self.merge else self.arriving[None])

    @property
    def receipt_path(self) -> str:
        return f"{paths.staging_folder(self.generation)}/{self.split}-{self.label}-{self.key}"

    def in_place_of(self, shard: Shard | None, transaction: Transaction) -> "ShardPlan":
        if shard is None:
            return self
        intact = {form: file for form, file in shard.files.items() if transaction.is_in_place(file)}
        claims = shard.claims if shard.claims and transaction.is_in_place(shard.claims) else None
        return replace(self, old_digest=shard.digest, old_files=intact, old_claims=claims)

    def new_files(self, shard: Shard) -> dict[str, File]:
        """The files of the finished shard that must be staged, by their names in its folder."""
        files = [*shard.files.items(), ("claims", shard.claims)]
        old = [*self.old_files.values(), self.old_claims]
        return {name: file for name, file in files if file and file not in old}

    def illustrating(self, tables: Mapping[str, Record]) -> "ShardPlan":
        """The plan that also draws the card's contact sheet, or with no tables takes it away."""
        categories = {path: {"categories": own.get("categories")} for path, own in tables.items()}
        key = self.key and digest([self.key, categories])
        return replace(self, key=key, sheet_tables=categories)

    def is_local(self) -> bool:
        """Whether a helper process may write it, since all that it reads is on a disk."""
        if self.merge and self.merge.old and type(self.merge.old.store) is not LocalStore:
            return False
        return all(rows.source_rows.is_local() for rows in self.arriving.values())

    def portable(self, same_machine: bool) -> "ShardPlan":
        arriving = {name: rows.portable(same_machine) for name, rows in self.arriving.items()}
        return replace(self, arriving=arriving)

    def apart(self) -> "tuple[ShardPlan, OldPictures | None]":
        """If its pictures are exactly an old shard's: the plan with blank ones, and the real ones.

        An Arrow file and the contact sheet need the pictures among the rows.
        """
        if self.formats == ("parquet",) and not self.sheet_tables:
            if self.merge and (merge := self.merge.apart()):
                return replace(self, merge=merge[0]), merge[1]
            if None in self.arriving and (rows := self.arriving[None].apart()):
                return replace(self, arriving={None: rows[0]}), rows[1]
        return self, None

    def read(
        self, report: Report, overlaps: Overlaps, advance: Advance
    ) -> tuple[Iterator[pa.RecordBatch], FileKeys]:
        """The shard's rows, and the keys of the files that their images came from."""
        arriving = {name: rows.taken() for name, rows in self.arriving.items()}
        keys = file_keys_in(self.merge.old_index) if self.merge else {}
        for name, rows in arriving.items():
            keys.update(rows.file_keys(name))
        if self.merge:
            return self.merge.batches(arriving, report, overlaps, advance), keys
        return arriving[None].batches(report, advance), keys


@dataclass(frozen=True)
class ShardResult:
    """A finished shard, with what was learnt while it was written."""

    shard: Shard
    problems: Problems
    # Its part of the row index, encoded. None for a shard of the last commit, whose index has it.
    index: bytes | None = None
    sheet: bytes | None = None
    overlaps: tuple[Overlap, ...] = ()

    def encode(self) -> bytes:
        return dumps(msgspec.to_builtins(self, str_keys=True)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "ShardResult | None":
        try:
            return msgspec.convert(loads(data), cls, str_keys=True)
        except (ValueError, msgspec.MsgspecError):
            return None


@dataclass(frozen=True)
class Written:
    """All of a dataset's shards in order, once those that changed are staged."""

    shards: tuple[Shard, ...]
    # What each of them found.
    problems: tuple[Problems, ...]
    index: pa.Table
    sheet: bytes | None
    overlaps: tuple[Overlap, ...]
    # How many have new files.
    count: int


Encoder = Callable[[ShardPlan, str, Advance], ShardResult]


def encode_shard(plan: ShardPlan, folder: str, advance: Advance) -> ShardResult:
    """Write the shard into a local folder, as one file for each format, named after the format."""
    plan, old = plan.apart()
    try:
        return _encode(plan, old, folder, advance)
    except Exception as error:
        if old and not isinstance(error, CancelledError):  # Its labels were read before its check.
            require_whole(old.store, old.shard.files["parquet"])
        raise


def _encode(plan: ShardPlan, old: OldPictures | None, folder: str, advance: Advance) -> ShardResult:
    schema = schema_of(plan.features)
    problems = Problems()
    values, counts = ValueDigest(digest(plan.features)), Counts()
    overlaps, histories = Overlaps(), dict[str, str]()
    batches, file_keys = plan.read(problems.append, overlaps, advance)
    indexer = RowIndexer(plan.split, plan.label, plan.indexing, file_keys, old and old.index)
    sheet_rows = None
    if plan.sheet_tables:  # Only this shard needs Pillow's drawing.
        from cocoshard.drawing import ContactSheetRows

        sheet_rows = ContactSheetRows(len(plan))
    with explained("write a shard in", os.path.dirname(folder)):
        with ExitStack() as stack:
            ends = old.group_ends() if old else ()
            writers = [
                stack.enter_context(batch_writer(form, os.path.join(folder, form), schema, ends))
                for form in plan.formats
            ]
            for batch in batches:
                batch = _without_claims(batch, histories)
                counts.add(batch)
                indexer.add(batch)
                if sheet_rows:
                    sheet_rows.add(batch)
                for name in batch.schema.names:
                    values.add(name, batch[name])
                for writer in writers:
                    writer.write_batch(batch)
                del batch  # Or it would be in memory beside the next.
        pictures = old.shard.pictures if old else values.of_pictures()
        content = values.hexdigest(pictures)
        counts.arrow_bytes += int(entries_of(old.index)["size"].sum()) if old else 0
        files = dict(plan.old_files) if content == plan.old_digest else {}
        for form in plan.formats:
            if counts.rows and form not in files:
                path = paths.shard_path(form, plan.split, plan.label, plan.generation, content)
                files[form] = File(path, *_finished(os.path.join(folder, form), old))
        claims = _write_claims(plan, histories, folder)
    totals = (counts.rows, counts.arrow_bytes, counts.objects, dict(sorted(counts.classes.items())))
    shard = Shard(
        plan.split,
        plan.label,
        plan.first_id,
        plan.key,
        content,
        *totals,
        files,
        plan.source_keys,
        claims,
        pictures,
    )
    sheet = (
        sheet_rows.draw(plan.indexing.class_names, plan.sheet_tables or {}) if sheet_rows else None
    )
    return ShardResult(
        shard, problems, encode_index(indexer.table()), sheet, tuple(overlaps.values())
    )


def _finished(path: str, pictures: OldPictures | None) -> tuple[int, str]:
    """The size and checksum of a written file, once any old pictures are in it."""
    if pictures:
        return pictures.splice_into(path)
    with open(path, "rb") as file:
        return measure(file)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RowsAtHand(ShardPlan):
    batches: Iterable[pa.RecordBatch]
    file_keys: FileKeys
    count: int

    def __len__(self) -> int:
        return self.count

    def read(
        self, report: Report, overlaps: Overlaps, advance: Advance
    ) -> tuple[Iterator[pa.RecordBatch], FileKeys]:
        return iter(self.batches), self.file_keys


def encode_again(
    dataset: Dataset,
    shard: Shard,
    batches: Iterable[pa.RecordBatch],
    generation: int,
    folder: str,
    to_draw: int = 0,
) -> ShardResult:
    """Encode some of a shard's rows as they are. To get a contact sheet, say how many they are."""
    manifest, index = dataset.manifest, dataset.index_of(shard)
    if manifest.sources:
        batches = StoredRows.of(dataset, shard).batches_with_claims(batches)
    plan = _RowsAtHand(
        split=shard.split,
        label=shard.label,
        first_id=shard.first_id,
        key=shard.key,
        arriving={},
        source_keys=shard.source_keys,
        features=manifest.features,
        indexing=dataset.indexing(),
        formats=(manifest.main_format,),
        generation=generation,
        sheet_tables=dataset.tables() if to_draw else None,
        batches=batches,
        file_keys=file_keys_in(index),
        count=to_draw,
    )
    return encode_shard(plan, folder, ignore)


def _without_claims(batch: pa.RecordBatch, histories: dict[str, str]) -> pa.RecordBatch:
    """The rows as they are published. Their claims go to `histories`, by their images' ids."""
    if CLAIMS not in batch.schema.names:
        return batch
    ids = batch["image_id"].cast(pa.string()).to_pylist()
    histories.update((k, v) for k, v in zip(ids, batch[CLAIMS].to_pylist(), strict=True) if v)
    return batch.drop_columns(CLAIMS)


def _write_claims(plan: ShardPlan, histories: Mapping[str, str], folder: str) -> File | None:
    if not histories:
        return None
    content = checksum(data := encode_claims(histories))
    if plan.old_claims and plan.old_claims.checksum == content:
        return plan.old_claims
    Path(folder, "claims").write_bytes(data)
    return File(
        paths.attachment_path("claims", "history", plan.generation, content), len(data), content
    )


def write_shard(
    plan: ShardPlan, store: Store, advance: Advance = ignore, encode: Encoder = encode_shard
) -> ShardResult:
    """Finish the shard locally, stage it, and then leave the receipt that a resumed build finds."""
    with store.workspace(paths.staging_folder(plan.generation)) as folder:
        written = encode(plan, folder, advance)
        for name, file in plan.new_files(written.shard).items():
            store.put(os.path.join(folder, name), paths.staged_path(plan.generation, file))
    store.write(plan.receipt_path, written.encode())
    return written


@dataclass
class Counts:
    """Counts rows, objects and classes as batches go by."""

    rows: int = 0
    arrow_bytes: int = 0
    objects: int = 0
    classes: Counter[int] = field(default_factory=Counter)

    def add(self, batch: pa.RecordBatch) -> None:
        self.rows += batch.num_rows
        self.arrow_bytes += batch.nbytes
        self.objects += len(batch["objects"].field("category").flatten())
        found, counts = np.unique(counted_objects(batch)[0], return_counts=True)
        self.classes.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
