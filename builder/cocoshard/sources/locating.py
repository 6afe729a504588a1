"""Listing what lies at a path: annotation files and images, or another program's data files."""

import os
import posixpath
import re
from dataclasses import replace
from itertools import islice

from cocoshard.base.errors import SourceError, without_secrets
from cocoshard.base.options import PathLike, SourceOptions, StorageOptions
from cocoshard.base.split_names import mentioned_split
from cocoshard.dataset.opening import dataset_store
from cocoshard.sources.coco.json_text import scan_ahead
from cocoshard.sources.files.image_names import IMAGE_ENDINGS
from cocoshard.sources.files.listing import Listing, list_source, lone_file, zip_members
from cocoshard.sources.files.tree import IMAGEFOLDER_TABLES, Entries, Folder, Tree
from cocoshard.sources.join import ListedFiles
from cocoshard.sources.source import ListedSource
from cocoshard.storage.locations import find_address

_DATA_ENDINGS = (".parquet", ".arrow", ".feather", ".jsonl")
_COCO_KEY = re.compile(rb'"(images|annotations|categories|licenses|info)"\s*:\s*[\[{]')
_STATE_FILES = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_MOST_PROBES = 20


def list_path(source: PathLike, options: SourceOptions, storage: StorageOptions) -> ListedSource:
    location = os.fsdecode(source)
    if (address := find_address(source)) and address.is_guess:
        location = dataset_store(source, storage).url
    if entry := lone_file(location, _DATA_ENDINGS, storage):
        from cocoshard.sources.arrow.source import list_data_files, list_options

        listing = replace(list_options(options, storage), location=without_secrets(location))
        listing.tree.files.add([entry])
        return list_data_files(listing, [entry.path], Folder(entry.volume.store))
    is_search = not options.annotations and options.source_format in (None, "coco")
    listing = list_source(location, options, storage, scan_ahead if is_search else lambda _: None)
    if options.source_format in (None, "dataset"):
        paths = [path for path in _data_paths(listing.tree) if path != listing.metadata]
        if paths and (options.source_format or not _has_annotations(listing)):
            from cocoshard.sources.arrow.source import list_data_files

            return list_data_files(listing, paths, None)
        if (listing.annotations or not _mount_zips(listing)) and options.source_format:
            raise SourceError(
                f"{listing.location} has no Parquet or Arrow file and no metadata.jsonl. Check the "
                "path and --source-format."
            )
    return ListedFiles.of(listing)


def _data_paths(tree: Tree) -> list[str]:
    """A folder's data files of one kind, since Parquet and Arrow may hold the same rows."""
    paths = [p for p in tree.files.ending(*_DATA_ENDINGS) if not p.startswith(tree.exports)]
    names = {path: posixpath.basename(path).lower() for path in paths}
    tables = [path for path in paths if names[path] in IMAGEFOLDER_TABLES]
    parquet = [p for p in paths if names[p].endswith(".parquet") and p not in tables]
    # `map` leaves its results beside the rows that they were made from.
    arrow = [path for path in paths if re.fullmatch(r"(?!cache-).*\.(arrow|feather)", names[path])]
    return parquet or arrow or tables


def _has_annotations(listing: Listing) -> bool:
    """Whether a folder seems to have annotation files. Only the start of a few is read."""
    tree = listing.tree
    if listing.annotations:  # Beside rows that hold their images, it is there for its categories.
        return not listing.members or any(p.lower().endswith(IMAGE_ENDINGS) for p in tree.files)
    own = tree.without_exports()
    paths = own.files.ending(".json")
    texts = (own.files[path] for path in paths if posixpath.basename(path) not in _STATE_FILES)
    heads = (next(e.volume.blocks(e), b"")[: 1 << 16] for e in islice(texts, _MOST_PROBES))
    if any(_COCO_KEY.search(head.replace(b"\0", b"")) for head in heads):
        return True
    from cocoshard.sources.registry import READERS

    seen = replace(listing, tree=own)
    return any(reader.detect(seen) for reader in READERS.values())


def _mount_zips(listing: Listing) -> bool:
    """List the files of each split's zip of COCO, as a repo with a loading script has, if any."""
    files = listing.tree.files
    zips = {path[:-4]: files[path] for path in files.ending(".zip")}
    zips = {stem: e for stem, e in zips.items() if mentioned_split(posixpath.basename(stem))}
    if not zips or _has_annotations(listing):
        return False
    found = []
    for stem, entry in zips.items():
        if stem.endswith("-mini") and stem.removesuffix("-mini") in zips:
            listing.notes.append(f"{entry.path} was passed over, as a sample of another zip.")
        else:
            found.append(zip_members(entry).inside(stem))
    members = Entries.joined(found)
    if not any(path.lower().endswith(".json") for path in members.paths):
        return False
    listing.tree.add(members)
    return True
