"""Listing any source. A dataset is first repacked as COCO, since its rows come only in order."""

import os
import posixpath
import re
import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import msgspec
import pyarrow as pa

from cocoshard.base.errors import CocoshardError, SourceError, UsageError
from cocoshard.base.options import SourceOptions, StorageOptions
from cocoshard.base.problems import ignore_note, ignore_problem
from cocoshard.base.split_names import mentioned_split
from cocoshard.base.temp_folder import TempFolder
from cocoshard.base.urls import without_secrets
from cocoshard.base.values import Record, digest
from cocoshard.base.version import VERSION
from cocoshard.dataset.opening import dataset_store, find_dataset
from cocoshard.files.archive import Archive
from cocoshard.files.cache import cache_folder, download
from cocoshard.files.entries import Entry, require_unchanged
from cocoshard.files.file_map import Files
from cocoshard.files.folder_names import IMAGE_ENDINGS
from cocoshard.files.listing import Listing, list_source
from cocoshard.files.tree import Folder, Tree
from cocoshard.formats.coco.reader import CocoReader, scan_ahead
from cocoshard.formats.coco.scanning import ArraySpan, parse_span
from cocoshard.formats.registry import READERS
from cocoshard.formats.rows import python_objects
from cocoshard.formats.rows.documents import INDEX, Index, write_documents
from cocoshard.formats.rows.finding import DATA_ENDINGS, data_paths, find_parts
from cocoshard.formats.rows.packing import CELLS, MEMBERS, PICTURES, Packed, pack
from cocoshard.formats.rows.parts import Part
from cocoshard.formats.rows.pictures import Places
from cocoshard.formats.rows.ready import RowListing
from cocoshard.storage.faults import explained
from cocoshard.storage.hub_address import find_address
from cocoshard.storage.local import LocalStore
from cocoshard.storage.locations import open_parent, protocol_of
from cocoshard.storage.store import Stat, Store

_COCO_KEY = re.compile(rb'"(images|annotations|categories|licenses|info)"\s*:\s*[\[{]')
_STATE_FILES = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_MOST_PROBES = 20


class _Kept(msgspec.Struct):
    """A packing in the cache, and what it was made from. An empty state matches nothing."""

    packed: Packed
    state: str
    uses_tree: bool


def list_any(source: object, options: SourceOptions, storage: StorageOptions) -> Listing:
    """Like `list_source`, and also for a dataset: files of rows, a Hub repo or a Python object."""
    own = storage if options.source_storage_options is None else options.source_storage_options
    if not isinstance(source, str | os.PathLike):
        return _list_object(source, options, own)
    location = os.fsdecode(source)
    if (address := find_address(source)) and address.is_guess:
        location = dataset_store(source, own).url
    if entry := _data_file(location, own):
        listing = replace(_list_options(options, own), location=without_secrets(location))
        listing.tree.files.add([entry])
        return _list_files(listing, [entry.path], Folder(entry.volume.store))
    is_search = not options.annotations and options.source_format in (None, "coco")
    listing = list_source(location, options, storage, scan_ahead if is_search else lambda _: None)
    if options.source_format not in (None, "dataset"):
        return listing
    paths, is_asked = data_paths(listing.tree), options.source_format == "dataset"
    paths = [path for path in paths if path != listing.metadata]
    if paths and (is_asked or not _has_annotations(listing)):
        return _list_files(listing, paths, None)
    if not listing.annotations and _mount_zips(listing):
        return listing
    if is_asked:
        raise SourceError(
            f"{listing.location} has no Parquet or Arrow file and no metadata.jsonl. Check the "
            "path and --source-format."
        )
    return listing


def _data_file(location: str, storage: StorageOptions) -> Entry | None:
    is_download = protocol_of(location) in ("http", "https")
    name = location.partition("?")[0] if is_download else location
    if not name.lower().endswith(DATA_ENDINGS):
        return None
    store, name = open_parent(download(location, ignore_note) if is_download else location, storage)
    # Dask and Spark write a folder of such a name.
    return Folder(store).entry(name)


def _list_options(options: SourceOptions, storage: StorageOptions) -> Listing:
    """Only what the options name, for a source that has no folder."""
    with explained("write", "the temporary folder"), TempFolder() as folder:
        os.mkdir(empty := os.path.join(folder, "empty"))
        return replace(list_source(empty, options, storage), root_url="")


