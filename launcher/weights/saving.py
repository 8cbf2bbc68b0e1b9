"""The engine's and the Trainer's own ways of saving.

Alone, with gather-on-save off, a request to save the model leaves none. With it on, the gather is a
collective, and hangs when the script calls it on one rank:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

from pathlib import Path
from typing import Any

from ..runtime import ranks
from ..runtime.callers import Scope
from ..runtime.seams import bind, wraps
from ..runtime.zero import ENGINE
from . import exchange
from .whole import lose_nothing, with_whole_weights

KEY = "stage3_gather_16bit_weights_on_model_save"
# How long the ranks of a gather wait for one another, before each fetches for itself.
PATIENCE_SECONDS = 5
_trainer_checkpoint = Scope()
# Inside it DeepSpeed writes placeholders on purpose, beside the shards.
engine_checkpoint = Scope()


@wraps("transformers.trainer", "Trainer._save_checkpoint")
def checkpoint(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer's periodic checkpoints hold the shards, so they can honour the setting."""
    with _trainer_checkpoint.entered():
        return original(*args, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine.zero_gather_16bit_weights_on_model_save")
def gather_when_asked_to_save(original: Any, engine: Any) -> bool:
    typed = any(name.endswith("on_model_save") for name in engine.config["zero_optimization"])
    turned_off = typed and not original(engine)
    if turned_off and _trainer_checkpoint.active:
        return False
    if turned_off:
        ranks.tell(f"{KEY} is false, but the script asks for the whole model, so it is gathered.")
    return True


@wraps(ENGINE, "DeepSpeedEngine._zero3_consolidated_16bit_state_dict", "exclude_frozen_parameters")
def gather(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if exchange.called_on_all_ranks("gather", PATIENCE_SECONDS):
        return original(engine, *args, **kwargs)
    if ranks.rank() != 0:
        return None
    weights = engine.module.state_dict(keep_vars=True)
    if bind(original, engine, *args, **kwargs).arguments.get("exclude_frozen_parameters"):
        weights = {k: v for k, v in weights.items() if v.requires_grad or not hasattr(v, "ds_id")}
    return with_whole_weights(weights, "get_state_dict")


@wraps(ENGINE, "DeepSpeedEngine.save_checkpoint")
def save_checkpoint(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if exchange.serving() and not exchange.called_on_all_ranks("checkpoint", patience=None):
        raise lose_nothing(
            engine.module.state_dict(keep_vars=True),
            "save_checkpoint (or save_state)",
            "was not called on all ranks. Each rank writes its own shard: call it on all of them.",
        )
    with engine_checkpoint.entered():
        return original(engine, *args, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine._save_checkpoint", "save_dir", "tag")
def with_config(original: Any, engine: Any, save_dir: Any, tag: Any, *a: Any, **k: Any) -> Any:
    """A checkpoint does not say what model it holds, so an export of it could not be loaded."""
    result = original(engine, save_dir, tag, *a, **k)
    if engine.global_rank == 0:
        adapter = getattr(engine.module, "peft_config", {}).get("default")
        config: Any = getattr(engine.module, "config", None)
        folder = Path(save_dir, str(tag))
        if adapter:
            adapter.save_pretrained(folder)
        elif hasattr(config, "to_json_file"):
            config.to_json_file(folder / "config.json")
    return result
