"""`--labels-only`: an export without its pictures, whose records go to a dataset's images.

It is read as any export is. In place of each picture it has a *stand-in*, a file that is only a
header with the picture's size. No stored picture is read for it, and no stand-in is ever stored.
"""

import os
import posixpath
import re
import struct
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base import limits
from cocoshard.base.errors import NoRowsError, SourceError, UsageError
from cocoshard.base.problems import Code, Note, Problem, Report, image_called
from cocoshard.base.split_names import folder_split
from cocoshard.base.text import listed
from cocoshard.base.values import digest
from cocoshard.dataset.manifest import Origin
from cocoshard.rows.frames import recorded_size
from cocoshard.rows.image_header import PNG_SIGNATURE, has_same_shape
from cocoshard.sources.coco.layout import AnnotationFile, is_annotation_folder
from cocoshard.sources.files.image_names import (
    ImageFolder,
    folded,
    holds_derived,
    is_specific,
    without_query,
)
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import Entries, Entry, Volume, path_parts
from cocoshard.sources.image_files import FoundImages, ImageFinder
from cocoshard.sources.join import ListedFiles, read_source
from cocoshard.sources.labels import (
    ENDINGS,
    Size,
    chosen_files,
    contradicts,
    source_format,
    split_by_folders,
    stem_key,
    without_ending,
)
from cocoshard.sources.pictureless import Joined, KnownImages, Pictureless
from cocoshard.sources.registry import READERS
from cocoshard.sources.source import ListedSource
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

# Where a VOC or a LabelMe file names its picture.
_OWN_NAME = re.compile(rb'<filename>\s*([^<]+?)\s*</filename>|"imagePath"\s*:\s*"([^"]+)"')
# The folder in which each format keeps the pictures of a folder of label files.
_PICTURE_FOLDERS = {"labels": "images", "Annotations": "JPEGImages"}


@dataclass(frozen=True, kw_only=True)
class ListedLabels(Pictureless):
    listing: Listing

    @classmethod
    def of(cls, export: ListedSource) -> "ListedLabels":
        if not isinstance(export, ListedFiles):
            raise UsageError(
                f"--labels-only is for COCO, YOLO, VOC and LabelMe, and {export.location} is a "
                "dataset. Leave it out."
            )
        # The pictures stay as they are stored.
        steps = (msgspec.structs.replace(step, max_side=None) for step in export.options.curation)
        options = replace(export.listing.options, curation=tuple(filter(None, steps)))
        listing = replace(export.listing, options=options, images=[])
        return cls(
            location=export.location,
            options=listing.resolved_options(),
            notes=export.notes,
            root_url=export.root_url,
            listing=listing,
        )

    def fingerprint(self) -> str:
        return digest([self.listing.fingerprint(), "labels only"])

    def join(
        self, known: KnownImages, earlier: Origin | None, only: str | None, columns: pa.Schema
    ) -> Joined:
        if earlier:
            self.listing.known_splits = {file.path: file.split for file in earlier.files}
        return _Fitter(self.listing, known, only).join()


def has_pictures(export: ListedSource) -> bool:
    """Whether a source has a picture, other than a mask."""
    if not isinstance(export, ListedFiles):
        return True
    return any(map(_is_picture, export.listing.tree.files))


def _is_picture(path: str) -> bool:
    folder = posixpath.basename(posixpath.dirname(path))
    return path.lower().endswith(ENDINGS) and not holds_derived(folder)


def names_known_images(export: ListedSource, known: KnownImages) -> bool:
    """Whether an export that gave no rows has records with the names of a dataset's images."""
    if not isinstance(export, ListedFiles):
        return False
    fitter = _Fitter(ListedLabels.of(export).listing, known, None)
    with suppress(SourceError):
        fitter.join()
    return fitter.has_met_names


