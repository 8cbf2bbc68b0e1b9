"""The step is where the script takes it."""

import models
import pytest
import torch
from harness import RANK, RANKS, ours, refused, said, start_anew, whole
from loops import Net, adamw, assert_same, config_for, sgd, sharded, steps
from transformers import Trainer, TrainerCallback, TrainingArguments

pytestmark = pytest.mark.ranks({})


def never_steps(job):
    for batch in range(4):
        job.backward(batch)
        job.optimizer.zero_grad()


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_script_that_leaves_the_step_to_accelerate_is_stopped_and_the_setting_works(stage):
    never_steps(job := sharded(stage=stage, step="auto"))
    with refused("saves and has never called optimizer.step()", "--set optimizer_step=backward"):
        job.accelerator.save_state("untrained")
    assert_same(never_steps, plain_loop=lambda job: steps(job, 4), stage=stage, step="backward")


def test_it_is_stopped_at_its_end_at_the_latest(monkeypatch):
    never_steps(job := sharded(step="auto"))
    job.accelerator.free_memory()
    monkeypatch.setattr(ours("runtime.ranks"), "end_job", (ends := []).append)
    ours("step.step").script_has_ended()
    assert len(ends) == 1 and "has ended and has never called" in str(ends[0])
    start_anew({})


def test_a_script_that_only_measures_gradients():
    job = sharded(step="auto")
    before = whole(job.model)
    job.backward(0)
    assert job.model.head.weight.grad.square().sum() > 0
    job.optimizer.zero_grad()
    job.accelerator.save_state("measured")
    torch.testing.assert_close(whole(job.model), before)


def test_a_wrapper_sets_the_rate_and_steps_after_several_backwards():
    def loop(job):
        for batch in range(4):
            job.backward(batch)
            if batch % 2:
                job.optimizer.param_groups[0]["lr"] = 0.001 * batch
                job.optimizer.step()
                job.optimizer.zero_grad()

    assert assert_same(loop, adamw, step="auto").engine.global_steps == 2


@pytest.mark.parametrize("stage", [2, 3])
def test_the_scripts_own_backward_and_optimizer(stage):
    def loop(job):
        steps(job, 1)
        for batch in 1, 2:
            job.backward(batch) if job.is_plain else job.engine(batch * RANKS + RANK).backward()
            job.built.step()
            job.built.zero_grad()

    assert assert_same(loop, stage=stage, step="auto").engine.global_steps == 3


def test_its_own_backward_with_accumulation_stops():
    job = sharded(gradient_accumulation_steps=2)
    job.engine(0).backward()
    with refused("loss.backward() of the script's own", "accelerator.backward(loss)"):
        job.optimizer.step()


def test_gradients_that_no_backward_has_made_stop():
    job = sharded(stage=2)
    job.model.head.bias.grad = torch.ones_like(job.model.head.bias)
    with refused("no backward since the last step"):
        job.optimizer.step()


def test_a_second_model_of_one_accelerator_stops():
    job, model = sharded(), Net()
    engine, optimizer = job.accelerator.prepare(model, *sgd(model))
    job.accelerator.backward(engine(0))
    with refused("second model of one Accelerator", "an Accelerator of its own"):
        optimizer.step()


def test_an_optimizer_that_is_prepared_without_its_model_stops():
    job = sharded()
    with refused("an optimizer without its model"):
        job.accelerator.prepare(*sgd(job.model))


def test_the_accumulation_may_change_in_mid_run():
    def loop(job):
        steps(job, 1)
        if not job.is_plain:
            job.accelerator.gradient_accumulation_steps = 2
        for batch in 1, 2:
            if job.is_plain:
                job.backward(batch, 0.5)
            else:
                with job.accelerator.accumulate(job.engine):
                    job.backward(batch)
        job.optimizer.step()

    assert_same(loop)


AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}, "step": "auto"}


@pytest.mark.parametrize("by_torch", [False, True])
def test_where_only_deepspeed_can_clip_the_config_needs_the_scripts_limit(by_torch):
    def loop(job):
        job.backward(0)
        (torch.nn.utils.clip_grad_norm_ if by_torch else job.clip)(job.model.parameters(), 0.05)
        job.optimizer.step()

    with refused("only DeepSpeed can", "--set deepspeed.gradient_clipping=0.05"):
        loop(sharded(clipping=None, **AUTOCAST))
    assert_same(loop, clipping=0.05, tolerance=0.02, **AUTOCAST)


def test_where_the_backward_has_stepped_a_later_rate_stops():
    def loop(job):
        job.backward(0)
        job.optimizer.param_groups[0]["lr"] = 0.01
        job.optimizer.step()

    with refused("the backward has taken the step", "--set optimizer_step=script"):
        loop(sharded(**AUTOCAST))
    assert_same(loop, tolerance=0.02, **AUTOCAST | {"step": "script"})


def trainer(kind=Trainer, callbacks=(), **arguments):
    options = {"max_steps": 2, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments("timing", per_device_train_batch_size=1, **options, **arguments)
    rows = [dict.fromkeys(["input_ids", "labels"], models.numbered_row(n)) for n in range(8)]
    return kind(models.llama(1), arguments, train_dataset=rows, callbacks=list(callbacks))


def test_a_trainers_callback_comes_before_the_step():
    class Mask(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            model.lm_head.weight.grad.zero_()

    start_anew(config_for(step="auto"))
    job = trainer(callbacks=[Mask()], learning_rate=0.01)
    before = whole(job.model)
    job.train()
    moved = {name for name, value in whole(job.model).items() if not value.equal(before[name])}
    assert moved == before.keys() - {"lm_head.weight"}


def test_the_configs_scheduler_and_the_scripts_are_a_conflict(capsys):
    class TwoRates(Trainer):
        def create_optimizer(self, *_):
            first, *rest = self.model.parameters()
            self.optimizer = torch.optim.AdamW([{"params": [first], "lr": 0.1}, {"params": rest}])
            return self.optimizer

    config = config_for(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}})
    start_anew(config)
    words = "lr_scheduler_type=cosine", "groups' own rates", "take `sch", "scheduler.type=WarmupLR"
    with refused(*words):
        trainer(TwoRates, lr_scheduler_type="cosine").train()
    start_anew(config, "deepspeed.scheduler.type=WarmupLR")
    trainer(TwoRates, lr_scheduler_type="cosine").train()
    assert said(capsys, "scheduler WarmupLR runs in place of")


def test_and_so_are_their_optimizers_unless_they_are_the_same():
    config = config_for(optimizer={"type": "AdamW", "params": {"torch_adam": True, "lr": "auto"}})
    start_anew(config)
    with refused("optimizer AdamW", "would run in place of optim=sgd"):
        trainer(optim="sgd").train()
    start_anew(config)
    assert trainer(optim="adamw_torch").train().global_step == 2
