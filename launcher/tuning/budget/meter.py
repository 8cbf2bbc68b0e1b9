"""This rank's memory, on a GPU or on the host."""

import resource

import psutil
import torch

from ...runs import recorder
from ...runtime import host_memory, ranks
from ...sharding.model import ShardedModel
from .. import allocator

# Of what the device or the node could give. The rest is for libraries and for other processes.
SAFE_SHARE = 0.9
# Of the limit, and of the spare memory in use: both allocators lose some between their blocks.
MARGIN, OVERHEAD = 0.02, 0.1
# How long a limit holds before the device or the node is asked again.
LIMIT_SECONDS = 1


class GpuMeter:
    def __init__(self, lagging: int) -> None:
        """`lagging` is the most bytes that are freed, but wait for the device.

        A collective: ranks may share a device, and each sees it under a number of its own.
        """
        self._lagging = lagging
        own = str(torch.cuda.get_device_properties().uuid)
        devices = [own] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(devices, own)
        self._sharing, self._retries = devices.count(own), 0

    def in_use(self) -> int:
        return torch.cuda.memory_allocated()

    def footprint(self) -> int:
        return torch.cuda.memory_reserved()

    def capacity(self) -> int:
        """The most that this rank could have, beside what others have taken."""
        allowed = torch.cuda.get_per_process_memory_fraction()
        free, total = torch.cuda.mem_get_info()
        return min(self.footprint() + free // self._sharing, int(total * allowed))

    def shrink(self) -> None:
        torch.cuda.empty_cache()

    def watch_peak(self) -> None:
        recorder.note_peak()
        self.shrink()
        torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        """What torch has reserved: each stream's pool at its peak, and the gaps between blocks.

        A slow host, as in a step that compiles, has held fewer freed bytes than later steps will.
        """
        stats = torch.cuda.memory_stats()
        seen = stats["active_bytes.all.peak"] - stats["allocated_bytes.all.peak"]
        return stats["reserved_bytes.all.peak"] + max(self._lagging - seen, 0)

    def has_run_short(self) -> bool:
        """Since the last call. torch then empties its cache, so the footprint does not show it."""
        earlier, self._retries = self._retries, torch.cuda.memory_stats()["num_alloc_retries"]
        return self._retries > earlier


class HostMeter:
    """Figures are resident sizes. malloc keeps freed memory, so its own count says what is used."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._outside_the_heap = 0

    def in_use(self) -> int:
        if not allocator.keeps_freed_memory:
            return self.footprint()
        return self._outside_the_heap + _heap()

    def footprint(self) -> int:
        return self._process.memory_info().rss

    def capacity(self) -> int:
        return self.footprint() + host_memory.available() // host_memory.ranks_on_node()

    def shrink(self) -> None:
        if allocator.keeps_freed_memory:
            psutil.heap_trim()
            self._outside_the_heap = self.footprint() - _heap()

    def watch_peak(self) -> None:
        self.shrink()

    def has_run_short(self) -> bool:
        return False

    def peak(self) -> int:
        """While freed memory is kept, the resident size is its own peak since the last trim."""
        if allocator.keeps_freed_memory:
            return self.footprint()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _heap() -> int:
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used


Meter = GpuMeter | HostMeter


def meter_for(model: ShardedModel) -> Meter:
    return HostMeter() if ranks.on_cpu() else GpuMeter(model.lead.allowance if model.lead else 0)


def limit_of(meter: Meter, budget: int | None) -> int:
    """A `budget` of None is `auto`."""
    safe = int(meter.capacity() * SAFE_SHARE)
    return min(budget or safe, safe)
