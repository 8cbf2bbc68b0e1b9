"""accelerate's own counters after a resume on another number of ranks.

https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/scheduler.py
"""

import math
from pathlib import Path
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.seams import changed, wraps
from . import state_folder
from .resharding import SAVED_ON

# On a scheduler, and so in its state dict: its steps for one update, if not accelerate's number.
PACE = "_mylaunch_pace"
# On the wrapper of a scheduler that accelerate alone would not have wrapped.
PASSED_OVER = "_mylaunch_passed_over"


@wraps("accelerate.accelerator", "Accelerator.load_state", "input_dir")
def load_state(original: Any, accelerator: Any, input_dir: Any = None, *a: Any, **k: Any) -> Any:
    folder = state_folder.to_load(accelerator, input_dir)
    with changed(accelerator, "_schedulers", _saved_in(folder, accelerator._schedulers)):
        result = original(accelerator, folder, *a, **k)
    counts = [vars(model).pop(SAVED_ON) for model in accelerator._models if SAVED_ON in vars(model)]
    if counts:
        # It counts micro-batches, of which a step may now have another number.
        accelerator.step = 0
        for wrapper in _with_files(accelerator._schedulers):
            _keep_the_schedule(wrapper, counts[0], accelerator.num_processes)
    return result


def _with_files(schedulers: list[Any]) -> list[Any]:
    """accelerate steps and saves these. The others are DeepSpeed's."""
    return [each for each in schedulers if type(each).__name__ == "AcceleratedScheduler"]


def _saved_in(folder: Any, schedulers: list[Any]) -> list[Any]:
    """The saves of accelerate alone, and of commit 6f60fcf, lack those that it passes over."""
    if not (folder and any(PASSED_OVER in vars(each) for each in schedulers)):
        return schedulers
    found = len(list(Path(folder).expanduser().glob("scheduler*.bin")))
    [count] = ranks.vote([found], "MAX", device=ranks.device())
    unsaved = [each for each in _with_files(schedulers)[int(count) :] if PASSED_OVER in vars(each)]
    for each in unsaved:
        ranks.tell(f"{folder} has no file for the {type(each.scheduler).__name__} to load.")
    return [each for each in schedulers if each not in unsaved]


def _keep_the_schedule(wrapper: Any, before: int, now: int) -> None:
    """accelerate steps a scheduler once for each rank, and scripts often scale its lengths to suit.

    A scheduler's state dict has those lengths, so it keeps its pace. A lambda's are the new run's.
    """
    scheduler = wrapper.scheduler
    if wrapper.split_batches or not wrapper.step_with_optimizer or PACE in vars(scheduler):
        return
    if not hasattr(scheduler, "lr_lambdas"):
        vars(scheduler)[PACE] = before
        return
    scaled = scheduler.last_epoch * now // before

    def gives_the_saved_rates(epoch: int) -> bool:
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        return torch.allclose(
            torch.tensor([float(base * factor(epoch)) for base, factor in pairs]),
            torch.tensor([float(rate) for rate in scheduler.get_last_lr()]),
            atol=0,
        )

    if gives_the_saved_rates(scaled):
        scheduler.last_epoch = scaled
    else:
        vars(scheduler)[PACE] = before


@wraps("accelerate.scheduler", "AcceleratedScheduler.step")
def step_at_the_saved_pace(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    pace = vars(wrapper.scheduler).get(PACE)
    if pace is None or not wrapper.gradient_state.sync_gradients:
        return original(wrapper, *args, **kwargs)
    with changed(wrapper, "split_batches", True):
        for _ in range(pace):
            if wrapper.scheduler._step_count <= getattr(wrapper.scheduler, "total_steps", math.inf):
                original(wrapper, *args, **kwargs)
    return None
