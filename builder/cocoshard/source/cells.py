"""Giving a column of text cells a type, only where that changes no value."""

import re
from collections.abc import Sequence
from typing import Any

from cocoshard.base.values import EXACT_FLOAT, is_int_text
from cocoshard.source.delimited import unguard_formula

# An exponent needs a fraction or a sign, since 12E3 is more often a code.
_DECIMAL = re.compile(
    r"-?(?:(?:0|[1-9][0-9]*)?\.[0-9]+(?:[eE][-+]?[0-9]{1,3})?|[1-9](?:[eE][-+][0-9]{1,3}))"
)
_COMMA_DECIMAL = re.compile(r"-?[0-9][0-9.]*,[0-9]+")
_POINT_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_BOOLEANS = {"true": True, "false": False}


def text_cells(cells: Sequence[str]) -> list[str | None]:
    meanings = {cell: unguard_formula(cell) if cell.strip() else None for cell in set(cells)}
    return list(map(meanings.__getitem__, cells))


def typed_cells(cells: Sequence[str], decimal_comma: bool) -> list[Any]:
    filled = {cell: bare.replace("\u2212", "-") for cell in set(cells) if (bare := cell.strip())}
    meanings = _booleans(filled) or _numbers(filled)
    if not meanings and decimal_comma and not any("." in cell for cell in filled):
        meanings = _numbers({cell: bare.replace(",", ".") for cell, bare in filled.items()})
    return list(map(meanings.get, cells)) if meanings else text_cells(cells)


def has_decimal_comma(cells: Sequence[str]) -> bool:
    return any("," in cell and _COMMA_DECIMAL.fullmatch(cell.strip()) for cell in cells)


def may_group_thousands(cells: Sequence[str]) -> bool:
    """Whether there are points, and each could be the one in a German 1.200."""
    return any("." in cell for cell in cells) and all(
        _POINT_GROUPED.fullmatch(cell.strip()) for cell in cells if "." in cell
    )


def _booleans(cells: dict[str, str]) -> dict[str, Any]:
    if all(bare.lower() in _BOOLEANS for bare in cells.values()):
        return {cell: _BOOLEANS[bare.lower()] for cell, bare in cells.items()}
    return {}


def _numbers(cells: dict[str, str]) -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for cell, bare in cells.items():
        if is_int_text(bare):
            numbers[cell] = int(bare)
        elif _DECIMAL.fullmatch(bare) and abs(float(bare)) != float("inf"):
            numbers[cell] = float(bare)
        else:
            return {}
    if all(type(number) is int for number in numbers.values()):
        return numbers
    if any(type(number) is int and abs(number) > EXACT_FLOAT for number in numbers.values()):
        return {}
    return {cell: float(number) for cell, number in numbers.items()}
