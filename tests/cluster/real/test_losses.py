import re
import shlex

import pytest

from tests.support import MYLAUNCH, ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]
STEPS = 3


def train(name, *flags):
    config = ["--config", ROOT / "configs" / "z3_compile.yaml", "--set=dynamo.backend=aot_eager"]
    script = [ROOT / "train.py", f"--steps={STEPS}", f"--output={name}", "--length=32"]
    # Both nodes would take all the cores of the one machine.
    return ["env", "OMP_NUM_THREADS=1", *MYLAUNCH, *config, *flags, *script]


def losses(*jobs):
    for job in jobs:
        assert job.wait(600) == 0, job.output
    assert "aot_eager" in jobs[0].output
    by_step = dict(re.findall(r"^step (\d+) loss (\S+)", jobs[0].output, re.MULTILINE))
    return [float(loss) for loss in by_step.values()]


def test_two_nodes_have_the_losses_of_one_by_hand_by_slurm_and_by_ssh(site):
    alone = losses(site.start(*train("alone", "--nproc-per-node=2"), on="node0"))
    assert len(set(alone)) == STEPS
    same = pytest.approx(alone, abs=1e-5)

    flags = ["--nproc-per-node=1", "--nnodes=2", "--rdzv-endpoint=node0:29500"]
    second = site.start(*train("hand", *flags, "--node-rank=1"), on="node1")
    first = site.start(*train("hand", *flags, "--node-rank=0"), on="node0")
    assert losses(first, second) == same

    command = shlex.join(map(str, train("slurm", "--nproc-per-node=1")))
    by_slurm = site.start("salloc", "--nodes=2", "sh", "-c", command)
    assert losses(by_slurm) == same
    assert "rank 0 of 2 on node0" in by_slurm.output

    by_ssh = site.start(*train("ssh", *site.hostfile()))
    assert losses(by_ssh) == same
    assert "rank 0 of 2 on node0" in by_ssh.output
    site.assert_nothing_is_left()
