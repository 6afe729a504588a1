"""JSON records held as positions in their file, so that memory does not grow with their text."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

from cocoshard.base.errors import SourceChangedError

Indices: TypeAlias = npt.NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Text:
    """UTF-8 JSON: bytes in memory, or the path of a local file.

    The file is read and never mapped, because a mapped file that shrinks kills the process.
    """

    name: str
    content: bytes | str
    size: int

    def read(self, start: int, end: int) -> bytes:
        return self.pieces([start], [end - start])[0]

    def pieces(self, starts: list[int], lengths: list[int]) -> list[bytes]:
        if isinstance(self.content, bytes):
            return cut(self.content, starts, lengths)
        try:
            with open(self.content, "rb", buffering=0) as file:
                if hasattr(os, "pread"):
                    pieces = list(map(os.pread, [file.fileno()] * len(starts), lengths, starts))
                else:
                    spans = zip(starts, lengths, strict=True)
                    pieces = [(file.seek(start), file.read(size))[1] for start, size in spans]
        except OSError as error:
            raise SourceChangedError.about(self.name) from error
        if sum(map(len, pieces)) != sum(lengths):
            raise SourceChangedError.about(self.name)
        return pieces


@dataclass(frozen=True, eq=False)
class Records:
    text: Text
    starts: Indices
    lengths: Indices
    # Of each record's text, to notice an edit between builds, or during one.
    hashes: npt.NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, indices: npt.NDArray[Any]) -> "Records":
        return Records(self.text, self.starts[indices], self.lengths[indices], self.hashes[indices])

    def read(self) -> list[bytes]:
        if not len(self):
            return []
        first, last = int(self.starts.min()), int((self.starts + self.lengths).max())
        if last - first <= 3 * int(self.lengths.sum()):
            block = self.text.read(first, last)
            pieces = cut(block, (self.starts - first).tolist(), self.lengths.tolist())
        else:
            pieces = self.text.pieces(self.starts.tolist(), self.lengths.tolist())
        if not np.array_equal(hashes_of(pieces), self.hashes):
            raise SourceChangedError.about(self.text.name)
        return pieces

    def detached(self) -> "Records":
        """The same records with their text in memory, for a process that cannot see the file."""
        content = b"".join(self.read())
        text = Text(self.text.name, content, len(content))
        return Records(text, np.cumsum(self.lengths) - self.lengths, self.lengths, self.hashes)


def cut(block: bytes, starts: list[int], lengths: list[int]) -> list[bytes]:
    return [block[start : start + size] for start, size in zip(starts, lengths, strict=True)]


def hashes_of(pieces: Iterable[bytes | memoryview]) -> npt.NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64)


def indices(values: Iterable[int]) -> Indices:
    return np.fromiter(values, np.int64)
