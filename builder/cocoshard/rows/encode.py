"""From the records of COCO files to a batch of rows. `restore.py` is the way back.

A caller decodes `images` records with `image_reader`, makes a `PendingRow` of each image with
`start_row`, and gives those to `to_batch` with their annotations, which come from
`decode_texts` or `convert_records`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from cocoshard.base.options import Exif
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Report
from cocoshard.base.text import shown
from cocoshard.base.values import Record
from cocoshard.rows.arrays import image_array
from cocoshard.rows.columns import LABEL_FILE, PLACES, Kind, ObjectSchema, RowSchema, SourceFile
from cocoshard.rows.frames import is_resized, is_turned, recorded_size, size_mismatch
from cocoshard.rows.image_header import (
    DECODABLE_PIXELS,
    UNREAD,
    Header,
    has_same_shape,
    without_orientation,
)
from cocoshard.rows.objects import Annotations, object_reader, objects_column, read_objects
from cocoshard.rows.records import (
    INT,
    NOTES,
    TEXT,
    Patches,
    PendingRow,
    RecordReader,
    RowExtra,
    extra_field,
    id_field,
    make_patch,
    make_raw_patch,
    merge_records,
    misfits,
    note_places,
    parse_record,
    unless_usual,
)
from cocoshard.rows.restore import implied_caption, implied_panoptic, usual_panoptic


class AnnotationTexts(NamedTuple):
    """One file's annotations as JSON, ordered by row and then as in the file."""

    file: SourceFile
    texts: list[bytes]
    # Each one's row in the batch, and its `Kind`.
    rows: Indices
    kinds: npt.NDArray[np.int8]


@lru_cache(maxsize=8)
def image_reader(schema: RowSchema) -> RecordReader:
    core = {"id": id_field(schema.image_id), "file_name": TEXT, "width": INT, "height": INT}
    extras = {field.name: extra_field(field.type) for field in schema.image_extras}
    return RecordReader(core | extras, LABEL_FILE)


def start_row(
    image_id: Any,
    name: str,
    listings: Sequence[tuple[SourceFile, Record]],
    usual_roles: Sequence[str],
    data: bytes,
    header: Header,
    exif: Exif,
    report: Report,
) -> tuple[PendingRow, bytes]:
    """Return an image's row, and the bytes to store for it.

    `listings` has the image's decoded record in each file that lists it, and `usual_roles` are the
    roles of all the files of its split.
    """
    file, first = listings[0]
    # Nearly every image is listed once in each file, just as it is, so its patch is only its notes.
    if (
        header.orientation == 1
        and first.get("width") == header.width
        and first.get("height") == header.height
        and first.get("id") == image_id
        and first.get("file_name") == name
        and (NOTES not in first or len(listings) == 1)
        and len(listings) == len(usual_roles)
        and (len(listings) == 1 or len({f for f, own in listings if own == first}) == len(listings))
    ):
        row = PendingRow(image_id, name, file, header.width, header.height, first, RowExtra())
        if NOTES in first:
            row.extra.image = {file.role: first[NOTES]}
            _add_label_file(row, first)
    else:
        implied = merge_records(record for _, record in listings)
        row = PendingRow(image_id, name, file, *header.displayed, implied, RowExtra())
        _add_label_file(row, first)
        data = _fit_orientation(row, data, header, exif, report)
        implied.update(id=image_id, file_name=name, width=row.width, height=row.height)
        patches = {source.role: make_patch(implied, record) for source, record in listings}
        for role, times in Counter(source.role for source, _ in listings).items():
            if times > 1:
                patches[role]["times"] = times
        row.extra.image = unless_usual(patches, usual_roles)
    if header.width * header.height > DECODABLE_PIXELS:
        message = (
            f"{shown(name)} has {header.width:,} x {header.height:,} pixels; Pillow will not "
            "decode it unless PIL.Image.MAX_IMAGE_PIXELS is raised"
        )
        report(row.problem(Code.OVERSIZED_IMAGE, message))
    return row, data


def _add_label_file(row: PendingRow, record: Record) -> None:
    if type(label_file := misfits(record).get(LABEL_FILE)) is dict:
        row.label_file, row.places = label_file, label_file.pop(PLACES, ())


