"""One shard of a dataset of several sources: the rows that it had, and those that arrive."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from cocoshard.base.packed import Indices, Integers, Mask, Texts
from cocoshard.base.problems import Report
from cocoshard.base.progress import Advance
from cocoshard.base.text import listed, shown
from cocoshard.base.values import Record
from cocoshard.dataset.splicing import OldPictures
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.rows.arrays import indices, recast_batch, rows_of, to_values
from cocoshard.rows.claims import (
    CLAIMS,
    IMAGE_PART,
    OBJECTS,
    Claim,
    ImageClaims,
    Overlap,
    Overlaps,
    Traits,
    claims_to,
    digests_of,
    history_of,
    typed_row,
    without_picture,
)
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.image_header import has_same_shape
from cocoshard.rows.merged import to_merged, with_source_name
from cocoshard.rows.pairing import Outline, pair_objects
from cocoshard.rows.records import RowExtra
from cocoshard.rows.scaling import rescaled
from cocoshard.rules.editing import scale_dropped
from cocoshard.rules.prepare import SplitRows
from cocoshard.sources.source import PlacedBatch
from cocoshard.writing.echoes import Echo


@dataclass(frozen=True, eq=False)
class Slots:
    """Where one source's arriving rows go in a shard, and the ids that their objects may take."""

    places: Indices
    # Each row may give its new objects the ids from this one on.
    first_object_ids: Indices
    keeps_object_ids: bool
    # Whether each row has only a copy of the dataset's picture, such as an export gave out.
    are_copies: Mask
    # Whether the rows are the dataset's own, come back.
    is_echo: bool
    # The sources that may have overridden this one in format 2 with no record of that.
    overridden_by: frozenset[str]


@dataclass(frozen=True, eq=False)
class Schemas:
    """The dataset's schema, and those of the sources that it is the union of."""

    merged: pa.Schema
    # Each source's own: now, and in the old rows.
    own: dict[str, pa.Schema]
    old: dict[str, pa.Schema]
    # The name of the one source of old rows that `build` wrote, and that do not name it.
    built_source: str | None

    @property
    def has_text_ids(self) -> bool:
        return bool(self.merged.field("image_id").type == pa.string())

    def notes(self) -> Iterator[str]:
        """Notes on the columns that become text now, and on labels that lose their names."""
        known = _unnamed(self.merged, self.old)
        if unnamed := [c for c in _unnamed(self.merged, self.own) if c not in known]:
            yield (
                f"The sources do not agree on the feature of {listed(map(shown, unnamed))}, so "
                "only the values are kept. A label's number may mean another name in each source."
            )
        texts = (f.name for f in self.merged if f.type == pa.string() and f.name != "image_id")
        for column in texts:
            now, before = (
                {s.field(column).type: n for n, s in reversed(own.items()) if column in s.names}
                for own in (self.own, self.old)
            )
            if len(now) > 1 >= len(before):
                kinds = " and ".join(f"{kind} in {name}" for kind, name in reversed(now.items()))
                yield (
                    f"The column {shown(column)} is text, since it is {kinds}. An export gives "
                    "each its own values."
                )


def _unnamed(merged: pa.Schema, own: Mapping[str, pa.Schema]) -> list[str]:
    """The columns whose sources give them different features, which a field's metadata holds."""

    def fields(schema: pa.Schema) -> dict[str, pa.Field]:
        members = {f"objects.{m.name}": m for m in schema.field("objects").type}
        return {field.name: field for field in schema} | members

    sources = list(map(fields, own.values()))
    return [
        name
        for name, field in fields(merged).items()
        if not field.metadata and len({str(s[name].metadata) for s in sources if name in s}) > 1
    ]


