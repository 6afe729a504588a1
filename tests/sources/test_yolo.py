"""YOLO in."""

import math
import random

import pytest

import cocoshard
from support.labels import ROW, box_xml, build_files, build_labelled, near, pictures, voc_xml
from support.sources import picture, write_files

NAMES = "names: [cat, dog]\n"
BOX = [10, 3, 20, 12]


def ultralytics(yaml, layout="{kind}/{split}"):
    files = {"data.yaml": yaml}
    for n, (split, stem) in enumerate((("train", "a"), ("val", "b"))):
        files[f"{layout.format(kind='images', split=split)}/{stem}.jpg"] = picture(n)
        files[f"{layout.format(kind='labels', split=split)}/{stem}.txt"] = ROW
    return files


def one_file(tmp_path, text, yaml=NAMES, **others):
    files = {"data.yaml": yaml, "labels/a.txt": text, **pictures("images/a.jpg")}
    for n, (stem, rows) in enumerate(others.items(), 1):
        files |= {f"labels/{stem}.txt": rows, f"images/{stem}.jpg": picture(n)}
    return build_files(tmp_path, files)


@pytest.mark.parametrize(
    ("splits", "layout"),
    [
        ("train: images/train\nval: images/val\ntest:\n", "{kind}/{split}"),
        ("train: [images/train]\nval:\n- ./images/val/\ntest: null\n", "{kind}/{split}"),
        ("train: ../train/images\nval: ../val/images\ntest: ../test/images\n", "{split}/{kind}"),
        ("train: /Users/me/x/train/images\nval: /Users/me/x/val/images\n", "{split}/{kind}"),
        ("train: C:\\data\\Images\\Train\nval: C:\\data\\images\\val\n", "{kind}/{split}"),
        ("path: ../datasets/source\ntrain: images/train\nval: images/val\n", "{kind}/{split}"),
        ("train: images/train\rval: images/val\r", "{kind}/{split}"),
        (
            "train: images/train\nval: images/val\nroot: images\nmore: labels/val\n",
            "{kind}/{split}",
        ),
        ("train: source/images/train\nval: source/images/val\n", "{kind}/{split}"),
        ("path: /content\ntrain: images/train\nval: images/val\n", "set/{kind}/{split}"),
    ],
)
def test_a_yamls_paths_are_found_by_their_tails(tmp_path, splits, layout):
    built = build_files(tmp_path, ultralytics(splits + NAMES, layout))
    assert built.splits == {"train": ["a.jpg"], "validation": ["b.jpg"]}
    assert (built.problems, built.result.notes) == ([], ())


def test_the_key_and_not_the_folder_names_the_split(tmp_path):
    files = ultralytics("train: images/val\nTest: images/train\n" + NAMES)
    files["my set.yml"] = files.pop("data.yaml")
    files["runs/args.yaml"] = "task: detect\nepochs: 3\nval: true\ndata: data.yaml\n"
    files["model.yaml"] = "nc: 80\nbackbone: []\n"
    built = build_files(tmp_path, files).gives_back("runs/args.yaml", "model.yaml")
    assert built.splits == {"train": ["b.jpg"], "test": ["a.jpg"]}


def test_a_renamed_folder_is_found_by_its_split(tmp_path):
    built = build_files(tmp_path, ultralytics("train: images/train\nval: images/valid\n" + NAMES))
    assert built.splits == {"train": ["a.jpg"], "validation": ["b.jpg"]}
    assert "val: 'images/valid'" in built.result.notes[0]


def test_a_path_never_leads_outside_or_to_another_split(tmp_path):
    write_files(tmp_path, {**pictures("val/images/x.jpg"), "val/labels/x.txt": ROW})
    yaml = f"train: ../train/images\nval: [../val/images, {tmp_path}/val/images]\n{NAMES}"
    files = {"data.yaml": yaml, **pictures("train/images/a.jpg"), "train/labels/a.txt": ROW}
    built = build_files(tmp_path, files)
    assert built.splits == {"train": ["a.jpg"]}
    assert "no images are at val: '../val/images'" in built.result.notes[0]


