"""Train with one global batch on any number of ranks, in each way that can resume.

`resumable.py save` makes four steps, with a checkpoint after two. `resumable.py NAME` resumes from
that. Each writes the last weights of every case to NAME-CASE.pt.
"""

import contextlib
import sys

import models
import peft
import torch
import transformers
from accelerate import Accelerator
from harness import RANK, RANKS, engine_for, on_device, refused, start_anew, whole

NAME, GLOBAL_BATCH = sys.argv[1], 6
SAVES = NAME == "save"
ROWS = torch.randint(models.VOCABULARY, (24, 6), generator=torch.Generator().manual_seed(0))


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-4),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.9),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, eps=(1e-4, 1e-3)),
}


def micro_batches(step):
    for row in ROWS[step * GLOBAL_BATCH :][:GLOBAL_BATCH][RANK::RANKS]:
        yield on_device({"input_ids": row[None], "labels": row[None]})


def build(lora, kind="adamw"):
    """A resumed run starts from other weights, so all that it has must come from the checkpoint."""
    torch.manual_seed(0 if SAVES else 1)
    model = models.llama(2, tie_word_embeddings=True)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": trained[::2], "lr": 0.02}, {"params": trained[1::2], "weight_decay": 0.5}]
    return model, OPTIMIZERS[kind](groups)


def with_an_engine(folder, lora, kind="adamw"):
    model, optimizer = build(lora, kind)
    engine = engine_for(model, optimizer, gradient_accumulation_steps=GLOBAL_BATCH // RANKS)
    engine.lr_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    if not SAVES:
        assert engine.load_checkpoint(folder)[1]["note"] == "kept"
    for step in range(engine.global_steps, 4):
        for batch in micro_batches(step):
            engine.backward(engine(**batch).loss)
            engine.step()
        if step == 1:
            engine.save_checkpoint(folder, client_state={"note": "kept"})
    return model


def with_accelerate(folder, scaled):
    model, optimizer = build(lora=False)
    reference = models.llama(1)
    accelerator = Accelerator(gradient_accumulation_steps=GLOBAL_BATCH // RANKS)
    steps = 5 * (RANKS if scaled else 2)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)
    engine, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.prepare(reference)
    if not SAVES:
        accelerator.load_state(folder)
    for step in range(0 if SAVES else 2, 4):
        for batch in micro_batches(step):
            with accelerator.accumulate(engine):
                accelerator.backward(engine(**batch).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if step == 1:
            accelerator.save_state(folder)
    return torch.nn.ModuleList([model, reference])


def with_the_trainer(folder):
    model, _ = build(lora=False)
    arguments = transformers.TrainingArguments(
        folder if SAVES else f"{NAME}-output",
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=GLOBAL_BATCH // RANKS,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        weight_decay=0.5,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=None if SAVES else f"{folder}/checkpoint-2")
    return model


CASES = {
    "engine-1": (1, with_an_engine, False),
    "lora-2": (2, with_an_engine, True),
    "lora-3": (3, with_an_engine, True),
    "sgd": (3, with_an_engine, False, "sgd"),
    "adafactor-2": (2, with_an_engine, False, "adafactor"),
    "adafactor-3": (3, with_an_engine, True, "adafactor"),
    "accelerate": (3, with_accelerate, True),
    "unscaled": (3, with_accelerate, False),
    "trainer": (3, with_the_trainer),
}
for case, (stage, train, *options) in CASES.items():
    zero = {"stage": stage, "stage3_param_persistence_threshold": 20, "sub_group_size": 2000}
    start_anew({"deepspeed": {"zero_optimization": zero}})
    weights = whole(train(f"saved/{case}", *options))
    if RANK == 0:
        torch.save(weights, f"{NAME}-{case}.pt")

if not SAVES:  # one micro-batch a rank is another global batch
    for overrides in [], [way_out := "allow_new_global_batch=true"]:
        start_anew({"deepspeed": {"zero_optimization": {"stage": 1}}}, *overrides)
        engine = engine_for(*build(lora=False))
        with contextlib.nullcontext() if overrides else refused("global batch of 6", way_out):
            engine.load_checkpoint("saved/engine-1")
    assert engine.global_steps == 2
