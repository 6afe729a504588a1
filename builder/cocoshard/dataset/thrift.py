"""Thrift's compact protocol, as far as Parquet's footer and page index use it.

pyarrow neither shows the page index nor writes a footer for pages that it did not encode. A struct
is a dict by the numbers that its fields have in `parquet.thrift`.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

_TRUE, _FALSE, _SHORT_INTEGER, _LONG_INTEGER, _DOUBLE, _BINARY = 1, 2, 4, 6, 7, 8
_LIST, _STRUCT = 9, 12
# Lengths have no sign, and no type of Thrift's.
_UNSIGNED = -1
# A count, or a step between fields, shares a byte with a type up to here.
_MOST_IN_HEAD = 15


class Struct(dict[int, Any]):
    """Its fields' values. It remembers their types, so that it can be written again."""

    kinds: dict[int, int]


class _List(list[Any]):
    kind: int


def decode(data: bytes) -> Struct:
    """The struct at the start of some bytes. Damage gives a `ValueError`."""
    try:
        return _read_struct(iter(data))
    except (StopIteration, RecursionError):
        raise ValueError("not a footer") from None


def _read_struct(data: Iterator[int]) -> Struct:
    fields, kinds, number = Struct(), {}, 0
    while head := next(data):
        number = number + (head >> 4) if head >> 4 else _read(data, _SHORT_INTEGER)
        kinds[number] = kind = head & 15
        # A field's type says whether it is true.
        fields[number] = kind == _TRUE if kind <= _FALSE else _read(data, kind)
    fields.kinds = kinds
    return fields


def _read(data: Iterator[int], kind: int) -> Any:
    if _SHORT_INTEGER <= kind <= _LONG_INTEGER or kind == _UNSIGNED:
        number = shift = 0
        while (byte := next(data)) & 128:
            number, shift = number | (byte & 127) << shift, shift + 7
        number |= byte << shift
        return number if kind == _UNSIGNED else number >> 1 ^ -(number & 1)
    if kind == _STRUCT:
        return _read_struct(data)
    if kind == _LIST:
        items = _List()
        count, items.kind = divmod(next(data), 16)
        for _ in range(_read(data, _UNSIGNED) if count == _MOST_IN_HEAD else count):
            items.append(_read(data, items.kind))
        return items
    if not _TRUE <= kind <= _BINARY:
        raise ValueError("not a footer")
    size = _read(data, _UNSIGNED) if kind == _BINARY else 8 if kind == _DOUBLE else 1
    if len(found := bytes(islice(data, size))) < size:
        raise ValueError("not a footer")
    return found


def encode(struct: Struct) -> bytes:
    _write(data := bytearray(), struct, _STRUCT)
    return bytes(data)


def _write(data: bytearray, value: Any, kind: int) -> None:
    if _SHORT_INTEGER <= kind <= _LONG_INTEGER or kind == _UNSIGNED:
        number = value if kind == _UNSIGNED else value << 1 ^ value >> 63
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    elif kind == _STRUCT:
        last = 0
        for number, kind in value.kinds.items():
            step = number - last if 0 < number - last <= _MOST_IN_HEAD else 0
            data.append(step << 4 | kind)
            if not step:
                _write(data, number, _SHORT_INTEGER)
            if kind > _FALSE:
                _write(data, value[number], kind)
            last = number
        data.append(0)
    elif kind == _LIST:
        data.append(min(len(value), _MOST_IN_HEAD) << 4 | value.kind)
        if len(value) >= _MOST_IN_HEAD:
            _write(data, len(value), _UNSIGNED)
        for item in value:
            _write(data, item, value.kind)
    else:
        if kind == _BINARY:
            _write(data, len(value), _UNSIGNED)
        data += value
