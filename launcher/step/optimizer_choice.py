"""Give a new engine an optimizer that ZeRO can step, wherever that comes from.

DeepSpeed gives any optimizer flat shards, whatever it does with a weight's shape:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import wraps
from ..runtime.zero import ENGINE
from ..sharding.layout import PARALLELISM
from .optimizers.kinds import Kind, Member
from .optimizers.twins import Composite, cpu_adam_for, twin_of

FP16 = "deepspeed.runtime.fp16"
FORCE_CPU_OPTIMIZER = "zero_force_ds_cpu_optimizer"
_choice: "contextvars.ContextVar[OptimizerChoice]" = contextvars.ContextVar("choice")


class OptimizerChoice:
    def __init__(
        self, config: dict[str, Any], fallback_reason: str | None, *, is_by_accelerate: bool
    ) -> None:
        """`fallback_reason` says why only DeepSpeed can step in this job, if so."""
        self._config, self.fallback_reason = config, fallback_reason
        self.members: list[Member] = []
        zero = config["zero_optimization"]
        self._stage = zero["stage"]
        is_offloaded = (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
        self._wants_cpu_adam = (
            is_offloaded and is_by_accelerate and config.get(FORCE_CPU_OPTIMIZER, True)
        )

    def for_deepspeed(self, optimizer: Any) -> Any:
        if not isinstance(optimizer, torch.optim.Optimizer):
            is_a_factory = callable(optimizer)
            return (
                (lambda weights: self.for_deepspeed(optimizer(weights)))
                if is_a_factory
                else optimizer
            )
        is_several = isinstance(optimizer, Composite)
        self.members = optimizer.members if is_several else [Member(optimizer)]
        for member in self.members if self._stage else ():
            member.refuse_a_closure()
            if member.kind is Kind.OPAQUE and (is_several or any(optimizer.state.values())):
                member.kind = Kind.OWNED
        is_flat = not is_several and self.members[0].kind in (Kind.FLAT, Kind.OPAQUE)
        if self._wants_cpu_adam:
            self._config[FORCE_CPU_OPTIMIZER] = False
            if is_flat and (twin := cpu_adam_for(optimizer)):
                self.members[0].kind, self.members[0].runs_as_cpu_adam = Kind.FLAT, True
                return twin
        if self.fallback_reason or not self._stage:
            return self._as_it_is(optimizer, is_flat=is_flat)
        return (
            twin_of(optimizer) if is_flat else optimizer if is_several else Composite(self.members)
        )

    def _as_it_is(self, optimizer: Any, *, is_flat: bool) -> Any:
        reason = self.fallback_reason
        if isinstance(optimizer, Composite):
            raise Refusal(
                f"{in_script('accelerator.prepare')} has several optimizers for one model, which "
                f"DeepSpeed cannot step {reason or 'at ZeRO stage 0'}. Give one optimizer several "
                "groups, or use plain ZeRO at stage 1 to 3."
            )
        # A script with parallelism of its own runs only under DeepSpeed, and gets what that gives.
        is_flat |= type(optimizer) is torch.optim.Adagrad or reason == PARALLELISM
        if self._stage and not is_flat:
            raise Refusal(
                f"{type(optimizer).__name__} may need whole weights, but {reason} ZeRO gives it "
                "flat shards. Use an element-wise optimizer of torch's or DeepSpeed's, or plain "
                "ZeRO."
            )
        # DeepSpeed removes empty groups, and a scheduler that has counted them then fails.
        if not any(not g["params"] and "initial_lr" in g for g in optimizer.param_groups):
            return optimizer
        twin = twin_of(optimizer)
        twin.state = optimizer.state
        return twin

    @contextlib.contextmanager
    def also_for_the_configs_optimizer(self) -> Iterator[None]:
        token = _choice.set(self)
        try:
            yield
        finally:
            _choice.reset(token)


@wraps(ENGINE, "DeepSpeedEngine._configure_basic_optimizer")
def from_the_config(original: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer, choice = original(*args, **kwargs), _choice.get(None)
    return choice.for_deepspeed(optimizer) if choice else optimizer


@wraps(f"{FP16}.fused_optimizer", "FP16_Optimizer.initialize_optimizer_states")
@wraps(f"{FP16}.unfused_optimizer", "FP16_UnfusedOptimizer.initialize_optimizer_states")
def no_step_at_the_start(original: Any, optimizer: Any) -> None:
    """At stage 0 DeepSpeed makes the state with a step, which decays the weights and is counted."""


@wraps("accelerate.accelerator", "map_pytorch_optim_to_deepspeed", "optimizer")
def keep_it_with_offload(original: Any, optimizer: Any) -> Any:
    """accelerate would put DeepSpeed's Adam in the place of any optimizer."""
    return optimizer
