"""Calls without gradients: on one rank alone, in `generate`, and in an evaluation loop."""

import copy
import time

import deepspeed
import models
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from harness import DEVICE, RANK, engine_for, on_device, ours, sgd, start_anew, train
from loops import assert_same, steps
from models import tokens
from peft import LoraConfig, get_peft_model

SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0}
FRUGAL = {"deepspeed": {"zero_optimization": SHARDED}}
BUDGET = FRUGAL | {"memory_budget": "auto"}
pytestmark = pytest.mark.ranks(BUDGET)


@pytest.fixture
def gathered(monkeypatch):
    """The elements of each gather, and of each lone fetch as a negative number."""
    counts, note = [], ours("sharding.check").note_gather
    fetch = ours("tensors.shard_server").Exchange.fetch

    def gather(weights):
        counts.append(sum(w.ds_numel for w in weights if w.ds_status.name == "NOT_AVAILABLE"))
        note(weights)

    def fetch_alone(hub, weights):
        counts.append(-sum(weight.ds_numel for weight in weights))
        return fetch(hub, weights)

    monkeypatch.setattr(ours("sharding.check"), "note_gather", gather)
    monkeypatch.setattr(ours("tensors.shard_server").Exchange, "fetch", fetch_alone)
    return counts


def size(model):
    return sum(weight.ds_numel for weight in model.parameters())


def held(model):
    return sum(w.ds_numel for w in model.parameters() if w.ds_status.name == "AVAILABLE")


