"""Says whether the model was sharded when it was built, and when it was prepared."""

import models
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

accelerator = Accelerator()
model = AutoModelForCausalLM.from_config(models.llama(1).config)
built = hasattr(model.lm_head.weight, "ds_id")
accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
print(built, hasattr(model.lm_head.weight, "ds_id"), accelerator.num_processes)
