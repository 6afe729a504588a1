"""What each COCO file is for: its task, its split, and where its images are."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cocoshard.base.errors import SourceError
from cocoshard.base.split_names import exact_meaning, mentioned_split, split_name, split_order
from cocoshard.base.text import listed
from cocoshard.files.image_folder import ImageFolder, as_prefix, infer_folder
from cocoshard.files.listing import Listing
from cocoshard.formats.coco.survey import Document
from cocoshard.schema.columns import Kind

# In the order in which the files of a split are joined.
TASKS = ("instances", "keypoints", "stuff", "labels", "panoptic", "captions", "image_info")
_TASK_PREFIX = re.compile(
    r"(instances|person_keypoints|stuff|labels|panoptic|captions|image_info)_(.+)"
)
_ANNOTATION_FOLDER = re.compile(
    r"(.*[-_])?(annotations?|annots?|anns?|labels?|jsons?)([-_].*)?", re.I
)


@dataclass(frozen=True, eq=False)
class AnnotationFile:
    document: Document
    task: str
    split: str

    @property
    def path(self) -> str:
        return self.document.text.name


def assign_files(
    found: Sequence[tuple[Document, str | None]], chosen: bool
) -> list[AnnotationFile]:
    """`chosen` says that the user named the files, so two for one task are no mistake."""
    splits = _splits([document.text.name for document, _ in found])
    annotation_files = [
        AnnotationFile(document, _task(document), given or split)
        for (document, given), split in zip(found, splits, strict=True)
    ]
    annotation_files.sort(key=lambda file: (split_order(file.split), TASKS.index(file.task)))
    rivals = defaultdict(list)
    for file in annotation_files:
        rivals[file.split, file.task].append(file.path)
    for (split, task), paths in rivals.items():
        if len(paths) > 1 and not chosen:
            paths.sort(key=lambda path: mentioned_split(path) != "train")
            raise SourceError(
                f"Found {len(paths)} {task} files for the {split} split: {listed(paths)}. Choose "
                f"with --annotations {paths[0]}, or give each a split: "
                f"--annotations train={paths[0]} --annotations test={paths[1]}."
            )
    return annotation_files


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _subset(path: str) -> str:
    match = _TASK_PREFIX.fullmatch(_stem(path))
    return match[2] if match else _stem(path)


def _is_in_annotation_folder(path: str) -> bool:
    return bool(_ANNOTATION_FOLDER.fullmatch(posixpath.basename(posixpath.dirname(path))))


def _base(path: str) -> str:
    """The folder that a file's images are in or under."""
    folder = posixpath.dirname(path)
    return posixpath.dirname(folder) if _is_in_annotation_folder(path) else folder


def _task(document: Document) -> str:
    match = _TASK_PREFIX.fullmatch(_stem(document.text.name))
    named = match[1].removeprefix("person_") if match else None
    if not len(document.kinds):
        return named or "image_info"
    kind = Kind(int(np.bincount(document.kinds).argmax()))
    if kind is not Kind.OBJECT:
        return "captions" if kind is Kind.CAPTION else "panoptic"
    if named in ("instances", "keypoints", "stuff", "labels"):
        return named
    return "keypoints" if document.has_keypoints else "instances"


def _splits(paths: list[str]) -> list[str]:
    bases = {_base(path) for path in paths}
    namesakes = Counter(map(posixpath.basename, paths))

    def own_name(path: str) -> str | None:
        """A subset or a folder that is not one of the usual splits."""
        if _is_in_annotation_folder(path) and _subset(path) not in (_stem(path), "default"):
            return split_name(_subset(path))
        if len(bases) > 1 and namesakes[posixpath.basename(path)] > 1 and _base(path):
            return split_name(posixpath.basename(_base(path)))
        return None

    def folder_meaning(path: str) -> str | None:
        return next(filter(None, map(exact_meaning, path.split("/")[-2::-1])), None)

    def standard_name(path: str) -> str | None:
        by_folder = folder_meaning(path)
        # A name that the folders of several splits share, like `crash_test.json`, names none.
        twins = (p for p in paths if posixpath.basename(p) == posixpath.basename(path))
        if by_folder and any(folder_meaning(p) not in (None, by_folder) for p in twins):
            return by_folder
        by_words = mentioned_split(posixpath.basename(_base(path))) if len(bases) > 1 else None
        return mentioned_split(_stem(path)) or by_folder or by_words

    standard = [standard_name(path) for path in paths]
    names = [name or own_name(path) for name, path in zip(standard, paths, strict=True)]
    if not any(standard) and len(set(names)) == 1:
        return ["train"] * len(paths)
    return [name or "train" for name in names]


def image_folder(
    listing: Listing, file: AnnotationFile, files: Sequence[AnnotationFile]
) -> ImageFolder:
    tree, names = listing.tree, file.document.image_names
    masks = tuple(f"{_own_folder(other)}/" for other in files if other.document.mask_names)
    if given := _given_folders(listing, file.split):
        return infer_folder(tree, names, file.split, given, tuple(map(as_prefix, given)))
    folder, base, subset = posixpath.dirname(file.path), _base(file.path), _subset(file.path)
    join = posixpath.join
    expected = [join(base, subset), join(base, "images", subset), join(folder, "data")]
    expected += [join(folder, "images"), join(base, "images"), folder, base]
    # Look further up only if nothing is nearby: `annotations/train/x.json`, `images/train/`.
    scope = base
    while True:
        root = infer_folder(tree, names, file.split, expected, (as_prefix(scope),), masks)
        if root.is_evident or not scope:
            return root
        scope = posixpath.dirname(scope)


def mask_folder(listing: Listing, file: AnnotationFile, image_files: ImageFolder) -> ImageFolder:
    names = list(file.document.mask_names.values())
    own = _own_folder(file)
    if listing.tree.has_folder(own):
        return ImageFolder.at(own)
    # A PNG image may have its mask's name.
    clash = not set(names).isdisjoint(file.document.image_names)
    excluded = (image_files.home,) if clash and image_files.home else ()
    return infer_folder(listing.tree, names, file.split, [], ("",), excluded)


def _own_folder(file: AnnotationFile) -> str:
    return posixpath.splitext(file.path)[0]


def _given_folders(listing: Listing, split: str) -> list[str]:
    own = [item.path for item in listing.images if item.split == split]
    return own or [item.path for item in listing.images if item.split is None]
