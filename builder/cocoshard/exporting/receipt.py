"""The checksums that exports have given each path. A file with another is someone's work."""

from contextlib import suppress
from itertools import chain, compress

import numpy as np

from cocoshard.base.large_objects import object_text, pieces_of
from cocoshard.base.packed import Spool, Texts, TextSpool
from cocoshard.base.values import dump_bytes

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
        # The new entries wait until there are a lot, and then become JSON, with a comma after it.
        self._waiting, self._text = dict[str, list[str]](), Spool(np.uint8)

    def _positions(self, path: str) -> list[int]:
        return self.paths.lookup.positions(path) if len(self._stays) else []

    def earlier(self, path: str) -> list[str]:
        return [own for n in self._positions(path) for own in self._checksums[n].split()]

    def enter(self, path: str, checksums: list[str]) -> None:
        """Put these in the place of a path's earlier checksums. A path is entered once."""
        self.forget(path)
        if len(self._waiting) == _MOST_WAITING:
            self._text.add(np.frombuffer(dump_bytes(self._waiting)[1:-1] + b",", np.uint8))
            self._waiting.clear()
        self._waiting[path] = checksums

    def forget(self, path: str) -> None:
        for position in self._positions(path):
            self._stays[position] = False

    def encode(self) -> bytes:
        earlier = compress(zip(self.paths, self._checksums, strict=True), self._stays)
        rest = object_text(chain(((p, own.split()) for p, own in earlier), self._waiting.items()))
        return b"".join([b"{", self._text.finish().data, memoryview(rest)[1:]])
