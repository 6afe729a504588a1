"""Another program's dataset as a source. Listing it makes a local copy, which is then read."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.errors import CocoshardError, SourceError, UsageError
from cocoshard.base.options import SourceOptions, StorageOptions
from cocoshard.base.packed import Indices, Texts
from cocoshard.base.problems import Code, Note, Problem, Problems, Report, ask, ignore_note
from cocoshard.base.process import TempFolder, gc_paused
from cocoshard.base.split_names import split_order
from cocoshard.base.text import as_unicode, counted, listed, shown
from cocoshard.base.values import Record, digest, id_text
from cocoshard.dataset.manifest import Origin
from cocoshard.dataset.opening import find_dataset
from cocoshard.rows.arrays import IMAGE, ObjectLists, leaf_types
from cocoshard.rows.columns import ROW_COLUMNS, Kind, RowSchema
from cocoshard.rows.labels import declared_categories, extend_labels, name_of, placeholder
from cocoshard.rows.scaling import may_have_points
from cocoshard.rows.shapes import without_declaration
from cocoshard.sources.arrow.fragments import (
    datasets_by_split,
    file_fragments,
    loaded_from,
    object_fragment,
)
from cocoshard.sources.arrow.local_copy import (
    Contents,
    Label,
    LocalCopy,
    PathResolver,
    Picture,
    cached_copy,
    read_chunk,
    temporary_copy,
)
from cocoshard.sources.arrow.rows import (
    READ_MEMBERS,
    ArrowRows,
    ChunkRows,
    Reading,
    both_sizes,
    plain_records,
)
from cocoshard.sources.arrow.splits import Split, file_path, image_problem, usual_split_names
from cocoshard.sources.boxes import BoxEvidence, room_for_boxes, settle_forms
from cocoshard.sources.coco.json_text import ArraySpan, parse_span
from cocoshard.sources.coco.layout import find_coco_files
from cocoshard.sources.coco.survey import Types, id_codes
from cocoshard.sources.file_checks import report_unreadable
from cocoshard.sources.files.listing import Listing, list_source
from cocoshard.sources.files.tree import Entries, Entry, Files, Folder, Tree
from cocoshard.sources.image_files import FoundImages, report_repeated_names
from cocoshard.sources.join import origin_of, report_missing_rows, row_fields
from cocoshard.sources.source import ListedSource, Source
from cocoshard.sources.table_columns import TableColumns, free_name, join_metadata
from cocoshard.storage.faults import explained

# So many boxes of each chunk are judged.
_JUDGED = 2000


@dataclass(frozen=True, kw_only=True)
class ListedArrow(ListedSource):
    """A dataset of which there is a local copy."""

    listing: Listing
    copy: LocalCopy
    # The `info`, `licenses` and `categories` of COCO files that say what its columns cannot.
    tables: list[Record]
    # Notes about the rows. Unlike those about the listing, they are kept with a dataset.
    reading_notes: list[str]

    def fingerprint(self) -> str:
        table = _table_listing(self.listing)
        return digest([self.copy.contents.digest, self.tables, table.fingerprint()])

    @gc_paused()
    def read(self, earlier: Origin | None = None) -> Source:
        """Settle the classes and the boxes' form, go through the chunks, and join the table."""
        listing, copy, contents = _table_listing(self.listing), self.copy, self.copy.contents
        problems, notes = Problems(), list(self.reading_notes)
        report, note, options = problems.append, notes.append, listing.options
        if contents.is_own and options.exif == "auto":
            # The boxes of cocoshard's own rows lie on the image as it decodes.
            options = replace(options, exif="displayed")

        categories = _categories_of(contents, self.tables)
        reading = Reading(
            options.bbox_format or _box_format(copy, note),
            contents.is_own,
            {label: category["id"] for label, category in categories.items()},
        )
        split_names = usual_split_names(chunk.split for chunk in contents.chunks)
        splits, schema, kept = self._read_chunks(split_names, reading, problems)
        _report_unnamed_classes(contents, categories, file_path(splits[0].name), report, note)
        _mention_changes(splits, split_names, schema, categories.values(), note)
        report_unreadable(listing, (), report, note)

        splits.sort(key=lambda split: split_order(split.name))
        counts = np.concatenate([own for split in splits for own in split.counts])
        images = _found_images(splits, counts, report)
        chunks = ChunkRows.of(copy, reading, [image for split in splits for image in split.images])
        taken = ROW_COLUMNS | {field.name for field in schema.image_extras}
        columns = _join_columns(listing, copy, chunks.numbers, images, taken, report, note)
        schema = replace(schema, metadata=columns.schema())

        shared, files, tables = _tables(self.tables, categories.values()), [], {}
        for split in splits:
            own_rows = ChunkRows.of(copy, reading, split.images)
            for file, own in split.files(shared, own_rows, options, note):
                files.append(file)
                tables[file.path] = own
        report_missing_rows(images, columns, options.only_listed, report)

        class_names = extend_labels(
            (category["name"] for category in categories.values()),
            (name for file in files for name in file.class_names.values()),
        )
        order, fields = row_fields(schema, [split.name for split in splits], images, columns)
        extras = tuple(field for field in schema.objects.extras if field not in kept)
        rows = ArrowRows(
            schema=replace(schema, objects=replace(schema.objects, extras=extras)),
            class_names=class_names,
            exif=options.exif,
            annotation_bytes=np.concatenate([own for s in splits for own in s.sizes])[order],
            chunks=chunks.take(order),
            files=tuple(files),
            full_schema=schema.arrow_schema(),
            arrow_members=kept,
            counts=counts[order],
            **fields,
        )
        return Source(
            location=self.location,
            options=options,
            schema=rows.full_schema,
            class_names=class_names,
            rows=rows,
            origin=origin_of(listing, files, tables, schema, columns),
            tables=tables,
            problems=problems,
            notes=tuple(map(as_unicode, notes)),
            names_splits=any(
                given and name in images.splits for given, name in split_names.items()
            ),
            table_splits=columns.splits,
            inputs=tuple(listing.tree.files.entries),
            object_ids=_object_ids(splits, counts[:, Kind.OBJECT]),
            has_relative_boxes=any(split.resized for split in splits),
        )

    def _read_chunks(
        self, names: dict[str | None, str], reading: Reading, problems: Problems
    ) -> tuple[list[Split], RowSchema, tuple[pa.Field, ...]]:
        """The splits that have images, their schema, and the members that can stay in Arrow."""

        def entry_of(picture: Picture) -> Entry:
            files = self.listing.tree.files
            return files[picture.path] if picture.path else self.copy.pictures[picture.digest]

        types, member_types = Types(), []
        splits = {name: Split(name, types, entry_of, problems.append) for name in names.values()}
        for chunk in self.copy.contents.chunks:
            batch = read_chunk(self.copy.store, chunk.file)
            splits[names[chunk.split]].add(chunk, batch, reading)
            member_types += [(own.name, own.type.value_type) for own in batch["objects"].type]
        if not (having := [split for split in splits.values() if split.images]):
            raise SourceError(
                f"The dataset would have no rows: none of the images of {self.location} can be "
                f"used. For one, {next(iter(problems)).message}. If they are elsewhere, name their "
                "folder with --images."
            )
        # The values tell which members get a column, as with the keys of COCO's records.
        schema, fields = types.schema(), self.copy.member_fields()
        extras = tuple(fields.get(own.name, own) for own in schema.objects.extras)
        kept = tuple(
            own
            for own in extras
            if own.name not in READ_MEMBERS
            and not (may_have_points(own.name, own.type) and any(split.resized for split in having))
            and all(kind == own.type for name, kind in member_types if name == own.name)
        )
        return having, replace(schema, objects=replace(schema.objects, extras=extras)), kept


