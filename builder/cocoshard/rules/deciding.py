"""What `curate`, `remove` and `move` ask of a dataset, as rules and as edits of its rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.errors import DatasetError, NothingLeftError, UsageError
from cocoshard.base.options import Condition, Curation
from cocoshard.base.packed import Indices, Mask
from cocoshard.base.split_names import split_name
from cocoshard.base.text import counted, flag, listed, nearest, shown
from cocoshard.base.values import Record, digest
from cocoshard.dataset.integrity import require_all_rows
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import claimed_beyond, claimed_by
from cocoshard.rows.arrays import indices
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rules.classes import renamed_classes
from cocoshard.rules.conditions import RowFilter
from cocoshard.rules.lasting import Picture, Rules, copy_key, excluding
from cocoshard.rules.selecting import absent_files
from cocoshard.sources.origin import UNNAMED

# A condition on one of these means certain pictures, whatever they are called later.
_NAMING = ("image_id", "file_name")


@dataclass(frozen=True)
class Decision:
    """The rules that a dataset is to have, and what they do to it now."""

    rules: Rules
    curation: Curation = Curation()
    # Whether a rule names pictures that are yet to go, or to move.
    has_new_pictures: bool = False
    dropped_sources: tuple[str, ...] = ()
    # How the version's summary starts.
    action: str = "curate"
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Selection:
    """Some of a dataset's images. Each field that is set narrows the others."""

    source: str | None = None
    images: tuple[str, ...] = ()
    split: str | None = None
    where: tuple[Condition, ...] = ()

    def __bool__(self) -> bool:
        return self != Selection()


def curating(
    dataset: Dataset, curation: Curation, freeze: Sequence[str] = (), unfreeze: Sequence[str] = ()
) -> Decision:
    """Curate a dataset in place, and remember each option as a rule."""
    rules = Rules.of(dataset)
    for name in unfreeze:
        split = name if name in rules.frozen else next(iter(dataset.splits(name)))
        rules = rules.without(r.number for r in rules.items if r.split == split and not r.pictures)
    for split in (split for name in freeze for split in dataset.splits(name)):
        rules = rules if split in rules.frozen else rules.adding(split=split)
    sources = [c for c in curation.where if (c.column, c.operator) == (SOURCE_NAME, "!=")]
    if sources and dataset.manifest.sources:
        if curation != Curation(where=tuple(sources)):
            raise UsageError(
                "Taking out a source cannot be combined with other curation options. First run "
                f"cocoshard remove DATASET {flag('--source', sources[0].value)}"
            )
        return _dropping(dataset, rules, [condition.value.strip() for condition in sources])
    naming = [condition for condition in curation.where if condition.column in _NAMING]
    others = tuple(condition for condition in curation.where if condition not in naming)
    curation = _not_yet_done(msgspec.structs.replace(curation, where=others), rules)
    for single in curation.singly():
        if single.classes:
            names = renamed_classes(dataset.manifest.class_names, curation)
            single = Curation(dropped=tuple(name for name in names if name not in single.classes))
        if single and not _holds_already(single, rules):
            rules = rules.adding(single)
        if on_cells := [c for c in excluding(single) if c.column in dataset.manifest.features]:
            failing = np.flatnonzero(~_passing(dataset, on_cells))
            rules = rules.having_removed(single, _pictures(dataset, failing))
    if not naming:
        return Decision(rules, curation)
    _require_one_split(dataset, naming)
    gone = np.flatnonzero(~_passing(dataset, naming))
    request = digest(["curate", list(map(str, naming))])
    notes = [f"--where removed {counted(len(gone), 'image')}."]
    if request not in rules.requests:
        names = dataset.row_index["file_name"].to_pylist()
        notes += (*absent_files(naming, names, "="), *absent_files(naming, names, "!="))
    if len(gone) == len(dataset.row_index):
        flags = " ".join(flag("--where", str(condition)) for condition in naming)
        raise NothingLeftError(
            f"No image of {dataset.store.url} is left after {flags}, so nothing was written. "
            f"{' '.join(notes[1:]) or 'Loosen the options.'}"
        )
    rules = _naming(dataset, rules, gone, None, [request])
    return Decision(rules, curation, bool(len(gone)), notes=tuple(notes))


