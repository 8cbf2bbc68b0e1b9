"""Take a Trainer through a few steps, one evaluation and one save, and let the script go on."""

import math
from typing import Any

import torch

from ...runtime.seams import answers, bind, wraps
from .observer import Observer, current

MODULE = "transformers.trainer"
# Of a step's micro-batches, so many are run before its last. The rest would be like them.
FIRST_MICRO_BATCHES = 2
answers(__name__, MODULE, "Trainer._load_best_model", None)


@wraps(MODULE, "Trainer.train", "resume_from_checkpoint")
def from_the_start(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    call, observer = bind(original, trainer, *args, **kwargs), current()
    call.arguments["resume_from_checkpoint"] = None
    trainer.add_callback(_callback(observer))
    observer.train_again(saves_frozen=not hasattr(trainer.model, "get_base_model"))
    return original(*call.args, **call.kwargs)


@wraps(MODULE, "Trainer.training_step")
def some_micro_batches(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if current().micro_batches >= FIRST_MICRO_BATCHES and not trainer.accelerator.sync_gradients:
        return torch.zeros((), device=trainer.args.device)
    return original(trainer, *args, **kwargs)


@wraps(MODULE, "Trainer.evaluation_loop")
def some_batches(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    batches = current().batches
    batches.batches_on_the_gpu = trainer.args.eval_accumulation_steps or math.inf
    try:
        return original(trainer, *args, **kwargs)
    finally:
        batches.batches_on_the_gpu = None


def _callback(observer: Observer) -> Any:
    from transformers import TrainerCallback

    class EndSoon(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if observer.is_done:
                control.should_training_stop = True
                control.should_evaluate = args.eval_strategy != "no"
                control.should_save = args.save_strategy != "no"

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if observer.is_done:
                control.should_evaluate = control.should_save = False

    return EndSoon()
