"""How a dataset differs from a source, for `verify --against`.

`Comparison` works for any `Source`: it pairs the rows, reads the source's again, and compares their
values. Where the source's own records are at hand, `RecordComparison` holds each row against those
instead, so that a fault on the way from a record to its columns cannot hide.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import chain, compress, islice, pairwise, zip_longest
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cocoshard.base.packed import Indices
from cocoshard.base.problems import LEAVES_IMAGE_OUT, Code, Problem, ignore_problem
from cocoshard.base.process import gc_paused
from cocoshard.base.progress import progress
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import Record, id_text, loads, same, without
from cocoshard.checks.count import SourceCount, count_columns, total
from cocoshard.dataset.manifest import checksum
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.sources import SourceView
from cocoshard.exporting.sharing import (
    FileBytes,
    Hashes,
    hashed,
    is_heavy,
    portable,
    shared_out,
    slices,
)
from cocoshard.rows.arrays import OBJECT_LISTS, indices, rows_of, to_values
from cocoshard.rows.columns import LABEL_FILE, PLACES, Kind
from cocoshard.rows.fast_paths import Spelling
from cocoshard.rows.image_header import is_cut_off, open_any_size, read_header
from cocoshard.rows.records import RowExtra, parse_record, without_label_file
from cocoshard.rows.restore import Restored, Restorer, source_image
from cocoshard.rules.lasting import Rules
from cocoshard.rules.prepare import Prepared, SplitRows
from cocoshard.rules.withdrawing import without_names
from cocoshard.sources.files.listing import Listing
from cocoshard.sources.files.tree import are_local
from cocoshard.sources.labels import KEPT, has_cut_files
from cocoshard.sources.rows import AnnotatedRows, FileRows
from cocoshard.sources.source import Images

# An image's split in the source, and its id as text.
_Key = tuple[str, str]
# Comparing a batch has two steps. Any process can run the task, and then this one makes the
# differences of its result.
_Task = Callable[[], Any]
_Finish = Callable[[Any], Iterable[str]]

_LEFT_OUT = LEAVES_IMAGE_OUT | {Code.ORPHAN_ANNOTATION.value, Code.UNREADABLE_ANNOTATION.value}
# The source's images that have no row are looked into so many at a time.
_ABSENT_AT_A_TIME = 1 << 14
# Shrinking so many images takes longer than starting a helper.
_MANY_TO_SHRINK = 200
# So many records tell how a file is spelled.
_SPELLING_SAMPLE = 8


class _Pairs(NamedTuple):
    """The rows of a batch that the source has too, and their positions among the source's."""

    split: str
    batch: pa.RecordBatch
    keys: list[_Key]
    extras: list[RowExtra]
    positions: Indices


