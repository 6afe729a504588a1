"""The local copy of a dataset, whose rows can be read in any order and by any process.

A dataset gives its rows once and in order. That one pass puts the pictures in a zip, and the rest
in Arrow files: the *chunks*, which have COCO's columns under COCO's names, and the other columns.
"""

import os
import posixpath
import re
import shutil
import weakref
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from cocoshard.base import VERSION, limits
from cocoshard.base.errors import CocoshardError, SourceChangedError, SourceError
from cocoshard.base.process import TempFolder
from cocoshard.base.progress import Advance, progress
from cocoshard.base.split_names import split_name
from cocoshard.base.text import as_unicode, counted, human_size, shown
from cocoshard.base.values import digest, id_text
from cocoshard.base.workers import map_ahead
from cocoshard.dataset.row_hashes import ValueDigest
from cocoshard.rows.arrays import IMAGE, ObjectLists, as_column, is_list, leaf_types, to_values
from cocoshard.rows.columns import OBJECT_COLUMNS
from cocoshard.rows.image_header import ending_of, read_header
from cocoshard.rows.labels import extend_labels
from cocoshard.rows.records import to_int
from cocoshard.sources.arrow.columns import (
    ColumnMap,
    LeafFeatures,
    ObjectColumns,
    common_field,
    concatenated,
    distinct_classes,
    field_for,
    is_json,
    map_columns,
)
from cocoshard.sources.arrow.decoding import decoded_batches
from cocoshard.sources.arrow.fragments import Fragment
from cocoshard.sources.files.archive import Archive
from cocoshard.sources.files.cache import cache_folder
from cocoshard.sources.files.image_names import as_prefix
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import (
    Entry,
    Folder,
    are_local,
    path_parts,
    require_unchanged,
    threads_for,
)
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore
from cocoshard.storage.locations import protocol_of

# A class is a name, a bare number, or None for objects that have none.
Label: TypeAlias = str | int | None

_PICTURES, _OTHERS = "images.zip", "others.arrow"
_CHUNK_BYTES = 8 << 20
# What a remote picture is taken to weigh before it is fetched.
_GUESSED_BYTES = 1 << 20
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]|[\w+.-]+://")


class Picture(NamedTuple):
    """What a chunk has in place of an image's or a mask's cell."""

    name: str
    # The digest of its bytes, which is also its name in the zip. It is empty if there are none.
    digest: str = ""
    # Its path in the source, if it is read from there and so is not in the zip.
    path: str = ""
    width: int = 0
    height: int = 0
    why_missing: str = ""


_PICTURE = pa.struct(
    zip(Picture._fields, "string string string int64 int64 string".split(), strict=True)
)


class Chunk(msgspec.Struct):
    """Consecutive rows of one fragment, in an Arrow file of their own."""

    file: str
    fragment: str
    split: str | None
    # The number of its first row in the fragment, and among all the rows of the copy.
    first_row: int
    start: int


class Contents(msgspec.Struct):
    """What a copy holds, and what the dataset said that its chunks do not."""

    # It differs whenever a value or a picture does.
    digest: str = ""
    chunks: list[Chunk] = []
    # The names that features declare, in their order.
    class_names: list[str] = []
    # How often each class has each `category_id`.
    class_uses: list[tuple[Label, Label, int]] = []
    has_classes: bool = False
    is_own: bool = True
    # The serialised schema of the objects' other members, with their features.
    member_fields: bytes = b""
    notes: list[str] = []


@dataclass(frozen=True)
class LocalCopy:
    store: LocalStore
    contents: Contents

    @cached_property
    def pictures(self) -> dict[str, Entry]:
        """The files in the zip, by their digests."""
        if (stat := self.store.stat(_PICTURES)) is None:
            raise SourceChangedError.about(self.store.locate(_PICTURES))
        return {entry.path: entry for entry in Archive(self.store, _PICTURES, stat).entries({})}

    def member_fields(self) -> dict[str, pa.Field]:
        schema = pa.ipc.read_schema(pa.py_buffer(self.contents.member_fields))
        return {field.name: field for field in schema}

    def other_columns(self) -> pa.RecordBatch:
        """The other columns of all rows. An `Image` has its digest in place of its bytes."""
        return pa.ipc.open_stream(self.store.read(_OTHERS)).read_next_batch()