def generate(model, count=8, **options):
    prompt = tokens(RANK)["input_ids"].to(DEVICE)
    options |= {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    return model.eval().generate(input_ids=prompt, do_sample=False, **options)


def with_twin(model):
    plain = copy.deepcopy(model).to(DEVICE)
    return engine_for(model, sgd(model)), plain


def set_memory(monkeypatch, free, in_use=lambda: 0):
    """A meter that counts the gathered weights as a device would, and a need of one byte."""
    planner = ours("step.step").memory().inference_planner
    meter, module = planner.room.meter, ours("tuning.budget.free_memory")
    monkeypatch.setattr(meter, "in_use", lambda: planner.held_bytes() + in_use())
    monkeypatch.setattr(meter, "peak", lambda: meter.in_use() + 1)
    monkeypatch.setattr(module, "limit_of", lambda *_: free)


@pytest.mark.parametrize("barrier", [True, False])
@pytest.mark.parametrize("caller", ["engine", "model", "part"])
def test_one_rank_calls_the_model_alone(caller, barrier, gathered):
    def loop(job):
        outputs = []
        for batch in range(3):
            steps(job, 1, batch)
            call = job.engine if caller == "engine" and not job.is_plain else job.model
            with torch.inference_mode() if batch == 1 else torch.no_grad():
                for _ in range(2 if batch % 2 == RANK else 0):
                    x = torch.ones(7, device=DEVICE)
                    outputs.append(job.model.head(x) if caller == "part" else call(9))
                if barrier:
                    dist.barrier()
                    gathered.clear()
                    outputs.append(call(8))
                    assert all(count >= 0 for count in gathered)
        return outputs

    assert_same(loop)


def test_a_late_rank_is_waited_for_and_an_evaluation_may_be_uneven(gathered):
    engine, plain = with_twin(models.llama(2))
    time.sleep(RANK)
    with torch.no_grad():
        for seed in range(3 + RANK):
            batch = on_device(tokens(seed))
            torch.testing.assert_close(engine(**batch).loss, plain(**batch).loss)
            assert seed == 3 or min(gathered) >= 0
    train(engine, tokens(RANK))


@pytest.mark.parametrize("config", [FRUGAL, BUDGET], ids=["frugal", "budget"])
def test_one_rank_generates_alone(config, gathered):
    start_anew(config)
    engine, plain = with_twin(models.llama(2))
    gathered.clear()
    if RANK == 0:
        torch.testing.assert_close(generate(engine.module), generate(plain))
        assert -sum(gathered) == size(engine) * (1 if config is BUDGET else 8)
    assert not held(engine)
    engine.train()
    train(engine, tokens(RANK))


def with_lora():
    return get_peft_model(models.llama(2), LoraConfig(r=2, target_modules=["q_proj"]))


@pytest.mark.parametrize("build", [lambda: models.gpt2(2), models.t5, with_lora])
def test_generate_gathers_once_and_ranks_may_end_apart(build, gathered):
    engine, plain = with_twin(build())
    for options in {}, {"num_beams": 2}, {"use_cache": False}:
        gathered.clear()
        # Without a cache, transformers 5.6.1 itself fails on a rank that has finished early.
        count = 5 if models.OLD_TRANSFORMERS and "use_cache" in options else 5 + 4 * RANK
        found = generate(engine.module, count, **options)
        torch.testing.assert_close(found, generate(plain, count, **options))
        assert sum(gathered) == size(engine) and not held(engine)


def test_with_room_for_half_it_moves_half(monkeypatch, gathered):
    engine, plain = with_twin(models.llama(8))
    set_memory(monkeypatch, 4 * size(engine) * (0.6 + RANK))
    for _ in range(2):
        gathered.clear()
        torch.testing.assert_close(generate(engine.module, 20), generate(plain, 20))
    assert 0.45 < sum(gathered) / (20 * size(engine)) < 0.65


def test_weights_make_way_for_a_growing_cache(monkeypatch):
    engine, plain = with_twin(models.llama(10))
    limit, seen = 4 * size(engine) * 1.5, []
    planner = ours("step.step").memory().inference_planner

    def cache():
        return len(seen) * limit / 45 if RANK else 0

    def note(ids, scores):
        seen.append(planner.held_bytes())
        assert seen[-1] + cache() <= limit
        return scores

    set_memory(monkeypatch, limit, cache)
    found = generate(engine.module, 40, logits_processor=[note])
    torch.testing.assert_close(found, generate(plain, 40))
    assert seen[0] == seen[-1] == 0 and max(seen) == 4 * size(engine)


def test_gaps_in_the_allocator_do_not_add_up_over_the_tokens(monkeypatch):
    engine, plain = with_twin(models.llama(8))
    limit, gaps, seen = 4 * size(engine) * 0.6, [], []
    meter = ours("step.step").memory().inference_planner.room.meter

    def note(ids, scores):
        gaps.append(limit / 50)
        seen.append(meter.footprint())
        return scores

    set_memory(monkeypatch, limit)
    monkeypatch.setattr(meter, "footprint", lambda: meter.in_use() + sum(gaps))
    monkeypatch.setattr(meter, "shrink", gaps.clear)
    found = generate(engine.module, 30, logits_processor=[note])
    torch.testing.assert_close(found, generate(plain, 30))
    assert 0.8 * limit < max(seen) <= 1.02 * limit


def test_memory_that_each_token_reuses_is_not_given_back(monkeypatch):
    engine, plain = with_twin(models.llama(8))
    limit, cache, shrinks = 4 * size(engine), [], []
    room = ours("step.step").memory().inference_planner.room

    def note(ids, scores):
        cache[:] = [0.4 * limit]
        return scores

    set_memory(monkeypatch, limit)
    monkeypatch.setattr(room.meter, "peak", lambda: room.meter.in_use() + 0.4 * limit)
    monkeypatch.setattr(room.meter, "footprint", lambda: room.meter.in_use() + sum(cache))
    monkeypatch.setattr(room.meter, "shrink", lambda: shrinks.append(cache.clear()))
    found = generate(engine.module, 30, logits_processor=[note])
    torch.testing.assert_close(found, generate(plain, 30))
    assert len(shrinks) <= 3


def test_a_script_that_gathers_by_itself(gathered):
    engine, plain = with_twin(models.llama(2))
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        gathered.clear()
        if RANK:
            torch.testing.assert_close(generate(engine.module), generate(plain))
        assert not any(gathered)
    engine.train()
    train(engine, tokens(RANK))


def test_an_evaluation_keeps_the_weights_until_its_loader_ends(gathered):
    accelerator, model = Accelerator(), models.llama(2)
    rows = torch.utils.data.DataLoader([tokens(n)["input_ids"][0] for n in range(20)])
    engine, _, loader = accelerator.prepare(model, sgd(model), rows)
    engine.eval()
    gathered.clear()
    for batch in loader:
        with torch.no_grad():
            engine(batch)
    assert sum(gathered) == 2 * size(engine) and not held(engine)


def test_a_frozen_model_stays_gathered_across_steps(gathered):
    model = models.llama(2)
    teacher = engine_for(copy.deepcopy(model).requires_grad_(False))
    engine = engine_for(model, sgd(model))
    for step in range(6):
        gathered.clear()
        batch = on_device(tokens(step + RANK))
        with torch.no_grad():
            target = teacher(**batch).logits
        engine.backward((engine(**batch).logits - target).square().mean())
        engine.step()
    assert held(teacher) == size(teacher) and sum(gathered) == size(engine)
    engine.save_checkpoint("with-a-teacher")
    assert not held(teacher)