@pytest.mark.parametrize("names", ["[no, 007, 1.50, null]", "{3: null, 0: no, 1: 007, 2: 1.50}"])
def test_names_are_text_and_unused_ones_keep_their_numbers(tmp_path, names):
    built = one_file(tmp_path, "2" + ROW[1:], f"names: {names}\n")
    assert built.names == ["no", "007", "1.50", "null"]
    assert built.objects["category"] == built.objects["category_id"] == [2]


def test_yaml_runs_no_code(tmp_path):
    mark = tmp_path / "ran"
    yaml = f"{NAMES}download: touch {mark}\nx: !!python/object/apply:os.mkdir ['{mark}']\n"
    assert one_file(tmp_path, ROW, yaml).labels() == ["cat"]
    assert not mark.exists()


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("names: [cat\n", "data.yaml is not valid YAML .*line 2"),
        ("names: " + "[" * 2000, "not valid YAML"),
        ("names: {cat: 0}\n", "its entry 'cat' is not"),
        ("names: {999999999: cat}\n", "its entry '999999999' is not"),
        (NAMES + "kpt_shape: [17]\n", "kpt_shape"),
    ],
)
def test_a_broken_yaml_is_an_error(tmp_path, yaml, message):
    with pytest.raises(cocoshard.CocoshardError, match=message):
        one_file(tmp_path, ROW, yaml)


def test_two_datasets_are_an_error_and_a_yaml_chooses(tmp_path):
    files = ultralytics("train: images/train\nval: images/val\n" + NAMES)
    files["other.yaml"] = "train: images\nnames: [cow]\n"
    with pytest.raises(cocoshard.CocoshardError, match=r"--annotations data\.yaml"):
        build_files(tmp_path, files)
    built = build_labelled(tmp_path / "source/other.yaml", tmp_path / "out")
    assert (built.names, built.result.rows) == (["cow"], {"train": 2})


CVAT = {
    "obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n",
    "obj.names": "cat\ndog\n",
    "train.txt": "data/obj_train_data/a.jpg\n",
    "obj_train_data/a.txt": "1" + ROW[1:],
}
CVAT_YAML = {
    "data.yaml": "Train: Train.txt\nValidation: Validation.txt\nNight: Night.txt\n" + NAMES,
    **{f"{s}.txt": f"data/images/{s}/a.jpg\n" for s in ("Train", "Validation", "Night")},
    **{f"labels/{s}/a.txt": f"{n % 2}{ROW[1:]}" for n, s in enumerate(("Train", "Validation"))},
    **pictures(*(f"images/{s}/a.jpg" for s in ("Train", "Validation", "Night"))),
    "labels/Night/a.txt": "",
}


def test_cvats_two_exports(tmp_path):
    built = build_files(tmp_path / "1", CVAT | pictures("obj_train_data/a.jpg")).gives_back()
    assert (built.splits, built.labels(), built.problems) == ({"train": ["a.jpg"]}, ["dog"], [])
    built = build_files(tmp_path / "2", CVAT_YAML).gives_back()
    labels = {split: built.labels(split) for split in built.result.rows}
    assert labels == {"train": ["cat"], "validation": ["dog"], "Night": []}
    assert len(set(built.column("image_id"))) == 3


def test_labels_without_images_are_an_error_that_shows_the_option(tmp_path):
    with pytest.raises(cocoshard.CocoshardError, match=r"obj_train_data/a\.txt.*--images"):
        build_files(tmp_path, CVAT)
    frames = write_files(tmp_path / "frames", pictures("a.jpg"))
    built = build_files(tmp_path, CVAT, images=frames)
    assert (built.labels(), built.problems) == (["dog"], [])


def test_darknets_repeated_and_missing_lines_are_reported(tmp_path):
    files = {
        "cfg/obj.data": "train=data/train.txt\nvalid = data/test.txt\nnames=data/obj.names\n",
        "data/obj.names": "cat\n",
        "data/coco.names": "person\n",
        "data/train.txt": "/home/me/darknet/data/obj/a.jpg\r\ndata/obj/gone.jpg\r\n",
        "data/test.txt": "data\\obj\\a.jpg\ndata/obj/b.jpg\n",
        **pictures("data/obj/a.jpg", "data/obj/b.jpg", "data/obj/c.jpg"),
        **{f"data/obj/{stem}.txt": ROW for stem in "abc"},
    }
    built = build_files(tmp_path, files).gives_back("data/obj/c.jpg")
    assert (built.splits, built.names) == ({"train": ["a.jpg"], "validation": ["b.jpg"]}, ["cat"])
    assert built.codes == [
        ("image-in-two-splits", "cfg/obj.data"),
        ("missing-image", "data/train.txt"),
        ("unlisted-image", "data/obj/c.txt"),
    ]


