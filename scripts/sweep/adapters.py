"""Add each of PEFT's methods to a tiny Llama that is loaded sharded. Train it, save it, load it."""

import dataclasses
from typing import Any

import peft
import torch
import transformers
from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict

from ..forks import Result
from . import parity, tiny

# Each method gets those of these that its config has a field for.
OPTIONS = {
    **{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "up_proj"], "total_step": 10},
    **{"num_virtual_tokens": 4, "encoder_hidden_size": 16, "adapter_len": 4, "adapter_layers": 2},
    **{"feedforward_modules": ["up_proj"], "n_frequency": 16, "vector_length": 8, "block_size": 8},
    **{"num_vectors": 8, "theta_d_length": 32, "token_indices": [5, 6, 7], "oft_block_size": 8},
}
# Other ways to use LoRA, and the methods for which the options above will not do.
VARIANTS = {
    "LORA, DoRA": {"use_dora": True},
    "LORA, PiSSA": {"init_lora_weights": "pissa"},
    "LORA, OLoRA": {"init_lora_weights": "olora"},
    "LORA, orthogonal": {"init_lora_weights": "orthogonal"},
    "LORA, with the head": {"modules_to_save": ["lm_head"]},
    "LORA, on the embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "LORA, with tokens": {"trainable_token_indices": [5, 6, 7]},
    "LORA, on parameters": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    "PROMPT_TUNING, from the vocabulary": {"prompt_tuning_init": "SAMPLE_VOCAB"},
    "PREFIX_TUNING, projected": {"prefix_projection": True},
    "ADAPTION_PROMPT": {"target_modules": None},
    "MISS": {"r": 8},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 4},
    "LN_TUNING": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"]},
}


def cases() -> dict[str, str]:
    names = [method.value for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING]
    return {name: name for name in sorted({*names, *VARIANTS})}


def _adapted(case: str, folder: str) -> Any:
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(case.partition(",")[0])]
    fields = {field.name for field in dataclasses.fields(kind)}
    options = {name: value for name, value in OPTIONS.items() if name in fields}
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    transformers.set_seed(0)
    return peft.get_peft_model(base, kind(**options | VARIANTS.get(case, {})))


def _reloaded(case: str, folder: str, saved: parity.State) -> parity.State:
    """Empty for a prompt whose encoder is not saved, and which so cannot be trained further."""
    if case in ("P_TUNING", "PREFIX_TUNING, projected"):
        return {}
    set_peft_model_state_dict(model := _adapted(case, folder), saved)
    return parity.copy_of(model)


def check(case: str) -> Result:
    transformers.set_seed(0)
    shape = next(tiny.configs(transformers.LlamaConfig))
    transformers.LlamaForCausalLM(shape).save_pretrained(base := parity.own_folder("base"))
    ids = torch.randint(5, 12, (tiny.ROWS, tiny.TOKENS))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    try:
        plain = _adapted(case, base)
        batch |= {"task_ids": ids[:, 0] * 0} if case in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
        before = parity.copy_of(plain)
        parity.train(plain, batch)
        plain.save_pretrained(parity.own_folder("plain"))
        saved = get_peft_model_state_dict(plain)
    except Exception as error:
        return Result("skipped", f"plain torch: {error!r}"[:200])
    update = parity.size_of_update(parity.copy_of(plain), before)
    reloaded = _reloaded(case, base, saved)

    arguments = transformers.TrainingArguments("trainer", per_device_train_batch_size=tiny.ROWS)
    model = _adapted(case, base)
    parity.require_equal("built", parity.copy_of(model), before, 1e-2)
    trainer = transformers.Trainer(model, arguments)
    parity.train(model, batch, trainer.accelerator)
    parity.require_equal("trained", parity.copy_of(model), parity.copy_of(plain), update)
    trainer.deepspeed = trainer.model_wrapped = trainer.accelerator.deepspeed_engine_wrapped.engine
    trainer.save_model()
    model.save_pretrained("sharded", is_main_process=arguments.should_save)
    trainer.accelerator.wait_for_everyone()
    for folder in "trainer", "sharded":
        expected = parity.read(parity.own_folder("plain"))
        parity.require_equal(f"saved, {folder}", parity.read(folder), expected, update)
    parity.require_equal("loaded", _reloaded(case, base, saved), reloaded, 1e-2)
    return Result("passed")