def _fit_orientation(
    row: PendingRow, data: bytes, header: Header, exif: Exif, report: Report
) -> bytes:
    """Return bytes that decode to an image under its boxes, or report why they may not."""
    declared = (row.record.get("width"), row.record.get("height"))
    stored, recorded = (header.width, header.height), recorded_size(row.record)
    if header.orientation != 1:
        # The shape tells, also of a picture that was resized since.
        shapes = [s for s in (stored, header.displayed) if recorded and has_same_shape(recorded, s)]
        shapes = [recorded] if recorded in shapes else shapes
        sizes_tell = stored != header.displayed and len(shapes) == 1
        about = f"{shown(row.name)} has EXIF orientation {header.orientation}"
        if exif == "stored" or (exif == "auto" and sizes_tell and shapes == [stored]):
            if upright := without_orientation(data, header):
                data, row.extra.exif = upright
                row.width, row.height = stored
            else:
                message = f"{about} in a form that cannot be switched off; it will decode turned"
                report(row.problem(Code.EXIF_UNCERTAIN, message))
        elif exif == "auto" and not sizes_tell and "as_displayed" not in (row.label_file or ()):
            message = (
                f"{about}, and its size does not tell which way it was labelled; taken as "
                "displayed (--exif decides outright)"
            )
            report(row.problem(Code.EXIF_UNCERTAIN, message))
    size = row.width, row.height
    if recorded and header.orientation > 4 and is_turned(recorded, size):
        recorded = recorded[::-1]  # `--exif` has overruled the record.
    if is_resized(recorded, size) and header is not UNREAD:
        row.other_size = recorded
    elif declared[0] not in (None, row.width) or declared[1] not in (None, row.height):
        report(size_mismatch(row, declared))
    return data


def to_batch(
    schema: RowSchema,
    class_names: Sequence[str],
    rows: Sequence[PendingRow],
    by_kind: Mapping[Kind, Sequence[Annotations]],
    masks: Sequence[tuple[bytes, str] | None],
    given: Mapping[str, pa.Array],
    report: Report,
) -> pa.RecordBatch:
    """Return the rows with their annotations.

    `masks` has each row's panoptic PNG and its path. `given` are the columns that the caller
    has ready: `file_name`, `image`, and those of the table.
    """
    labels = {name: index for index, name in enumerate(class_names)}
    objects = by_kind[Kind.OBJECT]
    columns = {
        "image_id": pa.array([row.id for row in rows], schema.image_id),
        "width": pa.array([row.width for row in rows], pa.int32()),
        "height": pa.array([row.height for row in rows], pa.int32()),
        "objects": objects_column(schema.objects, Kind.OBJECT, objects, rows, labels, report),
        **given,
    }
    if schema.caption_id is not None:
        columns |= _caption_columns(schema.caption_id, by_kind[Kind.CAPTION], rows)
    if schema.segments is not None:
        segments = _segments(schema.segments, by_kind[Kind.PANOPTIC], rows, masks, report)
        columns["segments"] = objects_column(
            schema.segments, Kind.PANOPTIC, segments, rows, labels, report
        )
        columns["panoptic_mask"] = image_array(
            [mask and mask[0] for mask in masks], [mask and mask[1] for mask in masks]
        )
    for key in schema.image_extras:
        columns[key.name] = pa.array([row.record.get(key.name) for row in rows], key.type)
    columns["extra"] = pa.array([row.extra.encode() for row in rows], pa.string())
    arrow_schema = schema.arrow_schema()
    return pa.RecordBatch.from_arrays([columns[n] for n in arrow_schema.names], schema=arrow_schema)


def convert_records(schema: RowSchema, kind: Kind, records: list[Record]) -> list[Record]:
    """Return parsed annotations of one kind as `decode_texts` would give them from their JSON."""
    if kind is Kind.PANOPTIC:
        return records
    reader = object_reader(schema.objects) if kind is Kind.OBJECT else _caption_reader(schema)
    return reader.convert_all(records)


