"""`--where COLUMN=VALUE`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import pyarrow as pa

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.text import listed, shown
from cocoshard.output.reading import Dataset

Where: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None


class Selection:
    """A row passes if, for every column named, it has one of the values named."""

    def __init__(self, where: Where, dataset: Dataset) -> None:
        schema, renamed = dataset.schema(), dataset.manifest.origin.table_columns
        kinds = {field.name: field.type for field in schema if not pa.types.is_nested(field.type)}
        self._wanted: dict[str, set[Any]] = defaultdict(set)
        for column, value in _conditions(where):
            name = column if column in kinds else renamed.get(column)
            if name is None or name not in kinds:
                raise DatasetError(
                    f"--where: there is no column {shown(column)} of plain values. "
                    f"The columns are: {listed(map(shown, kinds), 40)}."
                )
            self._wanted[name].add(_typed(value, kinds[name], column))

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def filter(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, values in self._wanted.items():
            passes = [value in values for value in batch.column(name).to_pylist()]
            batch = batch.filter(pa.array(passes, pa.bool_()))
        return batch


def _conditions(where: Where) -> list[tuple[str, Any]]:
    if isinstance(where, Mapping):
        several = (list, tuple, set, frozenset)
        return [
            (c, v) for c, vs in where.items() for v in (vs if isinstance(vs, several) else [vs])
        ]
    conditions = [where] if isinstance(where, str) else list(where or ())
    for condition in conditions:
        if "=" not in condition:
            raise UsageError(
                f"--where {shown(condition)}: write it as COLUMN=VALUE, such as country=KE."
            )
    return [(column.strip(), value) for column, _, value in (c.partition("=") for c in conditions)]


def _typed(value: Any, kind: pa.DataType, column: str) -> Any:
    if value is None or value == "":
        return None
    if kind == pa.string():
        return str(value)
    with suppress(KeyError, ValueError):
        if kind == pa.bool_():
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        return int(value) if str(value).lstrip("-").isdigit() else float(value)
    raise UsageError(
        f"--where: the column {shown(column)} holds {kind}, and {shown(value)} is not one."
    )
