"""Joined rows before any record is decoded or any image read: all that a worker needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.files.tree import Entry, Folder, read_entries
from cocoshard.formats.coco.json_text import Records
from cocoshard.schema.arrays import Indices, image_array, indices
from cocoshard.schema.columns import Kind, SourceFile
from cocoshard.storage.store import UNSTAMPED


@dataclass(frozen=True, eq=False)
class FileRows:
    """One COCO file's records, ordered by the row that each belongs to."""

    file: SourceFile
    images: Records
    image_rows: Indices
    annotations: Records
    annotation_rows: Indices
    kinds: npt.NDArray[np.int8]

    def take(self, rows: Indices) -> "FileRows":
        images, image_rows = _belonging_to(self.image_rows, rows)
        annotations, annotation_rows = _belonging_to(self.annotation_rows, rows)
        return FileRows(
            self.file,
            self.images.take(images),
            image_rows,
            self.annotations.take(annotations),
            annotation_rows,
            self.kinds[annotations],
        )


@dataclass(frozen=True, eq=False)
class DatasetRows:
    """Where rows are, when the source is a dataset and they need no conversion."""

    stored: StoredRows
    # Each row's split and source in that dataset, and how many objects it has.
    splits: list[str]
    sources: list[str | None]
    object_counts: Indices
    # With several sources: each one's own schema, and the one whose own rows these are to be.
    schemas: dict[str, pa.Schema]
    only_source: str | None

    def take(self, rows: Indices) -> "DatasetRows":
        return replace(
            self,
            stored=self.stored.take(rows),
            splits=[self.splits[row] for row in rows.tolist()],
            sources=[self.sources[row] for row in rows.tolist()],
            object_counts=self.object_counts[rows],
        )


@dataclass(frozen=True, eq=False)
class Rows:
    ids: list[Any]
    names: list[str]
    # The split of each row in the source, which need not be its split in the dataset.
    source_splits: list[str]
    image_files: list[Entry]
    masks: list[Entry | None]
    # An estimate of each row's annotations' size, in bytes.
    annotation_bytes: Indices
    metadata: dict[str, pa.Array]
    # A row's key in the table, where no column shows it.
    metadata_keys: list[str | None]
    has_table_row: list[bool]
    files: tuple[FileRows, ...]
    # With this there are no `files`, and `image_files` only describe the images.
    dataset: DatasetRows | None = None
    # For a column of `metadata` that has digests in place of its files' bytes.
    cell_files: dict[str, list[Entry | None]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Indices) -> "Rows":
        positions = rows.tolist()

        def pick(values: list[Any]) -> list[Any]:
            return [values[position] for position in positions]

        splits = pick(self.source_splits)
        present = set(splits)
        return Rows(
            pick(self.ids),
            pick(self.names),
            splits,
            pick(self.image_files),
            pick(self.masks),
            self.annotation_bytes[rows],
            {name: column.take(pa.array(rows)) for name, column in self.metadata.items()},
            pick(self.metadata_keys),
            pick(self.has_table_row),
            tuple(part.take(rows) for part in self.files if part.file.split in present),
            self.dataset and self.dataset.take(rows),
            {name: pick(entries) for name, entries in self.cell_files.items()},
        )

    def read_metadata(self) -> dict[str, pa.Array]:
        columns = dict(self.metadata)
        for name, entries in self.cell_files.items():
            contents = [entry.read() if entry else None for entry in entries]
            columns[name] = image_array(contents, columns[name].flatten()[1].to_pylist())
        return columns

    def homes(self) -> list[tuple[str | None, str]]:
        """Each row's source, in a dataset of several, and its split there."""
        sources = self.dataset.sources if self.dataset else [None] * len(self)
        return list(zip(sources, self.source_splits, strict=True))

    def source_files(self) -> list[Entry]:
        """Those that are read for the rows, beside the annotations."""
        if self.dataset:
            stored = self.dataset.stored
            return [Entry(f.path, f.size, UNSTAMPED, Folder(stored.store)) for f in stored.files]
        others = chain.from_iterable(self.cell_files.values())
        return [entry for entry in (*self.image_files, *self.masks, *others) if entry]

    def read_files(self) -> Iterator[bytes]:
        """Each row's image, and then its mask if it has one."""
        pairs = zip(self.image_files, self.masks, strict=True)
        return read_entries([entry for pair in pairs for entry in pair if entry])

    def image_bytes(self) -> Indices:
        columns: list[Sequence[Entry | None]] = [self.image_files, self.masks]
        columns += self.cell_files.values()
        sizes = (indices(entry.size if entry else 0 for entry in column) for column in columns)
        return sum(sizes, np.zeros(len(self), np.int64))

    def object_counts(self) -> Indices:
        """No row has more objects than this."""
        if self.dataset:
            return self.dataset.object_counts
        owners = (part.annotation_rows[part.kinds == Kind.OBJECT] for part in self.files)
        return np.bincount(np.concatenate([indices(()), *owners]), minlength=len(self))

    def detached(self, only_in_memory: bool = False) -> "Rows":
        """The same rows holding just their own JSON text, to be sent to another process."""

        def detach(records: Records) -> Records:
            stays = only_in_memory and isinstance(records.text.content, str)
            return records if stays else records.detached()

        files = (
            replace(part, images=detach(part.images), annotations=detach(part.annotations))
            for part in self.files
        )
        return replace(self, files=tuple(files))


def _belonging_to(owners: Indices, rows: Indices) -> tuple[Indices, Indices]:
    """The positions in sorted `owners` that hold each of `rows`, and which of `rows` each holds."""
    starts = np.searchsorted(owners, rows)
    counts = np.searchsorted(owners, rows, side="right") - starts
    shifts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return np.arange(len(shifts)) + shifts, np.repeat(np.arange(len(rows)), counts)
