"""The norm of each gradient, from the ranks' pieces, in one collective."""

import math

import torch

from ..runs import clock
from ..sharding.layout import Layout

# A CPU adds in sequence, so its chunks have to be short for a float32 sum.
CPU_CHUNK = 1 << 16


def of_pieces(pieces: list[torch.Tensor], order: float, device: torch.device) -> torch.Tensor:
    """In float64. An empty piece has the norm 0."""
    if order == 2 and all(piece.is_cpu for piece in pieces):
        return torch.tensor(list(map(_square, pieces)), dtype=torch.float64).sqrt().to(device)
    filled = [piece if piece.numel() else piece.new_zeros(1) for piece in pieces]
    return torch.stack(torch._foreach_norm(filled, order, dtype=torch.float32)).to(device).double()


def _square(piece: torch.Tensor) -> float:
    flat = piece.reshape(-1)
    chunks = map(torch.Tensor.float, flat.split(CPU_CHUNK) if len(flat) > CPU_CHUNK else [flat])
    return sum(float(chunk.dot(chunk)) for chunk in chunks)


def as_noted(layout: Layout, device: torch.device) -> torch.Tensor:
    """With offload DeepSpeed has taken the 2-norms on the device. That spares the host a pass."""
    zero = torch.zeros((), dtype=torch.float64, device=device)
    noted = (zero if norm is None else norm.to(zero) for norm in layout.noted_norms())
    return torch.stack([norm.reshape(()) for norm in noted])


def over_ranks(own: torch.Tensor, order: float, layout: Layout) -> torch.Tensor:
    dist = torch.distributed
    with clock.phase(clock.WAITING):
        if order == math.inf:
            dist.all_reduce(own, dist.ReduceOp.MAX, layout.group)
            return own
        powers = own**order
        dist.all_reduce(powers, group=layout.group)
    return powers ** (1 / order)
