"""The preview, as data and in a browser, and the card's contact sheet."""

import base64
import io
import json
import os
import random
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import sync_playwright

import cocoshard
from cocoshard import CocoshardError
from cocoshard.cli.main import program
from cocoshard.drawing.contact_sheet import contact_sheet
from cocoshard.drawing.scene import Legend, colour_of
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
    write_source,
)

HOSTILE = "</script><b>"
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


def test_a_dataset_on_the_hub(shared_dataset, page, tmp_path):
    with hub_server() as hub, hub_client(hub, tmp_path) as client:
        client.push(shared_dataset, "acme/shapes")
        assert client.preview("acme/shapes", page).pictures == 40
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


# In a browser


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def opened(browser, page):
    """Fails on leaving if the page wrote to the console, threw, or asked for anything."""
    events = []
    with browser.new_page(viewport={"width": 1280, "height": 800}) as tab:
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda what: events.append(str(what)))
        tab.on("request", lambda request: events.append(request.url))
        tab.goto(page.as_uri())
        yield tab
    assert [event for event in events if not event.startswith("data:")] == [page.as_uri()]


def names_in(tab):
    return tab.locator(".card .name").all_text_contents()


def test_the_filters(browser, shared_sample, shared_dataset, page):
    truth = json.loads((shared_sample / "annotations/instances_val.json").read_text())
    stars = [record["image_id"] for record in truth["annotations"] if record["category_id"] == 9]
    cocoshard.preview(shared_dataset, page)
    with opened(browser, page) as tab:
        assert len(names_in(tab)) == 40
        tab.click("#splits button:has-text('validation')")
        assert names_in(tab) == [record["file_name"] for record in truth["images"]]
        tab.select_option("#class", label="star")
        assert names_in(tab) == [f"{n:04d}.jpg" for n in sorted(set(stars))]
        assert set(tab.locator(".labels").all_text_contents()) <= {"star", "star (crowd)"}
        assert tab.text_content(".bar[aria-pressed=true]") == f"star{len(stars)}"
        assert f"{len(stars)} boxes of star in all 8 images" in tab.text_content("#sizes-note")
        tab.click(".bar[aria-pressed=true]")
        assert len(names_in(tab)) == 8
        for layer in ("Boxes", "Masks", "Keypoints", "Labels"):
            shapes = tab.locator(f".{layer.lower()}:visible")
            assert shapes.count()
            tab.get_by_label(layer).uncheck()
            assert not shapes.count()


def test_the_viewer_shows_marks_on_their_objects(browser, shared_sample, page):
    truth = json.loads((shared_sample / "annotations/instances_train.json").read_text())
    cocoshard.preview(shared_sample, page, limit=40)
    with opened(browser, page) as tab:
        tab.click(".card")
        assert re.search("0001.jpg.*One blue star.*region", tab.text_content("#facts"))
        frame = tab.locator("#stage img").bounding_box()
        scale = frame["width"] / truth["images"][0]["width"]
        rectangles = "(paths) => paths.map((path) => path.getBoundingClientRect().toJSON())"
        drawn = [
            [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
            for box in tab.locator("#stage .boxes").evaluate_all(rectangles)
        ]
        boxes = [record["bbox"] for record in truth["annotations"] if record["image_id"] == 1]
        assert np.allclose(np.array(sorted(drawn)) / scale, sorted(boxes), atol=1)
        tab.keyboard.press("ArrowLeft")
        assert tab.text_content("#facts h2") == "0040.jpg"
        tab.keyboard.press("Escape")
        assert not tab.is_visible("#viewer")


def test_hostile_text_stays_text(browser, tmp_path, page):
    name, tag = "<!--<script>$data.jpg", "<img src=x onerror=alert(1)>"
    caption = {"id": 1, "image_id": 1, "caption": tag + "\u2028\ud800"}
    data = coco([image(1, name, **{HOSTILE: tag})], [annotation(tag, 1, bbox=OUTSIDE), caption])
    data["categories"][0]["name"] = HOSTILE
    cocoshard.preview(write_source(tmp_path / "<b>", data), page)
    with opened(browser, page) as tab:
        tab.click(".card")
        for place in (".card .labels", "#class option:last-child", ".bar span", "#facts dt"):
            assert tab.text_content(place) == HOSTILE
        assert (tab.text_content("h1"), names_in(tab)) == ("<b>", [name])
        assert tab.text_content("#facts").count(tag) == 3
        assert (tab.locator("b").count(), tab.locator("script").count()) == (0, 2)


def test_doubtful_pictures_come_first_whatever_their_numbers(browser, tmp_path, page):
    rng, wild = random.Random(0), [0, 5, -7.5, 1e308, -1e308, float("nan"), float("inf")]
    records = [annotation(0, 1), annotation(1, 2, bbox=OUTSIDE)]
    for n in range(2, 60):
        box, polygon, points = (rng.choices(wild, k=k) for k in (4, rng.randrange(9), 7))
        records.append(annotation(n, 3, bbox=box, segmentation=[polygon], keypoints=points))
    files = {"images/4.jpg": picture()[:-30], "images/5.jpg": b"not a picture"}
    source = write_source(tmp_path / "source", coco(list(map(image, range(1, 6))), records), files)
    cocoshard.preview(source, page)
    with opened(browser, page) as tab:
        assert names_in(tab) == ["2.jpg", "3.jpg", "4.jpg", "1.jpg"]
        assert "goes past the edge" in tab.text_content(".card .warning")
        assert "5.jpg' is not an image" in tab.text_content("#problems")
        tab.get_by_label("Doubtful only").check()
        assert names_in(tab) == ["2.jpg", "3.jpg", "4.jpg"]


def test_a_source_with_no_objects(browser, tmp_path, page):
    cocoshard.preview(write_source(tmp_path / "source", coco(annotations=[])), page)
    with opened(browser, page) as tab:
        assert names_in(tab) == ["1.jpg", "2.jpg"]
        assert not re.search("NaN|undefined|null", tab.inner_text("body"))
