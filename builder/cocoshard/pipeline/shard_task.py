"""The unit of work and of retry: one shard, from its plan to its staged files."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from cocoshard.base.problems import Problem
from cocoshard.base.progress import Advance, ignore
from cocoshard.base.values import Record, digest, dumps, loads
from cocoshard.base.version import VERSION
from cocoshard.dataset import paths
from cocoshard.dataset.features import features_of, with_features
from cocoshard.dataset.manifest import FORMAT_VERSION, File, Format, Shard
from cocoshard.dataset.row_index import RowIndexer, encode_index
from cocoshard.dataset.shard_writer import batch_writer, measure
from cocoshard.join.rows import Rows
from cocoshard.pipeline.batches import Conversion, to_batches
from cocoshard.schema.objects import counted_objects
from cocoshard.storage.faults import explained
from cocoshard.storage.store import Store


@dataclass(frozen=True, eq=False)
class ShardPlan:
    split: str
    label: str
    key: str
    rows: Rows
    conversion: Conversion
    formats: tuple[Format, ...]
    generation: int
    # The digest of the shard that this one replaces, and those of its files that are in place.
    # They are kept if the rows turn out the same, as after a `touch` or a reformatted JSON.
    old_digest: str | None = None
    old_files: dict[Format, File] = field(default_factory=dict)
    # The source's category tables, in the one plan whose rows illustrate the card.
    sheet_tables: dict[str, Record] | None = None

    @property
    def receipt_path(self) -> str:
        return f"{paths.staging_folder(self.generation)}/{self.split}-{self.label}-{self.key}"


@dataclass(frozen=True)
class ShardResult:
    shard: Shard
    problems: tuple[Problem, ...]
    # Its part of the row index, encoded.
    index: bytes
    sheet: bytes | None = None

    def encode(self) -> bytes:
        return dumps(msgspec.to_builtins(self, str_keys=True)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "ShardResult | None":
        try:
            return msgspec.convert(loads(data), cls, str_keys=True)
        except (ValueError, msgspec.MsgspecError):
            return None


Encoder = Callable[[ShardPlan, str, Advance], ShardResult]


def shard_key(rows: Rows, conversion: Conversion) -> str:
    """A digest of everything that goes into a shard, made without reading an image."""
    schema = conversion.schema
    settings = [
        FORMAT_VERSION,
        VERSION,
        conversion.exif,
        conversion.home_split,
        schema.objects.masks,
    ]
    values = ValueDigest(
        digest([*settings, features_of(schema.arrow_schema(), conversion.class_names)])
    )
    for name, column in rows.metadata.items():
        values.add(name, column)
    hasher = xxhash.xxh3_128(values.hexdigest().encode())
    stamps = [entry[:3] for entry in (*rows.image_files, *rows.masks) if entry]
    hasher.update(dumps([rows.source_splits, rows.metadata_keys, stamps]).encode())
    for part in rows.files:
        file = part.file
        about = [file.path, file.role, sorted(file.usual_for), list(file.class_names.items())]
        boxes = [file.box_format, file.has_rotation, file.checks_boxes]
        hasher.update(dumps([*about, *boxes, len(part.images), len(part.annotations)]).encode())
        for array in (
            part.images.hashes,
            part.image_rows,
            part.annotations.hashes,
            part.annotation_rows,
        ):
            hasher.update(array.tobytes())
    return hasher.hexdigest()


def encode_shard(plan: ShardPlan, folder: str, advance: Advance) -> ShardResult:
    """Write the shard into a local folder, as one file for each format, named after the format."""
    conversion = plan.conversion
    features = features_of(conversion.schema.arrow_schema(), conversion.class_names)
    schema = with_features(conversion.schema.arrow_schema(), features)
    problems: list[Problem] = []
    values, counts = ValueDigest(digest(features)), Counts()
    indexer = RowIndexer(
        plan.split, plan.label, conversion.home_split, conversion.class_names, plan.rows.image_files
    )
    sheet_rows = None
    if plan.sheet_tables:  # Only this shard needs Pillow's drawing.
        from cocoshard.drawing.contact_sheet import ContactSheetRows

        sheet_rows = ContactSheetRows(len(plan.rows))
    with explained("write a shard in", os.path.dirname(folder)):
        with ExitStack() as stack:
            writers = [
                stack.enter_context(batch_writer(form, os.path.join(folder, form), schema))
                for form in plan.formats
            ]
            for batch in to_batches(plan.rows, conversion, problems.append, advance):
                counts.add(batch)
                indexer.add(batch)
                if sheet_rows:
                    sheet_rows.add(batch)
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    values.add(name, column)
                for writer in writers:
                    writer.write_batch(batch)
        content = values.hexdigest()
        files = dict(plan.old_files) if content == plan.old_digest else {}
        for form in plan.formats if counts.rows else ():
            if form not in files:
                path = paths.shard_path(form, plan.split, plan.label, plan.generation, content)
                with open(os.path.join(folder, form), "rb") as file:
                    files[form] = File(path, *measure(file))
    totals = (counts.rows, counts.arrow_bytes, counts.objects, dict(sorted(counts.classes.items())))
    shard = Shard(plan.split, plan.label, plan.rows.ids[0], plan.key, content, *totals, files)
    sheet = sheet_rows.draw(conversion.class_names, plan.sheet_tables or {}) if sheet_rows else None
    return ShardResult(shard, tuple(problems), encode_index(indexer.table()), sheet)


def write_shard(
    plan: ShardPlan, store: Store, advance: Advance = ignore, encode: Encoder = encode_shard
) -> ShardResult:
    """Finish the shard locally, stage it, and then leave the receipt that a resumed build finds."""
    with store.workspace(paths.staging_folder(plan.generation)) as folder:
        written = encode(plan, folder, advance)
        for form, file in written.shard.files.items():
            if file != plan.old_files.get(form):
                store.put(os.path.join(folder, form), paths.staged_path(plan.generation, file))
    store.write(plan.receipt_path, written.encode())
    return written


@dataclass
class Counts:
    """Of rows, objects and classes, as batches go by."""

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


class ValueDigest:
    def __init__(self, seed: str = "") -> None:
        self._seed = seed
        self._streams: dict[tuple[str, ...], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self._counts: Counter[tuple[str, ...]] = Counter()

    def add(self, name: str, array: pa.Array) -> None:
        self._add((name,), array)

    def _add(self, path: tuple[str, ...], array: pa.Array) -> None:
        if array.null_count:
            nulls = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
            self._update(path, "nulls", (nulls + self._counts[path]).tobytes())
        self._counts[path] += len(array)
        array, kind = array.drop_null() if array.null_count else array, array.type
        if not len(array):
            return
        if pa.types.is_struct(kind):
            for member, child in zip(kind, array.flatten(), strict=True):
                self._add((*path, member.name), child)
        elif pa.types.is_fixed_size_list(kind):
            self._add((*path, ""), array.flatten())
        elif pa.types.is_list(kind):
            self._update(path, "lengths", np.diff(array.offsets.to_numpy()).tobytes())
            self._add((*path, ""), array.flatten())
        elif pa.types.is_string(kind) or pa.types.is_binary(kind):
            _, offset_buffer, data = array.buffers()
            offsets = np.frombuffer(offset_buffer, np.int32, len(array) + 1, 4 * array.offset)
            self._update(path, "lengths", np.diff(offsets).tobytes())
            self._update(path, "values", memoryview(data or b"")[offsets[0] : offsets[-1]])
        else:
            self._update(path, "values", array.to_numpy(zero_copy_only=False).view(np.uint8).data)

    def _update(self, path: tuple[str, ...], part: str, data: bytes | memoryview) -> None:
        self._streams[(part, *path)].update(data)

    def hexdigest(self) -> str:
        streams = sorted((key, stream.hexdigest()) for key, stream in self._streams.items())
        return xxhash.xxh3_128_hexdigest(ascii((self._seed, streams)).encode())