@dataclass(frozen=True, eq=False)
class Merge:
    """How a shard's old rows meet those that arrive.

    A place is a position in the shard, and stands for one image. `rows/claims.py` makes its row
    of what each source says.
    """

    schemas: Schemas
    # The old rows take the first places. `touched` are those that gain or lose a source.
    old: StoredRows | None
    touched: Indices
    # The old rows' lines of the row index, as far as they are about their pictures.
    old_index: pa.Table
    slots: Mapping[str, Slots]
    traits: Mapping[str, Traits]
    class_names: Sequence[str]
    # The sources whose old claims go, unless an arriving row takes their place.
    replaced: frozenset[str]
    # One for each place.
    image_ids: Integers | Texts

    def apart(self) -> "tuple[Merge, OldPictures] | None":
        """`StoredRows.apart` for the old rows, if nothing but tables comes or goes."""
        tables = {name for name, own in self.traits.items() if not own.has_pictures}
        if not (self.old and tables.issuperset([*self.slots, *self.replaced])):
            return None
        found = self.old.apart(self.old_index)
        return found and (replace(self, old=found[0]), found[1])

    def batches(
        self,
        arriving: Mapping[str | None, SplitRows],
        report: Report,
        overlaps: Overlaps,
        advance: Advance,
    ) -> Iterator[pa.RecordBatch]:
        """Stream the old rows beside each source's arriving ones, in the order of their places."""
        streams = [self._arriving_batches(name, arriving[name], report) for name in self.slots]
        done = 0
        for end, (old, *arrived) in _in_step([self._old_batches(), *streams]):
            window = _Window(self, old, overlaps)
            for name, placed in zip(self.slots, arrived, strict=True):
                if placed:
                    window.receive(name, *placed, arriving[name].source_rows.images.has_table_row)
            if (batch := window.batch()) is not None:
                yield batch
            advance(end - done)
            done = end
        advance(len(self.image_ids) - done)

    def _old_batches(self) -> Iterator[PlacedBatch]:
        if self.old is None:
            return
        self.old.require_whole()
        start = 0
        for batch in self.old.batches_with_claims():
            places, start = np.arange(start, start + len(batch)), start + len(batch)
            name = self.schemas.built_source
            yield places, with_source_name(batch, name) if name else batch

    def _arriving_batches(
        self, name: str, rows: SplitRows, report: Report
    ) -> Iterator[PlacedBatch]:
        for positions, batch in rows.read(lambda problem: report(replace(problem, source=name))):
            yield self.slots[name].places[positions], batch


def _in_step(
    streams: Sequence[Iterator[PlacedBatch]],
) -> Iterator[tuple[int, list[PlacedBatch | None]]]:
    """All that each stream has before some place, for one such place after another."""
    heads = [next(stream, None) for stream in streams]
    while any(heads):
        end, parts = 1 + min(int(head[0][-1]) for head in heads if head), list[PlacedBatch | None]()
        for number, head in enumerate(heads):
            cut = int(np.searchsorted(head[0], end)) if head else 0
            parts.append((head[0][:cut], head[1].slice(0, cut)) if head and cut else None)
            if head and cut:
                rest = (head[0][cut:], head[1].slice(cut))
                heads[number] = rest if len(rest[0]) else next(streams[number], None)
        yield end, parts


@dataclass
class _Image:
    """An image that more than one row speaks of."""

    claims: ImageClaims
    # A row that has its picture, with its size and the `extra` that says where it is from.
    picture: Record
    # The source that its stored row is from, and those whose rows of it have arrived.
    old_owner: str
    heard: set[str] = field(default_factory=set)

    @property
    def data(self) -> bytes | None:
        """None while only a table has spoken of a new image."""
        return (self.picture["image"] or {}).get("bytes")

    @property
    def size(self) -> tuple[int, int]:
        return self.picture["width"], self.picture["height"]


