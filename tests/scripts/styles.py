"""One training in three styles of script. None of them knows of mylaunch."""

import argparse
import json
import os
import sys
from pathlib import Path

import models
import torch
import transformers
from harness import compile_counts, whole
from torch.utils.data import DataLoader, DistributedSampler

STEPS, BATCH, LEARNING_RATE = 3, 2, 1e-3
seen = []


def dataset():
    rows = [models.numbered_row(number) for number in range(STEPS * BATCH * 2)]
    return [{"input_ids": row, "labels": row} for row in rows]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)


def load(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path).train()

    def note_rows(_, args, kwargs):
        if torch.is_grad_enabled():
            seen.append(kwargs["input_ids"][:, 0].tolist())

    model.register_forward_pre_hook(note_rows, with_kwargs=True)
    return model


def with_accelerate(args):
    from accelerate import Accelerator
    from accelerate.utils import TorchDynamoPlugin

    plugin = TorchDynamoPlugin(backend=args.backend) if args.backend else None
    accelerator = Accelerator(dynamo_plugin=plugin)
    model = load(args.model)
    loader = DataLoader(dataset(), BATCH)
    model, optimizer, loader = accelerator.prepare(model, adamw(model), loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_trainer(args):
    arguments = transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        max_steps=STEPS,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        save_strategy="no",
        **({"torch_compile_backend": args.backend} if args.backend else {}),
    )
    data = dataset()
    trainer = transformers.Trainer(load(args.model), arguments, train_dataset=data)
    if args.evaluate_first:
        Path("evaluation.json").write_text(json.dumps(trainer.evaluate(data)))
    trainer.train()
    trainer.save_model("trainer")
    return trainer.model_wrapped


def with_deepspeed(args):
    import deepspeed
    from accelerate.utils import TorchDynamoPlugin

    if args.backend:
        TorchDynamoPlugin(backend=args.backend)
    with deepspeed.zero.Init():
        model = load(args.model)
    config = {"train_micro_batch_size_per_gpu": BATCH}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    data = dataset()
    for batch in DataLoader(data, BATCH, sampler=DistributedSampler(data)):
        engine.backward(engine(**{k: v.to(engine.device) for k, v in batch.items()}).loss)
        engine.step()
    return engine


def watch_what_init_parses():
    from deepspeed.runtime.config import DeepSpeedConfig

    blocks, parse = [], DeepSpeedConfig.__init__

    def watching(self, *args, **kwargs):
        parse(self, *args, **kwargs)
        if sys._getframe(1).f_globals["__name__"].endswith("partition_parameters"):
            blocks.append(self._param_dict["compile"])

    DeepSpeedConfig.__init__ = watching
    return blocks


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("style")
    parser.add_argument("model")
    parser.add_argument("--backend")
    parser.add_argument("--evaluate-first", action="store_true")
    args = parser.parse_args()
    init_blocks = watch_what_init_parses()
    engine = globals()[f"with_{args.style}"](args)
    torch.save(whole(engine.module), f"weights-{os.environ['RANK']}.pt")
    found = {"init_blocks": init_blocks, "engine_block": engine.config["compile"], "seen": seen}
    Path(f"found-{os.environ['RANK']}.json").write_text(json.dumps(found | compile_counts()))


if __name__ == "__main__":
    main()
