"""Pascal VOC in."""

import io
import math
import posixpath

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import cocoshard
from support.labels import box_xml, build_files, near, pictures, voc_xml
from support.readers import parquet_rows
from support.sources import picture, write_files

CAT = voc_xml(box_xml())


def one_file(tmp_path, xml):
    return build_files(tmp_path, {"a.xml": xml, **pictures("a.jpg")})


@pytest.mark.parametrize(
    ("labels", "images", "split"),
    [
        ("VOCdevkit/VOC2007/Annotations", "VOCdevkit/VOC2007/JPEGImages", "train"),
        ("gts/xmls", "photos", "train"),
        ("valid", "valid", "validation"),
        ("annotations/test", "images/test", "test"),
    ],
)
def test_layouts(tmp_path, labels, images, split):
    files = {f"{labels}/a.xml": CAT, f"{labels}/b.xml": voc_xml()}
    files |= pictures(*(f"{images}/{stem}.jpg" for stem in "abc"))
    others = {f"{labels}/pom.xml": "<project/>", f"{labels}/../SegmentationClass/a.png": picture()}
    built = build_files(tmp_path, files | others)
    assert built.splits == {split: ["a.jpg", "b.jpg"]}
    assert {row["image"]["path"] for row in built.rows} == {f"{images}/a.jpg", f"{images}/b.jpg"}
    assert [built.by_name[name]["bbox"] for name in ("a.jpg", "b.jpg")] == [[[10, 3, 20, 12]], []]
    mask = posixpath.normpath(f"{labels}/../SegmentationClass/a.png")
    assert built.codes == [("unlabelled-image", f"{images}/c.jpg"), ("unread-file", mask)]


def test_a_lost_image_is_not_replaced_by_its_mask_or_another_years(tmp_path):
    files = pictures("VOC2007/SegmentationClass/1.png", "VOC2012/JPEGImages/1.jpg")
    files |= {
        "VOC2007/Annotations/1.xml": CAT,
        "VOC2012/Annotations/1.xml": voc_xml(box_xml("dog")),
    }
    built = build_files(tmp_path, files)
    assert built.labels() == ["dog"]
    assert ("missing-image", "VOC2007/Annotations/1.xml") in built.codes


@pytest.mark.parametrize("other", [{}, {"night/1.xml": voc_xml(box_xml("dog"))}])
def test_a_lost_image_is_not_replaced_by_a_neighbours(tmp_path, other):
    files = pictures("day/2.jpg", "night/1.jpg", "night/3.jpg") | other
    files |= {"day/1.xml": voc_xml(box_xml("cow"), filename="1.jpg"), "day/2.xml": CAT}
    built = build_files(tmp_path, files | {"night/3.xml": CAT})
    assert "cow" not in built.names and ("missing-image", "day/1.xml") in built.codes


