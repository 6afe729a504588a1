"""How a dataset differs from a source.

The source's records are parsed as plain JSON, so a fault in the way to the columns cannot hide.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cocoshard.base.packed import Indices
from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, Problem
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import Advance
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import Record, id_text, same
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView
from cocoshard.exporting.census import Census
from cocoshard.files.entries import read_entries
from cocoshard.formats.coco.json_text import Records
from cocoshard.join.rows import Rows
from cocoshard.join.source import Source
from cocoshard.schema.arrays import indices, rows_of, to_values
from cocoshard.schema.fields import parse_record
from cocoshard.schema.image_header import read_header
from cocoshard.schema.restore import Restored

LEFT_OUT = LEAVES_IMAGE_OUT | {Code.ORPHAN_ANNOTATION.value, Code.UNREADABLE_ANNOTATION.value}


def differences(
    dataset: Dataset, source: Source, census: Census, strict: bool, advance: Advance
) -> Iterator[str]:
    """With `strict`, what the build reported as left out counts as a difference too."""
    reported = [] if strict else [p for p, _ in dataset.problems() if p.code in LEFT_OUT]
    excuses: list[Problem] = []
    is_equal = True
    for difference in chain(
        table_differences(dataset, source),
        unexcused(source, reported, excuses),
        _image_differences(dataset, source, census, reported, excuses, advance),
    ):
        is_equal = False
        yield difference
    # The census is taken either way, but would only repeat what has been found.
    counted_differences = list(census.differences(excuses, source.table_splits))
    yield from counted_differences if is_equal else ()


def table_differences(dataset: Dataset, source: Source) -> Iterator[str]:
    tables = {as_unicode(path): table for path, table in source.tables.items()}
    yield from value_differences(tables, dataset.tables(), "")
    ours, theirs = dataset.manifest.origin.table_columns, source.table_columns
    if ours and not theirs:
        yield "the dataset has a table's columns, and the source no table; name it with --metadata"
    for names, others, where in (
        ((ours, theirs, "dataset"), (theirs, ours, "source")) if theirs else ()
    ):
        yield from (
            f"the column {shown(n)} is only in the {where}" for n in names if n not in others
        )


def unexcused(source: Source, reported: Sequence[Problem], excuses: list[Problem]) -> Iterator[str]:
    """What the source cannot give now must be what the build left out."""
    subjects = Counter(map(_subject, reported))
    for problem in source.problems:
        if problem.code in LEFT_OUT and subjects[_subject(problem)] > 0:
            subjects[_subject(problem)] -= 1
            excuses.append(problem)
        elif problem.code in LEFT_OUT or problem.code == Code.UNREADABLE_PATH:
            yield f"{problem}, which the dataset does not account for"


def _subject(problem: Problem) -> tuple[str, str | None, str]:
    return "image" if problem.code in LEAVES_IMAGE_OUT else problem.file, problem.split, problem.id


def _image_differences(
    dataset: Dataset,
    source: Source,
    census: Census,
    reported: Sequence[Problem],
    excuses: list[Problem],
    advance: Advance,
) -> Iterator[str]:
    rows = source.rows
    keys = zip(rows.source_splits, map(id_text, rows.ids), strict=True)
    unseen: dict[tuple[str | None, str], int] = {key: n for n, key in enumerate(keys)}
    restorer, names = dataset.restorer(), dataset.manifest.class_names
    for shard in (shard for shards in dataset.splits().values() for shard in shards):
        for batch in dataset.batches(shard):
            with gc_paused():
                found, pairs = [], []
                for row in rows_of(batch):
                    restored = restorer.restore(row, shard.split)
                    key = (restored.source_split, id_text(row["image_id"]))
                    if (n := unseen.pop(key, None)) is None:
                        found.append(
                            f"image {key[1]} of {key[0]} is in the dataset, but not in the source"
                        )
                        continue
                    pairs.append((n, restored))
                    files = (rows.image_files[n], row.get("panoptic_mask") and rows.masks[n])
                    census.add(restored, [entry.path for entry in files if entry])
                found += _row_differences(
                    rows.take(indices(n for n, _ in pairs)), [r for _, r in pairs], names
                )
                del pairs  # Or the collector would go through them all.
            yield from found
            advance(batch.num_rows)
    if isinstance(dataset, SourceView):
        excuses += (covered := list(_covered(dataset, source, unseen)))
        for excuse in covered:
            del unseen[excuse.split, excuse.id]
    # Each of these has a file now. That excuses it only if the file is still no image.
    reasons = {(p.split, p.id): p for p in reported if p.code in LEAVES_IMAGE_OUT}
    contents = read_entries([rows.image_files[n] for key, n in unseen.items() if key in reasons])
    for split, image_id in unseen:
        if (reason := reasons.get((split, image_id))) and read_header(next(contents)) is None:
            excuses.append(reason)
        else:
            since = f"; it was left out as {reason.code}, which no longer holds" if reason else ""
            yield f"image {image_id} of {split} is in the source, but not in the dataset{since}"


def _covered(
    view: SourceView, source: Source, unseen: Mapping[tuple[str | None, str], int]
) -> Iterator[Problem]:
    """An excuse for each image whose row belongs to a source that came later."""
    taken = covering_hashes(view)
    files = [source.rows.image_files[row] for row in unseen.values()] if taken else []
    for (split, image_id), data in zip(unseen, read_entries(files), strict=False):
        if xxhash.xxh3_128_digest(data) in taken:
            yield Problem(Code.UNLISTED_IMAGE, "", image_id, "a later source has it", split)


def covering_hashes(dataset: Dataset) -> set[bytes]:
    """For one source of several, the images whose rows belong to those that came later."""
    if not isinstance(dataset, SourceView):
        return set()
    names, index = [s.name for s in dataset.whole.manifest.sources], dataset.whole.row_index
    later = names[names.index(dataset.name) + 1 :]
    rows = index.filter(pc.is_in(index["source_name"], pa.array(later, pa.string())))
    own = dataset.whole.manifest.sources[names.index(dataset.name)]
    hashes = [*rows["image_hash"].to_pylist(), *rows["stored_hash"].drop_null().to_pylist()]
    return {*hashes, *map(bytes.fromhex, own.overruled)}


def _row_differences(
    rows: Rows, restored: Sequence[Restored], names: Sequence[str]
) -> Iterator[str]:
    for part in rows.files:
        path = as_unicode(part.file.path)
        images = _parsed(part.images, part.image_rows, len(rows))
        annotations = _parsed(part.annotations, part.annotation_rows, len(rows))
        for ours, listed, records in zip(restored, images, annotations, strict=True):
            where = f"{path}: image {id_text(ours.row['image_id'])}"
            for pair in zip_longest(listed, ours.images.get(path, ())):
                yield from value_differences(*pair, where)
            yield from value_differences(
                records, ours.annotations.get(path, []), f"{where}: annotations"
            )
    metadata = {name: to_values(column) for name, column in rows.read_metadata().items()}
    contents = rows.read_files()
    for number, (ours, image_file, mask) in enumerate(
        zip(restored, rows.image_files, rows.masks, strict=True)
    ):
        where = f"image {id_text(ours.row['image_id'])} of {ours.source_split}"
        if next(contents) != ours.image_file():
            yield f"{where}: the bytes of {image_file.path} differ"
        embedded, mask_data = ours.row.get("panoptic_mask"), mask and next(contents)
        if mask_data != (embedded and embedded["bytes"]) and (
            embedded or read_header(mask_data or b"")
        ):
            yield f"{where}: its panoptic mask differs"
        for name, values in ((n, v) for n, v in metadata.items() if n in ours.row):
            yield from value_differences(values[number], ours.row[name], f"{where}: {name}")
        yield from _label_differences(rows, ours, names, where)


def _label_differences(
    rows: Rows, ours: Restored, names: Sequence[str], where: str
) -> Iterator[str]:
    """An export does not use the class index, so it is checked against the source's tables."""
    tables = [part.file.class_names for part in rows.files if part.file.split == ours.source_split]
    for column in filter(None, (ours.row["objects"], ours.row.get("segments"))):
        for label, category_id in set(zip(column["category"], column["category_id"], strict=True)):
            if not 0 <= label < len(names) or all(
                t.get(category_id) != names[label] for t in tables
            ):
                yield f"{where}: category_id {category_id} has the wrong class index {label}"


def _parsed(records: Records, owners: Indices, count: int) -> list[list[Record]]:
    grouped: list[list[Record]] = [[] for _ in range(count)]
    for owner, text in zip(owners.tolist(), records.read(), strict=True):
        grouped[owner].append(parse_record(text, records.text.name))
    return grouped


def value_differences(theirs: Any, ours: Any, where: str) -> Iterator[str]:
    if same(theirs, ours):
        return
    if type(theirs) is dict and type(ours) is dict:
        for key in {**theirs, **ours}:
            inner = f"{where}.{key}" if where else key
            if key in theirs and key in ours:
                yield from value_differences(theirs[key], ours[key], inner)
            else:
                yield f"{inner} is only in the {'source' if key in theirs else 'dataset'}"
    elif type(theirs) is list and type(ours) is list and len(theirs) == len(ours):
        for position, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from value_differences(*pair, f"{where}[{position}]")
    elif type(theirs) is list and type(ours) is list:
        yield f"{where}: the source has {len(theirs):,} items, the dataset {len(ours):,}"
    else:
        yield f"{where}: the source has {shown(theirs, 60)}, the dataset {shown(ours, 60)}"
