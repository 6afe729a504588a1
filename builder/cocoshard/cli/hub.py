"""The command that publishes a dataset on the Hub."""

from typing import Any

import click

import cocoshard
from cocoshard.base.text import counted, listed
from cocoshard.cli.options import common_options
from cocoshard.cli.printing import printable, rows_by_split, show


@click.command()
@click.argument("dataset")
@click.argument("repo", metavar="ORG/NAME")
@click.option("--public", is_flag=True, help="Make a new repo public. [default: private]")
@common_options
def push(as_json: bool, **options: Any) -> None:
    """Publish a dataset on the Hugging Face Hub.

    DATASET is a folder or a URL such as s3://bucket/coco. Only changed shards are uploaded. The
    token comes from HF_TOKEN or from `hf auth login`.

    \b
    Example:
      cocoshard push out my-org/my-coco
    """
    result = cocoshard.push(**options)
    for warning in () if options["quiet"] else _warnings(result, options["public"]):
        click.echo(printable(warning), err=True)
    show(
        result,
        as_json,
        f"{'Pushed to' if result.changed else 'Nothing to push to'} {result.url} "
        f"({'private' if result.private else 'public'})\n"
        f"  {rows_by_split(result.rows)}\n"
        f"  {counted(result.shards_uploaded, 'shard')} uploaded, {result.shards_reused:,} reused, "
        f"{result.shards_removed:,} removed\n"
        f'  datasets.load_dataset("{result.repo}", revision="{result.commit}")',
    )


def _warnings(result: "cocoshard.PushResult", public: bool) -> list[str]:
    warnings = []
    if public and result.private:
        warnings.append(
            "--public is for a new repo, so this one stays private. "
            f"Change that at {result.url}/settings."
        )
    if result.foreign_shards:
        warnings.append(
            f"cocoshard did not write {listed(result.foreign_shards, 3)} in the repo. "
            "The default config leaves such files out, but a glob of data/ finds them."
        )
    return warnings
