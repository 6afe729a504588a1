"""The `Writer` that each layout implements, and the JSON files and table that writers share."""

import csv
import os
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.packed import Texts, TextSpool
from cocoshard.base.values import Record, dump_bytes, dumps, id_text
from cocoshard.dataset.manifest import Origin
from cocoshard.dataset.opening import Dataset
from cocoshard.exporting.sharing import hashed
from cocoshard.rows.image_header import Edits
from cocoshard.rows.records import RowExtra
from cocoshard.sources.table.cells import guard_formula
from cocoshard.sources.table.reading import is_id_key

TABLE = "metadata.csv"


class ImageFile(NamedTuple):
    """A file that is made from the bytes of a row's image or mask."""

    # The row's position in its batch.
    row: int
    path: str
    column: str = "image"
    # The edits that give the image its source's orientation back.
    exif: Edits | None = None
    # A label file that holds the image. It is written even by an export without images.
    label: Record | None = None


@dataclass
class EncodedRows:
    """What one batch of rows adds to an export."""

    # The files that can be written at once. A label file is its path and its bytes.
    files: list[ImageFile | tuple[str, bytes]] = field(default_factory=list)
    # By JSON file and key, as in `("train.json", "images")`: the records, each after a comma.
    records: dict[tuple[str, str], bytearray] = field(
        default_factory=lambda: defaultdict(bytearray)
    )
    table_header: tuple[str, ...] = ()
    # Each line of the table, with its key and its split.
    table_lines: list[tuple[str, str, str]] = field(default_factory=list)
    # The splits that have a row, and the indices of the classes that have an object.
    splits: set[str] = field(default_factory=set)
    classes: set[int] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)

    def add_records(self, path: str, key: str, records: Sequence[Record | bytes]) -> None:
        """Append records to a list of a JSON file. A record may be its text already."""
        if bytes in map(type, records):
            texts = [r if isinstance(r, bytes) else dump_bytes(r) for r in records]
            self.records[path, key] += b"," + b",".join(texts)
        elif records:
            self.records[path, key] += b"," + dump_bytes(records)[1:-1]

    def add_table_row(self, values: Record, key: str, split: str) -> None:
        """Append a row to `metadata.csv`. `key` is the header of the column that names it."""
        self.table_header = tuple(values)
        line = _csv_line(map(_cell, values.values()))
        self.table_lines.append((line, _cell(values[key]), split))


# Encodes one batch, which has no image's bytes. It may be pickled and run in another process.
Encoder = Callable[[pa.RecordBatch], EncodedRows]
# For each path in the export, the file's content in pieces.
FinalFiles = dict[str, Iterable[bytes]]


class Writer(ABC):
    """Turns a dataset's rows into the files of one layout.

    For each batch, in the order of the rows, an export asks for an `encoder`, runs it on any core,
    and hands the result to `collect`. After the last batch it writes the `final_files`.
    """

    def __init__(self, dataset: Dataset, workspace: str, folder: str = "") -> None:
        """`workspace` is a local folder for scratch files, and `folder` starts every path."""
        self.dataset, self.folder, self._workspace = dataset, folder, workspace
        # The columns that the encoder reads, or None for all of them.
        self.columns: list[str] | None = None
        self.splits: set[str] = set()
        self.classes: set[int] = set()
        self.counts: Counter[str] = Counter()
        # Records wait in local files, so that a JSON file may be larger than the memory.
        self._spools: dict[tuple[str, str], str] = defaultdict(self.scratch_file)
        self._table_header: tuple[str, ...] = ()
        self._table = TextSpool(), TextSpool(), TextSpool()

    @abstractmethod
    def encoder(self, batch: pa.RecordBatch, split: str) -> Encoder:
        """Settle what depends on earlier rows, such as names, and give the rest of the work."""

    @abstractmethod
    def final_paths(self) -> Iterable[str]:
        """List the paths that `final_files` may give, apart from the table's."""

    @abstractmethod
    def final_files(self) -> FinalFiles:
        """Give the files that need all of the rows."""

    def convert(self, file: ImageFile, data: bytes) -> tuple[str, bytes]:
        """Give the path and the content of a file, from the bytes that its row has."""
        return file.path, data

    def labels_hold_images(self) -> bool:
        """Tell whether the images must be read even by an export that leaves them out."""
        return False

    def collect(self, encoded: EncodedRows) -> None:
        """Keep what a batch adds to the final files."""
        self.splits |= encoded.splits
        self.classes |= encoded.classes
        self.counts.update(encoded.counts)
        for key, text in encoded.records.items():
            # No spool stays open, since there may be more of them than a process may have.
            with open(self._spools[key], "ab") as spool:
                spool.write(text)
        if encoded.table_lines:
            self._table_header = encoded.table_header
            for column, texts in zip(
                self._table, zip(*encoded.table_lines, strict=True), strict=True
            ):
                column.add(texts)

    def scratch_file(self) -> str:
        return os.path.join(self._workspace, uuid.uuid4().hex)

    def _json_file(self, path: str, members: Record) -> Iterator[bytes]:
        """Yield a JSON file's text, with the collected records in place of their empty lists."""
        for position, (key, value) in enumerate(members.items()):
            yield (b"," if position else b"{") + dump_bytes(key) + b":"
            if spool := self._spools.get((path, key)):
                yield b"["
                with open(spool, "rb") as file:
                    file.seek(len(b","))
                    while block := file.read(1 << 20):
                        yield block
                os.remove(spool)
                yield b"]"
            else:
                yield dump_bytes(value)
        yield b"}\n"

    def _table_file(self) -> FinalFiles:
        """Give `metadata.csv`, or nothing if no row had a line for it."""
        if not self._table_header:
            return {}
        return {TABLE: _table_text(self._table_header, *(own.finish() for own in self._table))}


def table_row(origin: Origin, row: Record, extra: RowExtra) -> Record | None:
    """Give an image's cells under the table's own headers, or None if the table had no row."""
    values = {header: name and row[name] for header, name in origin.table_columns.items()}
    if extra.metadata_key is None and all(value is None for value in values.values()):
        return None
    key = str(origin.table_key)
    if origin.table_columns[key] is None:
        values[key] = extra.metadata_key or id_text(row[key])
    elif values[key] is None:  # The image has its cells from another source.
        values[key] = id_text(row["image_id" if is_id_key(key) else "file_name"])
    return values


def _table_text(header: Sequence[str], lines: Texts, keys: Texts, splits: Texts) -> Iterator[bytes]:
    # One row of the source's table may have joined several images.
    rows = np.sort(np.unique(hashed(lines), return_index=True)[1])
    # Tables that were apart, one to a split, may use one key for different images.
    needs_split = len(keys.take(rows).distinct()[0]) < len(rows) and "split" not in header
    yield _csv_line(map(guard_formula, [*header, "split"] if needs_split else header)).encode()
    for line, split in zip(lines.take(rows), splits.take(rows), strict=True):
        yield (line.removesuffix("\r\n") + _csv_line(["", split]) if needs_split else line).encode()


def _csv_line(cells: Iterable[str]) -> str:
    # `writerow` returns what `write` does, which here is the line itself.
    return str(csv.writer(SimpleNamespace(write=str)).writerow(cells))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if type(value) is not str:
        value = msgspec.to_builtins(value)  # This makes text of a date, for example.
    return guard_formula(value) if type(value) is str else dumps(value)
