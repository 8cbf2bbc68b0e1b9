"""A model that was built sharded and has no engine fails with "'weight' must be 2-D".

Once ZeRO-3 is configured, transformers 5.27 builds every model sharded, a reference model too.
"""

from collections.abc import Iterator
from typing import Any

from ...errors import Refusal
from ..origin import in_script
from .nested_init import PARTITION
from .seam import wraps


@wraps(PARTITION, "Init._post_init_method", "module")
def guard(original: Any, init: Any, module: Any) -> None:
    original(init, module)
    if any(_sharded(module)) and _require_weights not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_require_weights)


@wraps("deepspeed.runtime.engine", "DeepSpeedEngine._configure_distributed_model", "model")
def unguard(original: Any, engine: Any, model: Any) -> None:
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for number in [n for n, hook in hooks.items() if hook is _require_weights]:
            del hooks[number]
    original(engine, model)


def _sharded(module: Any) -> Iterator[bool]:
    for parameter in module.parameters(recurse=False):
        yield hasattr(parameter, "ds_id") and parameter.ds_status.name == "NOT_AVAILABLE"


def _require_weights(module: Any, args: Any) -> None:
    if any(_sharded(module)):
        raise Refusal(
            f"{in_script('A model is called')} that was built sharded by ZeRO-3 and never "
            f"prepared, so its {type(module).__name__} has no weights. Give it an engine of its "
            "own, deepspeed.initialize(model=model)[0], or build it before the Accelerator or "
            "TrainingArguments, which keeps it whole."
        )
