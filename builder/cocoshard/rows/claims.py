"""What each source says of one image, and the row that all of that makes.

A row has *parts*: its objects, its captions, its panoptic data, and each of its cells. A source
speaks only of the parts that it has, and each part goes to the source that changed it last.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from cocoshard.base.text import shown
from cocoshard.base.values import Record, digest, dumps, loads, same, without
from cocoshard.rows.arrays import BLANKS, OBJECT_LISTS, InexactError, as_type
from cocoshard.rows.columns import OBJECT_COLUMNS, ROW_COLUMNS, SOURCE_NAME
from cocoshard.rows.records import RowExtra, edit_patches, without_label_file

OnOverlap: TypeAlias = Literal["merge", "replace"]
# Whether an arriving row says of a part what an export makes of another row.
Echoes: TypeAlias = Callable[[Record, str], bool]
OBJECTS, CAPTIONS, SEGMENTS, IMAGE_PART = "objects", "captions", "segments", "image"
# While rows are on their way to a shard, this column has their claims as JSON. It is stored apart.
CLAIMS = "\0claims"
PART_COLUMNS = {CAPTIONS: ("captions", "caption_ids"), SEGMENTS: ("segments", "panoptic_mask")}
# A mask's area is its own, and an RLE's size may be in `extra`.
_SHAPE_MEMBERS = {
    "masks": ("segmentation", "rle", "area", "extra"),
    "keypoints": ("keypoints", "num_keypoints"),
    "crowds": ("iscrowd",),
}
# Ids, and what follows from other members, say nothing of whether annotations have changed.
_NOT_COMPARED = ("id", "category", "category_id", "num_keypoints", "extra")
# Tools round a box to whole pixels, and that does not make it another.
_SAME_BOX_PIXELS = 0.51
_WHOLE = "object"
# The key under which a visible object names its source.
_FROM = "\0source"
# The key that marks an object which is in no row, and only hands on its shapes.
_IS_DROPPED = "\0dropped"


@dataclass(frozen=True)
class Traits:
    """What a source has anywhere, which tells its silence about an image from a denial."""

    # The parts that it speaks of, and those of them for which a blank cell is an answer.
    parts: frozenset[str]
    table_columns: frozenset[str]
    has_pictures: bool
    # The indices of the classes that it declares.
    classes: frozenset[int]
    has_masks: bool
    has_keypoints: bool
    has_crowds: bool
    on_overlap: OnOverlap | None
    format: str

    def key(self) -> object:
        """A value that differs whenever the rows that the source shares would."""
        shapes = [self.has_masks, self.has_keypoints, self.has_crowds]
        return self.on_overlap and [self.on_overlap, sorted(self.classes), shapes]


class Claim(msgspec.Struct, omit_defaults=True):
    """What one source says of an image."""

    # The dataset's row if no other source had the image, without the image's bytes.
    row: Record
    # For each part that it speaks of, a number that is higher the later the part last changed.
    turns: dict[str, int]
    # The parts that are not as its files have them, such as cells from its earlier table.
    borrowed: list[str] = []
    # Where the history was left behind, `row` only stands in for the claim, and these digests of
    # its objects and its other parts are all that is known.
    digests: list[str] = []
    # Under "merge", what stays of each earlier object: the whole, some shapes, or nothing. It is
    # decided once, so that no later renaming or new class takes an object from an unchanged image.
    kept: dict[str, list[str]] = {}
    # Its objects that a curation dropped, where another source has the box under a class that
    # stays. A merge still takes their shapes. They are lists by member, as in a row.
    dropped: Record = {}

    @property
    def source(self) -> str:
        return str(self.row[SOURCE_NAME])

    @classmethod
    def of(cls, row: Record, turn: int) -> "Claim":
        """The claim that speaks of all that a row has."""
        parts = (part for part in parts_of(row) if part == OBJECTS or _has(row, part))
        return cls(row, dict.fromkeys(parts, turn))

    def keep_dropped(self, edited: Record, staying: Sequence[Record]) -> None:
        """Keep each object that the `edited` claim lacks, if one of `staying` has its box."""
        own, left = objects_in(self.row[OBJECTS]), set(edited[OBJECTS]["id"])
        gone = [found for found in own if found["id"] not in left]
        if twins := [gone[place] for place in _twins(gone, staying, self.row)]:
            twins += objects_in(self.dropped)
            self.dropped = {name: [found[name] for found in twins] for name in self.row[OBJECTS]}


@dataclass
class Overlap:
    """What one source does to another's annotations, counted over some images."""

    # "overrides", or a loss: "classes", "everything" or "shapes". "unknown" is a source that
    # would come back, and whose annotations are not at hand.
    kind: str
    source: str
    other: str
    example: str
    images: int = 1
    objects: int = 0
    # Of the classes, or of the shapes, that would be lost.
    names: set[str] = field(default_factory=set)


