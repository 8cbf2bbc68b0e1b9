"""Wherever a save is cut off, what is left loads as one whole save."""

import itertools
import os
from functools import partial
from pathlib import Path

import models
import pytest
import torch
import transformers
from harness import distance, engine_for, sgd, start_anew, train, whole
from loops import adamw, config_for, sharded, steps

pytestmark = pytest.mark.ranks({}, count=1)


class Killed(BaseException):
    pass


def with_a_scheduler(model):
    [optimizer] = adamw(model)
    return [optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def save_until(save, operations, monkeypatch):
    """Whether the save has ended. After the kill, no clean-up changes a file either."""
    count = itertools.count()

    def counted(original):
        def operation(*args, **kwargs):
            if next(count) >= operations:
                raise Killed
            return original(*args, **kwargs)

        return operation

    with monkeypatch.context() as patch:
        for name in "rename", "replace", "link", "unlink", "rmdir":
            patch.setattr(os, name, counted(getattr(os, name)))
        patch.setattr(torch, "save", counted(torch.save))
        try:
            save()
        except Killed:
            return False
    return True


def into_one_folder(job, folder):
    return partial(job.accelerator.save_state, folder), partial(job.accelerator.load_state, folder)


def into_a_folder_for_each_step(job, folder):
    return (
        lambda: job.accelerator.save_state(f"{folder}/step-{job.engine.global_steps}"),
        lambda: job.accelerator.load_state(max(Path(folder).glob("step-*"))),
    )


def with_automatic_names(job, folder):
    project = job.accelerator.project_configuration

    def named(method):
        vars(project).update(automatic_checkpoint_naming=True, total_limit=1, project_dir=folder)
        try:
            method()
        finally:
            project.automatic_checkpoint_naming = False

    return partial(named, job.accelerator.save_state), partial(named, job.accelerator.load_state)


def by_the_engine(job, folder):
    scheduler = job.objects[1]
    return (
        lambda: job.engine.save_checkpoint(folder, "tag", {"own": scheduler.state_dict()}),
        lambda: scheduler.load_state_dict(job.engine.load_checkpoint(folder)[1]["own"]),
    )


@pytest.mark.parametrize(
    "way", [into_one_folder, into_a_folder_for_each_step, with_automatic_names, by_the_engine]
)
def test_a_checkpoint_resumes_as_the_unbroken_run(way, monkeypatch):
    job, resumed_at = sharded(with_a_scheduler), []
    scheduler = job.objects[1].scheduler
    steps(job, 1)
    job.accelerator.save_state(start := f"start-{way.__name__}")
    steps(job, 3, first=1)
    expected = whole(job.model)
    for operations in itertools.count():
        job.accelerator.load_state(start)
        save, load = way(job, f"{way.__name__}-{operations}")
        save()
        steps(job, 1, first=1)
        has_ended = save_until(save, operations, monkeypatch)
        load()
        resumed_at.append(step := scheduler.last_epoch)
        steps(job, 4 - step, first=step)
        torch.testing.assert_close(whole(job.model), expected)
        if has_ended:
            break
    assert resumed_at == sorted(resumed_at) and resumed_at.count(1) > 1 and step == 2
    assert not list(Path(f"{way.__name__}-{operations}").rglob(".*"))


@pytest.mark.parametrize("sizes", [("9KB", "9KB"), ("1GB", "9KB"), ("9KB", "1GB")])
def test_a_saved_model_is_the_old_one_or_the_new(sizes, monkeypatch):
    start_anew(config_for())
    engine = engine_for(model := models.llama(1), sgd(model))
    for operations in itertools.count():
        model.save_pretrained(folder := f"model-{sizes}-{operations}", max_shard_size=sizes[0])
        old = whole(model)
        train(engine, models.tokens(0), steps=1)
        save = partial(model.save_pretrained, folder, max_shard_size=sizes[1])
        has_ended = save_until(save, operations, monkeypatch)
        found = whole(transformers.LlamaForCausalLM.from_pretrained(folder))
        assert not distance(found, whole(model)) or not (has_ended or distance(found, old))
        if has_ended:
            break
    assert operations > 3 and not list(Path(folder).glob(".*"))


def test_a_trainer_resumes_as_the_unbroken_run(monkeypatch):
    def run(folder, resume=False):
        start_anew(config_for(clipping=None))
        options = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1, "report_to": []}
        arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=1, **options)
        rows = [{"input_ids": row, "labels": row} for row in models.tokens(0)["input_ids"]] * 3
        trainer = transformers.Trainer(models.llama(1), arguments, train_dataset=rows)
        last = transformers.trainer_utils.get_last_checkpoint(folder) if resume else None
        return trainer, partial(trainer.train, last)

    trainer, unbroken = run("unbroken")
    unbroken()
    expected = whole(trainer.model)
    for operations in itertools.count(1, 4):
        if save_until(run(folder := f"trainer-{operations}")[1], operations, monkeypatch):
            break
        trainer, resumed = run(folder, resume=True)
        resumed()
        torch.testing.assert_close(whole(trainer.model), expected)
    assert operations > 20
