"""An engine's saves and loads, with each feature's part in its order.

Each method is wrapped here, and only here:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

import functools
from pathlib import Path
from typing import Any

from ..optimizers import files
from ..runtime.seams import bind, wraps
from ..runtime.zero import ENGINE, outside_inference_mode
from ..sharding import check, streams
from ..weights import checkpoints, frozen, resharding, saving
from . import steps


@wraps(ENGINE, "DeepSpeedEngine.save_checkpoint", "save_dir", "tag", "save_latest")
@outside_inference_mode()
def save_checkpoint(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, engine, *args, **kwargs).arguments

    @functools.wraps(original)
    def with_our_files(engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(engine, *args, **kwargs)
        if update := steps.step_of(engine).optimizers:
            place = bind(original, engine, *args, **kwargs).arguments
            tag = f"global_step{engine.global_steps}" if place.get("tag") is None else place["tag"]
            files.save(update, _names(engine), Path(place["save_dir"], str(tag)))
        return result

    # Before any collective, which would hang if a rank were missing.
    saving.require_all_ranks(engine)
    with saving.engine_checkpoint.entered():
        if frozen.is_sharded_and_frozen(engine):
            folder = _frozen_folder(given["save_dir"], given.get("tag"))
            frozen.save(engine, folder, given.get("client_state") or {})
            return True
        step = steps.step_of(engine)
        step.before_a_save()
        check.settle()
        steps.memory().give_back()
        return checkpoints.under_another_name_first(with_our_files, engine, *args, **kwargs)


@wraps(ENGINE, "DeepSpeedEngine.load_checkpoint", "load_dir", "tag")
@outside_inference_mode()
def load_checkpoint(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, engine, *args, **kwargs).arguments
    if frozen.is_sharded_and_frozen(engine):
        folder = _frozen_folder(given["load_dir"], given.get("tag"))
        if frozen.is_in(folder):
            client_state = frozen.load(engine, folder)
            streams.follow_the_current(engine.optimizer)
            return str(folder), client_state
    step = steps.step_of(engine)
    step.script_goes_on()
    steps.memory().give_back()
    update, names = step.optimizers, _names(engine)
    with_state = given.get("load_optimizer_states", True) and not given.get("load_module_only")

    if update and with_state:
        update.take_in_state()

    def own_loader(folder: Path) -> Any:
        if update and files.is_in(folder):
            return functools.partial(files.load_resharded, update, names, folder, state=with_state)
        return None

    path, client_state = resharding.load_checkpoint(original, own_loader, engine, *args, **kwargs)
    if update and path and with_state:
        folder = Path(path).parent
        if not (
            files.is_in(folder) and engine.loaded_checkpoint_dp_world_size != update.layout.ranks
        ):
            files.load(update, names, folder)
        for member in update.members:
            member.mode = None
    streams.follow_the_current(engine.optimizer)
    return path, client_state


@wraps(ENGINE, "DeepSpeedEngine._zero3_consolidated_16bit_state_dict", "exclude_frozen_parameters")
@outside_inference_mode()
def whole_state_dict(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    def on_all_ranks() -> Any:
        steps.memory().give_back()
        return original(engine, *args, **kwargs)

    given = bind(original, engine, *args, **kwargs).arguments
    if timing := steps.step_of(engine).timing:
        timing.require_a_step("saves")
    return saving.gather(engine, on_all_ranks, bool(given.get("exclude_frozen_parameters")))


def _names(engine: Any) -> dict[Any, str]:
    return {weight: name for name, weight in engine.module.named_parameters()}


def _frozen_folder(root: Any, tag: Any) -> Path:
    return Path(root, str(tag or frozen.DEFAULT_TAG))
