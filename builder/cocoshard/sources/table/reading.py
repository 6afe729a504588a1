"""Reading the per-image metadata table: CSV, TSV, a workbook, JSON Lines or Parquet."""

import csv
import datetime
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base import limits
from cocoshard.base.errors import SourceError
from cocoshard.base.packed import Indices, Texts, TextSpool, lots
from cocoshard.base.problems import Note, ignore_note
from cocoshard.base.text import as_unicode, decode_text, listed, shown
from cocoshard.base.values import EXACT_FLOAT, dumps, id_text, levels, loads
from cocoshard.rows.arrays import indices
from cocoshard.sources.files.image_names import IMAGE_ENDINGS
from cocoshard.sources.files.tree import Entry
from cocoshard.sources.table.cells import (
    Convention,
    guard_formula,
    text_cells,
    typed_cells,
    unguard_formula,
)

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
# What a table that is named as a source may end in.
LONE_SUFFIXES = (*TABLE_SUFFIXES, ".ndjson", ".xls", ".xlsm", ".ods")
T = TypeVar("T")
_KEYS = ("filename", "imageid")
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DELIMITERS = ",;\t|"
# How far down the header may stand.
_ROWS_SEARCHED = 50


class NoKeyColumnError(SourceError):
    """Nothing in a table says which image a row is for."""


@dataclass(frozen=True)
class Table:
    """A table's rows, each with the key that says which image it is for."""

    name: str
    key: str
    # Each row's key as trimmed text, empty if it has none.
    keys: Texts
    # Each row's line, or its number in a Parquet file.
    lines: Indices
    # JSON values; the cells of a CSV stay text until their `values` are asked for.
    columns: Mapping[str, Sequence[Any]]
    # How the table writes numbers, if its cells are text.
    convention: Convention | None = None

    @property
    def key_is_id(self) -> bool:
        return is_id_key(self.key)

    def text(self, column: str) -> list[str | None]:
        """A column as it was written, with blanks as None."""
        values, numbers = self.values(column, False, ignore_note)
        return list(map(values.__getitem__, numbers.tolist()))

    def values(self, column: str, typed: bool, note: Note) -> tuple[list[Any], Indices]:
        """A column as a list of values, and each row's position in that list."""
        cells = self.columns[column]
        if not self.convention:
            texts = (None if value is None else id_text(value) for value in cells)
            return list(cells if typed else texts), np.arange(len(cells))
        distinct, numbers = Texts.of(cells).distinct()
        if not typed:
            return text_cells(distinct), numbers
        counts = dict(zip(distinct, np.bincount(numbers).tolist(), strict=True))
        values, doubt = typed_cells(counts, self.convention)
        if doubt:
            cell, why = doubt
            line = self.lines[np.argmax(numbers == list(counts).index(cell))]
            note(f"{self.name}, line {line}: {shown(cell)} under {shown(column)} {why}.")
        return values, numbers

    def take(self, rows: Indices) -> "Table":
        if len(rows) == len(self.keys) and (np.diff(rows) > 0).all():
            return self
        columns = {
            name: cells.take(rows) if isinstance(cells, Texts) else [cells[row] for row in rows]
            for name, cells in self.columns.items()
        }
        return replace(self, keys=self.keys.take(rows), lines=self.lines[rows], columns=columns)


def read_table(
    entry: Entry,
    key: str | None,
    encoding: str | None,
    note: Note,
    key_remedy: str = "with --metadata-key",
) -> Table:
    """Read a table of any kind. `key_remedy` ends the advice for one that has no key column."""
    data, name = entry.read_large(), entry.path

    def is_key(column: str) -> bool:
        return column == key or _plain(column) in (_KEYS if key is None else [_plain(key) or None])

    convention = None
    columns: Mapping[str, Sequence[Any]]
    if data.startswith(b"PAR1"):
        columns, lines = _read_parquet(data, name)
    elif name.lower().endswith((".jsonl", ".ndjson")):
        columns, lines = _read_json_lines(decode_text(data, name, encoding), name)
    else:
        if data.startswith(_WORKBOOK_STARTS):
            text = _sheet_as_csv(data, name, is_key, note)
        else:
            text = decode_text(data, name, encoding)
        columns, lines, convention = _read_delimited(text, name, is_key)
    key = _key_column(columns, name, key, is_key, key_remedy)
    if convention:
        keys = Texts.of(map(str.strip, columns[key]))
        if keys.starting_with("'").any():
            keys = Texts.of(map(unguard_formula, keys))
    else:
        keys = Texts.of("" if value is None else id_text(value).strip() for value in columns[key])
    return Table(name, key, keys, lines, columns, convention)


