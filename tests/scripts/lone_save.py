"""Rank 0 saves at the very end, alone, when the other rank's script is over.

The second save needs all ranks, and has to fail.
"""

import models
import torch
from harness import RANK, engine_for, on_device, sgd, whole

model = models.llama(2)
engine = engine_for(model, sgd(model))
engine.backward(engine(**on_device(models.tokens(RANK))).loss)
engine.step()
expected = whole(model)
if RANK == 0:
    torch.save(expected, "expected.pt")
    model.save_pretrained("model")
    engine.save_checkpoint("checkpoint")
