"""Which images a key of the metadata table means, and so which row each image gets."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Protocol

from cocoshard.base.errors import SourceError
from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.split_names import exact_meaning, folder_split, split_name
from cocoshard.base.text import as_unicode, counted, shown
from cocoshard.base.values import same
from cocoshard.files.folder_names import are_siblings, differing_folders
from cocoshard.files.image_lookup import folded
from cocoshard.files.tree import Entry, path_parts
from cocoshard.metadata.table import Table

# Roboflow renames `a.jpg` to `a_jpg.rf.<hash>.jpg`, once for each augmented copy.
_ROBOFLOW_NAME = re.compile(r"(.+)_(\w{3,4})\.rf\.[0-9a-z]+\.\w+")
# Label Studio puts eight hex digits before the name of an upload.
_UPLOAD_NAME = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")
_NOT_IN_UPLOADS = re.compile(r"[^-\w.]")
_PUNCTUATION = re.compile(r"\W+")


class ListedImages(Protocol):
    """Parallel lists with an item for each image."""

    ids: list[str]
    names: list[str]
    splits: list[str]
    image_files: list[Entry | None]
    original_names: dict[str, str]


class KeyIndex:
    def __init__(self, images: ListedImages, items: Sequence[int]) -> None:
        self._images = images
        self._items = items

    def by_id(self, key: str) -> Sequence[int]:
        # A spreadsheet or pandas turns 12 into 12.0, and people pad ids like file names.
        return self._ids.get(key) or self._ids.get(re.sub(r"^0+(?=\d)|\.0+$", "", key), ())

    def by_name(self, key: str) -> Sequence[int]:
        return self._names.get(key, ())

    def by_path(self, key: str) -> Sequence[int]:
        """For a key with fewer or more folders than the image's name, or without its ending."""
        tails = _tails(key)
        if not tails:
            return ()
        fits = self._tails.get(tails[0])
        if not fits and (fits := next(filter(None, map(self._wholes.get, tails)), None)):
            fits = [item for item in fits if not self._contradicts(key, item)]
        if not fits and (fits := self._originals.get(tails[-1])):
            return fits  # Each augmented copy.
        if not fits and self._uploads:
            # Label Studio also turns spaces into underscores, and drops brackets and the like.
            valid = _NOT_IN_UPLOADS.sub("", tails[-1].replace(" ", "_"))
            fits = self._uploads.get(tails[-1]) or self._uploads.get(valid)
        if not fits:
            return self._by_roboflow_name(tails[-1])
        return sorted(fits) if self.are_one_file(fits) else ()

    def are_one_file(self, items: Sequence[int]) -> bool:
        return len(set(map(self._file, items))) == 1

    def closeness(self, key: str, item: int) -> tuple[bool, int]:
        """An exact name beats a loose fit, and among those the more folders the better."""
        return key == self._images.names[item], len(
            set(_tails(key)) & _forms(_tails(self._file(item)))
        )

    def _contradicts(self, key: str, item: int) -> bool:
        """Whether a key's folders show that it is for another image of that name."""
        named, found = (path_parts(folded(path))[:-1] for path in (key, self._file(item)))
        while named and found and named[-1] == found[-1]:
            named, found = named[:-1], found[:-1]
        said, seen = folder_split(named), folder_split(found)
        if said and seen and said != seen and said in self._split_names:
            return True
        differing = differing_folders(named, found)
        return bool(
            differing and (differing[0] in self._folders or are_siblings(named, found, *differing))
        )

    @cached_property
    def _split_names(self) -> set[str]:
        return set(self._images.splits)

    @cached_property
    def _folders(self) -> set[str]:
        folders = {self._file(item).rpartition("/")[0] for item in self._items}
        return {
            folded(part) for folder in folders | self._split_names for part in path_parts(folder)
        }

    def stem_count(self, keys: Iterable[str]) -> int:
        """How many keys are a name without its folder and ending; far cheaper than `by_path`."""
        names = (self._images.names[item] for item in self._items)
        stems = {name.rpartition("/")[2].rpartition(".")[0] for name in names}
        return sum(key in stems for key in keys if key)

    def _by_roboflow_name(self, name: str) -> Sequence[int]:
        if not self._renamed:
            return ()
        # Roboflow also turns spaces, brackets and inner points into hyphens.
        stem, ending = posixpath.splitext(name)
        return self._renamed.get(name) or self._renamed.get(
            _PUNCTUATION.sub("-", stem) + ending, ()
        )

    def _file(self, item: int) -> str:
        image_file = self._images.image_files[item]
        return image_file.path if image_file else self._images.names[item]

    @cached_property
    def _ids(self) -> dict[str, list[int]]:
        return _grouped((self._images.ids[item], item) for item in self._items)

    @cached_property
    def _names(self) -> dict[str, list[int]]:
        return _grouped((self._images.names[item], item) for item in self._items)

    @cached_property
    def _tails(self) -> dict[str, list[int]]:
        return _grouped(
            (form, item)
            for item in self._items
            for form in _forms(_tails(self._images.names[item]) + _tails(self._file(item)))
        )

    @cached_property
    def _wholes(self) -> dict[str, list[int]]:
        return _grouped(
            (form, item)
            for item in self._items
            for form in _forms(
                _tails(self._images.names[item])[:1]
                + _tails(self._file(item))[:1]
                + self._split_tail(item)
            )
        )

    def _split_tail(self, item: int) -> list[str]:
        """The image's path from one folder above its name, such as `train/1.jpg`."""
        depth = len(path_parts(self._images.names[item])) + 1
        return _tails(self._file(item))[-depth:][:1]

    @cached_property
    def _uploads(self) -> dict[str, list[int]]:
        names = ((self._images.names[i].replace("\\", "/"), i) for i in self._items)
        matches = ((_UPLOAD_NAME.fullmatch(posixpath.basename(name)), i) for name, i in names)
        return _grouped((form, item) for m, item in matches if m for form in _forms([folded(m[1])]))

    @cached_property
    def _originals(self) -> dict[str, list[int]]:
        names = ((self._images.original_names.get(self._images.names[i]), i) for i in self._items)
        return _grouped(
            (form, item) for name, item in names if name for form in _forms(_tails(name)[-1:])
        )

    @cached_property
    def _renamed(self) -> dict[str, list[int]]:
        names = ((folded(posixpath.basename(self._images.names[i])), i) for i in self._items)
        matches = ((_ROBOFLOW_NAME.fullmatch(name), item) for name, item in names)
        return _grouped(
            (form, item) for m, item in matches if m for form in (m[1], f"{m[1]}.{m[2]}")
        )


