"""Every backward, whoever begins it.

DeepSpeed learns of one only from the engine's `backward`, or at the engine's outputs. It loses or
mixes up the gradients of any other:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..compile import changed_inputs
from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import wraps
from ..runtime.zero import name_of
from ..sharding import probing
from ..tensors import guard
from ..tensors.gradient_store import STORE
from .step import Step, all_steps


@wraps("torch.autograd", "_engine_run_backward")
def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    roots, steps = args[0], all_steps()
    inputs = args[4] if args[4:] else kwargs.get("inputs", ())
    creates_graph = args[3] if args[3:] else kwargs.get("create_graph", False)
    creates_graph &= any(step.engine.zero_optimization_partition_weights() for step in steps)
    is_for_activations = inputs and all(type(each) is torch.Tensor for each in inputs)
    accumulates = kwargs["accumulate_grad"] and not is_for_activations
    is_outermost = torch._C._current_graph_task_id() == -1
    blocks = (block for step in steps if step.model for block in step.model.repeated)
    with (
        guard.plain_parameters(),
        probing.around_autograd(
            roots, inputs, accumulates=accumulates, creates_graph=creates_graph
        ),
        changed_inputs.refusing_the_rest(blocks),
        _noting_a_bypass(steps if accumulates and is_outermost else [], roots, inputs),
    ):
        return original(*args, **kwargs)


@contextlib.contextmanager
def _noting_a_bypass(steps: list[Step], roots: Any, inputs: Any) -> Iterator[None]:
    """If no training follows, as after a saliency map, it has done no harm."""
    idle = {step: step.backwards for step in steps if step.gradients and not step.is_in_backward}

    def note() -> Refusal | None:
        missed = {step.gradients: step for step, count in idle.items() if step.backwards == count}
        served = [s.gradients.index for s in steps if s.gradients and s.gradients not in missed]
        for weight in (inputs or probing.leaves_below(roots)) if missed else ():
            step = missed.get(getattr(weight, STORE, None) or None)
            if step and not any(weight in index for index in served):
                step.bypass = Refusal(
                    f"{in_script('A backward')} reaches {name_of(weight)} without passing the "
                    "prepared model's output, so ZeRO does not see it. Call the prepared model, "
                    "or pass that loss to accelerator.backward or engine.backward."
                )
                return step.bypass
        return None

    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if not isinstance(error, torch.OutOfMemoryError) and (refusal := note()):
            raise refusal from error
        raise
    note()
