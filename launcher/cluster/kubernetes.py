"""Kubernetes, and other systems that start us on every node and say where we are in variables."""

import socket
from collections.abc import Mapping

from ..config.endpoint import DEFAULT_PORT, format_endpoint
from ..errors import Refusal
from .layout import Layout


def from_variables(layout: Layout, environ: Mapping[str, str]) -> Layout:
    """Take the node count, rank and address that Kubeflow or an Indexed Job has set."""
    if layout.forced("nnodes") == 1:
        return layout
    # Kubeflow's WORLD_SIZE and RANK count pods, unless the PET_ variables are there too.
    bare = all(environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    sources = {
        "nnodes": ("PET_NNODES", *(["WORLD_SIZE"] if bare else [])),
        "node_rank": ("PET_NODE_RANK", "JOB_COMPLETION_INDEX", *(["RANK"] if bare else [])),
        "nproc_per_node": ("PET_NPROC_PER_NODE",),
    }
    for key, names in sources.items():
        name = next((name for name in names if environ.get(name)), None)
        # The pods of an Indexed Job may as well be separate jobs, as in a sweep.
        if name and (key != "node_rank" or layout.nnodes > 1):
            layout = layout.granted(name, quiet=False, **{key: _count(name, environ[name], key)})
    if layout.nnodes == 1:
        return layout
    layout = layout.granted("the environment", rdzv_endpoint=_endpoint(environ))
    if not layout.given("node_rank") and environ.get("PET_RDZV_ENDPOINT"):
        layout = layout.granted("the pod's name", node_rank=_worker_index(socket.gethostname()))
    return layout


def _count(name: str, text: str, key: str) -> int | None:
    if key == "nproc_per_node" and text in ("auto", "gpu", "cpu"):
        return None
    least, _, most = text.partition(":")
    if not least.isdecimal() or (int(least) == 0 and key != "node_rank"):
        raise Refusal(f"{name}={text} in the environment is not a valid number for launch.{key}.")
    if most not in ("", least):
        raise Refusal(
            f"{name}={text} asks for a changing number of nodes, but a ZeRO job has a fixed size. "
            "Make minReplicas and maxReplicas equal."
        )
    return int(least)


def _endpoint(environ: Mapping[str, str]) -> str | None:
    if endpoint := environ.get("PET_RDZV_ENDPOINT"):
        return endpoint
    host = environ.get("PET_MASTER_ADDR") or environ.get("MASTER_ADDR")
    port = environ.get("PET_MASTER_PORT") or environ.get("MASTER_PORT") or DEFAULT_PORT
    return format_endpoint(host.strip("[]"), port) if host else None


def _worker_index(pod: str) -> int | None:
    """Under an elastic policy Kubeflow sets no rank, and names its pods JOB-worker-N."""
    _, found, index = pod.partition(".")[0].rpartition("-worker-")
    return int(index) if found and index.isdecimal() else None
