"""JSON files read at random, and their records held as positions, so that memory stays small.

Brackets and quotes are found a block at a time with NumPy, on all cores. A stretch of the file is
scanned on a guess at how deep it starts, and again if the stretch before shows that to be wrong.
The records between the brackets are then decoded a chunk at a time.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, compress, pairwise
from operator import attrgetter
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt

from cocoshard.base import limits
from cocoshard.base.errors import CocoshardError, SourceChangedError, SourceError
from cocoshard.base.packed import Indices, Spool, Texts, gathered, hashes_of
from cocoshard.base.process import TempFolder
from cocoshard.base.progress import progress
from cocoshard.base.text import decode, shown
from cocoshard.base.values import Record, dump_bytes, loads
from cocoshard.base.workers import WORTH_HELPERS, current_pool, spread
from cocoshard.rows.records import is_struct_key, parse_record
from cocoshard.sources.files.tree import Entry, Folder, require_small
from cocoshard.storage.faults import explained
from cocoshard.storage.store import BLOCK_BYTES

IN_MEMORY_BYTES = 16 << 20
_SMALL_GAP = 64


class BrokenJsonError(SourceError):
    """The text is not JSON."""


@dataclass(frozen=True, eq=False)
class JsonText:
    """UTF-8 JSON: bytes in memory, or the path of a local file.

    The file is read and never mapped, because a mapped file that shrinks kills the process.
    """

    name: str
    content: bytes | str
    size: int
    # For a copy: its folder, which is removed once nothing refers to it, and the original file.
    folder: TempFolder | None = None
    original: Entry | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "folder": None}  # It belongs to the process that made it.

    def __deepcopy__(self, _memo: object) -> "JsonText":
        return self

    def is_worth_helpers(self) -> bool:
        return isinstance(self.content, str) and self.size >= WORTH_HELPERS

    def for_helpers(self) -> "JsonText":
        """The same text without its original, whose remote client may not survive pickling."""
        return JsonText(self.name, self.content, self.size)

    def read(self, start: int, end: int) -> bytes:
        return self.pieces([start], [end - start])[0]

    def pieces(self, starts: list[int], lengths: list[int]) -> list[bytes]:
        """The bytes of each of these ranges."""
        if isinstance(self.content, bytes):
            return cut(self.content, starts, lengths)
        if self.original and not self.folder and not os.path.exists(self.content):
            # This was unpickled, and has outlived the process or object that made the copy.
            self.__dict__.update(open_json(self.original).__dict__)
        try:
            with open(self.content, "rb", buffering=0) as file:
                if hasattr(os, "pread"):
                    pieces = list(map(os.pread, [file.fileno()] * len(starts), lengths, starts))
                else:
                    spans = zip(starts, lengths, strict=True)
                    pieces = [(file.seek(start), file.read(size))[1] for start, size in spans]
        except OSError as error:
            raise SourceChangedError.about(self.name) from error
        if sum(map(len, pieces)) != sum(lengths):
            raise SourceChangedError.about(self.name)
        return pieces


def broken(text: JsonText, offset: int, reason: object) -> BrokenJsonError:
    """The error for a fault at an offset, which it gives as a line too."""
    offset = min(offset, text.size)
    blocks = (text.read(n, min(n + BLOCK_BYTES, offset)) for n in range(0, offset, BLOCK_BYTES))
    line = 1 + sum(block.count(b"\n") for block in blocks)
    kind = "UTF-8 text" if isinstance(reason, UnicodeError) else "valid JSON"
    why = getattr(reason, "msg", getattr(reason, "reason", reason))
    return BrokenJsonError(
        f"{text.name} is not {kind} at line {line:,} (byte {offset:,}): {why}. Mend it there, or "
        "export it again."
    )


@dataclass(frozen=True, eq=False)
class Records:
    """Some records of a JSON text, by their byte ranges."""

    text: JsonText
    starts: Indices
    lengths: Indices
    # A hash of each record's text shows an edit between builds, or during one.
    hashes: npt.NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, indices: npt.NDArray[Any]) -> "Records":
        columns = (gathered(own, indices) for own in (self.starts, self.lengths, self.hashes))
        return Records(self.text, *columns)

    def read(self) -> list[bytes]:
        """Each record's text, which must be what the survey saw."""
        if not len(self):
            return []
        first, last = int(self.starts.min()), int((self.starts + self.lengths).max())
        if last - first <= 3 * int(self.lengths.sum()):
            block = self.text.read(first, last)
            pieces = cut(block, (self.starts - first).tolist(), self.lengths.tolist())
        else:
            # Records that follow one another, as an image's often do, are read together.
            ends = self.starts + self.lengths
            gaps = self.starts[1:] - ends[:-1]
            firsts = np.flatnonzero(np.append(True, (gaps < 0) | (gaps > _SMALL_GAP)))
            sizes = ends[np.append(firsts[1:], 0) - 1] - self.starts[firsts]
            pieces = self.text.pieces(self.starts[firsts].tolist(), sizes.tolist())
            if len(pieces) < len(self):
                shifts = self.starts[firsts] - (sizes.cumsum() - sizes)
                starts = self.starts - np.repeat(shifts, np.diff(firsts, append=len(self)))
                pieces = cut(b"".join(pieces), starts.tolist(), self.lengths.tolist())
        if not np.array_equal(hashes_of(pieces), self.hashes):
            raise SourceChangedError.about(self.text.name)
        return pieces

    def parsed(self, positions: Indices) -> Iterator[Record]:
        for start in range(0, len(positions), 4096):
            for text in self.take(positions[start : start + 4096]).read():
                yield parse_record(text, self.text.name)

    def for_helpers(self, same_machine: bool = True) -> "Records":
        """The same records for another process, with their text if it cannot see the file."""
        if same_machine and isinstance(self.text.content, str):
            return replace(self, text=self.text.for_helpers())
        content = b"".join(self.read())
        text = JsonText(self.text.name, content, len(content))
        return Records(text, np.cumsum(self.lengths) - self.lengths, self.lengths, self.hashes)