def removing(dataset: Dataset, selection: Selection) -> Decision:
    """Take out a source with all that it said, or else some pictures for good."""
    rules = Rules.of(dataset)
    if selection.source and selection == Selection(source=selection.source):
        return replace(_dropping(dataset, rules, [selection.source]), action="remove")
    rows, requests = _selected(dataset, selection, rules, "remove")
    if len(rows) == len(dataset.row_index):
        raise _every_image_error(dataset)
    rules = _naming(dataset, rules, rows, None, requests)
    return Decision(rules, has_new_pictures=bool(len(rows)), action="remove")


def erasing(dataset: Dataset, selection: Selection) -> Decision:
    """Take some pictures out of every version, also those that only an earlier one has."""
    rules, index = Rules.of(dataset), dataset.row_index
    is_source = selection == Selection(source=selection.source)
    scope = ["erase", selection.source, selection.split]
    requests = {image: digest([*scope, image]) for image in selection.images or [""]}
    every = pa.concat_tables(dataset.every_index())
    chosen = _of_any_version(dataset, every, selection)
    if is_source:  # A picture that another source has too is not this one's to erase.
        alone = {selection.source, None, *(s.name for s in dataset.manifest.sources if s.is_table)}
        theirs = index["image_hash"].filter(claimed_beyond(index, alone))
        chosen = chosen.filter(pc.invert(pc.is_in(chosen["image_hash"], theirs)))
    parts = []
    for image, request in requests.items():
        found = chosen.filter(_is_named(image)) if image else chosen
        # Exports reuse names and ids, so the current version's picture is the one that is meant.
        now = _of_any_version(dataset, index, selection).filter(_is_named(image))
        found = now if len(now) else found
        if image and len(found["image_hash"].unique()) > 1:
            raise DatasetError(
                f"{shown(image)} fits several pictures, so nothing was erased: "
                f"{_described(found, range(len(found)))}. Name one by its id or its name, with "
                "--split or --source."
            )
        if not (len(found) or request in rules.requests):
            if is_source and selection.source in _source_names(dataset):
                continue
            near = nearest(image, every["file_name"].unique().to_pylist(), "names") if image else ""
            fits = f"has the name or id {shown(image)}" if image else "fits those options"
            raise DatasetError(f"No image of any version of {dataset.store.url} {fits}. {near}")
        parts.append(found)
    found = pa.concat_tables([every.slice(0, 0), *parts])
    is_gone = pc.is_in(index["image_hash"], found["image_hash"]).to_numpy()
    if is_gone.all():
        raise _every_image_error(dataset)
    pairs = zip(found["image_size"].to_pylist(), found["image_hash"].to_pylist(), strict=True)
    rules = rules.erasing(Picture(size, content.hex()) for size, content in pairs)
    rules = replace(rules, requests=tuple(dict.fromkeys([*rules.requests, *requests.values()])))
    if is_source and selection.source and selection.source in _source_names(dataset):
        return replace(_dropping(dataset, rules, [selection.source]), action="erase")
    return Decision(rules, has_new_pictures=bool(is_gone.any()), action="erase")


def _is_named(image: str) -> pc.Expression:
    return (pc.field("file_name") == image) | (pc.field("image_id") == image)


def _of_any_version(dataset: Dataset, index: pa.Table, selection: Selection) -> pa.Table:
    """The rows of an index that are of the selection's source and split."""
    if split := selection.split:
        index = index.filter(pc.field("split").isin([split, split_name(split) or split]))
    if source := selection.source:
        # Rows that `build` wrote name no source.
        is_first = source == _source_names(dataset)[0]
        index = index.filter(claimed_by(index, [source, None] if is_first else [source]))
    return index


def _every_image_error(dataset: Dataset) -> NothingLeftError:
    return NothingLeftError(
        f"That is every image of {dataset.store.url}, so nothing was removed. A dataset cannot be "
        "empty; to be rid of it, delete its folder."
    )


