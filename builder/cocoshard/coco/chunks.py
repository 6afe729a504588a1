"""Reading an array of records a chunk at a time, column by column."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from cocoshard.base.errors import SourceError
from cocoshard.base.text import shown
from cocoshard.base.values import dump_bytes, loads
from cocoshard.coco.fields import is_struct_key
from cocoshard.coco.outline import ArraySpan, broken, parse_span
from cocoshard.coco.records import Text, cut, hashes_of

_CHUNK_BYTES = 1 << 19
_MOST_STRUCT_KEYS = 64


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


def read_chunks(text: Text, name: str, span: ArraySpan, bulky: Collection[str]) -> Iterator[Chunk]:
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


def _require_gap(text: Text, name: str, start: int, end: int, expected: bytes) -> None:
    gap = text.read(start, end).strip(b" \t\r\n")
    if gap == expected:
        return
    if stray := gap.strip(b", \t\r\n"):
        raise _not_a_record(text, name, start, stray.decode(errors="replace"))
    raise broken(text, start, "a comma is missing, or there is one too many")


def _first_fault(
    text: Text, name: str, starts: npt.NDArray[Any], ends: npt.NDArray[Any]
) -> SourceError:
    done = int(starts[0])
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        _require_gap(text, name, done, start, b"," if done < start or start > starts[0] else b"")
        if type(record := parse_span(text, start, end)) is not dict:
            return _not_a_record(text, name, start, record)
        done = end
    return broken(text, int(starts[0]), "it changed while it was being read")


def _not_a_record(text: Text, name: str, offset: int, value: object) -> SourceError:
    return SourceError(
        f"{text.name}: `{name}` holds {shown(value, 40)} near byte {offset:,}, where a JSON "
        "object should be. Remove it."
    )