def cut(block: bytes, starts: list[int], lengths: list[int]) -> list[bytes]:
    return [block[start : start + size] for start, size in zip(starts, lengths, strict=True)]


def open_json(entry: Entry) -> JsonText:
    """A local UTF-8 file is read where it is, and any other is copied."""
    require_small([entry], limits.JSON_BYTES)
    if text := local_text(entry):
        return text
    blocks = entry.volume.blocks(entry)
    first = next(blocks, b"")
    if entry.size <= IN_MEMORY_BYTES or b"\0" in first[:4]:
        content = _as_utf8(entry, b"".join([first, *blocks]))
        return JsonText(entry.path, content, len(content))
    with explained("write", "the temporary folder"):
        folder = TempFolder()
        path = os.path.join(folder.path, "copy.json")
        with open(path, "wb") as copy, progress(entry.path, entry.size, "B") as advance:
            for block in chain([first], blocks):
                advance(copy.write(block))
            return JsonText(entry.path, path, copy.tell(), folder, entry)


def local_text(entry: Entry) -> JsonText | None:
    """The text of a file that can be read where it is, or else None."""
    path = entry.volume.local_path(entry) if isinstance(entry.volume, Folder) else None
    if path and entry.size <= limits.JSON_BYTES:
        with explained("read", path), open(path, "rb") as file:
            if b"\0" not in file.read(4):
                return JsonText(entry.path, path, entry.size)
    return None


def _as_utf8(entry: Entry, data: bytes) -> bytes:
    """Records are found by their places in UTF-8, which has no NUL where UTF-16 has."""
    try:
        return decode(data).encode() if b"\0" in data[:4] else data
    except UnicodeError:
        raise BrokenJsonError(f"{entry.path} is not readable text. Save it as UTF-8.") from None


_BLOCK = 1 << 18
_STRETCH = 16 << 20
_NEXT_RECORD = re.compile(rb"\}\s*,\s*(?=\{)")
_RECORD_DEPTH = 2
# The brackets that are noted: those that open and close the top object's arrays and objects, and
# those that open and close the items directly in them.
_BRACKETS = (4, 5, 6, 7)
_CHUNK_BYTES = 1 << 19
_MOST_STRUCT_KEYS = 64


class _State(NamedTuple):
    depth: int
    in_string: bool = False


class _Stretch(NamedTuple):
    """The brackets in a stretch of the file, and the states at its two ends."""

    before: _State
    after: _State
    # For each of `_BRACKETS`, from the stretch's start.
    positions: list[npt.NDArray[Any]]