class _Window:
    """Merges one run of places. Only an image that two rows speak of is taken out of Arrow."""

    def __init__(self, merge: Merge, old: PlacedBatch | None, overlaps: Overlaps) -> None:
        self._merge, self._schema, self._overlaps = merge, merge.schemas.merged, overlaps
        self._finished: list[PlacedBatch] = []
        self._images: dict[int, _Image] = {}
        if old:
            self._take_old(*old)

    def _take_old(self, places: Indices, stored: pa.RecordBatch) -> None:
        merge = self._merge
        is_touched = np.isin(places, merge.touched)
        if not is_touched.all():
            rest = stored.filter(~is_touched) if is_touched.any() else stored
            rest = recast_batch(rest, self._schema).append_column(CLAIMS, rest[CLAIMS])
            self._finished.append((places[~is_touched], rest))
        arriving = defaultdict(set)
        for name, slots in merge.slots.items():
            for place in np.intersect1d(slots.places, places).tolist():
                arriving[place].add(name)
        rows = rows_of(stored.filter(is_touched))
        for place, row in zip(places[is_touched].tolist(), rows, strict=True):
            owner, history = row[SOURCE_NAME], row.pop(CLAIMS)
            row = typed_row(row, self._schema)
            is_merged = OBJECTS in (RowExtra.parse(row["extra"]).borrowed or ())
            merging = owner if is_merged and owner in arriving[place] else None
            claims = self._claims(claims_to(row, history, self._schema), merging)
            # A source that no longer has the image lets go of it before any other arrives.
            claims.withdraw(merge.replaced - arriving[place])
            self._images[place] = _Image(claims, row, owner)

    def _claims(self, claims: list[Claim], merging: str | None = None) -> ImageClaims:
        return ImageClaims(claims, self._merge.traits, self._merge.class_names, merging)

    def receive(
        self, source: str, places: Indices, own: pa.RecordBatch, has_table_rows: Mask
    ) -> None:
        """Take some of a source's arriving rows."""
        merge, slots = self._merge, self._merge.slots[source]
        own = own.select(merge.schemas.own[source].names)
        positions = np.searchsorted(slots.places, places)
        images = [self._images.get(place) for place in places.tolist()]
        were_overridden = _were_overridden(source, own, images, slots.overridden_by)
        are_copies = slots.are_copies[positions] | were_overridden
        sizes = _sizes_to_take(source, own, images, are_copies)
        given = list(zip(own["width"].to_pylist(), own["height"].to_pylist(), strict=True))
        own = rescaled(own, sizes) if sizes else own
        object_ids = _object_ids(source, own, images, slots, positions)
        image_ids = list(merge.image_ids.take(places))
        batch = to_merged(own, source, self._schema, image_ids, object_ids)
        others = [other.places for name, other in merge.slots.items() if name != source]
        is_shared = np.isin(places, np.concatenate([indices(self._images), *others]))
        if not is_shared.all():
            alone = batch.filter(~is_shared) if is_shared.any() else batch
            alone = alone.append_column(CLAIMS, pa.nulls(len(alone), pa.large_string()))
            self._finished.append((places[~is_shared], alone))
        numbers = np.flatnonzero(is_shared).tolist()
        for number, row in zip(numbers, rows_of(batch.filter(is_shared)), strict=True):
            image = self._images.setdefault(
                int(places[number]), _Image(self._claims([]), row, source)
            )
            borrowed = [OBJECTS] if number in sizes else []
            if borrowed or are_copies[number] or _would_unscrub(row, image):
                row = _from_picture(row, image.picture)
                borrowed.append(IMAGE_PART)
            elif row["image"] and row["image"]["bytes"] != image.data:
                self._change_picture(image, row)
            has_table_row = bool(has_table_rows[positions[number]])
            row = without_picture(row)
            if were_overridden[number]:
                image.claims.put_under(row)
            echo = Echo(row, given[number], own.schema, self._schema, merge.traits[source].format)
            echoes = echo.repeats if slots.is_echo else None
            for overlap in image.claims.receive(row, has_table_row, echoes, borrowed):
                self._overlaps.add(overlap)
            image.heard.add(source)

    def _change_picture(self, image: _Image, row: Record) -> None:
        """Give an image an arriving row's picture, and fit the other claims to it."""
        image.picture = row
        for claim in image.claims.claims:
            if not claim.row["image"]:
                continue
            old_size = claim.row["width"], claim.row["height"]
            if not has_same_shape(old_size, image.size):
                # The picture has turned, and these annotations cannot come back onto it.
                claim.digests = claim.digests or digests_of(claim, self._merge.class_names)
                claim.row |= {"width": row["width"], "height": row["height"]}
            elif old_size != image.size:
                scale_dropped(claim, image.size, self._schema)
                batch = pa.RecordBatch.from_pylist([claim.row], self._schema)
                (claim.row,) = rows_of(rescaled(batch, {0: image.size}))
            claim.row = _from_picture(claim.row, row)
            claim.borrowed = sorted({*claim.borrowed, IMAGE_PART, OBJECTS})

    def batch(self) -> pa.RecordBatch | None:
        rows = {place: row for place, image in self._images.items() if (row := self._row(image))}
        parts = list(self._finished)
        if rows:
            schema = self._schema.append(pa.field(CLAIMS, pa.large_string()))
            parts.append((indices(rows), pa.RecordBatch.from_pylist(list(rows.values()), schema)))
        if not parts:
            return None
        order = np.argsort(np.concatenate([places for places, _ in parts]))
        batch = pa.concat_batches([batch for _, batch in parts]) if parts[1:] else parts[0][1]
        return batch if (np.diff(order) > 0).all() else batch.take(order)

    def _row(self, image: _Image) -> Record | None:
        claims, picture = image.claims, image.picture
        claims.withdraw(self._merge.replaced - image.heard)
        owner = claims.owner()
        if owner and owner.digests and owner.source != image.old_owner:
            self._overlaps.add(
                Overlap("unknown", image.old_owner, owner.source, picture["file_name"])
            )
            return None
        if (row := claims.row()) is None:
            return None
        row = typed_row(row, self._schema, must_fit=True)
        file = row["image"] | {"bytes": picture["image"]["bytes"]}
        return row | {"image": file, CLAIMS: history_of(claims.claims)}


