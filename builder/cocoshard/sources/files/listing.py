"""Listing a source and whatever its options name, into one tree."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from cocoshard.base.errors import SourceError, without_secrets
from cocoshard.base.options import PathLike, SourceOptions, SplitPath, StorageOptions
from cocoshard.base.packed import Texts
from cocoshard.base.problems import ignore_note
from cocoshard.base.progress import progress
from cocoshard.base.split_names import split_name
from cocoshard.base.workers import WORTH_HELPERS, current_pool
from cocoshard.sources.files.archive import Archive
from cocoshard.sources.files.cache import download, repack_tar
from cocoshard.sources.files.image_names import as_prefix
from cocoshard.sources.files.tree import CONFIG_ENDINGS, Entries, Entry, Folder, Tree, path_parts
from cocoshard.storage.locations import (
    TAR_SUFFIXES,
    is_single_file,
    open_parent,
    open_store,
    protocol_of,
)
from cocoshard.storage.store import Stat

# What file managers rewrite when a folder is only looked at.
_VIEW_SETTINGS = (".DS_Store", "Thumbs.db", "ehthumbs.db", "desktop.ini", ".directory")


@dataclass
class Listing:
    """A source's tree of files, with the paths that its options name as paths in that tree."""

    location: str
    options: SourceOptions
    tree: Tree = field(default_factory=Tree)
    # The folder that the tree starts at, unless the source is an archive.
    root_url: str = ""
    # Each is a JSON file, or a folder in which to look for some.
    annotations: list[SplitPath] = field(default_factory=list)
    images: list[SplitPath] = field(default_factory=list)
    metadata: str | None = None
    # The paths that each `annotations` item stands for, when it is an archive or a folder.
    members: dict[str, Sequence[str]] = field(default_factory=dict)
    # These are about this run's listing, and so are not kept with a dataset.
    notes: list[str] = field(default_factory=list)
    # What an existing dataset has settled: each annotation file's split, which holds where its
    # name leaves a doubt, and the table's columns that are to stay text.
    known_splits: dict[str, str] = field(default_factory=dict)
    text_columns: frozenset[str] = frozenset()

    def fingerprint(self) -> str:
        """A hash that differs whenever the files or the options do. No file is read for it."""
        files = self.tree.files
        settings = files.ending(*map(str.lower, _VIEW_SETTINGS))
        ignored = files.find(
            Texts.of(p for p in settings if posixpath.basename(p) in _VIEW_SETTINGS)
        )
        hasher = xxhash.xxh3_128(np.delete(files.entries.keys, ignored).data)
        about = self.resolved_options().given(), sorted(self.tree.unreadable.items())
        hasher.update(ascii(about).encode())
        return hasher.hexdigest()

    def resolved_options(self) -> SourceOptions:
        """The options with their paths as paths in the tree, and without secrets."""
        return replace(
            self.options,
            annotations=tuple(self.annotations),
            images=tuple(self.images),
            metadata=self.metadata,
            source_storage_options=None,
        )

    def unpack_image_zips(self) -> bool:
        """Show the files of the source's zips, if any, as if each were unpacked where it lies."""
        found, files = [], self.tree.files
        for path in files.ending(".zip"):
            try:
                members = zip_members(files[path])
            except SourceError:  # It may have nothing to do with the images, which are reported.
                continue
            # One with JSON is another export, and its images are that one's.
            if members and not any(name.lower().endswith(".json") for name in members.paths):
                folder, stem = posixpath.split(path[:-4])
                is_wrapped = members.paths.starting_with(f"{stem}/").all()
                found.append(members.inside(folder if is_wrapped else path[:-4]))
        members = Entries.joined(reversed(found))  # Of two with one path, the first zip's stays.
        self.tree.add(members.take(np.flatnonzero(files.find(members.paths) < 0)))
        return bool(found)


