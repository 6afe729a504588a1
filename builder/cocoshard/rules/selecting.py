"""Curating a source before it is split: its classes, its tables, and which of its rows stay.

Objects are edited and images shrunk only as each shard is written; `editing.py` does that.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import PureWindowsPath

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import NothingLeftError
from cocoshard.base.options import Condition, Curation, is_concealed
from cocoshard.base.packed import Mask
from cocoshard.base.problems import Code, Problem, Problems, ignore_problem, image_of
from cocoshard.base.progress import progress
from cocoshard.base.text import as_unicode, counted, listed, shown
from cocoshard.base.values import id_text
from cocoshard.dataset.features import features_of
from cocoshard.rows.arrays import OBJECT_LISTS, indices, to_values
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.labels import (
    declared_categories,
    extend_labels,
    keypoint_conflicts,
    name_of,
    placeholder,
)
from cocoshard.rows.merged import with_source_name
from cocoshard.rows.records import RowExtra
from cocoshard.rows.scaling import unscaled_members
from cocoshard.rules.classes import curate_tables, new_name, renamed_classes, require_known
from cocoshard.rules.conditions import RowFilter, has_objects
from cocoshard.rules.editing import BoxScales, Curator, curate, subsets_of
from cocoshard.rules.withdrawing import without_names, without_withdrawn
from cocoshard.sources.source import PlacedBatch, Source, no_rows_error, picked

_ABOUT_AN_OBJECT = (Code.DOUBTFUL_BOX, Code.DOUBTFUL_MASK, Code.DOUBTFUL_KEYPOINTS)


@dataclass(frozen=True)
class Ruling:
    """How a dataset's rules apply to one source."""

    steps: tuple[Curation, ...] = ()
    # The source's name in the dataset.
    name: str = ""
    # Which of some rows have passed the conditions before, and stay. It is told the columns that
    # they test.
    have_passed: Callable[[Source, set[str]], Mask] | None = None
    # For the first of some steps, if the rows have been in the dataset before.
    box_scales: Callable[[Sequence[Curation]], BoxScales] | None = None
    # Labels without their pictures are scaled to the stored ones, and are not shrunk themselves.
    has_pictures: bool = True


def curate_source(
    source: Source,
    known: Collection[str] | None,
    replayed_as: str | None = None,
    may_lack_objects: bool = False,
    ruling: Ruling = Ruling(),
) -> tuple[Source, tuple[Curator, ...]]:
    """What its options and then the rules leave of a source, and the curators for its rows.

    The rules may leave nothing, which is no error.

    Args:
        known: Further classes that the options may name. With None, they may name any.
        replayed_as: Its name in the dataset, when `verify` repeats a curation that was done there.
        may_lack_objects: Whether it may be left with no object, as one of several sources may.
    """
    if source.options.only_listed:  # Reading it has reported the others.
        source = replace(source, rows=source.rows.take(np.flatnonzero(source.images.has_table_row)))
    if not (len(source.rows) or source.left_out):
        raise no_rows_error(source.location, source.problems)
    files = {
        file.path: (file.path.partition("/")[0] if source.members else None, file.split)
        for file in source.origin.files
    }
    subsets = {path: files[as_unicode(path)] for path in source.tables}
    own, curators, class_names = source.options.curation, list[Curator](), source.class_names
    source = replace(source, options=replace(source.options, curation=own + ruling.steps))
    for number, curation in enumerate(source.options.curation):
        if not len(source.rows):
            break
        is_rule = number >= len(own)
        if known is not None and not is_rule:
            require_known(curation, dict.fromkeys([*source.class_names, *known]), source.location)
        tables, merges = curate_tables(source.tables, subsets, curation)
        scales: BoxScales = {}
        if curation.min_box and ruling.box_scales:
            scales = ruling.box_scales(source.options.curation[number:])
        if not ruling.has_pictures:
            curation = msgspec.structs.replace(curation, max_side=None)
        curators.append(Curator(curation, source.class_names, merges, scales))
        source = replace(
            source,
            class_names=curation.classes or renamed_classes(source.class_names, curation),
            tables=tables,
            problems=Problems.of(chain(source.problems, _merged_keypoints(source, curation))),
        )
        if is_rule:
            source = _Trial(source, curators, None, ruling.name).run_rule(ruling)
        else:
            source = _Trial(source, curators, known, replayed_as).run(may_lack_objects)
    return without_withdrawn(source, class_names), tuple(curators)


