"""`--only-listed`."""

from dataclasses import replace

import numpy as np

from cocoshard.join.source import Source


def keep_listed(source: Source) -> Source:
    """Leave out the images that the table has no row for. The join has reported them."""
    if not source.options.only_listed:
        return source
    return replace(source, rows=source.rows.take(np.flatnonzero(source.rows.has_table_row)))
