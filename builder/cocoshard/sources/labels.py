"""What the readers of YOLO, VOC and LabelMe share, and how their records reach the join.

A format is a `LabelReader`, which yields a `LabelledImage` at a time. `LabelReader.read` gives them
ids and spools each split's records, which the join then takes as it takes a COCO file's.
"""

import base64
import io
import posixpath
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from tempfile import SpooledTemporaryFile
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from cocoshard.base import limits
from cocoshard.base.errors import NoRowsError
from cocoshard.base.options import Exif
from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.process import TempFolder
from cocoshard.base.progress import progress
from cocoshard.base.split_names import folder_split, is_part_of, split_order
from cocoshard.base.text import as_unicode, counted, decode, listed, shown
from cocoshard.base.values import Record, dump_bytes, loads
from cocoshard.base.workers import map_ahead
from cocoshard.rows.columns import LABEL_FILE, OBJECT_COLUMNS, PLACES, ROW_COLUMNS, derived_id
from cocoshard.rows.image_header import DECODABLE_PIXELS, PNG_SIGNATURE, Header, read_header
from cocoshard.rows.shapes import DECLARING_KEYS, box_and_area
from cocoshard.sources.coco.json_text import write_lists
from cocoshard.sources.coco.layout import is_annotation_folder
from cocoshard.sources.coco.survey import RecordFile
from cocoshard.sources.files.image_names import (
    IMAGE_ENDINGS,
    IMAGE_WORDS,
    are_siblings,
    as_prefix,
    derived_folder,
    differing_folders,
    folded,
    may_hold_derived,
    spellings,
)
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import (
    Entry,
    Folder,
    path_parts,
    read_entries,
    require_small,
    threads_for,
)
from cocoshard.storage.faults import explained

T = TypeVar("T")

# The table that has the format's name, and copies of the files that belong to no row. The copy of
# an image's own label file is in its record, under `LABEL_FILE`. An export gives them all back.
KEPT = "cocoshard:kept"
# Set in that table once a curation has taken something out of its files.
CUT = "is_cut"
# Keys that mean something in COCO, and so cannot be a field of another meaning.
_TAKEN = {*OBJECT_COLUMNS, *ROW_COLUMNS, LABEL_FILE, *DECLARING_KEYS}
_TAKEN |= {"caption", "segments_info", "source_name"}


class Fault(NamedTuple):
    """A problem with one record of a label file, whose `place` is its line or its number."""

    place: int
    message: str
    code: Code = Code.UNREADABLE_ANNOTATION


@dataclass
class Labels:
    """What a label file says of its image, as COCO records without ids."""

    # The image's `width`, `height` and other members.
    fields: Record = field(default_factory=dict)
    # An object's `category_id` is a key of its class, which `LabelReader.categories` resolves.
    # Its `id` is its line or its number in the file, until it is spooled.
    objects: list[Record] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


class LabelledImage(NamedTuple):
    path: str
    # None if nothing names one.
    split: str | None
    # As `keep` makes it, or empty for an image that has no label file.
    label_file: Record
    labels: Labels


def field_name(key: str) -> str:
    """The name under which a format's own key is stored."""
    return f"own_{key}" if key in _TAKEN else key


def outlined(polygons: list[list[float]]) -> Record:
    """An object with these polygons, and their extent and area."""
    box, area = box_and_area(polygons) or ([0.0] * 4, 0.0)
    return {"bbox": box, "area": area, "segmentation": polygons}