def without_rows(source: Source, gone: Collection[int]) -> Source:
    """A source without the rows at these positions, which a rule keeps out, and their problems."""
    if not gone:
        return source
    problems = {p for row, own in _problems_by_row(source).items() if row in gone for p in own}
    source = without_names(source, indices(gone))
    left = replace(
        source, rows=source.rows.take(np.delete(np.arange(len(source.rows)), list(gone)))
    )
    is_taken_out = _goes_with_its_source(source, left)
    return replace(
        left,
        problems=Problems.of(p for p in source.problems if not (p in problems or is_taken_out(p))),
        left_out=source.left_out + Counter(images=len(gone)),
    )


def _merged_keypoints(source: Source, curation: Curation) -> Iterator[Problem]:
    """A problem for each class that a rename makes of two with different keypoints."""
    if not curation.rename:
        return
    renamed = {
        path: {
            "categories": [
                c | {"name": new_name(name_of(i, c), curation)}
                for i, c in declared_categories(table)
                if new_name(name_of(i, c), curation)
            ]
        }
        for path, table in source.tables.items()
    }
    known = {label for label, *_ in keypoint_conflicts(source.tables)}
    for label, _, path in keypoint_conflicts(renamed):
        if label not in known:
            message = f"--rename makes {shown(label)} of classes that have different keypoints"
            yield Problem(Code.CONFLICTING_CATEGORY, path, label, message)


