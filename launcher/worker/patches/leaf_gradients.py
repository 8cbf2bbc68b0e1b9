"""A ZeRO-3 leaf reduces its gradients from one module hook (DeepSpeed 0.20).

That hook fires too early when the block's input needs no gradient, and too often when the block
runs several times in a step. Our blocks keep the hook of each parameter instead.
"""

from typing import Any

from .. import session
from ..compile.sharding import MARK
from .seam import wraps


def applies() -> bool:
    return session.tuning().blocks


@wraps("deepspeed.runtime.zero.stage3", "z3_leaf_parameter")
def not_in_our_blocks(original: Any, parameter: Any) -> bool:
    return original(parameter) and MARK not in vars(parameter.ds_z3_leaf_module)
