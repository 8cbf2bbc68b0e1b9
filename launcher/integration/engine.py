"""Build an engine from the resolved config, and hand it to the features.

Alone, `deepspeed.initialize` knows only the script's config, and never compiles:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/__init__.py
"""

import copy
import inspect
import itertools
import socket
from dataclasses import replace
from typing import Any

import torch

from ..checkpoints import pickling
from ..compile.blocks import find_blocks, repeated
from ..config.agreement import agree
from ..config.settings import AUTO
from ..errors import Refusal
from ..runs import recorder
from ..runtime import ranks, zero
from ..runtime.seams import bind, is_applied, wraps
from ..runtime.zero import Module
from ..sharding import leaves
from ..sharding.layout import why_unknown
from ..sharding.model import ShardedModel
from ..step import job, scripts_optimizer
from ..step.optimizer_choice import OptimizerChoice
from ..step.optimizers.twins import Composite
from ..step.step import step_of
from ..tensors import aliases, unfit, unfreezing
from ..tuning import allocator, sizes
from ..tuning.optimizer import fuse
from . import autos, patches, replaced, script_compile, session
from .resolve import Resolved, is_issued

_engine_numbers = itertools.count()


@wraps("deepspeed", "initialize", "args", "model", "optimizer", "config", "config_params")
def initialize(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    given, tuning = call.arguments, session.tuning()
    if given.get("model") is None:
        return original(*args, **kwargs)
    patches.apply_the_rest()
    model = given["model"] = script_compile.take_over(given["model"])
    _retire_engines_in_the_way(model, given.get("optimizer"))

    is_frozen = not any(weight.requires_grad for weight in model.parameters())
    resolved = _resolve(_take_own_config(given), given.get("optimizer"), is_frozen=is_frozen)
    session.current().fix(resolved, "deepspeed.initialize")
    config = given["config"] = _complete(resolved, call)
    _compare_with_other_ranks(config, resolved)
    replaced.refuse(resolved.settings, given)

    blocks = _blocks_of(model, config) if _works_by_block(resolved) else {}
    is_stage_3 = config["zero_optimization"]["stage"] == 3
    by_block = is_stage_3 and tuning.blocks and is_applied(leaves.__name__)
    optional = session.current().plan.config.optional_modules
    trains = given.get("optimizer") is not None or "optimizer" in config
    sharded = ShardedModel(model, blocks.values(), optional, leaves=by_block, trains=trains)
    if by_block and sharded.repeated:
        recorder.tuned("weights gathered by block", True)
    frozen = unfreezing.frozen_in(given.get("optimizer"))

    is_parallel = _has_its_own_groups(given) and not zero.splits_only_sequences(given.get("mpu"))
    reason = why_unknown(config, model, is_parallel=is_parallel)
    unfit.make_dense(model)
    if trains and config["zero_optimization"]["stage"] and not reason:
        unfit.refuse(model, given.get("optimizer"), ranks.device())
    choice = OptimizerChoice(config, reason, is_by_accelerate=session.library_repeats.active)
    given["optimizer"] = choice.for_deepspeed(given.get("optimizer"))

    earlier_aliases = aliases.find(model.parameters(), ranks.device())
    with choice.also_for_the_configs_optimizer():
        result = original(*call.args, **call.kwargs)
    engine = result[0]
    if tuning.allocator and ranks.on_cpu():
        allocator.keep_freed_memory()
    zero.register(engine)
    recorder.engine_built(engine, resolved.dynamo)
    step_of(engine).start(sharded, list(blocks), frozen, resolved.dynamo)
    for alias in earlier_aliases:
        alias.follow_the_weight()
    if engine.basic_optimizer is not None:
        session.current().has_an_engine_that_trains = True
        # A further model's own settings count as forced, but only over the job's config.
        planned = session.current().plan.settings.get(session.CLIPPING)
        limit = replace(
            resolved.settings[session.CLIPPING], forced=bool(planned and planned.forced)
        )
        step_of(engine).start_training(choice.members, choice.fallback_reason, limit)
        scripts_optimizer.take_calls(step_of(engine))
    job.current().watcher.engine_built(step_of(engine))
    return result


def _has_its_own_groups(given: dict[str, Any]) -> bool:
    """Whether the script says which ranks share a batch."""
    from deepspeed.pipe import PipelineModule

    is_a_pipeline = isinstance(given["model"], PipelineModule)
    return is_a_pipeline or bool(given.get("mpu") or given.get("mesh_param"))


def _take_own_config(given: dict[str, Any]) -> Any:
    """Remove the script's config from the arguments, wherever it stands, and return it."""
    configs = [given.pop("config", None), given.pop("config_params", None)]
    for name in ("deepspeed_config", "deepscale_config"):
        if getattr(given.get("args"), name, None) is not None:
            configs.append(getattr(given["args"], name))
            # DeepSpeed takes no config beside this one, and the script may still read its args.
            given["args"] = copy.copy(given["args"])
            setattr(given["args"], name, None)
    configs = [config for config in configs if config is not None]
    if any(config != configs[0] for config in configs):
        raise Refusal("deepspeed.initialize is given two different configs. Pass only one.")
    return configs[0] if configs else None


def _resolve(config: Any, optimizer: Any, *, is_frozen: bool) -> Resolved:
    current = session.current()
    own = current.read_config(config, "the config of deepspeed.initialize")
    # TRL derives a frozen reference model's config from ours, and changes its stage.
    is_derived = is_issued(config) and optimizer is None and "optimizer" not in config
    if is_derived or is_frozen or current.has_an_engine_that_trains:
        own = current.for_a_further_model(own)
    return current.resolve(own)


def _complete(resolved: Resolved, call: inspect.BoundArguments) -> dict[str, Any]:
    """The resolved config, with what follows from the model and with no `auto` left."""
    config, given, tuning = resolved.deepspeed, call.arguments, session.tuning()
    model, optimizer = given["model"], given.get("optimizer")
    if not _has_its_own_groups(given):
        session.require_data_parallel(resolved)
    elif resolved.accumulation_is_implied:
        del config["gradient_accumulation_steps"]  # DeepSpeed derives it from those groups
    if optimizer is None:
        _leave_out_training(config, model)
    sizes.fill(config, model, find_blocks(model, config).values(), tuning)
    if tuning.optimizer:
        for each in (
            [m.optimizer for m in optimizer.members]
            if isinstance(optimizer, Composite)
            else [optimizer]
        ):
            fuse(each, config)
    if "optimizer.params.lr" in autos.fill(config) and optimizer is None:
        raise Refusal(
            "deepspeed.optimizer.params.lr is auto, and nothing in this script sets it. Write the "
            "rate in the config, or pass --set deepspeed.optimizer.params.lr=RATE."
        )
    if config.get("scheduler", {}).get("type") == "WarmupDecayLR":
        # None is the optimizer's rate. This one alone would put 0.001 in its place.
        config["scheduler"].setdefault("params", {}).setdefault("warmup_max_lr", None)
    return config


def fill_auto_sizes(config: dict[str, Any], model: Module) -> None:
    """Fill only the `auto` sizes, ahead of a library that would fill them its own way, or fail."""
    section = config["zero_optimization"]
    if waiting := [name for name, value in section.items() if value == AUTO]:
        filled = {**config, "zero_optimization": dict(section)}
        sizes.fill(filled, model, find_blocks(model, config).values(), session.tuning())
        section |= {name: filled["zero_optimization"][name] for name in waiting}


def _leave_out_training(config: dict[str, Any], model: Module) -> None:
    """A frozen model gets the job's config too, and DeepSpeed would refuse its training keys."""
    if "optimizer" in config and any(parameter.requires_grad for parameter in model.parameters()):
        return
    config.pop("optimizer", None)
    config.pop("scheduler", None)
    config["zero_optimization"].pop("offload_optimizer", None)
    if (stage := config["zero_optimization"]["stage"]) in (1, 2):
        ranks.tell(f"A model without an optimizer is not sharded at ZeRO stage {stage}.")
        config["zero_optimization"] = {"stage": 0}


def _works_by_block(resolved: Resolved) -> bool:
    """False where the user asks for the whole model to be compiled, as upstream does it."""
    whole = not resolved.dynamo["use_regional_compilation"]
    special = any(resolved.deepspeed["compile"].get(k) for k in ("deepcompile", "autoep_non_moe"))
    return not (resolved.block["enabled"] and (whole or special))


def _blocks_of(model: Module, config: dict[str, Any]) -> dict[str, Module]:
    blocks = find_blocks(model, config)
    if too_large := set(repeated(model)) - set(blocks.values()):
        block = max(too_large, key=zero.size)
        ranks.tell(
            f"A {type(block).__name__} has {zero.size(block):,} weights, more than "
            "stage3_max_live_parameters, so only its parts that fit are gathered and compiled "
            "as blocks. Raise that key if memory allows."
        )
    return blocks


def _compare_with_other_ranks(config: dict[str, Any], resolved: Resolved) -> None:
    import deepspeed

    deepspeed.init_distributed()
    dist = torch.distributed
    # Scripts make the run names in the monitors' sections from the clock.
    monitors = ("tensorboard", "csv_monitor", "wandb", "comet")
    shared = {name: value for name, value in config.items() if name not in monitors}
    facts = {"deepspeed": shared, "dynamo": resolved.dynamo}
    prefix = f"mylaunch/engine/{next(_engine_numbers)}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    # Supervision can tell a rank that is at work from one that will never come.
    current = session.current()
    own = max(current.plan.config.launch.timeout, ranks.asked_timeout)
    timeout = ranks.NEVER.total_seconds() if current.supervised else own
    rank, count = dist.get_rank(), dist.get_world_size()
    agree(store, rank, count, socket.gethostname(), facts, timeout, noun="rank")


def _retire_engines_in_the_way(model: Module, optimizer: Any) -> None:
    """An earlier engine's hooks would gather the new one's weights, or take its gradients."""
    are_reduced = any(weight._post_accumulate_grad_hooks for weight in zero.weights_of(optimizer))
    for engine in zero.engines():
        if engine.module is model and (are_reduced or engine.zero_optimization_stage() == 3):
            retire(engine)


def retire(engine: Any) -> None:
    """Take an engine's hooks off its model, so that another engine can take the model."""
    if engine.zero_optimization_partition_weights():
        engine.empty_partition_cache()
    engine.destroy()
    pickling.take_our_state_off(engine.module)