def read_chunk(store: LocalStore, file: str) -> pa.RecordBatch:
    """A chunk, mapped for as long as the batch lives, so that taking a few rows reads no others."""
    with explained("read", store.locate(file)):
        return pa.ipc.open_stream(pa.memory_map(store.locate(file))).read_next_batch()


class PathResolver:
    """Reads the files that cells name. Only a local dataset may name files outside itself."""

    def __init__(self, listing: Listing, beside: Folder | None, is_python: bool) -> None:
        """`beside` is the folder of a lone data file, which is not listed."""
        self.tree, self.image_folders = listing.tree, listing.images
        self._beside, self._is_python = beside, is_python
        has_folder = bool(beside or listing.root_url)
        self._is_local = has_folder and protocol_of(listing.location) == "file"
        # What the copy depends on, beside the data files.
        self.uses_tree = self.looks_outside = False
        self.outside_count = 0
        # For each file that was found by the end of an absolute path, that path.
        self._moved: dict[str, str] = {}

    def read(self, cell: Any, fragment: Fragment) -> tuple[bytes | None, Picture]:
        """The bytes of a cell that is an image's struct, its bytes or its path."""
        if type(cell) is not dict:
            cell = {"path" if type(cell) is str else "bytes": cell}
        data, path = cell.get("bytes"), str(cell.get("path") or "")
        if type(data) is bytes and data:
            return data, Picture(_relative(path))
        if not path:
            return None, Picture("", why_missing="its cell is empty")
        entry, is_url = self._entry(path, fragment), protocol_of(path) != "file"
        try:
            data = entry.read() if entry else self._read_outside(path)
        except (CocoshardError, ValueError) as error:
            if is_url or (entry and not are_local([entry])):
                raise
            self.looks_outside = True
            return None, Picture(path, why_missing=as_unicode(str(error)))
        if not data:
            why = "there is no such file" if data is None else "its file is empty"
            why = "it is a URL, and no file of the source" if is_url else why
            return None, Picture(path, why_missing=why)
        if not entry and _ABSOLUTE.match(path):
            self.outside_count += 1
        listed = entry.path if entry and are_local([entry]) else ""
        return data, Picture(_relative(path), path=listed)

    def _entry(self, path: str, fragment: Fragment) -> Entry | None:
        """The listed file that a path leads to, in the source or in `--images`."""
        self.uses_tree = True
        split, parts = split_name(fragment.split or "train"), path_parts(path)
        given = [as_prefix(item.path) for item in self.image_folders if item.split == split]
        given = given or [as_prefix(item.path) for item in self.image_folders if not item.split]
        if not _ABSOLUTE.match(path):
            paths = (start + path.replace("\\", "/") for start in given or fragment.folders)
            return self._first(map(posixpath.normpath, paths))
        # The folder has moved, and the longest end of the path tells most.
        entry = self._first(top + "/".join(parts[n:]) for n in range(len(parts)) for top in given)
        if entry and (other := self._moved.setdefault(entry.path, path)) != path:
            raise SourceError(
                f"{shown(other)} and {shown(path)} would both be {entry.location}. Give --images "
                "the folder that has both of their folders."
            )
        return entry

    def _first(self, paths: Iterable[str]) -> Entry | None:
        return next(filter(None, map(self.tree.files.get, paths)), None)

    def _read_outside(self, path: str) -> bytes | None:
        """Read a file that is not listed, and so may change while the listing does not."""
        if not (self._beside or self._is_python or _ABSOLUTE.match(path)):
            return None
        self.looks_outside = True
        if protocol_of(path) != "file":
            return _fetched(path) if self._is_python else None
        entry = None
        if self._beside and not _ABSOLUTE.match(path) and ".." not in re.split(r"[/\\]", path):
            entry = self._beside.entry("/".join(path_parts(path))) if path_parts(path) else None
        elif (self._is_python or (self._is_local and os.path.isabs(path))) and os.path.isfile(path):
            folder, name = os.path.split(os.path.abspath(path))
            entry = Folder(LocalStore(folder)).entry(name)
        return entry and entry.read()


