"""Which split each row goes to: its source's, its folder's, or one chosen by ratios or a column."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import SourceError
from cocoshard.base.joins import positions_in
from cocoshard.base.options import SplitOptions
from cocoshard.base.packed import Indices, Mask, Texts, hashes_of
from cocoshard.base.problems import Code, Note, Problem, Report, ignore_note, image_called
from cocoshard.base.split_names import split_name, split_order
from cocoshard.base.text import counted, listed, nearest, shown
from cocoshard.base.values import id_text
from cocoshard.dataset.features import features_of
from cocoshard.dataset.groups import Groups, Splits, as_splits
from cocoshard.dataset.row_index import HASH
from cocoshard.rows.arrays import indices
from cocoshard.rules.image_hashes import ImageHashes
from cocoshard.rules.strata import TOLERANCE, Strata
from cocoshard.sources.source import Source
from cocoshard.sources.table.matching import roboflow_original

_MOST_SPLITS = 100
_CARRIED_ROWS = 2
_MOST_EXCHANGES = 200
_MOST_SIZES = 200
_LOT = 1 << 16
# The numbers of the groups in each split.
Members: TypeAlias = "dict[str, array[int]]"


class Settled(NamedTuple):
    """Where the last commit, divided by the same options, has its groups and its rows."""

    groups: Groups
    row_index: pa.Table | None = None
    # The split of each row that a rule has moved, by its position.
    moved: Mapping[int, str] = {}


def assign_splits(
    strata: Strata, options: SplitOptions, settled: Settled, report: Report, note: Note
) -> dict[str, Indices]:
    """Return each split's positions in the source's rows. The `settled` groups gain theirs."""
    source = strata.source
    if options and source.splitting:  # It is divided afresh, as its own source would be.
        splits = source.images.source_splits
    else:
        splits = source.own_splits(note if options.column is None else ignore_note)
    if options.column is not None:
        splits = _by_column(source, splits, options.column, report)
    elif options.ratios:
        splits = _by_ratios(strata, as_splits(splits), options, settled, report, note)
    if settled.moved:
        splits = [settled.moved.get(row, split) for row, split in enumerate(splits)]
    numbers = {split: number for number, split in enumerate(dict.fromkeys(splits))}
    own = indices(map(numbers.__getitem__, splits))
    ranks = source.images.ids.ranks() if options or settled.moved else np.arange(len(own))
    order = np.lexsort((ranks, own))
    members = dict(zip(numbers, np.split(order, np.bincount(own).cumsum()), strict=False))
    for split, rows in members.items():
        for row in rows[1:][np.diff(ranks[rows]) == 0].tolist():
            fault = f"shares its id with an image from another file, in the new {split} split"
            report(row_problem(source, row, Code.REPEATED_IMAGE_ID, fault))
    return {s: members[s] for s in sorted(members, key=split_order)}


def missing_classes(
    counts: Mapping[str, Mapping[str, int]], options: SplitOptions, location: str
) -> Iterator[Problem]:
    """Yield a problem for each class that a division left out of a split's `counts`."""
    if not options:
        return
    used = dict.fromkeys(name for classes in counts.values() for name in classes)
    advice = "; --stratify may help" if options.ratios and not options.stratify else ""
    for split, classes in counts.items():
        for name in used:
            if name not in classes:
                message = f"the {split} split has no {shown(name)}{advice}"
                yield Problem(Code.CLASS_MISSING_FROM_SPLIT, location, name, message, split)


def _by_column(source: Source, own: list[str], column: str, report: Report) -> list[str]:
    values = _column_values(source, column, "--split-column")
    names = {value: split_name(value) for value in set(values) if value}
    if len(names) > _MOST_SPLITS:
        raise SourceError(
            f"The column {shown(column)} has {len(names):,} values, too many for splits. "
            "To keep each in one split, use --group-by with --split-ratios."
        )
    splits = list(own)
    for row, value in enumerate(values):
        if value:
            splits[row] = names[value]
        else:
            fault = f"has no {shown(column)}, and stays in {splits[row]}"
            report(row_problem(source, row, Code.NO_SPLIT_VALUE, fault))
    return splits


