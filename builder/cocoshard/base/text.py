"""Users' text and sizes, made fit for messages and for UTF-8."""

import difflib
import re
import shlex
from collections.abc import Iterable

_SURROGATE = re.compile("[\ud800-\udfff]")


def is_unicode(text: str) -> bool:
    """JSON escapes and file names can hold lone surrogates, which UTF-8 cannot."""
    return text.isascii() or not _SURROGATE.search(text)


def as_unicode(text: str) -> str:
    return text if is_unicode(text) else text.encode("utf-8", "backslashreplace").decode()


def shown(value: object, limit: int = 80) -> str:
    """A value quoted for a message: short, on one line, without control characters."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def listed(names: Iterable[str], limit: int = 8) -> str:
    items = list(names)
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def nearest(name: str, names: Iterable[str], noun: str) -> str:
    """A sentence that helps to put a mistyped name right."""
    known = {other.casefold(): other for other in names}
    near = difflib.get_close_matches(name.casefold(), known, 3, 0.5)
    hint = f"Did you mean {' or '.join(shown(known[key]) for key in near)}? " * bool(near)
    return f"{hint}The {noun} are: {listed(map(shown, known.values()), 40) or 'none'}."


def counted(count: int, noun: str) -> str:
    plural = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural}"


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def flag(name: str, value: str) -> str:
    """An option to paste into a shell, whatever a file is called."""
    return f"{name} {shlex.quote(f'./{value}' if value.startswith('-') else value)}"


def words_of(name: str) -> list[str]:
    """Of a name such as `myCats_val2017`, in lower case. A run of digits is a word."""
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+", name)
    return [word.lower() for word in found]
