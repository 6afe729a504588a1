"""Deciding what `repair` makes of each Parquet file, before any is written."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cocoshard.base.errors import DatasetError
from cocoshard.base.options import StorageOptions
from cocoshard.base.problems import Note
from cocoshard.base.progress import Advance, progress
from cocoshard.base.text import listed, shown
from cocoshard.base.workers import map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.features import (
    Feature,
    Features,
    Leaf,
    ListOf,
    Place,
    leaves,
    place_name,
    stored_features,
)
from cocoshard.dataset.shards import ShardReader
from cocoshard.interop.casting import (
    IMAGE_FEATURE,
    MisfitError,
    cast,
    datasets_leaf,
    fit,
    is_rich,
)
from cocoshard.interop.finding import Description, NearbyDescriptions, ParquetFiles, choose
from cocoshard.rows.arrays import is_bytes, is_file, is_list, is_text
from cocoshard.rows.image_header import read_header
from cocoshard.storage.store import Store

_SAMPLE = 16
_IMAGE_NAME = re.compile(rb"\.(jpe?g|png|webp|tiff?|bmp|gif|jp2|avif|p[pgb]m)$", re.IGNORECASE)
# What `str` makes of an image's dict, of its bytes or of a PIL image, and DuckDB of a struct.
_PRINTED = re.compile(
    rb"""[\[{].*?['"]bytes['"]: (b['"]|['"]?\\+x)"""
    rb"""|b['"](\\xff\\xd8|\\x89PNG|GIF8|RIFF.{4,16}WEBP|II\*\\x00|MM\\x00\*|BM.{0,4}\\x)"""
    rb"""|<PIL\.\w+\.\w+ image mode="""
)


@dataclass(frozen=True)
class RepairPlan:
    """The schema that a file has, and the features that it should have."""

    path: str
    stored: pa.Schema
    features: Features
    # The columns that `datasets` does not load as their features say.
    damaged: list[str]
    # The card or info file around it that describes it.
    nearby: Description | None


@dataclass
class _Diagnosis:
    """Plans for files with the same columns, which must end up alike to load as one dataset."""

    store: Store
    schemas: dict[str, pa.Schema]
    # What `--like` says, which outranks the files' own features.
    given: Description | None
    nearby: Description | None
    image_columns: Sequence[str]
    warn: Note

    def __post_init__(self) -> None:
        self._own = {path: stored_features(s, datasets_leaf) for path, s in self.schemas.items()}
        # By column: a rich feature that any of the files has, and the types that they store.
        self._shared = {n: f for own in self._own.values() for n, f in own.items() if is_rich(f)}
        self._types: dict[str, dict[pa.DataType, None]] = defaultdict(dict)
        for field in chain(*self.schemas.values()):
            self._types[field.name][field.type] = None
        # What reading the values has shown, as `fit` takes it.
        self._images: set[Place] = set()
        self._misfits: set[tuple[Place, int]] = set()
        self._judged: set[tuple[Place, pa.DataType]] = set()

    def plans(self, advance: Advance) -> list[RepairPlan]:
        for path in self.schemas:
            self._recognise(path)
        for path in self.schemas:
            self._try_values(path)
            advance(1)
        return list(map(self._plan, self.schemas))

    def _hint(self, path: str, name: str) -> Feature | None:
        """What the first source that knows a column says that it is."""
        given, nearby = (d.features.get(name) if d else None for d in (self.given, self.nearby))
        own = self._own[path].get(name)
        if name in self.image_columns:
            kind = self.schemas[path].field(name).type
            plain = ListOf(IMAGE_FEATURE) if is_list(kind) else IMAGE_FEATURE
            return next((hint for hint in (given, own) if hint and _is_image(hint)), plain)
        # A description that was itself made after the loss must not hide a better one.
        return next(filter(is_rich, (given, own, nearby, self._shared.get(name))), given or nearby)

    def _feature(self, path: str, name: str) -> Feature:
        kind, hint = self.schemas[path].field(name).type, self._hint(path, name)
        if hint and hint == self._own[path].get(name):
            intact = fit(kind, hint, (name,), self._images)
            if not self._is_damaged(path, name, intact):
                return intact
        kind = reduce(_filled, self._types[name], kind)
        return fit(kind, hint, (name,), self._images, self._misfits)

    def _is_damaged(self, path: str, name: str, feature: Feature) -> bool:
        field = self.schemas[path].field(name)
        if field.type != feature.type and field.type != _as_stored(feature.type):
            return True
        return is_rich(feature) and not (field.nullable and self._own[path].get(name) == feature)

    def _plan(self, path: str) -> RepairPlan:
        features = {name: self._feature(path, name) for name in self.schemas[path].names}
        # A table with nothing to restore is not rewritten for the sake of its types.
        is_wanted = self.given or self.nearby or any(map(is_rich, features.values()))
        damaged = [n for n in features if is_wanted and self._is_damaged(path, n, features[n])]
        return RepairPlan(path, self.schemas[path], features, damaged, self.nearby)

    def _recognise(self, path: str) -> None:
        """Read a file until it is known which of its places hold images."""
        suspects = (s for f in self.schemas[path] for s in _suspects(f.type, (f.name,)))
        pending = [suspect for suspect in suspects if suspect not in self._judged]
        columns = list(dict.fromkeys(str(place[0]) for place, _ in pending))
        batches = ShardReader(self.store, path).batches(columns)
        while pending and (batch := next(batches, None)) is not None:
            for place, kind in pending:
                self._judge(path, place, kind, _values_at(batch, place))
            pending = [suspect for suspect in pending if suspect not in self._judged]

    def _judge(self, path: str, place: Place, kind: pa.DataType, array: pa.Array) -> None:
        """Tell from a sample whether a place holds images. Only nulls leave that open."""
        members = dict(zip(kind.names, array.flatten(), strict=True)) if is_file(kind) else {}
        contents = _sample(stored := members.get("bytes", array))
        names = _sample(members["path"]) if "path" in members and not contents else []
        if not (contents or names):
            return
        self._judged.add((place, kind))
        column, hint = str(place[0]), self._hint(path, str(place[0]))
        expected = dict(leaves(hint, (column,))).get(place) if hint else None
        about = f"{self.store.locate(path)}: the column {shown(place_name(place))}"
        has_files = is_bytes(stored.type) and any(map(read_header, contents))
        is_printed = any(_PRINTED.match(content[:2000]) for content in contents)
        if has_files or any(map(_IMAGE_NAME.search, names)):
            self._images.add(place)
            if is_bytes(kind) and len(place) == 1 and not is_rich(expected):
                self.warn(
                    f"The column {shown(column)} holds bare image bytes. "
                    "To load it as images, name it with --image-column."
                )
        elif is_printed and (not expected or is_rich(expected)):
            raise DatasetError(
                f"{about} holds the repr text of its images, not their bytes, so there is nothing "
                "to repair. Write it again from the original: in Dask, set "
                '"dataframe.convert-string" to False and pass schema=cocoshard.arrow_schema(...).'
            )
        elif place_name(place) == column and column in self.image_columns:
            raise DatasetError(f"{about} does not hold image files. Check --image-column.")
        elif is_bytes(kind) and expected and expected.name == "Image":
            self._give_up(path, MisfitError(place, kind))

    def _try_values(self, path: str) -> None:
        """Find where the values cannot be what the hints say, as after a user's own edits."""
        plan = self._plan(path)
        features = plan.features
        names = [n for n in plan.damaged if not _always_fits(plan.stored.field(n), features[n])]
        for batch in ShardReader(self.store, path).batches(names) if names else ():
            for name in names:
                while error := _misfit(batch[name], features[name], name):
                    self._give_up(path, error)
                    features[name] = self._feature(path, name)

    def _give_up(self, path: str, error: MisfitError) -> None:
        """Drop the hint for values that do not fit it, and warn; or fail if that cannot help."""
        key, name = (error.place, error.kind.id), shown(place_name(error.place))
        location = self.store.locate(path)
        if error.place[0] in self.image_columns:
            raise DatasetError(
                f"{location}: the column {name} is of type {error.kind}, which cannot be an "
                "image. Check --image-column."
            )
        if key in self._misfits:
            raise DatasetError(f"{location}: {error}. Write that column again with a plain type.")
        self._misfits.add(key)
        self.warn(
            f"{name} stays {shown(str(error.kind))}, since its values in {location} do not fit "
            "its former feature."
        )


def _suspects(kind: pa.DataType, place: Place) -> Iterator[tuple[Place, pa.DataType]]:
    """The places in a column that may hold images, or may once have."""
    if is_file(kind) or is_bytes(kind) or (is_text(kind) and len(place) == 1):
        yield place, kind
    elif pa.types.is_struct(kind):
        for member in kind:
            yield from _suspects(member.type, (*place, member.name))
    elif is_list(kind):
        yield from _suspects(kind.value_type, (*place, None))


def _values_at(batch: pa.RecordBatch, place: Place) -> pa.Array:
    array = batch[place[0]]
    for part in place[1:]:
        array = array.flatten() if part is None else pc.struct_field(array, [part])
    return array


def _sample(array: pa.Array) -> list[bytes]:
    """The first few values that are not null or empty, as bytes."""
    # Not `drop_null`, which has no kernel for view types.
    positions = array.is_valid().to_numpy(zero_copy_only=False).nonzero()[0][:_SAMPLE]
    values = filter(None, (array[int(position)].as_py() for position in positions))
    return [value if type(value) is bytes else str(value).encode() for value in values]


def _filled(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A type with its null parts taken from another file, which had values there."""
    if pa.types.is_null(kind):
        return other
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        known = {member.name: member.type for member in other}
        return pa.struct([m.with_type(_filled(m.type, known.get(m.name, m.type))) for m in kind])
    if is_list(kind) and is_list(other):
        item = _filled(kind.value_type, other.value_type)
        return kind if item == kind.value_type else pa.list_(item)
    return kind


def _is_image(feature: Feature) -> bool:
    return any(leaf.name == "Image" for _, leaf in leaves(feature))


def _always_fits(field: pa.Field, feature: Feature) -> bool:
    """Whether a column can become images whatever it holds, so that they need no second reading."""
    if not (isinstance(feature, Leaf) and feature.name == "Image"):
        return False
    families = {"bytes": is_bytes, "path": is_text}
    return is_bytes(field.type) or (
        is_file(field.type)
        and all(pa.types.is_null(m.type) or families[m.name](m.type) for m in field.type)
    )


def _misfit(array: pa.Array, feature: Feature, name: str) -> MisfitError | None:
    try:
        cast(array, feature, (name,), _require_known_labels)
    except MisfitError as error:
        return error
    return None


def _require_known_labels(leaf: Leaf, array: pa.Array, place: Place) -> pa.Array:
    if leaf.name == "ClassLabel" and (names := leaf.meaning.get("names")):
        span = pc.min_max(array).as_py()
        # -1 is the label of an unlabelled row.
        if span["min"] is not None and not -1 <= span["min"] <= span["max"] < len(names):
            raise MisfitError(place, array.type)
    return array


@cache
def _as_stored(kind: pa.DataType) -> pa.DataType:
    """The type as it comes back from Parquet, which has no seconds, for one."""
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, pa.schema({"column": kind})).close()
    return pq.read_schema(pa.BufferReader(sink.getvalue())).field(0).type


def plan_repairs(
    files: ParquetFiles,
    like: Sequence[Description],
    image_columns: Sequence[str],
    storage_options: StorageOptions,
    warn: Note,
) -> list[RepairPlan]:
    """Examine every file. `like` and `image_columns` are what the user says of the features."""
    schemas = _schemas(files, like, image_columns)
    describing = NearbyDescriptions(files, storage_options, warn).describing
    # A folder may hold several tables, such as the configurations of a dataset.
    tables: dict[Any, dict[str, pa.Schema]] = defaultdict(dict)
    for path, schema in schemas.items():
        names = frozenset(schema.names)
        tables[names, choose(like, names, path), describing(path, names)][path] = schema
    plans = []
    with progress("Examining", len(schemas), "file") as advance:
        for (_, given, nearby), own in tables.items():
            plans += _Diagnosis(files.store, own, given, nearby, image_columns, warn).plans(advance)
    return plans


def _schemas(
    files: ParquetFiles, like: Sequence[Description], image_columns: Sequence[str]
) -> dict[str, pa.Schema]:
    """Read each file's schema, and refuse options that name none of their columns."""
    store = files.store
    readers = (ShardReader(store, path) for path in files.data)
    found = map_ahead(ShardReader.schema, readers, min(8, store.threads))
    schemas = dict(zip(files.data, found, strict=True))
    for path, schema in schemas.items():
        if len(set(schema.names)) < len(schema):
            raise DatasetError(f"{store.locate(path)} has two columns of one name. Rename one.")
    columns = dict.fromkeys(name for schema in schemas.values() for name in schema.names)
    has = f"Its columns are {listed(map(shown, columns), 20)}."
    for name in image_columns:
        if name not in columns:
            raise DatasetError(f"{files.location} has no column {shown(name)}. {has}")
    if like and not any(columns.keys() & description.features.keys() for description in like):
        raise DatasetError(
            f"{files.location} has none of the columns of {like[0].location}. {has} Check --like."
        )
    return schemas


def outdated_descriptions(plans: Sequence[RepairPlan]) -> Iterator[str]:
    """Warn of each card that differs from its files, since `load_dataset` believes the card."""
    for plan in plans:
        if plan.nearby and not plan.nearby.location.endswith(paths.SPLIT_INFO):
            said, found = plan.nearby.features, plan.features
            if names := [shown(name) for name in found | said if said.get(name) != found.get(name)]:
                yield (
                    f"{plan.nearby.location} differs from the files in {listed(names)}. Update or "
                    "remove its features, which load_dataset(folder) follows."
                )
