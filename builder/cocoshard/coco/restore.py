"""From a dataset's rows back to the records of its source files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from cocoshard.base.values import Record, loads
from cocoshard.coco import captions, objects, panoptic
from cocoshard.coco.arrays import to_values
from cocoshard.coco.exif import with_orientation
from cocoshard.coco.images import implied_record
from cocoshard.coco.patches import apply_patch, in_source_order, or_usual
from cocoshard.coco.schema import Kind


class FileInfo(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def split(self) -> str: ...
    @property
    def role(self) -> str: ...
    @property
    def usual_for(self) -> Sequence[int]: ...


@dataclass(frozen=True)
class Restored:
    row: Record
    extra: Record
    source_split: str
    # By source file: the image's record, and its annotations in their order.
    images: dict[str, Record]
    annotations: dict[str, list[Record]]

    def picture(self) -> bytes:
        """The image file as the source had it."""
        data: bytes = self.row["image"]["bytes"]
        return with_orientation(data, self.extra["exif"]) if "exif" in self.extra else data


def rows_of(batch: pa.RecordBatch) -> Iterator[Record]:
    columns = zip(*map(to_values, batch.columns), strict=True)
    return (dict(zip(batch.schema.names, values, strict=True)) for values in columns)


def home_split(split: str, source_splits: Sequence[str]) -> str:
    """The split of the source that a row is from, unless its `extra` names another."""
    return split if split in source_splits else source_splits[0]


class Restorer:
    def __init__(
        self, files: Sequence[FileInfo], image_keys: Sequence[str], empty_masks: bool
    ) -> None:
        self._image_keys = image_keys
        self._empty_masks = empty_masks
        self._splits = list(dict.fromkeys(file.split for file in files))
        self._paths = {s: {f.role: f.path for f in files if f.split == s} for s in self._splits}
        self._usual = {
            (split, kind): [f.role for f in files if f.split == split and kind in f.usual_for]
            for split in self._splits
            for kind in Kind
        }

    def restore(self, row: Record, split: str) -> Restored:
        extra = loads(row["extra"]) if row["extra"] else {}
        source_split = extra.get("source_split") or home_split(split, self._splits)
        paths = self._paths[source_split]
        implied = implied_record(row, self._image_keys)
        listed = or_usual(extra.get("image"), list(paths))
        images = {paths[role]: apply_patch(implied, patch) for role, patch in listed.items()}
        placed = defaultdict(list)
        for role, patch, record in self._annotations(row, extra, source_split):
            placed[paths[role]].append((patch.get("at"), record))
        annotations = {path: in_source_order(records) for path, records in placed.items()}
        return Restored(row, extra, source_split, images, annotations)

    def _annotations(
        self, row: Record, extra: Record, split: str
    ) -> Iterator[tuple[str, Record, Record]]:
        shared = {
            "image_id": row["image_id"],
            **({"segmentation": []} if self._empty_masks else {}),
        }
        size = (row["height"], row["width"])
        yield from objects.from_column(
            row["objects"], shared, size, self._usual[split, Kind.OBJECT]
        )
        if "captions" in row:
            yield from captions.from_columns(row, extra, self._usual[split, Kind.CAPTION])
        if "segments" in row:
            yield from panoptic.from_columns(row, extra, self._usual[split, Kind.PANOPTIC])
