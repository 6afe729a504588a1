"""Which of a source's images a label file, or a line of a list, means."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np

from cocoshard.base.packed import Indices, Mask, Texts, lots
from cocoshard.rows.arrays import indices
from cocoshard.sources.files.image_names import (
    IMAGE_WORDS,
    as_prefix,
    folded,
    may_hold_derived,
    spellings,
)
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import path_parts
from cocoshard.sources.labels import (
    ENDINGS,
    contradicts,
    files_ending,
    folder_of,
    stem_key,
    without_ending,
)

# The closeness of a pair that a format's own rules have made.
_CERTAIN = (1 << 30, 0)
# A name, and the images that fit it, which are none or several.
Misfit: TypeAlias = tuple[str, list[str]]


def _in_voc(place: str) -> str:
    """The place of a label file's image in VOC's own layout, or else its own place."""
    head, found, stem = f"/{place}".rpartition("/Annotations/")
    return f"{head}/JPEGImages/{stem}"[1:] if found and "/" not in stem else place


def _joined(folder: str, name: str) -> str:
    name = name.replace("\\", "/")
    return posixpath.normpath(name if name[:1] == "/" or not folder else f"{folder}/{name}")


@lru_cache(maxsize=1024)
def _closeness(a: str, b: str) -> tuple[int, int]:
    """How many names two folders share, and how many of them from the top."""
    ours, theirs = a.split("/"), b.split("/")
    return len(set(ours) & set(theirs)), len(posixpath.commonprefix([ours, theirs]))


class _Groups:
    """Paths by a key that several may share, without a Python object for each."""

    def __init__(self, paths: Texts, key: Callable[[str], str]) -> None:
        self._paths, self.keys = paths, Texts.of(map(key, paths))
        self._known: dict[str, list[str]] = {}

    @cached_property
    def _may_repeat(self) -> Mask:
        return self.keys.lookup.may_repeat()

    def expect(self, keys: list[str]) -> None:
        """Look up the keys that are asked for next, which is far quicker than one at a time."""
        found = self.keys.lookup.find(Texts.of(keys))
        self._known = {keys[n]: [] for n in np.flatnonzero(found < 0).tolist()}
        own = np.flatnonzero(found >= 0)
        own = own[~self._may_repeat[found[own]]]
        paths = self._paths.take(found[own])
        self._known |= {keys[n]: [path] for n, path in zip(own.tolist(), paths, strict=True)}

    def __getitem__(self, key: str) -> list[str]:
        if key not in self._known:
            own = self.keys.lookup.candidates(key)
            pairs = zip(self._paths.take(own), self.keys.take(own), strict=True) if len(own) else ()
            self._known[key] = [path for path, other in pairs if other == key]
        return self._known[key]


class Pairs(NamedTuple):
    """Label files, and the images that fit each."""

    labels: Texts
    # The paths of each one's images, with a NUL between them.
    joined_fits: Texts

    def take(self, positions: Indices) -> "Pairs":
        return Pairs(self.labels.take(positions), self.joined_fits.take(positions))

    def items(self) -> Iterator[tuple[str, list[str]]]:
        for label, fits in zip(self.labels, self.joined_fits, strict=True):
            yield label, fits.split("\0") if fits else []


class ImageIndex:
    """A source's image files, or those in the folders that `--images` names."""

    def __init__(self, listing: Listing) -> None:
        self._given = [(as_prefix(item.path), item.split) for item in listing.images]
        paths = files_ending(listing, *ENDINGS)
        if not paths and listing.unpack_image_zips():
            paths = files_ending(listing, *ENDINGS)
        folders = (paths.starting_with(folder) for folder, _ in self._given or [("", None)])
        self.paths = paths.take(np.flatnonzero(np.logical_or.reduce(list(folders))))
        # For each folder of label files, and of images: how close its closest pair is.
        self._of_labels: dict[str, tuple[int, int]] = {}
        self._of_images: dict[str, tuple[int, int]] = {}
        # The folders of label files and of images that a format's own rules have paired.
        self._partners: set[tuple[str, str]] = set()
        self._merit = cache(self._find_merit)

    @cached_property
    def _by_stem(self) -> _Groups:
        return _Groups(self.paths, stem_key)

    @cached_property
    def _by_place(self) -> _Groups:
        return _Groups(self.paths, without_ending)

    @property
    def places(self) -> Texts:
        """Each path without its ending."""
        return self._by_place.keys

    @cached_property
    def folders(self) -> list[str]:
        return [folder[:-1] for folder in self.paths.split_paths()[0].distinct()[0]]

    def given_split(self, path: str) -> str | None:
        """The split that `--images` gives to the folder of an image."""
        return next((split for folder, split in self._given if path.startswith(folder)), None)

    def has_stem(self, label: str) -> bool:
        """Whether any image has a label file's stem."""
        return bool(self._by_stem.keys.lookup.positions(stem_key(without_ending(label))))

    def have_stems(self, labels: Texts) -> Mask:
        """What `has_stem` gives for each label file."""
        stems = Texts.of(map(stem_key, map(without_ending, labels)))
        return self._by_stem.keys.lookup.find(stems) >= 0 if labels else np.zeros(0, np.bool_)

    def pair(self, labels: Texts, known: Iterable[tuple[str, str]] = ()) -> Pairs:
        """The images that each label file's own stem fits, with the closest pairs first.

        `known` has the folders of label files and of images that a format's own rules have paired.
        """
        found = Pairs(labels, Texts.of(map("\0".join, self._by_own_stems(labels))))
        # Each label file's folder and its image's are numbered, since many have the same two.
        numbers: dict[tuple[str, str] | None, int] = defaultdict(count().__next__)
        folders = ((folder_of(a), folder_of(b[0])) if b else None for a, b in found.items())
        kinds = indices(map(numbers.__getitem__, folders))
        self._partners = set(known)
        ranks = {pair: _closeness(*pair) for pair in numbers if pair}
        for pair, rank in (ranks | dict.fromkeys(self._partners, _CERTAIN)).items():
            for closest, folder in zip((self._of_labels, self._of_images), pair, strict=True):
                closest[folder] = max(closest.get(folder, rank), rank)
        keys = np.array([ranks[pair] if pair else (-1, 0) for pair in numbers]).reshape(-1, 2)
        found = found.take(np.lexsort(-keys[kinds].T[::-1]))
        fits = ("\0".join(self._not_of_others(*pair)) for pair in found.items())
        return Pairs(found.labels, Texts.of(fits))

    def named_in(self, label: str, name: str, likely: Sequence[str] = ()) -> list[str]:
        """The images that fit the name which a label file gives its own. It may be `likely`."""
        exact = _joined(near := folder_of(label), name)
        fits = [exact] if exact in likely else self.named(name, near)
        return fits if fits == [exact] else self._not_of_others(label, fits)

    def _by_own_stems(self, labels: Texts) -> Iterator[list[str]]:
        for lot in lots(map(without_ending, labels)):
            # VOC's usual place saves a search, which is slow if many frames have one name.
            usual = list(map(_in_voc, lot))
            self._by_place.expect(list({*usual, *lot}))
            found = [
                self._by_place[a] or self._by_place[b] for a, b in zip(usual, lot, strict=True)
            ]
            lost = [place for place, fits in zip(lot, found, strict=True) if not fits]
            others = iter(self.each_named(lost, list(map(folder_of, lost))))
            yield from (fits or next(others) for fits in found)

    def _not_of_others(self, label: str, fits: list[str]) -> list[str]:
        """The fits that are not another set's: a namesake there is not the image that was lost."""
        own = folder_of(label)
        return [image for image in fits if not self._is_others(own, folder_of(image))]

    def _is_others(self, own: str, folder: str) -> bool:
        if folder == own or self._of_images.get(folder, rank := _closeness(own, folder)) <= rank:
            return False
        is_far = min(own.count("/"), folder.count("/")) > rank[1]
        has_closer = self._of_labels.get(own, rank) > rank
        return (has_closer or is_far) and (own, folder) not in self._partners

    def positions_named(self, names: list[str], near: str) -> tuple[Indices, list[Misfit]]:
        """The position of the image of each name that fits just one, and the other names."""
        found = self.paths.lookup.find(Texts.of([_joined(near, name) for name in names]))
        lost = [names[n] for n in np.flatnonzero(found < 0).tolist()]
        fits = self.each_named(lost, [near] * len(lost))
        found[found < 0] = self.paths.lookup.find(
            Texts.of(f[0] if len(f) == 1 else "" for f in fits)
        )
        return found[found >= 0], [own for own in zip(lost, fits, strict=True) if len(own[1]) != 1]

    def each_named(self, names: list[str], near: list[str]) -> list[list[str]]:
        """What `named` gives for each name and folder."""
        if names:
            self._by_place.expect(list(map(without_ending, map(_joined, near, names))))
            self._by_stem.expect(list(map(stem_key, names)))
        return list(map(self.named, names, near))

    def named(self, name: str, near: str) -> list[str]:
        """The files that fit a name best, as a file in the folder `near` writes it."""
        exact = _joined(near, name)
        if exact in self._by_place[without_ending(exact)]:
            return [exact]
        *folders, base = path_parts(name) or [""]
        named, merits = "/".join(folders) or near, {}
        namesakes = (self._by_stem[stem_key(own)] for own in spellings(base))
        for path in next(filter(None, namesakes), ()):
            folder, _, own = path.rpartition("/")
            if merit := self._merit(named, near, folder):
                merits[path] = (*merit, folded(own) == folded(base), own.startswith(base))
        best = max(merits.values(), default=None)
        return [path for path, merit in merits.items() if merit == best]

    def _find_merit(self, named_folder: str, near: str, folder: str) -> tuple[int, ...] | None:
        """How well `folder` fits the folder in a name, for sorting; None if it contradicts it."""
        named, found = path_parts(folded(named_folder)), path_parts(folded(folder))
        own = [part for part in found if part not in named]
        # A folder that the user named is trusted, and only those inside it are judged.
        trusted = next((top for top, _ in self._given if f"{folder}/".startswith(top)), "")
        judged = found[len(path_parts(trusted)) :]
        if given := self.given_split(f"{folder}/"):
            judged = [given, *judged]
        if contradicts(named, judged):
            return None
        return (
            len(found) - len(own),
            len(posixpath.commonprefix([path_parts(near), path_parts(folder)])),
            not any(map(may_hold_derived, own)),
            any(map(IMAGE_WORDS.search, own)),
        )
