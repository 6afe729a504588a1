"""A table by itself, as a source that gives cells to a dataset's images."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import Self

from cocoshard.base.errors import SourceError, without_secrets
from cocoshard.base.options import TABLE_FORMAT, AnySource, SourceOptions, StorageOptions
from cocoshard.base.packed import Indices, Integers, Texts
from cocoshard.base.problems import Problems, Report
from cocoshard.base.text import shown
from cocoshard.base.values import digest, loads
from cocoshard.dataset.features import features_of
from cocoshard.dataset.manifest import Origin
from cocoshard.dataset.row_hashes import ValueDigest
from cocoshard.rows.arrays import InexactError, as_column, is_number, recast_batch, to_values
from cocoshard.rows.columns import ROW_COLUMNS, SOURCE_NAME, ObjectSchema, RowSchema
from cocoshard.sources.files.listing import Listing, lone_file
from cocoshard.sources.files.tree import Entry
from cocoshard.sources.origin import default_name, new_origin
from cocoshard.sources.pictureless import Joined, KnownImages, Pictureless
from cocoshard.sources.source import Images, PlacedBatch, Rows, Source
from cocoshard.sources.table.matching import Matches
from cocoshard.sources.table.reading import LONE_SUFFIXES, Table
from cocoshard.sources.table_columns import join_metadata

# The options that say how a table is read.
TABLE_OPTIONS = ("metadata_key", "metadata_encoding")
# Parquet and JSON Lines with any of these are another program's dataset, and no table.
_OBJECTS = r"\w*box\w*|objects|annotations|faces"
_NO_OBJECTS = ObjectSchema(pa.int64(), pa.int64(), None, "none", False, ())
_BATCH_ROWS = 4096


def find_table(source: AnySource, storage: StorageOptions) -> Entry | None:
    """The source's file, if it is a table by itself."""
    if not isinstance(source, str | os.PathLike):
        return None
    if (entry := lone_file(os.fsdecode(source), LONE_SUFFIXES, storage)) is None:
        return None
    path, store = entry.path.lower(), entry.volume.store
    if path.endswith(".parquet"):
        with suppress(pa.ArrowException), store.open_ranges(entry.address, entry.size) as file:
            nested = (f for f in pq.read_schema(file) if not pa.types.is_string(f.type))
            text = " ".join(f"{f.name} {f.type}" for f in nested if not is_number(f.type))
            return None if re.search(rf"\b({_OBJECTS}|\w*binary)\b", text, re.I) else entry
    if path.endswith(".jsonl"):
        head = next(entry.volume.blocks(entry), b"").decode(errors="ignore")
        return None if re.search(rf'"({_OBJECTS})"\s*:\s*[\[{{]', head, re.I) else entry
    return entry


def table_name(location: str | os.PathLike[str]) -> str:
    """What a table is called in a dataset, if it is given no name."""
    return posixpath.splitext(default_name(location))[0]


@dataclass(frozen=True, kw_only=True)
class ListedTable(Pictureless):
    listing: Listing

    @classmethod
    def of(cls, location: AnySource, entry: Entry, given: SourceOptions) -> "ListedTable":
        options = SourceOptions(**{name: getattr(given, name) for name in TABLE_OPTIONS})
        # As if `--metadata` named it, so that a workbook without a key is an error.
        listing = Listing(without_secrets(os.fsdecode(location)), replace(options, metadata="."))
        listing.tree.files.add([entry])
        listing.metadata = entry.path
        return cls(location=listing.location, options=options, listing=listing)

    def fingerprint(self) -> str:
        return self.listing.fingerprint()

    def join(
        self, known: KnownImages, earlier: Origin | None, only: str | None, columns: pa.Schema
    ) -> Joined:
        listing, problems, notes = self.listing, Problems(), list[str]()
        listing.text_columns = frozenset(f.name for f in columns if f.type == pa.string())
        # An earlier table's column had to make way for an image's key, and so does this one.
        taken = ROW_COLUMNS | {n for n in columns.names if f"metadata_{n}" in columns.names}
        places = [("", split) for split in set(known.splits)]
        narrow = partial(_narrow, known)
        table = join_metadata(listing, known, places, taken, problems.append, notes.append, narrow)
        items, key = np.flatnonzero(table.has_row), str(table.key)
        if not len(items):
            raise SourceError(f"{self.location} has no rows, so there is nothing to add.")
        # The key only finds the image, so it changes no column.
        table.columns.pop(table.names[key] or "", None)
        if not table.columns:
            raise SourceError(
                f"{self.location} has no column but its key {shown(key)}, so there is nothing to "
                "add. To take images out, use `cocoshard remove --image`."
            )
        typed = [_typed(name, own.take(items), columns) for name, own in table.columns.items()]
        fields, cells = zip(*typed, strict=True)
        schema = RowSchema(pa.int64(), (), _NO_OBJECTS, None, None, fields).arrow_schema()
        names = table.names | {key: None}
        origin = new_origin(
            self.location,
            self.options,
            (),
            {},
            image_keys=(),
            empty_masks=False,
            table_key=key,
            table_columns=names,
            format=TABLE_FORMAT,
        )
        index = known.index.select(["image_id", "file_name", "split"]).take(items)
        source = Source(
            location=self.location,
            options=self.options,
            schema=schema,
            class_names=(),
            rows=_CellRows(schema, items, index, pa.record_batch(list(cells), pa.schema(fields))),
            origin=origin,
            tables={},
            problems=problems,
            notes=tuple(notes),
            names_splits=True,
            inputs=tuple(listing.tree.files.entries),
        )
        return Joined(source, {item: item for item in items.tolist()})


