"""What a script does to its optimizer or its backward in mid-run holds, or stops the job."""

import collections
import functools
import io

import pytest
import torch
from harness import DEVICE, refused, start_anew
from loops import Net, Sharded, adamw, assert_same, config_for, sgd, sharded, steps
from torch import nn

pytestmark = pytest.mark.ranks({})
both_stages = pytest.mark.parametrize("stage", [2, 3])


def halfway(change):
    def loop(job):
        steps(job, 2)
        change(job)
        steps(job, 2, first=2)

    return loop


def two_groups(model):
    groups = [{"params": [w for w in model.parameters() if w.dim() == dim]} for dim in (2, 1)]
    return [torch.optim.AdamW(groups, lr=0.01, eps=1e-3)]


def a_new_optimizer(job, **options):
    job.objects = [torch.optim.AdamW(job.model.parameters(), lr=0.01, eps=1e-3, **options)]


RESETS = {
    "assigned": lambda job: setattr(job.optimizer, "state", collections.defaultdict(dict)),
    "built again": lambda job: job.built.__init__(job.model.parameters(), lr=0.01, eps=1e-3),
    "another optimizer": a_new_optimizer,
    "another, as on a GPU": functools.partial(a_new_optimizer, foreach=True),
}


@pytest.mark.parametrize("reset", RESETS)
@both_stages
def test_a_reset_of_state_that_was_never_read(stage, reset):
    assert_same(halfway(RESETS[reset]), adamw, stage=stage)


REGROUPINGS = {
    "a weight leaves": lambda groups: groups[0]["params"].pop(),
    "a weight moves": lambda groups: groups[1]["params"].append(groups[0]["params"].pop()),
    "reversed": list.reverse,
}


@pytest.mark.parametrize("regroup", REGROUPINGS)
def test_other_groups_stop(regroup):
    job = sharded(two_groups, stage=2)
    with refused("param_groups"):
        halfway(lambda job: REGROUPINGS[regroup](job.optimizer.param_groups))(job)


def test_a_group_that_leaves_stops():
    with refused("other groups of weights"):
        halfway(lambda job: job.optimizer.param_groups.pop())(sharded(two_groups, stage=2))


def test_a_setting_that_the_cpu_adam_lacks_stops():
    config = config_for(stage=2, offload=True)
    del config["deepspeed"]["zero_force_ds_cpu_optimizer"]
    start_anew(config)
    job = Sharded(model := Net(), adamw(model))
    steps(job, 1)
    assert all(map(torch.is_tensor, job.optimizer.state[model.head.bias].values()))
    job.optimizer.param_groups[0]["maximize"] = True
    with refused("maximize", "zero_force_ds_cpu_optimizer=false"):
        steps(job, 1)


def normalizing(step):
    @functools.wraps(step)
    def patched(optimizer):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad.div_(weight.grad.norm())
        return step(optimizer)

    return patched


def test_a_patched_class_takes_the_general_path_or_stops(monkeypatch):
    earlier = sharded(stage=0)
    monkeypatch.setattr(torch.optim.SGD, "step", normalizing(torch.optim.SGD.step))
    with refused("SGD.step was replaced"):
        steps(earlier, 1)
    assert_same(steps)


class Zeroing(torch.optim.Optimizer):
    def step(self):
        for number, weight in enumerate(self.param_groups[0]["params"]):
            weight.data.sub_(0.1 * weight.grad)
            weight.grad = weight.grad.mul_(0.5) if number % 2 else None


@both_stages
def test_an_optimizer_that_changes_or_drops_its_gradients(stage):
    def loop(job):
        for batch in range(3):
            job.backward(batch)
            job.optimizer.step()

    assert_same(loop, lambda model: [Zeroing(model.parameters(), {"lr": 1})], stage=stage)


