"""The join: a listed source, read as far as it can be without opening an image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.errors import SourceError
from cocoshard.base.options import SourceOptions
from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, Note, Problem, Report
from cocoshard.base.process import gc_paused
from cocoshard.base.text import as_unicode, counted, shown
from cocoshard.base.values import Record, is_int_text
from cocoshard.dataset.opening import Dataset
from cocoshard.files.listing import Listing
from cocoshard.files.tree import Entry
from cocoshard.formats.coco.layout import AnnotationFile
from cocoshard.formats.coco.survey import NO_ID
from cocoshard.formats.registry import read_annotations
from cocoshard.formats.rows.ready import RowListing
from cocoshard.join.file_checks import check_annotation_ids, judge_geometry
from cocoshard.join.image_files import Images, find_images
from cocoshard.join.rows import FileRows, Rows
from cocoshard.join.table_columns import TableColumns, join_metadata
from cocoshard.join.unreadable_paths import report_unreadable
from cocoshard.schema.arrays import Indices, indices
from cocoshard.schema.columns import ROW_COLUMNS, Kind, RowSchema, SourceFile
from cocoshard.schema.labels import class_names, extend_labels


@dataclass(frozen=True, eq=False)
class Source:
    location: str
    options: SourceOptions
    schema: RowSchema
    class_names: tuple[str, ...]
    files: tuple[SourceFile, ...]
    # Each file's `info`, `categories` and other tables, by its path.
    tables: dict[str, Record]
    # The metadata table's key, and the dataset's name for each of its columns.
    table_key: str | None
    table_columns: dict[str, str | None]
    # The splits that each metadata table is for, by its path.
    table_splits: dict[str, set[str]]
    # By split, then by id.
    rows: Rows
    # Whether a file's name or an option names any split.
    names_splits: bool
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    # The JSON files and tables that all of this was read from.
    inputs: tuple[Entry, ...]
    # A number for each object's id, sorted; None unless each has one that no other image has.
    object_ids: Indices | None = None
    # If it is a cocoshard dataset.
    dataset: Dataset | None = None

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(file.split for file in self.files))


@gc_paused()
def read_source(listing: Listing) -> Source:
    problems: list[Problem] = []
    notes: list[str] = []
    report, note = problems.append, notes.append
    annotation_files, schema = read_annotations(listing, note, report)
    report_unreadable(listing, annotation_files, report, note)
    images = find_images(listing, annotation_files, report, note)
    taken = ROW_COLUMNS | {field.name for field in schema.image_extras}
    metadata = join_metadata(listing, annotation_files, images, taken, report, note)
    schema, options = replace(schema, metadata=metadata.schema()), listing.options
    ordered: Sequence[str] = ()
    if isinstance(listing, RowListing):
        schema, options = listing.with_features(schema), listing.reading_options()
        ordered = listing.index.class_names
    files = tuple(_source_files(annotation_files, options.bbox_format, report, note))
    for file in annotation_files:
        check_annotation_ids(file, report)
    kept = _kept_items(images, metadata, listing.options.only_listed, report)
    if not kept:
        raise no_rows_error(listing.location, problems)
    return Source(
        listing.location,
        options,
        schema,
        extend_labels(ordered, (name for file in files for name in file.class_names.values())),
        files,
        {file.path: file.document.tables for file in annotation_files},
        metadata.key,
        metadata.names,
        metadata.splits,
        _rows(schema, annotation_files, files, images, metadata, kept),
        any(file.is_named for file in annotation_files),
        tuple(problems),
        tuple(map(as_unicode, notes)),
        tuple(
            listing.tree.files[path]
            for path in [*(f.path for f in annotation_files), *metadata.splits]
            if path in listing.tree.files  # Not a document that a reader made.
        ),
        _distinct_object_ids(annotation_files, images),
    )


def _distinct_object_ids(files: Sequence[AnnotationFile], images: Images) -> Indices | None:
    """Two files may have one object, which is then on one image."""
    all_ids, all_owners = [], []
    for file in files:
        document = file.document
        chosen = (document.kinds == Kind.OBJECT) & (document.owners >= 0)
        all_ids.append(document.id_codes[chosen])
        all_owners.append(np.asarray(images.items[file.path])[document.owners[chosen]])
    ids, owners = np.concatenate(all_ids), np.concatenate(all_owners)
    order = np.argsort(ids)
    ids, owners = ids[order], owners[order]
    is_shared = (ids[1:] == ids[:-1]) & (owners[1:] != owners[:-1])
    return None if is_shared.any() or NO_ID in ids[:1] else ids


def no_rows_error(location: str, problems: Sequence[Problem]) -> SourceError:
    lost = [problem for problem in problems if problem.code in LEAVES_IMAGE_OUT]
    if not lost:
        return SourceError(f"{location} lists no images, so the dataset would have no rows.")
    return SourceError(
        f"The dataset would have no rows: {counted(len(lost), 'image')} of {location} cannot be "
        f"used, such as in {lost[0]}. If the images are elsewhere, name their folder "
        "with --images."
    )


def _source_files(
    annotation_files: Sequence[AnnotationFile], box_format: str | None, report: Report, note: Note
) -> Iterator[SourceFile]:
    roles: Counter[tuple[str, str]] = Counter()
    led: set[tuple[str, Kind]] = set()
    for file in annotation_files:
        document = file.document
        roles[file.split, file.task] += 1
        number = roles[file.split, file.task]
        kinds = {Kind(kind) for kind in np.flatnonzero(np.bincount(document.kinds)).tolist()}
        usual_for = frozenset(kind for kind in kinds if (file.split, kind) not in led)
        led.update((file.split, kind) for kind in kinds)
        names = class_names(file.path, document.tables, document.category_uses, report, note)
        # The two columns of category ids need not have one type.
        by_value: dict[Any, str] = dict(names)
        by_value.update((int(k), v) for k, v in names.items() if k and is_int_text(k))
        role = file.task if number == 1 else f"{file.task}_{number}"
        yield SourceFile(
            file.path,
            file.split,
            file.task,
            role,
            usual_for,
            by_value,
            *judge_geometry(file, box_format, report, note),
        )


def _kept_items(
    images: Images, metadata: TableColumns, only_listed: bool, report: Report
) -> list[int]:
    """Those with an image file."""
    kept = [item for item, entry in enumerate(images.image_files) if entry]
    for item in (item for item in kept if not metadata.has_row[item]):
        code = Code.UNLISTED_IMAGE if only_listed else Code.METADATA_MISSING_ROW
        outcome = "is left out" if only_listed else "has nulls"
        about = f"image {images.ids[item]} ({shown(images.names[item])})"
        report(images.problem(item, code, f"{about} has no row in the table, and {outcome}"))
    return kept


def _rows(
    schema: RowSchema,
    annotation_files: Sequence[AnnotationFile],
    files: Sequence[SourceFile],
    images: Images,
    metadata: TableColumns,
    kept: list[int],
) -> Rows:
    ids = list(map(int, images.ids)) if schema.image_id == pa.int64() else images.ids
    rank = {
        file: min(n for n, f in enumerate(annotation_files) if f.split == file.split)
        for file in annotation_files
    }
    kept.sort(key=ids.__getitem__)
    kept.sort(key=lambda item: rank[images.files[item]])
    # One past the end stays -1, for annotations whose owner is -1.
    row_of = np.full(len(ids) + 1, -1)
    row_of[kept] = np.arange(len(kept))
    parts, annotation_bytes = [], np.zeros(len(kept), np.int64)
    for source, file in zip(annotation_files, files, strict=True):
        part = _file_rows(source, file, np.append(row_of[images.items[file.path]], -1))
        sizes = np.bincount(part.annotation_rows, part.annotations.lengths, len(kept))
        annotation_bytes += (sizes * source.document.density).astype(np.int64)
        if source.document.image_folder is not None:  # These records hold whole label files.
            sizes = np.bincount(part.image_rows, part.images.lengths, len(kept))
            annotation_bytes += sizes.astype(np.int64)
        parts.append(part)
    positions = pa.array(indices(kept))
    return Rows(
        [ids[item] for item in kept],
        [as_unicode(images.names[item]) for item in kept],
        [images.splits[item] for item in kept],
        [image_file for item in kept if (image_file := images.image_files[item])],
        [images.masks[item] for item in kept],
        annotation_bytes,
        {name: column.take(positions) for name, column in metadata.columns.items()},
        [metadata.keys[item] for item in kept],
        [metadata.has_row[item] for item in kept],
        tuple(parts),
        cell_files={name: [own[item] for item in kept] for name, own in metadata.files.items()},
    )


def _file_rows(source: AnnotationFile, file: SourceFile, rows: Indices) -> FileRows:
    def by_row(owners: Indices) -> Indices:
        return np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]

    document = source.document
    image_rows, annotation_rows = rows[:-1], rows[document.owners]
    images, annotations = by_row(image_rows), by_row(annotation_rows)
    return FileRows(
        file,
        document.images.take(images),
        image_rows[images],
        document.annotations.take(annotations),
        annotation_rows[annotations],
        document.kinds[annotations],
    )
