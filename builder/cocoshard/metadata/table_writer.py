"""The joined table as `metadata.csv`."""

import csv
import io
from collections import Counter
from typing import Any

import msgspec

from cocoshard.base.values import Record, dumps, id_text
from cocoshard.dataset.manifest import Origin
from cocoshard.metadata.delimited import guard_formula
from cocoshard.schema.extra import RowExtra

TABLE = "metadata.csv"


def table_row(origin: Origin, row: Record, extra: RowExtra) -> dict[str, Any] | None:
    """An image's row under the table's own headers, or None if the table had none for it."""
    values = {header: name and row[name] for header, name in origin.table_columns.items()}
    if extra.metadata_key is None and all(value is None for value in values.values()):
        return None
    key = str(origin.table_key)
    if origin.table_columns[key] is None:
        values[key] = extra.metadata_key or id_text(row[key])
    return values


class TableFile:
    def __init__(self) -> None:
        self._header: tuple[str, ...] = ()
        # Each distinct row's cells, key and split. One row may have joined several images.
        self._rows: dict[tuple[str, ...], tuple[str, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, values: dict[str, Any], key: str, split: str) -> None:
        self._header = self._header or tuple(values)
        self._rows.setdefault(tuple(map(_cell, values.values())), (values[key], split))

    def render(self) -> bytes:
        # Tables that were apart, one to a split, may use one key for different images.
        keys = Counter(key for key, _ in self._rows.values())
        needs_split = len(keys) < len(self._rows) and "split" not in self._header
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow([*map(guard_formula, self._header), *["split"] * needs_split])
        writer.writerows(
            [*cells, *[split] * needs_split] for cells, (_, split) in self._rows.items()
        )
        return text.getvalue().encode()


def _cell(value: Any) -> str:
    if value is None:
        return ""
    value = msgspec.to_builtins(value)  # Such as a date.
    return guard_formula(value) if type(value) is str else dumps(value)