class Overlaps(dict[tuple[str, str, str], Overlap]):
    def add(self, found: Overlap) -> None:
        known = self.setdefault((found.kind, found.source, found.other), found)
        if known is not found:
            known.images += found.images
            known.objects += found.objects
            known.names |= found.names


class ImageClaims:
    """All the claims to one image."""

    def __init__(
        self,
        claims: list[Claim],
        traits: Mapping[str, Traits],
        class_names: Sequence[str],
        merging: str | None = None,
    ) -> None:
        """`merging` is a source whose objects stand beside others' in the row, until it arrives."""
        self._merging = merging
        self.claims, self._traits, self._class_names = claims, traits, class_names

    def of(self, source: str) -> Claim | None:
        return next((claim for claim in self.claims if claim.source == source), None)

    def withdraw(self, sources: Iterable[str]) -> None:
        gone = set(sources)
        self.claims = [claim for claim in self.claims if claim.source not in gone]

    def put_under(self, row: Record) -> None:
        """Take a row as what its source said before all the others spoke, so that none changes."""
        claim, spoken = Claim.of(row, 0), {part for own in self.claims for part in own.turns}
        claim.turns = {part: 0 for part in claim.turns if part in spoken}
        self.claims.insert(0, claim)

    def owner(self) -> Claim | None:
        """The claim that last gave the image its objects, or else any that has the picture."""
        holders = [claim for claim in self.claims if self._traits[claim.source].has_pictures]
        return max(reversed(holders), key=self._objects_turn, default=None)

    def _objects_turn(self, claim: Claim) -> int:
        speaks = OBJECTS in self._traits[claim.source].parts
        return claim.turns.get(OBJECTS, -1) if speaks else -1

    def receive(
        self, row: Record, has_table_row: bool, echoes: Echoes | None, borrowed: Sequence[str]
    ) -> Iterator[Overlap]:
        """Take a source's row in place of its earlier one, and yield what that does to others.

        An *echo* is the dataset's own row coming back, which claims only what it changes.
        `echoes` is given for one.
        """
        source, traits = row[SOURCE_NAME], self._traits[row[SOURCE_NAME]]
        before, owner, earlier = self.visible(), self.owner(), self.of(source)
        current = self.row() if echoes else None
        turn = 1 + max((n for claim in self.claims for n in claim.turns.values()), default=0)
        claim = Claim(row, {}, list(borrowed))
        for part in parts_of(row):
            is_blank_cell = has_table_row and part in traits.table_columns
            if part in traits.parts and (part == OBJECTS or is_blank_cell or _has(row, part)):
                if (
                    echoes
                    and current
                    and (self._is_same(current, row, part) or echoes(current, part))
                ):
                    claim.turns[part] = earlier.turns.get(part, 0) if earlier else 0
                    is_scaled = earlier is owner and OBJECTS in borrowed and part in OBJECT_LISTS
                    if is_scaled and current[part]["id"] == row[part]["id"]:
                        claim.row = claim.row | _columns(current, part)  # Scaling blurs them.
                elif not (earlier and self._repeats(earlier, row, part)):
                    claim.turns[part] = turn
                elif (
                    earlier.digests
                    and part != OBJECTS
                    and not self._is_same(earlier.row, row, part)
                ):
                    claim.turns[part] = 0  # Another source has overridden it since.
                elif part in earlier.turns:
                    claim.turns[part] = earlier.turns[part]
            elif earlier and _stays(earlier, part, traits):
                claim.row = claim.row | _columns(earlier.row, part)
                claim.turns[part] = earlier.turns[part]
                claim.borrowed.append(part)
        if earlier and earlier.turns.get(OBJECTS) == claim.turns.get(OBJECTS):
            claim.kept, claim.dropped = earlier.kept, earlier.dropped
        # A claim that says nothing new keeps its place, or a touched export would make a version.
        is_repeated = earlier and earlier.turns == claim.turns
        place = self.claims.index(earlier) if earlier and is_repeated else len(self.claims)
        self.withdraw([source])
        self.claims.insert(place, claim)
        self._merging = None if self._merging == source else self._merging
        if self.owner() is not claim or OBJECTS not in claim.turns:
            return
        foreign = [found for found in before if found[_FROM] != source]
        if traits.on_overlap is None:
            yield from self._losses(foreign, claim)
        said = partial(_essence, class_names=self._class_names)
        if owner and owner.source != source and said(before) != said(self.visible()):
            yield Overlap("overrides", source, owner.source, row["file_name"])

    def _repeats(self, earlier: Claim, row: Record, part: str) -> bool:
        """Whether a source says of a part what it said before."""
        if earlier.digests:
            own = digests_of(Claim.of(row, 0), self._class_names)
            return earlier.digests[part != OBJECTS] == own[part != OBJECTS]
        return self._is_same(earlier.row, row, part)

    def _is_same(self, a: Record, b: Record, part: str) -> bool:
        return same(_value(a, part, self._class_names), _value(b, part, self._class_names))

    def visible(self) -> list[Record]:
        """The row's objects, each with the name of the source that it is from."""
        visible: list[Record] = []
        for claim in sorted(self.claims, key=self._objects_turn):
            if self._objects_turn(claim) >= 0:
                dropped = [found | {_IS_DROPPED: True} for found in objects_in(claim.dropped)]
                own = [o | {_FROM: claim.source} for o in objects_in(claim.row[OBJECTS]) + dropped]
                traits = self._traits[claim.source]
                is_merged = traits.on_overlap == "merge" or claim.source == self._merging
                visible = _merged(visible, own, traits, claim) if is_merged else own
        return [found for found in visible if _IS_DROPPED not in found]

    def _losses(self, earlier: Sequence[Record], claim: Claim) -> Iterator[Overlap]:
        """What a claim would take from other sources' objects without speaking of it."""
        own, traits = objects_in(claim.row[OBJECTS]), self._traits[claim.source]
        twins, lost = _twins(earlier, own, claim.row), Overlaps()
        for place, found in enumerate(earlier):
            name = {self._class_names[found["category"]]}
            if not own:
                kind, names = "everything", name
            elif place not in twins and found["category"] not in traits.classes:
                kind, names = "classes", name
            elif not (names := set(_unspoken_shapes(found, traits))):
                continue
            else:
                kind = "shapes"
            example = claim.row["file_name"]
            lost.add(Overlap(kind, claim.source, found[_FROM], example, 0, 1, names))
        for overlap in lost.values():
            overlap.images = 1
            yield overlap

    def row(self) -> Record | None:
        """The image's row without its bytes. None if no source has the picture any more."""
        if (owner := self.owner()) is None:
            return None
        row, borrowed = dict(owner.row), list(owner.borrowed)
        extra = RowExtra.parse(row["extra"])
        visible = self.visible()
        if any(found[_FROM] != owner.source for found in visible):
            row[OBJECTS] = {name: [found[name] for found in visible] for name in row[OBJECTS]}
            borrowed.append(OBJECTS)
            if extra.ids and OBJECTS in extra.ids:
                own_ids = extra.ids[OBJECTS]
                extra.ids[OBJECTS] = [*own_ids, *row[OBJECTS]["id"][len(own_ids) :]]
        for part in parts_of(row)[1:]:
            speakers = [claim for claim in self.claims if part in claim.turns]
            last = max(reversed(speakers), key=lambda claim: claim.turns[part], default=owner)
            if last is not owner and not self._is_same(last.row, row, part):
                row |= _columns(last.row, part)
                borrowed.append(part)
                if extra.image:  # A patch may have the cell that is overridden.
                    extra.image = edit_patches(extra.image, partial(without, keys=[part]))
        # Patches belong to the files of the source that they came from.
        extra.captions = None if CAPTIONS in borrowed else extra.captions
        extra.panoptic = None if SEGMENTS in borrowed else extra.panoptic
        extra.borrowed = sorted(set(borrowed)) or None
        ranked = sorted(self.claims, key=lambda claim: (claim is owner, self._objects_turn(claim)))
        extra.claims = stubs_of(ranked, self._class_names)
        # LabelMe's own fields are cells, so its file may have one too.
        traits = self._traits[owner.source]
        in_file = (traits.parts - traits.table_columns - {OBJECTS}).intersection(borrowed)
        return row | {"extra": without_label_file(extra.encode()) if in_file else extra.encode()}


