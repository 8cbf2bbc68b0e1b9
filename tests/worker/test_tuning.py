"""Tuning changes how a step is done, and not what comes of it."""

import json

import pytest

from tests.worker.jobs import RELEASING, launch

ZERO = {"deepspeed": {"zero_optimization": RELEASING}}


def choices(job):
    return json.loads((job.folder / "run/attempt-0/rank-0/record.json").read_text())["tuning"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cases = ["large_vocabulary", "wrong_labels", "the_scripts_own_loss"]
    config = ZERO | {"dynamo": {"backend": "inductor"}}
    return launch(tmp_path_factory.mktemp("compiled"), config, "tuned.py", *cases)


def test_a_large_vocabulary_gets_a_compiled_loss(compiled):
    result = compiled.case("large_vocabulary")
    assert result["error"] < 1e-3
    assert (result["graphs"], result["breaks"]) == (2, 0)
    assert choices(compiled)["compiled loss"]


def test_wrong_labels_are_still_an_error(compiled):
    result = compiled.case("wrong_labels")
    assert result["right"] == "no error"
    assert "out of bounds" in result["negative"] and "out of bounds" in result["large"]
    assert result["short"].startswith("ValueError: Expected input batch_size")


def test_a_loss_that_the_script_has_set_is_left_alone(compiled):
    assert compiled.case("the_scripts_own_loss")["kept"]


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    cases = ["uneven_shards", "walks"]
    return launch(tmp_path_factory.mktemp("eager"), ZERO, "tuned.py", *cases)


def test_reduces_overlap_the_backward(eager):
    assert choices(eager)["reduce during the backward"]
    assert eager.case("uneven_shards")["error"] < 1e-3


def test_a_block_is_walked_once_a_step(eager):
    assert len(eager.case("walks")["callers"]) == 1


def test_the_path_of_many_ranks(tmp_path):
    config = ZERO | {"launch": {"nproc_per_node": 3}}
    env = {"WITHOUT_MYLAUNCH_PATCHES": "cpu_collectives,cpu_overlap"}
    job = launch(tmp_path, config, "tuned.py", "packed_reduce", "uneven_shards", env=env)
    assert job.case("packed_reduce", rank=2)["lengths"] == [0, 5, 0, 8, 1]
    assert job.case("uneven_shards")["error"] < 1e-3
    assert choices(job)["buckets packed in one call"]
