"""A Trainer saves when the scheduler warns, and the same job resumes when it starts again.

The Trainer's own `enable_jit_checkpoint` lets each rank choose its moment, which leaves sharded
ranks waiting in different collectives:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer_jit_checkpoint.py
"""

import contextlib
import hashlib
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..runs.directory import read_json, write_json
from ..runtime import ranks
from ..runtime.seams import bind, wraps
from .atomic import TRAINER_STATE, whole_trainer_checkpoints
from .progress import PROGRESS, Progress

FORMAT = 1
# In each checkpoint: which job has written it.
OWNER = "mylaunch_job.json"
WARNINGS = (signal.SIGUSR1, signal.SIGTERM)
_train_calls = itertools.count()
_owner: dict[str, Any] | None = None


def _this_job() -> dict[str, Any]:
    command = hashlib.sha256(ascii(sys.argv).encode()).hexdigest()
    slurm = [os.getenv("SLURM_CLUSTER_NAME"), os.getenv("SLURM_JOB_ID"), command]
    run = os.getenv("MYLAUNCH_RUN_NAME")
    return {"format": FORMAT, "call": next(_train_calls), "run": run, "slurm": slurm}


def _last_of_this_job(output: str, job: dict[str, Any]) -> str | None:
    """One batch script may run several commands, and a script may call `train` several times."""
    counters = {"run": "TORCHELASTIC_RESTART_COUNT", "slurm": "SLURM_RESTART_COUNT"}
    again = [name for name, variable in counters.items() if int(os.getenv(variable) or 0)]
    for folder in reversed(whole_trainer_checkpoints(output) if again else []):
        owner = read_json(folder / OWNER)
        if owner.get("call") == job["call"] and any(owner.get(k) == job[k] for k in again):
            return str(folder)
    return None


def _is_restart(trainer: Any, folder: Any, job: dict[str, Any]) -> bool:
    if not folder or not int(os.getenv("TORCHELASTIC_RESTART_COUNT") or 0):
        return False
    if folder is True:
        folder = ["", *whole_trainer_checkpoints(trainer.args.output_dir)][-1]
    owner = read_json(Path(folder, OWNER))
    is_own = all(owner.get(name) == job[name] for name in ("run", "call"))
    return ranks.vote([is_own], "MAX", device=trainer.args.device)[0]


def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    global _owner
    call, job = bind(original, trainer, *args, **kwargs), _this_job()
    if call.arguments.get("trial") is not None or not torch.distributed.is_initialized():
        return original(trainer, *args, **kwargs)
    if is_automatic := not call.arguments.get("resume_from_checkpoint"):
        found = [_last_of_this_job(trainer.args.output_dir, job) if ranks.rank() == 0 else None]
        torch.distributed.broadcast_object_list(found)
        if found[0]:
            ranks.tell(f"resuming from {found[0]}, the last whole checkpoint of this job")
            call.arguments["resume_from_checkpoint"] = found[0]
    received: list[int] = []
    progress = vars(trainer)[PROGRESS] = Progress(trainer)
    progress.is_restart = _is_restart(trainer, call.arguments.get("resume_from_checkpoint"), job)
    progress.is_automatic = is_automatic
    trainer.add_callback(callback := _callback(received, progress))
    _owner, evaluates_at_start = job, trainer.args.eval_on_start
    try:
        with _noting_warnings(received):
            return original(*call.args, **call.kwargs)
    finally:
        _owner, trainer.args.eval_on_start = None, evaluates_at_start
        del vars(trainer)[PROGRESS]
        trainer.remove_callback(callback)


@wraps("transformers.trainer", "Trainer._save_optimizer_and_scheduler", "output_dir")
def sign(original: Any, trainer: Any, output_dir: Any) -> None:
    """Only a checkpoint that has the optimizer's state can be resumed."""
    if trainer.args.should_save and _owner:
        Path(output_dir, TRAINER_STATE).unlink(missing_ok=True)  # an older job's
        write_json(Path(output_dir, OWNER), _owner)
    if progress := vars(trainer).get(PROGRESS):
        progress.save(output_dir)
    original(trainer, output_dir)


@contextlib.contextmanager
def _noting_warnings(received: list[int]) -> Iterator[None]:
    """A signal that the script handles or ignores stays the script's."""
    pid = os.getpid()

    def note(number: int, _: Any) -> None:
        received.append(number)
        # A forked worker inherits the handler, and `terminate` must still end it.
        if os.getpid() != pid and number == signal.SIGTERM:
            os._exit(128 + number)

    in_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in WARNINGS if in_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, note)
    try:
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is note:
                signal.signal(number, signal.SIG_DFL)


def _callback(received: list[int], progress: Progress) -> Any:
    from transformers import TrainerCallback

    class SaveOnWarning(TrainerCallback):
        stopped_by = 0

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            progress.training_begins()

        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            progress.epoch_ended()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            progress.step_ended()
            # The ranks get the signal at different moments, and must save at one step.
            [number] = ranks.vote([max(received, default=0)], "MAX", device=args.device)
            if number and not control.should_training_stop:
                self.stopped_by = number
                ranks.tell(
                    f"{signal.Signals(self.stopped_by).name}: saving step {state.global_step}"
                )
                progress.postpone(control)
                args.save_only_model = False

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if self.stopped_by:
                torch.distributed.barrier()
                folder = str(Path(args.output_dir, f"checkpoint-{state.global_step}").absolute())
                ranks.tell(
                    f"The checkpoint is {folder}. A restart or a requeue resumes from it. In a new "
                    f"job, call trainer.train(resume_from_checkpoint={folder!r})."
                )
                raise SystemExit(128 + self.stopped_by)  # a job that exits 0 is not requeued

    return SaveOnWarning()
