"""Any optimizer gives plain torch's weights."""

import copy
import re

import pytest
import torch
import toy_optimizers as toys
from harness import DEVICE, engine_for, ours, refused, said, start_anew, whole
from loops import Net, assert_same, config_for, sharded, steps
from toy_optimizers import ALONE, groups, muon_and_adamw

pytestmark = pytest.mark.ranks({})
# Muon rounds to bf16, so a gradient's last bit moves its update by 1e-3.
ROUGH = 0.02


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.parametrize("layout", [{"stage": 1}, {"stage": 2, "offload": True}, {}], ids=str)
def test_an_optimizer_that_zero_cannot_step(name, layout, monkeypatch):
    monkeypatch.setattr(ours("optimizers.whole"), "ROUND_ELEMENTS", 100)
    assert_same(steps, ALONE[name], tolerance=1e-3, **layout)


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((getattr(torch.optim, name), "FLAT") for name in ("AdamW", "SGD", "NAdam", "RMSprop")),
        (torch.optim.Adafactor, "PER_WEIGHT"),
        (toys.TrustRatio, "PER_WEIGHT"),
        (toys.OneDistance, "COUPLED"),
        (toys.ScheduleFree, "ELEMENTWISE"),
    ],
)
@pytest.mark.ranks({}, count=1)
def test_the_kind_is_found_by_trial_and_the_optimizer_is_left_alone(build, kind):
    model = Net()
    optimizer = type("Renamed", (build,), {})(groups(model), lr=0.01)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)  # a warm-up from 0
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert ours("optimizers.probe").kind_of(optimizer, torch.device(DEVICE)).name == kind
    torch.testing.assert_close(model.state_dict(), before)
    assert not optimizer.state and torch.get_rng_state().equal(state)


def test_a_rank_keeps_and_holds_only_its_share(monkeypatch):
    monkeypatch.setattr(ours("optimizers.whole"), "ROUND_ELEMENTS", 100)
    held = []

    def objects(model):
        optimizer = torch.optim.Adafactor(model.parameters())
        optimizer.register_step_pre_hook(
            lambda own, *_: held.append(sum(w.numel() for w in own.param_groups[0]["params"]))
        )
        return [optimizer]

    job = sharded(objects)
    steps(job, 1)
    [member] = job.engine.basic_optimizer.members
    states = [t for state in member.optimizer.state.values() for t in state.values()]
    assert 0 < max(held) <= 100 and sum(held) < 0.6 * sum(w.numel() for w in job.model.parameters())
    assert sum(tensor.numel() for tensor in states) < 0.5 * sum(held)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_schedule_free_optimizer_evaluates_at_its_mean(stage):
    def loop(job):
        losses = []
        for first in 0, 3:
            job.optimizer.train()
            steps(job, first=first)
            job.optimizer.eval()
            with torch.no_grad():
                losses.append(job.model(9))
        return losses

    assert_same(loop, ALONE["schedule-free"], stage=stage)


@pytest.mark.parametrize("layout", [{"stage": 2}, {}, {"bf16": {"enabled": True}}], ids=str)
def test_muon_beside_adamw_each_with_a_scheduler(layout):
    def objects(model):
        both = muon_and_adamw(model)
        decay = torch.optim.lr_scheduler.ExponentialLR
        return [both[0], decay(both[0], 0.5), both[1], decay(both[1], 0.9)]

    job = assert_same(steps, objects, tolerance=0.3 if "bf16" in layout else ROUGH, **layout)
    assert job.engine.global_steps == 3


@pytest.mark.parametrize("stage", [2, 3])
def test_two_optimizers_at_different_paces_with_one_clip(stage):
    def objects(model):
        rest = [*model.head.parameters(), *model.spare.parameters()]
        return [torch.optim.SGD(model.blocks.parameters(), 0.5), torch.optim.Adafactor(rest)]

    def loop(job):
        seen = []
        for batch in range(5):
            job.backward(batch)
            job.clip(job.model.parameters(), 0.5)
            for each in job.objects[: 1 + batch % 2]:
                each.step()
                each.zero_grad()
            seen.append(job.model.blocks[0][0].weight.detach().clone())
        return seen

    assert_same(loop, objects, stage=stage, tolerance=1e-3)


def test_the_default_clipping_holds_for_them_too():
    def clipped(job):
        for batch in range(2):
            job.backward(batch, 10)
            if job.is_plain:
                job.clip(job.model.parameters(), 1.0)
            job.optimizer.step()
            job.optimizer.zero_grad()

    assert_same(clipped, ALONE["low rank"], clipping="auto", tolerance=1e-3)


