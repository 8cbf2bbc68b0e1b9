"""Tuning must not push a job that fitted out of memory. The models here have no storage."""

import pytest
import torch
import transformers

from launcher.compile.blocks import find_blocks
from launcher.tuning.sizes import PREFETCH, REDUCE, buckets

AUTO = {REDUCE: "auto", PREFETCH: "auto"}


def llama(hidden, intermediate, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": 32_000}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=heads, num_key_value_heads=8, num_hidden_layers=2
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def stage_3(**zero):
    return {"zero_optimization": {"stage": 3, **zero}}


@pytest.mark.parametrize(
    ("zero", "reduce", "prefetch"),
    [
        ({}, 500_000_000, 50_000_000),  # DeepSpeed's defaults
        (AUTO, 8192 * 8192, 50_000_000),
        ({"stage3_max_live_parameters": 1e7}, 10_000_000, 10_000_000),
        ({"max_live_parameters": 0}, 8192 * 8192, 0),
    ],
)
def test_at_70b_no_size_is_larger_than_without_us(zero, reduce, prefetch):
    config, model = stage_3(**zero), llama(8192, 28_672, 64)
    chosen = buckets(config, model, find_blocks(model, config).values(), on_cpu=False)
    assert chosen == {REDUCE: reduce, PREFETCH: prefetch}


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(1e9, [""]), (8e8, [".self_attn", ".mlp"]), (3e8, [".self_attn"])],
)
def test_a_block_is_gathered_whole_only_within_the_limit(limit, expected):
    blocks = find_blocks(llama(8192, 28_672, 64), stage_3(stage3_max_live_parameters=limit))
    assert list(blocks) == [f"model.layers.{n}{part}" for n in (0, 1) for part in expected]
