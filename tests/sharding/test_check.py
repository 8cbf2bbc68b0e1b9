"""Ranks that gather or reduce different weights stop the job, and learn what to set."""

import re

import pytest
from torch import nn

from launcher.sharding.suspects import suspects
from launcher.supervision.diagnosis import RankEnd, explain_failure
from tests.gpus import IS_STAND_IN
from tests.jobs import RELEASING


@pytest.mark.long
@pytest.mark.skipif(IS_STAND_IN, reason="gloo aborts on sizes that differ, where NCCL would hang")
def test_a_skipped_tower_is_named_with_a_setting_that_trains(launch, tmp_path):
    config = {"deepspeed": {"zero_optimization": RELEASING}}
    job = launch(tmp_path, config, "uneven.py", "skip")
    assert job.status == 2
    assert "rank 0 used tower where rank 1 used blocks.0" in job.stderr
    setting = re.search(r"--set '(optional_modules=.*)'", job.stderr)[1]
    job = launch(tmp_path, config, "uneven.py", "skip", flags=["--set", setting])
    assert job.status == 0, job.stderr
    assert float(job.stdout.split()[-1]) < 1e-4


def test_weights_of_equal_size_are_not_mixed_up_silently(launch, tmp_path):
    job = launch(tmp_path, {"deepspeed": {"zero_optimization": {"stage": 2}}}, "uneven.py", "twin")
    assert job.status == 2
    assert "optional_modules=[tower, twin]" in job.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("zero", "budget", "then", "place"),
    [
        (RELEASING, None, "barrier", "fewer_batches.py:18"),
        (RELEASING, "auto", "barrier", "fewer_batches.py:18"),
        ({"stage": 2}, None, "end", "the end of the script"),
        ({"stage": 0}, None, "sum", "fewer_batches.py:20"),
    ],
)
def test_a_rank_with_a_batch_fewer_is_named(zero, budget, then, place, launch, tmp_path):
    """Long before `launch.timeout`."""
    config = {"deepspeed": {"zero_optimization": zero}, "launch": {"timeout": 3000}}
    job = launch(
        tmp_path, config | {"memory_budget": budget}, "fewer_batches.py", then, timeout=150
    )
    assert job.status == 2, job.stderr
    assert re.search(f"Rank 1 has run fewer batches than rank 0: it waits at .*{place}", job.stderr)


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        self._modules.update(parts)

    def forward(self):
        """A module with a forward is no mere container."""


@pytest.mark.parametrize(
    ("shared", "parted", "expected"),
    [
        ([], ["tower", "trunk"], ["tower", "projector", "head"]),
        (["trunk"], ["trunk.layers.0", "trunk.layers.1"], ["trunk.layers"]),
        (["trunk.layers.0"], ["trunk.layers.1", "trunk.norm"], ["trunk.layers", "trunk.norm"]),
        (["tower", "projector", "trunk", "head"], ["head"], ["head"]),
    ],
)
def test_suspects(shared, parted, expected):
    layers = nn.ModuleList(nn.Linear(9, 9) for _ in range(2))
    small = {name: nn.Linear(2, 2) for name in ("tower", "projector", "head")}
    model = Parts(**small, trunk=Parts(layers=layers, norm=nn.LayerNorm(9)))
    assert suspects(model, shared, parted) == expected


def test_gloos_abort_on_a_size_is_the_cause_and_no_echo():
    abort = (
        "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n  what():  [enforce "
        "fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 544 vs 64"
    )
    echo = "RuntimeError: [gloo/transport/tcp/pair.cc:538] Connection reset by peer"
    ends = [RankEnd(0, "a", "exception", 1, 1, message=echo)]
    cause = explain_failure([*ends, RankEnd(1, "a", "signal", 134, 2, message=abort)])
    assert cause.rank == 1
    assert "optional_modules" in repr(cause)
