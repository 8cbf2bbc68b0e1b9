"""Frozen weights are not sent again, and the backward ends above the frozen layers."""

import models
import peft
import pytest
import torch
from harness import RANK, default_loss, engine_for, on_device, ours, parity, sgd, start_anew
from models import checkpointed, tokens

from tests.tuning.test_budget import COMPILED, EAGER, count_moved, limit_room, run

pytestmark = pytest.mark.ranks(EAGER)


def with_lora(layers=4, **options):
    adapter = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(models.llama(layers), adapter)


def elements(model, trains):
    return sum(w.ds_numel for w in model.parameters() if w.requires_grad == trains)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("optimizer", [sgd, lambda model: torch.optim.Adagrad(model.parameters())])
def test_only_the_adapter_is_gathered(accumulation, optimizer, monkeypatch):
    model, moved = with_lora(), count_moved(monkeypatch)
    engine = engine_for(model, optimizer(model), gradient_accumulation_steps=accumulation)
    run(engine, 4 * accumulation)
    moved.clear()
    run(engine, 2 * accumulation)
    assert moved["gathered"] == 2 * elements(model, trains=True)


def test_with_room_for_half_of_the_base_half_is_gathered(monkeypatch):
    model, room, moved = with_lora(12), limit_room(monkeypatch), count_moved(monkeypatch)
    engine = engine_for(model, sgd(model))
    room.bytes = 2 * (base := elements(model, trains=False))
    run(engine, 4)
    moved.clear()
    run(engine, 1)
    assert 0.45 < (moved["gathered"] - elements(model, trains=True)) / base < 0.6


def test_a_base_that_does_not_fit_beside_the_step_is_released_for_it(monkeypatch):
    engine = engine_for(model := with_lora(), sgd(model))
    run(engine, 3)
    budget = ours("step.step").step_of(engine).budget
    budget._peak_of_a_step = budget.limit * 2
    run(engine, 1)
    assert budget.allocation.weights == 0
    assert all(weight.ds_status.name == "NOT_AVAILABLE" for weight in model.parameters())


@pytest.mark.parametrize("config", [EAGER, COMPILED], ids=["eager", "compiled"])
def test_writes_to_a_kept_base_and_a_save_change_nothing(config):
    @torch.no_grad()
    def between(engine, plain):
        for model in engine.module, plain:
            model.get_base_model().model.layers[1].mlp.up_proj.weight.mul_(1.5)
        if engine.global_steps == 4:
            engine.save_checkpoint("kept-base")

    start_anew(config)
    assert parity(with_lora(), tokens, between=between, steps=7).error < 1e-4


def top_half(reentrant):
    model = with_lora(layers_to_transform=[2, 3])
    model.enable_input_require_grads()
    return checkpointed(model, reentrant)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_updates_of_a_frozen_bottom_half(stage, reentrant):
    start_anew(COMPILED, f"deepspeed.zero_optimization.stage={stage}")
    assert parity(top_half(reentrant), tokens, steps=4).error < 1e-4


def test_the_backward_ends_at_the_first_trainable_layer():
    def products(*overrides, hook=None):
        start_anew(EAGER, "memory_budget=no", *overrides)
        engine = engine_for(model := top_half(False).train(), sgd(model))
        if hook:
            model.get_input_embeddings().register_forward_hook(hook)
        loss = default_loss(engine, on_device(tokens(RANK)))
        with torch.profiler.profile() as profile:
            engine.backward(loss)
        return sum(event.count for event in profile.key_averages() if event.key == "aten::mm")

    whole = products("tuning.frozen_layers=false")
    assert products() < 0.6 * whole
    assert products(hook=lambda module, args, output: output.retain_grad()) == whole
