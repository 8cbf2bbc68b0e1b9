"""Tell the features of each forward, backward and optimizer step. DeepSpeed has no callbacks.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

from typing import Any

from ..compile import cache
from ..runs import recorder, trial
from ..runtime.seams import wraps
from ..runtime.zero import ENGINE
from ..weights import exchange, shards


@wraps(ENGINE, "DeepSpeedEngine.forward")
def forward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    trial.forward_started()
    recorder.forward_started()
    output = original(engine, *args, **kwargs)
    trial.saw_output(output)
    recorder.forward_ended()
    if engine.basic_optimizer is None:
        cache.keep()
    return output


@wraps(ENGINE, "DeepSpeedEngine.backward", "loss")
def backward(original: Any, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    trial.saw_loss(loss)
    return original(engine, loss, *args, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    shards.stepped()
    exchange.weights_changed()
    recorder.step_ended()
    cache.keep()  # not only at the end, since the job may be killed
    trial.step_ended(engine)
