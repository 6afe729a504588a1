"""Finding a JSON file's top-level arrays and their records, without parsing the records.

Brackets and quotes are found a block at a time with NumPy, so a file of any size is outlined
in constant memory beside the positions.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from cocoshard.base import limits
from cocoshard.base.errors import SourceError
from cocoshard.base.values import loads
from cocoshard.coco.records import Indices, Text

_BLOCK = 1 << 18
_QUOTE, _OPEN_ARRAY = ord('"'), ord("[")


class BrokenJsonError(SourceError):
    """The text is not JSON."""


@dataclass(frozen=True, eq=False)
class ArraySpan:
    """A top-level array from `[` to past `]`, and the objects and arrays directly in it."""

    start: int
    end: int
    item_starts: Indices
    item_ends: Indices


def outline(text: Text) -> dict[str, Any]:
    """The members of a JSON object, with an `ArraySpan` standing for each array."""
    positions, depths, opening = _brackets(text)
    starts, ends = positions[opening & (depths == 2)], positions[~opening & (depths == 1)] + 1
    item_starts = positions[opening & (depths == 3)]
    item_ends = positions[~opening & (depths == 2)] + 1
    firsts = text.pieces(starts.tolist(), [1] * len(starts))
    spans: list[ArraySpan] = []
    skeleton, done = [], 0
    for start, end, first in zip(starts.tolist(), ends.tolist(), firsts, strict=True):
        if first[0] == _OPEN_ARRAY:
            items = slice(*np.searchsorted(item_starts, (start, end)))
            skeleton += [text.read(done, start), b"[%d]" % len(spans)]
            spans.append(ArraySpan(start, end, item_starts[items], item_ends[items]))
            done = end
    skeleton.append(text.read(done, text.size))
    try:
        members = loads(b"".join(skeleton).removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a\0"))
    except ValueError as error:
        raise broken(text, _offset_in_file(error, skeleton, spans), error) from None
    return {key: spans[v[0]] if type(v) is list else v for key, v in members.items()}


def parse_span(text: Text, start: int, end: int) -> Any:
    piece = text.read(start, end)
    try:
        return loads(piece)
    except ValueError as error:
        raise broken(text, start + _error_offset(error), error) from None


def broken(text: Text, offset: int, reason: object) -> BrokenJsonError:
    offset = min(offset, text.size)
    line = 1 + sum(block.count(b"\n") for block in _blocks(text, offset))
    where = f"at line {line:,} (byte {offset:,})"
    if isinstance(reason, UnicodeError):
        return BrokenJsonError(f"{text.name} is not UTF-8 text {where}. Save it as UTF-8.")
    return BrokenJsonError(
        f"{text.name} is not valid JSON {where}: {getattr(reason, 'msg', reason)}. "
        "Mend it there, or export it again."
    )


def _error_offset(error: ValueError) -> int:
    if isinstance(error, UnicodeDecodeError):
        return error.start
    before: str = getattr(error, "doc", "")[: getattr(error, "pos", 0)]
    return len(before.encode(errors="surrogatepass"))


def _offset_in_file(error: ValueError, skeleton: list[bytes], spans: list[ArraySpan]) -> int:
    offset, base = _error_offset(error), 0
    for number, span in enumerate(spans):
        length = len(skeleton[2 * number]) + len(skeleton[2 * number + 1])
        if offset < length:
            return min(base + offset, span.start)
        offset, base = offset - length, span.end
    return base + offset


def _blocks(text: Text, end: int) -> Iterator[bytes]:
    return (text.read(start, min(start + _BLOCK, end)) for start in range(0, end, _BLOCK))


def _brackets(text: Text) -> tuple[Indices, npt.NDArray[np.int8], npt.NDArray[np.bool_]]:
    """The brackets of the top three levels: where, the depth after each, and which open."""
    found = []
    offset, depth, in_string, escaped = 0, 0, False, False
    for block in _blocks(text, text.size):
        if escaped:
            block = b"_" + block[1:]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = block.endswith(b"\\")
        data = np.frombuffer(block, np.uint8)
        curly = data | 0x20  # "[" becomes "{", and "]" becomes "}".
        positions = np.flatnonzero((curly == ord("{")) | (curly == ord("}")) | (data == _QUOTE))
        quotes = data[positions] == _QUOTE
        if len(positions):
            inside = np.logical_xor.accumulate(quotes) ^ in_string
            in_string = bool(inside[-1])
            positions = positions[~(quotes | inside)]
        opening = curly[positions] == ord("{")
        depths = depth + np.cumsum(opening * 2 - 1)
        if len(depths):
            _check_depths(text, depths, positions + offset)
            depth = int(depths[-1])
        kept = depths + ~opening <= 3
        found.append((positions[kept] + offset, depths[kept].astype(np.int8), opening[kept]))
        offset += len(block)
    if depth:
        raise BrokenJsonError(
            f"{text.name} is cut off: it ends after {text.size:,} bytes in the middle of the "
            "JSON (or a quote or bracket in it is never closed). Download or export it again."
        )
    all_positions, all_depths, all_opening = map(np.concatenate, zip(*found, strict=True))
    return all_positions, all_depths, all_opening


def _check_depths(text: Text, depths: npt.NDArray[Any], positions: npt.NDArray[Any]) -> None:
    if depths.min() < 0:
        raise broken(text, int(positions[np.argmax(depths < 0)]), "a bracket closes nothing")
    if depths.max() > limits.JSON_NESTING:
        offset = int(positions[np.argmax(depths > limits.JSON_NESTING)])
        raise BrokenJsonError(
            f"{text.name} is nested past the limit of {limits.JSON_NESTING} levels at byte "
            f"{offset:,}. Flatten that value."
        )
