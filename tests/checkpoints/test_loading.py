"""`from_pretrained` under ZeRO-3: each rank reads its own part, and gets rank 0's weights."""

import importlib
import sys

import models
import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from harness import RANK, RANKS, ours, said, sgd, start_anew, train, whole
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from tests.jobs import RELEASING

SHARDED = {"deepspeed": {"zero_optimization": RELEASING}}
pytestmark = pytest.mark.ranks(SHARDED)


class WithAToken(LlamaForCausalLM):
    """Its constructor draws a weight that no checkpoint has."""

    def __init__(self, config):
        super().__init__(config)
        self.token = torch.nn.Parameter(torch.randn(7, 3))
        self.extra = torch.nn.Linear(5, 3)


def saved(model, folder, **options):
    if RANK == 0:
        model.save_pretrained(folder, **options)
    dist.barrier()
    return folder


@pytest.fixture(autouse=True)
def ranks_have_met():
    import deepspeed

    deepspeed.init_distributed()


def load(folder, kind=AutoModelForCausalLM, **options):
    torch.manual_seed(RANK)
    return kind.from_pretrained(folder, **options)


CASES = {
    "tied": (lambda: models.llama(2, tie_word_embeddings=True), {}),
    "converted": (models.mixtral, {}),
    "no prefix": (lambda: models.llama(2).model, {}),
    "missing": (lambda: models.llama(2), {"kind": WithAToken}),
    "mismatched": (lambda: models.llama(2), {"vocab_size": 71, "ignore_mismatched_sizes": True}),
    "another dtype": (lambda: models.llama(2).bfloat16(), {"dtype": torch.float32}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_that_rank_0_would_have_sent(case, monkeypatch):
    build, options = CASES[case]
    folder = saved(build(), f"load-{case}", max_shard_size="20KB")
    accelerator = Accelerator()  # noqa: F841
    found = whole(load(folder, **options))
    monkeypatch.setattr(ours("checkpoints.own_part"), "_all_can_read", lambda _: False)
    monkeypatch.setattr(ours("checkpoints.own_part").Draws, "may_differ", lambda *_: True)
    torch.testing.assert_close(found, whole(load(folder, **options)), rtol=0, atol=0)


def test_next_to_nothing_is_sent():
    model = models.llama(4, hidden_size=256, intermediate_size=1024)
    folder, accelerator = saved(model, "load-large"), Accelerator()  # noqa: F841
    before = psutil.Process().io_counters().write_chars
    loaded = load(folder)
    sent = psutil.Process().io_counters().write_chars - before
    assert sent < 0.4 * sum(weight.numel() for weight in model.parameters())
    torch.testing.assert_close(whole(loaded), whole(model), rtol=0, atol=0)


def test_where_a_node_has_other_files_rank_0s_count():
    model = models.llama(2)
    folders = [saved(model, f"load-node-{rank}") for rank in range(RANKS)]
    if RANK:
        state = load_file(file := f"{folders[RANK]}/model.safetensors")
        save_file({k: v + ("q_proj" in k) for k, v in state.items()}, file, {"format": "pt"})
    accelerator = Accelerator()  # noqa: F841
    torch.testing.assert_close(whole(load(folders[RANK])), whole(model), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_an_early_model_is_sharded_only_if_its_copies_would_not_fit(precision, monkeypatch, capsys):
    folder, results = saved(models.llama(2), "load-early"), []
    for free in 2**40, 1000:
        start_anew(SHARDED)
        monkeypatch.setattr(ours("runtime.host_memory"), "available", lambda free=free: free)
        model = load(folder)
        assert hasattr(model.lm_head.weight, "ds_id") == (free == 1000)
        model.extra = torch.nn.Linear(3, 3)
        engine, _ = Accelerator(mixed_precision=precision).prepare(model, sgd(model))
        results.append((train(engine, models.tokens(RANK)), {w.dtype for w in model.parameters()}))
    assert results[0] == results[1] and said(capsys, "sharded as it loads")


def test_an_early_model_of_one_rank_stays_whole(monkeypatch):
    folder = saved(transformers.LlamaForCausalLM(models.llama(1).config), "load-alone")
    monkeypatch.setattr(ours("runtime.host_memory"), "available", lambda: 1000)
    monkeypatch.setattr(ours("checkpoints.early"), "PATIENCE_SECONDS", 0.2)
    assert RANK or not hasattr(load(folder).lm_head.weight, "ds_id")
    dist.barrier()


def test_a_model_that_the_script_asks_to_be_whole():
    """diffusers' examples load their frozen text encoder so."""
    plugin, config = Accelerator().state.deepspeed_plugin, models.llama(1).config
    with plugin.zero3_init_context_manager(enable=False):
        assert not hasattr(AutoModelForCausalLM.from_config(config).lm_head.weight, "ds_id")
    assert hasattr(AutoModelForCausalLM.from_config(config).lm_head.weight, "ds_id")


def test_diffusers_average_finds_deepspeed(tmp_path, monkeypatch):
    """A stand-in with the real one's habit, since diffusers is no dependency."""
    (tmp_path / "diffusers").mkdir()
    (tmp_path / "diffusers/training_utils.py").write_text(
        "class EMAModel:\n    def step(self):\n        return deepspeed.zero.GatheredParameters"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert importlib.import_module("diffusers.training_utils").EMAModel().step()
    finally:
        del sys.modules["diffusers"], sys.modules["diffusers.training_utils"]


def test_files_on_an_hf_mount_are_not_mapped(monkeypatch):
    folder = saved(plain := models.llama(2), "mounted")
    monkeypatch.setattr(transformers.modeling_utils, "_is_on_hf_mount", bool, raising=False)
    monkeypatch.setattr("safetensors.torch.load_file", None)
    Accelerator()
    torch.testing.assert_close(whole(load(folder)), whole(plain), rtol=0, atol=0)


def test_a_parameter_can_be_made_of_a_sharded_weight():
    folder = saved(plain := models.llama(2), "rewrapped")
    Accelerator()
    weight = load(folder).lm_head.weight
    for source in weight, weight.data:
        made = torch.nn.Parameter(source)
        assert type(made) is torch.nn.Parameter
        torch.testing.assert_close(made.cpu(), plain.lm_head.weight, rtol=0, atol=0)
