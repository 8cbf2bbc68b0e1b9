"""Bucket and prefetch sizes."""

from collections.abc import Iterable
from typing import Any

from ..config.schema import Tuning
from ..config.settings import AUTO
from ..runs import recorder
from ..runtime import ranks
from ..runtime.zero import NEGLIGIBLE, Module, full_shape, max_live_parameters, size

REDUCE, PREFETCH = "reduce_bucket_size", "stage3_prefetch_bucket_size"
DEEPSPEED_DEFAULTS = {REDUCE: 500_000_000, PREFETCH: 50_000_000}


def fill(config: dict[str, Any], model: Module, blocks: Iterable[Module], tuning: Tuning) -> None:
    """Set the sizes that are `auto` or unset, in place."""
    zero = config["zero_optimization"]
    chosen: dict[str, Any] = {}
    if zero["stage"] == 3 and tuning.buckets:
        chosen |= buckets(config, model, blocks, on_cpu=ranks.on_cpu())
    if zero["stage"] == 3 and tuning.collectives and ranks.on_cpu():
        chosen["contiguous_gradients"] = False  # gradients are sent from where they are
    chosen = {name: value for name, value in chosen.items() if _is_open(zero, name)}
    zero |= chosen
    for name, value in chosen.items():
        recorder.tuned(name, value)
    zero |= {name: value for name, value in _formulas(model).items() if zero.get(name) == AUTO}


def buckets(
    config: dict[str, Any], model: Module, blocks: Iterable[Module], *, on_cpu: bool
) -> dict[str, int]:
    """A block's worth of each, but no more than the job would have had without us.

    A job that fitted must still fit. The one exception is a negligible size, below which the cost
    of starting a collective shows.
    """
    zero, formulas = config["zero_optimization"], _formulas(model)
    block = max(map(size, blocks), default=0)
    # A GPU gathers while it computes, so it gains from looking further ahead.
    wanted = {REDUCE: block, PREFETCH: block if on_cpu else DEEPSPEED_DEFAULTS[PREFETCH]}
    chosen = {}
    for name, default in DEEPSPEED_DEFAULTS.items():
        without_us = formulas[name] if zero.get(name) == AUTO else default
        chosen[name] = max(min(wanted[name], without_us), NEGLIGIBLE)
    live = max_live_parameters(config)
    # DeepSpeed takes no bucket of 0.
    return {
        REDUCE: min(chosen[REDUCE], live or formulas[REDUCE]),
        PREFETCH: min(chosen[PREFETCH], live),
    }


def _formulas(model: Module) -> dict[str, int]:
    """What accelerate and the Trainer put in for `auto`."""
    hidden = _hidden_size(model)
    return {
        REDUCE: hidden * hidden,
        PREFETCH: int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }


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