def test_lists_with_no_config_name_the_splits(tmp_path):
    files = {**pictures("a.jpg", "b.jpg"), "a.txt": ROW, "b.txt": ROW, "classes.txt": "cat"}
    built = build_files(tmp_path, files | {"train.txt": "./b.jpg", "valid.txt": "a.jpg"})
    assert built.gives_back().splits == {"train": ["b.jpg"], "validation": ["a.jpg"]}


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": ROW, "classes.txt": "\ufeffcat\r\n2 dogs\r\n\r\n", **pictures("a.jpg")},
        {
            "labels/a.txt": ROW,
            "classes.txt": "cat\n2 dogs",
            **pictures("images/a.jpg"),
            "notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {"year": 2024}},
        },
        {"a.txt": ROW, "classes.txt": "x", "d.yaml": "names: [cat, 2 dogs]", **pictures("a.jpg")},
    ],
    ids=["labelImg", "Label Studio", "a YAML wins"],
)
def test_names_files(tmp_path, files):
    prose = {"README.txt": ROW, "notes.txt": "Taken in May\n", "2024 plan.txt": "More cats\n"}
    built = build_files(tmp_path, files | prose).gives_back(*prose)
    assert (built.names, built.labels(), built.problems) == (["cat", "2 dogs"], ["cat"], [])


def test_names_files_that_disagree_are_an_error(tmp_path):
    files = {"train/a.txt": ROW, "val/b.txt": ROW, **pictures("train/a.jpg", "val/b.jpg")}
    files |= {"train/classes.txt": "cat\ndog\n", "val/classes.txt": "dog\n"}
    with pytest.raises(cocoshard.CocoshardError, match="Class 0 is both 'cat' and 'dog'"):
        build_files(tmp_path, files)


def test_a_class_keeps_its_number_with_no_name_or_a_repeated_one(tmp_path):
    built = one_file(tmp_path / "1", f"{ROW}4{ROW[1:]}", "names: [crane, crane, dog]")
    assert built.names == ["crane", "crane-1", "dog", "unknown-3", "unknown-4"]
    assert built.objects["category"] == [0, 4]
    assert built.codes == [("unknown-category", "labels/a.txt")]
    assert built.problems[0][2].startswith("line 2 has the class 4")
    built = build_files(tmp_path / "2", {"a.txt": "1" + ROW[1:], **pictures("a.jpg")})
    assert (built.labels(), built.objects["category"]) == (["unknown-1"], [1])


def test_a_rebuild_follows_the_sources_class_numbers(tmp_path):
    files = {"a.txt": "1" + ROW[1:], **pictures("a.jpg")}
    build_files(tmp_path, files)
    built = build_files(tmp_path, {"classes.txt": "cat\ndog\n"})
    assert (built.names, built.objects["category"]) == (["cat", "dog"], [1])


def test_pairing_rules_are_tried_in_order(tmp_path):
    first, second = ROW, "1" + ROW[1:]
    files = {
        "classes.txt": "cat\ndog",
        **pictures("images/x/images/a.v1.jpg", "images/x/images/b.jpg", "v/JPEGImages/c.png"),
        "images/x/labels/a.v1.txt": first,
        "images/x/images/a.v1.txt": second,
        "images/x/images/b.txt": second,
        "v/labels/c.txt": first,
        "photos/d.JPG": picture(5),
        "boxes/d.txt": second,
        "boxes/e.txt": first,
    }
    built = build_files(tmp_path, files).gives_back()
    found = {name: objects["category"] for name, objects in built.by_name.items()}
    assert found == {"a.v1.jpg": [0], "b.jpg": [1], "c.png": [0], "d.JPG": [1]}
    assert built.codes == [
        ("conflicting-annotation", "images/x/images/a.v1.txt"),
        ("missing-image", "boxes/e.txt"),
    ]


