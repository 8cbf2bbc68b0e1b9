"""A ZeRO checkpoint -> safetensors, through DeepSpeed's own converter."""

import json
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from ..console import warn
from ..errors import MylaunchError, Refusal

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
SHARDS = "*_optim_states.pt"
RANK = re.compile(r"zero_pp_rank_(\d+)_")
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "*token*.json",
    "*preprocessor_config.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "*.model",
)


def export(
    checkpoint: Path, output: Path, dtype: str | None = None, merge: bool = False, base: Any = None
) -> None:
    """`dtype` is a key of DTYPES. `merge` adds an adapter to its base, which `base` may name."""
    from safetensors import SafetensorError

    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Refusal(f"{output} exists and is not an empty folder. Name a new one.")
    folder = _shard_folder(checkpoint)
    check_files(folder)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Written aside and renamed, so that no half-written output stays.
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as scratch:
            draft = Path(scratch, "model")
            draft.mkdir()
            _copy_companions(folder, draft)
            _convert(folder, draft, dtype, merge, base)
            draft.rename(output.resolve())
    except (OSError, SafetensorError) as error:
        raise MylaunchError(f"Cannot write {output}: {error}. Nothing was written.") from None


def _shard_folder(checkpoint: Path) -> Path:
    """The folder of the shards: this one, the one that `latest` names, or the only one below."""
    if not checkpoint.is_dir():
        raise Refusal(f"{checkpoint} is not a folder. Name the folder of a ZeRO checkpoint.")
    if any(checkpoint.glob("*_states.pt")):
        return checkpoint
    if (checkpoint / "latest").is_file():
        folder = checkpoint / (checkpoint / "latest").read_text(errors="replace").strip()
        if not folder.is_dir():
            raise Refusal(f"{checkpoint / 'latest'} names {folder}, which is missing.")
        return folder
    below = sorted({path.parent for n in (1, 2) for path in checkpoint.glob("*/" * n + SHARDS)})
    if len(below) == 1:
        return below[0]
    advice = f"Name one of: {', '.join(map(str, below))}" if below else f"It has no {SHARDS}."
    raise Refusal(f"{checkpoint} is not one ZeRO checkpoint. {advice}")


def check_files(folder: Path) -> None:
    files = sorted(folder.glob("*_states.pt"))
    # torch writes a zip's index last, so a file that was cut off has none.
    problems = [f"{file} is cut off or damaged." for file in files if not zipfile.is_zipfile(file)]
    whole_shards = [file for file in folder.glob(SHARDS) if zipfile.is_zipfile(file)]
    if whole_shards:
        problems += [
            f"{file} is missing." for file in _expected(whole_shards[0]) if not file.exists()
        ]
    elif not problems:
        problems.append(f"{folder} has no {SHARDS}: they are missing, or ZeRO's stage was 0.")
    if problems:
        raise Refusal(*problems, "Copy the shards from all nodes, or export an older checkpoint.")


def _expected(shard: Path) -> list[Path]:
    import torch

    try:
        state = torch.load(shard, map_location="cpu", mmap=True, weights_only=False)
        counts, stage = (
            state["optimizer_state_dict"][k] for k in ("partition_count", "zero_stage")
        )
    except Exception as error:
        raise Refusal(f"{shard} cannot be read as a ZeRO shard: {error}") from None
    ranks = range(max(counts) if isinstance(counts, list) else counts)
    names = [RANK.sub(f"zero_pp_rank_{rank}_", shard.name) for rank in ranks]
    if stage == 3:
        names += [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in ranks]
    else:
        names.append("mp_rank_00_model_states.pt")
    return [shard.with_name(name) for name in names]


def _copy_companions(folder: Path, draft: Path) -> None:
    for source in (folder.absolute().parent, folder):
        for pattern in COMPANIONS:
            for file in source.glob(pattern):
                shutil.copyfile(file, draft / file.name)
    if not any(draft.glob("*config.json")):
        warn("The checkpoint has no config.json. from_pretrained needs one beside the weights.")


def _convert(folder: Path, draft: Path, name: str | None, merge: bool, base: Any) -> None:
    import torch
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    from .files import sync, write_safetensors
    from .merging import merge_adapter

    try:
        lazy = get_fp32_state_dict_from_zero_checkpoint(
            str(folder.absolute().parent), tag=folder.absolute().name, lazy_mode=True
        )
    except (ValueError, KeyError, RuntimeError, NotImplementedError) as error:
        raise Refusal(f"DeepSpeed cannot convert {folder}: {error}") from None
    is_adapter = (draft / "adapter_config.json").exists()
    if merge and not is_adapter:
        raise Refusal(
            f"{folder} holds no PEFT adapter, so there is nothing to merge. Drop --merge."
        )
    weights = _adapter_only(lazy) if is_adapter else lazy
    dtype = getattr(torch, DTYPES[name or "fp32"])
    written = torch.float32 if merge else dtype

    def load(key: str) -> Any:
        exact = weights[key].contiguous()
        rounded = exact.to(written)
        if written == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
            raise Refusal(f"{key} has values that fp16 cannot hold. Use --dtype bf16.")
        return rounded

    sizes = {key: written.itemsize * tensor.shape.numel() for key, tensor in weights.items()}
    # PEFT reads an adapter from one file only.
    layout: Any = ("adapter_model", sum(sizes.values())) if is_adapter else ()
    write_safetensors(sizes, lambda keys: {key: load(key) for key in keys}, draft, *layout)
    if merge:
        merge_adapter(folder, lazy, draft, dtype, base)
    elif name and (file := draft / "config.json").exists():
        config = json.loads(file.read_bytes()) | {"dtype": DTYPES[name]}
        file.write_text(json.dumps(config, indent=2) + "\n")
    sync(draft)


def _adapter_only(weights: dict[str, Any]) -> dict[str, Any]:
    """PEFT's file holds the default adapter's weights, without the adapter's name."""
    name = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")
    adapter = {name.sub("", key): value for key, value in weights.items() if name.search(key)}
    if not adapter:
        raise Refusal("The checkpoint has an adapter_config.json, but no adapter named default.")
    return adapter
