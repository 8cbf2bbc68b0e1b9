import contextlib
import signal

import psutil
import pytest

from tests.cluster.probing import AWKWARD, PROBE, layout, probes
from tests.support import MYLAUNCH

pytestmark = pytest.mark.cluster


def waiting_job(site, **launch):
    config = site.config({"WAIT": "1"}, launch)
    job = site.start(*MYLAUNCH, *config, *site.hostfile(), PROBE)
    job.wait_for_probes(2)
    return job


def test_text_arrives_unchanged_secrets_stay_hidden_and_ctrl_c_lets_ranks_save(site):
    value = "secret-in-config " + " ".join(AWKWARD)
    config = site.config({"WAIT": "1", "PROBE_GIVEN": value})
    hostfile = site.hostfile("# two hosts\r\n\r\nfirst slots=2  # an alias\r\nnode1 slots=1\r\n")
    shell = {"NCCL_PROBE": "secret-in-shell $x", "PROBE_UNLISTED": "stays"}
    job = site.start(*MYLAUNCH, *config, *hostfile, PROBE, *AWKWARD, env=shell)
    job.wait_for_probes(3)

    assert layout(job.output) == ["node0", "node0", "node1"]
    for probe in probes(job.output):
        assert probe["argv"] == AWKWARD
        assert (probe["PROBE_GIVEN"], probe["NCCL_PROBE"]) == (value, shell["NCCL_PROBE"])
        assert "PROBE_UNLISTED" not in probe
    assert "launch.nproc_per_node: 2 (the hostfile) overrides 1" in job.output
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            assert "secret-in" not in " ".join(process.cmdline())
    records = list(site.folder.glob("mylaunch-runs/**/*.json"))
    assert records
    assert not [file for file in records if "secret-in" in file.read_text()]

    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.output.count("saved after SIGINT") == 3
    assert "Traceback" not in job.output
    site.assert_nothing_is_left()


def test_bad_hosts_are_all_named_and_nothing_starts(site):
    hostfile = site.hostfile("node0 slots=1\nnowhere slots=1\nimpostor slots=1\n")
    output = site.run(*MYLAUNCH, *site.config(), *hostfile, PROBE, status=2)
    assert "Cannot reach nowhere" in output
    assert "Cannot reach impostor" in output
    assert "Host key verification failed" in output
    assert not probes(output)
    site.assert_nothing_is_left()


def test_a_failure_on_node_1_gives_its_status(site):
    config = site.config({"WAIT": "1", "FAIL": "1"})
    output = site.run(*MYLAUNCH, *config, *site.hostfile(), PROBE, status=255)
    assert "ssh session" not in output
    assert "mylaunch-ended" not in output
    assert "rank 1 on node1" in output
    site.assert_nothing_is_left()


def test_killing_the_local_launcher_ends_the_remote_ranks(site):
    waiting_job(site).process.kill()
    site.assert_nothing_is_left(within=20)


def test_a_cut_link_ends_both_sides(site):
    job = waiting_job(site)
    site.cluster.set_link("node1", up=False)
    assert job.wait() == 1
    assert "node 1 (node1) was lost" in job.output
    site.assert_nothing_is_left()


def test_a_killed_node_that_comes_back_joins_the_restart(site):
    job = waiting_job(site, max_restarts=1, timeout=10)
    site.cluster.kill("node1")
    site.cluster.boot("node1")
    job.wait_for_probes(4)
    (site.folder / "go").touch()
    assert job.wait() == 0
    assert layout(job.output) == ["node0", "node0", "node1", "node1"]
    site.assert_nothing_is_left()
