"""Two versions of one source, and what real readers may see while one replaces the other."""

import tempfile
from contextlib import suppress

import datasets
import pyarrow as pa

from support.readers import parquet_rows, raw_rows
from support.sources import annotation, coco, image, picture, write_files

# Holds two of the images below.
SHARD_SIZE = 6000


def write_version(folder, version, count=4):
    """Version 1 has another first box in each split, a changed last picture and no test split."""
    files = {}
    for number, split in enumerate(("train", "val", "test")[: 3 - version % 2]):
        ids = range(1000 * number, 1000 * number + count)
        objects = [annotation(id, id, area=version if (id - ids[0]) % 4 == 0 else 9) for id in ids]
        files[f"{split}/_annotations.coco.json"] = coco([image(id) for id in ids], objects)
        files |= {f"{split}/{id}.jpg": picture(version * (id == ids[-1])) for id in ids}
    return write_files(folder, files)


def by_split(folder):
    splits = {path.name.partition("-")[0] for path in folder.glob("data/*.parquet")}
    return {split: parquet_rows(folder, split) for split in splits}


def views(folder):
    """What each reader that does not fail gets: rows by split."""
    seen = {}
    with suppress(pa.ArrowInvalid, OSError):
        seen["glob"] = by_split(folder)
    with suppress(Exception), tempfile.TemporaryDirectory() as cache:
        loaded = datasets.load_dataset(str(folder), cache_dir=cache)
        seen["load_dataset"] = {split: raw_rows(rows) for split, rows in loaded.items()}
    with suppress(Exception):
        loaded = datasets.load_from_disk(str(folder))
        seen["load_from_disk"] = {split: raw_rows(rows) for split, rows in loaded.items()}
    return {reader: rows for reader, rows in seen.items() if rows}


def assert_no_mixture(folder, *allowed):
    for reader, rows in views(folder).items():
        assert rows in allowed, f"{reader} saw a mixture"


def assert_finished(folder, expected):
    assert views(folder) == dict.fromkeys(("glob", "load_dataset", "load_from_disk"), expected)
    assert not list(folder.glob(".cocoshard/staging/*/*")) + list(folder.rglob("*partial*"))
