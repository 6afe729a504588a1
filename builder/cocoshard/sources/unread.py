"""The files of a source that look like labels, split lists or masks, and that nothing has read.

Whatever the format, `report_unread` names them. Where nothing can be read at all, `explain_layout`
says what the source is instead.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from cocoshard.base.errors import CocoshardError, SourceError
from cocoshard.base.options import SplitPath
from cocoshard.base.packed import Mask, Texts, lots
from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.split_names import listed_split, mentioned_split
from cocoshard.base.text import as_unicode, counted, listed, words_of
from cocoshard.base.workers import map_ahead
from cocoshard.sources.files.image_names import as_prefix, derived_folder, is_specific
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import CONFIG_ENDINGS, Entry, Files, threads_for
from cocoshard.sources.image_files import FoundImages
from cocoshard.sources.labels import (
    ENDINGS,
    head_of,
    starts_like_labelme,
    starts_like_voc,
    stem_key,
    without_ending,
)
from cocoshard.sources.yolo_rows import looks_like_labels


class Kind(NamedTuple):
    what: str
    # What to do so that it is read. For a format that cocoshard reads, `form` says.
    remedy: str = ""
    # Its name for `--source-format`.
    form: str = ""
    ending: str = ""
    # Whether a file that starts so is one.
    fits: Callable[[bytes], object] = bool


def _has(pattern: str) -> Callable[[bytes], object]:
    return re.compile(pattern.encode(), re.MULTILINE).search


_CONVERT = "convert them to COCO, as Datumaro and FiftyOne can"
_FROM_CVAT = "export them from CVAT as COCO 1.0"
_NUMBER = r"-?[\d.]+"
_COCO_LISTS = r'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{'
_OTHER_JSON = r'"(shape_attributes|(rectangle|polygon)labels|exterior|box2d)"|"label"[^{}]*"coor'
# Of those with a file's ending, the first that fits is its kind.
_KINDS = (
    Kind("LabelMe labels", "", "labelme", ".json", starts_like_labelme),
    Kind("another tool's labels in JSON", "export them as COCO", "", ".json", _has(_OTHER_JSON)),
    Kind("COCO annotations", "", "coco", ".json", _has(_COCO_LISTS)),
    Kind("VOC labels", "", "voc", ".xml", starts_like_voc),
    Kind("CVAT's XML", _FROM_CVAT, "", ".xml", _has(r"<annotations>[^\0]*<(meta|image|track)\b")),
    Kind("YOLO labels", "", "yolo", ".txt", looks_like_labels),
    Kind(
        "DOTA labels",
        "convert them to YOLO, as Ultralytics' convert_dota_to_yolo_obb does",
        "",
        ".txt",
        _has(rf"^({_NUMBER} +){{8}}[A-Za-z]"),
    ),
    Kind("KITTI labels", _CONVERT, "", ".txt", _has(rf"^[A-Za-z]\w*( {_NUMBER}){{14}}")),
    Kind("MOT or VisDrone labels", _CONVERT, "", ".txt", _has(rf"^\d+(, ?{_NUMBER}){{5,9}},?\s*$")),
    Kind("a table of boxes", _CONVERT, "", ".csv", _has(r"(?i)\A.*\bx_?min\b.*\by_?max\b")),
)
MASKS = Kind(
    "masks",
    "export the objects as COCO, with polygons or RLE, or as VOC with SegmentationObject",
)
_LIST = Kind("a split's list", "put the images in a folder for each split, or give --split-column")
_DATA = Kind("a dataset's rows", "", "dataset")
_MASK_WORD = re.compile(r"(mask|seg|segmentation|label|annotation|gt|semantic|panoptic|trimap)s?")
_MASK_ENDINGS = ("_mask.png", "_seg.png", "_gt.png", "_label.png")
_NEVER_LABELS = r"(?i)(^|/)(readme[^/]*|licen[sc]e|requirements|classes)\.txt$"
# A list's first line is an image's path, or a stem that a number may follow.
_STARTS_LIKE_A_LIST = _has(r"(?i)\A\s*(.*\.(jpe?g|png|bmp|tiff?|webp)\b|\S+( +-?\d+)? *\r?$)")
# This many files stand for all those of one folder and ending.
_SAMPLE = 8


def may_be_labels(paths: Texts) -> Texts:
    return paths.take(np.flatnonzero(~paths.matches(_NEVER_LABELS)))


def unread_files(listing: Listing, used: Iterable[Collection[str]]) -> dict[Kind, list[str]]:
    """The paths of each kind, but for those in `used` or in an export inside the source."""
    tree, groups = listing.tree, defaultdict(list)
    # One more stands for the paths that are no file of the source.
    is_unused = np.append(tree.outside_exports(), True)
    for lot in lots(chain.from_iterable(used)):
        is_unused[tree.files.find(Texts.of(lot))] = False

    def unused(*endings: str) -> Texts:
        positions = tree.files.positions_ending(*endings)
        return tree.files.paths_at(positions[is_unused[positions]])

    for entry in tree.files.entries_of(may_be_labels(unused(*{kind.ending for kind in _KINDS}))):
        folder, name = posixpath.split(entry.path)
        # Numbered folders are taken together, since there may be thousands.
        key = re.sub(r"\d+", "0", folder), posixpath.splitext(name)[1], listed_split(name)
        if entry.size:
            groups[key].append(entry)
    samples = [entry for own in groups.values() for entry in own[:: len(own) // _SAMPLE + 1]]
    results = map_ahead(_kind_of, samples, threads_for(samples), lambda _: 1 << 16)
    kinds = dict(zip((entry.path for entry in samples), results, strict=True))
    found = defaultdict(list)
    for entries in groups.values():
        seen = Counter(filter(None, (kinds.get(entry.path) for entry in entries)))
        usual = max(seen, key=seen.__getitem__, default=None)
        for entry in entries:
            found[kinds.get(entry.path, usual)].append(entry.path)
    found[MASKS] = _masks(tree.files, is_unused[:-1])
    found[_DATA] = [p for p in unused(".parquet") if mentioned_split(p)]
    return {kind: paths for kind, paths in found.items() if kind and paths}


def _kind_of(entry: Entry) -> Kind | None:
    try:
        head = head_of(entry)[: 1 << 14].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    except CocoshardError:  # A file that nothing needs must not stop a build.
        return None
    name = posixpath.basename(entry.path).lower()
    is_list = name.endswith(".txt") and listed_split(name) and _STARTS_LIKE_A_LIST(head)
    kinds = (kind for kind in _KINDS if name.endswith(kind.ending) and kind.fits(head))
    return next(kinds, _LIST if is_list else None)


def _masks(files: Files, is_unused: Mask) -> list[str]:
    """The unused images that their folder or name calls masks, and that another's name fits."""

    def holds_masks(folder: str) -> bool:
        words = words_of(derived_folder(folder.split("/")[:-1], ()) or "")
        return any(map(_MASK_WORD.fullmatch, words))

    def images(is_chosen: Mask) -> Iterator[str]:
        paths = files.paths_at(np.flatnonzero(is_chosen))
        return (path for path in paths if path.lower().endswith(ENDINGS))

    by_folder = np.fromiter(map(holds_masks, files.folders), np.bool_)
    is_mask = by_folder[files.folder_numbers(np.arange(len(files)))]
    for ending in _MASK_ENDINGS:
        is_mask |= files.entries.paths.ending_with(ending)
    masks = list(images(is_mask & is_unused))
    stems = set(map(stem_key, images(~is_mask))) if masks else set()
    return [p for p in masks if stem_key(p) in stems or stem_key(p).rpartition("_")[0] in stems]


