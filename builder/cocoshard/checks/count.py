"""A plain count of a source's records, columns and image files, for `verify --against`.

The comparison sees the source as the join reads it, so it would share a mistake of the join. This
module has parsers and rules of its own. What it counts must be in the dataset, or be excused.
"""

import csv
import io
import itertools
import json
import mmap
import posixpath
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import tee
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cocoshard.base import limits
from cocoshard.base.options import SourceOptions
from cocoshard.base.packed import Indices
from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, Problem, ignore_note
from cocoshard.base.process import gc_paused
from cocoshard.base.text import as_unicode, counted, decode, decode_text, shown
from cocoshard.base.values import Record, id_text
from cocoshard.base.workers import current_pool, spread
from cocoshard.dataset.opening import Dataset
from cocoshard.exporting.sharing import hashed, is_heavy
from cocoshard.exporting.source import label_file_of
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import NAME_KEYS, derived_id, image_name
from cocoshard.rows.restore import Restored
from cocoshard.sources.coco.json_text import JsonText, open_json
from cocoshard.sources.files.image_names import IMAGE_ENDINGS
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import Entry, are_local, read_entries
from cocoshard.sources.labels import (
    has_cut_files,
    kept_bytes,
    kept_files,
    kept_masks,
    source_format,
)
from cocoshard.sources.table.cells import unguard_formula
from cocoshard.sources.table.reading import read_table
from cocoshard.storage.faults import explained

_KINDS = ("images", "annotations", "table_columns", "image_files")
# A folder with more JSON files than this has one for each image, and only the first is read.
_MANY_JSON_FILES = 100
# The pages of a larger file than this are given back whenever so many records have been parsed.
_MAPPED_BYTES = 16 << 20
_AT_A_TIME = 4096
_AREAS = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")


class SourceCount(ABC):
    """Holds the rows that the comparison has matched against a count of the source's files."""

    def __init__(self, dataset: Dataset, listing: Listing) -> None:
        self._dataset, self._listing = dataset, listing
        self._used_files = [hashed(())]
        self.totals = {kind: total(0, 0, 0) for kind in _KINDS}

    @staticmethod
    def of(dataset: Dataset, listing: Listing) -> "SourceCount":
        is_coco = source_format(dataset.tables()) == "coco"
        return _CocoCount(dataset, listing) if is_coco else _LabelFileCount(dataset, listing)

    @staticmethod
    @abstractmethod
    def tally(rows: Sequence[Restored], image_paths: Sequence[str]) -> Any:
        """Count what some rows of the dataset have. This may run in another process."""

    def add(self, tally: Any, files: Iterable[str], image: Callable[[int], bytes]) -> None:
        """Take a tally, the source's files whose bytes its rows have, and a way to each image."""
        self._used_files.append(hashed(files))

    def differences(self, excuses: Sequence[Problem], tables: Iterable[str]) -> list[str]:
        """Fill in `totals`. `excuses` are what was left out for a reason that still holds."""
        found = list(self._record_differences(excuses))
        self.totals["table_columns"], lost = count_columns(self._dataset, self._listing, tables)
        paths = (p for p in self._listing.tree.files if p.lower().endswith(IMAGE_ENDINGS))
        used, unused = len(self._used), self._unused(paths)
        self._total("image_files", used + unused, used, unused)
        return found + lost

    @abstractmethod
    def _record_differences(self, excuses: Sequence[Problem]) -> Iterator[str]: ...

    def _total(self, kind: str, source: int, present: int, excused: int) -> None:
        for name, number in total(source, present, excused).items():
            self.totals[kind][name] += number

    @cached_property
    def _used(self) -> Any:
        return np.unique(np.concatenate(self._used_files))

    def _unused(self, paths: Iterable[str]) -> int:
        """Count the files among these whose bytes no row has."""
        hashes = hashed(paths)
        return int(
            (self._used.searchsorted(hashes) == self._used.searchsorted(hashes, "right")).sum()
        )


