"""Load a checkpoint that another number of ranks has saved. Each rank reads only what it needs.

DeepSpeed's own way converts it on one machine first, into two more copies, and serves only Adam.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.serialization import config as serialization

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import changed
from ..sharding.layout import Layout
from . import fit
from .export import check_files
from .frozen import own_part, plain_shard

# On an engine: the number of ranks that saved the checkpoint that it has loaded in this way.
SAVED_ON = "_mylaunch_saved_on"
OTHERWISE = "Resume as it was saved, or start from the weights that `mylaunch export` gives."
# A weight's name, a flat tensor's number, the offset in it, the start in the weight, and a length.
SavedPiece = tuple[str, int, int, int, int]
# It gives a copy of an entry of the state, on the device where a flat tensor's optimizer wants it.
Place = Callable[[Any, str, torch.Tensor], Any]


def folder_to_reshard(engine: Any, given: dict[str, Any], *, with_state: bool) -> Path | None:
    """A collective. It also refuses a checkpoint that does not fit the job."""
    is_plain = not (engine.mpu or engine.has_moe_layers)
    if not is_plain or engine.basic_optimizer is None or engine.load_universal_checkpoint():
        return None
    root = Path(given["load_dir"]).absolute()
    found = [_look_at(root, given.get("tag"), engine, with_state) if ranks.rank() == 0 else None]
    dist.broadcast_object_list(found)
    if isinstance(found[0], str):
        raise Refusal(found[0])
    needs_shards = engine.zero_optimization_stage() >= (1 if with_state else 3)
    return found[0] if needs_shards else None


def _look_at(root: Path, tag: Any, engine: Any, with_state: bool) -> Path | str | None:
    try:
        folder = root / ((root / "latest").read_text().strip() if tag is None else str(tag))
        saved = _load(_model_file(folder, 0))
        saved_on = saved["dp_world_size"]
    except Exception:  # DeepSpeed says what is wrong with it
        return None
    if reason := fit.why_not(folder, saved, engine, with_state=with_state):
        return f"{folder} {reason}"
    return None if saved_on == engine.seq_dp_world_size else folder


class Resharding:
    def __init__(self, engine: Any, folder: Path) -> None:
        check_files(folder)
        self._engine, self._folder, self._saved = engine, folder, _load(_model_file(folder, 0))
        self._before, self._now = self._saved["dp_world_size"], engine.seq_dp_world_size

    def refusal(self, problem: str) -> Refusal:
        return Refusal(
            f"{self._folder} was saved on {self._before} ranks, and cannot be resumed on "
            f"{self._now}: {problem}. {OTHERWISE}"
        )

    def require_the_same_batch(self) -> None:
        config, now = self._saved["ds_config"], self._engine.train_batch_size()
        batch = config.get("train_batch_size") or self._before * (
            config["train_micro_batch_size_per_gpu"] * config.get("gradient_accumulation_steps", 1)
        )
        if batch != now:
            raise Refusal(
                f"{self._folder} was saved with a global batch of {batch} on {self._before} ranks, "
                f"and on {self._now} it would be {now}. Change the micro batch or the accumulation "
                "to keep it, or pass --set allow_new_global_batch=true."
            )

    def load(self, by_engine: Callable[[], Any], load_shards: Callable[[], None]) -> Any:
        """DeepSpeed loads all but what `load_shards` does, such as the scheduler."""
        engine, folder = self._engine, self._folder
        if (folder / "offloaded_tensors").exists():
            raise self.refusal("its optimizer state was on NVMe")
        ranks.tell(
            f"converting {folder} (step {self._saved['global_steps']}) from {self._before} ranks "
            f"to {self._now}: weights, optimizer state and scheduler. The checkpoint itself stays "
            "as it is."
        )
        # For a universal checkpoint DeepSpeed reads no rank's own files.
        with (
            changed(engine._config, "load_universal_checkpoint", True),
            serialization.patch({"load.mmap": True}),
            changed(engine.optimizer, "load_state_dict", lambda **_: load_shards()),
        ):
            _, client_state = by_engine()
        self._restore_frozen()
        vars(engine)[SAVED_ON] = self._before
        return str(_model_file(folder, 0)), client_state

    def fill(self, layout: Layout, place: Place | None) -> None:
        """The fp32 weights, and with `place` also the state of the flat tensors."""
        inner, shards = layout.optimizer.optimizer, list(map(self._shard, range(self._before)))
        named = self._engine.module.named_parameters()
        pieces = {fit.plain_name(name): layout.pieces.get(weight) for name, weight in named}
        if place:
            inner.state.clear()
        for shard, (name, number, offset, start, length) in self._pieces(shards):
            if (piece := pieces[fit.plain_name(name)]) is None:
                continue
            first, end = max(start, piece.start), min(start + length, piece.start + piece.length)
            old = slice(offset + first - start, offset + max(first, end) - start)
            new = slice(
                piece.offset + first - piece.start, piece.offset + max(first, end) - piece.start
            )
            masters = shard.get("fp32_flat_groups") or shard["single_partition_of_fp32_groups"]
            flat = layout.flats[piece.flat]
            flat.detach()[new].copy_(masters[number].detach()[old])
            for key, value in _optimizer(shard)["state"].get(number, {}).items() if place else ():
                own, size = inner.state[flat], value.numel() if torch.is_tensor(value) else 1
                if torch.is_tensor(value) and value.dim() and size >= masters[number].numel():
                    if key not in own:
                        own[key] = flat.new_zeros(flat.shape, dtype=value.dtype)
                    own[key][new].copy_(value[old])
                elif size > 1:
                    raise self.refusal(f"its optimizer's `{key}` belongs to a rank's whole shard")
                elif place and key not in own:
                    own[key] = place(value, key, flat)
        if place:
            saved_groups = _optimizer(shards[0])["param_groups"]
            for group, settings in zip(inner.param_groups, saved_groups, strict=True):
                group.update({key: value for key, value in settings.items() if key != "params"})
            if "loss_scaler" in shards[0]:
                layout.optimizer.loss_scaler = shards[0]["loss_scaler"]

    def _pieces(self, shards: list[Any]) -> Iterator[tuple[Any, SavedPiece]]:
        starts: dict[str, int] = {}
        for shard in shards:
            for name, number, offset, length in self._fragments(shard, starts):
                yield shard, (name, number, offset, starts.get(name, 0), length)
                starts[name] = starts.get(name, 0) + length

    def _fragments(self, shard: Any, starts: dict[str, int]) -> Iterator[tuple[str, int, int, int]]:
        """Stage 3 pads each weight to equal parts. Below it, DeepSpeed notes where each part is."""
        if "fp32_flat_groups" not in shard:
            for number, fragments in enumerate(shard["param_slice_mappings"]):
                yield from ((name, number, f.start, f.numel) for name, f in fragments.items())
            return
        for number, shapes in enumerate(self._saved["param_shapes"]):
            offset = 0
            for name, shape in shapes.items():
                size = -(-shape.numel() // self._before)
                yield name, number, offset, min(size, shape.numel() - starts.get(name, 0))
                offset += size

    def _shard(self, rank: int) -> Any:
        [file] = self._folder.glob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        return _load(file)["optimizer_state_dict"]

    @torch.no_grad()
    def _restore_frozen(self) -> None:
        """Unless the save has left them out, as the Trainer's does for an adapter."""
        engine = self._engine
        weights = dict(engine.module.named_parameters())
        if not engine.zero_optimization_partition_weights():
            for name, value in self._saved["module"].items():
                if name in weights and not weights[name].requires_grad:
                    weights[name].copy_(value)
        elif self._saved.get("frozen_param_fragments"):
            engine.empty_partition_cache()
            files = (_model_file(self._folder, rank) for rank in range(self._before))
            fragments = [_load(file)["frozen_param_fragments"] for file in files]
            for name in fragments[0]:
                if (shard := plain_shard(weights[name])) is not None:
                    shard.copy_(own_part([each[name] for each in fragments], weights[name]))


def _load(file: Path) -> Any:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=False)


def _model_file(folder: Path, rank: int) -> Path:
    sharded = folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
    return sharded if sharded.exists() else folder / "mp_rank_00_model_states.pt"


def _optimizer(shard: Any) -> Any:
    return shard.get("base_optimizer_state") or shard["optimizer_state_dict"]
