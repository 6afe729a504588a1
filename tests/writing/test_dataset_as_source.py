"""A cocoshard dataset as the source of another, or of itself."""

import io

import pytest
from PIL import Image

import cocoshard
from cocoshard import CocoshardError
from support.readers import parquet_rows
from support.roundtrip import comparable
from support.sources import annotation, coco, image, picture, snapshot, write_source
from support.versions import by_split
from support.weeks import Shot, class_names, seen_in, write_week


def assert_same_files(export, source):
    assert any(source.rglob("*.json"))
    for path in source.rglob("*.*"):
        copy = export / path.relative_to(source)
        if path.suffix == ".json":
            assert comparable(copy) == comparable(path)
        elif path.suffix != ".csv":
            assert copy.read_bytes() == path.read_bytes()


@pytest.fixture
def grown(tmp_path):
    """Its second week has relabelled image 2."""
    weeks = [
        write_week(
            tmp_path / "w1",
            [Shot(1, [("botle", 1), ("cat", 9)]), Shot(2, [("cat", 1), ("botle", 9)])],
        ),
        write_week(
            tmp_path / "w2", [Shot(2, [("cat", 1)]), Shot(3, [("cat", 2), ("bottle", 5)])], 4
        ),
    ]
    cocoshard.add(tmp_path / "grown", weeks, on_overlap="replace")
    return tmp_path / "grown"


@pytest.mark.parametrize(
    "options",
    [{}, {"max_shard_size": 30_000, "format": "arrow"}, {"split_ratios": "train=50,more=50"}],
)
def test_a_copy_of_a_copy_gives_back_the_first_source(
    shared_sample, shared_dataset, tmp_path, out, options
):
    cocoshard.build(shared_dataset, tmp_path / "copy", **options)
    result = cocoshard.build(tmp_path / "copy", out)
    halves = {"train": 12, "more": 12} if "split_ratios" in options else {"train": 24}
    assert result.rows == halves | {"validation": 8, "test": 8}
    if "split_ratios" not in options:
        assert by_split(out) == by_split(shared_dataset)
    cocoshard.export(out, tmp_path / "export")
    assert_same_files(tmp_path / "export", shared_sample)
    for against in (shared_sample, shared_dataset):
        assert cocoshard.verify(out, against=against).differences == ()
    before = snapshot(out)
    cocoshard.build(tmp_path / "copy", out)
    assert snapshot(out) == before


def test_a_copy_follows_its_source_shard_by_shard(tmp_path, out):
    shots, first = [Shot(n) for n in range(4)], tmp_path / "first"
    cocoshard.build(write_week(tmp_path / "source", shots), first, max_shard_size=1)
    cocoshard.build(first, out, rename={"cat": "lynx"})
    shots[2] = Shot(2, [("cat", 20)])
    cocoshard.build(write_week(tmp_path / "source", shots), first)
    (difference,) = cocoshard.verify(out, against=first).differences
    assert difference.startswith("image 3 of train: objects.bbox[0][0]: the source has 20")
    result = cocoshard.build(first, out, rename={"cat": "lynx"})
    assert (result.shards_written, seen_in(out)[2].objects) == (1, (("lynx", 20),))


@pytest.mark.parametrize(
    ("curation", "names"),
    [
        ({"rename": {"botle": "flask"}}, ["flask", "cat", "bottle"]),
        ({"rename": {"botle": "bottle"}}, ["cat", "bottle"]),
        ({"rename": {"botle": "cat", "cat": "botle"}}, ["cat", "botle", "bottle"]),
        ({"classes": ["bottle", "cat"]}, ["bottle", "cat"]),
        ({"classes": ["botle", "cat"]}, ["botle", "cat"]),
    ],
)
def test_a_copy_has_the_class_indices_of_its_source(grown, out, curation, names):
    cocoshard.build(grown, out)
    cocoshard.curate(grown, **curation)
    cocoshard.build(grown, out)
    assert class_names(out) == class_names(grown) == names
    assert by_split(out) == by_split(grown)
    cocoshard.restore(grown)
    cocoshard.build(grown, out)
    assert class_names(out) == ["botle", "cat", "bottle"]


def test_curating_in_place_keeps_ids_and_sources_and_can_be_undone(grown, tmp_path):
    before, rows = seen_in(grown), by_split(grown)
    result = cocoshard.build(grown, grown, rename={"botle": "bottle"})
    assert result.summary == (
        "no images added, 1 changed, none removed; class removed: botle; "
        "classes with other indices: cat, bottle"
    )
    assert class_names(grown) == ["cat", "bottle"]
    assert seen_in(grown) == before | {1: before[1]._replace(objects=(("bottle", 1), ("cat", 9)))}
    for week in ("w1", "w2"):
        assert cocoshard.verify(grown, against=tmp_path / week).differences == ()
    assert cocoshard.add(grown, [tmp_path / "w1", tmp_path / "w2"]).version == result.version
    cocoshard.restore(grown)
    assert by_split(grown) == rows