def _were_overridden(
    source: str, own: pa.RecordBatch, images: Sequence[_Image | None], by: frozenset[str]
) -> Mask:
    """Which rows may be ones that format 2 let go of. Taken as new, they would undo a review."""
    found = np.zeros(len(images), np.bool_)
    for row, image in enumerate(images if by else ()):
        sources = {claim.source for claim in image.claims.claims} if image else set()
        if image and source not in sources and sources & by:
            extras = own["extra"][row].as_py(), image.picture["extra"]
            found[row] = any(RowExtra.parse(extra).original for extra in extras)
    return found


def _sizes_to_take(
    source: str, own: pa.RecordBatch, images: Sequence[_Image | None], are_copies: Mask
) -> dict[int, tuple[int, int]]:
    """The stored picture's size, for each row whose annotations are to be scaled to it.

    Otherwise a row's picture takes the stored one's place, as after another `--max-side`.
    """
    found = {}
    sizes = zip(own["width"].to_pylist(), own["height"].to_pylist(), strict=True)
    for row, (image, size) in enumerate(zip(images, sizes, strict=True)):
        if (
            image
            and image.data
            and size[0]
            and size != image.size
            and has_same_shape(size, image.size)
        ):
            claim = image.claims.of(source)
            if are_copies[row] or (claim and claim is not image.claims.owner()):
                found[row] = image.size
    return found


def _would_unscrub(row: Record, image: _Image) -> bool:
    """Whether a row brings the original of a picture that another source has had scrubbed."""
    is_shared = any(claim.source != row[SOURCE_NAME] for claim in image.claims.claims)
    if not (is_shared and row["image"] and (row["width"], row["height"]) == image.size):
        return False
    ours, theirs = (RowExtra.parse(own["extra"]).unscrubbed for own in (row, image.picture))
    return bool(theirs and not ours)


def _from_picture(row: Record, picture: Record) -> Record:
    """A row whose `extra` says of its image what another row's does, which has the bytes."""
    extra, theirs = RowExtra.parse(row["extra"]), RowExtra.parse(picture["extra"])
    extra.exif, extra.original, extra.unscrubbed = theirs.exif, theirs.original, theirs.unscrubbed
    return row | {"extra": extra.encode()}


