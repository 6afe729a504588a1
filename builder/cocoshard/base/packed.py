"""Columns of a million numbers, names or ids, without a Python object for each.

A large array is spilled: it lies in a temporary file that is mapped into memory. Its pages are
given back whenever a large array is made or taken from, so callers need not release anything.
`Texts` and `Integers` are sequences over such arrays, and `Lookup` finds texts among others.
"""

import errno
import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from typing import IO, Any, TypeAlias, TypeVar, overload

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from typing_extensions import Self

from cocoshard.base.errors import StorageError
from cocoshard.base.process import close_quietly, give_back_freed_memory
from cocoshard.base.text import as_unicode

T = TypeVar("T")
Indices: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]

# This many items are Python objects at a time.
_LOT = 1 << 14
# An array of this size moves to a temporary file.
SPILLED_BYTES = 7_500_000
# A batch's images are spilled past this, since Parquet's writer makes two copies of its own.
HUGE_BYTES = 64 << 20

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_lock, _one_huge_copy = threading.Lock(), threading.Lock()


class Spool:
    """An array that is made a piece at a time, and spilled once it is large."""

    def __init__(self, dtype: npt.DTypeLike) -> None:
        self._dtype, self.length = np.dtype(dtype), 0
        self._pieces: list[npt.NDArray[Any]] = [np.zeros(0, dtype)]
        self._file: IO[bytes] | None = None

    def add(self, values: npt.NDArray[Any]) -> None:
        self._pieces.append(np.ascontiguousarray(values, self._dtype))
        self.length += len(values)
        if self.length * self._dtype.itemsize < SPILLED_BYTES:
            return
        with _explained():
            if not self._file:
                # It has no name, so nothing can cut it short under its map, or leave it behind.
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, close_quietly, self._file)
            self._file.writelines(piece.data for piece in self._pieces)
            self._file.flush()
        self._pieces.clear()
        unload()

    def finish(self) -> npt.NDArray[Any]:
        if not self._file:
            return np.concatenate(self._pieces)
        with _explained():
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with _lock:
            _maps.add(mapped)
        end_step()
        return np.frombuffer(mapped, self._dtype)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "A large source needs room there; set TMPDIR to a folder that has some."
        if error.errno == errno.EMFILE:
            remedy = "Each large column is a file there; allow more with `ulimit -n`."
        raise StorageError(
            f"Cannot write in the temporary folder: {error.strerror}. {remedy}"
        ) from error