class _Trial:
    """Runs the last curator over the annotations alone, to count its edits and choose the rows."""

    def __init__(
        self,
        source: Source,
        curators: Sequence[Curator],
        known: Collection[str] | None,
        name: str | None,
    ) -> None:
        self._source, self._curators, self._name = source, tuple(curators), name
        self._curation = curation = curators[-1].curation
        # A class of another source of the run is known, and on no image here.
        others = () if curation.classes else renamed_classes(list(known or ()), curation)
        features = features_of(source.schema, extend_labels(source.class_names, others))
        self._filter = RowFilter(
            curation.where, features, source.origin.table_columns, known is None
        )
        self._counts: Counter[tuple[str, str]] = Counter()

    def run_rule(self, ruling: Ruling) -> Source:
        """Apply a rule, which gives counts for the summary in place of notes."""
        source, curation, passed = self._source, self._curation, None
        if not msgspec.structs.replace(curation, rename=(), max_side=None, scrub=False):
            return source
        if ruling.have_passed and (curation.where or curation.drop_empty):
            tested = {column.partition(".")[0] for column in self._filter.columns} - {SOURCE_NAME}
            passed = ruling.have_passed(source, tested)
        left = self.run(True, passed)
        objects = sum(self._counts[option, "objects"] for option in ("classes", "min_box", "where"))
        counts = Counter(images=len(source.rows) - len(left.rows), objects=objects)
        return replace(left, notes=source.notes, left_out=source.left_out + counts)

    def run(self, may_lack_objects: bool, passed: Mask | None = None) -> Source:
        """Leave out what the curation drops, but for the rows that have `passed` before."""
        source, curation = self._source, self._curation
        if not msgspec.structs.replace(curation, max_side=None, scrub=False):
            return replace(source, notes=(*source.notes, *self._notes()))
        stays, objects = np.ones(len(source.rows), np.bool_), np.zeros(len(source.rows), np.int64)
        is_empty, has_captions = ~stays, ~stays
        by_row = _problems_by_row(source)
        doubts = dict(by_row)
        for positions, batch in self._batches():
            stays[positions] = self._filter.passes(
                self._named(batch), picked(source.images.splits, positions)
            )
            is_empty[positions] = ~has_objects(batch)
            objects[positions] = np.diff(batch["objects"].field("id").offsets.to_numpy())
            if "captions" in batch.schema.names:
                has_captions[positions] = np.diff(batch["captions"].offsets.to_numpy()) > 0
            for row, position in enumerate(positions.tolist()):
                if position in doubts:
                    doubts[position] = list(still_true(doubts[position], batch.slice(row, 1)))
        if passed is not None:
            stays |= passed
        self._counts["where", "images"] = int((~stays).sum())
        self._counts["where", "objects"] = int(objects[~stays].sum())
        if curation.drop_empty:
            # Beside objects, captions do not count, or no image of COCO's would ever be empty.
            is_empty = is_empty if self._curators[0].class_names else ~has_captions
            is_empty = is_empty if passed is None else is_empty & ~passed
            self._counts["drop_empty", "images"] = int((stays & is_empty).sum())
            stays &= ~is_empty
        self._require_some(stays, may_lack_objects or not is_empty[stays].all())
        kept = {p for row, own in doubts.items() if stays[row] for p in own}
        gone = set(chain.from_iterable(by_row.values())) - kept
        if not stays.all():
            source = without_names(source, np.flatnonzero(~stays))
            source = replace(source, rows=source.rows.take(np.flatnonzero(stays)))
        is_taken_out = _goes_with_its_source(self._source, source, self._filter)
        problems = Problems.of(
            p
            for p in source.problems
            if not (p in gone or _is_of_dropped_class(p, curation) or is_taken_out(p))
        )
        return replace(source, problems=problems, notes=(*source.notes, *self._notes()))

    def _batches(self) -> Iterator[PlacedBatch]:
        source, rows = self._source, self._source.rows
        *earlier, curator = self._curators
        needs_sizes = {"width", "height"}.intersection(self._filter.columns) or (
            self._curation.min_box and source.has_relative_boxes
        )
        with_images = any(c.curation.max_side for c in earlier) or bool(
            needs_sizes and not rows.is_stored
        )
        with progress("Curating", len(rows)) as advance:
            for positions, batch in rows.read(ignore_problem, with_images):
                subsets = subsets_of(rows.images, positions)
                if earlier:
                    batch = curate(batch, subsets, earlier, curator.class_names, ignore_problem)
                advance(len(positions))
                yield positions, curator.edit(batch, subsets, source.class_names, self._counts)

    def _named(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch with `source_name`, which a condition that is replayed may be about."""
        return with_source_name(batch, self._name) if self._name else batch

    def _require_some(self, stays: Mask, has_objects: bool) -> None:
        dropped = self._counts["classes", "objects"] + self._counts["min_box", "objects"]
        if self._name is None and (not stays.any() or (dropped and not has_objects)):
            flags = " ".join(text for _, text in self._curation.flags())
            noun = "object" if stays.any() else "image"
            remedy = (
                " ".join(absent_files(self._curation.where, self._source.images.names, "="))
                or "Loosen the options."
            )
            raise NothingLeftError(
                f"No {noun} of {self._source.location} is left after {flags}, so nothing was "
                f"written. {' '.join(self._notes())} {remedy}"
            )

    def _notes(self) -> Iterator[str]:
        curation = self._curation
        for option, verb in (
            ("rename", "relabelled"),
            ("classes", "removed"),
            ("min_box", "removed"),
        ):
            if getattr(curation, option):
                objects, images = (self._counts[option, noun] for noun in ("objects", "images"))
                yield (
                    f"--{option.replace('_', '-')} {verb} {counted(objects, 'object')} on "
                    f"{counted(images, 'image')}."
                )
        if curation.where:
            objects, images = (self._counts["where", noun] for noun in ("objects", "images"))
            yield f"--where removed {counted(images, 'image')} with {counted(objects, 'object')}."
            if self._name is None:
                yield from absent_files(curation.where, self._source.images.names, "!=")
        if curation.drop_empty:
            yield f"--drop-empty removed {counted(self._counts['drop_empty', 'images'], 'image')}."
        if curation.max_side and (members := unscaled_members(self._source.schema)):
            yield (
                f"--max-side leaves {listed(members)} as they are, since such names are not those "
                "of coordinates."
            )


def absent_files(conditions: Sequence[Condition], names: Sequence[str], sign: str) -> Iterator[str]:
    """A sentence for each `file_name` in a condition that no image has, with the nearest."""
    for condition in conditions:
        value = condition.value.removeprefix("=").strip()
        is_asked = (condition.column, condition.operator) == ("file_name", sign)
        if is_asked and not is_concealed(value) and {value, condition.value}.isdisjoint(names):
            stem = PureWindowsPath(value.strip("'\"")).stem.casefold()
            near = sorted((n for n in names if stem and stem in n.casefold()), key=len)
            guess = f" Did you mean {' or '.join(map(shown, near[:3]))}?" if near else ""
            yield f"No image's file_name is {shown(value)}.{guess}"


def shrinking_notes(curation: Sequence[Curation], index: pa.Table) -> Iterator[str]:
    """What `--max-side` did, which only the row index of the finished rows shows."""
    if any(step.max_side for step in curation):
        counts = index["shrunk"].drop_null().to_numpy()
        yield (
            f"--max-side shrank {counted(len(counts), 'image')} with "
            f"{counted(int(counts.sum()), 'object')}."
        )


def _problems_by_row(source: Source) -> dict[int, list[Problem]]:
    named = [(key, problem) for problem in source.problems if (key := image_of(problem))]
    wanted, keys = dict(named), source.images.keys() if named else ()
    rows = {key: row for row, key in enumerate(keys) if key in wanted}
    found = defaultdict(list)
    for key, problem in named:
        if key in rows:
            found[rows[key]].append(problem)
    return dict(found)


def _is_of_dropped_class(problem: Problem, curation: Curation) -> bool:
    name = placeholder(problem.id or None)
    return problem.code == Code.UNKNOWN_CATEGORY and new_name(name, curation) is None


def _goes_with_its_source(
    whole: Source, left: Source, where: RowFilter | None = None
) -> Callable[[Problem], bool]:
    """A test for the problems of the sources that are taken out, once only `left` remains.

    A source is taken out by its name, or by losing all of its images. `verify` replays the
    curation on one source alone, and must then find that too, or it would miss these problems.
    """
    before, kept = whole.images.claims, left.images.claims
    if before is None or kept is None:
        return lambda _: not len(left.rows)
    names = [member.name for member in left.members]
    was_covered, is_covered = (
        set(pc.list_flatten(rows["covered"]).unique().to_pylist()) for rows in (before, kept)
    )
    gone = set(names) - was_covered - set(kept[SOURCE_NAME].unique().to_pylist())
    if where:
        gone.update(compress(names, ~where.admits(SOURCE_NAME, names)))
    # Annotations under a later source's row are still held, and may come back with their doubts.
    return lambda p: p.source in gone and not (p.source in is_covered and image_of(p))


def still_true(problems: Iterable[Problem], curated: pa.RecordBatch) -> Iterator[Problem]:
    """A batch's problems, without those of objects that a curation has dropped from it."""
    left: set[tuple[str | None, str]] | None = None
    for problem in problems:
        if problem.code in _ABOUT_AN_OBJECT and left is None:
            left = set(_own_ids(curated))
        if problem.code not in _ABOUT_AN_OBJECT or (problem.image_id, problem.id) in (left or ()):
            yield problem


def _own_ids(batch: pa.RecordBatch) -> Iterator[tuple[str, str]]:
    """The ids of each object's image and of the object, as their source has them."""
    lists = {n: to_values(batch[n].field("id")) for n in OBJECT_LISTS if n in batch.schema.names}
    images = zip(batch["image_id"].to_pylist(), batch["extra"].to_pylist(), strict=True)
    for row, (image_id, extra) in enumerate(images):
        own = RowExtra.parse(extra).ids or {}
        for name, ids in lists.items():
            for object_id in own.get(name, ids[row]):
                yield id_text(own.get("image", image_id)), id_text(object_id)
