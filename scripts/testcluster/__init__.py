"""A real cluster on one machine: a head and two compute nodes, with Slurm and sshd.

    python -m scripts.testcluster COMMAND...    as root; runs COMMAND on the head

All of it lives in namespaces of its own, for processes, mounts and the network. The machine's
network is untouched, and when COMMAND ends, however it ends, the kernel removes the rest.
"""
