import re
import shlex
from pathlib import Path

import pytest

from scripts.testcluster.hosts import run, wait_for
from tests.cluster.probing import AWKWARD, PROBE, layout, probes
from tests.support import MYLAUNCH, ROOT

pytestmark = pytest.mark.cluster
COUNTING = ROOT / "scripts" / "soak" / "counting.py"


class Queued:
    def __init__(self, site, *arguments):
        said = site.run(*MYLAUNCH, "submit", *arguments)
        self.id = re.search(r"Submitted batch job (\d+)", said)[1]
        self.log = Path(re.search(r"Log: (.*)", said)[1])

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def field(self, code):
        return run("squeue", "--noheader", "--states=all", f"--jobs={self.id}", f"-o{code}")[:-1]

    def wait_for(self, text, count=1):
        wait_for(lambda: self.output.count(text) >= count, f"{text!r} in {self.log}")

    def wait(self):
        active = ("PENDING", "RUNNING", "COMPLETING")
        wait_for(lambda: self.field("%T") not in active, "the job to end")
        return self.field("%T")


def test_srun_needs_no_flag_with_a_task_per_node_or_per_gpu(site):
    # A file made for node 0 of another cluster; both steps run at once, in one allocation.
    config = site.config(launch={"nnodes": 5, "node_rank": 0, "rdzv_endpoint": "old-head:29500"})
    command = shlex.join(map(str, [*MYLAUNCH, *config, PROBE]))
    steps = (
        f"srun --overlap -N2 -n2 --ntasks-per-node=1 {command} >per-node.log 2>&1 & "
        f"srun --overlap --wait=1 -N2 -n3 {command} >per-gpu.log 2>&1 && wait $!"
    )
    site.run("salloc", "-N2", "-n3", "sh", "-c", steps)
    per_node, per_gpu = ((site.folder / f"per-{unit}.log").read_text() for unit in ("node", "gpu"))
    assert layout(per_node) == ["node0", "node1"]
    assert layout(per_gpu) == ["node0", "node0", "node1"]
    assert len(re.findall(r"launch.nnodes: 2 \(Slurm job \d+\) overrides 5", per_node)) == 1


def test_plain_mylaunch_in_a_batch_script_uses_all_nodes(site):
    config = site.config({"FAIL": "1", "WAIT": "1"})
    command = shlex.join(map(str, [*MYLAUNCH, *config, PROBE, *AWKWARD]))
    (site.folder / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -N2 -o batch.log\n{command}\n")
    site.run("sbatch", "--wait", "job.sh", status=255)
    output = (site.folder / "batch.log").read_text()
    assert probes(output)[-1]["argv"] == AWKWARD
    assert "rank 1 on node1" in output
    site.assert_nothing_is_left()


def test_submit_freezes_the_config_keeps_text_and_scancel_lets_ranks_save(site):
    name, value = """a "b" 'c' $d; #e \\f""", " ".join(AWKWARD)
    slurm = {"job_name": name, "output": "my logs/%j.out", "hold": True, "export": "NONE"}
    launch = {"nnodes": 2, "max_requeues": 1}
    job = Queued(
        site, *site.config({"WAIT": "1", "PROBE_V": value}, launch, slurm=slurm), PROBE, *AWKWARD
    )
    (site.folder / "job.yaml").write_text("broken: [")
    assert job.field("%j") == name
    run("scontrol", "release", job.id)
    job.wait_for("probe {", 2)
    assert layout(job.output) == ["node0", "node1"]
    assert [(p["argv"], p["PROBE_V"]) for p in probes(job.output)] == [(AWKWARD, value)] * 2

    run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    assert job.output.count("saved after SIGTERM") == 2, job.output
    site.assert_nothing_is_left()


def test_what_slurm_rejects_is_a_refusal(site):
    config = site.config(slurm={"partition": "nowhere"})
    assert "invalid partition" in site.run(*MYLAUNCH, "submit", *config, PROBE, status=2).lower()


def test_a_job_saves_before_its_time_limit_resumes_and_is_requeued_only_so_often(site):
    # Slurm looks at time limits every 30 s, and warns up to 30 s early: here, at its first look.
    config = site.config(launch={"nnodes": 2, "max_requeues": 1, "grace": 5}, slurm={"time": 1})
    job = Queued(site, *config, COUNTING, "--steps=100000", "--save-every=100000", "--output=out")
    job.wait_for("requeueing job")
    job.wait_for("starts again")
    before = job.output.count(" loss ")
    job.wait_for(" loss ", before + 1)
    run("scancel", "--batch", "--signal=USR1", job.id)
    assert job.wait() == "FAILED"
    assert "launch.max_requeues (1) is used up" in job.output
    steps = [int(step) for step in re.findall(r"^step (\d+) loss", job.output, re.MULTILINE)]
    assert 0 < before < len(steps)
    assert steps == list(range(1, len(steps) + 1))
    site.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("partition", "ends"), [("main", ["COMPLETED"]), ("cancels", ["COMPLETED", "PREEMPTED"])]
)
def test_a_preempted_job_saves_and_comes_back_once(site, partition, ends):
    launch = {"nnodes": 2, "max_requeues": 2}
    job = Queued(site, *site.config({"WAIT": "1"}, launch, slurm={"partition": partition}), PROBE)
    job.wait_for("probe {", 2)
    site.run("srun", "--partition=urgent", "--exclusive", "-N2", "touch", "go")
    assert job.wait() in ends
    assert job.output.count("saved after SIGTERM") == 2
    assert len(probes(job.output)) == 4


def test_a_killed_node_is_named_and_leaves_no_process(site):
    config = site.config({"WAIT": "1"}, {"timeout": 10, "grace": 2})
    job = site.start("srun", "-N2", "--wait=2", *MYLAUNCH, *config, PROBE)
    job.wait_for_probes(2)
    site.cluster.kill("node1")
    assert job.wait() != 0
    assert "node 1 (node1) was lost" in job.output
    site.assert_nothing_is_left()
