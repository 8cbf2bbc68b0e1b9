"""The compiler's settings, on every thread.

torch keeps them in context variables, so a thread starts with the defaults. On a GPU the backward
has a thread of its own, and a recompute compiles there:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/_config_module.py
"""

import threading
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.seams import wraps

# Training and evaluation, each static then dynamic, with and without a mask, pass torch's 8.
TORCH_RECOMPILE_LIMIT, RECOMPILE_LIMIT = 8, 24
# Under this name `backward` hands its caller's context variables to the device's thread.
CALLERS_CONTEXT = "context"


def configure() -> None:
    import torch._dynamo
    import torch._inductor.config

    dynamo = torch._dynamo.config
    if dynamo.recompile_limit == TORCH_RECOMPILE_LIMIT:
        set_on_all_threads(dynamo, "recompile_limit", RECOMPILE_LIMIT)
    # Without this, a block that checkpoints its activations is not traced.
    set_on_all_threads(dynamo, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)
    # Without this, a hook that is added after the first step is never called.
    set_on_all_threads(dynamo, "skip_nnmodule_hook_guards", False)
    # This pass takes a frozen block's graph for one that holds its own backward, and then refuses
    # a checkpoint with dropout or attention in it.
    set_on_all_threads(torch._functorch.config, "remat_using_tags_for_fwd_loss_bwd_graph", False)
    # Without this, `retain_graph=True` fails once a backward has run without it. A graph is one
    # block, so reusing its saved tensors would save little.
    set_on_all_threads(torch._functorch.config, "donated_buffer", False)
    # Inductor's own generator is slower on a CPU than torch's, whose draws eager code has too.
    if ranks.on_cpu():
        set_on_all_threads(torch._inductor.config, "fallback_random", True)
    # A recompute must pick the graph that its forward picked, though a newer one may fit too:
    # https://github.com/pytorch/pytorch/issues/166926
    torch._C._dynamo.eval_frame._set_lru_cache(False)


def set_on_all_threads(config: Any, name: str, value: Any) -> None:
    setattr(config, name, value)
    config._config[name].default = value


@wraps("torch._dynamo.convert_frame", "CatchErrorsWrapper.__call__", "frame")
def with_the_scripts_settings(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo calls this for a frame that it has no graph for."""
    is_elsewhere = threading.current_thread() is not threading.main_thread()
    if is_elsewhere and torch._C._is_key_in_tls(CALLERS_CONTEXT):
        return torch._C._get_obj_in_tls(CALLERS_CONTEXT).copy().run(original, *args, **kwargs)
    return original(*args, **kwargs)
