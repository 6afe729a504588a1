"""What a curation takes from the rows must also go from all that a dataset keeps beside them."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Problem, Problems
from cocoshard.base.text import shown
from cocoshard.base.values import Record, without
from cocoshard.dataset.manifest import Origin
from cocoshard.rows.scrubbing import Scrubber
from cocoshard.sources.labels import (
    CUT,
    KEPT,
    NAMES_FILE,
    keep,
    kept_bytes,
    stem_key,
    without_ending,
)
from cocoshard.sources.source import Source

_ENDING = re.compile(r"\.\w{2,4}\b")


def edited_sources(source: Source) -> set[str | None]:
    """The members whose label files no longer say what their rows do, and are never exported."""
    return {
        name
        for name, origin in source.origins.items()
        if origin.format != "coco"
        and any(step.edits_rows for step in (*origin.curation, *source.options.curation))
    }


def without_withdrawn(source: Source, class_names: Collection[str]) -> Source:
    """A curated source that keeps nothing of the classes that it had, or of what was scrubbed."""
    edited, tables = edited_sources(source), dict(source.tables)
    for path, kept in _kept(source, edited).items():
        tables[path] = tables[path] | {KEPT: without(kept, ("shared", "unused")) | {CUT: True}}
    source = replace(source, tables=tables)
    staying = set(source.class_names)
    if gone := [shown(name) for name in class_names if name not in staying]:

        def names_one(text: str) -> bool:
            return any(name in text for name in gone)

        problems = (
            problem
            for problem in source.problems
            if not (problem.code == Code.CONFLICTING_CATEGORY and names_one(problem.message))
        )
        if any(step.classes or step.dropped for step in source.options.curation):
            notes = tuple(note for note in source.notes if not names_one(note))
            source = replace(source, problems=Problems.of(problems), notes=notes)
    return _scrubbed(source) if any(step.scrub for step in source.options.curation) else source


def _scrubbed(source: Source) -> Source:
    scrubber = Scrubber()

    def scrubbed(origin: Origin) -> Origin:
        licenses = tuple(tuple(map(scrubber.value, pair)) for pair in origin.licenses)
        notes = tuple(map(scrubber.value, origin.notes))
        info = scrubber.value(origin.info)
        return msgspec.structs.replace(origin, info=info, licenses=licenses, notes=notes)

    return replace(
        source,
        origin=scrubbed(source.origin),
        members=tuple(
            msgspec.structs.replace(m, origin=scrubbed(m.origin)) for m in source.members
        ),
        tables={path: scrubber.value(table) for path, table in source.tables.items()},
        problems=Problems.of(map(scrubber.problem, source.problems)),
        notes=tuple(map(scrubber.value, source.notes)),
    )


class Names:
    """The names of some pictures that go, but for those that a picture which stays has too."""

    def __init__(self, gone: Iterable[str], left: Iterable[str]) -> None:
        self._names = set(map(_base, gone)).difference(staying := set(map(_base, left)))
        self._stems = set(map(stem_key, self._names)).difference(map(stem_key, staying))
        self._lengths = set(map(len, self._names))

    def is_in(self, text: str) -> bool:
        ends = (found.end() for found in _ENDING.finditer(text))
        starts = ((end - n, end) for end in ends for n in self._lengths if n <= end)
        return any(
            text[start:end] in self._names and not re.match(r"[\w.-]", text[:start][-1:])
            for start, end in starts
        )

    def has_label_file(self, path: str) -> bool:
        return stem_key(without_ending(path)) in self._stems

    def is_listed_by(self, line: str) -> bool:
        """A list gives a stem or a path, which a number may follow."""
        names = (line.strip(), *line.split()[:1], *line.rsplit(maxsplit=1)[:1])
        return any(stem_key(name.removesuffix(".xml")) in self._stems for name in names)

    def is_named_by(self, problem: Problem, has_label_files: bool) -> bool:
        is_of_file = has_label_files and self.has_label_file(problem.file)
        return is_of_file or self.is_in(problem.id) or self.is_in(problem.message)


def without_names(source: Source, gone: Indices) -> Source:
    """A source whose lists, problems and notes no longer name the pictures of some of its rows."""
    has_kept = bool(kept := _kept(source, source.origins))
    if not (len(gone) and (has_kept or source.problems or source.notes)):
        return source
    paths = source.images.paths.as_unicode()
    left = np.delete(np.arange(len(paths)), gone)
    names, tables = Names(paths.take(gone), paths.take(left)), dict(source.tables)
    firsts: dict[tuple[str | None, str], str] = defaultdict(str)
    owners, splits = source.images.source_names(), source.images.source_splits
    for row, path in zip(left.tolist(), paths.take(left), strict=True) if has_kept else ():
        firsts[owners[row], splits[row]] = min(firsts[owners[row], splits[row]] or path, path)
    files = {file.path: file.split for file in source.origin.files}
    for path, old in kept.items():
        first = firsts[_member(source, path), files.get(path, "")]
        if (new := _without_names(old, names, first)) != old:
            tables[path] = tables[path] | {KEPT: new | {CUT: True}}
    labelled = {_member(source, path) for path in kept}
    problems = (p for p in source.problems if not names.is_named_by(p, p.source in labelled))
    notes = tuple(note for note in source.notes if not names.is_in(note))
    return replace(source, tables=tables, problems=Problems.of(problems), notes=notes)


def tables_without(tables: Mapping[str, Record], names: Names) -> dict[str, Record]:
    """Tables whose lists and unused files are not those of these pictures."""
    found = dict(tables)
    for path, table in tables.items():
        old = table.get(KEPT)
        if type(old) is dict and "format" in old and (new := _without_names(old, names, "")) != old:
            found[path] = table | {KEPT: new | {CUT: True}}
    return found


def _without_names(kept: Record, names: Names, first_image: str) -> Record:
    kept = dict(kept)
    if names.has_label_file(kept.get("example", "")):
        folder, ending = posixpath.dirname(kept["example"]), posixpath.splitext(kept.pop("example"))
        if first_image:
            kept["example"] = posixpath.join(folder, without_ending(_base(first_image)) + ending[1])
    if "shared" in kept:
        kept["shared"] = [_without_lines(file, names) for file in kept["shared"]]
        kept["unused"] = [file for file in kept["unused"] if not names.has_label_file(file["path"])]
    return kept


def _without_lines(file: Record, names: Names) -> Record:
    # A class may be called as a picture is.
    if not file["path"].lower().endswith(".txt") or NAMES_FILE.fullmatch(_base(file["path"])):
        return file
    # A kept file must keep its bytes, and no record says which encoding it was read in.
    encoding = json.detect_encoding(data := kept_bytes(file))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    lines = data.decode(encoding, errors).splitlines(keepends=True)
    if len(left := [line for line in lines if not names.is_listed_by(line)]) == len(lines):
        return file
    return keep(file["path"], "".join(left).encode(encoding, errors))


def _kept(source: Source, members: Collection[str | None]) -> Mapping[str, Record]:
    """What these members keep of their files, by the path of the table that holds it."""
    tables = source.tables.items()
    own = ((path, table.get(KEPT)) for path, table in tables if _member(source, path) in members)
    return {path: kept for path, kept in own if type(kept) is dict and "format" in kept}


def _member(source: Source, table_path: str) -> str | None:
    return table_path.partition("/")[0] if source.members else None


def _base(path: str) -> str:
    return path.rpartition("/")[2]
