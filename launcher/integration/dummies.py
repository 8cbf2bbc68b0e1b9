"""What a script types into accelerate's DummyOptim and DummyScheduler is an input.

Alone, accelerate uses it only for an `auto`, and fills one with 0.001 where nothing is typed:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py
"""

import inspect
import math
from typing import Any

from ..config.settings import AUTO, Settings, flatten
from ..runtime.callers import in_script
from ..runtime.seams import bind, wraps

# On a DummyOptim: its arguments, without the defaults.
TYPED = "_mylaunch_typed_into_it"


@wraps("accelerate.utils.deepspeed", "DummyOptim.__init__", "lr", "weight_decay")
def remember_what_was_typed(original: Any, dummy: Any, *args: Any, **kwargs: Any) -> None:
    original(dummy, *args, **kwargs)
    given = bind(original, dummy, *args, **kwargs).arguments
    vars(dummy)[TYPED] = {n: given[n] for n in ("lr", "weight_decay") if n in given} | dummy.kwargs


def typed_in(objects: tuple[Any, ...], config: dict[str, Any], accelerator: Any) -> Settings:
    from accelerate.utils import DummyOptim, DummyScheduler

    settings: Settings = {}
    for item in objects:
        if isinstance(item, DummyOptim) and "optimizer" in config:
            section, own = "optimizer", dict(vars(item)[TYPED])
            own |= {"betas": list(own["betas"])} if "betas" in own else {}
        elif isinstance(item, DummyScheduler) and "scheduler" in config:
            section, own = "scheduler", _of_the_scheduler(item, config["scheduler"], accelerator)
        else:
            continue
        settings |= flatten(own, in_script(type(item).__name__), ("deepspeed", section, "params"))
    return settings


def follow(objects: tuple[Any, ...], config: dict[str, Any]) -> None:
    """accelerate fills the rate and the scheduler's peak from the DummyOptim's."""
    rate = config.get("optimizer", {}).get("params", {}).get("lr")
    for dummy in (item for item in objects if TYPED in getattr(item, "__dict__", ())):
        groups = dummy.params
        have_rates = isinstance(groups, list) and all(type(g) is dict and "lr" in g for g in groups)
        if rate is not None and not (rate == AUTO and have_rates):
            dummy.lr = rate


def _of_the_scheduler(dummy: Any, section: dict[str, Any], accelerator: Any) -> dict[str, Any]:
    """As accelerate would fill them in, for the keys that the config has."""
    if dummy.lr_scheduler_callable:
        return {}
    share = 1 if accelerator.split_batches else accelerator.num_processes
    typed = {
        "warmup_max_lr": _typed_rate(dummy.optimizer),
        "warmup_num_steps": dummy.warmup_num_steps,
        "total_num_steps": math.ceil((dummy.total_num_steps or 0) / share),
    }
    params = section.get("params", {})
    numbers = {name for name, value in params.items() if isinstance(value, int | float)}
    return {name: value for name, value in typed.items() if value and name in numbers}


def _typed_rate(optimizer: Any) -> Any:
    if TYPED in vars(optimizer):
        return vars(optimizer)[TYPED].get("lr")
    rate = getattr(optimizer, "defaults", {}).get("lr")
    declared = inspect.signature(type(optimizer)).parameters.get("lr")
    return None if declared and declared.default == rate else rate