def test_what_a_later_source_covers_is_curated_too(grown, tmp_path):
    cocoshard.build(grown, grown, rename={"botle": "bottle"}, classes=["bottle"])
    assert seen_in(grown)[3].objects == (("bottle", 5),)
    cocoshard.export(grown, tmp_path / "export")
    kept = comparable(tmp_path / "export/w2/_annotations.coco.json")["annotations"]
    assert [record["id"] for record in kept["5"]] == [6]
    cocoshard.add(grown, write_week(tmp_path / "w2", [Shot(3, [("bottle", 5)])]), allow_loss=True)
    assert seen_in(grown)[2][:2] == ("w1", (("bottle", 9),))
    assert cocoshard.verify(grown, against=tmp_path / "w1").differences == ()


def test_a_changed_source_takes_the_curation_that_was_done_in_place(tmp_path, out):
    shots = [Shot(1), Shot(2)]
    cocoshard.add(out, write_week(tmp_path / "w1", shots), max_shard_size=1)
    cocoshard.build(out, out, rename={"cat": "lynx"})
    result = cocoshard.add(out, write_week(tmp_path / "w1", [*shots, Shot(3)]))
    assert [row.objects for row in seen_in(out).values()] == [(("lynx", 1),)] * 3
    assert (result.changes["added"], result.changes["changed"]) == (1, 0)


def test_a_copy_of_several_sources_is_rebuilt_until_it_is_added_to(grown, tmp_path, out):
    cocoshard.build(grown, out, where="source_name=w2")
    assert seen_in(out) == {n: row for n, row in seen_in(grown).items() if n > 1}
    assert cocoshard.verify(out, against=grown).differences == ()
    cocoshard.build(grown, out)
    assert by_split(out) == by_split(grown)
    cocoshard.add(out, write_week(tmp_path / "w3", [Shot(4)]))
    with pytest.raises(CocoshardError, match="Use `cocoshard add`"):
        cocoshard.build(grown, out)


def test_datasets_can_be_added(grown, shared_dataset, shared_sample, tmp_path, out):
    cocoshard.add(out, write_week(tmp_path / "w0", [Shot(3, [("owl", 1)]), Shot(9), Shot(2)]))
    cocoshard.add(out, grown, on_overlap="replace")
    assert {n: (row.source, row.objects, row.image_id) for n, row in seen_in(out).items()} == {
        3: ("w2", (("cat", 2), ("bottle", 5)), 1),
        9: ("w0", (("cat", 1),), 2),
        2: ("w2", (("cat", 1),), 3),
        1: ("w1", (("botle", 1), ("cat", 9)), 4),
    }
    assert cocoshard.add(out, shared_dataset, name="shapes").rows == {
        "train": 28,
        "validation": 8,
        "test": 8,
    }
    cocoshard.export(out, tmp_path / "export")
    assert_same_files(tmp_path / "export/shapes", shared_sample)
    assert_same_files(tmp_path / "export/w2", tmp_path / "w2")


def test_every_command_takes_a_dataset(grown, tmp_path):
    options = {"classes": ["bottle", "botle"], "drop_empty": True}
    assert cocoshard.check(grown, **options).classes == {"train": {"bottle": 1, "botle": 1}}
    assert cocoshard.preview(grown, tmp_path / "page.html", **options).pictures == 2
    assert cocoshard.export(grown, tmp_path / "export", layout="coco", **options).rows == {
        "train": 2
    }
    builder = cocoshard.CocoBuilder(data_dir=str(grown), **options)
    assert [row["objects"]["category"] for row in builder.as_streaming_dataset("train")] == [
        [1],
        [0],
    ]
    assert cocoshard.load_dataset(grown, split="train", **options)["image_id"][:] == [1, 3]
    with pytest.raises(CocoshardError, match="is a built dataset"):
        cocoshard.check(grown, exif="stored")


def test_a_dataset_is_not_added_to_itself_but_an_earlier_version_can_be(grown, tmp_path):
    before = seen_in(grown)
    with pytest.raises(CocoshardError, match="is the dataset itself"):
        cocoshard.add(grown, grown)
    cocoshard.add(grown, write_week(tmp_path / "w1", [Shot(1, [])]), allow_loss=True)
    cocoshard.add(grown, f"{grown}@1")
    assert {n: row[:4] for n, row in seen_in(grown).items()} == {
        n: r[:4] for n, r in before.items()
    }


