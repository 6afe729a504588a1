"""What the readers of YOLO, VOC and LabelMe share.

A format is a `LabelReader`, which has its files read on all cores and yields a `LabelledImage` at a
time. `LabelReader.read` gives them ids and spools each split's records, which the join then takes
as it takes a COCO file's.
"""

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from cocoshard.base import limits
from cocoshard.base.errors import NoRowsError
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.process import TempFolder, gc_paused
from cocoshard.base.progress import progress
from cocoshard.base.split_names import split_order
from cocoshard.base.text import as_unicode, counted, listed, shown
from cocoshard.base.values import Record, dump_bytes, loads
from cocoshard.base.workers import WORTH_HELPERS, current_pool, spread
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import derived_id
from cocoshard.sources.coco.layout import is_annotation_folder
from cocoshard.sources.coco.survey import RecordFile
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import (
    Entries,
    Entry,
    are_local,
    ask_for,
    read_entries,
    require_small,
)
from cocoshard.sources.label_index import ImageIndex, Pairs
from cocoshard.sources.label_records import LabelledImage, PackedLabels, RecordSpool, shared_folder
from cocoshard.sources.labels import (
    KEPT,
    chosen_files,
    folder_of,
    given_splits,
    head_of,
    heads_of,
    keep,
    kept_bytes,
    samples,
    split_by_folders,
)
from cocoshard.storage.faults import explained

T = TypeVar("T")
R = TypeVar("R")

# So many label files take longer to read than a helper does to start.
MANY_FILES = 3000
# A core takes a lot of about so many bytes, in which each file counts for some more.
_LOT_BYTES, _FILE_BYTES = 4 << 20, 4000


