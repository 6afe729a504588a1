"""Finding the one file that each record's name means, on evidence that nothing contradicts.

A name is looked for as it is in its file's image folder, then by the longest tail of its path,
and then in another code page or with another ending. Each find must pass `_Search.objection`, and
must not be an image of another split or export.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from cocoshard.base.problems import Note
from cocoshard.base.split_names import folder_split, is_part_of
from cocoshard.base.text import counted, flag, shown
from cocoshard.files.archive import Archive
from cocoshard.files.folder_names import (
    IMAGE_ENDINGS,
    are_siblings,
    derived_folder,
    differing_folders,
    holds_derived,
    without_ending,
)
from cocoshard.files.image_folder import ImageFolder, as_prefix
from cocoshard.files.tree import Entry, Tree, path_parts

_LOCAL_FILES = re.compile(r"/data/local-files/?\?d=([^&]+)")
_ABSOLUTE = re.compile(r"[/\\~]|\.\.|\w+:")
# In which Windows names the files of a zip, for Chinese, Japanese, Korean and European languages.
_CODE_PAGES = ("gbk", "cp932", "cp949", "cp950", "cp866", "cp850", "cp852", "cp1252", "cp1251")
_MOST_FITS = 64


@dataclass(frozen=True)
class NoMatch:
    """No file fits a name or, if there are `candidates`, none fits alone."""

    candidates: tuple[str, ...] = ()
    # Why a file that has the name is not the one.
    objection: str | None = None


@dataclass(frozen=True)
class ImageNames:
    """The names of one annotation file."""

    names: Sequence[str]
    root: ImageFolder
    # None unless something names it.
    split: str | None
    file: str = ""
    task: str = ""
    # The folder of the export that the file is part of: empty, or ending in "/".
    base: str = ""


def folded(text: str) -> str:
    """A name without the differences that copying between systems brings."""
    text = unicodedata.normalize("NFC", unquote(text)).casefold().strip()
    # Spreadsheets and macOS screenshots hold no-break spaces, which people retype as plain ones.
    return text if text.isascii() else text.replace("\xa0", " ").replace("\u202f", " ")


def folded_stem(name: str) -> str:
    return without_ending(folded(name))


def _without_query(name: str) -> str:
    """The path in a signed URL, or in one of Label Studio's links to a local file."""
    if "?" not in name:
        return name
    if link := _LOCAL_FILES.search(name):
        return link[1]
    return name.partition("?")[0] if "://" in name else name


class TailIndex:
    """Paths by the longest run of final parts that they share with a name."""

    def __init__(self, paths: Iterable[str], fold: Callable[[str], str] = str) -> None:
        self._fold = fold
        self._paths: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            parts = path_parts(fold(path))
            for start in range(len(parts)):
                self._paths["/".join(parts[start:])].append(path)

    def best(self, name: str) -> tuple[int, list[str]]:
        parts = path_parts(self._fold(name))[-64:]
        for start in range(len(parts)):
            if paths := self._paths.get("/".join(parts[start:])):
                return len(parts) - start, paths
        return 0, []


def locate(tree: Tree, groups: Sequence[ImageNames], note: Note) -> list[list[Entry | NoMatch]]:
    """Each group's files. All groups go together, because a file that one names is taken."""
    company = _Company(
        defaultdict(set), any(g.base and g.root.home.startswith(g.base) for g in groups)
    )
    for group in groups:
        company.splits_by_home[group.root.home].add(group.split)
    searches = [_Search(tree, group, company) for group in groups]
    _return_borrowed(searches)
    if any(search.lost() for search in searches):
        for fold in (folded, folded_stem):
            _match_by_tail(tree, searches, fold)
        _return_borrowed(searches)
    for search in searches:
        search.tell(note)
    return [search.found for search in searches]


class _Company(NamedTuple):
    """What the annotation files of a source show together."""

    splits_by_home: dict[str, set[str | None]]
    # Whether some keep their images in a folder of their own, so that the others should too.
    keeps_own: bool


