"""An Accelerator's arguments are inputs, and it gets the live plugin and the resolved config.

Alone it knows neither. It also lets a config's accumulation replace the script's with only a
warning, and serves only the first model's backward:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/state.py
"""

import copy
import os
import traceback
from typing import Any

import torch

from ..config.batches import ACCUMULATION
from ..config.settings import AUTO, Setting, Settings, explicit
from ..errors import Refusal
from ..libraries.device import name_the_device
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import bind, wraps
from ..runtime.zero import engines
from ..sharding.layout import PARALLELISM
from ..step.prepared_optimizers import PreparedOptimizers
from ..step.step import step_of
from ..tensors.replicas import take_the_first_ranks_buffers
from . import dummies, script_compile, session
from .engine import fill_auto_sizes
from .resolve import PRECISION

MODULE = "accelerate.accelerator"
MICRO_BATCH, CLIPPING = "train_micro_batch_size_per_gpu", "gradient_clipping"
# On an Accelerator: the accumulation that it was built with, or None if it is a Trainer's.
BUILT_WITH = "_mylaunch_accumulation"


@wraps(MODULE, "Accelerator.__init__", "deepspeed_plugin", "dynamo_plugin", "dynamo_backend")
def with_resolved_plugins(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    from accelerate.state import AcceleratorState
    from accelerate.utils import DeepSpeedPlugin, GradientAccumulationPlugin, TorchDynamoPlugin

    call = bind(original, accelerator, *args, **kwargs)
    given, current = call.arguments, session.current()
    current.has_asked |= bool(given.get("deepspeed_plugin") or given.get("deepspeed_plugins"))
    if not session.uses_deepspeed():
        with session.library_repeats.entered():
            original(accelerator, *args, **kwargs)
        return
    for name in ("fsdp_plugin", "megatron_lm_plugin"):
        if given.get(name) is not None:
            raise Refusal(
                f"{in_script(f'Accelerator({name}=)')}: mylaunch runs DeepSpeed jobs only. "
                "Drop that plugin, or use accelerate launch."
            )
    current.read_parallelism(given.get("parallelism_config"), "Accelerator")
    by_trainer = session.library_repeats.active  # its arguments have been read
    if given.get("dynamo_plugin") is None and given.get("dynamo_backend") is not None:
        given["dynamo_plugin"] = TorchDynamoPlugin(backend=given.pop("dynamo_backend"))
    if given.get("mixed_precision") is not None and not by_trainer:
        precision = str(given["mixed_precision"]).lower()
        current.request({PRECISION: Setting(precision, in_script("Accelerator(mixed_precision=)"))})
    precision = explicit(current.resolve().settings, PRECISION)
    if precision and not AcceleratorState._shared_state:
        given["mixed_precision"] = precision

    plugins = given.get("deepspeed_plugin") or given.get("deepspeed_plugins")
    if plugins is None:
        plugins = AcceleratorState._shared_state.get("deepspeed_plugins")
    if plugins is None:
        plugins = given["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config={})
    accumulation = {} if by_trainer else _typed_accumulation(given)
    configs = [
        _refresh(plugin.deepspeed_config, accumulation)
        for plugin in (plugins.values() if isinstance(plugins, dict) else [plugins])
    ]
    steps = configs[0].get(ACCUMULATION[1], AUTO)
    if steps != AUTO and not by_trainer:
        given.pop("gradient_accumulation_steps", None)
        given["gradient_accumulation_plugin"] = (
            given.get("gradient_accumulation_plugin") or GradientAccumulationPlugin()
        )
        given["gradient_accumulation_plugin"].num_steps = steps
    # Given no plugin, accelerate builds a blank one. The live one would make it turn on TF32, and
    # a compiled run on a GPU would then differ from an eager one.
    with session.library_repeats.entered():
        original(*call.args, **call.kwargs)
    current.make_live(accelerator.state.dynamo_plugin)
    vars(accelerator)[BUILT_WITH] = None if by_trainer else accelerator.gradient_accumulation_steps


def _typed_accumulation(given: dict[str, Any]) -> Settings:
    plugin = given.get("gradient_accumulation_plugin")
    steps = plugin.num_steps if plugin else given.get("gradient_accumulation_steps")
    source = in_script("Accelerator(gradient_accumulation_steps=)")
    typed: Settings = {} if steps is None else {ACCUMULATION: Setting(steps, source)}
    variable = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
    if os.environ.get(variable, "").isdigit():
        setting = Setting(int(os.environ[variable]), f"environment {variable}")
        typed = session.merged(typed, {ACCUMULATION: setting})
    return typed


def _refresh(config: dict[str, Any], typed: Settings) -> dict[str, Any]:
    """Bring a plugin's config up to date, in place: the script may have asked for more since."""
    current = session.current()
    # First, so that a conflict with the file names the file's line, and --set holds.
    known = current.resolve(typed).settings
    typed = {key: known.get(key, setting) for key, setting in typed.items()}
    own = current.read_config(config, "the DeepSpeedPlugin")
    resolved = current.resolve(session.merged(own, typed))
    session.require_data_parallel(resolved)
    config.update(resolved.deepspeed)
    return config


@wraps(MODULE, "Accelerator._prepare_deepspeed")
def prepare(original: Any, accelerator: Any, *objects: Any) -> Any:
    config = accelerator.deepspeed_plugin.deepspeed_config
    objects = tuple(
        script_compile.take_over(o) if isinstance(o, torch.nn.Module) else o for o in objects
    )
    before, accumulation = copy.deepcopy(config), accelerator.gradient_accumulation_steps
    several = PreparedOptimizers(objects)
    # accelerate would fill in 1.0, also where nobody has asked for clipping.
    if limit_is_open := config.get(CLIPPING, AUTO) == AUTO:
        config[CLIPPING] = 1.0 if session.current().has_auto_clipping else 0
    unknown_batch = _settle_micro_batch(accelerator, config, objects)
    for item in objects:
        if isinstance(item, torch.nn.Module):
            fill_auto_sizes(config, item)
    if typed := dummies.typed_in(objects, config, accelerator):
        _refresh(config, typed)
    dummies.follow(objects, config)
    # `accelerator.backward` serves the first engine, which may be a frozen model's.
    wrapped = accelerator.deepspeed_engine_wrapped
    if any(isinstance(item, torch.nn.Module) for item in objects):
        accelerator.deepspeed_engine_wrapped = None
    try:
        with session.library_repeats.entered():
            prepared = several.hand_out(accelerator, original(accelerator, *several.as_one()))
    except ValueError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == MODULE:  # accelerate's own checks of the config
            raise Refusal(f"{in_script('accelerator.prepare')}: {error}") from None
        raise
    finally:
        config.update(unknown_batch)  # a later `prepare` may bring the DataLoader
        if limit_is_open:
            config[CLIPPING] = AUTO
        newest = accelerator.deepspeed_engine_wrapped
        if wrapped and (_trains(wrapped) or not _trains(newest)):
            accelerator.deepspeed_engine_wrapped = wrapped
    if newest is not wrapped and _trains(newest):
        step = step_of(newest.engine)
        step.start_under_accelerate(
            accelerator.gradient_state.num_steps,
            is_served=not _trains(wrapped),
            limit_is_open=limit_is_open,
        )
        ddp = accelerator.ddp_handler
        if step.fallback_reason != PARALLELISM and (ddp is None or ddp.broadcast_buffers):
            take_the_first_ranks_buffers(newest.engine)
    if vars(accelerator).get(BUILT_WITH, accumulation) != accumulation:
        # accelerate has put the config's in its place. The script has changed it since, or it is a
        # Trainer, which divides each loss itself.
        accelerator.gradient_accumulation_steps = accumulation
    if newest is not wrapped and not _trains(newest):
        # What was filled in for a frozen model must not bind the model that will be trained.
        config.clear()
        config.update(before)
    return prepared


def _trains(wrapped: Any) -> bool:
    is_alive = wrapped is not None and wrapped.engine in engines()
    return is_alive and wrapped.engine.basic_optimizer is not None


def _settle_micro_batch(accelerator: Any, config: dict[str, Any], objects: Any) -> dict[str, Any]:
    """Hold the micro batch to the DataLoaders. Returns the `auto`s that got a mere stand-in."""
    loaders = [item for item in objects if isinstance(item, torch.utils.data.DataLoader)]
    found = [loader.batch_size for loader in loaders]
    if config.get(MICRO_BATCH, AUTO) == AUTO:
        config[MICRO_BATCH] = AUTO
        if found and None not in found:
            return {}
        earlier = [getattr(d.batch_sampler, "batch_size", None) for d in accelerator._dataloaders]
        waiting = {k: AUTO for k in (MICRO_BATCH, "train_batch_size") if config.get(k) == AUTO}
        config[MICRO_BATCH] = next((size for size in (*found, *earlier) if size), 1)
        return waiting
    key = ("deepspeed", MICRO_BATCH)
    setting = session.current().plan.settings.get(key)
    share = accelerator.num_processes if accelerator.split_batches else 1
    trains = any(isinstance(item, torch.nn.Module) for item in objects)
    known = trains and found and None not in found
    if known and setting and setting.explicit and setting.value * share not in found:
        raise Refusal(
            f"deepspeed.{MICRO_BATCH} is {setting}, but the DataLoader of "
            f"{in_script('accelerator.prepare')} has batch_size={found[0]}. mylaunch cannot "
            "change a DataLoader: make them equal, or set the key to auto."
        )
    return {}


@wraps("accelerate.state", "PartialState.__init__", "cpu")
@wraps("accelerate.state", "AcceleratorState.__init__", "cpu")
def keep_deepspeed(original: Any, *args: Any, **kwargs: Any) -> None:
    """With `cpu=True` accelerate would leave DeepSpeed out altogether."""
    name_the_device()
    if session.current().supervised:
        ranks.note_timeout(kwargs.get("timeout"))  # InitProcessGroupKwargs come this way
    if not session.uses_deepspeed():
        original(*args, **kwargs)
        return
    call = bind(original, *args, **kwargs)
    by_variable = os.environ.pop("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    if call.arguments.get("cpu") or by_variable:
        if ranks.device_type() != "cpu":
            raise Refusal(
                "The script asks for the CPU (cpu=True, use_cpu=True or ACCELERATE_USE_CPU), but "
                "DeepSpeed has chosen the GPU. Drop that, or hide the GPUs: CUDA_VISIBLE_DEVICES=."
            )
        call.arguments["cpu"] = False
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # TrainingArguments takes it away
    original(*call.args, **call.kwargs)
