"""Where a Trainer's loop stands at a checkpoint, so that a resumed run is the unbroken one.

Alone it resumes at the next step. It drops what was still due at the last one, such as an
evaluation, the end of an epoch or the end of training, and its callbacks start afresh:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..errors import Refusal
from ..runtime import ranks
from ..runtime.seams import bind, wraps
from . import callback_state
from .dataloader_rng import Feed

FORMAT = 1
FILE = "mylaunch_progress_{}.pt"
PROGRESS, TRAINER = "_mylaunch_progress", "transformers.trainer"


@dataclass
class Place:
    """The same on all ranks."""

    epoch: int = 0
    # The optimizer steps that this epoch has had.
    steps: int = 0
    has_ended: bool = False
    # The flags of the Trainer's control that have yet to be obeyed.
    due: dict[str, bool] = field(default_factory=dict)
    # The checkpoints that only a pre-emption has caused. None of them may count as the best.
    extra: list[str] = field(default_factory=list)


class Progress:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self.place = trainer, Place()
        self.feed = Feed([trainer.data_collator, trainer.train_dataset])
        # Whether the checkpoint that is resumed is that of an earlier attempt of this launch.
        self.is_restart = False
        # Whether it is resumed though the script has not asked for that.
        self.is_automatic = False
        # What the checkpoint holds, until the loop has come to its place.
        self._saved: dict[str, Any] | None = None
        self._folder: Any = None
        self._best: str | None = None
        self._postponed = {"should_evaluate": False, "should_save": False}
        self._callbacks_at_first: dict[tuple[str, str], Any] = {}

    def training_begins(self) -> None:
        if self._folder:  # again, since a callback may have reset itself
            callback_state.restore_exported(self._trainer)
        self._callbacks_at_first = callback_state.summary(self._trainer)
        # A script that resumes by itself has new callbacks without mylaunch too.
        if self._saved and self.is_automatic:
            callback_state.restore(self._trainer, self._saved, self._folder)

    def step_ended(self) -> None:
        self.place.steps += 1
        self._best = self._trainer.state.best_model_checkpoint
        self.feed.step_ended()

    def epoch_ended(self) -> None:
        self.place.has_ended = True
        self._best = self._trainer.state.best_model_checkpoint

    def postpone(self, control: Any) -> None:
        """Save now. An evaluation may take longer than the scheduler waits."""
        if control.should_evaluate or not control.should_save:
            self._postponed = {name: getattr(control, name) for name in self._postponed}
            self.place.extra.append(self._checkpoint_name())
        control.should_save, control.should_evaluate = True, False

    def save(self, folder: Any) -> None:
        trainer = self._trainer
        if Path(trainer.state.best_model_checkpoint or "").name in self.place.extra:
            trainer.state.best_model_checkpoint = self._best
        stops = ("should_training_stop", "should_epoch_stop")
        self.place.due = {name: getattr(trainer.control, name) for name in stops} | self._postponed
        now = callback_state.summary(trainer).items()
        changed = [key for key, value in now if value != self._callbacks_at_first.get(key, value)]
        saved = {
            "format": FORMAT,
            "layout": self._layout(),
            "place": vars(self.place),
            "feed": self.feed.state(),
            "unlogged": (float(trainer._tr_loss), trainer._globalstep_last_logged),
            "lost": [".".join(key) for key in changed],
            "callbacks": callback_state.pickled(trainer, changed),
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(saved, Path(folder, FILE.format(ranks.rank())))

    def first_place(self, folder: Any, epochs: int, by_trainer: tuple[int, int]) -> tuple[int, int]:
        """The epoch in which to go on, and the batches to skip in it."""
        trainer, self._folder = self._trainer, folder
        state, accumulation = trainer.state, trainer.args.gradient_accumulation_steps
        self.place = Place(by_trainer[0], by_trainer[1] // accumulation)
        is_over = state.global_step >= state.max_steps
        self._saved = self._read(folder)
        if self._saved is None:
            return (epochs, 0) if is_over else by_trainer
        place = Place(**self._saved["place"])
        if self._saved["layout"] != self._layout() or trainer.args.ignore_data_skip:
            self._saved["feed"] = None
            if by_trainer[1] or not place.has_ended:
                is_at_its_end = not by_trainer[1] and state.epoch % 1 == 0
                place.epoch, place.steps = self.place.epoch - is_at_its_end, self.place.steps
                place.due["should_epoch_stop"], place.has_ended = is_at_its_end, False
        callback_state.restore_exported(trainer)
        is_over = is_over or (place.due["should_training_stop"] and self._stays_stopped())
        place.due["should_training_stop"], self.place = is_over, place
        if self.is_restart or self._checkpoint_name() in place.extra:
            trainer.args.eval_on_start = False
        if not place.has_ended:
            return place.epoch, place.steps * accumulation
        return (epochs if is_over else place.epoch + 1), 0

    def _stays_stopped(self) -> bool:
        """A callback may also stop a job whose time is up, for the next job to go on."""
        from transformers import EarlyStoppingCallback

        stays = self.is_restart or any(
            callback.early_stopping_patience_counter >= callback.early_stopping_patience
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, EarlyStoppingCallback)
        )
        if not stays:
            ranks.tell(f"A callback had stopped the training at {self._folder}. It goes on now.")
        return stays

    def run_epoch(self, original: Any, given: dict[str, Any]) -> None:
        trainer, saved, self._saved = self._trainer, self._saved, None
        is_resumed = self._folder and given["epoch"] == given["epochs_trained"]
        if not is_resumed or self.place.has_ended:
            self.place = Place(given["epoch"], extra=self.place.extra)
        if saved is None:
            with self.feed.epoch(given["train_dataloader"]):
                return original(**given)
        trainer._load_rng_state(self._folder)
        self.feed.restore(saved["feed"])
        trainer._tr_loss.fill_(saved["unlogged"][0])
        trainer._globalstep_last_logged = saved["unlogged"][1]
        if self._finish_the_step(given):
            return None
        skipped = given["steps_trained_in_current_epoch"]
        with (
            self.feed.epoch(given["train_dataloader"], saved["feed"], skipped) as load_draws,
            _replaced(trainer, _load_rng_state=lambda _: load_draws()),
        ):
            return original(**given)

    def _finish_the_step(self, given: dict[str, Any]) -> bool:
        """Do what was due at the checkpoint. Returns whether that has ended the epoch."""
        trainer, place = self._trainer, self.place
        names = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"

        def log_evaluate_and_save() -> None:
            # The checkpoint has these weights already.
            with _replaced(trainer, _save_checkpoint=lambda *_, **__: self._count_as_saved()):
                trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *map(given.get, names))

        vars(trainer.control).update(place.due)
        log_evaluate_and_save()
        control = trainer.control
        is_last = place.steps >= given["num_update_steps_per_epoch"]
        if not (is_last or control.should_epoch_stop or control.should_training_stop):
            return False
        trainer.control = trainer.callback_handler.on_epoch_end(
            trainer.args, trainer.state, control
        )
        log_evaluate_and_save()
        return True

    def _count_as_saved(self) -> None:
        state, name = self._trainer.state, self._checkpoint_name()
        self.place.extra = [other for other in self.place.extra if other != name]
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self._folder)

    def _checkpoint_name(self) -> str:
        return f"checkpoint-{self._trainer.state.global_step}"

    def _layout(self) -> list[int]:
        trainer = self._trainer
        accumulation = trainer.args.gradient_accumulation_steps
        return [ranks.world_size(), trainer._train_batch_size, accumulation]

    def _read(self, folder: Any) -> dict[str, Any] | None:
        """A job with more ranks finds only rank 0's file. An older release has written none."""
        files = [Path(folder, FILE.format(rank)) for rank in (ranks.rank(), 0)]
        file = next(filter(Path.exists, files), None)
        saved = torch.load(file, weights_only=False) if file else None
        if saved and saved["format"] > FORMAT:
            raise Refusal(f"{file} is from a newer mylaunch. Upgrade, or delete those files.")
        [all_have_one] = ranks.vote([saved is not None], device=self._trainer.args.device)
        return saved if all_have_one else None


@contextlib.contextmanager
def _replaced(trainer: Any, **methods: Any) -> Iterator[None]:
    own = {name: vars(trainer)[name] for name in methods if name in vars(trainer)}
    vars(trainer).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(trainer)[name]
        vars(trainer).update(own)


@wraps(TRAINER, "Trainer._init_training_state", "num_train_epochs", "resume_from_checkpoint")
def from_its_place(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> tuple[int, int]:
    given, place = (
        bind(original, trainer, *args, **kwargs).arguments,
        original(trainer, *args, **kwargs),
    )
    folder = given["resume_from_checkpoint"]
    if folder is None or PROGRESS not in vars(trainer):
        return place
    return vars(trainer)[PROGRESS].first_place(folder, given["num_train_epochs"], place)


@wraps(TRAINER, "Trainer._run_epoch", "epochs_trained", "num_update_steps_per_epoch", "start_time")
def run_epoch(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if PROGRESS not in vars(trainer):
        return original(trainer, *args, **kwargs)
    return vars(trainer)[PROGRESS].run_epoch(
        original, bind(original, trainer, *args, **kwargs).arguments
    )
