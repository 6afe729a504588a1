"""Object annotations as the `objects` column, and panoptic segments as `segments`."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, combinations, compress, count, groupby, pairwise, product, repeat
from operator import contains, is_
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Report
from cocoshard.base.text import shown
from cocoshard.base.values import Record, same
from cocoshard.rows import rle
from cocoshard.rows.arrays import ObjectLists, indices
from cocoshard.rows.columns import THIN_SHAPES, Kind, ObjectSchema, SourceFile, derived_id
from cocoshard.rows.coordinates import Scale
from cocoshard.rows.fast_paths import PolygonColumn
from cocoshard.rows.frames import scale_to_picture, written
from cocoshard.rows.labels import placeholder
from cocoshard.rows.records import (
    FLOAT,
    INT,
    NOTES,
    PendingRow,
    RecordReader,
    encode_patches,
    extra_field,
    id_field,
    make_patch,
    merge_records,
    misfits,
    note_places,
    replace_value,
)
from cocoshard.rows.scaling import scaled
from cocoshard.rows.shapes import (
    BOX_FIELD,
    KEYPOINTS_FIELD,
    MASK_FIELDS,
    box_and_area,
    box_of_keypoints,
    convert_box,
    is_painted,
    settle_keypoints,
)

# The members of `objects` that are no key of a record.
_NOT_IN_RECORDS = ("category", "rle", "extra")
# What a member has for a record without its key, where that is not null.
_BLANKS = {"keypoints": [], "num_keypoints": 0}
# Tools that round coordinates overshoot the edge by up to a pixel.
_EDGE_TOLERANCE = 1.0


class Annotations(NamedTuple):
    """One file's decoded annotations of one kind, ordered by row and then as in the file."""

    file: SourceFile
    records: list[Record]
    rows: list[int]


@dataclass
class _Objects:
    """Each object's first record with its file and row, and its records in later files."""

    records: list[Record] = field(default_factory=list)
    files: list[SourceFile] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    repeats: dict[int, list[tuple[SourceFile, Record]]] = field(default_factory=dict)

    def sources(self, index: int) -> list[tuple[SourceFile, Record]]:
        """Return each file that has an object, with its record there."""
        return [(self.files[index], self.records[index]), *self.repeats.get(index, ())]


def read_objects(
    schema: ObjectSchema, texts: list[bytes], file: SourceFile, files: Sequence[SourceFile]
) -> list[Record]:
    """Decode one file's objects for `objects_column`. `files` are all with objects in the batch."""
    # Converting a box and comparing two files of one task are all that looks inside every mask.
    needs_masks = not file.has_plain_boxes or _share_a_task(files)
    return object_reader(schema, schema.has_polygons and not needs_masks).read(texts, file.path)


@lru_cache(maxsize=16)
def object_reader(schema: ObjectSchema, unparsed_masks: bool = False) -> RecordReader:
    fields = {"id": id_field(schema.id), "category_id": id_field(schema.category_id)}
    fields |= {"bbox": BOX_FIELD, "area": FLOAT, "iscrowd": INT}
    if schema.image_id is not None:
        fields["image_id"] = id_field(schema.image_id)
    if schema.masks != "none":
        fields["segmentation"] = MASK_FIELDS[schema.masks]
    if schema.keypoints:
        fields |= {"keypoints": KEYPOINTS_FIELD, "num_keypoints": INT}
    if unparsed_masks:  # They stay JSON text, for `PolygonColumn` to read.
        fields["segmentation"] = fields["segmentation"]._replace(plain=msgspec.Raw)
    return RecordReader(fields | {extra.name: extra_field(extra.type) for extra in schema.extras})


