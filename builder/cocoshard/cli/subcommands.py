"""Each command's flags, and what it prints of its function's result."""

from typing import Any

import click

import cocoshard
from cocoshard.base.text import counted, human_size, listed
from cocoshard.cli.grouping import Command
from cocoshard.cli.history import add, build, diff, info, restore
from cocoshard.cli.options import (
    common_options,
    curation_options,
    source_options,
    split_options,
    workers_option,
)
from cocoshard.cli.printing import class_table, problem_count, rows_by_split, show, tell, warn


@click.command(cls=Command)
@click.argument("source", metavar="SOURCE|DATASET")
@click.option(
    "--decode", is_flag=True, help="Decode every image, to find damaged ones and resized copies."
)
@split_options
@curation_options
@source_options
@common_options
def check(as_json: bool, **options: Any) -> None:
    """Report problems, and leaks between splits. Writes nothing.

    \b
    Example:
      cocoshard check export.zip --decode
    """
    result = cocoshard.check(**options)
    warn(result, options["quiet"])
    lines = [f"{rows_by_split(result.rows)}, {counted(result.objects, 'object')}"]
    lines += [f"  read {path}" for path in result.files]
    if len(result.rows) > 1 and not options["decode"]:
        lines.append("  resized copies in other splits were not looked for; --decode finds them")
    show(
        result,
        as_json,
        "\n".join([*lines, *class_table(result.classes), problem_count(result.problems)]),
    )


@click.command(cls=Command)
@click.argument("dataset")
@click.option(
    "--against", metavar="SOURCE", help="Also compare every record and image with this source."
)
@workers_option
@source_options
@common_options
def verify(as_json: bool, **options: Any) -> None:
    """Check that a dataset is whole, and equals its source.

    Exits with 1 and shows the first differences if it does not.

    \b
    Example:
      cocoshard verify out --against my-coco
    """
    result = cocoshard.verify(**options)
    warn(result, options["quiet"])
    if result.ok:
        equal = f", and equal to {options['against']}" if options["against"] else ""
        text = f"{counted(result.files, 'file')} whole, with {rows_by_split(result.rows)}{equal}."
        for kind, count in result.counts.items():
            why = "that no row uses" if kind == "image_files" else "excused, as the build reported"
            rest = f", {count['excused']:,} {why}" if count["excused"] else ""
            line = (
                f"\n  {kind.replace('_', ' ')}: {count['present']:,} of {count['source']:,} "
                f"present{rest}"
            )
            text += line * bool(count["source"])
    else:
        text = "\n  ".join(
            [f"{counted(result.difference_count, 'difference')}:", *result.differences]
        )
    show(result, as_json, text)
    if not result.ok:
        raise SystemExit(1)


@click.command(cls=Command)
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
def export(as_json: bool, **options: Any) -> None:
    """Write the source's files again, or convert to COCO or YOLO.

    \b
    Examples:
      cocoshard export out ultra --layout yolo
      cocoshard export out kenya --where country=KE
    """
    result = cocoshard.export(**options)
    warn(result, options["quiet"])
    written = counted(result.files, "file")
    if "objects" in result.counts:
        written += f", {counted(result.counts['objects'], 'object')}"
    text = f"Exported {rows_by_split(result.rows)} to {result.dest}: {written}."
    show(result, as_json, text)


@click.command("write-state", cls=Command)
@click.argument("dataset")
@common_options
def write_state(as_json: bool, **options: Any) -> None:
    """Make a dataset open with datasets.load_from_disk.

    state.json cannot point at Parquet, so this adds an Arrow copy. It also works on what any
    other builder's download_and_prepare left.

    \b
    Example:
      cocoshard write-state s3://bucket/coco
    """
    result = cocoshard.write_state(**options)
    cost = f"The Arrow copy takes {human_size(result.bytes_written)} more."
    lines = [
        f"load_from_disk now opens {result.output}: {rows_by_split(result.rows)}.",
        cost if result.bytes_written else "The Arrow files were there already.",
    ]
    if result.images_embedded:
        lines.append(f"Embedded {counted(result.images_embedded, 'image')} that had only a path.")
    show(result, as_json, "\n".join(lines))


