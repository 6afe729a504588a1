"""Which split each row goes to: its source's, its folder's, or one chosen by ratios or a column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from cocoshard.base.errors import SourceError
from cocoshard.base.options import SplitOptions
from cocoshard.base.packed import Indices
from cocoshard.base.problems import Code, Note, Problem, Report, ignore_note, image_called
from cocoshard.base.split_names import split_name, split_order
from cocoshard.base.text import counted, listed, nearest, shown
from cocoshard.base.values import id_text
from cocoshard.dataset.features import features_of
from cocoshard.rows.arrays import indices
from cocoshard.rules.image_hashes import ImageHashes
from cocoshard.sources.source import Source
from cocoshard.sources.table.matching import roboflow_original

_MOST_SPLITS = 100
_CARRIED_ROWS = 2
# The hash of each row's image, where another image may have the same.
Hashes: TypeAlias = list[bytes | None]


class Settled(NamedTuple):
    """Where the last commit, divided by the same options, has its groups and its rows."""

    groups: Mapping[str, str]
    row_index: pa.Table | None
    # The split of each row that a rule has moved, by its position.
    moved: Mapping[int, str] = {}


def assign_splits(
    source: Source, options: SplitOptions, settled: Settled, report: Report, note: Note
) -> tuple[dict[str, Indices], dict[str, str]]:
    """Return each split's positions in the source's rows, and the split of each group."""
    if options and source.splitting:  # It is divided afresh, as its own source would be.
        splits = source.images.source_splits
    else:
        splits = source.own_splits(note if options.column is None else ignore_note)
    groups: dict[str, str] = {}
    if options.column is not None:
        splits = _by_column(source, splits, options.column, report)
    elif options.ratios:
        splits, groups = _by_ratios(source, splits, options, settled, report, note)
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
    return {s: members[s] for s in sorted(members, key=split_order)}, groups


def missing_classes(
    counts: Mapping[str, Mapping[str, int]], options: SplitOptions, location: str
) -> Iterator[Problem]:
    """Yield a problem for each class that a division left out of a split's `counts`."""
    if not options:
        return
    used = dict.fromkeys(name for classes in counts.values() for name in classes)
    advice = "; another --seed may help" if options.ratios else ""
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
    source: Source,
    own: list[str],
    options: SplitOptions,
    settled: Settled,
    report: Report,
    note: Note,
) -> tuple[list[str], dict[str, str]]:
    divided = own[0] if len(set(own)) == 1 else "train"
    if divided not in own:
        raise SourceError(
            f"--split-ratios divides the train split, and {source.location} has only "
            f"{listed(dict.fromkeys(own))}. Name one with --annotations train=FILE."
        )
    ratios = _shares(options)
    groups = _groups(source, own, options.group_by, divided, report)
    hashes = ImageHashes(settled.row_index).of([source.rows])[0].to_pylist()
    rows = [row for row, split in enumerate(own) if split == divided]
    names, last_place = source.images.names, _last_places(settled)
    places = [
        last_place(name, group, content) if split == divided else split
        for split, name, group, content in zip(own, names, groups, hashes, strict=True)
    ]
    del last_place  # It holds the whole row index.
    # Elsewhere than among the divided rows, one name need not be one image.
    keys = [
        g if own[row] == divided or g.startswith("group:") else None for row, g in enumerate(groups)
    ]
    units = _units(names, keys, hashes, rows, note)
    # What is new follows the rest of its unit, also into a split of the source's, or it would leak.
    placed: dict[str, str] = {}
    for row in sorted(range(len(own)), key=lambda row: own[row] != divided):
        if place := places[row]:
            placed.setdefault(units[row], place)
    are_all_placed = all(units[row] in placed for row in rows)
    placed |= assign_groups(Counter(units[row] for row in rows), placed, ratios, options.seed)
    splits = [place or placed[unit] for place, unit in zip(places, units, strict=True)]
    if parted := [row for row in rows if splits[row] != placed[units[row]]]:
        note(
            f"{counted(len(parted), 'image')} stay in another split than a copy of theirs, such as "
            f"{shown(names[parted[0]])}, since a rebuild moves nothing. Another "
            "--seed divides afresh."
        )
    if empty := ratios.keys() - set(splits):
        lacking = listed(sorted(empty))
        if divided in empty and are_all_placed and set(own) != {divided}:
            raise SourceError(
                f"No image would be left in {divided}, so nothing was written: each is of a group, "
                f"or has a copy, that is in another split already, such as "
                f"{shown(source.images.names[rows[0]])} in {splits[rows[0]]}. Group by another "
                "column, or keep the source's splits with --split-ratios train=1."
            )
        note(f"There are too few images or groups to give {lacking} any.")
    if options.group_by:
        _report_leaks(source, groups, splits, report)
    return splits, {**settled.groups, **{groups[row]: splits[row] for row in rows}}


