"""Help under headings, by what commands and options are for; and slips in typing them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import click

from cocoshard.base.options import CurationKeywords, SourceKeywords, SplitKeywords, declared_options

# Any other option is a command's own, and comes first.
_OPTION_GROUPS = {
    "Curating (applied in this order)": [*declared_options(CurationKeywords)],
    "Splitting": [*declared_options(SplitKeywords)],
    "Reading the source": [*declared_options(SourceKeywords), "strict"],
    "Writing the dataset": ["format", "max_shard_size", "keep", "allow_loss"],
    "Running": ["workers", "scheduler", "storage_options", "as_json", "quiet", "help"],
}


class Command(click.Command):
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
            for heading, names in _OPTION_GROUPS.items()
        }
        _write_groups(formatter, {"Options": list(own.values()), **shared})


class Group(click.Group):
    def __init__(self, groups: Mapping[str, Sequence[click.Command]], **settings: Any) -> None:
        commands = [command for group in groups.values() for command in group]
        super().__init__(commands=commands, **settings)
        self._groups = groups

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            heading: [(str(command.name), command.get_short_help_str(100)) for command in group]
            for heading, group in self._groups.items()
        }
        _write_groups(formatter, rows)


def _write_groups(
    formatter: click.HelpFormatter, groups: Mapping[str, Sequence[tuple[str, str]]]
) -> None:
    """With one column for the texts of all groups."""
    widest = 28
    width = max(len(term) for rows in groups.values() for term, _ in rows if len(term) <= widest)
    for heading, rows in groups.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl([(term.ljust(width), text) for term, text in rows], width)
