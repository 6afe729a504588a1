"""Files that look like labels, split lists or masks are either read or named."""

import pytest

import cocoshard
from support.labels import ROW, box_xml, build_files, labelme_json, pictures, shape, voc_xml
from support.sources import coco, image, picture

COCO = {"test/_annotations.coco.json": coco([image(1)]), "test/1.jpg": picture(9)}
LABELS = {
    "yolo": ("txt", ROW),
    "voc": ("xml", voc_xml(box_xml())),
    "labelme": ("json", labelme_json(shape())),
}
CVAT = '<annotations><version>1.1</version><image id="0" name="1.jpg"/></annotations>'
PNG = picture(format="PNG")
# Each has labels for `images/1.jpg`.
FOREIGN = {
    "masks": {"masks/1.png": PNG},
    "masks ": {"SegmentationClass/1.png": PNG},
    " masks": {"images/1_mask.png": PNG},
    "CVAT's XML": {"annotations.xml": CVAT},
    "DOTA": {"labelTxt/1.txt": "imagesource:GoogleEarth\ngsd:0.1\n1 1 9 1 9 9 1 9 plane 0\n"},
    "MOT": {"gt/gt.txt": "1,1,912,484,97,109,0,7,1\r\n"},
    "KITTI": {"label_2/1.txt": "Car 0.00 0 -1.5 58 17 61 20 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n"},
    "a table of boxes": {"boxes.csv": "filename,class,xmin,ymin,xmax,ymax\n1.jpg,cat,1,2,3,4\n"},
    "JSON": {"via.json": {"1.jpg": {"regions": [{"shape_attributes": {"name": "rect"}}]}}},
}


def labelled(form, count):
    ending, text = LABELS[form]
    files = pictures(*(f"train/p{n}.jpg" for n in range(count))) | {"obj.names": "cat"}
    return files | {f"train/p{n}.{ending}": text for n in range(count)}


@pytest.mark.parametrize("form", LABELS)
def test_a_larger_format_beside_coco_must_be_chosen(tmp_path, form):
    with pytest.raises(
        cocoshard.CocoshardError, match=f"20 images.* 1\\. .*--source-format {form}"
    ):
        build_files(tmp_path, COCO | labelled(form, 20))
    built = build_files(tmp_path, {}, source_format=form)
    assert built.result.rows == {"train": 20}
    assert built.codes == [("unread-file", "test/_annotations.coco.json")]
    built = build_files(tmp_path, {}, source_format="coco")
    assert (built.result.rows, built.result.problems) == ({"test": 1}, {"unread-file": 1})


@pytest.mark.parametrize("form", LABELS)
def test_a_format_that_is_no_larger_is_a_problem(tmp_path, form):
    built = build_files(tmp_path, COCO | labelled(form, 1))
    assert built.result.rows == {"test": 1}
    assert built.codes == [("unread-file", f"train/p0.{LABELS[form][0]}")]
    assert cocoshard.verify(built.folder, against=built.source).ok


@pytest.mark.parametrize(
    "choice", [{"source_format": "coco"}, {"annotations": "test/_annotations.coco.json"}]
)
def test_an_option_settles_a_twin(tmp_path, choice):
    assert build_files(tmp_path, COCO | {"test/1.txt": ROW}, **choice).problems == []


@pytest.mark.parametrize("what", FOREIGN)
def test_what_is_not_read_is_named_beside_a_format_and_without_one(tmp_path, what):
    files, (path,) = pictures("images/1.jpg") | FOREIGN[what], FOREIGN[what]
    with pytest.raises(cocoshard.CocoshardError, match=f"{what.strip()}.*{path}.*(COCO|YOLO)"):
        build_files(tmp_path / "alone", files)
    for form, own in (("coco", {"a.json": coco([image(1)])}), ("yolo", {"labels/1.txt": ROW})):
        built = build_files(tmp_path / form, files | own | {"classes.txt": "cat"})
        assert (list(built.by_name), built.codes) == (["1.jpg"], [("unread-file", path)])


def test_dota_is_named_though_it_has_a_file_of_names(tmp_path):
    with pytest.raises(cocoshard.CocoshardError, match="DOTA"):
        build_files(tmp_path, pictures("images/1.jpg") | FOREIGN["DOTA"] | {"classes.txt": "a"})


def test_classification_folders_are_named(tmp_path):
    with pytest.raises(cocoshard.CocoshardError, match="cat, dog, as a classification"):
        build_files(tmp_path, pictures("train/cat/1.jpg", "train/dog/1.jpg", "val/cat/2.jpg"))


def test_lists_that_would_divide_a_coco_file_are_a_problem(tmp_path):
    files = {"all.json": coco(), "train.txt": "1.jpg\n", "val.txt": "2.jpg\n"}
    built = build_files(tmp_path, files | pictures("1.jpg", "2.jpg"))
    assert built.codes == [("unread-file", "train.txt")]


def test_other_files_are_no_problem(tmp_path):
    others = {"test.txt": "How we tested it\n", "log.txt": "epoch 1 2 3 4 5\n", "pom.xml": "<a/>"}
    others |= {"results.json": [{"image_id": 1}], "depth/1.png": PNG, "labels/logo.png": PNG}
    others |= {"scores.csv": "a,b\n1,2\n"}
    assert build_files(tmp_path, COCO | others).problems == []


@pytest.mark.parametrize("choice", ["data.yaml", "labels"])
def test_naming_a_yaml_or_a_folder_hides_no_labels(tmp_path, choice):
    files = pictures("images/train/1.jpg", "images/val/2.jpg") | {"labels/train/1.txt": ROW}
    files |= {"labels/val/2.xml": CVAT, "data.yaml": "names: [cat]\ntrain: images/train"}
    built = build_files(tmp_path, files, annotations=choice)
    assert ("unread-file", "labels/val/2.xml") in built.codes


def test_a_folder_of_annotations_leaves_out_only_what_is_not_in_it(tmp_path):
    files = COCO | {"test/cvat.xml": CVAT, "old/a.xml": CVAT}
    assert build_files(tmp_path, files, annotations="test").codes == [
        ("unread-file", "test/cvat.xml")
    ]


def test_a_folder_for_one_split_leaves_out_the_others(tmp_path):
    files = {f"json/{split}.json": coco([image(1)]) for split in ("train", "val")}
    built = build_files(tmp_path, files | pictures("1.jpg"), annotations="train=json")
    assert (built.result.rows, built.problems) == ({"train": 1}, [])
