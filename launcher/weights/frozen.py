"""The checkpoint of a sharded model that has no optimizer: each rank's shards, and the buffers.

DeepSpeed can neither save nor load one, but `accelerator.save_state` asks it of each model:
https://github.com/huggingface/accelerate/issues/3140
"""

from pathlib import Path
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import wraps
from ..runtime.zero import ENGINE

FORMAT = 1
DEFAULT_TAG = "frozen"
FILE = "frozen_rank_{}_of_{}.pt"


def is_in(folder: Path) -> bool:
    return any(folder.glob(FILE.format("*", "*")))


def save(engine: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A shard may be a view, and torch would write all of the buffer that it lies in.
    tensors = {name: t.to("cpu", copy=True) for name, t in _own_tensors(engine).items()}
    draft = _own_file(folder).with_suffix(".partial")
    torch.save({"format": FORMAT, "tensors": tensors}, draft)
    draft.replace(_own_file(folder))
    torch.distributed.barrier()


def load(engine: Any, folder: Path) -> None:
    file = _own_file(folder)
    if not file.exists():
        raise Refusal(
            f"{file} is missing. Resume on the number of ranks that saved this checkpoint, with "
            "the files of all nodes."
        )
    saved = torch.load(file, mmap=True)
    if saved["format"] != FORMAT:
        raise Refusal(f"{file} has format {saved['format']}. Install a newer mylaunch.")
    own = _own_tensors(engine)
    shapes = [{name: t.shape for name, t in each.items()} for each in (own, saved["tensors"])]
    if shapes[0] != shapes[1]:
        raise Refusal(f"{file} holds another model. Prepare the models in the order of the save.")
    engine.empty_partition_cache()  # or a weight that stays gathered would keep its old value
    for name, tensor in own.items():
        tensor.copy_(saved["tensors"][name])


def _own_file(folder: Path) -> Path:
    return folder / FILE.format(ranks.rank(), ranks.world_size())


def _own_tensors(engine: Any) -> dict[str, torch.Tensor]:
    tensors = dict(engine.module.named_buffers())
    for name, weight in engine.module.named_parameters():
        shard = weight.ds_tensor
        if shard.final_location != "nvme" and shard.dtype == weight.dtype:
            tensors[name] = shard.detach()
        else:
            ranks.warn(
                "A checkpoint leaves out a frozen model's weights that are on NVMe or quantized. "
                "After a resume they are as the script has loaded them."
            )
    return tensors


def _is_sharded_and_frozen(engine: Any) -> bool:
    return type(engine.optimizer).__name__ == "DeepSpeedZeRoOffload"


@wraps(ENGINE, "DeepSpeedEngine.save_checkpoint", "save_dir", "tag")
def save_checkpoint(
    original: Any, engine: Any, save_dir: Any, tag: Any = None, *a: Any, **k: Any
) -> Any:
    if not _is_sharded_and_frozen(engine):
        return original(engine, save_dir, tag, *a, **k)
    save(engine, Path(save_dir, str(tag or DEFAULT_TAG)))
    return True


@wraps(ENGINE, "DeepSpeedEngine.load_checkpoint", "load_dir", "tag")
def load_checkpoint(
    original: Any, engine: Any, load_dir: Any, tag: Any = None, *a: Any, **k: Any
) -> Any:
    folder = Path(load_dir, str(tag or DEFAULT_TAG))
    if not (_is_sharded_and_frozen(engine) and is_in(folder)):
        return original(engine, load_dir, tag, *a, **k)
    load(engine, folder)
    return str(folder), {}
