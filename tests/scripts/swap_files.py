"""A stand-in for DeepSpeed's async I/O op, which needs libaio and takes minutes to build."""

import types

import torch
from deepspeed.runtime.swap_tensor import partitioned_param_swapper


class Handle:
    """Like the real one, it does the work only by the time of `wait`."""

    def __init__(self, **_):
        self.pending = []

    def async_pread(self, tensor, path, offset=0):
        self.pending.append(lambda: tensor.data.copy_(torch.load(path)[: tensor.numel()]))
        return 0

    def async_pwrite(self, tensor, path, offset=0):
        self.pending.append(lambda: torch.save(tensor.detach().clone(), path))
        return 0

    def wait(self):
        done, self.pending = [work() for work in self.pending], []
        return len(done)

    def new_cpu_locked_tensor(self, numel, like):
        return like.new_zeros(numel)

    def is_pinned(self, tensor):
        return True


def install(monkeypatch):
    op = types.SimpleNamespace(aio_handle=Handle)
    builder = types.SimpleNamespace(load=lambda verbose: op)
    monkeypatch.setattr(partitioned_param_swapper, "AsyncIOBuilder", lambda: builder)
    monkeypatch.setattr(partitioned_param_swapper, "MIN_AIO_BYTES", 64)