def _object_ids(
    source: str,
    own: pa.RecordBatch,
    images: Sequence[_Image | None],
    slots: Slots,
    positions: Indices,
) -> list[list[Any]]:
    """The dataset's ids for some rows' objects. One that is annotated again keeps its id."""
    names = ("id", "category", "bbox", "iscrowd") if any(images) else ("id",)
    members = {name: to_values(own["objects"].field(name)) for name in names}
    firsts, found = slots.first_object_ids[positions].tolist(), []
    for row, (image, own_ids) in enumerate(zip(images, members["id"], strict=True)):
        if slots.keeps_object_ids and len(set(own_ids)) == len(own_ids):
            found.append(own_ids)
            continue
        known, fresh = {}, count(firsts[row])
        if image:
            new = {name: values[row] for name, values in members.items()}
            if image.data and (width := own["width"][row].as_py()) and width != image.size[0]:
                new["bbox"] = [[n * image.size[0] / width for n in box] for box in new["bbox"]]
            known = _known_ids(image.claims, source, new, slots.is_echo)
        found.append([known[n] if n in known else next(fresh) for n in range(len(own_ids))])
    return found


def _known_ids(claims: ImageClaims, source: str, new: Record, is_echo: bool) -> dict[int, Any]:
    """By an arriving object's place, the id that it has in the dataset already."""

    def outlines(objects: Record, ids: Iterable[Any] = ()) -> list[Outline]:
        # A crowd is not the object that is drawn over it.
        labels = zip(objects["category"], map(bool, objects["iscrowd"]), strict=True)
        # An export's boxes come back with noise in their last digits.
        boxes = [[round(n, 1) + 0.0 for n in box] if is_echo else box for box in objects["bbox"]]
        return list(map(Outline, labels, boxes, chain(ids, repeat(None))))

    known: dict[int, Any] = {}

    def pair(old: Record, theirs: list[Outline], ours: list[Outline]) -> None:
        """Give the objects that have no id yet those of `old` that are still free."""
        taken = set(known.values())
        free = [n for n, number in enumerate(old["id"]) if number not in taken]
        rest = [place for place in range(len(ours)) if place not in known]
        pairs = pair_objects([theirs[n] for n in free], [ours[place] for place in rest])
        known.update((rest[place], old["id"][free[n]]) for place, n in pairs.items())

    visible = claims.visible()
    shown = {name: [found[name] for found in visible] for name in new}
    # A source's own ids say something only of its own objects.
    if (claim := claims.of(source)) and not claim.digests:
        earlier = claim.row["objects"]
        own_ids = (RowExtra.parse(claim.row["extra"]).ids or {}).get("objects", earlier["id"])
        # Many tools number anew, and a wrong pair would hide the other source's object of that id.
        others = (other for other in claims.claims if other is not claim)
        shared = {number for other in others for number in other.row["objects"]["id"]}
        own_ids = [
            None if n in shared else own for n, own in zip(earlier["id"], own_ids, strict=False)
        ]
        if shared and sorted(outlines(earlier)) != sorted(outlines(new)):
            # A box that another source has put in the row is that object, whatever this one had.
            had = set(zip(earlier["id"], map(tuple, earlier["bbox"]), strict=True))
            boxes = {
                tuple(outline.box): found["id"]
                for found, outline in zip(visible, outlines(shown), strict=True)
                if (found["id"], tuple(found["bbox"])) not in had
            }
            for place, outline in enumerate(outlines(new)):
                if tuple(outline.box) in boxes:
                    known[place] = boxes.pop(tuple(outline.box))
        pair(earlier, outlines(earlier, own_ids), outlines(new, new["id"]))
    if visible and len(known) < len(new["id"]):
        # An export may still have the dataset's ids. They may agree by chance, so the class must.
        ids = [zip(own["id"], own["category"], strict=True) for own in (shown, new)]
        pair(shown, outlines(shown, ids[0] if is_echo else ()), outlines(new, ids[1]))
    return known