def list_object(source: object, options: SourceOptions, storage: StorageOptions) -> ListedArrow:
    """List a `Dataset`, a `DatasetDict` or one of their iterable kin."""
    datasets, notes = datasets_by_split(source), dict[str, None]()
    _require_dataset_format(options)
    listing = list_options(options, storage)
    fragments = [object_fragment(split, own, notes.setdefault) for split, own in datasets.items()]
    copy = temporary_copy(fragments, PathResolver(listing, None, is_python=True))
    listing.location = f"dataset-{copy.contents.digest[:8]}"
    paths = [path for dataset in datasets.values() for path in loaded_from(dataset)]
    return _listed(listing, copy, [*copy.contents.notes, *notes], paths)


def list_data_files(listing: Listing, paths: list[str], beside: Folder | None) -> ListedArrow:
    """List a dataset of files. `beside` is the folder of a lone one, which is not listed."""
    _require_dataset_format(listing.options)
    notes: list[str] = []
    fragments = file_fragments(listing.tree, paths, listing.location, notes.append)
    first = listing.tree.files[fragments[0].name]
    resolver = PathResolver(listing, beside, is_python=False)
    copy = cached_copy(fragments, resolver, listing.root_url or first.location)
    return _listed(listing, copy, notes + copy.contents.notes, [first.location])


