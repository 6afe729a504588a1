"""What shows only in a whole annotation file, such as its form of boxes, or in a whole listing."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

import numpy as np

from cocoshard.base.errors import SourceError
from cocoshard.base.options import SourceOptions
from cocoshard.base.packed import Indices, end_step
from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.split_names import exact_meaning, mentioned_split
from cocoshard.base.text import as_unicode, counted, listed, shown
from cocoshard.base.values import Record, id_text
from cocoshard.rows.columns import BY_RECORD, Kind
from cocoshard.rows.frames import Size, is_resized, is_turned, recorded_size
from cocoshard.rows.records import to_floats
from cocoshard.rows.shapes import DECLARING_KEYS, declared_format, in_pixels
from cocoshard.sources.boxes import (
    BoxEvidence,
    Resized,
    false_crowds,
    room_for_boxes,
    settle_forms,
    usual_frame,
)
from cocoshard.sources.coco.layout import AnnotationFile, is_annotation_folder
from cocoshard.sources.coco.survey import GEOMETRY_KEYS, NO_ID, Facts
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import Folder, are_local
from cocoshard.sources.image_files import FoundImages
from cocoshard.sources.labels import headers_of, source_format
from cocoshard.sources.table_columns import TABLE_NAMES
from cocoshard.storage.locations import TAR_SUFFIXES

_DATA_ENDINGS = (".json", ".zip", *TAR_SUFFIXES)
# This many annotations are enough to judge a file by.
_SAMPLE = 400
# So many images' headers tell whether a file's were resized; fewer, in an archive or a bucket.
_HEADERS, _COSTLY_HEADERS = 256, 8
# So many resized images are enough to tell which size their boxes are on.
_LOT = 2048
_LIKE_GEOMETRY = re.compile(
    r"box|rect(?!i)|bound|poly|points|segm|coord|contour|^x_?(min|1)?$", re.I
)


def judge_objects(
    files: Sequence[AnnotationFile], images: FoundImages, options: SourceOptions, note: Note
) -> tuple[list[Record], bool]:
    """Each file's fields of `SourceFile` on its objects, and whether pictures were resized.

    A file is judged by a sample.
    """
    forms: dict[AnnotationFile, str] = {}
    given, samples, sizes, evidence = options.bbox_format, {}, {}, {}
    for file in files:
        document = file.document
        is_object = (document.kinds == Kind.OBJECT) & (document.owners >= 0)
        end_step()
        positions = np.flatnonzero(is_object)[:: sample_step(int(is_object.sum()))].copy()
        records = samples[file] = list(document.annotations.parsed(positions))
        # YOLO's records have the sizes that were measured.
        is_measured = source_format({file.path: document.tables}) == "yolo"
        sizes[file] = _resized_images(file, images) if records and not is_measured else {}
        form, is_known = (given, True) if given else _declared_format(file, records, note)
        found = BoxEvidence(f" of {file.path}", is_coco=is_known)
        owners = document.owners[positions]
        rooms = (
            room_for_boxes(recorded_size(image), sizes[file].get(owner, (None, None))[1])
            for owner, image in zip(owners.tolist(), document.images.parsed(owners), strict=True)
        )
        found.add(zip(records, rooms, strict=True))
        if form is None:
            evidence[file] = found
        elif found.ending and form[-1] != "n" and form != BY_RECORD and given != "xywh":
            note(f"The boxes of {file.path} are shares of the size, and were read as {form}n.")
            forms[file] = f"{form}n"
        else:
            forms[file] = form
    forms |= zip(evidence, settle_forms(list(evidence.values()), note), strict=True)
    by_split: dict[str, list[Record]] = defaultdict(list)
    for file in files:
        by_split[file.split] += samples[file] if file.task != "stuff" else []
    fields = []
    for file, records in samples.items():
        facts, frame = file.document.facts, None
        if sizes[file] and not (options.boxes_in or forms[file].endswith("n")):
            frame = usual_frame(file.path, _with_objects(file, sizes[file], forms[file]), note)
        # Stuff is crowds by its nature, and the other formats say so only where they mean it.
        is_meant = file.task == "stuff" or file.document.image_folder is not None
        doubted = [] if is_meant else records
        mention_rotation(file.path, facts, note)
        fields.append(
            {
                "box_format": forms[file],
                "has_rotation": bool(facts.rotated_boxes),
                "checks_boxes": should_have_boxes(file.path, facts, records, note),
                "boxes_in": options.boxes_in,
                "usual_frame": frame,
                "false_crowds": false_crowds(
                    file.path, options.crowds, doubted, by_split[file.split], note
                ),
            }
        )
    return fields, any(sizes.values())


def _resized_images(file: AnnotationFile, images: FoundImages) -> dict[int, tuple[Size, Size]]:
    """The record's size and the file's, by the position of each image where they differ.

    Only if a sample has such an image are the others looked at.
    """
    items = images.items[file.path]
    positions = np.flatnonzero(images.has_file[items])

    def among(chosen: Indices) -> Iterator[tuple[int, tuple[Size, Size]]]:
        for lot in np.split(chosen, range(_LOT, len(chosen), _LOT)):
            headers = headers_of(images.entries.take(items[lot]))
            sizes = map(recorded_size, file.document.images.parsed(lot))
            for position, recorded, header in zip(lot.tolist(), sizes, headers, strict=True):
                if recorded and header:
                    is_stored = header.orientation > 4 and is_turned(recorded, header.displayed)
                    if is_resized(recorded, size := header[:2] if is_stored else header.displayed):
                        yield position, (recorded, size)

    first = images.entries.take(items[positions[:1]])
    is_cheap = are_local(first) and all(isinstance(entry.volume, Folder) for entry in first)
    sample = positions[:: len(positions) // (_HEADERS if is_cheap else _COSTLY_HEADERS) + 1]
    if found := dict(among(sample)):
        found |= islice(among(np.setdiff1d(positions, sample)), _LOT)
    return found


def _with_objects(
    file: AnnotationFile, sizes: dict[int, tuple[Size, Size]], form: str
) -> Iterable[Resized]:
    document, found = file.document, {n: Resized(*own, []) for n, own in sizes.items()}
    positions = np.flatnonzero((document.kinds == Kind.OBJECT) & np.isin(document.owners, [*sizes]))
    owners = document.owners[positions].tolist()
    for owner, record in zip(owners, document.annotations.parsed(positions), strict=True):
        own = (declared_format(record) or "xywh") if form == BY_RECORD else form
        found[owner].objects.append(in_pixels(record, own, *found[owner].size))
    return found.values()


def sample_step(count: int) -> int:
    """The step between the objects that a file with this many is judged by."""
    return count // _SAMPLE + 1


def should_have_boxes(path: str, facts: Facts, records: Sequence[Record], note: Note) -> bool:
    """False for a file of bare labels, unless its boxes seem to be under a key of its own."""
    if facts.has_geometry or not records:  # Panoptic segments always have boxes.
        return True
    for record in records:
        for key in sorted(record.keys() - {*GEOMETRY_KEYS, *DECLARING_KEYS}):
            value = record[key]
            if re.search("box", key, re.I) and len(to_floats(value) or ()) == 4:
                raise SourceError(
                    f"{path} has no `bbox`, and {shown(key)} seems to hold its boxes, such as "
                    f"{shown(value)}. Rename that key to 'bbox'."
                )
            if value and (_LIKE_GEOMETRY.search(key) or len(to_floats(value) or ()) == 4):
                note(f"{path} has no boxes. If {shown(key)} holds them, rename it to 'bbox'.")
                return bool(_LIKE_GEOMETRY.search(key))
    return False


def _declared_format(
    file: AnnotationFile, records: Sequence[Record], note: Note
) -> tuple[str | None, bool]:
    """The form of boxes that a file or its records declare, and whether it names none unknown."""
    tables, remedy = file.document.tables, "--bbox-format says how to read the boxes."
    info = tables["info"] if type(tables.get("info")) is dict else {}
    own = set(filter(None, map(declared_format, records)))
    form = declared_format(tables) or declared_format(info)
    is_known = True
    for place, key in product((tables, info, *records), DECLARING_KEYS):
        if is_known and place.get(key) and not declared_format({key: place[key]}):
            note(f"{file.path} has the unknown {key} {shown(place[key])}. {remedy}")
            is_known = False
    if named := listed(sorted((own or {form or "xywh"}) - {"xywh"})):
        note(f"{file.path} declares its boxes as {named}, so they were converted. {remedy}")
    return BY_RECORD if own - {"xywh"} else "xywh" if own else form, is_known


def mention_rotation(path: str, facts: Facts, note: Note) -> None:
    if facts.rotated_boxes:
        note(
            f"{path} has a `rotation` on {counted(facts.rotated_boxes, 'object')}. Unless it has a "
            "mask, each gets the upright box that encloses its turned one."
        )


def check_annotation_ids(file: AnnotationFile, report: Report) -> None:
    """Report the annotations whose image is not listed, and those whose id is used again."""
    document = file.document
    for record in document.annotations.parsed(np.flatnonzero(document.owners < 0)):
        own_id = "" if record.get("id") is None else id_text(record["id"])
        why = f"its image {shown(record.get('image_id'))} is not listed"
        message = f"annotation {own_id or 'without an id'} is left out: {why}"
        report(Problem(Code.ORPHAN_ANNOTATION, file.path, own_id, message, file.split))
    for kind in np.flatnonzero(document.kind_counts):
        chosen = (document.kinds == kind) & (document.id_codes != NO_ID)
        end_step()
        if not are_distinct(document.id_codes[chosen]):
            positions = np.flatnonzero(chosen)[repeats(document.id_codes[chosen])]
            report_repeats(file.path, file.split, document.annotations.parsed(positions), report)


def repeats(codes: Indices) -> Indices:
    """The positions of the codes that an earlier position has too."""
    return np.delete(np.arange(len(codes)), np.unique(codes, return_index=True)[1])


def report_repeats(path: str, split: str, records: Iterable[Record], report: Report) -> None:
    for record in records:
        own_id, image_id = id_text(record["id"]), id_text(record.get("image_id"))
        message = f"the annotation id {own_id} is used again on image {image_id}; both are kept"
        report(Problem(Code.REPEATED_ANNOTATION_ID, path, own_id, message, split, image_id))


def are_distinct(codes: Indices) -> bool:
    """Whether no code occurs twice. This sorts them in place."""
    codes.sort()
    return not (codes[1:] == codes[:-1]).any()


def report_unreadable(
    listing: Listing, files: Sequence[AnnotationFile], report: Report, note: Note
) -> None:
    """Report the unreadable paths that may hide a split or the table, and note other folders."""
    others = []
    for path, why in sorted(listing.tree.unreadable.items()):
        if _may_hide_records(path, listing, files):
            message = f"it {why}, so whatever it holds is left out; mend it, or remove it"
            report(Problem(Code.UNREADABLE_PATH, as_unicode(path), "", message))
        elif not posixpath.splitext(path)[1]:
            others.append(f"{path} {why}")
    if others:
        note(f"Not looked into: {listed(others, 3)}.")


def _may_hide_records(path: str, listing: Listing, files: Sequence[AnnotationFile]) -> bool:
    folder, name = posixpath.split(path)
    if name.lower() in TABLE_NAMES:
        return listing.metadata is None
    if listing.annotations:  # Each of those was read.
        return any(path.startswith(f"{item.path}/") for item in listing.annotations)
    if any(known.startswith(f"{path}/") for known in listing.known_splits):
        return True
    if posixpath.splitext(name)[1]:
        return name.lower().endswith(_DATA_ENDINGS)
    # Beside `job1/`, which is a split, `job2/` may be another.
    bases = (file.base.rstrip("/") for file in files if file.base)
    peers = [posixpath.basename(base) for base in bases if posixpath.dirname(base) == folder]
    is_peer = any(not exact_meaning(peer) for peer in peers)
    # Where no split's folder holds its annotations, the unreadable one is only of images.
    return is_peer or is_annotation_folder(name) or bool(peers and mentioned_split(name))
