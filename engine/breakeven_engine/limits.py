"""The CPU and memory limits of this process's container, under cgroup v1 or v2."""

import math
import os
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def cpu_limit(root: Path = _ROOT) -> int:
    """Whole CPUs. More threads than the container's quota would only be throttled."""
    quota = _numbers(root / "cpu.max") or [
        *_numbers(root / "cpu/cpu.cfs_quota_us"),
        *_numbers(root / "cpu/cpu.cfs_period_us"),
    ]
    allowed = quota[0] // quota[1] if len(quota) == 2 else math.inf
    return int(max(min(allowed, len(os.sched_getaffinity(0))), 1))


def memory_limit(root: Path = _ROOT) -> float:
    limits = _numbers(root / "memory.max") + _numbers(root / "memory/memory.limit_in_bytes")
    return min(limits, default=math.inf)


def _numbers(path: Path) -> list[int]:
    """A cgroup file's limits. "max" and -1 mean none."""
    words = path.read_text().split() if path.exists() else []
    return [int(word) for word in words if word.isdigit()]
