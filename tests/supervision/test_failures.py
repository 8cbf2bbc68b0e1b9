"""A rank fails. Each restart of a job is another case, which saves starting a launcher for it."""

import re
import subprocess

import pytest

from launcher.runs.cause import exit_status
from tests.support import MYLAUNCH


def test_the_first_failure_is_told_once_and_the_echoes_are_folded(start):
    job = start(
        """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        def load_batch():
            raise ValueError("no such column")
        def step():
            if ATTEMPT == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if ATTEMPT == 1:
                sys.exit(0)
            try:
                sys.exit(7) if ATTEMPT == 2 else load_batch()
            finally:
                dist.destroy_process_group()
                time.sleep(0.5)
        dist.barrier()
        if RANK == 1:
            step()
        dist.barrier()
        """,
        max_restarts=3,
    )
    job.ends_with(1)
    killed, early, exited, raised = map(job.cause, range(4))
    assert (killed.rank, killed.status) == (1, 137)
    assert "SIGKILL" in killed.headline and "memory" in killed.hint
    assert (early.kind, early.rank) == ("early-exit", 1)
    assert early.location == f"{job.line_of('sys.exit(0)')} in step"
    assert (exited.rank, exited.status) == (1, 7)
    assert raised.location == f"{job.line_of('raise ValueError')} in load_batch"
    assert raised.message == "ValueError: no such column"
    assert raised.others == "rank 0: lost the connection as a result"
    assert raised.host in raised.headline

    told = "".join(f"mylaunch: {line}\n" for line in raised.render().splitlines())
    assert job.stderr.endswith(told) and told.count("\n") < 12
    assert "by peer" not in job.stderr
    assert raised.log == str(job.run.rank_dir(1, 3) / "stderr.log")
    assert "Traceback" in job.log(1, 3) and "by peer" in job.log(0, 3)
    report = subprocess.run([*MYLAUNCH, "report", job.run_dir], capture_output=True, text=True)
    assert raised.headline in report.stdout and raised.message in report.stdout


def test_crashes_of_every_kind_are_restarted_until_one_is_a_config_error(start):
    job = start(
        """
        import argparse, ctypes, threading
        def segfault(): ctypes.string_at(0)
        def abort(): os.write(2, b"assertion failed in C\\n"); os.abort()
        def exhaust():
            sys.excepthook = lambda *_: mark("tracker")
            bytearray(1 << 60)
        def vanish(): os._exit(9)
        def complain(): sys.exit("no data found")
        def outlived():
            threading.Thread(target=time.sleep, args=(600,)).start()
            raise KeyError("x") from OSError("disk")
        def misused(): argparse.ArgumentParser().parse_args(["--typo"])
        print("attempt", ATTEMPT)
        if RANK == 1:
            [segfault, abort, exhaust, vanish, complain, outlived, misused][ATTEMPT]()
        time.sleep(600)
        """,
        max_restarts=20,
        grace=1,
    )
    job.ends_with(2)
    causes = [job.cause(attempt) for attempt in job.run.attempts()]
    assert [cause.status for cause in causes] == [139, 134, 1, 9, 1, 1, 2]
    assert {cause.rank for cause in causes} == {1}
    segfault, abort, exhaust, _, complain, outlived, misused = causes
    assert "SIGSEGV" in segfault.headline and not segfault.hint
    assert segfault.location == f"{job.line_of('def segfault')} in segfault"
    assert "assertion failed in C" in abort.message
    assert "out of memory" in exhaust.hint
    assert (job.folder / "tracker-1").exists() and "MemoryError" in job.log(1, 2)
    assert complain.message == "no data found"
    assert outlived.message == "KeyError: 'x'\nafter OSError: disk"
    assert "unrecognized arguments: --typo" in misused.message
    assert [job.log(1, n, "stdout.log") for n in range(7)] == [f"attempt {n}\n" for n in range(7)]
    assert len(re.findall(r"restart \d of 20: .* resume", job.stderr)) == 6


def test_a_refusal_is_shown_once_and_not_retried_and_a_run_directory_can_be_reused(start):
    refuse = 'raise sys.modules["_mylaunch.errors"].Refusal("two values for one key")'
    job = start(refuse, max_restarts=3)
    job.ends_with(2)
    assert job.stderr.count("mylaunch:   two values for one key") == 1
    assert job.run.attempts() == [0]

    job = start("assert ATTEMPT == 0", "--set", "launch.env.TOKEN=hunter2")
    job.ends_with(0)
    assert (job.cause(0).kind, job.cause(), exit_status(job.run)) == ("refusal", None, 0)
    assert not [f for f in job.run_dir.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]


@pytest.mark.long
def test_a_group_forms_again_ten_times_out_of_ten(start):
    job = start(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(RANK + 1)
        dist.all_reduce(total)
        print("sum", int(total))
        dist.barrier()
        if ATTEMPT < 10 and RANK == ATTEMPT % 2:
            os._exit(3)
        dist.barrier()
        """,
        max_restarts=10,
    )
    job.ends_with(0)
    assert job.stdout.count("sum 3\n") == 22
    assert [job.cause(n).rank for n in range(10)] == [0, 1] * 5
