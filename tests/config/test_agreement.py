from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.config.agreement import agree, node_facts
from launcher.errors import Refusal
from tests.cluster.jobs import make_job


@pytest.fixture
def compare():
    """Members with a connection each to a real store. Gives the error of each, or None."""
    from launcher.supervision import network

    server = network.serve("127.0.0.1")

    def compare(facts, members=None, timeout=60):
        def member(number):
            store = network.connect("127.0.0.1", server.port)
            agree(store, number, members or len(facts), f"host{number}", facts[number], timeout)

        with ThreadPoolExecutor(len(facts)) as pool:
            return [
                call.exception() for call in [pool.submit(member, n) for n in range(len(facts))]
            ]

    return compare


def test_what_is_local_or_only_spelt_differently_may_differ():
    def facts(nvme, compile, launch):
        deepspeed = {
            "zero_optimization": {"offload_param": {"nvme_path": nvme}},
            "compile": compile,
        }
        return node_facts(
            make_job({"deepspeed": deepspeed, "launch": launch, "compile_cache": nvme})
        )

    local = {"node_rank": 1, "nproc_per_node": 4, "run_dir": "x", "env": {"KEY": "secret"}}
    here = facts("/a", {"enabled": "auto"}, {**local, "grace": 120})
    assert here == facts("/b", {}, {})
    assert {"version.torch", "version.deepspeed", "launch.timeout"} <= here.keys()


def test_a_difference_stops_everyone_and_the_store_can_be_used_again(compare):
    usual, odd = {"zero": {"stage": 3}}, {"zero": {"stage": 2}, "bf16": True}
    assert compare([usual] * 4) == [None] * 4
    errors = compare([usual, odd, usual, odd])
    assert all(isinstance(error, Refusal) and str(error) == str(errors[0]) for error in errors)
    assert errors[0].problems[1:] == (
        "  bf16 is unset on host0 (node 0), but true on host1 (node 1), host3 (node 3)",
        "  zero.stage is 3 on host0 (node 0), but 2 on host1 (node 1), host3 (node 3)",
    )
    assert compare([usual] * 4) == [None] * 4


def test_a_member_that_never_comes_is_named(compare):
    (error,) = compare([{}], members=2, timeout=0.2)
    assert "node 1 did not come" in str(error)


def test_store_calls_grow_linearly():
    from launcher.supervision import network
    from scripts.measure_agreement import Metered, exchange

    def calls(members):
        server = network.serve("127.0.0.1")
        stores = [Metered(network.connect("127.0.0.1", server.port)) for _ in range(members)]
        exchange(stores, {"a": 1}, None)
        return sum(store.calls for store in stores)

    few, more, most = calls(2), calls(4), calls(8)
    assert most - more == 2 * (more - few)
