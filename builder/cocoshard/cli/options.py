"""Options that several commands share. Each has the name of its Python keyword."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

# Never parsed as JSON: a secret may be all digits.
_TEXT_OPTIONS = ("key", "secret", "token", "password", "username", "profile", "account_key")


def _storage_options(_context: object, _option: object, pairs: tuple[str, ...]) -> dict[str, Any]:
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

source_options = _together(
    click.option(
        "--annotations",
        multiple=True,
        metavar="[SPLIT=]FILE",
        help="A COCO file, or an archive or URL of some, in place of those found. Repeatable.",
    ),
    click.option(
        "--images",
        multiple=True,
        metavar="[SPLIT=]DIR",
        help="A folder, archive or URL to look for the pictures in. Repeatable.",
    ),
    click.option(
        "--metadata", metavar="FILE", help="The per-image table, if it is not metadata.csv."
    ),
    click.option(
        "--metadata-key", metavar="COLUMN", help="The table's column that names the image."
    ),
    click.option(
        "--only-listed", is_flag=True, help="Leave out images that have no row in the table."
    ),
    click.option(
        "--exif",
        type=click.Choice(["auto", "stored", "displayed"]),
        default="auto",
        help="Which way up turned photographs were labelled. By default their sizes tell.",
    ),
    click.option("--strict", is_flag=True, help="Make any problem an error."),
)

split_options = _together(
    click.option(
        "--split-ratios",
        metavar="NAME=SHARE,...",
        help="Divide the train split, such as train=0.8,validation=0.1,test=0.1.",
    ),
    click.option(
        "--group-by", metavar="COLUMN", help="Keep each of this column's groups in one split."
    ),
    click.option(
        "--split-column", metavar="COLUMN", help="Take each image's split from this column."
    ),
    click.option("--seed", type=int, default=0, help="Chooses among divisions. [default: 0]"),
)
