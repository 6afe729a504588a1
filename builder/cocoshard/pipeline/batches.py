"""The one way from joined rows to Arrow: the shard writer, `check` and the builder all use it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Problem, Report
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import Advance, ignore
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import Record, id_text
from cocoshard.curation.problems import still_true
from cocoshard.curation.steps import curate
from cocoshard.join.rows import FileRows, Rows
from cocoshard.pipeline.carrying import carried, read_rows
from cocoshard.pipeline.conversion import Conversion
from cocoshard.schema import captions, objects, panoptic
from cocoshard.schema.arrays import image_array, indices
from cocoshard.schema.columns import Kind, RowSchema, SourceFile
from cocoshard.schema.extra import note_places
from cocoshard.schema.fields import parse_record
from cocoshard.schema.image_header import Header, read_header, unreadable_kind
from cocoshard.schema.images import RowImage, image_reader, to_row
from cocoshard.schema.matching import Part
from cocoshard.schema.object_readers import read_objects
from cocoshard.schema.polygons import Polygons

# Each batch has a fixed cost. Beside that, its decoded JSON should stay in the processor's cache,
# so that counts for more than its images do.
_BATCH_BYTES = 10 << 20
_JSON_WEIGHT = 4
_ROW_WEIGHT = 3500


def to_batches(
    rows: Rows, conversion: Conversion, report: Report, advance: Advance = ignore
) -> Iterator[pa.RecordBatch]:
    return (batch for _, batch in placed_batches(rows, conversion, report, advance))


def placed_batches(
    rows: Rows, conversion: Conversion, report: Report, advance: Advance = ignore
) -> Iterator[tuple[Indices, pa.RecordBatch]]:
    """Each batch with its positions in `rows`. A file that is not an image is reported instead."""
    if not conversion.curators:
        yield from _converted(rows, conversion, report, advance)
        return
    problems: list[Problem] = []
    homes = rows.homes()
    for positions, batch in uncurated_batches(rows, conversion, problems.append, advance):
        own = [homes[position] for position in positions.tolist()]
        curated = curate(batch, own, conversion.curators, conversion.class_names, problems.append)
        if rows.dataset:
            part = rows.dataset.take(positions)
            curated = carried(batch, curated, part, own, conversion)
        for problem in still_true(problems, curated):
            report(problem)
        problems.clear()
        yield positions, curated
    for problem in problems:
        report(problem)


def uncurated_batches(
    rows: Rows,
    conversion: Conversion,
    report: Report,
    advance: Advance = ignore,
    with_images: bool = True,
) -> Iterator[tuple[Indices, pa.RecordBatch]]:
    """With the source's own classes. Without images, a joined row is one pixel in size."""
    if rows.dataset:
        schema = conversion.schema.arrow_schema()
        return read_rows(rows.dataset, rows.image_bytes(), schema, with_images, advance)
    names = conversion.curators[0].class_names if conversion.curators else conversion.class_names
    own = replace(conversion, class_names=names)
    return _converted(rows, own, report, advance, with_images)


