"""The splits that a VOC source's lists give its XML files."""

import posixpath
import re
from collections import Counter, defaultdict
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from cocoshard.base.split_names import (
    exact_meaning,
    is_trainval,
    listed_split,
    split_name,
    split_order,
)
from cocoshard.base.text import decode_text
from cocoshard.sources.files.image_names import as_prefix, folded
from cocoshard.sources.files.tree import path_parts
from cocoshard.sources.label_reader import LabelReader
from cocoshard.sources.labels import (
    files_ending,
    folder_of,
    head_of,
    lines_of,
    stem_key,
    with_parents,
    without_ending,
)

_IMAGE_SET = re.compile(r"((?:.*/)?)ImageSets/(?:([^/]+)/)?[^/]+", re.IGNORECASE)
# A class's list says for each image whether it shows one.
_FLAG = re.compile(r"\s(-1|0|1)$")
_NAME = re.compile(rb"<name>\s*([^<]*?)\s*</name>")
# The first of these tasks that has lists divides the files. "" is for lists outside `ImageSets`.
_TASKS = ("main", "", "segmentation")
# The ranks of a task's lists. One of a later rank gives only the files that no earlier one names.
_USUAL, _OF_A_CLASS, _TRAINVAL, _OTHER, _UNDIVIDED = range(5)


class _List(NamedTuple):
    rank: int
    split: str
    path: str
    task: str
    # The folder whose XML files it may name, as a prefix.
    base: str
    lines: list[str]


class VocSplits:
    """Reads and keeps the lists, and reports the files that two splits list."""

    def __init__(self, reader: LabelReader) -> None:
        self._reader = reader
        # The split of each XML file that is listed, which is that of the first list to name it.
        self.splits: dict[str, str] = {}
        # For each file that the lists of another task name, one of them.
        self.of_other_tasks: dict[str, str] = {}
        # The list and the split of each line that names no XML file.
        self.lost_lines: dict[str, tuple[str, str]] = {}
        lists, deciding = self._lists(), dict[str, str]()
        for own in sorted(lists, key=lambda own: ((*_TASKS, own.task).index(own.task), own.task)):
            if own.rank != _UNDIVIDED and _task_of(own.base, deciding) in (None, own.task):
                deciding[own.base] = own.task
        # The folders whose XML files should all be listed.
        self.bases = tuple({own.base for own in lists})
        has_usual = {(own.base, own.task) for own in lists if own.rank == _USUAL}
        for own in sorted(lists, key=lambda own: (own.rank, split_order(own.split), own.path)):
            if _task_of(own.base, deciding) not in (None, own.task):
                labels = (label for line in own.lines for label in self._named(own.base, line))
                self.of_other_tasks |= dict.fromkeys(labels, own.path)
            elif own.rank != _OF_A_CLASS or (own.base, own.task) not in has_usual:
                self._add(own)

    def _lists(self) -> list[_List]:
        """The lists in `ImageSets`, and those elsewhere that are named for a split."""
        reader, places = self._reader, {}
        folders = with_parents(set(map(folder_of, reader.chosen)))
        for path in files_ending(reader.listing, ".txt"):
            if match := _IMAGE_SET.fullmatch(path):
                places[path] = (match[2] or "main").lower(), match[1]
            elif listed_split(posixpath.basename(path)):
                base = as_prefix(max(with_parents([posixpath.dirname(path)]) & folders or [""]))
                lines = lines_of(head_of(reader.files[path]))
                if any(self._named(base, line.strip()) for line in lines if line.strip()):
                    places[path] = "", base
        lists = []
        for path, data in zip(places, reader.keep_shared(list(places)), strict=True):
            text = decode_text(data, path, reader.listing.options.metadata_encoding)
            if lines := list(dict.fromkeys(filter(None, map(str.strip, text.splitlines())))):
                lists.append(_List(*self._rank_and_split(path, lines), path, *places[path], lines))
        return lists

    def _rank_and_split(self, path: str, lines: list[str]) -> tuple[int, str]:
        file_name = posixpath.basename(path)
        name, has_flags = without_ending(file_name), all(map(_FLAG.search, lines))
        start, _, end = name.rpartition("_")
        # VOC has a class `train`, and so a list `train_val.txt` that is not `trainval.txt`.
        if not (has_flags and start) and is_trainval(name) and name.lower().startswith("train"):
            return _TRAINVAL, "train"
        if split := listed_split(file_name):
            return _USUAL, split
        if (split := exact_meaning(end)) and (has_flags or start in self._classes):
            return _TRAINVAL if is_trainval(end) else _OF_A_CLASS, split
        if has_flags or name == "default" or name in self._classes:
            return _UNDIVIDED, "train"
        return _OTHER, split_name(name)

    @cached_property
    def _classes(self) -> set[str]:
        heads = self._reader.heads(self._reader.chosen)
        names = {name for head in heads for name in _NAME.findall(head)}
        return {name.decode(errors="replace") for name in names}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for label in self._reader.chosen:
            found[stem_key(without_ending(label))].append(label)
        return found

    def _add(self, own: _List) -> None:
        firsts = Counter[str]()
        for line in own.lines:
            if not (labels := self._named(own.base, line)):
                name = _FLAG.sub("", line).strip()
                self.lost_lines.setdefault(name, (own.path, own.split))
            for label in labels:
                firsts[self.splits.setdefault(label, own.split)] += 1
        for first, count in firsts.items():
            is_leak = own.rank < _TRAINVAL or (own.rank, first) == (_TRAINVAL, "test")
            if first != own.split and is_leak:
                self._reader.report_repeats(own.path, count, first, own.split)

    def _named(self, base: str, line: str) -> list[str]:
        """The XML files that a line names, by a stem or a path, which more may follow."""
        words = line.split()
        xml = (word for word in words if word.lower().endswith(".xml"))
        for name in (line, _FLAG.sub("", line), *xml, words[0]) if words[1:] else (line,):
            *folders, stem = path_parts(folded(name).removesuffix(".xml")) or [""]
            namesakes = [p for p in self._by_stem.get(stem_key(stem), ()) if p.startswith(base)]
            if namesakes[1:]:
                shared = [len(set(folders).intersection(folded(p).split("/"))) for p in namesakes]
                return list(compress(namesakes, map(max(shared).__eq__, shared)))
            if namesakes:
                return namesakes
        return []


def _task_of(base: str, deciding: dict[str, str]) -> str | None:
    """The task whose lists divide some of a folder's files."""
    return next((t for b, t in deciding.items() if b.startswith(base) or base.startswith(b)), None)
