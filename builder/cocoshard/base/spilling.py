"""Large arrays lie in temporary files, and are in memory only while they are used."""

import errno
import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from cocoshard.base.errors import StorageError
from cocoshard.base.process import give_back_freed_memory
from cocoshard.base.temp_folder import close_quietly

SPILLED_BYTES = 7_500_000
# A batch's images are spilled past this, since Parquet's writer makes two copies of its own.
HUGE_BYTES = 64 << 20

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_lock, _one_huge_copy = threading.Lock(), threading.Lock()


class Spool:
    """An array that is made a piece at a time."""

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

    def finish(self) -> npt.NDArray[Any]:
        if not self._file:
            return np.concatenate(self._pieces)
        with _explained():
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with _lock:
            _maps.add(mapped)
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
    if values.nbytes < SPILLED_BYTES:
        return values
    spool = Spool(values.dtype)
    spool.add(values)
    return spool.finish()


def spilled_column(column: pa.Array) -> pa.Array:
    if column.nbytes < SPILLED_BYTES or not _is_flat(column.type):
        return column
    buffers = [b and pa.py_buffer(spilled(np.frombuffer(b, np.uint8))) for b in column.buffers()]
    return pa.Array.from_buffers(
        column.type, len(column), buffers, column.null_count, column.offset
    )


def _is_flat(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or pa.types.is_dictionary(kind))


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


def unload() -> None:
    """Give back the memory of all that is spilled. Whatever is needed again comes back unasked."""
    with _lock:
        maps = list(_maps)
    for mapped in maps if hasattr(mmap, "MADV_DONTNEED") else ():
        mapped.madvise(mmap.MADV_DONTNEED)


def end_step() -> None:
    """After a step of a large plan, so that the next does not start on top of its peak."""
    if _maps:
        unload()
        pa.default_memory_pool().release_unused()
        give_back_freed_memory()


@contextmanager
def copying_huge() -> Iterator[None]:
    """For a library's call that copies what is spilled: one at a time, and the original goes."""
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
