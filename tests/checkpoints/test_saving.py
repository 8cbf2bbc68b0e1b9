"""Trained weights are never lost."""

import contextlib
import copy
import errno
import gc
import os
import shutil
import socket
import time
import weakref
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

from launcher.checkpoints.files import write_safetensors
from launcher.cli import main
from tests.jobs import COMPILED, RELEASING
from tests.support import ROOT, mylaunch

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


@on_two_ranks
def test_save_pretrained_holds_one_file_on_one_rank(monkeypatch):
    together, held, peaks = ours("tensors.collective_gather"), [], [0]
    fetch = together.fetch

    def counted(*args, **options):
        wholes = fetch(*args, **options)
        held.extend(map(weakref.ref, wholes))
        peaks.append(sum(whole.nbytes for ref in held if (whole := ref()) is not None))
        return wholes

    model = models.llama(20, tie_word_embeddings=True)
    engine_for(model, sgd(model))
    expected = whole(model)
    monkeypatch.setattr(together, "fetch", counted)
    model.save_pretrained("streamed", max_shard_size=16_000)
    deepspeed.comm.barrier()
    assert 0 < max(peaks) < 20_000 if RANK == 0 else peaks == [0]
    assert sum(weight.nbytes for weight in expected.values()) > 170_000
    assert_equal_weights(loaded("streamed"), expected)
    assert not hasattr(model, "hf_device_map")


@on_two_ranks
def test_experts_are_saved_in_their_original_format():
    model = models.mixtral(2)
    expected = whole(model)
    engine_for(model, sgd(model))
    model.save_pretrained("experts", max_shard_size=40_000)
    deepspeed.comm.barrier()
    assert_equal_weights(loaded("experts"), expected)


@on_two_ranks
def test_a_save_that_fails_leaves_the_previous_one(monkeypatch):
    engine, expected = trained_llama()
    engine.module.save_pretrained("kept", max_shard_size=8000)
    engine.save_checkpoint("kept", "tag")
    engine.save_16bit_model("kept")
    deepspeed.comm.barrier()
    train(engine, tokens(RANK))
    before = {path: path.read_bytes() for path in Path("kept").rglob("*") if path.is_file()}
    deepspeed.comm.barrier()

    def fills_the_disk(_, path, **__):
        Path(path).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("transformers.modeling_utils.safe_save_file", fills_the_disk)
        patched.setattr(torch, "save", fills_the_disk)
        with pytest.raises(OSError, match="No space"):
            engine.save_checkpoint("kept", "tag")
        for save in engine.module.save_pretrained, engine.save_16bit_model:
            with pytest.raises(OSError) if RANK == 0 else contextlib.nullcontext():
                save("kept")
    deepspeed.comm.barrier()
    visible = (path for path in Path("kept").rglob("*") if "/." not in str(path))
    assert {path: path.read_bytes() for path in visible if path.is_file()} == before
    deepspeed.comm.barrier()

    expected = whole(engine.module)
    engine.module.save_pretrained("kept")
    engine.save_checkpoint("kept", "tag")
    assert_equal_weights(loaded("kept"), expected)
    assert [path.name for path in Path("kept").glob("model*")] == ["model.safetensors"]
    assert not list(Path("kept").glob(".*"))


@on_two_ranks
def test_a_late_rank_is_waited_for_where_none_can_fetch(monkeypatch):
    engine, expected = trained_llama()
    monkeypatch.setattr(ours("checkpoints.saving"), "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(ours("tensors.shard_server"), "can_fetch", lambda _: False)
    monkeypatch.setattr(ours("tensors.shard_server").current(), "launch_timeout", 0.4)
    time.sleep(RANK)
    engine.save_16bit_model("late")
    time.sleep(RANK)
    engine.save_checkpoint("late")
    assert_equal_weights(torch.load("late/pytorch_model.bin"), expected)


@on_two_ranks
def test_a_shard_is_kept_until_all_ranks_have_let_go():
    engine, expected = trained_llama()
    model, shards = engine.module, ours("tensors.shard_server")._shards
    ids = {weight.ds_id for weight in model.parameters()}
    alive = weakref.ref(model.lm_head.weight)
    engine.destroy()
    del engine
    for leaving in 1, 0:
        if RANK == 0 and not leaving:
            assert_equal_weights(model.state_dict(), expected)
        if leaving == RANK:
            del model
            gc.collect()
            assert alive() is None
        deepspeed.comm.barrier()
    deadline = time.monotonic() + 20
    while ids & shards.keys():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_two_ranks
def test_the_memory_guard_counts_the_other_ranks_of_the_node(monkeypatch):
    engine, expected = trained_llama()
    size, hub = sum(w.nbytes for w in expected.values()), ours("tensors.shard_server").current()
    monkeypatch.setattr(ours("runtime.host_memory"), "available", lambda: size * 3 // 2)
    if RANK == 0:
        engine.module.state_dict()
        hub.store.add(f"fetching/{socket.gethostname()}", size)
        with pytest.raises(ours("errors").MylaunchError, match="for other ranks"):
            engine.module.state_dict()
        hub.store.add(f"fetching/{socket.gethostname()}", -size)
    deepspeed.comm.barrier()


@on_two_ranks
@pytest.mark.long
@pytest.mark.parametrize("has_base", [True, False])
def test_export_merges_an_adapter_in_bf16(has_base, tmp_path):
    base = models.llama(2, tie_word_embeddings=True)
    torch.save(base.state_dict(), tmp_path / "pytorch_model.bin")
    base.config.save_pretrained(tmp_path)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    engine = engine_for(model, sgd(model))
    train(engine, tokens(RANK))
    engine.save_checkpoint(f"lora-{has_base}", exclude_frozen_parameters=not has_base)
    command = ["export", f"lora-{has_base}", str(tmp_path / "out"), "--merge", "--dtype=bf16"]
    expected = whole(model.merge_and_unload())
    # The command runs in a process of its own, where nothing is sharded.
    done = (
        mylaunch(*command, *([] if has_base else ["--base", tmp_path]), cwd=".") if RANK else None
    )
    if done:
        assert done.returncode == 0, done.stderr
        found = load_file(tmp_path / "out/model.safetensors")
        assert {weight.dtype for weight in found.values()} == {torch.bfloat16}
        torch.testing.assert_close(
            {k: v.float() for k, v in found.items()}, expected, atol=5e-3, rtol=1e-2
        )
    deepspeed.comm.barrier()


def test_export_in_bf16(tmp_path, capsys):
    assert main(["export", str(CHECKPOINT), str(tmp_path / "model"), "--dtype", "bf16"]) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == torch.bfloat16
    assert load_file(tmp_path / "model/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    assert main(["export", str(CHECKPOINT), str(tmp_path / "merged"), "--merge"]) == 2
    assert "no PEFT adapter" in capsys.readouterr().err


def test_early_imports_and_a_write_after_the_other_ranks_end_of_training(launch, tmp_path):
    job = launch(tmp_path, EAGER, "after_the_end.py")
    assert job.status == 0, job.stderr
    adapter, head = torch.load(tmp_path / "end.pt")
    assert [weight.numel() for weight in adapter.values()] == [2 * models.WIDTH] * 4
    assert head.shape == (models.VOCABULARY, models.WIDTH) and (head == 0.25).all()
    assert "gradient clipping the script's" in job.stderr
