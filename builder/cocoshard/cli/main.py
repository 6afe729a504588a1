"""The `cocoshard` program: its list of commands, and how errors become exit statuses."""

import io
import signal
import sys
from typing import Any

import click

from cocoshard.base import VERSION
from cocoshard.base.errors import CocoshardError, UsageError
from cocoshard.base.process import hide_pandas, keep_freed_memory, prepare_process
from cocoshard.cli.commands import COMMANDS
from cocoshard.cli.options import write_groups
from cocoshard.cli.reports import printable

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
_HEAVY_COMMANDS = set("build add curate remove move check export verify master".split())


class _Program(click.Group):
    """Lists its commands under headings, and turns their errors into sentences."""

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
    cls=_Program,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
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
