"""An `add`, from listed sources to a published commit."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import DatasetError, MissingFileError, UsageError
from cocoshard.base.options import SplitOptions
from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.text import listed, shown
from cocoshard.base.values import Record, dumps
from cocoshard.dataset.features import features_of, schema_of
from cocoshard.dataset.integrity import require_all_rows
from cocoshard.dataset.manifest import AddedSource, Manifest, Shard
from cocoshard.dataset.opening import Dataset, StoredProblem
from cocoshard.dataset.row_index import SCHEMA, Indexing, decode_index
from cocoshard.dataset.sources import in_folder, merged_origin, own_tables, source_views
from cocoshard.files.listing import Listing
from cocoshard.files.tree import require_unchanged
from cocoshard.join.dataset_source import DatasetListing
from cocoshard.join.source import Source, no_rows_error
from cocoshard.join.splits import has_column
from cocoshard.pipeline.building import require_apart, require_outside
from cocoshard.pipeline.curating import shrinking_notes
from cocoshard.pipeline.merge_plan import MergePlanner
from cocoshard.pipeline.merging import Schemas
from cocoshard.pipeline.new_ids import IdCounter
from cocoshard.pipeline.origin import origin_of
from cocoshard.pipeline.placing import Arrival, Placer
from cocoshard.pipeline.planning import Runner, gather_shards
from cocoshard.pipeline.prepare import arrange, curated, renamed_before
from cocoshard.pipeline.rebuilds import mention_forgotten_options, require_only_copies_stay
from cocoshard.pipeline.shard_task import ShardPlan, ShardResult
from cocoshard.pipeline.source_names import UNNAMED, is_usable, require_usable
from cocoshard.pipeline.sources import read_any
from cocoshard.pipeline.updating import BuildOutcome, Contents, Update, leak_notes
from cocoshard.schema.labels import extend_labels, mention_look_alikes
from cocoshard.schema.merged import merged_schema
from cocoshard.schema.widening import InexactError


@dataclass(frozen=True)
class _Held:
    """What a dataset holds, as if each of its sources had been added."""

    sources: dict[str, AddedSource]
    shards: tuple[Shard, ...]
    index: pa.Table
    tables: dict[str, Record]
    problems: list[StoredProblem]
    # The name that its source is given, if `build` made it.
    built_source: str | None = None


def _held_by(dataset: Dataset | None) -> _Held:
    if dataset is None:
        return _Held({}, (), SCHEMA.empty_table(), {}, [])
    manifest, index = dataset.manifest, dataset.row_index
    if subclass := manifest.origin.subclass:
        raise subclass.refusal(
            dataset.store.url, "which new rows would not go through. Add to another dataset."
        )
    require_all_rows(dataset)
    problems = []
    with suppress(DatasetError, MissingFileError):  # No row depends on them.
        problems = dataset.problems()
    if manifest.sources:
        sources = {source.name: source for source in manifest.sources}
        return _Held(sources, manifest.shards, index, dataset.tables(), problems)
    name = manifest.origin.name if is_usable(manifest.origin.name) else UNNAMED
    source = AddedSource(name, "", features_of(dataset.schema(), ()), manifest.origin)
    owners = pa.array([name] * len(index), pa.string())
    return _Held(
        {name: source},
        tuple(msgspec.structs.replace(s, source_keys={name: s.key}) for s in manifest.shards),
        index.set_column(SCHEMA.get_field_index("source_name"), "source_name", owners),
        in_folder(dataset.tables(), name),
        [(replace(problem, source=name), key) for problem, key in problems],
        name,
    )


class Addition:
    def __init__(
        self, update: Update, sources: Mapping[str, Callable[[], Listing]], to_split: str | None
    ) -> None:
        self._update, self._to_split, self._held = update, to_split, _held_by(update.old)
        listings = dict(_by_source(sources))
        self._given = list(listings)
        self._sources, self._tables = dict(self._held.sources), dict(self._held.tables)
        self._class_names = tuple(update.old.manifest.class_names if update.old else ())
        self._problems: list[Problem] = []
        self._listings: dict[str, Listing] = {}
        # Every class that an option may name.
        self._known = dict.fromkeys([*self._class_names, *renamed_before(update.old)])
        for name, listing in listings.items():
            require_usable(name, [*self._sources, *listings])
            known = self._sources.get(name)
            require_apart(listing, update.transaction.store, [])
            update.notes += (f"{name}: {note}" for note in listing.notes)
            if known and known.fingerprint == listing.fingerprint():
                continue
            self._listings[name] = listing
            if known and not isinstance(listing, DatasetListing):
                mention_forgotten_options(known.origin, listing, self._note(name), "add")

    def _note(self, name: str) -> Note:
        return lambda note: self._update.notes.append(f"{name}: {note}")

    def _report(self, name: str) -> Report:
        return lambda problem: self._problems.append(replace(problem, source=name))

    def run(self) -> BuildOutcome:
        update, previous = self._update, self._update.transaction.previous
        if (
            previous
            and not self._listings
            and previous.formats == update.formats
            and all(map(update.transaction.is_in_place, previous.files()))
        ):
            return self._leave(previous)
        with update.runner(list(self._listings.values())) as runner:
            read = {name: self._read(name, listing) for name, listing in self._listings.items()}
            arrivals = [self._arrive(name, source) for name, source in read.items()]
            groups = update.old.groups() if update.old else {}
            placer = Placer(self._held.index, update.splitting, groups, update.notes.append)
            placer.place(arrivals, self._report)
            update.require_no_problems(self._problems)
            update.claim_output(True)
            self._require_room(arrivals)
            update.transaction.lease.take()
            text_columns = previous.text_columns if previous else ()
            while True:
                try:
                    return self._write(arrivals, placer, text_columns, runner)
                except InexactError as error:  # Only the values show it.
                    text_columns = (*text_columns, str(error))

    def _leave(self, previous: Manifest) -> BuildOutcome:
        self._update.notes += self._source_notes()
        return self._update.leave(previous, self._own(self._held.problems))

    def _own(self, problems: Sequence[StoredProblem]) -> list[Problem]:
        return [problem for problem, _ in problems if problem.source in self._given]

    def _source_notes(self) -> list[str]:
        return [f"{n}: {note}" for n in self._given for note in self._sources[n].origin.notes]

    def _read(self, name: str, listing: Listing) -> Source:
        if known := self._sources.get(name):
            listing.known_splits = {file.path: file.split for file in known.origin.files}
        source = read_any(listing)
        self._known |= dict.fromkeys(source.class_names)
        return source

    def _arrive(self, name: str, source: Source) -> Arrival:
        """A source keeps its rank among the others if it had one."""
        column, listing, notes = self._update.splitting.column, self._listings[name], []
        source, curators = curated(source, self._known)
        by_column = column is not None and has_column(source, column)
        prepared = arrange(source, curators, SplitOptions(column=column if by_column else None))
        prepared = replace(
            prepared, class_names=extend_labels(self._class_names, source.class_names)
        )
        if column is not None and not by_column:
            notes.append(f"It has no column {shown(column)}, which gives the dataset its splits.")
        mention_look_alikes(self._class_names, source.class_names, notes.append)
        self._class_names = prepared.class_names
        for problem in prepared.problems:
            self._report(name)(problem)
        origin = origin_of(prepared, listing, [*prepared.notes, *notes])
        features = features_of(source.schema.arrow_schema(), ())
        self._sources[name] = AddedSource(name, listing.fingerprint(), features, origin)
        # The order of the tables is that of the sources.
        own = {n: own_tables(self._tables, n) for n in self._sources} | {name: source.tables}
        self._tables = {p: t for n, tables in own.items() for p, t in in_folder(tables, n).items()}
        names_splits = by_column or source.names_splits or len(prepared.splits) > 1
        return Arrival(name, prepared, self._to_split, names_splits)

    def _require_room(self, arrivals: Sequence[Arrival]) -> None:
        update, store = self._update, self._update.transaction.store
        splits = {shard.split for shard in self._held.shards}
        splits.update(place.split for arrival in arrivals for place in arrival.places)
        update.transaction.require_room(splits, update.formats)
        for arrival in arrivals:
            require_outside(self._listings[arrival.name], store, arrival.prepared.source)
            if "arrow" in update.formats:
                require_apart(self._listings[arrival.name], store, splits)

    def _schemas(self, text_columns: Sequence[str]) -> Schemas:
        own = {name: schema_of(source.features) for name, source in self._sources.items()}
        old = {name: schema_of(source.features) for name, source in self._held.sources.items()}
        first = self._update.old.schema() if self._update.old else next(iter(own.values()))
        blanks = (source.origin.blank_columns for source in self._sources.values())
        merged = merged_schema(zip(own.values(), blanks, strict=True), first, text_columns)
        return Schemas(merged, own, old, self._held.built_source)

    def _write(
        self,
        arrivals: Sequence[Arrival],
        placer: Placer,
        text_columns: tuple[str, ...],
        runner: Runner,
    ) -> BuildOutcome:
        update, held, sources = self._update, self._held, tuple(self._sources.values())
        schemas, ids = (
            self._schemas(text_columns),
            IdCounter(update.old, next(iter(arrivals), None)),
        )
        ids.name_images(placer.new_places, schemas.merged.field("image_id").type == pa.string())
        features = features_of(schemas.merged, self._class_names)
        indexing = Indexing.of(self._class_names, {s.name: s.origin for s in sources})
        planned = MergePlanner(
            update, held.shards, held.index, arrivals, schemas, features, indexing, ids
        ).plan(self._tables)
        plans = [item for item in planned if isinstance(item, ShardPlan)]
        gathered = gather_shards(update.transaction, plans, None, runner)
        results = dict(zip(plans, gathered.shards, strict=True))
        shards, index = self._spliced(planned, results)
        problems = self._stored_problems(shards, gathered.shards)
        with update.discarding():
            update.require_no_problems(self._own(problems))
            for arrival in arrivals:
                self._require_rows(arrival, index, problems)
        for arrival in arrivals:
            require_unchanged(arrival.prepared.source.inputs)
        contents = Contents(
            features,
            merged_origin(sources, leak_notes(index)),
            shards,
            index,
            self._tables,
            problems,
            self._sheet(plans, gathered.shards),
            placer.groups,
        )
        if update.old and self._is_old_news(update.old, contents):
            update.transaction.discard()
            return self._leave(update.old.manifest)
        update.notes += [*self._source_notes(), *_type_notes(schemas)]
        for name, listing in self._listings.items():
            own = index.filter(pc.equal(index["source_name"], name))
            update.notes += (
                f"{name}: {note}" for note in shrinking_notes(listing.options.curation, own)
            )
        return update.commit(
            f"add {listed(self._listings or self._given, 4)}",
            contents,
            gathered.written,
            self._own(problems),
            fingerprint="",
            sources=sources,
            next_ids=ids.next,
            text_columns=text_columns,
        )

    def _spliced(
        self, planned: Sequence[ShardPlan | Shard], results: Mapping[ShardPlan, ShardResult]
    ) -> tuple[tuple[Shard, ...], pa.Table]:
        old, start = {}, 0
        for shard in self._held.shards:
            old[shard.split, shard.label] = self._held.index.slice(start, shard.rows)
            start += shard.rows
        shards, parts = [], [SCHEMA.empty_table()]
        for item in planned:
            if isinstance(item, Shard):
                shards.append(item)
                parts.append(old[item.split, item.label])
            else:
                shards.append(results[item].shard)
                parts.append(decode_index(results[item].index))
        return tuple(shards), pa.concat_tables(parts)

    def _stored_problems(
        self, shards: Sequence[Shard], results: Sequence[ShardResult]
    ) -> list[StoredProblem]:
        """A shard's problems are found only when its source's rows arrive, and then stay."""
        keys = {pair for shard in shards for pair in shard.source_keys.items()}
        problems: list[StoredProblem] = [
            (problem, key)
            for problem, key in self._held.problems
            if ((problem.source, key) in keys if key else problem.source not in self._listings)
        ]
        problems += [(problem, None) for problem in self._problems]
        problems += [(p, r.shard.source_keys[str(p.source)]) for r in results for p in r.problems]
        rank = {name: number for number, name in enumerate(self._sources)}
        return sorted(problems, key=lambda pair: rank[str(pair[0].source)])

    def _require_rows(
        self, arrival: Arrival, index: pa.Table, stored: Sequence[StoredProblem]
    ) -> None:
        name, source = arrival.name, arrival.prepared.source
        problems = [problem for problem, _ in stored if problem.source == name]
        unreadable = sum(problem.code == Code.UNREADABLE_IMAGE for problem in problems)
        if unreadable >= len(source.rows) and not source.dataset:
            raise no_rows_error(source.location, problems)
        if name in self._held.sources and not self._update.settings.allow_loss:
            known = [problem for problem, _ in self._held.problems if problem.source == name]
            require_only_copies_stay(name, self._held.index, index, problems, known)

    def _sheet(self, plans: Sequence[ShardPlan], results: Sequence[ShardResult]) -> bytes | None:
        for plan, result in zip(plans, results, strict=True):
            if plan.sheet_tables is not None:
                return result.sheet
        with suppress(DatasetError, MissingFileError):
            return self._update.old.contact_sheet() if self._update.old else None
        return None

    def _is_old_news(self, old: Dataset, contents: Contents) -> bool:
        """As when an export was only downloaded again, which is no reason for a version."""

        def essence(
            shards: Sequence[Shard],
            sources: Iterable[AddedSource],
            problems: Sequence[StoredProblem],
        ) -> object:
            files = [(shard.split, shard.files) for shard in shards if shard.rows]
            origins = [
                (s.name, s.features, msgspec.structs.replace(s.origin, name="", notes=()))
                for s in sources
            ]
            return files, origins, Counter(problem for problem, _ in problems)

        held = self._held
        return (
            all(map(self._update.transaction.is_in_place, old.manifest.files()))
            and essence(contents.shards, self._sources.values(), contents.problems)
            == essence(held.shards, old.manifest.sources, held.problems)
            and dumps(contents.tables) == dumps(held.tables)
        )


def _by_source(sources: Mapping[str, Callable[[], Listing]]) -> Iterator[tuple[str, Listing]]:
    """A dataset of several sources brings each under its own name."""
    seen = set[str]()
    for name, list_files in sources.items():
        found = {name: (listing := list_files())}
        if isinstance(listing, DatasetListing) and (views := source_views(listing.dataset)):
            found = {n: replace(listing, dataset=v) for n, v in views.items() if v.manifest.shards}
        if twice := seen & found.keys():
            raise UsageError(f"Two of the sources are called {listed(twice)}. Add each alone.")
        seen |= found.keys()
        yield from found.items()


def _type_notes(schemas: Schemas) -> Iterator[str]:
    """Of the columns that this run makes text."""
    for field in schemas.merged:
        now, before = (
            {n: s.field(field.name).type for n, s in own.items() if field.name in s.names}
            for own in (schemas.own, schemas.old)
        )
        typed = [name for name, kind in now.items() if kind != pa.string()]
        if (
            field.type == pa.string()
            and field.name != "image_id"
            and typed
            and now != before
            and len(set(before.values())) < 2
        ):
            other = next((name for name, kind in now.items() if kind != now[typed[0]]), None)
            if other:
                yield (
                    f"The column {shown(field.name)} is text, since it is {now[typed[0]]} in "
                    f"{typed[0]} and {now[other]} in {other}. An export gives each its own values."
                )