def list_options(options: SourceOptions, storage: StorageOptions) -> Listing:
    """List only what the options name, for a source that has no folder."""
    with explained("write", "the temporary folder"), TempFolder() as folder:
        os.mkdir(empty := os.path.join(folder, "empty"))
        return replace(list_source(empty, options, storage), root_url="")


def _require_dataset_format(options: SourceOptions) -> None:
    if options.source_format not in (None, "dataset"):
        raise UsageError(
            f"The source is a dataset, and --source-format says {options.source_format}. Leave "
            "that out."
        )


def _listed(listing: Listing, copy: LocalCopy, notes: list[str], paths: list[str]) -> ListedArrow:
    """`paths` are files that the rows came from."""
    if not copy.contents.chunks:
        raise SourceError(f"{listing.location} has no rows.")
    tables = _given_tables(listing) if listing.annotations else []
    if not tables and copy.contents.is_own:
        tables = _built_tables(paths)
    return ListedArrow(
        location=listing.location,
        options=_table_listing(listing).resolved_options(),
        notes=listing.notes,
        root_url=listing.root_url,
        listing=listing,
        copy=copy,
        tables=tables,
        reading_notes=notes,
    )


def _given_tables(listing: Listing) -> list[Record]:
    """The tables of the files that `--annotations` names."""
    return [
        {
            key: parse_span(file.text, span.start, span.end) if type(span) is ArraySpan else span
            for key, span in file.members.items()
            if key in ("info", "licenses", "categories")
        }
        for file in find_coco_files(listing, ignore_note)
    ]


def _built_tables(paths: list[str]) -> list[Record]:
    """The tables of the built dataset in whose folder one of these files lies, if there is one."""
    for path in paths:
        folder = os.path.dirname(os.path.dirname(path))
        if os.path.isabs(path) and os.path.isdir(os.path.join(folder, ".cocoshard")):
            with suppress(CocoshardError):
                if dataset := find_dataset(folder, None):
                    return list(dataset.tables().values())
    return []


def _table_listing(listing: Listing) -> Listing:
    """A listing of nothing but `--metadata`, since no table is looked for beside a dataset."""
    table = listing.tree.files.get(listing.metadata or "")
    tree = Tree(Files([table] if table else []), listing.tree.unreadable)
    return replace(listing, tree=tree, annotations=[], images=[])


