"""Writing a change's shards, on this machine's cores or on a cluster."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from functools import partial
from itertools import chain

import pyarrow as pa

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.progress import Advance, progress
from cocoshard.base.workers import current_pool, map_ahead
from cocoshard.dataset import paths
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import joined_index
from cocoshard.dataset.transaction import Transaction
from cocoshard.rows.claims import Overlaps
from cocoshard.storage.store import Store
from cocoshard.writing.cluster import run_on_cluster
from cocoshard.writing.output import Output
from cocoshard.writing.shards import ShardPlan, ShardResult, Written, encode_shard, write_shard

# Threads cannot share the work on JSON, nor that on a row, which is worth so many bytes of it.
_JSON_A_ROW = 1000
# Below this much, starting a process costs more than it saves.
_WORTH_A_PROCESS = 6 << 20


def write_shards(output: Output, planned: Sequence[ShardPlan | ShardResult]) -> Written:
    """Stage each planned shard, unless a run that was killed has done so."""
    transaction = output.transaction
    plans = [item for item in planned if isinstance(item, ShardPlan)]
    done = _resumed(transaction, plans)
    missing, count = [plan for plan in plans if plan not in done], 0
    run = partial(run_on_cluster, output.cluster) if output.cluster else _run_locally
    with (
        progress("Writing", sum(map(len, missing))) as advance,
        closing(run(output.store, missing, advance)) as finished,
    ):
        for plan, result in finished:
            done[plan] = result
            new = plan.new_files(result.shard)
            count += bool(new.keys() - {"claims"})
            staged = (paths.staged_path(plan.generation, file) for file in new.values())
            transaction.note_staged([plan.receipt_path, *staged])
    results = [done[item] if isinstance(item, ShardPlan) else item for item in planned]
    sheets = [done[plan].sheet for plan in plans if plan.sheet_tables is not None]
    overlaps = Overlaps()
    for overlap in chain.from_iterable(result.overlaps for result in results):
        overlaps.add(overlap)
    return Written(
        tuple(result.shard for result in results),
        tuple(result.problems for result in results),
        _row_index(results, output.old),
        sheets[0] if sheets else _old_sheet(output.old),
        tuple(overlaps.values()),
        count,
    )


def _resumed(transaction: Transaction, plans: Sequence[ShardPlan]) -> dict[ShardPlan, ShardResult]:
    """The shards that an earlier run staged before it was stopped, by their receipts."""
    store, done = transaction.store, {}
    started = [plan for plan in plans if plan.key and plan.receipt_path in transaction.staged]
    receipts = map_ahead(lambda p: store.read_if_present(p.receipt_path), started, store.threads)
    for plan, receipt in zip(started, receipts, strict=True):
        result = ShardResult.decode(receipt or b"")
        if result and transaction.has_shard(result.shard, plan.formats):
            done[plan] = result
    return done


def _row_index(results: Sequence[ShardResult], old: Dataset | None) -> pa.Table:
    starts, start = {}, 0
    for shard in old.manifest.shards if old else ():
        starts[shard.split, shard.label] = start
        start += shard.rows
    parts: list[bytes | pa.Table] = []
    for shard, index in ((result.shard, result.index) for result in results):
        if index is not None:
            parts.append(index)
        elif old:
            parts.append(old.row_index.slice(starts[shard.split, shard.label], shard.rows))
    return joined_index(parts)


def _old_sheet(old: Dataset | None) -> bytes | None:
    with suppress(DatasetError, MissingFileError):  # No row depends on it.
        return old.contact_sheet() if old else None
    return None


def _run_locally(
    store: Store, plans: Sequence[ShardPlan], advance: Advance
) -> Generator[tuple[ShardPlan, ShardResult], None, None]:
    """Write shards in threads. Only encoding moves to helpers, which never get the store."""
    pool, stopping = current_pool(), threading.Event()
    must_stay = not all(plan.is_local() for plan in plans)
    json_bytes = sum(rows.json_bytes() for plan in plans for rows in plan.arriving.values())
    if not must_stay and json_bytes + _JSON_A_ROW * sum(map(len, plans)) >= _WORTH_A_PROCESS:
        pool.start(len(plans) - 1, encode_shard.__module__)

    def advance_or_stop(rows: int) -> None:
        if stopping.is_set():
            raise CancelledError
        advance(rows)

    def encode(plan: ShardPlan, folder: str, advance: Advance) -> ShardResult:
        def portable() -> Callable[[Advance], ShardResult]:
            return partial(encode_shard, plan.portable(same_machine=True), folder)

        advance(0)
        return pool.call(partial(encode_shard, plan, folder), advance, portable, must_stay)

    # Spare threads keep the encoders busy while finished shards are uploaded.
    threads = ThreadPoolExecutor(pool.count + (2 if store.threads > 1 else 0))
    try:
        futures = {threads.submit(write_shard, p, store, advance_or_stop, encode): p for p in plans}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        stopping.set()
        pool.stop()
        threads.shutdown(cancel_futures=True)
