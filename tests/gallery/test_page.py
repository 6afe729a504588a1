"""The preview in a browser, on a desk and on a phone."""

import json
import os
import random
import re
import shlex
import shutil
from itertools import combinations
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

import cocoshard
from cocoshard.cli.main import program
from support.sources import annotation, coco, damaged, image, picture, write_files, write_source
from support.weeks import Shot, write_week

WINDOWS = {"desk": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 720}}
HOSTILE = "</script><b>&q=#'$(x)"
LONG = "a very long name that a narrow column would cut before its end"
OUTSIDE = [30, 20, 50, 50]
RECTANGLES = "(all) => all.map((element) => element.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module", params=WINDOWS)
def window(browser, request):
    """One tab for all the tests of a size, and all that its pages have said and asked for."""
    is_phone, events = request.param == "phone", []
    with browser.new_page(
        viewport=WINDOWS[request.param], has_touch=is_phone, is_mobile=is_phone
    ) as tab:
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda what: events.append(str(what)))
        tab.on("request", lambda request: events.append(request.url))
        yield tab, events


@pytest.fixture
def visit(window):
    """Opens a page. The test fails if it wrote to the console, threw, or asked for anything."""
    (tab, events), pages = window, set()

    def open_page(page, **state):
        pages.add(page.as_uri())
        tab.goto("about:blank")
        tab.goto(page.as_uri() + f"#{urlencode(state)}" * bool(state))
        return tab

    events.clear()
    yield open_page
    assert tab.evaluate("document.documentElement.scrollWidth") <= tab.viewport_size["width"]
    assert {e.partition("#")[0] for e in events if not e.startswith("data:")} == pages


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """A dataset of two sources, with a crowded picture and some faults. Its page is beside it."""
    folder = tmp_path_factory.mktemp("street")
    names = ["car", "bicycle", LONG, "tram", "horse"]
    categories = [{"id": n, "name": name} for n, name in enumerate(names, 1)]
    wide = {"width": 640, "height": 480}
    # Image 1 has 60 small cars in rows of ten, a polygon like an L, and a mask along its foot.
    records = [
        annotation(100 + n, 1, bbox=[20 + 30 * (n % 10), 20 + 30 * (n // 10), 24, 24])
        for n in range(60)
    ]
    corner = [400, 100, 450, 100, 450, 250, 600, 250, 600, 300, 400, 300]
    records.append(
        annotation(200, 1, category_id=2, bbox=[400, 100, 200, 200], segmentation=[corner])
    )
    runs = {"counts": [400, *[80, 400] * 319, 80, 320 * 480], "size": [480, 640]}
    records.append(annotation(201, 1, category_id=3, bbox=[0, 400, 640, 80], segmentation=runs))
    records += [annotation(n, n, category_id=1 + n % 2) for n in range(2, 41)]
    records += [annotation(300, 7, bbox=OUTSIDE), annotation(301, 9, category_id=99)]
    images = [image(1, "day_01.jpg", **wide), *(image(n, f"day_{n:02}.jpg") for n in range(2, 42))]
    tests = [image(n, f"test_{n}.jpg") for n in range(1, 4)]
    files = {
        "day/train/_annotations.coco.json": coco(images, records, categories=categories),
        "day/test/_annotations.coco.json": coco(tests, categories=categories),
        **{f"day/train/day_{n:02}.jpg": picture(n) for n in range(2, 41)},
        **{f"day/test/test_{n}.jpg": picture(50 + n) for n in range(1, 4)},
        "day/train/day_01.jpg": picture(size=(640, 480)),
        "day/train/day_12.jpg": damaged(shade=12),
        "night/coco.json": coco([image(1, "night_1.jpg")], categories=categories),
        "night/night_1.jpg": picture(60),
    }
    write_files(folder, files)
    cocoshard.add(folder / "street", [folder / "day", folder / "night"], workers=1)
    cocoshard.preview(folder / "street", folder / "street.html")
    return folder / "street.html"


@pytest.fixture(scope="module")
def sample_page(shared_dataset, tmp_path_factory):
    page = tmp_path_factory.mktemp("page") / "sample.html"
    cocoshard.preview(shared_dataset, page)
    return page


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    """A source with a leak, a lost file, a table and names that repeat, and a page of a part."""
    folder, files, table = tmp_path_factory.mktemp("market"), {}, "file_name,town\n"
    for split, count, shade in (("train", 30, 0), ("valid", 24, 40)):
        numbers = range(1, count + 1)
        # Every second image has a dog, and every image of validation a cat.
        records = [annotation(n, n, category_id=3) for n in numbers if n % 2]
        records += [annotation(100 + n, n) for n in numbers if split == "valid"]
        data = coco([image(n, f"{n:02}.jpg") for n in numbers], records)
        files[f"{split}/_annotations.coco.json"] = data
        files |= {f"{split}/{n:02}.jpg": picture(shade + n) for n in numbers}
        table += "".join(f"{split}/{n:02}.jpg,{'Goa' if n == 14 else 'Pune'}\n" for n in numbers)
    files |= {"valid/06.jpg": files["train/03.jpg"], "metadata.csv": table}
    del files["train/28.jpg"]
    cocoshard.preview(write_files(folder / "market", files), folder / "market.html", limit=6)
    return folder / "market.html"


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """A page of a week in which a box moved, a class was renamed, and images came and went."""
    folder = tmp_path_factory.mktemp("week")
    shots = [Shot(n, (("cat", 1), ("dog", 10))) for n in range(1, 7)]
    cocoshard.add(folder / "week", write_week(folder / "w1", shots), workers=1)
    shots = [Shot(1, (("cat", 1), ("dog", 30))), *shots[1:-1]]
    new = write_week(folder / "w2", [Shot(n) for n in (11, 12, 13)], first_id=21)
    cocoshard.add(folder / "week", [write_week(folder / "w1", shots), new], workers=1)
    cocoshard.curate(folder / "week", rename={"cat": "lynx"}, workers=1)
    cocoshard.preview(folder / "week", folder / "week.html", since=1)
    return folder / "week.html"


def is_phone(tab):
    return tab.viewport_size == WINDOWS["phone"]


def press(tab, selector):
    (tab.tap if is_phone(tab) else tab.click)(selector)


def names_in(tab):
    return tab.locator(".card .name").all_text_contents()


def cards_in(tab):
    return list(zip(names_in(tab), tab.locator(".card .origin").all_inner_texts(), strict=True))


def followed(tab, page, advice="#elsewhere code"):
    """The page that the advice leads to, for the data that lies beside a page."""
    options, other = shlex.split(tab.text_content(advice)), page.with_name("followed.html")
    arguments = ["preview", str(page.with_suffix("")), str(other), *options]
    assert (result := CliRunner().invoke(program, arguments)).exit_code == 0, result.output
    return other


def state_of(tab):
    return dict(parse_qsl(urlsplit(tab.evaluate("location.href")).fragment))


def is_in_sight(tab, selector):
    """Its middle is in the window, and under nothing else."""
    return tab.locator(selector).first.evaluate(
        """(element) => {
            const { x, y, width, height } = element.getBoundingClientRect();
            return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def on_screen(tab, x, y):
    """Where a pixel of the crowded picture is."""
    box = tab.locator("#stage img").bounding_box()
    return box["x"] + x * box["width"] / 640, box["y"] + y * box["height"] / 480


def point_at(tab, x, y):
    (tab.touchscreen.tap if is_phone(tab) else tab.mouse.click)(*on_screen(tab, x, y))


def drag(tab, *strokes):
    """Each stroke is a finger's first and last place."""
    if not is_phone(tab):
        [(start, end)] = strokes
        tab.mouse.move(*start)
        tab.mouse.down()
        tab.mouse.move(*end, steps=2)
        return tab.mouse.up()
    session = tab.context.new_cdp_session(tab)
    starts, ends = ([{"x": x, "y": y} for x, y in places] for places in zip(*strokes, strict=True))
    for kind, points in (("touchStart", starts), ("touchMove", ends), ("touchEnd", [])):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    return session.detach()


def overlaps(tab, selector):
    boxes = tab.locator(selector).evaluate_all(RECTANGLES)
    assert len(boxes) > 1
    return [
        (a, b)
        for a, b in combinations(boxes, 2)
        if min(a["right"], b["right"]) - max(a["left"], b["left"]) > 0.1
        and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 0.1
    ]


def lit_in(tab):
    """The boxes that are not dimmed, in the crowded picture's pixels."""
    (left, top), (right, _) = on_screen(tab, 0, 0), on_screen(tab, 1, 0)
    boxes = tab.locator("#stage .mark:not(.dimmed) .boxes").evaluate_all(RECTANGLES)
    sides = ([b["x"] - left, b["y"] - top, b["width"], b["height"]] for b in boxes)
    return [[round(side / (right - left)) for side in box] for box in sides]


def rows_of(tab, selector):
    cells = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return tab.locator(f"{selector} tr").evaluate_all(cells)


# In a small window


def test_the_viewer_is_large_and_zooms(visit, street):
    tab = visit(street, q="day_01")
    thumbnail = tab.locator(".card img").bounding_box()
    press(tab, ".card")

    def zoom():
        return tab.locator("#stage img").bounding_box()["width"] / fitted["width"]

    fitted = tab.locator("#stage img").bounding_box()
    assert fitted["width"] > 2 * thumbnail["width"]
    press(tab, "#zoom-in")
    assert zoom() == pytest.approx(1.6, abs=0.01)
    press(tab, "#zoom-fit")
    x, y = on_screen(tab, 300, 240)
    if is_phone(tab):
        drag(tab, ((x, y), (x, y)), ((x + 40, y), (x + 120, y)))
    else:
        tab.mouse.dblclick(x, y)
    assert zoom() == pytest.approx(3, abs=0.05)
    assert on_screen(tab, 300, 240) == pytest.approx((x, y), abs=2)
    drag(tab, ((x, y), (x - 90, y + 30)))
    assert on_screen(tab, 300, 240) == pytest.approx((x - 90, y + 30), abs=2)
    tab.keyboard.press("0")
    assert zoom() == 1


def test_a_swipe_goes_to_the_next_picture(visit, sample_page):
    tab = visit(sample_page, image="train/1")
    drag(tab, ((300, 250), (100, 260)))
    expect(tab.locator("#name")).to_have_text("0002.jpg")


def test_a_tap_names_the_object_under_it(visit, street):
    tab = visit(street, image="train/1")
    for place, words in [
        ((92, 62), "car 24 × 24 · id 112"),
        ((420, 200), "bicycle 200 × 200 · id 200"),
        ((100, 440), f"{LONG} 640 × 80 · id 201"),
        ((560, 30), ""),
    ]:
        point_at(tab, *place)
        assert tab.text_content("#readout") == words
        assert tab.locator(".object[aria-pressed=true]").count() == bool(words)
        assert not words or is_in_sight(tab, ".object[aria-pressed=true]")


def test_a_mask_wins_over_a_smaller_box_around_it(visit, tmp_path):
    ring = {"counts": [0, 300, 600, 300], "size": [30, 40]}
    middle = {"counts": [300, 600, 300], "size": [30, 40]}
    records = [
        annotation(1, 1, bbox=[0, 0, 40, 30], segmentation=middle),
        annotation(2, 1, bbox=[0, 1, 40, 28], segmentation=ring, category_id=3),
    ]
    source = write_source(tmp_path / "source", coco([image(1)], records))
    cocoshard.preview(source, tmp_path / "page.html")
    tab = visit(tmp_path / "page.html", image="train/1")
    for x, name in ((320, "cat"), (60, "dog")):
        point_at(tab, x, 240)
        assert tab.text_content("#readout strong") == name


def test_no_label_covers_another(visit, street, sample_page):
    assert overlaps(visit(sample_page), ".card .labels") == []
    tab = visit(street, image="train/1")
    few = tab.locator("#stage .labels").count()
    assert overlaps(tab, "#stage .labels") == []
    point_at(tab, 152, 122)
    for key in "++++":
        tab.keyboard.press(key)
    press(tab, ".object[aria-pressed=true]")
    tab.mouse.move(0, 0)
    assert tab.locator("#stage .labels").count() > few
    assert overlaps(tab, "#stage .labels") == []


def test_problems_and_charts_are_one_tap_from_anywhere(visit, street):
    tab = visit(street)
    for view, first in (("problems", "#problems summary"), ("charts", "#splits table")):
        tab.evaluate("scrollTo(0, 1e6)")
        assert is_in_sight(tab, f"#tabs [data-view={view}]")
        press(tab, f"#tabs [data-view={view}]")
        assert is_in_sight(tab, first)


# Looking for one file


def test_the_search(visit, street):
    tab = visit(street)
    for query, names in [
        ("DAY_07.JPG ", ["day_07.jpg"]),
        ("C:\\photos\\test_2.jpg", ["test_2.jpg"]),
        ("test_", ["test_1.jpg", "test_2.jpg", "test_3.jpg"]),
        ("narrow column", ["day_01.jpg"]),
        ("dusk", []),
    ]:
        tab.fill("#search", query)
        assert names_in(tab) == names
    assert "No image has that name" in tab.text_content("#elsewhere")
    tab.fill("#search", "4")
    assert names_in(tab)[0] == "day_04.jpg"


def test_a_search_finds_its_image_or_says_why_not(visit, market):
    tab = visit(market, q="06.jpg", split="train")
    assert names_in(tab) == []
    press(tab, "#elsewhere p:has-text('The filters hide 1 picture') button")
    assert cards_in(tab) == [("06.jpg", "validation")]
    assert "2 images have the file_name 06.jpg, and this page has 1" in tab.inner_text("#elsewhere")
    both = followed(tab, market)
    for query, reason in [
        ("train/28.jpg", "missing-image.*28.jpg.*no such file"),
        ("Delhi", "No image has that name"),
    ]:
        tab.fill("#search", query)
        assert re.search(reason, tab.text_content("#elsewhere"))
        assert (names_in(tab), tab.locator("#elsewhere code").count()) == ([], 0)
    tab.fill("#search", "pune")
    assert len(names_in(tab)) == 6
    for path, split in (("/data/market/train/06.jpg", "train"), ("valid\\06.jpg", "validation")):
        assert cards_in(visit(both, q=path)) == [("06.jpg", split)]
    tab = visit(followed(visit(market, q="goa"), market))
    assert cards_in(tab) == [("14.jpg", "train"), ("14.jpg", "validation")]


def test_a_filter_gives_the_true_count_and_the_way_to_them_all(visit, market, street, tmp_path):
    tab = visit(market, split="validation", **{"class": "dog"})
    assert tab.text_content("#elsewhere strong") == "12 images with dog in validation"
    assert is_in_sight(tab, "#elsewhere code")
    tab = visit(followed(tab, market))
    assert cards_in(tab) == [(f"{n:02}.jpg", "validation") for n in range(1, 25, 2)]
    assert not tab.is_visible("#elsewhere")
    # A page that was asked for one source already needs only a higher limit.
    cocoshard.preview(
        street.with_suffix(""), tmp_path / "day.html", where="source_name=day", limit=2
    )
    tab = visit(tmp_path / "day.html", source="day")
    assert tab.text_content("#elsewhere code") == "--where source_name=day --limit 43"


def test_the_filters(visit, shared_sample, sample_page, street):
    truth = json.loads((shared_sample / "annotations/instances_val.json").read_text())
    stars = [record["image_id"] for record in truth["annotations"] if record["category_id"] == 9]
    tab = visit(sample_page)
    assert len(names_in(tab)) == 40
    assert not tab.is_visible("#source")
    tab.select_option("#split", "validation")
    assert names_in(tab) == [record["file_name"] for record in truth["images"]]
    tab.select_option("#class", "star")
    assert names_in(tab) == [f"{n:04d}.jpg" for n in sorted(set(stars))]
    assert set(tab.locator(".labels").all_text_contents()) - {"star (crowd)"} == {"star"}
    press(tab, "#tabs [data-view=charts]")
    assert f"validation {len(stars)} boxes" in tab.locator("figcaption").all_text_contents()
    visit(street).select_option("#source", "night")
    assert names_in(tab) == ["night_1.jpg"]
    press(tab, "#clear")
    press(tab, "#doubtful")
    assert names_in(tab) == ["day_07.jpg", "day_09.jpg", "day_12.jpg"]


# A problem in the list


def test_each_problem_names_its_picture_and_opens_it(visit, street):
    tab = visit(street, view="problems")
    assert (
        tab.text_content("#problem-count") == tab.text_content("#totals div:last-child dd") == "4"
    )
    for code, name, selected in [
        ("doubtful-box", "day_07.jpg", "car 50 × 50 · id 300"),
        ("unknown-category", "day_09.jpg", "unknown-99 10 × 12 · id 301"),
        ("undecodable-image", "day_12.jpg", ""),
    ]:
        link = f"details:has(summary:has-text('{code}')) button:has-text('{name}')"
        press(tab, link)
        assert (tab.text_content("#name"), tab.text_content("#readout")) == (name, selected)
        assert tab.text_content("#facts .warning strong") == code
        press(tab, "#close")
        expect(tab.locator(link)).to_be_focused()
    assert re.search("day_41.jpg.*has no picture", tab.text_content("details:has-text('missing')"))


def test_a_leak_is_shown_with_both_pictures(visit, market):
    pair = [("03.jpg", "train"), ("06.jpg", "validation")]
    tab = visit(market)
    assert cards_in(tab)[:2] == pair
    assert all(is_in_sight(tab, f".card:nth-child({n}) .origin") for n in (1, 2))
    press(tab, "#tabs [data-view=problems]")
    links = tab.locator("details:has-text('image-in-two-splits') .picture-link:has(img)")
    assert [tuple(text.split()) for text in links.all_inner_texts()] == pair
    assert "re-encoded copies in two splits were not looked for" in tab.text_content(".lead")


def test_each_step_through_the_problems_selects_its_object(visit, tmp_path):
    records = [annotation(1, 1), annotation(2, 2)]
    records += [annotation(n, n // 2, bbox=OUTSIDE, category_id=3) for n in (3, 4, 5)]
    cocoshard.preview(write_source(tmp_path / "s", coco(annotations=records)), tmp_path / "p.html")
    tab = visit(tmp_path / "p.html", **{"class": "cat"})
    assert tab.locator(".card .suspect:not(.dimmed)").count() == 3
    press(tab, "#tabs [data-view=problems]")
    press(tab, ".picture-link")
    for step, number in enumerate((3, 4, 5, 3)):
        assert tab.text_content("#position") == f"{step % 3 + 1} of 3 · train"
        assert tab.text_content(".object[aria-pressed=true]").endswith(f"id {number}")
        assert tab.locator("#stage .mark:not(.dimmed)").count() == 1
        assert tab.locator("#stage .suspect.lit:not(.dimmed)").count() == 1
        press(tab, "#next")


def test_a_yolo_problem_is_told_in_its_file_s_terms(visit, tmp_path):
    labels = "0 0.5 0.5 0.2 0.2\n\n1 0.912345 0.5 0.4 0.2\n"
    files = {"classes.txt": "cat\ndog\n", "images/a.jpg": picture(), "labels/a.txt": labels}
    cocoshard.preview(write_files(tmp_path / "yolo", files), tmp_path / "page.html")
    tab = visit(tmp_path / "page.html", view="problems")
    told = r"line 3 \('dog'\) has the box \[28.5, 12.0, 16.0, 6.0\].*labels/a.txt"
    assert re.search(told, tab.text_content("#problems li"))
    press(tab, ".picture-link")
    assert tab.text_content("#readout") == "dog 16 × 6"


def test_a_problem_without_room_for_its_picture_still_names_it(visit, tmp_path):
    records = [annotation(n, n, bbox=OUTSIDE) for n in range(1, 4)]
    source = write_source(
        tmp_path / "s", coco([image(n, f"a {n}.jpg") for n in (1, 2, 3)], records)
    )
    cocoshard.preview(source, tmp_path / "page.html", limit=1)
    tab = visit(tmp_path / "page.html", view="problems")
    assert tab.locator(".picture-link .link").all_text_contents() == ["a 1.jpg"]
    options = tab.locator(".ways code").all_text_contents()
    assert options == ["--where 'file_name=a 2.jpg'", "--where 'file_name=a 3.jpg'"]


# A crowded picture


def test_every_object_is_listed_and_can_be_shown_alone(visit, street):
    tab = visit(street, image="train/1")
    ids = [text.rpartition(" ")[2] for text in tab.locator(".object").all_text_contents()]
    assert sorted(map(int, ids)) == [*range(100, 160), 200, 201]
    assert len(lit_in(tab)) == 62
    press(tab, ".object:has-text('id 159')")
    assert np.allclose(lit_in(tab), [[290, 170, 24, 24]], atol=1)
    assert tab.locator("#stage .labels").all_text_contents() == ["car"]
    if not is_phone(tab):
        tab.hover(".object:has-text('id 200')")
        assert np.allclose(lit_in(tab), [[400, 100, 200, 200]], atol=1)


def test_the_viewer_has_the_layers_switches(visit, sample_page):
    tab = visit(sample_page, image="train/2")
    for layer in ("boxes", "masks", "keypoints", "labels"):
        shapes = tab.locator(f"#stage .{layer}:visible")
        assert shapes.count()
        press(tab, f"#viewer [data-layer={layer}]")
        assert not shapes.count()
    press(tab, "#close")
    tab.wait_for_url(lambda url: url.endswith("#hide=boxes+masks+keypoints+labels"))
    assert tab.locator("#pictures [aria-pressed=false]").count() == 4
    press(tab, "#pictures [data-layer=boxes]")
    assert tab.locator(".card .boxes:visible").count()


def test_the_viewer_shows_marks_on_their_objects(visit, shared_sample, sample_page):
    truth = json.loads((shared_sample / "annotations/instances_train.json").read_text())
    tab = visit(sample_page)
    press(tab, ".card")
    assert re.search("One blue star.*0001.jpg.*region", tab.text_content("#facts"))
    frame = tab.locator("#stage img").bounding_box()
    drawn = [
        [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
        for box in tab.locator("#stage .boxes").evaluate_all(RECTANGLES)
    ]
    boxes = [record["bbox"] for record in truth["annotations"] if record["image_id"] == 1]
    scale = frame["width"] / truth["images"][0]["width"]
    assert np.allclose(np.array(sorted(drawn)) / scale, sorted(boxes), atol=1)


# Comparing splits


def test_splits_are_side_by_side_and_every_class_is_named(visit, street):
    tab = visit(street, view="charts")
    assert rows_of(tab, "#splits")[1:] == [["train", "41", "104", "4"], ["test", "3", "3", "1"]]
    assert rows_of(tab, "#balance") == [
        ["Class", "train", "test"],
        ["car", "82", "3"],
        ["bicycle", "20", "0"],
        [LONG, "1", "0"],
        ["unknown-99", "1", "0"],
    ]
    is_whole = "(cell) => cell.scrollWidth <= cell.clientWidth && cell.clientHeight > 35"
    assert tab.locator(f"#balance th:has-text('{LONG}')").evaluate(is_whole)
    assert tab.locator("#empty-classes li").all_text_contents() == ["horse", "tram"]
    tab.select_option("#order", "rarest")
    assert [row[0] for row in rows_of(tab, "#balance")[-2:]] == ["bicycle", "car"]
    press(tab, f"#balance button:has-text('{LONG}')")
    assert names_in(tab) == ["day_01.jpg"]
    assert is_in_sight(tab, ".card")


def test_the_page_and_the_card_count_the_same_classes(visit, street):
    card = (street.with_suffix("") / "README.md").read_text()
    tab = visit(street, view="charts")
    assert tab.text_content("#totals div:has-text('classes') dd") == "4"
    assert "in 4 classes" in card
    assert (
        tab.text_content("#empty-classes h3") == "The label map also has 2 classes with no object"
    )
    assert "The label map also has 2 classes with no object" in card


# Back, reload, and filtering while scrolled


def test_back_and_reload_keep_controls_and_pictures_together(visit, street):
    tab = visit(street)

    def seen():
        controls = [tab.input_value(f"#{id}") for id in ("search", "split", "class", "source")]
        return controls, names_in(tab), tab.is_visible("#viewer") and tab.text_content("#name")

    steps = [seen()]
    for act in (
        lambda: tab.select_option("#source", "day"),
        lambda: tab.select_option("#class", "bicycle"),
        lambda: tab.locator("#search").press_sequentially("y_2"),
        lambda: (press(tab, ".card"), press(tab, "#next")),
    ):
        act()
        steps.append(seen())
    odd = [f"day_{n}.jpg" for n in (21, 23, 25, 27, 29)]
    assert steps[-1] == (["y_2", "", "bicycle", "day"], odd, "day_23.jpg")
    assert state_of(tab) == {"q": "y_2", "class": "bicycle", "source": "day", "image": "train/23"}
    tab.reload()
    assert seen() == steps[-1]
    for step in reversed(steps[:-1]):
        tab.go_back()
        assert seen() == step
    tab.go_forward()
    assert seen() == steps[1]


def test_a_filter_lands_on_its_first_match_and_back_where_one_was(visit, street):
    tab = visit(street)
    bottom = tab.evaluate("scrollTo(0, 1e6), scrollY")
    assert not is_in_sight(tab, ".card")
    tab.select_option("#class", "car")
    assert len(names_in(tab)) > 20
    assert is_in_sight(tab, ".card")
    tab.go_back()
    expect(tab.locator(".card").last).to_be_in_viewport()
    assert tab.evaluate("scrollY") == pytest.approx(bottom, abs=2)


def test_a_url_that_names_nothing_shows_everything(visit, street):
    wrong = dict.fromkeys(["view", "split", "class", "source", "hide", "image"], "__proto__")
    tab = visit(street, **wrong, object="length")
    assert (len(names_in(tab)), tab.is_visible("#viewer")) == (44, False)


# The keyboard


def test_skip_links_come_first(visit, street):
    tab = visit(street)
    for _ in range(3):
        tab.keyboard.press("Tab")
    assert tab.text_content(":focus") == "Skip to the charts"
    assert is_in_sight(tab, ":focus")
    tab.keyboard.press("Enter")
    expect(tab.locator("#charts")).to_be_focused()
    tab.keyboard.press("Tab")
    assert tab.locator("#charts :focus").count() == 1


@pytest.mark.parametrize("way", ["Escape", "Back"])
def test_focus_follows_the_viewer(way, visit, sample_page):
    tab = visit(sample_page)
    for key in ("Tab", "Enter", *["Tab"] * 5, "Enter"):
        tab.keyboard.press(key)
    assert tab.text_content("#name:focus") == "0001.jpg"
    tab.keyboard.press("ArrowLeft")
    tab.go_back() if way == "Back" else tab.keyboard.press("Escape")
    tab.wait_for_url(sample_page.as_uri() + "#" * (way == "Escape"))
    assert not tab.is_visible("#viewer")
    assert tab.text_content(":focus .name") == "0040.jpg"
    assert is_in_sight(tab, ":focus")


def test_focus_that_moves_while_the_page_loads_leaves_the_console_quiet(browser, sample_page):
    said = []
    with browser.new_page() as tab:
        tab.on("console", lambda message: said.append(message.text))
        tab.add_init_script(
            "new MutationObserver(() => document.querySelector('#skips a')?.focus())"
            ".observe(document, { childList: true, subtree: true })"
        )
        tab.goto(sample_page.as_uri())
        tab.evaluate("new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)))")
        assert tab.locator("#skips a:focus").count() == 1
    assert said == []


def test_keys_move_a_zoomed_picture_and_scroll_to_its_cells(visit, street):
    tab = visit(street, image="train/1")
    assert not is_in_sight(tab, "#facts dd")
    for key, place in (("End", "#facts dd"), ("Home", "#facts h3")):
        tab.keyboard.press(key)
        assert is_in_sight(tab, place)
    tab.keyboard.press("ArrowDown")
    assert tab.locator("#facts").evaluate("(facts) => facts.scrollTop") > 0
    for key in "+++":
        tab.keyboard.press(key)
    before = np.array(on_screen(tab, 0, 0))
    for key in ("ArrowRight", "ArrowUp"):
        tab.keyboard.press(key)
    assert np.sign(on_screen(tab, 0, 0) - before).tolist() == [-1, 1]
    assert tab.text_content("#name") == "day_01.jpg"


# Since an earlier version


def lefts_in(tab, frames):
    """For each frame: its name, and the x of each box that is not faded, in its 40 pixels."""
    found = []
    for frame in tab.locator(frames).all():
        whole = frame.locator("img").bounding_box()
        boxes = frame.locator(".mark:not(.same) .boxes").evaluate_all(RECTANGLES)
        lefts = [round((box["x"] - whole["x"]) * 40 / whole["width"]) for box in boxes]
        found.append((frame.locator(".side").inner_text(), lefts))
    return found


def test_a_week_s_work_has_the_earlier_boxes_beside_the_new(visit, week):
    tab = visit(week)
    totals = [text.split() for text in tab.locator("#totals div").all_inner_texts()]
    assert dict(totals) == {"added": "3", "changed": "1", "removed": "1", "problems": "0"}
    added = [(f"IMG_00{n}.png", "train · w2") for n in (21, 22, 23)]
    assert cards_in(tab) == [("IMG_0001.png", "train · w1"), *added]
    moved = [("Before", [10]), ("Now", [30])]
    assert (lefts_in(tab, ".card.changed .frame"), overlaps(tab, ".frame")) == (moved, [])
    press(tab, ".card")
    assert (lefts_in(tab, ".pane"), overlaps(tab, ".pane")) == (moved, [])
    assert tab.locator(".pane .labels.same").all_text_contents() == ["lynx", "lynx"]
    assert "1 object added (dog)" in tab.text_content("#facts")
    press(tab, "#zoom-in")
    assert lefts_in(tab, ".pane") == moved
    assert len({box["width"] for box in tab.locator(".pane img").evaluate_all(RECTANGLES)}) == 1
    press(tab, "#next")
    assert tab.locator(".pane").count() == 1
    press(tab, "#close")
    tab.select_option("#change", "added")
    assert cards_in(tab) == added


def test_a_week_that_is_too_long_or_empty(visit, week, tmp_path):
    cocoshard.preview(week.with_suffix(""), page := tmp_path / "page.html", since=1, limit=2)
    tab = visit(followed(visit(page, source="w2"), week))
    assert names_in(tab) == ["IMG_0021.png", "IMG_0022.png", "IMG_0023.png"]
    cocoshard.preview(week.with_suffix(""), page, since=2)
    for view in ("problems", "charts", ""):
        assert not re.search("NaN|undefined|null|false", visit(page, view=view).inner_text("body"))
    assert tab.inner_text("#elsewhere") == "No image was added or changed since version 2"


# Whatever the data holds


def test_hostile_text_stays_text(visit, tmp_path):
    name, tag = "<!--<script>$data.jpg", "<img src=x onerror=alert(1)>"
    caption = {"id": 1, "image_id": tag, "caption": tag + "\u2028\ud800"}
    images = [image(tag, name, **{HOSTILE: tag}), image("2")]
    data = coco(images, [annotation(tag, tag, bbox=OUTSIDE), annotation("2", "2"), caption])
    data["categories"][0]["name"] = HOSTILE
    cocoshard.preview(write_source(tmp_path / "<b>", data), page := tmp_path / "page.html", limit=1)
    tab = visit(page, view="charts")
    press(tab, "#balance button")
    press(tab, ".card")
    assert state_of(tab) == {"class": HOSTILE, "image": f"train/{tag}"}
    tab.reload()
    for place in (".card .labels", "#class option:checked", ".object span", "dt:nth-of-type(4)"):
        assert tab.text_content(place) == HOSTILE
    assert (tab.text_content("h1"), names_in(tab)) == ("<b>", [name])
    assert tab.text_content("#facts").count(tag) == 5
    assert (tab.locator("b").count(), tab.locator("script").count()) == (0, 2)
    visit(page, q=HOSTILE)
    options = ["--where", f"category={HOSTILE}", "--limit", "2"]
    assert shlex.split(tab.text_content("#elsewhere code")) == options
    assert (tab.input_value("#search"), tab.locator("b").count()) == (HOSTILE, 0)


def test_doubtful_pictures_come_first_whatever_their_numbers(visit, tmp_path):
    rng, wild = random.Random(0), [0, 5, -7.5, 1e308, -1e308, float("nan"), float("inf")]
    records = [annotation(0, 1), annotation(1, 2, bbox=OUTSIDE)]
    for n in range(2, 60):
        box, polygon, points = (rng.choices(wild, k=k) for k in (4, rng.randrange(9), 7))
        records.append(annotation(n, 3, bbox=box, segmentation=[polygon], keypoints=points))
    files = {"images/4.jpg": picture()[:-30], "images/5.jpg": b"not a picture"}
    source = write_source(tmp_path / "source", coco(list(map(image, range(1, 6))), records), files)
    cocoshard.preview(source, tmp_path / "page.html")
    tab = visit(tmp_path / "page.html", image="train/3")
    assert names_in(tab) == ["2.jpg", "3.jpg", "1.jpg"]
    assert "4.jpg' is cut off" in tab.text_content("#problems")
    assert "goes past the edge" in tab.text_content(".card .warning")
    assert "5.jpg' is not an image" in tab.text_content("#problems")
    point_at(tab, 320, 240)
    tab.locator(".object").evaluate_all("(buttons) => buttons.forEach((button) => button.click())")
    assert tab.locator(".object[aria-pressed=true]").count() == 1


def test_a_source_with_no_objects(visit, tmp_path):
    cocoshard.preview(write_source(tmp_path / "s", coco(annotations=[])), tmp_path / "page.html")
    for state in ({}, {"view": "problems"}, {"view": "charts"}, {"image": "train/1"}):
        tab = visit(tmp_path / "page.html", **state)
        assert names_in(tab) == ["1.jpg", "2.jpg"]
        assert not re.search("NaN|undefined|null|false", tab.inner_text("body"))