def scan_ahead(entry: Entry) -> None:
    """Have the other cores start on a JSON file, for `outline`, while this one lists the images."""
    with suppress(CocoshardError):  # Its reading will say what is wrong.
        text = local_text(entry) if entry.path.lower().endswith(".json") else None
        if text and text.is_worth_helpers():
            current_pool().begin((text.content, text.size), partial(_guessed, text))


def _find_brackets(text: JsonText) -> list[Indices]:
    """The positions of each of `_BRACKETS`. One that closes is given by the byte after it."""
    found, state = [Spool(np.int64) for _ in _BRACKETS], _State(0)
    stretches: list[tuple[tuple[int, int], _Stretch | None]] = [((0, text.size), None)]
    if text.is_worth_helpers():
        stretches = current_pool().result((text.content, text.size), partial(_guessed, text))
    while stretches:
        (start, end), stretch = stretches.pop(0)
        if not stretch or stretch.before != state:
            stretch = _scan(text, start, end, state)
        state = stretch.after
        for spool, positions in zip(found, stretch.positions, strict=True):
            spool.add(positions.astype(np.int64) + start)
    if state.depth:
        raise BrokenJsonError(
            f"{text.name} is cut off: it ends after {text.size:,} bytes in the middle of the "
            "JSON (or a quote or bracket in it is never closed). Download or export it again."
        )
    return [spool.finish() for spool in found]


def _guessed(text: JsonText) -> list[tuple[tuple[int, int], _Stretch | None]]:
    """The bounds of a file's stretches, which are cut between records, and the scan of each."""
    cuts = [0]
    for start in range(_STRETCH, text.size, _STRETCH):
        if found := _NEXT_RECORD.search(text.read(start, min(start + _BLOCK, text.size))):
            cuts.append(start + found.end())
    bounds = list(pairwise(sorted({*cuts, text.size})))
    return list(zip(bounds, spread(partial(_guess, text.for_helpers()), bounds), strict=True))


def _guess(text: JsonText, bounds: tuple[int, int]) -> _Stretch | None:
    """Scan a stretch, guessing that its first block has the end of a record, and of no list."""
    start, end = bounds
    with suppress(SourceError):
        _, opening, _ = next(_blocks(text, start, end, False))
        depth = _RECORD_DEPTH - int(np.cumsum(opening * 2 - 1).min(initial=0)) if start else 0
        return _scan(text, start, end, _State(depth))
    return None


def _scan(text: JsonText, start: int, end: int, before: _State) -> _Stretch:
    found: list[list[Indices]] = [[] for _ in _BRACKETS]
    after = before
    for positions, opening, in_string in _blocks(text, start, end, before.in_string):
        depths = after.depth + np.cumsum(opening * 2 - 1)
        after = _State(int(depths[-1]) if len(depths) else after.depth, in_string)
        for at in np.flatnonzero((depths < 0) | (depths > limits.JSON_NESTING)):
            offset = start + int(positions[at])
            if depths[at] < 0:
                raise broken(text, offset, "a bracket closes nothing")
            raise BrokenJsonError(
                f"{text.name} is nested past the limit of {limits.JSON_NESTING} levels at byte "
                f"{offset:,}. Flatten that value."
            )
        # 4 and 5 for the two brackets of the second level, 6 and 7 for those of the third.
        kinds, positions = 2 * depths + 3 * ~opening, positions + ~opening
        for own, kind in zip(found, _BRACKETS, strict=True):
            own.append(positions[kinds == kind])
    narrow = np.min_scalar_type(end - start)
    return _Stretch(before, after, [np.concatenate(own).astype(narrow) for own in found])


def _blocks(
    text: JsonText, start: int, end: int, in_string: bool
) -> Iterator[tuple[Indices, npt.NDArray[np.bool_], bool]]:
    """Each block's brackets outside strings, which of them open, and whether it ends in one."""
    escaped = False
    for offset in range(start, end, _BLOCK):
        block = text.read(offset, min(offset + _BLOCK, end))
        if escaped:
            block = b"_" + block[1:]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = block.endswith(b"\\")
        data = np.frombuffer(block + bytes(-len(block) % 64), np.uint8)
        curly = data | 0x20  # "[" becomes "{", and "]" becomes "}".
        positions = np.flatnonzero((curly == ord("{")) | (curly == ord("}")))
        inside = _inside_strings(data == ord('"'), in_string)
        positions, in_string = positions[~inside[positions]], bool(inside[-1])
        yield positions + (offset - start), curly[positions] == ord("{"), in_string


