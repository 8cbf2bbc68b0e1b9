"""Calls of the script's own optimizer go to the owner of its engine's step."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..tensors import guard
from ..tensors.gradient_store import Phase
from . import job
from .optimizers.general import General
from .optimizers.kinds import REPLACED, Member, needs_a_closure
from .step import Step


def take_calls(step: Step) -> None:
    for member in step.members:
        methods: dict[str, Any] = {"step": _step}
        if step.optimizers:
            methods |= {"zero_grad": _zero_grad, "load_state_dict": _load_state_dict}
            if hasattr(member.optimizer, "eval") and member in step.optimizers.by_weight:
                methods |= {mode: functools.partial(_switch, mode) for mode in ("train", "eval")}
        for name, method in methods.items():
            _route(weakref.ref(step), member, name, method)
    # accelerate 1.11 looks for `eval` only on ZeRO's wrapper, and skips it in silence.
    if step.optimizers and hasattr(step.optimizers.inner, "eval"):
        step.engine.optimizer.eval = step.optimizers.inner.eval


def _route(owner: "weakref.ref[Step]", member: Member, name: str, method: Any) -> None:
    original = getattr(member.optimizer, name)

    @functools.wraps(original)
    @torch._disable_dynamo
    def routed(*args: Any, **kwargs: Any) -> Any:
        step = owner()
        is_gone = step is None or step.engine is None or vars(step.engine).get("_destroyed")
        if is_gone or step.is_in_the_optimizer:  # type: ignore[union-attr]
            return original(*args, **kwargs)
        return method(step, member, original, *args, **kwargs)

    # A later scheduler would wrap the class's own function, and so go past this one.
    vars(routed).update({REPLACED: vars(member.optimizer).get(name), "_wrapped_by_lr_sched": True})
    vars(member.optimizer)[name] = routed


def _step(
    step: Step, member: Member, _: Any, closure: Any = None, *args: Any, **kwargs: Any
) -> Any:
    vars(member.optimizer)["_opt_called"] = True
    with torch.enable_grad():
        loss = closure() if callable(closure) else None
    if callable(closure):
        closure = _replay(step, member, loss)
    member.arguments = (closure, *args) if closure is not None or args else (), kwargs
    try:
        _take_a_step(step, member)
    finally:
        member.arguments = (), {}
    return loss


def _take_a_step(step: Step, member: Member) -> None:
    timing, gradients = step.timing, step.gradients
    if timing is None:
        if gradients and gradients.phase is Phase.COMPLETE:
            raise Refusal(
                f"{in_script('optimizer.step()')} does nothing for a model that DeepSpeed has "
                "taken. Call engine.step() in its place."
            )
        return
    for each in job.current().timings:  # this script leaves no step to accelerate
        each.gradients_were_used()
    timing.check_the_scripts_step(step.engine)
    if not timing.is_due:
        _refuse_gradients_without_a_backward(step, member)
    elif step.has_no_gradients():
        timing.gradients_are_gone()
    else:
        step.step_for(member)


def _refuse_gradients_without_a_backward(step: Step, member: Member) -> None:
    if step.optimizers and step.optimizers.are_finite is False:
        return  # the first of several optimizers has left out the step for all
    with guard.plain_parameters():
        are_assigned = any(weight.grad is not None for weight in member.weights)
    if are_assigned or (step.gradients and step.gradients.are_left(member.weights)):
        raise Refusal(
            f"{in_script('optimizer.step()')} has gradients that no backward since the last step "
            "has made, and ZeRO takes no others. Run accelerator.backward first, and assign to "
            "weight.grad after it."
        )


def _replay(step: Step, member: Member, loss: Any) -> Callable[[], Any]:
    """The closure has run before the step. That serves once, and only for unchanged weights."""
    driver = step.optimizers.by_weight.get(member) if step.optimizers else None
    versions = [driver.masters.version()] if isinstance(driver, General) else []

    def closure() -> Any:
        if not (
            isinstance(driver, General) and versions and versions.pop() == driver.masters.version()
        ):
            raise needs_a_closure(member.name)
        return loss

    return closure


def _zero_grad(step: Step, member: Member, original: Any, *args: Any, **kwargs: Any) -> None:
    """Without accelerate it does nothing, as in DeepSpeed alone: `engine.step()` drops them."""
    if step.timing:
        original(*args, **kwargs)


def _load_state_dict(step: Step, member: Member, original: Any, *args: Any, **kwargs: Any) -> Any:
    assert step.optimizers
    with guard.plain_parameters():
        return step.optimizers.load(member, functools.partial(original, *args, **kwargs))


def _switch(mode: str, step: Step, member: Member, original: Any) -> None:
    step.switch(member, mode, original)