def _fetched(url: str) -> bytes | None:
    """Read a file that a streamed dataset names by URL, as `datasets` would."""
    import fsspec

    try:
        with fsspec.open(url) as file:
            return bytes(file.read())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, ImportError) as error:
        where = shown(url.partition("?")[0].rpartition("@")[2])
        raise SourceError(
            f"Cannot read the image {where} ({type(error).__name__}). Load the dataset without "
            "streaming."
        ) from error


def _relative(path: str) -> str:
    """A picture's name, which must not tell a place on the machine that made the dataset."""
    if not _ABSOLUTE.match(path):
        return path if path_parts(path) else ""
    path = path.partition("::")[0].partition("?")[0] if "://" in path else path
    return "".join(path_parts(path)[-1:])


def temporary_copy(fragments: Sequence[Fragment], resolver: PathResolver) -> LocalCopy:
    """Copy a Python object. Nothing could tell that a later one is the same, so none is kept."""
    with explained("write", "the temporary folder"):
        folder = TempFolder()
        store = LocalStore(folder.path)
        # The folder lasts as long as the store, which all that reads the copy holds.
        weakref.finalize(store, lambda: folder.close())
        return LocalCopy(store, _write_copy(fragments, resolver, folder.path))


class _CacheRecord(msgspec.Struct):
    contents: Contents
    # A digest of what the copy was made from. It is empty if that may change unseen.
    made_from: str
    uses_tree: bool


