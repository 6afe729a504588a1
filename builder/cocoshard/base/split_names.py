"""What a name says about a split."""

import re

STANDARD = ("train", "validation", "test")
_MEANINGS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
# `datasets` reserves "all", and an output keeps its Parquet in "data".
_RESERVED = ("all", "data")


def exact_meaning(name: str) -> str | None:
    """The split of a name such as `val`, `Train2017` or `test_set`."""
    match = re.fullmatch(r"([a-z]+?)[-_ ]?(?:\d*|set|data|images)", name.strip().lower())
    return _MEANINGS.get(match[1]) if match else None


def mentioned_split(name: str) -> str | None:
    """The split that any word of a name means, the last such word counting."""
    if re.search(r"test[-_]dev", name.lower()):
        return "test_dev"
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next(filter(None, map(exact_meaning, reversed(words))), None)


def split_name(name: str) -> str:
    """A user's name for a split, in a form that `datasets` and every file system accept."""
    word = name.strip().lower()
    safe = _MEANINGS.get(word) or re.sub(r"\W+", "_", name.strip())[:60].strip("_") or "split"
    return f"{safe}_split" if safe.lower() in _RESERVED else safe


def split_order(name: str) -> tuple[int, str]:
    return (STANDARD.index(name) if name in STANDARD else len(STANDARD), name)
