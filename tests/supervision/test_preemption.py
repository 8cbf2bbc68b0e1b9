"""A Trainer script that knows nothing of signals or restarts saves and resumes."""

import json
import signal

import pytest

TRAINING = """
import json, psutil, torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
ROUND = ATTEMPT + 2 * int(os.getenv("SLURM_RESTART_COUNT", 0))

class Script(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if RANK == 0 and "loss" in logs:
            print("LOSS", json.dumps([ROUND, state.global_step, logs["loss"]]))

    def on_step_begin(self, args, state, control, **kwargs):
        if (ROUND, state.global_step, RANK) == (1, 2, 1):
            os.kill(psutil.Process().parent().ppid(), signal.SIGUSR1)
            signal.pause()

    def on_save(self, args, state, control, **kwargs):
        if (ROUND, state.global_step, RANK) == (0, 4, 0):
            Path("out/checkpoint-4/trainer_state.json").write_text('{"cut off')
            os.kill(os.getpid(), signal.SIGKILL)

def trainer():
    args = TrainingArguments(
        "out", max_steps=5, save_steps=2, logging_steps=1, per_device_train_batch_size=2,
        learning_rate=1e-2, disable_tqdm=True, report_to=[], ddp_timeout=7200,
    )
    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
    return Trainer(model, args, train_dataset=data, callbacks=[Script()])

sys.argv[0] = "train.py"  # each launch of the test has a file of its own
(last := trainer()).train()
assert sys.modules["_mylaunch.runtime.ranks"].asked_timeout == 7200
assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
last.save_model("final")
"""


def losses(job):
    rows = [json.loads(line[5:]) for line in job.stdout.splitlines() if line.startswith("LOSS")]
    return {(number, step): loss for number, step, loss in rows}


@pytest.mark.long
def test_a_restart_and_a_requeue_resume(start):
    def run(job_id, requeues, **launch):
        # Set for the ranks alone, or the launcher would look for an allocation.
        slurm = {"SLURM_JOB_ID": job_id, "SLURM_RESTART_COUNT": requeues}
        flags = [f"--set=launch.env.{name}={value}" for name, value in slurm.items()]
        return start(TRAINING, "--set", "deepspeed.zero_optimization.stage=3", *flags, **launch)

    job = run(7, 0, max_restarts=3)
    job.ends_with(128 + signal.SIGUSR1)
    first = losses(job)
    assert list(first) == [(0, 1), (0, 2), (0, 3), (0, 4), (1, 3)]
    assert first[1, 3] == first[0, 3]

    job = run(7, 1)
    job.ends_with(0)
    assert list(losses(job)) == [(2, 4), (2, 5)] and losses(job)[2, 4] == first[0, 4]
    assert (job.folder / "final/model.safetensors").stat().st_size > 10_000


def test_only_a_job_that_starts_again_finds_its_checkpoints(tmp_path, monkeypatch):
    from launcher.checkpoints import preemption

    def job(slurm_id, run="a", call=0):
        return {"call": call, "run": run, "slurm": [None, slurm_id, "command"]}

    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2/trainer_state.json").write_text('{"global_step": 2}')
    (tmp_path / "checkpoint-2" / preemption.OWNER).write_text(json.dumps(job("7")))
    assert not preemption._last_of_this_job(tmp_path, job("7", "b"))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert preemption._last_of_this_job(tmp_path, job("7", "b"))
    assert not preemption._last_of_this_job(tmp_path, job("8", "b"))
    assert not preemption._last_of_this_job(tmp_path, job("7", "b", call=1))
