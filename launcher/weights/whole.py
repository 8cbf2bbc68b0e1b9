"""State dicts with whole weights in place of ZeRO-3's placeholders."""

import copy
import os
from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import MylaunchError
from ..runtime import ranks
from ..runtime.callers import in_script
from ..runtime.zero import GATHERED_BY_SCRIPT
from . import exchange
from .files import write_safetensors


def with_whole_weights(state: dict[str, Any], call: str) -> dict[str, Any]:
    """`state` was taken with keep_vars=True. Sharded weights come back whole, on the CPU."""
    sharded = _sharded(state)
    if not all(map(exchange.can_fetch, sharded)):
        raise MylaunchError(
            f"{in_script(call)} cannot fetch weights that are on NVMe, quantized, or sharded over "
            "only some ranks. Call accelerator.get_state_dict(model) or "
            "engine.save_16bit_model(folder) on all ranks."
        )
    needed = sum(p.ds_numel * p.element_size() for p in sharded)
    if needed > psutil.virtual_memory().available:
        raise lose_nothing(
            state,
            call,
            f"needs {needed / 2**30:.0f} GiB for the whole model, more than this node has free. "
            "Call save_checkpoint or save_state on all ranks, and then `mylaunch export`.",
        )
    fetched = exchange.current().fetch(sharded) if sharded else []
    wholes = dict(zip(map(id, sharded), fetched, strict=True))
    result = copy.copy(state)  # keeps the `_metadata` of torch's state dicts
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            result[name] = wholes[id(value)] if id(value) in wholes else value.detach()
    return result


def lose_nothing(state: dict[str, Any], call: str, problem: str) -> MylaunchError:
    """Put the whole weights in the run directory, and return the error that says so."""
    folder = Path(os.environ.get("MYLAUNCH_RUN_DIR", ".")) / "rescued-weights"
    message = f"{in_script(call)} {problem}"
    if not all(map(exchange.can_fetch, _sharded(state))):
        return MylaunchError(message)
    # All ranks may be here. The first to fail ends the job, so none leaves before it is written.
    store = exchange.current().store
    if store.add("rescue", 1) == 1:
        try:
            _write(state, folder)
            store.set(
                "rescued", f"The whole trained weights are in {folder} (rank {ranks.rank()})."
            )
        except OSError as error:
            store.set("rescued", f"The weights could not be written to {folder}: {error}.")
    store.wait(["rescued"], exchange.current().timeout)
    return MylaunchError(f"{message}\n{store.get('rescued').decode()}")


def _sharded(state: dict[str, Any]) -> list[Any]:
    """Each parameter once. One that is gathered may hold changes that its shards lack as yet."""
    unique = {id(value): value for value in state.values() if hasattr(value, "ds_id")}
    return [p for p in unique.values() if not hasattr(p, GATHERED_BY_SCRIPT)]


def _write(state: dict[str, Any], folder: Path) -> None:
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    sizes = {n: getattr(t, "ds_numel", t.numel()) * t.element_size() for n, t in tensors.items()}

    def fetch(names: list[str]) -> dict[str, torch.Tensor]:
        return with_whole_weights({name: tensors[name] for name in names}, "saving")

    write_safetensors(sizes, fetch, folder)
