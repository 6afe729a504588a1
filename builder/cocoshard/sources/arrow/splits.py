"""One split of a dataset, as its chunks show it: its images' ids and names, and its annotations.

Problems and exports need files to speak of, so a split has those of a COCO folder, by name only:
`annotations/instances_train.json`, `train/1.jpg`.
"""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.options import SourceOptions
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.split_names import split_name
from cocoshard.base.text import shown
from cocoshard.base.values import Record, dump_bytes, id_text, without
from cocoshard.rows.arrays import ObjectLists, indices, is_list, is_number, to_values
from cocoshard.rows.columns import Kind, SourceFile, derived_id
from cocoshard.rows.frames import is_resized
from cocoshard.sources.arrow.columns import IMAGE_KEYS, json_values
from cocoshard.sources.arrow.decoding import unquoted
from cocoshard.sources.arrow.local_copy import Chunk, Picture
from cocoshard.sources.arrow.rows import (
    EDITED_MEMBERS,
    ChunkRows,
    Image,
    Reading,
    RecordMaker,
    both_sizes,
    column_values,
    may_be_quoted,
)
from cocoshard.sources.boxes import Resized, false_crowds, usual_frame
from cocoshard.sources.coco.survey import GEOMETRY_KEYS, Findings, Types, id_codes
from cocoshard.sources.file_checks import (
    mention_rotation,
    repeats,
    report_repeats,
    sample_step,
    should_have_boxes,
)
from cocoshard.sources.files.tree import Entry, Folder, path_parts
from cocoshard.sources.join import names_by_id

# The task of each file that a split may have, in their order.
_TASKS = {Kind.OBJECT: "instances", Kind.PANOPTIC: "panoptic", Kind.CAPTION: "captions"}
# A record takes about this many bytes more than its values do.
_KEY_BYTES = 110
_ANNOTATIONS_AT_A_TIME = 4096
_MOST_RESIZED = 1024


def file_path(split: str, kind: Kind = Kind.OBJECT) -> str:
    return f"annotations/{_TASKS[kind]}_{split}.json"


def usual_split_names(splits: Iterable[str | None]) -> dict[str | None, str]:
    """Each split's usual name, such as `validation` for `val`, unless two would have the same."""
    names = {split: split_name(split or "train") for split in splits}
    uses = Counter(name.casefold() for split, name in names.items() if split)
    for split, name in names.items():
        if split and split != name and uses[name.casefold()] > 1:
            # With this ending, the name is made safe and is not translated.
            own = split_name(f"{split}_split")
            names[split] = own.removesuffix("_split") if split.isalnum() else own
    return names


def image_problem(
    code: Code, split: str, image_id: Any, message: str, kind: Kind = Kind.OBJECT
) -> Problem:
    text = id_text(image_id)
    return Problem(code, file_path(split, kind), text, message, split, text)


