"""However a script spreads its objects over calls of `prepare`, it trains as under DDP or stops."""

from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import DummyOptim, DummyScheduler
from harness import RANK, RANKS, refused, said, start_anew
from loops import Net, assert_same, config_for, sgd, steps
from torch.optim.lr_scheduler import ExponentialLR

pytestmark = pytest.mark.ranks({})


def begin(config=None, **options):
    start_anew(config or config_for())
    model = Net()
    return Accelerator(**options), model, *sgd(model)


def train(accelerator, engine, optimizer, *schedulers, batches=4):
    for batch in range(batches):
        with accelerator.accumulate(engine):
            accelerator.backward(engine(batch))
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
            optimizer.zero_grad()
    return optimizer.param_groups[0]["lr"]


def test_a_scheduler_that_is_prepared_later_steps_for_each_rank_and_is_saved(capsys):
    accelerator, model, optimizer = begin(gradient_accumulation_steps=2)
    engine, optimizer = accelerator.prepare(model, optimizer)
    scheduler = accelerator.prepare(ExponentialLR(optimizer, 0.5))
    assert train(accelerator, engine, optimizer, scheduler) == 0.1 * 0.5 ** (2 * RANKS)
    accelerator.save_state("scheduled")
    train(accelerator, engine, optimizer, scheduler)
    accelerator.load_state("scheduled")
    assert scheduler.state_dict()["last_epoch"] == 2 * RANKS

    accelerator.wait_for_everyone()
    if RANK == 0:
        Path("scheduled/scheduler.bin").unlink()
    accelerator.wait_for_everyone()
    accelerator.load_state("scheduled")
    assert said(capsys, "has no file for the ExponentialLR")


def test_two_schedulers_both_run():
    accelerator, model, optimizer = begin()
    schedulers = ExponentialLR(optimizer, 0.5), ExponentialLR(optimizer, 0.25)
    prepared = accelerator.prepare(model, optimizer, *schedulers)
    assert train(accelerator, *prepared, batches=1) == 0.1 * 0.125**RANKS


def test_a_scheduler_beside_the_configs_stops():
    accelerator, model, optimizer = begin(config_for(scheduler={"type": "WarmupLR", "params": {}}))
    engine, optimizer = accelerator.prepare(model, optimizer)
    with refused("both set the rate", "Take `scheduler` out"):
        train(accelerator, engine, optimizer, ExponentialLR(optimizer, 0.5))


def test_an_accumulation_that_is_set_before_prepare_holds():
    accelerator, model, optimizer = begin(gradient_accumulation_steps=2)
    accelerator.gradient_accumulation_steps = 4
    engine, optimizer = accelerator.prepare(model, optimizer)
    train(accelerator, engine, optimizer)
    assert engine.global_steps == 1


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("as_engine", [False, True])
def test_a_model_is_prepared_again_with_a_new_optimizer(stage, as_engine):
    def loop(job):
        steps(job, 2)
        job.optimizer = torch.optim.SGD(job.model.parameters(), 0.05)
        if not job.is_plain:
            model = job.engine if as_engine else job.model
            job.engine, job.optimizer = job.accelerator.prepare(model, job.optimizer)
        job.objects = [job.optimizer]
        steps(job, 2, first=2)

    assert_same(loop, stage=stage)


@pytest.mark.parametrize("method", ["prepare", "prepare_model"])
def test_a_model_that_was_prepared_without_its_optimizer_stops(method):
    accelerator, model, optimizer = begin()
    model = getattr(accelerator, method)(model)
    with refused("has no model that trains", "prepare(model, optimizer)"):
        train(accelerator, model, optimizer)


def test_a_second_model_is_named_as_the_cause_also_with_accumulation():
    accelerator, model, optimizer = begin(gradient_accumulation_steps=2)
    accelerator.prepare(model, optimizer)
    second = Net()
    with refused("second model of one Accelerator", "free_memory()"):
        train(accelerator, *accelerator.prepare(second, *sgd(second)))


