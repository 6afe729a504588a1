"""Three-way merging of text that never drops what either side wrote."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from cocoshard.output.card import paragraphs


def merge_text(base: str, theirs: str, ours: str) -> str:
    """A line that either side removed goes. Where both wrote in one place, both texts stay."""
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    if not base:
        return "\n\n".join(_union(paragraphs(theirs), paragraphs(ours)))
    lines = base.split("\n")
    their_kept, their_added = _changes(lines, theirs.split("\n"))
    our_kept, our_added = _changes(lines, ours.split("\n"))
    merged = []
    for number in range(len(lines) + 1):
        merged += _both(their_added.get(number, []), our_added.get(number, []))
        if number in their_kept and number in our_kept:
            merged.append(lines[number])
    return "\n".join(merged).strip("\n")


def _changes(base: list[str], side: list[str]) -> tuple[set[int], dict[int, list[str]]]:
    """Which of the base's lines a side kept, and what it put before each."""
    kept: set[int] = set()
    added = {}
    for kind, start, end, first, last in SequenceMatcher(None, base, side, False).get_opcodes():
        if kind == "equal":
            kept.update(range(start, end))
        else:
            added[start] = side[first:last]
    return kept, added


def _both(theirs: list[str], ours: list[str]) -> list[str]:
    if not (theirs and ours):
        return theirs or ours
    if all(theirs) and all(ours):  # Such as the rows of a table, which a blank line would end.
        return list(_union(theirs, ours))
    text = "\n\n".join(_union(paragraphs("\n".join(theirs)), paragraphs("\n".join(ours))))
    return [""] * (not theirs[0]) + text.split("\n") + [""] * (not (theirs[-1] and ours[-1]))


def _union(theirs: list[str], ours: list[str]) -> Iterator[str]:
    for kind, start, end, first, last in SequenceMatcher(None, theirs, ours, False).get_opcodes():
        yield from theirs[start:end]
        if kind != "equal":
            yield from ours[first:last]
