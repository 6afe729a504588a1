"""Pictures that are not the size that their records say."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import cocoshard
from support.readers import parquet_rows
from support.roundtrip import build_coco, build_folder, round_trip
from support.sources import annotation, coco, image, picture, snapshot, write_files, write_source

# The files are 40 x 30. This box lies only in a record's 80 x 120, and that one in both.
FAR, NEAR = [40, 80, 20, 24], [4, 8, 10, 12]
FAR_SCALED, NEAR_SCALED = [20, 20, 10, 6], [2, 2, 5, 3]


def labelled(*boxes, size=(80, 120), **more):
    images = [image(n, width=size[0], height=size[1]) for n in range(len(boxes))]
    objects = [
        annotation(n, n, bbox=box, area=box[2] * box[3], **more) for n, box in enumerate(boxes)
    ]
    return coco(images, objects)


def boxes_of(built):
    return [row["objects"]["bbox"][0] for row in built.rows]


def painted(box, width, height):
    pixels = np.zeros((height, width), np.uint8, order="F")
    pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = 1
    return {"size": [height, width], "counts": coco_masks.encode(pixels)["counts"].decode()}


def test_all_that_has_coordinates_is_scaled_and_an_export_has_the_sources(tmp_path):
    data = labelled(FAR, FAR, keypoints=[50, 100, 2], num_keypoints=1, points=[40, 80, 60, 104])
    data["annotations"][0]["segmentation"] = [[40, 80, 60, 80, 60, 104]]
    data["annotations"][1] |= {"segmentation": painted(FAR, 80, 120), "visible": FAR}
    built = round_trip(tmp_path, data, strict=True)
    first, second = built.column("objects")
    assert (first["bbox"], first["area"], first["keypoints"]) == ([FAR_SCALED], [60], [[25, 25, 2]])
    assert (first["segmentation"], first["points"]) == (
        [[[20, 20, 30, 20, 30, 26]]],
        [[20, 20, 30, 26]],
    )
    assert second["rle"] == [painted(FAR_SCALED, 40, 30)["counts"]]
    assert second["visible"] == [FAR_SCALED]
    assert "resized after labelling" in built.result.notes[0]


def test_images_that_fit_both_follow_the_others_of_their_file(tmp_path):
    built = round_trip(tmp_path, labelled(NEAR, FAR), max_shard_size=1)
    assert boxes_of(built) == [NEAR_SCALED, FAR_SCALED]
    near, far = [1, 2, 3, 4], [25, 20, 9, 9]
    built = round_trip(tmp_path, labelled(near, far, size=(20, 15)))
    assert (boxes_of(built), built.result.problems) == ([near, far], {"size-mismatch": 2})
    before = snapshot(built.folder / "data")
    with pytest.raises(cocoshard.CocoshardError, match="--boxes-in"):
        build_coco(tmp_path, labelled(near, near, size=(20, 15)))
    assert snapshot(built.folder / "data") == before
    assert cocoshard.verify(built.folder).differences == ()


def test_boxes_that_fit_both_stop_the_build_until_the_option_decides(tmp_path, out):
    with pytest.raises(cocoshard.CocoshardError, match="coco.json: '0.jpg' is 40 x 30") as error:
        build_coco(tmp_path, labelled(NEAR))
    assert "record  scaled to the picture: 5 x 3 pixels from (2, 2)" in str(error.value)
    assert "file    as it is written: 10 x 12 pixels from (4, 8)" in str(error.value)
    for frame, box in (("file", NEAR), ("record", NEAR_SCALED)):
        assert boxes_of(round_trip(tmp_path, labelled(NEAR), boxes_in=frame, strict=True)) == [box]
    cocoshard.add(out, tmp_path / "source", boxes_in="record")
    cocoshard.add(out, write_source(tmp_path / "source", labelled(NEAR, NEAR)))
    assert [row["objects"]["bbox"] for row in parquet_rows(out)] == [[NEAR_SCALED]] * 2


def test_a_masks_size_tells_and_shares_and_backgrounds_need_nothing(tmp_path):
    data = labelled(NEAR, segmentation=painted(NEAR, 80, 120))
    assert boxes_of(round_trip(tmp_path, data)) == [NEAR_SCALED]
    assert boxes_of(round_trip(tmp_path, labelled([0.25, 0.5, 0.5, 0.25]))) == [[10, 15, 20, 7.5]]
    assert round_trip(tmp_path, labelled(NEAR) | {"annotations": []}).column("width") == [40]


def test_a_size_within_two_percent_is_only_reported(tmp_path):
    files = {"images/0.jpg": picture(size=(400, 300))}
    built = round_trip(tmp_path, labelled(NEAR, size=(406, 300)), files)
    assert (boxes_of(built), built.result.problems) == ([NEAR], {"size-mismatch": 1})


def test_a_picture_that_was_turned_is_not_stretched(tmp_path):
    with pytest.raises(cocoshard.CocoshardError, match="turn it back"):
        build_coco(tmp_path, labelled([2, 30, 5, 9], size=(30, 40)))
    assert boxes_of(round_trip(tmp_path, labelled([30, 2, 9, 5], size=(30, 40)))) == [[30, 2, 9, 5]]


@pytest.mark.parametrize(("size", "shown"), [((160, 120), (40, 30)), ((120, 160), (30, 40))])
def test_the_shape_tells_which_way_up_a_resized_photograph_was_labelled(tmp_path, size, shown):
    files = {"images/0.jpg": picture(orientation=6)}
    built = round_trip(tmp_path, labelled(FAR, size=size), files, strict=True)
    assert (built.rows[0]["width"], built.rows[0]["height"]) == shown
    assert boxes_of(built) == [[10, 20, 5, 6]]


def test_a_curation_measures_and_exports_the_scaled_boxes(tmp_path):
    data = labelled([40, 80, 60, 104], [4, 8, 14, 20]) | {"bbox_format": "xyxy"}
    built = build_coco(tmp_path, data, max_side=20, min_box=4, drop_empty=True)
    assert boxes_of(built) == [[10, 10, 5, 3]]
    exported = json.loads((built.export() / "coco.json").read_text())
    assert (exported["images"][0]["width"], exported["annotations"][0]["bbox"]) == (
        20,
        [10, 10, 15, 13],
    )


def test_one_resized_picture_among_many_is_judged_by_itself(tmp_path):
    data = labelled(*[NEAR] * 300, size=(40, 30))
    data["images"][1] |= {"width": 80, "height": 120}
    data["annotations"][1]["bbox"] = FAR
    built = build_coco(tmp_path, data)
    assert boxes_of(built)[:3] == [NEAR, FAR_SCALED, NEAR]
    assert "were scaled" in built.result.details[0].message


@pytest.mark.parametrize(
    ("boxes", "form"),
    [([FAR, NEAR], None), ([[0.5, 2 / 3, 0.25, 0.2], [0.05, 1 / 15, 0.125, 0.1]], "xywhn")],
)
def test_another_programs_dataset(out, boxes, form):
    objects = [{"bbox": [box], "category": ["cat"], "points": [[40.0, 80.0]]} for box in boxes]
    columns = {"image_id": [0, 1], "image": [picture(0), picture(1)], "objects": objects}
    source = datasets.Dataset.from_dict(columns | {"width": [80] * 2, "height": [120] * 2})
    cocoshard.build(source, out, bbox_format=form or "xywh", strict=True)
    first, second = (row["objects"] for row in parquet_rows(out))
    assert first["bbox"] + second["bbox"] == [pytest.approx(FAR_SCALED), pytest.approx(NEAR_SCALED)]
    assert first["points"] == [[20, 20]]


def test_labelmes_masks_and_lines(tmp_path):
    Image.new("L", (20, 24), 1).save(file := io.BytesIO(), "PNG")
    shapes = [
        {
            "label": "a",
            "shape_type": "mask",
            "points": [[40, 80], [59, 103]],
            "mask": base64.b64encode(file.getvalue()).decode(),
        },
        {"label": "b", "shape_type": "line", "points": [[40, 80], [60, 104]]},
    ]
    label = {"imagePath": "a.jpg", "imageWidth": 80, "imageHeight": 120, "shapes": shapes}
    built = build_folder(
        write_files(tmp_path / "s", {"a.jpg": picture(), "a.json": label}), strict=True
    )
    assert built.objects["rle"][0] == painted(FAR_SCALED, 40, 30)["counts"]
    assert built.objects["points"][1] == [20, 20, 30, 26]
    assert cocoshard.verify(built.folder, against=built.source).differences == ()
