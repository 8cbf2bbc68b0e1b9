"""DeepSpeed 0.20 offers no callback for a step, and the run's record needs one."""

from typing import Any

from ..recording import recorder, trial
from ..weights import exchange
from .seam import wraps

ENGINE = "deepspeed.runtime.engine"


@wraps(ENGINE, "DeepSpeedEngine.forward")
def forward(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    trial.forward_started()
    recorder.forward_started()
    output = original(engine, *args, **kwargs)
    trial.saw_output(output)
    recorder.forward_ended()
    return output


@wraps(ENGINE, "DeepSpeedEngine.backward", "loss")
def backward(original: Any, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    trial.saw_loss(loss)
    return original(engine, loss, *args, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    exchange.weights_changed()
    recorder.step_ended()
    trial.step_ended(engine)
