"""The preview as data, and the card's contact sheet."""

import base64
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

import cocoshard
from cocoshard import CocoshardError
from cocoshard.cli.main import program
from cocoshard.drawing import Legend, colour_of, contact_sheet
from cocoshard.storage.local import LocalStore
from support.hub import hub_client, hub_server
from support.readers import parquet_rows
from support.sources import (
    CORPUS,
    annotation,
    coco,
    image,
    needs_corpus,
    picture,
    write_files,
    write_source,
)
from support.weeks import Shot, write_week

OUTSIDE = [30, 20, 50, 50]


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


def data_of(path, page, **options):
    cocoshard.preview(path, page, **options)
    return json.loads(re.search(r'application/json">(.*?)</script>', page.read_text("utf-8"))[1])


def decoded(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


def encoded(pixels, form="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, form)
    return file.getvalue()


def first_rows(folder):
    return parquet_rows(folder, "train")


@pytest.fixture(scope="module")
def long_source(tmp_path_factory):
    """200 pictures of noise. Image 137 has a doubtful box, and image 61 the only dog."""
    noise = np.random.default_rng(0).integers(0, 256, (200, 90, 120, 3), np.uint8)
    images = [image(n, f"{n}.png", width=120, height=90) for n in range(200)]
    records = [annotation(n, n) for n in range(200)]
    records[137]["bbox"], records[61]["category_id"] = [100, 80, 50, 50], 3
    files = {f"images/{n}.png": encoded(noise[n]) for n in range(200)}
    return write_source(tmp_path_factory.mktemp("long"), coco(images, records), files)


@pytest.fixture(scope="module")
def heavy_source(long_source, tmp_path_factory):
    """The same, with pictures of 2 MB: about eight to a row group."""
    source = shutil.copytree(long_source, tmp_path_factory.mktemp("heavy") / "source")
    for path in source.glob("images/*"):
        os.truncate(path, 2_200_000)
    return source


def test_a_source_and_its_dataset_give_the_same_page(shared_sample, shared_dataset, page, out):
    cocoshard.build(shared_sample, out, format="arrow")
    source, parquet, arrow = (data_of(path, page) for path in (shared_sample, shared_dataset, out))
    for key in ("pictures", "splits", "classes", "problems"):
        assert source[key] == parquet[key] == arrow[key]
    assert len(source["pictures"]) == 40
    assert str(out.parent) not in page.read_text("utf-8")


def test_a_dataset_and_a_page_on_s3(shared_sample, bucket):
    url, options = f"s3://{bucket.name}", {"storage_options": bucket.options}
    cocoshard.build(shared_sample, f"{url}/coco", **options)
    result = cocoshard.preview(f"{url}/coco", f"{url}/page.html", limit=5, **options)
    assert result.pictures == bucket.fs.cat(f"{bucket.name}/page.html").count(b"image/jpeg") == 5
    cocoshard.curate(f"{url}/coco", classes=["star"], workers=1, **options)
    result = cocoshard.preview(f"{url}/coco", f"{url}/page.html", since=1, limit=2, **options)
    assert result.pictures == bucket.fs.cat(f"{bucket.name}/page.html").count(b'"earlier":') == 2


def test_a_dataset_on_the_hub(shared_dataset, page, tmp_path):
    with hub_server() as hub, hub_client(hub, tmp_path) as client:
        client.push(shared_dataset, "acme/shapes")
        assert client.preview("acme/shapes", page).pictures == 40
        client.tag("hf://datasets/acme/shapes", "monday")
        client.add("hf://datasets/acme/shapes", write_week(tmp_path / "w", [Shot(1)]), workers=1)
        for since in (1, "monday"):
            assert client.preview("acme/shapes", page, since=since).pictures == 1
    assert '"title":"shapes"' in page.read_text("utf-8")


@pytest.mark.parametrize("form", ["parquet", "arrow"])
@pytest.mark.parametrize("ratios", [None, "validation=0.5,test=0.5"])
def test_only_a_few_row_groups_are_read(form, ratios, heavy_source, out, page, monkeypatch):
    options = {"format": form, "max_shard_size": "120MB", "split_ratios": ratios}
    size = cocoshard.build(heavy_source, out, workers=1, **options).size
    lengths, read = [], LocalStore.read

    def counting(store, *arguments, **span):
        lengths.append(len(data := read(store, *arguments, **span)))
        return data

    monkeypatch.setattr(LocalStore, "read", counting)
    monkeypatch.setattr(LocalStore, "open", None)
    data = data_of(out, page, limit=8)
    shutil.rmtree(out)
    assert len(data["pictures"]) == 8
    assert data["pictures"][0]["id"] == "137"
    assert {p["split"] for p in data["pictures"]} == {split["name"] for split in data["splits"]}
    assert sum(sum(split["classes"].values()) for split in data["splits"]) == 200
    assert sum(split["scanned"] for split in data["splits"]) < 30
    # An Arrow batch cannot be read by column, so looking for a row costs more.
    assert sum(lengths) < size * (0.2 if form == "parquet" else 0.5)


def test_the_sample_has_the_doubtful_the_rare_and_a_spread(long_source, page):
    ids = [int(shown["id"]) for shown in data_of(long_source, page, limit=12)["pictures"]]
    assert (len(ids), ids[0]) == (12, 137)
    assert 61 in ids
    assert {n // 50 for n in ids} == {0, 1, 2, 3}


def test_a_large_source_is_sampled_unless_strict(long_source, tmp_path, page):
    large = Path(shutil.copy(long_source / "images/0.png", tmp_path))
    os.truncate(large, 25_000_000)
    long_source = shutil.copytree(
        long_source,
        tmp_path / "s",
        copy_function=lambda a, b: os.link(large if a.endswith(".png") else a, b),
    )
    [split] = data_of(long_source, page, limit=4)["splits"]
    assert split["rows"] == 200
    assert 4 < split["scanned"] < 25
    assert split["classes"] == {"0": 199, "1": 1}
    page.unlink()
    with pytest.raises(CocoshardError, match="doubtful-box"):
        cocoshard.preview(long_source, page, limit=4, strict=True)
    assert not page.exists()


@pytest.mark.parametrize(
    ("size", "white_corner"), [((40, 30), (5, 5)), ((30, 40), (25, 5))], ids=["stored", "displayed"]
)
def test_a_turned_photograph_lies_as_it_was_labelled(size, white_corner, tmp_path, page):
    data = coco([image(1, width=size[0], height=size[1])])
    source = write_source(tmp_path / "source", data, {"images/1.jpg": picture(orientation=6)})
    [shown] = data_of(source, page)["pictures"]
    drawn = decoded(shown["source"])
    assert (drawn.size, dict(drawn.getexif())) == (size, {})
    assert min(drawn.getpixel(white_corner)) > 230
    assert shown["marks"][0]["box"] == [1, 2, 11, 14.5]


def test_marks_shrink_with_a_large_picture(tmp_path, page):
    mask = {"counts": [800 * 1200, 400 * 1200, 400 * 1200], "size": [1200, 1600]}
    points = [100, 200, 2, 0, 0, 0, 300, 400, 1]
    record = annotation(1, 1, bbox=[800, 0, 400, 1200], segmentation=mask, keypoints=points)
    data = coco([image(1, width=1600, height=1200)], [record])
    data["categories"][0]["skeleton"] = [[1, 2], [1, 3]]
    source = write_source(tmp_path / "source", data, {"images/1.jpg": picture(size=(1600, 1200))})
    [mark] = data_of(source, page)["pictures"][0]["marks"]
    assert (mark["box"], mark["patch"][:4]) == ([400, 0, 600, 600], [400, 0, 200, 600])
    assert mark["bones"] == [mark["joints"]] == [[[50, 100], [150, 200]]]


@pytest.mark.parametrize(
    "skeleton", [[[1, 3]], [[0, 2]], [["a", "c"]], [[1, 3], [1], None, [[], {}], ["a", "z"]]]
)
def test_skeletons_in_each_spelling(skeleton):
    category = {"id": 1, "name": "cat", "keypoints": ["a", "b", "c"], "skeleton": skeleton}
    assert Legend.of(["cat"], {"a.json": {"categories": [category]}}).skeletons == {"cat": [(0, 2)]}


def test_panoptic_segments_are_cut_from_their_png(tmp_path, page):
    pixels = np.zeros((30, 40, 3), np.uint8)
    pixels[:10], pixels[15:25, 5:20] = (1, 2, 3), (7, 0, 0)
    segments = [
        {"id": 0x030201, "category_id": 3, "bbox": [0, 0, 40, 10], "area": 400, "iscrowd": 0},
        {"id": 7, "category_id": 1, "bbox": [5, 15, 15, 10], "area": 150, "iscrowd": 0},
    ]
    data = coco([image(1)], [{"image_id": 1, "file_name": "1.png", "segments_info": segments}])
    data["categories"][1]["isthing"] = 0
    source = write_source(tmp_path / "source", data, {"coco/1.png": encoded(pixels)})
    stuff, thing = data_of(source, page)["pictures"][0]["marks"]
    assert (stuff["patch"][:4], stuff.get("box")) == ([0, 0, 40, 10], None)
    assert (thing["patch"][:4], thing["box"]) == ([5, 15, 15, 10], [5, 15, 20, 25])


def test_sixteen_bits_are_not_clipped_to_white(tmp_path, page):
    ramp = np.tile(np.linspace(7000, 9000, 40).astype(np.uint16), (30, 1))
    files = {"images/1.png": encoded(ramp)}
    source = write_source(tmp_path / "source", coco([image(1, "1.png")]), files)
    drawn = np.asarray(decoded(data_of(source, page)["pictures"][0]["source"]))
    assert drawn[:, 0].max() < 10 < 245 < drawn[:, -1].min()


@needs_corpus
@pytest.mark.parametrize("case", ["coco-panoptic", "datumaro-alltasks", "mmpose-humanart"])
def test_real_sources_are_drawn(case, page):
    pictures = data_of(CORPUS / case, page)["pictures"]
    assert all(shown["source"] for shown in pictures)
    assert any(shown["marks"] for shown in pictures)


def test_the_command(shared_sample, page):
    arguments = ["preview", str(shared_sample), str(page), "--limit", "3", "--json"]
    result = json.loads(CliRunner().invoke(program, arguments).stdout)
    assert (result["pictures"], result["size"]) == (3, page.stat().st_size)
    assert result["rows"] == {"train": 24, "validation": 8, "test": 8}


def test_an_earlier_curation_is_not_told_as_the_preview_s_own(shared_sample, out, page):
    built = cocoshard.build(shared_sample, out, classes=["star"])
    told = cocoshard.preview(out, page, limit=1).notes
    assert told and told == tuple(f"From its last build: {note}" for note in built.notes)


def test_images_of_one_split_that_share_an_id_are_all_shown(tmp_path, out, page):
    files, ids = {}, range(1, 7)
    for shade, split in ((0, "train"), (10, "test")):
        images = [image(n, f"{split}{n}.jpg") for n in ids]
        files[f"{split}/_annotations.coco.json"] = coco(images, [annotation(n, n) for n in ids])
        files |= {f"{split}/{split}{n}.jpg": picture(shade + n) for n in ids}
    cocoshard.build(write_files(tmp_path / "source", files), out, split_ratios="train=0.8,test=0.2")
    pictures = data_of(out, page, classes=["cat"])["pictures"]
    assert len({(shown["split"], shown["id"]) for shown in pictures}) < 12
    assert len({shown["name"] for shown in pictures}) == 12


def test_what_is_refused(shared_dataset, page, out):
    for name, options, message in [
        ("coco.json", {}, "must end in .html"),
        ("page.html", {"limit": 0}, "limit must be"),
        ("page.html", {"exif": "stored"}, "for sources"),
    ]:
        with pytest.raises(CocoshardError, match=message):
            cocoshard.preview(shared_dataset, page.with_name(name), **options)
    page.write_text("<p>Mine")
    with pytest.raises(CocoshardError, match="is not a preview"):
        cocoshard.preview(shared_dataset, page)
    assert page.read_text() == "<p>Mine"


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_a_shard_that_is_cut_short_is_named(form, shared_sample, out, page):
    cocoshard.build(shared_sample, out, format=form)
    shard = next(out.glob(f"*/*.{form}"))
    shard.write_bytes(shard.read_bytes()[:9000])
    with pytest.raises(CocoshardError, match=shard.name):
        cocoshard.preview(out, page)


# From a problem to its picture


def links_of(data):
    """By code: the name of each picture that its problems open, and the id of the object in it."""
    found = {}
    for group in data["problems"]:
        for place, *marks in (
            link for problem in group["examples"] for link in problem["pictures"]
        ):
            shown = data["pictures"][place]
            ids = [shown["marks"][mark]["id"] for mark in marks]
            found.setdefault(group["code"], []).append((shown["name"], *ids))
    return found


def test_an_undeclared_class_flags_the_pictures_of_its_own_file(tmp_path, page, out):
    odd = coco(annotations=[annotation(1, 1), annotation(2, 2), annotation(3, 2, category_id=7)])
    other = coco([image(1, "a.jpg")], [annotation(1, 1, category_id=7)])
    pictures = {"train/1.jpg": picture(1), "train/2.jpg": picture(2), "test/a.jpg": picture(3)}
    files = {"train/_annotations.coco.json": odd, "test/_annotations.coco.json": other, **pictures}
    cocoshard.build(source := write_files(tmp_path / "source", files), out)
    for path in (source, out):
        data = data_of(path, page)
        assert sorted(links_of(data)["unknown-category"]) == [("2.jpg", "3"), ("a.jpg", "1")]
        assert [len(shown["problems"]) for shown in data["pictures"]] == [1, 1, 0]


def test_a_label_file_leads_to_its_picture(tmp_path, page, out):
    files = {"data.yaml": "names: [cat]\ntrain: images/train\nval: images/val\n"}
    for shade, name in enumerate(["train/a", "train/b", "val/a", "val/c"]):
        files[f"images/{name}.jpg"] = picture(shade)
        files[f"labels/{name}.txt"] = "0 0.5 0.5 0.2 0.2\n"
    files["labels/val/a.txt"] += "0 0.5 oops\n"
    files["labels/train/b.txt"] += "4 0.5 0.5 0.2 0.2\n"
    cocoshard.build(source := write_files(tmp_path / "source", files), out)
    for path in (source, out):
        flagged = [
            (shown["split"], Path(shown["name"]).name, code)
            for shown in data_of(path, page, limit=4)["pictures"]
            for code, _ in shown["problems"]
        ]
        assert flagged == [
            ("train", "b.jpg", "unknown-category"),
            ("validation", "a.jpg", "unreadable-annotation"),
        ]


def voc_object(name, *corners):
    box = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    tags = "".join(f"<{tag}>{number}</{tag}>" for tag, number in box)
    return f"<object><name>{name}</name><bndbox>{tags}</bndbox></object>"


def shape(label, *points, group=None):
    return {"label": label, "points": points, "shape_type": "rectangle", "group_id": group}


VOC_OBJECTS = (
    ("cat", 1, 1, 9, 9),
    ("cat", "?", 1, 9, 9),
    ("dog", 30.1, 2, 50.4, 9),
    ("cow", 9, 2, 5, 9),
)
SHAPES = [*[shape("cat", [1, 1], [9, 9], group=1)] * 2, shape("dog", [30.1, 2], [50.4, 9])]
LABEL_FILES = {
    "line": {
        "classes.txt": "cat\ndog\n",
        "a.txt": "\n0 oops\n1 1.00625 0.183333 0.5075 0.233333\n0 0.5 0.5 0.2 0.2\n",
    },
    "object": {"a.xml": f"<annotation>{''.join(voc_object(*o) for o in VOC_OBJECTS)}</annotation>"},
    "shape": {"a.json": {"imagePath": "a.jpg", "shapes": SHAPES}},
}


@pytest.mark.parametrize("noun", LABEL_FILES)
def test_a_problem_in_a_label_file_has_its_place_and_its_class(noun, tmp_path, page, out):
    files = {"a.jpg": picture(), "metadata.csv": "file_name,day\nb.jpg,1\n", **LABEL_FILES[noun]}
    label = next(name for name in LABEL_FILES[noun] if name.startswith("a."))
    source = write_files(
        tmp_path / "source", files | {"b.jpg": picture(2)[:-40], f"b{label[1:]}": files[label]}
    )
    told = CliRunner().invoke(program, ["build", str(source), str(out)]).stderr
    assert f"{label}: {noun} 3 ('dog') has the box [30.1, 2.0, 20.3, 7.0], which goes past" in told
    assert "metadata-missing-row" in told and "unreadable-image" in told
    assert not re.search(r"\d{7}", told.replace(str(tmp_path), ""))
    assert "places" not in first_rows(out)[0]["extra"]
    for path in (source, out):
        [shown] = (data := data_of(path, page))["pictures"]
        doubted = (data["classes"][str(m["label"])] for m in shown["marks"] if "isDoubtful" in m)
        assert {own["name"] for own in doubted} == {"dog", "cow" if noun == "object" else "dog"}


def test_a_problem_finds_its_object_after_add_has_renumbered_it(tmp_path, page, out):
    cocoshard.add(out, write_week(tmp_path / "w1", [Shot(1), Shot(2)]))
    cocoshard.add(out, write_week(tmp_path / "w2", [Shot(3, (("cat", 1), ("dog", 39)))]))
    assert first_rows(out)[2]["objects"]["id"] == [3, 4]
    for options in ({}, {"where": "source_name=w2"}):
        data = data_of(out, page, **options)
        first = data["pictures"][0]
        [mark] = (mark for mark in first["marks"] if mark.get("isDoubtful"))
        assert (first["sourceName"], mark["box"][0]) == ("w2", 39)
        assert links_of(data) == {"doubtful-box": [("IMG_0001.png", "2")]}


@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_a_cut_off_file_is_left_out_as_in_a_build(ending, long_source, tmp_path, page):
    source = shutil.copytree(long_source, tmp_path / "source")
    noise = np.asarray(Image.open(source / "images/77.png"))
    whole = encoded(noise, {"jpg": "JPEG", "png": "PNG"}[ending])
    (source / "images/77.png").write_bytes(whole[:3000])
    (source / "images/78.png").write_bytes(whole + b"A camera's own trailer")
    result = cocoshard.preview(source, page, limit=4)
    assert result.problems == {"doubtful-box": 1, "unreadable-image": 1}
    with pytest.raises(CocoshardError, match=r"77\.png' is cut off"):
        cocoshard.preview(source, page, strict=True, where="image_id<100")


def test_a_large_dataset_is_read_where_its_rare_things_are(heavy_source, tmp_path, page, out):
    data = json.loads((heavy_source / "coco.json").read_text())
    data["images"], data["annotations"] = data["images"][:60], data["annotations"][:60]
    data["annotations"][43]["category_id"] = 7
    source = write_files(tmp_path / "big", {"coco.json": data})
    (source / "images").symlink_to(heavy_source / "images")
    cocoshard.add(out, [source, write_week(tmp_path / "small", [Shot(1)])], workers=1)
    data = data_of(out, page, limit=4)
    shutil.rmtree(out)
    assert sum(split["scanned"] for split in data["splits"]) < 40
    assert links_of(data) == {"unknown-category": [("43.png", "43")]}
    assert {shown["sourceName"] for shown in data["pictures"]} == {"big", "small"}


def test_a_picture_that_is_asked_for_is_larger(tmp_path, page):
    data = coco([image(1, width=1600, height=1200), image(2)])
    source = write_source(tmp_path / "source", data, {"images/1.jpg": picture(size=(1600, 1200))})
    [shown] = data_of(source, page, where="file_name=1.jpg")["pictures"]
    assert decoded(shown["source"]).size == (1600, 1200)


def test_a_file_name_that_nearly_fits_is_put_right(shared_sample, shared_dataset, page):
    for path, name in ((shared_sample, "val/0027.png"), (shared_dataset, "27.jpg")):
        with pytest.raises(CocoshardError, match=r"Did you mean '0027\.jpg'\?"):
            cocoshard.preview(path, page, where=f"file_name={name}")


# Leaks, and the images that are not on the page


def test_a_leak_is_found_in_a_source_and_in_its_dataset(tmp_path, page, out):
    shots = [Shot(n, split="train") for n in range(20)]
    shots += [Shot(n, split=split) for split in ("valid", "test") for n in (50, len(split) + 60)]
    source = write_week(tmp_path / "w", [*shots, Shot(13, split="test")])
    cocoshard.build(source, out, workers=1)
    cocoshard.add(tmp_path / "added", source, workers=1)
    for path in (source, out, tmp_path / "added"):
        links = links_of(data_of(path, page, limit=8))
        names = sorted(name for (name,) in links["image-in-two-splits"])
        assert names == [f"IMG_{n:04}.png" for n in (14, 21, 23, 25)]


@pytest.mark.parametrize("are_sizes_alike", [False, True])
def test_a_large_source_finds_a_leak_or_says_that_it_could_not(are_sizes_alike, tmp_path, page):
    shots = [Shot(n, split="valid" if n > 30 else "train") for n in range(60)]
    source = write_week(tmp_path / "w", [*shots, Shot(21, split="valid")])
    for path in source.glob("*/*.png"):
        number = int(path.stem[4:])
        os.truncate(path, 10_000_000 + (0 if are_sizes_alike or number in (22, 61) else number))
    data = data_of(source, page, limit=4)
    assert (data["isAllChecked"], data["areAllCompared"]) == (False, not are_sizes_alike)
    if not are_sizes_alike:
        assert links_of(data) == {"image-in-two-splits": [("IMG_0022.png",), ("IMG_0061.png",)]}


# Since an earlier version


def changes_in(data):
    """By name: each picture's classes and boxes' x, as they were and as they are."""
    names = {int(n): own["name"] for n, own in (data["classes"] | data["earlierClasses"]).items()}

    def objects(marks):
        return marks and sorted((names[mark["label"]], mark["box"][0]) for mark in marks)

    return {p["name"]: (objects(p.get("earlier")), objects(p["marks"])) for p in data["pictures"]}


@pytest.mark.parametrize("way", ["curate", "swap", "merge", "export", "indices"])
def test_a_rename_hides_no_change_and_is_none(way, tmp_path, page, out):
    def week(cat, last):
        shots = [Shot(n, ((cat, 1), ("dog", 10))) for n in range(5)]
        return write_week(tmp_path / "w", [*shots, Shot(5, ((last, 20),))])

    cocoshard.add(out, week("cat", "cat"), workers=1, format="arrow" if way == "swap" else None)
    cocoshard.add(out, week("lynx" if way == "export" else "cat", "dog"), workers=1)
    options, change = {
        "curate": ({"rename": {"cat": "lynx"}}, ("lynx", "dog")),
        "swap": ({"rename": {"cat": "dog", "dog": "cat"}}, ("dog", "cat")),
        "merge": ({"rename": {"cat": "dog"}}, None),
        "export": ({}, ("lynx", "dog")),
        "indices": ({"classes": ["dog", "cat"]}, ("cat", "dog")),
    }[way]
    if options:
        cocoshard.curate(out, workers=1, **options)
    wanted = {"IMG_0006.png": ([(change[0], 20)], [(change[1], 20)])} if change else {}
    assert changes_in(data_of(out, page, since=1)) == wanted


def test_a_class_that_is_divided_or_dropped_is_a_change(tmp_path, page, out):
    cocoshard.build(write_week(tmp_path / "w", [Shot(n) for n in range(7)]), out, workers=1)
    shots = [Shot(n, (("lynx" if n < 3 else "puma", 1),)) for n in range(6)]
    cocoshard.build(write_week(tmp_path / "w", [*shots, Shot(6, ())]), out, workers=1)
    found = changes_in(data_of(out, page, since=1))
    assert (len(found), found["IMG_0007.png"]) == (7, ([("cat", 1)], []))


def test_a_change_to_every_image_crowds_out_no_other(tmp_path, page, out):
    cocoshard.add(out, write_week(tmp_path / "w", [Shot(n) for n in range(30)]), workers=1)
    shots = [Shot(n, (("cat", 2 if n == 13 else 1),), cells={"day": n}) for n in range(30)]
    cocoshard.add(out, write_week(tmp_path / "w", shots), workers=1)
    assert changes_in(data_of(out, page, since=1, limit=2))["IMG_0014.png"][1] == [("cat", 2)]


def test_since_counts_what_went_and_shows_nothing_of_what_was_erased(tmp_path, page, out):
    shots = [Shot(n, (("cat", 39 if n == 3 else 1),)) for n in range(5)]
    cocoshard.add(out, write_week(tmp_path / "w", shots), workers=1, bbox_format="xywh")
    cocoshard.tag(out, "monday")
    shots = [Shot(0, (("cat", 2),)), Shot(1, (("cat", 39),)), *shots[2:4], Shot(8, ()), Shot(9)]
    cocoshard.add(out, write_week(tmp_path / "w", shots), workers=1)
    cocoshard.remove(out, image=["IMG_0001.png", "IMG_0006.png"], erase=True, workers=1)
    cocoshard.move(out, to="test", image="IMG_0003.png", workers=1)
    arguments = ["preview", str(out), str(page), "--since", "monday", "--json"]
    result = json.loads(CliRunner().invoke(program, arguments).stdout)
    assert result["problems"] == {"doubtful-box": 1}
    assert result["changes"] == {"added": 1, "removed": 1, "changed": 1, "moved": 1}
    assert set(re.findall(r"IMG_\d+", page.read_text("utf-8"))) == {"IMG_0002", "IMG_0005"}


def test_what_since_refuses(shared_sample, shared_dataset, page):
    for path, options, message in [
        (shared_sample, {"since": 1}, "is a source"),
        (shared_dataset, {"since": 7}, "has no version 7"),
        (shared_dataset, {"since": "paper"}, "has no tag 'paper'"),
        (shared_dataset, {"since": 1, "min_box": 5}, "only --where"),
    ]:
        with pytest.raises(CocoshardError, match=message):
            cocoshard.preview(path, page, **options)
    assert not page.exists()


# The contact sheet


def test_the_contact_sheet_draws_boxes_on_their_objects(tmp_path, out):
    cocoshard.build(write_source(tmp_path / "source", coco([image(1)])), out)
    sheet = Image.open(io.BytesIO(contact_sheet(first_rows(out), ["猫", "dog"])))
    assert (sheet.format, sheet.size) == ("JPEG", (264, 200))
    # The picture is 6.4 times its size, 4 pixels in. The box's right edge is at 11.
    assert np.allclose(sheet.getpixel((74, 60)), colour_of(0), atol=40)
    assert min(sheet.getpixel((50, 60))) > 240


def test_the_contact_sheet_is_repeatable_and_skips_what_it_cannot_draw(shared_dataset):
    rows, names = first_rows(shared_dataset), list("abcd")
    assert contact_sheet(iter(rows), names) == contact_sheet(rows[:8], names)
    damaged = {**rows[0], "image": {"bytes": rows[0]["image"]["bytes"][:900]}}
    huge = {**rows[0], "image": {"bytes": encoded(np.zeros((4000, 4000), bool))}}
    assert contact_sheet([damaged, huge, {}], names) is None
    assert contact_sheet([damaged, rows[1]], names) == contact_sheet([rows[1]], names)


def test_a_leak_of_another_size_is_shown_though_a_build_would_stop(tmp_path, page):
    files = {"train/1.jpg": picture(1, (80, 60)), "valid/2.jpg": picture(1, (80, 60))}
    files["train/_annotations.coco.json"] = coco([image(1, width=80, height=60)])
    files["valid/_annotations.coco.json"] = coco([image(2)])
    source = write_files(tmp_path / "s", files)
    data = data_of(source, page)
    found = {group["code"]: group["examples"] for group in data["problems"]}
    (leak,), (question,) = found.pop("image-in-two-splits"), found.pop("size-mismatch")
    assert (len(leak["pictures"]), question["pictures"], found) == (2, [[1]], {})
    assert "--boxes-in record" in question["message"]
    assert data["pictures"][1]["marks"][0]["box"] == [1, 2, 11, 14.5]
    assert [own["problems"][0][0] for own in data["pictures"]] == ["image-in-two-splits"] * 2
    with pytest.raises(CocoshardError, match="--strict"):
        cocoshard.preview(source, page, strict=True)
    with pytest.raises(CocoshardError, match="--boxes-in record"):
        cocoshard.build(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("width", "code", "option"),
    [(40, "doubtful-box-format", "--bbox-format"), (80, "size-mismatch", "--boxes-in")],
)
def test_a_question_about_other_programs_rows_is_a_problem(tmp_path, page, width, code, option):
    row = {"image": {"bytes": picture(), "path": "a.jpg"}, "width": width, "height": width * 3 // 4}
    row["objects"] = {"bbox": [[4.0, 4.0, 12.0, 14.0]], "category": ["cat"]}
    source, options = tmp_path / "train.parquet", {"bbox_format": "xywh"} if width == 80 else {}
    pq.write_table(pa.Table.from_pylist([row]), source)
    data = data_of(source, page, **options)
    assert [(group["code"], group["count"]) for group in data["problems"]] == [(code, 1)]
    assert data["pictures"][0]["marks"][0]["box"] == [4, 4, 16, 18]
    with pytest.raises(CocoshardError, match=option):
        cocoshard.build(source, tmp_path / "out", **options)
