"""Time the phases of a step, and count its tokens. DeepSpeed's own timers sync the device.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/utils/timer.py
"""

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from ..runtime.seams import wraps
from ..runtime.zero import ENGINE, STAGE_1_AND_2
from . import clock, compiles
from .records import Split

# Marks cost a GPU more than a CPU. After the first steps, one in so many is timed.
FIRST_STEPS, EVERY, MOST_SAMPLES = 20, 10, 100


@dataclass
class Sample:
    compile_seconds: float
    # For each batch: its places, and how many of them are not padding.
    batches: list[tuple[int, Any]] = field(default_factory=list)
    marks: list[Any] = field(default_factory=list)


_current: Sample | None = None
has_a_data_loader = False
_ended: deque[Sample] = deque()
_splits: deque[dict[str, float]] = deque(maxlen=MOST_SAMPLES)
_steps = 0


def saw_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _current is None or not torch.is_grad_enabled():
        return
    ids, mask = kwargs.get("input_ids", args[0] if args else None), kwargs.get("attention_mask")
    if isinstance(ids, torch.Tensor) and ids.dtype == torch.long and ids.dim() == 2:
        has_mask = isinstance(mask, torch.Tensor) and mask.shape == ids.shape
        real = mask.count_nonzero().to("cpu", non_blocking=True) if has_mask else ids.numel()  # type: ignore[union-attr]
        _current.batches.append((ids.numel(), real))


def step_ended() -> None:
    global _current, _steps
    _steps += 1
    timed = _steps < FIRST_STEPS or _steps % EVERY == 0
    marks = clock.next_step(timed=timed)
    if _current and marks and _current.compile_seconds == compiles.seconds():
        _current.marks = marks
        _ended.append(_current)
    _current = Sample(compiles.seconds()) if timed else None
    _read_ended()


def _read_ended() -> None:
    while _ended and clock.has_passed(_ended[0].marks[-1][0]):
        sample = _ended.popleft()
        _splits.append(split := clock.seconds_by_phase(sample.marks))
        if places := sum(count for count, _ in sample.batches):
            split["tokens"] = sum(int(real) for _, real in sample.batches)
            split["padding"] = 1 - split["tokens"] / places


def medians() -> Split | None:
    """Medians, so that an evaluation or a save between two steps does not count as data loading."""
    _read_ended()
    names = {name for split in _splits for name in split}
    values = {n: statistics.median(s[n] for s in _splits if n in s) for n in names}
    return Split(steps=len(_splits), **values) if _splits else None


@wraps(STAGE_1_AND_2, "all_gather_dp_groups", optional=True)
@wraps(ENGINE, "DeepSpeedEngine.allreduce_gradients", optional=True)
@wraps("deepspeed.comm.torch", "TorchBackend.all_reduce", optional=True)
@wraps("accelerate.accelerator", "Accelerator.gather", optional=True)
@wraps("accelerate.accelerator", "Accelerator.reduce", optional=True)
@wraps("accelerate.state", "PartialState.wait_for_everyone", optional=True)
def waits(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _current is None or torch.compiler.is_compiling():
        return original(*args, **kwargs)
    with clock.phase(clock.WAITING):
        return original(*args, **kwargs)


@wraps("torch.utils.data.dataloader", "DataLoader.__iter__", optional=True)
def noting_the_loader(original: Any, loader: Any) -> Any:
    global has_a_data_loader
    has_a_data_loader = True
    return original(loader)
