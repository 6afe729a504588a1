"""Which images a key of the metadata table means."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from cocoshard.join.images import Images
from cocoshard.source.locate import folded
from cocoshard.source.tree import path_parts

# Roboflow renames `a.jpg` to `a_jpg.rf.<hash>.jpg`, once for each augmented copy.
_ROBOFLOW_NAME = re.compile(r"(.+)_(\w{3,4})\.rf\.[0-9a-z]+\.\w+")


class KeyIndex:
    def __init__(self, images: Images, items: Sequence[int]) -> None:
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
        fits = self._tails.get(tails[0]) or next(filter(None, map(self._wholes.get, tails)), None)
        if not fits:
            return self._renamed.get(tails[-1], ())
        return sorted(fits) if len({self._file(item) for item in fits}) == 1 else ()

    def _file(self, item: int) -> str:
        picture = self._images.pictures[item]
        return picture.path if picture else self._images.names[item]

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
        """The picture's path from one folder above its name, such as `train/1.jpg`."""
        depth = len(path_parts(self._images.names[item])) + 1
        return _tails(self._file(item))[-depth:][:1]

    @cached_property
    def _renamed(self) -> dict[str, list[int]]:
        names = ((folded(posixpath.basename(self._images.names[i])), i) for i in self._items)
        matches = ((_ROBOFLOW_NAME.fullmatch(name), item) for name, item in names)
        return _grouped(
            (form, item) for m, item in matches if m for form in (m[1], f"{m[1]}.{m[2]}")
        )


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