def divide_new_rows(
    source: Source,
    known: Sequence[str | None],
    hashes: Sequence[bytes | None],
    options: SplitOptions,
    sizes: Mapping[str, int],
    groups: dict[str, str],
    report: Report,
) -> list[str]:
    """Return the split of each row that joins a dataset: the `known` one, or by ratios.

    `sizes` are those of the dataset's splits, and its `groups` gain the source's.
    """
    own = ["" if split else "new" for split in known]
    keys = _groups(source, own, options.group_by, "new", report)
    units = linked_keys(keys, [hashes, list(map(roboflow_original, source.images.names))])
    placed: dict[str, str] = {}
    for splits in ([groups.get(key) if key.startswith("group:") else None for key in keys], known):
        for unit, split in zip(units, splits, strict=True):
            if split:
                placed.setdefault(unit, split)
    counts = Counter(unit for unit, split in zip(units, known, strict=True) if not split)
    ratios, total = _shares(options), sum(sizes.values())
    # A few images a week must not all be rounded to train, nor make up for a lopsided past.
    for name in ratios.keys() & sizes.keys():
        even = round(ratios[name] * total)
        counts[name] = even + max(-_CARRIED_ROWS, min(sizes[name] - even, _CARRIED_ROWS))
        placed[name] = name
    placed |= assign_groups(counts, placed, ratios, options.seed)
    result = [split or placed[unit] for split, unit in zip(known, units, strict=True)]
    for row, (key, split) in enumerate(zip(keys, result, strict=True)):
        if key.startswith("group:") and groups.setdefault(key, split) != split:
            fault = f"is in {split}, and its group {shown(key[6:])} is in {groups[key]}"
            report(row_problem(source, row, Code.GROUP_IN_TWO_SPLITS, fault))
    return result


def _shares(options: SplitOptions) -> dict[str, float]:
    ratios: dict[str, float] = defaultdict(float)
    for name, share in options.ratios:
        ratios[split_name(name)] += share
    return ratios


def _last_places(settled: Settled) -> Callable[[str, str, bytes | None], str | None]:
    """Return a function that finds an image's split in the last commit: by group, bytes or name."""
    by_name: dict[str, str] = {}
    by_content: dict[bytes | None, dict[str, str]] = defaultdict(dict)
    if settled.row_index is not None:
        columns = settled.row_index.select(["file_name", "image_hash", "split"]).to_pydict()
        for name, content, split in zip(*columns.values(), strict=True):
            by_content[content][name] = split
            by_name.setdefault(name, split)

    def place(name: str, group: str, content: bytes | None) -> str | None:
        copies, of_group = by_content.get(content, {}), settled.groups.get(group)
        known = copies.get(name) or next(iter(copies.values()), None)
        if group.startswith("group:"):
            return of_group or known or (None if settled.groups else by_name.get(name))
        return known or of_group or by_name.get(name)

    return place


def _units(
    names: Sequence[str], groups: list[str | None], hashes: Hashes, divided: list[int], note: Note
) -> list[str]:
    """Return a key for each row, which its group and all copies of its image share."""
    units = linked_keys(groups, [hashes, list(map(roboflow_original, names))])
    largest = max(Counter(units[row] for row in divided).values())
    if largest > 0.9 * len(divided) and largest > max(
        Counter(groups[row] for row in divided).values()
    ):
        note(
            "Nearly all images are copies of one another or grouped with one, so copies were not "
            "kept together."
        )
        return linked_keys(groups, [])
    return units


def _groups(
    source: Source, own: list[str], column: str | None, divided: str, report: Report
) -> list[str]:
    # By name and not by id, because tools renumber images each time they export.
    alone = [f"image:{name}" for name in source.images.names]
    if column is None:
        return alone
    values = _column_values(source, column, "--group-by")
    for row, value in enumerate(values):
        if not value and own[row] == divided:
            fault = f"has no {shown(column)}, and is a group of its own"
            report(row_problem(source, row, Code.NO_SPLIT_VALUE, fault))
    return [f"group:{value}" if value else own for value, own in zip(values, alone, strict=True)]