def roboflow_original(name: str) -> str | None:
    """What all of Roboflow's augmented copies of one upload have in common."""
    found = _ROBOFLOW_NAME.fullmatch(posixpath.basename(name)) if ".rf." in name else None
    return f"{found[1]}.{found[2]}" if found else None


def _tails(path: str) -> list[str]:
    """From the whole path down to its last part."""
    parts = path_parts(folded(path))[-64:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _forms(paths: list[str]) -> set[str]:
    return {*paths, *(posixpath.splitext(path)[0] for path in paths)}


def _grouped(pairs: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return dict(groups)


def images_of_rows(table: Table, images: ListedImages, items: Sequence[int]) -> list[Sequence[int]]:
    """For each row of the table, the images that its key means."""
    index = KeyIndex(images, items)

    def by_name() -> list[Sequence[int]]:
        exact = list(map(index.by_name, table.keys))
        loose = [fits or index.by_path(key) for fits, key in zip(exact, table.keys, strict=True)]
        return _narrowed_by_split(table, images, loose)

    def by_id() -> list[Sequence[int]]:
        matches = _narrowed_by_split(table, images, list(map(index.by_id, table.keys)))
        # Splits often each count from 0, and then an id alone does not say which image.
        return [fits if len(fits) < 2 or index.are_one_file(fits) else () for fits in matches]

    likely, other = (by_id, by_name) if table.key_is_id else (by_name, by_id)
    matches = likely()
    if not any(matches):
        return other()
    if table.key_is_id and not all(matches):
        # Kaggle's `image_id` is the file's stem, which can be another image's id by chance.
        known = sum(1 for key in table.keys if index.by_id(key))
        if index.stem_count(table.keys) > known:
            return other()
    return matches


def match_rows(
    table: Table, images: ListedImages, items: Sequence[int], report: Report, note: Note
) -> dict[int, int]:
    """The row of each image that has one."""
    matches = images_of_rows(table, images, items)
    if table.keys and items and not any(matches):
        if shared := next(filter(KeyIndex(images, items).by_id, table.keys), None):
            raise SourceError(
                f"{table.name} does not say which images its rows are for: several splits have "
                f"an image with the id {shown(shared)}. Add a `split` column, or a `filename` one."
            )
        ours = images.ids[items[0]] if table.key_is_id else images.names[items[0]]
        raise SourceError(
            f"No key of {table.name} matches an image: its column {shown(table.key)} holds "
            f"{shown(table.keys[0])}, and the COCO file has {shown(ours)}. "
            "Name the right column with --metadata-key."
        )
    chosen: dict[int, int] = {}
    index = KeyIndex(images, items)
    for row, fits in enumerate(matches):
        for item in fits:
            first = chosen.setdefault(item, row)
            if first != row and index.closeness(table.keys[row], item) > index.closeness(
                table.keys[first], item
            ):
                chosen[item] = row
    for row, fits in enumerate(matches):
        if not fits:
            _report_row(
                table, row, Code.METADATA_UNMATCHED_ROW, "fits no one image; skipped", report
            )
        elif (first := chosen[fits[0]]) != row and _differ(table, first, row):
            fault = f"repeats line {table.lines[first]} with other values; skipped"
            _report_row(table, row, Code.METADATA_REPEATED_KEY, fault, report)
    doubted = [
        row
        for row, fits in enumerate(matches)
        if len(fits) > 1
        and images.names[fits[0]] == images.names[fits[1]]
        and not index.are_one_file(fits)
    ]
    if doubted:
        note(
            f"{table.name}: {counted(len(doubted), 'row')} went to several images of one name, "
            "such as "
            f"{shown(table.keys[doubted[0]])}. If these differ, put the folder in the key, "
            "or add a "
            "`split` column."
        )
    return chosen


def _narrowed_by_split(
    table: Table, images: ListedImages, matches: list[Sequence[int]]
) -> list[Sequence[int]]:
    """Where each split has its own image 1, a `split` column says which a row is for."""
    column = next(
        (name for name in table.columns if name.lower() in ("split", "subset", "set")), None
    )
    for row, value in enumerate(table.text(column) if column else ()):
        if len(matches[row]) > 1 and value:
            split = exact_meaning(value) or split_name(value)
            matches[row] = [i for i in matches[row] if images.splits[i] == split] or matches[row]
    return matches


def _report_row(table: Table, row: int, code: Code, fault: str, report: Report) -> None:
    key = as_unicode(table.keys[row])
    report(Problem(code, table.name, key, f"line {table.lines[row]}: {shown(key)} {fault}"))


def _differ(table: Table, a: int, b: int) -> bool:
    return any(not same(v[a], v[b]) for name, v in table.columns.items() if name != table.key)
