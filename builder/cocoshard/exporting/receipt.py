"""The checksums that exports have given each path. A file with another is someone's work."""

from contextlib import suppress
from itertools import chain, compress

import numpy as np

from cocoshard.base.large_objects import object_text, pieces_of
from cocoshard.base.packed import Texts, TextSpool

# Quotes within a path are escaped, so this matches only the end of a list of checksums.
_MEMBER_END = rb'[0-9a-f]"\],'
_MOST_WAITING = 1 << 14


class Receipt:
    """What earlier exports entered, which can be looked up, and what this one adds."""

    def __init__(self, text: bytes | None) -> None:
        self.paths = self._checksums = Texts.of([])
        paths, checksums = TextSpool(), TextSpool()
        with suppress(ValueError, TypeError):
            for piece in pieces_of(text or b"{}", _MEMBER_END):
                paths.add([*piece])
                checksums.add([" ".join(own) for own in piece.values()])
            self.paths, self._checksums = paths.finish(), checksums.finish()
        self._stays = np.ones(len(self.paths), np.bool_)
        # The new entries' paths and checksums, which are packed a lot at a time.
        self._waiting, self._spools = list[tuple[str, str]](), (TextSpool(), TextSpool())

    def _positions(self, path: str) -> list[int]:
        return self.paths.lookup.positions(path) if len(self._stays) else []

    def earlier(self, path: str) -> list[str]:
        return [own for n in self._positions(path) for own in self._checksums[n].split()]

    def enter(self, path: str, checksums: list[str]) -> None:
        """Put these in the place of a path's earlier checksums. A path is entered once."""
        self.forget(path)
        if len(self._waiting) == _MOST_WAITING:
            for spool, texts in zip(self._spools, zip(*self._waiting, strict=True), strict=True):
                spool.add(texts)
            self._waiting.clear()
        self._waiting.append((path, " ".join(checksums)))

    def forget(self, path: str) -> None:
        for position in self._positions(path):
            self._stays[position] = False

    def encode(self) -> bytes:
        earlier = compress(zip(self.paths, self._checksums, strict=True), self._stays)
        new = zip(*(spool.finish() for spool in self._spools), strict=True)
        return object_text((path, own.split()) for path, own in chain(earlier, new, self._waiting))
