"""Settings of the interpreter and the allocator, for speed."""

import ctypes
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def prepare_process() -> None:
    """This and the next two are for cocoshard's own processes, never for a user's."""
    # Damaged and huge images are reported as problems, with their names.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    # Imports and JSON make many objects and few cycles.
    gc.set_threshold(50_000)
    # A helper waits whenever the thread that feeds it waits for the GIL.
    sys.setswitchinterval(0.001)
    # Nothing here multiplies matrices, and each of these threads reserves memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def keep_freed_memory() -> None:
    """Each batch would give its memory back to the system, and the next fault it in again."""
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has these settings.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 24 << 20)
        mallopt(_M_TRIM_THRESHOLD, 56 << 20)
        # One heap for Arrow and all threads, so that what one frees is there for the others.
        mallopt(_M_ARENA_MAX, 1)
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def give_back_freed_memory() -> None:
    """What lies free between blocks that are in use, which glibc would keep."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def hide_pandas() -> None:
    """pyarrow would spend a third of a second importing it, only to look for its types."""
    sys.meta_path.insert(0, _NoPandas())


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this cocoshard process does not use pandas", name=name)


@contextmanager
def gc_paused() -> Iterator[None]:
    """For while millions of acyclic JSON values are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
