"""Whatever calls a script makes, a backward finds its blocks whole, and leaves few so."""

import pytest
import torch
from harness import parity
from models import Net, vectors

ZERO = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
FRUGAL = ZERO | {"stage3_prefetch_bucket_size": 0}
pytestmark = pytest.mark.ranks({"deepspeed": {"zero_optimization": FRUGAL}})


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_second_call_before_the_backward_keeps_no_block_whole(with_gradients):
    model, whole = Net(layers=6), []
    weights = [next(block.parameters()) for block in model.blocks]

    def count(_):
        whole.append(sum(weight.ds_status.name != "NOT_AVAILABLE" for weight in weights))

    def loss(called, batch):
        x = batch["x"].clone().requires_grad_()
        if hasattr(called, "module"):
            x.register_hook(count)
        own = called(x)
        with torch.set_grad_enabled(with_gradients):
            other = called(batch["x"].flip(1).requires_grad_())
        return own - 0.5 * other

    assert parity(model, vectors, loss=loss).error < 1e-4
    assert len(whole) == 3 and max(whole) <= 2


def test_the_loss_uses_only_what_an_earlier_hook_has_kept():
    model, kept = Net(layers=3), []
    model.blocks[1].register_forward_hook(lambda module, args, output: kept.append(output))

    def loss(called, batch):
        called(**batch)
        return kept.pop().square().mean()

    assert parity(model, vectors, loss=loss).error < 1e-4