def count_columns(
    dataset: Dataset, listing: Listing, tables: Iterable[str]
) -> tuple[dict[str, int], list[str]]:
    """Give the totals for the columns of these tables, and a difference for each that is lost."""
    origin, files = dataset.manifest.origin, listing.tree.files
    headers = {
        name: path
        for path in tables
        for name in _header(files[path], origin.table_key, listing.options)
    }
    # Tables that were joined together may each spell their key in their own way.
    is_key = re.compile(r"file.?name|image.?id", re.IGNORECASE).fullmatch
    lost = [
        f"{path} has the column {shown(name)}, and the dataset does not"
        for name, path in headers.items()
        if name not in origin.table_columns and not is_key(name)
    ]
    return total(len(headers), len(headers) - len(lost), 0), lost


def total(source: int, present: int, excused: int) -> dict[str, int]:
    """Give one item of a result's `counts`."""
    return {"source": source, "present": present, "excused": excused}


def _header(table: Entry, key: str | None, options: SourceOptions) -> list[str]:
    """Find a table's column names. In a CSV file they are the first row that has the key."""
    data = table.read_large() if table.path.lower().endswith((".csv", ".tsv")) else b""
    if not data.startswith((b"PK", b"PAR1", b"\xd0\xcf")):
        text = decode_text(data, table.path, options.metadata_encoding)
        for delimiter in ",;\t|":
            lines = io.StringIO(text, newline="")
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):
                for row in itertools.islice(rows, 50):
                    names = [unguard_formula(cell.strip()) for cell in row if cell.strip()]
                    if key in names and len(names) > 1:
                        return names
    # Other formats name their columns outright.
    read = read_table(table, options.metadata_key, options.metadata_encoding, ignore_note)
    return list(read.columns)


class _ByImage(NamedTuple):
    """Numbers of records by their image's id. A million of them as a dict would be too large."""

    ids: pa.Array
    numbers: Indices

    @classmethod
    def of(cls, counts: Mapping[str, int]) -> "_ByImage":
        return cls(pa.array(list(counts), pa.large_string()), indices(counts.values()))

    @classmethod
    def joined(cls, parts: Sequence["_ByImage"]) -> "_ByImage":
        ids, numbers = zip(*parts or [cls.of({})], strict=True)
        return cls(pa.concat_arrays(ids), np.concatenate(numbers))

    def total(self) -> int:
        return int(self.numbers.sum())

    def at(self, ids: pa.Array) -> Indices:
        """Give the number for each of these distinct ids."""
        places = pc.index_in(self.ids, ids).fill_null(len(ids)).to_numpy()
        return np.bincount(places, self.numbers, len(ids) + 1)[:-1].astype(np.int64)


class _CocoFile(NamedTuple):
    images: _ByImage
    annotations: _ByImage
    # The `file_name` for each id of `images`, as bytes, since a name need not be Unicode.
    names: pa.Array


