"""A Trainer without DeepSpeed, and then an engine from the script's own config."""

import deepspeed
import models
import torch
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments("out", max_steps=1, use_cpu=True, report_to=[], save_strategy="no")
data = [{name: ids[0] for name, ids in models.tokens(seed).items()} for seed in range(16)]
trainer = Trainer(models.llama(1), arguments, train_dataset=data)
trainer.callback_handler.callbacks.pop()  # the one that prints
trainer.train()

model, config = models.llama(1), {"zero_optimization": {"stage": 2}}
optimizer = torch.optim.AdamW(model.parameters())
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
trainer.accelerator.print(
    type(trainer.model_wrapped).__name__, type(engine).__name__, engine.zero_optimization_stage()
)
