"""A file's ids as arrays: whose each annotation is, and which ids repeat."""

from itertools import repeat
from typing import Any

import numpy as np
import xxhash

from cocoshard.base.errors import SourceError
from cocoshard.base.text import shown
from cocoshard.base.values import INT64, id_text, is_int_text
from cocoshard.coco.records import Indices, indices

# The code of an annotation that has no id.
NO_ID = INT64.start


class Owners:
    """From `image_id` values to positions in a file's `images`."""

    def __init__(self, file: str, ids: list[str], image_names: list[str]) -> None:
        self._by_text = {text: position for position, text in enumerate(ids)}
        if len(self._by_text) < len(ids):
            first = next(p for p, text in enumerate(ids) if self._by_text[text] != p)
            names = (image_names[p] for p in (first, self._by_text[ids[first]]))
            raise same_id_error(file, ids[first], *names)
        numbered = [(int(t), p) for p, t in enumerate(ids) if is_int_text(t)]
        self._numbers, self._positions = (
            np.array(sorted(numbered), np.int64).reshape(-1, 2).T.copy()
        )

    def __call__(self, image_ids: list[Any]) -> Indices:
        if not (len(self._numbers) and are_plain_ints(image_ids)):
            return indices(map(self._by_text.get, map(id_text, image_ids), repeat(-1)))
        wanted = np.array(image_ids, np.int64)
        at = np.searchsorted(self._numbers, wanted).clip(max=len(self._numbers) - 1)
        return np.where(self._numbers[at] == wanted, self._positions[at], -1)


def same_id_error(where: str, image_id: str, *names: str) -> SourceError:
    return SourceError(
        f"{where}: the images {' and '.join(map(shown, names))} both have the id "
        f"{shown(image_id)}, so their annotations cannot be told apart. Give each its own id."
    )


def are_plain_ints(values: list[Any]) -> bool:
    return set(map(type, values)) == {int} and min(values) in INT64 and max(values) in INT64


def id_codes(ids: list[Any]) -> Indices:
    def code(value: Any) -> int:
        text = id_text(value)
        return int(text) if is_int_text(text) else xxhash.xxh3_64_intdigest(text.encode()) >> 1

    if are_plain_ints(ids):
        return np.array(ids, np.int64)
    return indices(NO_ID if value is None else code(value) for value in ids)
