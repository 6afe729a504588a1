"""A model's predictions as COCO's results."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import PathLike, StorageOptions, require_choice
from cocoshard.base.progress import progress, silenced
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record, id_text, is_int64, is_int_text
from cocoshard.base.workers import map_ahead
from cocoshard.dataset.features import schema_of
from cocoshard.dataset.manifest import CocoFile, Shard
from cocoshard.dataset.opening import Dataset, open_dataset
from cocoshard.exporting.coco import ExportIds
from cocoshard.exporting.export import LAYOUTS
from cocoshard.rows import rle
from cocoshard.rows.arrays import as_type
from cocoshard.rows.columns import SOURCE_NAME, Kind
from cocoshard.rows.labels import declared_categories, name_of, placeholder
from cocoshard.rows.records import RowExtra
from cocoshard.rows.shapes import finite_keypoints
from cocoshard.training.targets import FIRST_LABEL, Target, id_number, plain, require_target

_ID_COLUMNS = ("image_id", "extra", "width", "height", "objects.category", "objects.category_id")
_PREDICTION_KEYS = ("image_id", "labels", "scores")
_SHAPE_KEYS = ("boxes", "masks", "keypoints")


def to_results(
    dataset_path: PathLike,
    predictions: Iterable[Mapping[str, Any]],
    *,
    split: str | None = None,
    target: Target | None = None,
    layout: Literal["source", "coco", "roboflow"] | None = None,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """COCO results with the image and category ids of the truth file, for pycocotools to score.

    Args:
        dataset_path: A built dataset: a folder, an fsspec URL, or a name on the Hub.
        predictions: For each image, `{"image_id", "labels", "scores", "boxes"}`, with class
            indices and (x1, y1, x2, y2) boxes in pixels, as lists, arrays or tensors. It may
            have `masks` of shape (n, height, width) and `keypoints` of shape (n, k, 3) too, or in
            place of the boxes.
        split: The split that the images are in. Needed only if splits share image ids and give
            their classes different ones; without it, every split's ids are read.
        target: That of the `DetectionDataset` that the model learnt from. With `torchvision`, the
            labels start at 1.
        layout: Whose ids to give: the source's, or those of a whole export in this layout. It
            must be given for a dataset of several sources, and is otherwise `source`.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Returns:
        `{"image_id", "category_id", "bbox", "score"}` for each object, with its `segmentation`
        and `keypoints` if it has some, ready for `json.dump`.

    Example:
        >>> found = {"image_id": 25, "labels": [2], "scores": [0.9], "boxes": [[10, 10, 30, 40]]}
        >>> cocoshard.to_results("out", [found], split="validation")
        [{'image_id': 25, 'category_id': 5, 'bbox': [10.0, 10.0, 20.0, 30.0], 'score': 0.9}]
    """
    require_target(target)
    require_choice("layout", layout or "source", LAYOUTS)
    dataset = open_dataset(dataset_path, storage_options)
    names = [source.name for source in dataset.manifest.sources if not source.is_table]
    if layout is None and len(names) > 1:
        raise UsageError(
            f"{dataset.store.url} has the sources {listed(names)}, each with ids of its own. Give "
            'layout="coco" or "roboflow" to score against that export, or layout="source" to '
            "score one source's images against its own file."
        )
    layout = layout or "source"
    with silenced(quiet):
        ids = _TruthIds(dataset, split, layout)
    results, sources = [], set()
    for number, prediction in enumerate(predictions):
        found = _Prediction(prediction, number, len(ids.class_names), FIRST_LABEL[target])
        image, category_ids = ids.find(found.image_id, found.labels)
        sources.add(image.source)
        for category_id, result in zip(category_ids, found.results(image.shape), strict=True):
            results.append({"image_id": image.id, "category_id": category_id, **result})
    if layout == "source" and len(sources) > 1:
        raise UsageError(
            f"The predictions are for images of {listed(sorted(map(str, sources)))}, whose own ids "
            'would collide. Score one source at a time, or give layout="coco" and score against '
            "that export."
        )
    return results


class _TruthImage(NamedTuple):
    """An image as the truth file has it."""

    split: str
    # Its id, with the type that it has in the first of `files`.
    id: Any
    # The files that list it, with those that hold objects first.
    files: tuple[CocoFile, ...]
    # Its height and width.
    shape: tuple[int, int]
    source: str | None


class _TruthIds:
    """The ids that a source's files, or an export's, have for a dataset's images and classes."""

    def __init__(self, dataset: Dataset, split: str | None, layout: str) -> None:
        splits = dataset.splits(split)
        self._export = None if layout == "source" else ExportIds(dataset, splits, layout)
        self._where = f"the {split} split of {dataset.store.url}" if split else dataset.store.url
        self.class_names = dataset.manifest.class_names
        files = sorted(dataset.manifest.origin.files, key=_rank)
        self._files = {
            name: [file for file in files if not name or file.path.startswith(f"{name}/")]
            for name in dataset.manifest.origins
        }
        self._source_splits = dataset.indexing().source_splits
        sources = dataset.manifest.sources
        self._schemas = {source.name: schema_of(source.features) for source in sources}
        self._tables = dataset.tables()
        self._images: dict[int, list[_TruthImage]] = defaultdict(list)
        # By source and its split: how many objects have each class index and `category_id`.
        self._uses: dict[tuple[str | None, str], Counter[tuple[int, Any]]] = defaultdict(Counter)
        self._class_ids = cache(self._number_classes)
        shards = [shard for shards in splits.values() for shard in shards]
        found = map_ahead(partial(_id_columns, dataset), shards, dataset.store.threads)
        with progress("Reading ids", sum(shard.rows for shard in shards)) as advance:
            for shard, rows in zip(shards, found, strict=True):
                for row in rows:
                    self._add(shard.split, row)
                advance(shard.rows)

    def find(self, image_id: int | str, labels: list[int]) -> tuple[_TruthImage, list[Any]]:
        """Return a row's image, and the category id that its file has for each class index."""
        images = self._images.get(id_number(image_id))
        if not images:
            raise DatasetError(
                f"There is no image {shown(image_id)} in {self._where}. Give each prediction its "
                "row's image_id, and check the split."
            )
        # Splits that were numbered apart share ids, which matters only if their answers differ.
        first, *rest = (
            (i.id, [self._class_ids(i.files, i.source)[n] for n in labels]) for i in images
        )
        if any(other != first for other in rest):
            splits = listed(dict.fromkeys(image.split for image in images))
            raise DatasetError(
                f"{counted(len(images), 'image')} in {self._where} have the id {shown(image_id)}, "
                "and their files give different ids to it or its classes. Give the source's images "
                f"ids of their own, or say which with split=, one of {splits}."
            )
        return images[0], first[1]

    def _add(self, split: str, row: Record) -> None:
        extra, source = RowExtra.parse(row["extra"]), row.get(SOURCE_NAME)
        own_id = image_id = row["image_id"]
        labels, category_ids = row["objects.category"], row["objects.category_id"]
        if source:
            schema = self._schemas[source]
            written = (extra.ids or {}).get("image", image_id)
            own_id = as_type(written, schema.field("image_id").type)
            category_ids = as_type(category_ids, schema.field("objects").type["category_id"].type)
        source_split = extra.split_in_source(split, self._source_splits[source])
        listing = (f for f in self._files[source] if f.split == source_split)
        files = tuple(f for f in listing if not extra.image or f.role in extra.image)
        if self._export:
            own_id = self._export.image_id(image_id, split)
        elif (written := extra.source_image_id(files[0].role)) is not None:
            own_id = written
        image = _TruthImage(split, own_id, files, (row["height"], row["width"]), source)
        self._images[id_number(image_id)].append(image)
        self._uses[source, source_split].update(zip(labels, category_ids, strict=True))

    def _number_classes(self, files: Sequence[CocoFile], source: str | None) -> list[Any]:
        """Return each class's id in some files. Ids differ, or one would be scored as another."""
        if self._export:
            return [category["id"] for category in self._export.categories]
        uses = self._uses[source, files[0].split]
        offers = [pair for file in files for pair in self._declared(file, uses)]
        for label, own in uses:
            if own is not None and self.class_names[label] == placeholder(id_text(own)):
                offers.append((self.class_names[label], own))
        # A class that these files lack takes its id from the others, if that is free here.
        for file in sorted(self._files[source], key=lambda file: file.split != files[0].split):
            offers += self._declared(file, uses)
        ids: dict[str, Any] = {}
        owners: dict[str, str] = {}
        for name, own in offers:
            if owners.setdefault(id_text(own), name) == name:
                ids.setdefault(name, own)
        spare = 1 + max((int(text) for text in owners if is_int_text(text)), default=0)
        kind = str if offers and type(offers[0][1]) is str else int
        return [ids.get(name, kind(spare + label)) for label, name in enumerate(self.class_names)]

    def _declared(self, file: CocoFile, uses: Counter[tuple[int, Any]]) -> list[tuple[str, Any]]:
        """Return the name and id of each of a file's categories, the most used first.

        Roboflow declares an unused parent that may share a class's name.
        """
        counts = {(self.class_names[label], id_text(own)): n for (label, own), n in uses.items()}
        tables = self._tables.get(file.path, {})
        # The keys of a JSON object are text, whatever the annotations have.
        keyed = type(tables.get("categories")) is dict and "id" not in tables["categories"]
        used = {id_text(own): own for _, own in uses} if keyed else {}
        pairs: dict[str, tuple[str, Any]] = {}
        for text, category in declared_categories(tables):
            pairs.setdefault(text, (name_of(text, category), used.get(text, category["id"])))
        order = sorted(pairs, key=lambda text: -counts.get((pairs[text][0], text), 0))
        return [pairs[text] for text in order]


