"""Blocks are found from the structure of any module."""

import models
import pytest
import transformers
from models import Block
from torch import nn

from launcher.compile.blocks import find_blocks


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self):
        pass


def names(model, **zero):
    return list(find_blocks(model, {"zero_optimization": {"stage": 3, **zero}}))


def stack(count):
    return Holder(layers=nn.ModuleList(Block() for _ in range(count)))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (stack(2), ["layers.0", "layers.1"]),
        (Holder(body=stack(1), head=nn.Linear(2, 2)), ["body.layers.0"]),
        (Holder(first=Block(), second=Block(), head=nn.Linear(2, 2)), ["first", "second"]),
        (nn.Sequential(nn.Linear(2, 2), Block(), Block()), ["1", "2"]),
        (Holder(by_name=nn.ModuleDict({"a": Block(), "b": Block()})), ["by_name.a", "by_name.b"]),
        (
            Holder(pairs=nn.ModuleList(nn.ModuleList([Block(), nn.LayerNorm(2)]) for _ in "ab")),
            ["pairs.0.0", "pairs.1.0"],
        ),
        (
            Holder(left=stack(2), right=stack(2)),
            ["left.layers.0", "left.layers.1", "right.layers.0", "right.layers.1"],
        ),
        (models.Net(block=models.Experts, layers=2), ["blocks.0", "blocks.1"]),
        (Holder(shared=Block(), head=nn.Linear(2, 2)), ["shared"]),
        (models.Flat(), [""]),
    ],
)
def test_structures(model, expected):
    assert names(model) == expected


def test_a_model_too_large_to_gather_whole_is_not_one_block():
    assert names(models.Flat(), stage3_max_live_parameters=100) == ["first", "norm", "last"]


def test_stages_of_different_width_are_looked_into():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[2, 3])
    found = names(transformers.ResNetModel(config))
    assert {"encoder.stages.1.layers.1", "encoder.stages.1.layers.2"} <= set(found)
    assert "encoder.stages.0.layers.0.layer.0" in found
