"""The parts of `memory_budget` that need no ranks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import launcher
from launcher.runtime import cgroups, host_memory
from launcher.tuning.budget.allocation import Prices, best_first, choose
from launcher.tuning.budget.forecast import growth, sizes_of
from tests.support import ROOT

PRICES = st.lists(st.integers(1, 100), max_size=6)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(-50, 900), PRICES, PRICES, PRICES, st.permutations(Prices._fields))
def test_a_purchase_fits_and_leaves_too_little_for_more(room, weights, gradients, kept, order):
    prices = Prices(weights, gradients, kept)
    allocation = choose(room, prices, order)
    left = room - sum(prices.of(allocation))
    assert left >= 0 or not any(allocation)
    assert all(kind[n] > left for kind, n in zip(prices, allocation, strict=True) if kind[n:])


def test_a_slow_link_puts_transfers_first():
    assert best_first(1e-8, 1e-9, 4, 2) == ["weights", "gradients", "activations"]
    assert best_first(1e-11, 1e-9, 4, 2)[0] == "activations"


def test_growth_allows_for_attention():
    def sizes(*shape, name="ids"):
        return sizes_of({name: [torch.empty(shape)]}, ())

    before = sizes(4, 100)
    assert [growth(sizes(*s), before) for s in [(8, 100), (4, 200), (1, 400), (2, 50)]] == [
        2, 4, 4, 0.25,
    ]  # fmt: skip
    assert growth(sizes(1, 1, name="pixels"), before) == math.inf


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/task", {"memory.max": 900, "memory.current": 700}),
        ("4:memory:/job/task", {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 700}),
    ],
)
def test_the_limit_of_a_cgroup_above_counts(line, files, tmp_path, monkeypatch):
    job, prefix = tmp_path / line.split(":")[1] / "job", "total_" * ("memory" in line)
    (job / "task").mkdir(parents=True)
    (job / "task/memory.max").write_text("max\n")
    stat = f"{prefix}active_file 30\n{prefix}inactive_file 20\nshmem 99"
    for name, value in (files | {"memory.stat": stat}).items():
        (job / name).write_text(f"{value}\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "OWN", tmp_path / "own")
    assert host_memory.available() == 250


def budget(text):
    plan = launcher.load_config(ROOT / "configs/z3_compile.yaml", [f"memory_budget={text}"])
    return plan.config.memory_budget


def test_a_budget_as_people_type_it():
    typed = ["60GiB", "60 gib", "1.5G", "2800MB", "AUTO", "no", "off", "null"]
    assert list(map(budget, typed)) == ["60GiB"] * 2 + ["1.5GB", "2800MB", "auto"] + [None] * 3


@pytest.mark.parametrize("text", ["60", "80%", "0.8", "1,5GB", "-1GiB", "0GiB", "true", "[1]"])
def test_a_budget_without_a_clear_size_is_refused(text):
    with pytest.raises(launcher.MylaunchError, match="a size with its unit, such as 60GiB"):
        budget(text)
