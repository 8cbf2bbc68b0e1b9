"""Several nodes, started by hand on loopback."""

import signal
import socket

import pytest

from launcher.codec import decode, encode
from launcher.supervision import heartbeat, network
from launcher.supervision.messages import Orders, State

WAITS = "mark(f'ready{ATTEMPT}'); wait_for('go')"


@pytest.fixture
def node(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(rank, script=WAITS, nnodes=2, **options):
        flags = ["--nnodes", nnodes, "--node-rank", rank, "--rdzv-endpoint", f"127.0.0.1:{port}"]
        return start(script, *flags, **{"nproc_per_node": 1, "run_dir": f"run{rank}", **options})

    node.port = port
    return node


@pytest.mark.long
def test_ranks_are_fixed_and_node_0_explains_a_failure_and_a_hang_elsewhere(node):
    script = """
        import torch.distributed as dist
        print(RANK, os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"])
        mark(f"imported{ATTEMPT}")
        for rank in range(3):
            wait_for(f"imported{ATTEMPT}-{rank}")
        dist.init_process_group("gloo")
        def stall(): time.sleep(600)
        dist.barrier()
        if RANK == 2:
            stall() if ATTEMPT == 0 else 1 / 0
        dist.barrier()
    """
    second = node(1, script, nproc_per_node=2, max_restarts=1, timeout=3)
    second.until_said("waiting for node 0")
    first = node(0, script, max_restarts=1, timeout=3)
    first.ends_with(1)
    second.ends_with(1)
    assert first.stdout == "0 0 3\n" * 2
    assert sorted(second.stdout.splitlines()) == ["1 0 3", "1 0 3", "2 1 3", "2 1 3"]
    hang, crash = first.cause(0), first.cause(1)
    assert (hang.kind, hang.rank, hang.location) == (
        "hang",
        2,
        f"{second.line_of('def stall')} in stall",
    )
    assert "waited at" in hang.others
    assert (crash.rank, crash.message) == (2, "ZeroDivisionError: division by zero")
    assert crash == second.cause(1) and crash.headline in first.stderr


def test_signals_to_one_node_reach_all_and_a_latecomer_is_turned_away(node):
    script = """
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda n, _: (print(n), mark(f"heard{n}")))
        mark("ready")
        wait_for(f"heard15-{RANK}")
    """
    first, second = (node(rank, script, run_dir=None) for rank in (0, 1))
    first.until_marked("ready-0", "ready-1")
    late, second_head = node(1), node(0)
    late.ends_with(2)
    assert "Two launchers claim node rank 1" in late.stderr
    second_head.ends_with(2)
    assert f"Port {node.port} is already in use" in second_head.stderr

    second.process.send_signal(signal.SIGUSR1)
    first.until_marked("heard10-0", "heard10-1")
    second.process.terminate()
    for job in (first, second):
        job.ends_with(143)
        assert job.stdout == "10\n15\n"
    (shared,) = (first.folder / "mylaunch-runs").iterdir()
    assert {path.name for path in shared.glob("attempt-0/rank-*")} == {"rank-0", "rank-1"}


def test_nodes_that_differ_do_not_start(node):
    jobs = [node(rank, max_restarts=2, grace=5 + rank) for rank in (0, 1)]
    for job in jobs:
        job.ends_with(2)
        assert "launch.grace is 5" in job.stderr and "restart" not in job.stderr
    assert not list(jobs[0].folder.glob("ready*"))


def test_a_node_that_never_comes_is_named(node):
    first = node(0, nnodes=3, join_timeout=600)
    first.until_said("waiting for node 1, node 2")
    third = node(2, nnodes=3, join_timeout=2)
    for job in (first, third):
        job.ends_with(1)
        assert job.cause().headline.startswith("node 1 did not join")
    alone = node(1, join_timeout=1)
    alone.ends_with(1)
    assert f"node 0 (127.0.0.1:{node.port}: Connection refused) did not join" in alone.stderr


@pytest.mark.long
def test_a_killed_node_is_replaced_and_a_silent_one_ends_the_job(node):
    options = {"max_restarts": 2, "timeout": 5, "run_dir": "shared"}
    jobs = [node(rank, **options) for rank in (0, 1)]
    for attempt, victim in enumerate((1, 0)):
        jobs[0].until_marked(f"ready{attempt}-0", f"ready{attempt}-1")
        jobs[victim].process.kill()
        jobs[victim].is_gone_within(10)
        jobs[1 - victim].until_said(f"node {victim} ({socket.gethostname()}) was lost")
        jobs[victim] = node(victim, **options)
    jobs[0].until_marked("ready2-0", "ready2-1")
    # To the others, a suspended agent looks like a cut link: no word, and no closed connection.
    jobs[0].agent.suspend()
    jobs[1].ends_with(1)
    assert "nothing was heard from it for 10 s" in jobs[1].stderr
    jobs[0].agent.resume()
    jobs[0].ends_with(1)
    assert jobs[0].run.attempts() == [0, 1, 2]


def test_the_first_state_tells_node_0_its_address_so_that_gloo_gets_the_right_interface():
    store = network.serve("127.0.0.1")
    store.set(heartbeat.ORDERS, b"0 " + encode(Orders()))
    node = heartbeat.HeartbeatClient(("127.0.0.1", store.port), lambda: State("token", 1, 2, "b"))
    sent = store.get(heartbeat.STATE.format(1))
    node.close()
    node.thread.join(60)
    assert decode(State, sent.partition(b" ")[2]).head_address == "127.0.0.1"