class Comparison:
    """Compares a dataset of one source, or one source's share of a dataset, with that source."""

    def __init__(self, dataset: Dataset, prepared: Prepared, strict: bool) -> None:
        """With `strict`, what the build reported as left out is a difference too."""
        self._dataset, self._prepared, self._source = dataset, prepared, prepared.source
        self._shards = [shard for shards in dataset.splits().values() for shard in shards]
        self._restorer = dataset.restorer()
        self._reported = [] if strict else [p for p, _ in dataset.problems() if p.code in _LEFT_OUT]
        # What the dataset lacks for a reason that still holds.
        self._excuses: list[Problem] = []
        if not self._shards:  # A source that has lost all of its rows took its problems with it.
            self._reported = [p for p in self._source.problems if p.code in _LEFT_OUT]
        hashes = _hashes(_keys(self._source.images))
        self._order = np.argsort(hashes, kind="stable")
        self._sorted_hashes = hashes[self._order]
        self._is_paired = np.zeros(len(hashes), bool)
        self._captions = 0

    def differences(self) -> Iterator[str]:
        yield from self._table_differences()
        yield from self._unexcused_problems()
        with (
            progress("Comparing", sum(shard.rows for shard in self._shards)) as advance,
            closing(shared_out(compare_rows, self._tasks(), self._is_worth_helpers())) as results,
        ):
            for result, (finish, unpaired, size) in results:
                for key in unpaired:
                    yield f"{_image(key)} is in the dataset, but not in the source"
                yield from finish(result)
                advance(size)
        yield from self._absent_images()

    def totals(self, listing: Listing) -> dict[str, dict[str, int]]:
        """Count what `differences` has met, for a source that has no records to be counted apart.

        The numbers are those of its export: an image counts once for each file that lists it.
        """
        source, excused = self._source, {(p.split, p.id) for p in self._excuses}
        is_excused = np.fromiter((key in excused for key in _keys(source.images)), bool)

        def summed(numbers: Indices, more: int = 0) -> dict[str, int]:
            present, absent = numbers[self._is_paired], numbers[is_excused & ~self._is_paired]
            return total(int(numbers.sum()) + more, int(present.sum()) + more, int(absent.sum()))

        listings = Counter(file.split for file in source.origin.files)
        files, numbers = source.images.paths.distinct()
        used = len(np.unique(numbers[self._is_paired]))
        return {
            "images": summed(indices(listings[split] for split in source.images.source_splits)),
            "annotations": summed(source.rows.object_counts(with_segments=True), self._captions),
            "table_columns": count_columns(self._dataset, listing, source.table_splits)[0],
            "image_files": total(len(files), used, len(files) - used),
        }

    def _table_differences(self) -> Iterator[str]:
        tables = {as_unicode(path): table for path, table in self._source.tables.items()}
        stored = self._dataset.tables()
        if has_cut_files(tables) or has_cut_files(stored):  # The rows show what those files say.
            tables, stored = (
                {p: without(t, [KEPT]) for p, t in o.items()} for o in (tables, stored)
            )
        yield from _value_differences(tables, stored, "")
        ours = self._dataset.manifest.origin.table_columns
        theirs = self._source.origin.table_columns
        if ours and not theirs:
            yield (
                "the dataset has a table's columns, and the source no table; "
                "name it with --metadata"
            )
            return
        for name in {**ours, **theirs}:
            if name not in ours or name not in theirs:
                side = "dataset" if name in ours else "source"
                yield f"the column {shown(name)} is only in the {side}"

    def _unexcused_problems(self) -> Iterator[str]:
        """Yield what the source cannot give, unless the build reported the same."""

        def subject(problem: Problem) -> tuple[str, str | None, str]:
            place = "image" if problem.code in LEAVES_IMAGE_OUT else problem.file
            return place, problem.split, problem.id

        reported = Counter(map(subject, self._reported))
        for problem in self._source.problems:
            if problem.code in _LEFT_OUT and reported[subject(problem)] > 0:
                reported[subject(problem)] -= 1
                self._excuses.append(problem)
            elif problem.code in _LEFT_OUT and problem not in self._lasting_problems:
                self._excuses.append(problem)
            elif problem.code in _LEFT_OUT or problem.code == Code.UNREADABLE_PATH:
                yield f"{problem}, which the dataset does not account for"

    @cached_property
    def _lasting_problems(self) -> set[Problem]:
        """The source's problems, but for those that name a picture which a rule keeps out."""
        dataset, source = self._dataset, self._source
        rules = Rules.of(dataset.whole if isinstance(dataset, SourceView) else dataset)
        rows = np.flatnonzero(np.isin(source.images.sizes, list(rules.sizes)))
        removed = set(rules.removed())
        gone = compress(rows.tolist(), map(removed.__contains__, source.rows.image_hashes(rows)))
        return set(without_names(source, indices(gone)).problems)

    def _tasks(self) -> Iterator[tuple[_Task, tuple[_Finish, list[_Key], int]]]:
        for shard in self._shards:
            for batch in slices(self._dataset.batches(shard)):
                pairs, unpaired = self._pair(batch, shard.split)
                task, finish = self._work(pairs)
                yield task, (finish, unpaired, len(batch))

    def _pair(self, batch: pa.RecordBatch, split: str) -> tuple[_Pairs, list[_Key]]:
        """Find a batch's rows among the source's, and list those that are not there."""
        usual = self._restorer.default_source_split(split)
        extras = list(map(RowExtra.parse, to_values(batch["extra"])))
        ids = map(id_text, to_values(batch["image_id"]))
        keys = [(extra.source_split or usual, own) for extra, own in zip(extras, ids, strict=True)]
        hashes = _hashes(keys)
        places = np.searchsorted(self._sorted_hashes, hashes).clip(max=len(self._order) - 1)
        positions = self._order[places]
        is_found = (self._sorted_hashes[places] == hashes) & ~self._is_paired[positions]
        # Of two rows with one key, the second is not the source's.
        is_found &= np.isin(np.arange(len(keys)), np.unique(hashes, return_index=True)[1])
        self._is_paired[positions[is_found]] = True
        pairs = _Pairs(
            split,
            batch if is_found.all() else batch.filter(pa.array(is_found)),
            list(compress(keys, is_found)),
            list(compress(extras, is_found)),
            positions[is_found],
        )
        return pairs, list(compress(keys, ~is_found))

    def _is_worth_helpers(self) -> bool:
        source = self._source
        shrinks = any(step.max_side for step in source.options.curation)
        is_long = is_heavy(self._shards) or (shrinks and len(source.rows) >= _MANY_TO_SHRINK)
        # A helper reads the source's images, and is sent no credential.
        return is_long and are_local(source.inputs) and source.rows.is_local()

    def _work(self, pairs: _Pairs) -> tuple[_Task, _Finish]:
        if "captions" in pairs.batch.schema.names:
            self._captions += len(pairs.batch["captions"].flatten())
        order = pairs.positions.argsort()
        task = partial(
            _compare_values,
            self._prepared.rows(pairs.split, pairs.positions[order]).portable(same_machine=True),
            pairs.batch.take(order),
            self._dataset.manifest.class_names,
            [pairs.keys[n] for n in order.tolist()],
        )
        return task, list

    def _absent_images(self) -> Iterator[str]:
        """Yield the source's images that have no row, unless they have an excuse."""
        later = _later_images(self._dataset)
        reasons = {(p.split, p.id): p for p in self._reported if p.code in LEAVES_IMAGE_OUT}
        absent = np.flatnonzero(~self._is_paired)
        for start in range(0, len(absent), _ABSENT_AT_A_TIME):
            rows = self._source.rows.take(absent[start : start + _ABSENT_AT_A_TIME])
            hashes = rows.image_hashes(np.arange(len(rows))) if later else iter(())
            for place, key in enumerate(_keys(rows.images)):
                missing = f"{_image(key)} is in the source, but not in the dataset"
                if later and next(hashes) in later:
                    why = "a later source has it"
                    self._excuses.append(Problem(Code.UNLISTED_IMAGE, "", key[1], why, key[0]))
                elif key not in reasons:
                    yield missing
                elif not list(rows.take(indices([place])).read(ignore_problem)):
                    self._excuses.append(reasons[key])
                elif self._source.options.curation:
                    yield missing
                else:
                    code = reasons[key].code
                    yield f"{missing}; it was left out as {code}, which no longer holds"


