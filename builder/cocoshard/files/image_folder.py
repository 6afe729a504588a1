"""Working out which folder holds the images that a COCO file names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cocoshard.base.split_names import mentioned_split
from cocoshard.files.tree import Tree, path_parts

_SAMPLE = 2000
_IMAGE_WORDS = re.compile(r"image|img|jpe?g|photo|picture|frame|rgb|^data$", re.IGNORECASE)
_DERIVED_WORDS = re.compile(
    r"mask|thumb|label|seg|depth|panoptic|pixelmap|overlay|preview|visuali|annotat", re.IGNORECASE
)


@dataclass(frozen=True)
class ImageFolder:
    """Where to look for a name. Folders are empty for the top of the tree, else end in "/"."""

    # A name that exists below this folder is that file.
    home: str
    # Other names are matched by their tails below these,
    scope: tuple[str, ...]
    # except in these, which hold other files of the same names.
    excluded: tuple[str, ...] = ()
    # Whether any of the names was seen there.
    is_evident: bool = True

    @classmethod
    def at(cls, folder: str) -> "ImageFolder":
        prefix = as_prefix(folder)
        return cls(prefix, (prefix,))


def as_prefix(folder: str) -> str:
    return f"{folder.rstrip('/')}/" if folder else ""


def infer_folder(
    tree: Tree,
    names: Sequence[str],
    split: str,
    expected: Sequence[str],
    scope: tuple[str, ...],
    excluded: tuple[str, ...] = (),
) -> ImageFolder:
    """Choose by where a sample of the names exist; `expected` folders, in order, win ties."""
    sample = ["/".join(path_parts(name)) for name in names[:: len(names) // _SAMPLE + 1]]
    hits = _folders_holding(tree, sample, scope, excluded)
    preferred = [as_prefix(folder) for folder in expected]
    shared = as_prefix(posixpath.commonpath(list(hits))) if hits else ""

    def merit(folder: str) -> tuple[int, int, int, int]:
        parts = folder[len(shared) :].split("/")
        mentioned = next(filter(None, map(mentioned_split, reversed(parts))), None)
        return (
            -(folder not in preferred and any(map(_DERIVED_WORDS.search, parts))),
            0 if mentioned is None else 1 if mentioned == split else -1,
            len(preferred) - preferred.index(folder) if folder in preferred else 0,
            any(map(_IMAGE_WORDS.search, parts)),
        )

    if not hits:
        return ImageFolder(scope[0], scope, excluded, is_evident=False)
    # A stray copy of a few images in a likely place must not outrank the real folder.
    most = max(map(len, hits.values()))
    serious = [folder for folder in hits if 4 * len(hits[folder]) >= most or folder in preferred]
    home = max(serious, key=lambda folder: (merit(folder), len(hits[folder])))
    rivals = [f for f in hits if f != home and not hits[f].isdisjoint(hits[home])]
    if any(merit(f) == merit(home) and not hits[f] < hits[home] for f in rivals):
        return ImageFolder(scope[0], scope, excluded)  # No way to choose: each name must be unique.
    others = [f for f in hits if f != home and (f in rivals or merit(f)[0] < merit(home)[0])]
    return ImageFolder(home, scope, (*excluded, *(f for f in others if not home.startswith(f))))


def _folders_holding(
    tree: Tree, names: list[str], scope: tuple[str, ...], excluded: tuple[str, ...]
) -> dict[str, set[str]]:
    """For each folder, the names whose longest existing tail starts in it."""
    wanted = {posixpath.basename(name) for name in names}
    candidates = defaultdict(list)
    for path in tree.files:
        base_name = path.rpartition("/")[2]
        if base_name in wanted and path.startswith(scope) and not path.startswith(excluded):
            candidates[base_name].append(path)
    hits: dict[str, set[str]] = defaultdict(set)
    for name in names:
        parts, paths = name.split("/"), candidates[posixpath.basename(name)]
        for start in range(len(parts) if paths else 0):
            tail = "/" + "/".join(parts[start:])
            holders = [p[: len(p) + 1 - len(tail)] for p in paths if f"/{p}".endswith(tail)]
            for folder in holders:
                inside = folder.startswith(scope)
                hits[
                    folder
                    if inside
                    else next(s for s in scope if (folder + tail[1:]).startswith(s))
                ].add(name)
            if holders:
                break
    return hits
