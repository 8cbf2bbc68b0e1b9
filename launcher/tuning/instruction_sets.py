"""Inductor makes trial builds for every instruction set of the CPU, and uses the best (torch 2.13).

With a cold cache the others take a quarter of the first step. This stops at the first that works.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_inductor/cpu_vec_isa.py
"""

import functools
import inspect
import os
import sys
from typing import Any

from ..runtime.seams import wraps

MODULE = "torch._inductor.cpu_vec_isa"


@wraps(MODULE, "valid_vec_isa_list")
def only_the_best(original: Any) -> Any:
    from torch._inductor import config

    user_chooses = config.cpp.simdlen is not None or "ATEN_CPU_CAPABILITY" in os.environ
    return original() if user_chooses else _first_valid(inspect.unwrap(original))


@functools.cache
def _first_valid(list_valid: Any) -> Any:
    candidates = getattr(sys.modules[MODULE], "supported_vec_isa_list", [])  # the best first
    everything = list(candidates)
    try:
        for candidate in everything:
            candidates[:] = [candidate]
            if valid := list_valid():
                return valid
        return list_valid()
    finally:
        candidates[:] = everything
