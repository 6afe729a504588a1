"""Going on from a damaged dataset: each row that is whole anywhere is saved, and the rest known."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from cocoshard.base.errors import DatasetError, MissingFileError, SourceError
from cocoshard.base.text import counted, flag, listed, shown
from cocoshard.dataset import paths
from cocoshard.dataset.history import VersionStore
from cocoshard.dataset.manifest import File, Shard
from cocoshard.dataset.opening import Assembled, Dataset
from cocoshard.dataset.row_index import SCHEMA, RowIndexer, claimants, decode_index
from cocoshard.dataset.shards import ShardReader
from cocoshard.dataset.transaction import Transaction
from cocoshard.rows.arrays import InexactError, indices, recast_batch
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.writing.shards import encode_again

# A row is whole if it gives these columns of the row index again.
_PROOF = "image_id file_name image_hash stored_hash annotations_hash cells_hash".split()


def salvaged(
    dataset: Dataset, damaged: Collection[File], transaction: Transaction
) -> tuple[Dataset, pa.Table]:
    """A dataset with its damaged shards staged anew, and the row index of the lost rows."""
    manifest, store = dataset.manifest, transaction.store
    form, shards, places = manifest.main_format, [], {}
    parts, lost = dict[str, pa.Table](), [SCHEMA.empty_table()]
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
        rows = pa.Table.from_batches(found[n] for n in sorted(found)).combine_chunks()
        with store.workspace(paths.staging_folder(transaction.generation)) as folder:
            result = encode_again(dataset, shard, rows.to_batches(), transaction.generation, folder)
            for name, file in ((form, result.shard.files[form]), ("claims", result.shard.claims)):
                if file:
                    transaction.put(os.path.join(folder, name), file)
                    places[file.path] = transaction.place_of(file)
        # No source has the key of a shard that lacks rows.
        shards.append(replace(result.shard, key="" if len(found) < shard.rows else shard.key))
        parts[shards[-1].files[form].path] = decode_index(result.index or b"")
    gone = pa.concat_tables(lost)
    names = set(claimants(gone)[1].unique().to_pylist())
    sources = (replace(s, fingerprint="") if s.name in names else s for s in manifest.sources)
    manifest = replace(manifest, shards=tuple(shards), sources=tuple(sources))

    def part_of(shard: Shard) -> pa.Table:
        own = parts.get(shard.files[form].path)
        return dataset.index_of(shard) if own is None else own

    return Assembled(VersionStore(dataset.store, places), manifest, part_of, dataset), gone


def _whole_rows(dataset: Dataset, shard: Shard) -> dict[int, pa.RecordBatch]:
    """The rows of a damaged shard that are found as they were written, by their positions."""
    wanted: dict[Any, list[int]] = defaultdict(list)
    for position, proof in enumerate(_proofs(dataset.index_of(shard))):
        wanted[proof].append(position)
    found, schema, indexing = {}, dataset.schema(), dataset.indexing()
    for batch in _candidates(dataset, shard, wanted):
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
    dataset: Dataset, shard: Shard, wanted: Collection[Any]
) -> Iterator[pa.RecordBatch]:
    """What can be read of a shard in any format, and then of earlier ones that had a wanted row."""
    yield from _readable(dataset, shard)
    seen = set(shard.files.values())
    for version in dataset.manifest.versions:
        with suppress(DatasetError, MissingFileError):
            earlier = dataset.at(version.number) if wanted else None
            for own in earlier.manifest.shards if earlier else ():
                is_new = not seen.issuperset(own.files.values())
                seen.update(own.files.values())
                assert earlier is not None
                if is_new and any(proof in wanted for proof in _proofs(earlier.index_of(own))):
                    yield from _readable(earlier, own)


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