def _has_annotations(listing: Listing) -> bool:
    """By a glance, since the reader will go through them again."""
    tree = listing.tree
    if listing.annotations:  # Beside rows that hold their images, it is there for its categories.
        return not listing.members or any(p.lower().endswith(IMAGE_ENDINGS) for p in tree.files)
    own = tree.without_exports()
    paths = own.files.ending(".json")
    texts = (own.files[path] for path in paths if posixpath.basename(path) not in _STATE_FILES)
    heads = (next(e.volume.blocks(e), b"")[: 1 << 16] for e in islice(texts, _MOST_PROBES))
    if any(_COCO_KEY.search(head.replace(b"\0", b"")) for head in heads):
        return True
    seen = replace(listing, tree=own)
    return any(reader.detect(seen) for name, reader in READERS.items() if name != "coco")


def _mount_zips(listing: Listing) -> bool:
    """A repo with a loading script keeps a zip of COCO for each split. The script is not run."""
    files = listing.tree.files
    zips = {path[:-4]: files[path] for path in files.ending(".zip")}
    zips = {stem: e for stem, e in zips.items() if mentioned_split(posixpath.basename(stem))}
    if not zips or _has_annotations(listing):
        return False
    members = []
    for stem, entry in zips.items():
        if stem.endswith("-mini") and stem.removesuffix("-mini") in zips:
            listing.notes.append(f"{entry.path} was passed over, as a sample of another zip.")
        elif isinstance(entry.volume, Folder):
            name, stat = entry.volume.inner(entry), Stat(entry.size, entry.stamp)
            found = Archive(entry.volume.store, name, stat).entries({})
            members += [member._replace(path=f"{stem}/{member.path}") for member in found]
    if not any(member.path.lower().endswith(".json") for member in members):
        return False
    listing.tree.add(members)
    return True


def _list_object(source: object, options: SourceOptions, storage: StorageOptions) -> Listing:
    splits, notes = python_objects.by_split(source), dict[str, None]()
    _require_dataset_format(options)
    listing = _list_options(options, storage)
    places = Places(listing, None, is_python=True)
    parts = python_objects.parts_of(splits, notes.setdefault)
    # Nothing tells that a later object has the same rows, so nothing is kept for it.
    with explained("write", "the temporary folder"):
        folder = TempFolder()
        packed = pack(parts, places, folder.path)
        packed.notes += notes
        listing.location, store = f"dataset-{packed.digest[:8]}", LocalStore(folder.path)
        weakref.finalize(store, id, folder)  # The folder lasts as long as its entries.
        return _as_listing(listing, store, packed, python_objects.files_behind(splits))


def _list_files(listing: Listing, paths: list[str], beside: Folder | None) -> Listing:
    from filelock import FileLock

    _require_dataset_format(listing.options)
    tree, notes = listing.tree, list[str]()
    parts = find_parts(tree, paths, listing.location, notes.append)
    places = Places(listing, beside, is_python=False)
    first = tree.files[parts[0].name]
    home = os.path.join(cache_folder(), digest(ascii(["rows", listing.root_url or first.location])))
    with explained("write in", cache_folder()):
        os.makedirs(home, exist_ok=True)
        with FileLock(f"{home}.lock"):
            packed = _cached(home, parts, places)
            packed.notes = notes + packed.notes
            behind = [first.location] if isinstance(first.volume.store, LocalStore) else []
            return _as_listing(listing, LocalStore(f"{home}/rows"), packed, behind)


def _require_dataset_format(options: SourceOptions) -> None:
    if options.source_format not in (None, "dataset"):
        raise UsageError(
            f"The source is a dataset, and --source-format says {options.source_format}. Leave "
            "that out."
        )


