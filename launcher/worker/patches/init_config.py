"""`zero.Init` knows only the config that it is handed, and a bare one picks fp16 (DeepSpeed 0.20).

It also checks batch sizes before communication is up, against a world of one.
"""

import copy
from typing import Any

from .. import autos, session
from ..recording import recorder
from .seam import bind, wraps


@wraps("deepspeed.runtime.zero.partition_parameters", "Init.__init__", "config_dict_or_path")
def with_resolved_config(original: Any, init: Any, *args: Any, **kwargs: Any) -> None:
    import deepspeed

    call = bind(original, init, *args, **kwargs)
    given = call.arguments
    if not given.get("enabled", True):
        return original(init, *args, **kwargs)
    current = session.current()
    own = given.pop("config", None) or given.get("config_dict_or_path") or _active_config()
    if current.issued(own):
        # accelerate puts stand-ins for the batch sizes into the copy that it hands over.
        own = {name: value for name, value in own.items() if name not in autos.BATCH_KEYS}
    resolved = current.resolve(current.read_config(own, "the config of zero.Init"))
    current.fix(resolved, "zero.Init")
    current.publish()

    config = copy.deepcopy(resolved.deepspeed)
    config.pop("scheduler", None)  # it may wait for a number of steps, and Init has no use for it
    autos.fill(config)
    if "train_micro_batch_size_per_gpu" in config:
        # Init does not know which ranks share a batch, and would check the total against all.
        config.pop("train_batch_size", None)
    deepspeed.init_distributed()
    given["config_dict_or_path"] = init.resolved_config = config
    original(*call.args, **call.kwargs)
    recorder.init_built(config["compile"])
    return None


def _active_config() -> Any:
    """The config of the script's Accelerator or TrainingArguments, if it has built one."""
    from transformers.integrations import deepspeed_config

    return deepspeed_config()
