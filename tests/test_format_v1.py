"""A dataset of format version 1, built from the sample. Never rebuild it: it is the promise."""

import shutil
from pathlib import Path

import datasets
import pytest

import cocoshard
from support.readers import parquet_rows, raw_rows
from support.sources import edit_json
from support.versions import by_split
from support.weeks import Shot, write_week


@pytest.fixture
def old(out):
    return shutil.copytree(Path(__file__).with_name("format_v1"), out)


def test_it_loads(old):
    for load in (datasets.load_dataset, datasets.load_from_disk, cocoshard.load_dataset):
        dataset = load(str(old))
        assert dataset.num_rows == {"train": 24, "validation": 8, "test": 8}
        assert raw_rows(dataset["train"]) == parquet_rows(old, "train")
        row = dataset["train"][0]
        assert (row["image"].size, row["zone"], row["objects"]["category"]) == (
            (256, 256),
            "011",
            [3, 1],
        )


def test_it_verifies_exports_and_is_rebuilt_incrementally(old, tmp_path):
    source = tmp_path / "source"
    assert cocoshard.verify(old).differences == ()
    assert cocoshard.export(old, source).files == 50
    assert cocoshard.verify(old, against=source).differences == ()
    edit_json(
        source / "annotations/instances_val.json", lambda d: d["annotations"][0].update(area=1)
    )
    result = cocoshard.build(source, old)
    assert (result.shards_written, result.shards_reused) == (1, 3)
    assert datasets.load_from_disk(str(old))["validation"][0]["objects"]["area"][0] == 1
    assert cocoshard.verify(old, against=source).differences == ()


def test_it_takes_an_add_with_no_row_changed(old, tmp_path):
    before = by_split(old)
    cocoshard.export(old, tmp_path / "original")
    result = cocoshard.add(old, write_week(tmp_path / "w2", [Shot(1)]))
    assert result.changes == {"added": 1, "removed": 0, "changed": 0, "moved": 0}
    after = by_split(old)
    new = after["train"].pop()
    assert (new["source_name"], new["image_id"]) == ("w2", 41)
    assert after == {
        s: [r | {"source_name": "original"} for r in rows] for s, rows in before.items()
    }
    assert cocoshard.verify(old, against=tmp_path / "original").differences == ()
    cocoshard.restore(old)
    assert by_split(old) == before
