"""TRL's SFTTrainer, as its documentation would have it. It runs with or without mylaunch."""

import sys

import datasets
import models
import transformers
from trl import SFTConfig, SFTTrainer

model, output, batch = sys.argv[1:]
rows = [{"input_ids": models.tokens(seed)["input_ids"][0].tolist()} for seed in range(4)]
config = SFTConfig(
    output,
    per_device_train_batch_size=int(batch),
    max_steps=3,
    learning_rate=1e-3,
    bf16=False,
    use_cpu=True,
    save_strategy="no",
)
trainer = SFTTrainer(
    model,
    config,
    train_dataset=datasets.Dataset.from_list(rows),
    processing_class=transformers.ByT5Tokenizer(extra_ids=0),
)
trainer.train()
trainer.save_model()
