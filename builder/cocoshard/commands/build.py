"""`cocoshard build`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from cocoshard.base.options import (
    Exif,
    PathLike,
    Ratios,
    SourceOptions,
    SplitOptions,
    SplitPaths,
    StorageOptions,
    parse_size,
    require_choice,
    worker_count,
)
from cocoshard.base.problems import Problem, count_by_code
from cocoshard.base.progress import silenced
from cocoshard.output.manifest import Format
from cocoshard.shards.cluster import connected
from cocoshard.shards.pipeline import Outcome, Settings, run_build
from cocoshard.source.listing import list_source
from cocoshard.storage.places import is_hub_url, open_store

_FORMATS: dict[str, tuple[Format, ...]] = {
    "parquet": ("parquet",),
    "arrow": ("arrow",),
    "both": ("parquet", "arrow"),
}


@dataclass(frozen=True)
class BuildResult:
    """What `build` did.

    Attributes:
        output: Where the dataset is.
        rows: The number of rows in each split.
        objects: The number of objects in all splits.
        shards_written: Shards that this build wrote.
        shards_reused: Shards kept from the last build, or from one that was killed.
        size: Bytes in the data files, in every format.
        problems: The number of problems with each code.
        problems_file: The dataset's list of them all, as JSON Lines.
        details: Every problem. Not in `--json`.

    Example:
        >>> cocoshard.build("my-coco", "out").rows
        {'train': 24, 'validation': 8, 'test': 8}
    """

    output: str
    rows: dict[str, int]
    objects: int
    shards_written: int
    shards_reused: int
    size: int
    problems: dict[str, int]
    problems_file: str
    details: tuple[Problem, ...] = field(repr=False)


def build(
    source: PathLike,
    output: PathLike,
    *,
    format: Literal["parquet", "arrow", "both"] = "parquet",
    max_shard_size: int | str | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    split_ratios: Ratios = None,
    group_by: str | None = None,
    split_column: str | None = None,
    seed: int = 0,
    annotations: SplitPaths = None,
    images: SplitPaths = None,
    metadata: PathLike | None = None,
    metadata_key: str | None = None,
    only_listed: bool = False,
    exif: Exif = "auto",
    strict: bool = False,
    storage_options: StorageOptions = None,
    quiet: bool = False,
) -> BuildResult:
    """Build a dataset from a COCO source, or bring one up to date.

    Args:
        source: A folder, archive or JSON file; local, `s3://`, another fsspec URL or http(s).
        output: A folder, an fsspec URL, or `hf://datasets/ORG/NAME` to build and push.
        format: Parquet, Arrow for `load_from_disk`, or both. A format once written is kept up.
        max_shard_size: Such as "500MB", the default. A rebuild keeps the last one given.
        workers: How many cores to use; all by default.
        scheduler: A Dask scheduler's address or a `Client`, to write the shards on a cluster.
        split_ratios: Such as `{"train": 0.8, "test": 0.2}`. A rebuild keeps the last given.
        group_by: A column whose groups each stay in one split.
        split_column: A column that names each image's split.
        seed: Chooses among the divisions that meet the ratios.
        annotations: COCO files to use: a path, `[SPLIT=]PATH` items, or paths by split.
        images: Folders or archives to look for pictures in, in the same forms.
        metadata: The per-image table, if it is not called `metadata.csv`.
        metadata_key: The table's column that names the image.
        only_listed: Leave out images that have no row in the table.
        exif: Whether boxes were drawn on the picture as "stored" or as "displayed".
        strict: Make any problem an error, before anything is published.
        storage_options: Passed to fsspec, for the source and the output.
        quiet: Show no progress bars.

    Example:
        >>> cocoshard.build("my-coco", "s3://bucket/coco", split_ratios={"train": 0.9, "test": 0.1})
    """
    require_choice("format", format, list(_FORMATS))
    options = SourceOptions.parse(annotations, images, metadata, metadata_key, only_listed, exif)
    splitting = SplitOptions.parse(split_ratios, group_by, split_column, seed)
    limit = None if max_shard_size is None else parse_size(max_shard_size)
    with silenced(quiet), connected(scheduler) as cluster:
        settings = Settings(
            _FORMATS[format], worker_count(workers), limit, splitting, strict, cluster
        )
        listing = partial(list_source, source, options, storage_options)
        if is_hub_url(output):
            from cocoshard.commands.hub_build import build_on_hub

            url, outcome = build_on_hub(listing, output, storage_options, settings, quiet=quiet)
        else:
            store = open_store(output, storage_options)
            url, outcome = store.url, run_build(listing, store, settings)
    return _result(url, outcome)


def _result(url: str, outcome: Outcome) -> BuildResult:
    manifest = outcome.manifest
    shards = [shard for shard in manifest.shards if shard.rows]
    return BuildResult(
        output=url,
        rows=manifest.rows(),
        objects=sum(shard.objects for shard in shards),
        shards_written=outcome.shards_written,
        shards_reused=len(shards) - outcome.shards_written,
        size=sum(file.size for shard in shards for file in shard.files.values()),
        problems=count_by_code(outcome.problems),
        problems_file=f"{url.rstrip('/')}/{manifest.attachments['problems'].path}",
        details=tuple(outcome.problems),
    )
