"""The part of `docs/reference.md` that is made from the program's help and its docstrings."""

import dataclasses
import inspect
import re
from collections import Counter
from typing import get_type_hints

import click

import cocoshard
from cocoshard.cli.main import COMMAND_GROUPS, program
from cocoshard.cli.options import OPTION_GROUPS
from cocoshard.commands.master import master
from cocoshard.commands.sample import sample

MARK = "<!-- `make docs` writes the rest of this page from the program. -->\n"
PUBLIC = {name: getattr(cocoshard, name) for name in cocoshard.__all__}
COMMANDS = {name: program.commands[name] for names in COMMAND_GROUPS.values() for name in names}


def generated():
    parts = [_overview(), *map(_command, COMMANDS), *_shared_options(), _results(), _other_names()]
    return "\n" + "\n\n".join(parts) + "\n"


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |"
        for line in lines
    )


def _link(text, heading):
    return f"[{text}](#{re.sub(r'[^a-z_ -]', '', heading.lower()).replace(' ', '-')})"


def _code(text):
    """Plain help, with its flags and placeholders set as code."""
    return re.sub(r"(?<![\w`-])--[a-z][\w-]*|\S*[<>*]\S*", r"`\g<0>`", text)


def _options(command):
    """Each option's flag with its argument, and its help, by its name."""
    context = click.Context(command)
    options = (own for own in command.params if isinstance(own, click.Option))
    return {own.name: own.get_help_record(context) for own in options}


def _option_table(records):
    return _table(
        ["Option", "Does"],
        [[f"`{flag}`", _code(text.removesuffix("[x>=1]"))] for flag, text in records],
    )


def _usual():
    """The commonest help of each option that commands share."""
    shared = {name for names in OPTION_GROUPS.values() for name in names}
    found = Counter(pair for command in COMMANDS.values() for pair in _options(command).items())
    return {name: own for (name, own), _ in reversed(found.most_common()) if name in shared}


def _function(name):
    return PUBLIC.get(name.replace("-", "_")) or {"master": master, "sample": sample}[name]


def _result(name):
    return get_type_hints(inspect.unwrap(_function(name)))["return"]


def _overview():
    rows = ([_link(f"`{n}`", n), own.get_short_help_str(100)] for n, own in COMMANDS.items())
    return "## Commands\n\n" + _table(["Command", "Does"], rows)


def _command(name):
    command, usual = COMMANDS[name], _usual()
    usage = " ".join(command.collect_usage_pieces(click.Context(command))[1:])
    _, *about = inspect.cleandoc(command.help).partition("\b")[0].strip().split("\n\n")
    options = _options(command)
    parts = [f"### {name}", f"`cocoshard {name} {usage}".strip() + "`"]
    parts += (_code(" ".join(text.split())) for text in about)
    if own := [record for key, record in options.items() if record != usual.get(key)]:
        parts.append(_option_table(own))
    shared = []
    for heading, names in OPTION_GROUPS.items():
        flags = [usual[key][0].split()[0] for key in names if options.get(key, 0) == usual.get(key)]
        is_all = len(flags) == len(usual.keys() & names)
        title = heading.partition(" (")[0].lower()
        shared += (
            [_link(f"the options for {title}", heading)] if is_all else map("`{}`".format, flags)
        )
    function, result = _function(name), _result(name).__name__
    python = f" In Python it is `cocoshard.{function.__name__}`." * (function in PUBLIC.values())
    takes = f"It {'also takes' if own else 'takes'} {', '.join(shared)}."
    parts.append(f"{takes}{python} Result: {_link(f'`{result}`', result)}.")
    return "\n\n".join(parts)


def _shared_options():
    yield "## Shared options"
    usual = _usual()
    for heading, names in OPTION_GROUPS.items():
        yield f"### {heading}\n\n" + _option_table(usual[name] for name in names if name in usual)


def _results():
    parts = ["## Results"]
    for kind in (*dict.fromkeys(map(_result, COMMANDS)), cocoshard.Problem):
        section = re.search(r"(?ms)^Attributes:\n(.*?)(^\S|\Z)", inspect.getdoc(kind))
        told = dict(re.findall(r"(?m)^ {4}(\w+): (.*(?:\n {8}.*)*)", section[1] if section else ""))
        names = [field.name for field in dataclasses.fields(kind)]
        parts.append(f"### {kind.__name__}")
        if told:
            parts.append(
                _table(["Key", "Holds"], [[f"`{n}`", told[n]] for n in names if n in told])
            )
        if rest := [f"`{n}`" for n in names if n not in told and f"`{n}`" not in str(told)]:
            parts.append(f"It {'also has' if told else 'has'} {', '.join(rest)}.")
    return "\n\n".join(parts)


def _other_names():
    shown = {*map(_function, COMMANDS), *map(_result, COMMANDS), cocoshard.Problem}
    rows = []
    for name, value in PUBLIC.items():
        if value not in shown:
            rows.append([f"`{name}{_parameters(value)}`", inspect.getdoc(value).split("\n\n")[0]])
    return "## Other Python names\n\n" + _table(["Name", "Does"], rows)


def _parameters(value):
    """A short signature. One with many options is left to `help`."""
    if value is cocoshard.CocoshardError:
        return ""
    own = inspect.signature(value).parameters.values()
    words = [p.name + "=" * (p.default is not p.empty) for p in own if p.kind != p.VAR_KEYWORD]
    return (
        f"({', '.join(words if len(words) < 10 else [w for w in words if '=' not in w] + ['...'])})"
    )
