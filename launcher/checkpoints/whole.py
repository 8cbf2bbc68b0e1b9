"""State dicts with whole weights in place of ZeRO-3's placeholders."""

import copy
import os
import socket
import time
from pathlib import Path
from typing import Any

import torch

from ..errors import MylaunchError
from ..runtime import host_memory, ranks
from ..runtime.callers import in_script
from ..runtime.zero import GATHERED_BY_SCRIPT
from ..tensors import collective_gather, shard_server
from .files import file_bytes, replacing, write_safetensors


def with_whole_weights(state: dict[str, Any], call: str, *, alone: bool = False) -> dict[str, Any]:
    """`state` was taken with keep_vars=True. Sharded weights come back whole, on the CPU."""
    sharded = _sharded(state)
    if not all(map(shard_server.can_fetch, sharded)):
        raise MylaunchError(
            f"{in_script(call)} cannot fetch weights that are on NVMe, quantized, or sharded over "
            "only some ranks. Call accelerator.get_state_dict(model) or "
            "engine.save_16bit_model(folder) on all ranks."
        )
    fetched = _fetch_if_it_fits(sharded, state, call, alone) if sharded else []
    wholes = dict(zip(map(id, sharded), fetched, strict=True))
    result = copy.copy(state)  # keeps the `_metadata` of torch's state dicts
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            result[name] = wholes[id(value)] if id(value) in wholes else value.detach()
    return result


def _fetch_if_it_fits(
    sharded: list[Any], state: dict[str, Any], call: str, alone: bool
) -> list[torch.Tensor]:
    hub, needed = shard_server.current(), sum(p.ds_numel * p.element_size() for p in sharded)
    # The other ranks of this node may be fetching their own copies at this moment.
    key = f"fetching/{socket.gethostname()}"
    free, on_node = host_memory.available(), hub.store.add(key, needed)
    try:
        if on_node <= free:
            return collective_gather.fetch(sharded, others_may_call=not alone)
    finally:
        hub.store.add(key, -needed)
    beside = f", beside {_gib(on_node - needed)} for other ranks" if on_node > needed else ""
    raise save_rescue_copy(
        state,
        call,
        f"needs {_gib(needed)} for the whole model{beside}, and the job has {_gib(free)} free on "
        "this node. Call save_pretrained, which writes a file at a time.",
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.3g} GiB"


def is_streamable(state: dict[str, Any]) -> bool:
    return all(map(shard_server.can_fetch, _sharded(state)))


def save_rescue_copy(state: dict[str, Any], call: str, problem: str) -> MylaunchError:
    """Put the whole weights in the run directory, and return the error that says so."""
    folder = Path(os.environ.get("MYLAUNCH_RUN_DIR", ".")) / "rescued-weights"
    message = f"{in_script(call)} {problem}"
    if not is_streamable(state):
        return MylaunchError(message)
    # All ranks may be here. The first to fail ends the job, so none leaves before it is written.
    store = shard_server.current().store
    if store.add("rescue", 1) == 1:
        try:
            _write(state, folder)
            store.set(
                "rescued", f"The whole trained weights are in {folder} (rank {ranks.rank()})."
            )
        except Exception as error:  # safetensors has a class of its own for a full disk
            store.set("rescued", f"The weights could not be written to {folder}: {error}.")
    while not store.check(["rescued"]):
        time.sleep(shard_server.POLL_SECONDS)
    return MylaunchError(f"{message}\n{store.get('rescued').decode()}")


def _sharded(state: dict[str, Any]) -> list[Any]:
    """Each parameter once. One that is gathered may hold changes that its shards lack as yet."""
    unique = {id(value): value for value in state.values() if hasattr(value, "ds_id")}
    return [p for p in unique.values() if not hasattr(p, GATHERED_BY_SCRIPT)]


def _write(state: dict[str, Any], folder: Path) -> None:
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    sizes = {n: getattr(t, "ds_numel", t.numel()) * t.element_size() for n, t in tensors.items()}

    def fetch(names: list[str]) -> dict[str, torch.Tensor]:
        return {name: one_whole(tensors[name]) for name in names}

    with replacing(folder) as draft:
        write_safetensors(sizes, fetch, draft, file_bytes=file_bytes())


def one_whole(tensor: torch.Tensor) -> torch.Tensor:
    if not _sharded({"": tensor}):
        return tensor.detach()
    return collective_gather.fetch([tensor], others_may_call=False)[0]
