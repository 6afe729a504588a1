"""How a dataset differs from a source that was curated, or that is itself a dataset.

No record of such a source is what an export gives, so its rows are made again and compared.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import xxhash

from cocoshard.base.problems import LEAVES_IMAGE_OUT, ignore_problem
from cocoshard.base.progress import Advance
from cocoshard.base.values import Record, id_text
from cocoshard.dataset.manifest import checksum
from cocoshard.dataset.opening import Dataset
from cocoshard.exporting.comparison import (
    LEFT_OUT,
    covering_hashes,
    table_differences,
    unexcused,
    value_differences,
)
from cocoshard.pipeline.batches import placed_batches
from cocoshard.pipeline.prepare import Prepared
from cocoshard.schema.arrays import indices, rows_of
from cocoshard.schema.extra import RowExtra
from cocoshard.schema.image_header import open_any_size, with_orientation
from cocoshard.schema.widening import OBJECT_LISTS


def replayed_differences(
    dataset: Dataset, prepared: Prepared, strict: bool, advance: Advance
) -> Iterator[str]:
    source = prepared.source
    reported = [] if strict else [p for p, _ in dataset.problems() if p.code in LEFT_OUT]
    yield from table_differences(dataset, source)
    yield from unexcused(source, reported, [])
    keys = zip(source.rows.source_splits, map(id_text, source.rows.ids), strict=True)
    unseen = {key: n for n, key in enumerate(keys)}
    splits = [file.split for file in dataset.manifest.origin.files]
    for shard in (shard for shard in dataset.manifest.shards if shard.rows):
        for batch in dataset.batches(shard):
            ours = {}
            for row in rows_of(batch):
                key = (
                    RowExtra.parse(row["extra"]).split_in_source(shard.split, splits),
                    id_text(row["image_id"]),
                )
                if key in unseen:
                    ours[unseen.pop(key)] = key, row
                else:
                    yield f"image {key[1]} of {key[0]} is in the dataset, but not in the source"
            for position, theirs in _made_again(prepared, shard.split, sorted(ours)):
                (split, image_id), row = ours.pop(position)
                pair = (
                    _comparable(theirs, prepared.class_names),
                    _comparable(row, dataset.manifest.class_names),
                )
                yield from (
                    f"image {image_id} of {split}: {d}" for d in value_differences(*pair, "")
                )
            for (split, image_id), _ in ours.values():
                yield f"image {image_id} of {split} is in the dataset, and no image in the source"
            advance(len(batch))
    later = covering_hashes(dataset)
    excused = {(p.split, p.id) for p in reported if p.code in LEAVES_IMAGE_OUT}
    for (split, image_id), position in unseen.items():
        made = (
            [
                _comparable(row, prepared.class_names)
                for _, row in _made_again(prepared, "train", [position])
            ]
            if later or (split, image_id) in excused
            else None
        )
        is_covered = made and bytes.fromhex(made[0]["image"]["hash"]) in later
        if not is_covered and not (made == [] and (split, image_id) in excused):
            yield f"image {image_id} of {split} is in the source, but not in the dataset"


def _made_again(
    prepared: Prepared, split: str, positions: Sequence[int]
) -> Iterator[tuple[int, Record]]:
    rows, conversion = prepared.source.rows.take(indices(positions)), prepared.conversion(split)
    for places, batch in placed_batches(rows, conversion, ignore_problem) if positions else ():
        yield from zip((positions[n] for n in places.tolist()), rows_of(batch), strict=True)


def _comparable(row: Record, class_names: Sequence[str]) -> Record:
    """Another version of Pillow may encode other bytes, so a shrunk image is its original."""
    extra, data = RowExtra.parse(row["extra"]), row["image"]["bytes"]
    data = with_orientation(data, extra.exif) if extra.exif else data
    content = extra.original[1] if extra.original else xxhash.xxh3_128_hexdigest(data)
    extra.source_split = None
    row = row | {"image": {"path": row["image"]["path"], "hash": content}, "extra": extra.encode()}
    if row.get("panoptic_mask"):
        mask = open_any_size(row["panoptic_mask"]["bytes"])
        with suppress(Exception):  # One that is damaged is compared as it is.
            row["panoptic_mask"] = row["panoptic_mask"] | {"bytes": checksum(mask.tobytes())}
    for name in filter(row.__contains__, OBJECT_LISTS):
        row[name] = row[name] | {"category": [class_names[n] for n in row[name]["category"]]}
    return row
