"""The command that shows what is in a source or a dataset."""

from typing import Any

import click

import cocoshard
from cocoshard.base.text import counted, human_size
from cocoshard.cli.options import common_options, source_options
from cocoshard.cli.printing import problem_count, rows_by_split, show, warn


@click.command()
@click.argument("path", metavar="SOURCE|DATASET")
@click.argument("page", metavar="PAGE.html")
@click.option(
    "--limit", type=int, default=120, metavar="N", help="The most pictures to show. [default: 120]"
)
@source_options
@common_options
def preview(as_json: bool, **options: Any) -> None:
    """Write a page of annotated pictures, charts and problems.

    The page is one file, and needs no server or network.

    \b
    Example:
      cocoshard preview my-coco preview.html
    """
    result = cocoshard.preview(**options)
    warn(result.details, options["quiet"])
    show(
        result,
        as_json,
        f"Wrote {result.page} ({human_size(result.size)})\n"
        f"  {counted(result.pictures, 'picture')} of {rows_by_split(result.rows)}\n"
        f"  {problem_count(result.problems)}",
    )
