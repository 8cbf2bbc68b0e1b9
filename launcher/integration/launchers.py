"""A front end may start a launcher of its own. Each rank is one already, and runs its script.

Alone, every rank would start a whole job, with none of our patches in it:
https://github.com/huggingface/trl/blob/v1.20.0/trl/cli/commands/training.py
https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/launcher.py
"""

import importlib
import os
import subprocess
import sys
from typing import Any
from unittest.mock import patch

import torch

from ..errors import Refusal
from ..runs import recorder
from ..runtime import ranks, script
from ..runtime.seams import wraps

# The module whose `main` each command calls.
COMMANDS = {
    ("torchrun",): "torch.distributed.run",
    ("accelerate", "launch"): "accelerate.commands.accelerate_cli",
    ("deepspeed",): "deepspeed.launcher.runner",
}


def _is_the_jobs_own() -> bool:
    """A script that has begun to train may start a job beside it, such as an evaluation."""
    is_connected = torch.distributed.is_initialized() and script.COMMAND_VARIABLE not in os.environ
    return not (is_connected or recorder.record.engine_block)


def _run_here(launcher: str, target: str, arguments: Any, args: Any, count: Any) -> None:
    if getattr(args, "no_python", False):
        raise Refusal(f"The command runs {launcher} --no_python. Give {target} to mylaunch itself.")
    sizes = os.environ["LOCAL_WORLD_SIZE"], os.environ["WORLD_SIZE"]
    asked = f", not the {count} that it asks for" if str(count).isdecimal() else ""
    ranks.tell(
        f"The command starts {launcher}. Its script runs in this job's {sizes[1]} ranks"
        f"{'' if str(count) in sizes else asked}; launcher options go before the command."
    )
    script.run(target, arguments, is_module=args.module)


@wraps("torch.distributed.run", "run", "args")
def torchrun(original: Any, args: Any) -> None:
    if not _is_the_jobs_own():
        original(args)
        return
    _run_here(
        "torchrun", args.training_script, args.training_script_args, args, args.nproc_per_node
    )


@wraps("accelerate.commands.launch", "launch_command", "args")
def accelerate_launch(original: Any, args: Any) -> None:
    if not _is_the_jobs_own():
        original(args)
        return
    # These change the training itself, and not only where it runs.
    for name in ("config_file", "use_deepspeed", "use_fsdp", "mixed_precision", "dynamo_backend"):
        if value := getattr(args, name):
            flag = f"--{name}" + ("" if value is True else f" {value}")
            raise Refusal(f"The command passes {flag} to accelerate. Put that before the command.")
    target, count = args.training_script, args.num_processes
    _run_here("accelerate launch", target, args.training_script_args, args, count)


@wraps("deepspeed.launcher.runner", "main", "args")
def deepspeed(original: Any, args: Any = None) -> None:
    if not _is_the_jobs_own():
        original(args)
        return
    args = sys.modules["deepspeed.launcher.runner"].parse_args(args)
    _run_here("deepspeed", args.user_script, args.user_args, args, args.num_gpus)


@wraps("subprocess", "run")
def in_this_process(original: Any, *args: Any, **options: Any) -> Any:
    """In a child, the training would get no signal, and nobody would see it hang."""
    command = args[0] if args else None
    if isinstance(command, list | tuple) and command and options.keys() <= {"env", "check"}:
        words = [os.path.basename(str(command[0])), *map(str, command[1:])]
        for start, module in COMMANDS.items():
            if tuple(words[: len(start)]) == start and _is_the_jobs_own():
                os.environ.update(options.get("env") or {})
                with patch.object(sys, "argv", words):
                    importlib.import_module(module).main()
                return subprocess.CompletedProcess(command, 0)
    return original(*args, **options)
