"""What goes in `extra`: how each source record differs from what the typed columns imply.

A patch is an object with `set` (keys and the source's values), `drop` (keys that the source did
not have) and `at` (the record's place among its image's annotations). Origins are an object with
a patch for each file that holds the record, by the file's role.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from cocoshard.base.values import Record
from cocoshard.coco.fields import NOTES

Patch: TypeAlias = Record
Origins: TypeAlias = dict[str, Patch]


def make_patch(implied: Record, record: Record) -> Patch:
    """What turns `implied` back into the source of the decoded `record`."""
    patch = dict(record.get(NOTES, ()))
    changed = {
        key: value
        for key, value in record.items()
        if key is not NOTES and implied.get(key) is not value and implied.get(key) != value
    }
    changed.update(patch.get("set", ()))
    if changed:
        patch["set"] = changed
    if dropped := sorted(implied.keys() - record.keys() - changed.keys()):
        patch["drop"] = dropped
    return patch


def apply_patch(implied: Record, patch: Patch) -> Record:
    if not patch:
        return implied
    dropped = patch.get("drop", ())
    return {k: v for k, v in implied.items() if k not in dropped} | dict(patch.get("set", ()))


def unless_usual(origins: Origins, usual_roles: Sequence[str]) -> Origins | None:
    """None for the common case: the usual files hold the record just as the columns imply."""
    return None if list(origins) == list(usual_roles) and not any(origins.values()) else origins


def or_usual(origins: Origins | None, usual_roles: Sequence[str]) -> Origins:
    return {role: {} for role in usual_roles} if origins is None else origins


def merged(records: Iterable[Record]) -> Record:
    """One record from several files' accounts of it: for each key, the first that says anything."""
    result: Record = {}
    for record in records:
        if not result:
            result.update(record)
        else:
            result.update((k, v) for k, v in record.items() if result.get(k) in (None, []))
    result.pop(NOTES, None)
    return result


def note_places(records: Iterable[Record]) -> None:
    """Remember the order of one image's annotations, where the columns' order is another."""
    for place, record in enumerate(records):
        record.setdefault(NOTES, {}).setdefault("at", place)


def in_source_order(placed: list[tuple[int | None, Record]]) -> list[Record]:
    """The inverse of `note_places`: records with no place of their own fill the gaps in turn."""
    records = [record for place, record in placed if place is None]
    if len(records) < len(placed):
        noted = [(place, record) for place, record in placed if place is not None]
        for place, record in sorted(noted, key=lambda pair: pair[0]):
            records.insert(place, record)
    return records