def _tables(given: Sequence[Record], categories: Iterable[Record]) -> Record:
    """What an annotation file of the dataset has beside its records."""
    info: Record = next((own["info"] for own in given if type(own.get("info")) is dict), {})
    licenses = (own["licenses"] for own in given if type(own.get("licenses")) is list)
    return {
        "info": without_declaration(info),
        "licenses": next(licenses, []),
        "categories": list(categories),
        "images": [],
        "annotations": [],
    }


def _categories_of(contents: Contents, tables: Sequence[Record]) -> dict[Label, Record]:
    """Each class as a COCO category, in the order of the label map.

    `tables` are those of COCO files, which may say more of a class of the same name.
    """
    used = {label for label, _, _ in contents.class_uses}
    names = [*contents.class_names, *sorted(label for label in used if type(label) is str)]
    numbers = sorted(label for label in used if type(label) is int)
    labels: list[Label] = list(dict.fromkeys([*names, *numbers]))
    if None in used:
        labels.append(None)
    known: dict[Label, Record] = {}
    for category_id, category in (pair for own in tables for pair in declared_categories(own)):
        record = known.setdefault(name_of(category_id, category), {})
        record.update({k: v for k, v in category.items() if record.get(k) in (None, [], "")})
    # A named class wants the id that the tables give it, or else the one that most of its objects
    # have. Where two classes want one id, the earlier wish is granted.
    places = {label: place for place, label in enumerate(labels)}
    uses = sorted(contents.class_uses, key=lambda use: (-use[2], places[use[0]], str(use[1])))
    wishes: list[tuple[Label, Any]] = [(name, known[name]["id"]) for name in names if name in known]
    wishes += [(label, own) for label, own, _ in uses if type(label) is str]
    wishes += [(number, number) for number in numbers]
    ids, taken = {}, set()
    for label, wish in wishes:
        if label not in ids and str(wish) not in taken and type(wish) in (int, str):
            ids[label] = wish
            taken.add(str(wish))
    # Where no class has an id, those of a `ClassLabel` keep their indices.
    start = 0 if contents.class_names else 1
    free = count(max((own + 1 for own in ids.values() if type(own) is int), default=start))
    return {
        label: {
            **known.get(label, {}),
            "id": ids[label] if label in ids else next(free),
            "name": label
            if type(label) is str
            else placeholder(None if label is None else str(label)),
        }
        for label in labels
    }


