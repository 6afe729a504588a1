"""Each command's flags, its help, and the lines that it prints of its function's result."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

import click

import cocoshard
from cocoshard.base.options import TABLE_FORMAT, Layout, YoloTask, choices_of, worker_count
from cocoshard.base.text import counted, human_size, listed
from cocoshard.base.workers import WORTH_HELPERS, workers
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
    workers_option,
    writing_options,
)
from cocoshard.cli.reports import (
    changed,
    class_table,
    given,
    problems_text,
    rows_text,
    show,
    totals,
    warn,
)

if TYPE_CHECKING:
    from cocoshard.commands.master import MasterResult
    from cocoshard.commands.sample import SampleResult

COMMANDS: list[click.Command] = []
_FORMATS = click.Choice(["parquet", "arrow", "both"])
# The most lines in a list, past which it points to `--json`.
_MOST_VERSIONS = _MOST_IMAGES = 20


def _command(call: Callable[..., Any] | None = None) -> Callable[[Any], None]:
    """Make a command that shows the result of `call`, or of the public function of its name.

    Only the options that were typed are passed on, so every default is the function's own.
    """

    def register(report: Callable[[Any], Iterator[str]]) -> None:
        @wraps(report)
        def run(as_json: bool, **options: Any) -> None:
            context, untyped = click.get_current_context(), click.core.ParameterSource.DEFAULT
            typed = {n: v for n, v in options.items() if context.get_parameter_source(n) != untyped}
            show(result := (call or getattr(cocoshard, report.__name__))(**typed), report(result))
            if not result:  # That of `verify` is false if there is a difference.
                context.exit(1)

        COMMANDS.append(command := click.command(cls=Command)(run))
        common_options(command)

    return register


def _sample(quiet: bool = False, **options: Any) -> SampleResult:
    from cocoshard.commands.sample import sample

    return sample(**options)


def _master(**options: Any) -> MasterResult:
    from cocoshard.commands.master import master

    return master(**options)


def _diff(**options: Any) -> cocoshard.DiffResult:
    from cocoshard.commands.diff import abridged_diff

    return abridged_diff(None if given("as_json") else _MOST_IMAGES, **options)


def _build(**options: Any) -> cocoshard.BuildResult:
    with workers(worker_count(options.get("workers"))) as pool:
        if _looks_large(options["source"]):  # Then a helper does its imports beside this one's.
            pool.start(1, "cocoshard.writing.shards")
        return cocoshard.build(**options)


def _looks_large(source: str) -> bool:
    """Whether a source has a large COCO file, by a glance: it may hold a million images."""
    for folder in (source, os.path.join(source, "annotations")):
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            texts = (entry for entry in islice(entries, 100) if entry.name.endswith(".json"))
            if any(entry.stat().st_size >= WORTH_HELPERS for entry in texts):
                return True
    return False


@_command(_sample)
@click.argument("folder", metavar="DIR")
def sample(result: SampleResult) -> Iterator[str]:
    """Draw a small COCO source to try things on.

    \b
    Example:
      cocoshard sample my-coco
    """
    yield f"Drew {counted(result.images, 'image')} with their COCO files in {result.source}"


@_command(_build)
@click.argument("source")
@click.argument("output")
@click.option(
    "--format", type=_FORMATS, help="Arrow is what load_from_disk opens. [default: parquet]"
)
@writing_options
def build(result: cocoshard.BuildResult) -> Iterator[str]:
    """Build a dataset from a source; or update or copy one.

    SOURCE is COCO, YOLO, VOC or LabelMe in a folder or a zip, or any detection dataset. OUTPUT is
    a folder, a URL such as s3://bucket/coco, or hf://datasets/ORG/NAME.

    \b
    Examples:
      cocoshard build my-coco out
      cocoshard build out s3://bucket/coco
    """
    return changed(result, f"Built {result.output}")


@_command()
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
def add(result: cocoshard.BuildResult) -> Iterator[str]:
    """Add sources to a dataset, or start one that will grow.

    Earlier sources are not needed. One whose name the dataset has replaces those rows, or is passed
    over if unchanged. An image that two have is one row, with the annotations that changed
    last. The options apply to every SOURCE of the run, and are remembered with each. A
    table by itself, such as fixed.xlsx, gives its cells to the dataset's images.

    \b
    Example:
      cocoshard add my-dataset weeks/*
    """
    # A new dataset is named as such, since its name may be a mistyped one.
    new = " (a new dataset)" if result.version == 1 and result.shards_written else ""
    return changed(result, f"Added to {result.output}{new}")


@_command()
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
def curate(result: cocoshard.BuildResult) -> Iterator[str]:
    """Rename, filter, shrink or divide a dataset in place.

    Each curation option becomes a rule, which also holds for whatever is added later. With no
    option, it checks the current version's files and mends what is damaged.

    \b
    Examples:
      cocoshard curate my-dataset --rename sqare=square
      cocoshard curate my-dataset --freeze test
    """
    return changed(result, f"Curated {result.output}")


@_command()
@click.argument("dataset")
@click.option("--erase", is_flag=True, help="Take the pictures out of every version, for good.")
@click.option("--rule", type=int, metavar="N", help="Lift this rule, which `info` lists.")
@click.option("--allow-loss", is_flag=True, help="Go on though shared images would go too.")
@selecting_options
def remove(result: cocoshard.BuildResult) -> Iterator[str]:
    """Take out a source, pictures or a rule.

    With --source alone, that source goes with all that it said, and may be added again. Pictures
    that are named otherwise stay out, whichever source brings them later.

    \b
    Examples:
      cocoshard remove my-dataset --source bad-batch
      cocoshard remove my-dataset --image 0007.jpg
    """
    return changed(result, f"Removed from {result.output}")


@_command()
@click.argument("dataset")
@click.option("--to", required=True, metavar="SPLIT", help="The split that they go to.")
@click.option("--where", multiple=True, metavar="CONDITION", help="Only such images. Repeatable.")
@selecting_options
def move(result: cocoshard.BuildResult) -> Iterator[str]:
    """Move pictures to a split, and keep them there.

    \b
    Example:
      cocoshard move my-dataset --to test --where country=KE
    """
    return changed(result, f"Moved in {result.output}")


@_command()
@click.argument("source", metavar="SOURCE|DATASET")
@click.option(
    "--decode", is_flag=True, help="Decode every image, to find damaged ones and resized copies."
)
@split_options
@curation_options
@source_options
def check(result: cocoshard.CheckResult) -> Iterator[str]:
    """Report problems, and leaks between splits. Writes nothing.

    \b
    Example:
      cocoshard check export.zip --decode
    """
    yield totals(result)
    yield from (f"  read {path}" for path in result.files)
    if len(result.rows) > 1 and not given("decode"):
        yield "  resized copies in other splits were not looked for; --decode finds them"
    yield from class_table(result.classes)
    yield problems_text(result.problems)


@_command()
@click.argument("path", metavar="SOURCE|DATASET")
@click.argument("page", metavar="PAGE.html")
@click.option("--limit", type=int, metavar="N", help="The most images to show. [default: 120]")
@click.option(
    "--since", metavar="VERSION", help="Show what was added or changed after this number or tag."
)
@curation_options
@source_options
def preview(result: cocoshard.PreviewResult) -> Iterator[str]:
    """Write a page of annotated images, charts and problems.

    The page is one file, and needs no server or network.

    \b
    Example:
      cocoshard preview my-coco preview.html
      cocoshard preview my-dataset week.html --since 3
    """
    yield f"Wrote {result.page} ({human_size(result.size)})"
    if result.summary:
        yield f"  {result.summary}"
    if not result.pictures:
        yield "  No image to show"
        return
    yield f"  {counted(result.pictures, 'picture')} of {rows_text(result.rows)}"
    yield f"  {problems_text(result.problems)}"


@_command()
@click.argument("dataset")
def info(result: cocoshard.InfoResult) -> Iterator[str]:
    """Show splits, classes, columns, sources and versions.

    \b
    Example:
      cocoshard info my-dataset
    """
    yield f"{result.dataset}, version {result.version}"
    yield f"  {totals(result)}, {human_size(result.size)}"
    by_split = {s: {n: c.get(s, 0) for n, c in result.classes.items()} for s in result.rows}
    yield from class_table(by_split) or [""]
    yield "Columns"
    width = max(map(len, result.columns))
    yield from (f"  {name.ljust(width)}  {kind}" for name, kind in result.columns.items())
    yield "\nSources"
    for source in result.sources:
        line = f"  {source['name']}: {counted(source['rows'], 'row')}"
        if source["format"] == TABLE_FORMAT:
            line = f"  {source['name']}: a table, with cells of {counted(source['covered'], 'row')}"
        elif source["covered"]:
            line += f", and {source['covered']:,} whose objects are another's"
        yield f"{line}; {' '.join(source['options'])}" if source["options"] else line
    if result.rules:
        yield "\nRules"
        yield from (f"  {rule['number']}: {rule['text']}" for rule in result.rules)
    keep = "all" if result.keep is None else result.keep
    yield f"\nVersions (--keep {keep}; the earlier ones take {human_size(result.kept_size)})"
    for number, version in enumerate(result.versions):
        tags = "".join(f" @{name}" for name in version["tags"])
        about = filter(None, [version["time"], counted(version["rows"], "row"), version["summary"]])
        if tags or number < _MOST_VERSIONS:
            yield f"  {version['version']}{tags}: {'; '.join(about)}"
    if len(result.versions) > _MOST_VERSIONS:
        yield f"  --json lists all {len(result.versions):,}"


@_command()
@click.argument("dataset")
@click.option(
    "--against", metavar="SOURCE", help="Also compare every record and image with this source."
)
@workers_option
@source_options
def verify(result: cocoshard.VerifyResult) -> Iterator[str]:
    """Check that a dataset is whole, and equals its source.

    Exits with 1 and shows the first differences if it does not.

    \b
    Example:
      cocoshard verify out --against my-coco
    """
    if not result.ok:
        yield f"{counted(result.difference_count, 'difference')}:"
        yield from (f"  {difference}" for difference in result.differences)
        return
    equal = f", and equal to {given('against')}" if given("against") else ""
    yield f"{counted(result.files, 'file')} whole, with {rows_text(result.rows)}{equal}."
    for kind, count in result.counts.items():
        if count["source"]:
            why = "that no row uses" if kind == "image_files" else "excused, as the build reported"
            rest = f", {count['excused']:,} {why}" if count["excused"] else ""
            present = f"{count['present']:,} of {count['source']:,} present"
            yield f"  {kind.replace('_', ' ')}: {present}{rest}"


@_command(_diff)
@click.argument("old")
@click.argument("new", required=False)
def diff(result: cocoshard.DiffResult) -> Iterator[str]:
    """Show which images differ between two datasets or versions.

    With one dataset, show what its latest version changed. DATASET@N names a version.

    \b
    Example:
      cocoshard diff my-dataset@3 my-dataset
    """
    yield f"{result.old} to {result.new}"
    yield f"  {result.summary}"
    for change, images in groupby(result.images, lambda image: image["change"]):
        yield f"\n{change.capitalize()}"
        for image in images:
            name = "/".join(filter(None, [image["source_name"], image["file_name"]]))
            details = f": {'; '.join(image['details'])}" if image["details"] else ""
            line = f"  {name} (id {image['image_id']}, {image['split']}){details}"
            yield line.replace("\n", "\\n")
        if result.changes[change] > _MOST_IMAGES:
            yield f"  ... and {result.changes[change] - _MOST_IMAGES:,} more; --json lists all"


@_command()
@click.argument("dataset")
@click.option(
    "--version",
    metavar="N|TAG",
    help="The version to bring back. [default: the one before the last change]",
)
@click.option("--allow-loss", is_flag=True, help="Of a damaged version, take the whole rows.")
def restore(result: cocoshard.RestoreResult) -> Iterator[str]:
    """Undo: make a new version of a dataset from an earlier one.

    \b
    Example:
      cocoshard restore my-dataset
    """
    yield f"Restored version {result.restored} of {result.output}"
    yield f"  {rows_text(result.rows)}"
    yield f"  version {result.version}: {result.summary}"


@_command()
@click.argument("dataset")
@click.argument("name")
@click.option("--version", metavar="N", help="The version to name. [default: the latest]")
@click.option("--delete", is_flag=True, help="Take the tag away.")
def tag(result: cocoshard.TagResult) -> Iterator[str]:
    """Name a version, so that it stays and DATASET@NAME opens it.

    \b
    Example:
      cocoshard tag my-dataset paper
    """
    yield f"{result.output} has {counted(len(result.tags), 'tag')}"
    yield from (f"  {name}: version {number}" for name, number in result.tags.items())


@_command()
@click.argument("dataset")
@click.argument("repo", metavar="ORG/NAME")
@click.option("--public", is_flag=True, help="Make a new repo public. [default: private]")
@click.option("--as-is", is_flag=True, help="Publish GPS coordinates and home folders' paths too.")
@click.option(
    "--squash", is_flag=True, help="Clear the repo's history, with its versions and tags."
)
@click.option("--allow-loss", is_flag=True, help="Remove sources that were added on the Hub.")
def push(result: cocoshard.PushResult) -> Iterator[str]:
    """Publish a dataset on the Hugging Face Hub.

    DATASET is a folder or a URL such as s3://bucket/coco. Only changed shards are uploaded. The
    token comes from HF_TOKEN or from `hf auth login`. To copy a dataset to S3, use build.

    \b
    Example:
      cocoshard push out my-org/my-coco
    """
    if given("public") and result.private:
        where = f"Change that at {result.url}/settings."
        warn(f"--public is for a new repo, so this one stays private. {where}")
    if result.foreign_shards:
        found = f"cocoshard did not write {listed(result.foreign_shards, 3)} in the repo."
        warn(f"{found} The default config leaves such files out, but a glob of data/ finds them.")
    verb = "Pushed to" if result.changed else "Nothing to push to"
    yield f"{verb} {result.url} ({'private' if result.private else 'public'})"
    yield f"  {rows_text(result.rows)}"
    others = f"{result.shards_reused:,} reused, {result.shards_removed:,} removed"
    yield f"  {counted(result.shards_uploaded, 'shard')} uploaded, {others}"
    yield f'  datasets.load_dataset("{result.repo}", revision="{result.commit}")'


@_command()
@click.argument("dataset", metavar="DATASET|SOURCE")
@click.argument("dest")
@click.option(
    "--layout",
    type=click.Choice(choices_of(Layout)),
    help="The source's own files, normalised COCO, or YOLO. [default: source]",
)
@click.option(
    "--task",
    type=click.Choice(choices_of(YoloTask)),
    help="What YOLO's rows hold. [default: detect]",
)
@click.option("--split", metavar="NAME", help="Export only this split.")
@click.option("--no-images", is_flag=True, help="Write only the annotations and the table.")
@workers_option
@curation_options
@source_options
def export(result: cocoshard.ExportResult) -> Iterator[str]:
    """Write the source's files again, or convert to COCO or YOLO.

    \b
    Examples:
      cocoshard export out ultra --layout yolo
      cocoshard export out kenya --where country=KE
    """
    written = counted(result.files, "file")
    if "objects" in result.counts:
        written += f", {counted(result.counts['objects'], 'object')}"
    yield f"Exported {rows_text(result.rows)} to {result.dest}: {written}."


@_command()
@click.argument("dataset")
def write_state(result: cocoshard.WriteStateResult) -> Iterator[str]:
    """Make a dataset open with datasets.load_from_disk.

    state.json cannot point at Parquet, so this adds an Arrow copy. It also works on what any
    other builder's download_and_prepare left.

    \b
    Example:
      cocoshard write-state s3://bucket/coco
    """
    yield f"load_from_disk now opens {result.output}: {rows_text(result.rows)}."
    if result.bytes_written:
        yield f"The Arrow copy takes {human_size(result.bytes_written)} more."
    else:
        yield "The Arrow files were there already."
    if result.images_embedded:
        yield f"Embedded {counted(result.images_embedded, 'image')} that had only a path."


@_command()
@click.argument("path", metavar="PARQUET_OR_FOLDER")
@click.option("--output", metavar="DIR", help="Write here, and leave the input as it is.")
@click.option("--like", metavar="DATASET", help="Take the features from this dataset.")
@click.option(
    "--image-column",
    multiple=True,
    metavar="NAME",
    help="A column of bare bytes to load as images. Repeatable.",
)
def repair(result: cocoshard.RepairResult) -> Iterator[str]:
    """Give Parquet back its images and class names.

    For files that Dask, pandas, Polars or DuckDB wrote, whose images now load as dicts of bytes
    and path. No value changes.

    \b
    Example:
      cocoshard repair filtered --like out
    """
    warn(*result.warnings)
    files = f"{counted(result.files_written, 'file')} written, {result.files_unchanged:,} unchanged"
    yield f"{files}, in {result.output}"
    yield f"  images: {listed(result.image_columns) or 'none found'}"
    yield f"  class names: {listed(result.label_columns) or 'none known; --like restores them'}"


@_command(_master)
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
    metavar="N",
    help="Rows in each file. [default: 256]",
)
@click.option(
    "--strict_filenames",
    is_flag=True,
    help="Make it an error that COCO does not list a row, or that its file is missing.",
)
def master(result: MasterResult) -> Iterator[str]:
    """Write all-*.parquet, as an older one-off script did.

    One row for each row of metadata.csv, with the image's bytes and its COCO as JSON text. Only
    for programs that read such files already; otherwise use build.

    \b
    Example:
      cocoshard master --src_root world --out_dir master
    """
    yield f"Wrote {counted(result.shards, 'shard')} to {result.output}"
    counts = ("written", "skipped_not_in_coco", "skipped_missing_image_file")
    yield " ".join(f"{name}={getattr(result, name)}" for name in counts)