def test_a_checkpoint_has_the_scripts_own_entries_of_the_state():
    job = sharded(adamw)
    steps(job, 1)
    job.optimizer.state["warm-up"] = {"left": 3}
    job.accelerator.save_state("own-entries")
    resumed = sharded(adamw)
    resumed.accelerator.load_state("own-entries")
    assert resumed.optimizer.state["warm-up"] == {"left": 3}


@pytest.mark.parametrize("stage", [0, 3])
def test_a_layer_that_is_frozen_for_the_last_micro_batch(stage):
    def loop(job):
        for batch in range(2):
            job.model.blocks[1].requires_grad_(True)
            if not job.is_plain:
                job.accelerator.sync_gradients = False
            job.backward(2 * batch)
            job.model.blocks[1].requires_grad_(False)
            if not job.is_plain:
                job.accelerator.sync_gradients = True
            job.backward(2 * batch + 1)
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(loop, stage=stage)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_backward_past_the_engine_stops_the_training(stage):
    job = sharded(stage=stage)
    job.backward(0)
    with refused("test_changes_in_mid_run.py", "accelerator.backward"):
        job.model(1).backward()
        job.optimizer.step()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_way_out_and_backwards_that_reach_no_weight(stage):
    def loop(job):
        backward = torch.Tensor.backward if job.is_plain else job.accelerator.backward
        for batch in range(2):
            backward(torch.ones(2, device=DEVICE, requires_grad=True).sum())
            job.backward(batch)
            scale = torch.ones((), device=DEVICE, requires_grad=True)
            ((job.model if job.is_plain else job.engine)(7) * scale).backward(inputs=[scale])
            backward(job.model(9).view(1), gradient=scale.grad.view(1))
            job.optimizer.step()
            (job.model if job.is_plain else job.engine).zero_grad(set_to_none=bool(batch))

    assert_same(loop, stage=stage)


def test_backwards_that_deepspeed_lacks_stop():
    job = sharded(stage=2)
    with refused("create_graph", "torch.autograd.grad"):
        job.accelerator.backward(job.engine(0), create_graph=True)
    with refused("a constant", "multiply its loss by 0"):
        job.accelerator.backward(torch.zeros((), requires_grad=True))
    with refused("prepared already"):
        job.accelerator.prepare(job.engine, job.optimizer)


def with_a_part(part):
    def build():
        model = Net()
        model.part = part()
        return model

    return build


def sharing_memory():
    model = Net().to(DEVICE)
    model.spare.weight.data = model.head.weight.data
    return model


UNFIT = {
    "no weight of the model": (
        Net,
        lambda model: [torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(2))])],
    ),
    "complex": (with_a_part(lambda: nn.Parameter(torch.ones(2, dtype=torch.cfloat))), sgd),
    "sparse=False": (with_a_part(lambda: nn.Embedding(3, 2, sparse=True)), sgd),
    "in the same memory": (sharing_memory, sgd),
}


@pytest.mark.parametrize("cause", UNFIT)
def test_weights_that_zero_cannot_train_stop(cause):
    build, objects = UNFIT[cause]
    with refused(cause):
        sharded(objects, build)


def test_a_weight_with_other_strides():
    def build():
        model = Net()
        model.head.weight.data = model.head.weight.data.T.contiguous().T
        return model

    assert_same(steps, build=build)


def test_a_whole_model_is_pickled_below_stage_3():
    job = sharded(stage=2)
    steps(job, 1)
    torch.save(job.model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded(0) == job.model(0)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_grad_scaler_of_the_scripts_own(stage):
    def loop(job):
        scaler = torch.amp.GradScaler(torch.device(DEVICE).type, init_scale=64.0)
        for batch, factor in enumerate((1, float("inf"), 1)):
            job.backward(batch, scaler.scale(torch.tensor(float(factor), device=DEVICE)))
            scaler.step(job.optimizer), scaler.update(), job.optimizer.zero_grad()
        return scaler.get_scale()

    assert_same(loop, stage=stage)
