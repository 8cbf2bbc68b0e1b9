"""Plain DeepSpeed scripts: what an engine and its optimizer offer works at every stage."""

import copy
import inspect

import deepspeed
import pytest
import torch
from deepspeed.pipe import PipelineModule
from harness import DEVICE, RANK, engine_for, on_device, parity, refused, sgd, start_anew, train
from models import Net, vectors
from torch import nn

from tests.jobs import RELEASING

pytestmark = pytest.mark.ranks({})
STAGES = [{"stage": 0}, {"stage": 1}, {"stage": 2}, RELEASING]
in_each_stage = pytest.mark.parametrize("zero", STAGES, ids=lambda zero: f"stage {zero['stage']}")
PRECISIONS = {
    "fp32": ({}, torch.float32),
    "bf16": ({"bf16": {"enabled": True}}, torch.bfloat16),
    "fp16": ({"fp16": {"enabled": True}}, torch.float16),
}


@in_each_stage
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_of_zeros_optimizer_between_steps(zero, set_to_none):
    def between(engine, plain):
        engine.optimizer.zero_grad(set_to_none=set_to_none)
        engine.zero_grad()

    assert parity(Net(layers=2), vectors, between=between, zero_optimization=zero).error < 1e-4


def queries(owner):
    """The public methods that need no argument, and only ask."""
    for name, method in inspect.getmembers(type(owner), inspect.isfunction):
        others = list(inspect.signature(method).parameters.values())[1:]
        if isinstance(inspect.getattr_static(owner, name), staticmethod):
            continue
        takes_none = all(each.default is not each.empty for each in others)
        if (
            takes_none
            and name not in vars(nn.Module)
            and name.startswith(("get_", "is_", "has_", "was_", "zero_"))
        ):
            yield name


@in_each_stage
def test_a_query_raises_nothing_of_ours_and_changes_no_update(zero):
    asked = set()

    def ask(engine, *_):
        for owner in engine, engine.optimizer:
            for name in queries(owner):
                try:
                    getattr(owner, name)()
                    asked.add(name)
                except (AttributeError, AssertionError, LookupError, TypeError) as error:
                    # DeepSpeed has many that do not apply to this config, and says so like this.
                    *_, frame = inspect.getinnerframes(error.__traceback__, 0)
                    assert "/deepspeed/" in frame.filename, name

    assert parity(Net(layers=2), vectors, between=ask, zero_optimization=zero).error < 1e-4
    assert {"get_lr", "get_global_grad_norm", "was_step_applied"} <= asked


@in_each_stage
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_engine_without_an_optimizer(zero, precision, is_frozen):
    config, dtype = PRECISIONS[precision]
    model = Net(layers=2).requires_grad_(not is_frozen)
    plain, x = copy.deepcopy(model).to(DEVICE, dtype), vectors(0)["x"].to(DEVICE, dtype)
    engine = engine_for(model, zero_optimization=zero, **config)
    with torch.no_grad():
        torch.testing.assert_close(engine(x), plain(x))


def test_a_section_that_is_empty_stays():
    config = {"optimizer": {"type": "SGD", "params": {}}}
    config |= {"scheduler": {"type": "WarmupLR", "params": {}}}
    model = Net(layers=2)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]
    assert type(engine.lr_scheduler).__name__ == "WarmupLR"


TOTAL, MICRO = {"train_batch_size": 8}, {"train_micro_batch_size_per_gpu": 2}
ALL_THREE = TOTAL | MICRO | {"gradient_accumulation_steps": 4}


@pytest.mark.parametrize("sizes", [ALL_THREE, TOTAL | MICRO], ids=len)
@pytest.mark.parametrize("is_in_the_file", [False, True])
def test_the_stages_of_a_pipeline_share_their_batch(sizes, is_in_the_file):
    start_anew({"deepspeed": sizes} if is_in_the_file else {})
    deepspeed.init_distributed()
    layers, x, y = [nn.Linear(4, 4) for _ in range(2)], torch.randn(8, 4), torch.randn(8, 4)
    plain = copy.deepcopy(nn.Sequential(*layers))
    nn.functional.mse_loss(plain(x), y).backward()
    sgd(plain).step()
    model = PipelineModule(layers, 2, loss_fn=nn.functional.mse_loss, partition_method="uniform")
    with pytest.MonkeyPatch.context() as patch:  # DeepSpeed would keep its groups for later tests
        patch.setattr(deepspeed.utils.groups, "mpu", None)
        engine = engine_for(
            model, sgd(model), gradient_clipping=0, **{} if is_in_the_file else sizes
        )
        engine.train_batch(zip(x.split(2), y.split(2), strict=True))
    torch.testing.assert_close(layers[RANK].weight.cpu(), plain[RANK].weight)


def test_the_same_sizes_are_refused_without_a_pipeline_and_as_a_value_error():
    start_anew({"deepspeed": ALL_THREE})
    with refused("train_batch_size = 8", "Set it to 16"):
        engine_for(Net(layers=2))
    with pytest.raises(ValueError, match="train_batch_size"):
        engine_for(Net(layers=2))


def test_a_config_that_deepspeed_rejects_is_caught_as_its_error():
    with pytest.raises(deepspeed.DeepSpeedConfigError, match="tag_validation"):
        engine_for(Net(layers=2), checkpoint={"tag_validation": "sometimes"})


def test_a_module_that_is_added_to_a_frozen_block_runs():
    model, x = Net(layers=2).requires_grad_(False), on_device(vectors(0))
    plain, engine = copy.deepcopy(model).to(DEVICE), engine_for(model, zero_optimization=RELEASING)
    late = nn.Linear(21, 15).to(DEVICE)
    model.blocks[0].down = plain.blocks[0].down = late
    with torch.no_grad():
        torch.testing.assert_close(engine(**x), plain(**x))


def test_fp16_at_stage_0_scales_the_loss():
    """Without a scale these gradients underflow, and nothing would move."""
    model = nn.Linear(4, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0**20)
    engine = engine_for(model, optimizer, fp16={"enabled": True}, gradient_clipping=0)
    engine.backward(engine(torch.ones(1, 4, device=DEVICE).half()).float().sum() * 2.0**-28)
    assert model.weight.grad.tolist() == [[2.0**-28] * 4]
    engine.step()
    assert model.weight.tolist() == [[-(2.0**-8)] * 4]


@in_each_stage
def test_a_step_a_save_and_a_load_in_inference_mode(zero):
    def between(engine, plain):
        with torch.inference_mode():
            engine.save_checkpoint(folder := f"inference-{zero['stage']}")
            engine.load_checkpoint(folder)
            with deepspeed.zero.GatheredParameters(list(engine.parameters())):
                engine(**on_device(vectors(0)))

    assert parity(Net(layers=2), vectors, between=between, zero_optimization=zero).error < 1e-4
    engine = engine_for(model := Net(layers=2), torch.optim.Adam(model.parameters()))
    engine.backward(engine(**on_device(vectors(0))))
    with torch.inference_mode():
        engine.step()
    first, second = train(engine, vectors(0))
    assert second < first
