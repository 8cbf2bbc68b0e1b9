"""Write weights as safetensors, in the layout that `from_pretrained` reads."""

import contextlib
import json
import os
import re
import secrets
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
INDEX, INTERIM = ".safetensors.index.json", re.compile(r"^\.new-[0-9a-f]{8}\.")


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
    """After each of these renames a reader finds one whole model. It starts at the index."""
    new = sorted(draft.iterdir(), key=lambda path: path.name.endswith(INDEX))
    models = {match[1] for path in new if (match := WEIGHTS.fullmatch(path.name))}
    for index in new:
        if index.name.endswith(INDEX) and (folder / index.name).exists():
            _index_under_other_names(index, folder)
    for path in new:
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        else:
            path.replace(folder / path.name)
    for name in {path.name for path in folder.iterdir()} - {path.name for path in new}:
        if (match := WEIGHTS.fullmatch(INTERIM.sub("", name))) and match[1] in models:
            (folder / name).unlink(missing_ok=True)  # another rank may be saving the same model


def _index_under_other_names(index: Path, folder: Path) -> None:
    """The new files will replace the old ones one at a time, so no index may name either."""
    content, prefix = json.loads(index.read_bytes()), f".new-{secrets.token_hex(4)}."
    files = content["weight_map"]
    try:
        for name in set(files.values()):
            os.link(index.with_name(name), folder / f"{prefix}{name}")
    except OSError:  # this file system has no hard links, and no model is better than a mixed one
        (folder / index.name).unlink(missing_ok=True)
        return
    content["weight_map"] = {weight: f"{prefix}{name}" for weight, name in files.items()}
    (interim := index.with_name(prefix)).write_text(json.dumps(content))
    interim.replace(folder / index.name)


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