def _converted(
    rows: Rows, conversion: Conversion, report: Report, advance: Advance, with_images: bool = True
) -> Iterator[tuple[Indices, pa.RecordBatch]]:
    contents = rows.read_files() if with_images else None
    weights = with_images * rows.image_bytes() + _JSON_WEIGHT * rows.annotation_bytes + _ROW_WEIGHT
    cuts = np.flatnonzero(np.diff(np.cumsum(weights) // _BATCH_BYTES)) + 1
    for positions in np.split(np.arange(len(rows)), cuts):
        with gc_paused():
            part = rows.take(positions)
            kept, image_files, masks = _read_images(part, contents, report)
            part = part if len(kept) == len(part) else part.take(indices(kept))
            batch = _to_batch(part, image_files, masks, conversion, report) if kept else None
            del image_files, masks  # The batch has its own copy.
        advance(len(positions))
        if batch is not None:
            yield positions[kept], batch


def _to_batch(
    rows: Rows,
    image_files: Sequence[tuple[bytes, Header]],
    masks: Sequence[tuple[bytes, str] | None],
    conversion: Conversion,
    report: Report,
) -> pa.RecordBatch:
    schema = conversion.schema
    images = _row_images(rows, image_files, conversion, report)
    polygons = Polygons()
    parts = _annotation_parts(rows, schema, polygons)
    labels = {name: index for index, name in enumerate(conversion.class_names)}
    paths = list(rows.image_files.paths.as_unicode())
    columns = {
        "image_id": pa.array(list(rows.ids), schema.image_id),
        "file_name": rows.names.array.cast(pa.string()),
        "image": image_array([image.data for image in images], paths),
        "width": pa.array([image.width for image in images], pa.int32()),
        "height": pa.array([image.height for image in images], pa.int32()),
        "objects": objects.to_column(
            schema.objects, Kind.OBJECT, parts[Kind.OBJECT], images, labels, report, polygons
        ),
        **rows.read_metadata(),
    }
    if schema.caption_id is not None:
        columns |= captions.to_columns(schema, parts[Kind.CAPTION], images)
    if schema.segments is not None:
        columns |= panoptic.to_columns(
            schema.segments, parts[Kind.PANOPTIC], images, masks, labels, report
        )
    for key in schema.image_extras:
        columns[key.name] = pa.array([image.cell.get(key.name) for image in images], key.type)
    extras = [image.extra.encode() for image in images]
    columns["extra"] = pa.array(extras, pa.string())
    arrow_schema = schema.arrow_schema()
    return pa.RecordBatch.from_arrays([columns[n] for n in arrow_schema.names], schema=arrow_schema)


def _read_images(
    rows: Rows, contents: Iterator[bytes] | None, report: Report
) -> tuple[list[int], list[tuple[bytes, Header]], list[tuple[bytes, str] | None]]:
    if contents is None:
        return list(range(len(rows))), [(b"", Header(1, 1))] * len(rows), [None] * len(rows)
    kept, image_files = [], []
    masks: list[tuple[bytes, str] | None] = []
    for row, mask_entry in enumerate(rows.masks):
        data = next(contents)
        mask = mask_entry and (next(contents), as_unicode(mask_entry.path))
        if (header := read_header(data)) is None:
            message = f"is left out: {shown(rows.image_files[row].path)} is {unreadable_kind(data)}"
            report(_problem(rows, row, Code.UNREADABLE_IMAGE, message))
            continue
        if mask and read_header(mask[0]) is None:
            report(
                _problem(
                    rows, row, Code.MISSING_MASK, f"has no mask: {shown(mask[1])} is not an image"
                )
            )
            mask = None
        kept.append(row)
        image_files.append((data, header))
        masks.append(mask)
    return kept, image_files, masks


def _problem(rows: Rows, row: int, code: Code, message: str) -> Problem:
    file = next(part.file for part in rows.files if row in part.image_rows)
    image_id = id_text(rows.ids[row])
    return Problem(code, file.path, image_id, f"image {image_id} {message}", file.split, image_id)


def _row_images(
    rows: Rows, image_files: Sequence[tuple[bytes, Header]], conversion: Conversion, report: Report
) -> list[RowImage]:
    reader = image_reader(conversion.schema)
    listings: list[list[tuple[SourceFile, Record]]] = [[] for _ in image_files]
    roles: dict[str, list[str]] = {}
    for part in rows.files:
        roles.setdefault(part.file.split, []).append(part.file.role)
        records = reader.read(part.images.read(), part.file.path) if len(part.images) else []
        for row, record in zip(part.image_rows.tolist(), records, strict=True):
            listings[row].append((part.file, record))
    images = []
    columns = (rows.ids, rows.names, rows.source_splits, rows.metadata_keys, listings, image_files)
    for image_id, name, split, key, listed, (data, header) in zip(*columns, strict=True):
        image = to_row(image_id, name, listed, roles[split], data, header, conversion.exif, report)
        if split != conversion.home_split:
            image.extra.source_split = split
        image.extra.metadata_key = key
        images.append(image)
    return images


def _annotation_parts(rows: Rows, schema: RowSchema, polygons: Polygons) -> dict[Kind, list[Part]]:
    parts: dict[Kind, list[Part]] = {kind: [] for kind in Kind}
    present = {
        source: list(map(Kind, np.flatnonzero(np.bincount(source.kinds)).tolist()))
        for source in rows.files
        if len(source.kinds)
    }
    files = [source.file for source, kinds in present.items() if Kind.OBJECT in kinds]
    for source, kinds in present.items():
        decoded = {}
        for kind in kinds:
            positions = np.flatnonzero(source.kinds == kind)
            texts, path = source.annotations.take(positions).read(), source.file.path
            records: Sequence[Record]
            if kind is Kind.PANOPTIC:
                records = [parse_record(text, path) for text in texts]
            elif kind is Kind.CAPTION:
                records = captions.caption_reader(schema).read(texts, path)
            else:
                company = source.file, files, len(kinds) == 1
                records = read_objects(schema.objects, texts, *company, polygons)
            parts[kind].append(
                Part(source.file, records, source.annotation_rows[positions].tolist())
            )
            decoded[kind] = iter(records)
        if len(decoded) > 1:
            _note_mixed_order(source, [next(decoded[kind]) for kind in source.kinds.tolist()])
    return parts


def _note_mixed_order(source: FileRows, records: list[Record]) -> None:
    """An export writes an image's objects, then its captions, unless it is told otherwise."""
    triples = zip(source.annotation_rows.tolist(), source.kinds.tolist(), records, strict=True)
    for _, group in groupby(triples, lambda triple: triple[0]):
        _, kinds, own_records = zip(*group, strict=True)
        if list(kinds) != sorted(kinds):
            note_places(own_records)
