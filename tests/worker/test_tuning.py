"""Tuning changes how a step is done, and not what comes of it."""

import pytest

from launcher.worker.compile.loss import CHECKS_LABELS
from tests.worker.jobs import RELEASING, launch

ZERO = {"deepspeed": {"zero_optimization": RELEASING}}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    cases = ["large_vocabulary", "wrong_labels", "the_scripts_own_loss"]
    config = ZERO | {"dynamo": {"backend": "inductor"}}
    return launch(tmp_path_factory.mktemp("compiled"), config, "tuned.py", *cases)


def test_a_large_vocabulary_gets_a_compiled_loss(compiled):
    result = compiled.case("large_vocabulary")
    assert result["error"] < 1e-3
    assert (result["graphs"], result["breaks"]) == (1 + CHECKS_LABELS, 0)
    assert ("compiled loss" in compiled.record["tuning"]) == CHECKS_LABELS


def test_wrong_labels_are_still_an_error(compiled):
    result = compiled.case("wrong_labels")
    assert result["right"] == "no error"
    assert "out of bounds" in result["negative"] and "out of bounds" in result["large"]
    assert result["short"].startswith("ValueError: Expected input batch_size")


def test_a_loss_that_the_script_has_set_is_left_alone(compiled):
    assert compiled.case("the_scripts_own_loss")["kept"]


def test_reduces_overlap_the_backward(everyday):
    assert everyday.record["tuning"]["reduce during the backward"]
    assert "buckets packed in one call" not in everyday.record["tuning"]
    assert everyday.case("small_buckets")["error"] < 1e-3


@pytest.fixture(scope="module")
def without_direct_transfers(tmp_path_factory):
    config = ZERO | {"launch": {"nproc_per_node": 3}}
    cases = ["packed_reduce", "uneven_shards", "walks"]
    env = {"WITHOUT_MYLAUNCH_PATCHES": "cpu_collectives,cpu_overlap"}
    return launch(tmp_path_factory.mktemp("packed"), config, "tuned.py", *cases, env=env)


def test_the_path_of_many_ranks(without_direct_transfers):
    job = without_direct_transfers
    assert job.case("packed_reduce", rank=2)["lengths"] == [0, 5, 0, 8, 1]
    assert job.case("uneven_shards")["error"] < 1e-3
    assert job.record["tuning"]["buckets packed in one call"]


def test_a_block_is_walked_once_a_step(without_direct_transfers):
    assert len(without_direct_transfers.case("walks")["callers"]) == 1
