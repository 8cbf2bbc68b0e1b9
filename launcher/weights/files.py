"""Write weights as safetensors, in the layout that `from_pretrained` reads."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# One file's weights are in memory at a time.
FILE_BYTES = 4 * 10**9


def write_safetensors(
    sizes: dict[str, int],
    load: Callable[[list[str]], dict[str, torch.Tensor]],
    folder: Path,
    stem: str = "model",
    file_bytes: int = FILE_BYTES,
) -> None:
    """`sizes` has each weight's bytes, and `load` gives the weights of one file."""
    from huggingface_hub import split_state_dict_into_shards_factory
    from safetensors.torch import save_file

    # `save_torch_state_dict` would need all weights in memory at once.
    unloaded: dict[str, Any] = sizes
    split = split_state_dict_into_shards_factory(
        unloaded,
        get_storage_size=int,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=file_bytes,
    )
    folder.mkdir(parents=True, exist_ok=True)
    for file, names in split.filename_to_tensors.items():
        save_file(_untied(load(names)), folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _untied(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tied weights, and each name is wanted."""
    storages, untied = set(), {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        untied[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return untied
