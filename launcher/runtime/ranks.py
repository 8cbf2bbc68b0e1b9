"""This process among the job's ranks, and messages that the job should print once."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn

from .. import console
from ..errors import MylaunchError
from .callers import called_by_a_library

# Supervision sets it. It tells the agent why this rank ends, and says whether that has worked.
report_failure: Callable[[MylaunchError], bool] | None = None
# About as long as fits in the 32-bit milliseconds that poll() takes.
NEVER = timedelta(days=24)
# What torch, DeepSpeed, accelerate and the Trainer pass on when the script names no time-out.
LIBRARY_TIMEOUTS = (600, 1800)
# The longest time-out that the script has asked for, in seconds.
asked_timeout = 0.0
# The job's `launch.hard_timeout`, or its `launch.timeout` if that is longer.
hard_timeout = NEVER.total_seconds()
# Supervision sets these: for how many seconds this rank has been in one wait for others, and where.
waited = 0.0
waits_at: str | None = None
current_wait: object = None
# By step: the notices that this rank has met, and that rank 0 may not have.
_untold: list[list[tuple[Any, str]]] = [[]]


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks a wait for other ranks that is no collective, so that supervision sees it."""
    global current_wait
    outer, current_wait = current_wait, object()
    try:
        yield
    finally:
        current_wait = outer


def note_timeout(timeout: timedelta | None) -> None:
    """If the script asks for more than `launch.timeout`, the longer one holds."""
    global asked_timeout
    if timeout is not None and timeout < NEVER:
        seconds = timeout.total_seconds()
        if seconds not in LIBRARY_TIMEOUTS or not called_by_a_library():
            asked_timeout = max(asked_timeout, seconds)


def vote(own: Sequence[float], how: str = "MIN", *, device: Any, group: Any = None) -> list[Any]:
    """A collective: the MIN, MAX or SUM of each of these numbers over the ranks."""
    import torch

    numbers = torch.tensor(own, dtype=torch.float64).to(device, non_blocking=True)
    torch.distributed.all_reduce(numbers, getattr(torch.distributed.ReduceOp, how), group)
    return [type(mine)(found) for mine, found in zip(own, numbers.tolist(), strict=True)]


def collectives() -> int:
    """How many this rank has begun in the default group."""
    import torch

    world: Any = torch.distributed.group.WORLD
    try:
        return world._get_sequence_number_for_group() if world else 0
    except RuntimeError:  # a vendor's backend need not count them
        return 0


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def leads_its_node() -> bool:
    """Nodes may not share a folder, so one rank of each sees to it."""
    return int(os.environ.get("LOCAL_RANK", 0)) == 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def device_type() -> str:
    from deepspeed.accelerator import get_accelerator

    return str(get_accelerator().device_name()).partition(":")[0]


def device() -> Any:
    """The one that this rank's engines compute on."""
    import torch

    return torch.device("cpu" if on_cpu() else f"{device_type()}:{os.getenv('LOCAL_RANK', 0)}")


def on_cpu() -> bool:
    """As DeepSpeed will decide. This may be asked while DeepSpeed is still being imported."""
    import torch

    chosen = os.environ.get("DS_ACCELERATOR")
    return chosen == "cpu" if chosen else not torch.accelerator.is_available()


@functools.cache
def tell(message: str) -> None:
    """Once a job. As a rule all ranks meet a notice, so the others first leave it to rank 0."""
    dist = getattr(sys.modules.get("torch"), "distributed", None)
    store = side_store("told") if dist and world_size() > 1 and dist.is_initialized() else None
    if rank() == 0 and (store is None or _is_the_teller(store, message)):
        console.say(message)
    elif rank() and store is not None:
        _untold[-1].append((store, message))


def tell_what_is_left(*, at_the_end: bool = False) -> None:
    """After each step. By then rank 0 has passed all that this rank met before the last one."""
    _untold.append([])
    while len(_untold) > 2 - at_the_end:
        for store, message in _untold.pop(0):
            if _is_the_teller(store, message):
                console.say(message)


def _is_the_teller(store: Any, message: str) -> bool:
    """Figures may differ by rank."""
    key, own = re.sub(r"\d", "", message)[:200], str(rank())
    try:
        return bool(store.compare_set(key, "", own).decode() == own)
    except RuntimeError:  # the store is gone, and the job is ending
        return rank() == 0


def warn(message: str) -> None:
    tell(f"warning: {message}")


def is_first_to(event: str) -> bool:
    """True on one rank, for a message that any of them may have to give."""
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store().add(f"mylaunch/first/{event}", 1) == 1


def side_store(prefix: str) -> Any:
    """For calls that never block, from any thread. torch's own connection may be held in a wait.

    All features share it, since node 0 has an open file for each connection of each rank.
    """
    import torch.distributed as dist

    connection = _second_connection(dist.distributed_c10d._get_default_store())
    return dist.PrefixStore(f"mylaunch/{prefix}", connection)


@functools.cache
def _second_connection(store: Any) -> Any:
    """The cache also holds the store, which keeps its server up after destroy_process_group()."""
    return store.clone()


def end_job(error: MylaunchError) -> NoReturn:
    """Fail from any thread, also while the script is stuck in a collective."""
    if not (report_failure and report_failure(error)):
        console.say(str(error))
    sys.stdout.flush()
    os._exit(error.exit_status)
