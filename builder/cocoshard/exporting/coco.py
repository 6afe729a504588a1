"""The layouts `coco` and `roboflow`: COCO as tools expect it, whatever the source's quirks."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from cocoshard.base.values import Record, dumps, id_text, is_int_text, same, without
from cocoshard.dataset.manifest import Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.exporting.writer import (
    EncodedRows,
    Encoder,
    FinalFiles,
    ImageFile,
    Writer,
    table_row,
)
from cocoshard.rows.arrays import each_object, rows_of, to_values
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.labels import declared_categories, name_of
from cocoshard.rows.records import RowExtra
from cocoshard.rows.restore import implied_record
from cocoshard.rows.rle import rle_size
from cocoshard.rows.shapes import (
    count_labelled,
    finite_keypoints,
    is_polygon,
    rotation_in,
    without_declaration,
)
from cocoshard.sources.files.image_names import PlainNames

_TASKS = ("captions", "instances", "panoptic", "person_keypoints")
_KEYPOINT_KEYS = ("keypoints", "num_keypoints")


class ExportIds:
    """The ids that a normalised layout gives. `to_results` uses it too, and so agrees.

    Rows must be asked about in their order, since new ids run from 1.
    """

    def __init__(self, dataset: Dataset, splits: dict[str, list[Shard]], layout: str) -> None:
        # rfdetr, which reads Roboflow's layout, takes a category's id for its class index.
        self.categories = category_table(dataset, keep_ids=layout == "coco")
        self._renumbered = cache(lambda split: _renumbered(dataset, splits[split]))
        self._given: Counter[str] = Counter()

    def image_id(self, own_id: Any, split: str) -> int:
        if "images" in self._renumbered(split):
            return self._take(f"images of {split}", 1)
        return int(own_id)

    def new_object_ids(self, count: int, split: str) -> int | None:
        """Give the first of so many new ids, or None if the split's objects keep their own."""
        if "objects" in self._renumbered(split):
            return self._take(f"objects of {split}", count)
        return None

    def new_caption_ids(self, count: int) -> int:
        """Give the first of so many new ids."""
        return self._take("captions", count)

    def _take(self, series: str, count: int) -> int:
        self._given[series] += count
        return self._given[series] - count + 1


def _renumbered(dataset: Dataset, shards: list[Shard]) -> set[str]:
    """Find which of a split's `images` and `objects` have ids that pycocotools cannot use."""
    images, objects = [], []
    for shard in shards:
        for batch in dataset.batches(shard, ["image_id", "objects.id"]):
            images.append(batch["image_id"])
            objects.append(pa.concat_arrays([batch["objects"].field("id").flatten()]))
    # It takes a match with annotation 0 for no match.
    kinds = (("images", images, 0), ("objects", objects, 1))
    return {kind for kind, ids, lowest in kinds if not _are_usable(pa.concat_arrays(ids), lowest)}


def _are_usable(ids: pa.Array, lowest: int) -> bool:
    if ids.type != pa.int64():
        return False
    numbers = np.sort(ids.to_numpy())
    # pycocotools keeps ids in float64.
    return bool(
        (numbers[1:] > numbers[:-1]).all() & ((numbers >= lowest) & (numbers < 2**53)).all()
    )


class CocoWriter(Writer):
    """Writes normalised COCO.

    The layout `coco` has `annotations/<task>_<split>.json` and a folder of images for each split.
    `roboflow` has `<split>/_annotations.coco.json` beside the images, with objects only.
    """

    def __init__(
        self,
        dataset: Dataset,
        workspace: str,
        splits: dict[str, list[Shard]],
        layout: str,
        folder: str = "",
    ) -> None:
        super().__init__(dataset, workspace, folder)
        self._ids, self._names = ExportIds(dataset, splits, layout), PlainNames()
        self._licenses, license_ids = _license_table(dataset)
        self._encoder = _CocoEncoder(dataset, layout, self._ids.categories, license_ids)
        self._paths = sorted({self._encoder.path(t, split) for split in splits for t in _TASKS})

    def encoder(self, batch: pa.RecordBatch, split: str) -> Encoder:
        ids = self._ids
        captions = batch["captions"].flatten() if "captions" in batch.schema.names else ()
        return partial(
            self._encoder.encode,
            split,
            list(map(self._names.of, to_values(batch["image"].field("path")))),
            [ids.image_id(own, split) for own in to_values(batch["image_id"])],
            ids.new_object_ids(len(batch["objects"].field("id").flatten()), split),
            ids.new_caption_ids(len(captions)),
        )

    def final_paths(self) -> Iterable[str]:
        return self._paths

    def final_files(self) -> FinalFiles:
        infos = (tables.get("info") for tables in self.dataset.tables().values())
        members = {
            "info": without_declaration(next((info for info in infos if type(info) is dict), {})),
            "licenses": self._licenses,
            "categories": self._ids.categories,
            "images": [],
            "annotations": [],
        }
        files: FinalFiles = {}
        for path in self._paths:
            if (path, "images") in self._spools:
                # pycocotools fails on captions beside categories.
                omitted = ["categories"] if path.startswith("annotations/captions_") else []
                files[path] = self._json_file(path, without(members, omitted))
        return files | self._table_file()


