"""Train each architecture that takes a mask on padded batches, as plain torch does."""

import importlib
import inspect
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from torch.utils._pytree import tree_leaves

from ..forks import Result
from . import architectures, parity


def cases() -> dict[str, str]:
    def takes_a_mask(name: str) -> bool:
        try:
            forward = getattr(transformers, name).forward
        except (AttributeError, ImportError):  # it needs a package that is not installed
            return False
        return {"input_ids", "attention_mask"} <= inspect.signature(forward).parameters.keys()

    return {kind: name for kind, name in architectures.cases().items() if takes_a_mask(name)}


def _padded(batch: dict[str, Any], step: int) -> dict[str, Any]:
    """On the right, and from the third step on on the left."""
    rows, length = batch["input_ids"].shape
    lengths = torch.tensor([[length]] + [[length // 2 - step % 2]] * (rows - 1))
    mask = (torch.arange(length) < lengths).long()
    return batch | {"attention_mask": mask if step < 2 else mask.flip(1)}


def _loss_of(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Of the first output that has a gradient, at the real positions if it has any."""
    transformers.set_seed(0)
    outputs = tree_leaves(model(**batch))
    first = next(t for t in outputs if torch.is_tensor(t) and t.requires_grad).float()
    mask = batch["attention_mask"].bool()
    read = (first[mask] if first.shape[:2] == mask.shape else first).nan_to_num(0, 0, 0).flatten()
    return (read.tanh() * torch.arange(len(read)).cos()).mean()


def _train(model: Any, batch: dict[str, Any], accelerator: Any = None) -> None:
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    model.train()
    if accelerator:
        model, optimizer = accelerator.prepare(model, optimizer)
    backward = accelerator.backward if accelerator else torch.Tensor.backward
    for step in range(4):
        backward(_loss_of(model, _padded(batch, step)))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def check(class_name: str) -> Result:
    model_class = getattr(transformers, class_name)
    try:
        _, batch = architectures.in_plain_torch(model_class)
        before = parity.copy_of(plain := architectures.loaded(model_class))
        _train(plain, batch)
        after = parity.copy_of(plain)
        assert all(value.isfinite().all() for value in after.values())
    except Exception as error:
        return Result("skipped", f"plain torch: {error!r}"[:200])
    accelerator, model = Accelerator(), architectures.loaded(model_class)
    for name, weight in model.named_parameters():
        weight.requires_grad = plain.get_parameter(name).requires_grad
    _train(model, batch, accelerator)
    update = parity.size_of_update(after, before)
    parity.require_equal("trained", parity.copy_of(model), after, update)
    tuned = importlib.import_module("_mylaunch.runs.recorder").record.tuning
    return Result("passed", "and gains" if tuned.get("padding left out") else "and stays padded")
