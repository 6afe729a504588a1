"""Dividing a source into splits."""

import random

import pytest

import cocoshard
from support.roundtrip import build_folder
from support.seeds import seeds
from support.sources import annotation, coco, image, picture, write_files, write_source
from support.versions import by_split

RATIOS = {"train": 0.8, "validation": 0.1, "test": 0.1}
BY_REGION = {"split_ratios": RATIOS, "group_by": "region"}


def write_regions(folder, regions, shuffle=None):
    rng = random.Random(1)
    rows = [
        (100 * region + n, region) for region in range(regions) for n in range(rng.randint(1, 15))
    ]
    if shuffle:
        random.Random(shuffle).shuffle(rows)
    table = "image_id,region\n" + "".join(f"{id},r{region}\n" for id, region in rows)
    return write_source(folder, coco([image(id) for id, _ in rows]), {"metadata.csv": table})


def homes(built, column):
    return {(row[column], split) for split, rows in by_split(built.folder).items() for row in rows}


def assert_ratios(rows):
    assert {s: n / sum(rows.values()) for s, n in rows.items()} == pytest.approx(RATIOS, abs=0.03)


def test_regions_stay_whole_and_never_move(tmp_path):
    built = build_folder(write_regions(tmp_path / "s", 50), **BY_REGION).assert_lossless()
    before = homes(built, "region")
    assert len(before) == 50
    assert_ratios(built.result.rows)
    built = build_folder(write_regions(tmp_path / "s", 60), **BY_REGION).assert_lossless()
    assert before < homes(built, "region")
    assert len(homes(built, "region")) == 60
    assert_ratios(built.result.rows)
    assert build_folder(built.source).result.rows == built.result.rows
    assert list(build_folder(built.source, split_ratios="train=1").result.rows) == ["train"]


@pytest.mark.parametrize("seed", seeds(6, 2))
def test_uneven_groups_meet_the_ratios(tmp_path, seed):
    rng = random.Random(seed)
    videos = [n for n in range(50) for _ in range(int(rng.lognormvariate(1.3, 1)) + 1)]
    source = write_source(tmp_path / "s", coco([image(n, video=v) for n, v in enumerate(videos)]))
    assert_ratios(cocoshard.check(source, split_ratios=RATIOS, group_by="video", seed=seed).rows)


@pytest.mark.parametrize("options", [BY_REGION, {"split_ratios": "train=80,val=10,test=10"}])
def test_the_seed_decides_and_the_order_of_rows_does_not(tmp_path, options):
    def division(name, shuffle, seed):
        return homes(
            build_folder(write_regions(tmp_path / name, 20, shuffle), seed=seed, **options),
            "image_id",
        )

    assert division("a", None, 1) == division("b", 7, 1) != division("c", None, 2)


def test_only_train_is_divided_and_a_group_follows_its_members(tmp_path):
    files = {f"train/{n}.jpg": picture(n) for n in range(10)} | {"valid/1.jpg": picture(10)}
    files["train/_annotations.coco.json"] = coco([image(n, video=n // 2) for n in range(10)])
    files["valid/_annotations.coco.json"] = coco([image(1, video=0)])
    built = build_folder(
        write_files(tmp_path / "s", files),
        split_ratios="train=0.6,val=0.2,test=0.2",
        group_by="video",
    )
    assert built.assert_lossless().result.rows == {"train": 6, "validation": 3, "test": 2}
    assert len(homes(built, "video")) == 5
    assert built.result.problems == {"repeated-image-id": 1}


def test_a_column_names_the_split(tmp_path):
    data = coco(
        [image(n) for n in range(4)],
        [annotation(0, 0), annotation(1, 1, category_id=3), annotation(2, 2)],
    )
    table = "image_id,fold\n0,Train\n1,val\n2,../hold out\n3,\n"
    built = build_folder(
        write_source(tmp_path / "s", data, {"metadata.csv": table}), split_column="fold"
    )
    assert homes(built.assert_lossless(), "image_id") == {
        (0, "train"),
        (1, "validation"),
        (2, "hold_out"),
        (3, "train"),
    }
    assert built.result.problems == {"class-missing-from-split": 3, "no-split-value": 1}
    assert list(cocoshard.load_dataset(built.source, split_column="fold")) == list(
        built.result.rows
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({**BY_REGION, "group_by": "Region"}, "no column 'Region'.*'country', 'region'"),
        ({"split_column": "fold"}, "no column 'fold'.*'country'"),
        ({"split_ratios": "train=0.8,test=0.1"}, "adding up"),
        ({"split_ratios": "0.8,0.2"}, "Write them like"),
        ({"group_by": "region"}, "needs --split-ratios"),
    ],
)
def test_wrong_options(shared_sample, out, options, message):
    with pytest.raises(cocoshard.CocoshardError, match=message):
        cocoshard.build(shared_sample, out, **options)


def test_groups_that_would_leave_train_empty_stop_the_build(sample, out):
    with pytest.raises(cocoshard.CocoshardError, match="No image would be left in train"):
        cocoshard.build(sample, out, **BY_REGION)
    assert not list(out.glob("data/*"))
