"""Choosing the images to validate on, for a trainer that needs some where a dataset has none."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices, Mask, Texts, in_one_piece, taken
from cocoshard.dataset.opening import Dataset
from cocoshard.rows.arrays import to_values
from cocoshard.rules.splits import group_names, linked_keys, text_hashes, uploads

_SHARE = 0.1


def row_keys(rows: pa.RecordBatch | pa.Table) -> Texts:
    """Give each row's `image_id` and `file_name` as one text."""
    ids, names = (rows[name].cast(pa.string()) for name in ("image_id", "file_name"))
    keys = pc.binary_join_element_wise(ids, names, "\0")
    return Texts.of_arrow(keys if isinstance(keys, pa.Array) else in_one_piece(keys))


def held_out(dataset: Dataset, split: str, keys: Texts) -> Mask:
    """Choose about a tenth of these rows of a split, or none if they all belong together.

    They are chosen by their hashes, so nearly all stay on their side as the dataset grows.
    """
    contents, units = _units(dataset, split, keys)
    present, firsts, units, sizes = np.unique(units, True, True, True)
    is_held, room = np.zeros(len(sizes), np.bool_), max(1, round(_SHARE * len(units)))
    order = np.argsort(text_hashes(contents.take(present)))
    for unit, size in zip(order.data, sizes[order].data, strict=True):
        if size <= room:
            is_held[unit] = True
            room -= size
    if not is_held.any():
        is_held[np.lexsort((firsts, sizes))[0]] = True
    return is_held[units] & (len(sizes) > 1)


def _units(dataset: Dataset, split: str, wanted: Texts) -> tuple[Texts, Indices]:
    """Join the `wanted` rows with all that `--split-ratios` would keep them with."""
    manifest, index = dataset.manifest, dataset.row_index
    positions = np.flatnonzero(pc.equal(index["split"], split))
    rows = taken(index.select(["image_id", "file_name", "image_hash"]), positions)
    # The hashes are only compared and hashed again, so they need not be text.
    contents = Texts(in_one_piece(rows["image_hash"]).cast(pa.large_binary()))
    links = [keys := row_keys(rows), uploads(Texts.of_arrow(in_one_piece(rows["file_name"])))]
    group_by = manifest.splitting.group_by or ""
    if (column := manifest.origin.table_columns.get(group_by) or group_by) in manifest.features:
        batches = (b for s in dataset.splits(split)[split] for b in dataset.batches(s, [column]))
        links.append(Texts.joined(group_names(to_values(batch[column])) for batch in batches))
    contents, units = linked_keys(contents, links)
    return contents, units[pc.index_in(wanted.array, keys.array).to_numpy()]
