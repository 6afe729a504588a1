"""Recognising one object in several files, such as an instance and its keypoints."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from cocoshard.base.values import Record
from cocoshard.schema.columns import SourceFile
from cocoshard.schema.extra import note_places


class Part(NamedTuple):
    """One file's decoded annotations of one kind, ordered by row and then as in the file."""

    file: SourceFile
    records: list[Record]
    rows: list[int]


@dataclass
class Objects:
    """Each object's first record, its file and its row; and its records in later files."""

    records: list[Record] = field(default_factory=list)
    files: list[SourceFile] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    repeats: dict[int, list[tuple[SourceFile, Record]]] = field(default_factory=dict)


def match_objects(parts: Sequence[Part]) -> Objects:
    objects = Objects()
    for part in parts:
        if objects.records and part.records:
            _add_later_file(objects, part)
        else:
            objects.records += part.records
            objects.files += [part.file] * len(part.records)
            objects.rows += part.rows
    return objects


def _add_later_file(objects: Objects, part: Part) -> None:
    rows = set(part.rows)
    earlier: dict[tuple[int, Any], deque[int]] = defaultdict(deque)
    for position, (row, record) in enumerate(zip(objects.rows, objects.records, strict=True)):
        if row in rows and "id" in record:
            earlier[row, record["id"]].append(position)
    for row, pairs in groupby(zip(part.rows, part.records, strict=True), lambda pair: pair[0]):
        records, positions = [record for _, record in pairs], []
        for record in records:
            candidates = earlier.get((row, record.get("id")))
            if candidates and _is_same(objects, candidates, part.file, record):
                positions.append(candidates.popleft())
                objects.repeats.setdefault(positions[-1], []).append((part.file, record))
            else:
                positions.append(len(objects.records))
                objects.records.append(record)
                objects.files.append(part.file)
                objects.rows.append(row)
        if any(before > after for before, after in pairwise(positions)):
            note_places(records)


def _is_same(objects: Objects, candidates: deque[int], file: SourceFile, record: Record) -> bool:
    """Files that were numbered apart share ids by chance, so the class must agree too."""
    other_file, other = objects.files[candidates[0]], objects.records[candidates[0]]
    mine, theirs = record.get("category_id"), other.get("category_id")
    if mine != theirs and file.class_names.get(mine) != other_file.class_names.get(theirs):
        return False
    is_doubtful = len(candidates) > 1 or file.task == other_file.task
    return not is_doubtful or record.get("bbox") == other.get("bbox")
