"""What a preview shows: which rows are scanned, which are chosen, and their problems.

Every row's classes and cells are counted. Of a source's pictures a sample is read, and of a built
dataset's a few row groups. The same data always gives the same choice.
"""

import math
import posixpath
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache
from itertools import accumulate, chain, groupby, islice, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from cocoshard.base.errors import DatasetError
from cocoshard.base.options import Curation
from cocoshard.base.packed import Indices
from cocoshard.base.problems import (
    IDENTICAL,
    Code,
    ImageKey,
    Problem,
    ignore_problem,
    image_of,
    is_leak,
)
from cocoshard.base.progress import Advance, progress
from cocoshard.base.text import shown
from cocoshard.base.values import Record, id_text
from cocoshard.dataset.manifest import Origin
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import (
    SCHEMA,
    Indexing,
    RowIndexer,
    copies_across_splits,
    indexed_problem,
)
from cocoshard.drawing import Legend
from cocoshard.gallery.census import Census, census_columns
from cocoshard.rows.arrays import OBJECT_LISTS, counted_objects, indices, rows_of
from cocoshard.rows.columns import LABEL_FILE, SOURCE_NAME
from cocoshard.rows.labels import placeholder
from cocoshard.rows.records import RowExtra
from cocoshard.rules.editing import subsets_of
from cocoshard.rules.prepare import Prepared
from cocoshard.sources.registry import READERS
from cocoshard.sources.source import no_rows_error

# A box's size is the side of a square of its area. COCO's small ends at 32, and medium at 96.
SIZE_EDGES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
# Doubtful boxes come to light only as pictures are read, so a source this small is read whole.
_SCAN_BYTES = 500_000_000
# A byte of annotations takes as long to convert as this many bytes of pictures take to read.
_JSON_COST = 10
# A row group is large, so fetching one is worth several pictures.
_PICTURES_PER_GROUP = 15
_SCANNED_COLUMNS = ("image_id", "file_name", SOURCE_NAME, "extra")
_INDEX_COLUMNS = ("source_split", "source_image_id", "image_id", SOURCE_NAME, "file_name")
# YOLO, VOC and LabelMe are read before images have ids, so these may name only a label file.
_OF_A_LABEL_FILE = (Code.UNREADABLE_ANNOTATION, Code.DOUBTFUL_BOX)
T = TypeVar("T")


class Candidate(NamedTuple):
    """A row that was scanned, and may be shown."""

    split: str
    # Its position among all the rows of the source or the dataset.
    position: int
    key: ImageKey
    labels: frozenset[int]
    label_file: str | None


class Shown(NamedTuple):
    """A row that was chosen."""

    split: str
    row: Record
    # If it has changed since an earlier version: how, in words, and the row as it was.
    details: Sequence[str] = ()
    earlier: Record | None = None


