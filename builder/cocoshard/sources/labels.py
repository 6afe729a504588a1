"""Label files: finding them, telling their images by name, and the copies that a dataset keeps."""

import base64
import io
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from cocoshard.base import limits
from cocoshard.base.options import Exif
from cocoshard.base.packed import Texts
from cocoshard.base.split_names import folder_split, is_part_of
from cocoshard.base.text import as_unicode, decode
from cocoshard.base.values import Record
from cocoshard.rows.image_header import DECODABLE_PIXELS, PNG_SIGNATURE, Header, read_header
from cocoshard.sources.files.image_names import (
    IMAGE_ENDINGS,
    are_siblings,
    base_name,
    derived_folder,
    differing_folders,
    folded,
)
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import Entries, Entry, Folder, read_each

# The table that has the format's name, and copies of the files that belong to no row. The copy of
# an image's own label file is in its record, under `LABEL_FILE`. An export gives them all back.
KEPT = "cocoshard:kept"
# Set in that table once a curation has taken something out of its files.
CUT = "is_cut"

# An image's width and height.
Size: TypeAlias = tuple[int, int]

# Holds nearly every header, since a JPEG's EXIF cannot be longer than 64 KiB.
_HEAD_BYTES = 80 << 10
_SAMPLE = 5
NAMES_FILE = re.compile(
    r"(.*[-_])?(classes|class_?names|labels?(_?list|_?map|_names)?|names)\.txt|.*\.(names|labels)",
    re.IGNORECASE,
)
ENDINGS = (*IMAGE_ENDINGS, ".mpo", ".dng")
_XML_PROLOGUE = re.compile(r"<\?.*?\?>|<!--.*?-->", re.DOTALL)
_LABELME_KEY = re.compile(rb'"(imagePath|imageData)"\s*:|"shapes"\s*:\s*\[\s*\{[^{}]*"points"')


def keep(path: str, data: bytes) -> Record:
    """A copy of a file that JSON can hold."""
    try:
        return {"path": as_unicode(path), "text": data.decode()}
    except UnicodeDecodeError:
        return {"path": as_unicode(path), "base64": base64.b64encode(data).decode()}


def kept_masks(label_file: Record) -> list[Record]:
    """The copies of the PNG files that belong to a row's label file."""
    return list(label_file.get("masks", ()))


def kept_bytes(kept: Record, image: bytes = b"") -> bytes:
    """The bytes of a kept file. `image` is the row's image, which a LabelMe file may have held."""
    data: bytes = kept["text"].encode() if "text" in kept else base64.b64decode(kept["base64"])
    if (at := kept.get("image_at")) is not None:
        return b"".join((data[:at], base64.b64encode(image), data[at:]))
    return data


def source_format(tables: Mapping[str, Record]) -> str:
    """The name of a source's format, from the tables of its annotation files."""
    return next((str(kept["format"]) for kept in _kept_tables(tables)), "coco")


def source_setting(tables: Mapping[str, Record], name: str) -> Any:
    """One of the `settings` that a source's reader had, or None."""
    return next((kept.get(name) for kept in _kept_tables(tables)), None)


def kept_files(tables: Mapping[str, Record], kind: str) -> list[Record]:
    """The `shared` files, such as a YAML, or the `unused` label files, which gave no row."""
    return [file for kept in _kept_tables(tables) for file in kept.get(kind, ())]


def has_cut_files(tables: Mapping[str, Record]) -> bool:
    return any(CUT in kept for kept in _kept_tables(tables))


def telltale_paths(tables: Mapping[str, Record]) -> list[str]:
    """A few files by which the source's own folder can be known."""
    labels = [kept["example"] for kept in _kept_tables(tables) if "example" in kept]
    return [*tables, *labels, *(file["path"] for file in kept_files(tables, "shared"))]


def _kept_tables(tables: Mapping[str, Record]) -> Iterator[Record]:
    found = (table.get(KEPT) for table in tables.values())
    return (kept for kept in found if type(kept) is dict and "format" in kept)


def files_ending(listing: Listing, *endings: str) -> Texts:
    """The sorted paths with these endings. Those of an export count only if there are no others."""
    every = listing.tree.files.positions_ending(*endings)
    own = every[listing.tree.outside_exports()[every]]
    return listing.tree.files.paths_at(own if len(own) else every)


def given_splits(listing: Listing, *endings: str) -> dict[str, str | None]:
    """The files that `--annotations` names, each with the split that it gives."""
    return {
        path: item.split
        for item in listing.annotations
        for path in sorted(listing.members.get(item.path, [item.path]))
        if path.lower().endswith(endings)
    }