def moving(dataset: Dataset, selection: Selection, to: str) -> Decision:
    """Put some pictures in a split, and keep them there."""
    rules = Rules.of(dataset)
    rows, requests = _selected(dataset, selection, rules, f"move to {to}")
    is_new = any(split != to for split in dataset.row_index["split"].take(rows).to_pylist())
    if is_new or not set(requests) <= set(rules.requests):
        rules = _naming(dataset, rules, rows, to, requests)
    return Decision(rules, has_new_pictures=is_new, action="move")


def lifting(dataset: Dataset, number: int) -> Decision:
    """Lift a rule for what comes later. One that was lifted before is no error."""
    rules = Rules.of(dataset)
    if not 0 < number <= rules.made:
        known = listed((f"{rule.number} ({rule})" for rule in rules.items), 20) or "none"
        raise DatasetError(f"{dataset.store.url} has no rule {number}. Its rules are: {known}.")
    return Decision(rules.without([number]), action=f"lift rule {number}")


def _not_yet_done(curation: Curation, rules: Rules) -> Curation:
    """Without the options that judged the rows before they were shrunk, and would judge anew."""
    steps = [rule.curation for rule in rules.items]
    last_shrinking = max((n for n, step in enumerate(steps) if step.max_side), default=0)
    for single in curation.singly():
        if (single.min_box or single.where) and single in steps[:last_shrinking]:
            done = {"min_box": None} if single.min_box else {"where": ()}
            curation = msgspec.structs.replace(curation, **done)
    return curation


def _holds_already(single: Curation, rules: Rules) -> bool:
    """Whether a rule says the same, and no later one has changed what it would do."""
    steps = [rule.curation for rule in rules.items if rule.curation]
    renames = dict(single.rename)
    if single not in steps or not renames.keys().isdisjoint(renames.values()):
        return False
    later = steps[len(steps) - steps[::-1].index(single) :]
    if single.rename:
        return not any(new in renames for step in later for _, new in step.rename)
    return bool(single.min_box or single.max_side or single.where or single.scrub) or not any(
        step.edits_rows for step in later
    )


def _dropping(dataset: Dataset, rules: Rules, names: Sequence[str]) -> Decision:
    known = _source_names(dataset)
    requests = {name: digest(["remove source", name]) for name in names}
    for name in names:
        if name not in known and requests[name] not in rules.requests:
            raise _no_source_error(dataset, name)
    if set(known) <= set(names):
        raise NothingLeftError(
            f"{dataset.store.url} has no other source than {listed(known)}, so nothing was "
            "removed. A dataset cannot be empty; to be rid of it, delete its folder."
        )
    rules = replace(rules, requests=tuple(dict.fromkeys([*rules.requests, *requests.values()])))
    return Decision(rules, dropped_sources=tuple(name for name in names if name in known))


def _source_names(dataset: Dataset) -> list[str]:
    return [name or origin.name or UNNAMED for name, origin in dataset.manifest.origins.items()]


def _no_source_error(dataset: Dataset, name: str) -> DatasetError:
    near = nearest(name, _source_names(dataset), "sources")
    return DatasetError(f"{dataset.store.url} has no source {shown(name)}. {near}")


def _naming(
    dataset: Dataset, rules: Rules, rows: Indices, split: str | None, requests: Iterable[str]
) -> Rules:
    """The rules with one more, about the pictures of these rows."""
    if not len(rows):
        return rules
    rules = rules.adding(pictures=_pictures(dataset, rows), split=split)
    return replace(rules, requests=tuple(dict.fromkeys([*rules.requests, *requests])))


def _pictures(dataset: Dataset, rows: Indices) -> list[Picture]:
    index = dataset.row_index
    chosen = index.select(["image_size", "image_hash", "source_split", "file_name"]).take(rows)
    left = Counter(index["image_hash"].to_pylist()) - Counter(chosen["image_hash"].to_pylist())
    pictures = (
        Picture(size, content.hex(), copy_key(source_split, name) if left[content] else "")
        for size, content, source_split, name in zip(*chosen.to_pydict().values(), strict=True)
    )
    return sorted(set(pictures))


