"""What a page knows of every image, shown or not, so that it can say what it lacks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.rows.arrays import OBJECT_LISTS, indices, is_text, object_lists
from cocoshard.rows.columns import ROW_COLUMNS, SOURCE_NAME

# The room on a page for the values that can be searched, and what each takes beside its text.
_MOST_BYTES = 4_000_000
_BYTES_A_VALUE = 4


def census_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that `Census.add` reads."""
    return [*_searched(schema), *(f"{n}.category" for n in OBJECT_LISTS if n in schema.names)]


def _searched(schema: pa.Schema) -> list[str]:
    """Return the columns whose values `--where` takes just as a page writes them."""
    kinds = (is_text, pa.types.is_integer, pa.types.is_float64, pa.types.is_boolean)
    cells = (f.name for f in schema if any(is_kind(f.type) for is_kind in kinds))
    return ["file_name", "image_id", *(name for name in cells if name not in ROW_COLUMNS)]


class Census:
    """Counts the images that each filter and each search would find."""

    def __init__(self) -> None:
        # By split, `source_name`, kind of change and class index. A class of None stands for any.
        self.images: Counter[tuple[str, Any, str, int | None]] = Counter()
        # The position of a row that has each class.
        self.examples: dict[int, int] = {}
        self._cells: list[pa.Table] = []

    def add(self, split: str, rows: pa.Table, positions: Sequence[int], change: str = "") -> None:
        names = _searched(rows.schema)
        # A copy, or an Arrow file's whole batch would stay in memory.
        self._cells.append(rows.select(names).take(np.arange(len(rows))))
        sources = rows[SOURCE_NAME].to_pylist() if SOURCE_NAME in names else [None] * len(rows)
        self.images.update((split, source, change, None) for source in sources)
        keys = [indices(()), *((own.rows << 32) + own.labels() for own in object_lists(rows))]
        pairs = [divmod(key, 1 << 32) for key in np.unique(np.concatenate(keys)).tolist()]
        self.images.update((split, sources[row], change, label) for row, label in pairs)
        self.examples = {label: positions[row] for row, label in pairs} | self.examples

    def values(self) -> Iterator[tuple[str, Iterable[tuple[Any, int]] | None]]:
        """Yield each column with its values and their counts, or None if there is no room."""
        if not self._cells:
            return
        table, room = pa.concat_tables(self._cells), _MOST_BYTES
        counts = {name: table[name].drop_null().value_counts() for name in table.column_names}
        sizes = {n: c.field(0).nbytes + _BYTES_A_VALUE * len(c) for n, c in counts.items()}
        # Names are what people look for most, unless they would crowd out everything else.
        for name in sorted(counts, key=lambda n: min(sizes[n], 1e5 if n == "file_name" else 1e99)):
            if sizes[name] > room:
                yield name, None
                continue
            room -= sizes[name]
            yield name, zip(*(part.to_pylist() for part in counts[name].flatten()), strict=True)
