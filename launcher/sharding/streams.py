"""On a GPU, have ZeRO-3's own streams wait for the script's, without holding up the host.

Its gathers do not wait for the step that writes the shards, nor its overflow check for an edit of
the gradients:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py
"""

from typing import Any

import torch


def follow_the_current(optimizer: Any) -> None:
    """`optimizer` is an engine's, at any stage."""
    hooks = getattr(optimizer, "parameter_offload", optimizer)
    gathers = getattr(hooks, "_DeepSpeedZeRoOffload__allgather_stream", None)
    for stream in gathers, getattr(optimizer, "reduce_and_partition_stream", None):
        if isinstance(stream, torch.cuda.Stream):
            stream.wait_stream(torch.cuda.current_stream())
