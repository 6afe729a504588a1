"""Copies of a dataset's pictures: look-alikes from other sources, and its own exports."""

import io
import json
import os
import random
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import cocoshard
from cocoshard.writing import look_alikes
from support.sources import RECEIPT, edit_json, snapshot, write_files
from support.weeks import class_names

SIZE = 200, 100
BOXES = {"cat": [10, 10, 30, 30], "dog": [61.25, 11.5, 60, 59], "bag": [150, 50, 8, 8]}
LAYOUTS = ("source", "coco", "roboflow", "yolo")
JSON = "_annotations.coco.json"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def decoded(monkeypatch):
    """The files that a thumbnail was made of."""
    files, decode = [], look_alikes.decode_thumbnail
    monkeypatch.setattr(look_alikes, "decode_thumbnail", lambda f: files.append(f) or decode(f))
    return files


def photo(key, size=SIZE, form="JPEG", **how):
    """The same key gives the same scene, at any size or quality."""
    scene = Image.frombytes("RGB", (8, 4), random.Random(key).randbytes(96))
    scene.resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), form, **how)
    return file.getvalue()


def write(folder, pictures, classes=("cat",), **members):
    """`pictures` has keys of photos, or files by name. Each gets one object of each class."""
    if not isinstance(pictures, dict):
        pictures = {f"{key}.jpg": photo(key) for key in pictures}
    images, objects = [], []
    for number, (name, data) in enumerate(pictures.items(), 1):
        width, height = Image.open(io.BytesIO(data)).size
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for label, box in enumerate(map(BOXES.get, classes), 1):
            own = {"id": len(objects) + 1, "image_id": number, "category_id": label, "bbox": box}
            objects.append(own | {"area": box[2] * box[3] / 2, "iscrowd": 0} | members)
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    document = {"images": images, "annotations": objects, "categories": categories}
    return str(write_files(Path(folder), {**pictures, JSON: document}))


def add(*sources, **options):
    return cocoshard.add("ds", list(sources), workers=1, **options)


def send(folder="sent", **options):
    """Export, and lose the receipt as a labelling tool does."""
    cocoshard.export("ds", folder, workers=1, **options)
    Path(folder, RECEIPT).unlink()
    return folder


def rows():
    """Each row with its `split`, by its name's stem."""
    found = {}
    for shard in sorted(Path("ds/data").glob("*.parquet")):
        for row in pq.read_table(shard).to_pylist():
            stem = Path(row["file_name"]).stem
            assert stem not in found
            found[stem] = row | {"split": shard.name.partition("-")[0]}
    return found


def each(column):
    return {stem: row[column] for stem, row in rows().items()}


def published():
    """The rows, without what says which sources have them."""
    unsaid = {"extra": None, "source_name": None}
    return {stem: row | unsaid for stem, row in rows().items()}


def touch(folder):
    for file in Path(folder).rglob("*"):
        os.utime(file, (0, file.stat().st_mtime + 5))


def thumbnail_files():
    return sorted(Path("ds/.cocoshard").glob("thumbnails-*"))


def thumbnail_count():
    return sum(pq.read_metadata(file).num_rows for file in thumbnail_files())


def divided():
    write("v1/train", "ab"), write("v1/test", "cd")
    return "v1"


# Look-alikes

