"""Node 0's decisions, for orders of events that real launches cannot be made to hit."""

import itertools
import json
import signal
from dataclasses import replace

import pytest

from launcher.config.plan import Placement
from launcher.config.schema import Launch
from launcher.errors import Refusal
from launcher.runs.directory import RunDirectory
from launcher.supervision.coordinator import Coordinator
from launcher.supervision.diagnosis import RankEnd, explain_failure, explain_hang
from launcher.supervision.in_rank import collectives
from launcher.supervision.messages import Seen, State
from launcher.supervision.signals import Signals

ECHO = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def coordinator(nnodes=2, hosts=()):
    return Coordinator(Launch(timeout=100), Placement(1, nnodes, 0, ("a", 1), hosts), lambda: 1)


def seen(node, last, first=0, host=None, nnodes=2, **state):
    host = host or "abc"[node]
    return Seen(State(host, node, nnodes, host, **state), first, last)


def running():
    head = coordinator()
    started = head.step(0, [seen(0, 0), seen(1, 0)]).round

    def step(now, first=None, second=None, heard=None):
        both = {"phase": "running", "round": started}
        last = now if heard is None else heard
        return head.step(
            now, [seen(0, now, **both | (first or {})), seen(1, last, **both | (second or {}))]
        )

    return step


def test_two_live_claims_to_one_rank_end_the_job_and_a_dead_one_is_replaced():
    clash = coordinator().step(9, [seen(0, 9), seen(1, 9), seen(1, 9, first=5, host="x")])
    assert "rank 1: one on b and one on x" in clash.abort.headline
    head = coordinator()
    for now in (9, 40):
        orders = head.step(now, [seen(0, now), seen(1, 4), seen(1, now, first=5, host="x")])
    assert orders.tokens == ["a", "x"] and not orders.abort


def test_a_different_node_count_is_refused():
    orders = coordinator().step(0, [seen(0, 0), seen(2, 0, nnodes=3)])
    assert "2 on node 0, 3 on node 2 (c)" in orders.abort.headline


def test_a_missing_node_is_named_with_its_host():
    orders = coordinator(hosts=("a", "gpu-2")).step(0, [seen(0, 0, out_of_patience=True)])
    assert orders.abort.headline.startswith("node 1 (gpu-2) did not join")


def test_time_spent_waiting_for_a_compile_on_another_node_does_not_count():
    step = running()
    assert not step(500, {"waited": 500}, {"busy": "rank 1 is compiling", "working": True}).halt
    assert not step(599, {"waited": 599}).halt
    assert step(601, {"waited": 601}).halt == "hang"


def test_a_compile_that_does_no_work_is_a_hang_in_the_end():
    step, compiling = running(), {"busy": "rank 1 is compiling"}
    halts = [step(now, {"waited": now}, compiling).halt for now in range(0, 400, 50)]
    assert halts == [""] * 6 + ["hang"] * 2


def test_the_scripts_longer_time_out_holds():
    step = running()
    assert not step(1, {"asked_timeout": 7200}).halt
    assert not step(7000, {"waited": 7000}).halt
    assert step(7300, {"waited": 7300}).halt == "hang"


def test_ranks_that_are_all_in_their_own_code_are_named_and_live(capsys):
    step = running()
    states = [{"collectives": 5, "places": [(n, "idle at train.py:7")]} for n in range(2)]
    assert not any(step(now, *states).halt for now in range(1, 500, 10))
    assert capsys.readouterr().err.count("ranks 0-1 are idle at train.py:7") == 3


def test_a_lost_node_is_the_cause_and_not_the_errors_that_it_causes():
    step = running()
    ended = {
        "phase": "ended",
        "trouble": "echo",
        "ends": [RankEnd(0, "a", "exception", 1, 1, message=ECHO)],
    }
    assert not step(10, ended, heard=1).decided
    assert step(32, ended, heard=1).cause.headline.startswith("node 1 (b) was lost")


def test_the_cause_does_not_depend_on_which_failure_was_seen_first():
    for times in itertools.permutations(range(3)):
        ends = [RankEnd(r, "a", "exception", 1, times[r], message=ECHO) for r in (0, 1)]
        cause = explain_failure([*ends, RankEnd(2, "a", "signal", 137, times[2])])
        assert (cause.rank, cause.others) == (2, "ranks 0-1: lost the connection as a result")


def test_a_failed_download_is_no_echo():
    message = "ConnectionResetError: [Errno 104] Connection reset by peer"
    assert not RankEnd(0, "a", "exception", 1, 0, message=message).is_echo


def test_when_all_ranks_wait_the_odd_one_is_blamed():
    ends = [RankEnd(r, "a", "halted", 0, 0, "train", waited=9, collectives=7) for r in range(4)]
    for odd in (replace(ends[2], location="evaluate"), replace(ends[2], collectives=6)):
        cause = explain_hang([*ends[:2], odd, ends[3]], 5)
        assert (cause.rank, cause.others) == (2, "ranks 0-1, 3 waited at train")


def test_a_signal_sent_to_all_nodes_is_passed_on_once_and_two_sigterms_do_not_kill():
    signals = Signals()
    signals.adopt(0, False, {"SIGUSR1": 1})
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM):
        signals.receive(number)
    assert (signals.counts, signals.stop, signals.kill) == ({"SIGUSR1": 1}, signal.SIGTERM, False)


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_an_unfinished_nccl_collective_is_a_wait(backend, monkeypatch):
    status = {"last_enqueued_collective": "8", "last_completed_collective": "7"}
    dumps = {backend: {"pg_status": {"0": status}}, collectives.GLOO: {}}
    monkeypatch.setattr(collectives, "_backends", lambda: set(dumps))
    monkeypatch.setattr(collectives, "_read", lambda recorder, entries: dumps[recorder])
    counted = collectives.Collectives()
    assert counted.refresh() and not counted.refresh() and counted.unfinished()
    status["last_completed_collective"] = "8"
    assert counted.refresh() and not counted.unfinished()


def test_what_is_not_a_run_or_is_too_new_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, problem in ((None, "There is no run"), (tmp_path, "not a run directory")):
        with pytest.raises(Refusal, match=problem):
            RunDirectory.open(path)
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(Refusal, match="Upgrade"):
        RunDirectory.open(tmp_path)
