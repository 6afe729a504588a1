"""Finding the one file that each record's name means, without guessing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from cocoshard.base.split_names import exact_meaning
from cocoshard.files.image_folder import ImageFolder
from cocoshard.files.tree import Entry, Tree, path_parts

_LOCAL_FILES = re.compile(r"/data/local-files/?\?d=([^&]+)")


@dataclass(frozen=True)
class NoMatch:
    """No file fits a name or, if there are `candidates`, none fits alone."""

    candidates: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImageNames:
    """The names of one COCO file."""

    names: Sequence[str]
    root: ImageFolder
    split: str


def folded(text: str) -> str:
    """A name without the differences that copying between systems brings."""
    text = unicodedata.normalize("NFC", unquote(text)).casefold().strip()
    # Spreadsheets and macOS screenshots hold no-break spaces, which people retype as plain ones.
    return text if text.isascii() else text.replace("\xa0", " ").replace("\u202f", " ")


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


def locate(tree: Tree, groups: Sequence[ImageNames]) -> list[list[Entry | NoMatch]]:
    """Each group's files. All groups go together, because a file that one names is taken."""
    found = [[_exact(tree, group.root.home, name) for name in group.names] for group in groups]
    _return_borrowed(groups, found)
    if any(type(item) is NoMatch for items in found for item in items):
        _match_by_tail(tree, groups, found)
    return found


def _exact(tree: Tree, home: str, name: str) -> Entry | NoMatch:
    files = tree.files
    return files.get(home + name) or files.get(home + "/".join(path_parts(name))) or NoMatch()


def _is_in_other_split(group: ImageNames, name: str, path: str) -> bool:
    """Whether a file lies in another split's folder, and the name does not say that it should."""
    folders = set(path.split("/")[:-1]) - set(path_parts(name))
    splits = set(map(exact_meaning, folders)) - {None}
    return bool(splits) and group.split not in splits


def _return_borrowed(groups: Sequence[ImageNames], found: list[list[Entry | NoMatch]]) -> None:
    """Splits may share a folder, but val's lost `1.jpg` is not the `train/1.jpg` of train."""
    guests = [_is_in_other_split(group, "", f"{group.root.home}x") for group in groups]
    if not any(guests):
        return
    owned = {
        item.path
        for items, guest in zip(found, guests, strict=True)
        for item in items
        if not guest and isinstance(item, Entry)
    }
    for group, items, guest in zip(groups, found, guests, strict=True):
        for position, item in enumerate(items if guest else ()):
            name = group.names[position]
            taken = isinstance(item, Entry) and item.path in owned
            if taken and isinstance(item, Entry) and _is_in_other_split(group, name, item.path):
                items[position] = NoMatch()


def _match_by_tail(
    tree: Tree, groups: Sequence[ImageNames], found: list[list[Entry | NoMatch]]
) -> None:
    taken = {item.path for items in found for item in items if isinstance(item, Entry)}
    bids: dict[str, list[tuple[tuple[int, bool], str, int, int]]] = defaultdict(list)
    for number, (group, items) in enumerate(zip(groups, found, strict=True)):
        lost = [position for position, item in enumerate(items) if isinstance(item, NoMatch)]
        if not lost:
            continue
        root = group.root
        names = [_without_query(group.names[position]) for position in lost]
        base_names = {folded(name).replace("\\", "/").rpartition("/")[2] for name in names}
        paths = [
            path
            for path in tree.files
            if path not in taken
            and path.startswith(root.scope)
            and not path.startswith(root.excluded)
            and folded(path).replace("\\", "/").rpartition("/")[2] in base_names
        ]
        as_written, loosely = TailIndex(paths), TailIndex(paths, folded)
        for position, name in zip(lost, names, strict=True):
            strict, loose = as_written.best(name), loosely.best(name)
            length, fits = loose if loose[0] > strict[0] else strict
            if 1 < len(fits) <= 64:
                fits = [p for p in fits if not _is_in_other_split(group, name, p)] or fits
                fits = [p for p in fits if p.startswith(root.home)] or fits
            if len(fits) == 1:
                merit = (length, length == strict[0])
                bids[fits[0]].append((merit, "/".join(path_parts(name)), number, position))
            else:
                items[position] = NoMatch(tuple(sorted(fits[:4])))
    for path, rivals in bids.items():
        best = max(merit for merit, *_ in rivals)
        winners = {name for merit, name, *_ in rivals if merit == best}
        for merit, _, number, position in rivals:
            if merit == best:
                found[number][position] = (
                    tree.files[path] if len(winners) == 1 else NoMatch((path,))
                )
