"""DeepSpeed falls back to the CPU where torch cannot use the GPUs, and so does accelerate.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/accelerator/real_accelerator.py
"""

import os
from typing import Any

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import replaces


def name_the_device() -> None:
    """Left to find no GPU by itself, DeepSpeed says so on the script's stdout, once a rank."""
    if "DS_ACCELERATOR" in os.environ or not ranks.on_cpu():
        return
    gpus, hidden = int(os.getenv("MYLAUNCH_GPUS", 0)), os.getenv("CUDA_VISIBLE_DEVICES") == ""
    if gpus and not hidden:
        raise Refusal(
            f"The driver offers {gpus} GPU(s), but torch can use 0. Its CUDA may be newer than the "
            "driver: see `mylaunch doctor`. To train on the CPUs, set DS_ACCELERATOR=cpu."
        )
    os.environ["DS_ACCELERATOR"] = "cpu"
    ranks.tell("torch finds no GPU, so the ranks run on the CPU")


@replaces("deepspeed.accelerator.real_accelerator", "get_accelerator")
def before_deepspeed_looks(original: Any) -> Any:
    """It does so while it is imported, which without a config is up to the script."""
    name_the_device()
    return original
