"""Train with each sequence split over two ranks, and compare with the unsplit run."""

import copy
import json
import re
import sys
from pathlib import Path

import models
import torch
import transformers as hf
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from harness import DEVICE, RANK, compile_counts, distance, ours, sgd, whole

WAY, LAYERS, STEPS = sys.argv[1], int(sys.argv[2]), 6
MANUAL = Path(__file__).parents[2] / "docs/long-context.md"
ours("tuning.head").SMALLEST_VOCABULARY = 0
torch.manual_seed(0)
model = models.llama(LAYERS, num_attention_heads=4, num_key_value_heads=2)
plain, start = copy.deepcopy(model).to(DEVICE), whole(model)
rows = torch.randint(models.VOCABULARY, (2 * STEPS, 8))
data = [{"input_ids": row, "labels": row, "position_ids": torch.arange(8)} for row in rows]
handler = DeepSpeedSequenceParallelConfig(
    sp_seq_length_is_variable=True, sp_attn_implementation="sdpa"
)
parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)

optimizer = sgd(plain)
for pair in rows.to(DEVICE).split(2):
    plain(pair, labels=pair).loss.backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()

if WAY == "accelerate":
    recipe = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[-1]
    exec(recipe, {})  # the manual's tiled MLP
    accelerator = Accelerator(parallelism_config=parallelism)
    loader = torch.utils.data.DataLoader(data, 2)
    engine, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    for batch in loader:
        batch = {name: value.to(DEVICE) for name, value in batch.items()}
        labels = batch.pop("shift_labels")
        logits = engine(**batch).logits
        accelerator.backward(
            torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum") / 14
        )
        accelerator.clip_grad_norm_(engine.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
else:
    options = {"max_steps": STEPS, "per_device_train_batch_size": 2, "max_grad_norm": 0.5}
    options |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    options |= {"train_sampling_strategy": "sequential", "gradient_checkpointing": True}
    options |= {"parallelism_config": parallelism, "save_steps": STEPS, "report_to": []}
    if WAY == "trl":
        import datasets
        import tokenizers
        import trl

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
        trl.SFTTrainer(
            model,
            trl.SFTConfig("output", bf16=False, pad_to_multiple_of=2, loss_type="nll", **options),
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows.tolist()}),
            processing_class=hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
        ).train()
    else:
        hf.Trainer(model, hf.TrainingArguments("output", **options), train_dataset=data).train()

error, record = (
    distance(whole(model), whole(plain)) / distance(whole(plain), start),
    ours("runs.recorder").record,
)
kept = {spent.kind: spent.count for spent in record.budget.spent}
if RANK == 0:
    print(json.dumps({"error": error, "kept": kept, "tuning": record.tuning, **compile_counts()}))
