"""Where each arriving image goes: to the row that has its bytes, or to a new one.

A new one that is a copy of another source's picture goes to that one's split.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.joins import is_in, paired, positions_in
from cocoshard.base.packed import Indices, Mask, Texts, in_one_piece, taken
from cocoshard.base.problems import Code, Report
from cocoshard.base.split_names import split_order
from cocoshard.base.text import counted, listed, shown
from cocoshard.dataset.groups import Groups, Splits
from cocoshard.rows.arrays import indices
from cocoshard.rules.image_hashes import ImageHashes
from cocoshard.rules.lasting import without_frozen
from cocoshard.rules.splits import divide_new_rows, has_column, row_problem, uploads
from cocoshard.rules.strata import Holdings, Strata
from cocoshard.writing.output import Output
from cocoshard.writing.places import Arrival, Places
from cocoshard.writing.thumbnails import Thumbnails

# For each row that has look-alikes, by its position: the name of one in each split that has any.
Likes: TypeAlias = dict[int, dict[str, str]]
# How many of a split's nearest pictures are compared. A fixed camera gives thousands that are near.
_MOST_COMPARED = 8


class Matcher:
    """Gives each arriving row its place, by the old row index."""

    def __init__(self, places: Places, output: Output, hashes: ImageHashes) -> None:
        self._places, self._hashes, self._output = places, hashes, output
        self._splitting = without_frozen(output.splitting, output.rules.frozen)
        # The split and the id of each row that was lost, which its picture gets again.
        lost = output.lost.select(["image_hash", "split", "image_id"]).to_pydict().values()
        self._lost = {content: own for content, *own in zip(*lost, strict=True)}
        self._note = output.notes.append
        # Phrases for the summary.
        self.remarks: list[str] = []
        self.groups = output.old.groups() if output.old else Groups()
        self._sizes, self._held = Counter(places.splits), Holdings(output.old)

    def match(
        self, arrivals: Sequence[Arrival], report: Callable[[str], Report], is_alone: bool
    ) -> None:
        """`report` gives the `Report` for a source's problems, by its name.

        In a source that `is_alone` in its run, only ratios care which new files are equal.
        """
        rows = [*(a.prepared.source.rows for a in arrivals), *(a.dropped for a in arrivals)]
        hashes = self._hashes.of(rows, with_copies=bool(self._splitting.ratios) or not is_alone)
        for arrival, own in zip(arrivals, hashes, strict=False):
            self._place(arrival, own, report(arrival.name))
        for arrival, dropped in zip(arrivals, hashes[len(arrivals) :], strict=True):
            arrival.dropped_hashes = self._output.own_exports.originals(dropped).drop_null()
            if len(arrival.dropped_hashes):
                self._mention_dropped(arrival, dropped, [own.name for own in arrivals])

    def _holders(self, hashes: pa.Array) -> tuple[Indices, pa.Array]:
        """In order, the places whose picture has one of these hashes, and that hash for each.

        An export may have given out a shrunk or upright copy, so a place may stand more than once.
        """
        contents = self._places.images["image_hash"]
        found = np.flatnonzero(is_in(contents, hashes))
        own = pa.table({"place": found, "hash": contents.take(found)})
        if len(copies := self._output.own_exports.copies_among(hashes)):
            found = np.flatnonzero(is_in(self._places.index["image_hash"], copies["original"]))
            originals = pa.table({"place": found, "original": contents.take(found)})
            copied = originals.join(copies, "original", use_threads=False).select(own.schema.names)
            own = pa.concat_tables([own, copied]).group_by(own.schema.names).aggregate([])
            own = own.sort_by([(name, "ascending") for name in own.schema.names])
        return own["place"].to_numpy(), own["hash"].combine_chunks()

    def _place(self, arrival: Arrival, hashes: pa.Array, report: Report) -> None:
        places, images = self._places, arrival.images
        own: Splits = np.empty(len(hashes), object)
        for split, positions in arrival.prepared.splits.items():
            own[positions] = split
        names = images.names.as_unicode().array.cast(pa.string())
        arriving = pa.table([hashes, names, images.source_splits], schema=places.images.schema)
        holders, held = self._holders(hashes)
        found = self._matches(arrival.name, arriving, holders, held)
        old, new = np.flatnonzero(found >= 0), np.flatnonzero(found < 0)
        lost = {}
        for row in np.flatnonzero(is_in(hashes, self._output.lost["image_hash"])).tolist():
            if (was := self._lost.pop(hashes[row].as_py(), None)) and found[row] < 0:
                lost[row] = was
        moved = {row: split for row, (split, _) in lost.items()}
        moved |= self._output.rules.fates(images, hashes)
        leaving = old[self._is_leaving(arrival, arriving.take(old), found[old], own[old])]
        asked = np.setdiff1d(np.append(new, leaving), indices(moved))
        likes = self._likes(arrival, asked, hashes)
        # A source does not take a picture away from its look-alike either.
        likes = {r: by for r, by in likes.items() if found[r] < 0 or places.splits[found[r]] in by}
        leaving = np.setdiff1d(leaving, indices([*moved, *likes]))
        places.splits[found[leaving]], places.has_moved[found[leaving]] = own[leaving], True

        # Each of these in turn settles a row's split better than those before it.
        splits: Splits = np.full(len(own), None, object)
        twins = positions_in(hashes, held)
        splits[twins >= 0] = places.splits[holders[twins[twins >= 0]]]
        if arrival.to_split or arrival.names_splits:
            splits[:] = arrival.to_split or own
        # Of several, train is where one more copy does least harm.
        splits[indices(likes)] = [min(by, key=split_order) for by in likes.values()]
        splits[old] = places.splits[found[old]]
        splits[:] = self._divided(arrival, splits.tolist(), own, hashes, report)
        self._mention_likes(arrival, likes, splits, report)
        for row, ruled in moved.items():
            splits[row] = ruled or splits[row]

        are_copies = np.zeros(len(own), np.bool_)
        are_copies[old] = pc.not_equal(places.images[0].take(found[old]), hashes.take(old))
        found[new] = places.extend(arriving.take(new), splits[new])
        places.former_ids |= {int(found[row]): former for row, (_, former) in lost.items()}
        places.give(arrival, found, are_copies)
        self._sizes.update(splits[new])
        self._mention_met(arrival, old[~places.had(arrival.name)[found[old]]], own, hashes)

    def _matches(self, name: str, arriving: pa.Table, holders: Indices, held: pa.Array) -> Indices:
        """Each row's place if its image is known, or -1. Each copy takes the one most like it."""
        found = np.full(len(arriving), -1)
        rows, free = np.flatnonzero(is_in(arriving[0], held)), np.arange(len(holders))
        if not len(rows):
            return found
        ours = arriving.add_column(1, "had", [np.ones(len(arriving), np.bool_)])
        theirs = self._places.images.take(holders).set_column(0, "image_hash", held)
        theirs = theirs.add_column(1, "had", [self._places.had(name)[holders]])
        for traits in (range(count) for count in (4, 3, 2, 1)):
            while len(rows) and len(free):
                pairs = paired(ours.select(traits).take(rows), theirs.select(traits).take(free))
                if not len(pairs):
                    break
                # A place with two hashes takes the first of its rows, and the other tries again.
                taken, firsts = np.unique(holders[free[pairs[:, 1]]], return_index=True)
                found[rows[pairs[firsts, 0]]] = taken
                rows, free = rows[found[rows] < 0], free[~np.isin(holders[free], taken)]
        return found

    def _is_leaving(self, arrival: Arrival, rows: pa.Table, found: Indices, own: Splits) -> Mask:
        """Which known rows' images only this source has, and has now put in another split."""
        places, name = self._places, arrival.name
        if arrival.to_split or arrival.is_echo or not arrival.names_splits:
            return np.zeros(len(found), np.bool_)
        named, before = rows["source_split"], places.images["source_split"].take(found)
        # Otherwise it may be where the dataset's ratios or --to-split once put it.
        is_news = pc.or_(pc.not_equal(named, before), pc.not_equal(named, pa.array(own, "string")))
        is_sole = places.had(name) & ~places.had_others([name]) & (places.arrivals == 0)
        return np.asarray(is_sole[found] & is_news.to_numpy() & (own != places.splits[found]))

    def _likes(self, arrival: Arrival, rows: Indices, hashes: pa.Array) -> Likes:
        """The look-alikes of some of a source's rows among other sources' pictures."""
        places, old, thumbnails = self._places, self._output.old, self._output.thumbnails
        is_other = places.had_others([arrival.name])
        others = np.append(np.flatnonzero(is_other), places.new)
        if not (len(rows) and len(others)):
            return {}
        hashes, stored = hashes.take(rows), places.index["image_hash"]
        if old:
            is_wanted = is_other[: len(stored)] | is_in(stored, hashes)
            thumbnails.make_stored(old, np.flatnonzero(is_wanted))
        known, names = taken(places.images.select([0, 1]), others), arrival.images.names.take(rows)
        found = _likes_among(thumbnails, hashes, names, known, places.splits[others])
        return {int(rows[row]): own for row, own in found.items()}

    def _divided(
        self,
        arrival: Arrival,
        splits: list[str | None],
        own: Splits,
        hashes: pa.Array,
        report: Report,
    ) -> list[str]:
        """The splits, with one for each row that has none yet."""
        options, source = self._splitting, arrival.prepared.source
        if not options.ratios:
            return [split or "train" for split in splits]
        if options.group_by and not has_column(source, options.group_by):
            self._note(
                f"{arrival.name} has no column {shown(options.group_by)}, by which the dataset is "
                "grouped, so each of its images is a group of its own."
            )
            options = replace(options, group_by=None)
        if arrival.names_splits and not arrival.to_split and set(own) == {"train"}:
            self._note(
                f"{arrival.name} names its split, so its new images are all in train. The "
                "dataset's ratios divide only images whose split nothing names."
            )
        strata = Strata(source, arrival.prepared.editor, self._held)
        return divide_new_rows(strata, splits, hashes, options, self._sizes, self.groups, report)

    def _mention_likes(
        self, arrival: Arrival, likes: Likes, splits: Splits, report: Report
    ) -> None:
        if not likes:
            return
        name, names, row = arrival.name, arrival.images.names, min(likes)
        self.remarks.append(f"{counted(len(likes), 'image')} of {name} put in a look-alike's split")
        self._note(
            f"{name}: {shown(names[row])} is in {splits[row]}, since it seems a copy of "
            f"{shown(likes[row][splits[row]])} there. `cocoshard move` puts an image elsewhere."
        )
        for row, own in likes.items():
            if len(own) > 1:
                pictures = listed(f"{shown(own[s])} of {s}" for s in sorted(own, key=split_order))
                fault = (
                    f"seems a copy of images in several splits, {pictures}, and is in {splits[row]}"
                )
                report(row_problem(arrival.prepared.source, row, Code.IMAGE_IN_TWO_SPLITS, fault))

    def _mention_met(self, arrival: Arrival, met: Indices, own: Splits, hashes: pa.Array) -> None:
        """Tell of the rows that have `met` an image which only other sources had."""
        if not len(met):
            return
        places, name, names = self._places, arrival.name, arrival.images.names
        splits = places.splits[arrival.places[met]]
        staying = np.flatnonzero(splits != (arrival.to_split or own[met]))
        if len(staying) and (arrival.to_split or arrival.names_splits):
            example = shown(names[int(met[staying[0]])])
            self._note(
                f"{counted(len(staying), 'image')} of {name}, such as {example}, stayed in another "
                f"split ({splits[staying[0]]}), where the dataset has the same image already. Its "
                f"row now has the annotations of {name}."
            )
        stale = np.setdiff1d(self._holders(hashes.take(met))[0], arrival.places)
        if len(stale := stale[~places.had(name)[stale]]):
            self._note(
                f"The dataset has {counted(len(stale), 'more row')} with an image of {name}, such "
                f"as {shown(places.name(stale[0]))}. Each of {name}'s records goes to one row only."
            )

    def _mention_dropped(self, arrival: Arrival, hashes: pa.Array, read: Sequence[str]) -> None:
        places = self._places
        stay = np.setdiff1d(self._holders(hashes)[0], arrival.places)
        if len(stay := stay[(places.had_others(read) | (places.arrivals > 0))[stay]]):
            example = pc.min(places.images["file_name"].take(stay)).as_py()
            self._note(
                f"{arrival.name}: Of the images that the options removed, {len(stay):,} stay with "
                f"another source's annotations, such as {shown(example)}. Curate the dataset in "
                "place to remove those too."
            )