class _CocoEncoder:
    """Makes the normalised records of rows. It is small, since it goes to other processes."""

    def __init__(
        self,
        dataset: Dataset,
        layout: str,
        categories: list[Record],
        license_ids: dict[tuple[str, str], int] | None,
    ) -> None:
        manifest = dataset.manifest
        self._origin = replace(manifest.origin, files=(), notes=())
        self._is_roboflow, self._has_sources = layout == "roboflow", bool(manifest.sources)
        self._has_keypoints = "keypoints" in manifest.features["objects"]["feature"]
        self._license_ids = license_ids
        # These two are by class index.
        self._category_ids = [category["id"] for category in categories]
        names = (category.get("keypoints") for category in categories)
        self._keypoint_counts = [len(own) if type(own) is list else 0 for own in names]
        # LVIS lists, for each image, the classes that it lacks or has only some of.
        self._id_lists = [key for key in self._origin.image_keys if key.endswith("category_ids")]
        self._new_ids = _new_category_ids(dataset, categories) if self._id_lists else {}

    def folder(self, split: str) -> str:
        if split != "validation":
            return split
        return "valid" if self._is_roboflow else "val"

    def path(self, task: str, split: str) -> str:
        if self._is_roboflow:
            return f"{self.folder(split)}/_annotations.coco.json"
        return f"annotations/{task}_{self.folder(split)}.json"

    def encode(
        self,
        split: str,
        names: list[str],
        image_ids: list[int],
        first_object: int | None,
        first_caption: int,
        batch: pa.RecordBatch,
    ) -> EncodedRows:
        """Encode a batch. With no `first_object`, the objects keep their ids."""
        encoded, paths = EncodedRows(), {task: self.path(task, split) for task in _TASKS}
        object_ids, caption_ids = itertools.count(first_object or 0), itertools.count(first_caption)
        for n, (row, name, image_id) in enumerate(
            zip(rows_of(batch), names, image_ids, strict=True)
        ):
            image, objects = self._image(row, image_id, name), self._annotations(row, "objects")
            for record in objects:
                if first_object is not None:
                    record["id"] = next(object_ids)
                record["image_id"] = image_id
            by_task = {"instances": objects}
            if not self._is_roboflow:
                by_task |= self._other_tasks(row, image, objects, caption_ids)
            for task, annotations in by_task.items():
                encoded.add_records(paths[task], "images", [image])
                encoded.add_records(paths[task], "annotations", annotations)
            if cells := self._table_row(row, name):
                encoded.add_table_row(cells, "file_name", split)
            encoded.files.append(ImageFile(n, f"{self.folder(split)}/{name}"))
            for record in by_task.get("panoptic", ()):
                path = f"{paths['panoptic'].removesuffix('.json')}/{record['file_name']}"
                encoded.files.append(ImageFile(n, path, "panoptic_mask"))
        return encoded

    def _other_tasks(
        self, row: Record, image: Record, objects: list[Record], caption_ids: Iterator[int]
    ) -> dict[str, list[Record]]:
        """Give a row's annotations for each task that has a file of its own in `coco`."""
        by_task = {}
        if self._has_keypoints:
            by_task["instances"] = [without(record, _KEYPOINT_KEYS) for record in objects]
            posed = by_task["person_keypoints"] = []
            for record, label in zip(objects, row["objects"]["category"], strict=True):
                if "keypoints" in record:
                    posed.append(record)
                elif count := self._keypoint_counts[label]:
                    # pycocotools wants keypoints on every object of a class that has them.
                    posed.append(record | {"keypoints": [0] * 3 * count, "num_keypoints": 0})
        if (texts := row.get("captions")) is not None:
            by_task["captions"] = [
                {"id": next(caption_ids), "image_id": image["id"], "caption": text}
                for text in texts
            ]
        if row.get("panoptic_mask"):
            name = f"{posixpath.splitext(image['file_name'])[0]}.png"
            segments = self._annotations(row, "segments")
            by_task["panoptic"] = [
                {"image_id": image["id"], "file_name": name, "segments_info": segments}
            ]
        return by_task

    def _image(self, row: Record, image_id: int, name: str) -> Record:
        record = implied_record(row, self._origin.image_keys)
        record.update(id=image_id, file_name=name)
        source = row[SOURCE_NAME] if self._has_sources else ""
        if self._license_ids is not None and "license" in record:
            old_id = source, id_text(record.pop("license"))
            if old_id in self._license_ids:
                record["license"] = self._license_ids[old_id]
        for key in self._id_lists:
            if type(record.get(key)) is list:
                old_ids = ((source, id_text(own)) for own in record[key])
                record[key] = [self._new_ids[own] for own in old_ids if own in self._new_ids]
        return record

    def _annotations(self, row: Record, column: str) -> list[Record]:
        cells = each_object(row[column])
        return [_annotation(cell, self._category_ids[cell["category"]], row) for cell in cells]

    def _table_row(self, row: Record, name: str) -> Record | None:
        key = self._origin.table_key
        if not (key and (values := table_row(self._origin, row, RowExtra.parse(row["extra"])))):
            return None
        if re.fullmatch(r"file.?name|image.?id", key, re.IGNORECASE):
            del values[key]  # The export has other names and ids.
        return {"file_name": name, **without(values, ["file_name"])}


