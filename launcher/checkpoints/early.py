"""Whether a model that the script loads before its config is known has to be sharded all the same.

The ranks may have no process group yet, so they agree through the launcher's store.
"""

import functools
import hashlib
import math
import os
from collections import Counter
from typing import Any

import torch

from ..runtime import host_memory, ranks
from ..tensors.rank_rendezvous import polls
from .headers import header_of

# Of the node's free memory, and of a device's. Training needs the rest.
SHARE = 0.9
# How long the ranks may be apart. One that waits in vain loads the model alone, and whole.
PATIENCE_SECONDS = 300
# On a weight that was sharded before the script had said what precision it trains in.
SHARDED = "_mylaunch_sharded_early"
_loads: Counter[str] = Counter()


def why_to_shard(files: list[str], dtype: torch.dtype) -> str | None:
    """The first rank to ask decides for all: the others find less memory, since it is loading."""
    if ranks.world_size() == 1:
        return None
    size = sum(_bytes_of(file, dtype) for file in files)
    model = hashlib.sha256(ascii([size, *map(os.path.basename, files)]).encode()).hexdigest()
    reason = _agreed(model, _why_no_room(size))
    return reason and f"{reason}, so it is sharded as it loads."


def _agreed(model: str, own: str | None) -> str | None:
    """The first rank's reason, if all ranks come."""
    if (store := _store()) is None:
        return None
    _loads[model] += 1
    key = f"{model}/{_loads[model]}"
    reason = store.compare_set(f"{key}/reason", "", own or "-").decode()
    if reason == "-":
        return None
    present = store.add(key, 1)
    with ranks.waiting():
        for _ in polls(PATIENCE_SECONDS):
            if present == ranks.world_size() or store.check([f"{key}/verdict"]):
                break
            present = store.add(key, 0)
    verdict = "all" if present == ranks.world_size() else "some"
    return reason if store.compare_set(f"{key}/verdict", "", verdict) == b"all" else None


def _bytes_of(file: str, dtype: torch.dtype) -> int:
    if not file.endswith(".safetensors"):
        return os.path.getsize(file)
    return sum(math.prod(entry["shape"]) for entry in header_of(file)[0].values()) * dtype.itemsize


def _why_no_room(size: int) -> str | None:
    copies, free = host_memory.ranks_on_node(), host_memory.available()
    if copies * size > SHARE * free:
        return f"{copies} copies of {size >> 20} MiB would not fit the node's free {free >> 20} MiB"
    # DeepSpeed moves a whole model to the device before it shards it.
    if not ranks.on_cpu() and torch.cuda.is_available():
        device = torch.cuda.get_device_properties(int(os.getenv("LOCAL_RANK", 0))).total_memory
        if size > SHARE * device:
            return f"Its {size >> 20} MiB would not fit a GPU of {device >> 20} MiB"
    return None


@functools.cache
def _store() -> Any:
    """Ours and torchrun's agents serve one. Under other launchers, rank 0 has yet to start it."""
    dist, environ = torch.distributed, os.environ
    if dist.is_initialized():
        return ranks.side_store("early")
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    store = dist.TCPStore(environ["MASTER_ADDR"], int(environ["MASTER_PORT"]))
    return dist.PrefixStore(f"mylaunch/early/{environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
