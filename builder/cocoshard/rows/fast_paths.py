"""Two short cuts between JSON text and Arrow, which make no Python object for a number.

Polygons are nine tenths of a COCO file, and `PolygonColumn` decodes their text straight into Arrow
buffers. `object_texts` writes the JSON of objects that are just what their columns imply. Each
leaves what is unusual to the general path, and a property test holds it equal to that path.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress, count, pairwise, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices, Mask
from cocoshard.base.values import EXACT_FLOAT, INT64, Record, dump_bytes
from cocoshard.rows.arrays import ObjectLists, indices, is_list, lists_of, to_values, with_items
from cocoshard.rows.columns import Masks, SourceFile
from cocoshard.rows.records import RecordReader, misfits, note_misfit
from cocoshard.rows.shapes import MASK_FIELDS

_KEY = "segmentation"
_POLYGONS = pa.list_(pa.list_(pa.float64()))
_SPACE = b" \t\r\n"
_OPEN, _CLOSE = b"[]"


class PolygonColumn:
    """Makes a batch's `segmentation` column from each object's first record and its file.

    Masks that are still text are decoded together. Those that turn out to be anything but lists of
    plain numbers are parsed in their records, as `RecordReader` would have done.
    """

    def __init__(
        self, masks: Masks, records: Sequence[Record], files: Sequence[SourceFile]
    ) -> None:
        self._masks = masks
        texts = [text if type(text := own.get(_KEY)) is msgspec.Raw else b"[]" for own in records]
        decoded, self._is_decoded, is_empty = decode_polygons(texts)
        # Every other object gets an empty list, for which no number is copied.
        bounds = decoded.offsets.to_numpy()[np.append(0, np.cumsum(self._is_decoded))]
        self._column = pa.ListArray.from_arrays(pa.array(bounds), decoded.values)
        for place in np.flatnonzero(~(self._is_decoded | is_empty)).tolist():
            self._parse(files[place], records[place])

    def make_comparable(self, sources: Sequence[tuple[SourceFile, Record]]) -> None:
        """Parse the masks in one object's records, unless nothing will look inside them.

        That is so if they are written alike, and no box or area has to be derived from them.
        """
        first = sources[0][1]
        mask = first.get(_KEY)
        are_alike = all(record.get(_KEY) == mask for _, record in sources)
        if not (are_alike and "bbox" in first and "area" in first):
            for file, record in sources:
                self._parse(file, record)

    def finish(self, cells: list[Any]) -> pa.Array:
        """Return the column. A cell is lists of numbers, or its first record's unparsed text."""
        parsed = compress(count(), map(isinstance, cells, repeat(list)))
        changed = [place for place in parsed if cells[place] or self._is_decoded[place]]
        if not changed:
            return self._column
        order = np.arange(len(cells))
        order[changed] = len(cells) + np.arange(len(changed))
        others = pa.array([cells[place] for place in changed], _POLYGONS)
        return pa.concat_arrays([self._column, others]).take(order)

    def _parse(self, file: SourceFile, record: Record) -> None:
        if type(record.get(_KEY)) is msgspec.Raw:
            text = b'{"segmentation":%b}' % record.pop(_KEY)
            (parsed,) = _mask_reader(self._masks).read([text], file.path)
            if _KEY in parsed:
                record[_KEY] = parsed[_KEY]
            for key, value in misfits(parsed).items():
                note_misfit(record, key, value)


@cache
def _mask_reader(masks: Masks) -> RecordReader:
    return RecordReader({_KEY: MASK_FIELDS[masks]})


def decode_polygons(texts: list[Any]) -> tuple[pa.Array, Mask, Mask]:
    """Decode those of some valid JSON texts that are polygons of plain numbers.

    Returns their polygons, which of the texts they are, and which of the texts are `[]`.
    """
    lengths, whole = indices(map(len, texts)), memoryview(b",".join([b"", *texts, b""]))
    commas = np.append(0, np.cumsum(lengths + 1))
    firsts = np.frombuffer(whole, np.uint8)[commas[:-1] + 1]
    is_empty = (firsts == _OPEN) & (lengths == 2)
    is_read = (firsts == _OPEN) & ~is_empty
    while len(chosen := np.flatnonzero(is_read)):
        runs = commas[np.flatnonzero(np.diff(is_read, prepend=False, append=False))]
        pieces = [whole[start:end] for start, end in runs.reshape(-1, 2).tolist()]
        found = _decode(bytearray().join([*pieces, b","]), lengths[chosen])
        if isinstance(found, pa.Array):
            return found, is_read, is_empty
        is_read[chosen[found]] = False
    return pa.array([], _POLYGONS), is_read, is_empty


