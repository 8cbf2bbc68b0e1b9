"""The folder of `accelerator.save_state` holds one whole save, wherever a kill falls.

accelerate writes DeepSpeed's folder and its own small files one after the other, over the old ones:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py

Here they go to a hidden folder. Its rename is the moment at which the save counts. If the folder
was there, the files then move into it. The next load or save finishes that after a kill.
"""

import contextlib
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import bind, changed, wraps
from ..runtime.zero import engines
from . import atomic, saving
from .files import sync

UNFINISHED, WHOLE = ".mylaunch-state.unfinished", ".mylaunch-state.whole-"
REMOVED, NUMBERED = ".mylaunch-state.removed", re.compile(r"checkpoint_\d+")


def _engine_of(accelerator: Any) -> Any:
    return next((e for e in engines() if any(e is model for model in accelerator._models)), None)


@wraps("accelerate.accelerator", "Accelerator.save_state", "output_dir")
def save_state(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, accelerator, *args, **kwargs)
    project, engine = accelerator.project_configuration, _engine_of(accelerator)
    is_named, given = project.automatic_checkpoint_naming, call.arguments.get("output_dir") or ""
    if not (is_named or given) or engine is None or not atomic.writes_at_once(engine):
        return original(*call.args, **call.kwargs)
    saving.require_all_ranks(engine)
    if is_named:
        given = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    finish(folder := Path(given))
    [exists] = ranks.vote([folder.exists()], "MAX", device=engine.device)
    if exists and is_named:
        raise Refusal(f"{folder} already exists. Set the project's `iteration` to a later one.")
    draft = folder / UNFINISHED if exists else folder.with_name(f"{UNFINISHED}-{folder.name}")
    if ranks.leads_its_node():
        shutil.rmtree(draft, ignore_errors=True)
    torch.distributed.barrier()
    call.arguments["output_dir"] = str(draft)
    with changed(project, "automatic_checkpoint_naming", False):
        original(*call.args, **call.kwargs)
    sync(draft, "*" if ranks.leads_its_node() else f"*_{ranks.rank()}.*")
    torch.distributed.barrier()
    if exists:
        _claim_and_move_in([draft])
    else:
        _give_it_its_name(draft, folder, project.total_limit if is_named else None)
    return folder


def _give_it_its_name(draft: Path, folder: Path, limit: int | None) -> None:
    """accelerate would delete older saves before it has a new one."""
    if ranks.leads_its_node():
        # On a shared file system, only one node's rename succeeds.
        with contextlib.suppress(FileNotFoundError):
            draft.rename(folder)
            older = [path for path in _numbered(folder.parent) if path != folder]
            for old in older[: max(len(older) + 1 - limit, 0)] if limit is not None else ():
                shutil.rmtree(gone := draft.with_name(REMOVED), ignore_errors=True)
                shutil.rmtree(old.rename(gone))
    torch.distributed.barrier()


def _numbered(folder: Path) -> list[Path]:
    """The saves of `automatic_checkpoint_naming`, the oldest first."""
    saves = (path for path in folder.glob("checkpoint_*") if NUMBERED.fullmatch(path.name))
    return sorted(saves, key=lambda path: int(path.name.partition("_")[2]))


def to_load(accelerator: Any, folder: Any) -> Any:
    """A collective. Given none, accelerate takes the last name, even that of a hidden folder."""
    project = accelerator.project_configuration
    if _engine_of(accelerator) is None:
        return folder
    if folder is None and project.automatic_checkpoint_naming:
        folder = next(map(str, reversed(_numbered(Path(project.project_dir, "checkpoints")))), None)
    if folder:
        finish(Path(folder).expanduser())
    return folder


def finish(folder: Path) -> None:
    """A collective."""
    left = list(folder.glob(f"{WHOLE}*"))
    torch.distributed.barrier()  # or a node would take what another has just claimed
    _claim_and_move_in(left)


def _claim_and_move_in(saves: list[Path]) -> None:
    for save in saves if ranks.leads_its_node() else ():
        # On a shared file system, only one node's rename succeeds.
        with contextlib.suppress(FileNotFoundError):
            save.rename(own := save.with_name(WHOLE + secrets.token_hex(4)))
        if own.exists():
            _move_in(own, save.parent)
    torch.distributed.barrier()


def _move_in(save: Path, folder: Path) -> None:
    """Each step can be made again."""
    for path in sorted(save.iterdir()):
        if path.is_dir() and (folder / path.name).is_dir():
            atomic.carry_over(folder / path.name, path)
            shutil.rmtree(folder / path.name)
        path.replace(folder / path.name)
    save.rmdir()
