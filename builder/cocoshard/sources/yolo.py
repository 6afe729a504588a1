"""YOLO: a row for each image, with the objects of its label file."""

import posixpath
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base import limits
from cocoshard.base.errors import NoRowsError, SourceError
from cocoshard.base.packed import Indices, Mask, Texts, TextSpool, lots, unload
from cocoshard.base.problems import Code, Note, Report
from cocoshard.base.split_names import split_name
from cocoshard.base.text import counted, shown, words_of
from cocoshard.base.values import Record
from cocoshard.rows.arrays import indices
from cocoshard.sources.files.image_names import as_prefix
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import read_entries, require_small
from cocoshard.sources.label_index import ImageIndex
from cocoshard.sources.label_reader import LabelReader
from cocoshard.sources.label_records import LabelledImage
from cocoshard.sources.labels import (
    NAMES_FILE,
    chosen_files,
    files_ending,
    folder_of,
    lines_of,
    samples,
    split_by_folders,
    stem_key,
    without_ending,
)
from cocoshard.sources.unread import MASKS, may_be_labels, unread_files
from cocoshard.sources.yolo_config import categories_of, divide, find_configs, names_files, names_in
from cocoshard.sources.yolo_files import LONG, PLAIN, Lot, Packer, read_texts
from cocoshard.sources.yolo_rows import Reading, choose_reading, looks_like_labels, parse_rows

_LABELS = ("labels", "Labels")
_CVAT_FOLDER = re.compile(r"(?:^|/)obj_(\w+)_data/")
# This many of the files with more than boxes, from all over the source, decide how it is read.
_JUDGED_FILES = 1000


