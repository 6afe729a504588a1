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
# Label Studio puts eight hex digits before the name of an upload.
_UPLOAD_NAME = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")
_PUNCTUATION = re.compile(r"\W+")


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
            fits = self._uploads.get(tails[-1])
        if not fits:
            return self._by_roboflow_name(tails[-1])
        return sorted(fits) if self.are_one_picture(fits) else ()

    def are_one_picture(self, items: Sequence[int]) -> bool:
        return len(set(map(self._file, items))) == 1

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
    def _uploads(self) -> dict[str, list[int]]:
        names = ((self._images.names[i].replace("\\", "/"), i) for i in self._items)
        matches = ((_UPLOAD_NAME.fullmatch(posixpath.basename(name)), i) for name, i in names)
        return _grouped((form, item) for m, item in matches if m for form in _forms([folded(m[1])]))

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
