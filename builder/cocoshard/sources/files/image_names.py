"""What the names of folders and images say, and which folder holds a file's images.

The first part judges folders by their names: whether one holds masks or thumbnails, and whether it
contradicts the folders that a record names. The second spells an image's name as records and disks
do. `infer_folder` uses both.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple
from urllib.parse import unquote

from cocoshard.base.packed import TextSet
from cocoshard.base.split_names import exact_meaning, mentioned_split
from cocoshard.base.text import words_of
from cocoshard.sources.files.archive import Archive
from cocoshard.sources.files.tree import Entry, Tree, path_parts

IMAGE_ENDINGS = tuple(
    f".{ending}"
    for ending in "jpg jpeg jfif jpe png webp tif tiff bmp gif jp2 avif ppm pgm heic heif".split()
)
IMAGE_WORDS = re.compile(r"image|img|jpe?g|photo|picture|frame|rgb|^data$", re.IGNORECASE)
_DERIVED_PART = re.compile(
    r"mask|thumb|label|seg|depth|panoptic|pixelmap|overlay|preview|visuali|annotat", re.IGNORECASE
)
_DERIVED_WORD = re.compile(
    r"(mask|depth|depthmap|thumb|thumbnail|overlay|preview|pixelmap|visuali[sz]ation)s?|disparity"
)
_DERIVED_NAME = re.compile(
    r"(seg|segmentation|label|annotation|panoptic|semantic|gt|groundtruth|vis)s?(class|object|maps?)?"
)
_PANOPTIC_MASKS = re.compile(r"(panoptic|stuff)_(train|val|test)\d*(_pixelmaps)?")
_VISIBLE_LIGHT = frozenset("rgb visible color colour".split())
_OTHER_LIGHT = frozenset("thermal infrared ir nir lwir tir sar".split())
# Beside these, "mask" is what people wear.
_WORN = frozenset("face with without no wearing medical detection dataset".split())
_GENERIC_WORD = re.compile(
    r"(image|img|jpe?g|png|photo|picture|pic|frame|file|upload|data|dataset|set)s?"
    r"|rgb|all|raw|default|coco|media|input"
)
_LOCAL_FILES = re.compile(r"/data/local-files/?\?d=([^&]+)")
# In which Windows names the files of a zip, for Chinese, Japanese, Korean and European languages.
_CODE_PAGES = ("gbk", "cp932", "cp949", "cp950", "cp866", "cp850", "cp852", "cp1252", "cp1251")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# How many of a file's names decide its image folder.
_SAMPLE = 2000


def holds_derived(folder: str) -> bool:
    """Whether a folder plainly holds masks, depth maps or thumbnails, named like their images."""
    words = words_of(folder)
    if any(map(_DERIVED_WORD.fullmatch, words)):
        return _WORN.isdisjoint(words)
    return _names_a_task(folder) or bool(_PANOPTIC_MASKS.fullmatch(folder))


def _names_a_task(folder: str) -> bool:
    return bool(_DERIVED_NAME.fullmatch("".join(w for w in words_of(folder) if not w.isdigit())))


def derived_folder(folders: Sequence[str], named: Sequence[str]) -> str | None:
    """The first of a file's folders that `holds_derived`, and that its record does not name."""
    # `segmentation/images/` holds the images of a task.
    holds_images = any(folder.casefold() in ("images", "jpegimages") for folder in folders[-2:])
    derived = (folder for folder in folders if folder not in named and holds_derived(folder))
    return next((f for f in derived if not (holds_images and _names_a_task(f))), None)


def may_hold_derived(folder: str) -> bool:
    """Whether a folder is suspect enough to lose against another, though it may be the real one."""
    words = words_of(folder)
    is_worn = "mask" in words and not _WORN.isdisjoint(words)
    return bool(_DERIVED_PART.search(folder)) and not is_worn


def is_specific(folder: str) -> bool:
    """Whether a folder tells some images from others, as `cam2` does and `images` does not."""
    words = words_of(folder)
    plain = [word for word in words if not (_GENERIC_WORD.fullmatch(word) or exact_meaning(word))]
    return bool(plain) and not (mentioned_split(folder) and all(map(str.isdigit, plain)))


def differing_folders(named: Sequence[str], found: Sequence[str]) -> tuple[str, str] | None:
    """A folder that a record names and one that a file is in, if the two disagree."""
    for ours_light, theirs_light in permutations((_VISIBLE_LIGHT, _OTHER_LIGHT)):
        said = [f for f in named if ours_light.intersection(words_of(f))]
        seen = [f for f in found if theirs_light.intersection(words_of(f))]
        if said and seen and not any(ours_light.intersection(words_of(f)) for f in found):
            return said[-1], seen[-1]
    ours = next(filter(is_specific, reversed(named)), None)
    theirs = next(filter(is_specific, reversed(found)), None)
    if not (ours and theirs) or (IMAGE_WORDS.search(theirs) and not IMAGE_WORDS.search(ours)):
        return None
    is_in_path = ours.casefold() in map(str.casefold, found)
    is_in_record = theirs.casefold() in map(str.casefold, named)
    return None if is_in_path or is_in_record else (ours, theirs)


