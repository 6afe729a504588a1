"""More datasets that release 1.1 wrote, beside their sources. Never rebuild them.

| Dataset | Was made by |
|---|---|
| `yolo` | `build sources/yolo` |
| `shrunk` | `build sources/coco --max-side 20` |
| `subclass` | `WithCount`, below, from `sources/coco` |
| `three_deep` | `add --keep 0` of `w1`, `w2` and `w3` in turn, which all label one image |
| `versions` | `build sources/coco --keep 2`; in place, `--rename cat=lion`; `--where 'width>20'` |
| `small_review` | `add --keep 0` of `draft`, and then of `review` with `--max-side 20` |
| `small_draft` | The same, with `--max-side 20` for `draft` alone |
"""

import json
import shutil
from pathlib import Path

import datasets
import pytest

import cocoshard
from support.readers import parquet_rows, raw_rows
from support.roundtrip import comparable
from support.sources import RECEIPT, snapshot
from support.weeks import Shot, class_names, write_week

FIXTURES = Path(__file__).with_name("format_v2_more")
NO_CHANGES = {"added": 0, "removed": 0, "changed": 0, "moved": 0}
# The classes and boxes of `sources/coco`.
A, B = [("cat", [4, 2, 20, 10]), ("dog", [30, 20, 8, 8])], [("cat", [1, 2, 3, 4])]
# Each dataset's training rows: the picture's size, and its objects.
TRAIN = {
    "yolo": [((40, 30), []), ((40, 30), [("cat", [10, 3, 20, 12]), ("dog", [10, 15, 20, 15])])],
    "shrunk": [((20, 15), [("cat", [2, 1, 10, 5]), ("dog", [15, 10, 4, 4])]), ((16, 12), B)],
    "subclass": [((40, 30), A), ((16, 12), B)],
    "three_deep": [
        ((40, 30), [(name, [x, 2, 4, 5])]) for name, x in (("owl", 21), ("cat", 2), ("owl", 3))
    ],
    "versions": [((40, 30), [("lion", [4, 2, 20, 10]), A[1]])],
}


class WithCount(cocoshard.CocoBuilder):
    def _info(self):
        info = super()._info()
        info.features["count"] = datasets.Value("int32")
        return info

    def _generate_examples(self, pieces):
        for key, row in super()._generate_examples(pieces):
            yield key, {**row, "count": len(row["objects"]["bbox"])}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "fixtures"))


def objects_in(dataset):
    """The classes and boxes of each training row."""
    names, found = class_names(Path(dataset)), []
    for row in parquet_rows(Path(dataset), "train"):
        pairs = zip(row["objects"]["category"], row["objects"]["bbox"], strict=True)
        found.append([(names[label], [round(n, 6) for n in box]) for label, box in pairs])
    return found


def expected(dataset):
    return [objects for _, objects in TRAIN[dataset]]


@pytest.mark.parametrize("name", TRAIN)
def test_it_loads_and_verifies(name):
    assert objects_in(name) == expected(name)
    for load in (datasets.load_dataset, cocoshard.load_dataset):
        rows = load(str(Path(name).resolve()))["train"]
        assert raw_rows(rows) == parquet_rows(Path(name), "train")
        assert [row["image"].size for row in rows] == [size for size, _ in TRAIN[name]]
    assert cocoshard.verify(name).differences == ()


@pytest.mark.parametrize(
    ("name", "source"),
    [("yolo", "yolo"), ("shrunk", "coco"), ("versions", "coco")]
    + [("three_deep", week) for week in ("w1", "w2", "w3")],
)
def test_it_equals_its_source(name, source):
    assert cocoshard.verify(name, against=f"sources/{source}").differences == ()


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("yolo", lambda: cocoshard.build("sources/yolo", "yolo")),
        ("shrunk", lambda: cocoshard.build("sources/coco", "shrunk", max_side=20)),
        ("three_deep", lambda: cocoshard.add("three_deep", sorted(Path().glob("sources/w?")))),
    ],
)
def test_the_same_run_again_changes_no_row_and_writes_no_shard(name, run):
    before, result = parquet_rows(Path(name)), run()
    assert result.changes == NO_CHANGES
    assert objects_in(name) == expected(name)
    if name != "shrunk":  # Another Pillow may encode the smaller picture in other bytes.
        assert (result.shards_written, parquet_rows(Path(name))) == (0, before)


@pytest.mark.parametrize("name", ["yolo", "shrunk", "three_deep", "versions"])
def test_it_takes_another_source(name):
    result = cocoshard.add(name, write_week(Path("new"), [Shot(50, [("yak", 7)])]))
    assert (result.changes, result.classes_added) == (NO_CHANGES | {"added": 1}, ("yak",))
    assert objects_in(name) == [*expected(name), [("yak", [7, 2, 4, 5])]]
    assert cocoshard.verify(name).differences == ()


