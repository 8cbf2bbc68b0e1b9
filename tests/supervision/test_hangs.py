"""The watchdog ends a job whose ranks wait for one another, and no other."""

import subprocess
import sys
import textwrap
import time
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.support import ROOT


@pytest.mark.long
@pytest.mark.newest
def test_the_rank_that_differs_is_shown(start):
    job = start(
        """
        import ctypes, torch, torch.distributed as dist
        def read_data(): time.sleep(600)
        def hold_the_gil(): list(map(ctypes.PyDLL(None).sleep, [600] * 9))
        def suspend(): os.kill(os.getpid(), signal.SIGSTOP)
        def gather():
            work = dist.all_reduce(torch.ones(1), async_op=True)
            while not work.is_completed():  # like NCCL: Python is not inside the collective
                time.sleep(0.01)
        def receive(): dist.irecv(torch.ones(1), 1).wait()
        def leave():
            import threading
            threading.Thread(target=read_data).start()
            sys.exit()
        if ATTEMPT == 0 and RANK == 1:
            wait_for("never")
        if ATTEMPT:
            mark(f"imported{ATTEMPT}")
            wait_for(f"imported{ATTEMPT}-{1 - RANK}")
        dist.init_process_group("gloo")
        dist.barrier()
        if RANK == 1:
            [None, read_data, hold_the_gil, suspend, leave][ATTEMPT]()
        [None, gather, receive, dist.barrier, dist.barrier][ATTEMPT]()
        """,
        timeout=1.5,
        grace=0.5,
        max_restarts=4,
    )
    job.ends_with(1)
    causes = [job.cause(attempt) for attempt in range(5)]
    assert [(c.kind, c.rank) for c in causes] == [("hang", 1)] * 4 + [("early-exit", 1)]
    assert "launch.timeout" in causes[0].headline
    assert job.line_of("init_process_group") in causes[0].others
    for cause, stuck_in in zip(causes[1:], ("read_data", "hold_the_gil"), strict=False):
        assert cause.location == f"{job.line_of(f'def {stuck_in}')} in {stuck_in}"
    assert "in gather" in causes[1].others and "in receive" in causes[2].others
    assert "suspended" in causes[3].hint
    assert "in gather" in job.log(0, 1)


@pytest.mark.long
def test_compiling_building_and_long_work_of_all_ranks_are_not_hangs(start):
    job = start(
        """
        from datetime import timedelta
        busy = sys.modules["_mylaunch.supervision.in_rank"].busy
        with busy("importing"):
            import torch, torch._dynamo, torch.distributed as dist
            from torch.utils.file_baton import FileBaton
        LONG = 4
        dist.init_process_group("gloo", timeout=timedelta(seconds=1))
        group = dist.new_group(timeout=timedelta(seconds=1))

        def slow_backend(graph, inputs):
            time.sleep(LONG)
            return graph
        if RANK == 1:
            torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))
        dist.barrier(group)

        if RANK == 0:
            import threading
            held = FileBaton("lock")
            assert held.try_acquire()
            threading.Timer(LONG, held.release).start()
            FileBaton("lock").wait()
        dist.barrier()

        # Gloo's threads finish these out of order.
        works = [dist.all_reduce(torch.ones(n), async_op=True) for n in (20_000_000, 1)]
        for work in works:
            work.wait()
        time.sleep(LONG)

        # One rank works alone: with the processor, with the disk, and through a remote service.
        def compute():
            end = time.monotonic() + LONG
            while time.monotonic() < end: pass
        def write():
            end = time.monotonic() + LONG
            while time.monotonic() < end: Path("part").write_text("x"); time.sleep(0.2)
        def call():
            for number in range(LONG * 5): time.sleep(0.2)
        for work in compute, write, call:
            if RANK == 1:
                work()
            dist.barrier()

        # Rank 0 starts a collective early, and does not wait for it.
        early = None if RANK else dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(LONG)
        (early or dist.all_reduce(torch.ones(1), async_op=True)).wait()

        # The whole job is paused while rank 0 waits.
        if RANK == 1:
            mark("pause")
            wait_for("continued")
        dist.barrier()

        # Rank 0 is nearly always inside recv, but never in the same one for long.
        for _ in range(LONG * 10):
            if RANK == 1:
                time.sleep(0.1)
            (dist.send if RANK else dist.recv)(torch.ones(1), 1 - RANK)
        dist.destroy_process_group()
        time.sleep(LONG * (1 - RANK))
        """,
        timeout=3,
    )
    job.until_marked("pause-1")
    processes = job.processes()
    for action, seconds in ("suspend", 4), ("resume", 0):
        for process in processes:
            getattr(process, action)()
        time.sleep(seconds)
    (job.folder / "continued").touch()
    job.ends_with(0)
    assert "rank 1 is compiling" in job.stderr


@pytest.mark.long
@pytest.mark.parametrize("recorder", [None, 0], ids=["seen", "unseen"])
@pytest.mark.newest
def test_a_rank_that_spins_ends_the_job_at_the_hard_timeout(start, recorder):
    job = start(
        """
        import torch, torch.distributed as dist
        def on_a_stuck_kernel():
            while True: pass
        mark("imported")
        wait_for(f"imported-{1 - RANK}")
        dist.init_process_group("gloo")
        print(dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds())
        dist.barrier()
        if RANK == 1 or "TORCH_FR_BUFFER_SIZE" in os.environ:
            on_a_stuck_kernel()
        dist.barrier()
        """,
        env={"TORCH_FR_BUFFER_SIZE": recorder},
        timeout=2,
        hard_timeout=6,
        grace=0.5,
    )
    job.ends_with(1)
    cause = job.cause()
    assert cause.kind == "hang" and "launch.hard_timeout (6 s)" in cause.headline
    assert f"working at {job.line_of('while True')} in on_a_stuck_kernel" in cause.message
    assert recorder == 0 or (cause.rank == 1 and "rank 0 is waiting at" in cause.message)
    expected = 6 if recorder == 0 else 24 * 24 * 3600
    assert float(job.stdout.split()[0]) == pytest.approx(expected)


@pytest.mark.long
def test_ranks_that_each_get_on_by_themselves_outlive_the_hard_timeout(start):
    job = start(
        """
        import torch, torch.distributed as dist
        mark("imported")
        wait_for(f"imported-{1 - RANK}")
        dist.init_process_group("gloo")
        dist.barrier()
        for number in range(80):
            time.sleep(0.1)
        """,
        timeout=2,
        hard_timeout=4,
    )
    job.ends_with(0)


@pytest.mark.skipif(Version(version("torch")) < Version("2.15"), reason="make test-newest runs it")
@pytest.mark.newest
def test_a_backend_with_a_recorder_of_its_own_is_read():
    """As nccl2 has from torch 2.15 on. That needs a GPU, so the fake backend gets its hook."""
    script = """
        import torch, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from launcher.supervision.in_rank.collectives import Collectives

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        hook = torch._C._distributed_c10d.FlightRecorderHook.attach(dist.group.WORLD, [0, 1])
        watch = Collectives()
        for _ in range(3):
            dist.all_reduce(torch.ones(1))
            print(watch.refresh(), watch.refresh())
        """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.stdout.split() == ["True", "False"] * 3, done.stderr