def list_source(
    source: PathLike,
    options: SourceOptions,
    storage: StorageOptions,
    on_large: Callable[[Entry], None] = lambda _: None,
) -> Listing:
    """List a source. `on_large` is called with each large file as soon as it is seen."""
    own = options.source_storage_options
    listing = Listing(without_secrets(os.fspath(source)), options)
    lister = _Lister(listing, listing.tree, storage if own is None else own, on_large)
    lister.add_root(os.fspath(source))
    for item in options.annotations:
        path, members = lister.include(item.path, "--annotations")
        listing.annotations.append(SplitPath(item.split and split_name(item.split), path))
        listing.members[path] = members
    for item in options.images:
        path, _ = lister.include(item.path, "--images")
        listing.images.append(SplitPath(item.split and split_name(item.split), path))
    if options.metadata is not None:
        listing.metadata, _ = lister.include(options.metadata, "--metadata")
    return listing


def lone_file(location: str, endings: tuple[str, ...], storage: StorageOptions) -> Entry | None:
    """The location, downloaded if need be, if it is one file with one of these endings."""
    is_download = protocol_of(location) in ("http", "https")
    if not (location.partition("?")[0] if is_download else location).lower().endswith(endings):
        return None
    store, name = open_parent(download(location, ignore_note) if is_download else location, storage)
    # Dask and Spark write a folder of such a name.
    return Folder(store).entry(name)


def zip_members(entry: Entry) -> Entries:
    """The files in a zip, or none if it lies in an archive itself."""
    if not isinstance(folder := entry.volume, Folder):
        return Entries.of(())
    archive = Archive(folder.store, folder.inner(entry), Stat(entry.size, entry.stamp))
    return Entries.of(archive.entries({}))


