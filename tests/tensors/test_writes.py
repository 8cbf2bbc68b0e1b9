"""A script's reads and writes of a weight give what they give in plain torch.

The drawn loops in tests/paths cover the kinds of write, at each stage and threshold.
"""

import copy

import deepspeed
import models
import peft
import pytest
import torch
from accelerate import Accelerator
from harness import DEVICE, RANK, engine_for, ours, parity, refused, sgd, start_anew, train, whole
from models import Net, tokens, vectors
from safetensors.torch import load_file, save_file

from tests.jobs import COMPILED, RELEASING

EAGER = {"deepspeed": {"zero_optimization": RELEASING}}
on_two_ranks = pytest.mark.ranks(EAGER)
WEIGHT = "blocks.0.up.weight"


@on_two_ranks
@pytest.mark.parametrize("alone", [False, True])
def test_a_merged_adapter_is_saved(tmp_path, alone):
    adapter = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["v_proj"])
    model = peft.get_peft_model(models.llama(2), adapter)
    train(engine_for(model, torch.optim.AdamW(model.parameters(), lr=0.1)), tokens(RANK))
    name, parts = "model.layers.1.self_attn.v_proj", whole(model.base_model.model)
    change = parts[f"{name}.lora_B.default.weight"] @ parts[f"{name}.lora_A.default.weight"]
    if RANK == 0 or not alone:
        model.merge_and_unload().save_pretrained(tmp_path)
    torch.distributed.barrier()
    if RANK == 0:
        saved = load_file(tmp_path / "model.safetensors")[f"{name}.weight"]
        assert change.norm() > 0.01
        torch.testing.assert_close(saved, parts[f"{name}.base_layer.weight"] + change)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("zero", "writers"),
    [
        ({"stage": 0}, (0, 1)),
        ({"stage": 1}, (1,)),
        ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, (0,)),
        ({"stage": 3}, (1,)),
        (RELEASING | {"overlap_comm": False}, (0,)),
        (RELEASING | {f"offload_{x}": {"device": "cpu"} for x in ("param", "optimizer")}, (0,)),
    ],
    ids=["stage 0", "stage 1", "stage 2 offloaded", "stage 3", "one stream", "stage 3 offloaded"],
)
def test_in_bf16_a_write_outlasts_the_step_and_the_rest_keeps_its_precision(zero, writers):
    model, batch = Net(layers=2), {"x": vectors(RANK)["x"].bfloat16()}
    config = {"bf16": {"enabled": True}, "zero_force_ds_cpu_optimizer": False}
    engine = engine_for(model, sgd(model), zero_optimization=zero, **config)
    train(engine, batch)
    weight, engine.optimizer.param_groups[0]["lr"] = model.get_parameter(WEIGHT), 0
    expected = whole(model)
    expected[WEIGHT][1::2] = 3
    master = deepspeed.utils.safe_get_full_fp32_param(weight) if zero["stage"] else None
    if RANK in writers:
        weight.data[1::2] = 3
    torch.distributed.barrier()
    train(engine, batch, steps=1)
    torch.testing.assert_close(whole(model), expected, rtol=0, atol=0)
    if master is not None:
        assert not torch.equal(master, master.bfloat16().float())
        assert torch.equal(deepspeed.utils.safe_get_full_fp32_param(weight)[::2], master[::2])


@on_two_ranks
@pytest.mark.parametrize("modifier", [0, None])
def test_a_write_inside_gathered_parameters(modifier):
    def write(engine, plain):
        plain.head.weight.data.mul_(0.5)
        with deepspeed.zero.GatheredParameters([engine.head.weight], modifier_rank=modifier):
            if RANK == 0 or modifier is None:
                engine.head.weight.data.mul_(0.5)

    assert parity(Net(layers=2), vectors, between=write).error < 1e-4