def are_siblings(named: Sequence[str], found: Sequence[str], ours: str, theirs: str) -> bool:
    """Whether two folders look like two of a kind, and not like one that was renamed."""
    parents = [
        folders[: folders.index(name)][-1:] for folders, name in ((named, ours), (found, theirs))
    ]
    are_alike = SequenceMatcher(None, ours.casefold(), theirs.casefold()).ratio() >= 0.7
    is_numbered_alike = re.sub(r"\d+", "0", ours) == re.sub(r"\d+", "0", theirs)
    have_one_parent = bool(parents[0]) and list(parents[0]) == list(parents[1])
    return are_alike or is_numbered_alike or have_one_parent


class PlainNames:
    """Gives images plain file names whose stems differ in all splits, and in any letter case."""

    def __init__(self) -> None:
        self._taken, self._last_numbers = TextSet(), dict[str, int]()

    def of(self, path: str) -> str:
        """The name that an export gives its next image."""
        stem, ending = posixpath.splitext(re.sub(r"[^\w.-]+", "_", posixpath.basename(path)))
        stem = stem.encode()[:150].decode(errors="ignore").lstrip(".-") or "image"
        stem = f"_{stem}" if _WINDOWS_DEVICE.match(stem) else stem
        unique = stem
        while not self._taken.add(unique.casefold()):
            self._last_numbers[stem.casefold()] = self._last_numbers.get(stem.casefold(), 1) + 1
            unique = f"{stem}-{self._last_numbers[stem.casefold()]}"
        return unique + (ending if re.fullmatch(r"\.\w{1,8}", ending) and ending != ".json" else "")


