"""JSON values: reading, writing and comparing them without changing any."""

import gc
import json
import re
from collections.abc import Container, Iterator
from typing import Any, TypeAlias

import msgspec
import xxhash

from cocoshard.base.text import as_unicode

Record: TypeAlias = dict[Any, Any]

INT64 = range(-(2**63), 2**63)
# Beyond this, a float64 cannot hold every integer.
EXACT_FLOAT = 2**53
_AS_ORDERED = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)
_SORTED = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, sort_keys=True)
_INT_TEXT = re.compile(r"0|-?[1-9][0-9]{0,18}")


def loads(text: bytes | str) -> Any:
    """Parse JSON, and also what Python writes as JSON: NaN, Infinity and lone surrogates."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(text if isinstance(text, str) else text.decode("utf-8", "surrogatepass"))


def dumps(value: Any, sort_keys: bool = False) -> str:
    """Compact JSON that `loads` reads back as the same value."""
    text = (_SORTED if sort_keys else _AS_ORDERED).encode(value)
    # A surrogate can only stand inside a string, where its backslash form is a JSON escape.
    return as_unicode(text)


def dump_bytes(value: Any) -> bytes:
    """Like `dumps`, many times faster, for text whose exact spelling does not matter."""
    try:
        text = msgspec.json.encode(value)
    except (UnicodeError, OverflowError):
        return dumps(value).encode()
    # msgspec writes NaN and Infinity as null.
    return dumps(value).encode() if b"null" in text else text


def levels(value: Any) -> Iterator[list[Any]]:
    """A value of plain JSON types, then the items of its lists and objects, and so on."""
    level = [value]
    while level:
        yield level
        level = gc.get_referents(*level)  # This is far quicker than a loop.


def digest(value: Any) -> str:
    """A hash of a JSON value, which is the same in every process."""
    return xxhash.xxh3_128_hexdigest(dumps(value).encode())


def same(a: Any, b: Any) -> bool:
    """Equality as JSON means it: 4 is 4.0 and NaN is NaN, but true is not 1."""
    if a == b:
        return _booleans_agree(a, b)
    if type(a) is list:
        return type(b) is list and len(a) == len(b) and all(map(same, a, b))
    if type(a) is dict:
        return type(b) is dict and a.keys() == b.keys() and all(same(a[k], b[k]) for k in a)
    return bool(a != a and b != b)


def _booleans_agree(a: Any, b: Any) -> bool:
    """Whether two values that Python finds equal have their booleans in the same places."""
    if type(a) is dict:
        for key, value in a.items():
            kind, other = type(value), b[key]
            is_plain = kind is type(other) and kind is not list and kind is not dict
            if not is_plain and not _booleans_agree(value, other):
                return False
        return True
    if type(a) is list:
        has_only_numbers = {int, float}.issuperset(map(type, a + b))
        return has_only_numbers or all(map(_booleans_agree, a, b))
    return (type(a) is bool) == (type(b) is bool)


def id_text(value: Any) -> str:
    """The form in which ids are compared, so that 7, 7.0 and "7" are one id."""
    if type(value) is str:
        return as_unicode(value)
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value) if type(value) is int else dumps(value)


def is_int64(value: Any) -> bool:
    if type(value) is float:
        return value.is_integer() and int(value) in INT64
    return type(value) is int and value in INT64


def is_int_text(text: str) -> bool:
    """Whether text is an int64 as Python writes one: 007 and +254 are codes, not numbers."""
    return _INT_TEXT.fullmatch(text) is not None and int(text) in INT64


def without(record: Record, keys: Container[str]) -> Record:
    return {key: value for key, value in record.items() if key not in keys}


def as_list(value: Any) -> list[Any]:
    """The items of a key that may have a list, one item or nothing."""
    if type(value) is list:
        return value
    return [] if value is None else [value]
