"""Results to stdout, warnings to stderr."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import click

from cocoshard.base.errors import StorageError
from cocoshard.base.problem_log import summarize
from cocoshard.base.text import counted

_MOST_CLASSES = 20


def show(result: Any, as_json: bool, text: str) -> None:
    """`details` stays out of the JSON, since it can hold millions of problems."""
    if as_json:
        names = (field.name for field in dataclasses.fields(result) if field.name != "details")
        text = json.dumps({name: getattr(result, name) for name in names})
    try:
        click.echo(text if as_json else printable(text))
    except OSError as error:
        # Or the interpreter would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # Its reader, such as `head`, has had enough.
            return
        raise StorageError(
            f"The work is done, but its result cannot be printed: {error.strerror}."
        ) from None


def warn(result: Any, quiet: bool) -> None:
    """A result's problems and notes."""
    problems = vars(result).get("details", ())  # Not unpacked, since there may be millions.
    tell([summarize(problems)] if problems else [], quiet)
    tell((f"Note: {note}" for note in getattr(result, "notes", ())), quiet)


def tell(lines: Iterable[str], quiet: bool) -> None:
    for line in () if quiet else lines:
        click.echo(printable(line), err=True)


def printable(text: str) -> str:
    """Names from a source must not send control codes to the terminal."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in text)


def rows_by_split(rows: Mapping[str, int]) -> str:
    parts = ", ".join(f"{split} {count:,}" for split, count in rows.items())
    return f"{counted(sum(rows.values()), 'row')} ({parts})"


def problem_count(problems: Mapping[str, int]) -> str:
    return counted(sum(problems.values()), "problem") if problems else "no problems"


def class_table(classes: dict[str, dict[str, int]]) -> list[str]:
    names = dict.fromkeys(name for counts in classes.values() for name in counts)
    ranked = sorted(
        names, key=lambda name: -sum(counts.get(name, 0) for counts in classes.values())
    )
    table = [["class", *classes]]
    table += [
        [n[:40], *(f"{c.get(n, 0):,}" for c in classes.values())] for n in ranked[:_MOST_CLASSES]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]
    if len(ranked) > _MOST_CLASSES:
        lines.append(f"... and {len(ranked) - _MOST_CLASSES:,} more classes; --json lists all")
    return ["", *lines, ""] if ranked else []
