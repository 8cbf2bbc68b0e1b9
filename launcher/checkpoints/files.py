"""Write weights as safetensors, in the layout that `from_pretrained` reads."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..runtime import host_memory, ranks

# One file's weights are in memory at a time.
FILE_BYTES = 4 * 10**9
# A model's file, or one of several, or their index. The group has what they share.
WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index\.json)?")


def file_bytes() -> int:
    return min(FILE_BYTES, host_memory.available() // 3)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to write in. Its files take their place only once all are whole."""
    draft = folder / f".mylaunch-unfinished-{ranks.rank()}"
    shutil.rmtree(draft, ignore_errors=True)  # a kill has left it
    draft.mkdir(parents=True)
    try:
        yield draft
        sync(draft)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    _move_in(draft, folder)
    shutil.rmtree(draft, ignore_errors=True)


def sync(folder: Path, pattern: str = "**/*") -> None:
    """A network file system may report a full disk only now."""
    for file in filter(Path.is_file, folder.glob(pattern)):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())


def _move_in(draft: Path, folder: Path) -> None:
    """A reader starts at the index, so the old one goes first and the new one comes last."""
    new = sorted(draft.iterdir(), key=lambda path: ".index." in path.name)
    models = {match[1] for path in new if (match := WEIGHTS.fullmatch(path.name))}
    old = [p for p in folder.iterdir() if (m := WEIGHTS.fullmatch(p.name)) and m[1] in models]
    (previous := draft / "previous").mkdir()
    # One file that follows one file replaces it in a single step.
    is_single = len(old) == 1 and (draft / old[0].name).exists()
    for path in [] if is_single else sorted(old, key=lambda path: ".index." not in path.name):
        with contextlib.suppress(FileNotFoundError):  # another rank is saving the same model
            path.rename(previous / path.name)
    for path in new:
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        else:
            path.replace(folder / path.name)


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
