"""What mylaunch does on a GPU that only the stand-in can show without one."""

import re
import time

import pytest
import torch
from harness import DEVICE, RANK, engine_for, on_device, ours, sgd, train
from models import Net, vectors

from tests.gpus import on_stand_in
from tests.jobs import RELEASING
from tests.support import mylaunch
from tests.test_example import JOB, TRAIN, losses

pytestmark = pytest.mark.standin
MIB = 2**20


def test_the_example_trains_saves_and_resumes_with_the_cpus_losses(tmp_path):
    def run(output, steps, **options):
        command = [*JOB, "--set", "dynamo.backend=aot_eager", *TRAIN, "--output", output]
        done = mylaunch(*command, "--save-every", 3, "--steps", steps, cwd=tmp_path, **options)
        assert done.returncode == 0, done.stderr
        return done

    first, resumed = (run("gpu", steps, env=on_stand_in(gpus=2)) for steps in (3, 6))
    assert "2 ranks, 2 GPUs" in first.stderr
    assert re.search(r"compiled: 4 x LlamaDecoderLayer\n.*breaks 0", first.stderr)
    assert list(losses(resumed.stdout)) == [4, 5, 6]
    expected = losses(run("cpu", 6).stdout)
    assert losses(first.stdout + resumed.stdout) == pytest.approx(expected, rel=1e-5)


@pytest.mark.ranks({"deepspeed": {"zero_optimization": RELEASING}})
def test_a_rank_that_is_past_a_collective_does_not_overtake_a_lone_write(monkeypatch):
    """Unlike a barrier, an all-reduce does not hold the host, which goes on to the next forward."""
    model = Net(layers=2)
    engine = engine_for(model, sgd(model))
    train(engine, vectors(0), steps=1)
    shards, x = ours("tensors.shard_writes"), on_device(vectors(0))
    write = shards.write
    monkeypatch.setattr(shards, "write", lambda *args: time.sleep(2 * RANK) or write(*args))
    zero = torch.zeros(1, device=DEVICE)
    if RANK == 0:
        model.head.weight.data.fill_(0.5)
    else:
        time.sleep(0.5)  # by now this rank has been asked whether it joins the write
    torch.distributed.all_reduce(zero)
    time.sleep(RANK)
    first = engine(**x).item()
    torch.distributed.barrier()
    assert first == engine(**x).item()


class Wide(torch.nn.Module):
    """12 MiB, in a block with as few kernels as a compiled one."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(1024, 1536), torch.nn.Linear(1536, 1024)

    def forward(self, x):
        return x + self.down(self.up(x))


@pytest.mark.ranks({"memory_budget": "auto"})
@pytest.mark.parametrize(("room", "spends"), [(400, False), (600, True)])
def test_the_budget_holds_on_a_gpu_that_lags(room, spends, monkeypatch, request):
    """The frugal job needs nearly all of 400 MiB. As at 70B, no weight lasts until its backward."""
    monkeypatch.setattr(ours("tuning.budget.weights"), "_is_typed", lambda *_: False)
    torch.cuda.empty_cache()
    others, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((others + room * MIB) / total)
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    zero = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 3_000_000}
    model = torch.nn.Sequential(*(Wide() for _ in range(14)))
    engine = engine_for(model, sgd(model), zero_optimization=zero, gradient_accumulation_steps=2)
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    for _ in range(8):
        engine.backward(engine(torch.ones(4, 1024, device=DEVICE)).mean() * 1e-6)
        engine.step()
    budget = ours("runs.recorder").record.budget
    assert any(spent.count for spent in budget.spent) == spends
    assert torch.cuda.memory_stats()["num_alloc_retries"] == retries
    assert torch.cuda.max_memory_reserved() <= max(budget.limit, budget.frugal * 1.05)
    engine.destroy()
