"""A Trainer trains with the optimizer and the arguments that it would have without DeepSpeed."""

import gc
import weakref

import pytest
import torch
from harness import DEVICE, RANKS, distance, refused, start_anew, whole
from loops import Net, config_for
from transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.ranks({})
STEPS = 2


class OneBatch(Net):
    """All ranks have the same loss, so one plain model is the reference."""

    def forward(self, x, return_loss=True):
        return {"loss": super().forward(0)}


class Sums(Trainer):
    def training_step(self, model, inputs, *_):
        self.accelerator.backward(loss := model(**inputs)["loss"])
        return loss.detach()


def trainer(config, own=None, kind=Trainer, **arguments):
    start_anew(config | {"optimizer_step": "auto"})
    usual = {"max_grad_norm": 0, "learning_rate": 0.01, "adam_epsilon": 1e-3, "save_strategy": "no"}
    arguments = TrainingArguments(
        "own-optimizer",
        per_device_train_batch_size=1,
        max_steps=STEPS,
        report_to=[],
        disable_tqdm=True,
        **usual | arguments,
    )
    model, rows = OneBatch(), [{"x": torch.zeros(1)}] * 8 * RANKS
    return kind(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:RANKS],
        optimizers=own(model) if own else (None, None),
    )


def assert_trained_as(job, build, steps=STEPS, factor=1, limit=float("inf")):
    torch.manual_seed(0)
    model = OneBatch().to(DEVICE)
    start, (optimizer, scheduler) = whole(model), build(model)
    for _ in range(steps):
        (model(None)["loss"] * factor).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert distance(whole(job.model), whole(model)) / distance(whole(model), start) < 1e-4


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def adamw(rate):
    def build(model):
        optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-3, weight_decay=0)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n % 2 / STEPS)

    return build


def config_with_adamw(**more):
    params = {"torch_adam": True, "lr": "auto", "eps": "auto", "weight_decay": "auto"}
    return config_for(clipping="auto", optimizer={"type": "AdamW", "params": params}, **more)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_its_own_optimizer_and_scheduler_run_and_go_on_in_a_second_call(stage):
    job = trainer(config_for(stage), sgd)
    for calls in 1, 2:
        job.train()
        assert_trained_as(job, sgd, calls * STEPS)


@pytest.mark.parametrize("config", [config_for(), config_with_adamw()], ids=["its", "the configs"])
def test_a_second_call_keeps_the_state_and_frees_the_earlier_shards(config):
    job = trainer(config)
    job.train()
    earlier = weakref.ref(job.deepspeed.optimizer)
    job.train()
    assert_trained_as(job, adamw(0.01), 2 * STEPS)
    gc.collect()
    assert earlier() is None


def test_state_that_cannot_be_kept_stops_the_second_call():
    config = config_for(torch_autocast={"enabled": True, "dtype": "float16"})
    job = trainer(config)
    job.train()
    with refused("cannot move to a new engine", "trainer.optimizer = None"):
        job.train()
    job.optimizer = None
    assert job.train().global_step == STEPS


def test_and_so_does_state_that_the_best_checkpoint_has_replaced():
    each_step = {
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    job = trainer(config_for(), load_best_model_at_end=True, greater_is_better=True, **each_step)
    job.train()
    with refused("load_best_model_at_end has replaced", "trainer.optimizer = None"):
        job.train()


def test_the_configs_optimizer_and_its_own_are_a_conflict():
    with refused("optimizer AdamW", "in place of the Trainer's SGD"):
        trainer(config_with_adamw(), sgd).train()


def test_arguments_that_are_changed_before_train_hold():
    job = trainer(config_with_adamw(), max_grad_norm=1.0)
    job.args.max_grad_norm, job.args.learning_rate = 0.01, 0.05
    job.train()
    assert_trained_as(job, adamw(0.05), limit=0.01)


def test_its_accelerators_backward_does_not_divide_by_the_accumulation():
    job = trainer(config_for(), sgd, Sums, gradient_accumulation_steps=3)
    job.train()
    assert_trained_as(job, sgd, factor=3)


def test_one_set_of_arguments_serves_several_trainers():
    peak = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}
    job = trainer(config_for(2, scheduler={"type": "WarmupDecayLR", "params": peak}))
    job.evaluate()
    for steps in 3, 4:
        job.args.max_steps = steps
        job = Trainer(OneBatch(), job.args, train_dataset=job.train_dataset)
        assert job.train().global_step == job.deepspeed.lr_scheduler.total_num_steps == steps
        assert job.deepspeed.zero_optimization_stage() == 2


def test_an_evaluation_in_16_bits_does_not_change_the_training():
    with refused("would also train in bf16", "bf16=True"):
        trainer(config_for(), bf16_full_eval=True).train()


def test_arguments_hold_also_where_the_config_has_no_key_for_them():
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}
    job = trainer(config_with_adamw(scheduler=scheduler), adam_beta1=0.5, warmup_steps=2)
    job.train()
    assert tuple(job.optimizer.param_groups[0]["betas"]) == (0.5, 0.999)
    schedule = job.deepspeed.lr_scheduler
    assert (schedule.warmup_num_steps, schedule.max_lrs) == (2, [0.01])