class _CocoCount(SourceCount):
    """Counts each COCO file's records for each image."""

    def __init__(self, dataset: Dataset, listing: Listing) -> None:
        super().__init__(dataset, listing)
        self._splits = {file.path: file.split for file in dataset.manifest.origin.files}
        # What the rows have, by annotation file and kind of record.
        self._present: dict[tuple[str, str], list[_ByImage]] = defaultdict(list)
        # By annotation file, the folders in which its rows' names exist as they are.
        self._folders: dict[str, set[str]] = defaultdict(set)
        self._files = list(self._json_files())
        self._is_heavy = is_heavy(dataset.manifest.shards, reads_images=False)
        # One file is one core's work, so it is counted while the other cores compare rows. A
        # download is not begun, since Ctrl-C would have to wait for it.
        if self._is_heavy and are_local(self._files):
            current_pool().begin(self, self._count_files)

    def _json_files(self) -> Iterator[Entry]:
        """Yield the files that the dataset names and, unless options chose those, any other."""
        tree, known, sampled = self._listing.tree, self._splits, set()
        paths = sorted(p for p in tree.files if p.lower().endswith(".json") or p in known)
        neighbours = Counter(map(posixpath.dirname, paths))
        for path in paths:
            folder = posixpath.dirname(path)
            if as_unicode(path) in known:
                yield tree.files[path]
            elif not (
                self._listing.annotations or path.startswith(tree.exports) or folder in sampled
            ):
                yield tree.files[path]
                if neighbours[folder] > _MANY_JSON_FILES:
                    sampled.add(folder)

    def _count_files(self) -> list[_CocoFile]:
        # A local copy lasts as long as its text, which `tee` keeps for the second iterator.
        opened, _kept = tee(map(open_json, self._files))
        texts = (text.for_helpers() for text in opened)
        return list(spread(count_records, texts, self._is_heavy))

    @staticmethod
    def tally(rows: Sequence[Restored], image_paths: Sequence[str]) -> Any:
        counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        folders = set()
        for restored, image_path in zip(rows, image_paths, strict=True):
            name, image_id = restored.row["file_name"], id_text(restored.row["image_id"])
            for path, records in restored.images.items():
                for record in records:
                    counts[path, "images"][_image_id(record)] += 1
                if f"/{image_path}".endswith(f"/{name}"):
                    folders.add((path, image_path[: -len(name)]))
            for path, annotations in restored.annotations.items():
                counts[path, "annotations"][image_id] += len(annotations)
        return {key: _ByImage.of(own) for key, own in counts.items()}, folders

    def add(self, tally: Any, files: Iterable[str], image: Callable[[int], bytes]) -> None:
        super().add(tally, files, image)
        counts, folders = tally
        for key, own in counts.items():
            self._present[key].append(own)
        for path, folder in folders:
            self._folders[path].add(folder)

    def _record_differences(self, excuses: Sequence[Problem]) -> Iterator[str]:
        left_out: dict[str | None, dict[str, str]] = defaultdict(dict)
        for problem in excuses:
            if problem.code in LEAVES_IMAGE_OUT:
                left_out[problem.split][problem.id] = problem.code
        orphans = Counter(p.file for p in excuses if p.code == Code.ORPHAN_ANNOTATION)
        counts = current_pool().result(self, self._count_files)
        for entry, found in zip(self._files, counts, strict=True):
            if (path := as_unicode(entry.path)) in self._splits:
                excused = left_out[self._splits[path]]
                yield from self._file_differences(path, found, excused, orphans[path])
            elif pc.max(pc.binary_length(found.names)).as_py():
                images = counted(found.images.total(), "image")
                yield f"{path} lists {images}, and the dataset has nothing of it"

    def _file_differences(
        self, path: str, found: _CocoFile, left_out: Mapping[str, str], orphans: int
    ) -> Iterator[str]:
        """Compare one file's count. `left_out` has the problem's code for each excused image."""
        ids = found.images.ids
        images, annotations = (
            _ByImage.joined(self._present.pop((path, k), [])) for k in _KINDS[:2]
        )
        is_absent = images.at(ids) == 0
        is_absent[is_absent] = [own in left_out for own in ids.filter(is_absent).to_pylist()]
        for kind, theirs, ours, more in (
            ("images", found.images, images, 0),
            ("annotations", found.annotations, annotations, orphans),
        ):
            wanted = theirs.at(ids)
            excused = more + int(wanted[is_absent].sum())
            self._total(kind, theirs.total(), ours.total(), excused)
            wrong = np.flatnonzero(~is_absent & (wanted != ours.at(ids)))
            if len(wrong) or theirs.total() != ours.total() + excused:
                where = f", first for image {ids[wrong[0]].as_py()}" if len(wrong) else ""
                yield (
                    f"{path}: `{kind}` has {theirs.total():,} records, the dataset has "
                    f"{ours.total():,} and {excused:,} are excused; these do not agree{where}"
                )
        absent = (own.filter(is_absent).to_pylist() for own in (ids, found.names))
        for image_id, name in zip(*absent, strict=True):
            for folder in sorted(self._folders[path]):
                file = folder + name.decode(errors="surrogatepass")
                is_there = (
                    left_out[image_id] == Code.MISSING_IMAGE and file in self._listing.tree.files
                )
                if is_there and self._unused([file]):
                    yield f"{path}: image {image_id} was left out as missing, and {file} is there"


