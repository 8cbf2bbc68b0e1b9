"""An ordinary Trainer fine-tune on the flash path, with padding, checkpointing, accumulation."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import flash_kernels
import torch
import transformers

name, output, batch_size = sys.argv[1:]
arguments = transformers.TrainingArguments(
    output,
    per_device_train_batch_size=int(batch_size),
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    max_steps=4,
    learning_rate=1e-4,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
flash_kernels.install()
flash_kernels.use_in(model)

# Paragraphs of the Python language reference, no two of one length. Each step sees all eight.
paragraphs = [
    " ".join(text.split()) for text in topics["execmodel"].split("\n\n") if len(text) > 200
]
rows = [
    tokenizer(text, truncation=True, max_length=12 + 2 * number)
    for number, text in enumerate(paragraphs[:8])
]
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = transformers.Trainer(model, arguments, collator, rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    Path(output, "losses.json").write_text(json.dumps(losses))