def _box_format(copy: LocalCopy, note: Note) -> str:
    """The form of the boxes, judged by a sample from every chunk."""
    evidence = BoxEvidence("", is_coco=copy.contents.is_own)
    for chunk in copy.contents.chunks:
        batch = read_chunk(copy.store, chunk.file)
        objects = ObjectLists.of(batch["objects"])
        objects.keep(np.arange(len(objects.rows)) % (len(objects.rows) // _JUDGED + 1) == 0)
        rooms = list(starmap(room_for_boxes, both_sizes(batch)))
        records = plain_records(objects, ("bbox", "area", "segmentation"))
        evidence.add(
            (r, rooms[row]) for r, row in zip(records, objects.rows, strict=True) if rooms[row]
        )
    # cocoshard's own boxes that no longer seem to be xywh have been edited, perhaps in part.
    if evidence.is_coco and evidence.form() != "xywh":
        ask(evidence.question())
        return "xywh"
    return settle_forms([evidence], note)[0]


def _report_unnamed_classes(
    contents: Contents, categories: dict[Label, Record], path: str, report: Report, note: Note
) -> None:
    unnamed = Counter[Label]()
    for label, _, uses in contents.class_uses:
        if type(label) is not str:
            unnamed[label] += uses
    for label, uses in unnamed.items():
        name = categories[label]["name"]
        if not contents.has_classes:
            note(f"The objects have no class, so all are labelled {name!r}.")
            continue
        what = "no class" if label is None else f"the class {label}, which has no name"
        message = f"{counted(uses, 'object')} with {what}, labelled {name!r}"
        report(Problem(Code.UNKNOWN_CATEGORY, path, "" if label is None else str(label), message))


def _mention_changes(
    splits: Sequence[Split],
    split_names: dict[str | None, str],
    schema: RowSchema,
    categories: Iterable[Record],
    note: Note,
) -> None:
    """Tell of the images and splits that got other names, and of a skeleton that is lacking."""
    if names := [name for split in splits for name in split.new_names]:
        note(
            f"{counted(len(names), 'image')} had the name of another, and got a new one, such as "
            f"{shown(names[0])}."
        )
    if changed := [f"{old} is {new}" for old, new in split_names.items() if old and old != new]:
        note(f"Splits have their usual names: {listed(changed)}.")
    if schema.objects.keypoints and not any(own.get("keypoints") for own in categories):
        note(
            "Columns do not hold the keypoints' names and skeleton. To have them, give "
            "--annotations a COCO file whose categories do."
        )


class _Images(FoundImages):
    def problem(self, item: int, code: Code, message: str) -> Problem:
        kind = Kind.PANOPTIC if code is Code.MISSING_MASK else Kind.OBJECT
        return image_problem(code, self.splits[item], self.ids[item], message, kind)


def _found_images(splits: Sequence[Split], counts: Indices, report: Report) -> FoundImages:
    """The images as a table is joined to them. This reports lacking masks and repeated names."""
    found = (image for split in splits for image in split.images)
    _, ids, names, files, masks = map(list, zip(*found, strict=True))
    own_splits = [split.name for split in splits for _ in split.images]
    images = _Images(Texts.of(map(id_text, ids)), id_codes(ids), Texts.of(names), own_splits)
    images.entries, images.masks = Entries.of(files), masks
    images.has_file = np.ones(len(ids), np.bool_)
    for item in np.flatnonzero(counts[:, Kind.PANOPTIC]).tolist():
        if masks[item] is None:
            message = f"the mask '' of image {images.ids[item]} was not found; the row has none"
            report(images.problem(item, Code.MISSING_MASK, message))
    report_repeated_names(images, report)
    return images


def _object_ids(splits: Sequence[Split], counts: Indices) -> Indices | None:
    """The sorted codes of the objects' ids, or None if one is on two images."""
    codes = np.concatenate([own for split in splits for own in split.codes[Kind.OBJECT]])
    order = np.argsort(codes)
    ids, owners = codes[order], np.repeat(np.arange(len(counts)), counts)[order]
    return None if ((ids[1:] == ids[:-1]) & (owners[1:] != owners[:-1])).any() else ids


def _join_columns(
    listing: Listing,
    copy: LocalCopy,
    numbers: Indices,
    images: FoundImages,
    taken: frozenset[str],
    report: Report,
    note: Note,
) -> TableColumns:
    """The dataset's other columns for the rows with these numbers, and then those of a table."""
    others = copy.other_columns()
    names = [free_name(name, taken, others.schema.names) for name in others.schema.names]
    places = [("", split) for split in set(images.splits)]
    joined = join_metadata(listing, images, places, {*taken, *names}, report, note)
    columns = (column.take(numbers) for column in others.columns)
    joined.columns = dict(zip(names, columns, strict=True)) | joined.columns
    for name, own in zip(names, others.schema, strict=True):
        joined.fields[name] = own.with_name(name)
        if name != own.name:
            note(f"The column {shown(own.name)} is called {shown(name)}, since that name is taken.")
        if own.type == IMAGE:
            digests = joined.columns[name].flatten()[0].to_pylist()
            joined.files[name] = [own and copy.pictures[own.decode()] for own in digests]
        if pa.binary() in leaf_types(own.type):
            note(f"The column {shown(name)} holds files, which an export leaves out.")
            continue
        if joined.key is None:
            joined.key, joined.names = "file_name", {"file_name": None}
        joined.names[free_name(name, joined.names, ())] = name
    return joined
