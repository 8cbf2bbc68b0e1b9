"""An engine's saves and loads, with each feature's part in its order.

Each method is wrapped here, and only here:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..checkpoints import atomic, frozen, resharding, saving
from ..runtime.seams import bind, wraps
from ..runtime.zero import ENGINE, outside_inference_mode
from ..sharding import check, streams
from ..sharding.layout import WITH_A_PLAIN_LAYOUT, layout_of
from . import job
from .optimizers import files
from .optimizers.runs import placed
from .step import Step, memory, step_of


@wraps(ENGINE, "DeepSpeedEngine.save_checkpoint", "save_dir", "tag", "save_latest")
@outside_inference_mode()
def save_checkpoint(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, engine, *args, **kwargs)
    given, step, is_frozen = call.arguments, step_of(engine), frozen.is_sharded_and_frozen(engine)
    if not given["save_dir"]:
        return original(*call.args, **call.kwargs)
    # Before any collective, which would hang if a rank were missing.
    saving.require_all_ranks(engine)
    if not is_frozen:
        step.before_a_save()
        check.settle()
        memory().give_back()
    default = frozen.DEFAULT_TAG if is_frozen else f"global_step{engine.global_steps}"
    root, tag = Path(given["save_dir"]), default if given.get("tag") is None else str(given["tag"])
    with saving.engine_checkpoint.entered(), contextlib.ExitStack() as stack:
        if is_frozen or atomic.writes_at_once(engine):
            is_latest = given.get("save_latest", True) and not is_frozen
            tag = stack.enter_context(
                atomic.under_another_name_first(root, tag, save_latest=is_latest)
            )
            given.update(tag=tag, save_latest=False)
        if is_frozen:
            frozen.save(engine, root / tag, given.get("client_state") or {})
            return True
        result = original(*call.args, **call.kwargs)
        if step.optimizers:
            files.save(step.optimizers, _names(engine), root / tag)
        return result


@wraps(ENGINE, "DeepSpeedEngine.load_checkpoint", "load_dir", "tag")
@outside_inference_mode()
def load_checkpoint(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, engine, *args, **kwargs).arguments
    atomic.before_a_load(Path(given["load_dir"]), given.get("tag"))
    if frozen.is_sharded_and_frozen(engine):
        folder = Path(given["load_dir"], str(given.get("tag") or frozen.DEFAULT_TAG))
        if frozen.is_in(folder):
            client_state = frozen.load(engine, folder)
            streams.follow_the_current(engine.optimizer)
            return str(folder), client_state
    step = step_of(engine)
    step.script_goes_on()
    memory().give_back()
    update, names = step.optimizers, _names(engine)
    with_state = given.get("load_optimizer_states", True) and not given.get("load_module_only")

    if update and with_state:
        update.take_in_state()

    other = resharding.folder_to_reshard(engine, given, with_state=with_state)
    if other is None:
        path, client_state = original(engine, *args, **kwargs)
    else:
        call = bind(original, engine, *args, **kwargs)
        call.arguments["tag"] = other.name
        by_engine = functools.partial(original, *call.args, **call.kwargs)
        path, client_state = _reshard(step, other, by_engine, with_state=with_state)
    if update and path and with_state:
        files.load(update, names, Path(path).parent, is_resharded=other is not None)
        for member in update.members:
            member.mode = None
    streams.follow_the_current(engine.optimizer)
    return path, client_state


@wraps(ENGINE, "DeepSpeedEngine._zero3_consolidated_16bit_state_dict", "exclude_frozen_parameters")
@outside_inference_mode()
def whole_state_dict(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    def on_all_ranks() -> Any:
        memory().give_back()
        return original(engine, *args, **kwargs)

    given = bind(original, engine, *args, **kwargs).arguments
    if timing := step_of(engine).timing:
        timing.require_a_step("saves")
    return saving.gather(engine, on_all_ranks, bool(given.get("exclude_frozen_parameters")))


def _reshard(step: Step, folder: Path, by_engine: Callable[[], Any], *, with_state: bool) -> Any:
    checkpoint = resharding.Resharding(step.engine, folder)
    layout = step.optimizers.layout if step.optimizers else None
    if layout is None and step.fallback_reason in WITH_A_PLAIN_LAYOUT:
        layout = layout_of(step.engine)
    if layout is None:
        raise checkpoint.refusal(
            f"{step.fallback_reason} only DeepSpeed knows where its state lies"
        )
    if with_state and not job.current().config.allow_new_global_batch:
        checkpoint.require_the_same_batch()
    place = functools.partial(placed, optimizer=layout.optimizer.optimizer)

    def load_shards() -> None:
        checkpoint.fill(layout, place if with_state else None)
        layout.publish()

    return checkpoint.load(by_engine, load_shards)


def _names(engine: Any) -> dict[Any, str]:
    return {weight: name for name, weight in engine.module.named_parameters()}
