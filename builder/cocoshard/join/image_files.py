"""The images of all the files of a source, once each, with their images found."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress

from cocoshard.base import limits
from cocoshard.base.errors import SourceError
from cocoshard.base.problems import Code, Note, Problem, Report, ignore_note
from cocoshard.base.text import counted, flag, human_size, listed, shown
from cocoshard.files.archive import Archive
from cocoshard.files.cache import TAR_SUFFIXES
from cocoshard.files.image_folder import ImageFolder, infer_folder
from cocoshard.files.image_lookup import ImageNames, NoMatch, folded, locate
from cocoshard.files.listing import Listing
from cocoshard.files.tree import Entry, Folder, Tree, path_parts
from cocoshard.formats.coco.layout import AnnotationFile, image_folder, mask_folder
from cocoshard.formats.coco.survey import same_id_error
from cocoshard.schema.arrays import Indices, indices
from cocoshard.schema.fields import parse_record
from cocoshard.schema.images import url_tail

_PACKED = (".zip", ".7z", ".rar", *TAR_SUFFIXES)
_SEPARATE_EXPORTS = (
    "If they are separate exports, join them with `cocoshard add`, or give each a split."
)


@dataclass
class Images:
    """Parallel lists with an item for each image; the ids are text."""

    ids: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    # The first file that lists the image.
    files: list[AnnotationFile] = field(default_factory=list)
    image_files: list[Entry | None] = field(default_factory=list)
    masks: list[Entry | None] = field(default_factory=list)
    # What some were called before Roboflow renamed them, by the names that they have.
    original_names: dict[str, str] = field(default_factory=dict)
    # For each file, by its path: the item of each of its image records, and its images' folder.
    items: dict[str, Indices] = field(default_factory=dict)
    folders: dict[str, ImageFolder] = field(default_factory=dict)

    def problem(self, item: int, code: Code, message: str) -> Problem:
        file, image_id = self.files[item], self.ids[item]
        return Problem(code, file.path, image_id, message, file.split, image_id)


def find_images(
    listing: Listing, files: Sequence[AnnotationFile], report: Report, note: Note
) -> Images:
    images, known = Images(), defaultdict[str, dict[str, int]](dict)
    # The images that each file is the first to list.
    firsts: dict[AnnotationFile, range] = {}
    for file in files:
        start = len(images.ids)
        _add_file(images, file, known[file.split])
        if len(images.ids) > start:
            firsts[file] = range(start, len(images.ids))
    found = _find_files(listing, files, images, firsts, note)
    _try_urls(listing, images, found)
    images.image_files = [
        result if type(result) is Entry and 0 < result.size <= limits.IMAGE_BYTES else None
        for result in found
    ]
    hint = _hint(listing.tree) if None in images.image_files else ""
    for item in (item for item, entry in enumerate(images.image_files) if entry is None):
        _refuse(listing.tree, images, item, found[item], hint, report)
    images.masks = [None] * len(found)
    for file in files:
        _require_same_files(listing, files, images, file, report)
        if file.document.mask_names:
            _add_masks(listing, files, images, file, report)
    _report_repeated_names(images, report)
    return images


def _find_files(
    listing: Listing,
    files: Sequence[AnnotationFile],
    images: Images,
    firsts: Mapping[AnnotationFile, range],
    note: Note,
) -> list[Entry | NoMatch]:
    def search(moved: Iterable[AnnotationFile]) -> tuple[list[list[Entry | NoMatch]], list[str]]:
        images.folders |= {file.path: image_folder(listing, file, files) for file in moved}
        groups = [
            _names(f, images.names[r.start : r.stop], images.folders[f.path])
            for f, r in firsts.items()
        ]
        notes: list[str] = []
        return locate(listing.tree, groups, notes.append), notes

    found, notes = search(firsts)
    bare = [f for f, own in zip(firsts, found, strict=True) if Entry not in map(type, own)]
    if bare and listing.unpack_image_zips():
        again, notes = search(bare)
        for number, file in enumerate(firsts):
            if file in bare:
                found[number] = again[number]
                volume = next((item.volume for item in again[number] if type(item) is Entry), None)
                if isinstance(volume, Archive):
                    notes.append(f"The images of {file.path} were read from inside {volume.name}.")
    for text in notes:
        note(text)
    return list(chain.from_iterable(found))


def _names(file: AnnotationFile, names: Sequence[str], root: ImageFolder) -> ImageNames:
    return ImageNames(names, root, file.named_split, file.path, file.task, file.base)


def _add_file(images: Images, file: AnnotationFile, known: dict[str, int]) -> None:
    document = file.document
    images.original_names |= document.original_names
    if not known and len(set(document.image_ids)) == len(document.image_ids):
        items = range(len(images.ids), len(images.ids) + len(document.image_ids))
        known.update(zip(document.image_ids, items, strict=True))
        images.ids += document.image_ids
        images.names += document.image_names
    else:
        for image_id, name in zip(document.image_ids, document.image_names, strict=True):
            item = known.setdefault(image_id, len(images.ids))
            if item == len(images.ids):
                images.ids.append(image_id)
                images.names.append(name)
            elif name != images.names[item] and not _may_be_one(name, images.names[item]):
                where = f"{images.files[item].path} and {file.path}"
                error = same_id_error(where, image_id, images.names[item], name)
                raise SourceError(f"{error} {_SEPARATE_EXPORTS}")
    images.splits += [file.split] * (len(images.ids) - len(images.splits))
    images.files += [file] * (len(images.ids) - len(images.files))
    images.items[file.path] = indices(map(known.__getitem__, document.image_ids))


def _may_be_one(a: str, b: str) -> bool:
    """Whether one name is the other with more folders in front, or another ending."""
    ends = (path_parts(folded(name.rsplit(".", 1)[0]))[::-1] for name in (a, b))
    return all(x == y for x, y in zip(*ends, strict=False))


def _require_same_files(
    listing: Listing,
    files: Sequence[AnnotationFile],
    images: Images,
    file: AnnotationFile,
    report: Report,
) -> None:
    """One id and name in two files are one image only if they lead to the same bytes."""
    pairs = zip(images.items[file.path].tolist(), file.document.image_names, strict=True)
    shared = {
        item: name
        for item, name in pairs
        if (first := images.files[item]) is not file
        and images.image_files[item]
        and (first.task == file.task or first.base != file.base or name != images.names[item])
    }
    if not shared:
        return
    root = images.folders.get(file.path) or image_folder(listing, file, files)
    (found,) = locate(listing.tree, [_names(file, list(shared.values()), root)], ignore_note)
    borrowed = []
    for item, ours in zip(shared, found, strict=True):
        first, theirs = images.files[item], images.image_files[item]
        assert theirs is not None
        if type(ours) is Entry and ours.path != theirs.path:
            if ours.size != theirs.size or ours.read() != theirs.read():
                raise SourceError(
                    f"{first.path} and {file.path} both list an image {shown(images.ids[item])} of "
                    f"the {file.split} split, but mean different files: {theirs.path} and "
                    f"{ours.path}. {_SEPARATE_EXPORTS}"
                )
        elif first.task == file.task and not (root.is_given or file.base.startswith(first.base)):
            borrowed += [theirs.path] * theirs.path.startswith(first.base)
    if borrowed:
        message = (
            "it has no images of its own, so its annotations were put on "
            f"{counted(len(borrowed), 'image')} of "
            f"another export, such as {shown(borrowed[0])}; if they are the same, name their "
            "folder with --images"
        )
        report(Problem(Code.CONFLICTING_ANNOTATION, file.path, "", message, file.split))


def _try_urls(listing: Listing, images: Images, found: list[Entry | NoMatch]) -> None:
    """Older LVIS names its images as COCO 2014 did, and only `coco_url` has today's name."""
    is_lost = [type(result) is NoMatch and not result.candidates for result in found]
    for file in dict.fromkeys(compress(images.files, is_lost)):
        items = images.items[file.path].tolist()
        lost = [n for n, item in enumerate(items) if is_lost[item] and images.files[item] is file]
        texts = file.document.images.take(indices(lost)).read()
        urls = (parse_record(text, file.path).get("coco_url") for text in texts)
        names = {
            items[n]: url_tail(url)
            for n, url in zip(lost, urls, strict=True)
            if url and type(url) is str
        }
        if not names:
            continue
        near, tails = images.folders[file.path], list(names.values())
        root = infer_folder(listing.tree, tails, file.split, [], near.scope, near.excluded)
        if root.is_evident:
            taken = {result.path for result in found if type(result) is Entry}
            group = ImageNames(tails, replace(root, trusted=near.trusted), None)
            (results,) = locate(listing.tree, [group], ignore_note)
            for item, result in zip(names, results, strict=True):
                if type(result) is Entry and result.path not in taken:
                    found[item] = result