class LabelReader(ABC):
    """Reads a source that has a label file for each image. `registry.py` lists the subclasses."""

    # The format's name for `--source-format`, and the ending of its label files.
    name: ClassVar[str]
    ending: ClassVar[str]

    def __init__(self, listing: Listing, report: Report, note: Note) -> None:
        self.listing, self._report, self.note = listing, report, note
        self.index = ImageIndex(listing)
        # This follows the index, which may have unpacked zips of images.
        self.files = listing.tree.files.as_dict()
        # The label files that may be read, each with the split that an option gives it.
        self.chosen = chosen_files(listing, self.ending)
        self._kept: dict[str, dict[str, Record]] = {"shared": {}, "unused": {}}
        # What the source says of itself, for an export. It outlasts the files that said it.
        self.settings: Record = {}
        # Why the first label file that gives no row does not.
        self._first_loss = ""
        # The files other than images that have been read, or that a problem speaks of.
        self.used: set[str] = set()

    @classmethod
    @abstractmethod
    def detect(cls, listing: Listing) -> bool:
        """Whether the source may be in this format, by its files' names and the start of a few."""

    @abstractmethod
    def images(self) -> Iterator[LabelledImage]:
        """Each image that becomes a row. Whatever gives no row is reported."""

    def categories(self, keys: Collection[Any]) -> Mapping[Any, Record]:
        """COCO's record of each class, by its key. By default, names are numbered from 1."""
        return {name: {"id": number, "name": name} for number, name in enumerate(sorted(keys), 1)}

    def read(self) -> Iterator[RecordFile]:
        """The records of each split."""
        with explained("write", "the temporary folder"):
            folder = TempFolder()
        spools: dict[str, _Spool] = defaultdict(lambda: _Spool(folder))
        # A number for each class's key, in the order of their first use.
        classes: dict[Any, int] = {}
        ids: set[int] = set()
        for image in self.images():
            for place, message, code in image.labels.faults:
                self.report(code, image.label_file["path"], place, message)
            lost = [f.message for f in image.labels.faults if f.code == Code.UNREADABLE_ANNOTATION]
            if lost and not image.labels.objects:
                self._refuse_image(image, lost[0].replace(" is left out", "", 1))
                continue
            # The id follows from the path alone, so a new image moves no other to another shard.
            image_id = derived_id(image.path) >> 1
            while image_id in ids:
                image_id += 1
            ids.add(image_id)
            spools[image.split or "train"].add(image, image_id, classes)
        categories = self.categories(classes)
        self._report_unreadable()
        if not spools:
            raise NoRowsError(
                f"{self.listing.location} has no {self.name} label files (*{self.ending}) that "
                f"give rows.{self._first_loss} Check the path and --source-format; or, if the "
                "images are elsewhere, name their folder with --images."
            )
        # As JSON, since that joins the halves of an emoji which a YAML has escaped.
        tables = loads(dump_bytes({"bbox_format": "xywh", "categories": [*categories.values()]}))
        return self._record_files(spools, [categories[key]["id"] for key in classes], tables)

    def _refuse_image(self, image: LabelledImage, cause: str) -> None:
        """Leave out an image none of whose objects can be read, since it is no background."""
        inside = self.files[image.path].read() if "image_at" in image.label_file else b""
        path, data = image.label_file["path"], kept_bytes(image.label_file, inside)
        why = f"none of it can be read ({cause}), and {image.path} goes with it"
        self.leave_out(Code.UNREADABLE_ANNOTATION, path, data, why)

    def _record_files(
        self, spools: dict[str, "_Spool"], category_ids: list[int], tables: Record
    ) -> Iterator[RecordFile]:
        names = {s: f"{_shared_folder(own.label_paths)}*{self.ending}" for s, own in spools.items()}
        for number, split in enumerate(sorted(spools, key=split_order)):
            spool, name = spools[split], names[split]
            if list(names.values()).count(name) > 1 or not spool.label_paths:
                name = f"{name} ({split})"
            kept: Record = {"format": self.name, **self.settings}
            if spool.label_paths:
                kept["example"] = min(spool.label_paths)
            if number == 0:
                kept |= {kind: [own[p] for p in sorted(own)] for kind, own in self._kept.items()}
            image_folder = _shared_folder(spool.image_paths)
            text, spans = write_lists(name, spool.finish(image_folder, category_ids), spool.folder)
            members = {**tables, KEPT: kept, **spans}
            yield RecordFile(text, members, split if spool.is_named else None, image_folder)

    def _report_unreadable(self) -> None:
        """Report the label files that could not be listed. The join reports any JSON file."""
        for path, why in sorted(self.listing.tree.unreadable.items()):
            *folders, name = path.split("/")
            is_folder = "." not in name and any(map(is_annotation_folder, folders))
            if is_folder or (name.lower().endswith(self.ending) and self.ending != ".json"):
                message = f"it {why}, so whatever it holds is left out; mend it, or remove it"
                self.report(Code.UNREADABLE_PATH, path, "", message)

    def keep_shared(self, paths: Sequence[str]) -> list[bytes]:
        """Keep files that belong to no one image, such as lists and names, and give their bytes."""
        entries = [self.files[path] for path in paths]
        require_small(entries, limits.LABEL_BYTES)
        contents = list(read_entries(entries))
        self.used.update(paths)
        self._kept["shared"].update(zip(paths, map(keep, paths, contents), strict=True))
        return contents

    def report(
        self, code: Code, path: str, place: object, message: str, split: str | None = None
    ) -> None:
        """Report a record of a file. For the file as a whole, `place` is its path."""
        path, place, message = map(as_unicode, (path, str(place), message))
        self._report(Problem(code, path, place, message, split))

    def leave_out(self, code: Code, path: str, data: bytes, why: str) -> None:
        """Report a label file that gives no row, and keep it so that an export gives it back."""
        self._kept["unused"][path] = keep(path, data)
        self.used.add(path)
        self._first_loss = self._first_loss or as_unicode(f" For one, {path} is left out: {why}.")
        self.report(code, path, path, f"it is left out: {why}", self.split_of(path) or "train")

    def split_of(self, path: str) -> str | None:
        """The split of a label file that gives no row."""
        return self.chosen.get(path) or split_by_folders(path)

    def leave_unpaired(self, path: str, data: bytes, fits: Sequence[str]) -> None:
        """Leave out a label file that no image fits, or several."""
        if fits:
            why = f"it fits several images ({listed(fits, 3)}); choose the folder with --images"
            self.leave_out(Code.AMBIGUOUS_IMAGE, path, data, why)
        else:
            self.leave_out(Code.MISSING_IMAGE, path, data, "no image has its name")

    def report_line(self, path: str, line: str, fits: Sequence[str], split: str) -> None:
        """Report a line of a split's list that no image fits, or several."""
        why = f"it fits several images ({listed(fits, 3)})" if fits else "there is no such image"
        code = Code.AMBIGUOUS_IMAGE if fits else Code.MISSING_IMAGE
        self.report(code, path, line, f"{shown(line)} is left out: {why}", split)

    def report_unlabelled_image(self, image: str, why: str, split: str | None) -> None:
        """Report an image that is left out, since its row would wrongly have no objects."""
        self.report(Code.UNLABELLED_IMAGE, image, image, f"it is left out: {why}", split or "train")

    def report_repeats(self, path: str, count: int, first: str, second: str) -> None:
        """Report that two splits list the same images."""
        message = (
            f"the {first} and {second} splits both list {counted(count, 'image')}; each is one "
            f"row, in {first}"
        )
        self.report(Code.IMAGE_IN_TWO_SPLITS, path, second, message)