class _Search:
    """One group's finds, which start as the names that exist as they are."""

    def __init__(self, tree: Tree, group: ImageNames, company: _Company) -> None:
        self.group, self._company = group, company
        self.has_borrowed = self._is_at_home = False
        # The positions of the names that were found with another ending, or in another code page.
        self.converted: list[int] = []
        self._objection, self._renamed = cache(self._find_objection), dict[str, tuple[str, str]]()
        files, home, nothing = tree.files, group.root.home, NoMatch()
        self.found: list[Entry | NoMatch] = [
            files.get(home + name) or files.get(home + "/".join(path_parts(name))) or nothing
            for name in group.names
        ]
        # Such a name has all its folders, so only those above them can speak against it.
        if self._objection("", home, False):
            for position, entry in list(self.entries()):
                self.found[position] = self.refusal(entry.path, self._objection("", home, False))
        self._is_at_home = bool(home) and Entry in map(type, self.found)

    def entries(self) -> Iterator[tuple[int, Entry]]:
        return ((position, item) for position, item in enumerate(self.found) if type(item) is Entry)

    def lost(self) -> list[int]:
        found = enumerate(self.found)
        return [n for n, item in found if type(item) is NoMatch and not item.candidates]

    def refusal(self, path: str, objection: str | None) -> NoMatch:
        folder, split = posixpath.dirname(path) or ".", self.group.split
        remedy = flag("--images", f"{split}={folder}" if split else folder)
        return NoMatch(
            (), f"{shown(path)} has its name, but {objection}; if it is the one, use {remedy}"
        )

    def objection(self, name: str, path: str) -> str | None:
        named = "/".join(path_parts(unquote(name))[:-1])
        return self._objection(
            named, as_prefix(posixpath.dirname(path)), bool(_ABSOLUTE.match(name))
        )

    def _find_objection(self, named_folder: str, folder: str, is_absolute: bool) -> str | None:
        group = self.group
        named, found = path_parts(named_folder), group.root.untrusted_parts(folder)
        while named and found and folded(named[-1]) == folded(found[-1]):
            named, found = named[:-1], found[:-1]
        if derived := derived_folder(found, named):
            return f"lies in {shown(derived)}, which seems to hold masks, depth or thumbnails"
        # Such a folder is trusted for holding the JSON, and may hold masks as well as images.
        parent = posixpath.basename(folder.rstrip("/"))
        if named and not found and holds_derived(parent) and parent not in named_folder:
            self._renamed[folder] = named[-1], parent
        said, seen = folder_split(named), folder_split(found)
        if said and seen not in (None, said, group.split):
            return f"lies among the {seen} images, and the record says {said}"
        if self.other_split(found) and not self._may_share(folder, seen):
            return f"lies among the {seen} images"
        if differing := differing_folders(named, found):
            if not is_absolute or are_siblings(named, path_parts(folder), *differing):
                return f"lies in {shown(differing[1])}, and the record says {shown(differing[0])}"
            self._renamed[folder] = differing
        own = [] if folder.startswith(group.base) or group.root.is_given else path_parts(group.base)
        differing = differing_folders(own, found)
        if differing and (self._company.keeps_own or are_siblings(own, found, *differing)):
            return f"lies in {shown(differing[1])}, and its annotations in {shown(differing[0])}"
        return None

    def _may_share(self, folder: str, folders_split: str | None) -> bool:
        """Splits that were cut from one set share its folder: `train/`, or COCO's `val2017/`."""
        if self._is_at_home:  # Then a folder with any of the same names was excluded as a rival.
            return True
        users = self._company.splits_by_home.get(folder, set())
        return folders_split in ("train", *users) or (
            folders_split == "validation" and len(users) > 1
        )

    def other_split(self, folders: Sequence[str]) -> str | None:
        """The split that some folders are named for, unless this group's is part of it."""
        split = self.group.split
        if split is None or any(is_part_of(split, folder) for folder in folders):
            return None
        return folder_split(folders)

    def guests(self) -> Iterator[tuple[int, Entry]]:
        """The finds in another split's folder, which their names do not lead to."""

        @cache
        def is_others(folder: str) -> bool:
            return bool(self.other_split(self.group.root.untrusted_parts(folder)))

        for position, entry in self.entries():
            if is_others(entry.path.rpartition("/")[0]):
                named = folder_split(path_parts(self.group.names[position])[:-1])
                if named != folder_split(path_parts(entry.path)[:-1]):
                    yield position, entry

    def tell(self, note: Note) -> None:
        group, used = self.group, {e.path.rpartition("/")[0] for _, e in self.entries()}
        home, choose = group.root.home or "./", "--images chooses the folder."
        homes = self._company.splits_by_home
        rival = next((folder for folder in group.root.rivals if folder not in homes), None)
        if used and rival is not None:
            note(
                f"The images of {group.file} were taken from {home}, and "
                f"{rival or './'} has files of the same names. {choose}"
            )
        for folder, (named, _) in self._renamed.items():
            if folder.rstrip("/") in used:
                note(
                    f"{group.file} names the folder {shown(named)}; its images were found in "
                    f"{folder}."
                )
        guests = [entry.path for _, entry in self.guests()]
        is_evident = (
            folder_split(path_parts(home)) in homes[group.root.home] and not self.has_borrowed
        )
        if guests and not (is_evident and all(p.startswith(group.root.home) for p in guests)):
            note(
                f"{group.file} takes {counted(len(guests), 'image')} from another split's "
                f"folder, such as {shown(guests[0])}. {choose}"
            )
        converted = [(n, e) for n in self.converted if isinstance(e := self.found[n], Entry)]
        if converted:
            note(
                f"{group.file}: {counted(len(converted), 'image')} had another ending or code page "
                f"than the record says, such as {shown(converted[0][1].path)} for "
                f"{shown(group.names[converted[0][0]])}."
            )


