"""From a listed source to planned rows: where build, check, preview and the builder all start."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from cocoshard.base.options import SplitOptions
from cocoshard.base.problems import Problem, Report
from cocoshard.base.progress import Advance, ignore
from cocoshard.base.values import Record, loads
from cocoshard.curation.only_listed import keep_listed
from cocoshard.dataset.features import features_of
from cocoshard.dataset.manifest import converted
from cocoshard.dataset.opening import Dataset
from cocoshard.files.listing import Listing
from cocoshard.join.source import Source, no_rows_error, read_source
from cocoshard.join.splits import assign_splits
from cocoshard.pipeline.batches import Conversion, to_batches
from cocoshard.schema.arrays import Indices
from cocoshard.schema.extra import home_split
from cocoshard.schema.labels import extend_labels

# Steps that need no image, in the order in which they apply.
CURATION: tuple[Callable[[Source], Source], ...] = (keep_listed,)

ReadSource = Callable[[Listing], Source]


@dataclass(frozen=True, eq=False)
class Prepared:
    """All that is known of a dataset before any image is read."""

    source: Source
    class_names: tuple[str, ...]
    # Each split's positions in `source.rows`, in the order of their ids.
    splits: dict[str, Indices]
    # The split of every group that was ever assigned, so that none moves later.
    groups: dict[str, str]
    problems: tuple[Problem, ...]

    def features(self) -> Record:
        return features_of(self.source.schema.arrow_schema(), self.class_names)

    def conversion(self, split: str) -> Conversion:
        source = self.source
        home = home_split(split, source.splits)
        return Conversion(source.schema, self.class_names, source.options.exif, home)

    def batches(
        self, split: str, positions: Indices, report: Report, advance: Advance = ignore
    ) -> Iterator[pa.RecordBatch]:
        return to_batches(self.source.rows.take(positions), self.conversion(split), report, advance)


def prepare(
    listing: Listing,
    splitting: SplitOptions = SplitOptions(),
    previous: Dataset | None = None,
    read: ReadSource = read_source,
) -> Prepared:
    """Read, join, curate and split. What `previous` has settled, such as class indices, stays."""
    source = read(listing)
    for step in CURATION:
        source = step(source)
    problems = list(source.problems)
    if not len(source.rows):
        raise no_rows_error(source.location, problems)
    settled = _settled_groups(previous, splitting)
    splits, groups = assign_splits(source, splitting, settled, problems.append)
    names = extend_labels(previous.manifest.class_names if previous else (), source.class_names)
    return Prepared(source, names, splits, groups, tuple(problems))


def _settled_groups(previous: Dataset | None, splitting: SplitOptions) -> dict[str, str]:
    """Other ratios, groups or seed ask for a new division."""
    if previous is None or "groups" not in previous.manifest.attachments:
        return {}
    is_same = converted(previous.manifest.splitting, SplitOptions) == splitting
    return dict(loads(previous.attachment("groups"))) if is_same else {}
