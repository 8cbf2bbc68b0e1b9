"""The tasks that srun or mpirun has started on one node, against the GPUs that it was granted."""

import contextlib
from collections.abc import Mapping

import psutil

from ..errors import Refusal
from ..supervision.signals import on_signals


def ranks_for(source: str, tasks: int | None, visible: int, granted: int | None) -> int | None:
    """The node's ranks. `tasks` is None if each node has one task, which stands for all of them.

    `visible` GPUs are those that this task can use, and `granted` those of all the node's tasks.
    """
    figures = f"{source} has {tasks or 1} task(s) and {granted or visible} GPU(s) on this node"
    if not visible:
        return tasks
    if granted and visible > granted:
        raise Refusal(
            f"{figures}, but {visible} are visible, and the rest are not the job's. Leave "
            "CUDA_VISIBLE_DEVICES as the scheduler sets it, or choose with --nproc-per-node."
        )
    if tasks and (tasks < visible or (tasks > visible and visible != granted)):
        raise Refusal(
            f"{figures}, of which this task sees {visible}. Start one task a GPU or one a node, "
            "or choose with --nproc-per-node."
        )
    return visible


def wait_for_first(marks: Mapping[str, str | None]) -> int:
    """A node's first task starts all its ranks. It is the oldest process with these variables.

    The others stay as long as it does, since a site may end a step soon after any task has ended.
    """
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            environ = process.environ()
            if all(environ.get(name) == value for name, value in marks.items()):
                found.append((process.create_time(), process.pid, process))
    if found:
        with on_signals(lambda _: None), contextlib.suppress(psutil.Error):
            min(found)[-1].wait()
    return 0
