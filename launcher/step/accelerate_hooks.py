"""Under accelerate, take the step where the script calls `optimizer.step()`.

Alone, accelerate steps inside `backward`, and its optimizer's `step` and `zero_grad` do nothing.
All that a script does between those calls then comes too late:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/deepspeed.py
"""

import functools
import math
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import wraps
from ..runtime.zero import engines
from ..tensors.gradient_store import Phase, between_micro_batches
from .optimizers.kinds import Member
from .step import Step, step_of

MODULE, ACCELERATOR = "accelerate.utils.deepspeed", "accelerate.accelerator"
# On accelerate's wrapper: the script's optimizer that it stands for.
MEMBER = "_mylaunch_member"


def _step_for(wrapper: Any) -> Step | None:
    step = next((step_of(e) for e in engines() if e.optimizer is vars(wrapper)["optimizer"]), None)
    return step if step and step.timing and step.members else None


def _member_of(wrapper: Any, step: Step) -> Member:
    return vars(wrapper).get(MEMBER) or step.members[0]


@wraps(ACCELERATOR, "Accelerator.backward", "loss")
def require_an_engine_that_trains(
    original: Any, accelerator: Any, *args: Any, **kwargs: Any
) -> Any:
    if accelerator.distributed_type == "DEEPSPEED":
        wrapped = accelerator.deepspeed_engine_wrapped
        if wrapped is None or wrapped.engine.basic_optimizer is None:
            raise Refusal(
                f"{in_script('accelerator.backward')} has no model that trains. DeepSpeed needs "
                "both in one call: model, optimizer = accelerator.prepare(model, optimizer)."
            )
    return original(accelerator, *args, **kwargs)


@wraps(MODULE, "DeepSpeedEngineWrapper.backward", "loss", "sync_gradients")
def backward(
    original: Any, wrapper: Any, loss: Any, sync_gradients: bool = True, **kwargs: Any
) -> None:
    from accelerate.state import GradientState

    step = step_of(wrapper.engine)
    engine, timing, accumulation = step.engine, step.timing, GradientState().num_steps
    if timing is None:
        original(wrapper, loss, sync_gradients=sync_gradients, **kwargs)
        return
    if (gradient := kwargs.pop("gradient", None)) is not None:
        loss = (loss * gradient).sum()
    for name in "inputs", "create_graph":
        if kwargs.pop(name, None):
            raise Refusal(
                f"{in_script('accelerator.backward')} is given `{name}`, which DeepSpeed's "
                "backward lacks. Use torch.autograd.grad for those gradients, below ZeRO stage 3."
            )
    step.script_goes_on()
    if accumulation != timing.accumulation and kwargs.get("scale_wrt_gas", True):
        loss = loss * (engine.gradient_accumulation_steps() / accumulation)  # it has changed
    engine.set_gradient_accumulation_boundary(is_boundary=sync_gradients)
    engine.backward(loss, **kwargs)
    timing.is_due, timing.is_accumulating = sync_gradients, not sync_gradients  # also in `no_sync`
    if sync_gradients and timing.in_backward:
        timing.stepping_in_backward(engine.optimizer.param_groups)
        engine.step()


@wraps(MODULE, "DeepSpeedOptimizerWrapper.step")
def step(original: Any, wrapper: Any, closure: Any = None) -> Any:
    """As without DeepSpeed, it does nothing between two micro-batches of a step."""
    owner = _step_for(wrapper)
    if owner and owner.timing and (wrapper.gradient_state.sync_gradients or owner.timing.is_due):
        return _member_of(wrapper, owner).optimizer.step(*[closure] if closure else [])
    with torch.enable_grad():
        return closure() if closure else None


@wraps(MODULE, "DeepSpeedOptimizerWrapper.zero_grad")
def zero_grad(original: Any, wrapper: Any, set_to_none: bool | None = None) -> None:
    """It too does nothing between two micro-batches."""
    owner = _step_for(wrapper)
    if owner is None or (timing := owner.timing) is None:
        return
    if timing.is_accumulating:
        timing.refuse_a_direct_backward("optimizer.zero_grad()", owner.engine)
        if not timing.has_direct_backward:
            return
    gradients, weights = owner.gradients, _member_of(wrapper, owner).weights
    if gradients and gradients.phase is not Phase.EMPTY and set_to_none is not False:
        for weight in weights:
            gradients.drop(weight)
    elif gradients or not owner.engine.zero_optimization():
        for weight in (weight for weight in weights if weight.grad is not None):
            weight.grad = weight.grad.zero_() if set_to_none is False else None
    elif timing.is_due and owner.fallback_reason:
        raise Refusal(
            f"{in_script('optimizer.zero_grad()')} drops gradients that no step has used, which "
            f"DeepSpeed cannot do {owner.fallback_reason}. Take each step."
        )


