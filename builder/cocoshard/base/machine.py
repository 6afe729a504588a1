"""How many workers this process has room for. A container sees all of its host's cores."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# What a worker may need, and what the plan of a large source does beside them.
_WORKER_BYTES = 200 << 20
_PLAN_BYTES = 300 << 20


def available_workers(root: Path = Path("/")) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    counts = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for group in _control_groups(root):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:
            counts.append(math.ceil(quota[0] / quota[1]))
        for name in ("memory.max", "memory.limit_in_bytes"):
            counts += ((size - _PLAN_BYTES) // _WORKER_BYTES for size in _numbers(group / name))
    with suppress(AttributeError, ValueError, OSError):  # Windows cannot be asked so.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        counts.append((memory - _PLAN_BYTES) // _WORKER_BYTES)
    return max(1, min(counts))


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's Linux cgroups, of version 1 or 2, and those above, whose limits hold too."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(file: Path) -> list[int]:
    """None where there is no limit, which is written "max"."""
    try:
        return list(map(int, file.read_text().split()))
    except (OSError, ValueError):
        return []
