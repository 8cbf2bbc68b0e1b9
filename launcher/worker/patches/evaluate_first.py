"""`Trainer.evaluate()` before `train()` leaves an engine that cannot train (transformers 5.27).

It also strips the optimizer from the config, and is refused below stage 3.
"""

import copy
from typing import Any

from .. import engines
from .seam import wraps

MODULE = "transformers.trainer"
BEFORE = "_mylaunch_config_before_evaluation"


@wraps(MODULE, "deepspeed_init", "inference")
def keep_the_config(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("inference"):
        return original(trainer, *args, **kwargs)
    holder = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    vars(trainer).setdefault(BEFORE, copy.deepcopy(holder.config))
    holder.config.pop("scheduler", None)
    if holder.is_zero3():
        return original(trainer, *args, **kwargs)
    # Stages 1 and 2 shard only what training needs, so this engine has none.
    holder.config.pop("optimizer", None)
    holder.config["zero_optimization"] = {"stage": 0}
    return None, None


@wraps(MODULE, "Trainer.train")
def with_a_new_engine(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    config = vars(trainer).pop(BEFORE, None)
    if config is not None:
        accelerator = trainer.accelerator
        engines.retire(trainer.deepspeed)
        accelerator._models.remove(trainer.deepspeed)
        accelerator.deepspeed_engine_wrapped = trainer.deepspeed = None
        trainer.model_wrapped = trainer.model
        live = accelerator.state.deepspeed_plugin.hf_ds_config.config
        live.clear()
        live.update(config)
    return original(trainer, *args, **kwargs)
