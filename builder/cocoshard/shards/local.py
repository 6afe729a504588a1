"""Running shard tasks on this machine's cores."""

import queue
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from cocoshard.base.progress import Advance
from cocoshard.shards.process import EncoderProcess
from cocoshard.shards.task import Encoder, ShardPlan, Written, encode_shard, write_shard
from cocoshard.source.listing import Listing
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

# Below this much JSON, starting a process costs more than it saves.
_WORTH_A_PROCESS = 6 << 20


class LocalRunner:
    """Only encoding moves to other processes, so storage options never need to be pickled."""

    def __init__(self, store: Store, workers: int, listing: Listing) -> None:
        self._store, self._workers = store, workers
        self._suits_processes = workers > 1 and _suits_processes(listing)
        # The first one imports its libraries while this process reads the JSON.
        self._processes = [EncoderProcess()] if self._suits_processes else []

    def __call__(
        self, plans: Sequence[ShardPlan], advance: Advance
    ) -> Generator[tuple[ShardPlan, Written], None, None]:
        workers = max(1, min(self._workers, len(plans)))
        while self._suits_processes and len(self._processes) < workers - 1:
            self._processes.append(EncoderProcess())
        return _run(self._store, workers, self._processes[: workers - 1], plans, advance)

    def close(self) -> None:
        for process in self._processes:
            process.close()


def _run(
    store: Store,
    workers: int,
    processes: Sequence[EncoderProcess],
    plans: Sequence[ShardPlan],
    advance: Advance,
) -> Generator[tuple[ShardPlan, Written], None, None]:
    encoders: queue.SimpleQueue[Encoder] = queue.SimpleQueue()
    for lane in range(workers):
        encoders.put(processes[lane] if lane < len(processes) else encode_shard)
    stopping = threading.Event()

    def advance_or_stop(rows: int) -> None:
        if stopping.is_set():
            raise CancelledError
        advance(rows)

    def encode(plan: ShardPlan, folder: str, advance: Advance) -> Written:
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


def _suits_processes(listing: Listing) -> bool:
    """A remote source's client may not survive pickling."""
    files = listing.tree.files
    json_bytes = sum(entry.size for path, entry in files.items() if path.endswith(".json"))
    if json_bytes < _WORTH_A_PROCESS or not sys.executable or getattr(sys, "frozen", False):
        return False
    return all(isinstance(v.store, LocalStore) for v in {entry.volume for entry in files.values()})
