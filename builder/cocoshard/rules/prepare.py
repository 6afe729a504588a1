"""From a source to the rows of each split. Every command that reads a source comes this way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base import VERSION
from cocoshard.base.errors import NothingLeftError
from cocoshard.base.options import Curation, SplitOptions
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Note, Problem, Problems, Report
from cocoshard.base.progress import Advance, ignore
from cocoshard.base.values import Record, digest
from cocoshard.dataset.features import features_of
from cocoshard.dataset.groups import Groups
from cocoshard.dataset.manifest import Origin, converted
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import FileKeys, Indexing
from cocoshard.dataset.splicing import OldPictures
from cocoshard.rows.labels import extend_labels
from cocoshard.rules.classes import renamed_classes
from cocoshard.rules.editing import Curator, Editor
from cocoshard.rules.image_hashes import ImageHashes
from cocoshard.rules.lasting import Rules, without_frozen
from cocoshard.rules.selecting import Ruling, curate_source, still_true, without_rows
from cocoshard.rules.splits import Settled, assign_splits
from cocoshard.rules.strata import Holdings, Strata
from cocoshard.sources.labels import source_format
from cocoshard.sources.source import PlacedBatch, Rows, Source


@dataclass(frozen=True, eq=False)
class SplitRows:
    """Rows of a source on their way into one split: read, curated, and given the label map."""

    source_rows: Rows
    editor: Editor
    split: str
    # Which of `source_rows`, or None for all. They are taken out only when they are needed, since
    # a copy for each shard would double the plan's memory.
    positions: Indices | None = None

    def __len__(self) -> int:
        return len(self.source_rows if self.positions is None else self.positions)

    def taken(self) -> "SplitRows":
        """The same rows, holding nothing of the source's others."""
        if self.positions is None:
            return self
        return SplitRows(self.source_rows.take(self.positions), self.editor, self.split)

    def apart(self) -> "tuple[SplitRows, OldPictures] | None":
        """`Rows.apart`, unless the curation changes pictures."""
        steps = (curator.curation for curator in self.editor.curators)
        if any(step.max_side or step.scrub for step in steps):
            return None
        found = self.taken().source_rows.apart()
        return found and (SplitRows(found[0], self.editor, self.split), found[1])

    def portable(self, same_machine: bool) -> "SplitRows":
        """The same rows, ready to be sent to another process."""
        rows = self.taken().source_rows.portable(same_machine)
        return SplitRows(rows, self.editor, self.split)

    def read(self, report: Report, advance: Advance = ignore) -> Iterator[PlacedBatch]:
        """Each batch, with its positions among these rows. `advance` counts the rows done."""
        rows, problems, done = self.taken().source_rows, list[Problem](), 0
        is_curated = any(curator.curation for curator in self.editor.curators)
        for positions, batch in rows.read(problems.append):
            batch = self.editor.apply(batch, rows.images, positions, self.split, problems.append)
            for problem in still_true(problems, batch) if is_curated else problems:
                report(problem)
            problems.clear()
            advance(int(positions[-1]) + 1 - done)
            done = int(positions[-1]) + 1
            yield positions, batch
            del batch  # Or it would be in memory beside the next.
        for problem in problems:
            report(problem)
        advance(len(rows) - done)

    def batches(self, report: Report, advance: Advance = ignore) -> Iterator[pa.RecordBatch]:
        return map(itemgetter(1), self.read(report, advance))

    def key(self) -> str | None:
        """A digest of all that decides their values but the label map. None if nothing can tell."""
        own = self.taken().source_rows.key()
        return own and digest([VERSION, own, self.split, self.editor.key()])

    def file_keys(self, source: str | None) -> FileKeys:
        """The key of each image's file, by its path and its source's name, or else this one."""
        images = self.taken().source_rows.images
        sources = (name or source for name in images.source_names())
        files = zip(sources, images.paths.as_unicode(), strict=True)
        return dict(zip(files, images.file_keys.to_pylist(), strict=True))

    def json_bytes(self) -> int:
        """How much JSON must be parsed to make them."""
        sizes = self.source_rows.images.annotation_bytes
        own = sizes if self.positions is None else sizes[self.positions]
        return 0 if self.source_rows.is_stored else int(own.sum())


@dataclass(frozen=True, eq=False)
class Prepared:
    """A source that is curated and divided: all that is known before any image is read."""

    # With only the rows, classes, tables and problems that the curation leaves.
    source: Source
    editor: Editor
    features: Record
    # Each split's positions in `source.rows`, in the order of their ids.
    splits: dict[str, Indices]
    # The split of every group that was ever assigned, so that none moves later.
    groups: Groups
    problems: Problems
    notes: tuple[str, ...]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.editor.class_names

    def rows(self, split: str, positions: Indices) -> SplitRows:
        return SplitRows(self.source.rows, self.editor, split, positions)

    def indexing(self) -> Indexing:
        return Indexing.of(self.class_names, self.source.origins)

    def origin(self, notes: Iterable[str] = (), ruled: int = 0) -> Origin:
        """What the manifest keeps of the source, whose last `ruled` curations are rules."""
        origin = with_curation(
            self.source.describe(self.splits), self.source.options.curation, ruled
        )
        return msgspec.structs.replace(origin, notes=tuple(notes))


