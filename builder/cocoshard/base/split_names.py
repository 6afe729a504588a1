"""What a name says about a split."""

import re
from collections.abc import Sequence

from cocoshard.base.text import words_of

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
# Fits every path for whose name `listed_split` gives a split, and few others.
MAY_BE_LIST = f"(?i)({'|'.join(_MEANINGS)})[^/]*$"
# `datasets` reserves "all", and an output keeps its Parquet in "data".
_RESERVED = ("all", "data")


def exact_meaning(name: str) -> str | None:
    """The split of a name such as `val`, `Train2017` or `test_set`."""
    match = re.fullmatch(r"([a-z]+?)[-_ ]?(?:\d*|set|data|images)", name.strip().lower())
    return _MEANINGS.get(match[1]) if match else None


def mentioned_splits(name: str) -> list[str]:
    """The split that each word of a name means, where it means one."""
    if re.search(r"test[-_]dev", name.lower()):
        return ["test_dev"]
    return list(filter(None, map(exact_meaning, words_of(name))))


def mentioned_split(name: str) -> str | None:
    """The last split that a name's words mention."""
    return next(reversed(mentioned_splits(name)), None)


def listed_split(file_name: str) -> str | None:
    """The split of a list such as `val.txt`, `train_list.txt` or `autosplit_test.txt`."""
    stem = file_name.rpartition(".")[0].lower()
    return exact_meaning(re.sub(r"^(autosplit|list)[-_]|[-_]?(list|files|ids)$", "", stem))


def is_trainval(path: str) -> bool:
    """Whether a list is named as that of train and validation together."""
    return bool(re.search(r"train[\W_]?val[^/]*$", path.lower()))


def folder_split(folders: Sequence[str]) -> str | None:
    """The split of the innermost folder that is named as one."""
    return next(filter(None, map(exact_meaning, reversed(folders))), None)


def is_part_of(split: str, folder: str) -> bool:
    """Whether a folder named as a split holds this one, as `test2017` does `test_dev`."""
    meaning = exact_meaning(folder)
    if split in STANDARD:
        return meaning == split or (split == "validation" and "trainval" in folder.lower())
    return bool(meaning and meaning.removesuffix("idation") in split.lower())


def split_name(name: str) -> str:
    """A user's name for a split, in a form that `datasets` and every file system accept."""
    word = name.strip().lower()
    safe = _MEANINGS.get(word) or re.sub(r"\W+", "_", name.strip())[:60].strip("_") or "split"
    return f"{safe}_split" if safe.lower() in _RESERVED else safe


def split_order(name: str) -> tuple[int, str]:
    """A sort key that puts train, validation and test before the other splits."""
    return (STANDARD.index(name) if name in STANDARD else len(STANDARD), name)
