"""What goes past the one engine's step gives plain torch's result, or stops and says why."""

import copy

import deepspeed
import pytest
import torch
from harness import DEVICE, engine_for, refused, said, start_anew, whole
from loops import assert_same, config_for, sharded, steps
from torch import nn

pytestmark = pytest.mark.ranks({})
both_stages = pytest.mark.parametrize("stage", [2, 3])


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))

    def forward(self, x):
        return self.blocks(x)


def noise(seed):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def with_loss(loss_of, count=3):
    def loop(job):
        model, backward = job.model, torch.Tensor.backward
        if not job.is_plain:
            model, backward = job.engine, job.accelerator.backward
        for batch in range(count):
            backward(loss_of(model, noise(batch), backward))
            job.optimizer.step()
            job.optimizer.zero_grad()

    return loop


def adversarial(model, x, _):
    [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    return model(x.detach() + slope).square().sum()


def with_a_penalty(model, x, _):
    output = model(x.requires_grad_()).sum()
    return output + torch.autograd.grad(output, x, create_graph=True)[0].square().sum()


def by_a_weights_gradient(model, x, _):
    loss = model(x).sum()
    return loss / torch.autograd.grad(loss, next(model.parameters()), retain_graph=True)[0].norm()


def nested(model, x, backward):
    inner, output = model(2 * x).sum(), model(x)
    output.register_hook(lambda _: backward(inner))
    return output.sum()


@pytest.mark.parametrize(
    ("loss", "stage"),
    [(adversarial, 2), (adversarial, 3), (with_a_penalty, 2), (by_a_weights_gradient, 2)],
)
def test_autograd_grad(loss, stage):
    assert_same(with_loss(loss), build=Layers, stage=stage)


@pytest.mark.parametrize(
    ("loss", "stage", "words"),
    [
        (by_a_weights_gradient, 3, ["gradient of blocks.0.0.weight", "stage=2"]),
        (with_a_penalty, 3, ["create_graph", "stage=2"]),
        (nested, 2, ["begins inside another"]),
        (nested, 3, ["begins inside another"]),
    ],
)
def test_a_backward_that_cannot_work(loss, stage, words):
    with refused("test_stops.py", *words):
        with_loss(loss)(sharded(build=Layers, stage=stage))


@both_stages
def test_a_loss_runs_through_another_engines_model(stage):
    def train(generator, critic, update):
        for seed in range(3):
            critic.zero_grad()
            fake = generator(noise(seed)).detach()
            update(critic, (critic(noise(9)) - 1).square().mean() + critic(fake).square().mean())
            generator.zero_grad()
            update(generator, (critic(generator(noise(seed))) - critic(noise(8))).square().mean())

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    start_anew(config_for(stage))
    pair = [Layers(), Layers()]
    plain = [copy.deepcopy(model).to(DEVICE) for model in pair]
    train(*plain, lambda model, loss: (loss.backward(), sgd(model).step()))
    engines = [engine_for(model, sgd(model)) for model in pair]
    train(*engines, lambda engine, loss: (engine.backward(loss), engine.step()))
    torch.testing.assert_close(list(map(whole, pair)), list(map(whole, plain)))


@pytest.mark.parametrize(("stage", "place"), [(2, "blocks"), (3, "blocks"), (3, "blocks.0")])
def test_a_module_that_is_added_later(stage, place):
    job = sharded(build=Layers, stage=stage)
    late = nn.Linear(8, 8).to(DEVICE)
    job.model.get_submodule(place).append(late)
    own = torch.optim.SGD(late.parameters(), lr=0.1)
    with refused(f"{place}.2.", "added after"):
        for _ in range(2):
            with_loss(lambda model, x, _: model(x).sum(), 1)(job)
            own.step()


@both_stages
def test_set_(stage):
    def loop(job):
        steps(job, 2)
        with torch.no_grad():
            job.model.head.weight.set_(torch.eye(5, 7, device=DEVICE))
        steps(job, 2, 2)

    assert_same(loop, stage=stage)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: weight.set_(torch.zeros(35, device=DEVICE).untyped_storage(), 0, (5, 7)),
        lambda weight: torch.from_dlpack(weight.detach()).zero_(),
    ],
)
def test_a_write_that_goes_past_torch(write):
    job = sharded()
    with refused("head.weight", "weight.data.copy_"):
        with torch.no_grad():
            write(job.model.head.weight)
        steps(job, 1)


@both_stages
@pytest.mark.parametrize("of", ["model", "engine"])
def test_a_copy_is_a_plain_model_and_can_be_an_average(stage, of):
    def loop(job):
        steps(job, 1)
        teacher = copy.deepcopy(getattr(job, of, job.model)).requires_grad_(False)
        for batch in 1, 2:
            steps(job, 1, batch)
            for mean, weight in zip(teacher.parameters(), job.model.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.5)
        assert not any(hasattr(part, "ds_id") for part in teacher.head.modules())
        return teacher(7)

    assert_same(loop, stage=stage)


def test_init_keeps_a_buffers_values_or_says_that_it_does_not(capsys):
    class Tables(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.gain = nn.Parameter(torch.full((8,), 0.1))
            self.register_buffer("given", torch.tensor([0.1] * 8))
            self.register_buffer("filled", torch.zeros(8).add_(0.1))

        def forward(self, x):
            return super().forward(x * self.given)

    start_anew(config_for() | {"mixed_precision": "bf16"})
    with deepspeed.zero.Init():
        model = Tables()
    assert model.given.cpu().equal(torch.tensor([0.1] * 8)) and model.gain.dtype == torch.bfloat16
    assert said(capsys, "Tables.filled in torch.bfloat16")
    with pytest.raises(RuntimeError, match="buffer_dtype=bf16"):
        engine_for(model)(noise(0).bfloat16())


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy shares only a CPU's memory")
def test_a_write_through_numpy_below_stage_3():
    def loop(job):
        steps(job, 1)
        job.model.head.weight.detach().numpy()[0] = 0
        steps(job, 1, 1)

    assert_same(loop, stage=2)
