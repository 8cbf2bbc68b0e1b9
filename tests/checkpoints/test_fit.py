"""A checkpoint that does not fit the job resumes as under DDP, or says what differs."""

from pathlib import Path

import models
import peft
import pytest
import torch
import torch.distributed as dist
from harness import RANK, engine_for, refused, said, start_anew, train, whole
from models import Net, vectors
from transformers import Trainer, TrainingArguments

from tests.jobs import RELEASING

pytestmark = pytest.mark.ranks({})


def engine(stage, change=lambda model: model.parameters()):
    model = Net(layers=2)
    optimizer = torch.optim.AdamW(change(model))
    return engine_for(model, optimizer, zero_optimization=RELEASING | {"stage": stage})


def without(number):
    def change(model):
        model.blocks[number].requires_grad_(False)
        return [weight for weight in model.parameters() if weight.requires_grad]

    return change


def wider(model):
    model.head = torch.nn.Linear(15, 2)
    return model.parameters()


def saved(folder, *how):
    train(first := engine(*how), vectors(0), steps=1)
    first.save_checkpoint(folder)
    return first


@pytest.mark.parametrize(("before", "now"), [(3, 2), (2, 3), (0, 1), (2, 0)])
def test_another_stage(before, now):
    saved(folder := f"stage-{before}-{now}", before)
    with refused(f"saved at ZeRO stage {before}", f"zero_optimization.stage={before}"):
        engine(now).load_checkpoint(folder)


def test_stages_1_and_2_are_alike_and_weights_alone_need_no_optimizer():
    first = saved("alike", 1)
    for stage, options in (2, {}), (0, {"load_module_only": True}):
        (second := engine(stage)).load_checkpoint("alike", **options)
        torch.testing.assert_close(whole(second.module), whole(first.module), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("before", "now", "words"),
    [
        (without(0), without(1), "has trained blocks.1.norm.weight, which this job does not"),
        (wider, lambda model: model.parameters(), "head.weight in the shape (2, 15)"),
        (Net.parameters, lambda model: list(model.parameters())[::-1], "in another order"),
    ],
    ids=["frozen", "shape", "order"],
)
def test_other_weights(stage, before, now, words):
    saved(folder := f"other-{stage}-{len(words)}", stage, before)
    with refused(words, "mylaunch export"):
        engine(stage, now).load_checkpoint(folder)


def trainer(folder, stage, steps, adapts=False):
    start_anew({"deepspeed": {"zero_optimization": RELEASING | {"stage": stage}}})
    options = {"max_steps": steps, "save_steps": 1, "save_only_model": True, "report_to": []}
    arguments = TrainingArguments(folder, per_device_train_batch_size=2, **options)
    model = models.llama(2)
    if adapts:
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    rows = [{"input_ids": row, "labels": row} for row in map(models.numbered_row, range(16))]
    return Trainer(model, arguments, train_dataset=rows)


@pytest.mark.parametrize(("stage", "adapts"), [(2, False), (3, False), (3, True)])
def test_only_the_model(stage, adapts, capsys):
    (first := trainer(folder := f"only-{stage}-{adapts}", stage, 1, adapts)).train()
    dist.barrier()
    (second := trainer(folder, stage, 2, adapts)).args.learning_rate = 0
    second.train(resume_from_checkpoint=True)
    assert second.state.global_step == 2 and said(capsys, "holds only the model")
    torch.testing.assert_close(whole(second.model), whole(first.model), rtol=0, atol=0)


def test_the_optimizer_of_ddp_is_not_dropped():
    trainer("ddp", 3, 1).train()
    if RANK == 0:
        Path("ddp/checkpoint-1/optimizer.pt").touch()
    dist.barrier()
    with refused("saved without DeepSpeed", "move optimizer.pt away"):
        trainer("ddp", 3, 2).train(resume_from_checkpoint=True)
