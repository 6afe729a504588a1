"""What a curation does to each batch: relabelling, dropping objects, and shrinking images.

The edits reach `extra` too, so that an export gives the curated records.
"""

import io
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from cocoshard.base.options import Curation
from cocoshard.base.packed import Indices, Mask
from cocoshard.base.problems import Code, Problem, Report, ignore_problem, image_called
from cocoshard.base.values import Record, id_text
from cocoshard.rows.arrays import OBJECT_LISTS, ObjectLists, as_type, indices, rows_of, with_columns
from cocoshard.rows.claims import (
    CLAIMS,
    OBJECTS,
    Claim,
    claims_to,
    history_of,
    objects_in,
    stubs_of,
    without_picture,
)
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rows.image_header import open_any_size
from cocoshard.rows.records import (
    RowExtra,
    default_source_split,
    edit_object_extra,
    to_int,
    without_label_file,
)
from cocoshard.rows.scaling import colour_ids, forget_segments, rescaled
from cocoshard.rows.scrubbing import Scrubber
from cocoshard.rules.classes import Merges, Subset, new_name
from cocoshard.rules.shrinking import shrunk
from cocoshard.rules.withdrawing import edited_sources
from cocoshard.sources.source import Images, Source, picked

# By an image's split and name in its source: how large its boxes are beside those that the dataset
# has judged. It is less than 1 where an export has shrunk the picture.
BoxScales: TypeAlias = Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class Curator:
    """One curation, for rows whose label map is `class_names`."""

    curation: Curation
    class_names: tuple[str, ...]
    merges: Merges
    box_scales: BoxScales = field(default_factory=dict, repr=False)

    def edit(
        self,
        batch: pa.RecordBatch,
        subsets: Sequence[Subset],
        class_names: Sequence[str],
        counts: Counter[tuple[str, str]] | None = None,
    ) -> pa.RecordBatch:
        """The rows with this other label map. `subsets` has each row's key in `merges`.

        `counts` gets the objects and images that each option changed.
        """
        keeps_indices = tuple(class_names[: len(self.class_names)]) == self.class_names
        if keeps_indices and not self.curation.edits_rows:
            return batch
        places = {name: index for index, name in enumerate(class_names)}
        names = [new_name(name, self.curation) for name in self.class_names]
        labels = indices(-1 if name is None else places[name] for name in names)
        renames = {old for old, new in self.curation.rename if old != new}
        is_renamed = np.array([name in renames for name in self.class_names], np.bool_)
        columns: dict[str, Any] = {}
        touched: dict[str, set[int]] = defaultdict(set)
        least = np.full(len(batch), self.curation.min_box or 0.0)
        if self.box_scales:
            keys = zip((split for _, split in subsets), batch["file_name"].to_pylist(), strict=True)
            least *= [self.box_scales.get(key, 1) for key in keys]
        for column in filter(batch.schema.names.__contains__, OBJECT_LISTS):
            lists = ObjectLists.of(batch[column])
            renamed, new = is_renamed[lists.labels()], labels[lists.labels()]
            # A box that is not a number is too small.
            is_large = lists.boxes()[:, 2:].min(1) >= least[lists.rows]
            small = ~is_large & (new >= 0) & bool(self.curation.min_box)
            for option, chosen in (("rename", renamed), ("classes", new < 0), ("min_box", small)):
                touched[option].update(lists.rows[chosen].tolist())
                if counts is not None:
                    counts[option, "objects"] += int(chosen.sum())
            lists.put("category", new)
            if renamed.any() and any(self.merges.values()):
                self._merge_ids(lists, renamed, subsets)
            kept = (new >= 0) & ~small
            if not kept.all():
                batch = _forgetting(batch, column, lists, kept)
            lists.keep(kept)
            columns[column] = lists.column()
        if counts is not None:
            counts.update({(option, "images"): len(rows) for option, rows in touched.items()})
        return with_columns(batch, columns)

    def _merge_ids(self, lists: ObjectLists, renamed: Mask, subsets: Sequence[Subset]) -> None:
        ids, extras = lists.values("category_id"), lists.values("extra")
        kind = lists.members["category_id"].type
        for place in np.flatnonzero(renamed).tolist():
            merges = self.merges.get(subsets[lists.rows[place]], {})
            if (target := merges.get(id_text(ids[place]))) is not None:
                ids[place] = as_type(target, kind)
                extras[place] = edit_object_extra(extras[place], partial(_with_category, target))
        lists.put("category_id", ids)
        lists.put("extra", extras)


