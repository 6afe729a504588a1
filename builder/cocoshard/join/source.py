"""The join: a listed source, read as far as it can be without opening an image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.collector import collector_paused
from cocoshard.base.errors import SourceChangedError, SourceError
from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, Problem, Report
from cocoshard.base.text import as_unicode, counted, shown
from cocoshard.base.values import Record, is_int_text
from cocoshard.coco.labels import class_names, extend_labels
from cocoshard.coco.records import Indices, indices
from cocoshard.coco.schema import ROW_COLUMNS, Kind, RowSchema, SourceFile
from cocoshard.coco.survey import Survey
from cocoshard.join.annotation_checks import check_annotations
from cocoshard.join.discovery import survey_files
from cocoshard.join.images import Images, gather_images
from cocoshard.join.layout import Placed, place_files
from cocoshard.join.metadata import Metadata, join_metadata
from cocoshard.join.rows import FileRows, Rows
from cocoshard.join.texts import Texts
from cocoshard.source.listing import Listing
from cocoshard.source.tree import Entry


@dataclass(frozen=True, eq=False)
class Source:
    location: str
    schema: RowSchema
    class_names: tuple[str, ...]
    files: tuple[SourceFile, ...]
    # Each file's `info`, `categories` and other tables, by its path.
    tables: dict[str, Record]
    # The metadata table's key, and the dataset's name for each of its columns.
    table_key: str | None
    table_columns: dict[str, str | None]
    # By split, then by id.
    rows: Rows
    problems: tuple[Problem, ...]
    # The JSON files and tables that all of this was read from.
    inputs: tuple[Entry, ...]
    texts: Texts

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(file.split for file in self.files))

    def require_unchanged(self) -> None:
        for entry in self.inputs:
            if not entry.volume.is_unchanged(entry):
                raise SourceChangedError.about(entry.location)


@collector_paused()
def read_source(listing: Listing) -> Source:
    problems: list[Problem] = []
    report, texts, survey = problems.append, Texts(), Survey()
    placed = find_files(listing, texts, survey)
    schema = survey.schema()
    images = gather_images(listing, placed, report)
    taken = ROW_COLUMNS | {field.name for field in schema.image_extras}
    metadata = join_metadata(listing, placed, images, taken, report)
    schema = replace(
        schema, metadata=tuple(pa.field(n, c.type) for n, c in metadata.columns.items())
    )
    files = tuple(_source_files(placed, report))
    for file in placed:
        check_annotations(file, report)
    kept = _kept_items(images, metadata, listing.options.only_listed, report)
    if not kept:
        raise no_rows_error(listing.location, problems)
    return Source(
        listing.location,
        schema,
        extend_labels((), (name for file in files for name in file.class_names.values())),
        files,
        {file.path: file.document.tables for file in placed},
        metadata.key,
        metadata.names,
        _rows(schema, placed, files, images, metadata, kept),
        tuple(problems),
        tuple(listing.tree.files[path] for path in [*(f.path for f in placed), *metadata.paths]),
        texts,
    )


def find_files(listing: Listing, texts: Texts, survey: Survey) -> list[Placed]:
    named = [item.path in listing.tree.files for item in listing.annotations]
    return place_files(survey_files(listing, texts, survey), chosen=bool(named) and all(named))


def no_rows_error(location: str, problems: Sequence[Problem]) -> SourceError:
    lost = [problem for problem in problems if problem.code in LEAVES_IMAGE_OUT]
    if not lost:
        return SourceError(f"{location} lists no images, so the dataset would have no rows.")
    return SourceError(
        f"The dataset would have no rows: {counted(len(lost), 'image')} of {location} cannot be "
        f"used, such as in {lost[0]}. If the pictures are elsewhere, name their folder "
        "with --images."
    )


def _source_files(placed: Sequence[Placed], report: Report) -> Iterator[SourceFile]:
    roles: Counter[tuple[str, str]] = Counter()
    led: set[tuple[str, Kind]] = set()
    for file in placed:
        document = file.document
        roles[file.split, file.task] += 1
        number = roles[file.split, file.task]
        kinds = {Kind(kind) for kind in np.flatnonzero(np.bincount(document.kinds)).tolist()}
        usual_for = frozenset(kind for kind in kinds if (file.split, kind) not in led)
        led.update((file.split, kind) for kind in kinds)
        names = class_names(file.path, document.tables, document.category_uses, report)
        # The two columns of category ids need not have one type.
        by_value: dict[Any, str] = dict(names)
        by_value.update((int(k), v) for k, v in names.items() if k and is_int_text(k))
        role = file.task if number == 1 else f"{file.task}_{number}"
        yield SourceFile(file.path, file.split, file.task, role, usual_for, by_value)


def _kept_items(images: Images, metadata: Metadata, only_listed: bool, report: Report) -> list[int]:
    kept = []
    for item, (picture, has_row) in enumerate(zip(images.pictures, metadata.has_row, strict=True)):
        if picture and not has_row:
            code = Code.UNLISTED_IMAGE if only_listed else Code.METADATA_MISSING_ROW
            outcome = "is left out" if only_listed else "has nulls"
            about = f"image {images.ids[item]} ({shown(images.names[item])})"
            report(images.problem(item, code, f"{about} has no row in the table, and {outcome}"))
        if picture and (has_row or not only_listed):
            kept.append(item)
    return kept


def _rows(
    schema: RowSchema,
    placed: Sequence[Placed],
    files: Sequence[SourceFile],
    images: Images,
    metadata: Metadata,
    kept: list[int],
) -> Rows:
    ids = list(map(int, images.ids)) if schema.image_id == pa.int64() else images.ids
    rank = {file: min(n for n, f in enumerate(placed) if f.split == file.split) for file in placed}
    kept.sort(key=ids.__getitem__)
    kept.sort(key=lambda item: rank[images.files[item]])
    # One past the end stays -1, for annotations whose owner is -1.
    row_of = np.full(len(ids) + 1, -1)
    row_of[kept] = np.arange(len(kept))
    parts, annotation_bytes = [], np.zeros(len(kept), np.int64)
    for source, file in zip(placed, files, strict=True):
        part = _file_rows(source, file, np.append(row_of[images.items[file.path]], -1))
        sizes = np.bincount(part.annotation_rows, part.annotations.lengths, len(kept))
        annotation_bytes += (sizes * source.document.density).astype(np.int64)
        parts.append(part)
    positions = pa.array(indices(kept))
    return Rows(
        [ids[item] for item in kept],
        [as_unicode(images.names[item]) for item in kept],
        [images.files[item].split for item in kept],
        [picture for item in kept if (picture := images.pictures[item])],
        [images.masks[item] for item in kept],
        annotation_bytes,
        {name: column.take(positions) for name, column in metadata.columns.items()},
        [metadata.keys[item] for item in kept],
        tuple(parts),
    )


def _file_rows(source: Placed, file: SourceFile, rows: Indices) -> FileRows:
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
