"""Running shard tasks on this machine's cores, in helper processes where decoding JSON is the work.

Not `multiprocessing`: a forked child hangs on its parent's S3 client, and a spawned one runs the
user's script again unless it has a `__main__` guard. A helper ends when its parent's pipe closes.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace

from cocoshard.base.errors import CocoshardError
from cocoshard.base.process import hide_pandas, keep_freed_memory, prepare_process
from cocoshard.base.progress import Advance
from cocoshard.files.listing import Listing
from cocoshard.files.tree import are_local
from cocoshard.pipeline.shard_task import Encoder, ShardPlan, ShardResult, encode_shard, write_shard
from cocoshard.storage.store import Store

# Ctrl-C is the parent's to handle.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    "from cocoshard.pipeline.local_runner import serve; serve()"
)
# Below this much JSON, starting a process costs more than it saves.
_WORTH_A_PROCESS = 6 << 20


class EncoderProcess:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )

    def __call__(self, plan: ShardPlan, folder: str, advance: Advance) -> ShardResult:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        request = pickle.dumps(
            (replace(plan, rows=plan.rows.detached(only_in_memory=True)), folder)
        )
        try:
            requests.write(request)
            requests.flush()
            while type(reply := pickle.load(replies)) is int:
                advance(reply)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise CocoshardError(
                f"A worker process died (exit status {self._process.wait()}), perhaps for lack of "
                "memory. Run the command again with fewer --workers; finished shards are kept."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        with suppress(OSError):
            self._process.__exit__(None, None, None)


def serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    prepare_process()
    hide_pandas()
    keep_freed_memory()

    def send(reply: object) -> None:
        try:
            replies.write(pickle.dumps(reply))
            replies.flush()
        except OSError:
            os._exit(1)  # The parent is gone.

    while True:
        try:
            plan, folder = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        try:
            send(encode_shard(plan, folder, send))
        except (CocoshardError, MemoryError) as error:
            send(error)
        except Exception:
            send(RuntimeError(f"A worker process failed:\n{traceback.format_exc()}"))


class LocalRunner:
    """Only encoding moves to other processes, so storage options never need to be pickled."""

    def __init__(self, store: Store, workers: int, listings: Sequence[Listing]) -> None:
        self._store, self._workers = store, workers
        self._suits_processes = workers > 1 and _suits_processes(listings)
        # The first one imports its libraries while this process reads the JSON.
        self._processes = [EncoderProcess()] if self._suits_processes else []

    def __call__(
        self, plans: Sequence[ShardPlan], advance: Advance
    ) -> Generator[tuple[ShardPlan, ShardResult], None, None]:
        workers = max(1, min(self._workers, len(plans)))
        helpers = (workers - 1) * (self._suits_processes and all(p.rows.is_local() for p in plans))
        while len(self._processes) < helpers:
            self._processes.append(EncoderProcess())
        return _run(self._store, workers, self._processes[:helpers], plans, advance)

    def close(self) -> None:
        for process in self._processes:
            process.close()


def _run(
    store: Store,
    workers: int,
    processes: Sequence[EncoderProcess],
    plans: Sequence[ShardPlan],
    advance: Advance,
) -> Generator[tuple[ShardPlan, ShardResult], None, None]:
    encoders: queue.SimpleQueue[Encoder] = queue.SimpleQueue()
    for lane in range(workers):
        encoders.put(processes[lane] if lane < len(processes) else encode_shard)
    stopping = threading.Event()

    def advance_or_stop(rows: int) -> None:
        if stopping.is_set():
            raise CancelledError
        advance(rows)

    def encode(plan: ShardPlan, folder: str, advance: Advance) -> ShardResult:
        encoder = encoders.get()
        try:
            advance(0)
            return encoder(plan, folder, advance)
        finally:
            encoders.put(encoder)

    # Spare threads keep the encoders busy while finished shards are uploaded.
    pool = ThreadPoolExecutor(workers + (2 if store.threads > 1 else 0))
    try:
        futures = {pool.submit(write_shard, p, store, advance_or_stop, encode): p for p in plans}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        stopping.set()
        for process in processes:
            process.stop()
        pool.shutdown(cancel_futures=True)


def _suits_processes(listings: Sequence[Listing]) -> bool:
    files = [entry for listing in listings for entry in listing.tree.files.values()]
    json_bytes = sum(entry.size for entry in files if entry.path.endswith(".json"))
    if json_bytes < _WORTH_A_PROCESS or not sys.executable or getattr(sys, "frozen", False):
        return False
    return are_local(files)
