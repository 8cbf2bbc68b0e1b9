"""A checkpointed block's recompute is compiled as its forward is, and gives what that gave."""

from concurrent.futures import ThreadPoolExecutor

import models
import pytest
import torch
import torch._functorch.config
from harness import DEVICE, compile_counts, engine_for, on_device, parity, refused, sgd, start_anew
from models import Net, vectors
from torch import nn
from torch._dynamo.comptime import comptime
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tests.jobs import COMPILED

pytestmark = pytest.mark.ranks(COMPILED, count=1)


@pytest.fixture(autouse=True)
def _with_eagers_random_numbers():
    """On CUDA, a compiled checkpoint would draw from generators of its own."""
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        yield


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(x: torch.Tensor, amount: float) -> torch.Tensor:
    """A factor for each element. Nothing in its name or its tags says that it may draw."""
    return 1 + amount * torch.rand_like(x) if amount else torch.ones_like(x)


jitter.register_fake(lambda x, amount: torch.empty_like(x))


@torch.compiler.allow_in_graph
def hidden_jitter(x, amount):
    return jitter(x, amount)


def checkpointing(inner):
    class Block(models.Block):
        def forward(self, x):
            return checkpoint(lambda x: inner(self.plain(x)), x, use_reentrant=False)

        plain = models.Block.forward

    return Block


def seeded_loss(model, batch):
    torch.manual_seed(0)
    return model(**batch)


def each_in_a_checkpoint(blocks, x, reentrant=False):
    for block in blocks:
        x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
    return x


@pytest.mark.parametrize("op", [jitter, hidden_jitter], ids=["op", "function"])
@pytest.mark.parametrize("nested", [False, True])
def test_an_op_that_draws_without_saying_so(op, nested):
    block = checkpointing(lambda x: x * op(x.detach(), -0.9 + nested / 10))
    model = Net(*[each_in_a_checkpoint] * nested, block=block, layers=3)
    assert parity(model, vectors, loss=seeded_loss).error < 1e-4


def test_one_that_draws_nothing_stays_in_the_graph_beside_torchs_dropout():
    block = checkpointing(lambda x: dropout(x * jitter(x.detach(), 0.0), 0.2))
    result = parity(Net(block=block, layers=3), vectors, loss=seeded_loss)
    assert (result.breaks, result.warnings, result.compiled) == (0, [], ["3 x Block"])
    assert result.error < 1e-4


def test_a_frozen_block_with_a_checkpoint():
    """Attention counts as random, like dropout."""

    def attend(x):
        return dropout(scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0], 0.2)

    model = Net(block=checkpointing(attend), layers=3)
    model.blocks[:2].requires_grad_(False)
    result = parity(model, vectors, loss=seeded_loss)
    assert result.error < 1e-4
    assert result.compiled == ["3 x Block"]


class Decays(models.Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        return super().forward(x) * self.scale.mul_(0.8).clone()


def test_a_buffer_that_the_forward_changes_and_then_uses():
    assert parity(Net(block=Decays, layers=2), vectors).error < 1e-4


limits = set()


def note_the_limit(_):
    limits.add(torch._dynamo.config.recompile_limit)


class Numbered(models.Block):
    def forward(self, x):
        comptime(note_the_limit)
        return super().forward(x) / (self.layer_idx + 1)


def numbered(*call):
    model = Net(*call, block=Numbered, layers=6)
    for number, block in enumerate(model.blocks):
        block.layer_idx = number
    return model


def test_a_recompute_is_compiled_with_the_scripts_settings_and_ours():
    """On a GPU it is compiled on autograd's thread."""
    model = numbered(lambda *args: each_in_a_checkpoint(*args, reentrant=True))
    limits.clear()
    with torch._dynamo.config.patch(recompile_limit=37):
        result = parity(model, vectors)
    assert result.error < 1e-4
    assert result.graphs <= 3
    assert limits == {37}


def test_a_call_from_a_thread_of_the_scripts():
    model = numbered()
    engine = engine_for(model, sgd(model))

    @torch.no_grad()
    def evaluate():
        if DEVICE != "cpu":
            torch.cuda.set_device(DEVICE)
        engine(**on_device(vectors(0)))

    ThreadPoolExecutor().submit(evaluate).result(200)
    assert compile_counts()["graphs"] == 1


@torch.library.custom_op("recompute::with_noise", mutates_args=())
def with_noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


with_noise.register_fake(torch.empty_like)
with_noise.register_autograd(lambda ctx, gradient: gradient)


def test_two_draws_of_a_custom_op_are_not_merged():
    from torch._functorch.compile_utils import fx_graph_cse
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda x: with_noise(x.sin()) - with_noise(x.sin()))(torch.ones(3))
    names = [str(node.target) for node in fx_graph_cse(traced.graph).nodes]
    assert sum("with_noise" in name for name in names) == 2
    assert sum("sin" in name for name in names) == 1


class Scaled(nn.Linear):
    """Eager code saves a clone of its buffer, so a later change to that does no harm."""

    def __init__(self, renews):
        super().__init__(4, 4)
        self.renews = renews
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        if self.renews:
            self.scale = self.scale * 0.8
        return super().forward(x) * self.scale.clone()


def with_a_later_change(model, batch):
    loss = model(batch["x"]).square().mean()
    for layer in getattr(model, "module", model):
        layer.scale.fill_(1)
    return loss


def parity_of_scaled(*overrides, renews):
    start_anew({}, *overrides)
    model = nn.Sequential(*(Scaled(renews) for _ in range(3)))
    return parity(model, lambda _: {"x": torch.ones(2, 4)}, loss=with_a_later_change).error


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_buffer_that_a_graph_has_made_may_change_before_the_backward(backend):
    assert parity_of_scaled(f"dynamo.backend={backend}", renews=True) < 1e-4


def test_any_other_change_before_the_backward_stops_with_a_way_out():
    with refused("The backward at", "eager_blocks=[Sequential]"):
        parity_of_scaled("dynamo.backend=aot_eager", renews=False)
    assert (
        parity_of_scaled("dynamo.backend=aot_eager", "eager_blocks=[Sequential]", renews=False)
        < 1e-4
    )