def _return_borrowed(searches: Sequence[_Search]) -> None:
    """Splits may share a folder, but val's lost `1.jpg` is not the `train/1.jpg` of train."""
    bases = {search.group.base for search in searches}
    strays = {search: dict(search.guests()) for search in searches}
    for search in searches if len(bases) > 1 else ():
        group = search.group
        for position, entry in () if group.root.is_given else search.entries():
            if not entry.path.startswith(group.base) and _foreign_base(entry.path, group, bases):
                strays[search][position] = entry
    if not any(strays.values()):
        return
    owners = {e.path: s.group for s in searches for n, e in s.entries() if n not in strays[s]}
    for search, entries in strays.items():
        group, lenders = search.group, {}
        for position, entry in entries.items():
            owner = owners.get(entry.path)
            if owner and (owner.split != group.split or owner.task == group.task):
                search.found[position] = search.refusal(entry.path, f"is an image of {owner.file}")
                search.has_borrowed = True
                if not group.base.startswith(owner.base):
                    lenders[owner.base] = owner.file
        # Another export that uses the same names has its own images under all of them.
        for base, file in lenders.items():
            for position, entry in list(search.entries()):
                if entry.path.startswith(base):
                    search.found[position] = search.refusal(entry.path, f"lies with {file}")


def _foreign_base(path: str, group: ImageNames, bases: Collection[str]) -> bool:
    while path := path.rpartition("/")[0]:
        if f"{path}/" in bases and not group.base.startswith(f"{path}/"):
            return True
    return False


class _Bid(NamedTuple):
    merit: tuple[int, bool]
    name: str
    search: _Search
    position: int
    # The code page in which the file's name is the record's.
    code_page: str | None


