"""Where each arriving image goes: to the row that has its bytes, or to a new one.

A new one that is a copy of another source's picture goes to that one's split.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.options import SplitOptions
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Report
from cocoshard.base.split_names import split_order
from cocoshard.base.text import as_unicode, counted, listed, shown
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rules.image_hashes import ImageHashes
from cocoshard.rules.lasting import without_frozen
from cocoshard.rules.prepare import Prepared
from cocoshard.rules.splits import divide_new_rows, has_column, row_problem
from cocoshard.sources.source import Images, ListedSource, Rows
from cocoshard.sources.table.matching import roboflow_original
from cocoshard.writing.output import Output
from cocoshard.writing.thumbnails import HASH, Thumbnails

# For each row that has look-alikes, by its position: the name of one in each split that has any.
Likes: TypeAlias = dict[int, dict[str, str]]
# How many of a split's nearest pictures are compared. A fixed camera gives thousands that are near.
_MOST_COMPARED = 8


@dataclass(eq=False)
class Arrival:
    """A source that is being added, once it is read and curated."""

    name: str
    listed: ListedSource
    prepared: Prepared
    # Whether the source, or a column of it, gives its rows their splits.
    names_splits: bool
    # The rows that its curation left out.
    dropped: Rows
    to_split: str | None
    # Whether its rows are the dataset's own, come back.
    is_echo: bool
    # For each of its rows, once they are matched.
    places: list["Place"] = field(default_factory=list)
    # The positions of those that have only a copy of the stored picture, as an export gave out.
    copies: set[int] = field(default_factory=set)
    # The hashes of those that its curation or the rules left out.
    dropped_hashes: set[bytes | None] = field(default_factory=set)
    # Whether what it said before of images that it does not list stays, as it has no pictures.
    keeps_unlisted: bool = False

    @property
    def images(self) -> Images:
        return self.prepared.source.images


@dataclass(eq=False)
class Place:
    """An image of the dataset that an arriving row goes to, or that has the same bytes as one."""

    split: str
    # Its row's position in the old row index, and the sources that had it, the owner first.
    old: int | None = None
    old_sources: Sequence[str] = ()
    file_name: str = ""
    source_split: str = ""
    # Of its picture as it first came.
    content: bytes | None = None
    has_moved: bool = False
    image_id: Any = None
    # The id of the row that it had before a damaged shard lost it.
    former_id: str | None = None
    # By source, its position in the arriving rows.
    rows: dict[str, int] = field(default_factory=dict)


class Matcher:
    """Gives each arriving row its `Place`, by the old row index."""

    def __init__(
        self, index: pa.Table, output: Output, hashes: ImageHashes, tables: Collection[str]
    ) -> None:
        """`tables` are the sources that have only cells, and so no say in where an image goes."""
        self._tables = tables
        # The places of old rows, by their positions, and the copies that arrive of their pictures.
        self._places, self._copies = dict[int, Place](), defaultdict[bytes, set[bytes]](set)
        self._index, self._hashes, self._rules = index, hashes, output.rules
        self._splitting = without_frozen(output.splitting, output.rules.frozen)
        self._old, self._exports = output.old, output.own_exports
        self._thumbnails = output.thumbnails
        # The split and the id of each row that was lost, which its picture gets again.
        lost = output.lost.select(["image_hash", "split", "image_id"]).to_pydict().values()
        self._lost = {content: own for content, *own in zip(*lost, strict=True)}
        self._note = output.notes.append
        # Phrases for the summary.
        self.remarks: list[str] = []
        # The split of each row of the index, as the sources so far have left it.
        self._old_splits = index["split"].to_pylist()
        self.groups = output.old.groups() if output.old else {}
        self.new_places: list[Place] = []
        self._sizes = Counter(self._old_splits)
        self._by_content: dict[bytes | None, list[Place]] = defaultdict(list)

    def match(self, arrivals: Sequence[Arrival], report: Callable[[str], Report]) -> None:
        """`report` gives the `Report` for a source's problems, by its name."""
        rows = [*(a.prepared.source.rows for a in arrivals), *(a.dropped for a in arrivals)]
        hashes = [own.to_pylist() for own in self._hashes.of(rows)]
        self._find_old(list(chain.from_iterable(hashes)))
        for arrival, own in zip(arrivals, hashes, strict=False):
            self._place(arrival, own, report(arrival.name))
        for arrival, dropped in zip(arrivals, hashes[len(arrivals) :], strict=True):
            arrival.dropped_hashes = set(self._exports.originals(dropped))
            self._mention_dropped(arrival.name, dropped, {a.name for a in arrivals})

    def _mention_dropped(self, name: str, hashes: Sequence[bytes | None], read: set[str]) -> None:
        places = (p for content in set(filter(None, hashes)) for p in self._by_content[content])
        stay = [p for p in places if name not in p.rows and (p.rows or set(p.old_sources) - read)]
        if stay:
            self._note(
                f"{name}: Of the images that the options removed, {len(stay):,} stay with another "
                f"source's annotations, such as {shown(min(p.file_name for p in stay))}. Curate "
                "the dataset in place to remove those too."
            )

    def _find_old(self, hashes: Sequence[bytes | None]) -> None:
        # An export may have given out a shrunk or upright copy, which comes back relabelled.
        for copy in self._exports.copies_among(hashes).to_pylist():
            self._copies[copy["original"]].add(copy["hash"])
        wanted = pa.array([*filter(None, hashes), *self._copies], HASH)
        self.old_places(np.flatnonzero(pc.is_in(self._index["image_hash"], wanted).to_numpy()))

    def old_places(self, wanted: Indices) -> list[Place]:
        """The places of the rows at these positions in the old row index."""
        names = ["image_hash", "split", "file_name", "source_split"]
        positions = indices(old for old in wanted.tolist() if old not in self._places)
        columns = self._index.select([*names, SOURCE_NAME, "covered"]).take(positions).to_pydict()
        for old, content, split, name, source_split, owner, covered in zip(
            positions.tolist(), *columns.values(), strict=True
        ):
            holders = [own for own in (owner, *(covered or ())) if own not in self._tables]
            place = self._places[old] = Place(split, old, holders, name, source_split, content)
            for own in {content, *self._copies.get(content, ())}:
                self._by_content[own].append(place)
        return [self._places[old] for old in wanted.tolist()]

    def _place(self, arrival: Arrival, hashes: Sequence[bytes | None], report: Report) -> None:
        images, own = arrival.images, [""] * len(hashes)
        for split, positions in arrival.prepared.splits.items():
            for position in positions.tolist():
                own[position] = split
        found = self._matches(arrival, hashes)
        arrival.copies = {row for row, place in found.items() if place.content != hashes[row]}
        lost = {row: self._lost.pop(own) for row, own in enumerate(hashes) if own in self._lost}
        moved = {row: split for row, (split, _) in lost.items() if row not in found}
        moved |= self._rules.fates(images, hashes)
        leaving = set(self._leaving(arrival, found, own)) - moved.keys()
        new = (row for row in range(len(own)) if row not in found and row not in moved)
        likes = self._likes(arrival, indices(chain(new, leaving)), hashes)
        # A source does not take a picture away from its look-alike either.
        likes = {r: by for r, by in likes.items() if r not in found or found[r].split in by}
        for row in leaving - likes.keys():
            self._move(found[row], own[row])
        splits = self._splits(arrival, found, likes, own, hashes, report)
        self._mention_likes(arrival, likes, splits, report)
        splits = [moved.get(row) or split for row, split in enumerate(splits)]
        for row, split in enumerate(splits):
            if (place := found.get(row)) is None:
                place = Place(
                    split, None, (), images.names[row], images.source_splits[row], hashes[row]
                )
                place.former_id = lost[row][1] if row in lost else None
                self.new_places.append(place)
                self._sizes[split] += 1
                self._by_content[hashes[row]].append(place)
            place.rows[arrival.name] = row
            arrival.places.append(place)
        self._mention(arrival, found, own, hashes)

    def _matches(self, arrival: Arrival, hashes: Sequence[bytes | None]) -> dict[int, Place]:
        """The place of each row whose image is known. Each copy takes the one most like it."""
        images, found = arrival.images, dict[int, Place]()
        known = [
            row for row, content in enumerate(hashes) if content and content in self._by_content
        ]
        for detail in (3, 2, 1, 0):
            free: dict[Hashable, deque[Place]] = defaultdict(deque)
            taken = set(found.values())
            for content in dict.fromkeys(hashes[row] for row in known):
                for place in self._by_content[content]:
                    if place not in taken:
                        traits = (
                            arrival.name in place.old_sources,
                            place.file_name,
                            place.source_split,
                        )
                        free[(content, *traits[:detail])].append(place)
            for row in known:
                traits = (True, images.names[row], images.source_splits[row])
                places = free.get((hashes[row], *traits[:detail]))
                while places and row not in found:
                    if (place := places.popleft()) not in taken:  # It may have two hashes.
                        found[row] = place
                        taken.add(place)
            known = [row for row in known if row not in found]
        return found

    def _leaving(
        self, arrival: Arrival, found: Mapping[int, Place], own: Sequence[str]
    ) -> Iterator[int]:
        """The rows whose image only this source has, and has now put in another split."""
        if arrival.to_split or arrival.is_echo or not arrival.names_splits:
            return
        for row, place in found.items():
            named = arrival.images.source_splits[row]
            # Otherwise it may be where the dataset's ratios or --to-split once put it.
            is_news = named != place.source_split or own[row] != named
            is_sole = list(place.old_sources) == [arrival.name] and not place.rows
            if is_sole and is_news and own[row] != place.split:
                yield row

    def _move(self, place: Place, split: str) -> None:
        assert place.old is not None
        place.split = self._old_splits[place.old] = split
        place.has_moved = True

    def _likes(self, arrival: Arrival, rows: Indices, hashes: Sequence[bytes | None]) -> Likes:
        """The look-alikes of some of a source's rows among other sources' pictures."""
        index, new = self._index, self.new_places
        covered, own = index["covered"], pa.array([arrival.name, *self._tables])
        is_others = pc.invert(pc.is_in(pc.list_flatten(covered), own))
        is_other = pc.not_equal(index[SOURCE_NAME], arrival.name).to_numpy().astype(np.bool_)
        is_other[pc.list_parent_indices(covered).filter(is_others).to_numpy()] = True
        others = np.flatnonzero(is_other)
        if not (len(rows) and (len(others) or new)):
            return {}
        hashes = [hashes[row] for row in rows.tolist()]
        if self._old:
            is_asked = pc.is_in(index["image_hash"], pa.array(hashes, HASH)).to_numpy()
            self._thumbnails.make_stored(self._old, np.flatnonzero(is_other | is_asked))
        old = index.select(["image_hash", "file_name"]).take(others)
        columns = [[p.content for p in new], [as_unicode(p.file_name) for p in new]]
        known = pa.concat_tables([old, pa.table(columns, schema=old.schema)])
        splits = np.array([*self._old_splits, *(place.split for place in new)], object)
        splits = np.concatenate([splits[others], splits[len(index) :]])
        names = arrival.images.names.take(rows)
        found = _likes_among(self._thumbnails, hashes, names, known, splits)
        return {row: own for row, own in zip(rows.tolist(), found, strict=True) if own}

    def _mention_likes(
        self, arrival: Arrival, likes: Likes, splits: Sequence[str], report: Report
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

    def _splits(
        self,
        arrival: Arrival,
        found: Mapping[int, Place],
        likes: Likes,
        own: list[str],
        hashes: Sequence[bytes | None],
        report: Report,
    ) -> list[str]:
        splits: list[str | None] = [None] * len(own)
        for row, split in enumerate(own):
            copies = self._by_content.get(hashes[row]) if hashes[row] else None
            if row in found:
                splits[row] = found[row].split
            elif row in likes:  # Of several, train is where one more copy does least harm.
                splits[row] = min(likes[row], key=split_order)
            elif arrival.to_split or arrival.names_splits:
                splits[row] = arrival.to_split or split
            elif copies:
                splits[row] = copies[0].split
        options, source = self._splitting, arrival.prepared.source
        if not options.ratios:
            return [split or "train" for split in splits]
        if options.group_by and not has_column(source, options.group_by):
            self._note(
                f"{arrival.name} has no column {shown(options.group_by)}, by which the dataset is "
                "grouped, so each of its images is a group of its own."
            )
            options = SplitOptions(options.ratios, seed=options.seed)
        if arrival.names_splits and not arrival.to_split and set(own) == {"train"}:
            self._note(
                f"{arrival.name} names its split, so its new images are all in train. The "
                "dataset's ratios divide only images whose split nothing names."
            )
        return divide_new_rows(source, splits, hashes, options, self._sizes, self.groups, report)

    def _mention(
        self,
        arrival: Arrival,
        found: Mapping[int, Place],
        own: Sequence[str],
        hashes: Sequence[bytes | None],
    ) -> None:
        name, names = arrival.name, arrival.images.names
        met = {row: p for row, p in sorted(found.items()) if name not in p.old_sources}
        staying = [row for row, p in met.items() if p.split != (arrival.to_split or own[row])]
        if staying and (arrival.to_split or arrival.names_splits):
            self._note(
                f"{counted(len(staying), 'image')} of {name}, such as {shown(names[staying[0]])}, "
                f"stayed in another split ({met[staying[0]].split}), where the dataset has the "
                f"same image already. Its row now has the annotations of {name}."
            )
        if stale := list(self._other_copies(name, [hashes[row] for row in met])):
            self._note(
                f"The dataset has {counted(len(stale), 'more row')} with an image of {name}, such "
                f"as {shown(stale[0].file_name)}. Each of {name}'s records goes to one row only."
            )

    def _other_copies(self, name: str, hashes: Sequence[bytes | None]) -> Iterator[Place]:
        for content in dict.fromkeys(hashes):
            places = self._by_content[content]
            yield from (p for p in places if name not in p.rows and name not in p.old_sources)


def _likes_among(
    thumbnails: Thumbnails,
    hashes: Sequence[bytes | None],
    names: Sequence[str],
    known: pa.Table,
    splits: npt.NDArray[np.object_],
) -> list[dict[str, str]]:
    """For each of some pictures, by split: the name of a `known` one that it is a copy of."""
    # Roboflow's copies of one upload may be turned or cut, so they share what any of them finds.
    uploads = list(map(roboflow_original, names))
    keys = [upload or row for row, upload in enumerate(uploads)]
    found: dict[Hashable, dict[str, str]] = {key: {} for key in keys}
    contents, known_names = known.columns
    for row, near in thumbnails.near(
        thumbnails.of(pa.array(hashes, HASH)), thumbnails.of(contents)
    ):
        for split in set(splits[near]):
            for other in near[splits[near] == split][:_MOST_COMPARED].tolist():
                if thumbnails.is_copy(hashes[row] or b"", contents[other].as_py()):
                    found[keys[row]].setdefault(split, known_names[other].as_py())
                    break
    if any(uploads):
        for name, split in zip(known_names.to_pylist(), splits, strict=True):
            if (upload := roboflow_original(name)) in found:
                found[upload].setdefault(split, name)
    return [found[key] for key in keys]
