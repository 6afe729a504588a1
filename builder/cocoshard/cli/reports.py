"""What the commands print: results to stdout, and problems and notes to stderr."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

import cocoshard
from cocoshard.base.errors import StorageError
from cocoshard.base.problems import UndoNote, summarize
from cocoshard.base.text import counted, human_size, listed

# The most lines in a list, past which it points to `--json`.
_MOST_CLASSES = 20
_MOST_INPUTS = 5


def given(option: str) -> Any:
    """The value of one of the running command's options."""
    return click.get_current_context().params.get(option)


def warn(*lines: str) -> None:
    for line in () if given("quiet") else lines:
        click.echo(printable(line), err=True)


def show(result: Any, lines: Iterable[str]) -> None:
    """Print a result's problems and notes, and then its `lines`, or with `--json` its fields."""
    if (problems := getattr(result, "details", None)) and not given("quiet"):
        warn(summarize(problems))
    warn(*(f"Note: {note}" for note in getattr(result, "notes", ())))
    text = printable("\n".join(lines))  # Making the lines may give warnings, also with `--json`.
    if given("as_json"):
        names = (field.name for field in dataclasses.fields(result) if field.name != "details")
        text = json.dumps({name: getattr(result, name) for name in names})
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


def changed(result: cocoshard.BuildResult, title: str) -> Iterator[str]:
    """What a command that writes has done, or with `--dry-run` would do."""
    yield f"Dry run: {result.output} is unchanged. It would have" if given("dry_run") else title
    yield f"  {totals(result)}"
    if given("dry_run"):
        yield f"  {problems_text(result.problems)}"
        yield f"  {result.summary}"
        return
    yield from _inputs(result.inputs)
    shards = f"{counted(result.shards_written, 'shard')} written, {result.shards_reused:,} reused"
    yield f"  {shards}, {human_size(result.size)} in all"
    where = f", listed in {result.problems_file}" if result.problems else ""
    yield f"  {problems_text(result.problems)}{where}"
    can_undo = any(isinstance(note, UndoNote) for note in result.notes)
    undo = " (cocoshard restore undoes this)" if can_undo else ""
    yield f"  version {result.version}: {result.summary}{undo}"


def totals(result: cocoshard.BuildResult | cocoshard.CheckResult | cocoshard.InfoResult) -> str:
    return f"{rows_text(result.rows)}, {counted(result.objects, 'object')}"


def rows_text(rows: Mapping[str, int]) -> str:
    parts = ", ".join(f"{split} {count:,}" for split, count in rows.items())
    return f"{counted(sum(rows.values()), 'row')} ({parts})"


def problems_text(problems: Mapping[str, int]) -> str:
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


def class_table(classes: Mapping[str, Mapping[str, int]]) -> list[str]:
    """The commonest classes' counts, with a column for each split, between blank lines."""
    sums = Counter[str]()
    for counts in classes.values():
        sums.update(counts)
    table = [["class", *classes]]
    for name, _ in sums.most_common(_MOST_CLASSES):
        table.append([name[:40], *(f"{counts.get(name, 0):,}" for counts in classes.values())])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]
    if len(sums) > _MOST_CLASSES:
        lines.append(f"... and {len(sums) - _MOST_CLASSES:,} more classes; --json lists all")
    return ["", *lines, ""] if sums else []
