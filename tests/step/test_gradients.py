"""Between the backward and the step, gradients are as in plain torch."""

import contextlib
import json
import time

import pytest
import torch
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from harness import DEVICE, RANK, ours, refused, whole
from loops import Net, Sharded, adamw, assert_same, sgd, sharded, steps
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

pytestmark = pytest.mark.ranks({})
LAYOUTS = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 2 offloaded": {"stage": 2, "offload": True},
    "stage 3": {},
    "stage 3 offloaded": {"offload": True},
}
in_each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
SCALED = {"fp16": {"enabled": True, "initial_scale_power": 8}}
SHORT = {
    "fp16 at stage 0": {"stage": 0, **SCALED},
    "fp16 at stage 1 with fp32 sums": {"stage": 1, **SCALED, **FP32_SUMS},
    "fp16 at stage 3": SCALED,
    "bf16 at stage 1 with fp32 sums": {"stage": 1, "bf16": {"enabled": True}, **FP32_SUMS},
    "bf16 at stage 2 with fp32 sums": {"stage": 2, "bf16": {"enabled": True}, **FP32_SUMS},
    "bf16 at stage 3": {"bf16": {"enabled": True}},
}


def between(work, count=3):
    def loop(job):
        results = []
        for batch in range(count):
            job.backward(batch)
            results.append(work(job))
            job.optimizer.step()
            job.optimizer.zero_grad()
        return None if results[0] is None else results

    return loop


def forbid_gathers(monkeypatch):
    monkeypatch.delattr(ours("tensors.gradient_store").Gradients, "whole")