def _inside_strings(quotes: npt.NDArray[np.bool_], at_first: bool) -> npt.NDArray[np.bool_]:
    """Which bytes are in a string: a running exclusive or of the quotes, 64 bytes at a time."""
    words = np.packbits(quotes, bitorder="little").view("<u8")
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << np.uint64(shift)
    is_odd = words >> np.uint64(63)
    words ^= -(np.bitwise_xor.accumulate(is_odd) ^ is_odd ^ np.uint64(at_first))
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(np.bool_)


@dataclass(frozen=True, eq=False)
class ArraySpan:
    """A top-level array from `[` to past `]`, and the objects and arrays directly in it."""

    start: int
    end: int
    item_starts: Indices
    item_ends: Indices
    # A part starts with the last byte of the part before, and all but the last end with an item.
    is_first: bool = True
    is_last: bool = True

    def parts(self, size: int) -> Iterator["ArraySpan"]:
        """Parts of about `size` bytes. Even an empty array has one, since it must be checked."""
        count = len(self.item_starts)
        cuts = np.searchsorted(self.item_starts, np.arange(self.start + size, self.end, size))
        for first, last in pairwise([0, *sorted(set(cuts.tolist()) - {0, count}), count]):
            start = int(self.item_ends[first - 1]) - 1 if first else self.start
            end = self.end if last == count else int(self.item_ends[last - 1])
            items = self.item_starts[first:last], self.item_ends[first:last]
            yield ArraySpan(start, end, *items, not first, last == count)


def outline(text: JsonText) -> dict[str, Any]:
    """The members of a JSON object, with an `ArraySpan` standing for each array."""
    starts, ends, item_starts, item_ends = _find_brackets(text)
    spans: list[ArraySpan] = []
    skeleton, done = [], 0
    firsts = text.pieces(starts.tolist(), [1] * len(starts))
    for start, end, first in zip(starts.tolist(), ends.tolist(), firsts, strict=True):
        if first == b"[":
            items = slice(*np.searchsorted(item_starts, (start, end)))
            skeleton += [text.read(done, start), b"[%d]" % len(spans)]
            spans.append(ArraySpan(start, end, item_starts[items], item_ends[items]))
            done = end
    skeleton.append(text.read(done, text.size))
    try:
        members = loads(decode(b"".join(skeleton), errors="surrogatepass"))
    except ValueError as error:
        offset = _error_offset(error)
        for number, span in enumerate(spans):
            if offset > span.start:  # The skeleton lacks this array.
                offset += span.end - span.start - len(b"[%d]" % number)
        raise broken(text, offset, error) from None
    return {key: spans[v[0]] if type(v) is list else v for key, v in members.items()}


def write_lists(
    name: str, lists: Mapping[str, Iterable[Texts]], folder: TempFolder
) -> tuple[JsonText, dict[str, ArraySpan]]:
    """Write lots of JSON lines as arrays, noting where each record lies, so that no scan is needed.

    Each line starts with a comma.
    """
    spans = {}
    with (
        explained("write", "the temporary folder"),
        NamedTemporaryFile(dir=folder.path, delete=False) as file,
    ):
        for key, lots in lists.items():
            start, starts, ends = file.tell(), Spool(np.int64), Spool(np.int64)
            file.write(b"[")
            for lines in filter(len, lots):
                bounds, data = lines.buffers
                first = bounds[0] + (not starts.length)
                starts.add(bounds[:-1] + (file.tell() - first + 1))
                ends.add(bounds[1:] + (file.tell() - first - 1))
                file.write(data[first : bounds[-1]].data)
            file.write(b"]")
            spans[key] = ArraySpan(start, file.tell(), starts.finish(), ends.finish())
        size = file.tell()
        if size > IN_MEMORY_BYTES:
            return JsonText(name, file.name, size, folder), spans
        file.seek(0)
        return JsonText(name, file.read(), size), spans


def parse_span(text: JsonText, start: int, end: int) -> Any:
    try:
        return loads(text.read(start, end))
    except ValueError as error:
        raise broken(text, start + _error_offset(error), error) from None


