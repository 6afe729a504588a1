"""Deciding which shards a build must write, and gathering all of them."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.progress import Advance, progress
from cocoshard.base.values import digest
from cocoshard.coco.records import Indices
from cocoshard.join.batches import Conversion
from cocoshard.join.source import Source
from cocoshard.output import paths
from cocoshard.output.manifest import Format, Shard
from cocoshard.output.plan import cut_split
from cocoshard.output.reading import Finding
from cocoshard.output.transaction import Transaction
from cocoshard.shards.task import ShardPlan, Written, shard_key

Runner = Callable[[Sequence[ShardPlan], Advance], Generator[tuple[ShardPlan, Written], None, None]]

# What a row's id, name, size and other small columns take.
_ROW_BYTES = 150


@dataclass(frozen=True)
class Leftovers:
    """What the last commit's shards produced beside their files."""

    findings: list[Finding]
    sheet: bytes | None


@dataclass(frozen=True)
class Gathered:
    shards: list[Written]
    written: int


def plan_shards(
    transaction: Transaction,
    source: Source,
    splits: Mapping[str, tuple[Indices, Conversion]],
    formats: tuple[Format, ...],
    max_shard_size: int,
) -> list[ShardPlan]:
    previous, rows = transaction.previous, source.rows
    old_shards = previous.shards if previous and previous.max_shard_size == max_shard_size else ()
    weights = rows.picture_bytes() + rows.annotation_bytes + _ROW_BYTES
    plans = []
    for split, (positions, conversion) in splits.items():
        old = {shard.label: shard for shard in old_shards if shard.split == split}
        ids = [rows.ids[position] for position in positions.tolist()]
        limit = max(max_shard_size - _footer_bytes(conversion), max_shard_size // 2, 1)
        for label, start, end in cut_split(ids, weights[positions], list(old.values()), limit):
            part = rows.take(positions[start:end])
            plan = ShardPlan(
                split,
                label,
                shard_key(part, conversion),
                part,
                conversion,
                formats,
                transaction.generation,
            )
            if shard := old.get(label):
                intact = {form: f for form, f in shard.files.items() if transaction.is_in_place(f)}
                plan = replace(plan, old_digest=shard.digest, old_files=intact)
            plans.append(plan)
    tables = {path: {"categories": t.get("categories")} for path, t in source.tables.items()}
    return [replace(plans[0], key=digest([plans[0].key, tables]), sheet_tables=tables), *plans[1:]]


def _footer_bytes(conversion: Conversion) -> int:
    """About what a Parquet file takes with no rows: it holds the features twice."""
    return 12_000 + 3 * sum(len(name) + 4 for name in conversion.class_names)


def gather_shards(
    transaction: Transaction,
    plans: Sequence[ShardPlan],
    leftovers: Leftovers | None,
    run: Runner,
) -> Gathered:
    """Take each shard from the last commit, else from a killed run's staging, else write it."""
    done = _from_last_commit(transaction, plans, leftovers) if leftovers else {}
    resumable = [p for p in plans if p not in done and p.receipt_path in transaction.staged]
    store = transaction.store
    receipts = map_ahead(lambda p: store.read_if_present(p.receipt_path), resumable, store.threads)
    for plan, receipt in zip(resumable, receipts, strict=True):
        written = Written.decode(receipt or b"")
        if written and _is_usable(transaction, written.shard, plan):
            done[plan] = written
    missing, count = [plan for plan in plans if plan not in done], 0
    rows = sum(len(plan.rows) for plan in missing)
    with progress("Writing", rows) as advance, closing(run(missing, advance)) as results:
        for plan, written in results:
            done[plan] = written
            new = [f for f in written.shard.files.values() if f not in plan.old_files.values()]
            count += bool(new)
            staged = (paths.staged_path(plan.generation, file) for file in new)
            transaction.note_staged([plan.receipt_path, *staged])
    return Gathered([done[plan] for plan in plans], count)


def _from_last_commit(
    transaction: Transaction,
    plans: Sequence[ShardPlan],
    leftovers: Leftovers,
) -> dict[ShardPlan, Written]:
    problems = defaultdict(list)
    for problem, key in leftovers.findings:
        problems[key].append(problem)
    previous = transaction.previous
    old = {(s.split, s.label, s.key): s for s in previous.shards} if previous else {}
    pairs = ((plan, old.get((plan.split, plan.label, plan.key))) for plan in plans)
    return {
        plan: Written(shard, tuple(problems[plan.key]), leftovers.sheet)
        for plan, shard in pairs
        if shard and _is_usable(transaction, shard, plan)
    }


def _is_usable(transaction: Transaction, shard: Shard, plan: ShardPlan) -> bool:
    has_formats = not shard.rows or shard.files.keys() == set(plan.formats)
    return has_formats and all(map(transaction.is_at_hand, shard.files.values()))