def _decode(text: bytearray, lengths: Indices) -> pa.Array | Indices:
    """Decode lists that each stand between commas, or return the places of the unusual ones."""
    data = np.frombuffer(text, np.uint8)
    # Above the digits lie the brackets, and the letters of exponents, `null` and the like.
    brackets = np.flatnonzero(data > ord("9"))
    kinds = data[brackets]
    strays = brackets[(kinds != _OPEN) & (kinds != _CLOSE)]
    if len(strays) or b'"' in text:
        strays = np.append(strays, np.flatnonzero(data == ord('"')))
        return np.searchsorted(np.cumsum(lengths + 1), strays, "right")
    if any(space in text for space in _SPACE):
        data = np.frombuffer(text := text.translate(None, _SPACE), np.uint8)
        brackets = np.flatnonzero(data > ord("9"))
    opens = kinds == _OPEN
    depths = np.cumsum(opens * 2 - 1)
    starts_list, starts_polygon = opens & (depths == 1), opens & (depths == 2)
    owners, gaps = np.cumsum(starts_list) - 1, np.diff(brackets, append=len(data)) - 1
    opens_next = np.append(opens[1:], False)
    is_odd = (
        (depths > 2)
        | (starts_polygon & (gaps == 0))
        | (starts_list & ~opens_next)
        # Between polygons there is a comma, and nothing else is.
        | ((depths == 1) & (gaps != (~opens & opens_next)))
    )
    if is_odd.any():
        return owners[is_odd]
    numbers, ends = _numbers(text, brackets, brackets[~opens & (depths == 1)])
    firsts, polygons_before = np.append(0, ends), np.cumsum(starts_polygon)[starts_list]
    values = numbers.to_numpy()
    # JSON's -0 is a whole number, and so has no sign; and a float cannot hold every large one.
    # Read as unsigned, a negative number's bits are above those of any positive one.
    if values.view(np.uint64).max() >= np.float64(EXACT_FLOAT).view(np.uint64):
        odd = np.flatnonzero((values.view(np.int64) == INT64.start) | (abs(values) >= EXACT_FLOAT))
        if len(odd):
            return np.searchsorted(firsts[polygons_before], odd, "right") - 1
    polygons = lists_of(numbers, np.diff(firsts))
    return lists_of(polygons, np.diff(polygons_before, append=len(polygons)))


def _numbers(text: bytearray, brackets: Indices, closings: Indices) -> tuple[pa.Array, Indices]:
    """Return the numbers, and how many there are up to each polygon's closing bracket.

    Each ends at its comma or at that bracket. What stands between two becomes leading zeros, and so
    the text is an array of strings as it is.
    """
    digits = np.frombuffer(text, np.uint8)
    bounds = np.flatnonzero(is_comma := digits == ord(","))
    bounds[ends := np.searchsorted(bounds, closings)] = closings
    digits += is_comma.view(np.uint8) * np.uint8(ord("0") - ord(","))
    digits[brackets] = ord("0")
    if b"-" in text:
        signs = np.flatnonzero(digits == ord("-"))
        digits[signs] = ord("0")
        digits[bounds[np.searchsorted(bounds, signs, "right") - 1]] = ord("-")
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(digits)]
    texts = pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, buffers)
    return texts.cast(pa.float64()), ends


_TEXT = pa.large_binary()
_encode_lines = msgspec.json.Encoder().encode_lines


class Spelling(NamedTuple):
    """How records are written, in ways that change no value. The default is an export's way."""

    # These keys come first, in this order.
    keys: tuple[str, ...] = ()
    # Under these keys, 4.0 is written 4.
    short: frozenset[str] = frozenset()


AS_EXPORTED = Spelling()


