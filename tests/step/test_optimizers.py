"""Any optimizer gives plain torch's weights."""

import copy
import re

import pytest
import torch
import toy_optimizers as toys
from harness import DEVICE, RANK, engine_for, ours, refused, said, start_anew, whole
from loops import Net, assert_same, config_for, sharded, steps
from toy_optimizers import ALONE, groups, muon_and_adamw

pytestmark = pytest.mark.ranks({})
# Muon rounds to bf16, so a gradient's last bit moves its update by 1e-3.
ROUGH = 0.02


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.parametrize("layout", [{"stage": 1}, {"stage": 2, "offload": True}, {}], ids=str)
def test_an_optimizer_that_zero_cannot_step(name, layout, monkeypatch):
    monkeypatch.setattr(ours("step.optimizers.owners"), "ROUND_ELEMENTS", 100)
    assert_same(steps, ALONE[name], tolerance=1e-3, **layout)


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((getattr(torch.optim, name), "FLAT") for name in ("AdamW", "SGD", "NAdam", "RMSprop")),
        (torch.optim.Adafactor, "OWNED"),
        (type("Adafactor", (torch.optim.Adafactor,), {}), "GENERAL"),
        (type("AdamW", (torch.optim.AdamW,), {}), "GENERAL"),
        (toys.TrustRatio, "GENERAL"),
    ],
)
@pytest.mark.ranks({}, count=1)
def test_a_fast_path_goes_by_exact_class(build, kind):
    optimizer = build(groups(Net()), lr=0.01)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    assert ours("step.optimizers.kinds").Member(optimizer).kind.name == kind


@pytest.mark.parametrize("name", ["adafactor", "trust ratio"])
def test_a_rank_keeps_only_its_share_of_the_state(name):
    job = sharded(ALONE[name])
    steps(job, 1)
    tensors = [tensor for entries in job.optimizer.state.values() for tensor in entries.values()]
    assert 0 < sum(len(t.shard.local) for t in tensors) < 0.7 * sum(t.numel() for t in tensors)


def test_an_owner_holds_one_round_of_its_share_at_a_time(monkeypatch):
    owners, held = ours("step.optimizers.owners"), []
    in_place = owners._in_place_of_their_own

    def counting(values, gradients):
        held.append(sum(value.numel() for value in values.values()))
        return in_place(values, gradients)

    monkeypatch.setattr(owners, "ROUND_ELEMENTS", 100)
    monkeypatch.setattr(owners, "_in_place_of_their_own", counting)
    job = sharded(lambda model: [torch.optim.Adafactor(model.parameters())])
    steps(job, 1)
    assert 0 < max(held) <= 100 and sum(held) < 0.6 * sum(w.numel() for w in job.model.parameters())
    states = [tensor for entries in job.optimizer.state.values() for tensor in entries.values()]
    assert sum(len(tensor.shard.local) for tensor in states) < 0.5 * sum(held)


@pytest.mark.parametrize(("name", "gathers"), [("trust ratio", False), ("low rank", True)])
def test_a_line_says_when_a_step_gathers(name, gathers, capsys):
    steps(sharded(ALONE[name]), 1)
    assert RANK or said(capsys, "needs whole tensors: its step has gathered") == gathers


def test_random_draws_are_the_same_on_ranks_with_other_seeds():
    class Projected(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad * torch.rand((), device=DEVICE), alpha=0.1)

    def loop(job):
        torch.manual_seed(0 if job.is_plain else RANK)
        steps(job)

    assert_same(loop, lambda model: [Projected(model.parameters())])


@pytest.mark.parametrize("line", toys.HABITS)
def test_a_habit_that_could_slip_past_the_shards(line):
    assert_same(steps, lambda model: [toys.OneLine(groups(model)[:1], line)], stage=2)


@pytest.mark.parametrize("line", ["p.data_ptr()", "p.t_()", "torch.distributed.all_reduce(g)"])
def test_a_habit_that_cannot_work(line):
    job = sharded(lambda model: [toys.OneLine(groups(model)[:1], line)], stage=2)
    with refused("spread over the ranks", "stage=0"):
        steps(job, 1)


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