def spilled(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The same array, in a temporary file if it is large."""
    if values.nbytes < SPILLED_BYTES:
        return values
    spool = Spool(values.dtype)
    spool.add(values)
    return spool.finish()


def spilled_column(column: pa.Array) -> pa.Array:
    """The same Arrow array, in temporary files if it is large and not nested."""
    is_nested = pa.types.is_nested(column.type) or pa.types.is_dictionary(column.type)
    if column.nbytes < SPILLED_BYTES or is_nested:
        return column
    buffers = [b and pa.py_buffer(spilled(np.frombuffer(b, np.uint8))) for b in column.buffers()]
    return pa.Array.from_buffers(
        column.type, len(column), buffers, column.null_count, column.offset
    )


def in_one_piece(column: pa.ChunkedArray) -> pa.Array:
    """Like `combine_chunks`, which would copy even a lone chunk out of its temporary file."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def spilled_table(table: pa.Table) -> pa.Table:
    """The same table in one piece, with its large columns in temporary files."""
    columns = [spilled_column(in_one_piece(column)) for column in table.columns]
    return pa.table(columns, schema=table.schema)


def taken(table: pa.Table, rows: Indices) -> pa.Table:
    """Like `take`, but a large table is not joined first, and a large result is spilled."""
    if table.get_total_buffer_size() < SPILLED_BYTES:
        return table.take(rows)

    def column(values: pa.ChunkedArray) -> pa.Array:
        starts = np.cumsum([0, *map(len, values.chunks)])
        numbers = np.searchsorted(starts, rows, "right") - 1
        parts = [own.take(rows[numbers == n] - starts[n]) for n, own in enumerate(values.chunks)]
        if len(parts) == 1:
            return spilled_column(parts[0])
        order = np.argsort(np.argsort(numbers, kind="stable"))
        return spilled_column(pa.concat_arrays(parts).take(order))

    found = pa.table(list(map(column, table.columns)), schema=table.schema)
    unload()
    return found


def gathered(values: npt.NDArray[Any], positions: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """`values[positions]`, spilled if it is large, and then never whole in memory."""
    if max(values.nbytes, positions.nbytes) < SPILLED_BYTES:
        return values[positions]  # type: ignore[no-any-return]
    step = SPILLED_BYTES // 8
    spool = Spool(values.dtype)
    for start in range(0, len(positions), step):
        spool.add(values[positions[start : start + step]])
    unload()
    return spool.finish()


def end_step() -> None:
    """End a step of a large plan, so that the next does not start on top of its peak."""
    if _maps:
        unload()
        pa.default_memory_pool().release_unused()
        give_back_freed_memory()


def unload() -> None:
    """Give back the pages of all spilled arrays. The system reads them again as they are used."""
    if hasattr(mmap, "MADV_DONTNEED"):
        with _lock:
            maps = list(_maps)
        for mapped in maps:
            mapped.madvise(mmap.MADV_DONTNEED)


@contextmanager
def copying_huge() -> Iterator[None]:
    """Wrap a library's call that copies a huge spilled array, so that only its copies take memory.

    Such calls run one at a time.
    """
    is_done = threading.Event()

    def keep_unloading() -> None:
        while not is_done.wait(0.02):
            unload()

    with _one_huge_copy:
        threading.Thread(target=keep_unloading, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()


def lots(items: Iterable[T], count: int = _LOT) -> Iterator[list[T]]:
    """The items, in lists that are short enough to hold as Python objects."""
    rest = iter(items)
    while lot := list(islice(rest, count)):
        yield lot


class Packed(Sequence[T]):
    """A sequence over arrays. Iterating and `take` are quick, and indexing item by item is not."""

    def take(self, positions: Indices) -> Self:
        raise NotImplementedError

    def _list(self, start: int, end: int) -> list[T]:
        raise NotImplementedError

    def _item(self, position: int) -> T:
        return self._list(position, position + 1)[0]

    def __iter__(self) -> Iterator[T]:
        starts = range(0, len(self), _LOT)
        return chain.from_iterable(self._list(start, start + _LOT) for start in starts)

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> Self: ...
    def __getitem__(self, at: int | slice) -> T | Self:
        if isinstance(at, slice):
            return self.take(np.arange(*at.indices(len(self))))
        return self._item(at if at >= 0 else at + len(self))


class Integers(Packed[int]):
    """Whole numbers with the interface of `Texts`, since ids may be either."""

    def __init__(self, values: Indices) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def take(self, positions: Indices) -> "Integers":
        return Integers(gathered(self.values, positions))

    def _list(self, start: int, end: int) -> list[int]:
        return self.values[start:end].tolist()  # type: ignore[no-any-return]

    def ranks(self) -> Indices:
        """Numbers that sort as the items do."""
        return self.values


class Texts(Packed[str]):
    """Strings in a binary Arrow array, which unlike a string array can hold lone surrogates.

    Those stand for the bytes of a file name that is not UTF-8.
    """

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        if isinstance(texts, Texts):
            return texts
        if isinstance(texts, list | tuple) and len(texts) <= _LOT:
            return cls(_encoded(texts))
        return cls.joined(cls(_encoded(lot)) for lot in lots(texts))

    @classmethod
    def of_arrow(cls, array: pa.Array) -> "Texts":
        """Wrap an Arrow array of text, or of whole numbers as text."""
        return cls(array.cast(pa.large_string()).view(pa.large_binary()))

    @classmethod
    def joined(cls, parts: Iterable["Texts"]) -> "Texts":
        spool = TextSpool()
        for part in parts:
            spool.add(part)
        return spool.finish()

    def __reduce__(self) -> tuple[type["Texts"], tuple[pa.Array]]:
        return Texts, (self.array,)

    def __len__(self) -> int:
        return len(self.array)

    @cached_property
    def buffers(self) -> tuple[Indices, npt.NDArray[np.uint8]]:
        """The offsets at which each text starts and the last one ends, and the bytes."""
        _, offsets, data = self.array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(self) + 1, 8 * self.array.offset)
        return bounds, np.frombuffer(data or b"", np.uint8)

    def _item(self, position: int) -> str:
        return str(self.array[position].as_py(), "utf-8", "surrogatepass")

    def _list(self, start: int, end: int) -> list[str]:
        part = self.array[start:end]
        try:
            return part.cast(pa.large_string()).to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]
        except pa.ArrowInvalid:
            return [text.decode(errors="surrogatepass") for text in part.to_pylist()]

    def take(self, positions: Indices) -> "Texts":
        if not len(positions):
            return _NO_TEXTS
        if len(positions) <= _LOT or self.array.nbytes < SPILLED_BYTES:
            return Texts(self.array.take(positions))
        starts = range(0, len(positions), _LOT)
        taken = Texts.joined(self.take(positions[start : start + _LOT]) for start in starts)
        unload()
        return taken

    def as_unicode(self) -> "Texts":
        try:
            self.array.cast(pa.large_string())
        except pa.ArrowInvalid:
            return Texts.of(map(as_unicode, self))
        return self

    def lengths(self) -> Indices:
        return np.diff(self.buffers[0])

    def prefixed(self, prefix: str) -> "Texts":
        if not prefix:
            return self
        return Texts(pc.binary_replace_slice(self.array, 0, 0, _bytes(prefix)))

    def equal(self, others: "Texts") -> Mask:
        return _mask(pc.equal(self.array, others.array))

    def containing(self, text: str) -> Mask:
        return _mask(pc.match_substring(self.array, _bytes(text)))

    def starting_with(self, text: str) -> Mask:
        return _mask(pc.starts_with(self.array, _bytes(text)))

    def ending_with(self, text: str) -> Mask:
        return _mask(pc.ends_with(self.array, _bytes(text)))

    def matches(self, pattern: str) -> Mask:
        """Whether a regular expression, run over each text's bytes, finds something."""
        return _mask(pc.match_substring_regex(self.array, pattern))

    def matching(self, pattern: str) -> "Texts":
        return Texts(self.array.filter(self.matches(pattern)))

    def cut(self, lengths: Indices) -> tuple["Texts", "Texts"]:
        """Split each text after so many bytes, into the heads and the rests."""
        bounds = np.repeat(self.buffers[0], 2)[:-1]
        bounds[1::2] += lengths
        halves, heads = _from_buffers(bounds, self.buffers[1]), np.arange(0, 2 * len(self), 2)
        return halves.take(heads), halves.take(heads + 1)

    def split_paths(self) -> tuple["Texts", "Texts"]:
        """Each path's folder, which is empty or ends in "/", and its last part."""
        bounds, data = self.buffers
        slashes = np.append(-1, np.flatnonzero(data[: bounds[-1]] == ord("/")))
        last = slashes[np.searchsorted(slashes, bounds[1:]) - 1]
        return self.cut((last + 1 - bounds[:-1]).clip(0))

    def distinct(self) -> tuple["Texts", Indices]:
        """The distinct texts in the order in which they come, and each item's position in those."""
        encoded = self.array.dictionary_encode()
        return Texts(encoded.dictionary), encoded.indices.to_numpy().astype(np.int64)

    def order(self) -> Indices:
        """The positions, in the order of Python's `sorted`."""
        return pc.sort_indices(self.array).to_numpy().view(np.int64)  # type: ignore[no-any-return]

    def ranks(self) -> Indices:
        """Numbers that sort as the items do."""
        return pc.rank(self.array, tiebreaker="dense").to_numpy().view(np.int64)  # type: ignore[no-any-return]

    @cached_property
    def lookup(self) -> "Lookup":
        return Lookup(self)


_NO_TEXTS = Texts(pa.nulls(0, pa.large_binary()))


class TextSpool:
    """Texts that are gathered a piece at a time, and spilled if they are large."""

    def __init__(self) -> None:
        self._bounds, self._data = Spool(np.int64), Spool(np.uint8)
        self._bounds.add(np.zeros(1, np.int64))

    def add(self, texts: Sequence[str]) -> None:
        bounds, data = Texts.of(texts).buffers
        self._bounds.add(bounds[1:] + (self._data.length - bounds[0]))
        self._data.add(data[bounds[0] : bounds[-1]])

    def finish(self) -> Texts:
        return _from_buffers(self._bounds.finish(), self._data.finish())


class Lookup:
    """An index of texts by their hashes. It takes 16 bytes for each, where a dict takes 150."""

    def __init__(self, texts: Texts) -> None:
        # `texts` caches this index, so a reference to it would be a cycle and outlive its use.
        self._texts, hashes = Texts(texts.array), _hashes(texts)
        self._order = spilled(np.argsort(hashes))
        self._hashes = spilled(hashes[self._order])

    def positions(self, text: str) -> list[int]:
        """The positions at which a text stands, in order."""
        return [n for n in self.candidates(text).tolist() if self._texts[n] == text]

    def candidates(self, text: str) -> Indices:
        """The positions of the texts with the same hash, which very rarely are other texts."""
        start = int(self._hashes.searchsorted(own := hash(text)))
        if self._hashes[start + 1 : start + 2].tolist() == [own]:
            return np.sort(self._order[start : self._hashes.searchsorted(own, "right")])
        return self._order[start : start + (self._hashes[start : start + 1].tolist() == [own])]

    def find(self, wanted: Texts) -> Indices:
        """A position at which each wanted text stands, or -1."""
        if not (len(self._texts) and len(wanted)):
            return np.full(len(wanted), -1)
        hashes = _hashes(wanted)
        places = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        found, is_near = self._order[places], self._hashes[places] == hashes
        is_equal = self._texts.take(found).equal(wanted)
        found[~is_equal] = -1
        for item in np.flatnonzero(is_near & ~is_equal).tolist():
            found[item] = next(iter(self.positions(wanted[item])), -1)
        return found  # type: ignore[no-any-return]

    def may_repeat(self) -> Mask:
        """True for each text that another equals, and very rarely for one more."""
        is_next = self._hashes[1:] == self._hashes[:-1]
        found = np.zeros(len(self._hashes), np.bool_)
        found[self._order[1:][is_next]] = found[self._order[:-1][is_next]] = True
        return found


class TextSet:
    """A growing set of texts, which holds only a hash of 16 bytes for each."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._recent, self._sorted = set[bytes](), np.empty(0, "S16")
        for text in texts:
            self.add(text)

    def __len__(self) -> int:
        return len(self._recent) + len(self._sorted)

    def __contains__(self, text: str) -> bool:
        return bool(self._recent) and self._has(xxhash.xxh3_128_digest(_bytes(text)))

    def _has(self, own: bytes) -> bool:
        place = self._sorted.searchsorted(own)
        return own in self._recent or self._sorted[place : place + 1].tobytes() == own

    def add(self, text: str) -> bool:
        """Add a text, and tell whether it is new."""
        if self._has(own := xxhash.xxh3_128_digest(_bytes(text))):
            return False
        if len(self._recent) >= 4 * _LOT:
            new = np.sort(np.array([*self._recent], "S16"))
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(new), new)
            self._recent.clear()
        self._recent.add(own)
        return True


def hashes_of(pieces: Iterable[Any]) -> npt.NDArray[np.uint64]:
    """A hash of each piece of bytes. Unlike Python's own, it is the same in every process."""
    return np.frombuffer(b"".join(map(xxhash.xxh3_64_digest, pieces)), ">u8").astype(np.uint64)


def _hashes(texts: Texts) -> Indices:
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _encoded(texts: Sequence[str]) -> pa.Array:
    try:
        return pa.array(texts, pa.large_binary())
    except UnicodeError:
        return pa.array(map(_bytes, texts), pa.large_binary())


def _from_buffers(bounds: Indices, data: npt.NDArray[Any]) -> Texts:
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return Texts(pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers))


def _mask(flags: pa.Array) -> Mask:
    return flags.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
