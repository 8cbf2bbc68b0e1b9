"""Two steps and a save, in plain torch and under ZeRO-3. Both ranks have the same batch."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

State = dict[str, torch.Tensor]
TOLERANCE = 2e-3


def own_folder(name: str) -> str:
    return f"{name}-{os.environ['RANK']}"


def loss_of(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Of every output that has a gradient, so that no labels are needed."""
    transformers.set_seed(0)
    outputs = [t for t in tree_leaves(model(**batch)) if torch.is_tensor(t) and t.requires_grad]
    outputs = [t.float().nan_to_num(0, 0, 0).flatten() for t in outputs if t.numel()]
    return sum((t.tanh() * torch.arange(len(t)).cos()).mean() for t in outputs)


def train(model: Any, batch: dict[str, Any], accelerator: Any = None) -> None:
    """Two steps, since ZeRO-3 prefetches only from the second on."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    model.train()
    if accelerator:
        model, optimizer = accelerator.prepare(model, optimizer)
    for _ in range(2):
        (accelerator.backward if accelerator else torch.Tensor.backward)(loss_of(model, batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def copy_of(model: Any) -> State:
    return {
        name: value.clone() for name, value in model.state_dict().items() if torch.is_tensor(value)
    }


def read(folder: str) -> State:
    files = sorted(Path(folder).rglob("*.safetensors"))
    return {name: value for file in files for name, value in load_file(file).items()}


def distances(first: State, second: State) -> dict[str, float]:
    assert first.keys() == second.keys(), f"other names: {sorted(first.keys() ^ second.keys())[:4]}"
    for name in first:
        assert first[name].shape == second[name].shape, f"{name} has another shape"
    apart = {name: first[name].double() - second[name].double() for name in first}
    same = {name: first[name].isclose(second[name].to(first[name]), 0, 0, True) for name in first}
    return {name: float(apart[name].masked_fill(same[name], 0).norm()) for name in first}


def size_of_update(after: State, before: State) -> float:
    return float(torch.tensor(list(distances(after, before).values())).norm())


def require_equal(what: str, found: State, expected: State, update: float = 0) -> None:
    """Within a small share of the size of the update."""
    apart = distances(found, expected)
    worst = max(apart, key=lambda name: torch.tensor(apart[name]).nan_to_num(1e9), default=None)
    total = float(torch.tensor(list(apart.values())).norm())
    assert total <= TOLERANCE * update, f"{what}: {total:.2g} off, of {update:.2g}; most in {worst}"
