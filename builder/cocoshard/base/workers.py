"""Work on several cores: threads for reading and writing, and helper processes for Python code.

The helpers are not `multiprocessing`'s: a forked child hangs on its parent's S3 client, and a
spawned one runs the user's script again unless it has a `__main__` guard. Nor are they loky's,
which outlive a parent that is killed. A helper ends when its pipe from the parent closes.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from cocoshard.base.errors import CocoshardError
from cocoshard.base.process import (
    available_workers,
    hide_pandas,
    keep_freed_memory,
    prepare_process,
)
from cocoshard.base.progress import Advance

T = TypeVar("T")
R = TypeVar("R")

# Ctrl-C is the parent's to handle.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[2:]; "
    "from cocoshard.base.workers import serve; serve(sys.argv[1])"
)
# A JSON file of this size takes longer to read than a helper does to start.
WORTH_HELPERS = 8 << 20
_PIPE_BYTES = 1 << 20
_ADVANCE, _RESULT, _ERROR = range(3)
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
    """Call a function with each item, on threads, for its effect."""
    deque(map_ahead(function, items, threads), maxlen=0)


class _Helper:
    """A process that runs `serve`, and so makes one pickled call at a time."""

    def __init__(self, module: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", _PROGRAM, module, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        # Each filling of a pipe waits for the parent's GIL. Only Linux can widen one.
        with suppress(ImportError, AttributeError, OSError):
            import fcntl

            for pipe in (self._requests, self._replies):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def wait_until_ready(self) -> None:
        with suppress(OSError, ValueError):  # If it is dead, its first call says so.
            self._replies.read(1)

    def call(self, function: Callable[..., R], advance: Advance | None) -> R:
        request = pickle.dumps((function, bool(advance)), pickle.HIGHEST_PROTOCOL)
        try:
            self._requests.write(request)
            self._requests.flush()
            del request
            while (reply := self._reply())[0] == _ADVANCE and advance:
                advance(reply[1])
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise CocoshardError(
                f"A worker process died (exit status {self._process.wait()}), perhaps for lack of "
                "memory. Run the command again with fewer --workers; a build keeps its "
                "finished shards."
            ) from None
        if reply[0] == _ERROR:
            raise reply[1]
        return reply[1]  # type: ignore[no-any-return]

    def _reply(self) -> Any:
        # `pickle.load` would wait for the GIL after each 64 KiB, and the helper with it.
        return pickle.loads(self._replies.read(int.from_bytes(self._replies.read(8), "big")))

    def stop(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._process.__exit__(None, None, None)


def serve(module: str) -> None:
    """A helper's main loop: import `module`, and then answer calls until the parent is gone."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    prepare_process()
    hide_pandas()
    keep_freed_memory()
    import_module(module)

    def write(*pieces: bytes) -> None:
        try:
            replies.writelines(pieces)
            replies.flush()
        except OSError:
            os._exit(1)  # The parent is gone.

    def send(kind: int, value: object) -> None:
        data = pickle.dumps((kind, value), pickle.HIGHEST_PROTOCOL)
        write(len(data).to_bytes(8, "big"), data)

    write(b"\n")
    while True:
        try:
            function, has_advance = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        try:
            send(_RESULT, function(partial(send, _ADVANCE)) if has_advance else function())
        except (CocoshardError, MemoryError) as error:
            send(_ERROR, error)
        except Exception:
            send(_ERROR, RuntimeError(f"A worker process failed:\n{traceback.format_exc()}"))
        del function


