"""A dataset of several sources: each one as a dataset of its own, and all of them as one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from cocoshard.base.joins import shared_texts, tally
from cocoshard.base.problems import Problems
from cocoshard.base.values import Record
from cocoshard.dataset.features import features_of, schema_of
from cocoshard.dataset.manifest import AddedSource, Manifest, Origin, Shard, StoredSourceOptions
from cocoshard.dataset.opening import Dataset
from cocoshard.rows.claims import OBJECTS, PART_COLUMNS, Traits, parts_of
from cocoshard.rows.columns import ROW_COLUMNS, SOURCE_NAME, Kind
from cocoshard.rows.labels import declared_categories, name_of
from cocoshard.rows.merged import merged_name, to_own


@dataclass(frozen=True)
class SourceView(Dataset):
    """The rows that one source owns, with its own ids and columns."""

    whole: Dataset
    name: str
    # The parts of its rows that are not as the source's files have them.
    borrowed: frozenset[str] = frozenset()
    # The ids of its rows that are left out for that.
    excluded: tuple[str, ...] = ()

    def batches(
        self, shard: Shard, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        wanted = columns and list(dict.fromkeys([*map(merged_name, columns), SOURCE_NAME, "extra"]))
        return filter(len, map(self.own_rows, self.whole.batches(shard, wanted)))

    def own_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        own = batch.filter(pc.equal(batch[SOURCE_NAME], self.name))
        if self.excluded:
            ids = own["image_id"].cast(pa.string())
            own = own.filter(pc.invert(pc.is_in(ids, pa.array(self.excluded))))
        return to_own(own, self.schema()) if len(own) else own

    def tables(self) -> Any:
        return own_tables(self.whole.tables(), self.name)

    def problem_log(self) -> Problems:
        stored = self.whole.problem_log().stored()
        return Problems.of_stored(pair for pair in stored if pair[0].source == self.name)


def source_views(dataset: Dataset, as_given: bool = False) -> dict[str, SourceView]:
    """Each source but a table as a dataset, by its name. There are none until one is added.

    A view also has the columns that its rows have from other sources. `as_given`, it has only the
    source's own, and only the rows in which those are as the source gave them.
    """
    manifest, views = dataset.manifest, {}
    if not manifest.sources:
        return {}
    index = dataset.row_index
    counts, mixed = _owned_rows(index), defaultdict(list)
    columns = index.select([SOURCE_NAME, "image_id", "borrowed"]).drop_null().to_pydict()
    for name, image_id, parts in zip(*columns.values(), strict=True):
        mixed[name].append((image_id, parts))
    for source in (source for source in manifest.sources if not source.is_table):
        shards = tuple(
            replace(shard, rows=rows)
            for shard in manifest.shards
            if (rows := counts[source.name, shard.split, shard.label])
        )
        own = set(map(merged_name, source.features))
        borrowed = frozenset(part for _, parts in mixed[source.name] for part in parts)
        if source.has_unlisted_rows:
            borrowed |= set(parts_of(source.former_features))
            source = replace(source, features=source.features | source.former_features)
        excluded = tuple(
            i for i, parts in mixed[source.name] if as_given and own.intersection(parts)
        )
        features, origin = _widened(source, manifest, frozenset() if as_given else borrowed)
        view = replace(manifest, origin=origin, features=features, shards=shards, sources=())
        views[source.name] = SourceView(
            dataset.store, view, dataset, source.name, borrowed, excluded
        )
    return views


def _widened(
    source: AddedSource, manifest: Manifest, parts: frozenset[str]
) -> tuple[Record, Origin]:
    """A source's features and origin, with the dataset's columns for these parts."""
    features, origin = dict(source.features), source.origin
    headers = {name: header for header, name in manifest.origin.table_columns.items()}
    for part in parts_of(manifest.features):
        is_cell = part in headers
        if part not in parts or not (is_cell or part in ROW_COLUMNS or part in features):
            continue
        name = SOURCE_NAME if part == merged_name(SOURCE_NAME) and SOURCE_NAME in features else part
        features |= {name: manifest.features[part]}
        features |= {c: manifest.features[c] for c in PART_COLUMNS.get(part, ())}
        if is_cell and name not in (*origin.table_columns.values(), *origin.image_keys):
            columns = (origin.table_columns or {"file_name": None}) | {headers[part]: name}
            origin = replace(
                origin, table_key=origin.table_key or "file_name", table_columns=columns
            )
    if OBJECTS in parts:  # The objects keep the ids that their own source gave them.
        members = {"id": source.features[OBJECTS]["feature"]["id"]}
        features[OBJECTS] = features[OBJECTS] | {"feature": features[OBJECTS]["feature"] | members}
    features["extra"] = features.pop("extra")
    return features_of(schema_of(features), manifest.class_names), origin


def traits_of(
    source: AddedSource, tables: Mapping[str, Record], class_names: Sequence[str]
) -> Traits:
    """What a source speaks of. `tables` are those of all sources."""
    origin, members = source.origin, source.features[OBJECTS]["feature"]
    parts = set(map(merged_name, parts_of(source.features)))
    if SOURCE_NAME in source.features:
        parts.add(merged_name(SOURCE_NAME))
    tasks = ("captions", "panoptic")
    if not any(Kind.OBJECT in file.usual_for or file.task not in tasks for file in origin.files):
        parts.remove(OBJECTS)
    own = own_tables(tables, source.name).values()
    declared = {name_of(*pair) for table in own for pair in declared_categories(table)}
    return Traits(
        frozenset(parts),
        frozenset(map(merged_name, filter(None, origin.table_columns.values()))),
        has_pictures=not source.is_table,
        classes=frozenset(index for index, name in enumerate(class_names) if name in declared),
        has_masks="segmentation" in members,
        has_keypoints="keypoints" in members,
        has_crowds=source.has_crowds,
        on_overlap=(source.options or {}).get("on_overlap"),
        format=origin.format,
    )


def _owned_rows(index: pa.Table) -> Counter[tuple[str, str, str]]:
    """How many rows each source has in each split's shards."""
    columns = (shared_texts(index[name]) for name in (SOURCE_NAME, "split", "shard"))
    return Counter(zip(*columns, strict=True))


