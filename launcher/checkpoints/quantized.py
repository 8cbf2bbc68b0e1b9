"""Shard a model in bitsandbytes' 4 bits as it loads, and release its weights after a forward.

transformers loads any quantized model whole, and bitsandbytes keeps a view of each gathered weight
until the backward:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_utils.py
https://github.com/bitsandbytes-foundation/bitsandbytes/blob/main/bitsandbytes/autograd/_functions.py
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from ..runtime.seams import bind, changed, replaces
from . import early, loading, own_part


@replaces(
    "transformers.modeling_utils",
    "PreTrainedModel._load_pretrained_model",
    "state_dict",
    "load_config",
)
def into_shards(original: Any) -> Any:
    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        call = bind(original, *args, **kwargs)
        given = call.arguments
        if not _is_sharded_as_it_loads(given["load_config"].hf_quantizer):
            return own_part.load(original, call)
        with _sharding_each_weight(given["checkpoint_files"]):
            result = original(*args, **kwargs)
        own_part.wait_for_the_shards()
        return result

    return staticmethod(load)


def _is_sharded_as_it_loads(quantizer: Any) -> bool:
    from transformers.integrations import is_deepspeed_zero3_enabled

    is_4_bits = type(quantizer).__name__ == "Bnb4BitHfQuantizer"
    return is_4_bits and is_deepspeed_zero3_enabled() and loading.all_ranks_may_come()


@contextlib.contextmanager
def _sharding_each_weight(files: list[str] | None) -> Iterator[None]:
    """transformers quantizes one weight at a time, in the same order on all ranks."""
    import deepspeed
    from transformers import core_model_loading, modeling_utils

    init, put = deepspeed.zero.Init(), core_model_loading.set_param_for_module
    is_the_same = own_part.all_have_the_same(files, init.local_device)

    def put_and_shard(owner: Any, target_name: str, *args: Any, **kwargs: Any) -> None:
        put(owner, target_name, *args, **kwargs)
        path, _, name = target_name.rpartition(".")
        weight = getattr(owner.get_submodule(path), name)
        is_new = isinstance(weight, torch.nn.Parameter) and not (
            weight.is_meta or hasattr(weight, "ds_id")
        )
        if is_new:
            with own_part.same_everywhere.entered() if is_the_same else contextlib.nullcontext():
                init._convert_to_zero_parameters([weight])
            vars(weight)[early.SHARDED] = True
            psutil.heap_trim()  # or each shard pins the freed memory of a quantization

    with (
        changed(core_model_loading, "set_param_for_module", put_and_shard),
        # On a GPU it would allocate the whole model's size, to speed up the load.
        changed(modeling_utils, "caching_allocator_warmup", lambda *_: None),
    ):
        yield


@replaces("bitsandbytes.autograd._functions", "MatMul4Bit.forward", "ctx", "B", optional=True)
def keep_the_parameter(original: Any) -> Any:
    @functools.wraps(original)
    def forward(ctx: Any, A: Any, B: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(ctx, A, B, *args, **kwargs)
        if not torch.compiler.is_compiling() and hasattr(weight := B._base, "ds_id"):
            kept = getattr(ctx, "tensors", (None, None))[1]
            if kept is not None and kept.shape == weight.shape:
                ctx.tensors = None, weight
        return output

    return staticmethod(forward)


@replaces("bitsandbytes.nn.modules", "Linear4bit._load_from_state_dict", optional=True)
def with_its_scales(original: Any) -> Any:
    """bitsandbytes saves a weight's scales beside it, and has nothing that loads them."""

    def load(layer: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        start, scales = f"{prefix}weight.", getattr(layer.weight, "quant_state", None)
        names = [name for name in state_dict if name.startswith(start)]
        if names and scales is not None:
            saved = {name.removeprefix(start): state_dict.pop(name) for name in names}
            vars(scales).update(vars(scales.from_dict(saved, scales.absmax.device)))
        original(layer, state_dict, prefix, *args)

    return load
