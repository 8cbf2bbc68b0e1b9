"""The backend "nccl". It serves CUDA tensors alone; csrc/collectives.h gives it NCCL's habits."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import ProcessGroupGloo
from torch.distributed import distributed_c10d as c10d


class ProcessGroupNCCL(ProcessGroupGloo):
    class Options(SimpleNamespace):
        _timeout: timedelta | None = None

    def __init__(self, store: Any, rank: int, size: int, options: Any, device: Any = None) -> None:
        super().__init__(store, rank, size, timeout=options._timeout)


def install() -> None:
    c10d._NCCL_AVAILABLE = c10d._NCCL_LEGACY_AVAILABLE = True
    c10d.ProcessGroupNCCL = torch.distributed.ProcessGroupNCCL = ProcessGroupNCCL
    # From torch 2.15 "nccl" is this one, which torch builds and records in another way.
    c10d.ProcessGroupNCCL2 = ProcessGroupNCCL
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    # Each group connects by itself. Only NCCL can split a communicator off another.
    c10d._get_split_source = lambda *_: None
    if register := getattr(c10d, "_register_builtin_nccl_backend", None):
        register()
    torch.cuda.nccl.version = lambda: (2, 28, 9)
