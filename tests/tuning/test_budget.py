"""`memory_budget` changes what a step costs, and not what comes of it."""

import copy
import functools
from collections import Counter

import deepspeed
import harness
import models
import pytest
import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from harness import RANK, RANKS, default_loss, engine_for, on_device, ours, parity, said, sgd
from models import Net, checkpointed, tokens, vectors
from torch.utils.checkpoint import checkpoint

SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0}
EAGER = {"memory_budget": "auto", "deepspeed": {"zero_optimization": SHARDED}}
COMPILED = EAGER | {"dynamo": {"backend": "aot_eager"}}
MIB = 2**20


def bought():
    return {s.kind: (s.count, s.of) for s in ours("runs.recorder").record.budget.spent}


def llama(layers=3, reentrant=False, **options):
    return checkpointed(models.llama(layers, **options), reentrant)


def training(engine):
    return ours("step.step").step_of(engine).budget


def limit_room(monkeypatch):
    """Takes the place of the measured memory: `room.bytes` are spare on this rank."""
    module = ours("tuning.budget.training_planner")
    choose = module.choose

    def limited(_, prices, order):
        return choose(limited.bytes, prices, order)

    limited.bytes = 2**40
    monkeypatch.setattr(module, "choose", limited)
    return limited


def count_moved(monkeypatch):
    """The elements that this rank has gathered and reduced."""
    counts, stage3 = Counter(), DeepSpeedZeroOptimizer_Stage3
    note, add = ours("sharding.check").note_gather, stage3._add_grad_to_ipg_bucket

    def gather(weights):
        counts["gathered"] += sum(w.ds_numel for w in weights if w.ds_status.name != "AVAILABLE")
        note(weights)

    def reduce(optimizer, weight):
        counts["reduced"] += weight.ds_numel
        add(optimizer, weight)

    monkeypatch.setattr(ours("sharding.check"), "note_gather", gather)
    monkeypatch.setattr(stage3, "_add_grad_to_ipg_bucket", reduce)
    return counts


def run(engine, micro_batches, length=6):
    for seed in range(micro_batches):
        engine.backward(default_loss(engine, on_device(tokens(seed + RANK, length))))
        engine.step()


def warm_engine(model, **config):
    engine = engine_for(model, sgd(model), gradient_accumulation_steps=3, **config)
    run(engine, 9)
    return engine


@pytest.mark.ranks(COMPILED)
def test_a_step_moves_each_weight_once_and_runs_each_block_once(monkeypatch):
    moved = count_moved(monkeypatch)
    model, runs = llama(), []
    size = sum(weight.numel() for weight in model.parameters())
    result = parity(model, tokens, gradient_accumulation_steps=3, gradient_clipping=0.05,
                    between=lambda *_: runs.append(moved.copy()))  # fmt: skip
    assert result.error < 1e-3
    assert runs[2] - runs[1] == {"gathered": size, "reduced": size}
    assert runs[0]["reduced"] == 3 * size
    assert bought() == {"weights": (6, 6), "gradients": (6, 6), "activations": (3, 3)}
    assert result.graphs in (1, 2) and not result.breaks
    assert model.is_gradient_checkpointing
    summary = ours("runs.summary").summary_lines(result.record, [])
    assert "to send them once a step (6 of 6 modules)" in summary[-2]


def round_each(blocks, x, reentrant):
    for block in blocks:
        x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
    return x


@pytest.mark.ranks(EAGER)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_scripts_own_checkpoint_is_skipped(stage, reentrant):
    harness.start_anew(EAGER | {"deepspeed": {"zero_optimization": SHARDED | {"stage": stage}}})
    model, calls, counts = Net(functools.partial(round_each, reentrant=reentrant), layers=3), [], []
    model.blocks[0].up.register_forward_hook(lambda up, *_: calls.append(up))

    def count(engine, _):
        counts.append(calls.count(model.blocks[0].up))
        calls.clear()

    assert parity(model, vectors, gradient_accumulation_steps=3, between=count).error < 1e-3
    assert (counts[0], counts[2]) == (6, 3)


def with_lora(model):
    import peft

    model.enable_input_require_grads()
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.ranks(EAGER)
@pytest.mark.parametrize("case", ["tied", "lora", "reentrant", "offload"])
def test_ranks_whose_room_and_batches_differ_and_change(case, monkeypatch):
    room = limit_room(monkeypatch)
    model = llama(reentrant=case == "reentrant", tie_word_embeddings=case == "tied")
    model, seen = with_lora(model) if case == "lora" else model, set()
    zero = {"offload_optimizer": {"device": "cpu"}} if case == "offload" else {}

    def loss(model, batch):
        if hasattr(model, "micro_steps"):
            room.bytes = [10**9, 30_000, 10**9, 55_000, 0][(model.micro_steps + RANK * 5) % 5]
            room.bytes += RANK * 10_000
            seen.add(training(model).allocation)
        return default_loss(model, batch)

    batch = lambda seed: tokens(seed, 6 + seed % RANKS)  # noqa: E731
    config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    assert parity(model, batch, loss=loss, gradient_accumulation_steps=4, **config).error < 1e-3
    assert len(seen) >= 3


