"""Load a checkpoint that another number of ranks has saved, through a universal checkpoint.

DeepSpeed's converter runs on one machine, and its loader leaves out frozen weights. At stage 3 it
also gives every parameter group the first one's settings:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/checkpoint/ds_to_universal.py
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py
"""

import argparse
import contextlib
import copy
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import bind, changed
from . import fit
from .export import SHARDS, check_files
from .frozen import own_part, plain_shard

# On an engine: the number of ranks that saved the checkpoint that it has converted and loaded.
SAVED_ON = "_mylaunch_saved_on"


def load_checkpoint(original: Any, own_loader: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """`own_loader(folder)` gives a function that loads the optimizer's shards, or None."""
    call = bind(original, engine, *args, **kwargs)
    given = call.arguments
    is_plain = not (engine.mpu or engine.has_moe_layers)
    if not is_plain or engine.basic_optimizer is None or engine.load_universal_checkpoint():
        return original(engine, *args, **kwargs)
    root = Path(given["load_dir"]).absolute()
    with_state = given.get("load_optimizer_states", True) and not given.get("load_module_only")
    found = [_look_at(root, given.get("tag"), engine, with_state) if ranks.rank() == 0 else None]
    dist.broadcast_object_list(found)
    if isinstance(found[0], str):
        raise Refusal(found[0])
    needs_shards = engine.zero_optimization_partition_weights() or (
        engine.zero_optimization() and with_state
    )
    if found[0] is None or not needs_shards:
        return original(engine, *args, **kwargs)
    folder, scratch = found[0]
    check_files(folder)
    saved = _load(_model_file(folder, 0))
    loader = own_loader(folder)
    _refuse_what_cannot_be_converted(folder, saved, engine, has_loader=bool(loader))
    _announce(folder, saved, engine)
    if loader:
        given.update(tag=folder.name)
        with (
            _loading_universal(engine),
            changed(engine.optimizer, "load_state_dict", lambda **_: loader()),
        ):
            _, client_state = original(*call.args, **call.kwargs)
    else:
        client_state = _load_converted(original, call, engine, folder, scratch)
    _restore_frozen(engine, folder, saved)
    vars(engine)[SAVED_ON] = saved["dp_world_size"]
    return str(_model_file(folder, 0)), client_state


def _load_converted(original: Any, call: Any, engine: Any, folder: Path, scratch: Path) -> Any:
    given = call.arguments
    given.update(load_dir=str(scratch), tag=folder.name)
    try:
        _convert(folder, scratch / folder.name)
        with _loading_universal(engine):
            _, client_state = original(*call.args, **call.kwargs)
        dist.barrier()
    finally:
        if ranks.rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    if given.get("load_optimizer_states", True) and not given.get("load_module_only"):
        _restore_groups(engine, folder)
    return client_state


def _load(file: Path) -> Any:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=False)


def _model_file(folder: Path, rank: int) -> Path:
    sharded = folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
    return sharded if sharded.exists() else folder / "mp_rank_00_model_states.pt"


def _optimizer_state(folder: Path) -> Any:
    state = _load(min(folder.glob(SHARDS)))["optimizer_state_dict"]
    return state.get("base_optimizer_state") or state["optimizer_state_dict"]


def _look_at(root: Path, tag: Any, engine: Any, with_state: bool) -> tuple[Path, Path] | str | None:
    """Why the checkpoint does not fit. Else its folder and one to convert it in, if need be."""
    try:
        folder = root / ((root / "latest").read_text().strip() if tag is None else str(tag))
        saved = _load(_model_file(folder, 0))
        saved_on = saved["dp_world_size"]
    except Exception:  # DeepSpeed says what is wrong with it
        return None
    if reason := fit.why_not(folder, saved, engine, with_state=with_state):
        return f"{folder} {reason}"
    if saved_on == engine.seq_dp_world_size:
        return None
    # Beside the checkpoint there is room for one more, and all nodes see it.
    place = (
        root.parent if os.access(root.parent, os.W_OK) else Path(os.getenv("MYLAUNCH_RUN_DIR", "."))
    )
    return folder, place / f".mylaunch-converting-{secrets.token_hex(4)}"


