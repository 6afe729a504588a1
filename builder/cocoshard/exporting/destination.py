"""An export's folder: nothing is written outside it, or over a file that no export wrote."""

import itertools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from cocoshard.base.errors import DatasetError
from cocoshard.base.packed import Texts, TextSet
from cocoshard.base.problems import Note
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.workers import for_each
from cocoshard.dataset.manifest import checksum
from cocoshard.dataset.shards import measure
from cocoshard.exporting.receipt import Receipt
from cocoshard.sources.files.tree import EXPORT_RECEIPT, path_parts
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

# The receipt says under this key, which is no path, what the last export was of.
_SUBJECT = ""
# Annotation files and tables have these endings.
_TEXTS = (".json", ".csv", ".txt", ".xml", ".yaml", ".yml", ".names", ".data")
# This finds a forbidden character, a last dot or space, or the first letter of a device's name.
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\x01-\x1f]|[. ]$|^(?=(con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]) *(\.|$)).', re.IGNORECASE
)


class Destination:
    """The folder that an export writes in, with a receipt of the files that exports wrote."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._listing = Texts.of(path for path, _ in store.walk())
        self._existing, self._written = TextSet(self._listing), TextSet()
        self._receipt = Receipt(store.read_if_present(EXPORT_RECEIPT))
        # Images that `--no-images` did not write, and that may stay from an earlier export.
        self._kept = TextSet()
        self._safe_folders: set[str] = set()
        # A cache is named after the folder of its split's first label file.
        self._caches: dict[str, list[str]] = defaultdict(list)
        for path in self._listing.matching(r"[^/]\.cache$"):
            self._caches[_labels_folder(path.removesuffix(".cache"))].append(path)

    @property
    def count(self) -> int:
        return len(self._written)

    def has_images(self) -> bool:
        """Tell whether an earlier export may have left images here."""
        return any(path and not path.lower().endswith(_TEXTS) for path in self._receipt.paths)

    def require_free(self, names: Iterable[str]) -> None:
        """Fail before the long work if someone's file is in the way of one that comes after it."""
        for path in map(self._inside, names):
            if path in self._existing:
                self._is_there(path, None)

    def write_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        needed = [
            (path, data) for name, data in files if (path := self._claim(name, checksum(data)))
        ]
        for_each(self._write, needed, self.store.threads)

    def keep_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Let these files stay where an earlier export wrote the same bytes."""
        for name, data in files:
            if checksum(data) in self._receipt.earlier(path := self._inside(name)):
                self._kept.add(path)

    def require_no_source(self, annotation_files: Iterable[str]) -> None:
        for path in map(_plain, annotation_files):
            if path in self._existing and not self._receipt.earlier(path):
                raise DatasetError(
                    f"{self.store.locate(path)} exists and no export wrote it, so this may be the "
                    "source, where cocoshard never writes. Export to an empty folder."
                )

    def staying(self, subject: str, is_one_split: bool) -> Texts:
        """List the earlier files that stay: exports of one `subject`, a split at a time, add up."""
        adds_up = is_one_split and self._receipt.earlier(_SUBJECT) in ([], [subject])
        return Texts.of(filter(self._existing.__contains__, self._receipt.paths if adds_up else ()))

    def remove_earlier(self, subject: str, is_one_split: bool, note: Note) -> None:
        """Delete what earlier exports wrote and this one did not, or the two would mix."""
        staying = self._written, self._kept, TextSet(self.staying(subject, is_one_split))
        stale = Texts.of(p for p in self._receipt.paths if p and not any(p in s for s in staying))
        edited, folders = [], set[str]()
        for path in stale.take(stale.order()):
            if path in self._existing and self._contained(_plain(path)) == path:
                size, found = self._measure(path)
                if size and found not in self._receipt.earlier(path):
                    edited.append(path)
                    continue
                self._drop_caches(path)
                self.store.delete(path)
                folders.update(str(folder) for folder in PurePosixPath(path).parents[:-1])
            self._receipt.forget(path)
        for folder in sorted(folders, reverse=True):
            self.store.prune(folder)
        if edited:
            raise DatasetError(
                f"In {self.store.url}, an earlier export's {listed(edited, 3)} had been edited, "
                "and would pass for a part of this one. Move it, and export again."
            )
        if changed := self._names.changed:
            path, safe = next(iter(changed.items()))
            note(
                f"This disk cannot hold the names of {counted(len(changed), 'file')}, or tell them "
                f"from others. They have new ones, in the COCO records too: {shown(path)} is "
                f"{shown(safe)}."
            )
        self._receipt.enter(_SUBJECT, [subject])
        self.save_receipt()

    def _write(self, file: tuple[str, bytes]) -> None:
        (self.store.write if file[0] in self._existing else self.store.write_new)(*file)

    def put_all(self, local_paths: dict[str, str]) -> None:
        """Move finished local files in, once the receipt lists them."""
        needed = {}
        for name, local_path in local_paths.items():
            with open(local_path, "rb") as file:
                needed[local_path] = self._claim(name, measure(file)[1])
        self.save_receipt()
        for local_path, path in needed.items():
            if path:
                self.store.put(local_path, path)

    def save_receipt(self) -> None:
        if self._written:
            self.store.write(EXPORT_RECEIPT, self._receipt.encode())

    def _claim(self, name: str, content: str) -> str | None:
        """Enter a file in the receipt. Give its path, or None if the content is there already."""
        path = self._inside(name)
        is_there = path in self._existing and (
            path in self._written or self._is_there(path, content)
        )
        if not self._written.add(path) or is_there:
            return None
        self._receipt.enter(path, [*self._receipt.earlier(path)[-3:], content])
        self._drop_caches(path)
        return path

    def _drop_caches(self, path: str) -> None:
        """Delete Ultralytics' cache of a split's labels, before one of the split's files changes.

        Up to 8.4.150 it is trusted for as long as the files have the same names and total size.
        """
        if self._caches and (path.endswith(".txt") or "images/" in path):
            split = _labels_folder(posixpath.dirname(path))
            for cache in self._caches.pop(split, ()):
                self.store.delete(cache)

    def _measure(self, path: str) -> tuple[int, str]:
        with explained("read", self.store.locate(path)), self.store.open(path) as file:
            return measure(file)

    def _is_there(self, path: str, content: str | None) -> bool:
        """Tell whether an existing file has this checksum. Fail if it is someone's work."""
        size, found = self._measure(path)
        # An empty image is one that a killed export had just begun.
        is_begun = size == 0 and content is not None
        if found != content and not is_begun and found not in self._receipt.earlier(path):
            raise DatasetError(
                f"{self.store.locate(path)} exists, and is not as an export left it. "
                "Move it, or export to an empty folder."
            )
        return found == content

    @cached_property
    def _names(self) -> "SafeNames":
        return SafeNames(limits_of(self.store), self._listing)

    def renamed(self, folder: str, names: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Map each file in `folder` that this disk must rename to its path and its new path."""
        if not any(self._names.limits):
            return {}
        paths = ((name, _plain(folder + name)) for name in names)
        return {
            name: (path, safe) for name, path in paths if (safe := self._names.of(path)) != path
        }

    def _inside(self, name: str) -> str:
        return self._contained(self._names.of(_plain(name)))

    def _contained(self, path: str) -> str:
        """Give the path back, unless a link on its way leads out of the folder."""
        folder = path.rpartition("/")[0]
        if folder not in self._safe_folders and isinstance(self.store, LocalStore):
            root = os.path.join(os.path.realpath(self.store.url), "")
            if not os.path.join(os.path.realpath(self.store.locate(folder)), "").startswith(root):
                raise DatasetError(
                    f"{self.store.locate(folder)} is a link that leads out of {self.store.url}. "
                    "Export to an empty folder."
                )
            self._safe_folders.add(folder)
        return path


def _labels_folder(folder: str) -> str:
    """Find the top folder of a split's labels, from any folder of its labels or its images."""
    return re.sub(r"(.*/|)(?:images|labels)(/[^/]+|$).*", r"\1labels\2", folder, count=1)


def _plain(name: str) -> str:
    """Make a path relative and free of `..`, since a dataset may come from anywhere."""
    path = "/".join(path_parts(name))
    if not path or "\0" in path or path == EXPORT_RECEIPT:
        raise DatasetError(f"The dataset names a file {shown(name)}, which cannot be written.")
    return path


class Limits(NamedTuple):
    """What a disk asks of names: Windows forbids some, and it and macOS ignore letter case."""

    has_windows_names: bool = False
    ignores_case: bool = False


def limits_of(store: Store) -> Limits:
    """Find a disk's limits by trying, since a stick or a share brings its rules to any system."""
    if not isinstance(store, LocalStore):
        return Limits()
    with store.workspace("") as folder:
        os.mkdir(os.path.join(folder, "a"))
        ignores_case = os.path.exists(os.path.join(folder, "A"))
        try:
            os.mkdir(os.path.join(folder, "a?"))
        except OSError:
            return Limits(True, ignores_case)
    return Limits(False, ignores_case)


class SafeNames:
    """Gives each path one that the disk takes, and that is no other file's."""

    def __init__(self, limits: Limits, existing: Texts) -> None:
        self.limits = limits
        # The paths that have another name, and those names. Of all the rest only hashes are held.
        self.changed: dict[str, str] = {}
        self._new, self._unchanged = set[str](), TextSet()
        # How the disk spells each folder, by what it compares.
        self._folders: dict[str, str] = {}
        # The disk's files as they are spelled, and all files as it compares them.
        self._existing, self._known = TextSet(), TextSet()
        for path in existing if any(limits) else ():
            self._existing.add(path)
            self._known.add(self._compared(path))
            self._spelled(path.split("/")[:-1])

    def of(self, path: str) -> str:
        if not any(self.limits) or path in self._unchanged:
            return path
        if path not in self.changed:
            *folders, name = map(self._escaped, path.split("/"))
            stem, ending = posixpath.splitext(posixpath.join(self._spelled(folders), name))
            numbered = (f"{stem}~{number}{ending}" for number in itertools.count(2))
            safe = next(filter(self._take, itertools.chain([stem + ending], numbered)))
            if safe == path:
                self._unchanged.add(path)
                return path
            self.changed[path] = safe
            self._new.add(safe)
        return self.changed[path]

    def _take(self, path: str) -> bool:
        """Tell whether a path is free or is an earlier export's, and keep its twins from it."""
        if path in self._new or path in self._unchanged or self._compared(path) in self._folders:
            return False
        return self._known.add(self._compared(path)) or path in self._existing

    def _escaped(self, part: str) -> str:
        if not self.limits.has_windows_names:
            return part
        return _NOT_ON_WINDOWS.sub(lambda found: f"%{ord(found[0]):02X}", part)

    def _spelled(self, folders: list[str]) -> str:
        path = ""
        for folder in folders:
            path = f"{path}/{folder}" if path else folder
            path = self._folders.setdefault(self._compared(path), path)
        return path

    def _compared(self, path: str) -> str:
        return unicodedata.normalize("NFC", path).lower() if self.limits.ignores_case else path