def _likes_among(
    thumbnails: Thumbnails, hashes: pa.Array, names: Texts, known: pa.Table, splits: Splits
) -> Likes:
    """The look-alikes of some pictures among `known` ones, of which there are hashes and names."""
    # Roboflow's copies of one upload may be turned or cut, so they share what any of them finds.
    own_uploads = uploads(names)
    origins = {row: own_uploads[row] for row in np.flatnonzero(own_uploads.lengths()).tolist()}
    found: dict[int | str, dict[str, str]] = defaultdict(dict)
    contents, known_names = map(in_one_piece, known.columns)
    for row, near in thumbnails.near(thumbnails.of(hashes), thumbnails.of(contents)):
        for split in set(splits[near]):
            for other in near[splits[near] == split][:_MOST_COMPARED].tolist():
                if thumbnails.is_copy(hashes[row].as_py(), contents[other].as_py()):
                    found[origins.get(row, row)].setdefault(split, known_names[other].as_py())
                    break
    if wanted := set(origins.values()):
        for other, upload in enumerate(uploads(Texts.of_arrow(known_names))):
            if upload in wanted:
                found[upload].setdefault(splits[other], known_names[other].as_py())
    likes = {row: found[upload] for row, upload in origins.items() if upload in found}
    return dict(sorted((likes | {r: by for r, by in found.items() if type(r) is int}).items()))
