"""Counting rows, objects and classes as batches go by."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa


@dataclass
class Tally:
    rows: int = 0
    arrow_bytes: int = 0
    objects: int = 0
    classes: Counter[int] = field(default_factory=Counter)

    def add(self, batch: pa.RecordBatch) -> None:
        self.rows += batch.num_rows
        self.arrow_bytes += batch.nbytes
        for name in {"objects", "segments"}.intersection(batch.schema.names):
            categories = batch.column(name).field("category").flatten().to_numpy()
            self.objects += len(categories) if name == "objects" else 0
            found, counts = np.unique(categories, return_counts=True)
            self.classes.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