def cached_copy(fragments: Sequence[Fragment], resolver: PathResolver, url: str) -> LocalCopy:
    """The cache's copy of the files at `url`. It is made anew if they have changed."""
    from filelock import FileLock

    files = resolver.tree.files
    data_files = [files[fragment.name] for fragment in fragments]
    top = Path(cache_folder(), digest(ascii(["rows", url])))
    record, unfinished = top / "copy.json", top / "partial"

    def made_from(uses_tree: bool) -> str:
        entries = sorted(entry[:3] for entry in (files.entries if uses_tree else data_files))
        about = [(own.name, own.split, list(own.features.items())) for own in fragments]
        return digest([VERSION, about, repr(resolver.image_folders), entries])

    with explained("write in", cache_folder()):
        top.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{top}.lock"):
            with suppress(OSError, msgspec.DecodeError):
                old = msgspec.json.decode(record.read_bytes(), type=_CacheRecord)
                folder = top / old.contents.digest
                if _is_whole(folder, old.contents) and old.made_from == made_from(old.uses_tree):
                    return LocalCopy(LocalStore(str(folder)), old.contents)
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            try:
                contents = _write_copy(fragments, resolver, str(unfinished))
                require_unchanged(data_files)
                folder = top / contents.digest
                # An equal copy stays, since another build may be reading it.
                if not _is_whole(folder, contents):
                    for earlier in set(top.iterdir()) - {unfinished}:
                        shutil.rmtree(earlier, ignore_errors=True)
                    unfinished.rename(folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
            state = "" if resolver.looks_outside else made_from(resolver.uses_tree)
            new = _CacheRecord(contents, state, resolver.uses_tree)
            record.write_bytes(msgspec.json.encode(new))
            return LocalCopy(LocalStore(str(folder)), contents)


def _is_whole(folder: Path, contents: Contents) -> bool:
    names = [_PICTURES, _OTHERS, *(chunk.file for chunk in contents.chunks)]
    return all((folder / name).exists() for name in names)


def _write_copy(fragments: Sequence[Fragment], resolver: PathResolver, folder: str) -> Contents:
    with (
        zipfile.ZipFile(os.path.join(folder, _PICTURES), "w") as archive,
        progress("Reading the dataset") as advance,
    ):
        writer = _Writer(folder, archive, resolver)
        for fragment in fragments:
            writer.add(fragment, advance)
    return writer.finish()


class _Writer:
    """The one pass over a dataset."""

    def __init__(self, folder: str, archive: zipfile.ZipFile, resolver: PathResolver) -> None:
        self._folder, self._archive, self._resolver = folder, archive, resolver
        self._threads = threads_for(resolver.tree.files.entries)
        self._contents, self._digest = Contents(), ValueDigest()
        self._note = self._contents.notes.append
        self._class_uses: Counter[tuple[Label, Label]] = Counter()
        self._member_fields: dict[str, list[pa.Field]] = defaultdict(list)
        self._others: list[pa.RecordBatch] = []
        self._labels: dict[tuple[str, ...], list[str]] = {}
        self._row_count = 0

    def add(self, fragment: Fragment, advance: Advance) -> None:
        columns, done, size = None, 0, 0
        waiting: list[pa.RecordBatch] = []
        for batch, features in decoded_batches(fragment, self._labels):
            if columns is None:
                columns = map_columns(batch.schema, features, fragment.name)
                others = [
                    field_for(name, batch[name].type, (name,), features, self._note)
                    for name in columns.others
                ]
                self._declare(columns, features, columns.objects.read(batch, fragment.name, 0))
            lost_paths = self._add_others(batch, others, fragment)
            renamed = self._renamed(batch, columns, features, fragment, done)
            waiting.append(_unshared(renamed.append_column("lost_paths", lost_paths)))
            done, size = done + len(batch), size + waiting[-1].nbytes
            if size >= _CHUNK_BYTES:
                self._add_chunk(waiting, fragment, done)
                waiting, size = [], 0
            advance(len(batch))
        if waiting:
            self._add_chunk(waiting, fragment, done)

    def _declare(self, columns: ColumnMap, features: LeafFeatures, objects: ObjectLists) -> None:
        """Take in what a fragment's schema says of its classes and its objects' other members."""
        contents = self._contents
        contents.is_own &= columns.is_own
        contents.has_classes |= "category" in objects.members
        for own in filter(None, (columns.objects, columns.segments)):
            names = _class_names(own, features)
            contents.class_names = list(extend_labels(contents.class_names, names))
        for key, items in objects.members.items():
            if key in OBJECT_COLUMNS or pa.null() in leaf_types(items.type):
                continue
            if is_json(items.type):
                field = field_for(key, items.type, columns.objects.path(key), features, self._note)
                self._member_fields[key].append(field)
            else:
                self._note(f"The objects' {shown(key)} is kept as text.")

    def _renamed(
        self,
        batch: pa.RecordBatch,
        columns: ColumnMap,
        features: LeafFeatures,
        fragment: Fragment,
        first_row: int,
    ) -> pa.RecordBatch:
        """A batch's rows as a chunk has them."""
        arrays = {key: batch[name] for key, name in columns.names.items()}
        for key, own in (("objects", columns.objects), ("segments", columns.segments)):
            if own:
                objects = own.read(batch, fragment.name, first_row)
                arrays[key] = self._labelled(objects, _class_names(own, features))
        arrays["picture"] = self._add_pictures(to_values(batch[columns.image]), fragment)
        if columns.segments:
            arrays["mask"] = self._add_pictures(to_values(batch["panoptic_mask"]), fragment)
        return pa.record_batch(arrays)

    def _labelled(self, objects: ObjectLists, class_names: Sequence[str]) -> pa.StructArray:
        """Objects with their class in `category` if it has a name, or else in `category_id`."""
        members, (pairs, codes) = objects.members, distinct_classes(objects)
        labels = [_label(own, class_names) for own, _ in pairs]
        for label, (_, own), count in zip(labels, pairs, np.bincount(codes).tolist(), strict=True):
            self._class_uses[label, own if type(own) in (int, str) else None] += count
        for key, kind, held in (("category", pa.string(), str), ("category_id", pa.int64(), int)):
            distinct = pa.array([x if type(x) is held else None for x in labels], kind)
            members[key] = distinct.take(codes)
        objects.members = {
            key: items
            for key, items in members.items()
            if key != "image_id" and items.type != pa.null()
        }
        return objects.column()

    def _add_pictures(self, cells: Sequence[Any], fragment: Fragment) -> pa.Array:
        # Only cells that are paths may need fetching, and those are fetched together.
        threads = self._threads if self._resolver.uses_tree else 1
        read = partial(self._resolver.read, fragment=fragment)
        found = map_ahead(read, cells, threads, lambda _: _GUESSED_BYTES)
        return pa.array(list(starmap(self._add_picture, found)), _PICTURE)

    def _add_picture(self, data: bytes | None, picture: Picture) -> Picture:
        if not data:
            return picture
        if len(data) > limits.IMAGE_BYTES:
            raise SourceError(
                f"The image {shown(picture.name)} holds {human_size(len(data))}, past the limit of "
                f"{limits.IMAGE_BYTES >> 30} GiB. Tile it, or take it out of the dataset."
            )
        own = xxhash.xxh3_128_hexdigest(data) if picture.path else self._add_file(data)
        size = header.displayed if (header := read_header(data)) else (0, 0)
        return Picture(picture.name or own[:16] + ending_of(data), own, picture.path, *size)

    def _add_file(self, data: bytes) -> str:
        """Put bytes in the zip, once, and return their digest."""
        name = xxhash.xxh3_128_hexdigest(data)
        if name not in self._archive.NameToInfo:
            self._archive.writestr(zipfile.ZipInfo(name), data)
        return name

    def _add_others(
        self, batch: pa.RecordBatch, fields: list[pa.Field], fragment: Fragment
    ) -> pa.Array:
        """Keep the other columns, with the files that they name. Return each row's lost paths."""
        lost: list[list[str]] = [[] for _ in range(len(batch))]

        def filled(value: Any, kind: pa.DataType, row: int, is_column: bool = False) -> Any:
            if value is None or pa.binary() not in leaf_types(kind) or kind == pa.binary():
                return value
            if is_list(kind):
                return [filled(item, kind.value_type, row) for item in value]
            if kind != IMAGE:
                return {own.name: filled(value[own.name], own.type, row) for own in kind}
            data, picture = self._resolver.read(value, fragment)
            if not data:
                if picture.name:
                    lost[row].append(picture.name)
                return None
            # A whole column of pictures would not fit in memory.
            data = self._add_file(data).encode() if is_column else data
            return {"bytes": data, "path": picture.name or None}

        others = batch.select([])  # It has no columns, but knows how many rows it has.
        for field in fields:
            if pa.binary() in leaf_types(field.type):
                cells, kind = enumerate(batch[field.name].to_pylist()), field.type
                column = pa.array([filled(cell, kind, row, True) for row, cell in cells], kind)
            else:
                column = as_column(batch[field.name], field.type)
            others = others.append_column(field, column)
        self._others.append(_unshared(others))
        return pa.array(lost, pa.list_(pa.string()))

    def _add_chunk(self, batches: list[pa.RecordBatch], fragment: Fragment, end: int) -> None:
        chunks, batch = self._contents.chunks, pa.concat_batches(batches)
        file, name = f"{len(chunks)}.arrow", as_unicode(fragment.name)
        chunks.append(Chunk(file, name, fragment.split, end - len(batch), self._row_count))
        self._row_count += len(batch)
        self._write(file, batch)

    def _write(self, name: str, batch: pa.RecordBatch) -> None:
        with (
            pa.OSFile(os.path.join(self._folder, name), "wb") as file,
            pa.ipc.new_stream(file, batch.schema) as writer,
        ):
            writer.write_batch(batch)
        self._digest.add(f"{name} schema", pa.array([batch.schema.serialize().to_pybytes()]))
        self._digest.add(name, batch.to_struct_array())

    def finish(self) -> Contents:
        contents, note = self._contents, self._note
        fields = [common_field(own, note) for own in self._member_fields.values()]
        contents.member_fields = pa.schema(fields).serialize().to_pybytes()
        contents.class_uses = [(*pair, count) for pair, count in self._class_uses.items()]
        self._write(_OTHERS, concatenated(self._others, note))
        if count := self._resolver.outside_count:
            images = counted(count, "image")
            note(f"The dataset holds only the paths of {images}, which were read from outside it.")
        contents.notes = list(dict.fromkeys(contents.notes))
        contents.digest = digest([self._digest.hexdigest(), msgspec.to_builtins(contents)])
        return contents


def _unshared(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A copy of some columns. In an Arrow file they share one buffer with the pictures."""
    return pa.concat_batches([batch])


def _class_names(columns: ObjectColumns, features: LeafFeatures) -> list[str]:
    return list(map(str, features.get(columns.path("category"), {}).get("names") or ()))


def _label(value: Any, class_names: Sequence[str]) -> Label:
    if value is None or type(value) is str:
        return value
    if (number := to_int(value)) is None:
        return id_text(value)
    if class_names and number < len(class_names):
        return class_names[number] if number >= 0 else None  # A `ClassLabel` has -1 for none.
    return number
