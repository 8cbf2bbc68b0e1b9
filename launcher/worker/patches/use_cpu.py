"""With `cpu=True` accelerate 1.16 leaves DeepSpeed out altogether."""

import os
from typing import Any

from ...errors import Refusal
from .. import ranks
from .seam import bind, wraps


@wraps("accelerate.state", "PartialState.__init__", "cpu")
@wraps("accelerate.state", "AcceleratorState.__init__", "cpu")
def keep_deepspeed(original: Any, *args: Any, **kwargs: Any) -> None:
    call = bind(original, *args, **kwargs)
    by_variable = os.environ.pop("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    if call.arguments.get("cpu") or by_variable:
        if ranks.device_type() != "cpu":
            raise Refusal(
                "The script asks for the CPU (cpu=True, use_cpu=True or ACCELERATE_USE_CPU), but "
                "DeepSpeed has chosen the GPU. Drop that, or hide the GPUs: CUDA_VISIBLE_DEVICES=."
            )
        call.arguments["cpu"] = False
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # TrainingArguments takes it away
    original(*call.args, **call.kwargs)