def test_image_sets(tmp_path):
    files = pictures(*(f"JPEGImages/{stem}.jpg" for stem in ("a", "b", "c", "d e", "f")))
    files |= {f"Annotations/{stem}.xml": CAT for stem in ("a", "b", "c", "d e", "f")}
    lists = {"train": "a\n", "val": "b\r\n", "trainval": "a\nb\nc\n", "test": "d e\ngone\n"}
    lists |= {"cat_train": "f  1\na -1\n", "cat_val": "f  0\n"}
    files |= {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    built = build_files(tmp_path, files | {"ImageSets/Segmentation/val.txt": "a\n"}).gives_back()
    expected = {"train": ["a.jpg", "c.jpg", "f.jpg"], "validation": ["b.jpg"], "test": ["d e.jpg"]}
    assert built.splits == expected
    assert built.codes == [
        ("missing-image", "ImageSets/Main/test.txt"),
        ("no-split-value", "Annotations/f.xml"),
    ]


def test_boxes_are_as_written_in_any_order(tmp_path):
    shuffled = "<ymax>15</ymax><xmin>1.5</xmin><xmax> 30,25 </xmax><ymin>0</ymin>"
    objects = f"<object><bndbox>{shuffled}</bndbox><name>dog</name></object>"
    built = one_file(tmp_path, voc_xml(objects, box_xml("cat", (30, 15, 10, 3)))).gives_back()
    assert built.objects["bbox"] == [[1.5, 0, 28.75, 15], [10, 3, 20, 12]]
    assert (built.labels(), built.names) == (["dog", "cat"], ["cat", "dog"])
    swapped = "a minimum past its maximum; they were put in order"
    assert built.problems == [("doubtful-box", "a.xml", f"object 2 ('cat') has {swapped}")]


@pytest.mark.parametrize(("size", "is_told"), [((0, 0), False), (None, False), ((9, 9), True)])
def test_the_size_is_the_images(tmp_path, size, is_told):
    built = one_file(tmp_path, voc_xml(box_xml(), size=size)).gives_back()
    assert (built.column("width"), built.column("height")) == ([40], [30])
    assert built.codes == [("size-mismatch", "a.xml")] * is_told


def test_the_xmls_stem_finds_the_image_and_then_its_filename(tmp_path):
    files = pictures("img/a.jpg", "img/b.jpg", "img/c.v2.png", "img/d.jpg", "img/d.png")
    named = {"a": "b.jpg", "b": "IMG_7", "old": "C:\\old\\c.v2.jpg", "d": "d.png", "0": "a.jpg"}
    files |= {f"xml/{s}.xml": voc_xml(box_xml(s), filename=name) for s, name in named.items()}
    built = build_files(tmp_path, files).gives_back("img/d.jpg")
    found = {name: built.names[objects["category"][0]] for name, objects in built.by_name.items()}
    assert found == {"a.jpg": "a", "b.jpg": "b", "c.v2.png": "old", "d.png": "d"}
    assert ("conflicting-annotation", "xml/0.xml") in built.codes


def test_parts_are_not_objects_and_flags_are_fields(tmp_path):
    part = box_xml("head", (1, 1, 2, 2)).replace("object>", "part>")
    flags = "<Difficult>1</Difficult><truncated>0</truncated><occluded>1</occluded>"
    person = box_xml("person", more=f"{part}{flags}<pose>Left</pose><area>big</area>")
    built = one_file(tmp_path, voc_xml(person)).gives_back()
    assert (built.labels(), built.objects["bbox"]) == (["person"], [[10, 3, 20, 12]])
    fields = ("difficult", "truncated", "occluded", "pose", "iscrowd", "area", "own_area")
    assert [built.objects[name][0] for name in fields] == [1, 0, 1, "Left", 0, 240, "big"]


def test_rotated_boxes_and_polygons(tmp_path):
    def tags(**values):
        return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())

    turned = tags(cx=20, cy=15, w=10, h=5, angle=math.atan2(3, 4))
    corners = tags(x_left_top=5, y_left_top=1, x_right_top=9, y_right_top=5)
    corners += tags(x_left_bottom=1, y_left_bottom=5, x_right_bottom=5, y_right_bottom=9)
    objects = [tags(object=tags(name="ship", robndbox=box)) for box in (turned, corners)]
    objects.append(box_xml(more=tags(polygon=tags(x1=10, y1=3, x2=30, y2=3, x3=20, y3=15))))
    found = one_file(tmp_path, voc_xml(*objects)).objects
    assert found["segmentation"] == [
        near([[17.5, 10, 25.5, 16, 22.5, 20, 14.5, 14]]),
        [[5, 1, 9, 5, 5, 9, 1, 5]],
        [[10, 3, 30, 3, 20, 15]],
    ]
    assert found["bbox"] == near([[14.5, 10, 11, 10], [1, 1, 8, 8], [10, 3, 20, 12]])


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("", "utf-8-sig"), ("GBK", "gbk"), ("UTF-16", "utf-16"), ("utf-16", "utf-8")],
)
def test_text_is_decoded_as_declared(tmp_path, declared, encoding):
    head = f'<?xml version="1.0" encoding="{declared}"?>\n' if declared else ""
    xml = (head + voc_xml(box_xml("猫 &amp; dog"))).encode(encoding)
    assert one_file(tmp_path, xml).gives_back().labels() == ["猫 & dog"]


ENTITY = "<!DOCTYPE annotation [<!ENTITY e {}>]>" + voc_xml(box_xml("&e;"))


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (voc_xml(box_xml("猫狗")).encode("gbk"), "not UTF-8 text"),
        ('<?xml version="1.0" encoding="hex"?>' + CAT, "not hex text"),
        (CAT[:-30], "cut off"),
        ("", "cut off"),
        (ENTITY.format('"cat"'), "entities"),
        (ENTITY.format('"cat"').encode("utf-16-le"), "entities"),
        (ENTITY.format('SYSTEM "good.xml"'), "entities"),
    ],
)
def test_an_unreadable_file_is_reported_and_given_back(tmp_path, xml, cause):
    files = {"a.xml": xml, "good.xml": CAT, **pictures("a.jpg", "good.jpg")}
    built = build_files(tmp_path, files).gives_back("a.jpg")
    assert (list(built.by_name), built.codes) == (
        ["good.jpg"],
        [("unreadable-annotation", "a.xml")],
    )
    assert cause in built.problems[0][2]


