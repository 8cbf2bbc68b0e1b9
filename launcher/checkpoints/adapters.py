"""PEFT's adapters under ZeRO-3: only what an adapter's file holds is fetched, and all of that.

Alone, PEFT writes empty placeholders. The Trainer gathers only the weights that train, so the file
lacks the embeddings that PEFT saves when they are adapted or resized:
https://github.com/huggingface/peft/blob/v0.22.0/src/peft/utils/save_and_load.py
"""

import warnings
from typing import Any

import torch

from ..runtime.seams import bind, wraps
from ..tensors import shard_server
from . import saving
from .whole import is_streamable, with_whole_weights


@wraps("peft.utils.save_and_load", "get_peft_model_state_dict", "model", "state_dict")
@torch.no_grad()  # PEFT calls a prompt's encoder, which one rank can do alone without gradients
def state_dict(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not shard_server.serving():
        return original(*args, **kwargs)
    call = bind(original, *args, **kwargs)
    given = call.arguments.get("state_dict")
    if given is None or (given and saving.trainer_saves.active):
        own = call.arguments["model"].state_dict(keep_vars=True)
        if given is None or is_streamable(own):
            call.arguments["state_dict"] = own | (given or {})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*ZeRO")  # PEFT warns that the weights are empty
        adapter = original(*call.args, **call.kwargs)
    return with_whole_weights(adapter, "save_pretrained", alone=given is not None)
