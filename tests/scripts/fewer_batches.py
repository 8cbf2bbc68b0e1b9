"""Rank 1 has a batch fewer, and then goes on to what the argument names."""

import sys

import torch
from accelerate import Accelerator
from harness import RANK, on_device, sgd
from models import Net, vectors

accelerator = Accelerator()
model = Net(layers=2)
model, optimizer = accelerator.prepare(model, sgd(model))
for batch in range(4 - RANK):
    accelerator.backward(model(**on_device(vectors(batch))))
    optimizer.step()
    optimizer.zero_grad()
if sys.argv[1] == "barrier":
    accelerator.wait_for_everyone()
elif sys.argv[1] == "sum":
    accelerator.reduce(torch.ones((), device=accelerator.device)).item()
