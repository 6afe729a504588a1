"""A model's predictions as COCO results."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.progress import silenced
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record, is_int64
from cocoshard.dataset.opening import open_dataset
from cocoshard.training.source_ids import SourceIds
from cocoshard.training.targets import plain

_KEYS = ("image_id", "labels", "scores", "boxes")


def to_results(
    dataset_path: PathLike,
    predictions: Iterable[Mapping[str, Any]],
    *,
    split: str | None = None,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """COCO results with the source's own image and category ids, for pycocotools to score.

    Args:
        dataset_path: A built dataset: a folder, an fsspec URL, or a name on the Hub.
        predictions: For each image, `{"image_id", "labels", "scores", "boxes"}`, with class
            indices and (x1, y1, x2, y2) boxes in pixels, as lists, arrays or tensors.
        split: The split that the images are in. Needed only if splits share image ids and give
            their classes different ones; without it, every split's ids are read.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Returns:
        `{"image_id", "category_id", "bbox", "score"}` for each box, ready for `json.dump`.

    Example:
        >>> found = {"image_id": 25, "labels": [2], "scores": [0.9], "boxes": [[10, 10, 30, 40]]}
        >>> cocoshard.to_results("out", [found], split="validation")
        [{'image_id': 25, 'category_id': 5, 'bbox': [10.0, 10.0, 20.0, 30.0], 'score': 0.9}]
    """
    dataset = open_dataset(dataset_path, storage_options)
    with silenced(quiet):
        ids = SourceIds(dataset, split)
    where = f"the {split} split of {dataset.store.url}" if split else dataset.store.url
    results = []
    for number, prediction in enumerate(predictions):
        image_id, labels, scores, boxes = _checked(prediction, number, len(ids.class_names))
        own_id, category_ids = _own_ids(ids, image_id, labels, where)
        for category_id, score, (x1, y1, x2, y2) in zip(category_ids, scores, boxes, strict=True):
            box = [float(x1), float(y1), float(x2 - x1), float(y2 - y1)]
            found = {"category_id": category_id, "bbox": box, "score": float(score)}
            results.append({"image_id": own_id, **found})
    return results


def _own_ids(ids: SourceIds, image_id: Any, labels: list[int], where: str) -> tuple[Any, list[Any]]:
    images = ids.images(image_id)
    if not images:
        raise DatasetError(
            f"There is no image {shown(image_id)} in {where}. Give each prediction its row's "
            "image_id, and check the split."
        )
    first, *rest = ((i.id, list(map(ids.category_ids(i).__getitem__, labels))) for i in images)
    if any(other != first for other in rest):
        splits = list(dict.fromkeys(image.split for image in images))
        remedy = (
            f"Say which with split=, one of {listed(splits)}."
            if len(splits) > 1
            else "Give the source's images ids of their own, or keep its splits apart."
        )
        raise DatasetError(
            f"{counted(len(images), 'image')} in {where} have the id {shown(image_id)}, and their "
            f"files give different ids to it or its classes. {remedy}"
        )
    return first


def _checked(prediction: Any, number: int, classes: int) -> tuple[Any, list[int], Any, Any]:
    if not isinstance(prediction, Mapping) or any(key not in prediction for key in _KEYS):
        raise UsageError(
            f"Prediction {number} is not a dict with {listed(_KEYS)}. Give a list with one such "
            "dict for each image."
        )
    values: Record = {key: plain(prediction[key]) for key in _KEYS}
    image_id, labels, scores, boxes = values.values()
    # The processors keep an id as a tensor of one.
    image_id = image_id[0] if type(image_id) is list and len(image_id) == 1 else image_id
    if type(image_id) is not str and not is_int64(image_id):
        raise UsageError(f"Prediction {number} has the image_id {shown(image_id)}. Give its row's.")
    about = f"The prediction for image {shown(image_id)}"
    are_boxes = type(boxes) is list and all(_are_numbers(box) and len(box) == 4 for box in boxes)
    if not (are_boxes and _are_numbers(labels) and _are_numbers(scores)):
        raise UsageError(
            f"{about} needs labels and scores of shape (n,) and boxes of shape (n, 4), all finite "
            "numbers. NaN usually means that training diverged."
        )
    if not len(labels) == len(scores) == len(boxes):
        raise UsageError(
            f"{about} has {len(labels)} labels, {len(scores)} scores and {len(boxes)} boxes. "
            "Give as many of each."
        )
    if wrong := [label for label in labels if label not in range(classes)]:
        raise UsageError(
            f"{about} has the label {wrong[0]}, and the dataset's class indices are 0 to "
            f"{classes - 1}. If the model has labels of its own, map them to the dataset's by name."
        )
    image_id = image_id if type(image_id) is str else int(image_id)
    return image_id, list(map(int, labels)), scores, boxes


def _are_numbers(values: Any) -> bool:
    return type(values) is list and all(
        type(value) in (int, float) and math.isfinite(value) for value in values
    )
