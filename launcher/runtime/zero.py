"""DeepSpeed's engines, its sharded parameters and an open `zero.Init`, as all features see them."""

import contextlib
import math
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

Module: TypeAlias = torch.nn.Module

# The modules and classes of DeepSpeed that patches reach into.
ENGINE = "deepspeed.runtime.engine"
PARTITION = "deepspeed.runtime.zero.partition_parameters"
OFFLOAD = "deepspeed.runtime.zero.parameter_offload"
COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"
STAGE_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2"
STAGE3 = "deepspeed.runtime.zero.stage3"
OPTIMIZER = "DeepSpeedZeroOptimizer_Stage3"

# DeepSpeed sets it on a weight inside GatheredParameters.
GATHERED_BY_SCRIPT = "_ds_z3_gathered_param_context_depth"

DEFAULT_MAX_LIVE_PARAMETERS = 10**9
# This many elements take at most 16 MB, which will not run any job out of memory.
NEGLIGIBLE = 4_000_000
# Below this, special treatment of the head or the loss costs more time than it saves.
SMALLEST_VOCABULARY = 10_000


class NotPickled:
    """For what we note on a parameter. torch pickles that too, and it must load without us."""

    def __reduce__(self) -> Any:
        return OrderedDict, ()


def forget_notes(weight: Any) -> None:
    for name in [name for name, value in vars(weight).items() if isinstance(value, NotPickled)]:
        del vars(weight)[name]


def full_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def full_bytes(parameter: Any) -> int:
    return math.prod(full_shape(parameter)) * parameter.element_size()


def is_gathered(parameter: Any) -> bool:
    return parameter.ds_status is parameter.ds_status.AVAILABLE


def is_released(parameter: Any) -> bool:
    """Neither gathered nor being gathered."""
    return parameter.ds_status is parameter.ds_status.NOT_AVAILABLE


def has_fp32_copy(engine: Any) -> bool:
    """Whether DeepSpeed has wrapped the optimizer, which then steps on a copy of the weights."""
    return engine.basic_optimizer is not None and hasattr(engine.optimizer, "refresh_fp32_params")


def splits_only_sequences(mpu: Any) -> bool:
    """Under Ulysses every rank has the same model, and ZeRO shards it over all."""
    return getattr(mpu, "__name__", "") == "deepspeed.runtime.sequence_parallel.parallel_state_sp"


def splits_the_model(engine: Any, *, experts: bool = True) -> bool:
    """Whether ranks have different weights by design."""
    has_own_groups = engine.mpu is not None and not splits_only_sequences(engine.mpu)
    return has_own_groups or (experts and engine.has_moe_layers)


def weights_of(optimizer: Any) -> list[Any]:
    return [w for group in getattr(optimizer, "param_groups", ()) for w in group["params"]]


def set_gradient(parameter: Any, gradient: torch.Tensor) -> None:
    """torch takes only a gradient of the weight's present shape, and the weight may be released."""
    parameter.grad = torch.empty_like(parameter)
    parameter.grad.data = gradient


def callable_ancestors(model: Module, modules: Iterable[Module]) -> list[Module]:
    """The modules above any of `modules`, less lists and other mere containers."""
    wanted = set(modules)
    paths = [path.split(".") for path, module in model.named_modules() if path and module in wanted]
    above = {".".join(path[:length]) for path in paths for length in range(len(path))}
    ancestors = map(model.get_submodule, sorted(above))
    return [module for module in ancestors if type(module).forward is not Module.forward]


def is_checkpointing(model: Module) -> bool:
    """As transformers says. It has renamed the property, and warns of the old name."""
    found = getattr(model, "is_activation_checkpointing", None)
    return bool(getattr(model, "is_gradient_checkpointing", False) if found is None else found)


def size(module: Module) -> int:
    return sum(math.prod(full_shape(parameter)) for parameter in module.parameters())


def max_live_parameters(config: dict[str, Any]) -> int:
    zero = config["zero_optimization"]
    limit = zero.get("stage3_max_live_parameters", zero.get("max_live_parameters"))
    return int(limit) if isinstance(limit, int | float) else DEFAULT_MAX_LIVE_PARAMETERS


# A dictionary, because a WeakSet has no order.
_engines: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()


def register(engine: Any) -> None:
    _engines[engine] = None


def engines() -> list[Any]:
    """The living engines of this process, newest last."""
    return [engine for engine in _engines if not vars(engine).get("_destroyed")]


def engine_of(module: Module) -> Any:
    """The engine that `module` is, or is part of, if any."""
    for engine in engines():
        if module is engine or any(module is part for part in engine.module.modules()):
            return engine
    return None


def name_of(parameter: Any) -> str:
    named = (pair for engine in engines() for pair in engine.module.named_parameters())
    unnamed = f"a weight of shape {full_shape(parameter)}"
    return next((name for name, other in named if other is parameter), unnamed)


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For work whose tensors outlast an evaluation: training takes no inference tensor."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def open_init() -> Any:
    return getattr(sys.modules.get(PARTITION), "top_level_context", None)


@contextlib.contextmanager
def init_suspended() -> Iterator[None]:
    """An open `zero.Init` wraps the constructor of every module, which breaks dynamo's own."""
    init = open_init()
    if init is None or not init.patched:
        yield
        return
    init.unpatch_init_and_builtins()
    try:
        yield
    finally:
        init.patch_init_and_builtins()