def _match_by_tail(tree: Tree, searches: Sequence[_Search], fold: Callable[[str], str]) -> None:
    if not (waiting := [search for search in searches if search.lost()]):
        return
    taken = {entry.path for search in searches for _, entry in search.entries()}
    free = defaultdict(list)
    for path in tree.files.keys() - taken:
        if fold is folded or (path.lower().endswith(IMAGE_ENDINGS)):
            free[_base_name(fold(path))].append(path)
    companions = _companions(tree, taken) if fold is folded_stem else set()
    bids: dict[str, list[_Bid]] = defaultdict(list)
    for search in waiting:
        for path, bid in _bids(search, free, fold, companions):
            bids[path].append(bid)
    for path, rivals in bids.items():
        best = max(bid.merit for bid in rivals)
        winners = [bid for bid in rivals if bid.merit == best]
        is_clear = len({bid.name for bid in winners}) == 1
        for _, _, search, position, code_page in winners:
            found = _respelled(tree.files[path], code_page)
            search.found[position] = found if is_clear else NoMatch((path,))
            if fold is folded_stem or code_page:
                search.converted.append(position)


def _bids(
    search: _Search,
    free: Mapping[str, list[str]],
    fold: Callable[[str], str],
    companions: Collection[tuple[str, str]],
) -> Iterator[tuple[str, _Bid]]:
    group, root = search.group, search.group.root
    names = {position: _without_query(group.names[position]) for position in search.lost()}
    spellings = {position: _spellings(name) for position, name in names.items()}
    base_names = {_base_name(fold(text)) for texts in spellings.values() for text in texts}
    paths = sorted(
        path
        for base_name in base_names
        for path in free.get(base_name, ())
        if path.startswith(root.scope)
        and not path.startswith(root.excluded)
        and _kind(path) not in companions
    )
    if not paths:
        return
    as_written, loosely = TailIndex(paths), TailIndex(paths, fold)
    placed = (group.names[position] for position, _ in search.entries())
    namesakes = TailIndex((n for n in placed if _base_name(fold(n)) in base_names), fold)
    for position, name in names.items():
        fitting = ((loosely.best(text), page) for text, page in spellings[position].items())
        strict, (loose, code_page) = as_written.best(name), max(fitting, key=lambda fit: fit[0][0])
        length, fits = loose if loose[0] > strict[0] else strict
        if 0 < len(fits) <= _MOST_FITS:
            sound = [path for path in fits if code_page or not search.objection(name, path)]
            if not sound:
                search.found[position] = search.refusal(fits[0], search.objection(name, fits[0]))
                continue
            fits = [p for p in sound if not search.other_split(path_parts(p)[:-1])] or sound
            fits = [p for p in fits if p.startswith(root.home)] or fits
        parts = path_parts(name)
        if len(fits) > 1:
            search.found[position] = NoMatch(tuple(fits[:4]))
        elif fits and len(parts) > length and namesakes.best(name)[0] >= length:
            objection = "lacks the folders that tell the record from another of that name"
            search.found[position] = search.refusal(fits[0], objection)
        elif fits:
            merit = (length, length == strict[0])
            yield fits[0], _Bid(merit, "/".join(parts), search, position, code_page)


def _base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _kind(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), posixpath.splitext(path)[1].lower()


def _companions(tree: Tree, taken: Collection[str]) -> set[tuple[str, str]]:
    """Each folder and ending with which images have a second file, as `a.png` may mask `a.jpg`."""
    stems = set(map(without_ending, taken))
    return {
        _kind(path) for path in tree.files if path not in taken and without_ending(path) in stems
    }


def _spellings(name: str) -> dict[str, str | None]:
    """A name as it is, and as a zip or a disk shows it when it was written in a code page."""
    spellings: dict[str, str | None] = {name: None}
    for page in () if name.isascii() else _CODE_PAGES:
        with suppress(UnicodeError):
            data = name.encode(page)
            spellings.setdefault(data.decode("cp437"), page)
            spellings.setdefault(data.decode(errors="surrogateescape"), page)
    return spellings


def _respelled(entry: Entry, code_page: str | None) -> Entry:
    """An archive's member under its real name, which an export then gives it."""
    for misreading in ("cp437", "utf-8") if code_page and isinstance(entry.volume, Archive) else ():
        with suppress(UnicodeError):
            return entry._replace(path=entry.path.encode(misreading).decode(str(code_page)))
    return entry
