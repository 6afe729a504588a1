"""Options as users write them, checked and put into one form."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from cocoshard.base.errors import UsageError

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None
SplitPaths: TypeAlias = (
    PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]] | None
)
Exif: TypeAlias = Literal["auto", "stored", "displayed"]
Ratios: TypeAlias = str | Mapping[str, float] | None


@dataclass(frozen=True)
class SplitPath:
    """A `[SPLIT=]PATH` argument."""

    split: str | None
    path: str


@dataclass(frozen=True)
class SourceOptions:
    annotations: tuple[SplitPath, ...] = ()
    images: tuple[SplitPath, ...] = ()
    metadata: str | None = None
    metadata_key: str | None = None
    only_listed: bool = False
    exif: Exif = "auto"

    @classmethod
    def parse(
        cls,
        annotations: SplitPaths,
        images: SplitPaths,
        metadata: PathLike | None,
        metadata_key: str | None,
        only_listed: bool,
        exif: Exif,
    ) -> "SourceOptions":
        require_choice("exif", exif, ("auto", "stored", "displayed"))
        table = None if metadata is None else os.fspath(metadata)
        return cls(
            _split_paths(annotations), _split_paths(images), table, metadata_key, only_listed, exif
        )


@dataclass(frozen=True)
class SplitOptions:
    ratios: tuple[tuple[str, float], ...] = ()
    group_by: str | None = None
    column: str | None = None
    seed: int = 0

    @classmethod
    def parse(
        cls, ratios: Ratios, group_by: str | None, column: str | None, seed: int
    ) -> "SplitOptions":
        if column is not None and (ratios or group_by):
            raise UsageError("Give either --split-column or --split-ratios, not both.")
        if group_by is not None and not ratios:
            raise UsageError("--group-by needs --split-ratios, such as train=0.8,test=0.2.")
        return cls(_shares(ratios), group_by, None, seed) if ratios else cls(column=column)

    def __bool__(self) -> bool:
        return bool(self.ratios) or self.column is not None


def require_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{option} must be one of {', '.join(choices)}; got {value!r}.")


def parse_size(size: int | str) -> int:
    """Bytes in `500MB` or `1GiB`, with the units that `datasets` uses."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if match:
        number, unit, binary = match.groups()
        scale = (1024 if binary else 1000) ** ("kmgt".index(unit) + 1) if unit else 1
        if count := int(float(number) * scale):
            return count
    raise UsageError(f"{size!r} is not a size. Write it like 500MB or 1GiB.")


def worker_count(workers: int | None) -> int:
    if workers is None:
        affinity = getattr(os, "sched_getaffinity", None)
        return len(affinity(0)) if affinity else os.cpu_count() or 1
    if workers < 1:
        raise UsageError(f"workers must be at least 1; got {workers}.")
    return workers


def _split_paths(value: SplitPaths) -> tuple[SplitPath, ...]:
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return tuple(
            SplitPath(str(split), os.fspath(path))
            for split, paths in value.items()
            for path in _as_sequence(paths)
        )
    return tuple(_split_path(os.fspath(item)) for item in _as_sequence(value))


def _as_sequence(value: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [value] if isinstance(value, str | os.PathLike) else value


def _split_path(text: str) -> SplitPath:
    match = re.fullmatch(r"([\w-]+)=(.+)", text)
    if match and not os.path.exists(text):
        return SplitPath(match[1], match[2])
    return SplitPath(None, text)


def _shares(ratios: str | Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    refusal = UsageError(
        f"Cannot read the split ratios {ratios!r}. Write them like "
        "train=0.8,validation=0.1,test=0.1, adding up to 1 or to 100."
    )
    try:
        pairs: list[Any] = (
            [part.split("=") for part in ratios.split(",")]
            if isinstance(ratios, str)
            else list(ratios.items())
        )
        shares = {str(name).strip(): float(share) for name, share in pairs}
    except (TypeError, ValueError):
        raise refusal from None
    total = sum(shares.values())
    adds_up = any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100))
    if len(shares) < len(pairs) or "" in shares or min(shares.values()) < 0 or not adds_up:
        raise refusal
    return tuple(sorted((name, round(s / total, 9)) for name, s in shares.items() if s))
