"""Take gathered frozen weights through an optimizer's step, in which ZeRO-3 releases all."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..runtime.zero import is_gathered, is_released
from . import shard_writes, write_log


@contextlib.contextmanager
def set_aside(weights: list[Any]) -> Iterator[None]:
    """Meanwhile they count as released. Only while the parameters are plain ones."""
    kept = []
    for weight in filter(is_gathered, weights):
        if write_log.was_written(weight):  # by its forward, and the shards lack that as yet
            shard_writes.write(weight, weight.data)
        kept.append((weight, weight.data, shard_writes.stamp(weight)))
        weight.data, weight.ds_status = weight.new_empty(0), weight.ds_status.NOT_AVAILABLE
    yield
    for weight, whole, stamp in kept:
        if is_released(weight) and shard_writes.stamp(weight) == stamp:
            weight.data, weight.ds_status = whole, weight.ds_status.AVAILABLE
