"""LabelMe in."""

import base64
import io
import json
import math

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from support.labels import build_files, labelme_json, near, pictures, shape
from support.sources import picture

TRIANGLE = [[10, 3], [30, 3], [20, 15]]


def one_file(tmp_path, *shapes, **more):
    return build_files(tmp_path, {"a.json": labelme_json(*shapes, **more), **pictures("a.jpg")})


def encoded(data):
    return base64.b64encode(data).decode()


def png_of(pixels):
    file = io.BytesIO()
    Image.fromarray(np.array(pixels, np.uint8)).save(file, "PNG")
    return encoded(file.getvalue())


def test_image_path_finds_the_image_and_then_the_stem(tmp_path):
    files = pictures("pics/one.jpg", "other/one.jpg", "pics/b.png", "pics/c.jpg")
    files["json/a.json"] = labelme_json(shape(label="a"), path="..\\pics\\one.jpg")
    files["json/b.json"] = labelme_json(shape(label="b"), path="before renaming.jpg")
    files["json/c.json"] = labelme_json(path="D:\\work\\pics\\C.JPG")
    built = build_files(tmp_path, files | {"json/settings.json": "[1]"})
    built.gives_back("other/one.jpg", "json/settings.json")
    found = {row["image"]["path"]: row["objects"]["category"] for row in built.rows}
    assert found == {"pics/one.jpg": [0], "pics/b.png": [1], "pics/c.jpg": []}
    assert built.problems == []


@pytest.mark.parametrize("folder", ["", "json/"])
def test_the_stem_wins_over_a_stale_image_path(tmp_path, folder):
    files = pictures("0.jpg", "1.jpg", "2.jpg")
    for n in range(3):
        files[f"{folder}{n}.json"] = labelme_json(shape(label=f"on {n}"), path=f"{n + 1}.jpg")
    built = build_files(tmp_path, files).gives_back()
    found = {name: built.names[objects["category"][0]] for name, objects in built.by_name.items()}
    assert (found, built.problems) == ({f"{n}.jpg": f"on {n}" for n in range(3)}, [])


def test_a_copied_pair_keeps_its_own_image(tmp_path):
    files = pictures("day/a.jpg", "night/a.jpg")
    built = build_files(tmp_path, files | {"night/a.json": labelme_json(path="../day/a.jpg")})
    assert [row["image"]["path"] for row in built.rows] == ["night/a.jpg"]


def test_points_are_on_the_displayed_image(tmp_path):
    files = {"a.jpg": picture(orientation=6), "b.jpg": picture(orientation=3)}
    files["a.json"] = labelme_json(shape(), imageWidth=30, imageHeight=40)
    built = build_files(tmp_path, files | {"b.json": labelme_json(shape(), path="b.jpg")})
    found = {r["file_name"]: (r["width"], r["image"]["bytes"]) for r in built.rows}
    assert found == {"a.jpg": (30, files["a.jpg"]), "b.jpg": (40, files["b.jpg"])}
    assert built.problems == []


def test_image_data_stands_in_for_a_file_and_is_stored_once(tmp_path):
    inside = {"a": picture(1), "b": picture(2), "c": picture(3)}
    files = {
        f"{stem}.json": labelme_json(shape(), path=f"../x/{stem}.jpg", imageData=encoded(data))
        for stem, data in inside.items()
    }
    built = build_files(tmp_path, files | {"b.jpg": picture(2), "c.jpg": picture(4)}).gives_back()
    found = {row["file_name"]: row["image"]["bytes"] for row in built.rows}
    assert found == {"a.jpg": picture(1), "b.jpg": picture(2), "c.jpg": picture(4)}
    extras = "".join(built.column("extra"))
    assert [encoded(data) in extras for data in inside.values()] == [False, False, True]


def test_a_rectangle_is_only_a_box(tmp_path):
    corners = ([[30, 15], [10, 3]], [[10, 15], [30, 3]], [[10, 3], [30, 3], [30, 15], [10, 15]])
    objects = one_file(tmp_path, *map(shape, corners)).objects
    assert (objects["bbox"], objects["area"]) == ([[10, 3, 20, 12]] * 3, [240] * 3)
    assert "segmentation" not in objects


