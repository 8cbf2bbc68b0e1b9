"""A checkpoint gets its name only once it is whole, and one that was cut off is never resumed.

DeepSpeed writes over a checkpoint of the same tag in place, and accelerate always uses one tag. The
Trainer takes the folder with the highest number, whatever is in it:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer_utils.py
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..runs.directory import read_json
from ..runtime import ranks
from ..runtime.seams import wraps
from . import frozen
from .files import replacing, sync

# The Trainer writes it last.
TRAINER_STATE = "trainer_state.json"
WHOLE = re.compile(r"\.(.+)\.whole-(\d+)")


def writes_at_once(engine: Any) -> bool:
    """The other checkpoint engines write in the background, and commit by themselves."""
    return type(engine.checkpoint_engine).__name__ == "TorchCheckpointEngine"


def carry_over(old: Path, new: Path) -> None:
    """Move the files that the script has put into an earlier checkpoint's folder."""
    for path in old.iterdir():
        is_deepspeeds = path.name.endswith("_states.pt") or path.match(frozen.FILE.format("*", "*"))
        if not (is_deepspeeds or (new / path.name).exists()):
            path.rename(new / path.name)


@contextlib.contextmanager
def under_another_name_first(root: Path, tag: str, *, save_latest: bool) -> Iterator[str]:
    """A collective. Yields the tag to write."""
    hidden = Path(tag).with_name(f".{Path(tag).name}.unfinished")
    _finish((root / tag).parent)
    if leads := ranks.leads_its_node():
        shutil.rmtree(root / hidden, ignore_errors=True)
    torch.distributed.barrier()
    yield str(hidden)
    sync(root / hidden, f"*_rank_{ranks.rank()}_*" if ranks.rank() else "*")
    torch.distributed.barrier()
    if leads and _take_its_place(root / hidden, root / tag) and save_latest:
        (draft := root / f".latest.{ranks.rank()}").write_text(tag)
        draft.replace(root / "latest")
    torch.distributed.barrier()


def before_a_load(root: Path, tag: Any) -> None:
    """A collective."""
    _finish((root / str(tag or "latest")).parent)
    torch.distributed.barrier()


def _finish(root: Path) -> None:
    """The saves that were whole when a kill came, and had yet to get their names."""
    for whole in root.glob(".*.whole-*"):
        # The rank that had claimed it. Two must not be at work on one folder.
        if (match := WHOLE.fullmatch(whole.name)) and int(
            match[2]
        ) % ranks.world_size() == ranks.rank():
            _take_its_place(whole, root / match[1])


def _take_its_place(draft: Path, folder: Path) -> bool:
    whole = folder.with_name(f".{folder.name}.whole-{ranks.rank()}")
    previous = folder.with_name(f".{folder.name}.previous")
    try:
        draft.rename(whole)  # on a shared file system, only one node's rename succeeds
    except FileNotFoundError:
        return False
    if folder.exists():
        carry_over(folder, whole)
        shutil.rmtree(previous, ignore_errors=True)
        folder.rename(previous)
    whole.rename(folder)
    shutil.rmtree(previous, ignore_errors=True)
    return True


@wraps("deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine", "TorchCheckpointEngine.save")
def one_file_whole(original: Any, writer: Any, state_dict: Any, path: Any) -> None:
    """For `save_16bit_model`."""
    file = Path(path)
    if any(parent.name.endswith(".unfinished") for parent in file.parents):
        return original(writer, state_dict, path)
    with replacing(file.parent) as draft:
        return original(writer, state_dict, str(draft / file.name))


@wraps("transformers.trainer", "Trainer._save_rng_state", "output_dir")
def all_ranks_before_the_state(original: Any, trainer: Any, output_dir: Any) -> None:
    """Rank 0 goes on to write the state, and to delete older checkpoints."""
    original(trainer, output_dir)
    trainer.accelerator.wait_for_everyone()


def whole_trainer_checkpoints(output: Any) -> list[Path]:
    """The oldest first."""
    found = [
        p for p in Path(output).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)
    ]
    whole = (path for path in found if read_json(path / TRAINER_STATE))
    return sorted(whole, key=lambda path: int(path.name.partition("-")[2]))


@wraps("transformers.trainer_utils", "get_last_checkpoint", "folder")
def last_whole_checkpoint(original: Any, folder: Any) -> str | None:
    newest = original(folder)
    if newest is None or read_json(Path(newest, TRAINER_STATE)):
        return newest
    whole = whole_trainer_checkpoints(folder)
    # A script that is no Trainer may use the same names, and never writes that file.
    if not (whole or _was_begun_by_a_trainer(Path(newest))):
        return newest
    ranks.tell(f"{newest} was cut off while it was saved, so it is passed over.")
    return os.path.join(folder, whole[-1].name) if whole else None


def _was_begun_by_a_trainer(folder: Path) -> bool:
    return (folder / "training_args.bin").exists() or not any(folder.glob("[!.]*"))