def _refuse_what_cannot_be_converted(
    folder: Path, saved: Any, engine: Any, *, has_loader: bool
) -> None:
    states = _optimizer_state(folder)["state"].values()
    is_adam = states and all(
        state.keys() - {"step"} == {"exp_avg", "exp_avg_sq"} for state in states
    )
    if (folder / "offloaded_tensors").exists():
        problem = "its optimizer state was on NVMe"
    elif not (is_adam or has_loader):
        problem = "DeepSpeed converts only the state of an Adam or AdamW that has made a step"
    else:
        return
    raise Refusal(
        f"{folder} was saved on {saved['dp_world_size']} ranks, and cannot be resumed on "
        f"{engine.seq_dp_world_size}: {problem}. Resume as it was saved, or start from the weights "
        "that `mylaunch export` gives."
    )


def _announce(folder: Path, saved: Any, engine: Any) -> None:
    before, now = saved["dp_world_size"], engine.seq_dp_world_size
    ranks.tell(
        f"converting {folder} (step {saved['global_steps']}) from {before} ranks to {now}: "
        "weights, optimizer state and scheduler. The checkpoint itself stays as it is."
    )
    config = saved["ds_config"]
    batch = config.get("train_batch_size") or before * (
        config["train_micro_batch_size_per_gpu"] * config.get("gradient_accumulation_steps", 1)
    )
    if batch != engine.train_batch_size():
        ranks.warn(
            f"The global batch was {batch} and is now {engine.train_batch_size()}, so the training "
            "differs from an unbroken run. Change the micro batch or the accumulation to keep it."
        )


class _ShareDone(Exception):
    pass


def _convert(folder: Path, output: Path) -> None:
    """All ranks share the converter's two long stages. Rank 0 does the rest."""
    from deepspeed.checkpoint import ds_to_universal

    stages = 0

    def share(work: Any, items: Any, _: int) -> list[Any]:
        nonlocal stages
        ordered = sorted(
            items, key=str
        )  # some come as a set, which each process orders its own way
        results = [work(item) for item in ordered[ranks.rank() :: ranks.world_size()]]
        dist.barrier()
        stages += 1
        if stages == 2 and ranks.rank():
            raise _ShareDone
        return results

    options = argparse.Namespace(
        input_folder=str(folder),
        output_folder=str(output),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with (
        changed(ds_to_universal, "_do_parallel_work", share),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_ShareDone),
    ):
        ds_to_universal.main(options)
    dist.barrier()


@contextlib.contextmanager
def _loading_universal(engine: Any) -> Iterator[None]:
    """Mapped, so that a rank reads only its own part of each weight."""
    from torch.utils.serialization import config

    universal = changed(engine._config, "load_universal_checkpoint", True)
    with universal, config.patch({"load.mmap": True}):
        yield


def _restore_groups(engine: Any, folder: Path) -> None:
    optimizer = engine.optimizer.optimizer
    saved = _optimizer_state(folder)["param_groups"]
    for group, settings in zip(optimizer.param_groups, saved, strict=True):
        group.update({name: value for name, value in settings.items() if name != "params"})
    for state in optimizer.state.values():
        # The groups would share one counter, which lies in a file that is gone.
        state.update({"step": copy.deepcopy(state["step"])} if "step" in state else {})


@torch.no_grad()
def _restore_frozen(engine: Any, folder: Path, saved: Any) -> None:
    """Unless the save has left them out, as the Trainer's does for an adapter."""
    weights = dict(engine.module.named_parameters())
    if not engine.zero_optimization_partition_weights():
        for name, value in saved["module"].items():
            if name in weights and not weights[name].requires_grad:
                weights[name].copy_(value)
    elif saved.get("frozen_param_fragments"):
        engine.empty_partition_cache()
        files = (_model_file(folder, rank) for rank in range(saved["dp_world_size"]))
        fragments = [_load(file)["frozen_param_fragments"] for file in files]
        for name in fragments[0]:
            if (shard := plain_shard(weights[name])) is not None:
                shard.copy_(own_part([each[name] for each in fragments], weights[name]))
