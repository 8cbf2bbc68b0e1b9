"""The folder of `accelerator.save_state` holds one whole save, wherever a kill falls.

accelerate writes DeepSpeed's folder and its own small files one after the other, over the old ones:
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py

Here they go to a hidden folder. Its rename is the moment at which the save counts. The files then
move into place, and if a kill cuts that short, the next load or save finishes it.
"""

import contextlib
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch

from ..runtime import ranks
from ..runtime.seams import bind, wraps
from ..runtime.zero import engines
from . import atomic, saving
from .files import sync

UNFINISHED, WHOLE = ".mylaunch-state.unfinished", ".mylaunch-state.whole-"


def _engine_of(accelerator: Any) -> Any:
    return next((e for e in engines() if any(e is model for model in accelerator._models)), None)


@wraps("accelerate.accelerator", "Accelerator.save_state", "output_dir")
def save_state(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, accelerator, *args, **kwargs)
    is_named = accelerator.project_configuration.automatic_checkpoint_naming
    if is_named or not call.arguments.get("output_dir"):
        return original(*call.args, **call.kwargs)
    engine = _engine_of(accelerator)
    if engine is None or not atomic.writes_at_once(engine):
        return original(*call.args, **call.kwargs)
    saving.require_all_ranks(engine)
    folder = Path(call.arguments["output_dir"])
    finish(folder)
    if ranks.leads_its_node():
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
    torch.distributed.barrier()
    call.arguments["output_dir"] = str(folder / UNFINISHED)
    original(*call.args, **call.kwargs)
    sync(folder / UNFINISHED, "*" if ranks.leads_its_node() else f"*_{ranks.rank()}.*")
    torch.distributed.barrier()
    _claim_and_move_in([folder / UNFINISHED])
    return folder


def before_a_load(accelerator: Any, folder: Any) -> None:
    if folder and _engine_of(accelerator) is not None:
        finish(Path(folder).expanduser())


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
            for old in (folder / path.name).iterdir():
                if not (atomic.is_deepspeeds(old) or (path / old.name).exists()):
                    old.rename(path / old.name)  # the script has put it there
            shutil.rmtree(folder / path.name)
        path.replace(folder / path.name)
    save.rmdir()
