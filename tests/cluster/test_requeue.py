"""Who requeues a pre-empted job, where the test cluster has no such Slurm: it keeps no accounts."""

import pytest

from launcher.cluster.slurm import requeue


@pytest.mark.parametrize(
    ("version", "kind", "cluster", "own", "automatic"),
    [
        ("23.11.4", "partition_prio", "REQUEUE", "REQUEUE", False),
        ("24.05.0", "partition_prio", "CANCEL", "REQUEUE", True),
        ("25.05.1", "partition_prio", "REQUEUE", "CANCEL", False),
        ("24.11.5", "qos", "GANG,REQUEUE", "cluster", True),
        ("24.11.5", "qos", "CANCEL", "cluster", False),
        ("24.11.5", "qos", "CANCEL", "requeue", True),
        ("24.11.5", "qos", "REQUEUE", "cancel", False),
    ],
)
def test_slurm_is_not_asked_for_a_requeue_that_it_makes(
    tmp_path, monkeypatch, version, kind, cluster, own, automatic
):
    config = f"PreemptMode   = {cluster}\nPreemptType   = preempt/{kind}\nSLURM_VERSION = {version}"
    programs = {
        "scontrol": f'case "$*" in "show config") echo "{config}";; '
        f'"show partition low") echo "OverTimeLimit=NONE PreemptMode={own}";; esac',
        "sacctmgr": f'case "$*" in *name=cheap*) echo {own};; esac',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_PARTITION", "low")
    monkeypatch.setenv("SLURM_JOB_QOS", "cheap")
    assert requeue.is_automatic() == automatic
