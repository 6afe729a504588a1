"""The ids that a source's files, or an export's, have for a dataset's images and classes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.progress import progress
from cocoshard.base.values import id_text, is_int_text
from cocoshard.dataset.manifest import CocoFile, Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.formats.registry import normaliser_for
from cocoshard.schema.columns import Kind
from cocoshard.schema.extra import RowExtra
from cocoshard.schema.labels import declared_categories, name_of, placeholder
from cocoshard.training.targets import id_number

_COLUMNS = ("image_id", "extra", "width", "height", "objects.category", "objects.category_id")


class SourceImage(NamedTuple):
    split: str
    # With the type that it has in the first of `files`.
    id: Any
    # Those that list it, with the ones that hold objects first.
    files: tuple[CocoFile, ...]
    # Height and width.
    shape: tuple[int, int]


class SourceIds:
    def __init__(self, dataset: Dataset, split: str | None, layout: str) -> None:
        splits = dataset.splits(split)
        self._export = None if layout == "source" else normaliser_for(layout, dataset, splits)
        self.class_names = dataset.manifest.class_names
        self._files = dataset.manifest.origin.files
        self._source_splits = list(dict.fromkeys(file.split for file in self._files))
        self._tables = dataset.tables()
        self._images: dict[int, list[SourceImage]] = defaultdict(list)
        # By source split: how many objects have each class index and `category_id`.
        self._uses: dict[str, Counter[tuple[int, Any]]] = defaultdict(Counter)
        self._category_ids: dict[tuple[CocoFile, ...], list[Any]] = {}
        shards = [shard for shards in splits.values() for shard in shards]
        found = map_ahead(partial(_id_columns, dataset), shards, dataset.store.threads)
        with progress("Reading ids", sum(shard.rows for shard in shards)) as advance:
            for shard, rows in zip(shards, found, strict=True):
                for row in rows:
                    self._add(shard.split, *row)
                advance(shard.rows)

    def images(self, image_id: int | str) -> list[SourceImage]:
        """More than one where splits were numbered apart."""
        return self._images.get(id_number(image_id), [])

    def category_ids(self, image: SourceImage) -> list[Any]:
        """By class index."""
        if self._export:
            return [category["id"] for category in self._export.categories]
        if image.files not in self._category_ids:
            self._category_ids[image.files] = self._number_classes(image.files)
        return self._category_ids[image.files]

    def _add(
        self, split: str, image_id: Any, extra_text: str | None, shape: tuple[int, int], uses: Any
    ) -> None:
        extra = RowExtra.parse(extra_text)
        source_split = extra.split_in_source(split, self._source_splits)
        listing = (f for f in self._files if f.split == source_split)
        files = tuple(
            sorted((f for f in listing if not extra.image or f.role in extra.image), key=_rank)
        )
        own_id = extra.source_image_id(files[0].role)
        if self._export:
            own_id = self._export.image_id(image_id, split)
        image = SourceImage(split, image_id if own_id is None else own_id, files, shape)
        self._images[id_number(image_id)].append(image)
        self._uses[source_split].update(uses)

    def _number_classes(self, files: Sequence[CocoFile]) -> list[Any]:
        """No two classes get one id, or one's predictions would be scored as the other's."""
        uses = self._uses[files[0].split]
        undeclared = (
            (self.class_names[label], own)
            for label, own in uses
            if own is not None and self.class_names[label] == placeholder(id_text(own))
        )
        offers = [pair for file in files for pair in self._declared(file, uses)]
        offers += undeclared
        # A class that these files lack takes its id from the others, if that is free here.
        others = sorted(self._files, key=lambda file: (file.split != files[0].split, _rank(file)))
        offers += [pair for file in others for pair in self._declared(file, uses)]
        ids: dict[str, Any] = {}
        owners: dict[str, str] = {}
        for name, own in offers:
            if owners.setdefault(id_text(own), name) == name:
                ids.setdefault(name, own)
        spare = 1 + max((int(text) for text in owners if is_int_text(text)), default=0)
        kind = str if offers and type(offers[0][1]) is str else int
        return [ids.get(name, kind(spare + label)) for label, name in enumerate(self.class_names)]

    def _declared(self, file: CocoFile, uses: Counter[tuple[int, Any]]) -> list[tuple[str, Any]]:
        """Most used first: Roboflow declares an unused parent that may share a class's name."""
        counts = {(self.class_names[label], id_text(own)): n for (label, own), n in uses.items()}
        tables = self._tables.get(file.path, {})
        # The keys of a JSON object are text, whatever the annotations have.
        keyed = type(tables.get("categories")) is dict and "id" not in tables["categories"]
        used = {id_text(own): own for _, own in uses} if keyed else {}
        pairs: dict[str, tuple[str, Any]] = {}
        for text, category in declared_categories(tables):
            pairs.setdefault(text, (name_of(text, category), used.get(text, category["id"])))
        order = sorted(pairs, key=lambda text: -counts.get((pairs[text][0], text), 0))
        return [pairs[text] for text in order]


def _rank(file: CocoFile) -> int:
    return 2 if file.task in ("captions", "image_info") else int(Kind.PANOPTIC in file.usual_for)


def _id_columns(dataset: Dataset, shard: Shard) -> list[tuple[Any, ...]]:
    return [row for batch in dataset.batches(shard, _COLUMNS) for row in _rows(batch)]


def _rows(table: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    objects = table["objects"]
    labels, ids = objects.field("category").to_pylist(), objects.field("category_id").to_pylist()
    shapes = zip(table["height"].to_pylist(), table["width"].to_pylist(), strict=True)
    uses = (list(zip(*pair, strict=True)) for pair in zip(labels, ids, strict=True))
    return zip(table["image_id"].to_pylist(), table["extra"].to_pylist(), shapes, uses, strict=True)