class LabelReader(ABC):
    """Reads a source that has a label file for each image. `registry.py` lists the subclasses."""

    # The format's name for `--source-format`, and the ending of its label files.
    name: ClassVar[str]
    ending: ClassVar[str]

    def __init__(self, listing: Listing, report: Report, note: Note) -> None:
        self.listing, self._report, self.note = listing, report, note
        self.index = ImageIndex(listing)
        self.files = listing.tree.files
        # The label files that may be read, and the splits that are given to some.
        self.chosen = chosen_files(listing, self.ending)
        self.given = given_splits(listing, self.ending)
        sizes = self.files.entries.sizes[self.files.find(self.chosen)]
        is_large = len(sizes) >= MANY_FILES or sizes.sum() >= WORTH_HELPERS
        self._is_heavy = bool(is_large) and are_local(self.files.entries)
        if self._is_heavy:  # They start while the files are paired.
            current_pool().start(int(_cut(sizes)[-1]), type(self).__module__)
        self._kept: dict[str, dict[str, Record]] = {"shared": {}, "unused": {}}
        # What the source says of itself, for an export. It outlasts the files that said it.
        self.settings: Record = {}
        # Why the first label file that gives no row does not.
        self._first_loss = ""
        # The files other than images that have been read, or that a problem speaks of.
        self.used: list[Collection[str]] = []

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
        # A number for each class's key, in the order of their first use.
        classes: dict[Any, int] = defaultdict(count().__next__)
        spools: dict[str, RecordSpool] = defaultdict(lambda: RecordSpool(folder, classes))
        ids = array("q")
        for image in self.images():
            if not image.labels.faults or self._report_faults(image):
                spools[image.split or "train"].add(image, len(ids))
                # The id follows from the path alone, so a new image moves no other to a new shard.
                ids.append(derived_id(image.path) >> 1)
        for spool in spools.values():
            spool.flush()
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
        category_ids = indices(categories[key]["id"] for key in classes)
        return self._record_files(spools, _made_distinct(np.array(ids)), category_ids, tables)

    def in_lots(
        self, read: Callable[[T], Iterable[R]], sizes: Indices, lot_at: Callable[[Indices], T]
    ) -> Iterator[R]:
        """What `read` gives for some files of these sizes, in order and on all cores.

        It is given a lot at a time, which `lot_at` makes from positions. Both must pickle.
        """
        # Remote files stay in this process, and need long lots to be fetched side by side.
        cuts = np.flatnonzero(np.diff(_cut(sizes) // (1 if self._is_heavy else 8))) + 1
        parts = np.split(np.arange(len(sizes)), cuts) if len(sizes) else []
        own = map(lot_at, parts)
        results = spread(partial(_listed, read), own) if self._is_heavy else (read(n) for n in own)
        with progress("Reading labels", len(sizes), "file") as advance, closing(results):
            for part, result in zip(parts, results, strict=True):
                yield from result
                advance(len(part))

    def heads(self, paths: Iterable[str]) -> Iterator[bytes]:
        entries = self.files.entries_of(paths)
        return self.in_lots(heads_of, entries.sizes, entries.take)

    def bytes_of(self, labels: PackedLabels) -> bytes:
        """The label file that was packed. It is read again only if its copy lacks an image."""
        kept = labels.label_file()
        return self.files[labels.path].read() if "image_at" in kept else kept_bytes(kept)

    def _report_faults(self, image: LabelledImage) -> bool:
        """Whether an image stays. One none of whose objects can be read is no background."""
        labels = image.labels
        for place, message, code in labels.faults:
            self.report(code, labels.path, place, message)
        lost = [f.message for f in labels.faults if f.code == Code.UNREADABLE_ANNOTATION]
        if labels.classes or not lost:
            return True
        cause = lost[0].replace(" is left out", "", 1)
        why = f"none of it can be read ({cause}), and {image.path} goes with it"
        self.leave_out(
            Code.UNREADABLE_ANNOTATION, as_unicode(labels.path), self.bytes_of(labels), why
        )
        return False

    def _record_files(
        self, spools: dict[str, RecordSpool], ids: Indices, category_ids: Indices, tables: Record
    ) -> Iterator[RecordFile]:
        names = {s: f"{shared_folder(own.label_bounds)}*{self.ending}" for s, own in spools.items()}
        for number, split in enumerate(sorted(spools, key=split_order)):
            spool, name = spools[split], names[split]
            if list(names.values()).count(name) > 1 or not spool.label_bounds:
                name = f"{name} ({split})"
            kept: Record = {"format": self.name, **self.settings}
            if spool.label_bounds:
                kept["example"] = spool.label_bounds[0]
            if number == 0:
                kept |= {kind: [own[p] for p in sorted(own)] for kind, own in self._kept.items()}
            text, spans = spool.finish(name, ids, category_ids)
            members = {**tables, KEPT: kept, **spans}
            yield RecordFile(text, members, split if spool.is_named else None, spool.image_folder)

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
        entries = self.files.entries_of(paths)
        require_small(entries, limits.LABEL_BYTES)
        contents = list(read_entries(entries))
        self.used.append(paths)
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
        self.used.append([path])
        self._first_loss = self._first_loss or as_unicode(f" For one, {path} is left out: {why}.")
        self.report(code, path, path, f"it is left out: {why}", self.split_of(path) or "train")

    def split_of(self, path: str) -> str | None:
        """The split of a label file that gives no row."""
        return self.given.get(path) or split_by_folders(path)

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

    # Whether a file that starts so is in this format.
    starts_like: "staticmethod[[bytes], bool]"

    def __init__(self, listing: Listing, report: Report, note: Note) -> None:
        super().__init__(listing, report, note)
        # The images that each file's own stem fits. The closest pairs come first, so that a stale
        # name inside one file cannot take another file's image.
        self._by_stem = self.index.pair(self.chosen)
        # The label file of each image that has been claimed.
        self.owners: dict[str, str] = {}
        self.used.append(self.owners.values())
        # The images that a problem speaks of.
        self._accounted: set[str] = set()

    @classmethod
    def detect(cls, listing: Listing) -> bool:
        heads = samples(listing, chosen_files(listing, cls.ending))
        return any(cls.starts_like(head) for _, head in heads)

    def read_files(
        self,
        parse: Callable[[bytes], T | None],
        finish: Callable[[Entry, bytes, T, Any], R],
        companions: Callable[[Pairs], list[Any]],
        small: int,
        limit: int,
    ) -> Iterator[tuple[str, list[str], R]]:
        """Each label file's path, the images that its stem fits, and what `finish` makes of it.

        `parse` gives None for another program's file, and raises `ValueError` for a damaged one.
        `finish` gets the file, its bytes, its content, and its item of the `companions`.
        A file of `small` bytes or more is read only if something says that it is a label file.
        """
        entries = self.files.entries_of(self._by_stem.labels)
        is_read = entries.sizes < small
        is_read[~is_read] = [
            self.index.has_stem(entry.path) or self.starts_like(head_of(entry))
            for entry in entries.take(np.flatnonzero(~is_read))
        ]
        positions = np.flatnonzero(is_read)
        entries, pairs = entries.take(positions), self._by_stem.take(positions)
        require_small(entries, limit)
        results = self.in_lots(
            partial(_read_lot, parse, finish),
            entries.sizes,
            lambda at: (entries.take(at), companions(pairs.take(at))),
        )
        for (path, fits), result in zip(pairs.items(), results, strict=True):
            if isinstance(result, _Damaged):
                if self.index.has_stem(path) or self.starts_like(result.data):
                    self._accounted.update(fits)  # Their rows would wrongly have no objects.
                    self.leave_out(Code.UNREADABLE_ANNOTATION, path, *result)
            elif result is not None:
                yield path, fits, result

    def claim(self, labels: PackedLabels, fits: Sequence[str]) -> str | None:
        """The one image that fits a label file, if it is still free. Else the file is left out."""
        if len(fits) != 1:
            self._accounted.update(fits)
            self.leave_unpaired(labels.path, self.bytes_of(labels), fits)
        elif (owner := self.owners.setdefault(fits[0], labels.path)) != labels.path:
            why = f"its image {fits[0]} has the labels of {owner}; --annotations chooses the folder"
            self.leave_out(Code.CONFLICTING_ANNOTATION, labels.path, self.bytes_of(labels), why)
        else:
            return fits[0]
        return None

    def report_unlabelled(self) -> None:
        """Report the images that have no label file, in a folder whose others do."""
        others = [p for p in self.index.paths if p not in self.owners and p not in self._accounted]
        folders = set(map(folder_of, self.owners if others else ()))
        for path in others:
            if folder_of(path) in folders:
                self.report_unlabelled_image(path, f"it has no {self.ending} file", None)


class _Damaged(NamedTuple):
    data: bytes
    why: str


def _read_lot(
    parse: Callable[[bytes], T | None],
    finish: Callable[[Entry, bytes, T, Any], R],
    lot: tuple[Entries, list[Any]],
) -> Iterator[R | _Damaged | None]:
    entries = list(lot[0])
    # A label file that is larger than its image may hold it, and is then compared with it.
    ask_for(
        [b for a, b in zip(entries, lot[1], strict=True) if type(b) is Entry and b.size < a.size]
    )
    for entry, data, companion in zip(entries, read_entries(entries), lot[1], strict=True):
        try:
            content = parse(data)
        except ValueError as error:
            yield _Damaged(data, str(error))
        else:
            yield None if content is None else finish(entry, data, content, companion)


@gc_paused()
def _listed(read: Callable[[T], Iterable[R]], lot: T) -> list[R]:
    return list(read(lot))


def _cut(sizes: Indices) -> Indices:
    """The number of each file's lot."""
    return np.cumsum(sizes + _FILE_BYTES) // _LOT_BYTES


def _made_distinct(ids: Indices) -> Indices:
    """The ids, with the next free number for each that an earlier one equals."""
    if not np.diff(np.sort(ids)).all():
        taken: set[int] = set()
        for position, own in enumerate(ids.tolist()):
            ids[position] = free = next(n for n in count(own) if n not in taken)
            taken.add(free)
    return ids
