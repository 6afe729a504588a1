"""The history of the next commit: what earlier versions need and it lacks, each picture once.

All of it is staged before the commit, so that versions come and go with that one file.
`dataset/history.py` reads it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.joins import is_in
from cocoshard.base.packed import Mask
from cocoshard.dataset import paths
from cocoshard.dataset.history import OFFSET, compressed, index_path
from cocoshard.dataset.manifest import (
    COPIES,
    THUMBNAILS,
    File,
    History,
    Kept,
    Manifest,
    Pack,
    Shard,
    Version,
    encode_manifest,
)
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.pictures import PACK_ENTRY, Entries, Holder, Pictures, entries_of, is_picture
from cocoshard.dataset.row_index import decode_index, encode_index
from cocoshard.dataset.transaction import Transaction
from cocoshard.dataset.versions import versions_after
from cocoshard.storage.faults import explained
from cocoshard.storage.store import BLOCK_BYTES

# A pack is written again when one of its pictures goes, so it must not be too large.
_PACK_BYTES = 256 << 20
_FETCH_BYTES = 32 << 20
# Text of these kinds is kept as a difference, unless it is very small or very large.
_TEXT_KINDS = ("manifest", "tables", "problems", "covered-problems", "groups", "pictures")
_LEAST_FOR_DIFFERENCE, _MOST_FOR_DIFFERENCE = 3000, 32 << 20

# The attachments that nothing could make again, and that are therefore stored twice.
_IRREPLACEABLE = ("tables", "pictures")

# Gives a version as it is to be kept from now on, or None if nothing is left of it.
Amend = Callable[[Dataset], Dataset | None]


def with_history(
    transaction: Transaction,
    last: Dataset | None,
    manifest: Manifest,
    index: pa.Table | None,
    heal: Callable[[Dataset], Dataset] | None,
    amend: Amend | None,
) -> Manifest:
    """The next manifest, with its versions and their files. Without `index`, no row has changed.

    Each version goes through `heal`, if damaged shards are whole again, and then through `amend`.
    """
    if last:
        transaction.lease.take()
        manifest = _Keeper(transaction, last, manifest, heal).run(index, amend)
    old, spares = ((last and last.manifest.history) or History()).spares, {}
    for kind in (kind for kind in _IRREPLACEABLE if kind in manifest.attachments):
        spare = old.get(kind)
        is_same = spare and spare.checksum == manifest.attachments[kind].checksum
        if not (spare and is_same and transaction.is_in_place(spare)):
            name = partial(paths.attachment_path, f"spare-{kind}", "history", manifest.generation)
            spare = transaction.stage(name, [transaction.staged_version(manifest).attachment(kind)])
        spares[kind] = spare
    history = replace(manifest.history if last and manifest.history else History(), spares=spares)
    return replace(manifest, history=history)


class _Keeper:
    """Makes the history of one commit from that of the last."""

    def __init__(
        self,
        transaction: Transaction,
        last: Dataset,
        manifest: Manifest,
        heal: Callable[[Dataset], Dataset] | None,
    ) -> None:
        self._transaction, self._last, self._manifest = transaction, last, manifest
        self._heal = heal
        self._staying = {file.path for file in manifest.files()}
        self._kept = dict(last.history.entries)
        # The names that the versions need, and the pictures of the shards that were kept just now.
        self._needed: set[str] = set()
        self._hollowed: dict[str, Entries] = {}
        # By its name, the last text of each kind that was kept just now.
        self._texts: dict[str, bytes] = {}
        # Format 2's kept shards, which have their pictures in them.
        self._whole: list[Holder] = []
        self._is_review = False

    def run(self, index: pa.Table | None, amend: Amend | None) -> Manifest:
        previous, damaged = self._last.manifest, self._transaction.damaged
        versions = list(versions_after(previous, self._manifest))
        # Most commits only add the last version, and need not look at the others.
        self._is_review = is_review = bool(
            amend or damaged or self._heal or not previous.history
        ) or (
            len(versions) <= len(previous.versions)
            or any(version.main_format != previous.main_format for version in versions)
        )
        self._drop_damaged()
        for place in reversed(range(len(versions) if is_review else 1)):
            if kept := self._version(versions[place], amend):
                versions[place] = kept
            else:
                del versions[place]
        if is_review:
            self._drop_unneeded()
        packs = self._packs(index)
        numbers = {self._manifest.generation, *(version.number for version in versions)}
        return replace(
            self._manifest,
            versions=tuple(versions),
            tags={
                name: number for name, number in self._manifest.tags.items() if number in numbers
            },
            history=History(tuple(self._kept.values()), tuple(packs)),
            kept=(),
        )

    def _version(self, version: Version, amend: Amend | None) -> Version | None:
        """Keep all that a version needs. None if it is gone."""
        path = paths.commit_path(version.number)
        try:
            dataset: Dataset | None = self._last.at(version.number)
        except (DatasetError, MissingFileError):
            if amend or path not in self._kept:  # It is on the Hub, or has been given up.
                return None
            self._needed.update(self._kept)  # Its manifest may yet be put back.
            return version
        assert dataset is not None
        if not self._last.manifest.history and dataset is not self._last:
            self._whole += dataset.holders()
        dataset = self._heal(dataset) if self._heal else dataset
        if (dataset := amend(dataset) if amend else dataset) is None:
            return None
        manifest = _as_kept(dataset.manifest)
        # All are stored again or none, since each may be the base of the next.
        if amend or self._heal or path not in self._kept:
            self._put("manifest", path, encode_manifest(manifest))
        self._needed.add(path)
        for kind, file in manifest.attachments.items():
            self._file(file, partial(self._put_attachment, dataset, kind))
        for shard in manifest.shards:
            for file in shard.files.values():
                self._file(file, partial(self._put_shard, dataset, shard))
            if shard.claims:
                self._file(shard.claims, partial(self._put_claims, dataset))
        # An erasure makes it equal to the version after it, and yet it is the one before that.
        return replace(manifest.as_version(), state=version.state or manifest.as_version().state)

    def _file(self, file: File, put: Callable[[File], None]) -> None:
        if file.path not in self._staying:
            self._needed.update((file.path, index_path(file.path)))
            if file.path not in self._kept:
                with suppress(DatasetError, MissingFileError):  # What is lost cannot be kept.
                    put(file)

    def _put_attachment(self, dataset: Dataset, kind: str, file: File) -> None:
        self._put(kind, file.path, dataset.attachment(kind))

    def _put_claims(self, dataset: Dataset, file: File) -> None:
        self._put("claims", file.path, dataset.store.read(file.path))

    def _stage(self, kind: str, blocks: Iterable[bytes]) -> File:
        name = partial(paths.attachment_path, f"kept-{kind}", "history", self._manifest.generation)
        return self._transaction.stage(name, blocks)

    def _put(self, kind: str, path: str, data: bytes) -> None:
        """Keep a file that is no shard: by itself, or as a difference from the last of its kind."""
        self._kept.pop(path, None)
        stored, base = compressed(data), ""
        like = [k for k in self._kept.values() if k.file.path.startswith(f"{paths.KEPT}{kind}-")]
        # In a review, one that no version has asked for yet may be about to go.
        like = [kept for kept in like if kept.path in self._needed or not self._is_review]
        is_worth_it = len(stored) > _LEAST_FOR_DIFFERENCE and len(data) < _MOST_FOR_DIFFERENCE
        if kind in _TEXT_KINDS and like and is_worth_it:
            with suppress(DatasetError, KeyError):
                earlier = self._texts.get(like[-1].path) or self._last.history.read(like[-1].path)
                difference, chain, link = compressed(data, earlier), 0, like[-1]
                while link.base:
                    chain, link = chain + link.file.size, self._kept[link.base]
                # A chain ends once it is as large as the file, so that none takes long to read.
                if chain + len(difference) < len(stored):
                    stored, base = difference, like[-1].path
        self._kept[path] = Kept(path, self._stage(kind, [stored]), base)
        if kind in _TEXT_KINDS:
            self._texts.pop(like[-1].path if like else "", None)
            self._texts[path] = data

    def _put_shard(self, dataset: Dataset, shard: Shard, file: File) -> None:
        index, store = dataset.index_of(shard), dataset.store
        holder = dataset.holder(shard)
        cut = np.full(len(index), -1)
        # What the next commit has too is safe, and its length before it shows where it starts.
        is_carried = any(own.pictures == shard.pictures != "" for own in self._manifest.shards)

        def without_pictures() -> Iterator[bytes]:
            starts, at = holder.offsets()[1].tolist(), 0
            with explained("read", store.locate(file.path)), store.open(file.path) as stream:
                for row, (content, size) in enumerate(holder.entries.tolist()):
                    if at <= starts[row] <= file.size - size:
                        yield (before := stream.read(starts[row] - at))
                        at = starts[row] + size
                        if is_carried and before.endswith(size.to_bytes(4, "little")):
                            cut[row] = stream.seek(at) - size
                        elif is_picture(data := stream.read(size), content):
                            cut[row] = starts[row]
                        else:
                            yield data
                yield from iter(partial(stream.read, BLOCK_BYTES), b"")

        self._kept[file.path] = Kept(file.path, self._stage("shard", without_pictures()))
        self._put("rows", index_path(file.path), encode_index(index.append_column(OFFSET, [cut])))
        self._hollowed[file.path] = holder.entries[: 0 if is_carried else None].copy()

    def _drop_damaged(self) -> None:
        """Give up the kept files that were found damaged, and those that are made from them."""
        for path, kept in list(self._kept.items()):
            is_lost = kept.file in self._transaction.damaged
            if is_lost and index_path(path) in self._kept and self._last.store.stat(kept.file.path):
                # Some of its rows may be whole. The version's own checksum still shows the damage.
                data = self._last.store.read(kept.file.path)
                self._kept[path] = Kept(path, self._stage("shard", [data]))
            elif is_lost or (kept.base and kept.base not in self._kept):
                del self._kept[path]

    def _drop_unneeded(self) -> None:
        old = self._last.history
        self._kept = {path: kept for path, kept in self._kept.items() if path in self._needed}
        for path, kept in list(self._kept.items()):
            if kept.base and kept.base not in self._kept:
                kind = kept.file.path.removeprefix(paths.KEPT).rsplit("-", 2)[0]
                with suppress(DatasetError):
                    self._kept[path] = Kept(path, self._stage(kind, [compressed(old.read(path))]))

    def _packs(self, index: pa.Table | None) -> list[Pack]:
        """The packs of exactly those pictures that a kept shard has, and no current one."""
        history, parts = self._last.history, list(self._hollowed.values())
        packs = list(
            zip((self._last.manifest.history or History()).packs, history.packs, strict=True)
        )
        if not self._is_review:
            parts += (holder.entries for _, holder in packs)
        for path in self._kept.keys() - self._hollowed.keys() if self._is_review else ():
            if index_path(path) in self._kept:
                try:
                    parts.append(entries_of(decode_index(history.read(index_path(path)))))
                except DatasetError:  # It may yet be put back, and need any picture.
                    parts += (holder.entries for holder in history.pictures.holders)
        if not (packs or self._hollowed or (self._is_review and parts)):
            return []
        wanted = np.concatenate([np.empty(0, PACK_ENTRY), *parts])
        if len(wanted):
            current = entries_of(self._last.row_index if index is None else index)
            wanted = wanted[~_is_in(wanted, current)]
        wanted = wanted[np.sort(np.unique(wanted["hash"], return_index=True)[1])]
        staying = [
            (pack, holder)
            for pack, holder in packs
            if pack.file not in self._transaction.damaged
            and np.isin(holder.entries["hash"], wanted["hash"]).all()
        ]
        packed = np.concatenate([wanted[:0], *(holder.entries for _, holder in staying)])
        wanted = wanted[~_is_in(wanted, packed)]
        pictures = Pictures([*history.pictures.holders, *self._whole] if len(wanted) else [])
        new = (self._pack(pictures, own) for own in _runs(wanted, _PACK_BYTES))
        return [*(pack for pack, _ in staying), *(pack for pack in new if pack.pictures)]

    def _pack(self, pictures: Pictures, wanted: Entries) -> Pack:
        found: list[Entries] = []

        def blocks() -> Iterator[bytes]:
            for own in _runs(wanted, _FETCH_BYTES):
                fetched = pictures.fetch(own["hash"])
                found.append(own[[data is not None for data in fetched]])
                yield from filter(None, fetched)
            yield from (entries.tobytes() for entries in found)

        return Pack(self._stage("pack", blocks()), sum(map(len, found)))


def _as_kept(manifest: Manifest) -> Manifest:
    """A manifest without its own history, and without the files that can be made again."""
    form = manifest.main_format
    files = (shard.files.get(form) for shard in manifest.shards)
    shards = (
        replace(shard, files={form: file} if file else {})
        for shard, file in zip(manifest.shards, files, strict=True)
    )
    attachments = manifest.attachments.items()
    return replace(
        manifest,
        formats=(form,),
        shards=tuple(shards),
        attachments={
            k: f for k, f in attachments if not k.startswith(("rows", COPIES, THUMBNAILS))
        },
        retired=(),
        tags={},
        versions=(),
        history=None,
        kept=(),
    )


def _is_in(entries: Entries, others: Entries) -> Mask:
    def hashes(own: Entries) -> pa.Array:
        data = pa.py_buffer(own["hash"].tobytes())
        return pa.FixedSizeBinaryArray.from_buffers(pa.binary(16), len(own), [None, data])

    return is_in(hashes(entries), hashes(others))


def _runs(entries: Entries, size: int) -> list[Entries]:
    """Some pictures in order, about so many bytes at a time."""
    cuts = np.flatnonzero(np.diff(np.cumsum(entries["size"]) // size)) + 1
    return np.split(entries, cuts) if len(entries) else []
