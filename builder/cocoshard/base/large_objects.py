"""A JSON object of a million members, of which only some are Python objects at a time."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from cocoshard.base.packed import lots
from cocoshard.base.values import dumps, loads

_PIECE_BYTES = 1 << 20


def pieces_of(text: bytes, member_end: bytes) -> Iterator[dict[str, Any]]:
    """Parse an object. The pattern `member_end` ends with a comma between members, and no other."""
    start, opening = 0, b""
    while found := re.compile(member_end).search(text, start + _PIECE_BYTES):
        yield dict(loads(opening + text[start : found.end() - 1] + b"}"))
        start, opening = found.end(), b"{"
    yield dict(loads(opening + text[start:]))


def object_text(members: Iterable[tuple[str, Any]]) -> bytes:
    text = io.BytesIO()
    for lot in lots(members):
        text.write((b"," if text.tell() else b"{") + dumps(dict(lot)).encode()[1:-1])
    text.write(b"}" if text.tell() else b"{}")
    return text.getvalue()