class Clamps(models.Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.ranks
@pytest.mark.parametrize(("config", "stage"), [(EAGER, 3), (COMPILED, 3), (COMPILED, 2)])
def test_a_write_in_the_forward(config, stage):
    start_anew(config, f"deepspeed.zero_optimization.stage={stage}")
    assert parity(Net(block=Clamps, layers=2), vectors).error < 1e-4


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_a_second_engine_for_one_model(stage):
    model, zero = Net(layers=2), RELEASING | {"stage": stage}
    plain = copy.deepcopy(model).to(DEVICE)
    for _ in range(2):
        engine = engine_for(model, sgd(model), zero_optimization=zero, gradient_clipping=0)
        train(engine, vectors(0), steps=1)
        plain.zero_grad()
        plain(vectors(0)["x"].to(DEVICE)).backward()
        sgd(plain).step()
    torch.testing.assert_close(whole(model), whole(plain))


@on_two_ranks
def test_a_lone_write_that_the_others_run_past_is_refused():
    model = Net(layers=2)
    engine = engine_for(model, sgd(model))
    if RANK == 0:
        with refused("test_writes.py", WEIGHT, "barrier"):
            model.get_parameter(WEIGHT).data.zero_()
    train(engine, vectors(RANK), steps=1)


@on_two_ranks
def test_reads_hold_one_weight_at_a_time(monkeypatch):
    model, held = Net(layers=2), []
    plain = copy.deepcopy(model).to(DEVICE)
    engine = engine_for(model, sgd(model))
    read = ours("tensors.quorum").read

    def noted(weight):
        # Supervision samples the stack, and for that moment keeps a frame's variables alive.
        polls = ours("tensors.rank_rendezvous").polls(2)
        assert any(all(reference.expired() for reference in held) for _ in polls)
        value = read(weight)
        held.append(torch.multiprocessing.reductions.StorageWeakRef(value.untyped_storage()))
        return value

    monkeypatch.setattr(ours("tensors.quorum"), "read", noted)
    for ranks in (0, 1), (1,):
        if RANK in ranks:
            norms = [weight.norm() for weight in model.parameters()]
            torch.testing.assert_close(norms, [weight.norm() for weight in plain.parameters()])
            torch.testing.assert_close(torch._foreach_norm(list(model.parameters())), norms)
    assert [p.shape for p in model.parameters()] == [p.shape for p in plain.parameters()]
    train(engine, vectors(RANK))  # while the script still holds the norms


class Penalised(Net):
    def forward(self, x):
        weights = list(self.parameters())
        return super().forward(x) + sum(weight.square().sum() for weight in weights)


@on_two_ranks
def test_a_penalty_over_all_weights_has_its_value_and_refuses_a_gradient():
    model = Penalised(layers=2)
    expected, batch = model(**vectors(0)), {"x": vectors(0)["x"].to(DEVICE)}
    engine = engine_for(model, sgd(model))
    loss = engine(**batch)
    torch.testing.assert_close(loss.cpu(), expected)
    with refused("test_writes.py", "weight_decay"):
        engine.backward(loss)


@on_two_ranks
def test_a_model_that_is_built_sharded_gets_its_own_initialisation():
    config = models.hf.LlamaConfig(**models.SMALL, num_hidden_layers=1, pad_token_id=0)
    with deepspeed.zero.Init():
        model = models.hf.LlamaForCausalLM(config)
    weights = whole(model)
    assert all(0.014 < weight.std() < 0.026 for weight in weights.values() if weight.dim() == 2)
    assert not weights["model.embed_tokens.weight"][0].any()


@on_two_ranks
def test_a_head_of_another_size(tmp_path):
    Bert = models.hf.BertForSequenceClassification
    saved = Bert(models.hf.BertConfig(**models.SMALL, num_hidden_layers=1, num_labels=3))
    saved.config.save_pretrained(tmp_path)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    accelerator = Accelerator()
    model = Bert.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert hasattr(model.classifier.weight, "ds_id")
    torch.testing.assert_close(whole(model.bert), whole(saved.bert))
    assert model.classifier.weight.shape[0] == 5
    assert 0.01 < model.classifier.weight.std() < 0.03
    with accelerator.main_process_first(), refused("test_writes.py", "snapshot_download"):
        Bert.from_pretrained(tmp_path)


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_a_second_train_goes_on_from_the_first(tmp_path, stage):
    rows = [{name: value[0] for name, value in tokens(0).items()}] * 4
    config = {"zero_optimization": RELEASING | {"stage": stage}}
    model, options = models.llama(2), {"max_steps": 2, "save_strategy": "no", "report_to": []}
    arguments = models.hf.TrainingArguments(
        tmp_path, deepspeed=config, learning_rate=0.01, **options
    )
    trainer = models.hf.Trainer(model, arguments, train_dataset=rows)
    first, second, third = (trainer.train().training_loss for _ in range(3))
    assert first > second > third


@pytest.mark.ranks(EAGER, count=1)
def test_unfreezing_later_is_refused():
    model = Net(layers=2)
    model.blocks[0].requires_grad_(False)
    engine = engine_for(model, torch.optim.SGD(model.parameters(), lr=0.1))
    train(engine, vectors(0))
    model.blocks[0].requires_grad_(True)
    with refused("blocks.0.norm.weight", "lr at 0"):
        train(engine, vectors(0))


@pytest.mark.ranks(EAGER, count=1)
def test_an_error_on_a_placeholder_names_the_weight():
    def with_a_kept_weight(blocks, x):
        weight = kept[0]
        return x @ weight.T

    model = Net(with_a_kept_weight, layers=2)
    kept, engine = [model.get_parameter(WEIGHT)], engine_for(model, sgd(model))
    with pytest.raises(RuntimeError) as raised:
        train(engine, vectors(0))
    assert WEIGHT in raised.value.__notes__[0]
    assert "register_external_parameter" in raised.value.__notes__[0]


@pytest.mark.ranks(EAGER, count=1)
def test_so_does_one_in_the_backward():
    model = Net(layers=2)
    engine, weight = engine_for(model, sgd(model)), model.get_parameter(WEIGHT)
    with deepspeed.zero.GatheredParameters([weight]):
        loss = (weight * torch.ones(15, device=DEVICE, requires_grad=True)).sum()
    del weight
    with pytest.raises(RuntimeError) as raised:
        engine.backward(loss)
    assert WEIGHT in raised.value.__notes__[0]
