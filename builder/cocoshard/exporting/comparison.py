"""How a dataset differs from a source.

The source's records are parsed as plain JSON, so a fault in the way to the columns cannot hide.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, Problem
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import Advance
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import Record, id_text, same
from cocoshard.dataset.opening import Dataset
from cocoshard.formats.coco.json_text import Records
from cocoshard.join.rows import Rows
from cocoshard.join.source import Source
from cocoshard.schema.arrays import Indices, indices, rows_of, to_values
from cocoshard.schema.fields import parse_record
from cocoshard.schema.image_header import read_header
from cocoshard.schema.restore import Restored

_LEFT_OUT = LEAVES_IMAGE_OUT | {Code.ORPHAN_ANNOTATION.value}


def differences(dataset: Dataset, source: Source, strict: bool, advance: Advance) -> Iterator[str]:
    """With `strict`, what the build reported as left out counts as a difference too."""
    reported = [] if strict else [p for p, _ in dataset.problems() if p.code in _LEFT_OUT]
    excused = set(map(_subject, reported))
    tables = {as_unicode(path): table for path, table in source.tables.items()}
    yield from value_differences(tables, dataset.tables(), "")
    for problem in source.problems:
        if problem.code in _LEFT_OUT and _subject(problem) not in excused:
            yield f"{problem}, which the dataset does not account for"
    rows = source.rows
    unseen = {
        key: n for n, key in enumerate(zip(rows.source_splits, map(id_text, rows.ids), strict=True))
    }
    restorer, names = dataset.restorer(), dataset.manifest.class_names
    for shard in (shard for shards in dataset.splits().values() for shard in shards):
        for batch in dataset.batches(shard):
            with gc_paused():
                found, pairs = [], []
                for row in rows_of(batch):
                    restored = restorer.restore(row, shard.split)
                    key = (restored.source_split, id_text(row["image_id"]))
                    if key in unseen:
                        pairs.append((unseen.pop(key), restored))
                    else:
                        found.append(
                            f"image {key[1]} of {key[0]} is in the dataset, but not in the source"
                        )
                found += _row_differences(
                    rows.take(indices(n for n, _ in pairs)), [r for _, r in pairs], names
                )
                del pairs  # Or the collector would go through them all.
            yield from found
            advance(batch.num_rows)
    for split, image_id in unseen:
        if ("image", split, image_id) not in excused:
            yield f"image {image_id} of {split} is in the source, but not in the dataset"


def _subject(problem: Problem) -> tuple[str, str | None, str]:
    return (
        "image" if problem.code in LEAVES_IMAGE_OUT else problem.file,
        problem.split,
        problem.id,
    )


def _row_differences(
    rows: Rows, restored: Sequence[Restored], names: Sequence[str]
) -> Iterator[str]:
    for part in rows.files:
        path = as_unicode(part.file.path)
        images = _parsed(part.images, part.image_rows, len(rows))
        annotations = _parsed(part.annotations, part.annotation_rows, len(rows))
        for ours, listed, records in zip(restored, images, annotations, strict=True):
            where = f"{path}: image {id_text(ours.row['image_id'])}"
            yield from value_differences(
                listed[0] if listed else None, ours.images.get(path), where
            )
            yield from value_differences(
                records, ours.annotations.get(path, []), f"{where}: annotations"
            )
    metadata = {name: to_values(column) for name, column in rows.metadata.items()}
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
        for name, values in metadata.items():
            yield from value_differences(values[number], ours.row.get(name), f"{where}: {name}")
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