def parts_of(columns: Iterable[str]) -> list[str]:
    """The parts that a row or a schema has, the objects first."""
    names = list(columns)
    cells = (n for n in names if n not in ROW_COLUMNS and n not in (SOURCE_NAME, CLAIMS))
    return [OBJECTS, *(part for part in PART_COLUMNS if part in names), *cells]


def claims_to(row: Record, history: str | None, schema: pa.Schema) -> list[Claim]:
    """The claims to a stored row, in this schema. Without `history` the row stands in for them."""
    if history:
        claims = msgspec.convert(loads(history), list[Claim])
        for claim in claims:
            claim.row = typed_row(claim.row, schema)
            claim.dropped = claim.dropped and typed_row({OBJECTS: claim.dropped}, schema)[OBJECTS]
        return claims
    extra = RowExtra.parse(row["extra"])
    stubs, borrowed, extra.claims, extra.borrowed = extra.claims, extra.borrowed, None, None
    row = without_picture(row) | {"extra": extra.encode()}
    claims = []
    for turn, (source, *digests) in enumerate(stubs or [[row[SOURCE_NAME]]], 1):
        claims.append(claim := Claim.of(row | {SOURCE_NAME: source}, turn))
        claim.borrowed, claim.digests = list(borrowed or ()), digests
    return claims


