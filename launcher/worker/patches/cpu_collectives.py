"""On CPU ranks DeepSpeed 0.20 copies each gather and reduce several times.

It also builds a shared-memory op at its first start, in about 45 s, that training never calls.
"""

from typing import Any

from .. import ranks, session
from ..recording import recorder
from ..tuning import gloo
from . import packed_reduce  # noqa: F401 (declared first, so that `direct_reduce` falls back to it)
from .nested_init import PARTITION
from .seam import wraps


def applies() -> bool:
    return session.tuning().collectives and ranks.on_cpu()


@wraps("deepspeed.comm.torch", "build_shm_op")
def skip_the_build(original: Any) -> Any:
    return None


def _start_gather(init: Any, parameters: Any) -> gloo.Gather | None:
    """None where DeepSpeed's own gather is needed."""
    special = init.zero_param_process_group or init.param_swapper or init.quantized_weights
    if not parameters or special:
        return None
    group = parameters[0].ds_process_group
    alike = all(p.ds_process_group is group and p.ds_tensor.dtype == p.dtype for p in parameters)
    if not alike or not gloo.suits(group, [parameter.ds_tensor for parameter in parameters]):
        return None
    recorder.tuned("direct gloo transfers", True)
    return gloo.Gather(sorted(parameters, key=lambda parameter: parameter.ds_id), group)


@wraps(PARTITION, "Init._convert_to_deepspeed_param", "param")
def gather_for_a_module(original: Any, init: Any, parameter: Any) -> None:
    original(init, parameter)
    upstream = parameter.all_gather_coalesced

    def all_gather_coalesced(params: Any, safe_mode: bool = False, quantize: bool = False) -> Any:
        params = list(params)
        gather = None if safe_mode or quantize else _start_gather(init, params)
        return gather or upstream(params, safe_mode=safe_mode, quantize=quantize)

    parameter.all_gather_coalesced = all_gather_coalesced


@wraps(PARTITION, "Init._all_gather", "param_list", "async_op")
def gather_at_once(original: Any, init: Any, param_list: Any, **options: Any) -> Any:
    """Upstream this is a collective for each parameter, for all the small ones after each step."""
    absent = [parameter for parameter in param_list if parameter.ds_status.name == "NOT_AVAILABLE"]
    gather = None if options.get("async_op") else _start_gather(init, absent)
    return gather.wait() if gather else original(init, param_list, **options)


@wraps("deepspeed.runtime.zero.stage3", "reduce_scatter_coalesced", "tensors", "group")
def direct_reduce(original: Any, tensors: Any, group: Any = None) -> Any:
    if group is not None and gloo.suits(group, tensors):
        return gloo.Reduce(tensors, group).wait()
    return original(tensors, group)
