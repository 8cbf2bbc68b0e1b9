"""The outputs that transformers collects from inside blocks: router logits, attentions and such.

Its hooks read a context variable, which breaks the graph, and append to a list whose length
differs by layer. Inside a compiled block they only note their arguments, and run after it.
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/utils/output_capturing.py
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..runtime.seams import wraps
from ..runtime.zero import Module
from .call import BlockCall, current

MODULE = "transformers.utils.output_capturing"


def _collector() -> Any:
    return getattr(sys.modules.get(MODULE), "_active_collector", None)


def names() -> tuple[str, ...]:
    """What the forward in progress collects."""
    collector = _collector()
    return tuple(name for name in (collector and collector.get()) or () if name[0] != "_")


@contextlib.contextmanager
def collected_again(wanted: tuple[str, ...]) -> Iterator[None]:
    """For a recompute, which has to run the same graphs as its forward. Nothing is kept."""
    token = _collector().set({name: [] for name in wanted}) if wanted else None
    try:
        yield
    finally:
        if wanted:
            _collector().reset(token)


def postponing(hook: Callable[..., None], name: str) -> Callable[..., None]:
    def collect(module: Module, args: Any, output: Any) -> None:
        call = current.call
        if call is None:
            hook(module, args, output)
        elif name in call.collected:
            # Whatever is noted becomes an output of the graph, and only this hook reads `args`.
            call.postponed.append(
                (collect, module, args if name == "hidden_states" else (), output)
            )

    return collect


def run_postponed(call: BlockCall) -> None:
    for hook, *arguments in call.postponed:
        hook(*arguments)
    call.postponed.clear()


@wraps(MODULE, "recursively_install_hooks", "parent_module", optional=True)
def outside_the_graph(original: Any, parent_module: Any, *args: Any, **kwargs: Any) -> None:
    """It calls itself for each child. The function that adds one hook has had several names."""
    hooks = parent_module._forward_hooks
    before = set(hooks)
    original(parent_module, *args, **kwargs)
    for number in hooks.keys() - before:
        if key := inspect.getclosurevars(hooks[number]).nonlocals.get("key"):
            hooks[number] = postponing(hooks[number], key)