def _report_leaks(source: Source, groups: list[str], splits: list[str], report: Report) -> None:
    placed: dict[str, dict[str, int]] = defaultdict(dict)
    for row, (group, split) in enumerate(zip(groups, splits, strict=True)):
        placed[group].setdefault(split, row)
    for group, rows in placed.items():
        if len(rows) > 1 and group.startswith("group:"):
            fault = f"is of the group {shown(group[6:])}, which the source has in {listed(rows)}"
            report(row_problem(source, max(rows.values()), Code.GROUP_IN_TWO_SPLITS, fault))


def has_column(source: Source, column: str) -> bool:
    name = source.origin.table_columns.get(column) or column
    return name in source.images.cells or name in source.origin.image_keys


def _column_values(source: Source, column: str, option: str) -> list[str | None]:
    """Return each row's value as text, and a label by its name."""
    if not has_column(source, column):
        hint = nearest(column, [*source.images.cells, *source.origin.image_keys], "columns")
        raise SourceError(f"{option}: there is no column {shown(column)}. {hint}")
    name = source.origin.table_columns.get(column) or column
    values = msgspec.to_builtins(source.rows.values(name))
    feature = features_of(source.schema, ()).get(name)
    if type(feature) is dict and feature.get("_type") == "ClassLabel":
        values = list(map(dict(enumerate(feature["names"])).get, values))
    return [None if value is None else id_text(value).strip() for value in values]


def row_problem(source: Source, row: int, code: Code, fault: str) -> Problem:
    split, image_id = source.images.source_splits[row], id_text(source.images.ids[row])
    file = next(file for file in source.origin.files if file.split == split)
    message = f"{image_called(image_id, source.images.names[row])} {fault}"
    return Problem(code, file.path, image_id, message, split, image_id)


# Close enough, as a share of all rows. Stopping here leaves the seed its say.
_TOLERANCE = 0.005
_MOST_EXCHANGES = 200
_MOST_SIZES = 200


def assign_groups(
    sizes: Mapping[str, int], settled: Mapping[str, str], ratios: Mapping[str, float], seed: int
) -> dict[str, str]:
    """Return the split of each group that is not `settled` in one already."""
    total = sum(sizes.values())
    needs = {split: share * total for split, share in ratios.items()}
    for group, size in sizes.items():
        if settled.get(group) in needs:
            needs[settled[group]] -= size
    fresh = sorted(
        (group for group in sizes if group not in settled),
        key=lambda group: (xxhash.xxh3_64_intdigest(f"{seed}:{group}".encode()), group),
    )
    members: dict[str, list[str]] = {split: [] for split in ratios}
    for group in fresh:
        split = max(needs, key=needs.__getitem__)
        members[split].append(group)
        needs[split] -= sizes[group]
    for _ in range(_MOST_EXCHANGES):
        is_close = max(map(abs, needs.values())) <= max(1, _TOLERANCE * total)
        if is_close or not _exchange(members, needs, sizes):
            break
    _fill_empty(members, {settled[group] for group in sizes if group in settled}, sizes)
    return {group: split for split, groups in members.items() for group in groups}


def _exchange(
    members: dict[str, list[str]], needs: dict[str, float], sizes: Mapping[str, int]
) -> bool:
    """Make the move or swap that lowers the squared error most, if any does."""
    offers: dict[str, dict[int, str | None]] = {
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


def _fill_empty(members: dict[str, list[str]], in_use: set[str], sizes: Mapping[str, int]) -> None:
    """Give each empty split a group: one that was asked for is better too large than absent."""
    for split, groups in members.items():
        spare = [g for name, g in members.items() if len(g) + (name in in_use) > 1 and g]
        if not groups and split not in in_use and spare:
            donor = max(spare, key=len)
            groups.append(min(donor, key=sizes.__getitem__))
            donor.remove(groups[0])


def linked_keys(groups: Sequence[str | None], links: Sequence[Sequence[Hashable]]) -> list[str]:
    """Return the least group that each row is joined to by a chain of equal groups or links."""
    parents = list(range(len(groups)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for values in (groups, *links):
        firsts: dict[Hashable, int] = {}
        for row, value in enumerate(values):
            if value is not None:
                parents[root(row)] = root(firsts.setdefault(value, row))
    least: dict[int, str] = {}
    for row, group in enumerate(groups):
        if group is not None:
            least[root(row)] = min(group, least.get(root(row), group))
    return [least.get(root(row)) or f"row:{row}" for row in range(len(groups))]
