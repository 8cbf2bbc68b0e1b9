"""Compile the forward of each kind of block once, for all its repeats.

The forward is compiled and not the module, so hooks stay outside the graph and names stay as
they are.
"""

import functools
import inspect
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..errors import MylaunchError
from ..runs import compiles, coverage
from ..runtime.zero import Module, init_suspended
from ..sharding.block import is_past_its_hooks, runs_eager
from . import collected_outputs, constants, flash_attention, kv_cache, random_ops
from .blocks import kind, parts_beside
from .call import BlockCall, entered

Forward = Callable[..., Any]


def compile_blocks(blocks: dict[str, Module], options: dict[str, Any]) -> None:
    for shared, repeats in _by_kind(blocks, options):
        for name, block in repeats.items():
            _install(block, _dispatcher(name, block, shared, coverage.watch(block)))


class Kind:
    """The graphs that the modules of one kind share."""

    def __init__(self, eager: Forward, repeats: dict[str, Module], options: dict[str, Any]) -> None:
        self.eager, self.options = eager, options
        self.name = type(next(iter(repeats.values()))).__name__
        self.parameter_names = list(inspect.signature(eager).parameters)[1:]
        self.compiled = torch.compile(_own_frame(eager, self.name), **options)
        self.watch = constants.Watch(repeats.values())
        self.watch.make_integers_dynamic()
        self._not_yet_called = weakref.WeakValueDictionary(repeats)
        self._in_parts: weakref.WeakSet[Module] = weakref.WeakSet()

    def run(self, name: str, module: Module, call: BlockCall, args: Any, kwargs: Any) -> Any:
        if module in self._in_parts:
            call.run_checkpointed = None
            coverage.explain(f"`{self.watch.cause}` differs by layer, and each needs a graph")
            return self.eager(module, *args, **kwargs)
        if self._not_yet_called.pop(name, None) is None:
            return self._run_compiled(module, call, args, kwargs)
        mark = constants.guard_failures()
        output = self._run_compiled(module, call, args, kwargs)
        self.watch.saw_first_call(constants.failed_since(mark))
        if self.watch.cause:
            self._compile_parts_instead()
        return output

    def _run_compiled(self, module: Module, call: BlockCall, args: Any, kwargs: Any) -> Any:
        # Under an outer checkpoint, the recompute has to run what the forward ran.
        call.may_start_over = torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        try:
            return self.compiled(module, *args, **kwargs)
        except RuntimeError:
            if call.to_watch is None:
                raise
        call.run_checkpointed = None
        coverage.leave_out()
        with random_ops.watching(call.to_watch):
            return self.eager(module, *args, **kwargs)

    def run_checkpointed(self, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_checkpoint(function, *args, **kwargs)

    @functools.cached_property
    def _compiled_checkpoint(self) -> Forward:
        def checkpointed(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        return torch.compile(_renamed(checkpointed, f"{self.name}_checkpointed"), **self.options)

    def _compile_parts_instead(self) -> None:
        """The repeats that have run keep their graphs, since a recompute may still need them."""
        parts: dict[str, Module] = {}
        for name, module in self._not_yet_called.items():
            self._in_parts.add(module)
            beside = parts_beside(module, self.watch.holders())
            parts |= {f"{name}.{path}": part for path, part in beside.items()}
        self._not_yet_called.clear()
        for shared, repeats in _by_kind(parts, self.options):
            for name, part in repeats.items():
                _install(part, _dispatcher(name, part, shared, None))


def _by_kind(
    modules: dict[str, Module], options: dict[str, Any]
) -> list[tuple[Kind, dict[str, Module]]]:
    groups: dict[Any, dict[str, Module]] = defaultdict(dict)
    for name, module in modules.items():
        groups[kind(module), _eager_forward(module)][name] = module
    return [(Kind(eager, repeats, options), repeats) for (_, eager), repeats in groups.items()]


def _install(module: Module, forward: Forward) -> None:
    # A bound method, so that a deep copy of the model runs on its own weights.
    module.forward = types.MethodType(forward, module)


def _eager_forward(block: Module) -> Forward:
    """The block's forward as a function of the block."""
    forward = block.forward
    if inspect.ismethod(forward) and forward.__self__ is block:
        return getattr(forward.__func__, "eager_forward", forward.__func__)
    return lambda _, *args, **kwargs: forward(*args, **kwargs)


def _own_frame(eager: Forward, name: str) -> Forward:
    def block_forward(block: Module, /, *args: Any, **kwargs: Any) -> Any:
        return eager(block, *args, **kwargs)

    code = getattr(inspect.unwrap(eager), "__code__", None)
    compiles.block_places[name] = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
    return _renamed(block_forward, name)


def _renamed(function: Forward, name: str) -> Forward:
    """Dynamo counts recompiles per code object, so each kind needs a code object of its own."""
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function


def _dispatcher(name: str, module: Module, shared: Kind, outcome: coverage.Outcome | None) -> Any:
    from torch._dynamo.exc import TorchDynamoException

    eager, configs = shared.eager, flash_attention.configs_of(module)
    statistics = any(getattr(part, "track_running_stats", False) for part in module.modules())

    def compiled(block: Module, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(shared.parameter_names, args, strict=False), **kwargs)
        bounds = flash_attention.bounds_for(block, configs, arguments)
        call = BlockCall(bounds, collected_outputs.names(), shared.run_checkpointed, statistics)
        with entered(call), coverage.counted(outcome):
            output = shared.run(name, block, call, args, kwargs)
        collected_outputs.run_postponed(call)
        return output

    @functools.wraps(eager)
    def forward(block: Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a graph that is being traced takes it in
            return eager(block, *args, **kwargs)
        if is_past_its_hooks(block):
            return block._call_impl(*args, **kwargs)
        if runs_eager.active:
            return eager(block, *args, **kwargs)
        try:
            with init_suspended():
                return kv_cache.call(block, compiled, eager, args, kwargs)
        except TorchDynamoException as error:
            failure = error
        # A mistake in the model shows as its own error, not as the compiler's.
        eager(block, *args, **kwargs)
        raise cannot_compile(name, type(block).__name__, failure) from failure

    forward.__name__ = "forward"  # pickle looks a method up by this name
    vars(forward)["eager_forward"] = eager
    return forward


def cannot_compile(name: str, class_name: str, error: Exception) -> MylaunchError:
    reason = "\n".join(str(error).strip().splitlines()[:8])
    return MylaunchError(
        f"The block {name or 'model'} ({class_name}) cannot be compiled:\n{reason}\n"
        f"To run this kind of block eager, pass --set 'eager_blocks=[{class_name}]'."
    )
