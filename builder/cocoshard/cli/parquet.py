"""The commands for Parquet of other layouts than cocoshard's own."""

from typing import Any

import click

import cocoshard
from cocoshard.base.text import counted, listed
from cocoshard.cli.options import common_options
from cocoshard.cli.printing import printable, show, warn


@click.command()
@click.argument("path", metavar="PARQUET_OR_FOLDER")
@click.option("--output", metavar="DIR", help="Write here, and leave the input as it is.")
@click.option("--like", metavar="DATASET", help="Take the features from this dataset.")
@click.option(
    "--image-column",
    multiple=True,
    metavar="NAME",
    help="A column of bare bytes to load as images. Repeatable.",
)
@common_options
def repair(as_json: bool, **options: Any) -> None:
    """Give Parquet back its images and class names.

    For files that Dask, pandas, Polars or DuckDB wrote, whose images now load as dicts of bytes
    and path. No value changes.

    \b
    Example:
      cocoshard repair filtered --like out
    """
    result = cocoshard.repair(**options)
    for warning in () if options["quiet"] else result.warnings:
        click.echo(printable(warning), err=True)
    lines = [
        f"{counted(result.files_written, 'file')} written, {result.files_unchanged:,} unchanged, "
        f"in {result.output}",
        f"  images: {listed(result.image_columns) or 'none found'}",
        f"  class names: {listed(result.label_columns) or 'none known; --like restores them'}",
    ]
    show(result, as_json, "\n".join(lines))


@click.command()
@click.option(
    "--src_root",
    required=True,
    metavar="DIR",
    help="Holds metadata.csv, world_annotations.json and world_images/.",
)
@click.option("--out_dir", required=True, metavar="DIR", help="Gets all-00000.parquet and so on.")
@click.option(
    "--rows_per_shard", type=click.IntRange(1), default=256, metavar="N", help="[default: 256]"
)
@click.option(
    "--strict_filenames",
    is_flag=True,
    help="Make it an error that COCO does not list a row, or that its file is missing.",
)
@common_options
def master(as_json: bool, **options: Any) -> None:
    """Write the master-Parquet script's format.

    One row for each row of metadata.csv, with the image's bytes and its COCO as JSON text.

    \b
    Example:
      cocoshard master --src_root world --out_dir master
    """
    from cocoshard.commands.master import master as write

    result = write(**options)
    warn(result.details, options["quiet"])
    show(
        result,
        as_json,
        f"Wrote {counted(result.shards, 'shard')} to {result.output}\n"
        f"written={result.written} skipped_not_in_coco={result.skipped_not_in_coco} "
        f"skipped_missing_image_file={result.skipped_missing_image_file}",
    )
