"""Where this node stands in its job. Every way of starting a job ends in one of these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    nproc_per_node: int
    nnodes: int = 1
    node_rank: int = 0
    # Where node 0 listens. None on a single node, which takes a free port on loopback.
    endpoint: tuple[str, int] | None = None
    # Host names by node rank, where the scheduler or a hostfile gives them.
    hosts: tuple[str, ...] = ()