@gc_paused()
def compare_rows(task: _Task) -> Any:
    return task()


def _keys(images: Images) -> Iterator[_Key]:
    return zip(images.source_splits, map(id_text, images.ids), strict=True)


def _hashes(keys: Iterable[_Key]) -> Hashes:
    return hashed(map("\0".join, keys))


def _image(key: _Key) -> str:
    return f"image {key[1]} of {key[0]}"


def _later_images(dataset: Dataset) -> set[bytes]:
    """Give the hashes of the images that a rule keeps out, or that other sources decide on."""
    if not isinstance(dataset, SourceView):
        return set(Rules.of(dataset).removed())
    whole, index = dataset.whole, dataset.whole.row_index
    is_shared = pc.or_(pc.is_valid(index["covered"]), pc.is_valid(index["borrowed"]))
    rows = index.filter(is_shared)
    hashes = [*rows["image_hash"].to_pylist(), *rows["stored_hash"].drop_null().to_pylist()]
    (own,) = (source for source in whole.manifest.sources if source.name == dataset.name)
    return {*hashes, *map(bytes.fromhex, own.overruled), *Rules.of(whole).removed()}


def _compare_values(
    rows: SplitRows, batch: pa.RecordBatch, class_names: Sequence[str], keys: list[_Key]
) -> list[str]:
    """Read some of a source's rows, and compare them with the same rows of the dataset."""
    if not keys:
        return []
    found, unread = [], dict(enumerate(rows_of(batch)))
    for places, read in rows.read(ignore_problem):
        for place, row in zip(places.tolist(), rows_of(read), strict=True):
            theirs = _comparable(row, rows.editor.class_names)
            stored = unread.pop(place)
            if rows.editor.edited:  # Earlier releases kept it.
                stored["extra"] = without_label_file(stored["extra"])
            ours = _comparable(stored, class_names)
            found += [f"{_image(keys[place])}: {d}" for d in _value_differences(theirs, ours, "")]
    return found + [
        f"{_image(keys[n])} is in the dataset, and no image in the source" for n in unread
    ]


