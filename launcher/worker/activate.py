"""Turn the integration on in this process, and wind it up when the script has ended."""

import os
import sys
import sysconfig
import warnings

from ..config.plan import Plan
from . import patches, ranks, session
from .compile import cache


def activate(plan: Plan) -> None:
    # DeepSpeed builds its ops with `ninja`, which sits beside an unactivated environment's python.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    # torch 2.13 says this of DeepSpeed's and accelerate's own calls, on every rank at every step.
    warnings.filterwarnings(
        "ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning
    )
    cache.choose_folder(plan)
    session.start(plan)
    patches.install()
    if any(key[0] in ("deepspeed", "dynamo") for key in plan.settings):
        _name_the_device()
        session.current().plan = Plan(session.checked(plan.settings))


def _name_the_device() -> None:
    """Left to find no GPU by itself, DeepSpeed says so on the script's stdout, once a rank."""
    import torch

    if "DS_ACCELERATOR" not in os.environ and not torch.accelerator.is_available():
        os.environ["DS_ACCELERATOR"] = "cpu"
        ranks.tell("torch finds no GPU, so the ranks run on the CPU")


def finish(*, success: bool) -> None:
    if "torch" not in sys.modules:
        return
    from .recording import recorder
    from .weights import exchange

    recorder.close(summary=success)
    exchange.close(linger=success)
