"""Building an engine: the last word on its config, then tuning, compile and recording."""

import copy
import itertools
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..runs.agreement import agree
from . import autos, ranks, session
from .compile import script_calls, sharding
from .compile.blocks import find_blocks, repeated, size
from .compile.engine import compile_engine
from .recording import recorder
from .resolve import Resolved
from .tuning import allocator, sizes
from .tuning import optimizer as optimizer_tuning

_engine_numbers = itertools.count()


def build(arguments: dict[str, Any], config: Any, initialize: Callable[[], Any]) -> Any:
    """Complete the `arguments` of `deepspeed.initialize` in place, and call it."""
    current = session.current()
    model = arguments["model"] = script_calls.take_over(arguments["model"])
    resolved = _resolve(config, arguments.get("optimizer"))
    current.fix(resolved, "deepspeed.initialize")
    current.publish()

    tuning = session.tuning()
    final = arguments["config"] = copy.deepcopy(resolved.deepspeed)
    if resolved.accumulation_is_implied and (arguments.get("mpu") or arguments.get("mesh_param")):
        del final["gradient_accumulation_steps"]  # DeepSpeed derives it from those groups
    if arguments.get("optimizer") is None:
        _leave_out_training(final, model)
    sizes.fill(final, model)
    if tuning.optimizer:
        optimizer_tuning.fuse(arguments.get("optimizer"), final)
    defaults = autos.fill(final)
    if "optimizer.params.lr" in defaults and arguments.get("optimizer") is None:
        ranks.warn("deepspeed.optimizer.params.lr is auto and nothing sets it, so it is 0.001.")
    _agree_with_other_ranks(final, resolved)

    blocks = find_blocks(model, final) if _works_by_block(resolved) else {}
    if _works_by_block(resolved):
        _say_what_was_too_large(model, blocks)
    by_block = tuning.blocks and final["zero_optimization"]["stage"] == 3 and bool(blocks)
    if by_block:
        sharding.mark(blocks.values())
        recorder.tuned("weights gathered by block", True)
    result = initialize()
    engine = result[0]
    if by_block:
        sharding.attach(blocks.values())
    if tuning.allocator and ranks.on_cpu():
        allocator.keep_freed_memory()
    recorder.engine_built(engine)
    compile_engine(engine, blocks)
    return result


def _resolve(config: Any, optimizer: Any) -> Resolved:
    current = session.current()
    own = current.read_config(config, "the config of deepspeed.initialize")
    if current.issued(config) and optimizer is None and "optimizer" not in config:
        # TRL derives a frozen reference model's config from ours, and changes its stage.
        own = {key: replace(s, forced=True) for key, s in own.items()}
        own |= {key: s for key, s in current.plan.settings.items() if s.forced and key in own}
    resolved = current.resolve(own)
    if optimizer is not None and "optimizer" in resolved.deepspeed:
        ranks.warn("The script passes an optimizer, so DeepSpeed ignores deepspeed.optimizer.")
    return resolved


def _leave_out_training(config: dict[str, Any], model: Any) -> None:
    """A frozen model gets the job's config too. DeepSpeed would refuse it what training needs."""
    if "optimizer" in config and any(parameter.requires_grad for parameter in model.parameters()):
        return
    zero = config["zero_optimization"]
    for section, name in (config, "optimizer"), (config, "scheduler"), (zero, "offload_optimizer"):
        section.pop(name, None)
    if zero["stage"] in (1, 2):
        ranks.tell(f"A model without an optimizer is not sharded at ZeRO stage {zero['stage']}.")
        config["zero_optimization"] = {"stage": 0}


def _works_by_block(resolved: Resolved) -> bool:
    """False where the user asks for the whole model to be compiled, as upstream does it."""
    whole = not resolved.plugin.use_regional_compilation
    special = any(resolved.deepspeed["compile"].get(k) for k in ("deepcompile", "autoep_non_moe"))
    return not (resolved.block["enabled"] and (whole or special))


def _say_what_was_too_large(model: Any, blocks: dict[str, Any]) -> None:
    chosen = set(blocks.values())
    if too_large := [block for block in repeated(model) if block not in chosen]:
        block = max(too_large, key=size)
        ranks.tell(
            f"A {type(block).__name__} has {size(block):,} weights, more than "
            "stage3_max_live_parameters, so only its parts that fit are gathered and compiled "
            "as blocks. Raise that key if memory allows."
        )


def _agree_with_other_ranks(config: dict[str, Any], resolved: Resolved) -> None:
    import deepspeed

    deepspeed.init_distributed()
    dist = torch.distributed
    # Scripts make the run names in the monitors' sections from the clock.
    monitors = ("tensorboard", "csv_monitor", "wandb", "comet")
    shared = {name: value for name, value in config.items() if name not in monitors}
    facts = {"deepspeed": shared, "dynamo": resolved.dynamo}
    prefix = f"mylaunch/engine/{next(_engine_numbers)}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    timeout = session.current().plan.config.launch.timeout
    rank, count = dist.get_rank(), dist.get_world_size()
    agree(store, rank, count, socket.gethostname(), facts, timeout, noun="rank")


def retire(engine: Any) -> None:
    """Take an engine's hooks off its model, so that another engine can take the model."""
    if engine.zero_optimization_partition_weights():
        engine.empty_partition_cache()
    engine.destroy()
    for module in engine.module.modules():
        # DeepSpeed keeps these two, though they are bound to the engine that made them.
        vars(module).pop("pre_bwd_fn", None)
        vars(module).pop("post_bwd_fn", None)
