"""What a checkpoint needs beside DeepSpeed's files, for any optimizer but a plain Adam.

Each rank writes its part of the state that is kept by weight, and each weight's own scalars. Any
number of ranks can load that.
"""

import copy
from pathlib import Path
from typing import Any

import torch

from ...errors import Refusal
from ...runtime import ranks
from ...runtime.zero import full_shape
from ...tensors.sharded import Sharded
from ...tensors.storage import Cuts, Shard
from . import pickles
from .owners import Owners
from .runs import placed
from .update import Update

# Format 1 has the whole state of each weight under "whole", in the file of its owner.
FORMAT = 2
FILE = "mylaunch_pp_rank_{}_optimizer_states.pt"
ADAMS_STATE = {"step", "exp_avg", "exp_avg_sq"}


def is_in(folder: Path) -> bool:
    return (folder / FILE.format(0)).exists() or (folder / FILE.format(ranks.rank())).exists()


def save(update: Update, names: dict[Any, str], folder: Path) -> None:
    """On all ranks, once DeepSpeed has written its own files."""
    is_adam = all(state.keys() == ADAMS_STATE for state in update.inner.state.values())
    needs_it = update.is_composite or update.runs.scalars or not (is_adam and update.inner.state)
    others = [flat_state.of_no_weight() for flat_state in update.flat.values()]
    if not ranks.vote([int(bool(needs_it) or any(others))], "MAX", device=update.device)[0]:
        return
    content = {
        "format": FORMAT,
        "ranks": update.layout.ranks,
        "scalars": {names[weight]: scalars for weight, scalars in update.runs.scalars.items()},
        "of_no_weight": others,
        "by_weight": [pickles.dump(member.optimizer, names) for member in update.by_weight],
    }
    torch.save(content, folder / FILE.format(update.layout.rank))


def load(update: Update, names: dict[Any, str], folder: Path, *, is_resharded: bool) -> None:
    """After the state of the flat tensors has been loaded."""
    update.runs.scalars.clear()
    files = [_read(folder, 0 if is_resharded else update.layout.rank)] if is_in(folder) else []
    if files and (is_resharded or (files[0]["format"] == 1 and update.by_weight)):
        files = [_read(folder, rank) for rank in range(files[0]["ranks"])]
    _adopt(update, names, files, folder)


def _adopt(update: Update, names: dict[Any, str], files: list[Any], folder: Path) -> None:
    layout = update.layout
    scalars = {name: value for saved in files for name, value in saved["scalars"].items()}
    copies: dict[int, Any] = {id(None): None}
    for weight, piece in layout.pieces.items():
        if names[weight] in scalars:
            own, flat = scalars[names[weight]], layout.flats[piece.flat]
            if id(own) not in copies:
                copies[id(own)] = {k: placed(v, k, flat, update.inner) for k, v in own.items()}
            update.runs.scalars[weight] = copies[id(own)]
    dumps = [saved["by_weight"] for saved in files if saved.get("by_weight")]
    if dumps and len(dumps[0]) != len(update.by_weight):
        raise Refusal(f"{folder} has the state of other optimizers. Use those that saved it.")
    for number, (member, driver) in enumerate(update.by_weight.items()):

        def cuts_of(weight: Any, size: int, is_owned: bool, driver: Any = driver) -> Cuts:
            return driver.cuts_of(weight, size) if is_owned else update.pool.cuts_of(weight)

        if dumps:
            own = [each[number] for each in dumps]
            pickles.load(member.optimizer, names, own, cuts_of, layout.flats[0].device)
        else:
            _adopt_earlier(update, member, names, files, folder)
    update.pool.changed()
    others = files[0].get("of_no_weight", ()) if files else ()
    for member, entries in zip(update.flat, others, strict=False):
        for key, value in entries.items():
            member.optimizer.state[key] = value
    for flat_state in update.flat.values():
        flat_state.show()


def _adopt_earlier(update: Update, member: Any, names: Any, files: list[Any], folder: Path) -> None:
    """The job that saved it gave the optimizer whole weights, or flat shards."""
    layout, driver, state = update.layout, update.by_weight[member], member.optimizer.state
    wholes = {name: each for saved in files for name, each in saved.get("whole", {}).items()}
    weights = [weight for weight in member.weights if weight in layout.pieces]
    for weight in weights:
        tensors, scalars = update.runs.state_of(weight, update.inner.state)
        if scalars is not None and isinstance(driver, Owners):
            raise Refusal(
                f"{folder} has {member.name}'s state for flat shards, which does not fit whole "
                "weights. Load it with load_optimizer_states=False, or start from the weights "
                "that `mylaunch export` gives."
            )
        if scalars is not None:
            cuts, shape = update.pool.cuts_of(weight), full_shape(weight)
            parts = {name: Shard(tensors[name].clone(), cuts) for name in sorted(tensors)}
            state[weight] = copy.deepcopy(scalars) | {
                k: Sharded(s, shape) for k, s in parts.items()
            }
        elif entries := wholes.get(names[weight]):
            flat = layout.flats[0]
            state[weight] = {k: placed(v, k, flat, member.optimizer) for k, v in entries.items()}
            driver.take_in()  # at once, since all weights' whole state would not fit
    for weight in weights:
        update.runs.scalars.pop(weight, None)
        update.inner.state.pop(layout.flats[layout.pieces[weight].flat], None)


def _read(folder: Path, rank: int) -> Any:
    file = folder / FILE.format(rank)
    if not file.exists():
        raise Refusal(f"{file} is missing. Copy the files of all nodes to that folder.")
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=False)
    if saved["format"] > FORMAT:
        raise Refusal(f"{file} has format {saved['format']}. Install a newer mylaunch.")
    return saved