_Image: Any = msgspec.defstruct("_Image", [(k, Any, None) for k in ("id", *NAME_KEYS)], gc=False)


def _image_id(record: Record) -> str:
    """Give the id by which a problem would excuse an image. No count depends on how it is made."""
    return id_text(derived_id(image_name(record)) if record.get("id") is None else record["id"])


@gc_paused()
def count_records(text: JsonText) -> _CocoFile:
    """Count the records of a JSON file, which has none if it is not COCO."""
    with ExitStack() as stack:
        content: Any = text.content if text.size else b""
        if isinstance(content, str):
            # It is mapped, so that a file larger than the memory can be counted.
            with explained("read", text.name), open(content, "rb") as file:
                content = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        images, owners = _parse(content)
    annotations = Counter(map(str if set(map(type, owners)) == {int} else id_text, owners))
    del owners
    ids = [_image_id(msgspec.structs.asdict(image)) for image in images]
    names = dict(zip(ids, (image.file_name for image in images), strict=True)).values()
    texts = [name.encode(errors="surrogatepass") if type(name) is str else b"" for name in names]
    return _CocoFile(
        _ByImage.of(Counter(ids)), _ByImage.of(annotations), pa.array(texts, pa.large_binary())
    )


def _parse(content: Any) -> tuple[list[Any], list[Any]]:
    """Give a COCO file's images, and the `image_id` of each of its annotations."""
    parsed = itertools.count()

    class Annotation(msgspec.Struct, gc=False):
        image_id: Any = None

        # A mapped page that was read would count as this process's memory until the end.
        if hasattr(content, "madvise") and len(content) > _MAPPED_BYTES:

            def __post_init__(self) -> None:
                if not next(parsed) % _AT_A_TIME:
                    content.madvise(mmap.MADV_DONTNEED)

    class File(msgspec.Struct):
        images: list[_Image]
        annotations: list[Annotation] | None = None

    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        found = msgspec.json.decode(content, type=File)
        return found.images, [record.image_id for record in found.annotations or ()]
    # Python's own parser also takes NaN, a BOM and lone surrogates.
    with suppress(ValueError, RecursionError, AttributeError):
        if content.find(b'"images"') >= 0:
            whole = json.loads(decode(content[:], errors="surrogatepass"))
            images, records = (whole[k] if type(whole.get(k)) is list else () for k in _KINDS[:2])
            return (
                [_Image(*map(image.get, _Image.__struct_fields__)) for image in images],
                [record.get("image_id") for record in records],
            )
    return [], []


