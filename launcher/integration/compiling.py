"""What happens round each of dynamo's compiles, and in each checkpoint that it has left eager.

https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_dynamo/callback.py
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/checkpoint.py
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..compile import cache
from ..compile.checkpointing import repeatable
from ..runs import compiles
from ..runtime.seams import replaces, wraps
from ..runtime.zero import init_suspended
from ..tuning.budget.activations import checkpoint_unless_kept
from ..tuning.padding.tokens import on_the_same_tokens


@wraps("torch._dynamo.callback", "CompilationCallbackHandler.install_callbacks", "trigger")
@contextlib.contextmanager
def around_a_compile(original: Any, handler: Any, trigger: Any, compile_id: str) -> Iterator[None]:
    """Callbacks that are registered with this handler would not survive `torch._dynamo.reset()`."""
    what = f"{'the backward of ' if 'BACKWARD' in trigger.name else ''}graph {compile_id}"
    with init_suspended():
        cache.before_a_compile()
        with compiles.timed(what), original(handler, trigger, compile_id):
            yield


@replaces("torch.utils.checkpoint", "checkpoint", "function", optional=True)
def eager_checkpoint(checkpoint: Any) -> Any:
    """Dynamo and earlier imports know `checkpoint` by identity, so it stays the same object.

    It calls what `torch._disable_dynamo` keeps in this attribute, and that is what we replace.
    """
    upstream = checkpoint.__wrapped__

    def with_the_same_graphs(function: Any, *args: Any, **kwargs: Any) -> Any:
        return upstream(on_the_same_tokens(repeatable(function, args)), *args, **kwargs)

    @torch._disable_dynamo
    def replacement(function: Any, *args: Any, **kwargs: Any) -> Any:
        return checkpoint_unless_kept(with_the_same_graphs, function, *args, **kwargs)

    vars(upstream)["__dynamo_disable"] = replacement
    return checkpoint