@pytest.mark.parametrize("other", ["images/train", "masks/val", "images/valB"])
def test_a_label_never_takes_the_namesake_of_its_lost_image(tmp_path, other):
    files = pictures("images/val/a.jpg", f"{other}/1.jpg", f"{other}/2.jpg")
    files |= {"labels/val/a.txt": ROW, "labels/val/1.txt": ROW, "classes.txt": "cat"}
    files[f"{other.replace('images', 'labels')}/2.txt"] = ROW
    built = build_files(tmp_path, files)
    assert built.by_name["1.jpg"]["bbox"] == []
    assert built.codes == [("missing-image", "labels/val/1.txt")]


def test_a_label_that_fits_two_images_gives_neither_a_row(tmp_path):
    files = pictures("north/1.jpg", "south/1.jpg", "north/2.jpg")
    built = build_files(tmp_path, files | {"labels/1.txt": ROW, "labels/2.txt": ROW})
    assert list(built.by_name) == ["2.jpg"]
    assert ("ambiguous-image", "labels/1.txt") in built.codes


def test_backgrounds_are_rows_and_stray_images_are_not(tmp_path):
    files = pictures("images/a.jpg", "images/b.jpg", "images/new/c.jpg", "docs/images/results.png")
    files |= {"labels/a.txt": ROW, "labels/b.txt": "", "classes.txt": "cat"}
    built = build_files(tmp_path, files).gives_back("docs/images/results.png")
    boxes = {name: objects["bbox"] for name, objects in built.by_name.items()}
    assert boxes == {"a.jpg": near([BOX]), "b.jpg": [], "c.jpg": []}
    assert built.problems == []
    assert "results.png" in built.result.notes[0]


def test_choosing_some_labels_makes_no_backgrounds_of_the_rest(tmp_path):
    files = ultralytics("train: images/train\nval: images/val\n" + NAMES)
    built = build_files(tmp_path, files, annotations="test=labels/val")
    assert (built.splits, built.labels()) == ({"test": ["b.jpg"]}, ["cat"])


def test_a_label_that_cannot_be_opened_is_reported(tmp_path):
    files = pictures("images/a.jpg", "images/b.jpg") | {"labels/a.txt": ROW, "classes.txt": "cat"}
    (write_files(tmp_path / "source", files) / "labels/b.txt").symlink_to("gone")
    built = build_files(tmp_path, {})
    assert list(built.by_name) == ["a.jpg"]
    assert built.codes == [
        ("unlabelled-image", "images/b.jpg"),
        ("unreadable-path", "labels/b.txt"),
    ]


def test_boxes_are_unrounded_and_unclipped(tmp_path):
    built = one_file(tmp_path, "1 0.123456 0.5 0.1 0.0333\n0 0.95 0.5 0.3 1\n")
    assert built.objects["bbox"] == near([[2.93824, 14.5005, 4, 0.999], [32, 0, 12, 30]])
    assert built.objects["area"] == near([3.996, 360])
    assert built.codes == [("doubtful-box", "labels/a.txt")]


@pytest.mark.parametrize(
    ("ends", "scores", "tracks"),
    [
        (["0.9", "1"], [0.9, 1], None),
        (["1", "7"], None, [1, 7]),
        (["0.9 1", "0.25 12"], [0.9, 0.25], [1, 12]),
        (["0.9 1", "0.25 1"], [0.9, 0.25], [1, 1]),
    ],
)
def test_a_predictions_extras_are_kept(tmp_path, ends, scores, tracks):
    objects = one_file(tmp_path, "".join(f"{ROW[:-1]} {end}\n" for end in ends)).objects
    assert objects["bbox"] == near([BOX, BOX])
    assert (objects.get("score"), objects.get("track_id")) == (scores, tracks)
    assert "segmentation" not in objects


