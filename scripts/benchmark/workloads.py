"""The models of the benchmark, with random weights, and their batches."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch

Batch = dict[str, torch.Tensor]
# Of the logarithm of a text's length, in published data sets of instructions.
SIGMA = 0.69
# The variable that names the folder of a base model, for a workload that loads one.
BASE = "BENCHMARK_BASE"


@dataclass(frozen=True)
class Workload:
    architecture: str
    config: dict[str, Any]
    length: int
    blocks: str
    sequences: int = 2
    micro_batches: int = 1
    # With checkpointing, padding, and labels on the second half of each text only.
    is_fine_tune: bool = False
    # As in GRPO: a step first generates so many tokens, and scores them without gradients.
    generated: int = 0
    trains: bool = True
    # "lora", or "qlora" for a base in 4 bits.
    adapter: str = ""
    # As in DPO with an adapter: each micro-batch is scored again, with the adapter off.
    has_a_reference: bool = False
    # Texts of log-normal length with this median, padded to a batch's longest.
    median_length: int = 0
    # What a base in 4 bits computes in.
    dtype: torch.dtype = torch.float32

    def batch(self, generator: torch.Generator) -> Batch:
        ids = torch.randint(2048, (self.sequences, self.length), generator=generator)
        if not self.is_fine_tune:
            return {"input_ids": ids, "labels": ids}
        lengths = torch.randint(self.length // 2, self.length, (len(ids), 1), generator=generator)
        if self.median_length:
            factors = torch.empty(len(ids), 1).log_normal_(0, SIGMA, generator=generator)
            lengths = (self.median_length * factors).long().clamp(4, self.length)
            ids = ids[:, : int(lengths.max())].contiguous()
        places = torch.arange(ids.shape[1])
        mask = places < lengths
        labels = ids.masked_fill(~mask | (places < lengths // 2), -100)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    def build(self, checkpointed: bool = True) -> Any:
        import transformers

        model_class = getattr(transformers, self.architecture)
        config = model_class.config_class(**self.config)
        if self.adapter == "qlora":
            model = model_class.from_pretrained(os.environ[BASE], **in_4_bits(self.dtype))
        else:
            model = model_class._from_config(config)
        if self.is_fine_tune and checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.adapter:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        return model.train()

    def loss(self, model: Any, batch: Batch, **options: Any) -> torch.Tensor:
        loss = model(**batch, **options).loss
        if not self.has_a_reference:
            return loss
        with torch.no_grad(), getattr(model, "module", model).disable_adapter():
            reference = model(**batch, **options).loss
        return torch.nn.functional.softplus(loss - reference)


def in_4_bits(dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
    """The options of `from_pretrained`."""
    from transformers import BitsAndBytesConfig

    dtypes = dict.fromkeys(("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"), dtype)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **dtypes)
    return {"dtype": dtype, "quantization_config": config}


def small_llama(layers: int) -> Workload:
    config = {
        "vocab_size": 2048,
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_hidden_layers": layers,
    }
    return Workload("LlamaForCausalLM", config, 128, "model.layers")


SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
MINILM_L6 = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
SMALL_POLICY = SMOLLM2_135M | {"vocab_size": 8192, "num_hidden_layers": 6}

# Narrow enough for a CPU, and no weight of a block is so small that ZeRO-3 leaves it whole.
BASE_MODEL = SMOLLM2_135M | {"vocab_size": 16384, "num_hidden_layers": 8}
LORA = Workload("LlamaForCausalLM", BASE_MODEL, 128, "model.layers", 1, 2, True, adapter="lora")
RAGGED = Workload("LlamaForCausalLM", BASE_MODEL, 512, "model.layers", 4, 2, True, median_length=64)

WORKLOADS = {
    "lora": LORA,
    "qlora": replace(LORA, adapter="qlora"),
    "dpo": replace(LORA, sequences=2, has_a_reference=True),
    "ragged4": RAGGED,
    "ragged8": replace(RAGGED, sequences=8),
    "finetune": Workload("LlamaForCausalLM", SMOLLM2_135M, 256, "model.layers", 1, 4, True),
    "smollm2": Workload("LlamaForCausalLM", SMOLLM2_135M, 256, "model.layers"),
    "deep": small_llama(60),
    "encoder": Workload("BertForMaskedLM", MINILM_L6, 256, "bert.encoder.layer"),
    "grpo": Workload("LlamaForCausalLM", SMALL_POLICY, 32, "model.layers", 4, generated=32),
    # Without training, generation sets the peak, so `mylaunch-half` keeps a part of the model.
    "generate": Workload(
        "LlamaForCausalLM", SMOLLM2_135M, 16, "model.layers", generated=16, trains=False
    ),
    "shallow": small_llama(6),
    # These two keep a GPU busy. The others measure how fast Python can feed it.
    "llama1b": Workload("LlamaForCausalLM", LLAMA_3_2_1B, 2048, "model.layers"),
    "finetune1b": Workload("LlamaForCausalLM", LLAMA_3_2_1B, 2048, "model.layers", 2, 4, True),
    "ragged1b": Workload(
        "LlamaForCausalLM", LLAMA_3_2_1B, 4096, "model.layers", 4, 4, True, median_length=512
    ),
}
