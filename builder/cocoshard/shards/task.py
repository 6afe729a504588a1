"""The unit of work and of retry: one shard, from its plan to its staged files."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import msgspec
import xxhash

from cocoshard.base.problems import Problem
from cocoshard.base.progress import Advance, ignore
from cocoshard.base.values import Record, digest, dumps, loads
from cocoshard.base.version import VERSION
from cocoshard.join.batches import Conversion, to_batches
from cocoshard.join.rows import Rows
from cocoshard.output import paths
from cocoshard.output.digest import ValueDigest
from cocoshard.output.features import features_of, with_features
from cocoshard.output.manifest import FORMAT_VERSION, File, Format, Shard
from cocoshard.output.writers import batch_writer, measure
from cocoshard.shards.sheet import SheetRows
from cocoshard.shards.tally import Tally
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
class Written:
    shard: Shard
    problems: tuple[Problem, ...]
    sheet: bytes | None = None

    def encode(self) -> bytes:
        return dumps(msgspec.to_builtins(self, str_keys=True)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Written | None":
        try:
            return msgspec.convert(loads(data), cls, str_keys=True)
        except (ValueError, msgspec.MsgspecError):
            return None


Encoder = Callable[[ShardPlan, str, Advance], Written]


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
    stamps = [entry[:3] for entry in (*rows.pictures, *rows.masks) if entry]
    hasher.update(dumps([rows.source_splits, rows.metadata_keys, stamps]).encode())
    for part in rows.files:
        file = part.file
        about = [file.path, file.role, sorted(file.usual_for), list(file.class_names.items())]
        hasher.update(dumps([*about, len(part.images), len(part.annotations)]).encode())
        for array in (
            part.images.hashes,
            part.image_rows,
            part.annotations.hashes,
            part.annotation_rows,
        ):
            hasher.update(array.tobytes())
    return hasher.hexdigest()


def encode_shard(plan: ShardPlan, folder: str, advance: Advance) -> Written:
    """Write the shard into a local folder, as one file for each format, named after the format."""
    conversion = plan.conversion
    features = features_of(conversion.schema.arrow_schema(), conversion.class_names)
    schema = with_features(conversion.schema.arrow_schema(), features)
    problems: list[Problem] = []
    values, tally = ValueDigest(digest(features)), Tally()
    sheet_rows = SheetRows(len(plan.rows)) if plan.sheet_tables else None
    with explained("write a shard in", os.path.dirname(folder)):
        with ExitStack() as stack:
            writers = [
                stack.enter_context(batch_writer(form, os.path.join(folder, form), schema))
                for form in plan.formats
            ]
            for batch in to_batches(plan.rows, conversion, problems.append, advance):
                tally.add(batch)
                if sheet_rows:
                    sheet_rows.add(batch)
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    values.add(name, column)
                for writer in writers:
                    writer.write_batch(batch)
        content = values.hexdigest()
        files = dict(plan.old_files) if content == plan.old_digest else {}
        for form in plan.formats if tally.rows else ():
            if form not in files:
                path = paths.shard_path(form, plan.split, plan.label, plan.generation, content)
                with open(os.path.join(folder, form), "rb") as file:
                    files[form] = File(path, *measure(file))
    counts = (tally.rows, tally.arrow_bytes, tally.objects, dict(sorted(tally.classes.items())))
    shard = Shard(plan.split, plan.label, plan.rows.ids[0], plan.key, content, *counts, files)
    sheet = sheet_rows.draw(conversion.class_names, plan.sheet_tables or {}) if sheet_rows else None
    return Written(shard, tuple(problems), sheet)


def write_shard(
    plan: ShardPlan, store: Store, advance: Advance = ignore, encode: Encoder = encode_shard
) -> Written:
    """Finish the shard locally, stage it, and then leave the receipt that a resumed build finds."""
    with store.workspace(paths.staging_folder(plan.generation)) as folder:
        written = encode(plan, folder, advance)
        for form, file in written.shard.files.items():
            if file != plan.old_files.get(form):
                store.put(os.path.join(folder, form), paths.staged_path(plan.generation, file))
    store.write(plan.receipt_path, written.encode())
    return written