def without_ending(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name


def folded(text: str) -> str:
    """A name without the differences that copying between systems brings."""
    text = unicodedata.normalize("NFC", unquote(text)).casefold().strip()
    # Spreadsheets and macOS screenshots hold no-break spaces, which people retype as plain ones.
    return text if text.isascii() else text.replace("\xa0", " ").replace("\u202f", " ")


def folded_stem(name: str) -> str:
    return without_ending(folded(name))


def without_query(name: str) -> str:
    """The path in a signed URL, or in one of Label Studio's links to a local file."""
    if "?" not in name:
        return name
    if link := _LOCAL_FILES.search(name):
        return link[1]
    return name.partition("?")[0] if "://" in name else name


def spellings(name: str) -> dict[str, str | None]:
    """A name as it is, and as a zip or a disk shows it when it was written in a code page."""
    found: dict[str, str | None] = {name: None}
    if name.isascii():
        return found
    for page in _CODE_PAGES:
        with suppress(UnicodeError):
            data = name.encode(page)
            found.setdefault(data.decode("cp437"), page)
            found.setdefault(data.decode(errors="surrogateescape"), page)
    return found


def respelled(entry: Entry, code_page: str | None) -> Entry:
    """An archive's member under its real name, which an export then gives it."""
    if code_page and isinstance(entry.volume, Archive):
        for misreading in ("cp437", "utf-8"):
            with suppress(UnicodeError):
                return entry._replace(path=entry.path.encode(misreading).decode(code_page))
    return entry


def base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def tails_of(parts: Sequence[str]) -> list[str]:
    """The paths that end as this one does, from the whole down to its last part."""
    return ["/".join(parts[start:]) for start in range(len(parts))]


class TailIndex:
    """Paths by the longest run of final parts that they share with a name."""

    def __init__(self, paths: Iterable[str], fold: Callable[[str], str] = str) -> None:
        self._fold = fold
        self._paths: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for tail in tails_of(path_parts(fold(path))):
                self._paths[tail].append(path)

    def best(self, name: str) -> tuple[int, list[str]]:
        """The length of the longest tail that a name shares, and the paths that share it."""
        parts = path_parts(self._fold(name))[-64:]
        for start in range(len(parts)):
            if paths := self._paths.get("/".join(parts[start:])):
                return len(parts) - start, paths
        return 0, []


@dataclass(frozen=True)
class ImageFolder:
    """Where to look for a file's images. Each folder is empty for the top, or ends in "/"."""

    # A name that exists below this folder is that file.
    path: str
    # Other names are matched by their tails below these folders.
    scope: tuple[str, ...]
    # These folders are not searched, since they hold other files of the same names.
    excluded: tuple[str, ...] = ()
    # Whether any of the names was seen there.
    is_evident: bool = True
    # Folders whose own names say nothing against a file: the JSON's, or those that were given.
    # With None every folder is trusted, as it is in a search for masks.
    trusted: tuple[str, ...] | None = None
    # Whether an option or the format names the folder.
    is_given: bool = False
    # Folders that have the same names, and that little but their own names spoke against.
    rivals: tuple[str, ...] = ()

    @classmethod
    def at(cls, folder: str) -> "ImageFolder":
        prefix = as_prefix(folder)
        return cls(prefix, (prefix,))

    def untrusted_parts(self, folder: str) -> list[str]:
        """The last parts of a folder's path, from where it leaves the trusted ones."""
        parts = path_parts(folder)
        if self.trusted is None:
            return []
        shared = (posixpath.commonprefix([parts, path_parts(other)]) for other in self.trusted)
        return parts[max(map(len, shared)) :]


def as_prefix(folder: str) -> str:
    return f"{folder.rstrip('/')}/" if folder else ""


class _Merit(NamedTuple):
    """What a folder's name says for it, with the weightiest point first."""

    is_original: bool
    # It is 1 if the folder names the split, -1 if it names another, and 0 if it names none.
    split_fit: int
    preference: int
    is_for_images: bool


def infer_folder(
    tree: Tree,
    names: Sequence[str],
    split: str | None,
    expected: Sequence[str],
    scope: tuple[str, ...],
    excluded: tuple[str, ...] = (),
    fold: Callable[[str], str] | None = None,
) -> ImageFolder:
    """The folder in which a sample of the names exist. `expected` folders, in order, win ties.

    File names that `fold` makes equal count as one.
    """
    sample = ["/".join(path_parts(name)) for name in names[:: len(names) // _SAMPLE + 1]]
    hits = _folders_holding(tree, sample, scope, excluded, fold)
    preferred = [as_prefix(folder) for folder in expected]
    shared = as_prefix(posixpath.commonpath(list(hits))) if hits else ""

    def merit(folder: str) -> _Merit:
        may_be_derived, mentioned, is_for_images = _by_words(folder[len(shared) :])
        return _Merit(
            folder in preferred or not may_be_derived,
            {None: 0, split or "train": 1}.get(mentioned, -1),
            len(preferred) - preferred.index(folder) if folder in preferred else 0,
            is_for_images,
        )

    if not hits:
        return ImageFolder(scope[0], scope, excluded, is_evident=False)
    # A stray copy of a few images in a likely place must not outrank the real folder.
    most = max(map(len, hits.values()))
    serious = [folder for folder in hits if 4 * len(hits[folder]) >= most or folder in preferred]
    chosen = max(serious, key=lambda folder: (merit(folder), len(hits[folder])))
    rivals = [f for f in hits if f != chosen and not hits[f].isdisjoint(hits[chosen])]
    best = merit(chosen)
    if any(merit(f) == best and not hits[f] < hits[chosen] for f in rivals):
        return ImageFolder(scope[0], scope, excluded)  # No way to choose: each name must be unique.
    others = [f for f in hits if f in rivals or merit(f).is_original < best.is_original]
    # That a folder of masks has the same names is no surprise, nor that another split's has.
    close = [f for f in rivals if merit(f).is_original == best.is_original]
    if split is not None and best.split_fit > 0:
        close = [f for f in close if merit(f).split_fit >= 0]
    excluded = (*excluded, *(f for f in others if not chosen.startswith(f)))
    return ImageFolder(chosen, scope, excluded, rivals=tuple(sorted(close)))


@lru_cache(maxsize=1 << 14)
def _by_words(folder: str) -> tuple[bool, str | None, bool]:
    """Whether a folder may hold masks or the like, the split it names, and if it is for images."""
    parts = folder.split("/")
    mentioned = next(filter(None, map(mentioned_split, reversed(parts))), None)
    return any(map(may_hold_derived, parts)), mentioned, any(map(IMAGE_WORDS.search, parts))


def _folders_holding(
    tree: Tree,
    names: list[str],
    scope: tuple[str, ...],
    excluded: tuple[str, ...],
    fold: Callable[[str], str] | None,
) -> dict[str, set[str]]:
    """For each folder, the names whose longest existing tail starts in it."""

    def parts_of(path: str) -> list[str]:
        *folders, last = path.split("/")
        return [*folders, fold(last) if fold else last]

    tails = {"/".join(parts): tails_of(parts) for parts in map(parts_of, names)}
    holders: dict[str, list[str]] = {tail: [] for own in tails.values() for tail in own}
    near = tree.files.named({own[-1] for own in tails.values()}, fold, scope)
    for parts in (parts_of(p) for p in tree.files.paths_at(near) if not p.startswith(excluded)):
        path, start = "/".join(parts), 0
        for part in parts:
            if (own := holders.get(path[start:])) is not None:
                inside = path[:start].startswith(scope)
                own.append(path[:start] if inside else next(filter(path.startswith, scope)))
            start += len(part) + 1
    hits: dict[str, set[str]] = defaultdict(set)
    for name, own in tails.items():
        for folder in next(filter(None, map(holders.get, own)), ()):
            hits[folder].add(name)
    return hits
