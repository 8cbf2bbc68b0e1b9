"""Write weights as safetensors, in the layout that `from_pretrained` reads."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

# One file's weights are in memory at a time.
FILE_BYTES = 4 * 10**9


def batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    names: list[str] = []
    total = 0
    for name, size in sizes.items():
        if names and total + size > FILE_BYTES:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names


def write_safetensors(files: Iterable[dict[str, torch.Tensor]], folder: Path) -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    weight_map, total_size = {}, 0
    for number, tensors in enumerate(files, start=1):
        file = f"model-{number:05}.safetensors"
        storages = set()
        for name, tensor in tensors.items():
            # safetensors refuses tied weights, and each name is wanted.
            shared = tensor.untyped_storage().data_ptr() in storages
            storages.add(tensor.untyped_storage().data_ptr())
            tensors[name] = tensor.clone() if shared else tensor.contiguous()
            weight_map[name] = file
            total_size += tensor.nbytes
        save_file(tensors, folder / file, metadata={"format": "pt"})
    if len(set(weight_map.values())) == 1:
        (folder / file).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
