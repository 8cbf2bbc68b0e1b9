"""The engine's and the Trainer's own ways of saving.

Alone, with gather-on-save off, a request to save the model leaves none. With it on, the gather is a
collective, and hangs when the script calls it on one rank:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

import contextlib
import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..runtime import ranks
from ..runtime.callers import Scope
from ..runtime.seams import changed, wraps
from ..runtime.zero import ENGINE, splits_the_model
from ..tensors import collective_gather, shard_server
from ..tensors.collective_gather import PATIENCE_SECONDS
from ..tensors.rank_rendezvous import all_come
from .atomic import TRAINER_STATE
from .whole import is_streamable, save_rescue_copy, with_whole_weights

KEY = "stage3_gather_16bit_weights_on_model_save"
# Beside the adapter's config, for `mylaunch export --merge`.
BASE_CONFIG = "base_model.json"
trainer_saves, _trainer_checkpoint, _trainer_streams = Scope(), Scope(), Scope()
# Inside it DeepSpeed writes placeholders on purpose, beside the shards.
engine_checkpoint = Scope()


@wraps("transformers.trainer", "Trainer._save_checkpoint")
def checkpoint(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer's periodic checkpoints hold the shards, so they can honour the setting."""
    trial = kwargs.get("trial", args[1] if args[1:] else None)
    folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
    if trainer.args.should_save:  # an earlier run's would mark a mix of both as whole
        (folder / TRAINER_STATE).unlink(missing_ok=True)
    trainer.accelerator.wait_for_everyone()
    with (
        contextlib.nullcontext() if trainer.args.save_only_model else _trainer_checkpoint.entered()
    ):
        return original(trainer, *args, **kwargs)


@wraps("transformers.trainer", "Trainer.save_model", "output_dir")
def save_model(original: Any, trainer: Any, output_dir: Any = None, *a: Any, **k: Any) -> Any:
    from transformers import PreTrainedModel, Trainer

    model, engine = trainer.model, trainer.deepspeed
    if engine is None or engine.module is not getattr(model, "_orig_mod", model):
        # The Trainer would save the engine's weights, though the script has set another model.
        with changed(trainer, "is_deepspeed_enabled", False):
            return original(trainer, output_dir, *a, **k)
    # An adapter is small, and a `_save` of the script's may need the state dict.
    is_plain = type(trainer)._save is Trainer._save and isinstance(model, PreTrainedModel)
    is_sharded = engine.zero_optimization_partition_weights()
    if not (is_plain and is_sharded) or splits_the_model(engine, experts=False):
        with trainer_saves.entered():
            return original(trainer, output_dir, *a, **k)
    if not engine.zero_gather_16bit_weights_on_model_save():
        # The Trainer itself would warn, and then write the shards twice.
        return trainer._save(output_dir, state_dict={}) if trainer.args.should_save else None
    if not is_streamable(model.state_dict(keep_vars=True)):
        return original(trainer, output_dir, *a, **k)
    # Given no state dict, `_save` leaves the weights to `save_pretrained`.
    try:
        with _trainer_streams.entered():
            return original(trainer, output_dir, *a, **k)
    finally:
        collective_gather.end_save()


@wraps(ENGINE, "DeepSpeedEngine.zero_gather_16bit_weights_on_model_save")
def gather_when_asked_to_save(original: Any, engine: Any) -> bool:
    if original(engine) or _trainer_checkpoint.active:
        return original(engine)
    if any(name.endswith("on_model_save") for name in engine.config["zero_optimization"]):
        ranks.tell(f"{KEY} is false, but the script asks for the whole model, so it is gathered.")
    return True


def gather(engine: Any, on_all_ranks: Callable[[], Any], exclude_frozen: bool) -> Any:
    if _trainer_streams.active:
        collective_gather.begin_save(writes=ranks.rank() == 0)
        return None
    weights = engine.module.state_dict(keep_vars=True)
    if exclude_frozen:
        weights = {k: v for k, v in weights.items() if v.requires_grad or not hasattr(v, "ds_id")}
    if all_come("gather", PATIENCE_SECONDS if is_streamable(weights) else math.inf):
        return on_all_ranks()
    return with_whole_weights(weights, "get_state_dict", alone=True) if ranks.rank() == 0 else None


def require_all_ranks(engine: Any) -> None:
    if shard_server.serving() and not all_come("checkpoint"):
        raise save_rescue_copy(
            engine.module.state_dict(keep_vars=True),
            "save_checkpoint (or save_state)",
            "was not called on all ranks. Each rank writes its own shard: call it on all of them.",
        )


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
            if hasattr(config, "architectures") and hasattr(engine.module, "get_base_model"):
                config = copy.deepcopy(config)
                config.architectures = [type(engine.module.get_base_model()).__name__]
        if hasattr(config, "to_json_file"):
            config.to_json_file(folder / (BASE_CONFIG if adapter else "config.json"))
    return result
