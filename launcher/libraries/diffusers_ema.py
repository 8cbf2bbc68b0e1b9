"""diffusers' `EMAModel` imports DeepSpeed only if ZeRO-3 is on before the script's imports.

It then uses that name whenever ZeRO-3 is on:
https://github.com/huggingface/diffusers/blob/v0.43.0/src/diffusers/training_utils.py
"""

import sys
from typing import Any

from ..runtime.seams import wraps

MODULE = "diffusers.training_utils"


@wraps(MODULE, "EMAModel.step")
def with_deepspeed_imported(original: Any, *args: Any, **kwargs: Any) -> Any:
    if "deepspeed" in sys.modules:
        vars(sys.modules[MODULE]).setdefault("deepspeed", sys.modules["deepspeed"])
    return original(*args, **kwargs)
