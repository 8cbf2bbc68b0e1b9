"""torch's build lock, with and without our patch, in processes that can be killed."""

import select
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.support import ROOT

# The module alone: importing all of torch would take seconds for each process.
BUILDER = """
import importlib.util, pathlib, sys
file = pathlib.Path(importlib.util.find_spec("torch").origin).parent / "utils/file_baton.py"
spec = importlib.util.spec_from_file_location("file_baton", file)
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
if sys.argv[2] == "patched":
    from launcher.runtime.seams import seams_of
    from launcher.supervision.in_rank import op_locks
    for seam in seams_of(op_locks):
        seam.apply(module)
baton = module.FileBaton(sys.argv[1])
print("asking", flush=True)
if baton.try_acquire():
    print("building", flush=True)
    sys.stdin.readline()
    baton.release()
else:
    baton.wait()
    print("loading", flush=True)
"""


@pytest.fixture
def builder(tmp_path):
    started = []

    def builder(kind):
        command = [sys.executable, "-c", BUILDER, tmp_path / "lock", kind]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        started.append(process := subprocess.Popen(command, cwd=ROOT, **pipes))
        assert process.stdout.readline() == b"asking\n"
        return process

    yield builder
    for process in started:
        process.kill()
        process.wait()


def still_waits(process):
    return not select.select([process.stdout], [], [], 1)[0]


@pytest.mark.parametrize("kind", ["patched", "plain"])
def test_a_live_lock_is_left_alone_and_a_stale_one_is_taken_by_one_waiter(builder, kind):
    killed = builder(kind)
    assert killed.stdout.readline() == b"building\n"
    waiters = [builder("patched"), builder("patched")]
    assert all(map(still_waits, waiters))
    killed.kill()
    (heir,) = select.select([waiter.stdout for waiter in waiters], [], [], 60)[0]
    assert heir.readline() == b"building\n"
    heir, other = sorted(waiters, key=lambda waiter: waiter.stdout is not heir)
    assert still_waits(other)
    heir.stdin.close()
    assert other.stdout.readline() == b"loading\n"


def test_torch_still_needs_the_patch(builder):
    killed = builder("plain")
    assert killed.stdout.readline() == b"building\n"
    killed.kill()
    assert still_waits(builder("plain"))


@pytest.mark.skipif(Version(version("torch")) >= Version("2.14"), reason="its builds use flock")
def test_a_real_build_outlasts_the_timeout_and_survives_a_kill_of_the_job_before(start):
    compiler = start.folder / "slow-c++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *" -c "*) echo $$ > "$STARTED"; sleep "$PAUSE";; esac\n'
        'exec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    (start.folder / "op.cpp").write_text("int answer() { return 42; }")
    script = """
        with sys.modules["_mylaunch.supervision.in_rank"].busy("importing"):
            import torch.distributed as dist
            from torch.utils.cpp_extension import load
        dist.init_process_group("gloo")
        if RANK == 1:
            load("op", ["op.cpp"], is_python_module=False)
        dist.barrier()
    """
    env = {"CXX": compiler, "TORCH_EXTENSIONS_DIR": start.folder, "STARTED": start.folder / "built"}
    killed = start(script, env={**env, "PAUSE": 600})
    killed.until_marked("built")
    killed.process.kill()
    killed.is_gone_within(10)
    job = start(script, env={**env, "PAUSE": 4}, timeout=2)
    job.ends_with(0)
    assert "a build that was killed" in job.stderr and "rank 1 is building an op" in job.stderr