def is_id_key(column: str) -> bool:
    return _plain(column) == "imageid"


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column.lower())


def _key_column(
    columns: Mapping[str, Sequence[Any]],
    name: str,
    key: str | None,
    is_key: Callable[[str], bool],
    remedy: str,
) -> str:
    names = list(columns)
    if key in names:
        return str(key)
    # A file name before an id: ids repeat from split to split.
    if fitting := sorted(filter(is_key, names), key=is_id_key):
        return fitting[0]
    if not names:
        raise NoKeyColumnError(f"{name} is empty. Give it a header and rows, or remove it.")
    wanted = "filename, file_name or image_id" if key is None else shown(key)
    likely = [
        shown(column)
        for column, cells in columns.items()
        if any(str(cell).strip().lower().endswith(IMAGE_ENDINGS) for cell in islice(cells, 20))
    ]
    hint = f" There are image names in {listed(likely, 3)}." if likely else ""
    raise NoKeyColumnError(
        f"{name} has no column named {wanted}. Its columns are {listed(map(shown, names), 20)}. "
        f"Name the one that says which image a row is for {remedy}.{hint}"
    )


def _uniquely_named(columns: Iterable[tuple[str, T]]) -> dict[str, T]:
    named: dict[str, T] = {}
    for position, (header, values) in enumerate(columns, 1):
        name = as_unicode(header).replace("\0", "") or f"column_{position}"
        while name in named:
            name = f"{name}_{position}"
        named[name] = values
    return named


def _read_json_lines(text: str, name: str) -> tuple[dict[str, list[Any]], Indices]:
    rows, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = loads(line)
            if type(row) is not dict:
                raise ValueError("it is not a JSON object")
            if line.count("[") + line.count("{") > limits.JSON_NESTING and _is_too_deep(row):
                raise RecursionError
        except RecursionError:
            raise SourceError(
                f"{name}, line {number} is nested past the limit of {limits.JSON_NESTING} "
                "levels. Flatten it."
            ) from None
        except ValueError as error:
            raise SourceError(f"{name}, line {number}: {error}. Mend that line.") from None
        rows.append(row)
        lines.append(number)
    keys = dict.fromkeys(key for row in rows for key in row)
    if len(keys) > limits.TABLE_COLUMNS:
        raise SourceError(
            f"{name} has {len(keys):,} distinct keys, past the limit of "
            f"{limits.TABLE_COLUMNS:,}. Nest the rare ones under one key."
        )
    return _uniquely_named((key, [row.get(key) for row in rows]) for key in keys), indices(lines)


def _is_too_deep(value: Any) -> bool:
    deepest = next(islice(levels(value), limits.JSON_NESTING, None), ())
    return any(type(item) in (dict, list) for item in deepest)


def _read_parquet(data: bytes, name: str) -> tuple[dict[str, list[Any]], Indices]:
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        # Dates, decimals and bytes become text, as they would be in JSON.
        columns = [
            loads(dumps(msgspec.to_builtins(_python_values(column), enc_hook=str, str_keys=True)))
            for column in table.columns
        ]
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SourceError(f"{name} is not readable Parquet ({error}). Write it again.") from None
    named = zip(table.column_names, columns, strict=True)
    return _uniquely_named(named), np.arange(1, table.num_rows + 1)


def _python_values(column: pa.ChunkedArray) -> list[Any]:
    """A column's values without nanoseconds, whose Python form depends on having pandas."""
    with suppress(pa.ArrowInvalid):  # Some value needs them, and Arrow's own text keeps them.
        return list(column.cast(_coarser(column.type, as_text=False)).to_pylist())
    values: list[Any] = column.cast(_coarser(column.type, as_text=True)).to_pylist()
    is_timestamp = pa.types.is_timestamp(column.type)
    return [value and value.replace(" ", "T") for value in values] if is_timestamp else values


def _coarser(kind: pa.DataType, as_text: bool) -> pa.DataType:
    """A type with microseconds, or text, wherever it has nanoseconds."""
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_coarser(member.type, as_text)) for member in kind])
    if pa.types.is_map(kind):
        return pa.map_(_coarser(kind.key_type, as_text), _coarser(kind.item_type, as_text))
    if pa.types.is_nested(kind):
        item = _coarser(kind.value_type, as_text)
        return kind if item == kind.value_type else pa.list_(item)
    if getattr(kind, "unit", None) != "ns":
        return kind
    if as_text:
        return pa.string()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


