"""Making any JSON file of a source readable at random, as UTF-8."""

import codecs
import json
import os
from collections.abc import Iterator
from itertools import chain

from cocoshard.base import limits
from cocoshard.base.errors import SourceError
from cocoshard.base.progress import progress
from cocoshard.base.scratch import Scratch
from cocoshard.base.text import human_size
from cocoshard.coco.outline import BrokenJsonError
from cocoshard.coco.records import Text
from cocoshard.source.tree import Entry, Folder
from cocoshard.storage.faults import explained

_IN_MEMORY_BYTES = 16 << 20


class Texts:
    """A local UTF-8 file is read where it is. Any other is copied, for as long as this lives."""

    def __init__(self) -> None:
        self._scratch: Scratch | None = None
        self._copies = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Texts, ()  # The copies belong to the process that made them.

    def open(self, entry: Entry) -> Text:
        if entry.size > limits.JSON_BYTES:
            raise SourceError(
                f"{entry.location} holds {human_size(entry.size)}, past the limit of "
                f"{limits.JSON_BYTES >> 30} GiB for a JSON file. Divide it into several."
            )
        local_path = entry.volume.local_path(entry) if isinstance(entry.volume, Folder) else None
        if local_path:
            with explained("read", local_path), open(local_path, "rb") as file:
                if _encoding(file.read(4)) is None:
                    return Text(entry.path, local_path, entry.size)
        if entry.size <= _IN_MEMORY_BYTES:
            content = b"".join(_utf8_blocks(entry))
            return Text(entry.path, content, len(content))
        with explained("write", "the temporary folder"):
            self._scratch = self._scratch or Scratch()
            self._copies += 1
            path = os.path.join(self._scratch.path, f"{self._copies}.json")
            with open(path, "wb") as copy, progress(entry.path, entry.size, "B") as advance:
                for block in _utf8_blocks(entry):
                    advance(copy.write(block))
                return Text(entry.path, path, copy.tell())


def _encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, or None for UTF-8."""
    encoding = json.detect_encoding(head[:4])
    return None if encoding.startswith("utf-8") else encoding


def _utf8_blocks(entry: Entry) -> Iterator[bytes]:
    blocks = entry.volume.blocks(entry)
    first = next(blocks, b"")
    if (encoding := _encoding(first)) is None:
        yield from chain([first], blocks)
        return
    try:
        for text in codecs.iterdecode(chain([first], blocks), encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeError:
        raise BrokenJsonError(f"{entry.path} is not readable text. Save it as UTF-8.") from None
