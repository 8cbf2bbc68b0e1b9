"""The checkpoint of a sharded model that has no optimizer: each rank's shards, and the buffers.

DeepSpeed can neither save nor load one, but `accelerator.save_state` asks it of each model:
https://github.com/huggingface/accelerate/issues/3140
"""

import os
from pathlib import Path
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.zero import name_of
from ..tensors import shard_writes

FORMAT = 1
DEFAULT_TAG = "frozen"
FILE = "frozen_rank_{}_of_{}.pt"


def is_in(folder: Path) -> bool:
    return any(folder.glob(FILE.format("*", "*")))


def save(engine: Any, folder: Path, client_state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A shard may be a view, and torch would write all of the buffer that it lies in.
    tensors = {name: t.to("cpu", copy=True) for name, t in _own_tensors(engine).items()}
    torch.save(
        {"format": FORMAT, "tensors": tensors, "client_state": client_state}, _own_file(folder)
    )


def load(engine: Any, folder: Path) -> dict[str, Any]:
    """Returns the `client_state` of the save."""
    count = int(max(folder.glob(FILE.format("*", "*")), key=os.path.getmtime).stem.split("_")[-1])
    numbers = [ranks.rank()] if count == ranks.world_size() else range(count)
    files = [_read(folder / FILE.format(number, count)) for number in numbers]
    saved = [file["tensors"] for file in files]
    own, weights = _own_tensors(engine), dict(engine.module.named_parameters())

    def shape(name: str) -> tuple[int, ...]:
        return (-(-weights[name].ds_numel // count),) if name in weights else own[name].shape

    if {name: shape(name) for name in own} != {name: t.shape for name, t in saved[0].items()}:
        raise Refusal(f"{folder} holds another model. Prepare the models in the order of the save.")
    engine.empty_partition_cache()  # or a weight that stays gathered would keep its old value
    for name, tensor in own.items():
        is_cut_anew = name in weights and count != ranks.world_size()
        parts = [each[name] for each in saved]
        tensor.copy_(own_part(parts, weights[name]) if is_cut_anew else parts[0])
    return files[0].get("client_state", {})


def own_part(shards: list[torch.Tensor], weight: Any) -> torch.Tensor:
    """This rank's shard of `weight`, from those of another number of ranks. Reads only that."""
    length = weight.partition_numel()
    start, old = weight.ds_process_group.rank() * length, len(shards[0])
    parts = [
        s[max(start - n * old, 0) : max(start + length - n * old, 0)] for n, s in enumerate(shards)
    ]
    part = torch.cat(parts)
    return torch.nn.functional.pad(part, (0, length - len(part)))


def _read(file: Path) -> dict[str, Any]:
    if not file.exists():
        raise Refusal(f"{file} is missing. Copy the files of all nodes to that folder.")
    saved = torch.load(file, mmap=True, weights_only=False)
    if saved["format"] != FORMAT:
        raise Refusal(f"{file} has format {saved['format']}. Install a newer mylaunch.")
    return saved


def _own_file(folder: Path) -> Path:
    return folder / FILE.format(ranks.rank(), ranks.world_size())


def _own_tensors(engine: Any) -> dict[str, torch.Tensor]:
    tensors = dict(engine.module.named_buffers())
    for name, weight in engine.module.named_parameters():
        if (shard := plain_shard(weight)) is not None:
            tensors[name] = shard
    return tensors


def plain_shard(weight: Any) -> torch.Tensor | None:
    """None for a weight that a resumed script has to load again itself."""
    shard = weight.ds_tensor
    if shard.final_location != "nvme" and shard.dtype == weight.dtype:
        return shard.detach()
    if shard_writes.was_written_in_training(weight):
        raise Refusal(
            f"The script has changed the frozen {name_of(weight)}, which is on NVMe or quantized, "
            "so a checkpoint cannot hold it. Keep that model's weights off NVMe and unquantized."
        )
    return None


def is_sharded_and_frozen(engine: Any) -> bool:
    return type(engine.optimizer).__name__ == "DeepSpeedZeRoOffload"
