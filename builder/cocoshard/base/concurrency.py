"""Bounded, ordered use of threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AHEAD_BYTES = 48 << 20


def map_ahead(
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    size: Callable[[T], int] = lambda _: 0,
    abort: Callable[[], None] = lambda: None,
) -> Generator[R, None, None]:
    """Like `map`, with calls running ahead on threads, within a budget of items and bytes.

    `abort` hurries the calls that are running when the rest is no longer wanted.
    """
    if threads <= 1:
        yield from map(function, items)
        return
    pending: deque[tuple[Future[R], int]] = deque()
    held = 0
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            cost = size(item)
            while pending and (len(pending) >= 4 * threads or held + cost > _AHEAD_BYTES):
                future, freed = pending.popleft()
                held -= freed
                yield future.result()
            pending.append((pool.submit(function, item), cost))
            held += cost
        while pending:
            yield pending.popleft()[0].result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        abort()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def for_each(function: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    deque(map_ahead(function, items, threads), maxlen=0)
