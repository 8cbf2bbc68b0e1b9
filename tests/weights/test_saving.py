"""Trained weights are never lost."""

import copy
import os
import shutil
from pathlib import Path

import deepspeed
import models
import peft
import pytest
import torch
from harness import RANK, compile_counts, engine_for, ours, sgd, start_anew, train, whole
from models import tokens
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from launcher.cli import main
from launcher.weights.files import write_safetensors
from tests.jobs import COMPILED, RELEASING
from tests.support import ROOT

EAGER = {"deepspeed": {"zero_optimization": RELEASING}}
CHECKPOINT = ROOT / "tests/released/output/checkpoint-3"
on_two_ranks = pytest.mark.ranks(COMPILED)


def assert_equal_weights(found, expected):
    found = {name: found[name].cpu() for name in expected}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def trained_llama():
    model = models.llama(2, tie_word_embeddings=True)
    engine = engine_for(model, sgd(model))
    train(engine, tokens(RANK))
    return engine, whole(model)


def loaded(folder):
    return whole(AutoModelForCausalLM.from_pretrained(folder))


@on_two_ranks
def test_every_way_of_saving_writes_the_whole_model():
    engine, expected = trained_llama()
    engine.module.save_pretrained("by-all")
    if RANK == 0:
        engine.module.save_pretrained("by-one")
        torch.save(engine.module.state_dict(), "state.pt")
        engine.save_16bit_model("gathered-by-one")
    if RANK == 1:
        copies = {name: value.clone() for name, value in engine.module.state_dict().items()}
        save_file(copies, "copies.safetensors")
    deepspeed.comm.barrier()
    snapshot = copy.deepcopy(engine.module.state_dict())
    train(engine, tokens(RANK))

    assert_equal_weights(loaded("by-all"), expected)
    assert_equal_weights(loaded("by-one"), expected)
    assert_equal_weights(torch.load("state.pt"), expected)
    assert_equal_weights(torch.load("gathered-by-one/pytorch_model.bin"), expected)
    assert_equal_weights(load_file("copies.safetensors"), expected)
    assert_equal_weights(snapshot, expected)
    assert sorted(torch.load("state.pt")) == sorted(models.llama(2).state_dict())


@on_two_ranks
def test_a_peft_adapter_is_saved_by_one_rank_and_exported(tmp_path):
    model = peft.get_peft_model(models.llama(2), peft.LoraConfig(r=2, init_lora_weights=False))
    engine = engine_for(model, sgd(model))
    train(engine, tokens(RANK))
    expected = {k.replace(".default", ""): v for k, v in whole(model).items() if "lora_" in k}
    if RANK == 0:
        model.save_pretrained("adapter")
    engine.save_checkpoint("adapter-checkpoint")
    assert ours("cli").main(["export", "adapter-checkpoint", str(tmp_path / "adapter")]) == 0
    for folder in Path("adapter"), tmp_path / "adapter":
        found = load_file(folder / "adapter_model.safetensors")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_two_ranks
def test_placeholders_are_refused_and_the_weights_rescued():
    engine, expected = trained_llama()
    state = {name: parameter.data for name, parameter in engine.module.named_parameters()}
    if RANK == 0:
        advice = r"torch.save at .*model.state_dict\(\)"
        with pytest.raises(ours("errors").MylaunchError, match=advice):
            torch.save({"model": state}, "empty.pt")
    deepspeed.comm.barrier()
    assert not os.path.exists("empty.pt")
    assert_equal_weights(load_file("run/rescued-weights/model.safetensors"), expected)


def test_saving_alone_after_the_other_rank_has_ended(launch, tmp_path):
    job = launch(tmp_path, EAGER, "lone_save.py")
    expected = torch.load(tmp_path / "expected.pt")
    assert_equal_weights(load_file(tmp_path / "model/model.safetensors"), expected)
    assert job.status == 1
    assert "save_checkpoint (or save_state) at lone_save.py" in job.stderr
    assert_equal_weights(load_file(tmp_path / "run/rescued-weights/model.safetensors"), expected)


@on_two_ranks
def test_a_compiled_checkpoint_is_exported_and_resumes_eager(tmp_path):
    engine, expected = trained_llama()
    engine.save_checkpoint("checkpoint")
    next_losses = train(engine, tokens(RANK))
    assert ours("cli").main(["export", "checkpoint", str(tmp_path / "model")]) == 0
    assert_equal_weights(loaded(tmp_path / "model"), expected)

    start_anew(EAGER)
    model = models.llama(2, tie_word_embeddings=True)
    engine = engine_for(model, sgd(model))
    engine.load_checkpoint("checkpoint")
    assert train(engine, tokens(RANK)) == pytest.approx(next_losses, rel=1e-5)
    assert compile_counts()["graphs"] == 0


def test_a_large_model_is_written_a_file_at_a_time(tmp_path):
    model, asked_for = models.llama(2, tie_word_embeddings=True), []
    weights = model.state_dict()
    model.config.save_pretrained(tmp_path)

    def load(names):
        asked_for.append(sum(weights[name].nbytes for name in names))
        return {name: weights[name] for name in names}

    sizes = {name: weight.nbytes for name, weight in weights.items()}
    write_safetensors(sizes, load, tmp_path, file_bytes=8000)
    assert len(asked_for) > 2 and max(asked_for) <= 8000
    assert_equal_weights(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), weights)


@pytest.mark.parametrize("kind", ["optim", "model"])
@pytest.mark.parametrize("damage", ["missing", "cut off"])
def test_export_names_a_bad_shard(tmp_path, capsys, kind, damage):
    checkpoint = shutil.copytree(CHECKPOINT, tmp_path / "checkpoint")
    [shard] = checkpoint.glob(f"*/*rank_1_*{kind}_states.pt")
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:2000])
    assert main(["export", str(checkpoint), str(tmp_path / "model")]) == 2
    assert f"{shard} is {damage}" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


def test_export_overwrites_nothing(tmp_path):
    (tmp_path / "mine").write_text("kept")
    assert main(["export", str(CHECKPOINT), str(tmp_path)]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
