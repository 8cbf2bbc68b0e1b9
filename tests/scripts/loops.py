"""One loop, run by plain torch on the batches of all ranks and by accelerate on a rank's own."""

import copy

import torch
from accelerate import Accelerator
from harness import DEVICE, RANK, RANKS, distance, start_anew, whole
from torch import nn


class Net(nn.Module):
    """No size divides among two or three ranks. `spare` runs only when it is asked for."""

    def __init__(self):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 7)) for _ in range(3))
        self.blocks, self.head, self.spare = (
            nn.Sequential(*layers),
            nn.Linear(7, 5),
            nn.Linear(7, 5),
        )

    def forward(self, seed, spare=True):
        x = torch.randn(4, 7, generator=torch.Generator().manual_seed(seed))
        hidden = self.blocks(x.to(DEVICE, self.head.weight.dtype))
        output = self.head(hidden) + (self.spare(hidden) if spare else 0)
        return (output.float() - 1).square().mean()


class Plain:
    is_plain = True

    def __init__(self, model, objects):
        self.model, self.objects, self.optimizer = model, objects, objects[0]
        self.clip, self.built = nn.utils.clip_grad_norm_, objects[0]

    def backward(self, batch, factor=1, **options):
        for rank in range(RANKS):
            (self.model(batch * RANKS + rank, **options) * factor / RANKS).backward()


class Sharded:
    is_plain = False

    def __init__(self, model, objects, **options):
        self.accelerator = Accelerator(step_scheduler_with_optimizer=False, **options)
        self.engine, *self.objects = self.accelerator.prepare(model, *objects)
        self.model, self.optimizer, self.built = model, self.objects[0], objects[0]
        self.clip = self.accelerator.clip_grad_norm_

    def backward(self, batch, factor=1, **options):
        self.accelerator.backward(self.engine(batch * RANKS + RANK, **options) * factor)


def sgd(model):
    return [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)]


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)]


def config_for(stage=3, offload=False, clipping=0, step="script", **deepspeed):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero |= {"offload_optimizer": {"device": "cpu"}} if offload else {}
    deepspeed |= {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    deepspeed |= {} if clipping is None else {"gradient_clipping": clipping}
    return {"optimizer_step": step, "deepspeed": deepspeed}


def sharded(objects=sgd, build=Net, overrides=(), **config):
    start_anew(config_for(**config), *overrides)
    model = build()
    return Sharded(model, objects(model))


def assert_same(loop, objects=sgd, build=Net, tolerance=1e-4, plain_loop=None, **config):
    """`loop(job)` must end with the same weights, and return the same, in both jobs."""
    job = sharded(objects, build, **config)
    torch.manual_seed(0)
    model = build().to(DEVICE)
    start = copy.deepcopy(model.state_dict())
    expected, found = (plain_loop or loop)(Plain(model, objects(model))), loop(job)
    error = distance(whole(job.model), whole(model)) / distance(whole(model), start)
    assert error < tolerance, error
    if expected is not None:
        torch.testing.assert_close(
            found, expected, rtol=10 * tolerance, atol=tolerance / 10, check_dtype=False
        )
    return job


def steps(job, count=3, first=0):
    for batch in range(first, first + count):
        job.backward(batch)
        for each in job.objects:
            each.step()
            getattr(each, "zero_grad", lambda: None)()
