"""accelerate 1.16 moves and sets weights as if they were whole.

On a ZeRO-3 parameter it rejects a full-size value, ignores `dtype`, and its offloading fails
later, in forward.
https://github.com/huggingface/accelerate/pull/1015
"""

from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.seams import bind, wraps
from . import quorum

BIG_MODELING = "accelerate.big_modeling"
OFFLOAD = "Set deepspeed.zero_optimization.offload_param.device to cpu or nvme instead."


def _refuse(call: str, what: str, fix: str) -> Refusal:
    return Refusal(f"{in_script(call)} cannot {what}, which ZeRO-3 has sharded. {fix}")


def _is_where_it_runs(parameter: Any, device: Any) -> bool:
    from deepspeed.accelerator import get_accelerator

    if device == "disk":
        return False
    if isinstance(device, int):
        return parameter.device.type != "cpu" and device == parameter.device.index
    target, own = torch.device(device), torch.device(get_accelerator().current_device_name())
    return target.type == own.type and (target.type == "cpu" or target.index in (None, own.index))


@wraps("accelerate.utils.modeling", "set_module_tensor_to_device", "tensor_name", "value", "dtype")
def set_tensor(original: Any, *args: Any, **kwargs: Any) -> None:
    given = bind(original, *args, **kwargs).arguments
    name, value, dtype = given["tensor_name"], given.get("value"), given.get("dtype")
    try:
        parameter = given["module"].get_parameter(name)
    except AttributeError:
        parameter = None
    if parameter is None or not hasattr(parameter, "ds_id"):
        return original(*args, **kwargs)

    call = "set_module_tensor_to_device"
    dtype = getattr(torch, dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if dtype not in (None, parameter.dtype):
        fix = "Set mixed_precision, or deepspeed.bf16.enabled or deepspeed.fp16.enabled, instead."
        raise _refuse(call, f"change the dtype of {name}", fix)
    if not _is_where_it_runs(parameter, given["device"]):
        raise _refuse(call, f"move {name} to {given['device']}", OFFLOAD)
    if value is not None and value.shape != parameter.ds_shape:
        raise ValueError(f"{name} has shape {parameter.ds_shape}, but the value has {value.shape}.")
    if value is not None:
        quorum.write(parameter, value.to(parameter.dtype, copy=True))
    return None


@wraps(BIG_MODELING, "dispatch_model", "model", "device_map")
def dispatch(original: Any, model: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
    sharded = next((p for p in model.parameters() if hasattr(p, "ds_id")), None)
    if sharded is None:
        return original(model, device_map, *args, **kwargs)
    for name, device in device_map.items():
        if not _is_where_it_runs(sharded, device):
            raise _refuse("dispatch_model", f"put {name or 'the model'} on {device}", OFFLOAD)
    return model


@wraps(BIG_MODELING, "cpu_offload", "model")
@wraps(BIG_MODELING, "cpu_offload_with_hook", "model")
@wraps(BIG_MODELING, "disk_offload", "model")
def offload(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise _refuse(original.__name__, "offload this model", OFFLOAD)
    return original(model, *args, **kwargs)
