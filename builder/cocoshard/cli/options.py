"""The flags that several commands share, each named as its Python keyword, and their help."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import click

from cocoshard.base.options import (
    CurationKeywords,
    F,
    Option,
    Renames,
    SourceKeywords,
    SplitKeywords,
    SplitPaths,
    StorageOptions,
    Where,
    choices_of,
    declared_options,
)

# Never parsed as JSON: a secret may be all digits.
_TEXT_OPTIONS = ("key", "secret", "token", "password", "username", "profile", "account_key")
# The headings of a command's help. Any other option is a command's own, and comes first.
OPTION_GROUPS = {
    "Curating (applied in this order)": [*declared_options(CurationKeywords)],
    "Splitting": [*declared_options(SplitKeywords)],
    "Reading the source": [*declared_options(SourceKeywords), "strict"],
    "Writing the dataset": ["format", "max_shard_size", "keep", "allow_loss", "dry_run"],
    "Running": ["workers", "scheduler", "storage_options", "as_json", "quiet", "help"],
}


class Command(click.Command):
    """A command that lists its options under headings, and notes one that is given twice."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, typed = self.make_parser(ctx).parse_args(list(args))
        valued = (p for p in typed if isinstance(p, click.Option) and not p.is_flag)
        for flag, times in Counter(p.opts[0] for p in valued if not p.multiple).items():
            if times > 1:
                click.echo(f"Note: {flag} is repeated, and only the last counts.", err=True)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        own = {
            option.name if option in self.params else "help": record
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx))
        }
        shared = {
            heading: [own.pop(name) for name in names if name in own]
            for heading, names in OPTION_GROUPS.items()
        }
        write_groups(formatter, {"Options": list(own.values()), **shared})


def write_groups(
    formatter: click.HelpFormatter, groups: Mapping[str, Sequence[tuple[str, str]]]
) -> None:
    """Write terms and their texts under headings, with all the texts in one column."""
    widest = 28
    width = max(len(term) for rows in groups.values() for term, _ in rows if len(term) <= widest)
    for heading, rows in groups.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl([(term.ljust(width), text) for term, text in rows], width)


def _storage_options(_context: object, _option: object, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs. A dot in a key nests it, and a value is JSON where it can be."""
    options: dict[str, Any] = {}
    for pair in pairs:
        path, has_value, text = pair.partition("=")
        if not (path and has_value):
            raise click.BadParameter("write it as KEY=VALUE, such as anon=true.")
        *parents, key = path.split(".")
        target = options
        for parent in parents:
            target = target.setdefault(parent, {})
        try:
            literal = text.lower() if text in ("True", "False") else text
            target[key] = text if key.endswith(_TEXT_OPTIONS) else json.loads(literal)
        except ValueError:
            target[key] = text
    return options


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine decorators, as if they stood in this order."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


common_options = _together(
    click.option(
        "--storage-option",
        "storage_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_storage_options,
        help="For fsspec, such as endpoint_url=http://localhost:9000. Repeatable.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
    click.option("--quiet", is_flag=True, help="Show no progress and no warnings."),
)


def _flag(name: str, kind: Any, option: Option) -> Callable[[Any], Any]:
    """The flag of a keyword that `base.options` declares, by its type."""
    flag = f"--{name.replace('_', '-')}"
    settings: dict[str, Any] = {"help": option.help, "metavar": option.metavar}
    if kind in (SplitPaths, Renames, Where, StorageOptions):
        settings |= {"multiple": True, "help": f"{option.help} Repeatable."}
    if kind == StorageOptions:
        flag, settings["callback"] = flag.removesuffix("s"), _storage_options
    elif kind is bool:
        settings["is_flag"] = True
    elif name == "classes":
        settings |= {"multiple": True, "callback": lambda _context, _option, own: ",".join(own)}
    elif choices := choices_of(kind):
        settings["type"] = click.Choice(choices)
    elif numbers := {int, float} & {kind, *get_args(kind)}:
        settings["type"] = numbers.pop()
    return click.option(flag, name, **settings)


def _flags(keywords: type) -> Callable[[F], F]:
    return _together(*(_flag(name, *found) for name, found in declared_options(keywords).items()))


split_options, curation_options = _flags(SplitKeywords), _flags(CurationKeywords)
strict_option = click.option("--strict", is_flag=True, help="Make any problem an error.")
source_options = _together(_flags(SourceKeywords), strict_option)


workers_option = click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Cores to use. [default: all]"
)
keep_option = click.option(
    "--keep",
    callback=lambda _context, _option, text: int(text) if text and text.isdecimal() else text,
    metavar="N|all",
    help="Earlier versions to keep, beside tagged ones. [default: all, or as last time]",
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Say what would change, and write nothing."
)
shard_options = _together(
    click.option(
        "--max-shard-size",
        metavar="SIZE",
        help="Cut data files at about this size. [default: 500MB, or as last time]",
    ),
    workers_option,
    click.option("--scheduler", metavar="ADDRESS", help="Write the shards on this Dask cluster."),
    keep_option,
)
writing_options = _together(
    shard_options,
    click.option("--allow-loss", is_flag=True, help="Go on though images or labels would be lost."),
    split_options,
    curation_options,
    source_options,
)
selecting_options = _together(
    click.option("--source", metavar="NAME", help="The images of this source."),
    click.option("--image", multiple=True, metavar="NAME_OR_ID", help="This image. Repeatable."),
    click.option("--split", metavar="NAME", help="The images of this split."),
    dry_run_option,
    workers_option,
    keep_option,
)
