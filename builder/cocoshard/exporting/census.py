"""A second witness for `verify`: the source's records, columns and image files, simply counted.

It shares no decision with a build. Whatever it counts must be in the dataset, or be excused.
"""

import csv
import io
import json
import mmap
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import msgspec

from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, Problem, ignore_note
from cocoshard.base.text import as_unicode, counted, shown
from cocoshard.base.values import id_text
from cocoshard.dataset.opening import Dataset
from cocoshard.exporting.label_census import LabelCensus
from cocoshard.files.entries import Entry
from cocoshard.files.folder_names import IMAGE_ENDINGS
from cocoshard.files.listing import Listing
from cocoshard.formats.coco.json_text import JsonOpener, JsonText
from cocoshard.formats.sidecars.kept import source_format
from cocoshard.metadata.delimited import decode_text, unguard_formula
from cocoshard.metadata.table import read_table
from cocoshard.schema.images import derived_id
from cocoshard.schema.restore import Restored
from cocoshard.storage.faults import explained

# Of more JSON files than this in one folder, which are then one for each image, the first is read.
_CROWD = 100
_KINDS = ("images", "annotations", "table_columns", "image_files")


class _Record(msgspec.Struct, gc=False):
    id: Any = None
    image_id: Any = None
    file_name: Any = None


class _File(msgspec.Struct):
    images: list[_Record]
    annotations: list[_Record] | None = None


@dataclass
class _Count:
    """One COCO file's records, by the id of their image."""

    images: Counter[str] = field(default_factory=Counter)
    annotations: Counter[str] = field(default_factory=Counter)
    names: dict[str, str] = field(default_factory=dict)