def test_seven_numbers_are_a_triangle_unless_all_rows_are_tracked(tmp_path):
    at_edge, inside = "0 0 0 0.5 0 0.25 1\n", "0 0 0 0.5 0 0.25 0.5\n"
    found = one_file(tmp_path, at_edge + inside, b=at_edge).by_name
    assert found["a.jpg"]["segmentation"] == [[[0, 0, 20, 0, 10, 30]], [[0, 0, 20, 0, 10, 15]]]
    assert found["b.jpg"]["segmentation"] == [[[0, 0, 20, 0, 10, 30]]]


def test_polygons_among_boxes_and_rotated_boxes(tmp_path):
    text = f"{ROW}1 .25 .1 .75 .1 .5 .5 0.8\n1 0.5 -0.1 1.1 0.5 0.5 0.9 0.1 0.5\n"
    objects = one_file(tmp_path, text).objects
    polygons = [[10, 3, 30, 3, 20, 15], [20, -3, 44, 15, 20, 27, 4, 15]]
    assert objects["segmentation"] == [[], near(polygons[:1]), near(polygons[1:])]
    assert objects["bbox"] == near([BOX, BOX, [4, -3, 40, 30]])
    assert (objects["area"], objects["score"]) == (near([240, 120, 600]), [None, 0.8, None])


@pytest.mark.parametrize(
    ("shape", "points", "expected"),
    [
        ("kpt_shape: [2, 3]", ".25 .5 1 .5 .1 0", [10, 15, 1, 20, 3, 0]),
        ("kpt_shape: [2, 3]", ".25 .5 .75 .5 .1 .5 0.9", [10, 15, 0.75, 20, 3, 0.5]),
        ("kpt_shape: [4, 2]", ".25 .5 0 0 -1 -1 0 .1", [10, 15, 2, *[0] * 6, 0, 3, 2]),
        ("", ".25 .5 2 0 0 0", [10, 15, 2, 0, 0, 0]),
        ("", ".25 .5 1 0 0 0", [10, 15, 1, 0, 0, 0]),
    ],
)
def test_pose(tmp_path, shape, points, expected):
    objects = one_file(tmp_path, f"{ROW[:-1]} {points}\n", NAMES + shape).objects
    assert (objects["bbox"], objects["keypoints"]) == (near([BOX]), near([expected]))
    assert objects["num_keypoints"] == [sum(v > 0 for v in expected[2::3])]
    assert "segmentation" not in objects


def test_a_polygon_along_the_edge_is_not_taken_for_keypoints(tmp_path):
    built = one_file(tmp_path, "0 .1 .1 .5 .1 .9 .2 1 .5 .5 1\n", b="0 .1 .1 .5 .1 .5 .5\n")
    assert built.by_name["a.jpg"]["bbox"] == near([[4, 3, 36, 27]])
    assert "keypoints" not in built.objects


def test_a_pose_row_of_another_length_is_reported(tmp_path):
    built = one_file(tmp_path, f"{ROW[:-1]} .1 .1 2\n{ROW}", NAMES + "kpt_shape: [3, 3]")
    assert built.objects["bbox"] == near([BOX])
    assert "line 1 is left out: it has 8 numbers" in built.problems[0][2]


