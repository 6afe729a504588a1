"""Placing by hash, for `add`: sources join the dataset's, and an image is known by its bytes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import NoRowsError, NothingLeftError, SourceError, UsageError
from cocoshard.base.options import SourceOptions, SplitOptions
from cocoshard.base.packed import Indices, Texts
from cocoshard.base.problems import (
    Code,
    Problem,
    Problems,
    Report,
    StoredProblem,
    ignore_problem,
    is_leak,
)
from cocoshard.base.text import counted, flag, listed, shown
from cocoshard.base.values import Record, digest, dumps, without
from cocoshard.dataset.features import features_of, schema_of
from cocoshard.dataset.manifest import (
    AddedSource,
    File,
    Origin,
    Shard,
    checksum,
    converted,
    encode_manifest,
)
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import HASH, SCHEMA, Indexing
from cocoshard.dataset.sources import in_folder, merged_origin, own_tables, traits_of
from cocoshard.dataset.upgrading import has_inline_claims
from cocoshard.rows.arrays import InexactError, indices
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.labels import (
    declared_categories,
    extend_labels,
    keypoint_conflicts,
    mention_look_alikes,
    name_of,
)
from cocoshard.rows.merged import merged_schema
from cocoshard.rules.editing import Curator
from cocoshard.rules.image_hashes import ImageHashes
from cocoshard.rules.lasting import Rules
from cocoshard.rules.prepare import divide, renamed_before
from cocoshard.rules.selecting import shrinking_notes
from cocoshard.rules.splits import has_column
from cocoshard.sources.coco.layout import NotCocoError
from cocoshard.sources.files.cache import is_known_as_same, remember_as_same
from cocoshard.sources.labels_only import names_known_images
from cocoshard.sources.lone_table import ListedTable
from cocoshard.sources.origin import require_usable_name
from cocoshard.sources.pictureless import Pictureless
from cocoshard.sources.source import ListedSource, Rows, Source, no_rows_error
from cocoshard.writing.before import Before
from cocoshard.writing.gate import Admitted, Gate
from cocoshard.writing.guards import require_apart, require_source_stays
from cocoshard.writing.ids import IdCounter
from cocoshard.writing.joining import NextImages, filled_columns, unmatched_rows, with_unlisted
from cocoshard.writing.matching import Matcher
from cocoshard.writing.merge_plan import MergePlanner
from cocoshard.writing.merging import Schemas
from cocoshard.writing.notes import (
    apart_from_covered,
    dead_class_notes,
    leak_notes,
    leak_problems,
    left_out_remarks,
    owned_rows,
)
from cocoshard.writing.output import Contents, Output
from cocoshard.writing.places import Arrival, Places
from cocoshard.writing.placing import Placing
from cocoshard.writing.shards import ShardPlan, ShardResult, Written

# Options that name files, which seldom serve two sources.
_OWN_FILES = ("annotations", "images", "metadata")


class Put(NamedTuple):
    """A source to add, and the keywords to remember with it, such as `on_overlap`."""

    listed: ListedSource
    options: dict[str, Any]

    def fingerprint(self, rules: Rules) -> str:
        """A new rule is applied to the rows that are there, but lifting one needs the source."""
        others = [self.options.get("on_overlap"), rules.made - len(rules.items)]
        files = self.listed.fingerprint()
        return digest([files, others]) if any(others) else files


class ByHash(Placing):
    def __init__(
        self, output: Output, given: Mapping[str, Put], dropped: Sequence[str] = ()
    ) -> None:
        """The `given` sources join the dataset, and those that are `dropped` leave it."""
        self._output, self._given, self._dropped = output, dict(given), dropped
        for put in given.values():
            require_apart(put.listed, output.home, [])
        self._before = before = Before.of(output.old)
        previous = output.transaction.previous
        # These four become the next commit's.
        self._sources = without(before.sources, dropped)
        self._tables = {
            p: t for p, t in before.tables.items() if p.partition("/")[0] not in dropped
        }
        self._class_names = tuple(previous.class_names if previous else ())
        self._text_columns = previous.text_columns if previous else ()
        self.problems, self._left_out = Problems(), Counter[str]()
        sizes = *output.rules.sizes, *output.own_exports.sizes()
        self._places = Places(before.index, before.lone_tables)
        self._hashes = ImageHashes(before.index, [*sizes, *output.lost["image_size"].to_pylist()])
        if previous and converted(previous.splitting, SplitOptions) != output.splitting:
            output.notes.append(
                "The split options are for new images. To divide the old ones, give them to "
                "`cocoshard curate`."
            )

    def _note(self, name: str, notes: Iterable[str]) -> None:
        self._output.notes += (f"{name}: {note}" for note in notes)

    def _report(self, name: str) -> Report:
        return lambda problem: self.problems.append(replace(problem, source=name))

    def place(self) -> bool:
        output = self._output
        changed = [name for name in self._given if self._has_changed(name)]
        joining = [name for name in changed if isinstance(self._given[name].listed, Pictureless)]
        exports = {name: self._read(name) for name in changed if name not in joining}
        self._arrivals = list(self._curated(exports))
        if not (self._arrivals or joining or self._dropped) and output.is_whole():
            return False
        if joining and not self._sources:
            self._read(joining[0])  # This says that it has nothing to join.
        if all(source.is_table for source in self._sources.values()):
            raise NothingLeftError("No image is left of any source, so nothing was written.")
        self._matcher = Matcher(self._places, output, self._hashes)
        self._matcher.match(self._arrivals, self._report, is_alone=len(changed) == 1)
        self._exports = list(self._arrivals)
        for name in joining:
            self._arrivals += self._joined(name)
        self.names = [arrival.name for arrival in self._arrivals]
        self._arrivals.sort(key=lambda arrival: changed.index(arrival.name))
        if excused := self._excused(self.problems, is_old=False):
            self.problems = Problems.of(p for p in self.problems if p not in excused)
        self._look_for_crowds()
        self._drop_last_classes()
        self.splits = {shard.split for shard in self._before.shards}.union(self._places.splits)
        return True

    @cached_property
    def _next_images(self) -> NextImages:
        # A table may name the new images by the ids that they are to get.
        old, exports = self._output.old, self._exports
        ids = IdCounter(old, exports).of_places(self._places, as_text=True)
        assert isinstance(ids, Texts)
        return NextImages(old, self._places, exports, ids)

    def _joined(self, name: str) -> Iterator[Arrival]:
        """A source without pictures, with each row at the place of the image that it names."""
        listed, earlier = self._given[name].listed, self._before.sources.get(name)
        assert isinstance(listed, Pictureless)
        only = name if earlier and earlier.brought_pictures else None
        columns = filled_columns(without(self._sources, [name]).values(), self._text_columns)
        images = self._next_images
        with self._refusing(name):
            whole, items, hashes = listed.join(
                images.known, earlier.origin if earlier else None, only, columns
            )
        keys = whole.images.file_keys.to_pylist()
        self._hashes.remember(whole.rows, pa.array(map(hashes.get, keys), HASH))

        def places_of(rows: Rows) -> Indices:
            return images.places[indices(map(items.__getitem__, rows.images.file_keys.to_pylist()))]

        is_table = isinstance(listed, ListedTable)
        if is_table:  # No other curation or rule is about cells.
            steps = [rule.curation for rule in self._output.rules.items if rule.curation.scrub]
            curators = tuple(Curator(step, whole.class_names, {}) for step in steps)
            arrivals = [self._arrive(name, whole, Admitted(whole, curators, 0, False))]
        else:
            arrivals = list(self._curated({name: whole}))
        for arrival in arrivals:
            places = places_of(arrival.prepared.source.rows)
            self._places.give(arrival, places, np.full(len(places), not is_table))
            dropped = self._places.images["image_hash"].take(places_of(arrival.dropped))
            arrival.dropped_hashes = dropped.combine_chunks()
            source = msgspec.structs.replace(self._sources[name], brought_pictures=bool(only))
            if earlier and images.keeps_unlisted(earlier, arrival.places):
                arrival.keeps_unlisted, source = True, with_unlisted(source, earlier)
            self._sources[name] = source
            yield arrival

    def _excused(self, problems: Iterable[Problem], is_old: bool) -> set[Problem]:
        """The unmatched rows of a shared table that are for another source's images."""
        is_shared = self._exports and len(self._sources) > 1
        if not (is_shared and (rows := unmatched_rows(problems, self._sources))):
            return set()
        return set(self._next_images.of_other_sources(rows, self._sources, is_old))

    def _look_for_crowds(self) -> None:
        """Find out whether each source that shares an image has a crowd anywhere."""
        for arrival in self._arrivals:
            name, rows = arrival.name, arrival.prepared.source.rows
            is_shared = self._places.had_others([name]) | (self._places.arrivals > 1)
            if is_shared[arrival.places].any():
                batches = (batch for _, batch in rows.read(ignore_problem, with_images=False))
                flags = (batch["objects"].field("iscrowd").flatten() for batch in batches)
                has_crowds = any(own.to_numpy().any() for own in flags)
                self._sources[name] = msgspec.structs.replace(
                    self._sources[name], has_crowds=has_crowds
                )

    def _drop_last_classes(self) -> None:
        """Drop the classes that only a source which leaves had, where that moves no index."""
        theirs, others = set[str](), set[str]()
        for path, table in self._before.tables.items():
            names = (name_of(*pair) for pair in declared_categories(table))
            (others if path in self._tables else theirs).update(names)
        if any(s.has_unlisted_rows and not s.is_table for s in self._sources.values()):
            return  # Such rows may have classes that their source no longer declares.
        while self._dropped and self._class_names and self._class_names[-1] in theirs - others:
            self._class_names = self._class_names[:-1]

    def _has_changed(self, name: str) -> bool:
        source, known, old = self._given[name].listed, self._sources.get(name), self._output.old
        require_usable_name(name, [*self._sources, *self._given])
        is_latest = old and source.history and source.history.generation == old.manifest.generation
        if is_latest and source.is_at(self._output.home):
            raise UsageError(
                f"{source.location} is the dataset itself. Leave it out of the sources; to curate "
                "it in place, use `cocoshard curate`."
            )
        if known and known.is_table != isinstance(source, ListedTable):
            kind = "a table" if known.is_table else "an export"
            raise UsageError(
                f"The dataset's source {name} is {kind}, which {source.location} cannot replace. "
                f"Give this one a name of its own: {flag('--name', f'{name}-2')}."
            )
        self._note(name, source.notes)
        if known and (split := self._given[name].options.get("to_split")) not in (
            None,
            (known.options or {}).get("to_split"),
        ):
            self._note(
                name,
                [f"--to-split moves no image; cocoshard move DATASET {flag('--to', split)} does."],
            )
            if known.options is not None:  # It is remembered for the images that come later.
                return True
        if isinstance(source, Pictureless):  # The images that it joins may have changed.
            return True
        fingerprint = self._given[name].fingerprint(self._output.rules)
        if known is None or known.fingerprint == fingerprint:
            return known is None
        return not is_known_as_same(self._state_of(name), fingerprint)

    def _state_of(self, name: str) -> str:
        """A key of one source in the last commit."""
        return digest([self._commit_key, name])

    @cached_property
    def _commit_key(self) -> str:
        assert self._output.transaction.previous is not None
        return checksum(encode_manifest(self._output.transaction.previous))

    def _read(self, name: str) -> Source:
        known, listed, before = self._sources.get(name), self._given[name].listed, self._before
        with self._refusing(name):
            try:
                return listed.read(known.origin if known else None)
            except (NoRowsError, NotCocoError) as error:
                ids = Texts.of_arrow(before.index["image_id"].combine_chunks())
                images = NextImages(
                    self._output.old, Places(before.index, before.lone_tables), (), ids
                )
                if not (before.sources and names_known_images(listed, images.known)):
                    raise
                raise type(error)(
                    f"{error}\nThe dataset has images of the names in {listed.location}. To give "
                    "them its annotations, add --labels-only."
                ) from None

    def _curated(self, sources: Mapping[str, Source]) -> Iterator[Arrival]:
        """Each source that its options leave an image of. One without must not stop the others."""
        # An option may name a class that only another source has, or that it renamed last time.
        known = [*self._class_names, *renamed_before(s.origin for s in self._sources.values())]
        known += (name for source in sources.values() for name in source.class_names)
        given = {name: put.listed for name, put in self._given.items()}
        gate = Gate(self._output, self._before, self._hashes, given, known)

        def admit(name: str, beside: Sequence[pa.Array]) -> Admitted:
            with self._refusing(name):
                return gate.admit(name, sources[name], self._class_names, beside)

        # A picture that one source of the run lets in is shared, as it will be in the next run.
        brought: dict[str, pa.Array] = {}
        if len(sources) > 1 and any(s.where or s.drop_empty for s in self._output.rules.steps()):
            for name in sources:
                with suppress(NothingLeftError):
                    brought[name] = gate.pictures(admit(name, []).source)
        for name, whole in sources.items():
            try:
                admitted = admit(name, list(without(brought, [name]).values()))
            except NothingLeftError:
                del self._given[name], given[name]
                if not self._given:
                    raise
                self._note(name, ["The options leave none of its images, so it was passed over."])
                continue
            self._left_out += admitted.source.left_out
            if len(admitted.source.rows):
                yield self._arrive(name, whole, admitted)
            else:
                self._note(name, ["The rules leave none of its images, so it was passed over."])

    def _arrive(self, name: str, whole: Source, admitted: Admitted) -> Arrival:
        """Make a curated source one of the dataset's. It keeps its rank if it had one."""
        source, curators, ruled, is_echo = admitted
        put, column = self._given[name], self._output.splitting.column
        if isinstance(put.listed, Pictureless):  # It places no image.
            column = None
        if column is not None and not has_column(source, column):
            self._note(
                name, [f"It has no column {shown(column)}, which gives the dataset its splits."]
            )
            column = None
        mention_look_alikes(self._class_names, source.class_names, lambda n: self._note(name, [n]))
        self._class_names = extend_labels(self._class_names, source.class_names)
        splitting = SplitOptions(column=column)
        prepared = divide(source, curators, splitting, class_names=self._class_names)
        self._note(name, prepared.notes)
        features, origin = features_of(source.schema, ()), prepared.origin(ruled=ruled)
        if self._output.own_exports.has_our_column(source):  # It is no cell of the source's.
            del features[SOURCE_NAME]
            columns = {h: own for h, own in origin.table_columns.items() if own != SOURCE_NAME}
            origin = msgspec.structs.replace(origin, table_columns=columns)
        earlier = self._before.sources.get(name)
        former = earlier.former_features | earlier.features if earlier else {}
        self._sources[name] = AddedSource(
            name,
            put.fingerprint(self._output.rules),
            features,
            origin,
            options=put.options,
            former_features=without(former, features),
            objects=int(whole.rows.object_counts(with_segments=True).sum()),
        )
        # The order of the tables is that of the sources.
        own = {n: own_tables(self._tables, n) for n in self._sources} | {name: source.tables}
        self._tables = {p: t for n, tables in own.items() for p, t in in_folder(tables, n).items()}
        for problem in chain(prepared.problems, _keypoint_problems(self._tables, name)):
            self._report(name)(problem)
        dropped = indices(())
        if len(source.rows) < len(whole.rows):
            dropped = np.flatnonzero(source.images.paths.lookup.find(whole.images.paths) < 0)
        names_splits = column is not None or source.names_splits or len(prepared.splits) > 1
        names = list(self._before.sources)
        later = names[names.index(name) + 1 :] if earlier and earlier.may_lack_claims else []
        return Arrival(
            name,
            put.listed,
            prepared,
            names_splits,
            whole.rows.take(dropped),
            put.options.get("to_split"),
            is_echo,
            frozenset(later),
        )

    def sources(self) -> Iterator[tuple[ListedSource, Source]]:
        return ((arrival.listed, arrival.prepared.source) for arrival in self._arrivals)

    def plan(self) -> list[ShardPlan | ShardResult]:
        output, before = self._output, self._before
        own = {name: schema_of(source.features) for name, source in self._sources.items()}
        old = {name: schema_of(source.features) for name, source in before.sources.items()}
        first = output.old.schema() if output.old else next(iter(own.values()))
        schemas = [
            (schema_of(source.features | source.former_features), source.origin.blank_columns)
            for source in self._sources.values()
        ]
        merged = merged_schema(schemas, first, self._text_columns)
        if output.old and features_of(merged, ()) == features_of(first, ()):
            merged = first  # The shards that stay have their columns in this order.
        self._schemas = Schemas(merged, own, old, before.built_source)
        self._ids = IdCounter(output.old, self._arrivals)
        origins: dict[str | None, Origin] = {
            name: source.origin for name, source in self._sources.items()
        }
        indexing = Indexing.of(self._class_names, origins)
        traits = {
            n: traits_of(s, self._tables, self._class_names) for n, s in self._sources.items()
        }
        planner = MergePlanner(
            output,
            before.shards,
            self._places,
            self._arrivals,
            self._schemas,
            indexing,
            self._ids,
            traits,
        )
        planned, self._joined_keys = planner.plan(self._tables), planner.joined_keys
        return planned

    def keep_as_text(self, error: InexactError) -> None:
        if error.column in self._text_columns:
            raise error
        self._text_columns += (error.column,)

    def contents(self, written: Written) -> Contents:
        before, index = self._before, written.index
        problems, covered = apart_from_covered(self._problems(written), index)
        problems += ((problem, None) for problem in leak_problems(index))
        notes = list(self._schemas.notes())
        for arrival in self._arrivals:
            own = index.select(["shrunk"]).filter(pc.equal(index[SOURCE_NAME], arrival.name))
            shrinking = shrinking_notes(arrival.listed.options.curation, own)
            notes += (f"{arrival.name}: {note}" for note in shrinking)
        for options in dict.fromkeys(arrival.listed.options for arrival in self._arrivals):
            notes += dead_class_notes(options, self._class_names, before.shards, written.shards)
        self._unread = Counter(
            problem.source
            for problem, key in problems
            if key and problem.code == Code.UNREADABLE_IMAGE
        )
        sources = tuple(self._sources.values())
        overrides = (
            f"{found.source} overrode {counted(found.images, 'image')} of {found.other}"
            for found in written.overlaps
            if found.kind == "overrides"
        )
        names = listed(self._dropped or [a.name for a in self._arrivals] or self._given, 4)
        return Contents(
            action=f"{'remove' if self._dropped else 'add'} {names}",
            written=written,
            features=features_of(self._schemas.merged, self._class_names),
            origin=merged_origin(sources, leak_notes(index)),
            tables=self._tables,
            groups=self._matcher.groups,
            problems=Problems.of_stored(problems),
            own_problems=self._own(problems),
            sources=sources,
            next_ids=self._ids.next,
            text_columns=self._text_columns,
            covered_problems=b"".join(Problems.of_stored(covered).file_blocks()),
            remarks=(*overrides, *self._matcher.remarks, *left_out_remarks(self._left_out)),
            notes=tuple(notes),
        )

    def _problems(self, written: Written) -> list[StoredProblem]:
        """The dataset's problems. One that a shard found has the key of its source's rows there."""
        keys = {pair for shard in written.shards for pair in shard.source_keys.items()}
        read = {arrival.name for arrival in self._arrivals}.union(self._dropped)
        # A source's own are found whenever it is read, and a shard's whenever its rows arrive.
        stored = (
            (p, self._joined_keys.get((p.source, key), key)) for p, key in self._before.problems
        )
        problems = [
            (problem, key)
            for problem, key in stored
            if ((problem.source, key) in keys if key else problem.source not in read)
            and not is_leak(problem)
        ]
        excused = self._excused((problem for problem, _ in problems), is_old=True)
        problems = [pair for pair in problems if not (excused and pair[0] in excused)]
        problems += ((problem, None) for problem in self.problems)
        for shard, found in zip(written.shards, written.problems, strict=True):
            problems += ((problem, shard.source_keys[str(problem.source)]) for problem in found)
        return problems

    def _own(self, problems: Iterable[StoredProblem]) -> Problems:
        """Those of the sources that were given, or all if none was."""
        return Problems.of(p for p, _ in problems if p.source in self._given or not self._given)

    def require_rows(self, contents: Contents) -> None:
        for arrival in self._arrivals:
            if self._unread[arrival.name] >= len(arrival.places):
                problems = (p for p in contents.own_problems if p.source == arrival.name)
                with self._refusing(arrival.name):
                    raise no_rows_error(arrival.listed.location, problems)

    def require_no_loss(self, old: Dataset, contents: Contents) -> None:
        before = self._before
        known = {problem for problem, _ in before.problems if problem.source in self._given}
        for arrival in self._arrivals:
            # What a table no longer lists stays.
            if (name := arrival.name) in before.sources.keys() - before.lone_tables:
                causes = [p for p in contents.own_problems if p.source == name and p not in known]
                sources = before.sources[name], self._sources[name]
                index = contents.written.index
                require_source_stays(old, self._places, arrival, *sources, index, causes)

    def changes_nothing(self, contents: Contents) -> bool:
        """Whether all is as it was, as after an export was only downloaded again."""
        before, written = self._before, contents.written
        if before.built_source or not self._output.is_whole():
            return False
        if has_inline_claims(before.index):  # To be upgraded is no change, so the rows decide.
            compared = [name for name in SCHEMA.names if name not in ("file_key", "borrowed")]
            has_same_rows = written.index.select(compared).equals(before.index.select(compared))
        else:
            has_same_rows = _files(written.shards) == _files(before.shards)
        covered = Problems.parse(contents.covered_problems.splitlines())
        is_same = (
            has_same_rows
            and list(self._sources) == list(before.sources)
            and all(map(_is_same_source, before.sources.values(), contents.sources))
            and Counter([*contents.problems, *covered]) == Counter(p for p, _ in before.problems)
            and dumps(contents.tables) == dumps(before.tables)
        )
        if is_same and not self._output.settings.dry_run:
            # The manifest keeps its old fingerprints, so this machine remembers the new ones.
            for name in self.names:
                remember_as_same(self._state_of(name), self._sources[name].fingerprint)
        return is_same

    def earlier_findings(self, old: Dataset) -> tuple[Problems, Sequence[str]]:
        # What a curation in place once did would read as the work of this run.
        leaks = set(leak_notes(self._before.index))
        return self._own(old.problems() if self._before.problems else ()), [
            n for n in old.manifest.origin.notes if n in leaks
        ]

    def _refusing(self, name: str) -> AbstractContextManager[None]:
        return refusing(
            name, self._given[name].listed.options, len(self._given), self._before.index
        )


