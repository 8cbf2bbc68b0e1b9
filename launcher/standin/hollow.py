"""A hollow job: one rank of many, whose kernels only make their results. See csrc/hollow.h."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import HashStore, ProcessGroupGloo
from torch.distributed import distributed_c10d as c10d

from . import build, flash, nccl
from .cuda import returns

# These libraries' ops are made of aten's, or have no tensors.
OF_TORCH = ("inductor", "prims", "_c10d_functional", "_dtensor", "streams", "dc", "onednn")
# The Triton kernels of the script's own that were left out.
triton_kernels: set[str] = set()
_known: set[str] = set()


class OfOneRank(ProcessGroupGloo):
    """It connects to nobody, and then claims the job's size. csrc/echo.h answers for it."""

    Options = nccl.ProcessGroupNCCL.Options

    def __init__(self, store: Any, rank: int, size: int, *_: Any, **__: Any) -> None:
        super().__init__(HashStore(), 0, 1)
        build.load().claim_size(self, size)


class NoKernels:
    def __getattr__(self, name: str) -> Any:
        return returns(0)


def install() -> dict[str, Callable[[Any], None]]:
    """Returns what to do to each library once it is imported."""
    c10d.ProcessGroupNCCL = c10d.ProcessGroupNCCL2 = c10d.ProcessGroupGloo = OfOneRank
    c10d.rendezvous = _rendezvous
    _known.update(torch._C._dispatch_get_all_op_names())
    return {
        "deepspeed.ops.op_builder.builder": _build_nothing,
        "transformers.modeling_flash_attention_utils": flash.install,
        "triton": _launch_nothing,
        **dict.fromkeys(("bitsandbytes", "flash_attn"), lambda _: size_other_libraries_ops()),
    }


def size_other_libraries_ops() -> None:
    """Those that have been defined since the last call."""
    for name in set(torch._C._dispatch_get_all_op_names()) - _known:
        _known.add(name)
        space, has = name.partition("::")[0], torch._C._dispatch_has_kernel_for_dispatch_key
        if space not in (*OF_TORCH, "aten") and (has(name, "CUDA") or has(name, "Meta")):
            build.load().hollow_out(space, name)


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[Any]:
    yield HashStore(), 0, world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])


def _build_nothing(builder: Any) -> None:
    """DeepSpeed's own kernels are optimizers, which work in place."""
    builder.OpBuilder.load = returns(NoKernels())
    builder.installed_cuda_version = returns((13, 0))


def _launch_nothing(triton: Any) -> None:
    def run(kernel: Any, *_: Any, **__: Any) -> None:
        triton_kernels.add(getattr(kernel, "base_fn", kernel.fn).__name__)

    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = run
