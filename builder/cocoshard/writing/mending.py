"""Going on from a damaged dataset: each row that is whole anywhere is saved, and the rest known."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from cocoshard.base.errors import DatasetError, MissingFileError, SourceError
from cocoshard.base.text import counted, flag, listed, shown
from cocoshard.dataset import paths
from cocoshard.dataset.history import VersionStore
from cocoshard.dataset.manifest import File, Manifest, Shard, Version
from cocoshard.dataset.opening import Assembled, Dataset
from cocoshard.dataset.row_index import SCHEMA, RowIndexer, claimants, decode_index
from cocoshard.dataset.shards import ShardReader
from cocoshard.dataset.transaction import Transaction
from cocoshard.rows.arrays import InexactError, indices, recast_batch
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store
from cocoshard.writing.shards import ShardResult, encode_again

# A row is whole if it gives these columns of the row index again.
_PROOF = "image_id file_name image_hash stored_hash annotations_hash cells_hash".split()


def salvaged(
    dataset: Dataset, damaged: Collection[File], transaction: Transaction
) -> tuple[Dataset, pa.Table]:
    """A dataset with its damaged shards staged anew, and the row index of the lost rows."""
    manifest, store = dataset.manifest, transaction.store
    form, shards, places = manifest.main_format, [], {}
    parts, lost = dict[File, pa.Table](), [SCHEMA.empty_table()]
    if not any(shard.files.get(form) in damaged for shard in manifest.shards):
        return dataset, lost[0]
    transaction.lease.take()
    for shard in manifest.shards:
        if shard.files.get(form) not in damaged:
            shards.append(shard)
            continue
        try:
            index = dataset.index_of(shard)
        except DatasetError:  # It was lost while it was current, so nothing of it was kept.
            continue
        found = _whole_rows(dataset, shard)
        lost.append(index.take(indices(n for n in range(len(index)) if n not in found)))
        if not found:
            continue
        with store.workspace(paths.staging_folder(transaction.generation)) as folder:
            result = _encoded(dataset, shard, found, transaction, folder)
            for name, file in ((form, result.shard.files[form]), ("claims", result.shard.claims)):
                if file:
                    transaction.put(os.path.join(folder, name), file)
                    places[file.path] = transaction.place_of(file)
        # No source has the key of a shard that lacks rows.
        shards.append(replace(result.shard, key="" if len(found) < shard.rows else shard.key))
        parts[result.shard.files[form]] = decode_index(result.index or b"")
    gone = pa.concat_tables(lost)
    names = set(claimants(gone)[1].unique().to_pylist())
    sources = (replace(s, fingerprint="") if s.name in names else s for s in manifest.sources)
    manifest = replace(manifest, shards=tuple(shards), sources=tuple(sources))
    return _assembled(dataset, manifest, parts, places), gone


def healing(
    last: Dataset, manifest: Manifest, transaction: Transaction, folder: Callable[[], str]
) -> Callable[[Dataset], Dataset] | None:
    """Give the versions that share a damaged shard a whole one, if all its rows are found again.

    The next commit, `manifest`, may have brought them back. `folder` makes one for a new file.
    """
    twins = {(shard.split, shard.digest): shard.files for shard in manifest.shards}
    shards, parts, places = dict[File, Shard](), dict[File, pa.Table](), {}
    for shard, form, file in ((s, *own) for s in last.manifest.shards for own in s.files.items()):
        if transaction.is_in_place(file):
            continue
        if twin := twins.get((shard.split, shard.digest), {}).get(form):
            shards[file], parts[twin] = replace(shard, files={form: twin}), last.index_of(shard)
        elif form == last.manifest.main_format:
            found = _whole_rows(last, shard, transaction.staged_version(manifest))
            if len(found) == shard.rows:
                result = _encoded(last, shard, found, transaction, own := folder())
                shards[file], new = result.shard, result.shard.files[form]
                parts[new] = decode_index(result.index or b"")
                places[new.path] = LocalStore(own), form

    def heal(version: Dataset) -> Dataset:
        def healed(shard: Shard) -> Shard:
            if not (own := shard.rows and shards.get(shard.files[version.manifest.main_format])):
                return shard
            return replace(own, key=shard.key, source_keys=shard.source_keys, claims=shard.claims)

        whole = replace(version.manifest, shards=tuple(map(healed, version.manifest.shards)))
        return _assembled(version, whole, parts, places)

    return heal if shards else None


def _encoded(
    dataset: Dataset,
    shard: Shard,
    rows: Mapping[int, pa.RecordBatch],
    transaction: Transaction,
    folder: str,
) -> ShardResult:
    table = pa.Table.from_batches(rows[n] for n in sorted(rows)).combine_chunks()
    return encode_again(dataset, shard, table.to_batches(), transaction.generation, folder)


def _assembled(
    dataset: Dataset,
    manifest: Manifest,
    parts: Mapping[File, pa.Table],
    places: Mapping[str, tuple[Store, str]],
) -> Dataset:
    """A dataset in which some shards are new, with these parts of the index and at these places."""

    def part_of(shard: Shard) -> pa.Table:
        own = parts.get(shard.files[manifest.main_format])
        return dataset.index_of(shard) if own is None else own

    return Assembled(VersionStore(dataset.store, places), manifest, part_of, dataset)


def _whole_rows(dataset: Dataset, shard: Shard, *others: Dataset) -> dict[int, pa.RecordBatch]:
    """The rows of a damaged shard that are found as they were written, by their positions."""
    wanted: dict[Any, list[int]] = defaultdict(list)
    for position, proof in enumerate(_proofs(dataset.index_of(shard))):
        wanted[proof].append(position)
    found, schema, indexing = {}, dataset.schema(), dataset.indexing()
    for batch in _candidates(dataset, shard, wanted, others):
        # Damage can give a value of any kind.
        with suppress(pa.ArrowException, InexactError, ValueError, LookupError, TypeError):
            batch.validate(full=True)
            indexer = RowIndexer(shard.split, shard.label, indexing)
            indexer.add(batch := recast_batch(batch, schema))
            for row, proof in enumerate(_proofs(indexer.table())):
                if positions := wanted.get(proof):
                    found[positions.pop(0)] = batch.slice(row, 1)
                    if not positions:
                        del wanted[proof]
    return found


def _candidates(
    dataset: Dataset, shard: Shard, wanted: Collection[Any], others: Sequence[Dataset]
) -> Iterator[pa.RecordBatch]:
    """What can be read of a shard in any format, and then of others that have a wanted row."""
    yield from _readable(dataset, shard)
    seen = set(shard.files.values())
    versions: list[Version | Dataset] = [*dataset.manifest.versions, *others]
    for version in versions:
        if not wanted:
            return
        with suppress(DatasetError, MissingFileError):
            other = version if isinstance(version, Dataset) else dataset.at(version.number)
            for own in other.manifest.shards:
                is_new = not seen.issuperset(own.files.values())
                seen.update(own.files.values())
                if is_new and any(proof in wanted for proof in _proofs(other.index_of(own))):
                    yield from _readable(other, own)


def _readable(dataset: Dataset, shard: Shard) -> Iterator[pa.RecordBatch]:
    store = dataset.store.lenient() if isinstance(dataset.store, VersionStore) else dataset.store
    for form, file in shard.files.items():
        reader = ShardReader(store, file.path, form, file.size)
        with suppress(DatasetError, MissingFileError):
            for number in range(len(reader.group_sizes)):
                with suppress(DatasetError):
                    yield from reader.group(number).to_batches()


def _proofs(index: pa.Table) -> Iterator[tuple[Any, ...]]:
    return zip(*index.select([*_PROOF, SOURCE_NAME]).to_pydict().values(), strict=True)


def loss_note(lost: pa.Table, url: str, allow_loss: bool) -> str:
    """Tell of the rows that could not be saved, or refuse to go on without them."""
    names = listed(sorted(claimants(lost)[1].unique().drop_null().to_pylist()))
    said = (
        f"A damaged shard of {url} has lost {counted(len(lost), 'row')}"
        f"{names and f' of {names}'}, such as {shown(lost['file_name'][0].as_py())}."
    )
    if allow_loss:
        return f"{said} The rest was saved."
    command = flag("cocoshard add", url) if names else "cocoshard build"
    raise SourceError(
        f"{said} Nothing was changed. To bring those back, give their source again, with "
        f"`{command}`. --allow-loss goes on with every row that is whole."
    )