def _refuse(
    tree: Tree, images: Images, item: int, result: Entry | NoMatch, hint: str, report: Report
) -> None:
    about = f"image {images.ids[item]} ({shown(images.names[item])}) is left out"
    if isinstance(result, Entry):
        _require_within_limit(result)
        report(images.problem(item, Code.UNREADABLE_IMAGE, f"{about}: its file is empty"))
    elif result.candidates:
        message = (
            f"{about}: the name does not single out a file ({listed(result.candidates, 3)}); "
            "choose the folder with --images"
        )
        report(images.problem(item, Code.AMBIGUOUS_IMAGE, message))
    else:
        home = images.folders[images.files[item].path].home
        cause = tree.why_unreadable(home + images.names[item]) or result.objection
        cause = cause or f"no such file in {home or 'the source'}{hint}"
        report(images.problem(item, Code.MISSING_IMAGE, f"{about}: {cause}"))


def _hint(tree: Tree) -> str:
    """Where else the images that were not found may be."""
    if folder := next((path for path in tree.unreadable if not posixpath.splitext(path)[1]), None):
        return f"; {tree.why_unreadable(folder)}"
    packed = next((e for p, e in tree.files.items() if p.lower().endswith(_PACKED)), None)
    if packed is None:
        return ""
    is_readable = isinstance(packed.volume, Folder) and not packed.path.endswith((".7z", ".rar"))
    remedy = f"use {flag('--images', packed.path)}" if is_readable else "unpack that"
    return f"; if it is inside {packed.path}, {remedy}"


