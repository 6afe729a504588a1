"""The images that a dataset is to have, for what joins them by name and not by their bytes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.packed import Indices, Texts, spilled_table, taken
from cocoshard.base.problems import Code, Problem, ignore_problem
from cocoshard.base.values import id_text
from cocoshard.dataset.features import features_of, schema_of
from cocoshard.dataset.manifest import AddedSource
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import claimants
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.rows.arrays import indices, lists_of, widest
from cocoshard.rows.claims import OBJECTS
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.merged import merged_name, merged_schema
from cocoshard.sources.labels import Size
from cocoshard.sources.pictureless import KnownImages
from cocoshard.sources.table.matching import KeyIndex
from cocoshard.sources.table.reading import is_id_key
from cocoshard.writing.places import Arrival, Places

# The columns of the row index that say how its owner names an image.
_NAMED = ["source_split", SOURCE_NAME, "source_image_id", "file_name", "path"]


class NextImages:
    """The old images that stay, and those that the exports of this run bring."""

    def __init__(
        self, old: Dataset | None, places: Places, arrivals: Sequence[Arrival], ids: Texts
    ) -> None:
        """The `arrivals` have their places, and those are to have these ids."""
        self._old, self._arrivals, self._places = old, arrivals, places
        index, count = places.index, len(places)
        # Which arrival names each place, and by which of its rows. -1 is for the old index.
        self._namers, self._rows = np.full(count, -1), np.arange(count)
        has_new_owner = np.zeros(count, np.bool_)
        for arrival in arrivals:  # An owner names its row, which a source that it covers seldom is.
            is_covered = places.had(arrival.name)
            is_covered[: len(index)] &= pc.not_equal(index[SOURCE_NAME], arrival.name).to_numpy()
            has_new_owner[arrival.places] |= ~is_covered[arrival.places]
        for number, arrival in enumerate(arrivals):
            rows = np.flatnonzero(has_new_owner[arrival.places])
            self._namers[arrival.places[rows]], self._rows[arrival.places[rows]] = number, rows
        stays = places.had_others([arrival.name for arrival in arrivals]) | (places.arrivals > 0)
        # The place of each known image.
        self.places = np.flatnonzero(stays)
        self.known = KnownImages(self._index(ids), cache(self._size_of))

    def _index(self, ids: Texts) -> pa.Table:
        """The known images, as far as the row index will have them."""
        places, index, count = self._places, self._places.index, len(self._places)
        lines, starts = [index.select(_NAMED)], [0]
        for arrival in self._arrivals:
            images = arrival.images
            texts = (Texts.of(map(id_text, images.ids)), images.names, images.paths)
            columns = [images.source_splits, [arrival.name] * len(images)]
            columns += (own.as_unicode().array.cast(pa.string()) for own in texts)
            starts.append(starts[-1] + len(lines[-1]))
            lines.append(pa.table(columns, schema=lines[0].schema))
        rows = (indices(starts)[self._namers + 1] + self._rows)[self.places]
        named = taken(pa.concat_tables(lines), rows)

        old, sources = claimants(index)
        owners = np.concatenate([old, *(arrival.places for arrival in self._arrivals)])
        names = [pa.repeat(arrival.name, len(arrival.places)) for arrival in self._arrivals]
        sources = pa.chunked_array([*sources.chunks, *names]).take(
            np.argsort(owners, kind="stable")
        )
        covered = lists_of(sources.combine_chunks(), np.bincount(owners, minlength=count))
        stored = pa.array(self.places, mask=self.places >= len(index))
        whole = {
            "split": pa.array(places.splits[self.places], pa.string()),
            "image_id": ids.take(self.places).as_unicode().array.cast(pa.string()),
            "image_hash": places.images["image_hash"].take(self.places),
            "covered": covered.take(self.places),
            **{name: index[name].take(stored) for name in ("shrunk", "stored_hash")},
        }
        return spilled_table(pa.table(whole | {name: named[name] for name in _NAMED}))

    def keeps_unlisted(self, source: AddedSource, listed: Indices) -> bool:
        """Whether a source that comes again, with only these places, has other rows that stay.

        A table's cells stay, and so does all of a source that the dataset has a picture from.
        """
        is_unlisted = self._places.had(source.name)
        is_unlisted[listed] = False
        if not (source.is_table or source.brought_pictures):
            is_unlisted &= ~self._places.had_others([source.name])
        return bool(is_unlisted.any())

    def _size_of(self, item: int) -> Size | None:
        if (place := self.places[item]) < len(self._places.index):
            width, height = self._old_sizes[place].tolist()
            return width, height
        arrival = next(own for own in self._arrivals if place in own.places)
        rows = np.flatnonzero(arrival.places == place)
        read = arrival.prepared.rows(self._places.splits[place], rows).batches(ignore_problem)
        batch = next(read, None)
        return batch and (batch["width"][0].as_py(), batch["height"][0].as_py())

    @cached_property
    def _old_sizes(self) -> Indices:
        assert self._old is not None
        batches = StoredRows.of(self._old).batches(["width", "height"])
        return np.concatenate([np.stack([own["width"], own["height"]], 1) for own in batches])

    def of_other_sources(
        self, problems: Iterable[Problem], sources: Mapping[str, AddedSource], is_old: bool
    ) -> Iterator[Problem]:
        """The unmatched rows of exports' tables that fit another source's image, and so are none.

        Those that are `is_old` have met the old images before, and meet only the arriving ones.
        """
        known, index = self.known, self.known.index
        items = np.flatnonzero((self._namers[self.places] >= 0) | (not is_old))
        by_name = KeyIndex(known, items)
        own_ids = index.set_column(
            index.schema.get_field_index("image_id"),
            "image_id",
            pc.coalesce(index["source_image_id"], index["image_id"]),
        )
        by_id = KeyIndex(KnownImages(own_ids, known.size_of), items)
        for problem in problems:
            origin = sources[str(problem.source)].origin
            fits = by_name.by_name(problem.id)
            # Each export counts from 1, so only a table from outside it has another's ids.
            if origin.options.metadata and is_id_key(str(origin.table_key)):
                fits = by_id.by_id(problem.id) or fits
            if fits and not any(problem.source in known.sources_of(item) for item in fits):
                yield problem


def unmatched_rows(problems: Iterable[Problem], sources: Mapping[str, AddedSource]) -> set[Problem]:
    """The problems of rows that fit no image of the export which their table came with."""
    exports = {name for name, source in sources.items() if not source.is_table}
    return {p for p in problems if p.code == Code.METADATA_UNMATCHED_ROW and p.source in exports}


def filled_columns(sources: Collection[AddedSource], text: Collection[str]) -> pa.Schema:
    """The columns in which these sources have any value, with the types that hold all of them."""
    if not sources:
        return pa.schema([])
    schemas = [(schema_of(s.features | s.former_features), s.origin.blank_columns) for s in sources]
    filled = {merged_name(n) for schema, blank in schemas for n in schema.names if n not in blank}
    return pa.schema(f for f in merged_schema(schemas, schemas[0][0], text) if f.name in filled)


def with_unlisted(source: AddedSource, earlier: AddedSource) -> AddedSource:
    """A source whose types also hold the rows that it keeps, and that its new files do not list."""
    old, new = schema_of(earlier.features | earlier.former_features), schema_of(source.features)
    blanks = earlier.origin.blank_columns, source.origin.blank_columns
    ids = {n: widest([old.field(n).type, new.field(n).type]) for n in ("image_id", OBJECTS)}
    both = features_of(merged_schema(zip((old, new), blanks, strict=True), pa.schema(ids), ()), ())
    del both[SOURCE_NAME]
    former = {n: own for n, own in both.items() if n == OBJECTS or source.features.get(n) != own}
    blank = tuple(name for name in blanks[1] if name in blanks[0] or name not in old.names)
    origin = msgspec.structs.replace(source.origin, blank_columns=blank)
    return msgspec.structs.replace(source, origin=origin, former_features=former)
