"""ZeRO-3 at the edge of each block: its weights are gathered and released outside the graph.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..runs import recorder
from ..runtime.seams import wraps
from ..runtime.zero import STAGE3, Module

MARK = "_mylaunch_block"


def mark(blocks: Iterable[Module]) -> None:
    """Before the engine is built. DeepSpeed puts no hooks inside a leaf."""
    from deepspeed.utils import set_z3_leaf_module, z3_leaf_module

    for block in blocks:
        recorder.tuned("weights gathered by block", True)
        if MARK not in vars(block):
            vars(block)[MARK] = {"marked_by_user": z3_leaf_module(block), "attached": False}
            set_z3_leaf_module(block, True)


def attach(blocks: Iterable[Module], has_optional_parts: Callable[[Module], bool]) -> None:
    """After the engine is built, when DeepSpeed has marked its own leaves too."""
    for block in blocks:
        state = vars(block)[MARK]
        if state["attached"]:
            continue
        state["attached"] = True
        block.register_forward_pre_hook(_release_after_keyword_inputs, with_kwargs=True)
        if state["marked_by_user"] or has_optional_parts(block):
            block.register_forward_pre_hook(_anchor_weights)
            block.register_forward_hook(_join_anchor, prepend=True)


def _release_after_keyword_inputs(block: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """DeepSpeed watches only positional inputs for the end of a block's backward."""
    if not args and "post_bwd_fn" in vars(block):
        for name, value in kwargs.items():
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return args, {**kwargs, name: block.post_bwd_fn.apply(value)}
    return None


class _Anchor(torch.autograd.Function):
    """Gives every weight a gradient, so that all ranks reduce the same ones in the same order.

    It is made before the block runs, so autograd runs it after the block's own backward.
    """

    @staticmethod
    def forward(ctx: Any, *weights: torch.Tensor) -> torch.Tensor:
        ctx.like = [(weight.shape, weight.dtype) for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(grad.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.like)


def _anchor_weights(block: Module, args: Any) -> None:
    weights = [weight for weight in block.parameters() if weight.requires_grad]
    if weights and torch.is_grad_enabled():
        vars(block)[MARK]["anchor"] = _Anchor.apply(*weights)


def _join_anchor(block: Module, args: Any, output: Any) -> Any:
    anchor = vars(block)[MARK].pop("anchor", None)
    leaves, structure = tree_flatten(output)
    for index, leaf in enumerate(leaves):
        if anchor is not None and isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            leaves[index] = leaf + anchor
            return tree_unflatten(leaves, structure)
    return None


@wraps(STAGE3, "z3_leaf_parameter")
def not_in_our_blocks(original: Any, parameter: Any) -> bool:
    """Our blocks keep the gradient hook of each parameter.

    A leaf's one module hook fires too early when the block's input needs no gradient, and too often
    when the block runs several times in a step.
    """
    return original(parameter) and MARK not in vars(parameter.ds_z3_leaf_module)
