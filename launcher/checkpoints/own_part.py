"""`from_pretrained` under ZeRO-3: each rank reads its own part of each weight.

Alone, a weight is broadcast when it is built, gathered, and broadcast again from rank 0:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py
"""

import contextlib
import contextvars
import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..runtime import ranks
from ..runtime.callers import Scope
from ..runtime.seams import wraps
from ..runtime.zero import is_released
from ..tensors import shard_server, side_stream
from .headers import header_of

SAMPLE_BYTES = 256
reading, same_everywhere = Scope(), Scope()


class Draws:
    """Finds the new weights that may hold random numbers, which differ between ranks.

    Any other is empty or constant, so a broadcast would change nothing that is kept.
    """

    def __init__(self) -> None:
        self._state = self._random_state()
        # By id: the weights that are not yet sharded, and whether a draw has come since.
        self._new: dict[int, bool] = {}

    def register(self, module: Any, name: str, weight: Any) -> None:
        self._new[id(weight)] = False

    def may_differ(self, weight: Any) -> bool:
        earlier, self._state = self._state, self._random_state()
        if earlier != self._state:
            self._new = dict.fromkeys(self._new, True)
        return self._new.pop(id(weight), True)

    @staticmethod
    def _random_state() -> list[bytes]:
        states = [torch.get_rng_state()]
        states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        return [state.numpy().tobytes() for state in states]


_draws: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


@contextlib.contextmanager
def building(*, from_files: bool) -> Iterator[None]:
    if not from_files or _draws.get():
        yield
        return
    token = _draws.set(draws := Draws())
    try:
        with register_module_parameter_registration_hook(draws.register):
            yield
    finally:
        _draws.reset(token)


def sharding(weight: Any) -> contextlib.AbstractContextManager[None]:
    draws = _draws.get()
    is_same = draws and not draws.may_differ(weight)
    return same_everywhere.entered() if is_same else contextlib.nullcontext()


@wraps("deepspeed.comm.torch", "TorchBackend.broadcast")
def unless_the_same_everywhere(original: Any, *args: Any, **kwargs: Any) -> Any:
    is_needless = not torch.compiler.is_compiling() and same_everywhere.active
    return None if is_needless else original(*args, **kwargs)


def load(original: Any, call: Any) -> Any:
    """`original` is transformers' `_load_pretrained_model`."""
    from safetensors.torch import load_file

    given = call.arguments
    if given["state_dict"] is not None or not _all_can_read(given):
        return original(*call.args, **call.kwargs)
    # The files are mapped, and only the pages that a rank copies are read.
    files = map(load_file, given["checkpoint_files"])
    given["state_dict"] = {name: value for file in files for name, value in file.items()}
    with reading.entered():
        result = original(*call.args, **call.kwargs)
    wait_for_the_shards()
    return result


def wait_for_the_shards() -> None:
    """A rank that goes on may fetch the others'."""
    side_stream.note_write()
    torch.distributed.barrier()


def _all_can_read(given: dict[str, Any]) -> bool:
    """Nodes may have other files under one path, and it is rank 0's that count."""
    from transformers import modeling_utils
    from transformers.integrations import is_deepspeed_zero3_enabled

    files, config = given["checkpoint_files"], given["load_config"]
    weight = next((w for w in given["model"].parameters() if hasattr(w, "ds_id")), None)
    if weight is None or not files or config.is_quantized or not is_deepspeed_zero3_enabled():
        return False
    # On such a mount, reading a mapped file can deadlock. Older releases do not know of that.
    is_on_hf_mount = getattr(modeling_utils, "_is_on_hf_mount", lambda file: False)
    can_map = not (getattr(config, "disable_mmap", False) or any(map(is_on_hf_mount, files)))
    return all_have_the_same(files if can_map else None, weight.device)


def all_have_the_same(files: list[str] | None, device: Any) -> bool:
    """A collective."""
    try:
        own = _fingerprint(files) if files and files[0].endswith(".safetensors") else -1
    except (OSError, ValueError, KeyError):
        own = -1
    least, most = ranks.vote([own, -own], device=device)
    return least == -most != -1


def _fingerprint(files: list[str]) -> int:
    """Of each tensor's entry, and of some bytes from its middle."""
    total = 0
    for file in files:
        entries, start = header_of(file)
        total = zlib.crc32(ascii([entries, os.path.getsize(file)]).encode(), total)
        with open(file, "rb", buffering=0) as stream:
            for first, end in (entry["data_offsets"] for entry in entries.values()):
                sample = os.pread(stream.fileno(), SAMPLE_BYTES, start + (first + end) // 2)
                total = zlib.crc32(sample, total)
    return total


@torch.no_grad()
def take(model: Any, state: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Fills the shards that it can. Returns what is left of `state`, and the weights' names."""
    left, loaded, prefix = state.copy(), set(), f"{model.base_model_prefix}."
    for path, module in model.named_modules(remove_duplicate=False):
        for name, weight in module.named_parameters(path, recurse=False):
            key = name if name in left else name.removeprefix(prefix)
            if key in left and _loads_plainly(module) and _can_fill(weight, left[key]):
                shard = weight.ds_tensor
                start = shard.ds_numel * weight.ds_process_group.rank()
                own = left.pop(key).reshape(-1)[start : start + shard.ds_numel]
                shard[: len(own)].copy_(own)
                weight._is_hf_initialized = True
                loaded.add(name)
    return left, loaded


def _loads_plainly(module: Any) -> bool:
    is_torchs = type(module)._load_from_state_dict is torch.nn.Module._load_from_state_dict
    return is_torchs and not module._load_state_dict_pre_hooks


def _can_fill(weight: Any, value: torch.Tensor) -> bool:
    """An optimizer and ZeRO++ have copies of the shard."""
    return (
        hasattr(weight, "ds_id")
        and is_released(weight)
        and shard_server.can_fetch(weight)
        and weight.ds_shape == value.shape
        and weight.ds_secondary_tensor is None
        and getattr(weight, "_z3_optimizer", None) is None
    )
