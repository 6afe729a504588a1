"""Which images each key of the metadata table means, and so which row each image gets."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Protocol, TypeAlias

import numpy as np

from cocoshard.base.errors import SourceError
from cocoshard.base.packed import Indices, Mask, Texts, TextSpool, lots
from cocoshard.base.problems import Code, Problem, Report
from cocoshard.base.split_names import exact_meaning, folder_split, split_name
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import same
from cocoshard.rows.arrays import indices
from cocoshard.sources.files.image_names import (
    are_siblings,
    base_name,
    differing_folders,
    folded,
    tails_of,
)
from cocoshard.sources.files.tree import path_parts
from cocoshard.sources.table.reading import Table

# Roboflow renames `a.jpg` to `a_jpg.rf.<hash>.jpg`, once for each augmented copy.
_ROBOFLOW_NAME = re.compile(r"(.+)_(\w{3,4})\.rf\.[0-9a-z]+\.\w+")
# Label Studio puts eight hex digits before the name of an upload.
_UPLOAD_NAME = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")
_NOT_IN_UPLOADS = re.compile(r"[^-\w.]")


class _Files(Protocol):
    @property
    def paths(self) -> Texts: ...


class ListedImages(Protocol):
    """A source's images, as columns. An `item` in this module is a position in them."""

    ids: Texts
    names: Texts
    splits: list[str]
    has_file: Mask
    original_names: dict[str, str]

    @property
    def entries(self) -> _Files: ...


class _Groups:
    """The images that each text stands for."""

    def __init__(self, texts: Texts, items: Indices) -> None:
        self._texts, self._items = texts, items

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, int]]) -> "_Groups":
        texts, items = TextSpool(), [indices(())]
        for lot in lots(pairs):
            texts.add([text for text, _ in lot])
            items.append(indices(item for _, item in lot))
        return cls(texts.finish(), np.concatenate(items))

    def __bool__(self) -> bool:
        return bool(self._texts)

    def get(self, text: str) -> list[int]:
        return self._items[self._texts.lookup.positions(text)].tolist()  # type: ignore[no-any-return]

    def only(self, texts: Texts) -> Indices:
        """For each text, the one image that it stands for, or -1 if there are none or several."""
        lookup = self._texts.lookup
        return np.append(np.where(lookup.may_repeat(), -1, self._items), -1)[lookup.find(texts)]


@dataclass
class Matches:
    """For each row of a table, the images that its key means."""

    # Each row's image, or -1 if it has none or several.
    only: Indices
    several: dict[int, Sequence[int]]

    def __iter__(self) -> Iterator[Sequence[int]]:
        return map(self.get, range(len(self.only)))

    def get(self, row: int) -> Sequence[int]:
        return self.several.get(row, ()) if (item := int(self.only[row])) < 0 else [item]

    def put(self, row: int, fits: Sequence[int]) -> None:
        self.only[row] = fits[0] if len(fits) == 1 else -1
        self.several.pop(row, None)
        if len(fits) > 1:
            self.several[row] = fits

    def count(self) -> int:
        return int((self.only >= 0).sum()) + len(self.several)


# Chooses further among the images that a table's keys mean.
Narrow: TypeAlias = Callable[[Table, Matches], None]