def _comparable(row: Record, class_names: Sequence[str]) -> Record:
    """Give a row without what may rightly differ, such as its split and its class indices."""
    extra = RowExtra.parse(row["extra"])
    extra.source_split = None
    # Another version of Pillow may encode other bytes, so a shrunk image stands for its original.
    data = source_image(row["image"]["bytes"], extra.exif)
    content = extra.original[1] if extra.original else xxhash.xxh3_128_hexdigest(data)
    row = row | {"image": {"path": row["image"]["path"], "hash": content}, "extra": extra.encode()}
    if row.get("panoptic_mask"):
        mask = open_any_size(row["panoptic_mask"]["bytes"])
        with suppress(Exception):  # One that is damaged is compared as it is.
            row["panoptic_mask"] = row["panoptic_mask"] | {"bytes": checksum(mask.tobytes())}
    for name in filter(row.__contains__, OBJECT_LISTS):
        row[name] = row[name] | {"category": [class_names[n] for n in row[name]["category"]]}
    return row


class RecordComparison(Comparison):
    """Compares what an export would give with the source's own records and files.

    It also shows the rows to `count`, which looks at the source by a route of its own.
    """

    def __init__(
        self, dataset: Dataset, prepared: Prepared, strict: bool, count: SourceCount
    ) -> None:
        super().__init__(dataset, prepared, strict)
        assert isinstance(prepared.source.rows, AnnotatedRows)
        self._rows, self._count = prepared.source.rows, count
        # The dataset's annotation files that the source lacks are reported once, with the tables.
        self._lost_files = {file.path for file in dataset.manifest.origin.files}
        self._lost_files -= {file.path for file in prepared.source.origin.files}
        # An export does not use the class index, so it is held against the source's categories.
        self._labels: dict[str, set[tuple[int, Any]]] = defaultdict(set)
        labels = {name: index for index, name in enumerate(dataset.manifest.class_names)}
        for part in self._rows.files:
            for category_id, name in part.file.class_names.items():
                if name in labels:
                    self._labels[part.file.split].add((labels[name], category_id))

    def differences(self) -> Iterator[str]:
        is_equal = True
        for difference in super().differences():
            is_equal = False
            yield difference
        # The count is taken either way, but would only repeat what has been found.
        miscounts = self._count.differences(self._excuses, self._source.table_splits)
        if is_equal:
            yield from miscounts

    def _is_worth_helpers(self) -> bool:
        return is_heavy(self._shards)

    def _work(self, pairs: _Pairs) -> tuple[_Task, _Finish]:
        rows = self._rows.take(pairs.positions)
        files = rows.portable(same_machine=True).files
        task = _RecordTask(
            self._restorer.narrowed(pairs.batch, pairs.split),
            pairs.split,
            portable(pairs.batch),
            [part for part in files if len(part.images) or len(part.annotations)],
            self._lost_files,
            rows.read_metadata(),
            {split: self._labels[split] for split, _ in pairs.keys},
            partial(self._count.tally, image_paths=list(rows.images.paths)),
        )
        return task.compare, partial(self._finish, pairs, rows)

    def _finish(self, pairs: _Pairs, rows: AnnotatedRows, result: Any) -> Iterator[str]:
        """Compare the images and masks too. Only this process may reach the source's store."""
        found, tally = result
        yield from found
        ours = FileBytes(pairs.batch)

        def image(row: int) -> bytes:
            return source_image(ours.of("image", row), pairs.extras[row].exif)

        contents, paths = rows.read_files(), list(rows.images.paths)
        for row, (key, mask) in enumerate(zip(pairs.keys, rows.masks, strict=True)):
            if next(contents) != image(row):
                yield f"{_image(key)}: the bytes of {paths[row]} differ"
            our_mask, their_mask = ours.of("panoptic_mask", row), next(contents) if mask else b""
            if our_mask != their_mask and (
                our_mask or (read_header(their_mask) and not is_cut_off(their_mask))
            ):
                yield f"{_image(key)}: its panoptic mask differs"
            if mask and our_mask:
                paths.append(mask.path)
        self._count.add(tally, paths, image)