@dataclass
class _Lister:
    """Fills one `Listing`. What lies outside the source is mounted under a free name."""

    listing: Listing
    tree: Tree
    storage: StorageOptions
    on_large: Callable[[Entry], None]

    def add_root(self, source: str) -> None:
        location, entry = self._as_file(source)
        if entry and (archive := self._as_archive(entry)):
            self.tree.add(archive.entries(self.tree.unreadable))
            return
        if entry and entry.path.lower().endswith((".csv", ".tsv", ".xlsx")):
            raise SourceError(
                f"{self.listing.location} is a table, and has no images. Give it with their export "
                "as --metadata, or join it to a dataset's with `cocoshard add DATASET TABLE`."
            )
        if entry and not entry.path.lower().endswith((".json", *CONFIG_ENDINGS)):
            raise SourceError(
                f"{self.listing.location} is not a folder, an archive or a JSON file. "
                "Give the folder or zip that holds the COCO JSON and its images."
            )
        folder = Folder(entry.volume.store if entry else open_store(location, self.storage))
        self.listing.root_url = folder.store.url
        if entry and not self.listing.options.annotations:
            self.listing.annotations.append(SplitPath(None, entry.path))
        if not self._add_folder(folder) and not os.path.isdir(folder.store.url):
            raise SourceError(f"The source {self.listing.location} does not exist. Check the path.")

    def _add_folder(self, folder: Folder) -> Texts:
        def seen(entries: Entries) -> None:
            advance(len(entries))
            for position in np.flatnonzero(entries.sizes >= WORTH_HELPERS).tolist():
                self.on_large(entries[position])

        with progress("Listing", unit="file") as advance, current_pool().occupied():
            return self.tree.add(folder.entries(self.tree.unreadable, seen))

    def include(self, location: str, option: str) -> tuple[str, Sequence[str]]:
        """Where a named file, folder or archive stands in the tree, and the files in it."""
        inside = self._inside_root(location)
        if inside is None:
            return self._mount(location, option)
        if (entry := self.tree.files.get(inside)) is None:
            return inside, self.tree.files.paths_at(self.tree.files.under(as_prefix(inside)))
        return self._mount_file(entry) if self._is_archive(entry) else (inside, [inside])

    def _inside_root(self, location: str) -> str | None:
        """A location's path in the tree, if the source holds it.

        It is taken as typed in a shell, and failing that as relative to the source.
        """
        is_local = protocol_of(location) == "file"
        url = open_store(location).url if is_local else without_secrets(location).rstrip("/")
        candidate = None
        if self.listing.root_url and f"{url}/".startswith(f"{self.listing.root_url.rstrip('/')}/"):
            candidate = "/".join(path_parts(url[len(self.listing.root_url) :]))
        relative = is_local and not os.path.isabs(location) and ".." not in location.split("/")
        if relative and not os.path.exists(url):
            candidate = "/".join(path_parts(location))
        return None if candidate is None or self._is_free(candidate) else candidate

    def _mount(self, given: str, option: str) -> tuple[str, Sequence[str]]:
        location, entry = self._as_file(given)
        if entry:
            return self._mount_file(entry)
        store = open_store(location, self.storage)
        mount = self._free_name((path_parts(store.url) or ["images"])[-1])
        paths = self._add_folder(Folder(store, f"{mount}/"))
        if not paths:
            raise SourceError(
                f"{option} {without_secrets(given)} does not exist or is empty. Check the path."
            )
        return mount, paths

    def _mount_file(self, entry: Entry) -> tuple[str, Sequence[str]]:
        name = posixpath.basename(entry.path)
        if archive := self._as_archive(entry):
            entries = Entries.of(archive.entries({}))
            tops = {path.partition("/")[0] for path in entries.paths}
            if len(tops) == 1 and "/" in entries[0].path and self._is_free(*tops):
                mount = tops.pop()
            else:
                mount = self._free_name(re.sub(r"(\.tar)?\.\w+$", "", name))
                entries = entries.inside(mount)
            return mount, self.tree.add(entries)
        mount = "" if self._is_free(name) else f"{self._free_name('annotations')}/"
        entry = entry._replace(path=mount + name, volume=Folder(entry.volume.store, mount))
        self.tree.files.add([entry])
        return entry.path, [entry.path]

    def _is_free(self, name: str) -> bool:
        return not (name in self.tree.files or self.tree.has_folder(name))

    def _free_name(self, name: str) -> str:
        name = name.lstrip(".") or "files"
        candidate, number = name, 1
        while not self._is_free(candidate):
            number += 1
            candidate = f"{name}-{number}"
        return candidate

    def _as_file(self, location: str) -> tuple[str, Entry | None]:
        """The location once any download is done, and its entry if it is one file."""
        if protocol_of(location) in ("http", "https"):
            location = download(location, self.listing.notes.append)
        if not is_single_file(location):
            return location, None
        store, name = open_parent(location, self.storage)
        entry = Folder(store).entry(name)
        if not entry and location.endswith(f"//{name}"):  # In a bucket that is another key.
            entry = Folder(store).entry(f"/{name}")
        return location, entry

    @staticmethod
    def _is_archive(entry: Entry) -> bool:
        if not isinstance(entry.volume, Folder):
            return False
        if entry.path.lower().endswith((".zip", *TAR_SUFFIXES)):
            return True
        # A download link often has no ending.
        bare = not posixpath.splitext(entry.path)[1]
        return bare and entry.size > 4 and next(entry.volume.blocks(entry))[:4] == b"PK\x03\x04"

    def _as_archive(self, entry: Entry) -> Archive | None:
        if not (isinstance(entry.volume, Folder) and self._is_archive(entry)):
            return None
        store, name = entry.volume.store, entry.volume.inner(entry)
        stat = store.stat(name)
        if stat and name.lower().endswith(TAR_SUFFIXES):
            store, name = open_parent(repack_tar(store, name, stat))
            stat = store.stat(name)
        if stat is None:
            raise SourceError(f"{entry.location} does not exist. Check the path.")
        return Archive(store, name, stat)