class KeyIndex:
    """Some of a source's images, by every form in which a table may name them."""

    def __init__(self, images: ListedImages, items: Indices) -> None:
        self._images, self._items = images, items

    def by_id(self, key: str) -> Sequence[int]:
        # A spreadsheet or pandas turns 12 into 12.0, and people pad ids like file names.
        return self._ids.get(key) or self._ids.get(re.sub(r"^0+(?=\d)|\.0+$", "", key))

    def by_name(self, key: str) -> Sequence[int]:
        return self._names.get(key) or self.by_path(key)

    def match(self, keys: Texts, as_ids: bool) -> Matches:
        """Match all keys. Most are simply one image's, and only the rest are tried one by one."""
        matches = Matches((self._ids if as_ids else self._names).only(keys), {})
        rows = np.flatnonzero(matches.only < 0)
        for row, key in zip(map(int, rows), keys.take(rows), strict=True):
            matches.put(row, self.by_id(key) if as_ids else self.by_name(key))
        return matches

    def by_path(self, key: str) -> Sequence[int]:
        """The images of a key that has fewer or more folders than their name, or no ending."""
        tails = _tails(key)
        if not tails:
            return ()
        fits = self._tails.get(tails[0])
        if not fits and (fits := next(filter(None, map(self._wholes.get, tails)), [])):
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
        """How well a key fits an image: an exact name is best, and then the most folders."""
        shared = set(_tails(key)) & _forms(_tails(self._file(item)))
        return key == self._images.names[item], len(shared)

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
        folders = {file.rpartition("/")[0] for _, _, file in self._each()}
        return {
            folded(part) for folder in folders | self._split_names for part in path_parts(folder)
        }

    def stem_count(self, keys: Iterable[str]) -> int:
        """How many keys are a name without its folder and ending; far cheaper than `by_path`."""
        names = self._images.names.take(self._items)
        stems = {name.rpartition("/")[2].rpartition(".")[0] for name in names}
        return sum(key in stems for key in keys if key)

    def _by_roboflow_name(self, name: str) -> Sequence[int]:
        if not self._renamed:
            return ()
        # Roboflow also turns spaces, brackets and inner points into hyphens. It once gave each of
        # them a hyphen, and now gives one to a run of them.
        stem, ending = posixpath.splitext(name)
        forms = (name, *(re.sub(odd, "-", stem) + ending for odd in (r"\W", r"\W+")))
        return next(filter(None, map(self._renamed.get, forms)), ())

    def _file(self, item: int) -> str:
        images = self._images
        return images.entries.paths[item] if images.has_file[item] else images.names[item]

    def _each(self) -> Iterator[tuple[int, str, str]]:
        """Each image, its name, and its file's path or else its name again."""
        images, items = self._images, self._items
        columns = images.names.take(items), images.entries.paths.take(items), images.has_file[items]
        for item, name, path, has_file in zip(map(int, items), *columns, strict=True):
            yield item, name, path if has_file else name

    def _grouped(self, forms_of: Callable[[str, str], Iterable[str]]) -> _Groups:
        """Group the images by the forms that a function makes of each one's name and file."""
        return _Groups.of(
            (f, item) for item, name, file in self._each() for f in forms_of(name, file)
        )

    @cached_property
    def _ids(self) -> _Groups:
        return _Groups(self._images.ids.take(self._items), self._items)

    @cached_property
    def _names(self) -> _Groups:
        names = self._images.names
        is_all = len(names) == len(self._items)
        return _Groups(names if is_all else names.take(self._items), self._items)

    @cached_property
    def _tails(self) -> _Groups:
        return self._grouped(lambda name, file: _forms(_tails(name) + _tails(file)))

    @cached_property
    def _wholes(self) -> _Groups:
        def forms(name: str, file: str) -> set[str]:
            # The last is the path from one folder above the name, such as `train/1.jpg`.
            tails, depth = _tails(file), len(path_parts(name)) + 1
            return _forms(_tails(name)[:1] + tails[:1] + tails[-depth:][:1])

        return self._grouped(forms)

    @cached_property
    def _uploads(self) -> _Groups:
        def forms(name: str, _: str) -> set[str]:
            found = _UPLOAD_NAME.fullmatch(base_name(name))
            return _forms([folded(found[1])] if found else [])

        return self._grouped(forms)

    @cached_property
    def _originals(self) -> _Groups:
        originals = self._images.original_names
        return self._grouped(
            lambda name, _: _forms(_tails(originals[name])[-1:]) if name in originals else ()
        )

    @cached_property
    def _renamed(self) -> _Groups:
        def forms(name: str, _: str) -> list[str]:
            found = _ROBOFLOW_NAME.fullmatch(folded(name.rpartition("/")[2]))
            return [found[1], f"{found[1]}.{found[2]}"] if found else []

        return self._grouped(forms)


def roboflow_original(name: str) -> str | None:
    """What all of Roboflow's augmented copies of one upload have in common."""
    found = _ROBOFLOW_NAME.fullmatch(posixpath.basename(name)) if ".rf." in name else None
    return f"{found[1]}.{found[2]}" if found else None


def _tails(path: str) -> list[str]:
    return tails_of(path_parts(folded(path))[-64:])


def _forms(paths: list[str]) -> set[str]:
    """Each path with and without its ending."""
    return {*paths, *(posixpath.splitext(path)[0] for path in paths)}


