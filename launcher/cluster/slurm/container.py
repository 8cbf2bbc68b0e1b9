"""Run each task of a step in a container: through pyxis, or Apptainer."""

import os

from ... import boot
from ...config.plan import Job
from ...errors import Refusal


def task_command(job: Job, module: str) -> list[str]:
    """What follows srun's own options. The working folder and mylaunch keep their paths inside."""
    container, command = job.plan.config.container, boot.command(module)
    if not container.image:
        return command
    own = [os.getcwd(), boot.FOLDER]
    if odd := [path for path in own if ":" in path] + [
        m for m in own + container.mounts if "," in m
    ]:
        raise Refusal(
            f"A container cannot mount {odd[0]}, for its comma or colon. Use another path."
        )
    mounts = [*(f"{path}:{path}" for path in own), *container.mounts]
    inside = [container.python, *command[1:]]
    if container.runtime == "pyxis":
        options = {"image": container.image, "mounts": ",".join(mounts), "workdir": own[0]}
        return [*(f"--container-{name}={value}" for name, value in options.items()), *inside]
    binds = (f"--bind={mount}" for mount in mounts)
    # Without --no-eval, Apptainer has a shell read the arguments and the variables again.
    flags = ["--nv", "--no-eval", f"--pwd={own[0]}", *binds]
    return [container.runtime, "exec", *flags, "--", container.image, *inside]
