"""Output, a failing disk, and other jobs on the machine."""

import fcntl
import json
import os
import select
import struct
import subprocess
import termios

import psutil


def test_ranks_are_ordinary_processes_on_loopback_and_two_jobs_share_nothing(start):
    script = """
        import json, torch, torch.distributed as dist
        if __name__ == "__main__":
            name = os.environ["NAME"]
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            dist.init_process_group("gloo")
            if name == "b" and RANK == 0:
                options = {"num_workers": 1, "multiprocessing_context": "spawn"}
                assert sum(torch.utils.data.DataLoader(range(4), **options)) == 6
            print(json.dumps({k: os.environ[k] for k in ("MASTER_PORT", "MYLAUNCH_RUN_DIR")}))
            mark(name)
            wait_for("go")
            dist.barrier()
    """
    a, b = (start(script, env={"NAME": name}, run_dir=None) for name in "ab")
    a.until_marked("a-0", "a-1")
    b.until_marked("b-0", "b-1")
    sockets = [c for p in a.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert len(sockets) >= 3 and {c.laddr.ip for c in sockets} <= {"127.0.0.1", "::1"}
    first, second = (json.loads(job.stdout.splitlines()[0]) for job in (a, b))
    assert not set(first.values()) & set(second.values())

    intruder = start("", run_dir=first["MYLAUNCH_RUN_DIR"])
    intruder.ends_with(2)
    assert "Another job is running" in intruder.stderr and intruder.cause() is None
    a.process.terminate()
    a.ends_with(143)
    (b.folder / "go").touch()
    b.ends_with(0)


def test_lines_stay_whole_and_logs_hold_everything(start):
    job = start("""
        for i in range(2000):
            for piece in (f"{RANK}:", f"{i}", "\\n"):
                sys.stdout.write(piece)
        sys.stderr.write("\\r10%\\r100%\\nno newline")
    """)
    job.ends_with(0)
    for rank in (0, 1):
        lines = [f"{rank}:{i}" for i in range(2000)]
        assert [line for line in job.stdout.splitlines() if line.startswith(f"{rank}:")] == lines
        assert job.log(rank, name="stdout.log").splitlines() == lines
    assert len(job.stdout.splitlines()) == 4000
    assert "[rank 1] 100%\n" in job.stderr and "[rank 1] no newline" in job.stderr


def test_a_progress_bar_draws_on_a_terminal(start):
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 111, 0, 0))
    job = start(
        """
        sys.stderr.write(f"\\rrank {RANK} at half of {os.get_terminal_size(2).columns}")
        wait_for("go")
        sys.stderr.write(f"\\rrank {RANK} done\\n")
        """,
        popen={"stdout": theirs, "stderr": theirs},
    )
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    job.until(lambda: shows(b"\rrank 0 at half of 111"))
    (job.folder / "go").touch()
    job.ends_with(0)
    assert shows(b"[rank 1] rank 1 done") and not shows(b"rank 1 at half")
    os.close(ours)
    os.close(theirs)


def test_a_gigabyte_on_a_full_disk_neither_grows_nor_stops_the_launcher(start):
    job = start(
        """
        mark("ready")
        wait_for("go")
        for _ in range(512):
            sys.stdout.write("x" * (1 << 20))
        mark("printed")
        wait_for("end")
        if RANK == 1:
            raise ValueError("still told")
        """,
        # Writes beyond a megabyte fail, as on a full disk.
        prefix=["sh", "-c", 'ulimit -f 2048; exec "$@"', "sh"],
        popen={"stdout": subprocess.DEVNULL},
    )
    job.until_marked("ready-0", "ready-1")
    ours = [psutil.Process(job.process.pid), job.agent]
    before = sum(process.memory_info().rss for process in ours)
    (job.folder / "go").touch()
    job.until_marked("printed-0", "printed-1")
    assert sum(process.memory_info().rss for process in ours) - before < 100 << 20
    (job.folder / "end").touch()
    job.ends_with(1)
    assert job.stderr.count("cannot write") == 1 and "ValueError: still told" in job.stderr


def test_an_unwritable_run_directory_and_a_closed_stdout_cost_a_line_each(start):
    # Permissions would not stop root.
    (start.folder / "file").touch()
    script = "[print('line') for _ in range(50000)]; mark('trained')"
    job = start(script, run_dir="file/run", popen={"stdout": subprocess.PIPE})
    job.process.stdout.close()
    job.ends_with(0)
    job.until_marked("trained-0", "trained-1")
    assert job.stderr.count("warning: cannot write to stdout") == 1
    assert job.stderr.count(f"warning: cannot write {job.run_dir}") == 1

    job = start(script, prefix=["sh", "-c", 'exec "$@" >&-', "sh"])
    job.ends_with(0)
    assert "stdout is closed" in job.stderr
    assert job.log(1, name="stdout.log") == "line\n" * 50000


def test_a_dry_run_starts_nothing_and_shows_no_secret(start):
    job = start("mark('ran')", "--dry-run", "--set", "launch.env.TOKEN=hunter2")
    job.ends_with(0)
    assert "RANK=1 LOCAL_RANK=1" in job.stdout and "TOKEN=" in job.stdout
    assert "hunter2" not in job.stdout + job.stderr
    assert not job.run_dir.exists() and not list(job.folder.glob("ran-*"))