def _annotation(cell: Record, category_id: int, row: Record) -> Record:
    record = without(cell, ("category", "rle", "extra")) | {"category_id": category_id}
    if "rle" in cell:
        size = rle_size(cell, row["height"], row["width"])
        record["segmentation"] = {"size": size, "counts": cell["rle"]}
    elif "segmentation" in cell:  # pycocotools fails on a polygon that outlines nothing.
        record["segmentation"] = list(filter(is_polygon, cell["segmentation"]))
    record = without_declaration(record)
    # A box that was turned is upright in its column, and has the source's own in `extra`.
    is_turned = rotation_in(record.get("attributes")) and not record.get("segmentation")
    if is_turned and '"bbox"' in cell.get("extra", ""):
        record["attributes"] = record["attributes"] | {"rotation": 0.0}
    if not (points := cell.get("keypoints")):
        return without(record, _KEYPOINT_KEYS)
    if (finite := finite_keypoints(points)) is not points:
        record |= {"keypoints": finite, "num_keypoints": count_labelled(finite)}
    return record


def _new_category_ids(dataset: Dataset, categories: list[Record]) -> dict[tuple[str, str], int]:
    """Map each source's name, which is empty if it is the only one, and old id to the new id."""
    ids = {category["name"]: category["id"] for category in categories}
    return {
        (path.partition("/")[0] if dataset.manifest.sources else "", own): ids[name]
        for path, tables in dataset.tables().items()
        for own, category in declared_categories(tables)
        if (name := name_of(own, category)) in ids
    }


def _license_table(dataset: Dataset) -> tuple[list[Any], dict[tuple[str, str], int] | None]:
    """Give the licences and, if the sources' lists differ, new ids by source and old id."""
    lists = [
        (path.partition("/")[0], tables["licenses"])
        for path, tables in dataset.tables().items()
        if type(tables.get("licenses")) is list
    ]
    if not dataset.manifest.sources or all(same(own, lists[0][1]) for _, own in lists):
        return lists[0][1] if lists else [], None
    merged: dict[str, Record] = {}
    ids = {}
    for source, entry in ((s, e) for s, own in lists for e in own if type(e) is dict):
        key = dumps(without(entry, ["id"]), sort_keys=True)
        merged.setdefault(key, entry | {"id": len(merged) + 1})
        ids[source, id_text(entry.get("id"))] = merged[key]["id"]
    return list(merged.values()), ids


def category_table(dataset: Dataset, keep_ids: bool) -> list[Record]:
    """Give a record for each class index, with all that the source's tables say of the class.

    With `keep_ids`, the source's ids stay if they are integers and all files agree on them, and
    otherwise run from 1. Without, the id is the class index.
    """
    names = dataset.manifest.class_names
    records: dict[str, Record] = {name: {} for name in names}
    pairs = set()
    for tables in dataset.tables().values():
        for category_id, category in declared_categories(tables):
            if (name := name_of(category_id, category)) in records:
                pairs.add((category_id, name))
                known = records[name]
                known.update({k: v for k, v in category.items() if known.get(k) in (None, [], "")})
    source_ids = {name: int(text) for text, name in pairs if is_int_text(text)}
    is_one_to_one = len(pairs) == len(source_ids) == len(set(source_ids.values()))
    ids = source_ids if keep_ids and is_one_to_one else {}
    unused = max(ids.values(), default=0 if keep_ids else -1)
    for name in names:
        if name not in ids:
            ids[name] = unused = unused + 1
    return [{"supercategory": "object", **records[n], "id": ids[n], "name": n} for n in names]