def test_polygons_and_circles(tmp_path):
    diamond = [[20, 3], [30, 9], [20, 15], [10, 9]]
    old = {"label": "cat", "points": TRIANGLE, "line_color": None}
    shapes = [shape(TRIANGLE, "polygon"), old, shape(diamond, "oriented_rectangle")]
    shapes += [shape(diamond, "rotation", direction=0.5), shape([[20, 15], [23, 19]], "circle")]
    objects = one_file(tmp_path, *shapes).objects
    flat = [[[n for point in points for n in point]] for points in (TRIANGLE, diamond)]
    assert objects["segmentation"][:4] == [flat[0], flat[0], flat[1], flat[1]]
    assert objects["bbox"] == near([[10, 3, 20, 12]] * 4 + [[15, 10, 10, 10]])
    (rim,) = objects["segmentation"][4]
    assert [math.dist(p, (20, 15)) for p in np.reshape(rim, (-1, 2))] == near([5] * (len(rim) // 2))
    assert objects["area"] == pytest.approx([120] * 4 + [25 * math.pi], rel=0.01)


def test_a_mask_becomes_rle_with_its_groups_other_parts(tmp_path):
    patch = [[1, 0, 0], [1, 1, 1]]
    shapes = [shape([[5.7, 2.2], [7.7, 3.2]], "mask", mask=png_of(patch))]
    shapes += [shape([[38, 29], [40, 30]], "mask", mask=png_of(patch), group_id=1)]
    shapes += [shape([[0, 0], [2, 1]], group_id=1)]
    objects = one_file(tmp_path, *shapes).gives_back().objects
    expected = np.zeros((2, 30, 40), np.uint8)
    expected[0, 2:4, 5:8] = patch
    expected[1, 29, 38] = expected[1, 0:2, 0:3] = 1
    masks = [coco_mask.decode({"size": [30, 40], "counts": counts}) for counts in objects["rle"]]
    assert np.array_equal(masks, expected)
    assert (objects["bbox"], objects["area"]) == ([[5, 2, 3, 2], [0, 0, 39, 30]], [4, 7])


def test_a_mask_with_long_runs(tmp_path):
    files = {"a.jpg": picture(size=(400, 300))}
    mark = shape([[390, 7], [391, 7]], "mask", mask=png_of([[1, 1]]))
    files["a.json"] = labelme_json(mark, imageWidth=400, imageHeight=300)
    (counts,) = build_files(tmp_path, files).objects["rle"]
    mask = coco_mask.decode({"size": [300, 400], "counts": counts})
    assert np.argwhere(mask).tolist() == [[7, 390], [7, 391]]


def test_points_and_lines_are_kept_without_a_polygon(tmp_path):
    kinds = {"point": TRIANGLE[:1], "line": TRIANGLE[:2], "linestrip": TRIANGLE, "points": TRIANGLE}
    built = one_file(tmp_path, *(shape(points, kind) for kind, points in kinds.items()))
    objects = built.objects
    assert objects["bbox"] == [[10, 3, 0, 0], [10, 3, 20, 0], [10, 3, 20, 12], [10, 3, 20, 12]]
    assert objects["points"] == [
        [n for point in points for n in point] for points in kinds.values()
    ]
    assert (objects["shape_type"], built.problems) == (list(kinds), [])
    assert "segmentation" not in objects


def test_groups_and_fields(tmp_path):
    other = [[0, 20], [4, 20], [4, 24]]
    shapes = [
        shape(TRIANGLE, "polygon", group_id=0, flags={"hidden": True}, description="left", id="x"),
        shape(TRIANGLE, "polygon", "dog", group_id=0),
        shape(other, "polygon", group_id=0),
        shape(other, "polygon"),
        shape(other, "polygon"),
    ]
    built = one_file(tmp_path, *shapes, flags={"night": True}, camera="A").gives_back()
    objects = built.objects
    assert built.labels() == ["cat", "dog", "cat", "cat"]
    assert objects["segmentation"][0] == [[10, 3, 30, 3, 20, 15], [0, 20, 4, 20, 4, 24]]
    assert (objects["bbox"][0], objects["group_id"]) == ([0, 3, 30, 21], [0, 0, None, None])
    kept = [objects[name][0] for name in ("flags", "description", "own_id")]
    assert kept == [{"hidden": True}, "left", "x"]
    assert (built.column("flags"), built.column("camera")) == ([{"night": True}], ["A"])


def test_what_cannot_be_read_is_reported_and_the_rest_kept(tmp_path):
    bad = [7, shape(label=None), shape([[1, 2]], "polygon"), shape([[1, "x"], [2, 3]])]
    bad += [shape([[1, math.nan], [2, 3]]), shape(kind="mask", mask="AAAA")]
    files = pictures("a.jpg", "COCO_b.jpg") | {"a.json": labelme_json(*bad, shape())}
    built = build_files(tmp_path, files | {"COCO_b.json": labelme_json(shape())[:-40]})
    built.gives_back("COCO_b.jpg")
    assert built.by_name["a.jpg"]["bbox"] == [[10, 3, 20, 12]]
    assert [message.partition(" is ")[0] for *_, message in built.problems] == [
        "it",
        *(f"shape {n}" for n in range(1, 7)),
    ]
    assert {code for code, _ in built.codes} == {"unreadable-annotation"}


def point(label, x, y, group):
    return shape([[x, y]], "point", label, group_id=group)


def test_a_box_and_its_groups_points_are_one_pose(tmp_path):
    first = [point("p10", 12, 4, 0), shape(label="calf", group_id=0), point("p2", 14, 5, 0)]
    second = [shape(TRIANGLE, "polygon", "calf", group_id=1), point("muzzle", 20, 6, 1)]
    files = pictures("a.jpg", "b.jpg") | {"a.json": labelme_json(*first, point("post", 1, 1, None))}
    files["b.json"] = labelme_json(*second, path="b.jpg")
    built = build_files(tmp_path, files, strict=True).gives_back()
    a, b = built.by_name["a.jpg"], built.by_name["b.jpg"]
    assert (built.names, a["category"], b["category"]) == (["calf", "post"], [0, 1], [0])
    assert (a["bbox"][0], a["num_keypoints"][0]) == ([10, 3, 20, 12], 2)
    assert a["keypoints"][0] == [0, 0, 0, 14, 5, 2, 12, 4, 2]
    assert b["keypoints"] == [[20, 6, 2, 0, 0, 0, 0, 0, 0]]
    (coco,) = built.export(layout="coco").glob("annotations/person_keypoints*.json")
    assert json.loads(coco.read_text())["categories"][0]["keypoints"] == ["muzzle", "p2", "p10"]


def test_a_keypoint_without_its_box_is_no_class(tmp_path):
    shapes = [shape(group_id=0), point("ear", 12, 4, 0), point("ear", 14, 5, None)]
    built = one_file(tmp_path, *shapes).gives_back()
    assert (built.names, built.objects["keypoints"]) == (["cat"], [[12, 4, 2]])
    assert built.problems[0][2].startswith("shape 3 is left out: 'ear' is a keypoint")


def test_an_ignored_area_is_a_crowd_of_the_nearest_class(tmp_path):
    ignored = shape([[31, 3], [35, 3], [35, 9]], "polygon", "__ignore__")
    files = {"a.json": labelme_json(shape([[0, 0], [4, 4]]), ignored, shape(label="dog"))}
    files |= {"b.json": labelme_json(ignored, path="b.jpg"), **pictures("a.jpg", "b.jpg")}
    built = build_files(tmp_path, files, strict=True).gives_back()
    found = {name: (own["category"], own["iscrowd"]) for name, own in built.by_name.items()}
    assert built.names == ["cat", "dog"]
    assert found == {"a.jpg": ([0, 1, 1], [0, 1, 0]), "b.jpg": ([0], [1])}


def test_spaces_around_a_label_make_no_class(tmp_path):
    parts = [shape(TRIANGLE, "polygon", label, group_id=1) for label in ("cat ", "\u3000cat")]
    built = one_file(tmp_path, shape(), *parts).gives_back()
    assert (built.names, built.objects["category"]) == (["cat"], [0, 0])


def test_an_image_none_of_whose_shapes_can_be_read_is_left_out(tmp_path):
    files = {"a.json": labelme_json(shape(label=" "), imageData=encoded(picture(1)))}
    built = build_files(
        tmp_path, files | {"b.json": labelme_json(path="b.jpg"), "b.jpg": picture()}
    )
    assert list(built.gives_back().by_name) == ["b.jpg"]


def test_a_shapes_type_may_be_in_capitals(tmp_path):
    text = labelme_json(shape(((1, 2), (21, 2), (1, 12)), "Polygon"))
    objects = build_files(tmp_path, pictures("a.jpg") | {"a.json": text}).by_name["a.jpg"]
    assert (objects["segmentation"], objects["area"]) == ([[[1, 2, 21, 2, 1, 12]]], [100])
