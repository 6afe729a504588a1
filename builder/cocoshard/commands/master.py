"""`cocoshard master`, which stands in for a script and is not part of the Python interface.

It writes a Parquet row for each row of the metadata table, with COCO as JSON text. The table, the
JSON and the image files are read and matched as in a build. The rows are not a build's, since this
format keeps the table's order and repeats, and each cell and record as written.
"""

import os
import re
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from cocoshard.base.errors import CocoshardError, DatasetError, SourceError
from cocoshard.base.options import PathLike, SourceOptions, SplitPath, StorageOptions
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Problem, ignore_note
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import Advance, progress, silenced
from cocoshard.base.text import as_unicode, listed, shown
from cocoshard.base.values import INT64, is_int_text, loads
from cocoshard.base.workers import WORTH_HELPERS, for_each, spread, workers
from cocoshard.dataset.publish import MARKER_START, MARKER_TEXT
from cocoshard.dataset.shards import ShardReader
from cocoshard.rows.arrays import indices
from cocoshard.rows.image_header import read_header
from cocoshard.rows.records import to_float
from cocoshard.sources.annotations import read_annotations
from cocoshard.sources.coco.json_text import Records
from cocoshard.sources.coco.survey import Document
from cocoshard.sources.files.listing import Listing, list_source
from cocoshard.sources.files.tree import read_entries, require_unchanged
from cocoshard.sources.image_files import find_images
from cocoshard.sources.table.matching import KeyIndex, images_of_rows
from cocoshard.sources.table.reading import Table, read_table
from cocoshard.storage.faults import explained
from cocoshard.storage.local import PARTIAL, clear_partial_files
from cocoshard.storage.locations import open_store
from cocoshard.storage.store import Store

_TABLE, _ANNOTATIONS, _IMAGE_FOLDER = "metadata.csv", "world_annotations.json", "world_images"
_PLACE_COLUMNS = ("country", "state", "zone", "region")
_SCHEMA = pa.schema(
    {
        "image_id": pa.int64(),
        **dict.fromkeys(("filename", *_PLACE_COLUMNS), pa.string()),
        "width": pa.int64(),
        "height": pa.int64(),
        "image_bytes": pa.binary(),
        "coco_annotations": pa.string(),
        "coco_categories": pa.string(),
    }
)
# Each batch becomes a row group.
_BATCH_BYTES = 16 << 20
# About this much of the JSON is spelled anew in one task.
_TASK_BYTES = 2 << 20
_SHARD_NAME = "all-{:05d}.parquet"
_SHARD = re.compile(r"all-[0-9]{5,}\.parquet")
# Dictionaries and statistics of images and annotations would cost time and save nothing.
_SMALL_COLUMNS = [n for n in _SCHEMA.names if n not in ("image_bytes", "coco_annotations")]


@dataclass(frozen=True)
class MasterResult:
    output: str
    shards: int
    written: int
    skipped_not_in_coco: int
    skipped_missing_image_file: int
    details: tuple[Problem, ...] = field(repr=False)


