"""On a GPU, the stream on which `exchange` reads and writes shards.

It cannot use the script's stream, nor wait for its end: a barrier may hold that until the asking
rank comes. A read waits only for the last write, and a write for what came before that barrier:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/distributed_c10d.py
"""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.seams import wraps

# No device lags its host by this long, unless it waits for another rank.
LAG_SECONDS = 10

_last_write: Any = None
_last_use: Any = None
# The end of the script's own work before its last wait, and how many collectives it had begun.
_before_wait: tuple[Any, float] = None, math.inf


def collectives() -> float:
    return ranks.collectives() if torch.distributed.is_initialized() else math.inf


def note_use() -> None:
    global _last_use
    if torch.cuda.is_initialized():
        _last_use = torch.cuda.current_stream().record_event()


def note_write() -> None:
    global _last_write
    note_use()
    _last_write = _last_use


def note_wait() -> None:
    global _before_wait
    if torch.cuda.is_initialized():
        _before_wait = torch.cuda.current_stream().record_event(), collectives()


@wraps("torch.distributed.distributed_c10d", "barrier")
def barrier(original: Any, *args: Any, **kwargs: Any) -> Any:
    note_wait()
    return original(*args, **kwargs)


def is_in_use() -> bool:
    """Whether the device is held up in a call that the host has already left."""
    deadline = time.monotonic() + LAG_SECONDS
    while _last_use is not None and not _last_use.query():
        if time.monotonic() > deadline:
            return True
        time.sleep(0.01)
    return False


@contextlib.contextmanager
def entered(device: torch.device, *, writer_at: float | None = None) -> Iterator[None]:
    """For a write, `writer_at` is how many collectives the rank that asks has begun."""
    earlier = [_last_write] if writer_at is None else [_last_use]
    if writer_at is not None and _before_wait[1] <= writer_at:
        earlier.append(_before_wait[0])
    # On the host, since even a shard that is offloaded may be the end of a copy that is under way.
    for event in filter(None, earlier):
        event.synchronize()
    if device.type != "cuda":
        yield
        return
    # For good: going back to this thread's first device would open a context on GPU 0.
    torch.cuda.set_device(device)
    with torch.cuda.stream(stream := _stream_on(device)):
        yield
        stream.synchronize()


@functools.cache
def _stream_on(device: torch.device) -> Any:
    """torch hands out 32 streams in turn, NCCL's among them. Those of high priority are others."""
    return torch.cuda.Stream(device, priority=-1)