def images_of_rows(table: Table, images: ListedImages, index: KeyIndex) -> Matches:
    """The images that each row's key means, read as an id or as a name, whichever fits."""

    def match(as_ids: bool) -> Matches:
        matches = index.match(table.keys, as_ids)
        _narrow_by_split(table, images, matches)
        # Splits often each count from 0, and then an id alone does not say which image.
        for row, fits in list(matches.several.items()):
            if as_ids and not index.are_one_file(fits):
                matches.put(row, ())
        return matches

    matches = match(table.key_is_id)
    if not matches.count():
        return match(not table.key_is_id)
    if table.key_is_id and matches.count() < len(table.keys):
        # Kaggle's `image_id` is the file's stem, which can be another image's id by chance.
        known = index.match(table.keys, as_ids=True).count()
        if index.stem_count(table.keys) > known:
            return match(as_ids=False)
    return matches


def match_rows(
    table: Table,
    images: ListedImages,
    items: Indices,
    report: Report,
    narrow: Narrow | None = None,
) -> Indices:
    """Each image's row in the table, or -1. Only the images in `items` can get one."""
    index, chosen = KeyIndex(images, items), np.full(len(images.ids), -1)
    matches = images_of_rows(table, images, index)
    if narrow:
        narrow(table, matches)
    if table.keys and len(items) and not matches.count():
        if shared := next(filter(index.by_id, table.keys), None):
            raise SourceError(
                f"{table.name} does not say which images its rows are for: several splits have "
                f"an image with the id {shown(shared)}. Add a `split` column, or a `filename` one."
            )
        ours = images.ids[items[0]] if table.key_is_id else images.names[items[0]]
        raise SourceError(
            f"No key of {table.name} matches an image: its column {shown(table.key)} holds "
            f"{shown(table.keys[0])}, and an image has {shown(ours)}. "
            "Name the right column with --metadata-key."
        )

    def closeness(row: int, item: int) -> tuple[bool, int]:
        return index.closeness(table.keys[row], item)

    def report_row(row: int, code: Code, fault: str) -> None:
        key = as_unicode(table.keys[row])
        report(Problem(code, table.name, key, f"line {table.lines[row]}: {shown(key)} {fault}"))

    # Most rows mean one image that no other row does. The rest compete by closeness.
    wanted = np.append(matches.only, indices(chain.from_iterable(matches.several.values())))
    is_alone = np.bincount(wanted + 1, minlength=1)[matches.only + 1] == 1
    is_plain = is_alone & (matches.only >= 0)
    chosen[matches.only[is_plain]] = np.flatnonzero(is_plain)
    others = np.flatnonzero(~is_plain)
    for row in map(int, others):
        for item in matches.get(row):
            if chosen[item] < 0 or closeness(row, item) > closeness(chosen[item], item):
                chosen[item] = row
    for row in map(int, others):
        if not (fits := matches.get(row)):
            report_row(row, Code.METADATA_UNMATCHED_ROW, "fits no one image; skipped")
        elif (first := chosen[fits[0]]) != row and _differ(table, first, row):
            fault = f"repeats line {table.lines[first]} with other values; skipped"
            report_row(row, Code.METADATA_REPEATED_KEY, fault)
    for row, fits in sorted(matches.several.items()):
        won = [item for item in fits if chosen[item] == row]
        # Roboflow's copies of one upload have different names, and rightly share a row.
        if won[1:] and images.names[won[0]] == images.names[won[1]] and not index.are_one_file(won):
            chosen[won] = -1
            fault = "fits several images of one name; add the folder, or a `split` column"
            report_row(row, Code.METADATA_UNMATCHED_ROW, fault)
    return chosen


def _narrow_by_split(table: Table, images: ListedImages, matches: Matches) -> None:
    """Let a `split` column choose among a row's images, as where each split has an image 1."""
    columns = [name for name in table.columns if name.lower() in ("split", "subset", "set")]
    if not (columns and matches.several):
        return
    for row, value in enumerate(table.text(columns[0])):
        if value and (fits := matches.several.get(row)):
            split = exact_meaning(value) or split_name(value)
            matches.put(row, [item for item in fits if images.splits[item] == split] or fits)


def _differ(table: Table, a: int, b: int) -> bool:
    return any(not same(v[a], v[b]) for name, v in table.columns.items() if name != table.key)
