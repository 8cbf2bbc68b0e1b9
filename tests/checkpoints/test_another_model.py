"""`trainer.save_model` saves `trainer.model`, also if that is not the engine's."""

import models
import pytest
import torch
from harness import start_anew, whole
from loops import config_for
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.ranks({})


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("trains", [True, False])
def test_a_merged_model_that_the_script_has_put_in(stage, trains):
    start_anew(config_for(stage, step="auto"))
    folder = f"merged-{stage}-{trains}"
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=1, max_steps=2, save_strategy="no", report_to=[]
    )
    rows = [dict.fromkeys(["input_ids", "labels"], models.numbered_row(n)) for n in range(8)]
    model = get_peft_model(models.llama(1), LoraConfig(r=2, target_modules=["q_proj"]))
    trainer = Trainer(model, arguments, train_dataset=rows)
    if trains:
        trainer.train()
    trainer.model = model.merge_and_unload()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    saved = load_file(f"{folder}/model.safetensors")
    torch.testing.assert_close(saved, whole(trainer.model), check_device=False)
