"""Turn the integration on in this process, and wind it up when the script has ended."""

import atexit
import os
import socket
import sys
import sysconfig
import warnings
from collections.abc import Callable

from ..compile import cache
from ..config.plan import Plan
from ..errors import Refusal
from ..libraries.device import name_the_device
from ..runtime import ranks
from . import patches, session


def activate(plan: Plan, *, supervised: bool = False) -> None:
    # DeepSpeed builds its ops with `ninja`, which sits beside an unactivated environment's python.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if plan.config.launch.use_deepspeed:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    elif plan.config.mixed_precision != "auto":
        os.environ["ACCELERATE_MIXED_PRECISION"] = plan.config.mixed_precision
    # torch 2.13 says this of DeepSpeed's and accelerate's own calls, on every rank at every step.
    warnings.filterwarnings(
        "ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning
    )
    ranks.hard_timeout = max(plan.config.launch.hard_timeout, plan.config.launch.timeout)
    cache.choose_folder(plan)
    session.start(plan, supervised=supervised)
    patches.install()
    if any(key[0] in ("deepspeed", "dynamo") for key in plan.settings):
        name_the_device()
        session.current().plan = Plan(session.checked(plan.settings))


def activate_in_foreign_process(plan: Plan) -> None:
    """For a notebook, or a rank of another launcher."""
    if session.started():
        if plan.settings != session.current().given:
            raise Refusal("mylaunch is already on with another config. Start a new process.")
        return
    if "RANK" not in os.environ:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    activate(plan)
    # Python sets `last_value` when it ends on an exception.
    atexit.register(lambda: finish(success=not hasattr(sys, "last_value")))


def finish(
    *, success: bool, before_waiting: Callable[[], None] = lambda: None, is_child: bool = False
) -> None:
    """After a success, a rank with shards waits for the others: one of them may still save."""
    if "torch" not in sys.modules:
        return
    from ..runs import recorder
    from ..sharding import check
    from ..step import step
    from ..tensors import shard_server

    if success:
        check.script_has_ended()
        step.script_has_ended()
    cache.keep()
    if success:
        ranks.tell_what_is_left(at_the_end=True)
    if recorder.record.engine_block:
        recorder.close(summary=success)
    elif not success or is_child or recorder.child_has_recorded():
        pass
    elif not session.current().plan.config.launch.use_deepspeed:
        ranks.tell("The script built no DeepSpeed engine, so it ran as under torchrun.")
    elif session.current().plan.config.dynamo.backend not in (None, "no"):
        ranks.warn(
            "Compile was asked for, but nothing compiled: the script built no DeepSpeed engine "
            "(through accelerator.prepare, the Trainer or deepspeed.initialize)."
        )
    if success and shard_server.is_running():
        before_waiting()
    shard_server.close(linger=success)
