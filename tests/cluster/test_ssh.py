"""What needs no sshd. real/ has the rest."""

import pytest

from launcher.cluster.ssh import connection, fanout
from launcher.cluster.ssh.hostfile import Host, read_hostfile
from launcher.errors import Refusal
from tests.cluster.jobs import make_job
from tests.support import ROOT


@pytest.fixture
def hostfile(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes(
        b"\xef\xbb\xbf# all\r\n\r\na slots=8  # fast\r\nme@b.c\tslots=4\r\nfd00::1\r\n"
    )
    return path


def test_deepspeeds_format(hostfile):
    assert read_hostfile(hostfile) == [Host("a", 8), Host("me@b.c", 4), Host("fd00::1", None)]


def test_every_bad_line_is_named(hostfile):
    hostfile.write_text(
        "a slots=1\na slots=1\n-oProxyCommand=x\nb;c slots=1\nd slots=0\ne slots=x\n"
    )
    with pytest.raises(Refusal) as refusal:
        read_hostfile(hostfile)
    places = [problem.split(": ")[0] for problem in refusal.value.problems]
    assert places == [f"{hostfile}:{line}" for line in range(2, 7)]


def test_a_missing_or_empty_hostfile_is_not_one_node(hostfile):
    hostfile.write_text("# nobody\n")
    for path in (hostfile, hostfile.with_name("absent")):
        with pytest.raises(Refusal, match=path.name):
            read_hostfile(path)


def test_how_many_hosts_are_used(hostfile):
    def count(config=None, **flags):
        return len(fanout.choose_hosts(make_job(config, hostfile=str(hostfile), **flags)))

    assert (count(), count(nnodes=2), count({"launch": {"nnodes": 1}})) == (3, 2, 3)
    with pytest.raises(Refusal, match="lists 3 host"):
        count(nnodes=4)
    with pytest.raises(Refusal, match="Remove one"):
        fanout.run(make_job(hostfile=str(hostfile), node_rank=0), dry_run=True)


def test_a_dry_run_shows_the_commands_and_no_secret(hostfile, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret-1")
    job = make_job({"launch": {"env": {"KEY": "secret-2"}}}, hostfile=str(hostfile))
    assert fanout.run(job, dry_run=True) == 0
    shown = capsys.readouterr().out
    assert "node 1 (ranks: 4): ssh " in shown
    assert {"HF_TOKEN", "KEY"} <= set(shown.split())
    assert "secret-" not in shown


def test_the_docs_list_what_travels():
    page = (ROOT / "docs" / "clusters.md").read_text()
    listed = [
        *connection.TRAVELLING_NAMES,
        *(f"{prefix}*" for prefix in connection.TRAVELLING_PREFIXES),
    ]
    assert [name for name in listed if f"`{name}`" not in page] == []
    assert connection.travelling({"NCCL_DEBUG": "1", "DISPLAY": ":0"}) == {"NCCL_DEBUG": "1"}
