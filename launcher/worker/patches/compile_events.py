"""Dynamo's callbacks for the start and end of a compile are dropped by `torch._dynamo.reset()`.

So in torch 2.13 we stand round the place that runs them. Dynamo also does not say when a graph
runs, nor where it gave up on a function that it then left eager.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..compile import cache
from ..recording import compiles, coverage
from .seam import wraps


@wraps("torch._dynamo.callback", "CompilationCallbackHandler.install_callbacks", "trigger")
@contextlib.contextmanager
def timed(original: Any, handler: Any, trigger: Any, compile_id: str) -> Iterator[None]:
    what = f"{'the backward of ' if 'BACKWARD' in trigger.name else ''}graph {compile_id}"
    with compiles.timed(what), original(handler, trigger, compile_id):
        cache.fetch()
        yield


@wraps("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", "gm")
def count_its_runs(original: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    starts_a_block = output.root_tx.f_code.co_name in compiles.block_places
    whole = starts_a_block and not output.compile_subgraph_reason.graph_break
    return coverage.counting(original(output, *args, **kwargs), whole=whole)


@wraps("torch._dynamo.exc", "Unsupported.__init__", "msg")
def note_where(original: Any, error: Any, *args: Any, **kwargs: Any) -> None:
    original(error, *args, **kwargs)
    compiles.note_refusal(error.msg, error.real_stack)
