"""`zero.Init` gets the resolved config, and fixes its compile block.

Alone it knows only the config that it is handed, rejects the block, picks fp16 when it is bare, and
checks batch sizes against a world of one:
https://github.com/huggingface/accelerate/pull/2460
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py
"""

import numbers
from collections.abc import Iterator
from typing import Any

import torch

from ..checkpoints import early, loading, own_part
from ..errors import Refusal
from ..runs import recorder
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import bind, replaces, wraps
from ..runtime.zero import ENGINE, PARTITION, is_released
from ..tensors import guard, shard_server
from . import autos, building, patches, session
from .resolve import is_issued


@wraps(PARTITION, "Init.__init__", "config_dict_or_path")
def with_resolved_config(original: Any, init: Any, *args: Any, **kwargs: Any) -> None:
    import deepspeed

    call = bind(original, init, *args, **kwargs)
    given = call.arguments
    if not given.get("enabled", True):
        return original(init, *args, **kwargs)
    patches.apply_the_rest()
    current = session.current()
    own = given.pop("config", None) or given.get("config_dict_or_path") or _active_config()
    if is_issued(own):
        # accelerate puts stand-ins for the batch sizes into the copy that it hands over.
        own = {name: value for name, value in own.items() if name not in autos.BATCH_KEYS}
    own = current.read_config(own, "the config of zero.Init")
    is_further = current.has_an_engine_that_trains
    resolved = current.resolve(current.for_a_further_model(own) if is_further else own)
    current.fix(resolved, "zero.Init")

    config = resolved.deepspeed
    config.pop("scheduler", None)  # it may wait for a number of steps, and Init has no use for it
    autos.fill(config)
    # Init does not know which ranks share a batch, and would check the total against all.
    config.pop("train_batch_size", None)
    config.setdefault("train_micro_batch_size_per_gpu", 1)
    has_precision = any(config.get(name, {}).get("enabled") for name in ("bf16", "fp16"))
    if building.dtype_without_a_precision() and not has_precision:
        given["dtype"] = building.dtype_without_a_precision()
    deepspeed.init_distributed()
    if config["zero_optimization"].get("zero_hpz_partition_size", 1) > 1:
        # Init would make this group again for each model, and asserts that there is none yet.
        group = deepspeed.utils.groups._get_zero_param_intra_parallel_group()
        given["zero_param_parallel_group"] = given.get("zero_param_parallel_group") or group
    given["config_dict_or_path"] = init.resolved_config = config
    original(*call.args, **call.kwargs)
    recorder.init_built(config["compile"])
    return None


def _active_config() -> Any:
    """The config of the script's Accelerator or TrainingArguments, if it has built one."""
    from transformers.integrations import deepspeed_config

    return deepspeed_config()


@replaces("deepspeed.runtime.config", "CompileConfig")
def with_enabled_and_backend(upstream: Any) -> Any:
    """DeepSpeed has forbidden both keys since 0.14.4."""

    class CompileConfig(upstream):
        enabled: bool = False
        backend: str = "no"

    # Checkpoints may pickle it, and must load without us.
    CompileConfig.__module__, CompileConfig.__qualname__ = upstream.__module__, upstream.__name__
    return CompileConfig


@wraps(PARTITION, "Init._post_init_method", "module")
def require_an_engine(original: Any, init: Any, module: Any) -> None:
    """A model that was built sharded and has no engine would fail with "'weight' must be 2-D"."""
    original(init, module)
    # A parametrization is called when its weight is read, and then gathers what it needs.
    is_called = not isinstance(module, torch.nn.utils.parametrize.ParametrizationList)
    has_hook = _require_weights in module._forward_pre_hooks.values()
    if is_called and not has_hook and any(_sharded(module)):
        module.register_forward_pre_hook(_require_weights)
    for name, buffer in module.named_buffers(recurse=False):
        is_narrowed = (
            buffer.dtype == init.dtype and buffer.itemsize < torch.get_default_dtype().itemsize
        )
        if is_narrowed and not buffer.is_meta and buffer.frac().any():
            _on_a_narrowed_buffer(init, f"{type(module).__name__}.{name}")


