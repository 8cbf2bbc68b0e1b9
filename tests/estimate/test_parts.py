"""The parts of an estimate that need no device."""

import pytest

from launcher.cli import main
from launcher.config.load import load_plan
from launcher.config.plan import Job
from launcher.errors import Refusal
from launcher.estimate import cards, changes, screen
from launcher.estimate.cards import CARDS, GIB
from launcher.estimate.observation import Flag, Observation, Peaks, Work
from launcher.estimate.target import Target, target_of
from launcher.estimate.verdict import HEADLINES, Verdict
from tests.support import ROOT


def job(*overrides):
    return Job(load_plan(None, ["deepspeed.zero_optimization.stage=3", *overrides], (), {}), "x.py")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("H100", "h100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("a100_80g", "a100-80gb"),
        ("a100", "a100-40gb"),
        ("rtx4090", "4090"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
    ],
)
def test_a_card_as_it_is_spelled(text, key):
    assert cards.named(text) == CARDS[key]


@pytest.mark.parametrize("text", ["h10", "80", "a100_3g.20gb", "h100-40gb", "-1GiB"])
def test_what_is_no_card_and_no_size_is_refused(text):
    with pytest.raises(Refusal, match="48GiB"):
        cards.named(text)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (1, 8, None)),
        (["launch.nnodes=3", "launch.nproc_per_node=4"], (3, 4, None)),
        (["launch.num_processes=32"], (4, 8, None)),
        (["slurm.nodes=2", "slurm.gres=gpu:h100:4", "slurm.mem=500G"], (2, 4, 500 * GIB)),
        (["slurm.gpus=16", "slurm.mem-per-gpu=1024"], (2, 8, 8 * GIB)),
        (["slurm.gpus-per-node=2", "slurm.mem=0"], (1, 2, None)),
    ],
)
def test_the_nodes_of_a_job(overrides, expected):
    target = target_of(job(*overrides), "48GiB")
    assert (target.nodes, target.per_node, target.host_bytes) == expected
    assert target.card.bytes == 48 * GIB


def test_the_card_is_this_machines_unless_one_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert main(["estimate", str(ROOT / "train.py")]) == 2
    assert "Pass --gpu" in capsys.readouterr().err
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'NVIDIA X1, 30720\nNVIDIA H200, 143771'\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    target = target_of(job(), None)
    assert (target.card.bytes, target.per_node) == (30 * GIB, 2)
    assert target_of(job("slurm.gres=gpu:a40:16"), None).card == CARDS["a40"]


@pytest.mark.parametrize(
    ("name", "mib", "gib", "link"),
    [
        ("NVIDIA H100 80GB HBM3", 81559, 79.1, 350),
        ("NVIDIA H100", 65247, 63.2, 350),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16376, 15.5, 20),
        ("NVIDIA A100 80GB PCIe", 81920, 79.1, 20),
        ("NVIDIA H200 NVL", 143771, 139.8, 20),
    ],
)
def test_the_memory_that_a_card_reports_beats_its_name(name, mib, gib, link, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{name}, {mib}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    [card] = cards.of_this_machine()
    assert (round(card.gib, 1), card.link) == (gib, link)


def verdict(*gib, gaps=1, **fields):
    parts = [int(part * GIB) for part in gib]
    peaks = Peaks(allocated=sum(parts), reserved=sum(parts) + gaps * GIB)
    known = {"stage": 3, "batch": [4, 512], "accumulation": 2, "steps": 3} | fields
    seen = Observation(moments={"backward": peaks}, parts=parts, **known)
    return Verdict(seen, Target(CARDS["h100"], 2, 8, None))


@pytest.mark.parametrize(
    ("activations", "fields", "fits"),
    [
        (40, {}, "yes"),
        (54, {}, "marginal"),
        (40, {"retries": 1}, "marginal"),
        (40, {"unsized": ["the end of the script"]}, "marginal"),
        (40, {"ooms": 1}, "no"),
        (60, {}, "no"),
    ],
)
def test_the_verdict_comes_first(activations, fields, fits):
    found = verdict(4, 4, 12, activations, 0, 0, step_work=Work(flops=989e12), **fields)
    text = screen.as_text(found)
    assert found.fits == fits and text.startswith(HEADLINES[fits])
    assert "1.8 to 3.3 s a step" in text
    assert max(map(len, text.splitlines())) <= 100


def test_changes_are_in_the_scripts_words_and_keep_the_global_batch():
    flags = {
        "--batch-size": Flag(takes_a_value=True, number=4),
        "--gradient_checkpointing": Flag(takes_a_value=False),
    }
    typed = job("deepspeed.train_micro_batch_size_per_gpu=4")
    words = [c.words for c in changes.candidates(typed, verdict(4, 4, 12, 80, 0, 0, flags=flags))]
    assert words[:2] == [
        "after the script: --gradient_checkpointing",
        "before the script: --set deepspeed.train_micro_batch_size_per_gpu=2 --set "
        "deepspeed.gradient_accumulation_steps=4; after the script: --batch-size 2",
    ]
    states = verdict(16, 16, 96, 2, 0, 0, is_checkpointing=True)
    offload, nodes, *_ = changes.candidates(job(), states)
    assert offload.options[-1].endswith("offload_optimizer.device=cpu")
    assert nodes.options == ("--nnodes", "4", "--set", "deepspeed.gradient_accumulation_steps=1")


def test_gaps_alone_get_expandable_segments_beside_the_users_own_options():
    typed = job("launch.env.PYTORCH_ALLOC_CONF=garbage_collection_threshold:0.8")
    first, *_ = changes.candidates(typed, verdict(4, 4, 12, 45, 0, 0, gaps=16, ooms=1))
    assert first.options[1].endswith(
        "_ALLOC_CONF=garbage_collection_threshold:0.8,expandable_segments:True"
    )
    expanding = verdict(4, 4, 12, 45, 0, 0, gaps=16, ooms=1, expands_segments=True)
    assert not any("segments" in change.title for change in changes.candidates(typed, expanding))


def test_a_title_speaks_of_the_global_batch_once():
    found = changes.candidates(job(), verdict(16, 16, 96, 200, 0, 0, accumulation=1))
    titles = [change.title for change in found]
    assert "a micro-batch of 1 and 12 nodes, with 6 times the global batch" in titles, titles
