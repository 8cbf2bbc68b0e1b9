"""A model or an optimizer that a script prepares, and that no engine takes.

Under DeepSpeed, accelerate neither averages such a model's gradients nor saves such an optimizer:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import wraps
from ..runtime.zero import engines, weights_of

ACCELERATOR = "accelerate.accelerator"
# On each weight of a model that `prepare_model` got.
NOT_AVERAGED = "_mylaunch_not_averaged"


def _weights_of_engines() -> set[Any]:
    return {weight for engine in engines() for weight in engine.module.parameters()}


@wraps(ACCELERATOR, "Accelerator.prepare_model", "model", "evaluation_mode")
def prepare_model(original: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    may_train = not kwargs.get("evaluation_mode") and accelerator.num_processes > 1
    if may_train and accelerator.distributed_type == "DEEPSPEED":
        _watch_the_optimizers()
        for weight in model.parameters():
            vars(weight)[NOT_AVERAGED] = True
    return original(accelerator, model, *args, **kwargs)


@functools.cache
def _watch_the_optimizers() -> None:
    def before_a_step(optimizer: Any, *_: Any) -> None:
        marked = {weight for weight in weights_of(optimizer) if NOT_AVERAGED in vars(weight)}
        if marked and marked - _weights_of_engines():
            raise Refusal(
                f"{in_script('optimizer.step()')} is for a model from prepare_model, whose ranks "
                "DeepSpeed does not join. Pass the model and its optimizer to accelerator.prepare."
            )

    register_optimizer_step_pre_hook(before_a_step)


@wraps(ACCELERATOR, "Accelerator.prepare_optimizer", "optimizer")
def prepare_optimizer(original: Any, accelerator: Any, optimizer: Any, *a: Any, **k: Any) -> Any:
    if accelerator.distributed_type != "DEEPSPEED":
        return original(accelerator, optimizer, *a, **k)
    if accelerator.mixed_precision == "fp16" or set(weights_of(optimizer)) & _weights_of_engines():
        raise Refusal(
            f"{in_script('accelerator.prepare')} has an optimizer without its model, so DeepSpeed "
            "would never step it. Pass both in one call, also if the model is prepared already."
        )
    name = f"optimizer_{len(accelerator._optimizers)}.bin"

    def save(_: Any, __: Any, folder: str) -> None:
        accelerator.save(optimizer.state_dict(), Path(folder, name))

    def load(_: Any, folder: str) -> None:
        [is_saved] = ranks.vote([Path(folder, name).exists()], "MAX", device=ranks.device())
        if is_saved:
            optimizer.load_state_dict(torch.load(Path(folder, name), map_location="cpu"))
        else:  # a save of accelerate alone, or of commit 6f60fcf
            ranks.tell(f"{folder} has no file for the {type(optimizer).__name__} to load.")

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return original(accelerator, optimizer, *a, **k)