class YoloReader(LabelReader):
    """Images are known by their positions in the index, and label files by theirs in `files`."""

    name, ending = "yolo", ".txt"

    def __init__(self, listing: Listing, report: Report, note: Note) -> None:
        super().__init__(listing, report, note)
        configs = list(find_configs(listing))
        self._division = divide(listing, self.index, configs, note)
        config = self._config = self._division.config
        if config.channels:
            self.settings["channels"] = config.channels
        self._lost_splits = {stem_key(line): split for _, line, split, _ in self._division.lost}
        self._images = self.files.find(self.index.paths)
        # Each image's label file, or -1. `a.jpg` and `a.png` share one.
        self._labels = np.full(len(self._images), -1)
        # The images that have one, in the order in which they got it.
        self._paired = indices(())
        # Label files with no image of their own, and the images that fit each.
        self._unpaired: dict[str, list[str]] = {}
        texts = self.files.find(may_be_labels(self.chosen))
        self._pair(np.setdiff1d(texts, self.files.find(Texts.of(self._division.lists))))
        labels = np.union1d(self._labels[self._paired], self.files.find(Texts.of(self._unpaired)))
        require_small(self.files.entries.take(labels), limits.LABEL_BYTES)
        if not len(labels):
            raise NoRowsError(
                f"{listing.location} has no YOLO label files: none in `labels/` where the images "
                "are in `images/`, or beside them. Give the folder that holds both."
            )
        texts = self.files.find(files_ending(listing, ".txt", ".names", ".labels"))
        others = list(self.files.paths_at(np.setdiff1d(texts, labels)))
        paths = names_files(others, config, self._folders_of(labels))
        config.names = config.names or names_in(listing, paths)
        self._named_count = max(config.names, default=-1) + 1
        self._most_classes = self._named_count + limits.UNNAMED_CLASSES
        # The uses of each class that has no name, and the file and line of its first.
        self._unnamed: Counter[int] = Counter()
        self._first_uses: dict[int, tuple[str, int]] = {}
        shared = [own.path for own in configs] + self._division.lists + paths
        shared += (path for path in others if NAMES_FILE.fullmatch(posixpath.basename(path)))
        shared += (p for p in files_ending(listing, "notes.json") if self.files[p].size < 1 << 20)
        self.keep_shared(list(dict.fromkeys(shared)))
        self.used.append(self.files.paths_at(labels))

    @classmethod
    def detect(cls, listing: Listing) -> bool:
        texts = may_be_labels(chosen_files(listing, ".txt"))
        if not texts:
            return False
        index, has_rows = ImageIndex(listing), False
        for path in (path for path, head in samples(listing, texts) if looks_like_labels(head)):
            # Other programs write rows of numbers too, but not there, or for each image.
            if "labels/" in path or _CVAT_FOLDER.search(path) or index.has_stem(path):
                return True
            has_rows = True
        if not (has_rows or index.have_stems(texts).any()):
            return False
        names = files_ending(listing, ".names", "classes.txt")
        return bool(names or next(find_configs(listing), None))

    def _folders_of(self, positions: Indices) -> set[str]:
        numbers = np.unique(self.files.folder_numbers(positions))
        return {self.files.folders[number][:-1] for number in numbers.tolist()}

    def _folder_pairs(self, images: Indices) -> tuple[list[tuple[str | None, str]], Indices]:
        """The distinct folders of some images' label files and their own, and each one's pair.

        A folder is empty or ends in "/", and is None where there is no label file.
        """
        folders, labels = self.files.folders, self._labels[images]
        theirs = np.where(labels < 0, -1, self.files.folder_numbers(labels))
        codes = theirs * len(folders) + self.files.folder_numbers(self._images[images])
        codes, numbers = np.unique(codes, return_inverse=True)
        pairs = (divmod(code, len(folders)) for code in codes.tolist())
        return [(None if a < 0 else folders[a], folders[b]) for a, b in pairs], numbers

    def _pair(self, texts: Indices) -> None:
        """Pair text files with images, by the trainers' own rules and then by stem alone."""
        self._pair_by_rules(texts)
        # Of the others, those are label files that lie in a folder of labels and are not prose.
        used = self._labels[self._paired]
        paths = self.files.paths_at(np.setdiff1d(texts, used))
        sampled = (path for path, head in samples(self.listing, paths) if looks_like_labels(head))
        folders = self._folders_of(used).union(map(folder_of, sampled))
        paths = Texts.of(path for path in paths if folder_of(path) in folders)
        is_label = self.index.have_stems(paths)
        heads = self.heads(paths.take(np.flatnonzero(~is_label)))
        is_label[~is_label] = list(map(_starts_like_a_row, heads))
        known = (((a or "")[:-1], b[:-1]) for a, b in self._folder_pairs(self._paired)[0])
        paired = array("q", self._paired.tobytes())
        for lot in lots(self.index.pair(paths.take(np.flatnonzero(is_label)), known).items()):
            labels = self.files.find(Texts.of(label for label, _ in lot)).tolist()
            found = self.index.paths.lookup.find(Texts.of(p for _, fits in lot for p in fits))
            positions = iter(found.tolist())
            for label, (path, fits) in zip(labels, lot, strict=True):
                images = [next(positions) for _ in fits]
                if len(set(map(without_ending, fits))) == 1 and self._labels[images[0]] < 0:
                    paired.extend(image for image in images if self._labels[image] < 0)
                    self._labels[images] = label
                else:
                    self._unpaired[path] = fits
        self._paired = np.array(paired)

    def _pair_by_rules(self, texts: Indices) -> None:
        # Of `a.TXT` and `a.txt` the last counts, and Arrow finds the first.
        places = Texts.of(map(without_ending, self.files.paths_at(texts := texts[::-1])))
        stems, folders = self.index.places.split_paths()[1], self.files.folder_numbers(self._images)
        held = set(map(as_prefix, self._folders_of(texts)))
        choices = [[p for p in _label_folders(own[:-1]) if p in held] for own in self.files.folders]
        counts = indices(map(len, choices))[folders]
        for turn in range(counts.max(initial=0)):
            images = np.flatnonzero((self._labels < 0) & (counts > turn))
            prefixes = Texts.of("".join(own[turn : turn + 1]) for own in choices)
            parts = prefixes.take(folders[images]).array, stems.take(images).array
            wanted = pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))
            found = pc.index_in(wanted, places.array).fill_null(-1).to_numpy()
            self._labels[images] = np.where(found < 0, -1, texts[found])
        self._paired = np.flatnonzero(self._labels >= 0)

    def images(self) -> Iterator[LabelledImage]:
        images, splits = self._splits()
        self._report_left_out(images)
        is_kept = self._undoubted(images, splits)
        images, splits = images[is_kept], splits[is_kept]
        # The label files wait, since any may decide their reading. The first item stands for none.
        labels, spool, forms = self._labels[images], TextSpool(), array("b", [PLAIN])
        entries = self.files.entries.take(labels[labels >= 0])
        spool.add([""])
        for contents, own in self.in_lots(read_texts, entries.sizes, entries.take):
            spool.add(contents)
            forms.extend(own)
        texts, files = spool.finish(), Texts.joined([Texts.of([""]), entries.paths])
        places = np.where(labels < 0, 0, np.cumsum(labels >= 0))
        reading = self._reading(files, texts, np.flatnonzero(np.asarray(forms) == LONG))
        named = frozenset(number for number, name in self._config.names.items() if name)
        packer = Packer(reading, self.listing.options.exif, named, self._most_classes)

        def lot_at(at: Indices) -> Lot:
            unload()
            pictures, own = self.files.entries.take(self._images[images[at]]), places[at]
            return Lot(pictures, files.take(own), texts.take(own), np.asarray(forms)[own].tolist())

        results = self.in_lots(packer.pack, texts.lengths()[places], lot_at)
        paths = self.index.paths.take(images)
        for image, split, (packed, unnamed) in zip(paths, splits, results, strict=True):
            for label, line in unnamed:
                self._unnamed[label] += 1
                self._first_uses.setdefault(label, (packed.path, line))
            yield LabelledImage(image, split or None, packed)

    def _reading(self, files: Texts, texts: Texts, long: Indices) -> Reading:
        """The source's reading, by the rows of the `long` files, which have more than boxes."""
        judged, shape = long[:: len(long) // _JUDGED_FILES + 1].tolist(), self._config.keypoints
        rows = (parse_rows(files[n], texts.array[n].as_py(), self._most_classes)[0] for n in judged)
        longer = [row for own in rows for row in own if row.numbers[4:]]
        reading = choose_reading(longer, shape, self._config.last_number)
        if reading.refusal and 2 * len(long) > np.count_nonzero(texts.lengths()):
            raise SourceError(f"Most files have rows like {longer[0]}: {reading.refusal}.")
        if reading.first:
            self.note(f"Rows like {longer[0]} were read with a {reading.first} after the class.")
        if reading.keypoints and not shape:
            self.note(f"No YAML has a `kpt_shape`. Rows like {longer[0]} were read as poses.")
        return reading

    def categories(self, keys: Collection[int]) -> dict[int, Record]:
        count = max(self._named_count, max(keys, default=-1) + 1)
        # `nc` only counts where there are no names, since it is often stale.
        if not self._config.names:
            count = max(count, min(self._config.class_count, limits.UNNAMED_CLASSES))
        categories = categories_of(self._config, count, self.note)
        for number, uses in sorted(self._unnamed.items()):
            path, line = self._first_uses[number]
            message = (
                f"line {line} has the class {number}, which has no name; its "
                f"{counted(uses, 'object')} got {shown(categories[number]['name'])}. Name it in "
                f"{self._config.path or 'a classes.txt'}"
            )
            self.report(Code.UNKNOWN_CATEGORY, path, number, message)
        return categories

    def _splits(self) -> tuple[Indices, npt.NDArray[np.object_]]:
        """The images that become rows, and the split of each, or ""."""
        pairs, numbers = self._folder_pairs(np.arange(len(self._images)))
        folders = {folder for label_folder, folder in pairs if label_folder is not None}
        roots = set(map(_images_root, folders)) - {None}
        # Where --annotations chose some label files, the images of the rest are no backgrounds.
        is_part = len(self.chosen) < len(files_ending(self.listing, ".txt"))

        def each(value: Callable[[str, str], object], kind: type) -> npt.NDArray[Any]:
            return np.array([value(a or "", b) for a, b in pairs], kind)[numbers]

        def is_among(_: str, folder: str) -> bool:
            root = None if folder in folders else _images_root(folder)
            return folder in folders or bool(root and (root in roots or split_by_folders(folder)))

        # Any of these may have objects, so none can be called a background.
        doubted = Texts.of(image for fits in self._unpaired.values() for image in fits)
        is_doubted = each(lambda _, folder: is_part and folder not in folders, bool)
        is_doubted[self.index.paths.lookup.find(doubted)] = True
        is_bare, listed = self._labels < 0, self._division.splits
        is_row = listed != "" if listed.any() else each(is_among, bool)
        if len(others := np.flatnonzero(is_bare & ~is_doubted & ~is_row)):
            self.note(
                f"Passed over: {counted(len(others), 'image')} with no label file and in no "
                f"split, such as {shown(self.index.paths[others[0]])}."
            )
        of_files = np.full(len(self.files) + 1, "", object)
        of_files[self.files.find(Texts.of(self.given))] = [own or "" for own in self.given.values()]
        splits = np.array([_folders_split(a, b) or "" for a, b in pairs], object)[numbers]
        of_folders = each(lambda _, folder: self.index.given_split(folder) or "", object)
        for stronger in (listed, of_folders, of_files[self._labels]):
            splits = np.where(stronger == "", splits, stronger)
        images = np.flatnonzero(is_row & ~(is_bare & is_doubted))
        return images, splits[images]

    def _undoubted(self, images: Indices, splits: npt.NDArray[np.object_]) -> Mask:
        """False for the images with no label file that need not be backgrounds."""
        is_kept = self._labels[images] >= 0
        if not len(positions := np.flatnonzero(~is_kept)):
            return is_kept
        unread = unread_files(self.listing, self.used)
        bare = dict(zip(self.index.paths.take(images[positions]), positions.tolist(), strict=True))
        for mask in unread.get(MASKS, ()):
            bare.pop(mask, None)
        others = [path for kind, paths in unread.items() if kind.ending for path in paths]
        namesakes = {stem_key(without_ending(path)): path for path in others}
        # A file that has no image's name holds the labels of many, as COCO's does.
        has_whole = not self.index.have_stems(Texts.of(others)).all()
        labelled = {split or "train" for split in set(splits[is_kept])}
        strays, label_folders = self._strays(list(bare)), cache(_label_folders)
        for image, position in bare.items():
            split = splits[position] or "train"
            folder, stem = posixpath.split(without_ending(image))
            places = (f"{prefix}{stem}.txt" for prefix in label_folders(folder))
            if other := namesakes.get(stem_key(image)) or strays.get(image):
                why = f"it has no label file, and {other} may hold its objects"
            elif split not in labelled and (split != "test" or has_whole):
                why = f"no image of the {split} split has a label file"
            elif not (why := next(filter(None, map(self.listing.tree.why_unreadable, places)), "")):
                is_kept[position] = True
                continue
            self.report_unlabelled_image(image, why, split)
        return is_kept

    def _strays(self, bare: list[str]) -> dict[str, str]:
        """For each of these images, a label file that no image fits and that may be its own.

        One may be where their names are alike, or where the folder has one for each such image.
        """
        lost, by_folder, found = defaultdict(list), defaultdict(list), {}
        for path, fits in self._unpaired.items():
            if not fits and self.files[path].size:
                lost[as_prefix(posixpath.dirname(path))].append(path)
        for image in bare if lost else ():
            by_folder[posixpath.dirname(image)].append(image)
        pairs, numbers = self._folder_pairs(self._paired[: None if lost else 0])
        usual = {pairs[number][1][:-1]: pairs[number][0] or "" for number in numbers.tolist()}
        for folder, images in by_folder.items():
            prefixes = {*_label_folders(folder), as_prefix(usual.get(folder, folder))}
            paths = sorted(path for prefix in prefixes for path in lost.get(prefix, ()))
            names = {_name_parts(path)[0]: path for path in paths}
            parts = {part: path for path in paths for part in _name_parts(path)}
            for image in images:
                own = _name_parts(image)
                alike = parts.get(own[0]) or next(filter(None, map(names.get, own)), None)
                if alike or len(paths) >= len(images):
                    found[image] = alike or paths[0]
        return found

    def split_of(self, path: str) -> str | None:
        return self._lost_splits.get(stem_key(without_ending(path))) or _folders_split(path)

    def _report_left_out(self, rows: Indices) -> None:
        """Report the label files and the lists' lines that give no row."""
        division = self._division
        images = self._paired[~np.isin(self._labels[self._paired], self._labels[rows])]
        labels = self.files.paths_at(self._labels[images])
        unlisted = dict(zip(labels, self.index.paths.take(images), strict=True))
        paths = [*unlisted, *self._unpaired]
        for path, data in zip(paths, read_entries(self.files.entries_of(paths)), strict=True):
            if path in unlisted:
                why = f"no split lists its image {unlisted[path]}"
                self.leave_out(Code.UNLISTED_IMAGE, path, data, why)
            elif len(set(map(without_ending, fits := self._unpaired[path]))) == 1:
                owner = self._labels[self.index.paths.lookup.positions(fits[0])[0]]
                why = f"its image {fits[0]} has the labels of {self.files.entries.paths[owner]}"
                self.leave_out(Code.CONFLICTING_ANNOTATION, path, data, why)
            else:
                self.leave_unpaired(path, data, fits)
        told = {stem_key(without_ending(path)) for path in self._unpaired}
        for path, line, split, fits in division.lost:
            if stem_key(line) not in told:
                self.report_line(path, line, fits, split)
        for (first, second), count in division.repeated.items():
            self.report_repeats(self._config.path or division.lists[0], count, first, second)


def _images_root(folder: str) -> str | None:
    """The path up to a folder's last `images`, if it has one."""
    match = re.match(r"(.*/)?images(?=/|$)", folder, re.IGNORECASE)
    return match[0] if match else None


def _folders_split(label: str | None, image: str = "") -> str | None:
    """The split that the folders in a label file's path name, or else those in its image's."""
    subset = _CVAT_FOLDER.search(image if label is None else label)
    return split_name(subset[1]) if subset else split_by_folders(label or "", image)


def _label_folders(folder: str) -> list[str]:
    """The folders in which trainers look for the labels of a folder of images, in order."""
    parts = folder.split("/")

    def renamed(name: str) -> list[str]:
        last = [n for n, part in enumerate(parts) if part.lower() == name][-1:]
        return ["/".join([*parts[:n], new, *parts[n + 1 :]]) for n in last for new in _LABELS]

    return [as_prefix(own) for own in (*renamed("images"), folder, *renamed("jpegimages"))]


def _starts_like_a_row(head: bytes) -> bool:
    first = next(filter(str.strip, lines_of(head[:1024])), "0 0")
    return bool(re.match(r"\s*[\d.-]+[\s,;]+[\d.-]+", first)) or looks_like_labels(head)


def _name_parts(path: str) -> list[tuple[str, ...]]:
    """The words of a file's stem that survive a renaming, and then each start and end of them."""
    words = tuple(w.lstrip("0") for w in words_of(stem_key(without_ending(path))) if w.isascii())
    return [words, *(part for n in range(1, len(words)) for part in (words[:n], words[n:]))]