def _rank(file: CocoFile) -> int:
    """Order files so that instances come first, then panoptic data, then those without objects."""
    return 2 if file.task in ("captions", "image_info") else int(Kind.PANOPTIC in file.usual_for)


def _id_columns(dataset: Dataset, shard: Shard) -> list[Record]:
    columns = (*_ID_COLUMNS, SOURCE_NAME) if dataset.manifest.sources else _ID_COLUMNS
    rows = []
    for batch in dataset.batches(shard, columns):
        # An Arrow file gives all of an object's members, whichever are asked for.
        rows += pa.Table.from_batches([batch]).flatten().select(columns).to_pylist()
    return rows


class _Prediction:
    """One image's predictions, checked. Masks and keypoints are checked as they are converted."""

    def __init__(self, prediction: Any, number: int, classes: int, first: int) -> None:
        """Check the prediction with a `number` in its list, for `classes` labels from `first`."""
        given = prediction if isinstance(prediction, Mapping) else {}
        self._shapes = {key: given[key] for key in _SHAPE_KEYS if given.get(key) is not None}
        if not self._shapes or not given.keys() >= set(_PREDICTION_KEYS):
            raise UsageError(
                f"Prediction {number} is not a dict with image_id, labels, scores and boxes. Give "
                "a list with one such dict for each image."
            )
        image_id, labels, self._scores = (plain(given[key]) for key in _PREDICTION_KEYS)
        # The processors keep an id as a tensor of one.
        image_id = image_id[0] if type(image_id) is list and len(image_id) == 1 else image_id
        if type(image_id) is not str and not is_int64(image_id):
            raise UsageError(
                f"Prediction {number} has the image_id {shown(image_id)}. Give its row's."
            )
        self.image_id = image_id if type(image_id) is str else int(image_id)
        if "boxes" in self._shapes:
            self._shapes["boxes"] = plain(given["boxes"])
        boxes = self._shapes.get("boxes", [])
        are_boxes = type(boxes) is list and all(_are_numbers(b) and len(b) == 4 for b in boxes)
        if not (are_boxes and _are_numbers(labels) and _are_numbers(self._scores)):
            raise self._error(
                "needs labels and scores of shape (n,) and boxes of shape (n, 4), all finite "
                "numbers. NaN usually means that training diverged."
            )
        for key, values in {"scores": self._scores, **self._shapes}.items():
            if not isinstance(values, Sized) or len(values) != len(labels):
                raise self._error(
                    f"has {len(labels)} labels, {len(self._scores)} scores and {len(boxes)} boxes. "
                    f"Give as many {key} as labels."
                )
        if wrong := [label for label in labels if label not in range(first, first + classes)]:
            known = (
                f"torchvision's labels are 1 to {classes}. Leave out 0, which is the background"
                if first
                else f"the dataset's class indices are 0 to {classes - 1}. If the labels start at "
                '1, give target="torchvision"'
            )
            raise self._error(
                f"has the label {wrong[0]}, and {known}. If the model has labels of its own, map "
                "them by name."
            )
        self.labels = [int(label) - first for label in labels]

    def results(self, image_shape: tuple[int, int]) -> list[Record]:
        """Return each object's score, and those of its box, mask and keypoints that were given."""
        results: list[Record] = [{} for _ in self.labels]
        for result, (x1, y1, x2, y2) in zip(results, self._shapes.get("boxes", ()), strict=False):
            result["bbox"] = [float(x1), float(y1), float(x2 - x1), float(y2 - y1)]
        for result, mask in zip(results, self._shapes.get("masks", ()), strict=False):
            result["segmentation"] = self._encoded(mask, image_shape)
        for result, points in zip(results, self._shapes.get("keypoints", ()), strict=False):
            result["keypoints"] = self._flat(_array(points))
        return [r | {"score": float(s)} for r, s in zip(results, self._scores, strict=True)]

    def _encoded(self, mask: Any, shape: tuple[int, int]) -> Record:
        if isinstance(mask, Mapping) and {"counts", "size"} <= mask.keys():
            counts, size = plain(mask["counts"]), tuple(plain(mask["size"]))
            counts = counts.decode() if type(counts) is bytes else counts
        else:
            pixels = _array(mask)
            # Mask R-CNN gives each a channel of its own.
            size = pixels.shape[1:] if pixels.ndim == 3 and len(pixels) == 1 else pixels.shape
            if pixels.size and not pixels.min() >= 0:
                raise self._error("has a mask with NaN or logits. Give booleans or probabilities.")
            counts = rle.mask_runs((pixels > 0.5).reshape(size)).tolist()
        if size != shape:
            raise self._error(
                f"has a mask of shape {size}, and the image has {shape}. Resize it to the row's "
                "height and width."
            )
        return {"size": list(shape), "counts": rle.compressed(counts)}

    def _flat(self, points: npt.NDArray[Any]) -> list[float]:
        if points.ndim == 2 and points.shape[1] == 2:
            points = np.column_stack([points, np.ones(len(points))])
        if points.size % 3 or points.shape[1:] not in ((), (3,)) or not points.ndim:
            raise self._error("needs keypoints of shape (n, k, 3), (n, k, 2) or (n, 3k).")
        return finite_keypoints(points.astype(np.float64).ravel().tolist())

    def _error(self, fault: str) -> UsageError:
        return UsageError(f"The prediction for image {shown(self.image_id)} {fault}")


def _array(value: Any) -> npt.NDArray[Any]:
    """Return a value as an array of numbers, or NaN if it is none."""
    if hasattr(value, "detach"):  # A tensor, perhaps on another device.
        value = value.detach().cpu().float()
    with suppress(ValueError, TypeError):
        array = np.asarray(value if hasattr(value, "__array__") else plain(value))
        if array.dtype.kind in "buif":
            return array
    return np.array(np.nan)


def _are_numbers(values: Any) -> bool:
    return type(values) is list and all(
        type(value) in (int, float) and math.isfinite(value) for value in values
    )
