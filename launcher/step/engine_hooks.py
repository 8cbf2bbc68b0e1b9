"""Hand the calls that make up a step, and `generate`, to the step's owner.

DeepSpeed has no callbacks, so each of these methods is wrapped here, and only here:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ..runtime.seams import bind, wraps
from ..runtime.zero import ENGINE, OPTIMIZER, STAGE3, STAGE_1_AND_2, engine_of, engines
from ..sharding import postponed, streams
from ..sharding.block import block_of
from ..tensors import guard
from .step import make_room_for_a_model, memory, step_of

# The trainers that give the model each batch as it is.
PASS_BATCHES_ON = "transformers.trainer", "trl.trainer.sft_trainer"


@wraps(ENGINE, "DeepSpeedEngine.__init__")
def build(original: Any, /, *args: Any, **kwargs: Any) -> None:
    with guard.plain_parameters():
        make_room_for_a_model()
        original(*args, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine.forward")
@torch._disable_dynamo  # a compiled training step of the script's stops at the engine
def forward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    return step_of(engine).forward(partial(original, engine, *args, **kwargs), args, kwargs)


@wraps(ENGINE, "DeepSpeedEngine.backward", "loss")
def backward(original: Any, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    def by_engine(scaled: Any) -> Any:
        return original(engine, scaled, *args, **kwargs)

    return step_of(engine).backward(by_engine, loss, is_a_mean=kwargs.get("scale_wrt_gas", True))


@wraps(ENGINE, "DeepSpeedEngine.zero_grad")
def zero_grad(original: Any, engine: Any, set_to_none: bool = True) -> None:
    """DeepSpeed's lacks the argument of a module's."""
    return original(engine) if set_to_none else engine.module.zero_grad(set_to_none=False)


@wraps(ENGINE, "DeepSpeedEngine.no_sync")
def no_sync(original: Any, engine: Any) -> Any:
    """From stage 2 on DeepSpeed refuses it. The sum is the same if each backward is reduced."""
    return nullcontext() if engine.zero_optimization_partition_gradients() else original(engine)


@wraps(ENGINE, "DeepSpeedEngine._backward_prologue")
def before_backward(original: Any, engine: Any) -> None:
    postponed.now(step_of(engine).backward_reaches_an_output, partial(original, engine))


@wraps(ENGINE, "DeepSpeedEngine._backward_epilogue")
def after_backward(original: Any, engine: Any) -> None:
    """DeepSpeed calls this also where the script has called `loss.backward()` itself."""
    step_of(engine).end_backward(partial(original, engine))


@wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def update(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    step_of(engine).update(partial(original, engine, *args, **kwargs))


@wraps(STAGE3, f"{OPTIMIZER}.step")
@wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.step")
def step_of_zero(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    def by_zero() -> None:
        is_at_stage_3 = hasattr(optimizer, "parameter_offload")
        if is_at_stage_3:
            memory().before_a_step()
            streams.follow_the_current(optimizer)
        original(optimizer, *args, **kwargs)
        if is_at_stage_3:
            streams.follow_the_current(optimizer)

    step = next((step_of(engine) for engine in engines() if engine.optimizer is optimizer), None)
    return step.step_past_the_engine(by_zero) if step and step.has_a_step_due else by_zero()


@wraps(ENGINE, "DeepSpeedEngine.empty_partition_cache")
def release_all(original: Any, engine: Any) -> Any:
    memory().give_back()
    return original(engine)


@wraps("transformers.generation.utils", "GenerationMixin.generate", "synced_gpus")
def generate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks that gather for each token must go on until the last has finished, and others not."""
    block, engine = block_of(model), engine_of(model)
    if not (block and engine and (inference := step_of(engine).inference)):
        return original(model, *args, **kwargs)
    call = bind(original, model, *args, **kwargs)
    with inference.generating(block) as together:
        call.arguments["synced_gpus"] = together
        return original(*call.args, **call.kwargs)


@wraps("accelerate.data_loader", "DataLoaderStateMixin.end")
def end_of_a_loop(original: Any, loader: Any) -> None:
    memory().loader_ended(loader)
    original(loader)


@wraps("transformers.trainer", "Trainer.get_batch_samples", optional=True)
def fetch_a_step(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """With a step's batches known, the ranks vote once on what to keep for all of them."""
    fetched = original(trainer, *args, **kwargs)
    methods = trainer.training_step, trainer.compute_loss, trainer._prepare_inputs
    passes_them_on = all(method.__module__ in PASS_BATCHES_ON for method in methods)
    engine = engine_of(trainer.model)
    if passes_them_on and engine and (budget := step_of(engine).budget):
        budget.announce(fetched[0])
    return fetched
