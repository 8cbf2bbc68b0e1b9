"""Stopping a job, pre-empting it, and killing its launcher."""

import os
import signal
import time
from pathlib import Path

import pytest

SAVES = """
    def save(number, frame):
        time.sleep(0.5)
        mark(f"saved{number}")
        sys.exit(0)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, save)
    try:
        mark("ready")
        time.sleep(600)
    except KeyboardInterrupt:
        mark("saved2")
        raise
"""
# Holds the GIL in the end, so that no thread of the rank could do the cleaning up.
HAS_CHILDREN = """
    import multiprocessing, re, subprocess
    from multiprocessing import shared_memory
    if __name__ == "__main__":
        multiprocessing.util.get_temp_dir()
        multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,)).start()
        subprocess.Popen(["sleep", "600"])
        if "DETACH" in os.environ:
            subprocess.Popen(["sh", "-c", "sleep 600 &"], start_new_session=True)
            store = f"{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
            names = [f"deepspeed_allreduce_buffer_{os.getuid()}_{store}_{RANK}"]
            names.append(f"torch_{os.getpid()}_1_0")
            for name in names:
                Path("/dev/shm", name).touch()
            Path(f"shm-{RANK}").write_text(" ".join(names))
        mark("ready")
        re.match("(a+)+$", "a" * 80 + "b")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_ranks_get_a_stop_signal_and_time_to_save(start, number):
    # The tests themselves may run under nohup, which the job would inherit and honour.
    job = start(SAVES, prefix=["env", "--default-signal=HUP"], max_restarts=2)
    job.until_marked("ready-0", "ready-1")
    job.process.send_signal(number)
    job.ends_with(128 + number)
    job.until_marked(f"saved{number}-0", f"saved{number}-1")
    assert job.stderr.endswith(f"mylaunch: stopped by {number.name}\n")
    assert job.run.attempts() == [0]


def test_a_second_ctrl_c_kills_at_once(start):
    job = start(
        "signal.signal(signal.SIGINT, signal.SIG_IGN); mark('ready'); time.sleep(600)", grace=600
    )
    job.until_marked("ready-0", "ready-1")
    job.process.send_signal(signal.SIGINT)
    job.until_said("Ctrl-C again")
    time.sleep(0.1)
    job.process.send_signal(signal.SIGINT)
    job.ends_with(130)
    assert "ranks 0-1: killed" in job.stderr


def test_the_grace_runs_out_and_a_failed_save_is_told(start):
    job = start(
        """
        def save(*_): raise OSError("no room for the checkpoint")
        signal.signal(signal.SIGTERM, save if RANK else signal.SIG_IGN)
        mark("ready")
        time.sleep(600)
        """,
        grace=2,
    )
    job.until_marked("ready-0", "ready-1")
    job.process.terminate()
    job.ends_with(143)
    assert (job.cause().rank, job.cause().message) == (1, "OSError: no room for the checkpoint")


def test_a_stop_before_the_ranks_start(start):
    job = start("time.sleep(600)")
    job.until(job.temp_files)
    job.process.send_signal(signal.SIGINT)
    job.ends_with(130)


def test_sigusr1_reaches_a_script_once_it_has_a_handler_and_nohup_holds(start):
    job = start(
        """
        mark("started")
        wait_for("go")
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: (heard.append(1), mark(f"heard{len(heard)}")))
        wait_for("end")
        sys.exit(40 + len(heard))
        """,
        prefix=["nohup"],
        max_restarts=1,
    )
    job.until_marked("started-0", "started-1")
    job.process.send_signal(signal.SIGHUP)
    job.process.send_signal(signal.SIGUSR1)
    job.until_said("SIGUSR1 is held back from ranks 0-1")
    (job.folder / "go").touch()
    job.until_marked("heard1-0", "heard1-1")
    job.process.send_signal(signal.SIGUSR1)
    job.until_marked("heard2-0", "heard2-1")
    (job.folder / "end").touch()
    job.ends_with(42)
    assert job.run.attempts() == [0]


@pytest.mark.parametrize("victim", ["front", "agent"])
def test_sigkill_of_one_of_our_processes_leaves_nothing(start, victim):
    job = start(HAS_CHILDREN, env={"DETACH": 1})
    job.until_marked("ready-0", "ready-1")
    names = [name for file in job.folder.glob("shm-*") for name in file.read_text().split()]
    os.kill(job.process.pid if victim == "front" else job.agent.pid, signal.SIGKILL)
    job.is_gone_within(10)
    assert len(names) == 4 and not [name for name in names if Path("/dev/shm", name).exists()]
    assert not job.temp_files()
    assert (job.cause().kind, job.cause().status) == ("launcher", 137)


def test_sigkill_of_both_leaves_no_process(start):
    job = start(HAS_CHILDREN)
    job.until_marked("ready-0", "ready-1")
    agent = job.agent
    agent.suspend()
    job.process.kill()
    agent.kill()
    job.is_gone_within(10)


def test_a_stop_does_not_wait_for_ranks_that_wait_for_a_dead_one(start):
    job = start(
        """
        if RANK:
            signal.signal(signal.SIGTERM, lambda *_: None)
        if RANK == 1:
            import torch.distributed as dist
            mark("ready")
            dist.init_process_group("gloo")
        if RANK == 2:
            sys.modules["_mylaunch.supervision.in_rank"].script_ended()
        mark("ready")
        time.sleep(600)
        """,
        nproc_per_node=3,
        grace=600,
    )
    job.until_marked("ready-0", "ready-1", "ready-2")
    job.process.terminate()
    job.ends_with(143)
    assert job.cause().others == "rank 1: killed before exiting"
