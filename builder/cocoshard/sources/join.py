"""The join: annotation files, their images and the table as one `Source`, with no image opened."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.options import Exif
from cocoshard.base.packed import (
    Indices,
    Integers,
    Spool,
    Texts,
    end_step,
    gathered,
    spilled,
    spilled_column,
)
from cocoshard.base.problems import Code, Note, Problems, Report, image_called
from cocoshard.base.process import gc_paused
from cocoshard.base.text import as_unicode
from cocoshard.base.values import Record, is_int_text
from cocoshard.dataset.manifest import CocoFile, Origin
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import BY_RECORD, ROW_COLUMNS, Kind, RowSchema, SourceFile
from cocoshard.rows.labels import class_names, extend_labels
from cocoshard.sources.annotations import read_annotations
from cocoshard.sources.coco.json_text import Records
from cocoshard.sources.coco.layout import AnnotationFile
from cocoshard.sources.coco.survey import NO_ID, Facts
from cocoshard.sources.file_checks import (
    are_distinct,
    check_annotation_ids,
    judge_objects,
    report_unreadable,
)
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.image_files import FoundImages, find_images
from cocoshard.sources.labels import source_format
from cocoshard.sources.origin import new_origin
from cocoshard.sources.rows import AnnotatedRows, FileRows
from cocoshard.sources.source import ListedSource, Source, no_rows_error, picked
from cocoshard.sources.table_columns import TableColumns, join_metadata, start_reading_tables
from cocoshard.sources.unread import report_unread

_STEP = 1 << 19


@dataclass(frozen=True, kw_only=True)
class ListedFiles(ListedSource):
    """A folder or an archive of annotation files and images."""

    listing: Listing

    @classmethod
    def of(cls, listing: Listing) -> "ListedFiles":
        return cls(
            location=listing.location,
            options=listing.resolved_options(),
            notes=listing.notes,
            root_url=listing.root_url,
            listing=listing,
        )

    def fingerprint(self) -> str:
        return self.listing.fingerprint()

    def read(self, earlier: Origin | None = None) -> "AnnotatedSource":
        if earlier:
            self.listing.known_splits = {file.path: file.split for file in earlier.files}
        return read_source(self.listing)


@dataclass(frozen=True, eq=False, kw_only=True)
class AnnotatedSource(Source):
    """A source of annotation files, whose records `verify` can compare with a dataset's."""

    rows: AnnotatedRows


@gc_paused()
def read_source(
    listing: Listing,
    find: Callable[[Listing, Sequence[AnnotationFile], Report, Note], FoundImages] = find_images,
) -> AnnotatedSource:
    """Read the annotations, find their images, join the table, check them, and make the rows."""
    problems, notes = Problems(), list[str]()
    report, note, options = problems.append, notes.append, listing.options

    start_reading_tables(listing)
    used: list[Collection[str]] = []
    files, schema = read_annotations(listing, note, report, used)
    report_unreadable(listing, files, report, note)

    images = find(listing, files, report, note)

    taken = ROW_COLUMNS | {field.name for field in schema.image_extras}
    places = [(file.path, file.split) for file in files]
    places += ((images.folders[f.path].path, f.split) for f in files if f.path in images.folders)
    metadata = join_metadata(listing, images, places, taken, report, note)
    schema = replace(schema, metadata=metadata.schema())
    beside = filter(None, chain(images.masks, *metadata.files.values()))
    used += [file.path for file in files], metadata.splits, [entry.path for entry in beside]
    report_unread(listing, used, images, report, note)
    del used

    judged, are_resized = judge_objects(files, images, options, note)
    readings = dict(zip(files, _readings(files, judged, report, note), strict=True))
    for file in files:
        end_step()
        check_annotation_ids(file, report)
    object_ids = _distinct_object_ids(files, images)
    report_missing_rows(images, metadata, options.only_listed, report)
    if not images.has_file.any():
        raise no_rows_error(listing.location, problems)

    end_step()
    rows = _rows(schema, options.exif, readings, images, metadata)
    tables = {file.path: file.document.tables for file in files}
    # The records that a reader has spooled are no file of the source.
    inputs = filter(None, map(listing.tree.files.get, [*tables, *metadata.splits]))
    forms = {reading.box_format for reading in readings.values()}
    return AnnotatedSource(
        location=listing.location,
        options=options,
        schema=schema.arrow_schema(),
        class_names=rows.class_names,
        rows=rows,
        origin=origin_of(listing, readings.values(), tables, schema, metadata),
        tables=tables,
        problems=problems,
        notes=tuple(map(as_unicode, notes)),
        names_splits=any(file.named_split for file in files),
        table_splits=metadata.splits,
        inputs=tuple(inputs),
        object_ids=object_ids,
        has_relative_boxes=are_resized
        or any(form.endswith("n") or form == BY_RECORD for form in forms),
    )


