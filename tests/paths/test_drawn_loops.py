"""Drawn models and loops give plain torch's weights. `DRAWS=500` draws more than CI does."""

import os

import drawn
import pytest
import torch
from harness import RANK, parity, start_anew

# In 135 a block's input needs a gradient on only some ranks.
SEEDS = [*range(int(os.getenv("DRAWS", 40))), 135]


@pytest.mark.long
@pytest.mark.ranks
def test_drawn_loops():
    for seed in SEEDS:
        draw = drawn.draw(seed)
        assert error_of(draw) < 1e-4, (seed, draw)


def error_of(draw):
    zero = {
        "stage": draw.stage,
        "stage3_param_persistence_threshold": draw.threshold,
        "stage3_max_reuse_distance": draw.reuse,
        "reduce_bucket_size": draw.bucket,
    }
    if draw.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    optional = ["tower"] if draw.optional else []
    start_anew({"optional_modules": optional, "deepspeed": {"zero_optimization": zero}})

    @torch.no_grad()
    def write(engine, plain):
        drawn.WRITES[draw.write](plain, plain.get_parameter(draw.written))
        if draw.writers == "all" or RANK == 0:
            drawn.WRITES[draw.write](engine.module, engine.module.get_parameter(draw.written))
        torch.distributed.barrier()

    return parity(
        drawn.Model(draw),
        lambda seed: {"seed": torch.tensor(seed)},
        loss=lambda model, batch: model(int(batch["seed"])),
        between=write,
        gradient_accumulation_steps=draw.accumulation,
        zero_force_ds_cpu_optimizer=False,
    ).error
