"""How much of the host's memory this process can still take."""

import os

import psutil

from . import cgroups

# Set where several launchers share a host, so that LOCAL_WORLD_SIZE is too low.
RANKS_VARIABLE = "MYLAUNCH_RANKS_ON_HOST"


def available() -> int:
    """The least that the node and any cgroup above this process have left, for all its ranks."""
    return int(min(psutil.virtual_memory().available, cgroups.memory_left()))


def ranks_on_node() -> int:
    return int(os.environ.get(RANKS_VARIABLE) or os.environ.get("LOCAL_WORLD_SIZE", "1"))
