"""What a checkpoint needs beside DeepSpeed's files, for any optimizer but a plain Adam.

Each rank writes its part of the state that is kept by weight, each weight's own scalars, and where
its pieces lie in DeepSpeed's flat tensors. With that, any number of ranks can load the checkpoint,
and each reads only what it needs.
"""

import copy
from pathlib import Path
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.zero import full_shape
from . import pickles
from .owners import Owners
from .runs import placed
from .sharded import Sharded
from .shards import Cuts, Shard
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
    if not ranks.vote([int(bool(needs_it))], "MAX", device=update.device)[0]:
        return
    pieces = (piece for piece in update.layout.pieces.values() if piece.length)
    content = {
        "format": FORMAT,
        "ranks": update.layout.ranks,
        "pieces": {names[p.weight]: (p.flat, p.offset, p.start, p.length) for p in pieces},
        "scalars": {names[weight]: scalars for weight, scalars in update.runs.scalars.items()},
        "by_weight": [pickles.dump(member.optimizer, names) for member in update.by_weight],
    }
    torch.save(content, folder / FILE.format(update.layout.rank))


def load(update: Update, names: dict[Any, str], folder: Path) -> None:
    """After DeepSpeed has loaded a checkpoint of this number of ranks."""
    update.runs.scalars.clear()
    files = [_read(folder, update.layout.rank)] if is_in(folder) else []
    if files and files[0]["format"] == 1 and update.by_weight:
        files = [_read(folder, rank) for rank in range(files[0]["ranks"])]
    _adopt(update, names, files, folder)


def load_resharded(update: Update, names: dict[Any, str], folder: Path, *, state: bool) -> None:
    """In place of DeepSpeed's own loader. Without `state`, only the fp32 weights."""
    layout, inner = update.layout, update.inner
    ours = [_read(folder, rank) for rank in range(_read(folder, 0)["ranks"])]
    shards = [_shard(folder, rank) for rank in range(len(ours))]
    if state:
        inner.state.clear()
        update.runs.scalars.clear()
    for saved, shard in zip(ours, shards, strict=True):
        masters = shard.get("fp32_flat_groups") or shard["single_partition_of_fp32_groups"]
        for weight, piece in layout.pieces.items():
            number, offset, start, length = saved["pieces"].get(names[weight], (0, 0, 0, 0))
            first, end = max(start, piece.start), min(start + length, piece.start + piece.length)
            if first >= end:
                continue
            old = slice(offset + first - start, offset + end - start)
            new = slice(piece.offset + first - piece.start, piece.offset + end - piece.start)
            flat = layout.flats[piece.flat]
            flat.detach()[new].copy_(masters[number].detach()[old])
            entries = _optimizer(shard)["state"].get(number, {}) if state else {}
            for name, value in entries.items():
                if (
                    torch.is_tensor(value)
                    and value.numel() >= masters[number].numel()
                    and value.dim()
                ):
                    if name not in inner.state[flat]:
                        inner.state[flat][name] = flat.new_zeros(flat.shape, dtype=value.dtype)
                    inner.state[flat][name][new].copy_(value[old])
                elif torch.is_tensor(value) and value.numel() > 1:
                    raise Refusal(
                        f"{folder} cannot be resumed on another number of ranks: its optimizer's "
                        f"`{name}` belongs to a rank's whole shard. Resume as it was saved, or "
                        "start from the weights that `mylaunch export` gives."
                    )
                else:
                    inner.state[flat][name] = placed(value, name, flat, inner)
    if state:
        for group, settings in zip(
            inner.param_groups, _optimizer(shards[0])["param_groups"], strict=True
        ):
            group.update({name: value for name, value in settings.items() if name != "params"})
        if "loss_scaler" in shards[0]:
            layout.optimizer.loss_scaler = shards[0]["loss_scaler"]
        _adopt(update, names, ours, folder)
    layout.publish()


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


def _shard(folder: Path, rank: int) -> Any:
    [file] = folder.glob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return torch.load(file, map_location="cpu", mmap=True, weights_only=False)[
        "optimizer_state_dict"
    ]


def _optimizer(shard: Any) -> Any:
    return shard.get("base_optimizer_state") or shard["optimizer_state_dict"]