class Norm(float):
    """Under DeepSpeed accelerate returns a float, and elsewhere a tensor. This serves as either."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(torch.tensor(float(self)), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(
            Norm, lambda norm: torch.tensor(float(norm)), (args, kwargs or {})
        )
        return function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return float, (float(self),)


@wraps(ACCELERATOR, "Accelerator.clip_grad_norm_", "max_norm", "norm_type")
def clip_by_norm(
    original: Any, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    wrapped = getattr(accelerator, "deepspeed_engine_wrapped", None)
    owner = step_of(wrapped.engine) if wrapped else None
    if owner is None or owner.timing is None or owner.clipping is None:
        return original(accelerator, parameters, max_norm, norm_type)
    timing, reason = owner.timing, owner.fallback_reason
    is_idle = timing.in_backward or timing.is_accumulating or max_norm == math.inf
    if not reason and (timing.is_due or not is_idle):
        return Norm(torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type))
    if max_norm != math.inf:
        if not (timing.in_backward or reason):
            timing.refuse_a_direct_backward("clip_grad_norm_", owner.engine)
            raise between_micro_batches("clip_grad_norm_")
        owner.clipping.require_deepspeeds_own(max_norm if norm_type == 2 else None)
    return original(accelerator, parameters, max_norm, norm_type)


@wraps(ACCELERATOR, "Accelerator.clip_grad_value_", "parameters", "clip_value")
def clip_by_value(original: Any, accelerator: Any, parameters: Any, clip_value: float) -> Any:
    wrapped = getattr(accelerator, "deepspeed_engine_wrapped", None)
    if wrapped and (timing := step_of(wrapped.engine).timing) and not timing.in_backward:
        return torch.nn.utils.clip_grad_value_(parameters, clip_value)
    return original(accelerator, parameters, clip_value)


def stand_for(member: Member, wrapper: Any, owner: Step) -> Any:
    """Have accelerate's wrapper show the script's optimizer, and not ZeRO's flat shards."""
    setattr(wrapper, MEMBER, member)
    if owner.optimizers:
        wrapper.__class__ = _showing_the_scripts(wrapper.__class__)
    return wrapper


class Inner:
    """A wrapper's `optimizer`. Scripts expect their own under DDP, and ZeRO's under DeepSpeed."""

    def __init__(self, own: Any, zeros: Any) -> None:
        vars(self).update(_own=own, _zeros=zeros)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._holder_of(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._holder_of(name), name, value)

    def _holder_of(self, name: str) -> Any:
        is_zeros = hasattr(self._zeros, name) and not hasattr(self._own, name)
        return self._zeros if is_zeros else self._own


@functools.cache
def _showing_the_scripts(kind: Any) -> Any:
    def own(wrapper: Any) -> Any:
        return getattr(wrapper, MEMBER).optimizer

    def attribute(name: str) -> property:
        return property(
            lambda wrapper: getattr(own(wrapper), name),
            lambda wrapper, value: setattr(own(wrapper), name, value),
        )

    def load_state_dict(wrapper: Any, state: Any) -> None:
        if isinstance(state, list):  # ZeRO's own, of each rank
            return vars(wrapper)["optimizer"].load_state_dict(state)
        if "state" not in state and "zero_stage" in state:
            raise Refusal(
                f"{in_script('load_state_dict')} is given one rank's state of ZeRO. Pass a list "
                "with that of each rank, or use accelerator.load_state."
            )
        return own(wrapper).load_state_dict(state)

    names = ("state", "param_groups", "defaults", "state_dict", "add_param_group")
    members = {name: attribute(name) for name in names} | {"load_state_dict": load_state_dict}
    members["optimizer"] = property(lambda wrapper: Inner(own(wrapper), vars(wrapper)["optimizer"]))
    return type(kind.__name__, (kind,), members)
