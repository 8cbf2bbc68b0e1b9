"""The job's own backend connects the ranks, and the link for a lone rank cannot."""

import os
import sys

import deepspeed
import models
from harness import RANK, engine_for, sgd, train

deepspeed.init_distributed()
connect = sys.modules["_mylaunch.tensors.side_group"].connect


def on_a_missing_interface(*args):
    before, os.environ["GLOO_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"], "missing0"
    try:
        return connect(*args)
    finally:
        os.environ["GLOO_SOCKET_IFNAME"] = before


sys.modules["_mylaunch.tensors.side_group"].connect = on_a_missing_interface
model = models.llama(2)
train(engine_for(model, sgd(model)), models.tokens(RANK))
model.save_pretrained("together")
if RANK == 0:
    print("trained and saved together", file=sys.stderr)
    model.save_pretrained("alone")