def _narrow(known: KnownImages, table: Table, matches: Matches) -> None:
    """Tell namesakes apart as an export's table does. A row that still fits several fits none."""
    if not table.key_is_id:
        for row, item in known.as_exported(table.keys, [None] * len(table.keys)).items():
            matches.put(row, [item])
    if SOURCE_NAME in table.columns:
        sources = set(known.index[SOURCE_NAME].unique().to_pylist())
        for row, source in enumerate(table.text(SOURCE_NAME)):
            if source in sources:
                matches.put(row, [n for n in matches.get(row) if source in known.sources_of(n)])
    doubted = {}
    for row, fits in list(matches.several.items()):
        contents = {known.index["image_hash"][item].as_py() or item for item in fits}
        if len({known.names[item] for item in fits}) < len(contents):
            doubted[table.keys[row]] = known.paths[fits[0]]
            matches.put(row, ())
    if doubted and not matches.count():
        key, path = next(iter(doubted.items()))
        raise SourceError(
            f"The keys of {table.name} each fit several images, so nothing was changed. Write "
            f"{shown(key)} with its source and folder, as in {shown(path)}, or add a column "
            "`source_name` or `split`."
        )


def _typed(name: str, cells: pa.Array, columns: pa.Schema) -> tuple[pa.Field, pa.Array]:
    """A column in the type that the other sources give it, if that holds each of its values."""
    own = pa.field(name, cells.type), cells
    if name not in columns.names:
        return own
    field, values = columns.field(name), to_values(cells)
    with suppress(InexactError, ValueError, TypeError, AttributeError, pa.ArrowException):
        if (feature := features_of(pa.schema([field]), ())[name]) and "names" in feature:
            labels = feature["names"]
            numbers = [labels.index(v) if type(v) is str else v for v in values]
            is_label = all(n is None or (type(n) is int and 0 <= n < len(labels)) for n in numbers)
            return (field, pa.array(numbers, field.type)) if is_label else own
        cast = as_column(cells, field.type)
        if pa.types.is_nested(field.type):  # A spreadsheet has such a cell as JSON.
            values = [loads(value) if type(value) is str else value for value in values]
        # True equals 1, and is another value.
        is_alike = pa.types.is_boolean(cells.type) == pa.types.is_boolean(field.type)
        is_held = is_alike and to_values(cast) == values
        if is_held or (pa.types.is_temporal(field.type) and cells.type == pa.string()):
            return field, cast
    return own


@dataclass(frozen=True, eq=False)
class _CellRows(Rows):
    """Rows that have cells, and no picture, size or object."""

    schema: pa.Schema
    # For each row: its known image, that one's id, name and split, and the table's cells.
    items: Indices
    index: pa.Table
    cells: pa.RecordBatch

    @cached_property
    def images(self) -> Images:
        zeros, splits = np.zeros(len(self.items), np.int64), self.index["split"].to_pylist()
        names = Texts.of_arrow(self.index["file_name"].combine_chunks())
        return Images(
            ids=Integers(self.items),
            names=names,
            paths=names,
            sizes=zeros,
            file_keys=pa.array(self.items, pa.uint64()),
            source_splits=splits,
            splits=splits,
            image_bytes=zeros,
            annotation_bytes=zeros,
            has_table_row=zeros == 0,
            cells=dict(zip(self.cells.schema.names, self.cells.columns, strict=True)),
        )

    def take(self, positions: Indices) -> Self:
        index, cells = self.index.take(positions), self.cells.take(positions)
        return replace(self, items=self.items[positions], index=index, cells=cells)

    def read(self, report: Report, with_images: bool = True) -> Iterator[PlacedBatch]:
        for start in range(0, len(self.items), _BATCH_ROWS):
            cells = self.cells.slice(start, _BATCH_ROWS)
            cells = cells.append_column("image_id", pa.array(np.zeros(len(cells), np.int64)))
            yield np.arange(start, start + len(cells)), recast_batch(cells, self.schema)

    def key(self) -> str:
        values = ValueDigest(digest([features_of(self.schema, ()), self.index.to_pydict()]))
        for name, column in self.images.cells.items():
            values.add(name, column)
        return values.hexdigest()

    def image_hashes(self, positions: Indices) -> Iterator[bytes]:
        raise NotImplementedError("A table has no pictures.")

    def object_counts(self, with_segments: bool = False) -> Indices:
        return np.zeros(len(self.items), np.int64)

    def sample_files(self) -> list[Entry]:
        return []
