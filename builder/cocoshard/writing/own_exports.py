"""Knowing a dataset's own exports when they come back, and the copies of pictures that they hold.

An export may shrink or scrub a picture, or convert it for YOLO. An arriving file is such a *copy*
if doing that to a stored one gives its very bytes. What is proved so is remembered, by hashes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.joins import is_in, tally
from cocoshard.base.options import Curation
from cocoshard.base.packed import Indices, taken
from cocoshard.base.workers import spread
from cocoshard.dataset.manifest import COPIES, File
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import HASH, SCHEMA, decode_index
from cocoshard.dataset.transaction import Transaction
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.gps import without_gps
from cocoshard.rows.image_header import has_same_shape, read_header
from cocoshard.rows.labels import declared_categories, name_of
from cocoshard.rules.editing import BoxScales
from cocoshard.rules.lasting import Rules
from cocoshard.rules.shrinking import resized, trainable
from cocoshard.sources.labels import kept_bytes, kept_files
from cocoshard.sources.source import Images, Source
from cocoshard.writing.thumbnails import Thumbnails, encoded, is_heavy, stored_pictures

# A copy's size in bytes and its hash, the hash of its row, and its width over the stored picture's.
_SCHEMA = pa.schema({"size": pa.int64(), "hash": HASH, "original": HASH, "scale": pa.float64()})
# How many stored pictures are tried for one that arrives, beside those that have its name.
_MOST_TRIED = 4
# A box that is just large enough must stay so, though its numbers were rounded on the way.
_ROUNDING = 0.999
# As the layouts `coco` and `roboflow` write them, and as the rows of `datasets` are read.
_OUR_KEYS = ["info", "licenses", "categories", "images", "annotations"]


class _Trial(NamedTuple):
    """A stored picture, and the width, height and hash of each file that may be a copy of it."""

    data: bytes
    path: str
    original: bytes
    files: set[tuple[int, int, bytes]]


class OwnExports:
    """What a dataset knows of the files that it gave out."""

    def __init__(self, old: Dataset | None, thumbnails: Thumbnails) -> None:
        self._old, self._thumbnails = old, thumbnails

    @cached_property
    def _index(self) -> pa.Table:
        return self._old.row_index if self._old else SCHEMA.empty_table()

    @cached_property
    def _removed(self) -> pa.Array:
        return pa.array(Rules.of(self._old).removed(), HASH)

    @cached_property
    def _proved(self) -> pa.Table:
        with suppress(DatasetError, MissingFileError):  # They can be proved again.
            if self._old and COPIES in self._old.manifest.attachments:
                copies = decode_index(self._old.attachment(COPIES))
                return _of_originals(copies, self._index["image_hash"], self._removed)
        return _SCHEMA.empty_table()

    def _stored_copies(self, index: pa.Table) -> pa.Table:
        """The pictures that rows have in place of their sources' files, which any export gives."""
        columns = index.select(["stored_size", "stored_hash", "image_hash"]).drop_null()
        return pa.table([*columns.columns, np.ones(len(columns))], schema=_SCHEMA)

    def sizes(self) -> list[int]:
        """Only a file of one of these sizes, or of one in the row index, can be a known copy."""
        return list(self._proved["size"].to_pylist())

    def copies_among(self, files: pa.Array) -> pa.Table:
        """The `hash`, `original` and `scale` of the known copies that have one of these hashes."""
        copies = pa.concat_tables([self._stored_copies(self._index), self._proved])
        return copies.filter(is_in(copies["hash"], files))

    def originals(self, files: pa.Array) -> pa.Array:
        """The hashes, with that of its row in place of each copy's."""
        if not len(copies := self.copies_among(files)):
            return files
        found = copies["original"].take(pc.index_in(files, copies["hash"]))
        return pc.coalesce(found.combine_chunks(), files)

    def look_at(
        self, source: Source, files: pa.Array, is_alone: bool, version: Callable[[int], Dataset]
    ) -> pa.Array:
        """Make the thumbnails of a source's new pictures, and find the copies among them.

        Args:
            files: Its files' hashes, as far as they are known. They are returned with more.
            is_alone: Whether the dataset has no other source. Only namesakes are compared then.
            version: Opens an earlier version, which may have a picture that was removed since.
        """
        index, old = self._index, self._old
        is_new = ~is_in(self.originals(files), index["image_hash"], self._removed)
        stored = np.arange(len(index))
        if is_alone:
            names = source.images.names.as_unicode().array.cast(pa.string())
            is_new &= is_in(names, index["file_name"])
            stored = stored[is_in(index["file_name"], names.filter(is_new))]
        if not len(rows := np.flatnonzero(is_new)):
            return files
        new = source.rows.take(rows)
        made = self._thumbnails.make_arriving(new)
        files = pc.replace_with_mask(files, is_new, made)
        if old is None:
            return files
        self._prove(old, stored, new.images, made)
        if len(self.copies_among(files)) or self.has_our_column(source):
            erased = [bytes.fromhex(own.content) for own in Rules.of(old).erased]
            wanted = self._removed.filter(~is_in(self._removed, pa.array(erased, HASH)))
            for earlier in old.manifest.versions if len(wanted) else ():
                with suppress(DatasetError, MissingFileError):
                    had = (dataset := version(earlier.number)).row_index["image_hash"]
                    self._prove(dataset, np.flatnonzero(is_in(had, wanted)), new.images, made)
                    wanted = wanted.filter(~is_in(wanted, had))
        return files

    def _prove(self, dataset: Dataset, rows: Indices, images: Images, files: pa.Array) -> None:
        """Find which of some arriving files are copies of these rows of a version."""
        thumbnails = self._thumbnails
        thumbnails.make_stored(dataset, rows)
        index = taken(dataset.row_index.select(["image_hash", "path", "image_size"]), rows)
        ours, theirs = thumbnails.of(files), thumbnails.of(index["image_hash"])
        pairs: dict[int, set[tuple[int, int, bytes]]] = defaultdict(set)
        for row, other, size in self._suspects(images, ours, index["path"].fill_null(""), theirs):
            pairs[other].add((*size, files[row].as_py()))
        tried = indices(sorted(pairs))
        trials = map(
            _Trial,
            stored_pictures(dataset, rows[tried]),
            *(index[name].take(tried).to_pylist() for name in ("path", "image_hash")),
            map(pairs.__getitem__, tried.tolist()),
        )
        results = spread(_copies, trials, is_heavy(index["image_size"].take(tried).to_numpy()))
        found = [dict(zip(_SCHEMA.names, copy, strict=True)) for own in results for copy in own]
        self._proved = pa.concat_tables([self._proved, pa.Table.from_pylist(found, _SCHEMA)])

    def _suspects(
        self, images: Images, ours: pa.Table, paths: pa.ChunkedArray, theirs: pa.Table
    ) -> Iterator[tuple[int, int, tuple[int, int]]]:
        """Each arriving picture with a stored one that it may be a copy of, and with its size."""
        own_sizes, sizes = (
            np.stack([table[name].fill_null(0).to_numpy() for name in ("width", "height")], 1)
            for table in (ours, theirs)
        )
        is_png = images.paths.ending_with(".png")
        # A JPEG is never converted, and so only a smaller picture or a namesake can be its copy.
        may_convert = ~pc.match_substring_regex(paths, r"(?i)\.jpe?g$").to_numpy() & is_png.any()
        stems, own_stems = _stems(paths), _stems(images.paths.as_unicode().array.cast(pa.string()))
        may_shrink = sizes.max(1, initial=0) > own_sizes.max(1).min()
        rows = np.flatnonzero(may_convert | may_shrink | is_in(stems, own_stems))
        for row, found in self._thumbnails.near(ours, taken(theirs, rows), own_sizes.min(1)):
            found, size = rows[found], own_sizes[row]
            found = found[has_same_shape(size, sizes[found].T)]
            is_larger = sizes[found].max(1) > size.max()
            is_namesake = is_in(stems.take(found), own_stems.slice(row, 1))
            is_namesake &= sizes[found].max(1) >= size.max()
            for other in (*found[is_larger][:_MOST_TRIED], *found[is_namesake]):
                yield row, int(other), (int(size[0]), int(size[1]))

    def has_our_column(self, source: Source) -> bool:
        """Whether a source has the `source_name` that this dataset's rows have."""
        names = source.images.cells.get(SOURCE_NAME)
        known = self._old.manifest.sources if self._old else ()
        return names is not None and not {s.name for s in known}.isdisjoint(names.to_pylist())

    def is_echo(self, name: str, source: Source, files: pa.Array) -> bool:
        """Whether a source is an export or an edit of this dataset."""
        if self.has_our_column(source) or len(self.copies_among(files)):
            return True
        index, old = self._index, self._old
        if old is None:
            return False
        # Nothing but the way of writing tells a tool's export of the same pictures from ours.
        manifest, tables = old.manifest, source.tables
        rows = index.select(["image_hash", "path", SOURCE_NAME])
        rows = rows.filter(is_in(rows["image_hash"], files))
        rows = rows.take(pc.index_in(files, rows["image_hash"]))
        earlier = {*takewhile(name.__ne__, (own.name for own in manifest.sources))}
        if not manifest.sources and name != manifest.origin.name:
            earlier.add(manifest.origin.name)
        if not earlier or 2 * rows["path"].null_count > len(rows):
            return False
        folders = {path.partition("/")[0] for path in source.images.paths}
        if manifest.sources and folders <= earlier and folders <= {*tally(rows[SOURCE_NAME])}:
            return True
        if not manifest.sources and tables == old.tables():
            return bool(
                rows["path"]
                .cast(pa.large_binary())
                .equals(pa.chunked_array([source.images.paths.array]))
            )
        table = next(iter(tables.values()), {})
        classes = (name_of(*pair) for pair in declared_categories(table))
        return all(map(str.__eq__, classes, manifest.class_names)) and (
            list(table) == _OUR_KEYS
            or any(b'\nnames:\n  0: "' in kept_bytes(f) for f in kept_files(tables, "shared"))
        )

    def box_scales(self, images: Images, files: pa.Array, steps: Sequence[Curation]) -> BoxScales:
        """How an echo's boxes compare with those that the first of these steps has judged."""
        index, copies = self._index, self.copies_among(files).to_pydict()
        stored = files.filter(is_in(files, index["image_hash"]))
        scales = dict.fromkeys(stored.to_pylist(), _ROUNDING)
        shrunk = set()
        if any(step.max_side for step in steps):  # The size that it judged by is gone.
            shrunk = set(index["image_hash"].filter(index["shrunk"].is_valid()).to_pylist())
        for _, content, original, scale in reversed([*zip(*copies.values(), strict=True)]):
            scales[content] = 0 if original in shrunk else scale * _ROUNDING
        rows = zip(images.source_splits, images.names, files.to_pylist(), strict=True)
        return {(split, name): scales[own] for split, name, own in rows if own in scales}

    def attach(self, transaction: Transaction, index: pa.Table, rules: Rules) -> dict[str, File]:
        """Stage the copies of the pictures that a row index has, or that the rules keep out."""
        removed = pa.array(rules.removed(), HASH)
        copies = _of_originals(self._proved, index["image_hash"], removed)
        if len(removed):
            gone = self._stored_copies(self._index)
            gone = gone.filter(~is_in(gone["original"], index["image_hash"]))
            copies = pa.concat_tables([copies, _of_originals(gone, removed)])
        if not len(copies):
            return {}
        return {COPIES: transaction.attach(COPIES, "index", encoded(copies.combine_chunks()))}


def _copies(trial: _Trial) -> list[tuple[int, bytes, bytes, float]]:
    """Those of a trial's files that an export makes of its picture, as rows of `_SCHEMA`."""
    found, header = [], read_header(trial.data)
    for size in {(width, height) for width, height, _ in trial.files}:
        with suppress(Exception):  # Pillow raises all sorts of errors, and so did the export.
            made = {trial.data, resized(trial.data, size)}
            made |= {without_gps(own)[0] for own in made}
            for data in made | {trainable(trial.path, own)[1] for own in made}:
                if (*size, content := xxhash.xxh3_128_digest(data)) in trial.files and header:
                    scale = size[0] / header.displayed[0]
                    found.append((len(data), content, trial.original, scale))
    return found


def _of_originals(copies: pa.Table, *hashes: pa.Array | pa.ChunkedArray) -> pa.Table:
    return copies.filter(is_in(copies["original"], *hashes))


def _stems(paths: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(paths, r"^.*/|\.[^./]*$", "")