def _by_ratios(
    strata: Strata, own: Splits, options: SplitOptions, settled: Settled, report: Report, note: Note
) -> list[str]:
    source, names, present = strata.source, strata.source.images.names, dict.fromkeys(own)
    divided = own[0] if len(present) == 1 else "train"
    if divided not in present:
        raise SourceError(
            f"--split-ratios divides the train split, and {source.location} has only "
            f"{listed(present)}. Name one with --annotations train=FILE."
        )
    is_divided = own == divided
    rows, groups = np.flatnonzero(is_divided), _groups(source, is_divided, options.group_by, report)
    (hashes,) = ImageHashes(settled.row_index).of([source.rows])
    places = np.where(is_divided, _last_places(settled, names, groups, hashes), own)
    keys, units = _units(names, groups, hashes, rows, note)
    # What is new follows the rest of its unit, also into a split of the source's, or it would leak.
    homes = _first_splits(units, np.where(is_divided, places, ""), places)
    if not (are_all_placed := all(homes)) and options.stratify:
        for split in _shares(options):
            strata.hold(np.flatnonzero(np.where(places != "", places, homes) == split), split)
    _place_others(homes, keys, units, Counter(filter(None, homes[rows])), options, strata)
    splits = np.where(places != "", places, homes)
    if len(parted := rows[splits[rows] != homes[rows]]):
        note(
            f"{counted(len(parted), 'image')} stay in another split than a copy of theirs, such as "
            f"{shown(names[int(parted[0])])}, since a rebuild moves nothing. Another "
            "--seed divides afresh."
        )
    if empty := _shares(options).keys() - set(splits):
        if divided in empty and are_all_placed and len(present) > 1:
            raise SourceError(
                f"No image would be left in {divided}, so nothing was written: each is of a group, "
                f"or has a copy, that is in another split already, such as "
                f"{shown(names[int(rows[0])])} in {splits[rows[0]]}. Group by another "
                "column, or keep the source's splits with --split-ratios train=1."
            )
        note(f"There are too few images or groups to give {listed(sorted(empty))} any.")
    if options.group_by:
        _report_leaks(source, groups, splits, report)
    settled.groups.put(groups.take(rows), splits[rows])
    return list(splits)


def divide_new_rows(
    strata: Strata,
    known: Sequence[str | None] | pa.Array,
    hashes: Sequence[bytes | None] | pa.Array,
    options: SplitOptions,
    sizes: Mapping[str, int],
    groups: Groups,
    report: Report,
) -> list[str]:
    """Return the split of each row that joins a dataset: the `known` one, or by ratios.

    `sizes` are those of the dataset's splits, and its `groups` gain the source's.
    """
    source, places = strata.source, as_splits(known)
    own = _groups(source, places == "", options.group_by, report)
    keys, units = linked_keys(own, [pa.array(hashes, HASH), uploads(source.images.names)])
    grouped, of_group = np.flatnonzero(own.starting_with("group:")), np.full(len(own), "", object)
    if len(own := own.take(grouped)):
        of_group[grouped] = groups.find(own)
    homes = _first_splits(units, of_group, places)
    had = Counter(filter(None, homes[places == ""]))
    ratios, total = _shares(options), sum(sizes.values())
    # A few images a week must not all be rounded to train, nor make up for a lopsided past.
    for name in ratios.keys() & sizes.keys():
        even = round(ratios[name] * total)
        had[name] += even + max(-_CARRIED_ROWS, min(sizes[name] - even, _CARRIED_ROWS))
    _place_others(homes, keys, units, had, options, strata)
    splits = np.where(places != "", places, homes)
    groups.put(own, wanted := _first_splits(own.distinct()[1], of_group[grouped], splits[grouped]))
    for place in np.flatnonzero(wanted != splits[grouped]).tolist():
        row, group = int(grouped[place]), shown(own[place][6:])
        fault = f"is in {splits[row]}, and its group {group} is in {wanted[place]}"
        report(row_problem(source, row, Code.GROUP_IN_TWO_SPLITS, fault))
    return list(splits)


def _shares(options: SplitOptions) -> dict[str, float]:
    ratios: dict[str, float] = defaultdict(float)
    for name, share in options.ratios:
        ratios[split_name(name)] += share
    return ratios


def _first_splits(units: Indices, *choices: Splits) -> Splits:
    """For each row, the first split that a row of its unit has in the first choice with any."""
    found = np.full(len(units), "", object)
    for splits in reversed(choices):
        rows = np.flatnonzero(splits != "")
        present, firsts = np.unique(units[rows], return_index=True)
        found[present] = splits[rows[firsts]]
    return found[units]


