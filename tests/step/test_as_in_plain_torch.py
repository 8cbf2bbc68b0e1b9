"""To the script, its optimizer is as in plain torch: its groups, state and hooks."""

import copy
import io
import time

import pytest
import torch
from harness import RANK, engine_for, ours, refused, start_anew, whole
from loops import Net, adamw, assert_same, config_for, sharded, steps
from toy_optimizers import ALONE

pytestmark = pytest.mark.ranks({})
KINDS = {"flat": adamw, "owned": ALONE["adafactor"], "general": ALONE["trust ratio"]}
of_each_kind = pytest.mark.parametrize("objects", KINDS.values(), ids=KINDS)
both_stages = pytest.mark.parametrize("stage", [2, 3])


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@both_stages
def test_the_groups_hold_the_weights(stage):
    def loop(job):
        weights = weights_of(job.optimizer)
        for batch in range(2):
            job.backward(batch)
            moves = [0.1 * weight.grad for weight in weights]
            [weight.data.add_(move) for weight, move in zip(weights, moves, strict=True)]
            job.optimizer.zero_grad()
            job.backward(batch)
            [weight.data.sub_(move) for weight, move in zip(weights, moves, strict=True)]
            torch.nn.utils.clip_grad_norm_(weights, 0.05)
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(loop, stage=stage)


def reset_some(job):
    job.optimizer.state.pop(job.model.head.weight)
    for name, value in job.optimizer.state[job.model.blocks[0][0].weight].items():
        value.mul_(0.5 if name != "step" else 2)


def put_back_later(job):
    kept = job.optimizer.state.pop(job.model.head.weight)
    steps(job, 1, first=7)
    job.optimizer.state[job.model.head.weight] = kept


def through_a_file(job):
    torch.save(job.optimizer.state_dict(), file := io.BytesIO())
    steps(job, 1, first=7)
    job.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


USES = {
    "reset some": reset_some,
    "clear": lambda job: job.optimizer.state.clear(),
    "put back later": put_back_later,
    "round trip": lambda job: job.optimizer.load_state_dict(job.optimizer.state_dict()),
    "through a file": through_a_file,
}


@pytest.mark.parametrize("use", USES)
@both_stages
@of_each_kind
def test_the_state_is_keyed_by_weight(objects, stage, use):
    def loop(job):
        steps(job, 2)
        USES[use](job)
        steps(job, 2, first=2)
        return {k: v.cpu() + 0 for k, v in job.optimizer.state[job.model.head.weight].items()}

    assert_same(loop, objects, stage=stage, tolerance=1e-3)


@of_each_kind
def test_one_rank_reads_the_state_alone(objects):
    def loop(job):
        steps(job, 1)
        seen = {}
        if RANK == 0:
            time.sleep(0.1)  # the other rank goes ahead
            seen = copy.deepcopy(job.optimizer.state[job.model.head.weight])
        steps(job, 1, first=1)
        return {name: value.cpu() for name, value in seen.items()}

    assert_same(loop, objects, tolerance=1e-3)


def test_a_round_trip_in_16_bits_keeps_the_states_precision():
    job = sharded(adamw, bf16={"enabled": True})
    steps(job, 2)
    saved = copy.deepcopy(job.optimizer.state_dict())
    job.optimizer.load_state_dict(copy.deepcopy(saved))
    torch.testing.assert_close(copy.deepcopy(job.optimizer.state_dict())["state"], saved["state"])


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.RMSprop])
def test_state_from_before_prepare(kind):
    def objects(model):
        optimizer = kind(model.parameters(), lr=0.01)
        name = "sum" if kind is torch.optim.Adagrad else "square_avg"
        for weight in model.parameters():
            optimizer.state[weight] = {"step": torch.tensor(3.0), name: torch.ones_like(weight)}
        return [optimizer]

    assert_same(steps, objects)


@of_each_kind
def test_hooks_run_once_a_step_and_see_the_weights(objects):
    def loop(job):
        seen, weight = [], job.model.head.weight
        job.built.register_step_pre_hook(lambda *_: seen.append(weight.grad.mul_(2).norm()))
        job.built.register_step_post_hook(lambda *_: seen.append(weight.detach().norm()))
        steps(job, 2)
        return seen

    assert_same(loop, objects, tolerance=1e-3)


def test_a_scheduler_that_is_made_after_prepare():
    def loop(job):
        job.objects.append(torch.optim.lr_scheduler.OneCycleLR(job.optimizer, 0.1, total_steps=6))
        steps(job)

    assert_same(loop, adamw, tolerance=1e-3)


def test_an_optimizer_that_moves_the_weights_before_its_closure_stops():
    class Ascending(torch.optim.SGD):
        def step(self, closure=None):
            weights_of(self)[0].data.add_(0.1)
            closure()

    job = sharded(lambda model: [Ascending(model.parameters())])
    with refused("Ascending runs the model again"):
        job.optimizer.step(lambda: job.backward(0))


def test_state_that_cannot_be_cut_leaves_a_weight_out_only_for_good(monkeypatch):
    kinds = ours("step.optimizers.kinds")
    monkeypatch.setattr(kinds, "_kind_of", lambda _: kinds.Kind.OPAQUE)

    def loop(job):
        for batch in range(2):
            job.backward(batch, spare=False)
            job.optimizer.step()
            job.optimizer.zero_grad()

    job = assert_same(loop, adamw)
    with refused("keeps for flat shards"):
        job.optimizer.state.clear()
    with refused("has a gradient in only some steps"):
        steps(job, 1)


def test_a_frozen_models_client_state_is_kept():
    start_anew(config_for())
    engine = engine_for(Net())
    before = whole(engine.module)
    engine.save_checkpoint("frozen-client", "a", client_state={"seen": 3})
    assert engine.load_checkpoint("frozen-client", "a")[1] == {"seen": 3}
    torch.testing.assert_close(whole(engine.module), before)


def test_at_stage_0_in_16_bits_the_groups_and_the_state_have_the_weights():
    job = sharded(adamw, stage=0, bf16={"enabled": True})
    steps(job, 2)
    weights = list(job.model.parameters())
    assert list(map(id, job.built.param_groups[0]["params"])) == list(map(id, weights))
    moment = job.built.state[weights[0]]["exp_avg"].clone()
    job.built.load_state_dict(copy.deepcopy(job.built.state_dict()))
    job.accelerator.save_state("stage-0")
    steps(job, 1, first=2)
    expected = whole(job.model)
    job.accelerator.load_state("stage-0")
    assert moment.dtype == torch.float32 and job.built.state[weights[0]]["exp_avg"].equal(moment)
    steps(job, 1, first=2)
    torch.testing.assert_close(whole(job.model), expected, rtol=0, atol=0)


def test_whole_state_that_only_one_rank_still_refers_to():
    held = []

    def with_a_mask(model):
        [optimizer] = ALONE["trust ratio"](model)
        weight = model.head.weight
        optimizer.state[weight]["mask"] = torch.ones(weight.shape, device=weight.device)
        held.extend([optimizer.state[weight]["mask"]] * RANK)
        return [optimizer]

    job = sharded(with_a_mask, stage=1)
    assert type(job.built.state[job.model.head.weight]["mask"]) is torch.Tensor