@dataclass(frozen=True)
class Editor:
    """All that is done to a source's rows between reading them and writing them."""

    # Without a curation there is one that only gives the rows the label map.
    curators: tuple[Curator, ...]
    class_names: tuple[str, ...]
    # For each of the source's members, or for None if it has none: its splits.
    source_splits: Mapping[str | None, Sequence[str]]
    # The members whose rows keep no copy of their label files, which have what was withdrawn.
    edited: frozenset[str | None] = frozenset()

    @classmethod
    def of(cls, source: Source, curators: Sequence[Curator], names: Sequence[str]) -> "Editor":
        origins = source.origins.items()
        return cls(
            tuple(curators) or (Curator(Curation(), source.class_names, {}),),
            tuple(names),
            {name: list(dict.fromkeys(f.split for f in origin.files)) for name, origin in origins},
            frozenset(edited_sources(source)),
        )

    def key(self) -> str:
        """Text that differs whenever the edits do, whatever the label map."""
        curators = [
            replace(c, curation=c.curation.concealed()) for c in self.curators if c.curation
        ]
        return repr([curators, self.source_splits, *sorted(map(str, self.edited))])

    @property
    def _scrubs(self) -> bool:
        return any(curator.curation.scrub for curator in self.curators)

    def apply(
        self, batch: pa.RecordBatch, images: Images, positions: Indices, split: str, report: Report
    ) -> pa.RecordBatch:
        """The rows at these positions in `images`, as they are to stand in a split."""
        subsets, old_splits = subsets_of(images, positions), picked(images.splits, positions)
        edited = curate(batch, subsets, self.curators, self.class_names, report)
        if edited is batch and set(old_splits) == {split} and not (self.edited or self._scrubs):
            return batch
        extras = edited["extra"].to_pylist()
        histories = batch[CLAIMS].to_pylist() if CLAIMS in batch.schema.names else []
        for row, (subset, old_split) in enumerate(zip(subsets, old_splits, strict=True)):
            extras[row] = self._moved(extras[row], subset, old_split, split)
            if histories and histories[row]:
                ids = edited[OBJECTS].field("id")[row].as_py()
                claims = self._edited_claims(batch.slice(row, 1), ids, old_split, split)
                extra, by_source = RowExtra.parse(extras[row]), {c.source: c for c in claims}
                ranked = [by_source[source] for source, *_ in extra.claims or ()]
                extra.claims = stubs_of(ranked, self.class_names)
                extras[row], histories[row] = extra.encode(), history_of(claims)
        return with_columns(edited, {"extra": extras} | ({CLAIMS: histories} if histories else {}))

    def _moved(self, text: str | None, subset: Subset, old: str, new: str) -> str | None:
        """A row's `extra` in another split. It names the source's split if that is not implied."""
        source, source_split = subset
        text = without_label_file(text) if source in self.edited else text
        was_implied, is_implied = (
            source_split == default_source_split(split, self.source_splits[source])
            for split in (old, new)
        )
        if was_implied == is_implied:
            return text
        extra = RowExtra.parse(text)
        extra.source_split = None if is_implied else source_split
        return extra.encode()

    def _edited_claims(
        self, stored: pa.RecordBatch, ids: Collection[Any], old: str, new: str
    ) -> list[Claim]:
        """What each source says of one row's image, edited as the row is, which keeps these ids."""
        (row,), schema = rows_of(stored), stored.drop_columns(CLAIMS).schema
        claims = claims_to(row, row[CLAIMS], schema)
        staying = [found for found in objects_in(row[OBJECTS]) if found["id"] in ids]
        for claim in claims:
            if not claim.row["image"]:  # A table has only cells, which no other curation edits.
                claim.row = Scrubber().value(claim.row) if self._scrubs else claim.row
                continue
            extra = RowExtra.parse(claim.row["extra"])
            subset = claim.source, extra.split_in_source(old, self.source_splits[claim.source])
            own = {
                "image": claim.row["image"] | {"bytes": row["image"]["bytes"]},
                "extra": self._moved(claim.row["extra"], subset, old, new),
            }
            batch = pa.RecordBatch.from_pylist([claim.row | own], schema)
            edited = curate(batch, [subset], self.curators, self.class_names, ignore_problem)
            own = without_picture(next(rows_of(edited)))
            claim.keep_dropped(own, staying)
            scale_dropped(claim, (own["width"], own["height"]), schema)
            claim.row = own
        return claims


