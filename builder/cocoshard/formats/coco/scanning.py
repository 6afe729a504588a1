"""Finding a JSON file's top-level arrays and their records, and reading those a chunk at a time.

Brackets and quotes are found a block at a time with NumPy, so a file of any size is outlined
in constant memory beside the positions.
"""

import codecs
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from cocoshard.base import limits
from cocoshard.base.errors import SourceError
from cocoshard.base.text import shown
from cocoshard.base.values import dump_bytes, loads
from cocoshard.formats.coco.json_text import BrokenJsonError, JsonText, cut, hashes_of
from cocoshard.schema.arrays import Indices
from cocoshard.schema.fields import is_struct_key

_BLOCK = 1 << 18
_QUOTE, _OPEN_ARRAY = ord('"'), ord("[")
_CHUNK_BYTES = 1 << 19
_MOST_STRUCT_KEYS = 64


@dataclass(frozen=True, eq=False)
class ArraySpan:
    """A top-level array from `[` to past `]`, and the objects and arrays directly in it."""

    start: int
    end: int
    item_starts: Indices
    item_ends: Indices


def outline(text: JsonText) -> dict[str, Any]:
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


def parse_span(text: JsonText, start: int, end: int) -> Any:
    piece = text.read(start, end)
    try:
        return loads(piece)
    except ValueError as error:
        raise broken(text, start + _error_offset(error), error) from None


def broken(text: JsonText, offset: int, reason: object) -> BrokenJsonError:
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


def _blocks(text: JsonText, end: int) -> Iterator[bytes]:
    return (text.read(start, min(start + _BLOCK, end)) for start in range(0, end, _BLOCK))


def _brackets(text: JsonText) -> tuple[Indices, npt.NDArray[np.int8], npt.NDArray[np.bool_]]:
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


def _check_depths(text: JsonText, depths: npt.NDArray[Any], positions: npt.NDArray[Any]) -> None:
    if depths.min() < 0:
        raise broken(text, int(positions[np.argmax(depths < 0)]), "a bracket closes nothing")
    if depths.max() > limits.JSON_NESTING:
        offset = int(positions[np.argmax(depths > limits.JSON_NESTING)])
        raise BrokenJsonError(
            f"{text.name} is nested past the limit of {limits.JSON_NESTING} levels at byte "
            f"{offset:,}. Flatten that value."
        )


@dataclass(frozen=True)
class Chunk:
    keys: list[str]
    # Dicts, or structs whose field `f<n>` holds `keys[n]`.
    records: list[Any]
    hashes: npt.NDArray[np.uint64]
    # The share of the text that is not white space.
    density: float

    def column(self, key: str) -> list[Any]:
        """A key's value in each record, None where it is absent. Bulky keys may be unparsed."""
        if type(self.records[0]) is dict:
            return [record.get(key) for record in self.records]
        if key not in self.keys:
            return [None] * len(self.records)
        return list(map(attrgetter(f"f{self.keys.index(key)}"), self.records))

    def texts(self, key: str) -> list[Any]:
        """A bulky key's JSON text in each record, None where it is absent."""
        values = self.column(key)
        if type(self.records[0]) is dict:
            return [None if value is None else dump_bytes(value) for value in values]
        return values


def read_chunks(
    text: JsonText, name: str, span: ArraySpan, bulky: Collection[str]
) -> Iterator[Chunk]:
    """Check and decode the array called `name`, leaving `bulky` keys unparsed where it can."""
    starts, ends = span.item_starts, span.item_ends
    decoder = _Decoder(bulky)
    first, done = 0, span.start + 1
    while first < len(starts):
        last = max(first + 1, int(np.searchsorted(ends, starts[first] + _CHUNK_BYTES)))
        start, end = int(starts[first]), int(ends[last - 1])
        _require_gap(text, name, done, start, b"," if first else b"")
        block = text.read(start, end)
        try:
            keys, records = decoder.decode(b"".join((b"[", block, b"]")))
        except ValueError:
            raise _first_fault(text, name, starts[first:last], ends[first:last]) from None
        lengths = ends[first:last] - starts[first:last]
        pieces = cut(block, (starts[first:last] - start).tolist(), lengths.tolist())
        density = np.count_nonzero(np.frombuffer(block, np.uint8) > ord(" ")) / len(block)
        yield Chunk(keys, records, hashes_of(pieces), float(density))
        first, done = last, end
    _require_gap(text, name, done, span.end - 1, b"")
    if text.read(span.end - 1, span.end) != b"]":
        raise broken(text, span.end - 1, "expected ]")


class _Decoder:
    """Learns the records' keys, since a struct that knows them can skip the bulky values."""

    def __init__(self, bulky: Collection[str]) -> None:
        self._bulky = bulky
        self._keys: list[str] = []
        self._structs: msgspec.json.Decoder[Any] | None = None

    def decode(self, array: bytes) -> tuple[list[str], list[Any]]:
        if self._structs:
            try:
                return self._keys, self._structs.decode(array)
            except (msgspec.DecodeError, UnicodeError):
                pass
        records = loads(array)
        if set(map(type, records)) != {dict}:
            raise ValueError("not all objects")
        keys = list(dict.fromkeys(key for record in records for key in record))
        self._learn(list(dict.fromkeys(self._keys + keys)))
        return keys, records

    def _learn(self, keys: list[str]) -> None:
        if keys == self._keys or len(keys) > _MOST_STRUCT_KEYS or not all(map(is_struct_key, keys)):
            return
        fields = [
            (
                f"f{n}",
                msgspec.Raw if key in self._bulky else Any,
                msgspec.field(default=None, name=key),
            )
            for n, key in enumerate(keys)
        ]
        struct = msgspec.defstruct("Surveyed", fields, forbid_unknown_fields=True, gc=False)
        self._keys, self._structs = keys, msgspec.json.Decoder(list[struct])  # type: ignore[valid-type]


def _require_gap(text: JsonText, name: str, start: int, end: int, expected: bytes) -> None:
    gap = text.read(start, end).strip(b" \t\r\n")
    if gap == expected:
        return
    if stray := gap.strip(b", \t\r\n"):
        raise _not_a_record(text, name, start, stray.decode(errors="replace"))
    raise broken(text, start, "a comma is missing, or there is one too many")


def _first_fault(
    text: JsonText, name: str, starts: npt.NDArray[Any], ends: npt.NDArray[Any]
) -> SourceError:
    done = int(starts[0])
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        _require_gap(text, name, done, start, b"," if done < start or start > starts[0] else b"")
        if type(record := parse_span(text, start, end)) is not dict:
            return _not_a_record(text, name, start, record)
        done = end
    return broken(text, int(starts[0]), "it changed while it was being read")


def _not_a_record(text: JsonText, name: str, offset: int, value: object) -> SourceError:
    return SourceError(
        f"{text.name}: `{name}` holds {shown(value, 40)} near byte {offset:,}, where a JSON "
        "object should be. Remove it."
    )