def _on_a_narrowed_buffer(init: Any, name: str) -> None:
    """A script that opens `zero.Init` itself gets what DeepSpeed alone gives it."""
    if (getattr(init, "resolved_config", {}).get("data_types") or {}).get("buffer_dtype"):
        return
    fact = f"zero.Init makes the buffer {name} in {init.dtype}. For full precision, make it with"
    if not building.is_by_transformers():
        ranks.tell(f"{fact} dtype=torch.float32.")
        return
    short = "bf16" if init.dtype == torch.bfloat16 else "fp16"
    raise Refusal(
        f"{in_script('A model is built')}, and {fact} dtype=torch.float32. To have all buffers in "
        f"16 bits, pass --set deepspeed.data_types.buffer_dtype={short}."
    )


@wraps(PARTITION, "zero_wrapper_for_fp_tensor_constructor", "fn", "target_fp_dtype")
def keep_given_values(original: Any, fn: Any, target_fp_dtype: Any, target_device: Any) -> Any:
    """Init rounds each new tensor to the weights' dtype, though it casts the weights anyway."""
    if fn.__name__ not in ("tensor", "full", "arange") or target_fp_dtype is None:
        return original(fn, target_fp_dtype=target_fp_dtype, target_device=target_device)
    on_the_device = original(fn, target_fp_dtype=None, target_device=target_device)

    def construct(*args: Any, **kwargs: Any) -> Any:
        tensor = on_the_device(*args, **kwargs)
        if kwargs.get("dtype") is None and tensor.is_floating_point():
            rounded = tensor.data.to(target_fp_dtype)
            if tensor.is_meta or torch.equal(rounded.to(tensor.dtype), tensor):
                tensor.data = rounded
        return tensor

    return construct


@wraps(PARTITION, "get_new_tensor_fn_for_dtype", "target_fp_dtype", "target_device")
def keep_data_given_to_tensor(original: Any, target_fp_dtype: Any, target_device: Any) -> Any:
    """Init takes the argument of `torch.Tensor([1, 2])` for a shape, and fills it with nothing."""
    of_shape = original(target_fp_dtype=target_fp_dtype, target_device=target_device)

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or isinstance(args[0], numbers.Integral | torch.Size):
            return of_shape(cls, *args, **kwargs)
        return torch.as_tensor(args[0], dtype=torch.get_default_dtype(), device=target_device)

    return new


@wraps(ENGINE, "DeepSpeedEngine._configure_distributed_model", "model")
def stop_requiring_one(original: Any, engine: Any, model: Any) -> None:
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for number in [n for n, hook in hooks.items() if hook is _require_weights]:
            del hooks[number]
    original(engine, model)
    building.cast_as_if_whole(engine)


def _sharded(module: Any) -> Iterator[bool]:
    for parameter in module.parameters(recurse=False):
        yield hasattr(parameter, "ds_id") and is_released(parameter)


def _require_weights(module: Any, args: Any) -> None:
    if any(_sharded(module)):
        raise Refusal(
            f"{in_script('A model is called')} that was built sharded by ZeRO-3 and never "
            f"prepared, so its {type(module).__name__} has no weights. Give it an engine of its "
            "own, deepspeed.initialize(model=model)[0], or build it before the Accelerator or "
            "TrainingArguments, which keeps it whole. So does --zero3_init_flag false, for all."
        )


@wraps(PARTITION, "Init._zero_init_param", "param")
def offer_each_shard(original: Any, init: Any, parameter: Any) -> None:
    loading.require_all_ranks()
    with own_part.sharding(parameter):
        original(init, parameter)
    if building.early_dtype():
        vars(parameter)[early.SHARDED] = True
    shard_server.offer(parameter, session.current().plan.config.launch.timeout)
    guard.add(parameter)
