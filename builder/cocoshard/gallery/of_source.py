"""A source's preview, through the same join as a build."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from cocoshard.base.problems import Report
from cocoshard.base.progress import Advance, ignore, progress
from cocoshard.base.values import id_text
from cocoshard.coco.records import indices
from cocoshard.coco.restore import rows_of
from cocoshard.drawing.legend import Legend
from cocoshard.gallery.choice import choose, in_turns, spread
from cocoshard.gallery.contents import Contents, Shown
from cocoshard.gallery.scan import Candidate, ImageKey, Scan, problems_by_image
from cocoshard.join.batches import conversions, to_batches
from cocoshard.join.source import Source, no_rows_error, read_source
from cocoshard.source.listing import Listing

# Doubtful boxes come to light only as pictures are read, so a source this small is read whole.
SCAN_BYTES = 500_000_000
# How many bytes of pictures take as long to read as one of annotations takes to convert.
_JSON_COST = 10


def of_source(listing: Listing, limit: int, whole: bool) -> Contents:
    source = read_source(listing)
    problems, scan = list(source.problems), Scan(source.splits)
    reader, rows = _Reader(source, listing), Counter(source.rows.source_splits)
    positions = range(len(source.rows))
    picked = positions if whole else _sample(source, problems_by_image(problems), limit)
    with progress("Reading", len(picked)) as advance:
        for split, group in groupby(picked, source.rows.source_splits.__getitem__):
            places = {source.rows.ids[position]: position for position in group}
            rows[split] -= len(places)
            for batch in reader.batches(split, places.values(), problems.append, advance):
                found = [places[image_id] for image_id in batch["image_id"].to_pylist()]
                scan.add(split, pa.Table.from_batches([batch]), split, found)
                rows[split] += len(found)
    if not scan.candidates:
        raise no_rows_error(source.location, problems)
    chosen = choose(scan.candidates, problems_by_image(problems), limit)
    return Contents(
        location=listing.location,
        is_dataset=False,
        legend=Legend.of(source.class_names, source.tables),
        rows=+rows,
        classes=scan.classes,
        problems=problems,
        scan=scan,
        count=len(chosen),
        shown=reader.rows(chosen),
    )


def _sample(source: Source, doubtful: Iterable[ImageKey], limit: int) -> list[int]:
    """Rows known to be doubtful, then others from all over each split, as the budget allows."""
    rows = source.rows
    keys = zip(rows.source_splits, map(id_text, rows.ids), strict=True)
    positions: dict[ImageKey, int] = {key: position for position, key in enumerate(keys)}
    flagged = [positions[key] for key in doubtful if key in positions][: -(-limit // 2)]
    splits = groupby(range(len(rows)), rows.source_splits.__getitem__)
    order = list(dict.fromkeys([*flagged, *in_turns([spread(list(g)) for _, g in splits])]))
    costs = np.cumsum((rows.picture_bytes() + _JSON_COST * rows.annotation_bytes)[order])
    return sorted(order[: max(limit, int(np.searchsorted(costs, SCAN_BYTES)))])


class _Reader:
    def __init__(self, source: Source, listing: Listing) -> None:
        self._rows = source.rows
        self._how = conversions(source, source.splits, source.class_names, listing.options.exif)

    def batches(
        self, split: str, positions: Iterable[int], report: Report, advance: Advance = ignore
    ) -> Iterator[pa.RecordBatch]:
        return to_batches(self._rows.take(indices(positions)), self._how[split], report, advance)

    def rows(self, chosen: Sequence[Candidate]) -> Iterator[Shown]:
        for split, group in groupby(chosen, lambda candidate: candidate.split):
            # Their problems were reported when they were scanned.
            for batch in self.batches(split, (c.place for c in group), lambda _: None):
                yield from (Shown(split, row) for row in rows_of(batch))