def prepare(
    source: Source,
    splitting: SplitOptions = SplitOptions(),
    previous: Dataset | None = None,
    rules: Rules = Rules(),
    steps: tuple[Curation, ...] = (),
) -> Prepared:
    """Curate and divide a source. What `previous` has settled, such as indices, stays.

    The `rules` about pictures and splits apply, and of their curations only these `steps`.
    """
    hashes = ImageHashes(None, rules.sizes)

    def fates(rows: Rows) -> dict[int, str | None]:
        return rules.fates(rows.images, *hashes.of([rows], False)) if rules.pictures else {}

    source = without_rows(source, {row for row, split in fates(source.rows).items() if not split})
    known = renamed_before(source.origins.values())
    source, curators = curate_source(source, known, ruling=Ruling(steps))
    if not len(source.rows):
        raise NothingLeftError(
            f"The dataset's rules leave no image of {source.location}, so nothing was written. "
            "`cocoshard info` lists them, and `cocoshard remove --rule` lifts one."
        )
    moved = {row: split for row, split in fates(source.rows).items() if split}
    return divide(source, curators, splitting, previous, moved=moved, frozen=rules.frozen)


def divide(
    source: Source,
    curators: tuple[Curator, ...],
    splitting: SplitOptions = SplitOptions(),
    previous: Dataset | None = None,
    class_names: Sequence[str] | None = None,
    moved: Mapping[int, str] | None = None,
    frozen: Sequence[str] = (),
) -> Prepared:
    """Give the curated rows their splits, and the classes their indices unless those are given."""
    problems, notes = Problems.of(source.problems), list(source.notes)
    if splitting == source.splitting:  # It is divided so already.
        splitting = SplitOptions()
    settled = _settled(previous, splitting)._replace(moved=moved or {})
    if frozen and previous and splitting.ratios:
        splitting, index = without_frozen(splitting, frozen), previous.row_index
        if settled.row_index is None:  # Only the frozen rows stay where they are.
            settled = settled._replace(
                row_index=index.filter(pc.is_in(index["split"], pa.array(frozen)))
            )
    strata = Strata(source, Editor.of(source, curators, source.class_names), Holdings())
    splits = assign_splits(strata, splitting, settled, problems.append, notes.append)
    if class_names is None:
        existing = previous.manifest.class_names if previous else ()
        class_names = _label_map(source, existing, notes.append)
    return Prepared(
        source,
        Editor.of(source, curators, class_names),
        features_of(source.schema, class_names),
        splits,
        settled.groups if splitting else source.groups,
        problems,
        tuple(notes),
    )


def renamed_before(origins: Iterable[Origin]) -> list[str]:
    """Classes that are gone because they were renamed, so that a command can be run again."""
    return [old for origin in origins for step in origin.curation for old, _ in step.rename]


def with_curation(origin: Origin, steps: tuple[Curation, ...], ruled: int) -> Origin:
    """An origin whose rows have been through these steps too, of which the last are rules."""
    steps = tuple(step.concealed() for step in steps)
    # Done again, a curation changes nothing, unless it renames what it has renamed.
    renames = dict(pair for step in steps for pair in step.rename)
    last = tuple(step.concealed() for step in origin.curation[-1:])
    is_idle = steps == last and renames.keys().isdisjoint(renames.values())
    if is_idle or not steps:
        return origin
    ruled += origin.ruled if ruled == len(steps) else 0
    return msgspec.structs.replace(origin, curation=origin.curation + steps, ruled=ruled)


def _label_map(source: Source, existing: Sequence[str], note: Note) -> tuple[str, ...]:
    """The source's classes after those that the dataset has, unless the options renumber them."""
    # A model that was trained on a dataset must fit its copies, whatever they held before.
    if source.rows.is_stored:
        return source.class_names
    for curation in source.options.curation:
        if curation.classes:
            return source.class_names
        # Not a name that the source has again, as after two classes have changed places.
        renames = tuple(pair for pair in curation.rename if pair[0] not in source.class_names)
        existing = renamed_classes(existing, Curation(renames))
    names = extend_labels(existing, source.class_names)
    # A model that was trained on a YOLO source knows its numbers.
    is_shifted = names[: len(source.class_names)] != source.class_names
    if is_shifted and source_format(source.tables) == "yolo":
        note("The class indices are the YOLO source's numbers, and no longer the last build's.")
        return source.class_names
    return names


def _settled(previous: Dataset | None, splitting: SplitOptions) -> Settled:
    """What the last commit decided, unless other ratios, groups or seed ask for a new division."""
    if not (previous and splitting.ratios):
        return Settled(Groups())
    if converted(previous.manifest.splitting, SplitOptions) != splitting:
        return Settled(Groups())
    return Settled(previous.groups(), previous.row_index)
