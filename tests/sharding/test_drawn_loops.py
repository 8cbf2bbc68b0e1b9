"""Drawn models and loops give plain torch's weights. `DRAWS=500` draws more than CI does."""

import os

import drawn
import pytest
import torch
from harness import RANK, RANKS, on_device, ours, parity, start_anew

# In 135 a block's input needs a gradient on only some ranks. In 177 a block's first checkpoint
# comes after the budget's measurements. In 380 the next forward changes a buffer that a graph made.
SEEDS = sorted({*range(int(os.getenv("DRAWS", 40))), 135, 177, 380})


@pytest.mark.long
@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=pytest.mark.ranks(count=3 if s % 4 == 2 else 2)) for s in SEEDS],
)
def test_drawn_loops(seed, monkeypatch):
    monkeypatch.setattr(ours("tuning.head"), "SMALLEST_VOCABULARY", 0)
    draw = drawn.draw(seed)
    if not draw.cpu_collectives:
        monkeypatch.setattr(ours("sharding.gloo"), "suits", lambda *_: False)
    assert error_of(draw) < 1e-4, draw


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
    config = {"optional_modules": optional, "deepspeed": {"zero_optimization": zero}}
    if draw.compiled:
        config["dynamo"] = {"backend": "aot_eager"}
    if draw.budget:
        config["memory_budget"] = "auto"
    start_anew(config)

    @torch.no_grad()
    def write(engine, plain):
        drawn.WRITES[draw.write](plain, plain.get_parameter(draw.written))
        if draw.writers == "all" or RANK == 0:
            drawn.WRITES[draw.write](engine.module, engine.module.get_parameter(draw.written))
        torch.distributed.barrier()
        for seed in range(
            3 if draw.samples == "on all ranks" or (draw.samples and not RANK) else 0
        ):
            labels = on_device(drawn.batch(seed))["labels"]
            found, expected = (model(seed, labels=labels)[0] for model in (engine, plain))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)

    return parity(
        drawn.Model(draw),
        drawn.batch,
        loss=drawn.loss_of(draw, RANKS),
        # A budget is spent only after the steps that are measured.
        steps=6 if draw.budget else 3,
        optimizer=drawn.optimizer_for(draw),
        before_step=drawn.before_the_step(draw),
        between=write,
        gradient_clipping=0.3 * (draw.clipping == "config"),
        gradient_accumulation_steps=draw.accumulation,
        zero_force_ds_cpu_optimizer=False,
    ).error
