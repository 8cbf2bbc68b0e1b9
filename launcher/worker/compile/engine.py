"""Carry out an engine's compile block."""

import inspect
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...errors import Refusal
from .. import ranks, session
from ..recording import recorder
from . import cuda_graphs, kv_cache, loss
from .blocks import Module
from .forward import compile_blocks

# Training and evaluation, each static then dynamic, with and without a mask, pass torch's 8.
TORCH_RECOMPILE_LIMIT, RECOMPILE_LIMIT = 8, 24


@dataclass
class Compiled:
    block_names: list[str]
    regional: bool
    options: dict[str, Any] | None = None


_engines: "weakref.WeakKeyDictionary[Any, Compiled]" = weakref.WeakKeyDictionary()


def engines() -> list[Any]:
    """The living engines of this process, newest last."""
    return [engine for engine in _engines if not vars(engine).get("_destroyed")]


def engine_of(module: Module) -> Any:
    """The engine that `module` is, or is part of, if any."""
    for engine in engines():
        if module is engine or any(module is part for part in engine.module.modules()):
            return engine
    return None


def compile_engine(engine: Any, blocks: dict[str, Module]) -> None:
    regional = session.current().resolve().plugin.use_regional_compilation
    _engines[engine] = Compiled(list(blocks), regional)
    if session.tuning().skip_kv_cache and kv_cache.skip_unwanted_cache(engine.module):
        recorder.tuned("use_cache in calls with labels", False)
    # DeepCompile waits for the first forward, since the script may yet pass it a schedule.
    if not engine._config.compile_config.deepcompile:
        bring_up_to_date(engine)


def compile_if_waiting(engine: Any) -> None:
    if engine in _engines and _engines[engine].options is None:
        bring_up_to_date(engine)


def bring_up_to_date(engine: Any, schedule: Any = None) -> None:
    """Compile as the engine's block and the plugin now say. Asked again, do nothing."""
    state, block = _engines[engine], engine._config.compile_config
    current = session.current()
    options = current.resolve().dynamo | {"backend": block.backend}
    regional = options.pop("use_regional_compilation")
    if options["mode"] == "default":
        options["mode"] = None  # torch refuses any mode beside `options`
    if options == state.options or not block.enabled:
        state.options = options
        return
    if regional != state.regional or (state.options and not state.block_names):
        raise Refusal(
            "The script changes compile settings after the engine was built. Put them in the "
            "config's dynamo section, or pass them with --set dynamo.KEY=VALUE."
        )
    state.options = options
    _configure_dynamo()
    whole_and_in_place = not (state.block_names or engine.zero_optimization_partition_weights())
    if not whole_and_in_place and ranks.device_type() == "cuda":
        options = cuda_graphs.left_out(options)
    keywords = {name: value for name, value in options.items() if name != "backend"}
    if state.block_names:
        what = _compile_blocks(engine, state.block_names, options)
        engine._is_compiled, engine._compile_mode, engine._compile_kwargs = True, "model", keywords
    else:
        upstream = inspect.unwrap(type(engine).compile)
        upstream(engine, backend=block.backend, compile_kwargs=keywords, schedule=schedule)
        what = "the whole model" + (", through DeepCompile" if block.deepcompile else "")
        recorder.compiled(what)
    engine._is_compiled_autograd_enabled |= current.plan.config.compiled_autograd
    recorder.write()
    ranks.tell(f"compiling with {block.backend}: {what}")


def _compile_blocks(engine: Any, names: list[str], options: dict[str, Any]) -> str:
    import deepspeed.utils.nvtx

    deepspeed.utils.nvtx.enable_nvtx = False  # as engine.compile does: its ranges break graphs
    blocks = {name: engine.module.get_submodule(name) for name in names}
    classes = Counter(type(block).__name__ for block in blocks.values())
    eager = session.current().plan.config.eager_blocks
    for name in eager:
        if name in classes:
            recorder.ran_eager(f"{name} runs eager, as eager_blocks says.")
        else:
            ranks.warn(f"eager_blocks names {name}, but the blocks are {', '.join(classes)}.")
    compile_blocks({n: b for n, b in blocks.items() if type(b).__name__ not in eager}, options)
    if session.tuning().loss and classes.keys() - eager:
        loss.compile_for(engine.module, options)
    if names == [""]:
        return f"the whole {next(iter(classes))} as one block, since no block repeats"
    what = ", ".join(f"{count} x {name}" for name, count in classes.items() if name not in eager)
    return (what or "nothing") + (" (no block repeats)" if max(classes.values()) == 1 else "")


def _configure_dynamo() -> None:
    import torch._dynamo

    config = torch._dynamo.config
    if config.recompile_limit == TORCH_RECOMPILE_LIMIT:
        config.recompile_limit = RECOMPILE_LIMIT
    # Or a block that checkpoints its activations is not traced.
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Or a hook that is added after the first step is never called.
    config.skip_nnmodule_hook_guards = False
    # A recompute must pick the graph that its forward picked, though a newer one may fit too:
    # https://github.com/pytorch/pytorch/issues/166926
    torch._C._dynamo.eval_frame._set_lru_cache(False)