COPIES = {
    "re-encoded": photo("c", quality=50),
    "resized": photo("c", (400, 200)),
    "stretched": photo("c", (160, 160)),
    "as PNG": photo("c", form="PNG"),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_look_alike_goes_to_its_originals_split(kind):
    add(divided())
    write("v2/train", {"e.jpg": photo("e"), "copy.jpg": COPIES[kind]})
    result = add("v2", strict=True)
    assert (each("split")["copy"], each("split")["e"]) == ("test", "train")
    assert result.summary.endswith("; 1 image of v2 put in a look-alike's split")
    assert rows()["c"]["source_name"] == "v1"


@pytest.mark.parametrize("options", [{"to_split": "train"}, {"split_ratios": "train=1"}])
def test_no_option_parts_a_look_alike_from_its_original(options):
    cocoshard.build(divided(), "ds")
    add(write("v2", {"e.jpg": photo("e"), "copy.jpg": COPIES["re-encoded"]}), **options)
    assert (each("split")["copy"], each("split")["e"]) == ("test", "train")


def test_a_look_alike_of_an_earlier_source_of_the_run():
    write("v2/train", {"copy.jpg": COPIES["resized"]})
    add(divided(), "v2")
    assert each("split")["copy"] == "test"


def test_a_source_may_part_its_own_look_alikes():
    add(divided(), write("other", "z"))
    write("v1/train", {"a.jpg": photo("a"), "b.jpg": photo("b"), "copy.jpg": COPIES["resized"]})
    add("v1")
    assert each("split")["copy"] == "train"


def test_a_look_alike_stays_when_its_source_is_added_again():
    add(divided())
    write("v2/train", {"e.jpg": photo("e"), "copy.jpg": COPIES["resized"]})
    add("v2")
    touch("v2")
    assert not any(add("v2").changes.values())
    os.rename("v2/train", "v2/valid")
    add("v2")
    assert (each("split")["copy"], each("split")["e"]) == ("test", "validation")
    cocoshard.move("ds", to="train", image="copy.jpg")
    touch("v2")
    add("v2")
    assert each("split")["copy"] == "train"


def test_likes_in_several_splits_are_a_problem():
    write("v1/train", {"twin.jpg": COPIES["resized"]}), write("v1/test", "c")
    add("v1")
    write("v2/valid", {"copy.jpg": COPIES["re-encoded"]})
    before = snapshot("ds")
    with pytest.raises(cocoshard.CocoshardError, match="image-in-two-splits"):
        add("v2", strict=True)
    assert snapshot("ds") == before
    (problem,) = add("v2").details
    assert "'twin.jpg' of train" in problem.message and "'c.jpg' of test" in problem.message
    assert (problem.source, each("split")["copy"]) == ("v2", "train")


def test_a_look_alike_of_a_frozen_split_stops():
    add(divided())
    cocoshard.curate("ds", freeze="test")
    with pytest.raises(cocoshard.CocoshardError, match="--unfreeze"):
        add(write("v2", {"copy.jpg": COPIES["resized"]}))


def test_blank_frames_are_no_look_alikes():
    def blank(quality):
        Image.new("RGB", SIZE, "grey").save(file := io.BytesIO(), "JPEG", quality=quality)
        return file.getvalue()

    write("v1/test", {"night.jpg": blank(90)}), write("v2/train", {"fog.jpg": blank(50)})
    add("v1", "v2")
    assert each("split") == {"night": "test", "fog": "train"}


def test_roboflows_second_version():
    """It is encoded and divided anew, and its copies for training are turned or cut."""
    write("v1/train", {f"{key}_jpg.rf.01.jpg": photo(key) for key in "ab"})
    write("v1/test", {"c_jpg.rf.01.jpg": photo("c"), "upload.jpg": photo("d")})
    add("v1")
    train = {"c_jpg.rf.02.jpg": photo("turned"), "d_jpg.rf.02.jpg": photo("cut")}
    train |= {f"{key}_jpg.rf.03.jpg": photo(key, quality=60) for key in "bde"}
    write("v2/train", train), write("v2/test", {"a_jpg.rf.02.jpg": photo("a", quality=60)})
    assert "5 images of v2 put in a look-alike's split" in add("v2", strict=True).summary
    assert {(stem[0], split) for stem, split in each("split").items()} == {
        *((key, "train") for key in "abe"),
        *((key, "test") for key in "cdu"),
    }


# Thumbnails


def test_each_thumbnail_is_made_once(decoded):
    cocoshard.build(divided(), "plain")
    add("v1")
    write("v1/train", "abe")
    add("v1")
    assert not decoded and not thumbnail_files()
    add(write("v2", "fga"))
    assert sorted(decoded) == sorted(map(photo, "abcdefg"))
    first = thumbnail_files()
    add(write("v3", "h"))
    assert set(first) < set(thumbnail_files())
    cocoshard.curate("ds", rename={"cat": "lion"})
    cocoshard.move("ds", to="test", image="h.jpg")
    cocoshard.remove("ds", image="f.jpg")
    cocoshard.restore("ds")
    touch("v2")
    add("v2", write("v4", {"copy.jpg": photo("h", quality=50)}))
    # That of a picture which was out of the dataset for a while is made again.
    assert sorted(decoded[7:]) == sorted([photo("f"), photo("h"), photo("h", quality=50)])
    assert each("split")["copy"] == "test"


def test_the_thumbnails_of_pictures_that_are_gone_go_too():
    add(divided(), write("v2", "ef"), write("v3", "g"))
    assert thumbnail_count() == 7
    cocoshard.remove("ds", image="a.jpg")
    assert thumbnail_count() == 6
    cocoshard.remove("ds", source="v2")
    assert thumbnail_count() == 4
    cocoshard.build("ds", "copy")
    assert not list(Path("copy").rglob("*thumbnails*"))


def test_the_files_of_thumbnails_stay_few():
    for week in range(9):
        add(write(f"w{week}", [str(week)]))
    assert thumbnail_count() == 9 and len(thumbnail_files()) <= 2


@pytest.mark.parametrize("damage", ["lost", "hashes", "pixels", "footer"])
@pytest.mark.parametrize("restores", [False, True])
def test_damaged_thumbnails_block_nothing(damage, restores):
    add(divided(), write("v2", "e"))
    (file,) = thumbnail_files()
    data = bytearray(file.read_bytes())
    file.unlink()
    if damage != "lost":
        data[{"hashes": 60, "pixels": 2500, "footer": -6}[damage]] ^= 0xFF
        file.write_bytes(data)
    if restores:
        cocoshard.curate("ds", freeze="train")
        cocoshard.restore("ds")
    add(write("v3", {"copy.jpg": COPIES["resized"]}))
    assert each("split")["copy"] == "test"
    assert thumbnail_count() == 6 and cocoshard.verify("ds").ok


def test_a_push_leaves_the_thumbnails_behind():
    from cocoshard.dataset.opening import open_dataset
    from cocoshard.hub import without_history

    add(divided(), write("v2", "e"))
    files = without_history(open_dataset("ds", None).manifest).files()
    assert thumbnail_files() and not any("thumbnails" in file.path for file in files)


def test_helpers_make_the_same_thumbnails(monkeypatch):
    monkeypatch.setattr("cocoshard.writing.thumbnails._HEAVY_ROWS", 1)
    monkeypatch.setattr("cocoshard.writing.thumbnails._TASK_ROWS", 1)
    add(divided())
    before = published()
    cocoshard.add("ds", send(layout="coco", max_side=100), workers=2)
    assert published() == before


# Our own exports


@pytest.mark.parametrize("max_side", [None, 70])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_built", [False, True])
def test_an_export_that_nobody_edited_changes_no_row(is_built, layout, max_side):
    polygon = [[10, 10, 40, 10.5, 33.3, 40]]
    more = {"attributes": {"occluded": True}, "head_box": [11, 12, 13, 17]}
    write("v1/train", "ab", ["cat", "dog"], segmentation=polygon, **more)
    write("v1/test", "cd", ["cat", "dog"], segmentation={"size": [100, 200], "counts": [7, 19993]})
    write_files(Path("v1"), {"metadata.csv": "filename,site\na.jpg,1\nb.jpg,2\nc.jpg,3\nd.jpg,4\n"})
    cocoshard.build("v1", "ds") if is_built else add("v1")
    before = published()
    for name in ("round1", "round2"):
        result = add(send(name, layout=layout, max_side=max_side))
        assert not any(result.changes.values()) and "overrode" not in result.summary
        assert published() == before and set(each("source_name").values()) == {"v1"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_shrunk_export_brings_its_edits_to_the_stored_picture(layout):
    add(write("w1", "ab", ["cat", "dog"]), write("w2", "c", ["cat", "dog"]))
    before = rows()
    send(layout=layout, max_side=100)
    if layout == "yolo":
        labels = Path("sent/labels/train/a.txt")
        labels.write_text("1" + labels.read_text()[1:] + "0 0.75 0.5 0.1 0.2\n")
    else:

        def edit(data):
            first = data["annotations"][0]
            data["annotations"].append(first | {"id": 99, "bbox": [70, 20, 10, 10]})
            first["category_id"] += 1

        edit_json(min(Path("sent").rglob("*.json")), edit)
    assert add("sent").changes == {"added": 0, "removed": 0, "changed": 1, "moved": 0}
    assert each("source_name") == {"a": "sent", "b": "w1", "c": "w2"}
    row = rows()["a"]
    assert row.keys() == before["a"].keys() and row["image_id"] == before["a"]["image_id"]
    assert (row["image"]["bytes"], row["width"], row["height"]) == (photo("a"), *SIZE)
    boxes = [BOXES["cat"], BOXES["dog"], [140, 40, 20, 20]]
    assert row["objects"]["bbox"] == [pytest.approx(box, abs=0.01) for box in boxes]
    assert row["objects"]["category"] == [1, 1, 0]
    assert row["objects"]["id"][:2] == before["a"]["objects"]["id"]
    assert cocoshard.verify("ds").ok and cocoshard.export("ds", "out").rows == {"train": 3}


def test_an_export_that_was_renamed_and_divided_anew():
    add(divided())
    before = published()
    send(layout="roboflow", max_side=64)
    for split, other in (("train", "test"), ("test", "valid")):
        data = json.loads(Path("sent", split, JSON).read_text())
        files = {JSON: data}
        for image in data["images"]:
            name, image["file_name"] = image["file_name"], f"frame-{image['id']}.jpg"
            files[image["file_name"]] = Path("sent", split, name).read_bytes()
        write_files(Path("back", other), files)
    add("back")
    assert published() == before


@pytest.mark.parametrize("max_side", [8, 16, 24])
def test_an_export_that_was_shrunk_to_less_than_a_thumbnail(max_side):
    add(write("v1", "abcdef"))
    before = published()
    add(send(layout="coco", max_side=max_side))
    assert published() == before


def test_a_shrunk_export_is_found_again_without_decoding(decoded, monkeypatch):
    add(write("w1", "ab"))
    add(send(layout="roboflow", max_side=100))
    decoded.clear()
    monkeypatch.setattr("cocoshard.writing.own_exports.resized", None)
    # By now the row is the export's, and its file has not been touched since.
    for left in (20, 30):
        data = json.loads(Path("sent/train", JSON).read_text())
        data["annotations"][0]["bbox"][0] = left
        write_files(Path("sent/train"), {JSON: data})
        add("sent")
        assert rows()["a"]["objects"]["bbox"] == [[2 * left, 10, 30, 30]]
        assert rows()["a"]["image"]["bytes"] == photo("a")
    touch("sent")
    assert not any(add("sent").changes.values()) and not decoded


def test_a_shrunk_export_is_found_again_when_what_was_proved_is_lost():
    add(write("w1", "ab"))
    add(send(layout="coco", max_side=100))
    before = published()
    (file,) = Path("ds/.cocoshard").glob("copies-*")
    file.unlink()
    cocoshard.curate("ds", freeze="train")
    touch("sent")
    add("sent")
    assert published() == before


def test_a_shrunk_export_under_its_sources_own_name():
    add(write("w1", "ab", ["dog"], segmentation={"size": [100, 200], "counts": [7, 19993]}))
    before = published()
    add(f"{send(max_side=70)}/w1")
    assert published() == before


def test_another_programs_smaller_copy_is_only_a_look_alike():
    add(divided())
    add(write("small", {"small.jpg": photo("c", (100, 50), quality=90)}))
    assert len(rows()) == 5 and each("split")["small"] == "test"


def test_frames_of_a_fixed_camera_each_find_their_own_row():
    def frame(number):
        image = Image.new("RGB", SIZE, "grey")
        image.paste("white", (number * 3, 0, number * 3 + 3, 3))
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    add(write("w1", {f"{number}.png": frame(number) for number in range(12)}))
    before = published()
    add(send(layout="coco", max_side=100))
    assert published() == before


@pytest.mark.parametrize("max_side", [None, 100])
def test_a_picture_that_yolo_needed_as_png_comes_back(max_side):
    add(write("w1", {"a.gif": photo("a", form="GIF")}))
    before = published()
    add(send(layout="yolo", max_side=max_side))
    assert published() == before


@pytest.mark.parametrize("case", ["came back before", "is in a version", "was stored shrunk"])
def test_a_removed_picture_stays_out_as_its_shrunk_copy(case):
    add(write("w1", "abc"))
    if case == "was stored shrunk":
        cocoshard.curate("ds", max_side=100)
    send(layout="coco", max_side=100)
    if case == "came back before":
        add("sent")
    cocoshard.remove("ds", image="a.jpg", keep=int(case == "is in a version"))
    for _ in range(2):
        touch("sent")
        add("sent")
        assert list(rows()) == ["b", "c"]


@pytest.mark.parametrize("layout", ["roboflow", "yolo"])
@pytest.mark.parametrize("stored_side", [None, 140])
def test_the_rules_do_not_judge_a_shrunk_export_by_its_size(layout, stored_side):
    add(write("w1", "ab", ["cat", "bag"]))
    cocoshard.curate("ds", min_box=30, where="width>=200", max_side=stored_side)
    before = published()
    add(send(layout=layout, max_side=70))
    assert published() == before


def test_the_rules_judge_what_is_new_in_a_shrunk_export():
    add(write("w1", "a"))
    cocoshard.curate("ds", min_box=30)
    send(layout="roboflow", max_side=100)

    def edit(data):
        data["images"].append(data["images"][0] | {"id": 2, "file_name": "new.jpg"})
        first = data["annotations"][0]
        for id, image_id, side in ((7, 1, 14), (8, 1, 16), (9, 2, 16)):
            own = {"id": id, "image_id": image_id, "bbox": [50, 20, side, side]}
            data["annotations"].append(first | own)

    edit_json(Path("sent/train", JSON), edit)
    Path("sent/train/new.jpg").write_bytes(photo("new", (100, 50)))
    add("sent")
    boxes = {stem: own["bbox"] for stem, own in each("objects").items()}
    assert boxes == {"a": [BOXES["cat"], [100, 40, 32, 32]], "new": []}


@pytest.mark.parametrize("layout", ["coco", "yolo"])
def test_a_swap_of_classes_is_not_made_again(layout):
    cocoshard.build(write("w1", "a", ["cat", "dog"]), "ds")
    cocoshard.curate("ds", rename={"cat": "dog", "dog": "cat"})
    before = published(), class_names(Path("ds"))
    add(send(layout=layout))
    assert (published(), class_names(Path("ds"))) == before


def test_exporting_into_one_folder_and_adding_it_back_each_week():
    add(write("w1", "ab"), write("w2", "c"))
    for classes in (["cat", "dog"], ["cat"]):
        shutil.rmtree("sent", ignore_errors=True)
        add(send(layout="coco", max_side=100))
        assert each("source_name") == {"a": "w1", "b": "w1", "c": "w2"}
        add(write("w1", "ab", classes), allow_loss=True)
    assert cocoshard.export("ds", "out").rows == {"train": 3}


@pytest.mark.parametrize("is_built", [False, True])
def test_rows_that_datasets_map_did_not_change_keep_their_source(is_built):
    write("w1", "abc", ["cat", "dog"])
    cocoshard.build("w1", "ds") if is_built else add("w1")
    before = published()

    def edit(row):
        if row["file_name"] == "a.jpg":
            row["objects"]["bbox"][0] = [100, 60, 30, 30]
        if row["file_name"] == "b.jpg":
            row["objects"]["bbox"][1][0] = 61
        return row

    loaded = datasets.load_dataset("ds", cache_dir="cache")
    result = add(loaded.cast_column("image", datasets.Image(decode=False)).map(edit), name="fixed")
    assert result.changes == {"added": 0, "removed": 0, "changed": 2, "moved": 0}
    assert each("source_name") == {"a": "fixed", "b": "fixed", "c": "w1"}
    assert published()["c"] == before["c"] and published()["a"].keys() == before["a"].keys()
    assert rows()["a"]["objects"]["id"] == before["a"]["objects"]["id"]


@pytest.mark.parametrize("side", [12, 48])
def test_the_search_finds_the_pairs_that_comparing_all_does(side):
    rng = np.random.default_rng(side)
    earlier = (rng.integers(0, 200, (500, 1)) + rng.integers(0, 12, (500, 48))).astype(np.uint8)
    # An even shift is as far off in brightness as a near picture can be.
    later = (earlier[:200] + rng.integers(0, 25, (200, 1))).astype(np.uint8)
    gaps = np.sqrt(((later[:, None].astype(int) - earlier) ** 2).mean(2))
    wanted = set(map(tuple, np.argwhere(gaps <= 4.5 * 48 / side).tolist()))
    found = look_alikes.near(later, earlier, np.full(200, side))
    assert {(row, other) for row, others in found for other in others.tolist()} == wanted
    assert 200 < len(wanted) < gaps.size / 2