def scale_dropped(claim: Claim, size: tuple[int, int], schema: pa.Schema) -> None:
    """Fit a claim's dropped objects to the size that its row is about to take."""
    if claim.dropped and size != (claim.row["width"], claim.row["height"]):
        batch = pa.RecordBatch.from_pylist([claim.row | {OBJECTS: claim.dropped}], schema)
        claim.dropped = next(rows_of(rescaled(batch, {0: size})))[OBJECTS]


def subsets_of(images: Images, positions: Indices) -> list[Subset]:
    names: list[str | None] = [None] * len(positions)
    if images.claims is not None:
        names = images.claims[SOURCE_NAME].take(positions).to_pylist()
    return list(zip(names, picked(images.source_splits, positions), strict=True))


def curate(
    batch: pa.RecordBatch,
    subsets: Sequence[Subset],
    curators: Sequence[Curator],
    class_names: Sequence[str],
    report: Report,
) -> pa.RecordBatch:
    """A batch through each curation in turn, and with this label map at the end."""
    targets = [*(curator.class_names for curator in curators[1:]), class_names]
    for curator, names in zip(curators, targets, strict=True):
        batch = curator.edit(batch, subsets, names)
        if side := curator.curation.max_side:
            batch = shrunk(batch, side, partial(_report_unshrunk, batch, subsets, report))
        if curator.curation.scrub:
            batch = Scrubber().rows(batch)
    return batch


def _report_unshrunk(
    batch: pa.RecordBatch,
    subsets: Sequence[Subset],
    report: Report,
    row: int,
    why: str,
) -> None:
    path = batch["image"].field("path")[row].as_py()
    ids = RowExtra.parse(batch["extra"][row].as_py()).ids or {}
    image_id = id_text(ids.get("image", batch["image_id"][row].as_py()))
    source, split = subsets[row]
    message = f"{image_called(image_id, path)} could not be shrunk, and is as it was: {why}"
    report(Problem(Code.UNSHRUNK_IMAGE, path, image_id, message, split, image_id, source))


def _with_category(category_id: Any, values: Record) -> Record:
    return values | {"category_id": category_id} if "category_id" in values else values


def _forgetting(
    batch: pa.RecordBatch, column: str, lists: ObjectLists, kept: Mask
) -> pa.RecordBatch:
    """The batch without what the rest of each row says of the objects that go."""
    extras, changed = batch["extra"].to_pylist(), dict[str, Any]()
    starts = np.searchsorted(lists.rows, np.arange(len(batch) + 1)).tolist()
    has_masks = column == "segments" and "panoptic_mask" in batch.schema.names
    if has_masks:
        changed["panoptic_mask"], ids = batch["panoptic_mask"].to_pylist(), lists.values("id")
    for row in np.unique(lists.rows[~kept]).tolist():
        own = slice(starts[row], starts[row + 1])
        if extras[row]:
            extra = RowExtra.parse(extras[row])
            if column == "objects" and extra.ids and "objects" in extra.ids:
                extra.ids["objects"] = list(compress(extra.ids["objects"], kept[own]))
            if column == "segments":
                forget_segments(extra)
            extras[row] = extra.encode()
        if has_masks and (mask := changed["panoptic_mask"][row]):
            mask["bytes"] = _voided(mask["bytes"], list(compress(ids[own], ~kept[own])))
    return with_columns(batch, changed | {"extra": extras})


def _voided(png: bytes, segment_ids: Collection[Any]) -> bytes:
    """A mask with these segments in black, since tools refuse a colour that no segment has."""
    from PIL import Image

    try:
        pixels = np.array(open_any_size(png).convert("RGB"))
    except Exception:  # It was of no use before either, which `check --decode` reports.
        return png
    pixels[np.isin(colour_ids(pixels), [to_int(own) or 0 for own in segment_ids])] = 0
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
