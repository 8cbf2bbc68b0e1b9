"""What a transformers script has typed holds, or the job stops."""

import deepspeed
import models
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from harness import RANK, engine_for, on_device, ours, refused, sgd, start_anew, train

from tests.jobs import COMPILED, RELEASING

SHARDED = {"deepspeed": {"zero_optimization": RELEASING}}
pytestmark = pytest.mark.ranks(SHARDED)


@pytest.mark.parametrize("has_an_adapter", [False, True])
def test_a_typed_dtype_holds_without_a_precision_in_the_config(has_an_adapter):
    deepspeed.init_distributed()
    if RANK == 0:
        models.llama(2).save_pretrained("typed")
    dist.barrier()
    accelerator = Accelerator()
    model = transformers.AutoModelForCausalLM.from_pretrained("typed", dtype=torch.bfloat16)
    assert hasattr(model.lm_head.weight, "ds_id")
    if has_an_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    engine, _ = accelerator.prepare(model, sgd(model))
    first, *_, last = train(engine, models.tokens(0), steps=4)
    assert last < first and model.lm_head.weight.dtype == torch.bfloat16


@pytest.mark.ranks(COMPILED)
def test_the_cache_that_a_training_call_has_left_out_stops_its_use():
    model = models.llama(2, use_cache=True)
    engine, batch = engine_for(model, sgd(model)), on_device(models.tokens(0))
    output = engine(**batch)
    assert len(output) == 3 and output[2] is output.past_key_values
    with refused("use_cache=True"):
        engine(batch["input_ids"], past_key_values=output.past_key_values)
    cache = engine(**batch, use_cache=True).past_key_values
    assert cache.get_seq_length() == batch["input_ids"].shape[1]


class Noisy(transformers.LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("table", torch.zeros(4).add_(1 / 3), persistent=False)


def test_a_buffer_that_sharding_would_round_stops_the_build():
    config, job = models.llama(1).config, SHARDED | {"mixed_precision": "bf16"}
    start_anew(job)
    accelerator = Accelerator()
    with refused("Noisy.table", way_out := "deepspeed.data_types.buffer_dtype=bf16"):
        Noisy._from_config(config)
    start_anew(job, way_out)
    accelerator = Accelerator()
    assert accelerator.prepare(Noisy._from_config(config)).module.table.dtype == torch.bfloat16


def test_a_notice_that_only_another_rank_meets_is_printed_once(capsys):
    engine = engine_for(model := models.llama(1), sgd(model))
    ours("runtime.ranks").tell(f"All ranks meet this, also rank {RANK}.")
    if RANK:
        ours("runtime.ranks").tell("Rank one alone meets this.")
    train(engine, models.tokens(0))
    printed = capsys.readouterr().err
    assert ("All ranks meet" in printed, "one alone" in printed) == (not RANK, bool(RANK))
