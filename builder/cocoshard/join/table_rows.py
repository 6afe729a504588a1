"""Which row of the metadata table each image gets."""

from collections.abc import Sequence

from cocoshard.base.errors import SourceError
from cocoshard.base.problems import Code, Problem, Report
from cocoshard.base.split_names import exact_meaning, split_name
from cocoshard.base.text import as_unicode, shown
from cocoshard.base.values import same
from cocoshard.join.images import Images
from cocoshard.join.keys import KeyIndex
from cocoshard.source.table import Table


def images_of_rows(table: Table, images: Images, items: Sequence[int]) -> list[Sequence[int]]:
    """For each row of the table, the images that its key means."""
    index = KeyIndex(images, items)

    def by_name() -> list[Sequence[int]]:
        exact = list(map(index.by_name, table.keys))
        loose = [fits or index.by_path(key) for fits, key in zip(exact, table.keys, strict=True)]
        return _narrowed_by_split(table, images, loose)

    def by_id() -> list[Sequence[int]]:
        matches = _narrowed_by_split(table, images, list(map(index.by_id, table.keys)))
        # Splits often each count from 0, and then an id alone does not say which picture.
        return [fits if len(fits) < 2 or index.are_one_picture(fits) else () for fits in matches]

    likely, other = (by_id, by_name) if table.key_is_id else (by_name, by_id)
    matches = likely()
    if not any(matches):
        return other()
    if table.key_is_id and not all(matches):
        # Kaggle's `image_id` is the file's stem, which can be another image's id by chance.
        known = sum(1 for key in table.keys if index.by_id(key))
        if index.stem_count(table.keys) > known:
            return other()
    return matches


def match_rows(
    table: Table, images: Images, items: Sequence[int], report: Report
) -> dict[int, int]:
    """The row of each image that has one."""
    matches = images_of_rows(table, images, items)
    if table.keys and items and not any(matches):
        if shared := next(filter(KeyIndex(images, items).by_id, table.keys), None):
            raise SourceError(
                f"{table.name} does not say which images its rows are for: several splits have "
                f"an image with the id {shown(shared)}. Add a `split` column, or a `filename` one."
            )
        ours = images.ids[items[0]] if table.key_is_id else images.names[items[0]]
        raise SourceError(
            f"No key of {table.name} matches an image: its column {shown(table.key)} holds "
            f"{shown(table.keys[0])}, and the COCO file has {shown(ours)}. "
            "Name the right column with --metadata-key."
        )
    chosen: dict[int, int] = {}
    for row, fits in enumerate(matches):
        for item in fits:
            first = chosen.setdefault(item, row)
            if first != row and table.keys[row] == images.names[item] != table.keys[first]:
                chosen[item] = row  # An exact name beats an earlier loose fit.
    for row, fits in enumerate(matches):
        if not fits:
            _report_row(
                table, row, Code.METADATA_UNMATCHED_ROW, "fits no one image; skipped", report
            )
        elif (first := chosen[fits[0]]) != row and _differ(table, first, row):
            fault = f"repeats line {table.lines[first]} with other values; skipped"
            _report_row(table, row, Code.METADATA_REPEATED_KEY, fault, report)
    return chosen


def _narrowed_by_split(
    table: Table, images: Images, matches: list[Sequence[int]]
) -> list[Sequence[int]]:
    """Where each split has its own image 1, a `split` column says which a row is for."""
    column = next(
        (name for name in table.columns if name.lower() in ("split", "subset", "set")), None
    )
    for row, value in enumerate(table.text(column) if column else ()):
        if len(matches[row]) > 1 and value:
            split = exact_meaning(value) or split_name(value)
            matches[row] = [i for i in matches[row] if images.files[i].split == split] or matches[
                row
            ]
    return matches


def _report_row(table: Table, row: int, code: Code, fault: str, report: Report) -> None:
    key = as_unicode(table.keys[row])
    report(Problem(code, table.name, key, f"line {table.lines[row]}: {shown(key)} {fault}"))


def _differ(table: Table, a: int, b: int) -> bool:
    return any(not same(v[a], v[b]) for name, v in table.columns.items() if name != table.key)
