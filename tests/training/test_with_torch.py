"""The `torchvision` target, and `DataLoader`. Each test is skipped without its libraries.

With COCOSHARD_TEST_TORCH=1, as in CI, it is an error that torch is missing.
"""

import os
import pickle

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cocoshard
from cocoshard import DetectionDataset
from support.sources import CORPUS, annotation, coco, image, needs_corpus, write_source

if os.environ.get("COCOSHARD_TEST_TORCH"):
    import torch
else:
    torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def block(left, top, right, bottom):
    pixels = np.zeros((30, 40), np.uint8, order="F")
    pixels[top:bottom, left:right] = 1
    return pixels


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """An image with every kind of object, and one with none."""
    text = coco_mask.encode(block(30, 20, 40, 30))["counts"].decode()
    runs = {"counts": [63, *[10, 20] * 9, 10, 857], "size": [30, 40]}
    objects = [
        {"bbox": [2, 3, 10, 10], "segmentation": runs, "iscrowd": 1},
        {"bbox": [4, 5, 6, 8], "segmentation": [[4, 5, 10, 5, 10, 13, 4, 13]], "category_id": 3},
        {"bbox": [7, 7, 0, 4], "keypoints": [7, 7, 2, 7, 8, 2]},
        {"bbox": [30, 20, 10.6, 10], "segmentation": {"counts": text, "size": [30, 40]}},
        {"bbox": [2, 3, 10, 10], "segmentation": runs, "keypoints": [5, 6, 1, 0, 0, 0]},
        {"bbox": [15, 1, 20, 9], "keypoints": [16, 2, 2, 34, 9, 2]},
    ]
    records = [annotation(n, 1, **more) for n, more in enumerate(objects, 1)]
    folder = tmp_path_factory.mktemp("mixed")
    cocoshard.build(write_source(folder / "s", coco([image(1), image(2)], records)), folder / "out")
    return folder / "out"


BOXES = [[4, 5, 10, 13], [30, 20, 40, 30], [2, 3, 12, 13], [15, 1, 35, 10]]
MASKS = np.array([*(block(*box) for box in BOXES[:3]), block(0, 0, 0, 0)])
UNSEEN = [0, 0, 0]
POINTS = [[UNSEEN] * 2, [UNSEEN] * 2, [[5, 6, 1], UNSEEN], [[16, 2, 2], [34, 9, 2]]]


def test_the_target_has_aligned_tensors_of_the_detectors_types(mixed):
    rows = DetectionDataset(mixed, "train", "torchvision")
    (picture, target), (_, empty) = rows
    assert (rows.num_classes, picture.mode, target.pop("image_id")) == (3, "RGB", 1)
    assert {key: own.tolist() for key, own in target.items()} == {
        "boxes": BOXES,
        "labels": [2, 1, 1, 1],
        "masks": MASKS.tolist(),
        "keypoints": POINTS,
    }
    assert {key: (empty[key].shape, empty[key].dtype) for key in target} == {
        "boxes": ((0, 4), torch.float32),
        "labels": ((0,), torch.int64),
        "masks": ((0, 30, 40), torch.uint8),
        "keypoints": ((0, 2, 3), torch.float32),
    }
    images, _ = rows.collate([rows[0]])
    assert np.allclose(images[0].permute(1, 2, 0).numpy(), np.asarray(picture) / 255)


def test_a_dataset_of_boxes_has_no_other_shapes(tmp_path, out):
    cocoshard.build(write_source(tmp_path / "source"), out)
    _, target = DetectionDataset(out, "train", "torchvision")[0]
    assert target.keys() == {"boxes", "labels", "image_id"}


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_two_workers_give_each_row_once_across_a_commit(
    shared_sample, bucket, out, start, is_remote
):
    place, storage = bucket.url("out") if is_remote else out, {"storage_options": bucket.options}
    cocoshard.build(shared_sample, place, max_shard_size="100kB", **storage)
    rows = DetectionDataset(place, "train", "torchvision", **storage)
    loader = torch.utils.data.DataLoader(
        rows,
        batch_size=5,
        shuffle=True,
        num_workers=2,
        collate_fn=rows.collate,
        multiprocessing_context=start,
        persistent_workers=True,
        timeout=300,
    )
    truth = COCO(shared_sample / "annotations/instances_train.json")
    label_of = {id: label for label, id in enumerate(sorted(truth.cats), 1)}
    wanted = [
        (id, [label_of[own["category_id"]] for own in truth.imgToAnns[id] if not own["iscrowd"]])
        for id in truth.imgs
    ]

    def epoch():
        return sorted(
            (own["image_id"], own["labels"].tolist()) for _, batch in loader for own in batch
        )

    assert epoch() == sorted(wanted)
    cocoshard.curate(place, rename={"circle": "star"}, **storage)
    assert epoch() == sorted(wanted)


