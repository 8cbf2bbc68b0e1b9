"""One process builds, trains and drops many models."""

import gc
import weakref

import deepspeed
import models
import pytest
import torch
from accelerate import Accelerator
from harness import on_device, ours, sgd, start_anew, whole
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.jobs import COMPILED, RELEASING

pytestmark = pytest.mark.ranks({})
ROWS = [{"input_ids": row, "labels": row} for row in map(models.numbered_row, range(16))]
CONFIGS = {
    "stage 0": {},
    "stage 2": {"deepspeed": {"zero_optimization": {"stage": 2}}},
    "stage 3": {"deepspeed": {"zero_optimization": RELEASING}},
    "compiled, with a budget": COMPILED | {"memory_budget": "auto"},
}


def arguments(**options):
    return TrainingArguments("many", max_steps=2, save_strategy="no", report_to=[], **options)


def tiny():
    return AutoModelForCausalLM.from_config(models.llama(2).config)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_fold_is_freed_before_the_next_is_built(config):
    def fold():
        options = arguments(per_device_train_batch_size=2, gradient_accumulation_steps=2)
        model = models.checkpointed(tiny())
        Trainer(model, options, train_dataset=ROWS).train()
        return [weakref.ref(each) for each in (*model.modules(), *model.parameters())]

    start_anew(config)
    first = fold()
    second = fold()
    assert not any(reference() is not None for reference in first)
    gc.collect()
    assert not any(reference() is not None for reference in second)


@pytest.mark.ranks(CONFIGS["stage 3"])
def test_a_search_over_the_rate_and_the_batch_size():
    trials = [(0.001, 1), (0.1, 2)]
    trainer = Trainer(
        model_init=tiny,
        args=arguments(per_device_train_batch_size=1, lr_scheduler_type="constant"),
        train_dataset=ROWS,
        eval_dataset=ROWS,
    )
    seen = []

    def space(trial):
        rate, size = trials[trial.number]
        return {
            "learning_rate": trial.suggest_float("learning_rate", rate, rate),
            "per_device_train_batch_size": trial.suggest_int(
                "per_device_train_batch_size", size, size
            ),
        }

    def objective(metrics):
        engine = trainer.deepspeed
        seen.append((engine.get_lr()[0], engine.train_micro_batch_size_per_gpu()))
        return metrics["eval_loss"]

    trainer.hyperparameter_search(space, objective, n_trials=2, backend="optuna")
    assert seen == trials


def test_two_models_share_the_group_of_zero_plus_plus(monkeypatch):
    monkeypatch.setattr(deepspeed.utils.groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None)
    start_anew({"deepspeed": {"zero_optimization": RELEASING | {"zero_hpz_partition_size": 2}}})
    accelerator = Accelerator()
    model, reference = tiny(), tiny()
    before = whole(model)
    engine, optimizer = accelerator.prepare(model, sgd(model))
    accelerator.backward(engine(**on_device(models.tokens(0))).loss)
    optimizer.step()
    groups = {next(each.parameters()).ds_zero_param_process_group for each in (model, reference)}
    assert len(groups) == 1 and None not in groups
    assert not torch.equal(whole(model)["lm_head.weight"], before["lm_head.weight"])
    ours("integration.engine").retire(engine)
