"""DeepSpeed's groups for Ulysses last for a process, so each of these has a job of its own."""

import json

import pytest

from tests.jobs import COMPILED


def run(launch, folder, way, layers):
    (folder := folder / way).mkdir()
    job = launch(folder, COMPILED | {"memory_budget": "auto"}, "ulysses.py", way, layers)
    assert job.status == 0, job.stderr
    found = json.loads(job.stdout.splitlines()[-1])
    assert found["error"] < 1e-4
    return found


@pytest.mark.long
def test_a_trainer_has_the_unsplit_updates_with_the_budget_and_the_chunked_head(launch, tmp_path):
    shallow, deep = run(launch, tmp_path, "trl", 2), run(launch, tmp_path, "trainer", 6)
    assert deep["graphs"] <= shallow["graphs"]
    assert deep["kept"]["activations"] == 6 and deep["tuning"]["head on labelled tokens"]


@pytest.mark.long
def test_an_accelerate_loop_has_the_unsplit_updates(launch, tmp_path):
    assert run(launch, tmp_path, "accelerate", 2)["graphs"]