class Pool:
    """Runs `count` calls at a time.

    Until helpers are started, all of them run in this process. After that, only one does, since
    the others would compete with it for the GIL.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._helpers: list[_Helper] = []
        self._idle: list[_Helper] = []
        self._running_here = self._stops = 0
        self._is_closed = False
        self._begun: dict[object, Future[Any]] = {}
        self._changed = threading.Condition()

    def start(self, helpers: int, module: str) -> None:
        """Have up to that many helpers, as the cores allow. Each first imports `module`."""
        can_start = bool(sys.executable) and not getattr(sys, "frozen", False)
        wanted = min(helpers, self.count - 1) if can_start else 0
        with self._changed:
            while len(self._helpers) < wanted and not self._is_closed:
                self._helpers.append(helper := _Helper(module))
                threading.Thread(target=self._admit, args=[helper], daemon=True).start()

    def _admit(self, helper: _Helper) -> None:
        helper.wait_until_ready()
        self._release(helper)

    def _release(self, helper: _Helper | None) -> None:
        """Offer a helper, or with None a place in this process, to the calls that wait."""
        with self._changed:
            if helper is None:
                self._running_here -= 1
            elif helper in self._helpers:
                self._idle.append(helper)
            self._changed.notify_all()

    def call(
        self,
        function: Callable[..., R],
        advance: Advance | None = None,
        portable: Callable[[], Callable[..., R]] | None = None,
        must_stay: bool = False,
    ) -> R:
        """Wait for a core, and call `function` there, with `advance` if there is one.

        `portable` gives what a helper calls in its place. With `must_stay`, no helper does.
        """
        with self._changed:
            stops = self._stops
            self._changed.wait_for(lambda: self._has_room(must_stay))
            if stops != self._stops or self._is_closed:
                raise CancelledError
            helper = self._idle.pop() if self._idle and not must_stay else None
            self._running_here += helper is None
        try:
            if helper:
                return helper.call(portable() if portable else function, advance)
            return function(advance) if advance else function()
        finally:
            self._release(helper)

    def _has_room(self, must_stay: bool) -> bool:
        if must_stay or not self._helpers:
            return self._running_here < self.count
        return bool(self._idle) or not self._running_here

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Count this process as busy for a while, so that calls are left to the helpers."""
        with self._changed:
            self._running_here += 1
        try:
            yield
        finally:
            self._release(None)

    def begin(self, key: object, work: Callable[[], object]) -> None:
        """Start work whose `result` may be asked for later, unless the cores have enough to do."""
        if self.count > 1 and key not in self._begun and len(self._begun) < 2 * self.count:
            thread = ThreadPoolExecutor(1)
            self._begun[key] = thread.submit(copy_context().run, work)
            thread.shutdown(wait=False)

    def result(self, key: object, work: Callable[[], R]) -> R:
        """The result of the work that was begun under this key, or else of doing it now."""
        begun = self._begun.pop(key, None)
        return begun.result() if begun else work()

    def close(self) -> None:
        self._is_closed = True
        self.stop()

    def stop(self) -> None:
        """End the helpers, in the middle of a call or not, and cancel the calls that wait."""
        with self._changed:
            helpers, self._helpers, self._idle = self._helpers, [], []
            self._stops += 1
            self._changed.notify_all()
        for helper in helpers:
            helper.stop()


_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)


@contextmanager
def workers(count: int | None = None) -> Iterator[Pool]:
    """Give the work inside a pool of `count` cores, or of all that there is room for."""
    count = count or available_workers()
    if (pool := _pool.get()) and pool.count == count:  # It may have helpers already.
        yield pool
        return
    token = _pool.set(pool := Pool(count))
    try:
        yield pool
    finally:
        _pool.reset(token)
        pool.close()


def current_pool() -> Pool:
    """The pool of the enclosing `workers`, or else one of a single core."""
    return _pool.get() or Pool(1)


def spread(
    function: Callable[[T], R], items: Iterable[T], is_heavy: bool = True
) -> Generator[R, None, None]:
    """Like `map`, on all of the pool's cores. The function and the items must pickle.

    Work that is not heavy stays in this thread, since a helper takes a second to start.
    """
    pool = current_pool()
    threads = min(pool.count, len(items)) if isinstance(items, Sized) else pool.count
    if not is_heavy or threads < 2:
        yield from map(function, items)
        return
    plain: Any = function.func if isinstance(function, partial) else function
    pool.start(threads - 1, plain.__module__)
    yield from map_ahead(
        lambda item: pool.call(partial(function, item)), items, threads, abort=pool.stop
    )