def _error_offset(error: ValueError) -> int:
    if isinstance(error, UnicodeDecodeError):
        return error.start
    before: str = getattr(error, "doc", "")[: getattr(error, "pos", 0)]
    return len(before.encode(errors="surrogatepass"))


@dataclass(frozen=True)
class Chunk:
    """Some records that follow one another, decoded as far as the survey needs."""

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

    def joined_texts(self, key: str) -> bytes:
        return b"".join(filter(None, self.texts(key)))

    def only(self, chosen: npt.NDArray[np.bool_]) -> "Chunk":
        records = self.records if chosen.all() else list(compress(self.records, chosen.tolist()))
        return replace(self, records=records, hashes=self.hashes[chosen])


def read_chunks(
    text: JsonText, name: str, span: ArraySpan, bulky: tuple[str, ...]
) -> Iterator[Chunk]:
    """Check and decode the array called `name`, leaving `bulky` keys unparsed where it can."""
    starts, ends = span.item_starts, span.item_ends
    known: list[str] = []
    first, done, size = 0, span.start + 1, _CHUNK_BYTES
    while first < len(starts):
        last = max(first + 1, int(np.searchsorted(ends, starts[first] + size)))
        start, end = int(starts[first]), int(ends[last - 1])
        _require_gap(text, name, done, start, b"," if first or not span.is_first else b"")
        block = text.read(start, end)
        try:
            known = known or _learned([], _records(block[: ends[first] - start])[0])
            keys, records = _decode(block, known, bulky)
        except ValueError:
            if last == first + 1:
                raise _not_a_record(text, name, start, parse_span(text, start, end)) from None
            size = 0  # Go on with one record at a time, to find the one that is at fault.
            continue
        known = _learned(known, keys)
        lengths = ends[first:last] - starts[first:last]
        hashes = hashes_of(cut(block, (starts[first:last] - start).tolist(), lengths.tolist()))
        density = np.count_nonzero(np.frombuffer(block, np.uint8) > ord(" ")) / len(block)
        yield Chunk(keys, records, hashes, float(density))
        first, done = last, end
    if span.is_last:
        _require_gap(text, name, done, span.end - 1, b"")
        if text.read(span.end - 1, span.end) != b"]":
            raise broken(text, span.end - 1, "expected ]")


def _records(block: bytes) -> list[Record]:
    records: list[Any] = loads(b"[%b]" % block)
    if set(map(type, records)) != {dict}:
        raise ValueError("not all objects")
    return records


def _learned(known: list[str], keys: Iterable[str]) -> list[str]:
    """The known keys and these, if a struct can have them all."""
    keys = list(dict.fromkeys([*known, *keys]))
    return keys if len(keys) <= _MOST_STRUCT_KEYS and all(map(is_struct_key, keys)) else known


def _decode(block: bytes, known: list[str], bulky: tuple[str, ...]) -> tuple[list[str], list[Any]]:
    """A chunk's keys and records. If it has only `known` keys, a struct can skip bulky values."""
    if known:
        with suppress(msgspec.DecodeError, UnicodeError):
            return known, _structs(tuple(known), bulky).decode(b"".join((b"[", block, b"]")))
    records = _records(block)
    return list(dict.fromkeys(chain.from_iterable(records))), records


@lru_cache(maxsize=16)
def _structs(keys: tuple[str, ...], bulky: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    fields = [
        (f"f{n}", msgspec.Raw if key in bulky else Any, msgspec.field(default=None, name=key))
        for n, key in enumerate(keys)
    ]
    struct = msgspec.defstruct("Surveyed", fields, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(list[struct])  # type: ignore[valid-type]


def _require_gap(text: JsonText, name: str, start: int, end: int, expected: bytes) -> None:
    """Require that only `expected` and white space stand between two records."""
    gap = text.read(start, end).strip(b" \t\r\n")
    if stray := gap.strip(b", \t\r\n"):
        raise _not_a_record(text, name, start, stray.decode(errors="replace"))
    if gap != expected:
        raise broken(text, start, "a comma is missing, or there is one too many")


def _not_a_record(text: JsonText, name: str, offset: int, value: object) -> SourceError:
    return SourceError(
        f"{text.name}: `{name}` holds {shown(value, 40)} near byte {offset:,}, where a JSON "
        "object should be. Remove it."
    )
