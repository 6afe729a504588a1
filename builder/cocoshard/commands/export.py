"""`cocoshard export`."""

import os
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Literal

from cocoshard.base.collector import collector_paused
from cocoshard.base.errors import DatasetError, StorageError
from cocoshard.base.options import PathLike, StorageOptions, require_choice
from cocoshard.base.progress import progress, silenced
from cocoshard.coco.restore import rows_of
from cocoshard.commands.opening import open_dataset
from cocoshard.exporting.coco_files import CocoFiles
from cocoshard.exporting.destination import Destination
from cocoshard.exporting.layouts import Layout, SourceLayout
from cocoshard.exporting.normalised import NormalisedLayout
from cocoshard.exporting.selection import Selection, Where
from cocoshard.exporting.table_file import TABLE, TableFile
from cocoshard.output.manifest import Shard
from cocoshard.output.reading import Dataset, require_whole
from cocoshard.storage.faults import explained
from cocoshard.storage.local import LocalStore
from cocoshard.storage.places import open_store


@dataclass(frozen=True)
class ExportResult:
    """What `export` did.

    Attributes:
        dest: Where the files are.
        rows: The number of images exported from each split.
        files: The number of JSON files, pictures, masks and tables in the export.

    Example:
        >>> cocoshard.export("out", "restored").rows
    """

    dest: str
    rows: dict[str, int]
    files: int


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
        dest: A folder or an fsspec URL. No file that an export did not write is overwritten.
        layout: The source's own files, or normalised COCO laid out as COCO or Roboflow does.
        split: Export only this split.
        where: Export only rows with these values: `{"country": "KE"}`, or `COLUMN=VALUE` items.
        no_images: Write only the JSON and the table.
        storage_options: Passed to fsspec.
        quiet: Show no progress bars.

    Example:
        >>> cocoshard.export("out", "kenya", where={"country": "KE"}, layout="roboflow")
    """
    require_choice("layout", layout, ("source", "coco", "roboflow"))
    opened = open_dataset(dataset, storage_options)
    splits, selection = opened.splits(split), Selection(where, opened)
    arranged: Layout = (
        SourceLayout(opened, is_whole=split is None and not selection)
        if layout == "source"
        else NormalisedLayout(opened, splits, roboflow=layout == "roboflow")
    )
    destination = Destination(open_store(dest, storage_options))
    destination.require_free([*arranged.paths(), *[TABLE] * bool(opened.manifest.origin.table_key)])
    try:
        with silenced(quiet), explained("write in", destination.store.url):
            rows = _write(opened, splits, selection, arranged, destination, no_images)
    except BaseException:
        with suppress(StorageError):
            destination.save_receipt()
        raise
    return ExportResult(destination.store.url, rows, destination.count)


def _write(
    dataset: Dataset,
    splits: dict[str, list[Shard]],
    selection: Selection,
    layout: Layout,
    destination: Destination,
    no_images: bool,
) -> dict[str, int]:
    shards = [shard for group in splits.values() for shard in group]
    rows: Counter[str] = Counter()
    with ExitStack() as stack:
        folder = stack.enter_context(destination.store.workspace(""))
        advance = stack.enter_context(progress("Exporting", sum(shard.rows for shard in shards)))
        files, table = CocoFiles(folder, stack), TableFile()
        for shard in shards:
            if isinstance(dataset.store, LocalStore):  # Elsewhere this would double the download.
                require_whole(dataset.store, shard.files[dataset.manifest.main_format])
            for batch in dataset.batches(shard):
                with collector_paused():
                    chosen = list(rows_of(selection.filter(batch)))
                    pictures = [
                        p for row in chosen for p in layout.add(row, shard.split, files, table)
                    ]
                    rows += {shard.split: len(chosen)}
                    del chosen
                destination.write_all(() if no_images else pictures)
                advance(batch.num_rows)
        if not rows:
            raise DatasetError(f"No row of {dataset.store.url} has the values that --where names.")
        finished = files.finish(layout.tables(files))
        if table:
            finished[TABLE] = os.path.join(folder, TABLE)
            with open(finished[TABLE], "wb") as file:
                file.write(table.render())
        destination.put_all(finished)
    return dict(rows)