def test_yolo_files_come_back_byte_for_byte():
    cocoshard.export("yolo", "export")
    exported = snapshot("export")
    del exported[RECEIPT]
    assert exported == snapshot("sources/yolo")


def test_a_shrunk_image_exports_small_and_is_known_by_its_original():
    cocoshard.export("shrunk", "export")
    data = json.loads(Path("export/coco.json").read_text())
    assert [(image["width"], image["height"]) for image in data["images"]] == [(20, 15), (16, 12)]
    assert data["annotations"][0]["segmentation"] == [[2, 1, 12, 1, 12, 6]]
    assert cocoshard.add("shrunk", "sources/coco", name="review").changes["added"] == 0
    assert objects_in("shrunk") == [A, B]


def test_a_subclass_dataset_exports_refuses_an_add_and_is_prepared_again():
    assert [row["count"] for row in parquet_rows(Path("subclass"))] == [2, 1]
    cocoshard.export("subclass", "export")
    assert comparable("export/coco.json") == comparable("sources/coco/coco.json")
    with pytest.raises(cocoshard.CocoshardError, match="WithCount"):
        cocoshard.add("subclass", "sources/w1")
    before = snapshot("subclass/data")
    WithCount(data_dir="sources/coco").download_and_prepare("subclass", file_format="parquet")
    assert snapshot("subclass/data") == before


def test_each_source_exports_the_rows_that_it_owns():
    cocoshard.export("three_deep", "export")
    path = "w3/_annotations.coco.json"
    assert comparable(f"export/{path}") == comparable(f"sources/{path}")
    assert list(comparable("export/w1/_annotations.coco.json")["images"]) == ["2"]


def test_what_earlier_sources_said_of_an_image_comes_back_in_turn():
    said = [
        ("w3", "w2", [("dog", [11, 2, 4, 5]), ("cat", [1, 2, 4, 5])], [3, 1], 1.5),
        ("w2", "w1", [("cat", [1, 2, 4, 5])], [1], 1),
    ]
    for shade, (leaving, owner, objects, ids, depth) in enumerate(said, 50):
        cocoshard.add("three_deep", write_week(Path(leaving), [Shot(shade)]), allow_loss=True)
        row = parquet_rows(Path("three_deep"))[0]
        assert (row["image_id"], row["source_name"], row["depth"]) == (1, owner, depth)
        assert (objects_in("three_deep")[0], row["objects"]["id"]) == (objects, ids)


def boxes_of(dataset):
    """Each row's source, width, zone and the x of its box."""
    rows = parquet_rows(Path(dataset), "train")
    return [(r["source_name"], r["width"], r["zone"], r["objects"]["bbox"][0][0]) for r in rows]


# The release kept nothing of what `draft` said of the first image, since the sizes differed.
TWO_SIZES = {
    "small_review": [
        ("review", 20, None, 10),
        ("draft", 40, "south", 4),
        ("review", 20, "east", 3),
    ],
    "small_draft": [("review", 40, None, 20), ("draft", 20, "south", 2), ("review", 40, "east", 6)],
}


@pytest.mark.parametrize("name", TWO_SIZES)
@pytest.mark.parametrize("is_upgraded", [False, True])
def test_a_review_in_another_size_stays_when_the_draft_comes_again(name, is_upgraded):
    if is_upgraded:
        cocoshard.curate(name, rename={"cat": "lion"})
    for _ in range(2):
        for path in Path("sources/draft").iterdir():
            path.touch()
        assert cocoshard.add(name, "sources/draft").changes == NO_CHANGES
        assert boxes_of(name) == TWO_SIZES[name]
    assert cocoshard.verify(name).differences == ()
    cocoshard.remove(name, source="review")
    source, width, _, x = boxes_of(name)[0]
    assert (source, x / width) == ("draft", 2 / 40)


@pytest.mark.parametrize("name", TWO_SIZES)
def test_a_later_edit_of_that_draft_wins(name):
    cocoshard.add(name, "sources/draft")
    path = Path("sources/draft/_annotations.coco.json")
    data = json.loads(path.read_text())
    data["annotations"][0]["bbox"][0] = 30
    path.write_text(json.dumps(data))
    cocoshard.add(name, "sources/draft")
    source, width, _, x = boxes_of(name)[0]
    assert (source, x / width) == ("draft", 30 / 40)


def test_kept_versions_are_read_compared_and_restored():
    assert [v["version"] for v in cocoshard.info("versions").versions] == [3, 2, 1]
    assert cocoshard.diff("versions").changes == NO_CHANGES | {"removed": 1}
    assert cocoshard.diff("versions@1", "versions@2").changes == NO_CHANGES | {"changed": 2}
    cocoshard.export("versions@1", "export")
    assert comparable("export/coco.json") == comparable("sources/coco/coco.json")
    assert cocoshard.restore("versions", version=1).version == 4
    assert objects_in("versions") == [A, B]
    assert cocoshard.build("sources/coco", "versions").shards_written == 0
    assert cocoshard.verify("versions", against="sources/coco").differences == ()