class _RecordTask(NamedTuple):
    """The same rows as the dataset has them, in `batch`, and as the source does, in `files`."""

    restorer: Restorer
    split: str
    batch: pa.RecordBatch
    files: Sequence[FileRows]
    lost_files: set[str]
    metadata: dict[str, pa.Array]
    # By split, the pairs of a class index and a `category_id` that the source's files allow.
    labels: dict[str, set[tuple[int, Any]]]
    tally: Callable[[Sequence[Restored]], Any]

    def compare(self) -> tuple[list[str], Any]:
        texts = [part.annotations.read() for part in self.files]
        spelling = _spelling(self.files, texts)
        restored = list(self.restorer.restore_batch(self.batch, self.split, spelling))
        found = [*self._record_differences(texts, restored), *self._column_differences(restored)]
        return found, self.tally(restored)

    def _record_differences(
        self, annotation_texts: Sequence[list[bytes]], restored: Sequence[Restored]
    ) -> Iterator[str]:
        theirs = {
            as_unicode(part.file.path): (
                _by_row(part.images.read(), part.image_rows),
                _by_row(texts, part.annotation_rows),
            )
            for part, texts in zip(self.files, annotation_texts, strict=True)
        }
        # Only a file's own rows are looked at, or many files would cost their number squared.
        rows = defaultdict(set, {path: {*own[0], *own[1]} for path, own in theirs.items()})
        for row, ours in enumerate(restored):
            for path in chain(ours.images, ours.annotations):
                rows[path].add(row)
        for path in (path for path in rows if path not in self.lost_files):
            images, annotations = theirs.get(path, ({}, {}))
            for row in sorted(rows[path]):
                ours = restored[row]
                where = f"{path}: image {id_text(ours.row['image_id'])}"
                listed = [parse_record(text, path) for text in images.get(row, ())]
                for label_file in (own.get(LABEL_FILE) for own in listed):
                    if type(label_file) is dict:
                        label_file.pop(PLACES, None)  # No row keeps them.
                for pair in zip_longest(listed, ours.images.get(path, ())):
                    yield from _value_differences(*pair, where)
                texts, records = annotations.get(row, []), ours.annotations.get(path, [])
                if texts != records:
                    yield from _list_differences(texts, records, path, f"{where}: annotations")

    def _column_differences(self, restored: Sequence[Restored]) -> Iterator[str]:
        """Compare what no record holds: the table's cells, and the class indices."""
        batch = self.batch

        def about(ours: Restored) -> str:
            return _image((ours.source_split, id_text(ours.row["image_id"])))

        for name, column in self.metadata.items():
            if name in batch.schema.names and not column.equals(batch[name]):
                for theirs, ours in zip(to_values(column), restored, strict=True):
                    yield from _value_differences(theirs, ours.row[name], f"{about(ours)}: {name}")
        for name in (name for name in OBJECT_LISTS if name in batch.schema.names):
            lists = (
                to_values(pc.struct_field(batch[name], m)) for m in ("category", "category_id")
            )
            for ours, labels, ids in zip(restored, *lists, strict=True):
                pairs = set(zip(labels or (), ids or (), strict=True))
                for label, own in pairs - self.labels[ours.source_split]:
                    yield f"{about(ours)}: category_id {own} has the wrong class index {label}"


