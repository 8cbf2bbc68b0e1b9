"""Whole estimates of scripts, on the hollow stand-in."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf

from launcher.isolation import kernel
from tests.gpus import on_stand_in
from tests.jobs import SCRIPTS
from tests.support import ROOT, environment, mylaunch

pytestmark = pytest.mark.long
MIB, VOCABULARY, WIDTH, LAYERS = 2**20, 8000, 512, 3
JOB = ["--set", "deepspeed.zero_optimization.stage=3", "--nproc-per-node", 8]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    made = hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, **shape)
    )
    made.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder, made.num_parameters()


@pytest.fixture
def estimate(model, tmp_path):
    (work := tmp_path / "work").mkdir()
    (scratch := tmp_path / "tmp").mkdir()

    def run(options, arguments="", command="estimate", without_namespaces=False, **env):
        script = [SCRIPTS / "estimated.py", "--model", model[0], "--output_dir", "output"]
        words = [*JOB, *shlex.split(options), *script, *shlex.split(arguments)]
        options = {"preexec_fn": forbid_mounts} if without_namespaces else {}
        done = mylaunch(command, *words, cwd=work, env={"TMPDIR": scratch, **env}, **options)
        assert not list(scratch.glob("mylaunch-estimate*"))
        return done

    run.folder = work
    return run


def forbid_mounts():
    """Under any Landlock rules at all, the kernel refuses a mount."""
    kernel._forbid_writes([Path("/")])


def line_of(text):
    return (SCRIPTS / "estimated.py").read_text().partition(text)[0].count("\n") + 1


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.newest
def test_it_sees_the_whole_job_and_leaves_nothing(estimate, model):
    for name in ("output/checkpoint-1/real", "final/real"):
        (estimate.folder / name).parent.mkdir(parents=True)
        (estimate.folder / name).write_text("a real model")
    before, weights = tree(estimate.folder), model[1]
    done = estimate(
        "--gpu l40s --nnodes 4 --json --verdict-only --set dynamo.backend=aot_eager",
        "--eval_strategy epoch --save_total_limit 1 --push_to_hub --report_to wandb --metrics "
        "--per_device_train_batch_size 2 --gradient_accumulation_steps 8 --generate 500",
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert tree(estimate.folder) == before
    assert (found["fits"], found["ranks"], found["batch"]) == ("yes", 32, [2, 256])
    assert {"loading", "forward", "backward", "step", "saving"} < set(found["allocated_by_moment"])
    # The Trainer holds all ranks' logits, and joins them into a new tensor after each batch.
    assert found["peak_moment"] == "evaluation"
    assert found["peak_allocated_bytes"] == pytest.approx(2 * 6400 * 64 * VOCABULARY * 4, rel=0.05)
    assert sum(found["parts"].values()) == found["peak_reserved_bytes"] + 2048 * MIB
    assert found["checkpoint_bytes"] == pytest.approx(12 * weights, rel=0.01)
    multiplied = weights - VOCABULARY * WIDTH
    assert 6 * multiplied * 16 * 16 < found["step_flops"] < 6 * multiplied * 16 * 70
    assert found["graphs"] >= 1 and not found["breaks"]
    assert "all of its 500 tokens" in " ".join(found["assumptions"])


def test_what_it_suggests_fits_when_it_is_typed(estimate):
    options = "--gpu 3GiB --json"
    arguments = "--per_device_train_batch_size 4 --longest 1024 --save_strategy no"
    done = estimate(options, arguments)
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    assert found["fits"] == "no" and found["suggestions"]
    [smaller, *_] = [s for s in found["suggestions"] if "micro-batch of 2" in s["change"]]
    assert smaller["script_arguments"][-4:] == shlex.split(
        "--per_device_train_batch_size 2 --gradient_accumulation_steps 2"
    )
    typed = estimate(
        f"--gpu 3GiB --verdict-only {shlex.join(smaller['options'])}",
        f"{arguments} {shlex.join(smaller['script_arguments'])} --fail_at_the_end",
    )
    assert (
        typed.returncode == 1
        and f"estimated.py:{line_of('not own.fail')}: AssertionError" in typed.stderr
    ), typed.stderr


def test_a_token_outside_the_vocabulary_is_found_far_into_the_data(estimate):
    done = estimate("--gpu h100", "--bad_token")
    assert done.returncode == 1 and not done.stdout
    first = done.stderr.partition("error: ")[2].partition("\n")[0]
    assert (
        f"estimated.py:{line_of('trainer.train')}: IndexError" in first
        and f"{VOCABULARY} is outside" in first
    )


def test_submit_queues_nothing_that_the_nodes_memory_cannot_hold(estimate, tmp_path):
    (sbatch := tmp_path / "sbatch").write_text(f"#!/bin/sh\ntouch {tmp_path}/queued\n")
    sbatch.chmod(0o755)
    options = "--estimate --set slurm.gres=gpu:l40s:8 --set slurm.mem=4G"
    done = estimate(options, command="submit", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.returncode == 1 and not (tmp_path / "queued").exists()
    assert "on 8 x L40S" in done.stderr and "of its 4.0 GiB" in done.stderr, done.stderr


def test_a_script_without_an_engine_is_refused_at_its_first_step(tmp_path):
    (tmp_path / "plain.py").write_text(
        "import torch\nlayer = torch.nn.Linear(8, 8).cuda()\n"
        "optimizer = torch.optim.SGD(layer.parameters())\n"
        "while True:\n    layer(torch.ones(2, 8).cuda()).sum().backward()\n    optimizer.step()\n"
    )
    done = mylaunch("estimate", "--gpu", "t4", "plain.py", cwd=tmp_path)
    assert done.returncode == 2 and "built no DeepSpeed engine" in done.stderr


@pytest.mark.newest
def test_the_main_job_on_eight_h100s(tmp_path):
    job = ["--config", ROOT / "configs/z3_compile.yaml", ROOT / "train.py"]
    options = ["--gpu", "h100", "--nproc-per-node", 8, "--json", "--verdict-only"]
    done = mylaunch("estimate", *options, *job, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["fits"], found["ranks"]) == ("yes", 8)


VISION = """
import torch, transformers as hf
arguments = hf.TrainingArguments("out", bf16=True, remove_unused_columns=False)
sizes = dict(hidden_size=512, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
vision = hf.CLIPVisionConfig(**sizes)
text = hf.LlamaConfig(vocab_size=32064, **sizes)
config = hf.LlavaConfig(vision_config=vision, text_config=text)
ids = torch.tensor([[5] * 20 + [config.image_token_id] * 49 + [7] * 500])
batch = dict(input_ids=ids, labels=ids, pixel_values=torch.randn(1, 3, 224, 224))
model = hf.LlavaForConditionalGeneration(config)
hf.Trainer(model, arguments, lambda _: dict(batch), train_dataset=[0] * 256).train()
print(torch.ones(2**20, device="cuda").unique())
"""


def test_a_vision_model_is_sized_and_what_cannot_be_is_named(tmp_path):
    (tmp_path / "vision.py").write_text(VISION)
    done = mylaunch("estimate", "--gpu", "h100", *JOB, "vision.py", cwd=tmp_path)
    assert done.returncode == 2, done.stderr
    assert "vision.py:12: An estimate cannot size aten::_unique2" in done.stderr


def test_without_namespaces_the_script_gets_past_its_saves(estimate):
    """As in a container, where Landlock forbids the writes."""
    (estimate.folder / "final").mkdir()
    (estimate.folder / "final/real").write_text("a real model")
    before = tree(estimate.folder)
    done = estimate("--gpu h100 --verdict-only", without_namespaces=True)
    assert done.returncode == 0 and done.stdout.startswith("Fits"), done.stderr
    assert tree(estimate.folder) == before


GROWING = """
import torch
for size in range(100, 110):
    torch.empty(size << 20, dtype=torch.uint8, device="cuda").zero_()
print(torch.cuda.memory_reserved() >> 20, end=" ")
torch.cuda.empty_cache()
print(torch.cuda.memory_reserved())
"""


@pytest.mark.parametrize(("expands", "reserved"), [(False, 630), (True, 120)])
def test_an_expandable_segment_grows_by_pages(expands, reserved):
    env = environment(**on_stand_in(gpus=1), PYTORCH_ALLOC_CONF=f"expandable_segments:{expands}")
    done = subprocess.run(
        [sys.executable, "-c", GROWING], env=env, capture_output=True, timeout=200
    )
    assert done.stdout.split() == [b"%d" % reserved, b"0"], done.stderr


LONG = """
import torch, transformers as hf
[arguments] = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses()
sizes = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=2, num_attention_heads=8)
model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(vocab_size=64, **sizes))
ids = torch.ones(2**17, dtype=torch.long)
rows = [dict(input_ids=ids, labels=ids, position_ids=torch.arange(len(ids)))] * 256
hf.Trainer(model, arguments, train_dataset=rows).train()
"""


def test_a_sequence_that_does_not_fit_is_split_over_gpus(tmp_path):
    (tmp_path / "long.py").write_text(LONG)
    script = ["long.py", "--bf16", "--per_device_train_batch_size", "1", "--gradient_checkpointing"]
    done = mylaunch("estimate", "--gpu", "5GiB", "--json", *JOB, *script, cwd=tmp_path)
    found = json.loads(done.stdout)
    split = next(each for each in found["suggestions"] if "each sequence over" in each["change"])
    assert split["peak_allocated_bytes"] < 0.6 * found["peak_allocated_bytes"], done.stderr
    assert "--parallelism_config_sp_size" in split["options"]


PADDED = """
import torch, transformers as hf
arguments = hf.TrainingArguments("out", per_device_train_batch_size=4, save_strategy="no")
sizes = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, num_attention_heads=8)
model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(vocab_size=64, **sizes))
mask = (torch.arange(512) < 128).long()
rows = [dict(input_ids=mask, attention_mask=mask, labels=mask.where(mask > 0, -100))] * 256
hf.Trainer(model, arguments, train_dataset=rows).train()
"""


def test_only_real_tokens_are_counted(tmp_path):
    (tmp_path / "padded.py").write_text(PADDED)
    options = ["--gpu", "h100", "--json", "--verdict-only", *JOB]
    done = mylaunch("estimate", *options, "padded.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    of_real_tokens = 6 * found["model_bytes"] / 4 * (4 * 128)
    assert of_real_tokens < found["step_flops"] < 1.5 * of_real_tokens
    assert "Nothing reads a pad" in " ".join(found["assumptions"])