@click.command(cls=Command)
@click.argument("folder", metavar="DIR")
@common_options
def sample(folder: str, storage_options: dict[str, Any], as_json: bool, quiet: bool) -> None:
    """Draw a small COCO source to try things on.

    \b
    Example:
      cocoshard sample my-coco
    """
    from cocoshard.commands.sample import sample as draw

    result = draw(folder, storage_options=storage_options)
    show(
        result,
        as_json,
        f"Drew {counted(result.images, 'image')} with their COCO files in {result.source}",
    )


@click.command(cls=Command)
@click.argument("dataset")
@click.argument("repo", metavar="ORG/NAME")
@click.option("--public", is_flag=True, help="Make a new repo public. [default: private]")
@common_options
def push(as_json: bool, **options: Any) -> None:
    """Publish a dataset on the Hugging Face Hub.

    DATASET is a folder or a URL such as s3://bucket/coco. Only changed shards are uploaded. The
    token comes from HF_TOKEN or from `hf auth login`. To copy a dataset to S3, use build.

    \b
    Example:
      cocoshard push out my-org/my-coco
    """
    result = cocoshard.push(**options)
    warn(result, options["quiet"])
    if options["public"] and result.private:
        where = f"Change that at {result.url}/settings."
        tell([f"--public is for a new repo, so this one stays private. {where}"], options["quiet"])
    if result.foreign_shards:
        found = f"cocoshard did not write {listed(result.foreign_shards, 3)} in the repo."
        effect = "The default config leaves such files out, but a glob of data/ finds them."
        tell([f"{found} {effect}"], options["quiet"])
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


@click.command(cls=Command)
@click.argument("path", metavar="SOURCE|DATASET")
@click.argument("page", metavar="PAGE.html")
@click.option(
    "--limit", type=int, default=120, metavar="N", help="The most images to show. [default: 120]"
)
@curation_options
@source_options
@common_options
def preview(as_json: bool, **options: Any) -> None:
    """Write a page of annotated images, charts and problems.

    The page is one file, and needs no server or network.

    \b
    Example:
      cocoshard preview my-coco preview.html
    """
    result = cocoshard.preview(**options)
    warn(result, options["quiet"])
    show(
        result,
        as_json,
        f"Wrote {result.page} ({human_size(result.size)})\n"
        f"  {counted(result.pictures, 'picture')} of {rows_by_split(result.rows)}\n"
        f"  {problem_count(result.problems)}",
    )


@click.command(cls=Command)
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
    tell(result.warnings, options["quiet"])
    lines = [
        f"{counted(result.files_written, 'file')} written, {result.files_unchanged:,} unchanged, "
        f"in {result.output}",
        f"  images: {listed(result.image_columns) or 'none found'}",
        f"  class names: {listed(result.label_columns) or 'none known; --like restores them'}",
    ]
    show(result, as_json, "\n".join(lines))


@click.command(cls=Command)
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
def master(as_json: bool, **options: Any) -> None:
    """Write all-*.parquet, as an older one-off script did.

    One row for each row of metadata.csv, with the image's bytes and its COCO as JSON text. Only
    for programs that read such files already; otherwise use build.

    \b
    Example:
      cocoshard master --src_root world --out_dir master
    """
    from cocoshard.commands.master import master as write

    result = write(**options)
    warn(result, options["quiet"])
    show(
        result,
        as_json,
        f"Wrote {counted(result.shards, 'shard')} to {result.output}\n"
        f"written={result.written} skipped_not_in_coco={result.skipped_not_in_coco} "
        f"skipped_missing_image_file={result.skipped_missing_image_file}",
    )


COMMANDS = {
    "Make a dataset": (sample, build, add),
    "Look at a source or a dataset": (check, preview, info, verify),
    "Versions": (diff, restore),
    "Publish and export": (push, export, write_state),
    "Other programs' files": (repair, master),
}