def history_of(claims: Sequence[Claim]) -> str | None:
    """The claims as JSON. A lone claim needs none, since it is the row."""
    return dumps(msgspec.to_builtins(claims), sort_keys=True) if len(claims) > 1 else None


def stubs_of(claims: Sequence[Claim], class_names: Sequence[str]) -> list[list[str]] | None:
    """What a row publishes of its claims, of which the owner's is the last: names and digests."""
    if len(claims) < 2:
        return None
    return [[claim.source, *(claim.digests or digests_of(claim, class_names))] for claim in claims]


def digests_of(claim: Claim, class_names: Sequence[str]) -> list[str]:
    """Of a claim's objects, and of its other parts."""
    row, (_, *others) = claim.row, parts_of(claim.row)
    own = (part for part in others if _has(row, part) and part not in claim.borrowed)
    said = {part: _value(row, part, class_names) for part in own}
    values = _value(row, OBJECTS, class_names), dumps(msgspec.to_builtins(said), sort_keys=True)
    return [digest(value)[:12] for value in values]


def without_picture(row: Record) -> Record:
    return row | {"image": row["image"] and {"bytes": None, "path": row["image"]["path"]}}


def typed_row(row: Record, schema: pa.Schema, must_fit: bool = False) -> Record:
    """A row with a schema's columns and types, from JSON or from another schema.

    A value that its column no longer holds stays as it is, since its source may be replacing it.
    With `must_fit`, the column must become text.
    """
    typed = {}
    for column in schema:
        name, value = column.name, row.get(column.name, BLANKS.get(column.name))
        if name not in OBJECT_LISTS:
            typed[name] = _typed(value, column.type, name, must_fit)
            continue
        lists, typed[name] = value or {}, {}
        for member in column.type:
            key = f"{name}.{member.name}"
            items = lists.get(member.name, [BLANKS.get(key)] * len(lists.get("id", ())))
            is_fixed = member.name in OBJECT_COLUMNS and member.name not in ("id", "category_id")
            typed[name][member.name] = (
                items if is_fixed else _typed(items, member.type, key, must_fit)
            )
    return typed


def _typed(value: Any, kind: pa.DataType, column: str, must_fit: bool) -> Any:
    with suppress(InexactError, ValueError, TypeError, AttributeError):
        typed = as_type(value, kind)
        if not (type(value) is float and type(typed) is int and typed != value):
            return typed
    if must_fit:
        raise InexactError(f"The column {shown(column)} cannot hold {shown(value)}.", column)
    return value