def object_texts(
    column: pa.StructArray, image_ids: pa.Array, empty_masks: bool, spelling: Spelling
) -> list[list[bytes | Record]] | None:
    """Return each row's objects as JSON texts, and any unusual one as a struct of lists of one.

    Returns None if the members' lists do not line up, which happens only in a damaged dataset.
    """
    counts, *rest = (own.value_lengths() for own in column.flatten())
    if counts.null_count or not all(map(counts.equals, rest)):
        return None
    lists, ends = ObjectLists.of(column), np.cumsum(counts.to_numpy()).tolist()
    members, owners = lists.members, lists.rows
    if not len(owners):
        return [[] for _ in ends]
    texts, others = _record_texts(members, image_ids.take(owners), empty_masks, spelling)
    items: list[Any] = texts.to_numpy(zero_copy_only=False).tolist()
    cells = zip(*(to_values(own.take(others)) for own in members.values()), strict=True)
    for place, cell in zip(others.tolist(), cells, strict=True):
        items[place] = {name: [value] for name, value in zip(members, cell, strict=True)}
    return [items[start:end] for start, end in pairwise([0, *ends])]


def _record_texts(
    members: dict[str, pa.Array], image_ids: pa.Array, empty_masks: bool, spelling: Spelling
) -> tuple[pa.Array, Indices]:
    """Return each object's text, and the places of those that need the general path."""
    values = {name: own for name, own in members.items() if name != "category"}
    is_other = values.pop("extra").is_valid()
    if "rle" in values:
        is_other = pc.or_(is_other, values.pop("rle").is_valid())
    values["image_id"] = image_ids
    if empty_masks:
        values["segmentation"] = pa.repeat(pa.scalar([], pa.list_(pa.int64())), len(image_ids))
    texts = {name: _texts(own, name in spelling.short) for name, own in values.items()}
    for name, text in texts.items():
        if text.null_count > values[name].null_count:
            is_other = pc.or_(is_other, pc.and_(text.is_null(), values[name].is_valid()))
    if "keypoints" in values:
        is_posed = pc.greater(pc.list_value_length(values["keypoints"]), 0).fill_null(False)
        is_other = pc.or_(is_other, pc.and_(is_posed, values["num_keypoints"].is_null()))
        for name in ("keypoints", "num_keypoints"):
            texts[name] = pc.if_else(is_posed, texts[name], pa.scalar(None, _TEXT))
    pieces: list[bytes | pa.Array] = []
    for name in dict.fromkeys([*(key for key in spelling.keys if key in texts), *texts]):
        label, text = b"," + dump_bytes(name) + b":", texts[name]
        # A null value is a key that the record does not have.
        if text.null_count:
            pieces.append(_joined([label, text]).fill_null(b""))
        else:
            pieces += [label, text]
    records = pc.binary_replace_slice(_joined([*pieces, b"}"]), 0, 1, b"{")
    return records, np.flatnonzero(is_other.to_numpy(zero_copy_only=False))


def _texts(values: pa.Array, is_short: bool) -> pa.Array:
    """Return each value's JSON, or null if it is or holds a null, a NaN or an infinity."""
    kind = values.type
    if kind == pa.int64():
        return values.cast(pa.large_string()).cast(_TEXT)
    if kind == pa.float64():
        # Coordinates repeat, so each is spelled once. By their bits, since -0.0 is not 0.0.
        coded = pc.dictionary_encode(values.view(pa.int64()))
        numbers = coded.dictionary.view(kind).to_numpy().tolist()
        if is_short:
            numbers = [int(number) if number.is_integer() else number for number in numbers]
        return _each_encoded(numbers).take(coded.indices)
    if is_list(kind):
        lists = with_items(values, _texts(values.flatten(), is_short))
        return _joined([b"[", pc.binary_join(lists, pa.scalar(b",", _TEXT)), b"]"])
    return _each_encoded(to_values(values))


def _each_encoded(values: list[Any]) -> pa.Array:
    text = _encode_lines(values)
    lines = pc.split_pattern(pa.array([text], _TEXT), b"\n").values[:-1]
    if b"null" not in text:  # msgspec writes NaN and Infinity so too.
        return lines
    return pc.if_else(pc.match_substring(lines, "null"), pa.scalar(None, _TEXT), lines)


def _joined(pieces: Iterable[bytes | pa.Array]) -> pa.Array:
    """Concatenate the pieces item by item. An item is null if one of its pieces is."""
    typed = (pa.scalar(piece, _TEXT) if type(piece) is bytes else piece for piece in pieces)
    return pc.binary_join_element_wise(*typed, pa.scalar(b"", _TEXT))
