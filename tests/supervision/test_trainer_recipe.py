"""The Trainer recipe, taken from the troubleshooting page as it stands there."""

import json
import re
import signal

from tests.support import ROOT

TRAINING = """
import json
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

class Script(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if RANK == 0 and "loss" in logs:
            print("LOSS", json.dumps([ATTEMPT, state.global_step, logs["loss"]]))

    def on_step_begin(self, args, state, control, **kwargs):
        if (ATTEMPT, state.global_step) == (1, 2):
            mark("ready")
            while not resumable.signalled:
                time.sleep(0.02)

    def on_save(self, args, state, control, **kwargs):
        if (ATTEMPT, state.global_step) == (0, 4):
            Path(f"out/checkpoint-4/rng_state_{RANK}.pth").write_text("cut off")
            os.kill(os.getpid(), signal.SIGKILL)

args = TrainingArguments(
    "out", max_steps=6, save_steps=2, logging_steps=1, per_device_train_batch_size=2,
    learning_rate=1e-2, use_cpu=True, disable_tqdm=True, report_to=[],
)
torch.manual_seed(0)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
trainer = Trainer(model, args, train_dataset=data, callbacks=[Script(), resumable := Resumable()])
trainer.train(resume_from_checkpoint=last_whole_checkpoint(args.output_dir))
"""


def test_it_skips_a_cut_off_checkpoint_and_saves_on_preemption(start):
    (recipe,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/troubleshooting.md").read_text(), re.S
    )
    job = start(recipe + TRAINING, "--set", "deepspeed.zero_optimization.stage=3", max_restarts=1)
    job.until_marked("ready-0", "ready-1")
    job.process.send_signal(signal.SIGUSR1)
    job.ends_with(128 + signal.SIGUSR1)
    rows = [json.loads(line[5:]) for line in job.stdout.splitlines() if line.startswith("LOSS")]
    losses = {(attempt, step): loss for attempt, step, loss in rows}
    assert list(losses) == [(0, 1), (0, 2), (0, 3), (0, 4), (1, 3)]
    assert losses[1, 3] == losses[0, 3]
    whole = {mark.parent.name for mark in job.folder.glob("out/*/whole")}
    assert whole == {"checkpoint-2", "checkpoint-3"}
