"""The images of all the files of a source, once each, with their images found."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cocoshard.base import limits
from cocoshard.base.errors import SourceError
from cocoshard.base.problems import Code, Problem, Report
from cocoshard.base.text import human_size, listed, shown
from cocoshard.files.image_folder import ImageFolder, infer_folder
from cocoshard.files.image_lookup import ImageNames, NoMatch, folded, locate
from cocoshard.files.listing import Listing
from cocoshard.files.tree import Entry, path_parts
from cocoshard.formats.coco.layout import AnnotationFile, image_folder, mask_folder
from cocoshard.formats.coco.survey import same_id_error
from cocoshard.schema.arrays import Indices, indices
from cocoshard.schema.fields import parse_record
from cocoshard.schema.images import url_tail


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
    # For each file, by its path: the item of each of its image records, and its images' folder.
    items: dict[str, Indices] = field(default_factory=dict)
    folders: dict[str, ImageFolder] = field(default_factory=dict)

    def problem(self, item: int, code: Code, message: str) -> Problem:
        file, image_id = self.files[item], self.ids[item]
        return Problem(code, file.path, image_id, message, file.split, image_id)


def find_images(listing: Listing, files: Sequence[AnnotationFile], report: Report) -> Images:
    images, wanted = Images(), []
    known: dict[str, dict[str, int]] = {}
    for file in files:
        first = len(images.ids)
        _add_file(images, file, known.setdefault(file.split, {}))
        if len(images.ids) > first:
            images.folders[file.path] = image_folder(listing, file, files)
            wanted.append(ImageNames(images.names[first:], images.folders[file.path], file.split))
    found = [item for group in locate(listing.tree, wanted) for item in group]
    _try_urls(listing, images, found)
    images.image_files = [
        result if type(result) is Entry and 0 < result.size <= limits.IMAGE_BYTES else None
        for result in found
    ]
    for item in (item for item, image_file in enumerate(images.image_files) if image_file is None):
        _refuse(images, item, found[item], report)
    images.masks = [None] * len(found)
    for file in files:
        if file.document.mask_names:
            _add_masks(listing, images, file, report)
    _report_repeated_names(images, report)
    return images


def _add_file(images: Images, file: AnnotationFile, known: dict[str, int]) -> None:
    document = file.document
    if not known:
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
                raise same_id_error(where, image_id, images.names[item], name)
    images.splits += [file.split] * (len(images.ids) - len(images.splits))
    images.files += [file] * (len(images.ids) - len(images.files))
    images.items[file.path] = indices(map(known.__getitem__, document.image_ids))


def _may_be_one(a: str, b: str) -> bool:
    """Whether one name is the other with more folders in front, or another ending."""
    ends = (path_parts(folded(name.rsplit(".", 1)[0]))[::-1] for name in (a, b))
    return all(x == y for x, y in zip(*ends, strict=False))


def _try_urls(listing: Listing, images: Images, found: list[Entry | NoMatch]) -> None:
    """Older LVIS names its images as COCO 2014 did, and only `coco_url` has today's name."""
    for file in dict.fromkeys(images.files) if NoMatch() in found else ():
        items = images.items[file.path].tolist()
        lost = [
            n
            for n, item in enumerate(items)
            if found[item] == NoMatch() and images.files[item] is file
        ]
        texts = file.document.images.take(indices(lost)).read()
        urls = (parse_record(text, file.path).get("coco_url") for text in texts)
        names = {
            items[n]: url_tail(url)
            for n, url in zip(lost, urls, strict=True)
            if url and type(url) is str
        }
        near = images.folders[file.path]
        root = infer_folder(
            listing.tree, list(names.values()), file.split, [], near.scope, near.excluded
        )
        if names and root.is_evident:
            taken = {result.path for result in found if type(result) is Entry}
            (results,) = locate(listing.tree, [ImageNames(list(names.values()), root, file.split)])
            for item, result in zip(names, results, strict=True):
                if type(result) is Entry and result.path not in taken:
                    found[item] = result


def _refuse(images: Images, item: int, result: Entry | NoMatch, report: Report) -> None:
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
        report(
            images.problem(
                item, Code.MISSING_IMAGE, f"{about}: no such file in {home or 'the source'}"
            )
        )


def _require_within_limit(entry: Entry) -> None:
    if entry.size > limits.IMAGE_BYTES:
        raise SourceError(
            f"{entry.location} holds {human_size(entry.size)}, past the limit of "
            f"{limits.IMAGE_BYTES >> 30} GiB for one image. Tile it, or take it out of the source."
        )


def _add_masks(listing: Listing, images: Images, file: AnnotationFile, report: Report) -> None:
    items = images.items[file.path]
    names = {
        int(items[owner]): name for owner, name in file.document.mask_names.items() if owner >= 0
    }
    image_files = (
        images.folders[images.files[next(iter(names))].path] if names else ImageFolder.at("")
    )
    root = mask_folder(listing, file, image_files)
    (found,) = locate(listing.tree, [ImageNames(list(names.values()), root, file.split)])
    for (item, name), result in zip(names.items(), found, strict=True):
        if isinstance(result, Entry) and result.size and result is not images.image_files[item]:
            _require_within_limit(result)
            images.masks[item] = images.masks[item] or result
        elif images.image_files[item]:
            image_id = images.ids[item]
            message = f"the mask {shown(name)} of image {image_id} was not found; the row has none"
            report(Problem(Code.MISSING_MASK, file.path, image_id, message, file.split, image_id))


def _report_repeated_names(images: Images, report: Report) -> None:
    """Only within a split: `train/1.jpg` and `valid/1.jpg` are both called `1.jpg`."""
    if len(set(images.names)) == len(images.names):
        return
    first: dict[tuple[str, str], int] = {}
    for item, (file, name) in enumerate(zip(images.files, images.names, strict=True)):
        if (other := first.setdefault((file.split, name), item)) != item and name:
            message = f"images {images.ids[other]} and {images.ids[item]} both name {shown(name)}"
            report(images.problem(item, Code.REPEATED_FILE_NAME, message))