def _selected(
    dataset: Dataset, selection: Selection, rules: Rules, verb: str
) -> tuple[Indices, list[str]]:
    """The positions of the chosen rows, and a digest of each request that chose them.

    To find nothing is an error, unless the same request was carried out before.
    """
    index, url = dataset.row_index, dataset.store.url
    scope = [verb, selection.source, selection.split, list(map(str, selection.where))]
    requests = [digest([*scope, image]) for image in selection.images or [""]]
    is_repeat = set(requests) <= set(rules.requests)
    is_chosen = _passing(dataset, selection.where)
    if selection.split and not (is_repeat and selection.split not in dataset.splits()):
        (split,) = dataset.splits(selection.split)
        is_chosen &= pc.equal(index["split"], split).to_numpy()
    elif selection.split:
        is_chosen[:] = False
    if selection.source and selection.source not in _source_names(dataset) and not is_repeat:
        raise _no_source_error(dataset, selection.source)
    if selection.source and dataset.manifest.sources:
        is_chosen &= claimed_by(index, [selection.source])
    rows = np.flatnonzero(is_chosen)
    if not selection.images:
        if not (len(rows) or is_repeat):
            raise DatasetError(f"No image of {url} fits those options, so nothing was changed.")
        return rows, requests
    by_name: dict[str, set[int]] = {image: set() for image in selection.images}
    for column in _NAMING:
        for row, name in zip(rows.tolist(), index[column].take(rows).to_pylist(), strict=True):
            if name in by_name:
                by_name[name].add(row)
    for (image, found), request in zip(by_name.items(), requests, strict=True):
        if len(found) > 1:
            raise DatasetError(
                f"{shown(image)} fits {len(found):,} images, so nothing was changed: "
                f"{_described(index, sorted(found))}. Name one by its id or its name, with "
                "--split or --source."
            )
        if not found and request not in rules.requests:
            near = nearest(image, index["file_name"].take(rows).to_pylist(), "names")
            raise DatasetError(f"No such image of {url} has the name or id {shown(image)}. {near}")
    return indices(sorted(set().union(*by_name.values()))), requests


def _described(index: pa.Table, rows: Sequence[int]) -> str:
    def described(row: Record) -> str:
        source = f", from {row[SOURCE_NAME]}" if row[SOURCE_NAME] else ""
        return f"{shown(row['file_name'])} (id {row['image_id']}, in {row['split']}{source})"

    return listed(dict.fromkeys(map(described, index.take(list(rows[:100])).to_pylist())), 10)


def _passing(dataset: Dataset, conditions: Sequence[Condition]) -> Mask:
    """Which rows of the row index meet the conditions."""
    manifest = dataset.manifest
    if not conditions:
        return np.ones(len(dataset.row_index), np.bool_)
    require_all_rows(dataset)
    where = RowFilter(conditions, manifest.features, manifest.origin.table_columns)

    def passes() -> Iterator[Mask]:
        for split, shards in manifest.splits().items():
            for shard in shards:
                for batch in dataset.batches(shard, ["image_id", *where.columns]):
                    yield where.passes(batch, [split] * len(batch))

    return np.concatenate(list(passes()))


def _require_one_split(dataset: Dataset, conditions: Sequence[Condition]) -> None:
    """Refuse an id or a name that several splits have, as COCO's files number each from 1."""
    index = dataset.row_index
    for condition in conditions:
        value = condition.value.removeprefix("=").strip()
        rows = np.flatnonzero(pc.equal(index[condition.column], value).to_numpy())
        splits = index["split"].take(rows).unique().to_pylist()
        if condition.operator in ("=", "!=") and len(splits) > 1:
            raise DatasetError(
                f"{condition.column} {shown(value)} fits images of several splits, so nothing was "
                f"changed: {_described(index, rows.tolist())}. Say which split is meant: "
                f"cocoshard remove DATASET {flag('--image', value)} {flag('--split', splits[-1])}"
            )
