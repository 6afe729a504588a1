"""The curation options, checked and put into one form. A manifest stores them as they are."""

import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from cocoshard.base.errors import UsageError
from cocoshard.base.text import flag, shown

Where: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None
Renames: TypeAlias = str | Sequence[str] | Mapping[str, str] | None
_SEVERAL = (list, tuple, set, frozenset)


class Condition(msgspec.Struct, frozen=True, array_like=True):
    column: str
    operator: str
    # Empty for null.
    value: str

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{self.value}"


class Curation(msgspec.Struct, frozen=True, omit_defaults=True):
    """In the order in which they apply."""

    rename: tuple[tuple[str, str], ...] = ()
    classes: tuple[str, ...] = ()
    min_box: float | None = None
    where: tuple[Condition, ...] = ()
    drop_empty: bool = False
    max_side: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Curation":
        min_box, max_side = given.get("min_box"), given.get("max_side")
        if min_box is not None and not (_is_number(min_box) and min_box >= 0):
            raise UsageError(f"--min-box must be a number of pixels; got {shown(min_box)}.")
        if max_side is not None and not (_is_number(max_side) and max_side == int(max_side) > 0):
            raise UsageError(f"--max-side must be a whole number from 1 up; got {shown(max_side)}.")
        return cls(
            _renames(given.get("rename")),
            _classes(given.get("classes")),
            float(min_box) if min_box else None,
            parse_conditions(given.get("where")),
            bool(given.get("drop_empty")),
            max_side and int(max_side),
        )

    def __bool__(self) -> bool:
        return self != Curation()

    @property
    def edits_rows(self) -> bool:
        """As opposed to only choosing among them."""
        return bool(self.rename or self.classes or self.min_box or self.max_side)

    def flags(self) -> Iterator[tuple[str, str]]:
        """Each option's name, and it as it is typed."""
        yield from (("rename", flag("--rename", "=".join(pair))) for pair in self.rename)
        if self.classes:
            yield "classes", flag("--classes", ",".join(self.classes))
        if self.min_box:
            yield "min_box", f"--min-box {self.min_box:g}"
        yield from (("where", flag("--where", str(condition))) for condition in self.where)
        if self.drop_empty:
            yield "drop_empty", "--drop-empty"
        if self.max_side:
            yield "max_side", f"--max-side {self.max_side}"


def parse_conditions(where: Where) -> tuple[Condition, ...]:
    if isinstance(where, Mapping):
        return tuple(
            Condition(str(column), "=", "" if value is None else str(value))
            for column, values in where.items()
            for value in (sorted(values, key=str) if isinstance(values, _SEVERAL) else [values])
        )
    conditions = []
    for text in _texts("--where", where):
        if not (found := re.fullmatch(r"(.+?)(<=|>=|!=|=|<|>)(.*)", text, re.DOTALL)):
            raise UsageError(
                f"--where {shown(text)}: write it as COLUMN=VALUE, such as country=KE, or with !=, "
                "<, <=, > or >=. In a shell, put quotes around one that has < or >."
            )
        conditions.append(Condition(found[1].strip(), found[2], found[3]))
    return tuple(conditions)


def _renames(given: Renames) -> tuple[tuple[str, str], ...]:
    if isinstance(given, Mapping):
        pairs = [(str(old), str(new or "")) for old, new in given.items()]
    else:
        pairs = list(map(_rename, _texts("--rename", given)))
    renames: dict[str, str] = {}
    for old, new in pairs:
        if not (old and new.strip()):
            raise UsageError(f"--rename {shown(old)}: write it as OLD=NEW, such as botle=bottle.")
        if renames.setdefault(old, new.strip()) != new.strip():
            raise UsageError(f"--rename gives {shown(old)} two new names. Keep one.")
    return tuple(sorted(renames.items()))


def _rename(text: str) -> tuple[str, str]:
    """A space after the old name may be its fault, unless one stands after the sign too."""
    old, _, new = text.partition("=")
    if re.search(",.*=", new):
        raise UsageError(f"--rename {shown(text)}: give --rename once for each class.")
    return old.removesuffix(" ") if new.startswith(" ") else old, new


def _classes(given: str | Sequence[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",") if name.strip()]
    if not (names := _texts("--classes", given)):
        raise UsageError("--classes names no class. Write it like person,dog,cat.")
    return tuple(dict.fromkeys(names))


def _texts(option: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else () if given is None else given
    if not (isinstance(texts, _SEVERAL) and all(isinstance(text, str) for text in texts)):
        raise UsageError(f"{option} takes text, or a list of it; got {shown(given)}.")
    return sorted(texts) if isinstance(texts, set | frozenset) else list(texts)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
