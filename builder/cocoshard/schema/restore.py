"""From a dataset's rows back to the records of its source files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from cocoshard.base.values import Record
from cocoshard.schema import captions, objects, panoptic
from cocoshard.schema.columns import Kind
from cocoshard.schema.extra import RowExtra, image_records, in_source_order, or_usual
from cocoshard.schema.image_header import with_orientation
from cocoshard.schema.images import implied_record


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
    extra: RowExtra
    source_split: str
    # By source file: the image's records, which are equal, and its annotations in their order.
    images: dict[str, list[Record]]
    annotations: dict[str, list[Record]]

    def image_file(self) -> bytes:
        """The image file as the source had it."""
        data: bytes = self.row["image"]["bytes"]
        return with_orientation(data, self.extra.exif) if self.extra.exif else data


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
        extra = RowExtra.parse(row["extra"])
        source_split = extra.split_in_source(split, self._splits)
        paths = self._paths[source_split]
        implied = implied_record(row, self._image_keys)
        listed = or_usual(extra.image, list(paths))
        images = {paths[role]: image_records(implied, patch) for role, patch in listed.items()}
        patched = defaultdict(list)
        for role, patch, record in self._annotations(row, extra, source_split):
            patched[paths[role]].append((patch, record))
        annotations = {path: in_source_order(records) for path, records in patched.items()}
        return Restored(row, extra, source_split, images, annotations)

    def _annotations(
        self, row: Record, extra: RowExtra, split: str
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
