"""Activation checkpointing round code that has a graph break.

Dynamo takes a checkpointed function whole or not at all: after one break it runs all of it eager.
Here that eager `checkpoint` gets the function compiled, so only the break itself runs eager.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/checkpoint.py
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..runtime.seams import replaces, wraps
from . import collected_outputs
from .call import current, entered

# A checkpoint that dynamo did take calls `checkpoint` too, on a function from one of these.
TRACED = ("torch._higher_order_ops", "torch.fx")


def repeatable(function: Callable[..., Any], first_args: tuple[Any, ...]) -> Callable[..., Any]:
    """`function`, such that its recompute in the backward runs the graphs that its forward ran."""
    call, collected = current.call, collected_outputs.names()
    in_a_graph = str(getattr(function, "__module__", "")).startswith(TRACED)
    if in_a_graph or (call is None and not collected):
        return function
    known = [bounds.tensor for bounds in call.bounds] if call else []
    # The recompute may get copies of its arguments, and bounds belong to the very tensor.
    originals = {n: arg for n, arg in enumerate(first_args) if any(arg is t for t in known)}
    has_run = False

    def run(*args: Any, **kwargs: Any) -> Any:
        if call is None or call.run_checkpointed is None:
            return function(*args, **kwargs)
        return call.run_checkpointed(function, *args, **kwargs)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        args = tuple(originals.get(n, arg) for n, arg in enumerate(args))
        if not has_run:
            has_run = True
            return run(*args, **kwargs)
        again = call and replace(call, postponed=[])
        with collected_outputs.collected_again(collected), entered(again):
            return run(*args, **kwargs)

    return checkpointed


@replaces("torch.utils.checkpoint", "checkpoint", "function", optional=True)
def compile_what_dynamo_left(checkpoint: Any) -> Any:
    """Dynamo and earlier imports know `checkpoint` by identity, so it stays the same object.

    It calls what `torch._disable_dynamo` keeps in this attribute, and that is what we replace.
    """
    upstream = checkpoint.__wrapped__

    @torch._disable_dynamo
    def eager_checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
        return upstream(repeatable(function, args), *args, **kwargs)

    vars(upstream)["__dynamo_disable"] = eager_checkpoint
    return checkpoint


@wraps("torch._dynamo.variables.higher_order_ops", "CheckpointHigherOrderVariable.call_function")
def leave_running_statistics_to_eager(original: Any, *args: Any, **kwargs: Any) -> Any:
    """An eager recompute updates them a second time, and one inside a graph does not."""
    if current.call and current.call.keeps_statistics and torch.is_grad_enabled():
        from torch._dynamo.exc import Unsupported

        raise Unsupported("A checkpoint in a block with running statistics stays outside the graph")
    return original(*args, **kwargs)