def decode_texts(
    schema: RowSchema, annotations: Sequence[AnnotationTexts]
) -> dict[Kind, list[Annotations]]:
    """Return the files' annotations, by kind, in the values that their columns can hold."""
    by_kind: dict[Kind, list[Annotations]] = {kind: [] for kind in Kind}
    with_objects = [own.file for own in annotations if (own.kinds == Kind.OBJECT).any()]
    for file, all_texts, rows, kinds in annotations:
        decoded = {}
        for kind in map(Kind, np.flatnonzero(np.bincount(kinds)).tolist()):
            texts = list(compress(all_texts, (kinds == kind).tolist()))
            if kind is Kind.OBJECT:
                records = read_objects(schema.objects, texts, file, with_objects)
            elif kind is Kind.CAPTION:
                records = _caption_reader(schema).read(texts, file.path)
            else:
                records = [parse_record(text, file.path) for text in texts]
            by_kind[kind].append(Annotations(file, records, rows[kinds == kind].tolist()))
            decoded[kind] = iter(records)
        if len(decoded) > 1:
            _note_mixed_order(rows, kinds, [next(decoded[kind]) for kind in kinds.tolist()])
    return by_kind


def _note_mixed_order(rows: Indices, kinds: npt.NDArray[np.int8], records: list[Record]) -> None:
    """Note the order of a file's annotations where it is not an export's, which is by kind."""
    triples = zip(rows.tolist(), kinds.tolist(), records, strict=True)
    for _, group in groupby(triples, lambda triple: triple[0]):
        _, own_kinds, own_records = zip(*group, strict=True)
        if list(own_kinds) != sorted(own_kinds):
            note_places(own_records)


@lru_cache(maxsize=8)
def _caption_reader(schema: RowSchema) -> RecordReader:
    ids = {"id": id_field(schema.caption_id), "image_id": id_field(schema.image_id)}
    return RecordReader(ids | {"caption": TEXT})


def _caption_columns(
    id_type: pa.DataType, annotations: Sequence[Annotations], rows: Sequence[PendingRow]
) -> dict[str, pa.Array]:
    texts: list[list[str]] = [[] for _ in rows]
    ids: list[list[Any]] = [[] for _ in rows]
    for file, records, owners in annotations:
        is_usual = Kind.CAPTION in file.usual_for
        for record, owner in zip(records, owners, strict=True):
            if NOTES in record or not is_usual:
                row, place = rows[owner], str(len(texts[owner]))
                implied = implied_caption(row.id, record.get("id"), record["caption"])
                row.extra.captions = row.extra.captions or {}
                row.extra.captions[place] = {file.role: make_patch(implied, record)}
            texts[owner].append(record["caption"])
            ids[owner].append(record.get("id"))
    return {
        "captions": pa.array(texts, pa.list_(pa.string())),
        "caption_ids": pa.array(ids, pa.list_(id_type)),
    }


def _segments(
    schema: ObjectSchema,
    annotations: Sequence[Annotations],
    rows: Sequence[PendingRow],
    masks: Sequence[tuple[bytes, str] | None],
    report: Report,
) -> list[Annotations]:
    """Take the segments out of parsed panoptic records, and keep the rest in the rows' `extra`."""
    reader, found = object_reader(schema), []
    patches: dict[int, list[Patches]] = {}
    usual: dict[int, list[Patches]] = {}
    for file, records, owners in annotations:
        found.append(segments := Annotations(file, [], []))
        for record, owner in zip(records, owners, strict=True):
            row, mask, implied = rows[owner], masks[owner], {}
            if owner in patches:
                message = (
                    "a second panoptic record of an image is kept in `extra`, without its mask"
                )
                report(row.problem(Code.MISSING_MASK, message, file))
            else:
                info = [segment for segment in record["segments_info"] if type(segment) is dict]
                segments.records.extend(map(reader.convert, info))
                segments.rows.extend([owner] * len(info))
                implied = implied_panoptic(row.id, mask and mask[1], info)
                usual[owner] = usual_panoptic(file.usual_roles(Kind.PANOPTIC), bool(mask))
            patches.setdefault(owner, []).append({file.role: make_raw_patch(implied, record)})
    for owner, own in patches.items():
        if own != usual[owner]:
            rows[owner].extra.panoptic = own
    return found
