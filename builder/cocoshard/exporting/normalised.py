"""COCO as tools expect it, whatever the source's quirks: the `coco` and `roboflow` layouts."""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.values import Record, loads
from cocoshard.coco.images import implied_record
from cocoshard.coco.masks import is_polygon
from cocoshard.coco.objects import each_object
from cocoshard.exporting.categories import category_table
from cocoshard.exporting.coco_files import CocoFiles
from cocoshard.exporting.table_file import TableFile, table_row
from cocoshard.output.manifest import Shard
from cocoshard.output.reading import Dataset

_TASKS = ("instances", "person_keypoints", "captions", "panoptic")
_KEYPOINT_KEYS = ("keypoints", "num_keypoints")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class NormalisedLayout:
    def __init__(self, dataset: Dataset, splits: dict[str, list[Shard]], roboflow: bool) -> None:
        self._origin, self._roboflow = dataset.manifest.origin, roboflow
        # rfdetr takes a category's id for its class index.
        self._categories = category_table(dataset, keep_ids=not roboflow)
        self._source_tables = list(dataset.tables().values())
        self._folders = {
            s: ("valid" if roboflow else "val") if s == "validation" else s for s in splits
        }
        self._numberings = {split: _numberings(dataset, shards) for split, shards in splits.items()}
        self._caption_ids = itertools.count(1)
        self._names = _SafeNames()

    def _path(self, task: str, split: str) -> str:
        folder = self._folders[split]
        return (
            f"{folder}/_annotations.coco.json"
            if self._roboflow
            else f"annotations/{task}_{folder}.json"
        )

    def paths(self) -> list[str]:
        return sorted({self._path(task, split) for split in self._folders for task in _TASKS})

    def add(
        self, row: Record, split: str, files: CocoFiles, table: TableFile
    ) -> Iterator[tuple[str, bytes]]:
        image_number, object_number = self._numberings[split]
        name, image_id = self._names.for_path(row["image"]["path"]), image_number(row["image_id"])
        image = implied_record(row, self._origin.image_keys) | {"id": image_id, "file_name": name}
        objects = [
            self._annotation(cell, row) | {"id": object_number(cell["id"]), "image_id": image_id}
            for cell in each_object(row["objects"])
        ]
        by_task = {"instances": objects} if self._roboflow else self._by_task(row, image, objects)
        for task, annotations in by_task.items():
            files.add(self._path(task, split), "images", [image])
            files.add(self._path(task, split), "annotations", annotations)
        self._add_table_row(row, name, split, table)
        # The embedded copy, whose orientation tag agrees with the boxes.
        yield f"{self._folders[split]}/{name}", row["image"]["bytes"]
        for record in by_task.get("panoptic", ()):
            folder = self._path("panoptic", split).removesuffix(".json")
            yield f"{folder}/{record['file_name']}", row["panoptic_mask"]["bytes"]

    def _annotation(self, cell: Record, row: Record) -> Record:
        record = {k: v for k, v in cell.items() if k not in ("category", "rle", "extra")}
        record["category_id"] = self._categories[cell["category"]]["id"]
        if "rle" in cell:
            sizes = (patch.get("size") for patch in loads(cell.get("extra", "{}")).values())
            size = next(filter(None, sizes), [row["height"], row["width"]])
            record["segmentation"] = {"size": size, "counts": cell["rle"]}
        elif "segmentation" in cell:  # pycocotools fails on a polygon that outlines nothing.
            record["segmentation"] = list(filter(is_polygon, cell["segmentation"]))
        if not cell.get("keypoints"):
            return _without(record, _KEYPOINT_KEYS)
        return record

    def _by_task(
        self, row: Record, image: Record, objects: list[Record]
    ) -> dict[str, list[Record]]:
        by_task = {"instances": [_without(record, _KEYPOINT_KEYS) for record in objects]}
        if "keypoints" in row["objects"]:
            labels = row["objects"]["category"]
            by_task["person_keypoints"] = list(filter(None, map(self._posed, objects, labels)))
        if "captions" in row:
            ids = zip(row["captions"], self._caption_ids, strict=False)
            by_task["captions"] = [
                {"id": n, "image_id": image["id"], "caption": text} for text, n in ids
            ]
        if row.get("panoptic_mask"):
            segments = [self._annotation(cell, row) for cell in each_object(row["segments"])]
            name = f"{posixpath.splitext(image['file_name'])[0]}.png"
            by_task["panoptic"] = [
                {"image_id": image["id"], "file_name": name, "segments_info": segments}
            ]
        return by_task

    def _posed(self, record: Record, label: int) -> Record | None:
        """pycocotools wants keypoints on every object of a class that has them."""
        names = self._categories[label].get("keypoints")
        if "keypoints" in record or not (names and type(names) is list):
            return record if "keypoints" in record else None
        return {**record, "keypoints": [0] * 3 * len(names), "num_keypoints": 0}

    def _add_table_row(self, row: Record, name: str, split: str, table: TableFile) -> None:
        key = self._origin.table_key
        if key and (values := table_row(self._origin, row, loads(row["extra"] or "{}"))):
            stale = (
                [key, "file_name"]
                if re.fullmatch(r"file.?name|image.?id", key, re.I)
                else ["file_name"]
            )
            table.add({"file_name": name, **_without(values, stale)}, "file_name", split)

    def tables(self, files: CocoFiles) -> dict[str, Record]:
        def first(key: str, kind: type) -> Any:
            return next((t[key] for t in self._source_tables if type(t.get(key)) is kind), kind())

        tables = {"info": first("info", dict), "licenses": first("licenses", list)}
        tables |= {"categories": self._categories, "images": [], "annotations": []}
        return {path: tables for path in self.paths() if files.has(path, "images")}


def _without(record: Record, keys: Iterable[str]) -> Record:
    return {key: value for key, value in record.items() if key not in keys}


def _numberings(
    dataset: Dataset, shards: list[Shard]
) -> tuple[Callable[[Any], int], Callable[[Any], int]]:
    """For a split's images and its objects: the source's ids if they will do, else 1, 2, 3."""
    images, objects = [], []
    for shard in shards:
        for batch in dataset.batches(shard, ["image_id", "objects"]):
            images.append(batch.column("image_id"))
            objects.append(pa.concat_arrays([batch.column("objects").field("id").flatten()]))
    # pycocotools takes a match with annotation 0 for no match.
    return _numbering(pa.concat_arrays(images), lowest=0), _numbering(
        pa.concat_arrays(objects), lowest=1
    )


def _numbering(ids: pa.Array, lowest: int) -> Callable[[Any], int]:
    if ids.type == pa.int64():
        numbers = np.unique(ids.to_numpy())
        # It also keeps ids in float64.
        if len(numbers) == len(ids) and ((numbers >= lowest) & (numbers < 2**53)).all():
            return int
    counter = itertools.count(1)
    return lambda _: next(counter)


class _SafeNames:
    """Plain file names whose stems differ in all splits, and in any letter case."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def for_path(self, path: str) -> str:
        stem, ending = posixpath.splitext(re.sub(r"[^\w.-]+", "_", posixpath.basename(path)))
        stem = stem.encode()[:150].decode(errors="ignore").lstrip(".-") or "image"
        stem = f"_{stem}" if _WINDOWS_DEVICE.match(stem) else stem
        unique = stem
        while unique.casefold() in self._uses:
            self._uses[stem.casefold()] += 1
            unique = f"{stem}-{self._uses[stem.casefold()]}"
        self._uses[unique.casefold()] = 1
        return unique + (ending if re.fullmatch(r"\.\w{1,8}", ending) and ending != ".json" else "")