def _require_within_limit(entry: Entry) -> None:
    if entry.size > limits.IMAGE_BYTES:
        raise SourceError(
            f"{entry.location} holds {human_size(entry.size)}, past the limit of "
            f"{limits.IMAGE_BYTES >> 30} GiB for one image. Tile it, or take it out of the source."
        )


def _add_masks(
    listing: Listing,
    files: Sequence[AnnotationFile],
    images: Images,
    file: AnnotationFile,
    report: Report,
) -> None:
    items = images.items[file.path]
    names = {
        int(items[owner]): name for owner, name in file.document.mask_names.items() if owner >= 0
    }
    if not names:
        return
    root = mask_folder(listing, file, files, images.folders[images.files[next(iter(names))].path])
    (found,) = locate(listing.tree, [ImageNames(list(names.values()), root, None)], ignore_note)
    for (item, name), result in zip(names.items(), found, strict=True):
        # A mask is a PNG, so a file of its stem with another ending is something else.
        is_mask = isinstance(result, Entry) and folded(result.path[-4:]) in (
            folded(name[-4:]),
            ".png",
        )
        if (
            isinstance(result, Entry)
            and is_mask
            and result.size
            and result is not images.image_files[item]
        ):
            _require_within_limit(result)
            images.masks[item] = images.masks[item] or result
        elif images.image_files[item]:
            image_id = images.ids[item]
            message = f"the mask {shown(name)} of image {image_id} was not found; the row has none"
            report(Problem(Code.MISSING_MASK, file.path, image_id, message, file.split, image_id))


def _report_repeated_names(images: Images, report: Report) -> None:
    """Only for one file in one split: `a/1.jpg` and `b/1.jpg` may both be called `1.jpg`."""
    if len(set(images.names)) == len(images.names):
        return
    first: dict[object, int] = {}
    for item, (file, name) in enumerate(zip(images.files, images.names, strict=True)):
        entry = images.image_files[item]
        if (
            other := first.setdefault((file.split, name, entry and entry.path), item)
        ) != item and name:
            message = f"images {images.ids[other]} and {images.ids[item]} both name {shown(name)}"
            report(images.problem(item, Code.REPEATED_FILE_NAME, message))
