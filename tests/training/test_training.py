"""From rows to a trainer's targets, and from predictions back to the source's ids."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cocoshard
from cocoshard import CocoshardError, to_annotations, to_masks, to_results
from support.readers import parquet_rows
from support.roundtrip import Built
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

# pycocotools' own use of NumPy.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

SQUARE = [2, 3, 12, 3, 12, 13, 2, 13]
BLOCK = np.zeros((30, 40), bool)
BLOCK[3:13, 2:12] = True
RUNS = [63, *[10, 20] * 9, 10, 857]
COMPRESSED = coco_mask.encode(np.asfortranarray(BLOCK, np.uint8))["counts"].decode()
NOTHING = np.zeros_like(BLOCK)


class Tensor:
    """Like torch's on a GPU or with a gradient: only `tolist` works."""

    def __init__(self, values):
        self._values = values

    def tolist(self):
        return self._values


def row_with(tmp_path, *annotations):
    records = [annotation(n, 1, **more) for n, more in enumerate(annotations, 1)]
    cocoshard.build(write_source(tmp_path / "source", coco([image(1)], records)), tmp_path / "out")
    return parquet_rows(tmp_path / "out", "train")[0]


def as_the_processor_does(segmentation):
    pixels = coco_mask.decode(coco_mask.frPyObjects(segmentation, 30, 40))
    return pixels.reshape(30, 40, -1).any(axis=2)


