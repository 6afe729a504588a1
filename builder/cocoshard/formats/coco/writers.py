"""Writing COCO: the source's own files, or normalised ones as COCO or Roboflow lays them out."""

import itertools
import os
import posixpath
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import IO, Any

from cocoshard.base.values import Record, dump_bytes, without
from cocoshard.dataset.opening import Dataset
from cocoshard.formats.normalise import KEYPOINT_KEYS, NormalisedImage, Normaliser
from cocoshard.formats.protocols import Request
from cocoshard.metadata.table_writer import TABLE, TableFile, table_row
from cocoshard.schema.boxes import without_declaration
from cocoshard.schema.restore import Restored

_PENDING_BYTES = 1 << 20
_TASKS = ("instances", "person_keypoints", "captions", "panoptic")


class Spools:
    """Files of any size: records are spooled locally, and joined with their tables at the end."""

    def __init__(self, folder: str) -> None:
        self._folder, self.table = folder, TableFile()
        self._spools: dict[tuple[str, str], str] = {}
        self._pending: dict[str, list[bytes]] = defaultdict(list)
        self._pending_bytes = 0

    def add(self, path: str, table: str, records: list[Record]) -> None:
        if records:
            name = f"{self._folder}/spool-{len(self._spools)}"
            text = dump_bytes(records)[1:-1]
            self._pending[self._spools.setdefault((path, table), name)].append(text)
            self._pending_bytes += len(text)
            if self._pending_bytes > _PENDING_BYTES:
                self._flush()

    def _flush(self) -> None:
        """No file stays open, since there may be more of them than a process may have."""
        for name, texts in self._pending.items():
            with open(name, "ab") as spool:
                spool.write(b"," * bool(spool.tell()) + b",".join(texts))
        self._pending.clear()
        self._pending_bytes = 0

    def has(self, path: str, table: str) -> bool:
        return (path, table) in self._spools

    def finish(self, tables: Mapping[str, Record]) -> dict[str, str]:
        """The local path of each whole file. `tables` has empty lists where the records go."""
        self._flush()
        local_paths = {}
        for number, (path, members) in enumerate(tables.items()):
            local_paths[path] = os.path.join(self._folder, f"file-{number}")
            with open(local_paths[path], "wb") as file:
                for position, (key, value) in enumerate(members.items()):
                    file.write((b"," if position else b"{") + dump_bytes(key) + b":")
                    self._write_value(file, self._spools.get((path, key)), value)
                file.write(b"}\n")
        if self.table:
            local_paths[TABLE] = os.path.join(self._folder, TABLE)
            with open(local_paths[TABLE], "wb") as file:
                file.write(self.table.render())
        return local_paths

    @staticmethod
    def _write_value(file: IO[bytes], spool: str | None, value: object) -> None:
        if spool is None:
            file.write(dump_bytes(value))
            return
        file.write(b"[")
        with open(spool, "rb") as records:
            shutil.copyfileobj(records, file, 1 << 20)
        os.remove(spool)
        file.write(b"]")


class SourceWriter:
    def __init__(self, dataset: Dataset, folder: str, is_whole: bool) -> None:
        self._origin, self._spools = dataset.manifest.origin, Spools(folder)
        self._tables: dict[str, Record] = dataset.tables()
        # A whole export also has the files none of whose images could be used.
        self._splits = {file.split for file in self._origin.files} if is_whole else set()

    def paths(self) -> list[str]:
        return list(self._tables)

    def add(self, image: Restored) -> Iterator[tuple[str, bytes]]:
        row, key = image.row, self._origin.table_key
        self._splits.add(image.source_split)
        for path, records in image.images.items():
            self._spools.add(path, "images", records)
        for path, records in image.annotations.items():
            self._spools.add(path, "annotations", records)
        if key and (values := table_row(self._origin, row, image.extra)):
            self._spools.table.add(values, key, image.source_split)
        yield row["image"]["path"], image.image_file()
        if mask := row.get("panoptic_mask"):
            yield mask["path"], mask["bytes"]

    def finish(self) -> dict[str, str]:
        files = (file for file in self._origin.files if file.split in self._splits)
        return self._spools.finish({file.path: self._tables[file.path] for file in files})