@pytest.mark.parametrize("options", [{"max_side": 20}, {"split_ratios": "other=1"}])
def test_a_covered_row_outlasts_shrinking_and_dividing(grown, tmp_path, options):
    cocoshard.build(grown, grown, **options)
    cocoshard.add(grown, write_week(tmp_path / "w2", [Shot(3)]), allow_loss=True)
    (row,) = (row for row in parquet_rows(grown) if row["image_id"] == 2)
    scale = 2 if "max_side" in options else 1
    assert (row["source_name"], row["objects"]["bbox"][1][0]) == ("w1", 9 / scale)
    assert cocoshard.verify(grown, against=tmp_path / "w1").differences == ()


def test_an_image_that_goes_for_its_later_labels_is_no_difference(grown, tmp_path):
    cocoshard.build(grown, grown, where="category=botle")
    assert list(seen_in(grown)) == [1]
    assert cocoshard.verify(grown, against=tmp_path / "w1").differences == ()


def test_the_ids_of_rows_that_were_curated_away_are_not_given_out_again(tmp_path, out):
    cocoshard.build(write_week(tmp_path / "w1", [Shot(1), Shot(2)]), out)
    cocoshard.build(out, out, where="image_id=1", keep=0)
    assert not list(out.glob(".cocoshard/kept-*"))
    cocoshard.add(out, write_week(tmp_path / "w2", [Shot(3)]), allow_loss=True)
    assert seen_in(out)[3][3:] == (3, (3,))


def test_a_leak_names_both_rows_as_where_knows_them(tmp_path, out):
    photo, copy = picture(3, (160, 120)), io.BytesIO()
    Image.open(io.BytesIO(photo)).save(copy, "PNG")
    data = coco([image(1, "a.jpg", width=160, height=120)])
    for name, content in (("w1", photo), ("w2", copy.getvalue())):
        cocoshard.add(out, write_source(tmp_path / name, data, {"images/a.jpg": content}))
    cocoshard.move(out, source="w2", to="test")
    ids = {row["source_name"]: row["image_id"] for row in parquet_rows(out)}
    (leak,) = cocoshard.check(out, decode=True).details
    assert leak.message == (
        f"'a.jpg' of test (image_id={ids['w2']}, source_name=w2) looks like a copy of "
        f"'a.jpg' of train (image_id={ids['w1']}, source_name=w1)"
    )
    for split, name in (("train", "w2"), ("test", "w1")):
        left = cocoshard.check(out, decode=True, where=f"image_id!={ids[name]}")
        assert (left.rows, left.problems) == ({split: 1}, {})


def test_a_leak_in_a_dataset_of_one_source_has_no_source_name(tmp_path, out):
    shots = [Shot(1, split="train"), Shot(1, split="test")]
    cocoshard.build(write_week(tmp_path / "w", shots), out)
    assert [problem.message for problem in cocoshard.check(out).details] == [
        "'IMG_0002.png' of test (image_id=2) is identical to 'IMG_0001.png' of train (image_id=1)"
    ]


def troubled(folder, shade):
    """Image 1 has a box of no size, image 2 no file, and an annotation no image."""
    objects = [annotation(1, 1, bbox=[1, 1, 0, 0]), annotation(2, 2), annotation(3, 9)]
    data = coco([image(1, f"{folder.name}.jpg"), image(2)], objects)
    source = write_source(folder, data, {f"images/{folder.name}.jpg": picture(shade)})
    (source / "images/2.jpg").unlink()
    return source


@pytest.mark.parametrize("where", ["source_name!=w2", "source_name=w1", "file_name!=w2.jpg"])
def test_a_source_that_is_taken_out_takes_its_problems(tmp_path, out, where):
    weeks = [troubled(tmp_path / "w1", 1), troubled(tmp_path / "w2", 2)]
    codes = ["doubtful-box", "missing-image", "orphan-annotation"]
    assert cocoshard.add(out, weeks).problems == dict.fromkeys(codes, 2)
    for result in (cocoshard.build(out, out, where=where), cocoshard.check(out)):
        assert sorted((p.source, p.code) for p in result.details) == [("w1", c) for c in codes]
    assert cocoshard.verify(out, against=weeks[0]).differences == ()
    # A source that was taken out by its name is no longer one of the dataset's.
    assert cocoshard.verify(out, against=weeks[1]).ok == (where != "source_name!=w2")


def test_the_doubts_of_overridden_annotations_go_and_come_back_with_them(tmp_path, out):
    later = write_source(tmp_path / "w2", coco([image(1)]), {"images/1.jpg": picture(1)})
    first, others = troubled(tmp_path / "w1", 1), {"missing-image": 1, "orphan-annotation": 1}
    assert cocoshard.add(out, [first, later], on_overlap="replace").problems == others
    assert cocoshard.build(out, out, where="width>0").problems == others
    assert cocoshard.verify(out, against=first).differences == ()
    assert cocoshard.remove(out, source="w2").problems == others | {"doubtful-box": 1}
    assert cocoshard.verify(out, against=first).differences == ()
