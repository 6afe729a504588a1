"""`cocoshard preview`."""

import os
from dataclasses import dataclass, field

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import Exif, PathLike, SourceOptions, SplitPaths, StorageOptions
from cocoshard.base.problems import Problem, count_by_code, require_none
from cocoshard.base.progress import silenced
from cocoshard.commands.opening import find_dataset
from cocoshard.gallery.of_dataset import of_dataset
from cocoshard.gallery.of_source import of_source
from cocoshard.gallery.page import SIGNATURE, render
from cocoshard.source.listing import list_source
from cocoshard.storage.places import open_parent
from cocoshard.storage.store import Store

_MOST_PICTURES = 2000


@dataclass(frozen=True)
class PreviewResult:
    """What `preview` wrote.

    Attributes:
        page: Where the page is.
        size: Its size in bytes.
        pictures: How many pictures it shows.
        rows: The number of rows in each split, shown or not.
        problems: The number of problems with each code.
        details: Every problem. Not in `--json`.

    Example:
        >>> cocoshard.preview("my-coco", "preview.html").pictures
        40
    """

    page: str
    size: int
    pictures: int
    rows: dict[str, int]
    problems: dict[str, int]
    details: tuple[Problem, ...] = field(repr=False)


def preview(
    path: PathLike,
    page: PathLike,
    *,
    limit: int = 120,
    annotations: SplitPaths = None,
    images: SplitPaths = None,
    metadata: PathLike | None = None,
    metadata_key: str | None = None,
    only_listed: bool = False,
    exif: Exif = "auto",
    strict: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> PreviewResult:
    """Write one HTML page of annotated pictures, charts and problems, that needs no network.

    Args:
        path: A COCO source or a built dataset: local, an fsspec URL, or a name on the Hub.
        page: The `.html` file to write. Only an earlier preview is replaced.
        limit: The most pictures to show, up to 2,000.
        annotations: For a source, as for `build`. So are the next five.
        images: Folders or archives to look for pictures in.
        metadata: The per-image table, if it is not called `metadata.csv`.
        metadata_key: The table's column that names the image.
        only_listed: Leave out images that have no row in the table.
        exif: Whether boxes were drawn on the picture as "stored" or as "displayed".
        strict: Check every row, and write no page if there is a problem.
        storage_options: Passed to fsspec, for the data and the page.
        quiet: Show no progress bars.

    Example:
        >>> cocoshard.preview("s3://bucket/coco", "preview.html")
    """
    if not 1 <= limit <= _MOST_PICTURES:
        raise UsageError(f"limit must be from 1 to {_MOST_PICTURES:,}; got {limit}.")
    options = SourceOptions.parse(annotations, images, metadata, metadata_key, only_listed, exif)
    store, name = _destination(page, storage_options)
    with silenced(quiet):
        if dataset := find_dataset(path, storage_options):
            if options != SourceOptions():
                raise UsageError(
                    f"{path} is a built dataset, and options such as --annotations and --exif are "
                    "for sources. Leave them out, or preview the source."
                )
            contents = of_dataset(dataset, limit)
        else:
            contents = of_source(list_source(path, options, storage_options), limit, whole=strict)
        if strict:
            require_none(contents.problems)
        text = render(contents)
    store.write(name, text)
    return PreviewResult(
        page=store.locate(name),
        size=len(text),
        pictures=contents.count,
        rows=dict(contents.rows),
        problems=count_by_code(contents.problems),
        details=tuple(contents.problems),
    )


def _destination(page: PathLike, storage_options: StorageOptions) -> tuple[Store, str]:
    if not os.fspath(page).lower().endswith((".html", ".htm")):
        raise UsageError(f"The page's name must end in .html, such as preview.html; got {page}.")
    store, name = open_parent(page, storage_options)
    stat = store.stat(name)
    if stat and stat.size and SIGNATURE not in store.read(name, 0, min(stat.size, 1000)):
        raise DatasetError(
            f"{store.locate(name)} exists and is not a preview. Choose another name, or delete it."
        )
    return store, name