def test_an_unreadable_object_is_reported_and_the_rest_kept(tmp_path):
    bad = (box_xml(""), box_xml(box=(1, "NaN", 3, 4)), "<object><name>cat</name></object>")
    built = one_file(tmp_path, voc_xml(*bad, box_xml())).gives_back()
    assert built.objects["bbox"] == [[10, 3, 20, 12]]
    assert [message for *_, message in built.problems] == [
        "object 1 is left out: it has no <name>",
        "object 2 is left out: its <ymin> is 'NaN', not a number",
        "object 3 is left out: it has no <bndbox>",
    ]


@pytest.mark.parametrize("end", ["\x1a", "\r\n\x1a", "\r\n\x1a\r\n"])
def test_a_file_may_end_with_ctrl_z(tmp_path, end):
    built = one_file(tmp_path, CAT + end)
    assert (built.by_name["a.jpg"]["bbox"], built.codes) == ([[10, 3, 20, 12]], [])


def with_lists(tmp_path, lists, stems=("a", "b", "c d")):
    files = pictures(*(f"JPEGImages/{stem}.jpg" for stem in stems))
    return build_files(tmp_path, files | {f"Annotations/{s}.xml": CAT for s in stems} | lists)


def main(**lists):
    return {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}


@pytest.mark.parametrize(
    "lists",
    [
        main(cat_train="a.jpg 1\nb.jpg 1", cat_val="c d.jpg 1", dog_val="c d.jpg -1"),
        main(train_trainval="a -1\nb -1\nc d  1", train_val="c d  1"),
        main(cat_train="a\nb", cat_val="c d"),
        main(cat="a 1\nb 1\nc d 1", train="a\nb", val="c d"),
        {"train.txt": "./x/a.jpg ./y/a.xml\n./x/b.jpg ./y/b.xml", "valid.txt": "x/c d.jpg"},
        {"lists/train_list.txt": "a\nb", "lists/val_list.txt": "c d", **main(default="a\nb\nc d")},
        {"ImageSets/Segmentation/train.txt": "a\nb", "ImageSets/Segmentation/val.txt": "c d"},
    ],
)
def test_the_splits_are_found_in_any_list(tmp_path, lists):
    built = with_lists(tmp_path, lists).gives_back()
    assert built.splits == {"train": ["a.jpg", "b.jpg"], "validation": ["c d.jpg"]}
    assert (built.problems, built.result.notes) == ([], ())


@pytest.mark.parametrize("lists", [main(car="a 1\nb -1", bus="a -1\nb 1"), main(cat="a\nb")])
def test_a_class_is_no_split(tmp_path, lists):
    built = with_lists(tmp_path, lists, "ab")
    assert (built.splits, built.problems) == ({"train": ["a.jpg", "b.jpg"]}, [])


def test_a_lists_paths_tell_namesakes_apart(tmp_path):
    files = pictures("day/1.jpg", "night/1.jpg") | {"day/1.xml": CAT, "night/1.xml": CAT}
    built = build_files(tmp_path, files | {"train.txt": "./day/1.jpg", "val.txt": "./night/1.jpg"})
    assert {row["image"]["path"] for row in parquet_rows(built.folder, "train")} == {"day/1.jpg"}
    assert built.result.rows == {"train": 1, "validation": 1}


@pytest.mark.parametrize("task", ["Segmentation/val", "Action/test", "Action/jumping_val"])
def test_an_image_that_only_another_task_lists_is_left_out(tmp_path, task):
    lists = main(train="a") | {f"ImageSets/{task}.txt": "a 1\nb 1"}
    built = with_lists(tmp_path, lists, "ab").gives_back("JPEGImages/b.jpg")
    assert built.splits == {"train": ["a.jpg"]}
    assert built.codes == [("unlisted-image", "Annotations/b.xml")]