class FilePerRowReader(LabelReader):
    """For a format in which each label file gives a row, and an image without one gives none."""

    def __init__(self, listing: Listing, report: Report, note: Note) -> None:
        super().__init__(listing, report, note)
        # The images that each file's own stem fits. The closest pairs come first, so that a stale
        # name inside one file cannot take another file's image.
        self.by_stem = self.index.pair(list(self.chosen), {})
        # The label file of each image that has been claimed.
        self.owners: dict[str, str] = {}
        # The images that have a row, or that a problem speaks of.
        self._accounted: set[str] = set()

    @staticmethod
    @abstractmethod
    def starts_like(head: bytes) -> bool:
        """Whether a file that starts so is in this format."""

    @classmethod
    def detect(cls, listing: Listing) -> bool:
        heads = samples(listing, chosen_files(listing, cls.ending))
        return any(cls.starts_like(head) for _, head in heads)

    def parsed_files(
        self, parse: Callable[[bytes], T | None], small: int, limit: int
    ) -> Iterator[tuple[str, bytes, T]]:
        """Each label file's path, bytes and content.

        `parse` gives None for another program's file, and raises `ValueError` for a damaged one.
        A file of `small` bytes or more is read only if something says that it is a label file.
        """
        entries = [
            entry
            for entry in map(self.files.__getitem__, self.by_stem)
            if entry.size < small
            or self.index.has_stem(entry.path)
            or self.starts_like(head_of(entry))
        ]
        require_small(entries, limit)
        for entry, data in read_each(entries, Entry.read):
            try:
                content = parse(data)
            except ValueError as error:
                if self.index.has_stem(entry.path) or self.starts_like(data):
                    self.refuse(entry.path, data, str(error))
                continue
            if content is not None:
                yield entry.path, data, content

    def refuse(self, path: str, data: bytes, why: str) -> None:
        """Leave out a damaged file and its image, whose row would wrongly have no objects."""
        self._accounted.update(self.by_stem[path])
        self.leave_out(Code.UNREADABLE_ANNOTATION, path, data, why)

    def claim(self, path: str, data: bytes, fits: Sequence[str]) -> str | None:
        """The one image that fits a label file, if it is still free. Else the file is left out."""
        self._accounted.update(fits)
        self.used.add(path)
        if len(fits) != 1:
            self.leave_unpaired(path, data, fits)
        elif (owner := self.owners.setdefault(fits[0], path)) != path:
            why = f"its image {fits[0]} has the labels of {owner}; --annotations chooses the folder"
            self.leave_out(Code.CONFLICTING_ANNOTATION, path, data, why)
        else:
            return fits[0]
        return None

    def report_unlabelled(self) -> None:
        """Report the images that have no label file, in a folder whose others do."""
        folders = set(map(posixpath.dirname, self.owners))
        for path in self.index.paths:
            if path not in self._accounted and posixpath.dirname(path) in folders:
                self.report_unlabelled_image(path, f"it has no {self.ending} file", None)


