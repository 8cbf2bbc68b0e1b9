"""train.py, as a user runs it."""

import re
import signal
import subprocess

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import MYLAUNCH, ROOT, environment, mylaunch

JOB = ["--config", ROOT / "configs/z3_compile.yaml"]
TRAIN = [ROOT / "train.py", "--length", "16"]


def losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"^step (\d+) loss (\S+)", output, re.M)}


@pytest.mark.newest
def test_stopping_and_resuming_gives_the_losses_of_an_unbroken_run(tmp_path):
    eager, compiled = (["--set", f"dynamo.backend={name}"] for name in ("no", "aot_eager"))
    command = [*MYLAUNCH, *map(str, JOB + eager + TRAIN), "--steps", "1000"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stdout if line.startswith("step 3 "))
        job.send_signal(signal.SIGUSR1)
        stopped_at = int(re.search(r"checkpoint-(\d+)", job.communicate(timeout=200)[0])[1])
    assert job.returncode == 128 + signal.SIGUSR1

    (tmp_path / "output/unfinished-checkpoint").mkdir()  # as a kill during a save leaves it
    steps = ["--steps", stopped_at + 3]
    resumed = mylaunch(*JOB, *compiled, *TRAIN, *steps, cwd=tmp_path)
    unbroken = mylaunch(*JOB, *eager, *TRAIN, *steps, "--output", "other", cwd=tmp_path)
    expected = losses(unbroken.stdout)
    assert expected[stopped_at + 3] < expected[1]
    after = {step: loss for step, loss in expected.items() if step > stopped_at}
    assert losses(resumed.stdout) == pytest.approx(after, rel=1e-4), resumed.stderr

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "output")
    ids = AutoTokenizer.from_pretrained(tmp_path / "output")(
        "the class", return_tensors="pt"
    ).input_ids
    assert model(ids, labels=ids).loss < expected[1]


@pytest.mark.download
def test_a_model_from_the_hub(tmp_path):
    model = ["--model", "HuggingFaceTB/SmolLM2-135M", "--steps", "2"]
    flags = ["--set", "dynamo.backend=aot_eager"]
    done = mylaunch(*JOB, *flags, *TRAIN, *model, cwd=tmp_path, env={"HF_HUB_OFFLINE": 0})
    assert done.returncode == 0, done.stderr
    # A model whose pretrained weights were not loaded would be near log(49152) = 10.8.
    assert losses(done.stdout)[1] < 6
    assert "30 x LlamaDecoderLayer" in done.stderr
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "output").num_parameters() > 134e6