def test_a_model_from_prepare_model_that_trains_stops():
    accelerator, model, optimizer = begin()
    accelerator.prepare_model(model)(0).backward()
    with refused("model from prepare_model", "accelerator.prepare."):
        optimizer.step()


def test_an_optimizer_for_a_tensor_of_no_model_accumulates_and_is_saved():
    accelerator, model, optimizer = begin(gradient_accumulation_steps=2)
    engine, optimizer = accelerator.prepare(model, optimizer)
    bias = torch.zeros((), device=accelerator.device, requires_grad=True)
    own = accelerator.prepare(torch.optim.SGD([bias], 1.0, momentum=0.5))

    def step():
        for batch in range(2):
            with accelerator.accumulate(engine):
                accelerator.backward(engine(batch) + bias)
                for each in optimizer, own:
                    each.step(), each.zero_grad()

    step()
    assert bias.item() == -1
    accelerator.save_state("two-optimizers")
    step()
    assert own.state[bias]["momentum_buffer"].item() == 1.5
    accelerator.load_state("two-optimizers")
    assert own.state[bias]["momentum_buffer"].item() == 1


def test_all_ranks_start_with_the_first_ranks_buffers():
    accelerator, model, optimizer = begin()
    model.register_buffer("features", torch.full((2, 3), RANK + 0.5).T)
    model.register_buffer("is_first", torch.tensor(RANK == 0))
    accelerator.prepare(model, optimizer)
    assert model.features.eq(0.5).all() and model.is_first


@pytest.mark.parametrize("stage", [1, 3])
def test_the_wrappers_inner_optimizer_is_the_scripts_and_has_zeros_attributes(stage):
    def loop(job):
        inner = getattr(job.optimizer, "optimizer", job.optimizer)
        assert job.is_plain or inner.overflow is False
        scheduler, calls = ExponentialLR(inner, 0.5), []
        inner.register_step_post_hook(lambda *_: calls.append(1))
        for batch in range(3):
            job.backward(batch)
            torch.nn.utils.clip_grad_norm_(inner.param_groups[0]["params"], 0.01)
            inner.step(), scheduler.step(), inner.zero_grad()
        return len(calls)

    assert_same(loop, stage=stage)


def with_dummies(optimizer, scheduler, *overrides, steps=None, **typed):
    adamw = {"type": "AdamW", "params": {"torch_adam": True, **optimizer}}
    start_anew(
        config_for(optimizer=adamw, scheduler={"type": "WarmupLR", "params": scheduler}), *overrides
    )
    model, accelerator = Net(), Accelerator()
    dummy = DummyOptim(model.parameters(), **typed)
    schedule = DummyScheduler(dummy, total_num_steps=100, warmup_num_steps=steps or 0)
    config = accelerator.prepare(model, dummy, schedule)[0].config
    return config["optimizer"]["params"] | config["scheduler"]["params"]


def test_what_is_typed_into_the_dummies_holds_or_is_a_conflict():
    peak = {"warmup_max_lr": "auto"}
    params = with_dummies({}, peak, lr=0.5, weight_decay=0.25)
    assert (params["lr"], params["warmup_max_lr"], params["weight_decay"]) == (0.5, 0.5, 0.25)
    assert with_dummies({"lr": 0.2}, peak)["warmup_max_lr"] == 0.2
    with refused("optimizer.params.lr has two values", "DummyOptim"):
        with_dummies({"lr": 0.2}, peak, lr=0.001)
    with refused("warmup_max_lr has two values"):
        with_dummies({"lr": "auto"}, {"warmup_max_lr": 0.2}, lr=0.5)
    with refused("warmup_num_steps has two values", "DummyScheduler"):
        with_dummies({"lr": 0.2}, peak | {"warmup_num_steps": 5}, steps=7)
    with refused("lr is auto, and nothing"):
        with_dummies({"lr": "auto"}, peak)
    params = with_dummies({}, peak, "deepspeed.optimizer.params.lr=0.2", lr=0.5)
    assert params["lr"] == params["warmup_max_lr"] == 0.2