class _Spool:
    """One split's records, a line each, without `file_name` and `category_id`.

    Those two must wait until all the images' folders and all the classes are known.
    """

    def __init__(self, folder: TempFolder) -> None:
        self.folder = folder
        self._images = SpooledTemporaryFile(1 << 18, dir=folder.path)  # noqa: SIM115
        self._objects = SpooledTemporaryFile(1 << 18, dir=folder.path)  # noqa: SIM115
        self._classes = array("I")
        self.image_paths: list[str] = []
        self.label_paths: list[str] = []
        self.is_named = False

    def add(self, image: LabelledImage, image_id: int, classes: dict[Any, int]) -> None:
        """Spool an image's records. `classes` numbers the classes' keys, and gains any new one."""
        self.is_named |= image.split is not None
        self.image_paths.append(image.path)
        record = {"id": image_id, **image.labels.fields}
        if image.label_file:
            record[LABEL_FILE] = image.label_file
            places = [found["id"] for found in image.labels.objects]
            if places and places[-1] != len(places):
                record[LABEL_FILE] = image.label_file | {PLACES: places}
        if "path" in image.label_file:
            self.label_paths.append(image.label_file["path"])
        lines = []
        for object_id, found in enumerate(image.labels.objects, image_id + 1):
            self._classes.append(classes.setdefault(found.pop("category_id"), len(classes)))
            found.update(id=object_id, image_id=image_id, iscrowd=found.pop("iscrowd", 0))
            found.setdefault("segmentation", [])
            lines.append(dump_bytes(found) + b"\n")
        with explained("write", "the temporary folder"):
            self._images.write(dump_bytes(record) + b"\n")
            self._objects.write(b"".join(lines))

    def finish(self, image_folder: str, category_ids: Sequence[int]) -> dict[str, Iterator[bytes]]:
        """The lines of COCO's two lists, with their missing members."""

        def completed(lines: Any, members: Iterator[bytes]) -> Iterator[bytes]:
            with lines:
                lines.seek(0)
                for member, line in zip(members, lines, strict=True):
                    yield b"{%b,%b" % (member, line[1:])

        names = (b'"file_name":' + dump_bytes(p[len(image_folder) :]) for p in self.image_paths)
        classes = (b'"category_id":%d' % category_ids[number] for number in self._classes)
        images, objects = completed(self._images, names), completed(self._objects, classes)
        return {"images": images, "annotations": objects}


