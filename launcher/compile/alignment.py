"""Inductor takes a weight that it saw aligned to be aligned for ever (torch 2.13).

Our graphs serve all blocks of a kind, and ZeRO keeps weights at any offset of a flat buffer. A GPU
kernel that assumes 16 bytes then faults. Here weights are checked at each call, like other inputs.
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_inductor/compile_fx.py
"""

from typing import Any

from ..runtime.seams import wraps


@wraps("torch._inductor.compile_fx", "get_input_idxs_to_check", "inputs", "static_input_idxs")
def check_weights_too(original: Any, inputs: Any, static_input_idxs: Any) -> Any:
    from torch._inductor import config

    # CUDA graphs are used only on a whole model whose weights stay in place.
    return original(inputs, static_input_idxs if config.triton.cudagraphs else ())
