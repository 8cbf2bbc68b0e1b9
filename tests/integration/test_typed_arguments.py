"""A parser's defaults are unset, whichever parser it is. What is on the command line is typed."""

import argparse
import dataclasses
import sys

import pytest
from harness import refused
from transformers import HfArgumentParser, TrainingArguments

from tests.jobs import AOT_EAGER

CONFIG = {"dynamo": {"backend": "aot_eager"}, "deepspeed": {"gradient_clipping": 0.5}}
pytestmark = pytest.mark.ranks(CONFIG, count=1)


def with_transformers():
    return HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()[0]


def with_trl():
    from trl import SFTConfig, TrlParser

    return TrlParser(SFTConfig).parse_args_and_config([*sys.argv[1:], "--bf16", "false"])[0]


def with_argparse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--torch_compile", action="store_true")
    parser.add_argument("--max_grad_norm", "--max-grad-norm", type=float, default=1.0)
    return TrainingArguments(**vars(parser.parse_args()))


def with_its_own():
    fields = [field for field in dataclasses.fields(TrainingArguments) if field.init]
    return TrainingArguments(
        **{f.name: f.default for f in fields if f.default != dataclasses.MISSING}
    )


PARSERS = [with_its_own, with_argparse, with_transformers, with_trl]


@pytest.mark.parametrize("parse", PARSERS)
def test_defaults_yield(parse, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    arguments = parse()
    assert arguments.hf_deepspeed_config.config["compile"] == AOT_EAGER
    assert arguments.max_grad_norm == 0.5


@pytest.mark.parametrize("typed", [["--max_grad_norm", "1.0"], ["--max-grad-norm=1"]])
@pytest.mark.parametrize("parse", PARSERS[1:])
def test_a_typed_value_counts_though_it_equals_the_default(parse, typed, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *typed])
    with refused("gradient_clipping has two values"):
        parse()
