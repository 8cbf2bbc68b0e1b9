"""ZeRO-3's stack of the modules that are running holds a model only while it runs.

DeepSpeed leaves each engine's model at the bottom for good, and every module whose call an error or
a checkpoint's recompute has cut short. A model that the script has dropped is then never freed:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/parameter_offload.py
"""

import contextlib
import sys
from collections.abc import Iterator

from ..runtime.zero import OFFLOAD, Module


def take_off(root: Module) -> None:
    """Once the engine is built. DeepSpeed expects some module to be there at all times."""
    stack = sys.modules[OFFLOAD].FWD_MODULE_STACK
    stack[:] = [module for module in stack if module is not root]
    if not stack:
        stack.append(nobody := Module())
        vars(nobody)["_external_params"] = {}


@contextlib.contextmanager
def below_calls(root: Module) -> Iterator[None]:
    stack = sys.modules[OFFLOAD].FWD_MODULE_STACK
    height = len(stack)
    if "_external_params" in vars(root):  # only under ZeRO-3
        stack.append(root)
    try:
        yield
    finally:
        del stack[height:]