def covered_rows(dataset: Dataset) -> Counter[str]:
    """How many of each source's images have a later source's row."""
    return covered_in(dataset.row_index) if dataset.manifest.sources else Counter()


def covered_in(index: pa.Table) -> Counter[str]:
    return tally(pc.list_flatten(index["covered"]))


def to_read_again(sources: Iterable[AddedSource], index: pa.Table) -> tuple[AddedSource, ...]:
    """The sources of a copy without history. `add` must not pass over one that is overridden."""
    covered = covered_in(index)
    return tuple(replace(s, fingerprint="") if covered[s.name] else s for s in sources)


def own_tables(tables: Mapping[str, Record], name: str) -> dict[str, Record]:
    folder = f"{name}/"
    return {path[len(folder) :]: t for path, t in tables.items() if path.startswith(folder)}


def in_folder(tables: Mapping[str, Record], name: str) -> dict[str, Record]:
    return {f"{name}/{path}": table for path, table in tables.items()}


def merged_origin(sources: Sequence[AddedSource], notes: Iterable[str]) -> Origin:
    """All the sources as one, each in the folder of its name."""
    origins = [source.origin for source in sources]
    image_keys = dict.fromkeys(merged_name(key) for origin in origins for key in origin.image_keys)
    columns: dict[str, str | None] = {"file_name": None, SOURCE_NAME: SOURCE_NAME}
    for origin in origins:
        for header, own in origin.table_columns.items():
            if own and (name := merged_name(own)) not in columns.values():
                columns[name if header in columns else header] = name
    for source in sources:
        former = (name for name in parts_of(source.former_features) if name not in ROW_COLUMNS)
        columns |= {
            n: n for n in map(merged_name, former) if n not in (*columns.values(), *image_keys)
        }
    return Origin(
        files=tuple(replace(f, path=f"{s.name}/{f.path}") for s in sources for f in s.origin.files),
        image_keys=tuple(image_keys),
        empty_masks=any(origin.empty_masks for origin in origins),
        table_key="file_name",
        table_columns=columns,
        options=StoredSourceOptions(),
        info=next((origin.info for origin in origins if origin.info), {}),
        licenses=tuple(dict.fromkeys(pair for origin in origins for pair in origin.licenses)),
        notes=tuple(notes),
    )
