"""With gather-on-save off, a request to save the model leaves none (DeepSpeed 0.20, Trainer 5.27).

With it on, the gather is a collective, and hangs when the script calls it on one rank alone.
"""

import contextvars
from typing import Any

from .. import ranks
from ..weights import attendance, exchange
from ..weights.whole import lose_nothing, with_whole_weights
from .seam import bind, wraps

ENGINE = "deepspeed.runtime.engine"
KEY = "stage3_gather_16bit_weights_on_model_save"
# How long the ranks of a gather wait for one another, before each fetches for itself.
PATIENCE_SECONDS = 5
_in_checkpoint = contextvars.ContextVar("in_checkpoint", default=False)


@wraps("transformers.trainer", "Trainer._save_checkpoint")
def checkpoint(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer's periodic checkpoints hold the shards, so they can honour the setting."""
    token = _in_checkpoint.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _in_checkpoint.reset(token)


@wraps(ENGINE, "DeepSpeedEngine.zero_gather_16bit_weights_on_model_save")
def gather_when_asked_to_save(original: Any, engine: Any) -> bool:
    typed = any(name.endswith("on_model_save") for name in engine.config["zero_optimization"])
    turned_off = typed and not original(engine)
    if turned_off and _in_checkpoint.get():
        return False
    if turned_off:
        ranks.tell(f"{KEY} is false, but the script asks for the whole model, so it is gathered.")
    return True


@wraps(ENGINE, "DeepSpeedEngine._zero3_consolidated_16bit_state_dict", "exclude_frozen_parameters")
def gather(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if attendance.all_come("gather", PATIENCE_SECONDS):
        return original(engine, *args, **kwargs)
    if ranks.rank() != 0:
        return None
    weights = engine.module.state_dict(keep_vars=True)
    if bind(original, engine, *args, **kwargs).arguments.get("exclude_frozen_parameters"):
        weights = {k: v for k, v in weights.items() if v.requires_grad or not hasattr(v, "ds_id")}
    return with_whole_weights(weights, "get_state_dict")


@wraps(ENGINE, "DeepSpeedEngine.save_checkpoint")
def save_checkpoint(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if exchange.serving() and not attendance.all_come("checkpoint", patience=None):
        raise lose_nothing(
            engine.module.state_dict(keep_vars=True),
            "save_checkpoint (or save_state)",
            "was not called on all ranks. Each rank writes its own shard: call it on all of them.",
        )
    return original(engine, *args, **kwargs)