def master(
    src_root: PathLike,
    out_dir: PathLike,
    *,
    rows_per_shard: int = 256,
    strict_filenames: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> MasterResult:
    """Write the files of the master-Parquet script. `docs/master.md` describes them."""
    store = open_store(out_dir, storage_options)
    with silenced(quiet), workers():
        _require_room(store)
        join = _Join(_list(src_root, storage_options), strict_filenames)
        with progress("Writing", len(join.rows)) as advance:
            shards = _write_shards(store, join.batches(rows_per_shard), advance)
    unlisted = [p for p in join.skipped if p.code == Code.METADATA_UNMATCHED_ROW]
    missing = [p for p in join.skipped if p.code != Code.METADATA_UNMATCHED_ROW]
    details = (*unlisted, *missing, *join.doubts)
    return MasterResult(store.url, shards, join.written, len(unlisted), len(missing), details)


def _list(root: PathLike, storage_options: StorageOptions) -> Listing:
    listing = list_source(root, SourceOptions(), storage_options)
    lacking = [name for name in (_TABLE, _ANNOTATIONS) if name not in listing.tree.files]
    if not listing.tree.has_folder(_IMAGE_FOLDER):
        lacking.append(f"file in {_IMAGE_FOLDER}/")
    if lacking:
        raise SourceError(
            f"{listing.location} has no {' and no '.join(lacking)}. Check --src_root, or use "
            "cocoshard build, which reads other layouts."
        )
    listing.annotations = [SplitPath(None, _ANNOTATIONS)]
    listing.images = [SplitPath(None, _IMAGE_FOLDER)]
    return listing


class _Join:
    """The table's rows that have an image record and a file. If `strict`, another is an error."""

    @gc_paused()
    def __init__(self, listing: Listing, strict: bool) -> None:
        self._strict, self.written = strict, 0
        self.skipped: list[Problem] = []
        self._inputs = listing.tree.files[_TABLE], listing.tree.files[_ANNOTATIONS]
        table = read_table(self._inputs[0], "filename", None, ignore_note, key_remedy="'filename'")
        self._table = table
        self._cells = [list(table.keys), *(_place_column(table, name) for name in _PLACE_COLUMNS)]
        (file,), _ = read_annotations(listing, ignore_note)
        problems: list[Problem] = []
        images = find_images(listing, [file], problems.append, ignore_note)
        self.doubts = [p for p in problems if p.code == Code.REPEATED_FILE_NAME]
        causes = {problem.image_id: Code(problem.code) for problem in reversed(problems)}
        index, self._ids = KeyIndex(images, np.arange(len(images.ids))), list(images.ids)
        self.rows: dict[int, int] = {}  # The image of each of the table's rows that has one.
        for row, fits in enumerate(images_of_rows(table, images, index)):
            if not fits:
                self._skip(row, Code.METADATA_UNMATCHED_ROW, f"is not in {_ANNOTATIONS}")
                continue
            image = fits[-1]  # As in the script, the last of several records with one name counts.
            if not images.has_file[image]:
                self._skip(row, causes[self._ids[image]], f"has no usable file in {_IMAGE_FOLDER}")
            elif is_int_text(self._ids[image]):
                self.rows[row] = image
            else:
                raise SourceError(
                    f"{_ANNOTATIONS}: the image {shown(images.names[image])} has the id "
                    f"{shown(self._ids[image])}, and this format needs a 64-bit integer. Renumber "
                    "the images, or use cocoshard build, which takes any id."
                )
        self._document, self._files = file.document, images.entries
        # Each image's position in the JSON's `images`. One that is listed twice has its first.
        self._records = np.unique(images.items[file.path], return_index=True)[1]

    def _skip(self, row: int, code: Code, fault: str) -> None:
        key, line = as_unicode(self._table.keys[row]), self._table.lines[row]
        problem = Problem(code, _TABLE, key, f"line {line}: {shown(key)} {fault}")
        if self._strict:
            raise SourceError(
                f"{problem}. Nothing was written. Mend it, or go on without --strict_filenames."
            )
        self.skipped.append(problem)

    def batches(self, rows_per_shard: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each batch of the output, after the number of its shard."""
        categories = _json_text(self._document.tables.get("categories") or [], "the categories")
        images, pending, size = indices(self.rows.values()), [], 0
        files = read_entries(self._files.take(images))
        texts = _annotation_texts(self._document, self._records[images])
        for row, file, annotations in zip(self.rows, files, texts, strict=True):
            if not read_header(file):
                self._skip(row, Code.UNREADABLE_IMAGE, "is a file, but not an image")
                continue
            pending.append((row, file, annotations, categories))
            size += len(file) + len(annotations) + len(categories)
            self.written += 1
            if size >= _BATCH_BYTES or self.written % rows_per_shard == 0:
                yield (self.written - 1) // rows_per_shard, self._batch(pending)
                pending, size = [], 0
        if pending:
            yield self.written // rows_per_shard, self._batch(pending)
        require_unchanged(self._inputs)
        if not self.written:
            reason = (
                f"all were skipped, such as {self.skipped[0]}" if self.skipped else "it has none"
            )
            raise SourceError(f"{_TABLE} gives no rows to write: {reason}. Check the source.")

    def _batch(self, pending: Sequence[tuple[int, bytes, bytes, bytes]]) -> pa.RecordBatch:
        rows, *contents = zip(*pending, strict=True)
        images = [self.rows[row] for row in rows]
        records = list(map(loads, self._document.images.take(self._records[images]).read()))
        ids = [int(self._ids[image]) for image in images]
        cells = ([column[row] for row in rows] for column in self._cells)
        sides = ([_side(record.get(key)) for record in records] for key in ("width", "height"))
        return pa.record_batch([ids, *cells, *sides, *contents], schema=_SCHEMA)


def _place_column(table: Table, name: str) -> Sequence[str | None]:
    header = name if name in table.columns else {h.lower(): h for h in table.columns}.get(name)
    if header:
        return table.text(header)
    if name == "region":
        return [""] * len(table.keys)
    raise SourceError(
        f"{_TABLE} has no column named {name!r}. Its columns are "
        f"{listed(map(shown, table.columns), 20)}. Add it; its cells may be blank."
    )


def _annotation_texts(document: Document, images: Indices) -> Iterator[bytes]:
    """Each image's annotations as JSON. Parsing them is much of the work, so all cores share it."""
    order = np.argsort(document.owners, kind="stable")
    # An image's annotations are `order[starts[image] : starts[image + 1]]`.
    starts = np.searchsorted(document.owners[order], np.arange(len(document.image_ids) + 1))
    sizes = np.diff(np.append(0, document.annotations.lengths[order].cumsum())[starts])[images]
    cuts = np.flatnonzero(np.diff(sizes.cumsum() // _TASK_BYTES)) + 1

    def task(own: Indices) -> tuple[Records, Indices]:
        positions = np.concatenate([order[starts[image] : starts[image + 1]] for image in own])
        return document.annotations.take(positions).for_helpers(), starts[own + 1] - starts[own]

    tasks = (task(own) for own in np.split(images, cuts) if len(own))
    return chain.from_iterable(spread(_lists_as_json, tasks, sizes.sum() > WORTH_HELPERS))


@gc_paused()
def _lists_as_json(task: tuple[Records, Indices]) -> list[bytes]:
    """Make JSON lists of consecutive annotations, each with as many as its count says."""
    records, counts = task
    texts = iter(records.read())
    lists = (loads(b"[%b]" % b",".join(islice(texts, count))) for count in counts.tolist())
    return [_json_text(own, "the annotations of an image") for own in lists]


def _json_text(records: Any, what: str) -> bytes:
    try:
        return orjson.dumps(records)
    except orjson.JSONEncodeError as error:
        raise SourceError(
            f"{_ANNOTATIONS}: orjson, which this format is written with, cannot write {what} "
            f"({error}): {shown(records, 200)}. Mend the value, or use cocoshard build, which "
            "keeps any."
        ) from None


def _side(value: Any) -> int:
    """An image's width or height, or -1 if its record has no usable one."""
    number = to_float(value)
    return int(number) if number is not None and abs(number) < INT64.stop else -1


def _require_room(store: Store) -> None:
    """Refuse to replace a file that neither the script nor this command wrote."""

    def require_ours(path: str) -> None:
        if store.read(path, 0, len(MARKER_START)) == MARKER_START:
            return
        with suppress(DatasetError):
            if ShardReader(store, path).schema().names == _SCHEMA.names:
                return
        raise DatasetError(
            f"{store.locate(path)} is not a shard of the master format, and is in the way. "
            "Move it, or choose another --out_dir."
        )

    for_each(require_ours, sorted(_shards_in(store)), min(8, store.threads))


def _write_shards(
    store: Store, batches: Iterator[tuple[int, pa.RecordBatch]], advance: Advance
) -> int:
    """Finish the shards out of sight, put them in place of the old ones, and count them."""
    # This also takes away the staged files of a run that is still going, which then fails.
    clear_partial_files(store)
    staging = PARTIAL + uuid.uuid4().hex
    staged: dict[str, str] = {}  # Where each shard waits, with no ending that a glob would find.
    try:
        with store.workspace(staging) as folder:
            for number, group in groupby(batches, lambda item: item[0]):
                name, local = _SHARD_NAME.format(number), os.path.join(folder, "shard")
                with explained("write", store.locate(name)):
                    _write(local, (batch for _, batch in group), advance)
                staged[name] = f"{staging}/{number}"
                store.put(local, staged[name])
        if set(staged.values()) - store.sizes(staging).keys():
            raise DatasetError(f"Another run began to write to {store.url}, so this one stopped.")
        # The format fixes the names, so the first shard is itself the marker until the rest are in.
        first, *rest = staged
        store.write(first, MARKER_TEXT)
        for_each(lambda name: store.move(staged[name], name), rest, store.threads)
        for_each(store.delete, _shards_in(store) - staged.keys(), store.threads)
        store.move(staged[first], first)
    finally:
        with suppress(CocoshardError):
            store.delete_folder(staging)
    return len(staged)


def _write(path: str, batches: Iterator[pa.RecordBatch], advance: Advance) -> None:
    options = {"use_dictionary": _SMALL_COLUMNS, "write_statistics": _SMALL_COLUMNS[:-1]}
    with (
        pa.OSFile(os.fsencode(path), "wb") as sink,
        pq.ParquetWriter(sink, _SCHEMA, compression="zstd", **options) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        batch = next(batches, None)
        while batch is not None:
            # One batch is compressed while the next is read.
            written = pool.submit(writer.write_batch, batch)
            advance(batch.num_rows)
            batch = next(batches, None)
            written.result()


def _shards_in(store: Store) -> set[str]:
    return set(filter(_SHARD.fullmatch, store.sizes("")))
