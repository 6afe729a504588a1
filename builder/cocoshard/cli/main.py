"""The `cocoshard` program: each command's flags, and how errors become exit statuses."""

import io
import os
import signal
import sys
from contextlib import suppress
from itertools import islice
from typing import Any

import click

import cocoshard
from cocoshard.base import VERSION
from cocoshard.base.errors import CocoshardError, UsageError
from cocoshard.base.options import worker_count
from cocoshard.base.process import hide_pandas, keep_freed_memory, prepare_process
from cocoshard.base.text import counted
from cocoshard.base.workers import WORTH_HELPERS, workers
from cocoshard.cli import reports
from cocoshard.cli.options import (
    Command,
    common_options,
    curation_options,
    dry_run_option,
    selecting_options,
    shard_options,
    source_options,
    split_options,
    strict_option,
    typed_only,
    workers_option,
    write_groups,
    writing_options,
)
from cocoshard.cli.reports import printable, show

# The headings of `cocoshard --help`.
COMMAND_GROUPS = {
    "Make a dataset": ("sample", "build", "add"),
    "Decide what it holds, for good": ("curate", "remove", "move"),
    "Look at a source or a dataset": ("check", "preview", "info", "verify"),
    "Versions": ("diff", "restore", "tag"),
    "Publish and export": ("push", "export", "write-state"),
    "Other programs' files": ("repair", "master"),
}
# Commands that people try, and what to run in their place.
_NEAR_MISSES = {
    "undo": "`cocoshard restore DATASET` undoes the last change.",
    "rename": "Run `cocoshard curate DATASET --rename OLD=NEW`.",
}
# The commands that read or write many rows, for which the process is tuned.
_HEAVY_COMMANDS = {
    "build",
    "add",
    "curate",
    "remove",
    "move",
    "check",
    "export",
    "verify",
    "master",
}
_FORMATS = click.Choice(["parquet", "arrow", "both"])