@pytest.mark.parametrize(
    ("orientation", "exif", "size"),
    [(6, "auto", (30, 40)), (3, "auto", (40, 30)), (6, "stored", (40, 30))],
)
def test_shares_are_of_the_displayed_image(tmp_path, orientation, exif, size):
    # Padded, so that only its start is read for the size.
    files = {"a.jpg": picture(orientation=orientation) + bytes(100_000), "a.txt": ROW}
    built = build_files(tmp_path, files | {"classes.txt": "cat"}, exif=exif).gives_back(exif=exif)
    (row,), (width, height) = built.rows, size
    assert (row["width"], row["height"], built.problems) == (width, height, [])
    assert built.objects["bbox"] == near([[width / 4, height / 10, width / 2, height * 0.4]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_untidy_rows_are_read_and_bad_ones_reported(tmp_path, encoding):
    lines = ["0.0\t5e-01 0.3  0.5 0.4 ", "", ROW[:-1], "0 20 9 20 12", "cat .5 .3 .5 .4"]
    lines += ["0 .5 .5", "-1 .5 .3 .5 .4", "0.5 .5 .3 .5 .4", "0 nan .3 .5 .4", "0 0,5 0,3 0,5 0,4"]
    lines += ["1e9 .5 .3 .5 .4", "0 10 3 30 3 20 15", "1 1e-05 .5 1e-05 .5"]
    built = one_file(tmp_path, "\r\n".join(lines).encode(encoding)).gives_back()
    assert built.objects["bbox"] == near([BOX, BOX, [0.0002, 7.5, 0.0004, 15]])
    assert set(built.codes) == {("unreadable-annotation", "labels/a.txt")}
    told = {int(message.split()[1]): message for *_, message in built.problems}
    assert sorted(told) == list(range(4, 13))
    assert "pixels" in told[4] and "pixels" in told[12] and "too few" in told[6]
    assert not cocoshard.verify(built.folder, against=built.source, strict=True)


def test_a_name_may_be_escaped_as_json_writes_it(tmp_path):
    built = one_file(tmp_path, "0 0.5 0.5 0.2 0.2\n", '{"names": ["\\ud83d\\udc08"]}\n')
    assert built.labels() == ["\N{CAT}"]


def line(*numbers):
    return " ".join(f"{number:g}" for number in numbers) + "\n"


def several(tmp_path, *texts, yaml=NAMES):
    """Each text is the label file of one image: `a.jpg`, `b.jpg` and so on."""
    others = dict(zip("bcdefgh", texts[1:], strict=False))
    return one_file(tmp_path, texts[0], yaml, **others)


def face(x, y, size=0.2, marks=()):
    """A row with five landmarks, each followed by `marks`, and those in pixels."""
    steps = ((-0.3, -0.2), (0.3, -0.25), (0, 0.05), (-0.2, 0.3), (0.25, 0.3))
    points = [(x + size * across, y + size * down) for across, down in steps]
    numbers = [n for point in points for n in (*point, *marks)]
    pixels = [n for a, b in points for n in (a * 40, b * 30, *(marks or [2]))]
    return [0, x, y, size, size, *numbers], pixels


@pytest.mark.parametrize("marks", [(), (0.875,)], ids=["pairs", "confidences"])
@pytest.mark.parametrize(("end", "field"), [((), None), ((0.75,), "score")])
def test_a_box_and_points_are_a_pose_with_no_yaml_to_say_so(tmp_path, marks, end, field):
    places = {"a.jpg": (0.7, 0.25), "b.jpg": (0.25, 0.6)}
    faces = {name: face(*place, marks=marks) for name, place in places.items()}
    built = several(tmp_path, *(line(*row, *end) for row, _ in faces.values())).gives_back()
    for name, (x, y) in places.items():
        objects = built.by_name[name]
        assert objects["bbox"] == near([[x * 40 - 4, y * 30 - 3, 8, 6]])
        assert objects["keypoints"] == near([faces[name][1]])
        assert objects.get("score") == (field and [0.75])
    assert built.problems == [] and "kpt_shape" in built.result.notes[0]


def test_landmarks_of_minus_one_are_not_labelled(tmp_path):
    built = several(tmp_path, line(*face(0.7, 0.25)[0]), line(0, 0.5, 0.3, 0.5, 0.4, *[-1] * 10))
    objects = built.by_name["b.jpg"]
    assert (objects["bbox"], objects["keypoints"]) == (near([BOX]), [[0] * 15])


def test_points_that_fit_as_pairs_and_as_triples_stop_for_kpt_shape(tmp_path):
    points = [0.25, 0.75, 0.75, 0.75, 0.25, 0.25]
    row, pixels = [0, 0.5, 0.5, 0.8, 0.7, *points], [10, 22.5, 2, 30, 22.5, 2, 10, 7.5, 2]
    with pytest.raises(cocoshard.CocoshardError, match=r"a\.txt, line 1 .*kpt_shape: \[3, 2\]"):
        several(tmp_path, line(*row), line(*row))
    built = several(tmp_path, line(*row), line(*row), yaml=NAMES + "kpt_shape: [3, 2]")
    assert built.objects["keypoints"] == near([pixels])


@pytest.mark.parametrize("corners", [3, 4, 5, 6, 7, 8, 12])
def test_polygons_are_never_taken_for_anything_else(tmp_path, corners):
    """Sources of one to three polygons, of any size, place and direction."""
    rng = random.Random(corners)

    def polygon():
        x, y, turn = rng.uniform(0.3, 0.7), rng.uniform(0.3, 0.7), rng.uniform(0, math.tau)
        size, way = rng.uniform(0.02, 0.3), rng.choice((-1, 1))
        angles = (turn + way * math.tau * n / corners for n in range(corners))
        points = ((a, size * rng.uniform(0.7, 1)) for a in angles)
        return [round(n, 6) for a, r in points for n in (x + r * math.cos(a), y + r * math.sin(a))]

    for case in range(6):
        polygons = [polygon() for _ in range(case // 2 + 1)]
        built = one_file(tmp_path / str(case), "".join(line(0, *own) for own in polygons))
        pixels = [[n * (40, 30)[at % 2] for at, n in enumerate(own)] for own in polygons]
        assert built.objects["segmentation"] == [near([own]) for own in pixels]


@pytest.mark.parametrize(
    "angles", [("90", "90"), ("30", "45"), ("-12", "7"), ("1.57", "0.3"), ("-0.6 0.9", "0.4 0.8")]
)
def test_an_angle_after_the_box_stops(tmp_path, angles):
    text = "".join(f"{ROW[:-1]} {angle}\n" for angle in angles)
    with pytest.raises(cocoshard.CocoshardError, match=r"a\.txt, line 1 .*angle.*four corners"):
        one_file(tmp_path, text)


@pytest.mark.parametrize(
    ("field", "values"),
    [("track_id", [1, 2]), ("track_id", [0, 1]), ("track_id", [-1, 40]), ("score", [0.9, 0.95])],
)
def test_an_identity_or_a_score_before_the_box(tmp_path, field, values):
    built = one_file(tmp_path, "".join(line(0, n, 0.5, 0.3, 0.5, 0.4) for n in values))
    assert (built.objects["bbox"], built.objects[field]) == (near([BOX, BOX]), values)


def ending_in(*numbers):
    return "".join(f"{ROW[:-1]} {number}\n" for number in numbers)


@pytest.mark.parametrize(
    ("files", "doubt", "field"),
    [
        ([[37, 112], [64]], "a track id or an angle", "track_id"),
        ([[37]] * 3, "a track id or an angle", "track_id"),
        ([[1], [1]], "a confidence or a track id", "track_id"),
        ([[0, 1]], "a confidence or a track id", "score"),
    ],
)
def test_a_last_number_in_doubt_stops_until_the_yaml_says(tmp_path, files, doubt, field):
    texts = [ending_in(*own) for own in files]
    with pytest.raises(cocoshard.CocoshardError, match=f"a.txt, line 1 .*{doubt}.*last_number"):
        several(tmp_path, *texts)
    built = several(tmp_path, *texts, yaml=f"last_number: {field}").gives_back()
    assert [built.by_name[name][field] for name in sorted(built.by_name)] == files


@pytest.mark.parametrize(
    ("files", "field"),
    [
        ([[37, 112, 64]] * 7, "track_id"),
        ([list(range(1, 22))], "track_id"),
        ([[37, 512]], "track_id"),
        ([[1, 1]], "score"),
        ([[1.0], [1.0]], "score"),
    ],
)
def test_a_last_number_that_the_source_settles(tmp_path, files, field):
    built = several(tmp_path, *(ending_in(*own) for own in files))
    assert [built.by_name[name][field] for name in sorted(built.by_name)] == files


def test_last_number_names_a_field(tmp_path):
    with pytest.raises(cocoshard.CocoshardError, match="`last_number` must be score or track_id"):
        several(tmp_path, ending_in(37), yaml=NAMES + "last_number: angle")


def test_ids_of_one_file_are_read_as_those_of_the_others(tmp_path):
    built = several(tmp_path, f"{ROW[:-1]} 1\n", f"{ROW[:-1]} 7\n")
    assert [built.by_name[name]["track_id"] for name in ("a.jpg", "b.jpg")] == [[1], [7]]


@pytest.mark.parametrize(
    ("others", "odd"),
    [
        (ROW, "0 0.5 0.3 0.5 0.4 1 0.2 0.5 0.1 0.2"),
        (ROW, "0 0.5 0.3 0.5 0.41 0.2 0.5 0.1 0.2"),
        (ROW, "0 0.5 0.3 0.5 0.4 1.7"),
        ("0 .25 .1 .75 .1 .5 .5\n", "0 .25 .1 .75 .1 .5 .5 .3"),
        ("0 .25 .1 .75 .1 .5 .5\n", "0 .5 .3 .5 .4 .3 .2 2 .6 .2 2"),
        ("0 .5 .3 .5 .4 .3 .2 2 .6 .2 2\n", "0 .25 .1 .75 .1 .5 .5"),
        (ROW, "0 0,5 0,3 0,5 0,4"),
    ],
)
def test_a_row_unlike_the_source_is_unreadable_and_makes_no_background(tmp_path, others, odd):
    built = several(tmp_path, others, others, odd).gives_back("images/c.jpg")
    assert {name: found["bbox"] for name, found in built.by_name.items()} == {
        "a.jpg": near([BOX]),
        "b.jpg": near([BOX]),
    }
    assert set(built.codes) == {("unreadable-annotation", "labels/c.txt")}


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("forêt 3", "for%C3%AAt%203"),
        ("forêt", "fore\N{COMBINING CIRCUMFLEX ACCENT}t"),
        ("IMG_1", "img_1"),
        ("x", "x.jpg"),
        ("猫".encode("gbk").decode("cp437"), "猫"),
    ],
)
def test_a_label_file_is_matched_as_an_image_is(tmp_path, image, label):
    files = pictures("images/a.jpg", f"images/{image}.jpg") | {"classes.txt": "cat"}
    built = build_files(tmp_path, files | {"labels/a.txt": ROW, f"labels/{label}.txt": ROW})
    assert (built.by_name[f"{image}.jpg"]["bbox"], built.problems) == (near([BOX]), [])


@pytest.mark.parametrize(
    ("label", "kept"),
    [
        ("labels/9f3c-site_07.txt", ["sky.jpg"]),
        ("labels/site 7.txt", ["sky.jpg"]),
        ("images/site_07.xml", ["sky.jpg"]),
        ("labels/site_08.txt", ["site_07.jpg", "sky.jpg"]),
    ],
)
def test_an_image_whose_labels_may_be_elsewhere_is_no_background(tmp_path, label, kept):
    files = pictures("images/a.jpg", "images/site_07.jpg", "images/sky.jpg")
    files |= {"labels/a.txt": ROW, label: voc_xml(box_xml()) if "xml" in label else ROW}
    built = build_files(tmp_path, files | {"classes.txt": "cat"}, source_format="yolo")
    assert sorted(built.by_name) == ["a.jpg", *kept]
    assert (("unlabelled-image", "images/site_07.jpg") in built.codes) == (len(kept) == 1)


def test_one_lost_label_and_one_bare_image_may_be_a_pair(tmp_path):
    files = pictures("images/a.jpg", "images/b.jpg") | {"labels/a.txt": ROW, "labels/x.txt": ROW}
    assert list(build_files(tmp_path, files).by_name) == ["a.jpg"]


def test_only_a_test_split_may_have_no_label_file(tmp_path):
    files = pictures(*(f"images/{split}/{split}.jpg" for split in ("train", "val", "test")))
    built = build_files(tmp_path, files | {"labels/train/train.txt": ROW, "classes.txt": "cat"})
    assert built.splits == {"train": ["train.jpg"], "test": ["test.jpg"]}
    assert built.codes == [("unlabelled-image", "images/val/val.jpg")]


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "a.jpg", "val.txt": "b.jpg", "trainval.txt": "a.jpg\nb.jpg"},
        {"autosplit_train.txt": "./a.jpg", "autosplit_val.txt": "./b.jpg"},
        {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"},
    ],
)
def test_other_lists_of_splits(tmp_path, lists):
    files = {**pictures("a.jpg", "b.jpg"), "a.txt": ROW, "b.txt": ROW, "classes.txt": "cat"}
    built = build_files(tmp_path, files | lists).gives_back()
    assert (built.splits, built.problems) == ({"train": ["a.jpg"], "validation": ["b.jpg"]}, [])
