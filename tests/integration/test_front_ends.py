"""Ways of training that other libraries bring: Fabric's step, PPO's engines and QLoRA."""

import copy
import gc
from pathlib import Path

import deepspeed
import models
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import Accelerator
from harness import DEVICE, RANK, engine_for, on_device, ours, sgd, start_anew, train, whole
from loops import Net
from torch.multiprocessing.reductions import StorageWeakRef

from tests.jobs import COMPILED, RELEASING

SHARDED = {"deepspeed": {"zero_optimization": RELEASING}}
NO_PREFETCH = "deepspeed.zero_optimization.stage3_prefetch_bucket_size=0"
pytestmark = pytest.mark.ranks(SHARDED)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_a_step_of_zeros_own_optimizer(stage, kind):
    start_anew({"memory_budget": "auto", "deepspeed": {"zero_optimization": {"stage": stage}}})
    plain, before = copy.deepcopy(model := Net()).to(DEVICE), len(ours("runs.recorder").steps)
    engine = engine_for(model, kind(model.parameters(), lr=0.1), gradient_clipping=0)
    for step in range(4):
        engine.optimizer.zero_grad()
        engine.backward(engine(step))
        engine.optimizer.step()
    optimizer = kind(plain.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        plain(step).backward()
        optimizer.step()
    torch.testing.assert_close(whole(model), whole(plain), atol=1e-4, rtol=0)
    assert len(ours("runs.recorder").steps) == before + 4


def test_a_critic_keeps_its_own_stage_and_the_actor_the_budget():
    start_anew({"memory_budget": "auto", "deepspeed": {"zero_optimization": {"stage": 3}}})
    actor = engine_for(model := Net(), sgd(model))
    critic = engine_for(model := Net(), sgd(model), zero_optimization={"stage": 2})
    reward = engine_for(Net().requires_grad_(False), zero_optimization={"stage": 0})
    assert [engine.zero_optimization_stage() for engine in (actor, critic, reward)] == [3, 2, 0]
    for step in range(3):
        for engine in actor, critic:
            engine.backward(engine(step) * reward(step))
            engine.step()
    assert ours("runs.recorder").record.budget.frugal


def in_4_bits(folder, storage=torch.bfloat16):
    options = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": storage}
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = hf.LlamaForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=config
    )
    is_sharded = [hasattr(weight, "ds_id") for weight in model.parameters()]
    torch.manual_seed(0)
    model = (
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        if storage == torch.uint8
        else model
    )
    adapter = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "up_proj"])
    return peft.get_peft_model(model, adapter), is_sharded


@pytest.mark.skipif(
    DEVICE != "cpu" and "Stand-in" in torch.cuda.get_device_name(), reason="kernels"
)
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("config", [SHARDED, COMPILED], ids=["eager", "compiled"])
def test_qlora_is_sharded_as_it_loads_and_resumes(config, storage, monkeypatch):
    pytest.importorskip("bitsandbytes")
    name = f"qlora-{storage}-{len(config)}"
    start_anew({})
    deepspeed.init_distributed()
    if RANK == 0:
        models.llama(2, hidden_size=64, intermediate_size=128).bfloat16().save_pretrained(name)
    dist.barrier()
    batch, (plain, _) = models.tokens(0), in_4_bits(name, storage)
    optimizer, expected = sgd(plain.train()), []
    for _ in range(4):
        (loss := plain(**on_device(batch)).loss).backward()
        expected.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()

    def prepared():
        start_anew(config | {"mixed_precision": "bf16"}, NO_PREFETCH)
        accelerator = Accelerator()
        model, is_sharded = in_4_bits(name, storage)
        assert all(is_sharded)
        return accelerator, accelerator.prepare(model.train(), sgd(model))[0]

    def whole_models_size(*_):
        raise AssertionError("A GPU would allocate the whole model's size.")

    monkeypatch.setattr(hf.modeling_utils, "caching_allocator_warmup", whole_models_size)
    accelerator, engine = prepared()
    found = train(engine, batch)
    accelerator.save_state(f"{name}/state")
    found += train(engine, batch)
    assert found == pytest.approx(expected, abs=0.02) and found[0] - found[-1] > 0.05

    gathered, layer = [], engine.get_base_model().model.layers[1]
    weight = layer.mlp.down_proj.weight
    layer.register_forward_hook(
        lambda *_: gathered.append(StorageWeakRef(weight.untyped_storage())), prepend=True
    )
    loss = engine(**on_device(batch)).loss
    gc.collect()
    assert loss.requires_grad and gathered[0].expired()

    accelerator, engine = prepared()
    accelerator.load_state(f"{name}/state")
    assert train(engine, batch) == found[2:]
    monkeypatch.undo()
    start_anew({})
    if RANK == 0:
        ours("checkpoints.export").export(Path(name, "state"), Path(name, "merged"), merge=True)
        merged = hf.LlamaForCausalLM.from_pretrained(f"{name}/merged")
        assert merged(**batch).loss.item() == pytest.approx(found[2], abs=0.05)
    dist.barrier()


def test_a_bf16_checkpoint_loads_in_a_job_that_names_no_precision():
    accelerator = Accelerator()
    models.llama(2).bfloat16().save_pretrained("bf16-base")
    accelerator.wait_for_everyone()
    rotary = hf.LlamaForCausalLM.from_pretrained("bf16-base").model.rotary_emb
    assert rotary.inv_freq.dtype == torch.float32
