"""Trained weights are never lost."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from launcher.cli import main
from tests.worker.jobs import RELEASING, launch

EAGER = {"deepspeed": {"zero_optimization": RELEASING}}


def assert_equal_weights(found, expected):
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


def test_every_way_of_saving_writes_the_whole_model(situations):
    result = situations.case("saves")
    assert set(result["distances"].values()) == {0}
    assert result["plain_keys"]


def test_a_peft_adapter_saved_by_one_rank(situations):
    assert situations.case("adapter")["distance"] == 0
    assert situations.case("adapter")["keys"]


def test_placeholders_are_refused_and_the_weights_rescued(situations):
    result = situations.case("placeholders")
    assert "torch.save at " in result["message"] and "model.state_dict()" in result["message"]
    assert not result["written"]
    assert result["distance"] == 0


def test_saving_alone_after_the_other_rank_has_ended(tmp_path):
    job = launch(tmp_path, EAGER, "lone_save.py", "checkpoint")
    expected = torch.load(tmp_path / "expected.pt")
    assert_equal_weights(load_file(tmp_path / "model/model.safetensors"), expected)
    assert job.status == 1
    assert "save_checkpoint (or save_state) at lone_save.py" in job.stderr
    assert_equal_weights(load_file(tmp_path / "run/rescued-weights/model.safetensors"), expected)


def test_a_compiled_checkpoint_resumes_eager(situations, tmp_path):
    env = {"CHECKPOINT": situations.folder / "checkpoint"}
    resumed = launch(tmp_path, EAGER, "situations.py", "resume", env=env).case("resume")
    assert resumed["graphs"] == 0
    expected = situations.case("checkpoint")["next_losses"]
    assert resumed["next_losses"] == pytest.approx(expected, rel=1e-5)


def test_export(situations, tmp_path):
    assert main(["export", str(situations.folder / "checkpoint"), str(tmp_path / "model")]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_equal_weights(
        model.state_dict(), torch.load(situations.folder / "checkpoint-weights.pt")
    )


def test_export_of_an_adapter(situations, tmp_path):
    checkpoint = situations.folder / "adapter-checkpoint"
    assert main(["export", str(checkpoint), str(tmp_path / "adapter")]) == 0
    found, expected = (
        load_file(folder / "adapter/adapter_model.safetensors")
        for folder in (tmp_path, situations.folder)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["optim", "model"])
@pytest.mark.parametrize("damage", ["missing", "cut off"])
def test_export_names_a_bad_shard(situations, tmp_path, capsys, kind, damage):
    checkpoint = shutil.copytree(situations.folder / "checkpoint", tmp_path / "checkpoint")
    [shard] = checkpoint.glob(f"*/*rank_1_*{kind}_states.pt")
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:2000])
    assert main(["export", str(checkpoint), str(tmp_path / "model")]) == 2
    assert f"{shard} is {damage}" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


def test_export_overwrites_nothing(situations, tmp_path):
    (tmp_path / "mine").write_text("kept")
    assert main(["export", str(situations.folder / "checkpoint"), str(tmp_path)]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