def objects_column(
    schema: ObjectSchema,
    kind: Kind,
    annotations: Sequence[Annotations],
    rows: Sequence[PendingRow],
    labels: Mapping[str, int],
    report: Report,
) -> pa.StructArray:
    """Return the rows' objects. One that is in several files becomes one, with a patch for each."""
    objects = _Objects()
    for own in annotations:
        _convert_boxes(own, rows)
        _add_file(objects, own)
        if kind is Kind.OBJECT and own.file.false_crowds != "none":
            _unmark_crowds(own)
    scales = _scales(annotations, rows, report) if kind is Kind.OBJECT else {}
    if scales:  # Those objects are judged on the size that they were drawn on.
        rows = list(rows)
        for number, scale in scales.items():
            rows[number] = replace(rows[number], width=scale.old[0], height=scale.old[1])
    if _share_a_task([own.file for own in annotations]):
        _report_conflicts(objects, rows, report)
    polygons = PolygonColumn(schema.masks, objects.records, objects.files)
    types, owners = schema.item_types(), indices(objects.rows)
    # Most objects are simply their record, and go from record to column without Python code.
    blanks = {name: _BLANKS.get(name) for name in types if name not in _NOT_IN_RECORDS}
    columns = {name: _values(objects.records, name, blank) for name, blank in blanks.items()}
    columns |= {"rle": [None] * len(owners), "extra": [None] * len(owners)}
    order = np.argsort(owners, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
    faults: list[tuple[Code, int, str]] = []
    odd_files = {own.file for own in annotations if kind not in own.file.usual_for}
    for index in _unusual(schema, objects, odd_files, columns):
        sources, row = objects.sources(index), rows[objects.rows[index]]
        polygons.make_comparable(sources)
        cell = merge_records(record for _, record in sources)
        _derive(schema, cell, row, int(places[index]))
        faults += ((code, index, why) for code, why in _unusable_shapes(cell, sources[0][1], row))
        patches = {file.role: make_patch(cell, record) for file, record in sources}
        if type(mask := cell.get("segmentation")) is dict:
            cell["segmentation"], columns["rle"][index] = [], rle.compressed(mask["counts"])
            for patch in patches.values():
                patch.update(rle.form_patch(mask, row.height, row.width))
        columns["extra"][index] = encode_patches(patches, sources[0][0].usual_roles(kind))
        for name, blank in blanks.items():
            columns[name][index] = cell.get(name, blank)
    pairs = zip(objects.files, columns["category_id"], strict=True)
    columns["category"] = [labels[file.class_names[category_id]] for file, category_id in pairs]
    if schema.has_polygons:
        columns["segmentation"] = polygons.finish(columns["segmentation"])
    members = {name: pa.array(columns[name], item) for name, item in types.items()}
    # A label file is its rows' only file, and so their objects are in order.
    firsts, category_ids = np.searchsorted(owners, np.arange(len(rows))), columns["category_id"]
    for code, index, fault in chain(faults, _doubts(members, objects, rows, owners)):
        own_id, row = columns["id"][index], rows[objects.rows[index]]
        file, position = objects.files[index], int(index - firsts[objects.rows[index]])
        called = row.object_called(position, own_id, file.class_names[category_ids[index]])
        report(row.problem(code, f"{called} {fault}", file, own_id))
    if (owners[1:] < owners[:-1]).any():
        members = {name: items.take(order) for name, items in members.items()}
    column = ObjectLists(members, owners[order], len(rows)).column()
    if scales:
        return scaled(column, scales, [row.name for row in rows], keeps_source=True).column()
    return column


def _unmark_crowds(annotations: Annotations) -> None:
    are_all = annotations.file.false_crowds == "all"
    for record in annotations.records:
        if record.get("iscrowd") and (are_all or is_painted(written(record, "segmentation"))):
            replace_value(record, "iscrowd", 0)


def _scales(
    annotations: Sequence[Annotations], rows: Sequence[PendingRow], report: Report
) -> dict[int, Scale]:
    """The scale of each row whose objects were drawn on its picture before that was resized."""
    resized: dict[int, list[Record]] = {n: [] for n, row in enumerate(rows) if row.other_size}
    files: dict[int, SourceFile] = {}
    for file, records, owners in annotations if resized else ():
        for record, owner in zip(records, owners, strict=True):
            if owner in resized:
                resized[owner].append(record)
                files.setdefault(owner, file)
    found = (
        (n, scale_to_picture(rows[n], files.get(n, rows[n].file), own, report))
        for n, own in resized.items()
    )
    return {n: scale for n, scale in found if scale}


def _convert_boxes(annotations: Annotations, rows: Sequence[PendingRow]) -> None:
    file, is_plain = annotations.file, annotations.file.has_plain_boxes
    for record, row in zip(annotations.records, annotations.rows, strict=True):
        if not (is_plain and "bbox" in record):
            convert_box(record, file, rows[row].width, rows[row].height)


def _values(records: Sequence[Record], key: str, blank: Any = None) -> list[Any]:
    return list(map(dict.get, records, repeat(key), repeat(blank)))


def _unusual(
    schema: ObjectSchema,
    objects: _Objects,
    odd_files: set[SourceFile],
    columns: dict[str, list[Any]],
) -> list[int]:
    """Return the objects that need something derived, or an `extra`, as those of `odd_files` do."""
    records = objects.records
    tests: list[Iterable[bool]] = [map(contains, records, repeat(NOTES))]
    needed = (columns[name] for name in ("id", "bbox", "area", "iscrowd"))
    tests += (map(is_, values, repeat(None)) for values in needed if None in values)
    if schema.masks != "none":
        masks = columns.get("segmentation") or _values(records, "segmentation")
        tests.append(map({dict, type(None)}.__contains__, map(type, masks)))
    if schema.keypoints:
        tests.append(map(_has_half_a_pose, records))
    if odd_files:
        tests.append(map(odd_files.__contains__, objects.files))
    return sorted(set(objects.repeats).union(*(compress(count(), test) for test in tests)))


def _has_half_a_pose(record: Record) -> bool:
    """Whether a record has empty keypoints, or only one of `keypoints` and `num_keypoints`."""
    if "keypoints" in record:
        return not record["keypoints"] or "num_keypoints" not in record
    return "num_keypoints" in record


def _derive(schema: ObjectSchema, cell: Record, row: PendingRow, place: int) -> None:
    """Add what trainers need and the source lacks. `place` is the object's within its row."""
    if "id" not in cell:
        number = derived_id(row.id, place)
        cell["id"] = number if schema.id == pa.int64() else str(number)
    if schema.image_id is not None:
        cell["image_id"] = row.id
    if schema.masks != "none":
        cell.setdefault("segmentation", [])
    settle_keypoints(cell)
    cell.setdefault("iscrowd", 0)
    if "bbox" not in cell or "area" not in cell:
        box, area = box_and_area(cell.get("segmentation")) or (None, None)
        box = box or box_of_keypoints(cell.get("keypoints", [])) or [0.0] * 4
        _, _, width, height = cell.setdefault("bbox", box)
        cell.setdefault("area", area or width * height)


def _unusable_shapes(cell: Record, record: Record, row: PendingRow) -> Iterator[tuple[Code, str]]:
    """Yield what is wrong with an RLE, or with the first record's mask or keypoints."""
    mask, given = cell.get("segmentation"), misfits(record)
    if type(mask) is dict and (fault := rle.fault_of(mask, row.height, row.width)):
        yield Code.DOUBTFUL_MASK, fault
    if given.get("segmentation") and not mask:
        yield Code.DOUBTFUL_MASK, "has a segmentation that is neither polygons nor RLE"
    if given.get("keypoints") and not cell.get("keypoints"):
        fault = f"has the keypoints {shown(given['keypoints'])}, which are not x, y, v numbers"
        yield Code.DOUBTFUL_KEYPOINTS, f"{fault}; it has none"


def _doubts(
    members: dict[str, pa.Array], objects: _Objects, rows: Sequence[PendingRow], owners: Indices
) -> Iterator[tuple[Code, int, str]]:
    """Yield the objects whose box or polygons are doubtful, each with what is wrong."""
    widths = indices(row.width for row in rows)[owners]
    heights = indices(row.height for row in rows)[owners]
    x, y, width, height = members["bbox"].flatten().to_numpy().reshape(-1, 4).T
    with np.errstate(all="ignore"):
        has_size = (width > 0) & (height > 0)
        overshoot = np.maximum.reduce([-x, -y, x + width - widths, y + height - heights])
        is_doubtful = ~(has_size & (overshoot <= _EDGE_TOLERANCE))
    for index in np.flatnonzero(is_doubtful).tolist():
        box, row = members["bbox"][index].as_py(), rows[objects.rows[index]]
        if fault := _box_fault(box, objects.records[index], objects.files[index], row):
            yield Code.DOUBTFUL_BOX, index, fault
    if "segmentation" in members:
        masks = members["segmentation"]
        lengths = np.diff(masks.values.offsets.to_numpy())
        odd = np.flatnonzero((lengths < 6) | (lengths % 2 == 1))
        holders = np.searchsorted(masks.offsets.to_numpy(), odd, side="right") - 1
        last_lengths = dict(zip(holders.tolist(), lengths[odd].tolist(), strict=True))
        for index, length in last_lengths.items():
            fault = f"has a polygon of {length} numbers, which outlines nothing"
            yield Code.DOUBTFUL_MASK, index, fault


def _box_fault(box: list[float], record: Record, file: SourceFile, row: PendingRow) -> str | None:
    """Say what is wrong with a box that has no size or leaves its image, unless it may do so."""
    given, has_size = misfits(record).get("bbox"), box[2] > 0 and box[3] > 0
    if given and "bbox" not in record:
        return f"has the box {shown(given)}, whose form is not certain; its box is zeros"
    if not file.checks_boxes or (not has_size and record.get("shape_type") in THIN_SHAPES):
        return None
    if "bbox" not in record:
        return "has no box, and nothing to derive one from"
    why = (
        f"goes past the edge of its {row.width} x {row.height} image" if has_size else "has no size"
    )
    # Shares times a size, and corners' differences, end in digits that nobody wrote.
    numbers = [round(n, 1 if row.label_file else 2) for n in box]
    fault = f"has the box {numbers}, which {why}"
    return f"{fault}; the source writes it {shown(given)}" if given and given != box else fault


def _add_file(objects: _Objects, later: Annotations) -> None:
    """Add a file's objects. Those that an earlier file has too, as with keypoints, stay one."""
    if not (objects.records and later.records):
        objects.records += later.records
        objects.files += [later.file] * len(later.records)
        objects.rows += later.rows
        return
    rows = set(later.rows)
    earlier: dict[tuple[int, Any], deque[int]] = defaultdict(deque)
    for position, (row, record) in enumerate(zip(objects.rows, objects.records, strict=True)):
        if row in rows and "id" in record:
            earlier[row, record["id"]].append(position)
    for row, pairs in groupby(zip(later.rows, later.records, strict=True), lambda pair: pair[0]):
        records, positions = [record for _, record in pairs], []
        for record in records:
            candidates = earlier.get((row, record.get("id")))
            if candidates and _is_same(objects, candidates, later.file, record):
                positions.append(candidates.popleft())
                objects.repeats.setdefault(positions[-1], []).append((later.file, record))
            else:
                positions.append(len(objects.records))
                objects.records.append(record)
                objects.files.append(later.file)
                objects.rows.append(row)
        if any(before > after for before, after in pairwise(positions)):
            note_places(records)


def _is_same(objects: _Objects, candidates: deque[int], file: SourceFile, record: Record) -> bool:
    """Whether a record is of the first of the objects with its id.

    Files that were numbered apart share ids by chance, so the class and the place must agree.
    """
    other_file, other = objects.files[candidates[0]], objects.records[candidates[0]]
    if not _is_same_class(file, record, other_file, other):
        return False
    is_same_box = record.get("bbox") == other.get("bbox")
    if is_same_box or len(candidates) > 1 or file.task == other_file.task:
        return is_same_box
    # A box round an object's keypoints may be much the smaller.
    shared, smaller, _ = _overlap(record, other)
    return not shared < smaller / 2


def _is_same_class(file: SourceFile, record: Record, other_file: SourceFile, other: Record) -> bool:
    ours, theirs = record.get("category_id"), other.get("category_id")
    names = {file.class_names[ours], other_file.class_names[theirs]}
    if len(names) == 1 or ours != theirs:
        return len(names) == 1
    # A file that does not name the id says nothing against the other's name for it.
    unnamed = placeholder(None if ours is None else str(ours))
    return len({name.casefold() for name in names - {unnamed}}) == 1


def _overlap(a: Record, b: Record) -> tuple[float, float, float]:
    """Return the area that two boxes share, the smaller one's and the larger one's."""
    (ax, ay, aw, ah), (bx, by, bw, bh) = (record.get("bbox") or [0.0] * 4 for record in (a, b))
    across, down = min(ax + aw, bx + bw) - max(ax, bx), min(ay + ah, by + bh) - max(ay, by)
    smaller, larger = sorted((aw * ah, bw * bh))
    return max(across, 0) * max(down, 0), smaller, larger


def _share_a_task(files: Sequence[SourceFile]) -> bool:
    return len({(file.split, file.task) for file in files}) < len(files)


def _report_conflicts(objects: _Objects, rows: Sequence[PendingRow], report: Report) -> None:
    """Report each row that two files of one task tell differently, as a corrected copy does.

    Files that each add objects of their own, such as one for each class, agree.
    """
    by_row: dict[int, dict[SourceFile, dict[int, Record]]] = defaultdict(lambda: defaultdict(dict))
    for index, owner in enumerate(objects.rows):
        for file, record in objects.sources(index):
            by_row[owner][file][index] = record
    for owner, by_file in by_row.items():
        for a, b in combinations(by_file, 2):
            if a.task == b.task and _disagree(a, by_file[a], b, by_file[b]):
                message = (
                    f"image {rows[owner].id} has objects that differ from those in {a.path}; the "
                    "row has those of both, so name only the newer file if one corrects the other"
                )
                report(rows[owner].problem(Code.CONFLICTING_ANNOTATION, message, b))
                break


def _disagree(
    a: SourceFile, ours: dict[int, Record], b: SourceFile, theirs: dict[int, Record]
) -> bool:
    """Whether two files' records of one image, by their objects' indices, contradict."""
    if shared := ours.keys() & theirs.keys():
        keys = product(shared, ("segmentation", "keypoints"))
        shapes = ((ours[index].get(key), theirs[index].get(key)) for index, key in keys)
        return ours.keys() != theirs.keys() or any(x and y and not same(x, y) for x, y in shapes)
    for x, y in product(ours.values(), theirs.values()):
        common, smaller, larger = _overlap(x, y)
        if larger > 0 and x.get("bbox") == y.get("bbox"):
            return True
        is_near = 2 * common > smaller or ("id" in x and x["id"] == y.get("id"))
        if is_near and _is_same_class(a, x, b, y):
            return True
    return False
