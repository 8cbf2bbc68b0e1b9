"""ZeRO-3 at the edge of each block: its weights are gathered and released outside the graph.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py
"""

from collections.abc import Iterable
from typing import Any

from ..runs import recorder
from ..runtime.seams import wraps
from ..runtime.zero import STAGE3, Module

MARK = "_mylaunch_block"


def mark(blocks: Iterable[Module]) -> None:
    """Before the engine is built. DeepSpeed puts no hooks inside a leaf."""
    from deepspeed.utils import set_z3_leaf_module

    for block in blocks:
        recorder.tuned("weights gathered by block", True)
        vars(block)[MARK] = True
        set_z3_leaf_module(block, True)


@wraps(STAGE3, "z3_leaf_parameter")
def not_in_our_blocks(original: Any, parameter: Any) -> bool:
    """Our blocks keep the gradient hook of each parameter.

    A leaf's one module hook fires too early when the block's input needs no gradient, and too often
    when the block runs several times in a step.
    """
    return original(parameter) and MARK not in vars(parameter.ds_z3_leaf_module)