class Contents:
    """All that a page shows. A subclass scans some rows, and then calls `_choose`."""

    location: str
    rows: Mapping[str, int]
    curation: Sequence[Curation] = ()
    # Whether problems were looked for in all the rows, and whether identical images were.
    is_all_checked = are_all_compared = True
    # Whether `--where split=` means the splits that the page shows.
    has_own_splits = True

    def __init__(
        self, origins: Mapping[str | None, Origin], legend: Legend, problems: Iterable[Problem]
    ) -> None:
        self.legend, self.problems = legend, list(problems)
        self._origins = origins
        self._source_splits = Indexing.of(legend.names, origins).source_splits
        self.has_segments = False
        self.candidates: list[Candidate] = []
        self.census, self.scanned = Census(), Counter[str]()
        # For each problem of an image that two splits have, the other one's image.
        self.twins: dict[Problem, ImageKey] = {}
        # The file names of the scanned images, and of others that problems name.
        self.file_names: dict[ImageKey, str] = {}
        # Each split's count of objects by class index, and by class index and size.
        self.classes: dict[str, Counter[int]] = defaultdict(Counter)
        self.sizes: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)

    def shown(self) -> Iterator[Shown]:
        """Yield each chosen row. Only a few are held at a time."""
        raise NotImplementedError

    def key_of(self, split: str, row: Record) -> ImageKey:
        """Return a row's image as problems name it, which is as its own source does."""
        source = None if None in self._source_splits else row[SOURCE_NAME]
        extra = RowExtra.parse(row["extra"])
        own_id = (extra.ids or {}).get("image", row["image_id"])
        return extra.split_in_source(split, self._source_splits[source]), id_text(own_id), source

    def has_own_ids(self, key: ImageKey) -> bool:
        """Tell whether the ids of an image's objects are its source's. Label files have none."""
        return self._origins[key[2]].format not in READERS

    def class_of(self, problem: Problem) -> int | None:
        """Return the class that stands in for an undeclared one, or that a split lacks."""
        is_unknown, names = problem.code == Code.UNKNOWN_CATEGORY, self.legend.names
        name = placeholder(problem.id or None) if is_unknown else problem.id
        is_of_a_class = is_unknown or problem.code == Code.CLASS_MISSING_FROM_SPLIT
        return names.index(name) if is_of_a_class and name in names else None

    def images_of(self, problem: Problem) -> list[ImageKey]:
        """Return the images that a problem names by their ids."""
        return list(filter(None, (self.twins.get(problem), image_of(problem))))

    def _find_leaks(self, index: pa.Table, origin: Origin) -> None:
        """Report the identical images in two splits of a row index, as `check` does."""
        self.problems = [problem for problem in self.problems if not is_leak(problem)]
        files = {file.split: file.path for file in reversed(origin.files)}
        for copy, first in copies_across_splits(index):
            message = f"{shown(copy['path'])}{IDENTICAL}{shown(first['path'])} of {first['split']}"
            problem = indexed_problem(Code.IMAGE_IN_TWO_SPLITS, copy, message, files)
            self.problems.append(problem)
            self.twins[problem] = _key_in_index(first)
            self.file_names |= {_key_in_index(row): row["file_name"] for row in (copy, first)}

    def _undeclared_classes(self) -> list[int]:
        labels = (self.class_of(p) for p in self.problems if p.code == Code.UNKNOWN_CATEGORY)
        return [label for label in dict.fromkeys(labels) if label is not None]

    def _locate(self, images: Iterable[tuple[ImageKey, str]], limit: int) -> list[int]:
        """Return the positions of some images that problems name, given every key and file name.

        A label file's image is guessed by its stem, since only the row says whether it is the one.
        """
        subjects: dict[Problem, Sequence[object]] = {
            p: [_stem(p.file)] if _names_a_label_file(p) else self.images_of(p)
            for p in self.problems
        }
        positions: dict[object, list[int]] = {own: [] for own in chain(*subjects.values())}
        if not positions:
            return []
        for position, (key, name) in enumerate(images):
            for subject in filter(positions.__contains__, (key, _stem(name))):
                positions[subject].append(position)
                self.file_names[key] = name
        named = _by_image(self.problems, lambda p: chain(*map(positions.__getitem__, subjects[p])))
        return list(named)[: _half(limit)]

    def _scan(self, split: str, table: pa.Table, positions: Iterable[int]) -> None:
        """Count some rows' objects and make the rows candidates. None of their images is kept."""
        self.has_segments = "segments" in table.column_names
        categories, boxes = counted_objects(table)
        with np.errstate(all="ignore"):
            sides = np.nan_to_num(np.sqrt(boxes[:, 2].clip(0) * boxes[:, 3].clip(0)))
        sizes = np.searchsorted(SIZE_EDGES, sides, side="right")
        self.classes[split].update(categories.tolist())
        self.sizes[split].update(zip(categories.tolist(), sizes.tolist(), strict=True))
        self.scanned[split] += len(table)
        flat = table.flatten()
        wanted = (*_SCANNED_COLUMNS, "objects.category", "segments.category")
        rows = flat.select([name for name in wanted if name in flat.column_names]).to_pylist()
        for row, position in zip(rows, positions, strict=True):
            key = self.key_of(split, row)
            labels = frozenset(row["objects.category"] + row.get("segments.category", []))
            self.file_names.setdefault(key, row["file_name"])
            self.candidates.append(Candidate(split, position, key, labels, _label_file(row)))

    def _problems_by_image(self) -> dict[ImageKey, list[Problem]]:
        """Return each scanned image's problems, in the order in which they deserve a picture."""
        undeclared = set(self._undeclared_classes())
        file_splits = {(n, f.path): f.split for n, own in self._origins.items() for f in own.files}
        # The images of each source that have a key, a label file or an undeclared class.
        holders: dict[object, list[ImageKey]] = defaultdict(list)
        for _, _, key, labels, label_file in self.candidates:
            holders[key] = [key]
            for thing in (label_file, *(labels & undeclared)):
                holders[key[2], thing].append(key)

        def images_of(problem: Problem) -> list[ImageKey]:
            if _names_a_label_file(problem):
                return holders[problem.source, problem.file]
            if (
                problem.code == Code.UNKNOWN_CATEGORY
                and (label := self.class_of(problem)) is not None
            ):
                split = file_splits.get((problem.source, problem.file))
                return [key for key in holders[problem.source, label] if split in (None, key[0])]
            return [key for key in self.images_of(problem) if holders[key]]

        return _by_image(self.problems, images_of)

    def _kind_of(self, candidate: Candidate) -> Hashable:
        """Return the group in which a row waits its turn to be chosen."""
        return candidate.split

    def _choose(self, limit: int) -> None:
        """Choose up to half for their problems, some for a source or class, and spread the rest."""
        self.doubtful = self._problems_by_image()
        by_key = {candidate.key: candidate for candidate in self.candidates}
        chosen = {by_key[key] for key in islice(self.doubtful, _half(limit))}
        kinds = defaultdict(list)
        for candidate in self.candidates:
            kinds[self._kind_of(candidate)].append(candidate)
        fair = list(_in_turns(map(_spread, kinds.values())))

        def cover(traits: Callable[[Candidate], Set[object]], most: int) -> None:
            seen = set[object]().union(*map(traits, chosen))
            for candidate in fair:
                if len(chosen) < most and not traits(candidate) <= seen:
                    chosen.add(candidate)
                    seen.update(traits(candidate))

        cover(lambda candidate: {candidate.key[2]}, limit)
        cover(lambda candidate: candidate.labels, limit * 3 // 4)
        cover(lambda candidate: {candidate}, limit)
        self.chosen = [candidate for candidate in self.candidates if candidate in chosen]


class SourceContents(Contents):
    """A sample of a source's rows, or all of them if `whole`."""

    def __init__(
        self, prepared: Prepared, limit: int, whole: bool, questions: list[Problem]
    ) -> None:
        """`questions` has those about the source, and gains those about each row that is read."""
        source = prepared.source
        super().__init__(
            source.origins, Legend.of(prepared.class_names, source.tables), prepared.problems
        )
        self._prepared = prepared
        self.location, self.curation = source.location, source.options.curation
        self.has_own_splits = all(
            source.images.splits[row] == split
            for split, own in prepared.splits.items()
            for row in own.tolist()
        )
        named = self._locate(zip(source.images.keys(), source.images.names, strict=True), limit)
        picked = prepared.splits if whole else self._sample(named, limit)
        indexes = [SCHEMA.empty_table()]
        with progress("Reading", len(source.rows)) as advance:
            for split, every in prepared.splits.items():
                positions = picked[split]
                indexer = RowIndexer(split, "", prepared.indexing())
                rows = prepared.rows(split, positions)
                for usable, batch in rows.read(self.problems.append, advance) if len(rows) else ():
                    self._scan(split, pa.table(batch), positions[usable].tolist())
                    self.census.add(split, pa.table(batch), positions[usable].tolist())
                    indexer.add(batch)
                indexes.append(indexer.table())
                self._count(split, np.setdiff1d(every, positions), advance)
        if not self.candidates:
            raise no_rows_error(source.location, self.problems)
        self.problems += questions
        self._find_leaks(pa.concat_tables(indexes), source.origin)
        unread = Counter({s: len(own) - len(picked[s]) for s, own in prepared.splits.items()})
        self.rows = {s: n for s in prepared.splits if (n := self.scanned[s] + unread[s])}
        self.is_all_checked = not unread.total()
        self._choose(limit)

    def _sample(self, doubtful: list[int], limit: int) -> dict[str, Indices]:
        """Pick the doubtful rows, those that may be leaks, and others, within the budget."""
        images, splits = self._prepared.source.images, self._prepared.splits
        others = list(_in_turns(_spread(own.tolist()) for own in splits.values()))
        # Only files of one size can be identical.
        sizes = np.concatenate([np.unique(images.sizes[own]) for own in splits.values()])
        shared, times = np.unique(sizes, return_counts=True)
        alike = np.flatnonzero(np.isin(images.sizes, shared[times > 1]))
        alike = alike[np.argsort(images.sizes[alike], kind="stable")]
        order = list(dict.fromkeys([*doubtful, *others[:limit], *alike.tolist(), *others]))
        costs = np.cumsum((images.image_bytes + _JSON_COST * images.annotation_bytes)[order])
        picked = order[: max(limit, int(np.searchsorted(costs, _SCAN_BYTES)))]
        self.are_all_compared = bool(np.isin(alike, picked).all())
        return {split: own[np.isin(own, picked)] for split, own in splits.items()}

    def _count(self, split: str, positions: Indices, advance: Advance) -> None:
        """Count the classes and cells of rows whose pictures are not read."""
        source, editor = self._prepared.source, self._prepared.editor
        (curator,), rows = editor.curators, source.rows.take(positions)
        needs_sizes = bool(curator.curation.min_box and source.has_relative_boxes)
        for own, batch in rows.read(ignore_problem, needs_sizes) if len(rows) else ():
            edited = curator.edit(batch, subsets_of(rows.images, own), editor.class_names)
            self.classes[split].update(counted_objects(edited)[0].tolist())
            self.census.add(split, pa.table(edited), positions[own].tolist())
            advance(len(own))

    def shown(self) -> Iterator[Shown]:
        for split, chosen in groupby(self.chosen, lambda candidate: candidate.split):
            rows = self._prepared.rows(split, indices(own.position for own in chosen))
            for batch in rows.batches(ignore_problem):  # They were reported when they were scanned.
                yield from (Shown(split, row) for row in rows_of(batch))


class BuiltContents(Contents):
    """What any page of a built dataset has, before a shard is opened."""

    def __init__(self, dataset: Dataset) -> None:
        manifest, problems = dataset.manifest, (problem for problem, _ in dataset.problems())
        super().__init__(
            manifest.origins, Legend.of(manifest.class_names, dataset.tables()), problems
        )
        self.location, self.rows = dataset.store.url, manifest.rows()
        members = (f"{name}.{member}" for name in OBJECT_LISTS for member in ("category", "bbox"))
        columns = (*_SCANNED_COLUMNS, *members)
        self._columns = [name for name in columns if name.partition(".")[0] in manifest.features]
        # Only a stored index is used, since making one would read every image.
        self.are_all_compared = dataset.stored_index is not None
        if self.are_all_compared:
            self._find_leaks(dataset.row_index, manifest.origin)


class _RowGroup(NamedTuple):
    shard: int
    number: int
    split: str
    positions: range


class DatasetContents(BuiltContents):
    """A few of a dataset's row groups, and a count of all its rows."""

    def __init__(self, dataset: Dataset, limit: int) -> None:
        super().__init__(dataset)
        self._shards = [shard for shards in dataset.splits().values() for shard in shards]
        self._starts = list(accumulate((shard.rows for shard in self._shards), initial=0))
        self._reader = cache(lambda number: dataset.reader(self._shards[number]))
        self._count(census_columns(dataset.schema()))
        named, firsts, examples = [], [], self.census.examples
        if (index := dataset.stored_index) is not None:
            named, firsts = self._locate(_indexed(index), limit), _first_of_each_source(index)
        undeclared = [examples[label] for label in self._undeclared_classes() if label in examples]
        picked = self._pick(map(self._holding, _in_turns([named, undeclared, firsts])), limit)
        with progress("Reading", len(picked), "row group") as advance:
            for group in picked:
                self._scan(group.split, self._read(group, self._columns), group.positions)
                advance(1)
        self.classes.clear()  # The manifest has the counts of all the rows.
        for shard in self._shards:
            self.classes[shard.split].update(shard.classes)
        self._choose(limit)

    def _count(self, columns: Sequence[str]) -> None:
        with progress("Counting", self._starts[-1]) as advance:
            for number, shard in enumerate(self._shards):
                start = self._starts[number]
                for batch in self._reader(number).batches(columns) if shard.rows else ():
                    self.census.add(shard.split, pa.table(batch), range(start, start + len(batch)))
                    start += len(batch)
                advance(shard.rows)

    def shown(self) -> Iterator[Shown]:
        for group, chosen in groupby(self.chosen, lambda own: self._holding(own.position)):
            table = self._read(group).take([group.positions.index(own.position) for own in chosen])
            for batch in table.to_batches():
                yield from (Shown(group.split, row) for row in rows_of(batch))

    def _read(self, group: _RowGroup, columns: Sequence[str] | None = None) -> pa.Table:
        return self._reader(group.shard).group(group.number, columns)

    def _groups(self, shard: int) -> Iterator[_RowGroup]:
        """Yield a shard's row groups, from all over it."""
        bounds = accumulate(self._reader(shard).group_sizes, initial=self._starts[shard])
        for number, span in _spread(list(enumerate(pairwise(bounds)))):
            yield _RowGroup(shard, number, self._shards[shard].split, range(*span))

    def _pick(self, wanted: Iterable[_RowGroup], limit: int) -> list[_RowGroup]:
        """Pick some of the wanted groups, and others from all over each split."""
        budget, picked = math.ceil(limit / _PICTURES_PER_GROUP), set()
        for group in wanted:
            picked.add(group)
            if len(picked) == 2 * budget:
                break
        splits = groupby(range(len(self._shards)), lambda number: self._shards[number].split)
        spread = [_in_turns(map(self._groups, _spread(list(shards)))) for _, shards in splits]
        turns = max(min(len(spread), limit), budget // 2)
        for turn, group in enumerate(_in_turns(spread)):
            rows = sum(len(own.positions) for own in picked)
            if len(picked) >= budget and rows >= limit and turn >= turns:
                break
            picked.add(group)
        return sorted(picked)

    def _holding(self, position: int) -> _RowGroup:
        """Return the group of the row at a position in the row index."""
        if position < self._starts[-1]:
            for group in self._groups(bisect_right(self._starts, position) - 1):
                if position in group.positions:
                    return group
        raise DatasetError(f"The row index of {self.location} is damaged. Build again.")


def _key_in_index(row: Record) -> ImageKey:
    return row["source_split"], row["source_image_id"] or row["image_id"], row[SOURCE_NAME]


def _indexed(index: pa.Table) -> Iterator[tuple[ImageKey, str]]:
    for batch in index.select(_INDEX_COLUMNS).to_batches(1 << 14):
        yield from ((_key_in_index(row), row["file_name"]) for row in batch.to_pylist())


def _first_of_each_source(index: pa.Table) -> list[int]:
    """Return each source's first row, the smallest source first: the others may be met anyway."""
    names = index[SOURCE_NAME].combine_chunks().fill_null("").dictionary_encode()
    _, firsts, counts = np.unique(names.indices.to_numpy(), return_index=True, return_counts=True)
    return firsts[np.argsort(counts, kind="stable")].tolist() if len(firsts) > 1 else []


def undecodable(key: ImageKey, path: str, why: str) -> Problem:
    split, image_id, source = key
    message = f"{shown(path)} does not decode: {why}"
    return Problem(Code.UNDECODABLE_IMAGE, path, image_id, message, split, image_id, source)


def _half(limit: int) -> int:
    """Return how many pictures may be chosen for their problems. A leak needs two."""
    return min(limit, 2 * math.ceil(limit / 4))


def _by_image(
    problems: Iterable[Problem], images_of: Callable[[Problem], Iterable[T]]
) -> dict[T, list[Problem]]:
    """Group problems by image. Codes take turns, the rarest first, as do a problem's images.

    The two images of a leak share a turn, since neither shows it alone.
    """
    by_code = defaultdict(list)
    for problem in problems:
        images = list(images_of(problem))
        turns = [images] if is_leak(problem) else [[image] for image in images]
        by_code[problem.code].append([(turn, problem) for turn in turns])
    groups = sorted((list(_in_turns(own)) for own in by_code.values()), key=len)
    found: dict[T, list[Problem]] = {}
    for images, problem in _in_turns(groups):
        for image in images:
            found.setdefault(image, []).append(problem)
    return found


def _names_a_label_file(problem: Problem) -> bool:
    return problem.image_id is None and problem.code in _OF_A_LABEL_FILE


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _label_file(row: Record) -> str | None:
    patches = (RowExtra.parse(row["extra"]).image or {}).values()
    files = (patch.get("set", {}).get(LABEL_FILE) for patch in patches)
    return next((file.get("path") for file in files if type(file) is dict), None)


def _spread(items: Sequence[T]) -> Iterator[T]:
    """Yield all the items, in an order whose every beginning covers the whole evenly."""
    bits = (len(items) - 1).bit_length()
    places = (int(f"{number:0{bits}b}"[::-1], 2) for number in range(1 << bits))
    return (items[place] for place in places if place < len(items))


def _in_turns(iterables: Iterable[Iterable[T]]) -> Iterator[T]:
    """Yield the first of each, then the second of each, and so on. None is read before its turn."""
    waiting = deque(map(iter, iterables))
    while waiting:
        iterator = waiting.popleft()
        for item in islice(iterator, 1):
            yield item
            waiting.append(iterator)