CLIPS = {
    "torch's": lambda job: nn.utils.clip_grad_norm_(job.model.parameters(), 0.05),
    "accelerate's": lambda job: job.clip(job.model.parameters(), 0.05).item(),
    "above the default": lambda job: (
        [w.grad.mul_(9) for w in job.model.parameters()]
        and job.clip(job.model.parameters(), 3.0).item()
    ),
    "of a part": lambda job: nn.utils.clip_grad_norm_(job.model.head.parameters(), 0.05),
    "by the largest": lambda job: nn.utils.clip_grad_norm_(job.model.parameters(), 0.01, "inf"),
    "by value": lambda job: nn.utils.clip_grad_value_(job.model.parameters(), 0.01),
    "twice": lambda job: [float(job.clip(job.model.parameters(), n)) for n in (0.5, 0.05, 1)],
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("layout", [{"stage": 0}, {"stage": 2, "offload": True}, {}], ids=str)
def test_the_scripts_clipping_beats_the_default(clip, layout, monkeypatch):
    forbid_gathers(monkeypatch)
    assert_same(between(CLIPS[clip]), clipping="auto", **layout)


def rescale(weights):
    total = sum(weight.grad.norm() for weight in weights if weight.grad is not None)
    for weight in weights:
        weight.grad.div_(total)
    return total


IN_COMPILED_CODE = {
    "from the weights": lambda compiled, head: compiled(rescale)(list(head.parameters())),
    "as an argument": lambda compiled, head: compiled(lambda g: g.mul_(2).sum())(head.bias.grad),
    "torch's clip": lambda compiled, head: compiled(nn.utils.clip_grad_norm_)(head.weight, 0.01),
}


@pytest.mark.parametrize("use", IN_COMPILED_CODE)
@pytest.mark.parametrize("stage", [1, 3])
def test_gradients_in_a_function_that_the_script_compiles(stage, use):
    def work(job):
        return IN_COMPILED_CODE[use](torch.compile(backend="aot_eager"), job.model.head)

    torch.compiler.reset()
    assert_same(between(work), stage=stage)


def test_a_function_of_the_weights_alone_is_compiled_while_there_are_gradients(monkeypatch):
    forbid_gathers(monkeypatch)
    job, backend = sharded(stage=2), CompileCounterWithBackend("aot_eager")
    job.backward(0)
    size = torch.compile(lambda weight: weight.square().sum(), backend=backend)
    assert size(job.model.head.weight) == job.model.head.weight.square().sum()
    assert backend.frame_count == 1


def clip_at(limit):
    return between(lambda job: nn.utils.clip_grad_norm_(job.model.parameters(), limit) and None)


def test_two_limits_are_a_conflict_that_set_decides():
    with refused("clips at 0.05", "gradient_clipping is 0.2", "=auto", "=0.2"):
        clip_at(0.05)(sharded(clipping=0.2))
    for value, limit in ("0.2", 0.2), ("auto", 0.05):
        chosen = [f"deepspeed.gradient_clipping={value}"]
        assert_same(clip_at(0.05), plain_loop=clip_at(limit), clipping=0.2, overrides=chosen)


def test_with_no_limit_anywhere_nothing_is_clipped():
    def loop(job):
        job.backward(0, 30)
        job.optimizer.step()

    assert_same(loop, clipping=None)


@pytest.mark.parametrize("limit", [None, "auto"])
def test_a_second_model_keeps_its_own_clip(limit):
    first = assert_same(clip_at(0.05), clipping=limit)
    first.accelerator.free_memory()
    torch.manual_seed(0)
    model = Net()
    clip_at(0.05)(Sharded(model, sgd(model)))
    torch.testing.assert_close(whole(model), whole(first.model))


def test_the_default_limit_says_once_that_it_has_changed_a_step(capsys):
    def loop(job):
        for batch, factor in enumerate([0.01, 10, 10]):
            job.backward(batch, factor)
            if job.is_plain:
                job.clip(job.model.parameters(), 1.0)
            job.optimizer.step()
            job.optimizer.zero_grad()
            if not job.is_plain and RANK == 0:
                assert ("is clipped to 1.0" in capsys.readouterr().err) == (batch == 1)

    assert_same(loop, clipping="auto")


def test_accelerates_norm_serves_as_a_float_and_as_a_tensor():
    job = sharded()
    job.backward(0)
    norm = job.clip(job.model.parameters(), 1)
    assert json.loads(json.dumps(norm)) == norm.item() > 0 and torch.isfinite(norm)


def on_the_shards(job):
    first, last = job.model.blocks[0][0].weight, job.model.head.weight
    first.grad *= torch.arange(7, device=DEVICE) % 2
    first.grad.data.div_(first.grad.norm() + 1)
    last.grad.masked_fill_(torch.eye(5, 7, device=DEVICE).bool(), 0.1).clamp_(-0.05, 0.08)
    torch._foreach_mul_([w.grad for w in job.model.spare.parameters()], 3)
    job.model.head.bias.grad = None
    job.model.blocks[1][0].bias.grad = torch.ones(11, device=DEVICE)
    return [w.grad.norm() for w in job.model.parameters() if w.grad is not None]


def on_whole_gradients(job):
    first, last = job.model.blocks[0][0].weight, job.model.head.weight
    rows = first.grad[2:4]
    first.grad.mul_(2)
    rows.zero_()
    first.grad[-1] = 0.5
    last.grad = last.grad - last.grad.mean(0)
    job.model.spare.weight.grad.add_(job.model.spare.weight.detach(), alpha=0.1)
    job.model.blocks[1][2].weight.grad.data.view(-1)[::3] *= 4
    job.clip(job.model.parameters(), 0.5)
    return torch.cat([w.grad.flatten() for w in job.model.parameters()]) + rows.sum()


@in_each_layout
def test_norms_and_elementwise_edits_need_no_gather(layout, monkeypatch):
    forbid_gathers(monkeypatch)
    assert_same(between(on_the_shards), adamw, **layout)


@in_each_layout
def test_any_other_operation_sees_the_whole_gradient(layout):
    assert_same(between(on_whole_gradients), **layout)


@pytest.mark.ranks({}, count=3)
@pytest.mark.parametrize("stage", [2, 3])
def test_on_three_ranks(stage):
    assert_same(between(on_whole_gradients), stage=stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_logs_alone(stage):
    def log(job):
        seen = []
        if RANK == 0:
            time.sleep(0.1)  # the other rank goes ahead
            seen = [(w.grad.norm(), w.grad.abs().max()) for w in job.model.head.parameters()]
        job.clip(job.model.parameters(), 0.1)
        job.model.head.weight.grad.mul_(2)
        return seen

    assert_same(between(log, 2), stage=stage)


def test_an_edit_on_one_rank_is_refused(monkeypatch):
    job = sharded()
    job.backward(0)
    monkeypatch.setattr(ours("tensors.shard_server").current(), "launch_timeout", 1)
    if RANK == 0:
        with refused("gradient of head.weight on only some ranks"):
            job.model.head.weight.grad.mul_(2)
    torch.distributed.barrier()


def by_hand(job):
    """Four backwards a step, of which one is edited. One step is left out, and one is put off."""
    for batch in range(16):
        job.backward(batch, 0.25)
        if batch == 1:
            job.model.head.weight.grad.mul_(0.5)
            job.model.spare.bias.grad = None
        if batch == 6:
            job.model.zero_grad()
        if batch == 3 or batch == 15:
            job.clip(job.model.parameters(), 0.5)
            job.optimizer.step()
        if batch in (3, 7, 15):
            job.optimizer.zero_grad()


@pytest.mark.parametrize("layout", [{"stage": 0}, *LAYOUTS.values()], ids=["stage 0", *LAYOUTS])
def test_accumulation_by_hand_and_a_step_that_is_left_out(layout):
    assert assert_same(by_hand, **layout).engine.global_steps == 2


@pytest.mark.parametrize("layout", SHORT.values(), ids=SHORT)
def test_in_16_bits(layout):
    assert_same(by_hand, tolerance=0.1 if "bf16" in layout else 0.03, **layout)


@in_each_layout
def test_a_frozen_or_unused_weight_stands_still_and_keeps_its_own_count(layout):
    def loop(job):
        for batch in range(7):
            job.model.blocks[0].requires_grad_(batch not in (2, 3))
            job.backward(batch, spare=batch in (1, 5, 6))
            assert (job.model.spare.weight.grad is None) == (batch not in (1, 5, 6))
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(loop, adamw, **layout)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_accessors_agree(stage):
    def read(job):
        weight = job.model.head.weight
        get = (lambda w: w.grad.clone()) if job.is_plain else safe_get_full_grad
        before = get(weight)
        job.clip(job.model.parameters(), 0.05)
        return before, get(weight)

    assert_same(between(read), stage=stage)


def test_a_value_set_through_deepspeed_counts_in_the_norm():
    def write(job):
        weight, ones = job.model.head.weight, torch.ones(5, 7, device=DEVICE)
        weight.grad.copy_(ones) if job.is_plain else safe_set_full_grad(weight, ones)
        return float(job.clip(job.model.parameters(), 0.05))

    assert_same(between(write), stage=2)


def test_after_the_step_only_norms_are_left():
    job = sharded()
    job.backward(0)
    before = job.model.head.weight.grad.norm()
    job.optimizer.step()
    assert job.model.head.weight.grad.norm() == before > 0
    with refused("has used up", "weight.grad.clone()"):
        job.model.head.weight.grad.any()
    job.model.to(DEVICE)
    job.model.zero_grad()
    assert job.model.head.weight.grad is None
    steps(job)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_accumulation_by_hand_under_no_sync(stage):
    def loop(job):
        for batch in range(6):
            is_last = batch % 3 == 2
            with contextlib.nullcontext() if is_last or job.is_plain else job.engine.no_sync():
                job.backward(batch)
            if is_last:
                job.optimizer.step()
                job.optimizer.zero_grad()

    assert_same(loop, stage=stage)


@pytest.mark.parametrize("layout", [{}, SCALED], ids=["fp32", "fp16"])
def test_no_stream_overtakes_an_edit_or_a_step(layout):
    """On the stand-in. Nothing here reads a value, which would make the host wait."""

    def loop(job):
        for step in range(3):
            for micro in range(2):
                job.backward(2 * step + micro, 0.5)
            if layout:
                torch.nn.utils.clip_grad_value_(job.model.parameters(), 0.01)
            else:
                torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.05)
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(loop, tolerance=0.1 if layout else 1e-4, **layout)


def test_a_gradient_that_is_kept_past_a_later_backward():
    job = sharded()
    job.backward(0)
    kept = job.model.head.weight.grad.detach()
    job.optimizer.zero_grad()
    job.backward(1)
    with refused("a later backward", "has used up"):
        job.model.head.weight.grad.add_(kept)


@pytest.mark.parametrize("layout", [{"stage": 0}, *LAYOUTS.values()], ids=["stage 0", *LAYOUTS])
def test_gradients_that_are_not_dropped_add_up(layout):
    def loop(job):
        for batch in range(5):
            job.backward(batch, spare=batch != 1)
            job.clip(job.model.parameters(), 0.5)
            job.optimizer.step()
            if batch == 2:
                job.optimizer.zero_grad()

    assert_same(loop, **layout)


def test_without_a_copy_of_them_it_stops():
    steps(job := sharded(), 1)
    job.backward(1)
    job.optimizer.step()
    with refused("no backward since the last step"):
        job.optimizer.step()
    job.backward(2)
    with refused("has not dropped the last step's gradients"):
        job.optimizer.step()


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_gradients_that_are_zeroed_still_count(stage):
    def loop(job):
        for batch in range(4):
            job.backward(batch, spare=batch == 0)
            if batch == 2:
                job.optimizer.zero_grad(set_to_none=False)
            job.optimizer.step()
            job.optimizer.zero_grad(set_to_none=False)

    assert_same(loop, stage=stage)


@pytest.mark.parametrize(
    "use",
    [
        lambda job: job.clip(job.model.parameters(), 0.1),
        lambda job: nn.utils.clip_grad_norm_(job.model.parameters(), 0.1),
        lambda job: job.engine.zero_grad(),
        lambda job: job.model.head.weight.grad.mul_(0.1),
    ],
)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_use_between_two_micro_batches(use, stage):
    job = sharded(stage=stage, gradient_accumulation_steps=2)
    with job.accelerator.accumulate(job.engine):
        job.backward(0)
        job.optimizer.step()
        job.optimizer.zero_grad()
        with refused("between two micro-batches", "sync_gradients"):
            use(job)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_edit_does_not_hide_an_overflow(stage):
    job = sharded(stage=stage, fp16={"enabled": True, "initial_scale_power": 30})
    before = whole(job.model)
    between(lambda job: [w.grad.nan_to_num_(0, 0, 0) for w in job.model.parameters()], 1)(job)
    assert job.optimizer.step_was_skipped
    torch.testing.assert_close(whole(job.model), before)


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_outside_the_optimizer_have_averaged_gradients(stage):
    def loop(job):
        second = torch.optim.SGD([*job.model.head.parameters()], lr=0.1)
        for batch in range(3):
            job.backward(batch, spare=False)
            nn.utils.clip_grad_norm_(job.model.parameters(), 0.05)
            for each in job.optimizer, second:
                each.step()
                each.zero_grad()

    assert_same(loop, lambda model: sgd(model.blocks), stage=stage)


def test_at_stage_0_an_unused_weight_does_not_decay():
    def loop(job):
        for batch in range(3):
            job.backward(batch, spare=False)
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(loop, adamw, stage=0)


def test_the_hook_of_an_unused_weight_is_not_called():
    def build():
        model = Net()
        for block in model.blocks:
            block.unused = nn.Parameter(torch.ones(3))
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gradient / 2)
        return model

    assert_same(steps, build=build)