def _cached(home: str, parts: Sequence[Part], places: Places) -> Packed:
    """The packing in `home/rows`, which takes the place of any that is out of date."""
    files, record = places.tree.files, Path(home, "packed.json")
    data = [files[part.name] for part in parts]

    def state(uses_tree: bool) -> str:
        entries: Iterable[Entry] = files.entries if uses_tree else data
        about = [(part.name, part.split, list(part.leaves.items())) for part in parts]
        return digest([VERSION, about, repr(places.given), sorted(entry[:3] for entry in entries)])

    old = None
    with suppress(OSError, msgspec.DecodeError):
        if all(Path(home, "rows", name).exists() for name in (PICTURES, CELLS, MEMBERS)):
            old = msgspec.json.decode(record.read_bytes(), type=_Kept)
    if old and old.state == state(old.uses_tree):
        return old.packed
    with _scratch(f"{home}/partial") as folder:
        packed = pack(parts, places, folder)
        require_unchanged(data)
        # An equal copy stays, since another build may be reading it.
        if not (old and old.packed.digest == packed.digest):
            record.unlink(missing_ok=True)
            shutil.rmtree(f"{home}/rows", ignore_errors=True)
            os.replace(folder, f"{home}/rows")
    made_from = "" if places.looks_outside else state(places.uses_tree)
    record.write_bytes(msgspec.json.encode(_Kept(packed, made_from, places.uses_tree)))
    return packed


@contextmanager
def _scratch(folder: str) -> Iterator[str]:
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _as_listing(listing: Listing, store: Store, packed: Packed, behind: list[str]) -> RowListing:
    where, options, notes = listing.location, listing.options, list(packed.notes)
    if not packed.splits:
        raise SourceError(f"{where} has no rows.")
    form = options.bbox_format or packed.boxes.settle(where, packed.is_own, notes.append)
    tables = _given_tables(listing) or (_built_tables(behind) if packed.is_own else [])
    name = f"coco-{digest([form, tables])[:16]}.zip"
    if not store.stat(name):
        for earlier in Path(store.url).glob("coco-*"):
            earlier.unlink()
        write_documents(store.locate(f"{name}.partial"), store.url, packed, form, tables)
        store.move(f"{name}.partial", name)
    files, pictures = _members(store, name), _members(store, PICTURES)
    index = msgspec.json.decode(files[INDEX].read(), type=Index)
    if not index.files:
        raise SourceError(
            f"The dataset would have no rows: none of the images of {where} can be used. For one, "
            f"{index.problems[0].message}. If they are elsewhere, name their folder with --images."
        )
    source = listing.tree.files.as_dict()
    for path, picture in index.files.items():
        entry = source[picture.path] if picture.path else pictures[picture.digest]
        address = entry.volume.inner(entry) if isinstance(entry.volume, Folder) else entry.address
        files[path] = entry._replace(path=path, address=address)
    if listing.metadata and listing.metadata in source:
        files[listing.metadata] = source[listing.metadata]
    index.files, index.notes = {}, notes + index.notes
    return RowListing(
        where,
        options,
        Tree(Files(files.values()), listing.tree.unreadable),
        listing.root_url,
        metadata=listing.metadata,
        notes=listing.notes,
        index=index,
        cells=pa.ipc.open_stream(store.read(CELLS)).read_next_batch(),
        object_fields=pa.ipc.read_schema(pa.py_buffer(store.read(MEMBERS))),
        cell_files=pictures,
        is_own=packed.is_own,
    )


def _members(store: Store, name: str) -> dict[str, Entry]:
    stat = store.stat(name)
    assert stat is not None
    return {entry.path: entry for entry in Archive(store, name, stat).entries({})}


def _given_tables(listing: Listing) -> list[Record]:
    """The categories, `info` and licences of what --annotations names."""
    documents = (
        CocoReader().read(listing, ignore_problem, ignore_note) if listing.annotations else ()
    )
    return [
        {
            key: parse_span(text, span.start, span.end) if type(span) is ArraySpan else span
            for key, span in (members or {}).items()
            if key in ("info", "licenses", "categories")
        }
        for text, _, members, _ in documents
    ]


def _built_tables(paths: list[str]) -> list[Record]:
    """Those of the built dataset in whose folder one of these files lies, if there is one."""
    for path in paths:
        folder = os.path.dirname(os.path.dirname(path))
        if os.path.isabs(path) and os.path.isdir(os.path.join(folder, ".cocoshard")):
            with suppress(CocoshardError):
                if dataset := find_dataset(folder, None):
                    return list(dataset.tables().values())
    return []
