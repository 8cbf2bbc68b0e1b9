"""How much of the host's memory this process can still take."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By a line's controllers in OWN_CGROUPS: the limit, the usage, and the prefix of its statistics.
FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available() -> int:
    """The least that the node and any cgroup above this process have left, for all its ranks."""
    return min(psutil.virtual_memory().available, *_left_in_cgroups(), 2**62)


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _left_in_cgroups() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in FILES:
            continue
        limit, usage, prefix = FILES[controllers]
        # Slurm limits the job's cgroup, not the task's. A container sees its own as the root.
        for level in Path(path), *Path(path).parents:
            folder = CGROUPS / controllers / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # no such folder, or "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The page cache counts as used, but the kernel drops it before it kills.
                cache = (int(stats[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
                yield left + sum(cache)
