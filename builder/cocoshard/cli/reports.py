"""What the commands print: results to stdout, and problems and notes to stderr."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import click

import cocoshard
from cocoshard.base.errors import StorageError
from cocoshard.base.options import TABLE_FORMAT
from cocoshard.base.problems import UndoNote, summarize
from cocoshard.base.text import counted, human_size, listed

# The most lines in a list, past which it points to `--json`.
_MOST_CLASSES = 20
_MOST_VERSIONS = 20
MOST_IMAGES = 20
_MOST_INPUTS = 5


def show(result: Any, lines: Iterable[str], warnings: Iterable[str] = ()) -> None:
    """Print a result's problems and notes, and then its `lines`, or with `--json` its fields."""
    context = click.get_current_context()
    if not context.params["quiet"]:
        if problems := getattr(result, "details", None):
            click.echo(printable(summarize(problems)), err=True)
        for line in [*(f"Note: {note}" for note in getattr(result, "notes", ())), *warnings]:
            click.echo(printable(line), err=True)
    if context.meta["as_json"]:
        names = (field.name for field in dataclasses.fields(result) if field.name != "details")
        text = json.dumps({name: getattr(result, name) for name in names})
    else:
        text = printable("\n".join(lines))
    try:
        click.echo(text)
    except OSError as error:
        # The interpreter would otherwise try to flush the text again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # Its reader, such as `head`, has had enough.
            return
        raise StorageError(
            f"The work is done, but its result cannot be printed: {error.strerror}."
        ) from None


def printable(text: str) -> str:
    """Escape control codes, which names from a source must not send to the terminal."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def build(result: cocoshard.BuildResult, title: str) -> Iterator[str]:
    yield title
    yield f"  {_rows(result.rows)}, {counted(result.objects, 'object')}"
    yield from _inputs(result.inputs)
    shards = f"{counted(result.shards_written, 'shard')} written, {result.shards_reused:,} reused"
    yield f"  {shards}, {human_size(result.size)} in all"
    where = f", listed in {result.problems_file}" if result.problems else ""
    yield f"  {_problems(result.problems)}{where}"
    can_undo = any(isinstance(note, UndoNote) for note in result.notes)
    undo = " (cocoshard restore undoes this)" if can_undo else ""
    yield f"  version {result.version}: {result.summary}{undo}"


def changed(result: cocoshard.BuildResult, title: str, is_dry_run: bool) -> Iterator[str]:
    if not is_dry_run:
        yield from build(result, title)
        return
    yield f"Dry run: {result.output} is unchanged. It would have"
    yield f"  {_rows(result.rows)}, {counted(result.objects, 'object')}"
    yield f"  {_problems(result.problems)}"
    yield f"  {result.summary}"


def add(result: cocoshard.BuildResult, is_dry_run: bool) -> Iterator[str]:
    # A new dataset is named as such, since its name may be a mistyped one.
    new = " (a new dataset)" if result.version == 1 and result.shards_written else ""
    return changed(result, f"Added to {result.output}{new}", is_dry_run)


def check(result: cocoshard.CheckResult, decode: bool) -> Iterator[str]:
    yield f"{_rows(result.rows)}, {counted(result.objects, 'object')}"
    yield from (f"  read {path}" for path in result.files)
    if len(result.rows) > 1 and not decode:
        yield "  resized copies in other splits were not looked for; --decode finds them"
    yield from _class_table(result.classes)
    yield _problems(result.problems)


def preview(result: cocoshard.PreviewResult) -> Iterator[str]:
    yield f"Wrote {result.page} ({human_size(result.size)})"
    if result.summary:
        yield f"  {result.summary}"
    if not result.pictures:
        yield "  No image to show"
        return
    yield f"  {counted(result.pictures, 'picture')} of {_rows(result.rows)}"
    yield f"  {_problems(result.problems)}"


def info(result: cocoshard.InfoResult) -> Iterator[str]:
    yield f"{result.dataset}, version {result.version}"
    yield f"  {_rows(result.rows)}, {counted(result.objects, 'object')}, {human_size(result.size)}"
    by_split = {s: {n: c.get(s, 0) for n, c in result.classes.items()} for s in result.rows}
    yield from _class_table(by_split) or [""]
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


def verify(result: cocoshard.VerifyResult, against: str | None) -> Iterator[str]:
    if not result.ok:
        yield f"{counted(result.difference_count, 'difference')}:"
        yield from (f"  {difference}" for difference in result.differences)
        return
    equal = f", and equal to {against}" if against else ""
    yield f"{counted(result.files, 'file')} whole, with {_rows(result.rows)}{equal}."
    for kind, count in result.counts.items():
        if count["source"]:
            why = "that no row uses" if kind == "image_files" else "excused, as the build reported"
            rest = f", {count['excused']:,} {why}" if count["excused"] else ""
            present = f"{count['present']:,} of {count['source']:,} present"
            yield f"  {kind.replace('_', ' ')}: {present}{rest}"


def diff(result: cocoshard.DiffResult) -> Iterator[str]:
    yield f"{result.old} to {result.new}"
    yield f"  {result.summary}"
    for change, images in groupby(result.images, lambda image: image["change"]):
        yield f"\n{change.capitalize()}"
        for image in images:
            name = "/".join(filter(None, [image["source_name"], image["file_name"]]))
            details = f": {'; '.join(image['details'])}" if image["details"] else ""
            line = f"  {name} (id {image['image_id']}, {image['split']}){details}"
            yield line.replace("\n", "\\n")
        if result.changes[change] > MOST_IMAGES:
            yield f"  ... and {result.changes[change] - MOST_IMAGES:,} more; --json lists all"


def restore(result: cocoshard.RestoreResult) -> Iterator[str]:
    yield f"Restored version {result.restored} of {result.output}"
    yield f"  {_rows(result.rows)}"
    yield f"  version {result.version}: {result.summary}"


def tag(result: cocoshard.TagResult) -> Iterator[str]:
    yield f"{result.output} has {counted(len(result.tags), 'tag')}"
    yield from (f"  {name}: version {number}" for name, number in result.tags.items())


def push(result: cocoshard.PushResult) -> Iterator[str]:
    verb = "Pushed to" if result.changed else "Nothing to push to"
    yield f"{verb} {result.url} ({'private' if result.private else 'public'})"
    yield f"  {_rows(result.rows)}"
    others = f"{result.shards_reused:,} reused, {result.shards_removed:,} removed"
    yield f"  {counted(result.shards_uploaded, 'shard')} uploaded, {others}"
    yield f'  datasets.load_dataset("{result.repo}", revision="{result.commit}")'


def push_warnings(result: cocoshard.PushResult, public: bool) -> Iterator[str]:
    if public and result.private:
        where = f"Change that at {result.url}/settings."
        yield f"--public is for a new repo, so this one stays private. {where}"
    if result.foreign_shards:
        found = f"cocoshard did not write {listed(result.foreign_shards, 3)} in the repo."
        yield f"{found} The default config leaves such files out, but a glob of data/ finds them."


def export(result: cocoshard.ExportResult) -> Iterator[str]:
    written = counted(result.files, "file")
    if "objects" in result.counts:
        written += f", {counted(result.counts['objects'], 'object')}"
    yield f"Exported {_rows(result.rows)} to {result.dest}: {written}."


def write_state(result: cocoshard.WriteStateResult) -> Iterator[str]:
    yield f"load_from_disk now opens {result.output}: {_rows(result.rows)}."
    if result.bytes_written:
        yield f"The Arrow copy takes {human_size(result.bytes_written)} more."
    else:
        yield "The Arrow files were there already."
    if result.images_embedded:
        yield f"Embedded {counted(result.images_embedded, 'image')} that had only a path."


def repair(result: cocoshard.RepairResult) -> Iterator[str]:
    files = f"{counted(result.files_written, 'file')} written, {result.files_unchanged:,} unchanged"
    yield f"{files}, in {result.output}"
    yield f"  images: {listed(result.image_columns) or 'none found'}"
    yield f"  class names: {listed(result.label_columns) or 'none known; --like restores them'}"


def _rows(rows: Mapping[str, int]) -> str:
    parts = ", ".join(f"{split} {count:,}" for split, count in rows.items())
    return f"{counted(sum(rows.values()), 'row')} ({parts})"


def _problems(problems: Mapping[str, int]) -> str:
    return counted(sum(problems.values()), "problem") if problems else "no problems"


def _inputs(inputs: Mapping[str, Mapping[str, tuple[str, ...]]]) -> Iterator[str]:
    """Say what each split was made from. Splits that were made from the same share a line."""
    splits: dict[str, list[str]] = {}
    for split, found in inputs.items():
        folders = found["image_folders"]
        text = f"{listed(found['annotations'], 2)}; images in {', '.join(folders[:2])}"
        if len(folders) > 2:
            text += " and more"
        if found["tables"]:
            text += f"; table {listed(found['tables'], 2)}"
        splits.setdefault(text, []).append(split)
    yield from [f"  {listed(names)}: {text}" for text, names in splits.items()][:_MOST_INPUTS]
    if len(splits) > _MOST_INPUTS:
        yield f"  ... and {len(splits) - _MOST_INPUTS:,} more; --json lists all"


def _class_table(classes: Mapping[str, Mapping[str, int]]) -> list[str]:
    """The commonest classes' counts, with a column for each split, between blank lines."""
    totals = Counter[str]()
    for counts in classes.values():
        totals.update(counts)
    table = [["class", *classes]]
    for name, _ in totals.most_common(_MOST_CLASSES):
        table.append([name[:40], *(f"{counts.get(name, 0):,}" for counts in classes.values())])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]
    if len(totals) > _MOST_CLASSES:
        lines.append(f"... and {len(totals) - _MOST_CLASSES:,} more classes; --json lists all")
    return ["", *lines, ""] if totals else []
