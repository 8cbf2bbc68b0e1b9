"""Where a step's time goes, and whether two runs can be told apart."""

import itertools

import models
import pytest
import torch
from harness import engine_for, on_device, ours, sgd

from launcher.runs import advice, comparison
from launcher.runs.records import Record, Split
from tests.jobs import RELEASING


@pytest.mark.ranks({"deepspeed": {"zero_optimization": RELEASING}})
def test_each_delay_lands_in_its_own_part(monkeypatch):
    """The clock is a stand-in that only the delays move."""
    phases, now = ours("runs.phases"), [0.0]
    monkeypatch.setattr(ours("runs.clock"), "mark", lambda: now[0])
    monkeypatch.setattr(phases, "_steps", 0)
    phases._splits.clear()

    def delay(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    model = models.llama(2)
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(delay(8))
    model.model.layers[0].mlp.register_forward_hook(delay(2))
    engine = engine_for(model, optimizer)
    epilogue = engine.optimizer.overlapping_partition_gradients_reduce_epilogue
    engine.optimizer.overlapping_partition_gradients_reduce_epilogue = lambda: (
        delay(4)(),
        epilogue(),
    )
    mask = {"attention_mask": (torch.arange(8) < 6).expand(2, 8)}
    for step in range(5):
        delay(1000 if step == 3 else 1)()  # an evaluation or a save
        engine.backward(engine(**on_device(models.tokens(step, 8) | mask)).loss)
        engine.step()
    found = phases.medians().model_dump(exclude={"steps"})
    assert list(found.values()) == [1, 2, 4, 8, 12, 0.25]


def job(*splits, padding=0.0):
    names, zero = ("data", "compute", "waiting", "optimizer"), {"zero_optimization": {"stage": 3}}
    rest = {"steps": 9, "tokens": 100, "padding": padding}
    made = (Split(**dict(zip(names, split, strict=True)), **rest) for split in splits)
    return advice.time_split([Record(rank=n, split=s, deepspeed=zero) for n, s in enumerate(made)])


@pytest.mark.parametrize(
    ("splits", "padding", "words"),
    [
        ([(0, 9, 1, 0)] * 2, 0.1, []),
        ([(5, 5, 0, 0)] * 2, 0.5, ["num_workers", "pack them"]),
        ([(0, 5, 5, 0)] * 2, 0, ["Set memory_budget: auto"]),
        ([(0, 5, 0, 5)] * 2, 0, ["The optimizer is slow"]),
        ([(0, 5, 5, 0), (0, 10, 0, 0), (0, 5, 5, 0)], 0, ["wait for rank 1"]),
    ],
)
def test_advice_only_where_a_part_is_large(splits, padding, words):
    split = job(*splits, padding=padding)
    assert all(word in line for word, line in zip(words, split["advice"], strict=True))
    assert f"{10 * len(splits)} tokens a second" in "\n".join(advice.as_lines(split))


def speed(eager, compiled, disturbance=0):
    trials = [
        comparison.Trial([[1.0]], 0, False, False, steps, 10, 0, 1, disturbance)
        for steps in (eager, compiled)
    ]
    return comparison.as_text(comparison.verdict(*trials, None))


def test_compare_says_when_it_cannot_tell():
    steady, slow = [1, 1.1, 0.9, 1, 1.05, 1], [2, 2.2, 1.9, 2, 2.1, 2]
    assert "2.00x faster" in speed(slow, steady) and "1.73x to 2.44x" in speed(slow, steady)
    assert "after 10 steps" in speed(slow, steady)
    assert "cannot tell: only 3 steps" in speed([5, 5, 5], [1, 1, 1])
    assert "cannot tell: other processes took 60%" in speed(slow, steady, 0.6)
    assert "cannot tell: the difference is within" in speed([*slow, 0.8], steady)
    outliers = list(itertools.chain(slow * 4, [0.1, 50]))
    assert "2.00x faster" in speed(outliers, steady)
