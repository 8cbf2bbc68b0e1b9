"""The cluster's keys and config files. Those that stand in for the machine's are bind mounts."""

import os
from pathlib import Path

from .hosts import ADDRESSES, NODES, run

SLURM = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
# The short expiry cuts the wait after a requeue from two minutes to a quarter of one.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MailProg=/bin/true
ReturnToService=2
NodeName=node[0-1] CPUs=8
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

SSHD = """\
AuthorizedKeysFile {folder}/user.key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
SetEnv TMPDIR={folder}/local
"""

SSH = """\
# A name that only ssh knows.
Host first
    HostName node0
# A host whose key is not the one on record.
Host impostor
    HostName node1
    HostKeyAlias node0
Host *
    IdentityFile {folder}/user.key
    UserKnownHostsFile {folder}/known_hosts
    StrictHostKeyChecking yes
"""


def configure(folder: Path) -> None:
    for name in ("state", "local"):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    for name in ("user", *NODES):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / f"{name}.key")
    known = (f"{node} {(folder / f'{node}.key.pub').read_text()}" for node in NODES)
    (folder / "known_hosts").write_text("".join(known))
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder))
    (folder / "sshd_config").write_text(SSHD.format(folder=folder))

    hosts = {"localhost": "127.0.0.1", **ADDRESSES}
    stand_ins = {
        "/etc/hosts": "".join(f"{address} {name}\n" for name, address in hosts.items()),
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        "/etc/ssh/ssh_config": SSH.format(folder=folder),
    }
    for target, text in stand_ins.items():
        source = folder / Path(target).name
        source.write_text(text)
        run("mount", "--bind", source, target)
    for hidden in (Path("/run"), Path("~root/.ssh").expanduser()):
        if hidden.is_dir():
            run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", hidden)
    Path("/run/sshd").mkdir()
