"""The cluster's keys and config files. Those that stand in for the machine's are bind mounts."""

import os
import shutil
import stat
from pathlib import Path

from . import newer_slurm
from .hosts import ADDRESSES, NODES, run

GPUS = 2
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
GresTypes=gpu
NodeName=node[0-1] CPUs=8 Gres=gpu:{gpus}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=cancels Nodes=ALL PriorityTier=1 GraceTime=60 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

SSHD = """\
AuthorizedKeysFile {folder}/user.key.pub
PidFile none
Port 22
Port 2200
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


def _configure_slurm(folder: Path) -> None:
    text = SLURM.format(folder=folder, gpus=GPUS)
    if newer_slurm.PROGRAMS in Path(shutil.which("slurmd") or "").parents:
        text += f"PluginDir={newer_slurm.plugins()}\n"
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        # A job with --export=NONE gets a login's PATH, which has only the system's programs.
        for program in newer_slurm.PROGRAMS.iterdir():
            if older := shutil.which(program.name, path="/usr/bin"):
                run("mount", "--bind", program, older)
    (folder / "slurm.conf").write_text(text)
    # Slurm only counts these devices, and names them in CUDA_VISIBLE_DEVICES.
    for number in range(GPUS):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")


def configure(folder: Path) -> None:
    for name in ("state", "local"):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    for name in ("user", *NODES):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / f"{name}.key")
    known = (f"{node} {(folder / f'{node}.key.pub').read_text()}" for node in NODES)
    (folder / "known_hosts").write_text("".join(known))
    _configure_slurm(folder)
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