def _shared_folder(paths: Sequence[str]) -> str:
    """The deepest folder that holds all these paths. It is empty, or ends in "/"."""
    shared = posixpath.commonprefix(paths)
    return shared[: shared.rfind("/") + 1]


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


# An image's width and height.
Size: TypeAlias = tuple[int, int]

# Holds nearly every header, since a JPEG's EXIF cannot be longer than 64 KiB.
_HEAD_BYTES = 80 << 10
_SAMPLE = 5
ENDINGS = (*IMAGE_ENDINGS, ".mpo", ".dng")
# The closeness of a pair that a format's own rules have made.
_CERTAIN = (1 << 30, 0)


def files_ending(listing: Listing, *endings: str) -> list[str]:
    """The sorted paths with these endings. Those of an export count only if there are no others."""
    paths = listing.tree.files.ending(*endings)
    return [path for path in paths if not path.startswith(listing.tree.exports)] or paths


def chosen_files(listing: Listing, *endings: str) -> dict[str, str | None]:
    """The files that `--annotations` names, each with its split; if it names none, all of them."""
    chosen = {
        path: item.split
        for item in listing.annotations
        for path in sorted(listing.members.get(item.path, [item.path]))
        if path.lower().endswith(endings)
    }
    return chosen or dict.fromkeys(files_ending(listing, *endings))


def with_parents(folders: Iterable[str]) -> set[str]:
    """These folders and all that are above them, up to "", which is the top of the source."""
    return {"/".join(f.split("/")[:n]) for f in folders for n in range(f.count("/") + 2)}