def _spelling(files: Sequence[FileRows], texts: Sequence[list[bytes]]) -> Spelling:
    """Guess how the source writes objects, since equal texts need no parsing.

    A wrong guess costs only time.
    """
    keys: dict[str, None] = {}
    kinds: Counter[tuple[str, type]] = Counter()
    for part, own in zip(files, texts, strict=True):
        if Kind.OBJECT in part.file.usual_for and not keys:
            objects = islice(compress(own, part.kinds == Kind.OBJECT), _SPELLING_SAMPLE)
            records = [parse_record(text, part.file.path) for text in objects]
            for record in sorted(records, key=len, reverse=True):
                keys.update(dict.fromkeys(record))
                kinds.update((k, type(n)) for k, v in record.items() for n in _whole_numbers(v))
    return Spelling(tuple(keys), frozenset(k for k in keys if kinds[k, int] > kinds[k, float]))


def _whole_numbers(value: Any) -> Iterator[Any]:
    if type(value) is list:
        for item in value[:64]:
            yield from _whole_numbers(item)
    elif type(value) is int or (type(value) is float and value.is_integer()):
        yield value


def _by_row(texts: list[bytes], owners: Indices) -> dict[int, list[bytes]]:
    rows, starts = np.unique(owners, return_index=True)
    spans = pairwise([*starts.tolist(), len(texts)])
    return {row: texts[start:end] for row, (start, end) in zip(rows.tolist(), spans, strict=True)}


def _list_differences(
    texts: list[bytes], records: list[Record | bytes], path: str, where: str
) -> Iterator[str]:
    """Compare the source's texts of an image's annotations with the dataset's records or texts."""
    if len(texts) != len(records):
        yield from _value_differences(texts, records, where)
        return
    for place, (text, record) in enumerate(zip(texts, records, strict=True)):
        if isinstance(record, bytes):
            if record == text or record == _without_spaces(text):
                continue
            record = loads(record)
        yield from _value_differences(parse_record(text, path), record, f"{where}[{place}]")


def _without_spaces(text: bytes) -> bytes:
    try:
        return msgspec.json.format(text, indent=-1)
    except (msgspec.DecodeError, RecursionError):  # It refuses NaN, for example.
        return text


def _value_differences(theirs: Any, ours: Any, where: str) -> Iterator[str]:
    """Say where a value of the source differs from the dataset's. `where` names the two."""
    if same(theirs, ours):
        return
    if type(theirs) is dict and type(ours) is dict:
        for key in {**theirs, **ours}:
            inner = f"{where}.{key}" if where else key
            if key in theirs and key in ours:
                yield from _value_differences(theirs[key], ours[key], inner)
            else:
                yield f"{inner} is only in the {'source' if key in theirs else 'dataset'}"
    elif type(theirs) is list and type(ours) is list and len(theirs) == len(ours):
        for position, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from _value_differences(*pair, f"{where}[{position}]")
    elif type(theirs) is list and type(ours) is list:
        yield f"{where}: the source has {len(theirs):,} items, the dataset {len(ours):,}"
    else:
        yield f"{where}: the source has {shown(theirs, 60)}, the dataset {shown(ours, 60)}"