def _last_places(settled: Settled, names: Texts, groups: Texts, hashes: pa.Array) -> Splits:
    """Find each image's split in the last commit: by its group, its bytes or its name."""
    if (index := settled.row_index) is None or not len(index):
        return settled.groups.find(groups)
    splits, old_names = np.append(as_splits(index["split"]), ""), index["file_name"]
    old_names, contents = old_names.cast(pa.large_binary()), index["image_hash"]
    content, name = positions_in(hashes, contents), positions_in(names.array, old_names)
    # Of several copies, that of the same name counts, or else that of the first one's name.
    pairs = positions_in(contents, contents) << 32 | positions_in(old_names, old_names)
    lasts, wanted = pa.array(pairs[::-1]), (content << 32 | name, np.append(pairs, -1)[content])
    copies = [np.append(splits[-2::-1], "")[positions_in(pa.array(own), lasts)] for own in wanted]
    of_group, is_grouped = settled.groups.find(groups), groups.starting_with("group:")
    by_name = np.where(is_grouped & bool(settled.groups), "", splits[name])
    choices = np.where(is_grouped, of_group, ""), *copies, of_group, by_name
    return _first_splits(np.arange(len(names)), *choices)


def _units(
    names: Texts, groups: Texts, hashes: pa.Array, divided: Indices, note: Note
) -> tuple[Texts, Indices]:
    """Join each row's group and all copies of its image, as `linked_keys` does."""
    # Elsewhere than among the divided rows, one name need not be one image.
    is_linked = groups.starting_with("group:")
    is_linked[divided] = True
    groups = _either(is_linked, groups, Texts.of_arrow(pa.array(np.arange(len(names)))), "row:")
    keys, units = linked_keys(groups, [hashes, uploads(names)])
    if (largest := np.bincount(units[divided]).max()) > 0.9 * len(divided):
        apart = groups.distinct()
        if largest > np.bincount(apart[1][divided]).max():
            note(
                "Nearly all images are copies of one another or grouped with one, so copies were "
                "not kept together."
            )
            return apart
    return keys, units


def _either(is_first: Mask, first: Texts, second: Texts, prefix: str) -> Texts:
    if is_first.all():
        return first
    return Texts(pc.if_else(is_first, first.array, second.prefixed(prefix).array))


def _groups(source: Source, is_divided: Mask, column: str | None, report: Report) -> Texts:
    # By name and not by id, because tools renumber images each time they export.
    if column is None:
        return source.images.names.prefixed("image:")
    values = _column_values(source, column, "--group-by")
    for row in np.flatnonzero(is_divided & (values.lengths() == 0)).tolist():
        fault = f"has no {shown(column)}, and is a group of its own"
        report(row_problem(source, row, Code.NO_SPLIT_VALUE, fault))
    return _either(values.lengths() > 0, values.prefixed("group:"), source.images.names, "image:")


def _report_leaks(source: Source, groups: Texts, splits: Splits, report: Report) -> None:
    keys, numbers = groups.distinct()
    is_apart = groups.starting_with("group:") & (splits != _first_splits(numbers, splits))
    placed: dict[int, dict[str, int]] = defaultdict(dict)
    for row in np.flatnonzero(np.isin(numbers, numbers[is_apart])).data:
        placed[int(numbers[row])].setdefault(splits[row], row)
    for number, rows in placed.items():
        fault = f"is of the group {shown(keys[number][6:])}, which the source has in {listed(rows)}"
        report(row_problem(source, max(rows.values()), Code.GROUP_IN_TWO_SPLITS, fault))


def has_column(source: Source, column: str) -> bool:
    name = source.origin.table_columns.get(column) or column
    return name in source.images.cells or name in source.origin.image_keys


def _column_values(source: Source, column: str, option: str) -> Texts:
    """Return each row's value as text, and a label by its name."""
    if not has_column(source, column):
        hint = nearest(column, [*source.images.cells, *source.origin.image_keys], "columns")
        raise SourceError(f"{option}: there is no column {shown(column)}. {hint}")
    name, rows = source.origin.table_columns.get(column) or column, source.rows
    feature = features_of(source.schema, ()).get(name)

    def texts(start: int) -> Texts:
        lot = rows.take(np.arange(start, min(start + _LOT, len(rows))))
        values = msgspec.to_builtins(lot.values(name))
        if type(feature) is dict and feature.get("_type") == "ClassLabel":
            values = map(dict(enumerate(feature["names"])).get, values)
        return group_names(values)

    return Texts.joined(map(texts, range(0, len(rows), _LOT)))


def group_names(values: Iterable[object]) -> Texts:
    """Some cells as text, which is empty for a blank one."""
    return Texts.of("" if value is None else id_text(value).strip() for value in values)


def row_problem(source: Source, row: int, code: Code, fault: str) -> Problem:
    split, image_id = source.images.source_splits[row], id_text(source.images.ids[row])
    file = next(file for file in source.origin.files if file.split == split)
    message = f"{image_called(image_id, source.images.names[row])} {fault}"
    return Problem(code, file.path, image_id, message, split, image_id)