def true_boxes(rows):
    for row in rows:
        objects = to_annotations(row)["annotations"]
        boxes = np.array([found["bbox"] for found in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([found["category_id"] for found in objects])
        scores = np.ones(len(labels))
        yield {"image_id": row["image_id"], "labels": labels, "scores": scores, "boxes": boxes}


def mean_average_precision(file, results):
    truth = COCO(file)
    evaluation = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def guess(image_id, *labels, **changes):
    found = {"labels": labels, "scores": [0.5] * len(labels), "boxes": [[1, 2, 4, 8]] * len(labels)}
    return {"image_id": image_id, **found, **changes}


def ids_for(folder, image_id, *names, **options):
    """The image's id, and the id of each named class."""
    labels = map(Built(None, folder, None).names.index, names)
    results = to_results(folder, [guess(image_id, *labels)], **options)
    return results[0]["image_id"], [result["category_id"] for result in results]


def file_of(ids, categories, used):
    """Images, categories from their ids and names, and an object of each `used` id."""
    records = [annotation(n, ids[0], category_id=own) for n, own in enumerate(used)]
    table = [{"id": own, "name": name} for own, name in categories.items()]
    return coco([image(own) for own in ids], records) | {"categories": table}


def build_splits(tmp_path, options=None, **splits):
    for split, data in splits.items():
        files = {record["file_name"]: picture(n) for n, record in enumerate(data["images"])}
        write_files(tmp_path / "source" / split, {"_annotations.coco.json": data, **files})
    cocoshard.build(tmp_path / "source", tmp_path / "out", **(options or {}))
    return tmp_path / "out"


def check_against_pycocotools(folder, split, file):
    truth, rows = COCO(file), parquet_rows(folder, split)
    compared = 0
    for row in rows:
        for own_id, mask in zip(row["objects"]["id"], to_masks(row), strict=True):
            assert np.array_equal(mask, truth.annToMask(truth.anns[own_id]))
            compared += 1
    assert compared == len(truth.anns)
    results = to_results(folder, true_boxes(rows), split=split)
    assert mean_average_precision(file, results) == pytest.approx(1)


def test_the_sample_agrees_with_pycocotools(shared_sample, shared_dataset):
    file = shared_sample / "annotations/instances_train.json"
    check_against_pycocotools(shared_dataset, "train", file)


@needs_corpus
def test_real_coco_agrees_with_pycocotools(out):
    source = CORPUS / "coco2017-tiny"
    cocoshard.build(source, out)
    for split, name in (("train", "train2017"), ("validation", "val2017")):
        check_against_pycocotools(out, split, source / f"annotations/instances_{name}.json")


MASKS = {
    "polygon": ([SQUARE], BLOCK),
    "list RLE": ({"counts": RUNS, "size": [30, 40]}, BLOCK),
    "compressed RLE": ({"counts": COMPRESSED, "size": [30, 40]}, BLOCK),
    "RLE without its last run": ({"counts": RUNS[:-1], "size": [30, 40]}, BLOCK),
    "smaller RLE": ({"counts": [0, 3, 9], "size": [3, 4]}, np.tile(np.arange(40) < 10, (30, 1))),
    "vast RLE": ({"counts": [0, 2**32 - 1], "size": [2**16 - 1, 2**16 + 1]}, ~NOTHING),
    "RLE that is too long": ({"counts": [0, 5000], "size": [30, 40]}, NOTHING),
    "RLE that is not RLE": ({"counts": "~é~", "size": [30, 40]}, NOTHING),
    "no mask": ([], NOTHING),
    "a line first": ([[1, 1, 5, 5], SQUARE], BLOCK),
    "only a point": ([[1, 1]], NOTHING),
    "an odd number": ([[*SQUARE, 7]], BLOCK),
    "not a number": ([[1, 1, float("nan"), 5, 9, 9], SQUARE], BLOCK),
    "vast polygon": ([[-1e300, -1e300, 1e300, -1e300, 0, 1e300]], ~NOTHING),
    "far corner": ([[0, 0, 1e12, 0, 0, 10]], np.tile(np.arange(30)[:, None] < 10, (1, 40))),
}


@pytest.mark.parametrize("case", MASKS)
def test_every_form_of_mask(case, tmp_path):
    segmentation, expected = MASKS[case]
    row = row_with(tmp_path, {"segmentation": segmentation}, {"segmentation": [SQUARE]})
    masks = to_masks(row)
    assert masks.dtype == bool
    assert np.array_equal(masks, [expected, BLOCK])
    target = to_annotations(row)["annotations"][0]
    assert np.array_equal(as_the_processor_does(target["segmentation"]), expected)


def test_crowds_and_boxes_of_no_size_are_not_targets_but_keep_their_masks(tmp_path):
    others = [{"iscrowd": 1}, {"bbox": [1, 1, 0, 5]}, {"bbox": [1, 1, float("nan"), 5]}]
    row = row_with(tmp_path, *({"segmentation": [SQUARE], **o} for o in others), {"category_id": 3})
    [target] = to_annotations(row)["annotations"]
    assert (target["id"], target["category_id"], target["bbox"]) == (4, 1, [1, 2, 10, 12.5])
    assert np.array_equal(to_masks(row), [BLOCK, BLOCK, BLOCK, NOTHING])


def test_keypoints_are_padded_to_one_length(tmp_path):
    row = row_with(tmp_path, {}, {"keypoints": [1, 2, 2]}, {"keypoints": [1, 2, 2, 3, 4, 1]})
    points = [target["keypoints"] for target in to_annotations(row)["annotations"]]
    assert points == [[0] * 6, [1, 2, 2, 0, 0, 0], [1, 2, 2, 3, 4, 1]]


def test_an_image_with_no_objects(tmp_path):
    row = row_with(tmp_path)
    assert to_annotations(row) == {"image_id": 1, "annotations": []}
    assert to_masks(row).shape == (0, 30, 40)


def test_a_dataset_without_masks(tmp_path):
    row = row_with(tmp_path, {})
    assert not {"segmentation", "keypoints"} & to_annotations(row)["annotations"][0].keys()
    with pytest.raises(CocoshardError, match="has no masks"):
        to_masks(row)


@pytest.mark.parametrize("form", [None, "numpy"])
def test_rows_as_datasets_gives_them(form, shared_dataset):
    split = cocoshard.load_dataset(shared_dataset, split="train")
    for row, stored in zip(
        split.with_format(form), parquet_rows(shared_dataset, "train"), strict=True
    ):
        # NumPy's format holds coordinates as float32, which moves a few pixels of an edge.
        masks = to_masks(stored)
        assert (to_masks(row) != masks).sum() <= (0.01 * masks.sum() if form else 0)
        targets, expected = json.loads(json.dumps(to_annotations(row))), to_annotations(stored)
        assert [t["id"] for t in targets["annotations"]] == [
            t["id"] for t in expected["annotations"]
        ]
    with pytest.raises(CocoshardError, match="this is a batch"):
        to_annotations(split.with_format(form)[:2])


def test_rows_that_were_cut_up_get_an_error(shared_dataset):
    row = parquet_rows(shared_dataset, "train")[0]
    with pytest.raises(CocoshardError, match="no 'objects'"):
        to_annotations({"image_id": 1})
    with pytest.raises(CocoshardError, match="image 1 differ in length"):
        to_masks({**row, "objects": {**row["objects"], "bbox": []}})


@pytest.mark.parametrize("wrap", [list, np.array, Tensor])
def test_results_from_lists_arrays_and_tensors(wrap, shared_dataset):
    values = {"image_id": [25], "labels": [3], "scores": [0.25], "boxes": [[1, 2, 4, 8]]}
    nothing = {"image_id": [26], "labels": [], "scores": [], "boxes": []}
    predictions = ({k: wrap(v) for k, v in each.items()} for each in (values, nothing))
    assert json.dumps(to_results(shared_dataset, predictions, split="val")) == (
        '[{"image_id": 25, "category_id": 9, "bbox": [1.0, 2.0, 3.0, 6.0], "score": 0.25}]'
    )


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_splits_that_number_their_classes_differently(form, tmp_path):
    train = file_of([1], {1: "cat", 2: "dog", 3: "emu", 7: "fox"}, [1, 2, 3, 7])
    valid = file_of([1], {1: "dog", 2: "cat", 3: "owl"}, [1])
    out = build_splits(tmp_path, {"format": form}, train=train, valid=valid)
    assert ids_for(out, 1, "cat", "dog", "emu", split="train") == (1, [1, 2, 3])
    # The cat has no object here. The emu's id is the owl's here, and the fox's is free.
    _, [cat, dog, emu, fox] = ids_for(out, 1, "cat", "dog", "emu", "fox", split="validation")
    assert (cat, dog, fox) == (2, 1, 7)
    assert emu not in (1, 2, 3, 7)
    with pytest.raises(CocoshardError, match="split=, one of train, validation"):
        ids_for(out, 1, "cat")


def test_a_resplit_dataset_gives_the_ids_of_each_image_s_own_file(tmp_path):
    train = file_of(range(1, 9), {1: "cat", 2: "dog"}, [1])
    valid = file_of([20], {1: "dog", 2: "cat"}, [1])
    out = build_splits(tmp_path, {"split_ratios": "train=.5,val=.5"}, train=train, valid=valid)
    found = {
        row["image_id"]: ids_for(out, row["image_id"], "cat", split="validation")[1]
        for row in parquet_rows(out, "validation")
    }
    assert found.pop(20) == [2]
    assert list(found.values()) == [[1]] * 4


def test_ids_keep_their_json_types(tmp_path):
    train = file_of([7, "8", "frame-a"], {1: "cat"}, [1])
    out = build_splits(tmp_path, train=train, valid=file_of(["7"], {"1": "cat"}, ["1"]))
    numbers = [to_annotations(row)["image_id"] for row in parquet_rows(out, "train")]
    assert np.array(numbers).dtype == np.int64
    for given in (numbers, ["7", "8", "frame-a"]):
        found = [ids_for(out, own, "cat", split="train") for own in given]
        assert found == [(7, [1]), ("8", [1]), ("frame-a", [1])]
    assert ids_for(out, "7", "cat", split="validation") == ("7", ["1"])


def test_a_name_with_two_ids_gets_the_one_in_use(tmp_path):
    out = build_splits(tmp_path, train=file_of([1], {0: "cat", 1: "cat"}, [1, 5]))
    assert ids_for(out, 1, "cat", "unknown-5") == (1, [1, 5])


def test_instance_ids_win_over_panoptic_ones(tmp_path, out):
    segment = {"id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "area": 81, "iscrowd": 0}
    record = {"image_id": 1, "file_name": "1.png", "segments_info": [segment]}
    panoptic = file_of([1], {1: "sky", 2: "cat", 9: "sea"}, []) | {"annotations": [record]}
    files = {"panoptic.json": panoptic, "panoptic/1.png": picture(format="PNG")}
    cocoshard.build(write_source(tmp_path / "source", coco([image(1)]), files), out)
    _, [cat, dog, sea, sky] = ids_for(out, 1, "cat", "dog", "sea", "sky")
    assert (cat, dog, sea) == (1, 3, 9)
    assert sky not in (1, 3, 9)


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([guess(1, 0)], "no image 1 in the test split"),
        ([guess(40, 4)], "label 4, and the dataset's class indices are 0 to 3"),
        ([guess(40, -1)], "label -1"),
        ([guess(40, 0.5)], "label 0.5"),
        ([guess(40, 0, scores=[])], "1 labels, 0 scores and 1 boxes"),
        ([guess(40, 0, boxes=[1, 2, 3, 4])], r"shape \(n, 4\)"),
        ([guess(40, 0, scores=[float("nan")])], "diverged"),
        ([guess([39, 40], 0)], r"image_id \[39, 40\]"),
        (guess(40, 0), "not a dict with image_id"),
    ],
)
def test_wrong_predictions_get_an_error(predictions, message, shared_dataset):
    with pytest.raises(CocoshardError, match=message):
        to_results(shared_dataset, predictions, split="test")


def test_torchvision_s_labels_start_at_one(shared_dataset):
    ids = [
        r["category_id"] for r in to_results(shared_dataset, [guess(3, 1, 3)], target="torchvision")
    ]
    assert ids == [1, 5]
    for labels, target, message in (
        ([0], "torchvision", "labels are 1 to 4. Leave out 0, which is the background"),
        ([4], "detr", 'give target="torchvision"'),
        ([1], "yolo", "one of torchvision, detr"),
    ):
        with pytest.raises(CocoshardError, match=message):
            to_results(shared_dataset, [guess(3, *labels)], target=target)


def test_results_for_a_dataset_on_s3(shared_sample, bucket):
    cocoshard.build(shared_sample, f"s3://{bucket.name}/coco", storage_options=bucket.options)
    found = to_results(f"s3://{bucket.name}/coco", [guess(3, 2)], storage_options=bucket.options)
    assert found[0]["category_id"] == 5


def test_nothing_heavy_is_imported():
    code = "import sys, cocoshard as c; c.DetectionDataset, c.to_results; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "datasets"}.intersection(modules)


def perfect(rows):
    for row in rows:
        objects = row["objects"]
        kept = [n for n, is_crowd in enumerate(objects["iscrowd"]) if not is_crowd]
        boxes = np.array(objects["bbox"]).reshape(-1, 4)[kept]
        boxes[:, 2:] += boxes[:, :2]
        length = max(map(len, objects["keypoints"]), default=0) or 51
        points = [objects["keypoints"][n] or [0] * length for n in kept]
        yield {
            "image_id": row["image_id"],
            "labels": np.array(objects["category"], int)[kept],
            "scores": np.ones(len(kept)),
            "boxes": boxes,
            "masks": to_masks(row)[kept],
            "keypoints": np.array(points).reshape(len(kept), length // 3, 3),
        }


@needs_corpus
@pytest.mark.parametrize(
    ("layout", "instances", "poses"),
    [
        (
            "source",
            "annotations/instances_val2017.json",
            "annotations/person_keypoints_val2017.json",
        ),
        ("coco", "annotations/instances_val.json", "annotations/person_keypoints_val.json"),
        ("roboflow", "valid/_annotations.coco.json", "valid/_annotations.coco.json"),
    ],
)
def test_perfect_boxes_masks_and_keypoints_score_one(tmp_path, out, layout, instances, poses):
    folder = CORPUS / "coco2017-tiny"
    cocoshard.build(folder, out)
    if layout != "source":
        folder = tmp_path / "export"
        cocoshard.export(out, folder, layout=layout, no_images=True)
    predictions = perfect(parquet_rows(out, "validation"))
    results = json.dumps(to_results(out, predictions, split="validation", layout=layout))
    for kind, file in (("bbox", instances), ("segm", instances), ("keypoints", poses)):
        truth, found = COCO(folder / file), json.loads(results)
        if kind == "keypoints":  # A model says nothing of a person with no point to be seen.
            found = [result for result in found if any(result["keypoints"])]
        evaluation = COCOeval(truth, truth.loadRes(found), kind)
        if kind == "keypoints":
            evaluation.params.catIds = truth.getCatIds(catNms=["person"])
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
        assert evaluation.stats[0] == pytest.approx(1), kind


@pytest.mark.parametrize(
    ("layout", "file"),
    [("coco", "annotations/instances_train.json"), ("roboflow", "train/_annotations.coco.json")],
)
def test_results_have_an_exports_ids_where_it_renumbers(tmp_path, out, layout, file):
    categories = [{"id": "x", "name": "cat"}, {"id": "y", "name": "dog"}]
    records = [
        annotation(n, id, category_id=c, bbox=[9 * n, 2, 5, 5])
        for n, (id, c) in enumerate(["by", "ax"])
    ]
    cocoshard.build(
        write_source(
            tmp_path / "s", coco([image("b"), image("a")], records, categories=categories)
        ),
        out,
    )
    cocoshard.export(out, tmp_path / "e", layout=layout)
    results = to_results(out, true_boxes(reversed(parquet_rows(out))), layout=layout)
    assert mean_average_precision(tmp_path / "e" / file, results) == pytest.approx(1)


@pytest.mark.parametrize(
    "mask",
    [
        BLOCK,
        BLOCK[None] * 0.9 + 0.05,
        Tensor(BLOCK.tolist()),
        {"counts": COMPRESSED.encode(), "size": [30, 40]},
    ],
)
def test_masks_and_keypoints_are_encoded(tmp_path, out, mask):
    row_with(tmp_path, {})
    found = {
        "image_id": 1,
        "labels": [0],
        "scores": [1],
        "masks": [mask],
        "keypoints": [[[3, 4], [np.nan, 1]]],
    }
    assert to_results(out, [found]) == [
        {
            "image_id": 1,
            "category_id": 1,
            "segmentation": {"size": [30, 40], "counts": COMPRESSED},
            "keypoints": [3, 4, 1, 0, 0, 0],
            "score": 1,
        }
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": [BLOCK.T]}, r"shape \(40, 30\), and the image has \(30, 40\)"),
        ({"masks": [BLOCK * 9.0 - 4]}, "logits"),
        ({"masks": [BLOCK, BLOCK]}, "as many masks"),
        ({"keypoints": [[1, 2, 3, 4]]}, "keypoints of shape"),
    ],
)
def test_masks_and_keypoints_that_do_not_fit(tmp_path, out, change, message):
    row_with(tmp_path, {})
    with pytest.raises(CocoshardError, match=message):
        to_results(out, [guess(1, 0, **change)])


def test_a_target_is_clipped_to_its_image_and_has_a_size(tmp_path):
    boxes = [
        [30, 10, 10.6, 20],
        [-2, -3, 6, 40],
        [40, 5, 3, 3],
        [5, -4, 3, 4],
        [39.9999999, 5, 3, 3],
        [0.1, 0.2, 0.3, 0.7],
    ]
    row = row_with(tmp_path, *({"bbox": box, "area": 210} for box in boxes))
    assert [(found["bbox"], found["area"]) for found in to_annotations(row)["annotations"]] == [
        ([30, 10, 10, 20], 200),
        ([0, 0, 4, 30], 120),
        ([0.1, 0.2, 0.3, 0.7], 210),
    ]
