"""YOLO: a row for each image, with the objects of its label file."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from tempfile import SpooledTemporaryFile

from cocoshard.base import limits
from cocoshard.base.errors import NoRowsError, SourceError
from cocoshard.base.problems import Code, Note, Report
from cocoshard.base.split_names import split_name
from cocoshard.base.text import counted, shown, words_of
from cocoshard.base.values import Record
from cocoshard.rows.image_header import Header
from cocoshard.sources.files.image_names import as_prefix
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import Entry, read_entries, require_small
from cocoshard.sources.labels import (
    Fault,
    ImageIndex,
    LabelledImage,
    LabelReader,
    Labels,
    chosen_files,
    files_ending,
    head_of,
    header_of,
    keep,
    labelled_size,
    lines_of,
    read_each,
    samples,
    split_by_folders,
    stem_key,
    without_ending,
)
from cocoshard.sources.unread import MASKS, may_be_label, unread_files
from cocoshard.sources.yolo_config import (
    NAMES_FILE,
    categories_of,
    divide,
    find_configs,
    names_files,
    names_in,
)
from cocoshard.sources.yolo_rows import Reading, Row, choose_reading, looks_like_labels, parse_rows
from cocoshard.storage.faults import explained

_LABELS = ("labels", "Labels")
_CVAT_FOLDER = re.compile(r"(?:^|/)obj_(\w+)_data/")
_LONG_ROW = re.compile(r"\s*(\S+\s+){5}\S")
# This many of the files with more than boxes, from all over the source, decide how it is read.
_JUDGED_FILES = 1000


class YoloReader(LabelReader):
    name, ending = "yolo", ".txt"

    def __init__(self, listing: Listing, report: Report, note: Note) -> None:
        super().__init__(listing, report, note)
        configs = list(find_configs(listing))
        self._division = divide(listing, self.index, configs, note)
        config = self._config = self._division.config
        if config.channels:
            self.settings["channels"] = config.channels
        self._lost_splits = {stem_key(line): split for _, line, split, _ in self._division.lost}
        # Each image's label file. `a.jpg` and `a.png` share one.
        self._labels: dict[str, str] = {}
        # Label files with no image of their own, and the images that fit each.
        self._unpaired: dict[str, list[str]] = {}
        self._pair(sorted(filter(may_be_label, self.chosen.keys() - self._division.lists)))
        labels = {*self._labels.values(), *self._unpaired}
        require_small(map(self.files.__getitem__, sorted(labels)), limits.LABEL_BYTES)
        if not labels:
            raise NoRowsError(
                f"{listing.location} has no YOLO label files: none in `labels/` where the images "
                "are in `images/`, or beside them. Give the folder that holds both."
            )
        others = [p for p in files_ending(listing, ".txt", ".names", ".labels") if p not in labels]
        paths = names_files(others, config, set(map(posixpath.dirname, labels)))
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
        self.used |= labels

    @classmethod
    def detect(cls, listing: Listing) -> bool:
        texts = [path for path in chosen_files(listing, ".txt") if may_be_label(path)]
        if not texts:
            return False
        index, has_rows = ImageIndex(listing), False
        for path in (path for path, head in samples(listing, texts) if looks_like_labels(head)):
            # Other programs write rows of numbers too, but not there, or for each image.
            if index.has_stem(path) or "labels/" in path or _CVAT_FOLDER.search(path):
                return True
            has_rows = True
        if not (has_rows or any(map(index.has_stem, texts))):
            return False
        names = files_ending(listing, ".names", "classes.txt")
        return bool(names or next(find_configs(listing), None))

    def _pair(self, texts: list[str]) -> None:
        """Pair text files with images, by the trainers' own rules and then by stem alone."""
        index, places = self.index, {without_ending(path): path for path in texts}
        folders_for = cache(_label_folders)
        for image in index.paths:
            folder, _, stem = without_ending(image).rpartition("/")
            found = (places.get(prefix + stem) for prefix in folders_for(folder))
            if label := next(filter(None, found), None):
                self._labels[image] = label
        # Of the others, those are label files that lie in a folder of labels and are not prose.
        used = set(self._labels.values())
        texts = [path for path in texts if path not in used]
        sampled = (path for path, head in samples(self.listing, texts) if looks_like_labels(head))
        folders = set(map(posixpath.dirname, (*used, *sampled)))
        texts = [path for path in texts if posixpath.dirname(path) in folders]
        heads = read_each([self.files[p] for p in texts if not index.has_stem(p)], head_of)
        prose = {entry.path for entry, head in heads if not _starts_like_a_row(head)}
        for label, fits in index.pair([p for p in texts if p not in prose], self._labels).items():
            if len(set(map(without_ending, fits))) == 1 and fits[0] not in self._labels:
                self._labels |= dict.fromkeys(fits, label)
            else:
                self._unpaired[label] = fits

    def images(self) -> Iterator[LabelledImage]:
        splits = self._splits()
        self._report_left_out(splits)
        self._leave_out_doubted(splits)
        entries = [self.files[self._labels[image]] for image in splits if image in self._labels]
        # The label files wait here until all have been seen, since any may decide their reading.
        with SpooledTemporaryFile(1 << 22) as spool:
            longer = []
            for entry, data in read_each(entries, Entry.read):
                if any(map(_LONG_ROW.match, lines_of(data))):
                    longer.append((spool.tell(), entry))
                with explained("write", "the temporary folder"):
                    spool.write(data)
            rows = []
            for start, entry in longer[:: len(longer) // _JUDGED_FILES + 1]:
                spool.seek(start)
                rows += parse_rows(entry.path, spool.read(entry.size), self._most_classes)[0]
            reading = self._reading(rows, 2 * len(longer) > sum(e.size > 0 for e in entries))
            del rows
            spool.seek(0)
            for entry, header in read_each([self.files[path] for path in splits], header_of):
                label = self._labels.get(entry.path)
                data = spool.read(self.files[label].size) if label else b""
                yield self._labelled(entry.path, splits[entry.path], header, data, reading)

    def _reading(self, rows: list[Row], are_most_files: bool) -> Reading:
        """The source's reading, by the rows of files that have more than boxes."""
        longer, shape = [row for row in rows if row.numbers[4:]], self._config.keypoints
        reading = choose_reading(longer, shape)
        if reading.refusal and are_most_files:
            raise SourceError(f"Most files have rows like {longer[0]}: {reading.refusal}.")
        if reading.first:
            self.note(f"Rows like {longer[0]} were read with a {reading.first} after the class.")
        if reading.keypoints and not shape:
            self.note(f"No YAML has a `kpt_shape`. Rows like {longer[0]} were read as poses.")
        return reading

    def _labelled(
        self, image: str, split: str | None, header: Header | None, data: bytes, reading: Reading
    ) -> LabelledImage:
        path = self._labels.get(image, "")
        label_file = keep(path, data) if path else {}
        if header is None:  # Reading its row will report it, with the cause.
            return LabelledImage(image, split, label_file, Labels())
        rows, faults = parse_rows(path, data, self._most_classes)
        size, objects = labelled_size(header, self.listing.options.exif), []
        for _, line, label, numbers, _ in rows:
            try:
                found = reading.object_of(numbers, size)
            except ValueError as error:
                faults.append(Fault(line, f"line {line} is left out: {error}"))
                continue
            found.update(category_id=label, id=line)
            objects.append(found)
            if not self._config.names.get(label):
                self._unnamed[label] += 1
                self._first_uses.setdefault(label, (path, line))
        if header.orientation != 1:
            label_file["as_displayed"] = True
        labels = Labels({"width": size[0], "height": size[1]}, objects, sorted(faults))
        return LabelledImage(image, split, label_file, labels)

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

    def _splits(self) -> dict[str, str | None]:
        """The images that become rows, each with its split."""
        labels, listed_splits = self._labels, self._division.splits
        folders = set(map(posixpath.dirname, labels))
        roots = set(map(_images_root, folders)) - {None}
        # Where --annotations chose some label files, the images of the rest are no backgrounds.
        is_part = len(self.chosen) < len(files_ending(self.listing, ".txt"))
        # Any of these may have objects, so none can be called a background.
        doubted = {image for fits in self._unpaired.values() for image in fits}
        splits, others = {}, []
        for image in self.index.paths:
            label, folder = labels.get(image, ""), posixpath.dirname(image)
            root = None if folder in folders else _images_root(folder)
            is_among = folder in folders or (root and (root in roots or split_by_folders(image)))
            if not label and (image in doubted or (is_part and folder not in folders)):
                continue
            if image in listed_splits if listed_splits else is_among:
                given = self.chosen.get(label) or self.index.given_split(image)
                splits[image] = given or listed_splits.get(image) or _folders_split(label, image)
            elif not label:
                others.append(image)
        if others:
            self.note(
                f"Passed over: {counted(len(others), 'image')} with no label file and in no "
                f"split, such as {shown(others[0])}."
            )
        return splits

    def _leave_out_doubted(self, splits: dict[str, str | None]) -> None:
        """Take out the images with no label file that need not be backgrounds."""
        if not (bare := [image for image in splits if image not in self._labels]):
            return
        unread = unread_files(self.listing, self.used)
        for mask in set(unread.get(MASKS, ())).intersection(bare):
            del splits[mask]
        bare = [image for image in bare if image in splits]
        others = [path for kind, paths in unread.items() if kind.ending for path in paths]
        namesakes = {stem_key(without_ending(path)): path for path in others}
        # A file that has no image's name holds the labels of many, as COCO's does.
        whole = next((path for path in others if not self.index.has_stem(path)), None)
        labelled = {splits[image] or "train" for image in splits if image in self._labels}
        strays = self._strays(bare)
        for image in bare:
            split, (folder, stem) = splits[image] or "train", posixpath.split(without_ending(image))
            places = (f"{prefix}{stem}.txt" for prefix in _label_folders(folder))
            if other := namesakes.get(stem_key(image)) or strays.get(image):
                why = f"it has no label file, and {other} may hold its objects"
            elif split not in labelled and (split != "test" or whole):
                why = f"no image of the {split} split has a label file"
            elif not (why := next(filter(None, map(self.listing.tree.why_unreadable, places)), "")):
                continue
            del splits[image]
            self.report_unlabelled_image(image, why, split)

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
        usual = {posixpath.dirname(a): posixpath.dirname(b) for a, b in self._labels.items()}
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
        return self._lost_splits.get(stem_key(without_ending(path))) or _folders_split(path, "")

    def _report_left_out(self, splits: dict[str, str | None]) -> None:
        """Report the label files and the lists' lines that give no row."""
        used, division = set(map(self._labels.get, splits)), self._division
        unlisted = {label: image for image, label in self._labels.items() if label not in used}
        paths = [*unlisted, *self._unpaired]
        for path, data in zip(paths, read_entries([self.files[p] for p in paths]), strict=True):
            if path in unlisted:
                why = f"no split lists its image {unlisted[path]}"
                self.leave_out(Code.UNLISTED_IMAGE, path, data, why)
            elif len(set(map(without_ending, fits := self._unpaired[path]))) == 1:
                why = f"its image {fits[0]} has the labels of {self._labels[fits[0]]}"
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


def _folders_split(label: str, image: str) -> str | None:
    subset = _CVAT_FOLDER.search(label or image)
    return split_name(subset[1]) if subset else split_by_folders(label, image)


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