def _read_delimited(
    text: str, name: str, is_key: Callable[[str], bool]
) -> tuple[dict[str, Texts], Indices, Convention]:
    """The columns of CSV or TSV text, the line on which each row ends, and its way with numbers.

    The header is the first row that names the key column, so a title above it is skipped.
    """
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    delimiter, position = _find_header(text[: 1 << 20], is_key)
    rows = islice(_rows(text, delimiter, False, name), position, None)
    _, header = next(rows, (0, []))
    if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):  # `a, b, c`
        rows = islice(_rows(text, delimiter, True, name), position, None)
        _, header = next(rows, (0, []))
    columns, lines = [TextSpool() for _ in header], [np.zeros(0, np.int64)]
    for lot in lots(_filled(rows, header, delimiter, name)):
        own_lines, own_rows = zip(*lot, strict=True)
        lines.append(np.array(own_lines, np.int64))
        for column, cells in zip(columns, zip(*own_rows, strict=True), strict=True):
            column.add(cells)
    pairs = ((unguard_formula(h.strip()), c.finish()) for h, c in zip(header, columns, strict=True))
    named = _uniquely_named((h, c) for h, c in pairs if h or any(map(str.strip, c)))
    return named, np.concatenate(lines), Convention.of(named.values(), delimiter)


def _filled(
    rows: Iterator[tuple[int, list[str]]], header: list[str], delimiter: str, name: str
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are neither blank nor the header again, each made as wide as the header."""
    width = len(header)
    for line, row in rows:
        if len(row) != width:
            if "".join(row[width:]).strip():
                raise SourceError(
                    f"{name}, line {line}: the row has {len(row)} cells, but the header has "
                    f"{width} ({shown(delimiter.join(row))}). Put quotes around cells "
                    f"that hold {delimiter!r}."
                )
            row = row[:width] + [""] * (width - len(row))
        if row != header and "".join(row).strip():
            yield line, row


def _rows(text: str, delimiter: str, spaced: bool, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the line on which it ends. `spaced` skips spaces after a delimiter."""
    ended = False

    def source_lines() -> Iterator[str]:
        nonlocal ended
        start = 0
        while start < len(text):  # In pieces, since `StringIO` takes four bytes a character.
            end = text.find("\n", start + (1 << 20)) + 1 or len(text)
            yield from io.StringIO(text[start:end], newline="")
            start = end
        ended = True

    reader = csv.reader(source_lines(), delimiter=delimiter, skipinitialspace=spaced)
    line = 0
    try:
        for row in reader:
            if ended:  # The reader ran off the end in search of a closing quote.
                raise csv.Error("a quote is never closed")
            line = reader.line_num
            yield line, row
    except csv.Error as error:
        raise SourceError(f"{name}, line {line + 1}: {error}. Mend that line.") from None


def _find_header(text: str, is_key: Callable[[str], bool]) -> tuple[str, int]:
    """The delimiter and the header's row number; failing a key, those of the widest row."""
    ranked = [((False, False, 0, 0), ",", 0)]
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        with suppress(csv.Error):
            for position, row in enumerate(islice(reader, _ROWS_SEARCHED)):
                width = sum(1 for cell in row if cell.strip())
                if any(is_key(cell.strip().strip('"')) for cell in row):
                    ranked.append(((True, width > 1, -position, width), delimiter, position))
                else:
                    ranked.append(((False, False, width, -position), delimiter, position))
    return max(ranked, key=lambda item: item[0])[1:]


def _sheet_as_csv(data: bytes, name: str, is_key: Callable[[str], bool], note: Note) -> str:
    """The first sheet that has the key column, or else the first, as the CSV that it would save."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            title: book.get_sheet_by_name(title).to_python(skip_empty_area=False)
            for title in book.sheet_names
        }
    except CalamineError as error:
        raise SourceError(
            f"{name} is a workbook that cannot be read ({error}). Save it again, or as CSV."
        ) from None
    keyed = [
        title
        for title, rows in sheets.items()
        if any(is_key(str(cell).strip()) for row in rows[:_ROWS_SEARCHED] for cell in row)
    ]
    if len(keyed) > 1:
        note(
            f"Only the sheet {shown(keyed[0])} of {name} was read, and not "
            f"{listed(map(shown, keyed[1:]), 3)}."
        )
    text = io.StringIO()
    rows = sheets[keyed[0]] if keyed else next(iter(sheets.values()), [])
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(_cell_text, row) for row in rows)
    return text.getvalue()


def _cell_text(value: Any) -> str:
    """A workbook's cell as text. It keeps every number as a float, whole ones too."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if type(value) is float and value.is_integer() and abs(value) < EXACT_FLOAT:
        return str(int(value))
    return guard_formula(value) if type(value) is str else str(value)
