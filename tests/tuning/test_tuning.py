"""Tuning changes how a step is done, and not what comes of it."""

import functools
import inspect

import deepspeed
import models
import pytest
import torch
from harness import DEVICE, RANK, engine_for, on_device, ours, parity, sgd
from models import Net, tokens, vectors

from launcher.compile.loss import CHECKS_LABELS
from tests.jobs import RELEASING

EAGER = {"deepspeed": {"zero_optimization": RELEASING}}
INDUCTOR = EAGER | {"dynamo": {"backend": "inductor"}}
VOCABULARY = 10_000


def wide_llama():
    options = models.SMALL | {"vocab_size": VOCABULARY, "num_hidden_layers": 2}
    return models.hf.LlamaForCausalLM(models.hf.LlamaConfig(**options))


@pytest.mark.long
@pytest.mark.ranks(INDUCTOR)
def test_a_large_vocabulary_gets_a_compiled_loss():
    def loss(model, batch):
        labels = batch["labels"].clone()
        labels[0, :3] = -100
        count = torch.tensor(7, device=DEVICE)  # as the Trainer passes it
        return model(input_ids=batch["input_ids"], labels=labels, num_items_in_batch=count).loss

    result = parity(wide_llama(), tokens, loss=loss, gradient_clipping=0.05)
    assert result.error < 1e-3
    assert (result.graphs, result.breaks) == (1 + CHECKS_LABELS, 0)
    assert ("compiled loss" in result.record.tuning) == CHECKS_LABELS


@pytest.mark.long
@pytest.mark.ranks(INDUCTOR, count=1)
def test_wrong_labels_are_still_an_error():
    model, ids = wide_llama(), tokens(0)["input_ids"]
    engine_for(model, sgd(model))
    logits = torch.zeros(*ids.shape, VOCABULARY)
    loss = functools.partial(model.loss_function, logits, vocab_size=VOCABULARY)
    assert loss(ids) > 0
    for labels in -ids, ids + VOCABULARY:
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            loss(labels)
    with pytest.raises(ValueError, match=r"^Expected input batch_size"):
        loss(ids[:, :3])


@pytest.mark.ranks(INDUCTOR, count=1)
def test_a_loss_that_the_script_has_set_is_left_alone():
    model = wide_llama()
    model.loss_function = own = functools.wraps(model.loss_function)(lambda logits: logits.mean())
    engine_for(model, sgd(model))
    assert model.loss_function is own


@pytest.mark.ranks(EAGER, count=3)
def test_the_packed_reduce_gives_deepspeeds_result(monkeypatch):
    from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced
    from deepspeed.runtime.zero import stage3

    monkeypatch.setattr(ours("sharding.gloo"), "MOST_RANKS", 1)  # as on GPUs, or many CPU ranks
    deepspeed.init_distributed()
    group = torch.distributed.group.WORLD
    torch.manual_seed(RANK)
    tensors = [torch.randn(shape, device=DEVICE) for shape in [(1,), (3, 5), (2,), (6, 4), (7,)]]
    expected = inspect.unwrap(reduce_scatter_coalesced)([t.clone() for t in tensors], group)
    torch.testing.assert_close(stage3.reduce_scatter_coalesced(tensors, group), expected)
    assert RANK != 2 or [len(part) for part in expected] == [0, 5, 0, 8, 1]


@pytest.mark.ranks(EAGER, count=3)
@pytest.mark.parametrize("most_direct_ranks", [1, 8])
def test_shards_of_uneven_length(most_direct_ranks, monkeypatch):
    monkeypatch.setattr(ours("sharding.gloo"), "MOST_RANKS", most_direct_ranks)
    result = parity(Net(layers=3), vectors, zero_optimization={"reduce_bucket_size": 500})
    assert result.error < 1e-3
    is_packed = most_direct_ranks == 1 or DEVICE != "cpu"
    assert ("buckets packed in one call" in result.record.tuning) == is_packed


@pytest.mark.ranks(EAGER, count=1)
def test_a_block_is_walked_once_a_step():
    model, walks = Net(layers=2), []
    engine, block = engine_for(model, sgd(model)), model.blocks[0]

    def counted(*args, **kwargs):
        walks.append(args)
        return torch.nn.Module.named_parameters(block, *args, **kwargs)

    block.named_parameters = counted
    for _ in range(3):
        walks.clear()
        engine.backward(engine(**on_device(vectors(RANK))))
        engine.step()
    assert len(walks) == 1


@pytest.mark.ranks(
    {"deepspeed": {"zero_optimization": {"stage": 3, "prefetch_bucket_size": 123}}}, count=1
)
def test_tuning_fills_only_what_is_open():
    model = Net(layers=2)
    engine = engine_for(model, torch.optim.AdamW(model.parameters(), foreach=True))
    zero, group = engine.config["zero_optimization"], engine.optimizer.param_groups[0]
    assert zero["prefetch_bucket_size"] == 123
    assert "stage3_prefetch_bucket_size" not in zero
    assert zero["reduce_bucket_size"] == 4_000_000
    assert (group["foreach"], group["fused"]) == (True, None)


@pytest.mark.ranks(EAGER | {"tuning": False}, count=1)
def test_tuning_off():
    model = Net(layers=2)
    engine = engine_for(model, torch.optim.AdamW(model.parameters()))
    assert "reduce_bucket_size" not in engine.config["zero_optimization"]
    assert not hasattr(model.blocks[0], "_z3_leaf")
    assert engine.optimizer.param_groups[0]["fused"] is None


@pytest.mark.ranks(count=1)
@pytest.mark.skipif(DEVICE != "cpu", reason="It is for ranks on CPUs.")
def test_only_the_best_instruction_set_is_tried(monkeypatch):
    from torch._inductor import cpu_vec_isa as isa

    monkeypatch.setattr(isa.VecISA, "check_build", lambda self, code: True)
    found, all_valid = isa.valid_vec_isa_list(), inspect.unwrap(isa.valid_vec_isa_list)()
    assert list(map(str, found)) == list(map(str, all_valid[:1]))