@pytest.mark.parametrize("name", ["sample", pytest.param("coco2017-tiny", marks=needs_corpus)])
@pytest.mark.parametrize("target", ["torchvision", "detr"])
def test_perfect_predictions_score_one(shared_sample, out, name, target):
    source = shared_sample if name == "sample" else CORPUS / name
    cocoshard.build(source, out)
    predictions = []
    for _, own in DetectionDataset(out, "validation", target):
        if target == "detr":
            boxes = np.array([found["bbox"] for found in own["annotations"]]).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            own |= {
                "boxes": boxes,
                "labels": [found["category_id"] for found in own["annotations"]],
            }
        predictions.append({**own, "scores": torch.ones(len(own["labels"]))})
    results = cocoshard.to_results(out, predictions, split="validation", target=target)
    truth = COCO(next(source.glob("annotations/instances_val*.json")))
    for kind in ("bbox", "segm") if target == "torchvision" else ("bbox",):
        evaluation = COCOeval(truth, truth.loadRes(results), kind)
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
        assert evaluation.stats[0] == pytest.approx(1), kind


def test_v2_transforms_move_boxes_masks_and_keypoints(mixed):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    doubled = v2.Compose([v2.ToImage(), v2.Resize((60, 80)), v2.Pad([3, 0, 0, 0])])
    rows = DetectionDataset(mixed, "train", "torchvision", doubled)
    picture, target = rows[0]
    assert (picture.shape, rows[1][1]["keypoints"].shape) == ((3, 60, 83), (0, 2, 3))
    assert np.array_equal(target["boxes"], np.array(BOXES) * 2 + [3, 0, 3, 0])
    assert np.array_equal(target["masks"][..., 3:], MASKS.repeat(2, 1).repeat(2, 2))
    assert target["keypoints"][2:].tolist() == [[[13, 12, 1], UNSEEN], [[35, 4, 2], [71, 18, 2]]]


def test_keypoints_follow_their_boxes_through_a_crop_and_stay_movable(mixed):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    picture, target = pickle.loads(pickle.dumps(DetectionDataset(mixed, "train", "torchvision")[0]))
    target["keypoints"] = target["keypoints"].clone()
    # This keeps x from 14 to 26, and then doubles it.
    steps = [v2.CenterCrop((30, 12)), v2.SanitizeBoundingBoxes(), v2.Resize((30, 24))]
    _, target = v2.Compose(steps)(picture, target)
    assert (target["boxes"].tolist(), len(target["masks"])) == ([[2, 1, 24, 10]], 1)
    assert target["keypoints"].tolist() == [[[4, 2, 2], UNSEEN]]


@needs_corpus
def test_albumentations_takes_every_target(mixed, out, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    cocoshard.build(CORPUS / "coco2017-tiny", out)
    for target, form in (("torchvision", "pascal_voc"), ("detr", "coco")):
        settings = albumentations.BboxParams(form, ["labels"])
        flip = albumentations.Compose([albumentations.HorizontalFlip(p=1)], settings)
        for place, split in ((mixed, "train"), (out, "train"), (out, "validation")):
            for picture, own in DetectionDataset(place, split, target):
                boxes = [a["bbox"] for a in own["annotations"]] if form == "coco" else own["boxes"]
                labels = list(range(len(boxes)))
                flipped = flip(image=np.asarray(picture), bboxes=np.array(boxes), labels=labels)
                assert len(flipped["bboxes"]) == len(boxes)