def chosen_files(listing: Listing, *endings: str) -> Texts:
    """The files that `--annotations` names; if it names none, all of them."""
    return Texts.of(given_splits(listing, *endings)) or files_ending(listing, *endings)


def with_parents(folders: Iterable[str]) -> set[str]:
    """These folders and all that are above them, up to "", which is the top of the source."""
    return {"/".join(f.split("/")[:n]) for f in folders for n in range(f.count("/") + 2)}


def samples(listing: Listing, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """The start of a few files of each folder, to tell a format by."""
    files = listing.tree.files
    positions = files.find(Texts.of(paths))
    positions = positions[files.entries.sizes[positions] > 0]
    order = np.argsort(folders := files.folder_numbers(positions), kind="stable")
    for own in np.split(positions[order], np.flatnonzero(np.diff(folders[order])) + 1):
        for entry in files.entries.take(own[:: len(own) // _SAMPLE + 1]):
            yield entry.path, head_of(entry)


def head_of(entry: Entry) -> bytes:
    """The first bytes of a file, read without the rest where that is possible."""
    volume = entry.volume
    if entry.size > _HEAD_BYTES and isinstance(volume, Folder):
        return volume.store.read(volume.inner(entry), 0, _HEAD_BYTES)
    is_small = entry.size <= limits.LABEL_BYTES
    return (entry.read() if is_small else next(volume.blocks(entry), b""))[:_HEAD_BYTES]


def starts_like_voc(head: bytes) -> bool:
    text = _XML_PROLOGUE.sub("", head[:4096].replace(b"\0", b"").decode("ascii", "ignore"))
    root = re.search(r"<([A-Za-z_][\w:.-]*)", text)
    return bool(root and root[1].lower() == "annotation")


def starts_like_labelme(head: bytes) -> bool:
    return bool(_LABELME_KEY.search(head.replace(b"\0", b"")))


def heads_of(entries: Entries) -> Iterator[bytes]:
    return read_each(head_of, entries, _HEAD_BYTES)


def headers_of(images: Entries) -> Iterator[Header | None]:
    return read_each(header_of, images, _HEAD_BYTES)


def lines_of(data: bytes) -> list[str]:
    text = decode(data, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").split("\n")


def header_of(image: Entry) -> Header | None:
    """An image's header, or None for a file that the join will refuse or report."""
    if not 0 < image.size <= limits.IMAGE_BYTES:
        return None
    head = head_of(image)
    if len(head) == image.size:
        return read_header(head)
    # The other kinds may have their size or their orientation at the end.
    header = read_header(head) if head.startswith((b"\xff\xd8\xff", PNG_SIGNATURE)) else None
    return header or read_header(image.read())


def decoded_png(data: bytes) -> Any:
    """A mask's file as Pillow's image, or None if it is no PNG or is too large."""
    from PIL import Image

    with suppress(Exception):  # Pillow's readers raise all sorts of errors on damaged files.
        header = read_header(data)
        if header and header.width * header.height <= DECODABLE_PIXELS // 2:
            return Image.open(io.BytesIO(data), formats=["PNG"]).copy()
    return None


def labelled_size(header: Header, exif: Exif) -> Size:
    """The width and height of the image as its labels see it."""
    return (header.width, header.height) if exif == "stored" else header.displayed


def split_by_folders(label: str, image: str = "") -> str | None:
    """The split that a label file's folders name, or else its image's."""
    return _folder_split(folder_of(label)) or _folder_split(folder_of(image))


@lru_cache(maxsize=1024)
def _folder_split(folder: str) -> str | None:
    return folder_split(folder.split("/"))


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def without_ending(path: str) -> str:
    # This is called for each file, and `splitext` takes five times as long.
    rest, _, ending = path.rpartition(".")
    return posixpath.splitext(path)[0] if "/" in ending or rest[-1:] in "./" else rest


def stem_key(name: str) -> str:
    """The folded stem of an image's name, which may lack its ending though the stem has dots."""
    base = folded(base_name(name))
    return without_ending(base) if base.endswith(ENDINGS) else base


def contradicts(named: Sequence[str], found: Sequence[str]) -> bool:
    """Whether the folders of a file speak against those of a name, where the two differ."""
    ours, theirs = ([p for p in a if p not in b] for a, b in ((named, found), (found, named)))
    said, seen = folder_split(ours), folder_split(theirs)
    if said and seen and not any(is_part_of(said, folder) for folder in theirs):
        return True
    differing = differing_folders(ours, theirs)
    is_sibling = differing and are_siblings(ours, theirs, *differing)
    return bool(is_sibling or derived_folder(theirs, named))