BOXES = ((2, 3, 12, 15), (20, 5, 38, 25))
MASKS = np.zeros((2, 30, 40), np.uint8)
MASKS[0, 3:15, 2:11] = MASKS[1, 6:25, 20:38] = 1
MASKS[1, 6:10, 20:25] = 0


def mask_png(colours, rim=255, mode="P"):
    pixels = np.zeros((30, 40, *np.shape(rim)), np.uint8)
    pixels[2:16, 1:13] = rim
    for mask, colour in zip(MASKS, colours, strict=True):
        pixels[mask > 0] = colour
    image, file = Image.fromarray(pixels), io.BytesIO()
    if mode == "P":
        image.putpalette([n for n in range(256) for _ in range(3)])
    image.save(file, "PNG")
    return file.getvalue()


def masked(png, *objects):
    xml = voc_xml(*objects, *(box_xml(box=box) for box in BOXES))
    files = {"SegmentationObject/a.png": png, "SegmentationClass/a.png": mask_png((7, 7))}
    return files | pictures("JPEGImages/a.jpg") | {"Annotations/a.xml": xml}


def decoded(objects):
    return [coco_mask.decode({"size": [30, 40], "counts": counts}) for counts in objects["rle"]]


@pytest.mark.parametrize(
    "png",
    [
        mask_png((1, 2)),
        mask_png((2, 1)),
        mask_png((9, 4), mode="L"),
        mask_png(((0, 128, 0), (128, 0, 0)), (224, 224, 192), "RGB"),
    ],
    ids=["in order", "in another order", "grey", "colours"],
)
def test_each_object_gets_its_mask_and_the_png_comes_back(tmp_path, png):
    built = build_files(tmp_path, masked(png), strict=True).gives_back()
    assert np.array_equal(decoded(built.objects), MASKS)
    assert built.objects["bbox"] == [[2, 3, 10, 12], [20, 5, 18, 20]]
    assert built.objects["area"] == [108, 322]
    (built.source / "SegmentationObject/a.png").write_bytes(png + b" ")
    assert not cocoshard.verify(built.folder, against=built.source)


def test_an_unreadable_object_shifts_no_mask(tmp_path):
    built = build_files(tmp_path, masked(mask_png((2, 3)), box_xml("")))
    assert np.array_equal(decoded(built.objects), MASKS)


@pytest.mark.parametrize("png", [b"not a PNG", mask_png((1, 2))])
def test_a_mask_that_fits_no_object_is_reported(tmp_path, png):
    files = masked(png) | {"Annotations/a.xml": voc_xml(box_xml(box=(13, 20, 19, 29)))}
    built = build_files(tmp_path, files)
    assert "rle" not in built.objects
    assert ("doubtful-mask", "SegmentationObject/a.png") in built.codes


def test_labels_without_their_pictures_bring_their_masks(tmp_path):
    files = masked(mask_png((1, 2)))
    first = {path: data for path, data in files.items() if "Segmentation" not in path}
    cocoshard.add(tmp_path / "out", write_files(tmp_path / "first", first))
    del files["JPEGImages/a.jpg"]
    cocoshard.add(tmp_path / "out", write_files(tmp_path / "second", files), labels_only=True)
    assert np.array_equal(decoded(parquet_rows(tmp_path / "out")[0]["objects"]), MASKS)


def test_an_image_none_of_whose_objects_can_be_read_is_left_out(tmp_path):
    files = {"a.xml": voc_xml(box_xml("")), "b.xml": CAT, **pictures("a.jpg", "b.jpg")}
    assert list(build_files(tmp_path, files).gives_back("a.jpg").by_name) == ["b.jpg"]


def test_a_removed_image_leaves_a_classs_list(tmp_path):
    built = with_lists(tmp_path, main(cat_train="a.jpg 1\nc d.jpg 1\nb.jpg 1\n"))
    cocoshard.remove(built.folder, image="c d.jpg")
    assert (built.export() / "ImageSets/Main/cat_train.txt").read_text() == "a.jpg 1\nb.jpg 1\n"


def test_a_scrub_leaves_the_masks(tmp_path):
    files = masked(mask_png((1, 2)))
    files["Annotations/a.xml"] = files["Annotations/a.xml"].replace(
        "<filename>", "<filename>/home/me/"
    )
    exported = build_files(tmp_path, files, scrub=True).export()
    assert (exported / "SegmentationObject/a.png").read_bytes() == mask_png((1, 2))