class CocoWriter:
    """`annotations/<task>_<split>.json`, and a folder of images for each split."""

    _VALIDATION = "val"

    def __init__(self, normaliser: Normaliser, folder: str, request: Request) -> None:
        dataset, self._spools = normaliser.dataset, Spools(folder)
        self._categories, self._licenses = normaliser.categories, normaliser.licenses
        self._source_tables = list(dataset.tables().values())
        self._has_keypoints = "keypoints" in dataset.manifest.features["objects"]["feature"]
        self._folders = {s: self._VALIDATION if s == "validation" else s for s in normaliser.splits}
        self._caption_ids = itertools.count(1)

    def _path(self, task: str, split: str) -> str:
        return f"annotations/{task}_{self._folders[split]}.json"

    def paths(self) -> list[str]:
        return sorted({self._path(task, split) for split in self._folders for task in _TASKS})

    def add(self, image: NormalisedImage) -> Iterator[tuple[str, bytes]]:
        split, by_task = image.split, self._by_task(image)
        for task, annotations in by_task.items():
            self._spools.add(self._path(task, split), "images", [image.record])
            self._spools.add(self._path(task, split), "annotations", annotations)
        if image.table_row:
            self._spools.table.add(image.table_row, "file_name", split)
        yield f"{self._folders[split]}/{image.record['file_name']}", image.data
        for record in by_task.get("panoptic", ()):
            folder = self._path("panoptic", split).removesuffix(".json")
            yield f"{folder}/{record['file_name']}", image.panoptic_mask or b""

    def _by_task(self, image: NormalisedImage) -> dict[str, list[Record]]:
        image_id, objects = image.record["id"], self._with_ids(image.objects)
        by_task = {"instances": [without(record, KEYPOINT_KEYS) for record in objects]}
        if self._has_keypoints:
            labels = (record["category_id"] for record in image.objects)
            by_task["person_keypoints"] = list(filter(None, map(self._posed, objects, labels)))
        if image.captions is not None:
            ids = zip(image.captions, self._caption_ids, strict=False)
            by_task["captions"] = [
                {"id": n, "image_id": image_id, "caption": text} for text, n in ids
            ]
        if image.segments is not None:
            name = f"{posixpath.splitext(image.record['file_name'])[0]}.png"
            segments = self._with_ids(image.segments)
            by_task["panoptic"] = [
                {"image_id": image_id, "file_name": name, "segments_info": segments}
            ]
        return by_task

    def _with_ids(self, records: list[Record]) -> list[Record]:
        return [r | {"category_id": self._categories[r["category_id"]]["id"]} for r in records]

    def _posed(self, record: Record, label: int) -> Record | None:
        """pycocotools wants keypoints on every object of a class that has them."""
        names = self._categories[label].get("keypoints")
        if "keypoints" in record or not (names and type(names) is list):
            return record if "keypoints" in record else None
        return {**record, "keypoints": [0] * 3 * len(names), "num_keypoints": 0}

    def finish(self) -> dict[str, str]:
        def first(key: str, kind: type) -> Any:
            return next((t[key] for t in self._source_tables if type(t.get(key)) is kind), kind())

        tables = {
            "info": without_declaration(first("info", dict)),
            "licenses": self._licenses,
        }
        tables |= {"categories": self._categories, "images": [], "annotations": []}
        # pycocotools fails on captions beside categories.
        bare, paths = without(tables, ["categories"]), self.paths()
        files = {p: bare if p.startswith("annotations/captions_") else tables for p in paths}
        return self._spools.finish({p: files[p] for p in paths if self._spools.has(p, "images")})


class RoboflowWriter(CocoWriter):
    """`<split>/_annotations.coco.json` beside the images, with objects only."""

    _VALIDATION = "valid"

    def _path(self, task: str, split: str) -> str:
        return f"{self._folders[split]}/_annotations.coco.json"

    def _by_task(self, image: NormalisedImage) -> dict[str, list[Record]]:
        return {"instances": self._with_ids(image.objects)}