def _stays(earlier: Claim, part: str, traits: Traits) -> bool:
    """Whether a source's earlier part stays, now that it says nothing of it for this image.

    Captions and panoptic data go if it still has some for other images.
    """
    if part == OBJECTS or part not in earlier.turns:
        return False
    return part not in PART_COLUMNS or part not in traits.parts


def _has(row: Record, part: str) -> bool:
    if part == SEGMENTS:
        return bool(row["panoptic_mask"] or row[SEGMENTS]["id"])
    return bool(row[part]) if part == CAPTIONS else row[part] is not None


def _columns(row: Record, part: str) -> Record:
    return {name: row[name] for name in PART_COLUMNS.get(part, [part])}


def _value(row: Record, part: str, class_names: Sequence[str]) -> Any:
    """What a row says of a part, whatever its ids and the order of its objects."""
    if part not in OBJECT_LISTS:
        return row[part]
    essence = _essence(objects_in(row[part]), class_names)
    return essence if part == OBJECTS else [essence, (row["panoptic_mask"] or {}).get("bytes")]


def _essence(objects: Sequence[Record], class_names: Sequence[str]) -> list[str]:
    def said(found: Record) -> str:
        members = {k: v for k, v in found.items() if k not in (*_NOT_COMPARED, _FROM)}
        # A picture that is shrunk and scaled back leaves noise in the last digits.
        members |= {
            "bbox": [round(n, 2) for n in found["bbox"]],
            "area": round(found["area"] or 0, 0),
        }
        present = {key: value for key, value in members.items() if value not in (None, [])}
        return dumps([class_names[found["category"]], msgspec.to_builtins(present)], sort_keys=True)

    return sorted(map(said, objects))


def objects_in(lists: Record) -> list[Record]:
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _unspoken_shapes(found: Record, traits: Traits) -> Iterator[str]:
    """What an object has, and a source has nowhere."""
    if (found.get("segmentation") or found.get("rle")) and not traits.has_masks:
        yield "masks"
    if found.get("keypoints") and not traits.has_keypoints:
        yield "keypoints"
    if found["iscrowd"] and not traits.has_crowds:
        yield "crowds"


def _twins(earlier: Sequence[Record], later: Sequence[Record], row: Record) -> dict[int, int]:
    """For each earlier object whose box a later one has, that one's place.

    Some formats cut a box at the image's edge, so only what is inside counts.
    """
    if not (earlier and later):
        return {}

    def corners(objects: Sequence[Record]) -> Any:
        boxes = np.array([found["bbox"] for found in objects])
        boxes[:, 2:] += boxes[:, :2]
        return boxes.clip(0, [row["width"], row["height"]] * 2)

    theirs = corners(later)
    pairs = [
        (earlier[a]["category"] != later[b]["category"], a, b)
        for a, box in enumerate(corners(earlier))
        for b in np.flatnonzero(np.abs(theirs - box).max(1) <= _SAME_BOX_PIXELS).tolist()
    ]
    twins: dict[int, int] = {}
    taken = set()
    for _, a, b in sorted(pairs):
        if a not in twins and b not in taken:
            twins[a] = b
            taken.add(b)
    return twins


def _merged(
    earlier: Sequence[Record], later: list[Record], traits: Traits, claim: Claim
) -> list[Record]:
    """A claim's objects, with what the earlier ones have of which it does not speak."""
    twins, ids, kept = _twins(earlier, later, claim.row), {found["id"] for found in later}, []
    for place, found in enumerate(earlier):
        unspoken = list(_unspoken_shapes(found, traits))
        if place not in twins:
            is_unspoken = (
                not later or "crowds" in unspoken or found["category"] not in traits.classes
            )
            # One with a later object's id is that object, since moved or relabelled.
            unspoken = [_WHOLE] if is_unspoken and found["id"] not in ids else []
        stays = claim.kept.setdefault(f"{found[_FROM]}/{found['id']}", unspoken)
        if stays == [_WHOLE]:
            kept.append(found)
        elif stays and place in twins:
            members = (name for shape in stays for name in _SHAPE_MEMBERS[shape] if name in found)
            later[twins[place]] |= {name: found[name] for name in (*members, _FROM)}
    return [*later, *kept]
