"""A Trainer that is stopped at any point, and resumed, ends as the unbroken one."""

import os
import random
import signal
from pathlib import Path

import models
import pytest
import torch
import torch.distributed as dist
from harness import RANK, start_anew, whole
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

CONFIG = {"deepspeed": {"zero_optimization": {"stage": 2}}}
pytestmark = pytest.mark.ranks(CONFIG)
SCORES = [0, 1, 2, 5, 3, 4, 1, 0, 9, 9]
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
RUNS = {
    # Its best evaluation, at step 3, has no checkpoint. Patience ends it at step 5.
    "steps": BEST | {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "max_steps": 8},
    "epochs": BEST | {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2},
    "plain": {"save_steps": 1, "max_steps": 4, "eval_strategy": "epoch"},
    "workers": {"save_strategy": "no", "max_steps": 3, "dataloader_num_workers": 1},
    "stream": {"save_strategy": "no", "max_steps": 5, "eval_on_start": True},
}


class Crash(Exception):
    pass


class Masking:
    def __init__(self):
        self.generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(5)
        ids = torch.stack(rows)
        ids[:, 0] = torch.randint(9, ()) + random.randrange(9)
        ids[:, 1] = torch.randint(9, (), generator=self.generator)
        return {"input_ids": ids, "labels": ids}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(models.numbered_row, range(12))


def stopper(step, how):
    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if how == "signal" and state.global_step + 1 == step and RANK == 0:
                os.kill(os.getpid(), signal.SIGUSR1)

        def on_save(self, args, state, control, **_):
            if how == "crash" and state.global_step == step:
                raise Crash

    return Stop()


def train(run, folder, *callbacks, resume=None):
    start_anew(CONFIG)
    options = {"report_to": [], "disable_tqdm": True, "logging_steps": 2, "learning_rate": 0.01}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    rows = [models.numbered_row(number) for number in range(12)]
    trainer = Trainer(
        models.llama(1, attention_dropout=0.2),
        TrainingArguments(folder, **options, **RUNS[run]),
        Masking(),
        train_dataset=Stream() if run == "stream" else rows,
        eval_dataset=rows[:2],
        compute_metrics=lambda _: {"score": SCORES[trainer.state.global_step]},
        callbacks=[*callbacks, *([EarlyStoppingCallback(2)] if run == "steps" else [])],
    )
    trainer.train(resume_from_checkpoint=resume)
    state = trainer.state
    log = [(e["step"], e.get("loss"), e.get("eval_loss")) for e in state.log_history]
    best = Path(state.best_model_checkpoint or "").name
    return whole(trainer.model), (state.global_step, best, log)


@pytest.mark.long
@pytest.mark.parametrize("run", RUNS)
def test_a_stop_at_any_point(run):
    weights, history = train(run, f"unbroken-{run}")
    saves = [int(path.name.partition("-")[2]) for path in Path(f"unbroken-{run}").glob("check*")]
    last = history[0] + (run == "steps")  # a signal in the last of `max_steps` stops nothing
    for step, how in [
        *((s, "signal") for s in range(1, last)),
        *((s, "crash") for s in sorted(saves)),
    ]:
        folder = f"broken-{run}-{step}-{how}"
        with pytest.raises((Crash, SystemExit)):
            train(run, folder, stopper(step, how))
        dist.barrier()
        found = train(run, folder, resume=True)
        assert found[1] == history, (step, how)
        torch.testing.assert_close(found[0], weights, rtol=0, atol=0, msg=f"{step}, {how}")


def test_a_finished_run_of_a_release_takes_no_further_step():
    weights, history = train("plain", "finished")
    Path(f"finished/checkpoint-4/mylaunch_progress_{RANK}.pt").unlink()
    dist.barrier()
    found = train("plain", "finished", resume=True)
    assert found[1][0] == history[0]
    torch.testing.assert_close(found[0], weights, rtol=0, atol=0)


@pytest.mark.parametrize("is_restart", [False, True])
def test_only_a_restart_gives_a_callback_what_it_had_noted(is_restart, monkeypatch):
    class Counter(TrainerCallback):
        def __init__(self):
            self.steps, self.seen = 0, []

        def on_step_end(self, args, state, *_, **__):
            self.steps += 1
            self.seen.append(state.global_step)

    with pytest.raises(SystemExit):
        train("stream", f"counted-{is_restart}", Counter(), stopper(4, "signal"))
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(int(is_restart)))
    train("stream", f"counted-{is_restart}", counter := Counter(), resume=not is_restart)
    assert counter.seen[0] == (1 if is_restart else 5) and counter.steps == len(counter.seen)
