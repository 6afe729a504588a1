"""`verify` notices any difference, and `check` reports what a build would."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cocoshard
from support.roundtrip import build_coco
from support.sources import annotation, coco, edit_json, image, picture, snapshot, write_source


def shift_a_coordinate(row):
    row["objects"]["bbox"][0][1] += 0.01


def mislabel(row):
    row["objects"]["category"][0] ^= 1


def flip_an_image_byte(row):
    row["image"]["bytes"] = row["image"]["bytes"][:-1] + b"\0"


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (shift_a_coordinate, "image 1: annotations[0].bbox[1]"),
        (mislabel, "wrong class index"),
        (flip_an_image_byte, "train/0001.jpg differ"),
    ],
)
def test_a_changed_dataset(shared_sample, shared_dataset, out, tamper, message):
    path = next(shutil.copytree(shared_dataset, out).glob("data/train-*"))
    table = pq.ParquetFile(path).read()
    rows = table.to_pylist()
    tamper(rows[0])
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)
    assert path.name in cocoshard.verify(out).differences[0]
    assert message in cocoshard.verify(out, against=shared_sample).differences[1]
    for refuses in (
        lambda: cocoshard.export(out, out.parent / "back"),
        lambda: cocoshard.write_state(out),
    ):
        with pytest.raises(cocoshard.CocoshardError, match=path.name):
            refuses()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["annotations"][0].update(iscrowd=False), "iscrowd: the source has False"),
        (lambda d: d["annotations"].pop(), "the source has 0 items"),
        (lambda d: d["annotations"].append(annotation(9, 9)), "annotation 9 is left out"),
        (lambda d: d["images"].append(image(3, "1.jpg")), "image 3 of train is in the source"),
        (lambda d: d["images"].append(image(3)), "image 3 ('3.jpg') is left out"),
        (lambda d: [d[key].pop() for key in ("images", "annotations")], "not in the source"),
        (lambda d: d["categories"][0].update(name="cow"), "categories[0].name"),
    ],
)
def test_a_changed_source(tmp_path, change, message):
    built = build_coco(tmp_path)
    edit_json(built.source / "coco.json", change)
    result = cocoshard.verify(built.folder, against=built.source)
    assert not result.ok
    assert message in result.differences[0]


def test_a_changed_table(tmp_path):
    built = build_coco(tmp_path, files={"metadata.csv": "image_id,v\n1,a\n2,b\n"})
    (built.source / "metadata.csv").write_text("image_id,v\n1,a\n2,c\n")
    assert cocoshard.verify(built.folder, against=built.source).differences == (
        "image 2 of train: v: the source has 'c', the dataset 'b'",
    )


def test_check_reports_what_a_build_does_and_writes_nothing(tmp_path, out):
    data = coco(
        [image(1, width=9), image(2), image(3)],
        [annotation(1, 1), annotation(1, 3, category_id=3), annotation(2, 8)],
    )
    source = write_source(tmp_path / "s", data, {"images/2.jpg": b"text"})
    before = snapshot(tmp_path)
    checked = cocoshard.check(source)
    assert snapshot(tmp_path) == before
    assert (checked.rows, checked.classes) == ({"train": 2}, {"train": {"cat": 1, "dog": 1}})
    assert len(checked.problems) == 4
    assert checked.details == cocoshard.build(source, out).details


def test_check_finds_leaks_and_decode_finds_cut_off_pictures(sample):
    assert cocoshard.check(sample, decode=True).problems == {}
    shutil.copy(sample / "train/0001.jpg", sample / "test/0040.jpg")
    (sample / "val/0025.jpg").write_bytes(picture(1, (300, 300))[:-900])
    found = {p.code: p.id for p in cocoshard.check(sample, decode=True).details}
    assert (found["image-in-two-splits"], found["undecodable-image"]) == ("40", "25")
    assert "undecodable-image" not in cocoshard.check(sample).problems
