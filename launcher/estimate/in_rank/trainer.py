"""Take a Trainer through a few steps, one evaluation and one save, and let the script go on."""

import inspect
import math
from typing import Any

from .observer import Observer
from .patching import answer, around

MODULE = "transformers.trainer"
# Of a step's micro-batches, so many are run before its last. The rest would be like them.
FIRST_MICRO_BATCHES = 2


def install(observer: Observer) -> None:
    answer(MODULE, "Trainer._load_best_model", None)

    @around(MODULE, "Trainer.train")
    def from_the_start(original: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["resume_from_checkpoint"] = None
        trainer.add_callback(_callback(observer))
        observer.train_again()
        return original(*call.args, **call.kwargs)

    @around(MODULE, "Trainer.training_step")
    def some_micro_batches(original: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        if observer.micro_batches >= FIRST_MICRO_BATCHES and not trainer.accelerator.sync_gradients:
            import torch

            return torch.zeros((), device=trainer.args.device)
        return original(*args, **kwargs)

    @around(MODULE, "Trainer.evaluation_loop")
    def some_batches(original: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        observer.batches.batches_on_the_gpu = trainer.args.eval_accumulation_steps or math.inf
        try:
            return original(*args, **kwargs)
        finally:
            observer.batches.batches_on_the_gpu = None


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
