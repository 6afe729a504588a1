"""What a manifest keeps of a source: its name, its files, and what it says of itself."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from cocoshard.base.errors import UsageError
from cocoshard.base.options import PathLike, SourceOptions
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import Record, id_text
from cocoshard.dataset.manifest import CocoFile, Origin, StoredSourceOptions, converted
from cocoshard.sources.files.tree import CONFIG_ENDINGS, path_parts
from cocoshard.storage.locations import TAR_SUFFIXES

_ARCHIVE = re.compile("|".join(f"{re.escape(end)}$" for end in (".zip", *TAR_SUFFIXES)), re.I)
# Every export of a tool has a file of this name, so its folder tells more.
_USUAL_FILE = re.compile(
    r"((annotations?|coco|instances|default|labels|result|dataset|data|obj|train|val|valid|test)"
    r"|[\W_])*",
    re.I,
)
_UNUSABLE = re.compile(
    r"""[/\\:*?"<>|]|^[.\s]|[.\s]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)""", re.IGNORECASE
)
_MOST_BYTES = 100
# For the source of a dataset that was built before sources had names.
UNNAMED = "original"
_MOST_FACTS = 30
_LONGEST_FACT = 500


def default_name(location: PathLike) -> str:
    """What a source is called in a dataset of several. An export makes a folder of that name."""
    text = os.fspath(location)
    if "://" in text:
        url = urlsplit(text)
        is_web = url.scheme in ("http", "https")
        # In a bucket's key, `?`, `#` and `%` mean nothing.
        path = unquote(url.path) if is_web else text.split("://")[1].partition("/")[2]
        text = f"{url.hostname}/{path}"
    else:
        text = os.path.abspath(os.path.expanduser(text))
    *folders, name = path_parts(as_unicode(text)) or [""]
    if name.lower().endswith((".json", *CONFIG_ENDINGS)):
        name = name.rpartition(".")[0]
        while folders and _USUAL_FILE.fullmatch(name):
            name = folders.pop()
    # macOS spells accents apart, and the same folder must be the same source everywhere.
    return unicodedata.normalize("NFC", _ARCHIVE.sub("", name))


def is_usable_name(name: str) -> bool:
    fits = name.isprintable() and 0 < len(name.encode()) <= _MOST_BYTES
    return fits and not _UNUSABLE.search(name)


def require_usable_name(name: str, others: Iterable[str]) -> None:
    if not is_usable_name(name):
        raise UsageError(
            f"{shown(name)} cannot be a source's name, which is also its folder in an export. Give "
            f"one with --name: up to {_MOST_BYTES} bytes of UTF-8, with no dot or space at an end "
            'and none of / \\ : * ? " < > |.'
        )
    for other in others:
        if other != name and other.casefold() == name.casefold():
            raise UsageError(
                f"There is a source {shown(other)}, and {shown(name)} differs only in case. "
                "Give --name: that one to replace its rows, or another to add these beside them."
            )


def new_origin(
    location: str,
    options: SourceOptions,
    files: Iterable[CocoFile],
    tables: Mapping[str, Record],
    **fields: Any,
) -> Origin:
    """The origin of a source that is read for the first time. `fields` are the rest of its own."""
    licenses = dict.fromkeys(pair for own in tables.values() for pair in _licenses(own))
    return Origin(
        files=tuple(files),
        options=converted(options, StoredSourceOptions),
        info=next(filter(None, map(_info, tables.values())), {}),
        licenses=tuple(licenses)[:_MOST_FACTS],
        name=default_name(location),
        **fields,
    )


def _text(value: object) -> str:
    return "" if value in (None, [], {}) else id_text(value)[:_LONGEST_FACT].strip()


def _info(tables: Record) -> dict[str, str]:
    info = tables.get("info")
    info = info[0] if type(info) is list and len(info) == 1 else info
    facts = list(info.items())[:_MOST_FACTS] if type(info) is dict else [("info", info)]
    return {_text(key): _text(value) for key, value in facts if _text(value)}


def _licenses(tables: Record) -> list[tuple[str, str]]:
    entries = tables.get("licenses")
    pairs = (
        (_text(entry.get("name")), _text(entry.get("url")))
        if type(entry) is dict
        else (_text(entry), "")
        for entry in (entries if type(entries) is list else [entries])
    )
    return [pair for pair in pairs if any(pair)]