@pytest.mark.parametrize("objects", [ALONE["adafactor"], ALONE["lookahead"], muon_and_adamw])
def test_an_overflow_leaves_out_their_step(objects):
    job = sharded(objects, fp16={"enabled": True, "initial_scale_power": 30})
    before = whole(job.model)
    job.backward(0)
    for each in job.objects:
        each.step()
    assert job.optimizer.step_was_skipped
    torch.testing.assert_close(whole(job.model), before)


def with_an_empty_group(model):
    both = [{"params": []}, {"params": list(model.parameters())}]
    optimizer = torch.optim.AdamW(both, lr=0.01, eps=1e-3)
    return [optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize(
    "objects", [with_an_empty_group, ALONE["lookahead"], ALONE["schedule-free"], muon_and_adamw]
)
def test_a_resumed_job_goes_on_as_an_unbroken_one(objects, stage, request):
    if objects is muon_and_adamw and not stage:
        with refused("several optimizers", "at ZeRO stage 0"):
            sharded(objects, stage=0)
        return
    if objects is ALONE["lookahead"] and not stage:  # it has no `state_dict`, which is all there is
        objects = ALONE["trust ratio"]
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


def saved_from_flat_shards(build, folder, monkeypatch):
    """Earlier releases gave flat shards to more optimizers."""
    with monkeypatch.context() as patch:
        kinds = ours("step.optimizers.kinds")
        patch.setattr(kinds, "_kind_of", lambda _: kinds.Kind.FLAT)
        patch.setattr(ours("step.optimizers.files"), "save", lambda *_: None)
        old = sharded(build)
        steps(old, 2)
        old.accelerator.save_state(folder)
    return old


def test_a_checkpoint_from_flat_shards_goes_on(monkeypatch):
    def subclass(model):
        return [type("Own", (torch.optim.AdamW,), {})(groups(model), eps=1e-3)]

    steps(old := saved_from_flat_shards(subclass, "flat", monkeypatch), 2, first=2)
    expected, new = whole(old.model), sharded(subclass)
    new.accelerator.load_state("flat")
    steps(new, 2, first=2)
    torch.testing.assert_close(whole(new.model), expected)


def test_flat_state_that_fits_no_whole_weight_stops(monkeypatch):
    saved_from_flat_shards(ALONE["adafactor"], "flat-factors", monkeypatch)
    new = sharded(ALONE["adafactor"])
    with refused("state for flat shards", "load_optimizer_states=False"):
        new.accelerator.load_state("flat-factors")
    new.accelerator.load_state("flat-factors", load_optimizer_states=False)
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


@pytest.mark.skipif(
    DEVICE != "cpu" and "Stand-in" in torch.cuda.get_device_name(), reason="kernels"
)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("AdamW32bit", {"eps": 1e-3}, 1e-4),
        ("Lion32bit", {}, 1e-4),
        ("LAMB32bit", {"eps": 1e-3}, 1e-4),
        # Its state is rounded in blocks, and those of a flat shard are not those of a weight.
        ("AdamW8bit", {"eps": 1e-3, "min_8bit_size": 1}, 0.05),
    ],
)
def test_bitsandbytes_trains_and_resumes(name, options, tolerance, stage):
    kind = getattr(pytest.importorskip("bitsandbytes").optim, name)

    def objects(model):
        return [kind(model.parameters(), lr=0.01, **options)]

    def loop(job):
        steps(job, 2)
        if not job.is_plain:
            job.accelerator.save_state(f"{name}-{stage}")
        steps(job, 2, first=2)

    unbroken = whole(assert_same(loop, objects, stage=stage, tolerance=tolerance).model)
    (job := sharded(objects, stage=stage)).accelerator.load_state(f"{name}-{stage}")
    steps(job, 2, first=2)
    torch.testing.assert_close(whole(job.model), unbroken, rtol=0, atol=0)
