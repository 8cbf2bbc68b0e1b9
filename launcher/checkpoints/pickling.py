"""Take our hooks and state off a model: for a copy, for a pickle, and when its engine retires.

A pickle must also load without mylaunch, and torch pickles a module's hooks by name:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py
"""

import copy
import inspect
from typing import Any

import torch

from ..runtime.seams import replaces, wraps
from ..runtime.zero import ENGINE, Module, forget_notes

OUR_PACKAGE = __name__.partition(".")[0] + "."
OUR_ATTRIBUTES = "_mylaunch"
HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# DeepSpeed leaves these two on a module, though they are bound to the engine that made them.
OF_AN_ENGINE = ("pre_bwd_fn", "post_bwd_fn")
# A copy has whole weights. It loses these too, and what begins with "ds_".
OF_ZERO_3 = ("_external_params", "_original_parameters", "applied_pre_backward_ref_cnt")
OF_ZERO_1 = ("_hp_mapping", "_dp_group", "_zero_optimizer")


@wraps("torch.nn.modules.module", "Module.__getstate__")
def without_our_state(original: Any, module: Any) -> dict[str, Any]:
    state = _stripped(original(module))
    if "ds_id" in state or type(state["_parameters"]).__name__ == "ZeROOrderedDict":
        state = {n: v for n, v in state.items() if not (n.startswith("ds_") or n in OF_ZERO_3)}
        state["_parameters"] = dict(state["_parameters"].items())
    return _without_hooks(state, _is_an_engines)


@wraps("torch.nn.parameter", "Parameter.__reduce_ex__")
def without_deepspeeds_links(original: Any, weight: Any, protocol: int) -> Any:
    """Below stage 3 a weight has attributes that lead to its engine's process group."""
    rebuild, parts = original(weight, protocol)
    if "_hp_mapping" not in vars(weight):
        return rebuild, parts
    own = {n: v for n, v in parts[3].items() if not (n in OF_ZERO_1 or inspect.ismethod(v))}
    return rebuild, (*parts[:3], own)


class CopyOfAnEngine(torch.nn.Module):
    """A plain model, with the names that it has in an engine."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in vars(self).get("_modules", [name]):
            return super().__getattr__(name)
        return getattr(self.module, name)


@replaces(ENGINE, "DeepSpeedEngine")
def with_a_deep_copy(engine_class: Any) -> Any:
    """An engine's process groups cannot be copied."""

    def __deepcopy__(engine: Any, memo: Any) -> Module:
        return CopyOfAnEngine(copy.deepcopy(engine.module, memo))

    engine_class.__deepcopy__ = __deepcopy__
    return engine_class


def take_our_state_off(model: Module) -> None:
    for module in model.modules():
        own, kept = vars(module), _stripped(vars(module))
        for name in own.keys() - kept.keys():
            del own[name]
        for name in HOOKS:  # in place, since the handles of other hooks refer to these dicts
            for number in own[name].keys() - kept[name].keys():
                del own[name][number]
    for weight in model.parameters():
        forget_notes(weight)


def _stripped(attributes: dict[str, Any]) -> dict[str, Any]:
    state = {
        name: value
        for name, value in attributes.items()
        if not (name.startswith(OUR_ATTRIBUTES) or name in OF_AN_ENGINE)
    }
    return _without_hooks(state, _is_ours)


def _without_hooks(state: dict[str, Any], is_unwanted: Any) -> dict[str, Any]:
    for name in HOOKS:
        if ours := [number for number, hook in state.get(name, {}).items() if is_unwanted(hook)]:
            state[name] = type(state[name])(
                item for item in state[name].items() if item[0] not in ours
            )
    return state


def _is_an_engines(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(("deepspeed.runtime", "deepspeed.utils"))


def _is_ours(hook: Any) -> bool:
    # A closure stands in for a hook of transformers. Copies need it, and neither can be pickled.
    is_closure = getattr(inspect.unwrap(hook), "__closure__", None) is not None
    return str(getattr(hook, "__module__", "")).startswith(OUR_PACKAGE) and not is_closure