def weights_after(budget, script, config=(), **options):
    """`script(engine)` from the same start, with or without a budget."""
    harness.start_anew(EAGER | {"memory_budget": budget} | dict(config))
    model = llama(attention_dropout=0.3)
    engine = engine_for(model, sgd(model), gradient_accumulation_steps=3, **options)
    script(engine)
    return harness.whole(model), engine


def short_last_accumulation(engine):
    for micro, is_last in enumerate([0, 0, 1, 0, 0, 1, 0, 1, 0, 0, 1]):
        engine.set_gradient_accumulation_boundary(bool(is_last))
        engine.backward(default_loss(engine, on_device(tokens(micro + RANK))))
        engine.module.zero_grad()  # does nothing under ZeRO-3
        engine.step()


def boundary_after_the_backward(engine):
    for micro in range(9):
        engine.set_gradient_accumulation_boundary(False)
        engine.backward(default_loss(engine, on_device(tokens(micro + RANK))))
        engine.set_gradient_accumulation_boundary(micro % 3 == 2)
        engine.step()


def overflow_in_a_held_gradient(engine):
    for micro in range(12):
        loss = default_loss(engine, on_device(tokens(micro + RANK)))
        engine.backward(loss * (1e9 if (micro, RANK) == (6, 1) else 1))
        engine.step()
    assert engine.skipped_steps == 1


def reads_gradients_early(engine):
    run(engine, 7)
    weight = engine.module.lm_head.weight
    deepspeed.utils.safe_set_full_grad(weight, deepspeed.utils.safe_get_full_grad(weight) * 3)
    run(engine, 5)


def interrupted(engine):
    run(engine, 7)
    with torch.no_grad():
        engine(**on_device(tokens(0, 9)))
        engine.module.lm_head.weight.mul_(0.9)
    run(engine, 3)
    engine.module.eval().generate(on_device(tokens(0))["input_ids"], max_new_tokens=2,
                                  min_new_tokens=2, do_sample=False)  # fmt: skip
    engine.train()
    run(engine, 2)


@pytest.mark.ranks(EAGER)
@pytest.mark.parametrize(
    "script",
    [
        short_last_accumulation,
        boundary_after_the_backward,
        overflow_in_a_held_gradient,
        reads_gradients_early,
        interrupted,
    ],
)
def test_the_same_weights_as_without_a_budget(script):
    is_fp16 = script is overflow_in_a_held_gradient
    options = {"fp16": {"enabled": is_fp16, "initial_scale_power": 6}}
    expected, _ = weights_after(None, script, **options)
    found, _ = weights_after("auto", script, **options)
    assert bought()["activations"] == (3, 3)
    torch.testing.assert_close(found, expected, atol=1e-3 if is_fp16 else 1e-6, rtol=0)


def holds(engine):
    own = training(engine)
    return own.weights.held_bytes() + own.gradients.held_bytes()


@pytest.mark.ranks(EAGER)
def test_all_is_given_back_before_anything_else_needs_memory():
    engine, ids = warm_engine(llama()), on_device(tokens(0))["input_ids"]
    assert holds(engine) == 0

    def second_model():
        with deepspeed.zero.Init():
            models.llama(1)

    for other in (
        lambda: torch.no_grad()(engine)(input_ids=ids),
        lambda: engine.module.generate(ids, max_new_tokens=1),
        lambda: engine.save_checkpoint("budgeted"),
        second_model,
    ):
        run(engine, 1)
        assert holds(engine) > 0
        other()
        assert holds(engine) == 0
        run(engine, 5)


@pytest.mark.ranks(EAGER)
def test_a_reference_model_that_runs_in_every_micro_batch_costs_no_gain(monkeypatch):
    moved = count_moved(monkeypatch)
    reference, model = engine_for(models.llama(1)), llama()
    engine = engine_for(model, sgd(model), gradient_accumulation_steps=3)
    for micro in range(12):
        moved.clear() if micro == 9 else None
        torch.no_grad()(reference)(**on_device(tokens(0)))
        run(engine, 1)
    assert moved["reduced"] == sum(weight.ds_numel for weight in model.parameters())


@pytest.mark.ranks(EAGER)
def test_a_checkpoint_moves_between_budgets():
    def save(engine):
        run(engine, 9)
        engine.save_checkpoint("moved")
        torch.manual_seed(1)
        run(engine, 6)

    def load(engine):
        engine.load_checkpoint("moved")
        torch.manual_seed(1)
        run(engine, 6)

    expected, _ = weights_after("auto", save)
    torch.testing.assert_close(weights_after(None, load)[0], expected, atol=1e-6, rtol=0)


