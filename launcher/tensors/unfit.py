"""Weights that do not fit ZeRO's flat tensors, which hold real numbers and each element once."""

from collections.abc import Iterable
from typing import Any

import torch

from ..errors import Refusal
from ..runtime.callers import in_script
from ..runtime.zero import Module, weights_of
from ..sharding.weight import record_of
from .weight_access import MEMORY, NARROWED

STAGE_0 = "or pass --set deepspeed.zero_optimization.stage=0."


def make_dense(model: Module) -> None:
    """DeepSpeed cannot broadcast a weight with other strides, as of `channels_last`."""
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and not weight.is_contiguous():
            weight.data = weight.data.contiguous()


def refuse(model: Module, optimizer: Any, device: torch.device) -> None:
    """Before the engine is built."""
    names = {weight: name for name, weight in model.named_parameters()}
    sparse = {m.weight for m in model.modules() if _has_sparse_gradients(m)}
    for weight in (weight for weight in weights_of(optimizer) or names if weight.requires_grad):
        if weight not in names and record_of(weight) is None:
            problem = (
                f"a tensor of shape {tuple(weight.shape)} that is no weight of the model. Make it "
                "a Parameter of the model, give it an optimizer that is not prepared,"
            )
        elif weight.is_complex():
            problem = f"the complex {names[weight]}. Keep it as torch.view_as_real gives it,"
        elif weight in sparse:
            problem = f"{names[weight]} with sparse gradients. Build it with sparse=False,"
        else:
            continue
        raise Refusal(f"{in_script('The optimizer')}: ZeRO cannot train {problem} {STAGE_0}")
    # In plain torch too, a move to another device gives each weight memory of its own.
    refuse_changes((name, w) for w, name in names.items() if w.device == device)


def refuse_changes(weights: Iterable[tuple[str, Any]]) -> None:
    """Before each step."""
    first: dict[Any, tuple[str, Any]] = {}
    for name, weight in weights:
        if NARROWED in vars(weight):
            raise Refusal(
                f"{in_script('The step')} follows a cast of {name}, which ZeRO-3 has sharded. Cast "
                "the model after training or before the engine is built, or set mixed_precision."
            )
        other_name, other = first.setdefault(_memory_of(weight), (name, weight))
        if other is not weight and (weight.requires_grad or other.requires_grad):
            raise Refusal(
                f"{in_script('The model')} has {other_name} and {name} in the same memory, and "
                "ZeRO would train them apart. Assign a clone(). To tie them, assign the Parameter "
                "itself, before the engine is built."
            )


def _memory_of(weight: Any) -> Any:
    if hasattr(weight, "ds_id") or not weight.numel():
        return vars(weight).get(MEMORY, id(weight))
    return weight.untyped_storage()._cdata, weight.storage_offset()


def _has_sparse_gradients(module: Module) -> bool:
    return isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
