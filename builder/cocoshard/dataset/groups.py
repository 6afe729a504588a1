"""The split of each group that the ratios have placed. Without `--group-by`, an image is one."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from cocoshard.base.joins import Column, shared_texts
from cocoshard.base.large_objects import object_text, pieces_of
from cocoshard.base.packed import Texts, TextSpool

# A split's name for each item, or "" for none. The items share one string for each name.
Splits: TypeAlias = npt.NDArray[np.object_]
# Quotes within a key are escaped, so this matches only a value and the comma after it.
_MEMBER_END = rb'":"[^":]+",'


def as_splits(names: Sequence[str | None] | Column) -> Splits:
    column = names if isinstance(names, pa.Array | pa.ChunkedArray) else pa.array(names)
    return np.array(shared_texts(column.cast(pa.string()).fill_null("")), object)


class Groups:
    """Keys such as `group:north` and `image:1.jpg`, in order, beside their splits."""

    def __init__(self, text: bytes = b"{}") -> None:
        """Read the JSON object that `encode` gave."""
        keys, splits = TextSpool(), []
        for piece in pieces_of(text, _MEMBER_END):
            keys.add([*piece])
            splits.append(as_splits([*piece.values()]))
        self._keys, self._splits = keys.finish(), np.concatenate(splits)

    def __len__(self) -> int:
        return len(self._keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Groups) and self.encode() == other.encode()

    def items(self) -> Iterator[tuple[str, str]]:
        return zip(self._keys, self._splits, strict=True)

    def find(self, keys: Texts) -> Splits:
        places = pc.index_in(keys.array, self._keys.array).fill_null(-1)
        return np.append(self._splits, "").take(np.asarray(places))

    def put(self, keys: Texts, splits: Splits) -> None:
        """Give these keys their splits. Of one that comes twice, the later holds."""
        if len(keys):
            keys, splits = Texts.joined([self._keys, keys]), np.append(self._splits, splits)
            lasts = len(keys) - 1 - np.unique(keys.ranks()[::-1], return_index=True)[1]
            self._keys, self._splits = keys.take(lasts), splits[lasts]

    def encode(self) -> bytes:
        return object_text(self.items())