def _place_others(
    homes: Splits,
    keys: Texts,
    units: Indices,
    had: Mapping[str, int],
    options: SplitOptions,
    strata: Strata,
) -> None:
    """Give `homes` to the rows that have none, a unit at a time, beside what each split `had`."""
    if not len(rows := np.flatnonzero(homes == "")):
        return
    ratios, total = _shares(options), len(rows) + sum(had.values())
    needs = {split: share * total - had.get(split, 0) for split, share in ratios.items()}
    fresh, groups = np.unique(units[rows], return_inverse=True)
    seeded = keys.take(fresh).prefixed(f"{options.seed}:")
    groups = np.argsort(np.argsort(text_hashes(seeded), kind="stable"))[groups]
    sizes = np.bincount(groups).data
    members: Members = {split: array("q") for split in ratios}
    if options.stratify:
        dealt = strata.deal(rows, groups, ratios, [*needs.values()])
        for number, own in enumerate(members.values()):
            own.extend(np.flatnonzero(dealt == number).data)
    else:
        for group, size in enumerate(sizes):
            split = max(needs, key=needs.__getitem__)
            members[split].append(group)
            needs[split] -= size
        for _ in range(_MOST_EXCHANGES):
            is_close = max(map(abs, needs.values())) <= max(1, TOLERANCE * total)
            if is_close or not _exchange(members, needs, sizes):
                break
    _fill_empty(members, had.keys(), sizes)
    splits = np.empty(len(sizes), object)
    for split, own in members.items():
        splits[np.asarray(own)] = split
    homes[rows] = splits[groups]


def _exchange(members: Members, needs: dict[str, float], sizes: Sequence[int]) -> bool:
    """Make the move or swap that lowers the squared error most, if any does."""
    offers: dict[str, dict[int, int | None]] = {
        split: {0: None, **{sizes[group]: group for group in groups[-_MOST_SIZES:]}}
        for split, groups in members.items()
    }
    best, gain = None, 1e-9
    for a, b in combinations(members, 2):
        for given in offers[a]:
            for taken in offers[b]:
                shift = given - taken
                if (saved := shift * (needs[b] - needs[a] - shift)) > gain:
                    best, gain = (a, b, given, taken), saved
    if best is None:
        return False
    a, b, given, taken = best
    for source, target, size in ((a, b, given), (b, a, taken)):
        if (group := offers[source][size]) is not None:
            members[source].remove(group)
            members[target].append(group)
            needs[source] += size
            needs[target] -= size
    return True


def _fill_empty(members: Members, in_use: Collection[str], sizes: Sequence[int]) -> None:
    """Give each empty split a group: one that was asked for is better too large than absent."""
    for split, groups in members.items():
        spare = [g for name, g in members.items() if len(g) + (name in in_use) > 1 and g]
        if not groups and split not in in_use and spare:
            donor = max(spare, key=len)
            groups.append(min(donor, key=sizes.__getitem__))
            donor.remove(groups[0])


def text_hashes(texts: Texts) -> npt.NDArray[np.uint64]:
    starts = range(0, len(texts), _LOT)
    return np.concatenate([hashes_of(texts.array[n : n + _LOT].to_pylist()) for n in starts])


def uploads(names: Texts) -> Texts:
    """The upload that each image is one of Roboflow's copies of, or empty text."""
    return Texts.of(roboflow_original(name) or "" for name in names)


def linked_keys(keys: Texts, links: Iterable[Texts | pa.Array]) -> tuple[Texts, Indices]:
    """Join rows by chains of equal keys or links, where an empty or null link joins nothing.

    Return the keys in order, and for each row the position of the least that it is joined to.
    """
    ranks, ends = keys.ranks() - 1, [np.empty((2, 0), np.int64)]
    for link in links:
        values = link.array if isinstance(link, Texts) else link
        rows = np.flatnonzero(pc.binary_length(values).fill_null(0))
        values = values.take(rows)
        pairs = ranks[np.stack([rows, rows[positions_in(values, values)]])]
        ends.append(pairs[:, pairs[0] != pairs[1]])
    members = np.unique(ranks, return_index=True)[1]
    least, pairs = np.arange(len(members)), np.hstack(ends)
    while pairs.size:
        np.minimum.at(least, pairs.max(0), pairs.min(0))
        while (least[least] != least).any():
            least = least[least]
        pairs = least[pairs]
        pairs = pairs[:, pairs[0] != pairs[1]]
    return keys.take(members), least[ranks]
