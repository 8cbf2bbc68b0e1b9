"""Everyday training on two ranks gives the updates of plain eager torch, with few graphs."""

import pytest

from tests.worker.jobs import AOT_EAGER, RELEASING, launch

TRAININGS = [
    "llama_tied",
    "gpt2",
    "t5",
    "mixtral",
    "vit",
    "own_loss",
    "plain_module",
    "no_repeated_block",
    "block_called_three_times",
    "two_forwards",
    "keywords_only",
    "part_of_a_block_called_directly",
    "different_experts_on_each_rank",
    "lora",
    "frozen_embeddings",
    "checkpointing",
    "reentrant_checkpointing",
    "checkpointing_round_blocks",
    "accumulation_and_clipping",
    "clipping_large_weights",
    "small_buckets",
    "adamw",
    "offload",
    "varying_lengths",
    "generate",
    "bert_train_evaluate_train",
    "reference_model",
    "script_compiles_the_model",
    "script_compiles_the_engine",
    "script_compiles_its_blocks",
]


@pytest.mark.parametrize("name", TRAININGS)
def test_updates_equal_eager(everyday, name):
    for rank in (0, 1):
        result = everyday.case(name, rank)
        assert result["error"] < 1e-3
        assert result["block"] == AOT_EAGER
        assert 1 <= result["graphs"] <= 7
        assert result["breaks"] == 0


def test_bf16_follows_fp32(everyday):
    result = everyday.case("bf16")
    assert result["dtype"] == "torch.bfloat16"
    assert result["error"] < 0.1


@pytest.mark.parametrize(
    "name", ["generate", "bert_train_evaluate_train", "script_compiles_the_engine"]
)
def test_between_steps(everyday, name):
    assert [everyday.case(name)[f"after step {step}"] for step in range(3)] == [True] * 3


def test_generating_eager_is_not_silent(everyday):
    assert "LlamaDecoderLayer runs eager in calls that use a key-value cache" in everyday.stderr


def test_a_line_says_what_was_compiled(everyday):
    assert "10 x LlamaDecoderLayer" in everyday.stderr
    assert "the whole Flat as one block, since no block repeats" in everyday.stderr


@pytest.mark.parametrize("what", ["the_model", "the_engine", "its_blocks"])
def test_nothing_is_compiled_twice(everyday, what):
    graphs = everyday.case(f"script_compiles_{what}")["graphs"]
    assert graphs == everyday.case("plain_module")["graphs"]


def test_blocks_called_by_keyword_are_released_in_backward(everyday):
    assert everyday.case("keywords_only")["most_gathered"] <= 2


def test_inference_without_an_optimizer(everyday):
    result = everyday.case("inference")
    assert result["difference"] < 1e-5
    assert result["graphs"] == 1
    assert everyday.status == 0


def test_a_hook_added_after_the_compile_is_called(everyday):
    assert everyday.case("late_hook")["called"]


def test_a_mistake_in_the_model_is_not_blamed_on_the_compiler(everyday):
    assert everyday.case("mistake_in_a_block")["message"].startswith("RuntimeError: Given norm")


def test_stages_0_to_2(tmp_path):
    job = launch(tmp_path, {"dynamo": {"backend": "aot_eager"}}, "situations.py", "stages")
    assert max(job.case("stages")["errors"]) < 1e-3
    assert job.case("stages")["graphs"] >= 1


def test_three_ranks(tmp_path):
    config = {"launch": {"nproc_per_node": 3}, "deepspeed": {"zero_optimization": RELEASING}}
    job = launch(tmp_path, config, "situations.py", "layer_norm")
    assert job.case("layer_norm", rank=2)["error"] < 1e-3