def origin_of(
    listing: Listing,
    files: Iterable[SourceFile],
    tables: dict[str, Record],
    schema: RowSchema,
    metadata: TableColumns,
) -> Origin:
    """What a manifest keeps of a source that has these annotation files and this table."""
    stored_files = (
        CocoFile(as_unicode(f.path), f.split, f.task, f.role, tuple(sorted(map(int, f.usual_for))))
        for f in files
    )
    return new_origin(
        listing.location,
        listing.resolved_options(),
        stored_files,
        tables,
        image_keys=tuple(field.name for field in schema.image_extras),
        empty_masks=schema.objects.masks == "empty",
        table_key=metadata.key,
        table_columns=metadata.names,
        format=source_format(tables),
    )


def _distinct_object_ids(files: Sequence[AnnotationFile], images: FoundImages) -> Indices | None:
    """The sorted codes of the objects' ids, or None if one is absent or is on two images."""
    chosen = {f: (f.document.kinds == Kind.OBJECT) & (f.document.owners >= 0) for f in files}
    end_step()

    def all_ids() -> Indices:
        parts = [file.document.id_codes[own] for file, own in chosen.items()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    if not are_distinct(ids := all_ids()):
        owners = np.concatenate(
            [images.items[file.path][file.document.owners[own]] for file, own in chosen.items()]
        )[np.argsort(all_ids())]
        if ((ids[1:] == ids[:-1]) & (owners[1:] != owners[:-1])).any():
            return None
    return None if NO_ID in ids[:1] else spilled(ids)


def _readings(
    files: Sequence[AnnotationFile], judged: Sequence[Record], report: Report, note: Note
) -> Iterator[SourceFile]:
    """How to read each file's records: its role, its classes and its form of boxes."""
    roles: Counter[tuple[str, str]] = Counter()
    # The first file of a split that has a kind of annotation is the usual one for that kind.
    seen: set[tuple[str, Kind]] = set()
    for file, fields in zip(files, judged, strict=True):
        document = file.document
        roles[file.split, file.task] += 1
        number = roles[file.split, file.task]
        kinds = {Kind(kind) for kind in np.flatnonzero(document.kind_counts).tolist()}
        usual_for = frozenset(kind for kind in kinds if (file.split, kind) not in seen)
        seen.update((file.split, kind) for kind in kinds)
        names = names_by_id(file.path, document.tables, document.facts, report, note)
        role = file.task if number == 1 else f"{file.task}_{number}"
        yield SourceFile(file.path, file.split, file.task, role, usual_for, names, **fields)


def names_by_id(
    path: str, tables: Record, facts: Facts, report: Report, note: Note
) -> dict[Any, str]:
    """A file's class names by their ids, as text and as numbers, since a column may have either."""
    names = class_names(path, tables, facts.category_uses, report, note)
    return names | {int(key): name for key, name in names.items() if key and is_int_text(key)}


def report_missing_rows(
    images: FoundImages, metadata: TableColumns, only_listed: bool, report: Report
) -> None:
    """Report the images that have a file, and no row in the table."""
    for item in map(int, np.flatnonzero(images.has_file & ~metadata.has_row)):
        code = Code.UNLISTED_IMAGE if only_listed else Code.METADATA_MISSING_ROW
        outcome = "is left out" if only_listed else "has nulls"
        about = image_called(images.ids[item], images.names[item], with_name=True)
        report(images.problem(item, code, f"{about} has no row in the table, and {outcome}"))


def _rows(
    schema: RowSchema,
    exif: Exif,
    readings: Mapping[AnnotationFile, SourceFile],
    images: FoundImages,
    metadata: TableColumns,
) -> AnnotatedRows:
    """A row for each image that has a file, by split and then by id, with its records."""
    kept, fields = row_fields(schema, [file.split for file in readings], images, metadata)
    row_of = np.full(len(images.ids), -1)
    row_of[kept] = np.arange(len(kept))
    parts, sizes = [], np.zeros(len(kept), np.int64)
    for source, file in readings.items():
        document, rows = source.document, row_of[images.items[file.path]]
        positions, image_rows = _by_row(rows.copy())
        records = document.images.take(positions)
        if document.image_folder is not None:  # These records hold whole label files.
            _add_sizes(sizes, image_rows, records, 1)
        # The owner -1 of an annotation whose image is not listed gets the row -1, which is none.
        positions, owners = _by_row(np.append(rows, -1)[document.owners])
        annotations = document.annotations.take(positions)
        _add_sizes(sizes, owners, annotations, document.density)
        kinds = gathered(document.kinds, positions)
        parts.append(FileRows(file, records, image_rows, annotations, owners, kinds))
    names = (name for file in readings.values() for name in file.class_names.values())
    return AnnotatedRows(
        schema=schema,
        class_names=extend_labels((), names),
        exif=exif,
        annotation_bytes=spilled(sizes),
        files=tuple(parts),
        **fields,
    )


def row_fields(
    schema: RowSchema, splits: Sequence[str], images: FoundImages, metadata: TableColumns
) -> tuple[Indices, dict[str, Any]]:
    """The images that have a file, by split and then by id, and their fields of `RecordRows`."""
    ids: Integers | Texts = Integers(images.codes) if schema.image_id == pa.int64() else images.ids
    ranks = {split: n for n, split in enumerate(dict.fromkeys(splits))}
    kept = np.flatnonzero(images.has_file)
    split_ranks = indices(map(ranks.__getitem__, images.splits))[kept]
    kept = kept[np.lexsort((ids.ranks()[kept], split_ranks))]
    return kept, {
        "ids": ids.take(kept),
        "names": images.names.take(kept).as_unicode(),
        "source_splits": picked(images.splits, kept),
        "image_files": images.entries.take(kept),
        "masks": picked(images.masks, kept),
        "metadata": {n: spilled_column(own.take(kept)) for n, own in metadata.columns.items()},
        "metadata_keys": picked(metadata.keys, kept),
        "has_table_row": metadata.has_row[kept],
        "cell_files": {name: picked(own, kept) for name, own in metadata.files.items()},
    }


def _add_sizes(sizes: Indices, rows: Indices, records: Records, density: float) -> None:
    """Add the bytes of each record, less white space, to its row's size. `rows` are sorted."""
    if len(rows):
        starts = np.flatnonzero(np.append(True, rows[1:] != rows[:-1]))
        end_step()
        sizes[rows[starts]] += (np.add.reduceat(records.lengths, starts) * density).astype(np.int64)


def _by_row(rows: Indices) -> tuple[Indices, Indices]:
    """The positions of the records that have a row, by row, and their rows. Overwrites `rows`.

    Sorting both as one number needs no second array, and is ten times as fast as `argsort`.
    """
    rows <<= 32
    for start in range(0, len(rows), _STEP):
        part = rows[start : start + _STEP]
        part += np.arange(start, start + len(part))
    rows.sort()
    positions, owners = Spool(np.int64), Spool(np.int64)
    for start in range(int(rows.searchsorted(0)), len(rows), _STEP):
        positions.add(rows[start : start + _STEP] & 0xFFFF_FFFF)
        owners.add(rows[start : start + _STEP] >> 32)
    return positions.finish(), owners.finish()
