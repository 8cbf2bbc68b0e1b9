"""The limits of this process's cgroups, which the kernel's figures for the node leave out."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

ROOT, OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _levels(controller: str) -> Iterator[tuple[Path, bool]]:
    """Each folder that may hold a limit, and whether it is of version 2.

    Slurm limits the job's cgroup, not the task's. A container sees its own as the root.
    """
    for line in OWN.read_text().splitlines() if OWN.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for level in Path(path), *Path(path).parents:
                yield ROOT / controllers / level.relative_to("/"), not controllers


def memory_left() -> float:
    left = math.inf
    for folder, is_v2 in _levels("memory"):
        files = ("max", "current") if is_v2 else ("limit_in_bytes", "usage_in_bytes")
        with contextlib.suppress(OSError, ValueError):  # no such folder, or "max"
            limit, used = (int((folder / f"memory.{name}").read_text()) for name in files)
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            # The page cache counts as used, but the kernel drops it before it kills.
            names = (f"{'' if is_v2 else 'total_'}{age}_file" for age in ("active", "inactive"))
            left = min(left, limit - used + sum(int(stats[name]) for name in names))
    return left


def cpu_quota() -> float:
    """In cores."""
    cores = math.inf
    for folder, is_v2 in _levels("cpu"):
        files = ("max",) if is_v2 else ("cfs_quota_us", "cfs_period_us")
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / f"cpu.{name}").read_text() for name in files)
            quota, period = map(int, text.split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores
