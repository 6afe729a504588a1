"""Which split each row goes to: its source's, or one chosen by ratios or by a column."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations, pairwise

import xxhash

from cocoshard.base.errors import SourceError
from cocoshard.base.options import SplitOptions
from cocoshard.base.problems import Code, Problem, Report
from cocoshard.base.split_names import split_name, split_order
from cocoshard.base.text import listed, shown
from cocoshard.base.values import id_text
from cocoshard.join.source import Source
from cocoshard.schema.arrays import Indices, indices
from cocoshard.schema.fields import parse_record

_MOST_SPLITS = 100
# Close enough, as a share of all rows. Stopping here leaves the seed its say.
_TOLERANCE = 0.005
_MOST_EXCHANGES = 200
_MOST_SIZES = 200


def assign_splits(
    source: Source, options: SplitOptions, settled: Mapping[str, str], report: Report
) -> tuple[dict[str, Indices], dict[str, str]]:
    """Each split's positions in the source's rows, and the split of each group."""
    splits = source.rows.source_splits
    groups: dict[str, str] = {}
    if options.column is not None:
        splits = _by_column(source, options.column, report)
    elif options.ratios:
        splits, groups = _by_ratios(source, options, settled, report)
    members = defaultdict(list)
    for row, split in enumerate(splits):
        members[split].append(row)
    ids = source.rows.ids
    for split, rows in members.items() if options else ():
        rows.sort(key=ids.__getitem__)
        for row in (b for a, b in pairwise(rows) if ids[a] == ids[b]):
            fault = f"shares its id with an image from another file, in the new {split} split"
            report(_problem(source, row, Code.REPEATED_IMAGE_ID, fault))
    return {s: indices(members[s]) for s in sorted(members, key=split_order)}, groups


def missing_classes(counts: Mapping[str, Mapping[str, int]], location: str) -> Iterator[Problem]:
    """`counts` holds each split's objects by class name."""
    used = dict.fromkeys(name for classes in counts.values() for name in classes)
    for split, classes in counts.items():
        for name in used if any(counts.values()) else ():
            if name not in classes:
                message = f"the {split} split has no {shown(name)}; another --seed may help"
                yield Problem(Code.CLASS_MISSING_FROM_SPLIT, location, name, message, split)


def _by_column(source: Source, column: str, report: Report) -> list[str]:
    values = _column_values(source, column, "--split-column")
    names = {value: split_name(value) for value in set(values) if value}
    if len(names) > _MOST_SPLITS:
        raise SourceError(
            f"The column {shown(column)} has {len(names):,} values, too many for splits. "
            "To keep each in one split, use --group-by with --split-ratios."
        )
    splits = list(source.rows.source_splits)
    for row, value in enumerate(values):
        if value:
            splits[row] = names[value]
        else:
            fault = f"has no {shown(column)}, and stays in {splits[row]}"
            report(_problem(source, row, Code.NO_SPLIT_VALUE, fault))
    return splits


def _by_ratios(
    source: Source, options: SplitOptions, settled: Mapping[str, str], report: Report
) -> tuple[list[str], dict[str, str]]:
    splits = list(source.rows.source_splits)
    divided = splits[0] if len(set(splits)) == 1 else "train"
    if divided not in splits:
        raise SourceError(
            f"--split-ratios divides the train split, and {source.location} has only "
            f"{listed(source.splits)}. Name one with --annotations train=FILE."
        )
    ratios: dict[str, float] = defaultdict(float)
    for name, share in options.ratios:
        ratios[split_name(name)] += share
    groups = _groups(source, options.group_by, divided, report)
    sizes = Counter(group for group, split in zip(groups, splits, strict=True) if split == divided)
    # A group that the source has in another split must follow it there, or it would leak.
    pinned = {g: s for g, s in zip(groups, splits, strict=True) if s != divided and g in sizes}
    known = {**pinned, **settled} if options.group_by else dict(settled)
    known |= assign_groups(sizes, known, ratios, options.seed)
    splits = [known[g] if s == divided else s for g, s in zip(groups, splits, strict=True)]
    if options.group_by:
        _report_leaks(source, groups, splits, report)
    return splits, known


def _groups(source: Source, column: str | None, divided: str, report: Report) -> list[str]:
    # By name and not by id, because tools renumber images each time they export.
    alone = [f"image:{name}" for name in source.rows.names]
    if column is None:
        return alone
    values = _column_values(source, column, "--group-by")
    for row, value in enumerate(values):
        if not value and source.rows.source_splits[row] == divided:
            fault = f"has no {shown(column)}, and is a group of its own"
            report(_problem(source, row, Code.NO_SPLIT_VALUE, fault))
    return [f"group:{value}" if value else own for value, own in zip(values, alone, strict=True)]


def _report_leaks(source: Source, groups: list[str], splits: list[str], report: Report) -> None:
    homes: dict[str, dict[str, int]] = defaultdict(dict)
    for row, (group, split) in enumerate(zip(groups, splits, strict=True)):
        homes[group].setdefault(split, row)
    for group, rows in homes.items():
        if len(rows) > 1 and group.startswith("group:"):
            fault = f"is of the group {shown(group[6:])}, which the source has in {listed(rows)}"
            report(_problem(source, max(rows.values()), Code.GROUP_IN_TWO_SPLITS, fault))


def _column_values(source: Source, column: str, option: str) -> list[str | None]:
    rows = source.rows
    image_keys = [field.name for field in source.schema.image_extras]
    name = source.table_columns.get(column) or column
    if name in rows.metadata:
        values = rows.metadata[name].to_pylist()
    elif name in image_keys:
        values = [None] * len(rows)
        for part in reversed(rows.files):
            for row, text in zip(part.image_rows.tolist(), part.images.read(), strict=True):
                values[row] = parse_record(text, part.file.path).get(name, values[row])
    else:
        known = listed(map(shown, [*rows.metadata, *image_keys]), 40) or "none"
        raise SourceError(
            f"{option}: there is no column {shown(column)}. The columns are: {known}."
        )
    return [None if value is None else id_text(value).strip() for value in values]


def _problem(source: Source, row: int, code: Code, fault: str) -> Problem:
    split, image_id = source.rows.source_splits[row], id_text(source.rows.ids[row])
    file = next(file for file in source.files if file.split == split)
    return Problem(code, file.path, image_id, f"image {image_id} {fault}", split, image_id)


def assign_groups(
    sizes: Mapping[str, int], settled: Mapping[str, str], ratios: Mapping[str, float], seed: int
) -> dict[str, str]:
    """The split of each group that is not `settled` in one already."""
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
    """A split that was asked for is better too large than absent."""
    for split, groups in members.items():
        spare = [g for name, g in members.items() if len(g) + (name in in_use) > 1 and g]
        if not groups and split not in in_use and spare:
            donor = max(spare, key=len)
            groups.append(min(donor, key=sizes.__getitem__))
            donor.remove(groups[0])