class _Program(click.Group):
    """Lists its commands under headings, and turns their errors into sentences."""

    command_class = Command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            heading: [(name, self.commands[name].get_short_help_str(100)) for name in names]
            for heading, names in COMMAND_GROUPS.items()
        }
        write_groups(formatter, rows)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if hint := _NEAR_MISSES.get(args[0]):
            ctx.fail(f"No such command {args[0]!r}.\n{hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if hint := _hint(ctx.invoked_subcommand, error):
                raise click.UsageError(f"{error.format_message()}\n{hint}", error.ctx) from None
            raise
        except CocoshardError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "start new thread" not in str(error):
                raise
            advice = "Give it more, use fewer --workers, or shrink the largest images."
            click.echo(f"Error: cocoshard ran out of memory. {advice}", err=True)
            ctx.exit(1)
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Run the same command again to go on.", err=True)
            ctx.exit(130)


def _hint(command: str | None, error: click.UsageError) -> str | None:
    """Advice for a common slip in a command's arguments."""
    match command, error:
        case "build", click.MissingParameter(param=click.Argument(name="output")):
            return "To curate a dataset in place, use `cocoshard curate`."
        case "export", click.NoSuchOption(option_name="--format"):
            return "An export's format is its --layout."
    return None


@click.group(
    cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(VERSION, prog_name="cocoshard")
def program() -> None:
    """COCO data into the Hugging Face ecosystem, and out again.

    A source is what a labelling tool exported: COCO, YOLO, VOC or LabelMe. A dataset is what
    cocoshard makes of sources: Parquet that datasets.load_dataset opens.

    \b
    Example:
      cocoshard sample my-coco
      cocoshard build my-coco out
    """


@program.command
@click.argument("folder", metavar="DIR")
@common_options
def sample(**options: Any) -> None:
    """Draw a small COCO source to try things on.

    \b
    Example:
      cocoshard sample my-coco
    """
    from cocoshard.commands.sample import sample as draw

    result = draw(options["folder"], storage_options=options["storage_options"])
    images = counted(result.images, "image")
    show(result, [f"Drew {images} with their COCO files in {result.source}"])


@program.command
@click.argument("source")
@click.argument("output")
@click.option(
    "--format",
    type=_FORMATS,
    default="parquet",
    help="Arrow is what load_from_disk opens. [default: parquet]",
)
@writing_options
def build(**options: Any) -> None:
    """Build a dataset from a source; or update or copy one.

    SOURCE is COCO, YOLO, VOC or LabelMe in a folder or a zip, or any detection dataset. OUTPUT is
    a folder, a URL such as s3://bucket/coco, or hf://datasets/ORG/NAME.

    \b
    Examples:
      cocoshard build my-coco out
      cocoshard build out s3://bucket/coco
    """
    with workers(worker_count(options["workers"])) as pool:
        if _looks_large(options["source"]):  # Then a helper does its imports beside this one's.
            pool.start(1, "cocoshard.writing.shards")
        result = cocoshard.build(**options)
    show(result, reports.build(result, f"Built {result.output}"))


def _looks_large(source: str) -> bool:
    """Whether a source has a large COCO file, by a glance: it may hold a million images."""
    for folder in (source, os.path.join(source, "annotations")):
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            texts = (entry for entry in islice(entries, 100) if entry.name.endswith(".json"))
            if any(entry.stat().st_size >= WORTH_HELPERS for entry in texts):
                return True
    return False


@program.command
@click.argument("dataset")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--name", metavar="NAME", help="The source's name. [default: its folder's]")
@click.option("--to-split", metavar="NAME", help="Put all new images in this split.")
@click.option(
    "--format",
    type=_FORMATS,
    help="Arrow is what load_from_disk opens. [default: as the dataset has, or parquet]",
)
@click.option(
    "--on-overlap",
    type=click.Choice(["merge", "replace"]),
    help="Keep, or let go, other sources' objects that this one does not speak of.",
)
@click.option(
    "--labels-only",
    is_flag=True,
    help="It has no pictures: its records go to the dataset's images of their name and size.",
)
@click.option("--reset", is_flag=True, help="Forget the options that it was added with before.")
@dry_run_option
@writing_options
def add(**options: Any) -> None:
    """Add sources to a dataset, or start one that will grow.

    Earlier sources are not needed. One whose name the dataset has replaces those rows, or is passed
    over if unchanged. An image that two have is one row, with the annotations that changed
    last. The options apply to every SOURCE of the run, and are remembered with each. A
    table by itself, such as fixed.xlsx, gives its cells to the dataset's images.

    \b
    Example:
      cocoshard add my-dataset weeks/*
    """
    result = cocoshard.add(**typed_only(options))
    show(result, reports.add(result, options["dry_run"]))


@program.command
@click.argument("dataset")
@click.option(
    "--freeze", multiple=True, metavar="SPLIT", help="Let no later run change this split."
)
@click.option("--unfreeze", multiple=True, metavar="SPLIT", help="Let this split change again.")
@click.option("--allow-loss", is_flag=True, help="Go on without what damage has taken.")
@dry_run_option
@shard_options
@split_options
@curation_options
@strict_option
@common_options
def curate(**options: Any) -> None:
    """Rename, filter, shrink or divide a dataset in place.

    Each curation option becomes a rule, which also holds for whatever is added later. With no
    option, it checks the current version's files and mends what is damaged.

    \b
    Examples:
      cocoshard curate my-dataset --rename sqare=square
      cocoshard curate my-dataset --freeze test
    """
    result = cocoshard.curate(**options)
    show(result, reports.changed(result, f"Curated {result.output}", options["dry_run"]))


@program.command
@click.argument("dataset")
@click.option("--erase", is_flag=True, help="Take the pictures out of every version, for good.")
@click.option("--rule", type=int, metavar="N", help="Lift this rule, which `info` lists.")
@click.option("--allow-loss", is_flag=True, help="Go on though shared images would go too.")
@selecting_options
def remove(**options: Any) -> None:
    """Take out a source, pictures or a rule.

    With --source alone, that source goes with all that it said, and may be added again. Pictures
    that are named otherwise stay out, whichever source brings them later.

    \b
    Examples:
      cocoshard remove my-dataset --source bad-batch
      cocoshard remove my-dataset --image 0007.jpg
    """
    result = cocoshard.remove(**options)
    show(result, reports.changed(result, f"Removed from {result.output}", options["dry_run"]))


@program.command
@click.argument("dataset")
@click.option("--to", required=True, metavar="SPLIT", help="The split that they go to.")
@click.option("--where", multiple=True, metavar="CONDITION", help="Only such images. Repeatable.")
@selecting_options
def move(**options: Any) -> None:
    """Move pictures to a split, and keep them there.

    \b
    Example:
      cocoshard move my-dataset --to test --where country=KE
    """
    result = cocoshard.move(**options)
    show(result, reports.changed(result, f"Moved in {result.output}", options["dry_run"]))


@program.command
@click.argument("source", metavar="SOURCE|DATASET")
@click.option(
    "--decode", is_flag=True, help="Decode every image, to find damaged ones and resized copies."
)
@split_options
@curation_options
@source_options
@common_options
def check(**options: Any) -> None:
    """Report problems, and leaks between splits. Writes nothing.

    \b
    Example:
      cocoshard check export.zip --decode
    """
    result = cocoshard.check(**options)
    show(result, reports.check(result, options["decode"]))


@program.command
@click.argument("path", metavar="SOURCE|DATASET")
@click.argument("page", metavar="PAGE.html")
@click.option(
    "--limit", type=int, default=120, metavar="N", help="The most images to show. [default: 120]"
)
@click.option(
    "--since", metavar="VERSION", help="Show what was added or changed after this number or tag."
)
@curation_options
@source_options
@common_options
def preview(**options: Any) -> None:
    """Write a page of annotated images, charts and problems.

    The page is one file, and needs no server or network.

    \b
    Example:
      cocoshard preview my-coco preview.html
      cocoshard preview my-dataset week.html --since 3
    """
    result = cocoshard.preview(**options)
    show(result, reports.preview(result))


@program.command
@click.argument("dataset")
@common_options
def info(**options: Any) -> None:
    """Show splits, classes, columns, sources and versions.

    \b
    Example:
      cocoshard info my-dataset
    """
    result = cocoshard.info(**options)
    show(result, reports.info(result))


@program.command
@click.argument("dataset")
@click.option(
    "--against", metavar="SOURCE", help="Also compare every record and image with this source."
)
@workers_option
@source_options
@common_options
def verify(**options: Any) -> None:
    """Check that a dataset is whole, and equals its source.

    Exits with 1 and shows the first differences if it does not.

    \b
    Example:
      cocoshard verify out --against my-coco
    """
    result = cocoshard.verify(**options)
    show(result, reports.verify(result, options["against"]))
    if not result.ok:
        click.get_current_context().exit(1)


@program.command
@click.argument("old")
@click.argument("new", required=False)
@common_options
def diff(**options: Any) -> None:
    """Show which images differ between two datasets or versions.

    With one dataset, show what its latest version changed. DATASET@N names a version.

    \b
    Example:
      cocoshard diff my-dataset@3 my-dataset
    """
    from cocoshard.commands.diff import abridged_diff  # A command imports only what it needs.

    most = None if click.get_current_context().meta["as_json"] else reports.MOST_IMAGES
    result = abridged_diff(most, **options)
    show(result, reports.diff(result))


@program.command
@click.argument("dataset")
@click.option(
    "--version",
    metavar="N|TAG",
    help="The version to bring back. [default: the one before the last change]",
)
@click.option("--allow-loss", is_flag=True, help="Of a damaged version, take the whole rows.")
@common_options
def restore(**options: Any) -> None:
    """Undo: make a new version of a dataset from an earlier one.

    \b
    Example:
      cocoshard restore my-dataset
    """
    result = cocoshard.restore(**options)
    show(result, reports.restore(result))


@program.command
@click.argument("dataset")
@click.argument("name")
@click.option("--version", metavar="N", help="The version to name. [default: the latest]")
@click.option("--delete", is_flag=True, help="Take the tag away.")
@common_options
def tag(**options: Any) -> None:
    """Name a version, so that it stays and DATASET@NAME opens it.

    \b
    Example:
      cocoshard tag my-dataset paper
    """
    result = cocoshard.tag(**options)
    show(result, reports.tag(result))


@program.command
@click.argument("dataset")
@click.argument("repo", metavar="ORG/NAME")
@click.option("--public", is_flag=True, help="Make a new repo public. [default: private]")
@click.option("--as-is", is_flag=True, help="Publish GPS coordinates and home folders' paths too.")
@click.option(
    "--squash", is_flag=True, help="Clear the repo's history, with its versions and tags."
)
@common_options
def push(**options: Any) -> None:
    """Publish a dataset on the Hugging Face Hub.

    DATASET is a folder or a URL such as s3://bucket/coco. Only changed shards are uploaded. The
    token comes from HF_TOKEN or from `hf auth login`. To copy a dataset to S3, use build.

    \b
    Example:
      cocoshard push out my-org/my-coco
    """
    result = cocoshard.push(**options)
    show(result, reports.push(result), reports.push_warnings(result, options["public"]))


@program.command
@click.argument("dataset", metavar="DATASET|SOURCE")
@click.argument("dest")
@click.option(
    "--layout",
    type=click.Choice(["source", "coco", "roboflow", "yolo"]),
    default="source",
    help="The source's own files, normalised COCO, or YOLO. [default: source]",
)
@click.option(
    "--task",
    type=click.Choice(["detect", "segment", "pose", "obb"]),
    help="What YOLO's rows hold. [default: detect]",
)
@click.option("--split", metavar="NAME", help="Export only this split.")
@click.option("--no-images", is_flag=True, help="Write only the annotations and the table.")
@workers_option
@curation_options
@source_options
@common_options
def export(**options: Any) -> None:
    """Write the source's files again, or convert to COCO or YOLO.

    \b
    Examples:
      cocoshard export out ultra --layout yolo
      cocoshard export out kenya --where country=KE
    """
    result = cocoshard.export(**options)
    show(result, reports.export(result))


@program.command("write-state")
@click.argument("dataset")
@common_options
def write_state(**options: Any) -> None:
    """Make a dataset open with datasets.load_from_disk.

    state.json cannot point at Parquet, so this adds an Arrow copy. It also works on what any
    other builder's download_and_prepare left.

    \b
    Example:
      cocoshard write-state s3://bucket/coco
    """
    result = cocoshard.write_state(**options)
    show(result, reports.write_state(result))


@program.command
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
def repair(**options: Any) -> None:
    """Give Parquet back its images and class names.

    For files that Dask, pandas, Polars or DuckDB wrote, whose images now load as dicts of bytes
    and path. No value changes.

    \b
    Example:
      cocoshard repair filtered --like out
    """
    result = cocoshard.repair(**options)
    show(result, reports.repair(result), result.warnings)


@program.command
@click.option(
    "--src_root",
    required=True,
    metavar="DIR",
    help="Holds metadata.csv, world_annotations.json and world_images/.",
)
@click.option("--out_dir", required=True, metavar="DIR", help="Gets all-00000.parquet and so on.")
@click.option(
    "--rows_per_shard",
    type=click.IntRange(1),
    default=256,
    metavar="N",
    help="Rows in each file. [default: 256]",
)
@click.option(
    "--strict_filenames",
    is_flag=True,
    help="Make it an error that COCO does not list a row, or that its file is missing.",
)
@common_options
def master(**options: Any) -> None:
    """Write all-*.parquet, as an older one-off script did.

    One row for each row of metadata.csv, with the image's bytes and its COCO as JSON text. Only
    for programs that read such files already; otherwise use build.

    \b
    Example:
      cocoshard master --src_root world --out_dir master
    """
    from cocoshard.commands.master import master as write

    result = write(**options)
    counts = ("written", "skipped_not_in_coco", "skipped_missing_image_file")
    line = " ".join(f"{name}={getattr(result, name)}" for name in counts)
    show(result, [f"Wrote {counted(result.shards, 'shard')} to {result.output}", line])


def main() -> None:
    prepare_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows is not UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    # As after Ctrl-C, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Dask and the Hub's client may want pandas.
    may_want_pandas = any("--scheduler" in word or "hf://" in word for word in sys.argv)
    if _HEAVY_COMMANDS.intersection(sys.argv[1:2]) and not may_want_pandas:
        hide_pandas()
        keep_freed_memory()
    program(prog_name="cocoshard")