@contextmanager
def refusing(
    name: str, options: SourceOptions, among: int, index: pa.Table | None = None
) -> Iterator[None]:
    """Say which of `among` sources an error is about, and what becomes of its indexed rows."""
    try:
        yield
    except NothingLeftError:
        raise
    except SourceError as error:
        owned = owned_rows(index) if index else Counter()
        if among == 1 and not owned[name]:
            raise
        lines = [f"Cannot add {name}. {error}"]
        shared = [f"--{key}" for key in _OWN_FILES if getattr(options, key)]
        if among > 1 and shared:
            lines.append(
                f"Each of the {among} sources is read with {' and '.join(shared)}. Add one that "
                "needs other options alone."
            )
        if owned[name]:
            lines.append(f"The dataset keeps its {counted(owned[name], 'image')} from {name}.")
        if isinstance(error, NoRowsError | NotCocoError) and 0 < owned[name] < owned.total():
            lines[-1] += (
                " If that source is meant to be empty, take them out with: cocoshard remove "
                f"DATASET {flag('--source', name)}"
            )
        raise type(error)("\n".join(lines)) from error


def _keypoint_problems(tables: Mapping[str, Record], name: str) -> Iterator[Problem]:
    """A problem for each class of this source that another gives other keypoints."""
    for label, *paths in keypoint_conflicts(tables):
        if own := [path for path in paths if path.startswith(f"{name}/")]:
            message = (
                f"{shown(label)} has other keypoints in {paths[0]} than in {paths[1]}, so one "
                "place in `keypoints` means two points; --rename keeps the classes apart"
            )
            yield Problem(Code.CONFLICTING_CATEGORY, own[0].partition("/")[2], label, message)


def _files(shards: Sequence[Shard]) -> list[tuple[str, list[File]]]:
    return [(shard.split, shard.all_files()) for shard in shards if shard.rows]


def _is_same_source(old: AddedSource, new: AddedSource) -> bool:
    """Whether the dataset would know nothing new of a source."""
    origins = [msgspec.structs.replace(s.origin, name="", notes=(), ruled=0) for s in (old, new)]
    has_same_options = old.options is None or old.options == new.options
    return old.features == new.features and origins[0] == origins[1] and has_same_options
