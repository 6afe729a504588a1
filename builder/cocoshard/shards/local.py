"""Running shard tasks on this machine's cores."""

import queue
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed

from cocoshard.base.progress import Advance
from cocoshard.shards.process import EncoderProcess
from cocoshard.shards.task import Encoder, ShardPlan, Written, encode_shard, write_shard
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store

# Below this much JSON, starting a process costs more than it saves.
_WORTH_A_PROCESS = 6 << 20


def run_locally(
    store: Store, workers: int, plans: Sequence[ShardPlan], advance: Advance
) -> Generator[tuple[ShardPlan, Written], None, None]:
    """Only encoding moves to other processes, so storage options never need to be pickled."""
    workers = max(1, min(workers, len(plans)))
    processes = [EncoderProcess() for _ in range(workers - 1)] if _suits_processes(plans) else []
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
        for process in processes:
            process.close()


def _suits_processes(plans: Sequence[ShardPlan]) -> bool:
    """Remote images leave the cores idle anyway, and their client may not survive pickling."""
    json_bytes = sum(int(plan.rows.annotation_bytes.sum()) + 200 * len(plan.rows) for plan in plans)
    if json_bytes < _WORTH_A_PROCESS or not sys.executable or getattr(sys, "frozen", False):
        return False
    volumes = {e.volume for plan in plans for e in (*plan.rows.pictures, *plan.rows.masks) if e}
    return all(isinstance(volume.store, LocalStore) for volume in volumes)
