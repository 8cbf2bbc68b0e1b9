"""Dynamo's callbacks for the start and end of a compile are dropped by `torch._dynamo.reset()`.

So in torch 2.13 we stand round the place that runs them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..recording import compiles
from .seam import wraps


@wraps("torch._dynamo.callback", "CompilationCallbackHandler.install_callbacks", "trigger")
@contextlib.contextmanager
def timed(original: Any, handler: Any, trigger: Any, compile_id: str) -> Iterator[None]:
    what = f"{'the backward of ' if 'BACKWARD' in trigger.name else ''}graph {compile_id}"
    with compiles.timed(what), original(handler, trigger, compile_id):
        yield