def _described(kind: Kind, paths: list[str]) -> str:
    more = f" and {counted(len(paths) - 1, 'more file')}" if paths[1:] else ""
    return as_unicode(f"{kind.what} ({paths[0]}{more})")


def _images_named(listing: Listing, paths: list[str]) -> int:
    """How many of the source's images some label files are for."""
    stems = Counter(stem_key(path) for path in listing.tree.files.ending(*ENDINGS))
    return (stems & Counter(stem_key(without_ending(path)) for path in paths)).total()


def _has_other_images(listing: Listing, images: FoundImages) -> bool:
    """Whether a folder has images, other than masks, none of which is a row's."""
    own = images.entries.paths.take(np.flatnonzero(images.has_file))
    folders = set(map(posixpath.dirname, listing.tree.files.ending(*ENDINGS)))
    others = folders.difference(map(posixpath.dirname, own))
    return not all(derived_folder(folder.split("/"), ()) for folder in others)


def _names(folder: SplitPath, path: str) -> bool:
    """Whether a folder of `--annotations` stands for a file. With a split, not for another's."""
    is_inside = path.startswith(as_prefix(folder.path))
    return is_inside and (not folder.split or mentioned_split(path) in (None, folder.split))


def report_unread(
    listing: Listing,
    used: Iterable[Collection[str]],
    images: FoundImages,
    report: Report,
    note: Note,
) -> None:
    """Name what was not read. Stop if it is a format that has more images, and none was chosen."""
    rows, chosen, aside = int(images.has_file.sum()), listing.options.source_format, []
    # `--annotations` leaves out what it does not name, but a YAML names no label file.
    named = [item for item in listing.annotations if not item.path.lower().endswith(CONFIG_ENDINGS)]
    if listing.annotations and not named:
        chosen = chosen or "yolo"
    elif named and all(item.path in listing.tree.files for item in named):
        return
    for kind, paths in unread_files(listing, used).items():
        paths = [path for path in paths if not named or any(_names(own, path) for own in named)]
        if kind is MASKS:  # A row's own image is no mask, whatever it is called.
            is_own = images.entries.paths.lookup.find(Texts.of(paths)) >= 0
            paths = list(compress(paths, ~is_own))
        if not paths:
            continue
        # The lists of splits that the source has anyway put no image in the wrong one.
        splits = (listed_split(posixpath.basename(path)) for path in paths)
        is_spare = kind is _LIST and set(splits) <= set(images.splits)
        is_declined = chosen and kind.form not in ("", chosen)
        if is_spare or (is_declined and not _has_other_images(listing, images)):
            aside.append(_described(kind, paths))
        elif kind.form and not chosen and (count := _images_named(listing, paths)) > rows:
            raise SourceError(
                f"{listing.location} has {_described(kind, paths)} for {counted(count, 'image')}, "
                f"and annotations in another format for {rows:,}. Choose one, such as with "
                f"--source-format {kind.form}, or join the two with `cocoshard add`."
            )
        else:
            remedy = kind.remedy or f"--source-format {kind.form} reads those instead"
            message = f"not read: {_described(kind, paths)}; {remedy}"
            report(Problem(Code.UNREAD_FILE, as_unicode(paths[0]), "", message))
    if aside:
        note(f"Not read: {listed(aside)}.")


def explain_layout(listing: Listing) -> str | None:
    """What a source that has no format of cocoshard's seems to be, and what to do about it."""
    found = unread_files(listing, ())
    if kinds := [kind for kind in found if not kind.form and kind is not _LIST]:
        return (
            f"{listing.location} has {_described(kinds[0], found[kinds[0]])}, which cocoshard "
            f"does not read. In their place, {kinds[0].remedy}."
        )
    files = listing.tree.files
    folders = {posixpath.dirname(path) for path in files.ending(*ENDINGS)}
    names = sorted(set(filter(is_specific, map(posixpath.basename, folders))))
    if names[1:] and not (found.keys() - {_LIST} or files.ending(".json")):
        return (
            f"{listing.location} has only images, in folders such as {listed(names, 3)}, as a "
            "classification dataset has. cocoshard needs boxes: export them as COCO, YOLO, VOC or "
            'LabelMe. For one label an image, use datasets.load_dataset("imagefolder").'
        )
    return None
