"""One graph break in a checkpointed function makes all of it eager (torch 2.13).

Source: the note "torch.compile and checkpoint" in torch/utils/checkpoint.py.
See compile/checkpointing.py.
"""

from typing import Any

import torch

from ..compile.checkpointing import repeatable
from .seam import replaces


@replaces("torch.utils.checkpoint", "checkpoint", "function", optional=True)
def compile_what_dynamo_left(checkpoint: Any) -> Any:
    """Dynamo and earlier imports know `checkpoint` by identity, so it stays the same object.

    It calls what `torch._disable_dynamo` keeps in this attribute, and that is what we replace.
    """
    upstream = checkpoint.__wrapped__

    @torch._disable_dynamo
    def eager_checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
        return upstream(repeatable(function, args), *args, **kwargs)

    vars(upstream)["__dynamo_disable"] = eager_checkpoint
    return checkpoint
