"""One label map for all files and splits, matched by name."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from cocoshard.base.problems import Code, Note, Problem, Report
from cocoshard.base.text import counted, listed, shown
from cocoshard.base.values import Record, id_text, is_int_text


def declared_categories(tables: Record) -> Iterator[tuple[str, Record]]:
    """Each category's id as text, and its record."""
    categories = tables.get("categories")
    if type(categories) is dict:  # A lone record, or an object from ids to names or records.
        entries = categories.items()
        categories = (
            [categories]
            if "id" in categories
            else [{"id": k, **v} if type(v) is dict else {"id": k, "name": v} for k, v in entries]
        )
    for category in categories if type(categories) is list else ():
        if type(category) is dict and category.get("id") is not None:
            yield id_text(category["id"]), category


def name_of(category_id: str, category: Record) -> str:
    name = category.get("name")
    return placeholder(category_id) if name in (None, "") else id_text(name)


def placeholder(category_id: str | None) -> str:
    return "unknown" if category_id is None else f"unknown-{category_id}"


def class_names(
    file: str, tables: Record, uses: dict[str | None, int], report: Report, note: Note
) -> dict[str | None, str]:
    """The name of each id that a file declares or uses, in the order of the ids."""
    names: dict[Any, str] = {}
    for category_id, category in declared_categories(tables):
        name = name_of(category_id, category)
        if names.setdefault(category_id, name) != name:
            message = (
                f"category {category_id} is called both {shown(names[category_id])} and "
                f"{shown(name)}; the first is used"
            )
            report(Problem(Code.CONFLICTING_CATEGORY, file, category_id, message))
    ordered = {key: names[key] for key in sorted(names, key=_id_order)}
    used = [(name, key) for key, name in ordered.items() if key in uses]
    if merged := [name for name, count in Counter(name for name, _ in used).items() if count > 1]:
        ids = [key for name, key in used if name == merged[0]]
        others = f" So it is with {listed(map(shown, merged[1:]), 5)}." * (len(merged) > 1)
        note(
            f"{file} has objects of the categories {listed(ids)}, all called "
            f"{shown(merged[0])}, and "
            f"they are one class.{others} To keep them apart, give each a name of its own."
        )
    for unknown in sorted(uses.keys() - names.keys(), key=_id_order):
        ordered[unknown] = placeholder(unknown)
        what = "no category_id" if unknown is None else f"the undeclared category_id {unknown}"
        message = (
            f"{counted(uses[unknown], 'annotation')} with {what}, labelled {ordered[unknown]!r}"
        )
        report(Problem(Code.UNKNOWN_CATEGORY, file, unknown or "", message))
    return ordered


def extend_labels(existing: Iterable[str], names: Iterable[str]) -> tuple[str, ...]:
    """A class keeps the index that it has, even when the source has lost it."""
    return tuple(dict.fromkeys([*existing, *names]))


def _id_order(text: str | None) -> tuple[int, int, str]:
    if text is None:
        return (2, 0, "")
    return (0, int(text), "") if is_int_text(text) else (1, 0, text)
