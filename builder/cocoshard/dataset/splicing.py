"""A shard with new labels and an old one's pictures, which are copied as they lie.

Parquet keeps each column of a row group in one run of bytes, its *chunk*. So the new rows are
written with blank pictures, in the old shard's row groups, and the old chunks take their place.
"""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import pyarrow as pa
import xxhash

from cocoshard.dataset import thrift
from cocoshard.dataset.manifest import Shard
from cocoshard.dataset.versions import lost_file_error
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

_MAGIC = b"PAR1"
# The numbers of the fields in `parquet.thrift`: of the footer, a row group, and a chunk;
_GROUPS = 4
_CHUNKS, _PLAIN_SIZE, _ROWS, _GROUP_START, _GROUP_SIZE = 1, 2, 3, 5, 6
_CHUNK_OFFSET, _ABOUT, _PAGE_INDEX, _COLUMN_INDEX = 2, 3, 4, 6
# of what a chunk says about itself; and of its page index, and a page there.
_PATH, _CHUNK_PLAIN_SIZE, _SIZE, _DATA_START, _DICTIONARY_START = 3, 6, 7, 9, 11
_PAGES = _PAGE_START = 1


@dataclass(frozen=True, eq=False)
class ParquetParts:
    """A Parquet file's footer, and the bytes that it points to."""

    store: Store
    path: str
    size: int

    @cached_property
    def footer(self) -> thrift.Struct:
        length = int.from_bytes(self.store.read(self.path, self.size - 8, self.size)[:4], "little")
        return thrift.decode(self.store.read(self.path, max(0, self.size - 8 - length), self.size))

    @property
    def groups(self) -> list[thrift.Struct]:
        return list(self.footer[_GROUPS])

    @cached_property
    def picture_column(self) -> int:
        return [own[_ABOUT][_PATH] for own in self.groups[0][_CHUNKS]].index([b"image", b"bytes"])

    @cached_property
    def _indexes(self) -> tuple[int, bytes]:
        """Where the indexes of all chunks start, and all that follows."""
        chunks = [chunk for group in self.groups for chunk in group[_CHUNKS]]
        starts = (chunk.get(kind) for chunk in chunks for kind in (_COLUMN_INDEX, _PAGE_INDEX))
        start = max(0, min(filter(None, starts), default=self.size))
        return start, self.store.read(self.path, start, self.size)

    def index(self, chunk: thrift.Struct, kind: int = _PAGE_INDEX) -> bytes:
        """A chunk's page index or its column index, whose length is in the next field."""
        start, data = self._indexes
        return data[chunk[kind] - start : chunk[kind] - start + chunk[kind + 1]]

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        return self.store.blocks(self.path, start, end)

    def picture_pages(self) -> Iterator[tuple[int, list[thrift.Struct]]]:
        """Each row group's number of rows, and its pages of pictures: start, size and first row."""
        for group in self.groups:
            yield (
                group[_ROWS],
                thrift.decode(self.index(group[_CHUNKS][self.picture_column]))[_PAGES],
            )


@dataclass(frozen=True, eq=False)
class OldPictures:
    """All the pictures of one Parquet shard, and their `PICTURE_COLUMNS` of the row index."""

    store: Store
    shard: Shard
    index: pa.Table

    @cached_property
    def _parts(self) -> ParquetParts:
        return ParquetParts(self.store, (file := self.shard.files["parquet"]).path, file.size)

    def group_ends(self) -> set[int]:
        """The numbers of rows after which a row group ends."""
        return set(accumulate(group[_ROWS] for group in self._parts.groups))

    def splice_into(self, path: str) -> tuple[int, str]:
        """Put them in a local file that has blank ones. Return its size and its checksum."""
        hasher = xxhash.xxh3_128()
        os.replace(path, blank := f"{path}-blank")
        with open(path, "wb") as file:
            for block in self._spliced(blank):
                hasher.update(block)
                file.write(block)
            return file.tell(), hasher.hexdigest()

    def _spliced(self, blank: str) -> Iterator[bytes]:
        folder, name = os.path.split(blank)
        new, old = ParquetParts(LocalStore(folder), name, os.path.getsize(blank)), self._parts
        assert [own[_ROWS] for own in new.groups] == [own[_ROWS] for own in old.groups]
        indexes: dict[int, list[tuple[thrift.Struct, bytes]]] = {_COLUMN_INDEX: [], _PAGE_INDEX: []}
        # The whole of the old file is checked on the way, as far as `checked`.
        hasher, checked = xxhash.xxh3_128(), 0

        def old_blocks(end: int) -> Iterator[bytes]:
            nonlocal checked
            for block in old.blocks(checked, end):
                hasher.update(block)
                yield block
            checked = end

        column, at = new.picture_column, len(_MAGIC)
        yield _MAGIC
        for group, old_group in zip(new.groups, old.groups, strict=True):
            chunks, group[_GROUP_START] = group[_CHUNKS], at
            chunks[column] = old_group[_CHUNKS][old.picture_column]
            for number, chunk in enumerate(chunks):
                parts, about = old if number == column else new, chunk[_ABOUT]
                start = about.get(_DICTIONARY_START) or about[_DATA_START]
                if parts is old:
                    deque(old_blocks(start), maxlen=0)
                    yield from old_blocks(start + about[_SIZE])
                else:
                    yield from new.blocks(start, start + about[_SIZE])
                for kind in chunk.keys() & indexes.keys():
                    data = parts.index(chunk, kind)
                    moved = _moved_pages(data, at - start) if kind == _PAGE_INDEX else data
                    indexes[kind].append((chunk, moved))
                _move(about, at - start, _DATA_START, _DICTIONARY_START)
                _move(chunk, at - start, _CHUNK_OFFSET)
                at += about[_SIZE]
            group[_GROUP_SIZE] = at - group[_GROUP_START]
            group[_PLAIN_SIZE] = sum(chunk[_ABOUT][_CHUNK_PLAIN_SIZE] for chunk in chunks)
        deque(old_blocks(old.size), maxlen=0)
        if hasher.hexdigest() != self.shard.files["parquet"].checksum:
            raise lost_file_error(self.store, old.path, "has changed since it was written")
        for kind, own in indexes.items():
            for chunk, data in own:
                chunk[kind], chunk[kind + 1], at = at, len(data), at + len(data)
                yield data
        footer = thrift.encode(new.footer)
        yield footer + len(footer).to_bytes(4, "little") + _MAGIC


def _moved_pages(index: bytes, distance: int) -> bytes:
    decoded = thrift.decode(index)
    for page in decoded[_PAGES]:
        _move(page, distance, _PAGE_START)
    return thrift.encode(decoded)


def _move(struct: thrift.Struct, distance: int, *offsets: int) -> None:
    """Shift some offsets. One that is missing or 0 points nowhere."""
    struct.update({field: struct[field] + distance for field in offsets if struct.get(field)})
