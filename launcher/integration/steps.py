"""Tell the features of each forward, backward and optimizer step. DeepSpeed has no callbacks.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

from typing import Any

import torch

from ..compile import cache
from ..runs import clock, phases, recorder, trial
from ..runtime.seams import wraps
from ..runtime.zero import ENGINE
from ..weights import exchange, shards


@wraps(ENGINE, "DeepSpeedEngine.forward")
def forward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    trial.forward_started()
    recorder.forward_started()
    phases.saw_batch(args, kwargs)
    before = clock.switch(clock.COMPUTE)
    output = original(engine, *args, **kwargs)
    if not torch.is_grad_enabled():  # otherwise the loss and the backward follow
        clock.switch(before)
    trial.saw_output(output)
    recorder.forward_ended()
    if engine.basic_optimizer is None:
        cache.keep()
    return output


@wraps(ENGINE, "DeepSpeedEngine.backward", "loss")
def backward(original: Any, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    trial.saw_loss(loss)
    clock.switch(clock.COMPUTE)
    return original(engine, loss, *args, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    with clock.phase(clock.OPTIMIZER):
        original(engine, *args, **kwargs)
    phases.step_ended()
    shards.stepped()
    exchange.weights_changed()
    recorder.step_ended()
    cache.keep()  # not only at the end, since the job may be killed
    trial.step_ended(engine)
