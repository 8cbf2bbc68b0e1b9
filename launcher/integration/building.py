"""Whether transformers builds a model sharded or whole.

Alone it shards once an Accelerator or TrainingArguments with stage 3 exists. It takes no notice of
`zero3_init_flag: false`, and a model that is loaded earlier is whole on each rank, however large:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..checkpoints import early, loading, own_part
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.seams import bind, replaces, wraps
from . import session

MODULE = "transformers.modeling_utils"


@dataclass
class Build:
    # Set if the model is sharded though transformers knows of no config yet.
    early_dtype: torch.dtype | None = None
    from_files: bool = False
    typed_dtype: torch.dtype | None = None


_build: contextvars.ContextVar[Build | None] = contextvars.ContextVar("build", default=None)
_shards_here: contextvars.ContextVar[bool | None] = contextvars.ContextVar("shards", default=None)


def early_dtype() -> torch.dtype | None:
    build = _build.get()
    return build.early_dtype if build else None


def is_by_transformers() -> bool:
    return _build.get() is not None


def dtype_without_a_precision() -> torch.dtype | None:
    """For the shards, if the job names neither bf16 nor fp16. DeepSpeed would take fp32."""
    build = _build.get()
    return (build.early_dtype or build.typed_dtype) if build else None


def _builds_whole_models() -> bool:
    is_off = os.getenv("ACCELERATE_DEEPSPEED_ZERO3_INIT", "").lower() == "false"
    return is_off if (asked := _shards_here.get()) is None else not asked


@wraps("accelerate.utils.dataclasses", "DeepSpeedPlugin.zero3_init_context_manager", "enable")
@contextlib.contextmanager
def as_the_script_asks(original: Any, plugin: Any, enable: bool = False) -> Iterator[None]:
    """accelerate changes its flag for this block, and transformers takes no notice of it."""
    token = _shards_here.set(enable)
    try:
        with original(plugin, enable):
            yield
    finally:
        _shards_here.reset(token)


@replaces(MODULE, "PreTrainedModel.from_pretrained")
@replaces(MODULE, "PreTrainedModel._from_config")
def note_the_build(original: Any) -> Any:
    @functools.wraps(original.__func__)
    def build(*args: Any, **kwargs: Any) -> Any:
        outer, from_files = _build.get(), original.__name__ == "from_pretrained"
        # A model may build or load its parts by themselves.
        typed = kwargs.get("dtype") or kwargs.get("torch_dtype")
        typed = getattr(torch, typed, None) if isinstance(typed, str) else typed
        own = replace(outer or Build(), from_files=from_files or bool(outer and outer.from_files))
        if isinstance(typed, torch.dtype):
            own.typed_dtype = own.typed_dtype or typed
        token = _build.set(own)
        try:
            with own_part.building(from_files=from_files):
                return original.__func__(*args, **kwargs)
        finally:
            _build.reset(token)

    return classmethod(build)


@wraps("transformers.initialization", "no_init_weights")
@contextlib.contextmanager
def initialize_as_usual(original: Any) -> Iterator[None]:
    """A sharded `from_config` turns off the layers' initialization too, and runs only the model's.

    A weight that the model leaves to its layer then holds whatever was in its memory, and parts
    are initialized in another order. Sharded weights take writes, so the usual way works.
    """
    build = _build.get()
    with original() if build is None or build.from_files else contextlib.nullcontext():
        yield


@wraps("transformers.integrations.deepspeed", "is_deepspeed_zero3_enabled")
def is_sharded(original: Any) -> bool:
    build = _build.get()
    if build is None:
        return original()
    return build.early_dtype is not None or (original() and not _builds_whole_models())


@wraps(MODULE, "_get_dtype", "checkpoint_files", "hf_quantizer")
def shard_what_would_not_fit(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The first call of `from_pretrained` that has both the files and the dtype."""
    from transformers.integrations import deepspeed_config

    config, dtype = original(*args, **kwargs)
    given, build = bind(original, *args, **kwargs).arguments, _build.get()
    files = given["checkpoint_files"]
    is_early = build and not (build.early_dtype or given.get("hf_quantizer") or deepspeed_config())
    if build and is_early and files and _will_shard() and (why := early.why_to_shard(files, dtype)):
        ranks.tell(f"{in_script('A model is loaded')} before its config is known. {why}")
        build.early_dtype = dtype
    return config, dtype


def _will_shard() -> bool:
    if not session.uses_deepspeed() or _builds_whole_models() or not loading.all_ranks_may_come():
        return False
    return session.current().resolve().deepspeed["zero_optimization"]["stage"] == 3


def cast_as_if_whole(engine: Any) -> None:
    """DeepSpeed casts and moves a whole model, and leaves one that has a sharded weight alone."""
    weights = list(engine.module.parameters())
    if not sum(vars(weight).pop(early.SHARDED, False) for weight in weights):
        return
    half = torch.bfloat16 if engine.bfloat16_enabled() else torch.float16
    for weight in weights if engine.bfloat16_enabled() or engine.fp16_enabled() else ():
        if weight.is_floating_point() and not hasattr(weight, "quant_state"):
            for tensor in weight, getattr(weight, "ds_tensor", weight):
                tensor.data = tensor.data.to(half)
    engine.module.to(engine.device)
