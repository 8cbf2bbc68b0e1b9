"""Rank 1 stops taking part after the first step."""

import time

from harness import RANK, engine_for, on_device, sgd
from models import Net, vectors


def read_data():
    time.sleep(600)


model = Net(layers=2)
engine = engine_for(model, sgd(model))
for _ in range(3):
    loss = engine(**on_device(vectors(RANK)))
    engine.backward(loss)
    engine.step()
    print(loss.item())
    if RANK == 1:
        read_data()