def test_an_overflow_leaves_out_their_step():
    job = sharded(ALONE["adafactor"], fp16={"enabled": True, "initial_scale_power": 30})
    before = whole(job.model)
    steps(job, 1)
    assert job.optimizer.step_was_skipped
    torch.testing.assert_close(whole(job.model), before)


def with_an_empty_group(model):
    both = [{"params": []}, {"params": list(model.parameters())}]
    optimizer = torch.optim.AdamW(both, lr=0.01, eps=1e-3)
    return [optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize(
    "objects", [with_an_empty_group, ALONE["trust ratio"], ALONE["schedule-free"], muon_and_adamw]
)
def test_a_resumed_job_goes_on_as_an_unbroken_one(objects, stage, request):
    if objects is muon_and_adamw and not stage:
        with refused("several optimizers", "at ZeRO stage 0"):
            sharded(objects, stage=0)
        return
    folder = "state-" + re.sub(r"\W", "", request.node.name)

    def loop(job):
        steps(job, 2)
        job.backward(2, spare=False)
        for each in job.objects:
            each.step()
        job.model.zero_grad()
        if not job.is_plain:
            job.accelerator.save_state(folder)
        steps(job, 2, first=3)

    def with_every_weight(job):
        steps(job, 3)
        if not job.is_plain:
            job.accelerator.save_state(folder)
        steps(job, 2, first=3)

    tolerance = ROUGH if objects is muon_and_adamw else 1e-3
    unbroken = assert_same(
        loop if stage else with_every_weight, objects, stage=stage, tolerance=tolerance
    )
    expected, resumed = whole(unbroken.model), sharded(objects, stage=stage)
    resumed.accelerator.load_state(folder)
    steps(resumed, 2, first=3)
    torch.testing.assert_close(whole(resumed.model), expected)


@pytest.mark.parametrize(("name", "is_kept"), [("trust ratio", True), ("adafactor", False)])
def test_a_checkpoint_from_flat_shards_opens(name, is_kept, monkeypatch, capsys):
    """Earlier releases gave every optimizer flat shards."""
    with monkeypatch.context() as patch:
        composite = ours("optimizers.composite")
        patch.setattr(composite, "kind_of", lambda *_: composite.Kind.OPAQUE)
        patch.setattr(ours("optimizers.files"), "save", lambda *_: None)
        old = sharded(ALONE[name])
        old.backward(0)
        gradient = old.model.head.weight.grad.clone()
        old.optimizer.step()
        old.accelerator.save_state(f"flat-{name}")
    weights, new = whole(old.model), sharded(ALONE[name])
    new.accelerator.load_state(f"flat-{name}")
    torch.testing.assert_close(whole(new.model), weights)
    state = new.engine.basic_optimizer.members[0].optimizer.state
    assert bool(state) == is_kept and (is_kept or said(capsys, "that state starts anew"))
    if new.model.head.weight in state:
        torch.testing.assert_close(state[new.model.head.weight]["mean"], gradient / 2)
    steps(new, 1)


def test_an_optimizer_from_the_config_and_a_script_without_accelerate():
    start_anew(config_for())
    model = Net()
    plain = copy.deepcopy(model).to(DEVICE)
    optimizer = torch.optim.Adafactor(plain.parameters(), lr=0.01)
    start_anew(config_for(optimizer={"type": "Adafactor", "params": {"lr": 0.01}}))
    engine = engine_for(model)
    for batch in range(2):
        engine.backward(engine(batch))
        engine.step()
        plain(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(whole(model), whole(plain))


def test_with_offload_accelerate_does_not_put_adam_in_its_place():
    start_anew(
        {"deepspeed": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}}
    )
    from accelerate import Accelerator

    model = Net()
    engine, _ = Accelerator().prepare(model, torch.optim.SGD(model.parameters()))
    assert type(engine.basic_optimizer) is torch.optim.SGD


@pytest.mark.ranks({}, count=1)
def test_an_optimizer_that_needs_a_closure_is_refused():
    with refused("LBFGS runs the model again"):
        sharded(lambda model: [torch.optim.LBFGS(model.parameters())])


@pytest.mark.gpu  # on a CPU its kernel would have to be built
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_fused_adam_counts_the_steps_of_each_weight(stage):
    from deepspeed.ops.adam import FusedAdam

    def loop(job):
        for batch in range(6):
            job.backward(batch, spare=batch > 2)
            job.optimizer.step()
            job.optimizer.zero_grad()

    def objects(model):
        kind = kinds.pop(0)
        return [kind(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)]

    kinds = [FusedAdam, torch.optim.AdamW]  # for the engine, and for plain torch
    assert_same(loop, objects, stage=stage)