class _Fitter:
    """Reads an export, and finds the one known image that each of its records fits."""

    def __init__(self, listing: Listing, known: KnownImages, only: str | None) -> None:
        self._listing, self._known, self._only = listing, known, only
        # The images of each label file's name, by the path of its stand-in.
        self._by_stand_in: dict[str, list[int]] = {}
        self._items: dict[int, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.has_met_names = False

    def join(self) -> Joined:
        self._add_stand_ins()
        try:
            return Joined(read_source(self._listing, self._find), self._items, self._hashes)
        except NoRowsError:  # Its advice is for an export that should have pictures.
            if self.has_met_names:
                raise
        raise self._none_fit_error("It names none of them")

    def _add_stand_ins(self) -> None:
        """Give each label file that has a known name the picture that its reader will look for."""
        known, files = self._known, self._listing.tree.files
        paths = list(chosen_files(self._listing, *(reader.ending for reader in READERS.values())))
        names, splits = list(map(without_ending, paths)), list(map(split_by_folders, paths))
        named, entries = self._named(names, splits), []
        for path, name, split, fits in zip(paths, names, splits, named, strict=True):
            is_yolo = path.lower().endswith(".txt")
            if not (fits or is_yolo) and (own := _own_name(files[path])):
                name = posixpath.join(posixpath.dirname(path), own)
                (fits,) = self._named([name], [split])
            # YOLO has no sizes, and its boxes need that of the picture at once.
            fits = self._in_split(fits, split) if is_yolo else fits
            if fits and (size := known.size_of(fits[0])):
                *folders, base = name.split("/")
                name = "/".join([*(_PICTURE_FOLDERS.get(part, part) for part in folders), base])
                entries.append(self._stand_in(name, fits[0], size))
                self._by_stand_in[entries[-1].path] = fits
        if entries:
            files.keep(np.flatnonzero([not _is_picture(path) for path in files]))
            files.add(entries)

    def _stand_in(self, path: str, item: int, size: Size) -> Entry:
        if not path.lower().endswith(ENDINGS):
            ending = posixpath.splitext(self._known.paths[item])[1]
            path += ending if ending.lower() in ENDINGS else ".png"
        content = self._known.index["image_hash"][item].as_py() or b""
        about = f"{size[0]} {size[1]}"
        stamp = f"{self._known.ids[item]} {content.hex()} {about}"
        return Entry(path, len(_header(size)), stamp, _StandIns(), about)

    def _named(self, names: Sequence[str], splits: Sequence[str | None]) -> list[list[int]]:
        """For each name, the images that have it, or that an export gave it."""
        known, found = self._known, []
        exported = known.as_exported(names, splits)
        for position, name in enumerate(names):
            if position in exported:
                ranks = {exported[position]: (True, 0)}
            else:
                namesakes = known.by_stem.get(stem_key(name), ())
                ranks = {n: rank for n in namesakes if (rank := self._rank(name, n))}
            if self._only:
                ranks = {n: rank for n, rank in ranks.items() if self._only in known.sources_of(n)}
            best = max(ranks.values(), default=None)
            found.append([item for item, rank in ranks.items() if rank == best])
        self.has_met_names |= any(found)
        return found

    def _rank(self, name: str, item: int) -> tuple[bool, int] | None:
        """How well a name fits an image of its stem. None if its ending or a folder differs."""
        own, path = folded(self._known.names[item]), folded(self._known.paths[item])
        name = folded(name)
        ending = posixpath.splitext(name)[1]
        if ending in ENDINGS and not (own.endswith(ending) or path.endswith(ending)):
            return None
        named = _telling_folders(name)
        if contradicts(named, _telling_folders(own)):
            return None
        return name == own, len(set(named).intersection(path_parts(path)[:-1]))

    def _in_split(self, fits: list[int], split: str | None) -> list[int]:
        """Let the split choose among one source's namesakes, as where each split has a `1.jpg`."""
        if len(fits) < 2 or not set.intersection(*(set(self._known.sources_of(n)) for n in fits)):
            return fits
        splits = self._known.index.select(["split", "source_split"]).take(fits).to_pylist()
        return [n for n, own in zip(fits, splits, strict=True) if split in own.values()] or fits

    def _has_size(self, item: int, size: Size | None) -> bool:
        """Whether an image has a record's size, or had it before `--max-side` shrank it."""
        own = self._known.size_of(item)
        if own is None or size in (None, own):
            return own is not None
        is_shrunk = self._known.index["shrunk"][item].is_valid
        return bool(is_shrunk and size and size > own and has_same_shape(size, own))

    def _find(
        self, listing: Listing, files: Sequence[AnnotationFile], report: Report, note: Note
    ) -> FoundImages:
        """Take the place of `find_images`."""
        finder, known = ImageFinder(listing, files, report), self._known
        images, sizes = finder.images, dict[int, Size | None]()
        for file in reversed(files):
            images.folders[file.path] = ImageFolder.at(_picture_folder(file, files))
            records = file.document.images.parsed(np.arange(len(file.document.images)))
            sizes |= zip(images.items[file.path].tolist(), map(recorded_size, records), strict=True)
        names = ["/".join(path_parts(without_query(name))) for name in images.names]
        paths = [images.folders[f.path].path + n for f, n in zip(images.files, names, strict=True)]
        splits = [file.named_split for file in images.files]
        form = source_format({file.path: file.document.tables for file in files})
        if form == "coco":
            named = self._named(names, splits)
        else:
            named = [self._by_stand_in.get(path, []) for path in paths]
        fits = named
        if form != "yolo":
            sized = ([n for n in own if self._has_size(n, sizes[i])] for i, own in enumerate(named))
            fits = list(map(self._in_split, sized, splits))
        uses, entries, problems = Counter(own[0] for own in fits if len(own) == 1), [], []
        for item, (path, own) in enumerate(zip(paths, fits, strict=True)):
            if len(own) == 1 and uses[own[0]] == 1:
                size = sizes[item] or known.size_of(own[0])
                assert size is not None
                entries.append(self._stand_in(path, own[0], size))
                self._take(entries[-1], own[0], size)
            else:
                entries.append(Entry(path, 0, "", _StandIns()))
                problems.append(self._problem(images, item, named[item], own, sizes[item]))
                report(problems[-1])
        if problems and not self._items:
            raise self._none_fit_error(f"In {problems[0]}")
        images.entries, images.masks = Entries.of(entries), [None] * len(entries)
        images.has_file = images.entries.sizes > 0
        for file in files:
            finder.add_masks(file)
        return images

    def _take(self, stand_in: Entry, item: int, size: Size) -> None:
        key, index = stand_in.key(), self._known.index
        stored = index["stored_hash"][item].as_py() if size == self._known.size_of(item) else None
        self._items[key] = item
        if content := stored or index["image_hash"][item].as_py():
            self._hashes[key] = content

    def _problem(
        self, images: FoundImages, item: int, named: list[int], fits: list[int], size: Size | None
    ) -> Problem:
        known, code = self._known, Code.AMBIGUOUS_IMAGE if fits else Code.MISSING_IMAGE
        if len(fits) > 1:
            paths = listed((known.paths[n] for n in fits), 3)
            why = f"it fits several images ({paths}); --name chooses their source"
        elif fits:
            why = f"another record fits the same image, {known.paths[fits[0]]}"
        elif named and size and (own := known.size_of(named[0])):
            why = f"it is {size[0]} x {size[1]}, and {known.paths[named[0]]} {own[0]} x {own[1]}"
        else:
            why = f"{self._only or 'the dataset'} has no image of that name"
        about = image_called(images.ids[item], images.names[item], with_name=True)
        return images.problem(item, code, f"{about} is left out: {why}")

    def _none_fit_error(self, example: str) -> SourceError:
        return SourceError(
            f"No record of {self._listing.location} fits an image of "
            f"{self._only or 'the dataset'} by its name and size, so nothing was changed. "
            f"{example}."
        )


@dataclass(frozen=True)
class _StandIns(Volume):
    """The volume of the stand-ins. An address is a width and a height."""

    @property
    def store(self) -> Store:
        return LocalStore(os.curdir)

    def locate(self, entry: Entry) -> str:
        return entry.path

    def read(self, entry: Entry) -> bytes:
        width, height = map(int, entry.address.split())
        return _header((width, height))

    def is_unchanged(self, entry: Entry) -> bool:
        return True


def _header(size: Size) -> bytes:
    """A PNG without pixels or checksums."""
    chunks = {b"IHDR": struct.pack(">IIB4x", *size, 8), b"IDAT": b"", b"IEND": b""}
    parts = (struct.pack(">I", len(own)) + kind + own + bytes(4) for kind, own in chunks.items())
    return PNG_SIGNATURE + b"".join(parts)


def _own_name(label: Entry) -> str | None:
    """The name that a label file gives its picture, without folders."""
    found = _OWN_NAME.search(label.read()) if label.size <= limits.LABEL_BYTES else None
    parts = path_parts((found[1] or found[2]).decode(errors="replace")) if found else []
    return parts[-1] if parts else None


def _telling_folders(name: str) -> list[str]:
    """The folders of a name that tell images apart. An image may have changed its split."""
    folders = filter(is_specific, path_parts(name)[:-1])
    return [f for f in folders if not (is_annotation_folder(f) or folder_split([f]))]


def _picture_folder(file: AnnotationFile, files: Sequence[AnnotationFile]) -> str:
    """Where a file's pictures would lie, which is where `export` puts them."""
    if file.document.image_folder is not None:
        return file.document.image_folder
    is_shared = any(other.base == file.base and other.split != file.split for other in files)
    return f"{file.base}{file.split}/" if is_shared else file.base
