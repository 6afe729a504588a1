"""`cocoshard export`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from cocoshard.base.errors import UsageError
from cocoshard.base.options import PathLike, StorageOptions, require_choice
from cocoshard.base.progress import silenced
from cocoshard.dataset.opening import open_dataset
from cocoshard.exporting.destination import Destination
from cocoshard.exporting.export_rows import ChosenRows, Where, write_export
from cocoshard.formats.protocols import Request
from cocoshard.formats.registry import LAYOUTS
from cocoshard.formats.yolo.writer import TASKS
from cocoshard.storage.locations import open_store


@dataclass(frozen=True)
class ExportResult:
    """What `export` did.

    Attributes:
        dest: Where the files are.
        rows: The number of images exported from each split.
        files: The number of JSON files, images, masks and tables in the export.
        notes: Advice, which fails nothing.
        counts: For YOLO: the `objects` that were written, and how many of each kind were left
            out or changed, such as `crowds` and `clipped`.

    Example:
        >>> cocoshard.export("out", "restored").rows
        {'train': 24, 'validation': 8, 'test': 8}
    """

    dest: str
    rows: dict[str, int]
    files: int
    notes: tuple[str, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)


def export(
    dataset: PathLike,
    dest: PathLike,
    *,
    layout: Literal["source", "coco", "roboflow", "yolo"] = "source",
    task: Literal["detect", "segment", "pose", "obb"] | None = None,
    split: str | None = None,
    where: Where = None,
    no_images: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> ExportResult:
    """Write a dataset back as COCO files, from the dataset alone.

    Args:
        dataset: A folder, an fsspec URL, or a dataset on the Hub.
        dest: A folder or an fsspec URL. Only an earlier export's files are replaced or removed.
        layout: The source's own files, normalised COCO laid out as COCO or Roboflow does, or YOLO.
        task: What YOLO's rows hold. By default `detect`, which is boxes.
        split: Export only this split.
        where: Export only rows with these values: `{"country": "KE"}`, or `COLUMN=VALUE` items.
        no_images: Write only the JSON and the table.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Example:
        >>> result = cocoshard.export("out", "kenya", where={"country": "KE"}, layout="roboflow")
    """
    require_choice("layout", layout, LAYOUTS)
    if task is not None:
        require_choice("task", task, TASKS)
        if layout != "yolo":
            raise UsageError("--task is for --layout yolo.")
    opened = open_dataset(dataset, storage_options)
    chosen = ChosenRows(opened, split, where)
    destination = Destination(open_store(dest, storage_options))
    notes: list[str] = []
    request = Request(task or "detect", notes.append, Counter())
    with silenced(quiet):
        rows = write_export(chosen, layout, destination, not no_images, request)
    return ExportResult(
        destination.store.url, rows, destination.count, tuple(notes), dict(+request.counts)
    )