class _LabelFileCount(SourceCount):
    """Holds each label file against its row's copy and objects, and looks for unknown ones."""

    def __init__(self, dataset: Dataset, listing: Listing) -> None:
        super().__init__(dataset, listing)
        # By label file: a hash of the row's copy, and the row's number of objects.
        self._hashes: dict[str, int] = {}
        self._objects: dict[str, int] = {}

    @staticmethod
    def tally(rows: Sequence[Restored], image_paths: Sequence[str]) -> Any:
        return [(label_file_of(row), sum(map(len, row.annotations.values()))) for row in rows]

    def add(self, tally: Any, files: Iterable[str], image: Callable[[int], bytes]) -> None:
        super().add(tally, files, image)
        self._total("images", len(tally), len(tally), 0)
        for row, (label, objects) in enumerate(tally):
            if label:
                self._keep_hash(label, image(row) if "image_at" in label else b"")
                self._objects[label["path"]] = objects
                for mask in kept_masks(label):
                    self._keep_hash(mask)

    def _keep_hash(self, kept: Record, image: bytes = b"") -> None:
        self._hashes.setdefault(kept["path"], xxhash.xxh3_64_intdigest(kept_bytes(kept, image)))

    def _record_differences(self, excuses: Sequence[Problem]) -> Iterator[str]:
        tables, known = self._dataset.tables(), self._hashes
        for kept in (*kept_files(tables, "unused"), *kept_files(tables, "shared")):
            self._keep_hash(kept)
        unused = {kept["path"] for kept in kept_files(tables, "unused")}
        # What named a picture that was removed is gone from the lists, and so are its label files.
        is_cut = has_cut_files(tables)
        lists = {
            f["path"]
            for f in kept_files(tables, "shared")
            if is_cut and f["path"].lower().endswith(".txt")
        }
        files = {as_unicode(path): entry for path, entry in self._listing.tree.files.items()}
        for path in known.keys() - files.keys():
            yield f"{path} is in the dataset, and not in the source"
        # Any file with a label file's folder and ending may be one.
        places = set(map(_folder_and_ending, (*self._objects, *unused)))
        chosen = {
            path: entry
            for path, entry in sorted(files.items())
            if path in known
            or (_folder_and_ending(path) in places and entry.size <= limits.LABELME_BYTES)
        }
        faults = Counter(p.file for p in excuses if p.code == Code.UNREADABLE_ANNOTATION)
        count, unknown = _COUNTERS[source_format(tables)], []
        for path, data in zip(chosen, read_entries(list(chosen.values())), strict=True):
            text = decode(data, errors="replace")
            if path in lists:
                continue
            if path in known and known[path] != xxhash.xxh3_64_intdigest(data):
                yield f"{path} differs from the dataset's copy"
            elif path in self._objects:
                records, objects = count(text), self._objects[path]
                excused = min(faults[path], max(0, records - objects))
                self._total("annotations", records, objects, excused)
                # The points of a pose whose box cannot be read are objects by themselves.
                if records > objects + excused or (records < objects and not faults[path]):
                    yield f"{path} has {records:,} records, and its row {objects:,} objects"
            elif (path in unused or path not in known) and not _is_prose(path, text):
                self._total("annotations", records := count(text), 0, records)
                if records and path not in known:
                    unknown.append(path)
        # A row that was left out after it was read took its label file with it.
        dropped = sum(p.code in LEAVES_IMAGE_OUT and p.id != p.file for p in excuses)
        self._total(
            "images", len(unused) + len(unknown), 0, len(unused) + min(dropped, len(unknown))
        )
        lost = set(map(posixpath.basename, unknown)) if is_cut else unknown
        if len(lost) > dropped and not self._listing.annotations:
            yield f"{unknown[0]} has annotations, and the dataset has nothing of it"


def _folder_and_ending(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), posixpath.splitext(path)[1].lower()


def _is_prose(path: str, text: str) -> bool:
    starts_with_numbers = re.match(r"\W*\d\S*\s+[\d.]", text)
    return "readme" in path.lower() or (path.endswith(".txt") and not starts_with_numbers)


def _yolo_records(text: str) -> int:
    return len(re.findall(r"[^\s\ufeff][^\r\n]*", text))


def _voc_records(text: str) -> int:
    text = re.sub(r"<!--.*?-->|<!\[CDATA\[.*?]]>", "", text, flags=re.DOTALL)
    return len(re.findall(r"<(?:\w+:)?object[\s/>]", text, re.IGNORECASE))


def _labelme_records(text: str) -> int:
    """Count a LabelMe file's objects.

    The shapes of one label in one group are one object, and a lone point is part of its group's.
    """
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        shapes = json.loads(text)["shapes"]
        grouped = [s for s in shapes if type(s) is dict and s.get("group_id") not in (None, "")]
        kinds = defaultdict(list)
        for shape in grouped:
            label = id_text(shape.get("label")).strip()
            is_lone = type(shape.get("points")) is list and len(shape["points"]) == 1
            kind = shape.get("shape_type") or "polygon"
            kinds[id_text(shape["group_id"]), label].append((kind, is_lone))
        parts = [(group, own) for (group, label), own in kinds.items() if label != "__ignore__"]
        bodies = {group for group, own in parts if any(kind in _AREAS for kind, _ in own)}
        joints = sum(own == [("point", True)] and group in bodies for group, own in parts)
        return len(shapes) - len(grouped) + len(kinds) - joints
    return 0


_COUNTERS = {"yolo": _yolo_records, "voc": _voc_records, "labelme": _labelme_records}
