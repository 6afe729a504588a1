"""Results to stdout, warnings to stderr."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from cocoshard.base.problems import Problem, summarize
from cocoshard.base.text import counted


def show(result: Any, as_json: bool, text: str) -> None:
    """`details` stays out of the JSON, since it can hold millions of problems."""
    if as_json:
        names = (field.name for field in dataclasses.fields(result) if field.name != "details")
        text = json.dumps({name: getattr(result, name) for name in names})
    click.echo(text if as_json else printable(text))


def warn(problems: Sequence[Problem], quiet: bool) -> None:
    tell([summarize(problems)] if problems else [], quiet)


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
