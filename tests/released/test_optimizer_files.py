"""Commit 6f60fcf saved these on two ranks after two steps. The second left out `spare`."""

from pathlib import Path

import pytest
from loops import adamw, assert_same, steps
from toy_optimizers import ALONE

FOLDER = Path(__file__).with_name("6f60fcf")
SAVED = {
    "adamw": adamw,
    **{
        name.replace(" ", "-"): ALONE[name]
        for name in ("adafactor", "trust ratio", "schedule-free")
    },
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize(
    "count", [pytest.param(n, marks=pytest.mark.ranks({}, count=n)) for n in (2, 1)]
)
def test_format_1_goes_on_as_an_unbroken_run(name, count):
    def loop(job):
        for batch in range(2) if job.is_plain else ():
            for rank in range(2):
                (job.model(2 * batch + rank, spare=batch == 0) / 2).backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
        if not job.is_plain:
            job.engine.load_checkpoint(FOLDER, name)
        steps(job, 2, first=2)

    assert_same(loop, SAVED[name], tolerance=1e-3, overrides=["allow_new_global_batch=true"])