class Census:
    def __init__(self, dataset: Dataset, listing: Listing) -> None:
        self._origin, self._listing = dataset.manifest.origin, listing
        self._present: dict[str, _Count] = defaultdict(_Count)
        self._embedded: set[str] = set()
        # By annotation file: the folders in which its rows' names exist as they are.
        self._homes: dict[str, set[str]] = defaultdict(set)
        tables = dataset.tables()
        form = source_format(tables)
        self._labels = None if form == "coco" else LabelCensus(form, tables, listing)
        self.counts = {kind: dict.fromkeys(("source", "present", "excused"), 0) for kind in _KINDS}

    def add(self, row: Restored, files: Sequence[str]) -> None:
        """A row of the dataset, and the source's files whose bytes it has."""
        self._embedded.update(files)
        if self._labels:
            self._labels.add(row)
            return
        name = row.row["file_name"]
        for path, records in row.images.items():
            self._present[path].images.update(
                _key(r.get("id"), r.get("file_name")) for r in records
            )
            if f"/{files[0]}".endswith(f"/{name}"):
                self._homes[path].add(files[0][: -len(name)])
        for path, records in row.annotations.items():
            self._present[path].annotations[id_text(row.row["image_id"])] += len(records)

    def differences(self, excuses: Sequence[Problem], tables: Iterable[str]) -> Iterator[str]:
        """`excuses` are what the build reported as left out, for a reason that still holds."""
        left_out = {(p.split, p.id): p.code for p in excuses if p.code in LEAVES_IMAGE_OUT}
        orphans = Counter(p.file for p in excuses if p.code == Code.ORPHAN_ANNOTATION)
        splits = {file.path: file.split for file in self._origin.files}
        if self._labels:
            yield from self._labels.differences(excuses, self._tally)
        for path, found in () if self._labels else self._coco_files(splits):
            if path not in splits:
                yield (
                    f"{path} lists {counted(found.images.total(), 'image')}, and the dataset has "
                    "nothing of it"
                )
                continue
            excused = {
                key: code for key in found.images if (code := left_out.get((splits[path], key)))
            }
            yield from self._file_differences(path, found, excused, orphans[path])
        yield from self._column_differences(tables)
        files = [path for path in self._listing.tree.files if path.lower().endswith(IMAGE_ENDINGS)]
        unused = len(set(files) - self._embedded)
        self._tally("image_files", len(self._embedded) + unused, len(self._embedded), unused)

    def _file_differences(
        self, path: str, found: _Count, excused: Mapping[str, str], orphans: int
    ) -> Iterator[str]:
        present = self._present[path]
        absent = {key: code for key, code in excused.items() if key not in present.images}
        for kind, theirs, ours, more in (
            ("images", found.images, present.images, 0),
            ("annotations", found.annotations, present.annotations, orphans),
        ):
            excuse = more + sum(map(theirs.__getitem__, absent))
            self._tally(kind, theirs.total(), ours.total(), excuse)
            wrong = [key for key in found.images if key not in absent and theirs[key] != ours[key]]
            if wrong or theirs.total() != ours.total() + excuse:
                where = f", first for image {wrong[0]}" if wrong else ""
                yield (
                    f"{path}: `{kind}` has {theirs.total():,} records, the dataset has "
                    f"{ours.total():,} "
                    f"and {excuse:,} are excused; these do not agree{where}"
                )
        files = self._listing.tree.files
        for key in (key for key, code in absent.items() if code == Code.MISSING_IMAGE):
            for file in (home + found.names[key] for home in sorted(self._homes[path])):
                if file in files and file not in self._embedded:
                    yield f"{path}: image {key} was left out as missing, and {file} is there"

    def _column_differences(self, tables: Iterable[str]) -> Iterator[str]:
        known = self._origin.table_columns
        headers = {
            name: path for path in tables for name in self._header(self._listing.tree.files[path])
        }
        # Tables that were joined together may each spell their key in their own way.
        lost = [name for name in headers if name not in known and not _is_key(name)]
        self._tally("table_columns", len(headers), len(headers) - len(lost), 0)
        for name in lost:
            yield f"{headers[name]} has the column {shown(name)}, and the dataset does not"

    def _header(self, entry: Entry) -> list[str]:
        options, key = self._listing.options, self._origin.table_key
        if entry.path.lower().endswith((".csv", ".tsv")) and not (
            data := entry.read_large()
        ).startswith((b"PK", b"PAR1", b"\xd0\xcf")):
            text, _ = decode_text(data, entry.path, options.metadata_encoding)
            for delimiter in ",;\t|":
                with suppress(csv.Error):
                    rows = csv.reader(
                        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
                    )
                    for row in islice(rows, 50):
                        names = [unguard_formula(cell.strip()) for cell in row if cell.strip()]
                        if key in names and len(names) > 1:
                            return names
        # Other formats name their columns outright.
        return list(
            read_table(entry, options.metadata_key, options.metadata_encoding, ignore_note).columns
        )

    def _coco_files(self, known: Collection[str]) -> Iterator[tuple[str, _Count]]:
        """Those that the dataset names and, unless options chose these, any other."""
        tree, opener = self._listing.tree, JsonOpener()
        paths = sorted(
            path for path in tree.files if path.lower().endswith(".json") or path in known
        )
        crowds, looked_at = Counter(map(posixpath.dirname, paths)), set()
        for path in paths:
            folder = posixpath.dirname(path)
            if as_unicode(path) not in known:
                if (
                    self._listing.annotations
                    or path.startswith(tree.exports)
                    or folder in looked_at
                ):
                    continue
                looked_at |= {folder} if crowds[folder] > _CROWD else set()
            found = _count(opener.open(tree.files[path]))
            if as_unicode(path) in known or any(found.names.values()):
                yield as_unicode(path), found

    def _tally(self, kind: str, *numbers: int) -> None:
        for name, number in zip(self.counts[kind], numbers, strict=True):
            self.counts[kind][name] += number


def _is_key(name: str) -> bool:
    return bool(re.fullmatch(r"file.?name|image.?id", name, re.IGNORECASE))


def _key(image_id: Any, name: Any) -> str:
    return id_text(derived_id(name) if image_id is None else image_id)


def _count(text: JsonText) -> _Count:
    with ExitStack() as stack:
        content: Any = text.content
        if isinstance(content, str) and text.size:
            # Mapped, so that a file larger than the memory can be counted. It takes a moment.
            with explained("read", text.name), open(content, "rb") as file:
                content = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        found = _parse(content if text.size else b"")
    images = [(_key(record.id, record.file_name), record.file_name) for record in found.images]
    return _Count(
        Counter(key for key, _ in images),
        Counter(id_text(record.image_id) for record in found.annotations or ()),
        {key: name if type(name) is str else "" for key, name in images},
    )


def _parse(content: Any) -> _File:
    """Empty for what is not COCO."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(content, type=_File)
    # Python's own parser also takes NaN, a BOM and lone surrogates.
    with suppress(ValueError, RecursionError, AttributeError):
        if content.find(b'"images"') >= 0:
            whole = json.loads(content[:].rstrip(b"\x1a\0"))
            return _File(_records(whole.get("images")), _records(whole.get("annotations")))
    return _File([])


def _records(values: Any) -> list[_Record]:
    records = values if type(values) is list else ()
    return [_Record(*map(record.get, _Record.__struct_fields__)) for record in records]