@pytest.mark.ranks(EAGER)
@pytest.mark.parametrize(
    ("typed", "kind", "count"),
    [
        ({"zero_optimization": {"stage3_max_reuse_distance": 0}}, "weights", 0),
        ({"zero_optimization": {"stage3_max_live_parameters": 5000}}, "weights", 1),
        ({"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}, "gradients", 0),
    ],
)
def test_what_the_user_typed_wins(typed, kind, count):
    warm_engine(llama(), **copy.deepcopy(typed))
    assert bought()[kind] == (count, count)
    lines = ours("runs.summary").summary_lines(ours("runs.recorder").record, [])
    assert ("stage3_max" if kind == "weights" else "data_types") in "".join(lines)


@pytest.mark.ranks(EAGER | {"memory_budget": "10MiB"}, count=1)
def test_a_budget_below_the_frugal_need(capsys):
    warm_engine(llama())
    assert bought()["activations"] == (0, 3)
    assert said(capsys, "memory_budget is 10 MiB, but rank 0 needs ")


@pytest.mark.ranks(EAGER)
def test_a_batch_that_grows_tenfold_is_measured_before_anything_is_spent(monkeypatch):
    """The meter is a stand-in, whose peak follows the batch: 10 MiB for each token of a sample."""
    model, length = llama(), 6
    engine = engine_for(model, sgd(model), gradient_accumulation_steps=3)
    own = training(engine)
    figures = {"in_use": 100, "footprint": 100, "capacity": 1000}
    for name, figure in figures.items():
        monkeypatch.setattr(own.meter, name, lambda figure=figure: figure * MIB)
    monkeypatch.setattr(own.meter, "peak", lambda: (100 + 10 * length) * MIB)
    run(engine, 10)
    assert holds(engine) > 0
    for length, fits in (60, True), (90, False):
        run(engine, 1, length if RANK else 6)
        assert (holds(engine), own.allocation) == (0, (0, 0, 0))
        run(engine, 2, length if RANK else 6)
        assert any(own.allocation) == fits


@pytest.mark.ranks(EAGER)
def test_room_is_left_for_a_gap_as_large_as_the_largest_weight(monkeypatch):
    model = llama()
    largest = max(weight.nbytes for weight in model.parameters())
    engine = engine_for(model, sgd(model), gradient_accumulation_steps=3)
    own, module = training(engine), ours("tuning.budget.training_planner")
    for name, figure in {"in_use": 0, "footprint": 0, "peak": MIB, "capacity": 2**40}.items():
        monkeypatch.setattr(own.meter, name, lambda figure=figure: figure)
    monkeypatch.setattr(module, "LIMIT_SECONDS", 0)
    monkeypatch.setattr(module, "MARGIN", 0)
    own.budget = 10 * MIB
    run(engine, 9)
    for spare, buys in (largest, False), (2 * largest + MIB, True):
        own.budget = MIB + spare
        run(engine, 1)
        assert any(own.allocation) == buys


@pytest.mark.ranks(EAGER)
@pytest.mark.parametrize("change", ["plain head", "no checkpoints"])
def test_a_micro_batch_of_another_kind_is_measured_before_anything_is_spent(change):
    config = models.hf.LlamaConfig(**models.SMALL | {"vocab_size": 10_000}, num_hidden_layers=2)
    model = checkpointed(models.hf.LlamaForCausalLM(config))
    engine, spent = warm_engine(model), []
    if change == "no checkpoints":
        model.gradient_checkpointing_disable()
    for _ in range(6):
        output = engine(**on_device(tokens(RANK)))
        spent.append(any(training(engine).allocation))
        if change == "plain head":
            output.logits.argmax()
        engine.backward(output.loss)
        engine.step()
    assert spent.index(False) == (2 if change == "plain head" else 0)
    assert spent[-1]


class Counts(models.Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.ranks(EAGER)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_that_changes_itself_is_always_recomputed(reentrant):
    model = Net(functools.partial(round_each, reentrant=reentrant), block=Counts, layers=2)
    assert parity(model, vectors, steps=5).error < 1e-4
    assert [block.calls for block in model.blocks] == [10, 10]


@pytest.mark.ranks(EAGER)
def test_an_evaluation_in_inference_mode_amid_an_accumulation():
    seeds = []

    def loss(model, batch):
        seeds.append(model)
        if hasattr(model, "module") and seeds.count(model) % 3 == 0:  # the engine, with sums held
            with torch.inference_mode():
                model(**on_device(tokens(0, length=40)))
        return default_loss(model, batch)

    assert parity(llama(), tokens, loss=loss, gradient_accumulation_steps=3, steps=5).error < 1e-3
