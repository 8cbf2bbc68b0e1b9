"""Say how an engine's checkpoint differs from the job that loads it.

DeepSpeed loads flat tensors by position. With other weights in them it fails with a size, or mixes
the weights up without a word, and with another stage it finds no files:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

from pathlib import Path
from typing import Any

from .export import SHARDS

EXPORT = "or start from the weights that `mylaunch export` gives"


def why_not(folder: Path, saved: dict[str, Any], engine: Any, *, with_state: bool) -> str | None:
    """`saved` is the checkpoint's model file, and `with_state` asks for the optimizer's too."""
    stage, groups = engine.zero_optimization_stage(), saved.get("param_shapes")
    was_sharded = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    if was_sharded != (stage == 3) or (with_state and bool(stage) != bool(groups)):
        section = (saved.get("ds_config") or {}).get("zero_optimization")
        before = section.get("stage", 0) if isinstance(section, dict) else 0
        if before != stage:
            return (
                f"was saved at ZeRO stage {before}, and this job has stage {stage}, whose files "
                f"differ. Pass --set deepspeed.zero_optimization.stage={before}, {EXPORT}."
            )
    if not (groups and (stage == 3 or (stage and with_state))):
        return None
    if not any(folder.glob(SHARDS)) and with_state:
        return "lacks the optimizer's files, *_optim_states.pt. Copy those of all nodes there."
    own = engine._get_zero_param_shapes()
    if difference := _difference(_by_name(groups), _by_name(own)):
        return (
            f"{difference}. Build the model, and freeze its weights, as the job that saved it did, "
            f"{EXPORT}."
        )
    is_by_position = saved["dp_world_size"] == engine.seq_dp_world_size
    if is_by_position and list(map(_names, groups)) != list(map(_names, own)):
        return (
            "has the same weights in other groups, or in another order. Give the optimizer its "
            f"groups as the job that saved it did, with the same sub_group_size, {EXPORT}."
        )
    return None


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _names(group: dict[str, Any]) -> list[str]:
    return list(map(plain_name, group))


def _by_name(groups: list[dict[str, Any]]) -> dict[str, tuple[int, ...]]:
    pairs = (zip(_names(group), map(tuple, group.values()), strict=True) for group in groups)
    return {name: shape for of_group in pairs for name, shape in of_group}


def _difference(saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    for name in [*saved, *own]:
        if name not in own:
            return f"has trained {name}, which this job does not train"
        if name not in saved:
            return f"has not trained {name}, which this job trains"
        if saved[name] != own[name]:
            return f"has {name} in the shape {saved[name]}, and this job in {own[name]}"
    return None