class Split:
    """Takes in a split's chunks, and gives each image an id and a name that no other has."""

    def __init__(
        self, name: str, types: Types, entry_of: Callable[[Picture], Entry], report: Report
    ) -> None:
        """`types` gathers the schema of all splits."""
        self.name, self._entry_of, self._report = name, entry_of, report
        self.images: list[Image] = []
        self.new_names: list[str] = []
        # Some of the images whose pictures are not the size that their columns say.
        self.resized: list[Resized] = []
        self._findings, self._kinds = Findings(types), {Kind.OBJECT}
        self._ids: set[str] = set()
        # The digest of the picture at each path, in one letter case.
        self._digests: dict[str, str] = {}
        # For each chunk: how many annotations of each `Kind` each image has, about how many bytes
        # those take, and the codes of their ids.
        self.counts: list[Indices] = []
        self.sizes: list[Indices] = []
        self.codes = {kind: [indices(())] for kind in Kind}

    def add(self, chunk: Chunk, batch: pa.RecordBatch, reading: Reading) -> None:
        if not (images := list(self._named_images(chunk, batch))):
            return
        self.images += images
        if len(images) < len(batch):
            batch = batch.take([image.number - chunk.start for image in images])
        maker, types = RecordMaker(batch, [own.id for own in images], reading), self._findings.types
        types.add_ids("image", maker.image_ids)
        types.extras["image"].add(IMAGE_KEYS, partial(column_values, batch))
        sizes = enumerate(both_sizes(batch) if len(self.resized) < _MOST_RESIZED else ())
        if resized := [(n, a, b) for n, (a, b) in sizes if a and b and is_resized(a, b)]:
            objects = maker.objects()
            self.resized += (Resized(a, b, objects[n]) for n, a, b in resized[:_MOST_RESIZED])
        counts = np.zeros((len(images), len(Kind)), np.int64)
        counts[:, Kind.OBJECT] = self._add_objects(maker, "objects")
        if any(texts is not None for texts in column_values(batch, "captions")):
            self._kinds.add(Kind.CAPTION)
            counts[:, Kind.CAPTION] = list(map(len, captions := maker.captions()))
            types.add_ids("caption", ids := [own["id"] for row in captions for own in row])
            self.codes[Kind.CAPTION].append(id_codes(ids))
        if "segments" in batch.schema.names and any(panoptic := maker.panoptic()):
            self._kinds.add(Kind.PANOPTIC)
            counts[:, Kind.PANOPTIC] = list(map(len, panoptic))
            self._add_objects(maker, "segments")
        types.seen.update(kind for kind in Kind if counts[:, kind].any())
        records = 1 + counts.sum(1)
        self.counts.append(counts)
        self.sizes.append(records * (batch.nbytes // records.sum() + _KEY_BYTES))

    def _named_images(self, chunk: Chunk, batch: pa.RecordBatch) -> Iterator[Image]:
        def report(code: Code, image_id: Any, row: int, fault: str) -> None:
            message = f"row {chunk.first_row + row:,} of {chunk.fragment} {fault}"
            self._report(image_problem(code, self.name, image_id, message))

        names = ("id", "file_name", "picture", "mask", "lost_paths")
        rows = zip(*(column_values(batch, name) for name in names), strict=True)
        for row, (given, name, cell, mask_cell, lost) in enumerate(rows):
            picture = Picture(**cell)
            name = name if name and path_parts(name) else picture.name
            image_id = derived_id(name, picture.digest) >> 1 if given is None else given
            if not picture.digest:
                named = f"({shown(picture.name or name)}) " if name else ""
                fault = f"{named}is left out: {picture.why_missing}"
                report(Code.MISSING_IMAGE, image_id, row, fault)
                continue
            copies = 0
            while id_text(image_id) in self._ids:
                copies += 1
                image_id = derived_id(name, picture.digest, copies) >> 1
            self._ids.add(id_text(image_id))
            if copies and given is not None:
                fault = f"repeats the id {shown(given)}, and has {image_id} instead"
                report(Code.REPEATED_IMAGE_ID, image_id, row, fault)
            for path in lost:
                fault = f"also names {shown(path)}, which is no file; its cell is null"
                report(Code.UNREADABLE_PATH, image_id, row, fault)
            name, file = self._placed(self.name, name, picture)
            mask = None
            if mask_cell and mask_cell["digest"]:
                folder, own = f"annotations/panoptic_{self.name}", Picture(**mask_cell)
                _, mask = self._placed(folder, posixpath.basename(own.name), own)
            yield Image(chunk.start + row, image_id, name, file, mask)

    def _placed(self, folder: str, name: str, picture: Picture) -> tuple[str, Entry]:
        """A picture's name, which is changed if another has it, and its file in the folder."""
        path = "/".join([folder, *path_parts(name)])
        if self._digests.setdefault(path.casefold(), picture.digest) != picture.digest:
            stem, ending = posixpath.splitext(name)
            self.new_names.append(f"{stem}-{picture.digest[:8]}{ending}")
            return self._placed(folder, self.new_names[-1], picture)
        entry = self._entry_of(picture)
        address = entry.volume.inner(entry) if isinstance(entry.volume, Folder) else entry.address
        return name, entry._replace(path=path, address=address)

    def _add_objects(self, maker: RecordMaker, column: str) -> Indices:
        """Take in the `objects` or the `segments`, and return how many each row has."""
        objects, findings = maker.lists(column), self._findings
        members, ids = objects.members, maker.ids(objects)
        keys = [key for key, items in members.items() if items.null_count < len(items)]
        records = []
        if not members.keys().isdisjoint(EDITED_MEMBERS):
            records = [record for row in maker.objects(column) for record in row]

        def values(key: str) -> list[Any]:
            if key in EDITED_MEMBERS:
                return [record.get(key) for record in records]
            is_class = key == "category_id"
            return maker.category_ids(objects) if is_class else json_values(members[key])

        if column == "segments":
            findings.types.add_ids("segment", ids)
            findings.add_members("segment", keys, values)
        else:
            findings.types.add_ids("object", ids)
            self.codes[Kind.OBJECT].append(id_codes(ids))
            shapes = {
                key: unquoted(json_values(items)) if may_be_quoted(key, items) else _summary(items)
                for key, items in members.items()
                if key in GEOMETRY_KEYS
            }
            if maker.reading.is_own and _has_rle(objects):
                shapes["segmentation"] = {"counts": ""}
            findings.add_objects([*keys, *shapes], values, lambda key: dump_bytes(shapes.get(key)))
        return np.bincount(objects.rows, minlength=objects.row_count)

    def files(
        self, tables: Record, rows: ChunkRows, options: SourceOptions, note: Note
    ) -> Iterator[tuple[SourceFile, Record]]:
        """Each annotation file, with those of the `tables` that it has. `rows` are the split's."""
        facts, counts = self._findings.facts, np.concatenate(self.counts)
        for kind in filter(self._kinds.__contains__, _TASKS):
            path, task, total = file_path(self.name, kind), _TASKS[kind], int(counts[:, kind].sum())
            names, own = {}, without(tables, ["categories"])
            if kind is not Kind.CAPTION:  # pycocotools fails on captions beside categories.
                names, own = names_by_id(path, tables, facts, self._report, note), tables
            usual_for = frozenset([kind] if total else [])
            file = SourceFile(path, self.name, task, task, usual_for, names)
            annotations = partial(_annotations, rows, kind, counts[:, kind])
            if kind is Kind.OBJECT:
                sample = list(annotations(np.arange(0, total, sample_step(total))))
                mention_rotation(path, facts, note)
                # Shares have become pixels of the size that the columns say.
                frame = "record" if rows.reading.box_format.endswith("n") else options.boxes_in
                doubted = [] if rows.reading.is_own else sample
                file = replace(
                    file,
                    has_rotation=bool(facts.rotated_boxes),
                    checks_boxes=should_have_boxes(path, facts, sample, note),
                    boxes_in=frame,
                    usual_frame=None if frame else usual_frame(path, self.resized, note),
                    false_crowds=false_crowds(path, options.crowds, doubted, (), note),
                )
            repeated = repeats(np.concatenate(self.codes[kind]))
            report_repeats(path, self.name, annotations(repeated), self._report)
            yield file, own


def _annotations(rows: ChunkRows, kind: Kind, counts: Indices, places: Indices) -> Iterator[Record]:
    """Some objects or captions, by their places among all that the rows have."""
    make = RecordMaker.objects if kind is Kind.OBJECT else RecordMaker.captions
    starts = np.cumsum(counts) - counts
    for first in range(0, len(places), _ANNOTATIONS_AT_A_TIME):
        lot = places[first : first + _ANNOTATIONS_AT_A_TIME]
        owners = np.searchsorted(starts, lot, "right") - 1
        wanted = np.unique(owners)
        records = dict(zip(wanted, rows.take(wanted).each(make), strict=True))
        for owner, place in zip(owners, lot - starts[owners], strict=True):
            yield records[owner][place]


def _summary(array: pa.Array) -> Any:
    """One value that is nested as those of an array are, and stands for all of them."""
    if array.null_count == len(array):
        return None
    if is_list(array.type):
        return [_summary(array.flatten())]
    if pa.types.is_struct(array.type):
        members = zip(array.type.names, map(_summary, array.flatten()), strict=True)
        return {name: value for name, value in members if value is not None}
    if is_number(array.type):
        return pc.max(pc.abs(array)).as_py()
    return "".join(map(str, json_values(array.drop_null())))


def _has_rle(objects: ObjectLists) -> bool:
    """Whether cocoshard's own columns have any RLE that an edit has put no polygons beside."""
    absent = pa.nulls(len(objects.rows))
    counts, polygons = (objects.members.get(key, absent) for key in ("rle", "segmentation"))
    beside = to_values(polygons.filter(counts.is_valid()))
    return any(own and not p for own, p in zip(to_values(counts.drop_null()), beside, strict=True))
