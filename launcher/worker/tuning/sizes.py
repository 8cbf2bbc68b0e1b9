"""Bucket and prefetch sizes."""

from typing import Any

from ...config.settings import AUTO
from .. import ranks, session
from ..compile.blocks import Module, find_blocks, full_shape, size
from ..recording import recorder

# Below the first, the cost of starting a collective shows. The second is DeepSpeed's default.
SMALLEST_BUCKET, LARGEST_BUCKET = 4_000_000, 500_000_000
DEFAULT_PREFETCH = 50_000_000


def fill(config: dict[str, Any], model: Module) -> None:
    """Set the sizes that are `auto` or unset, in place."""
    tuning = session.current().plan.config.tuning
    zero = config["zero_optimization"]
    chosen: dict[str, Any] = {}
    if zero["stage"] == 3 and tuning.buckets:
        block = max(map(size, find_blocks(model, config).values()), default=0)
        bucket = min(max(block, SMALLEST_BUCKET), LARGEST_BUCKET)
        chosen["reduce_bucket_size"] = bucket
        # A GPU gathers while it computes, so it gains from looking further ahead.
        ahead = 0 if ranks.device_type() == "cpu" else DEFAULT_PREFETCH
        chosen["stage3_prefetch_bucket_size"] = max(bucket, ahead)
    if zero["stage"] == 3 and tuning.collectives and ranks.device_type() == "cpu":
        chosen["contiguous_gradients"] = False  # gradients are sent from where they are
    chosen = {name: value for name, value in chosen.items() if _is_open(zero, name)}
    zero |= chosen
    for name, value in chosen.items():
        recorder.tuned(name, value)

    # What is still `auto` gets the formula of accelerate and the Trainer.
    hidden = _hidden_size(model)
    formulas = {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    zero |= {name: value for name, value in formulas.items() if zero.get(name) == AUTO}


def fill_auto(config: dict[str, Any], model: Module) -> None:
    """Only the `auto` sizes, ahead of a library that would fill them its own way, or fail."""
    zero = config["zero_optimization"]
    waiting = [name for name, value in zero.items() if value == AUTO]
    if waiting:
        filled = {**config, "zero_optimization": dict(zero)}
        fill(filled, model)
        zero |= {name: filled["zero_optimization"][name] for name in waiting}


def _is_open(zero: dict[str, Any], name: str) -> bool:
    """DeepSpeed also takes its stage3_ keys without that prefix."""
    return all(
        zero.get(spelling, AUTO) == AUTO for spelling in (name, name.removeprefix("stage3_"))
    )


def _hidden_size(model: Module) -> int:
    hidden = getattr(getattr(model, "config", None), "hidden_size", None)
    if isinstance(hidden, int):
        return hidden
    shapes = [full_shape(parameter) for parameter in model.parameters()]
    return max((min(shape) for shape in shapes if len(shape) == 2), default=1024)
