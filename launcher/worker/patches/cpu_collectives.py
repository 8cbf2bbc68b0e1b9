"""On CPU ranks DeepSpeed 0.20 copies each gather and reduce several times.

It also builds a shared-memory op at its first start, in about 45 s, that training never calls.
"""

import functools
from typing import Any

from .. import ranks, session
from ..recording import recorder
from ..tuning import gloo
from .nested_init import PARTITION
from .seam import wraps


def _wanted() -> bool:
    return session.current().plan.config.tuning.collectives and ranks.device_type() == "cpu"


@wraps("deepspeed.comm.torch", "build_shm_op")
def skip_the_build(original: Any) -> Any:
    return None if _wanted() else original()


@wraps(PARTITION, "Init._convert_to_deepspeed_param", "param")
def direct_gather(original: Any, init: Any, parameter: Any) -> None:
    original(init, parameter)
    special = init.zero_param_process_group or init.param_swapper or init.quantized_weights
    if _wanted() and not special and not init.quantized_nontrainable_weights:
        parameter.all_gather_coalesced = functools.partial(_gather, parameter.all_gather_coalesced)
        recorder.tuned("direct gloo transfers", True)


def _gather(upstream: Any, parameters: Any, safe_mode: bool = False, quantize: bool = False) -> Any:
    parameters = sorted(parameters, key=lambda parameter: parameter.ds_id)
    group = parameters[0].ds_process_group if parameters else None
    alike = all(p.ds_process_group is group and p.ds_tensor.dtype == p.dtype for p in parameters)
    plain = group is not None and alike and not safe_mode and not quantize
    if plain and gloo.suits(group, [parameter.ds_tensor for parameter in parameters]):
        return gloo.Gather(parameters, group)
    return upstream(parameters, safe_mode=safe_mode, quantize=quantize)


@wraps("deepspeed.runtime.zero.stage3", "reduce_scatter_coalesced", "tensors", "group")
def direct_reduce(original: Any, tensors: Any, group: Any = None) -> Any:
    if group is not None and _wanted() and gloo.suits(group, tensors):
        return gloo.average_and_scatter(tensors, group)
    return original(tensors, group)
