"""Rank 1 skips a tower and its projector, or runs a twin of the same size in its place."""

import sys

import torch
from harness import RANK, parity
from models import Net, vectors
from torch import nn


class Uneven(Net):
    def __init__(self):
        super().__init__(layers=3)
        self.tower, self.twin, self.projector = (nn.Linear(15, 15) for _ in range(3))

    def forward(self, x, rank):
        if rank == 0:
            x = self.projector(self.tower(x))
        elif sys.argv[1] == "twin":
            x = self.projector(self.twin(x))
        return super().forward(x)


torch.manual_seed(0)
result = parity(Uneven(), lambda seed: vectors(seed) | {"rank": torch.tensor(seed % 2)})
if RANK == 0:
    print("error", result.error)