def samples(listing: Listing, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """The start of a few files of each folder, to tell a format by."""
    by_folder = defaultdict(list)
    for entry in listing.tree.files.entries_of(paths):
        if entry.size:
            by_folder[entry.path.rpartition("/")[0]].append(entry)
    for entries in by_folder.values():
        for entry in entries[:: len(entries) // _SAMPLE + 1]:
            yield entry.path, head_of(entry)


def head_of(entry: Entry) -> bytes:
    """The first bytes of a file, read without the rest where that is possible."""
    volume = entry.volume
    if entry.size > _HEAD_BYTES and isinstance(volume, Folder):
        return volume.store.read(volume.inner(entry), 0, _HEAD_BYTES)
    is_small = entry.size <= limits.LABEL_BYTES
    return (entry.read() if is_small else next(volume.blocks(entry), b""))[:_HEAD_BYTES]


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


def read_each(entries: Sequence[Entry], read: Callable[[Entry], T]) -> Iterator[tuple[Entry, T]]:
    """Each entry with what `read` gives for it, in order. Remote files are read side by side."""
    with progress("Reading labels", len(entries), "file") as advance:
        results = map_ahead(read, entries, threads_for(entries), lambda entry: entry.size)
        for pair in zip(entries, results, strict=True):
            yield pair
            advance(1)


def split_by_folders(label: str, image: str = "") -> str | None:
    """The split that a label file's folders name, or else its image's."""
    return folder_split(label.split("/")[:-1]) or folder_split(image.split("/")[:-1])


def without_ending(path: str) -> str:
    return posixpath.splitext(path)[0]


def stem_key(name: str) -> str:
    """The folded stem of an image's name, which may lack its ending though the stem has dots."""
    base = folded(name.replace("\\", "/").rpartition("/")[2])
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


def _joined(folder: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))


def _closeness(label: str, image: str) -> tuple[int, int]:
    """How many folders' names the two share, and how many of them from the top."""
    return _folders_shared(label.rpartition("/")[0], image.rpartition("/")[0])


@lru_cache(maxsize=1024)
def _folders_shared(a: str, b: str) -> tuple[int, int]:
    ours, theirs = a.split("/"), b.split("/")
    return len(set(ours) & set(theirs)), len(posixpath.commonprefix([ours, theirs]))


class ImageIndex:
    """A source's image files, or those in the folders that `--images` names."""

    def __init__(self, listing: Listing) -> None:
        self._given = [(as_prefix(item.path), item.split) for item in listing.images]
        paths = files_ending(listing, *ENDINGS)
        if not paths and listing.unpack_image_zips():
            paths = files_ending(listing, *ENDINGS)
        folders = tuple(folder for folder, _ in self._given) or ("",)
        self.paths = [path for path in paths if path.startswith(folders)]
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        # A place is a path without its ending.
        self._by_place: dict[str, list[str]] = defaultdict(list)
        for path in self.paths:
            self._by_stem[stem_key(path)].append(path)
            self._by_place[without_ending(path)].append(path)
        # For each folder of label files, and of images: how close its closest pair is.
        self._of_labels: dict[str, tuple[int, int]] = {}
        self._of_images: dict[str, tuple[int, int]] = {}
        # The folders of label files and of images that a format's own rules have paired.
        self._partners: set[tuple[str, ...]] = set()
        self._merit = cache(self._find_merit)

    def given_split(self, path: str) -> str | None:
        """The split that `--images` gives to the folder of an image."""
        return next((split for folder, split in self._given if path.startswith(folder)), None)

    def has_stem(self, label: str) -> bool:
        """Whether any image has a label file's stem."""
        return stem_key(without_ending(label)) in self._by_stem

    def pair(self, labels: Sequence[str], known: Mapping[str, str]) -> dict[str, list[str]]:
        """The images that each label file's own stem fits, with the closest pairs first.

        `known` has the label files of the images that a format's own rules have paired.
        """
        fits = {label: self._by_own_stem(label) for label in labels}
        ranks = {label: _closeness(label, found[0]) for label, found in fits.items() if found}
        pairs = [(label, image, _CERTAIN) for image, label in known.items()]
        self._partners = {tuple(map(posixpath.dirname, pair[:2])) for pair in pairs}
        pairs += ((label, fits[label][0], rank) for label, rank in ranks.items())
        for label, image, rank in pairs:
            for closest, path in ((self._of_labels, label), (self._of_images, image)):
                folder = path.rpartition("/")[0]
                closest[folder] = max(closest.get(folder, rank), rank)
        ordered = sorted(labels, key=lambda label: ranks.get(label, ()), reverse=True)
        return {label: self._not_of_others(label, fits[label]) for label in ordered}

    def named_in(self, label: str, name: str) -> list[str]:
        """The images that fit the name which a label file gives its own."""
        near = posixpath.dirname(label)
        fits = self.named(name, near)
        return fits if fits == [_joined(near, name)] else self._not_of_others(label, fits)

    def _by_own_stem(self, label: str) -> list[str]:
        place = without_ending(label)
        parent, folder = posixpath.split(posixpath.dirname(label))
        # VOC's usual place saves a search, which is slow if many videos have frames of one name.
        if folder == "Annotations":
            usual = posixpath.join(parent, "JPEGImages", posixpath.basename(place))
            place = usual if usual in self._by_place else place
        return self._by_place.get(place) or self.named(place, posixpath.dirname(label))

    def _not_of_others(self, label: str, fits: list[str]) -> list[str]:
        """The fits that are not another set's: a namesake there is not the image that was lost."""
        own = label.rpartition("/")[0]

        def is_others(image: str) -> bool:
            folder, rank = image.rpartition("/")[0], _closeness(label, image)
            is_far = min(own.count("/"), folder.count("/")) > rank[1]
            has_closer = self._of_labels.get(own, rank) > rank
            is_spoken_for = folder != own and self._of_images.get(folder, rank) > rank
            return is_spoken_for and (has_closer or is_far) and (own, folder) not in self._partners

        return [image for image in fits if not is_others(image)]

    def named(self, name: str, near: str) -> list[str]:
        """The files that fit a name best, as a file in the folder `near` writes it."""
        exact = _joined(near, name)
        if exact in self._by_place.get(without_ending(exact), ()):
            return [exact]
        *folders, base = path_parts(name) or [""]
        named, merits = "/".join(folders) or near, {}
        namesakes = (self._by_stem.get(stem_key(own)) for own in spellings(base))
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
