"""`cocoshard export`."""

from dataclasses import dataclass
from typing import Literal

from cocoshard.base.options import PathLike, StorageOptions, require_choice
from cocoshard.base.progress import silenced
from cocoshard.dataset.opening import open_dataset
from cocoshard.exporting.destination import Destination
from cocoshard.exporting.export_rows import ChosenRows, Where, write_export
from cocoshard.formats.registry import LAYOUTS
from cocoshard.storage.locations import open_store


@dataclass(frozen=True)
class ExportResult:
    """What `export` did.

    Attributes:
        dest: Where the files are.
        rows: The number of images exported from each split.
        files: The number of JSON files, images, masks and tables in the export.
        notes: Advice, which fails nothing.

    Example:
        >>> cocoshard.export("out", "restored").rows
        {'train': 24, 'validation': 8, 'test': 8}
    """

    dest: str
    rows: dict[str, int]
    files: int
    notes: tuple[str, ...] = ()


def export(
    dataset: PathLike,
    dest: PathLike,
    *,
    layout: Literal["source", "coco", "roboflow"] = "source",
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
        layout: The source's own files, or normalised COCO laid out as COCO or Roboflow does.
        split: Export only this split.
        where: Export only rows with these values: `{"country": "KE"}`, or `COLUMN=VALUE` items.
        no_images: Write only the JSON and the table.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Example:
        >>> result = cocoshard.export("out", "kenya", where={"country": "KE"}, layout="roboflow")
    """
    require_choice("layout", layout, LAYOUTS)
    opened = open_dataset(dataset, storage_options)
    chosen = ChosenRows(opened, split, where)
    destination = Destination(open_store(dest, storage_options))
    notes: list[str] = []
    with silenced(quiet):
        rows = write_export(chosen, layout, destination, not no_images, notes.append)
    return ExportResult(destination.store.url, rows, destination.count, tuple(notes))
