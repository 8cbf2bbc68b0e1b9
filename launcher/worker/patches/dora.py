"""DoRA asks in each layer whether a weight is quantized, in a way that dynamo cannot trace.

Source: `dequantize_module_weight` in peft/utils/integrations.py (PEFT 0.22, torch 2.13).
"""

from typing import Any

import torch

from .seam import wraps


@wraps("peft.utils.integrations", "dequantize_module_weight", "module", optional=True)
def plain_weights_first(original: Any, module: Any) -> Any:
    # Each quantized layer has a weight of another class, or none by that name, or HQQ's `W_q`.
    weight = None if hasattr(module, "W_q") else getattr(module, "weight", None)
    return weight if type(weight) is torch.nn.Parameter else original(module)
