"""A front end may start a launcher of its own. Each rank is one already, and runs its script.

Alone, every rank would start a whole job, with none of our patches in it:
https://github.com/huggingface/trl/blob/v1.20.0/trl/cli/commands/training.py
https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/launcher.py
"""

import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..errors import Refusal
from ..runs import recorder
from ..runtime import ranks, script
from ..runtime.seams import changed, wraps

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
    is_plain = isinstance(command, list | tuple) and options.keys() <= {"env", "check"}
    start = _start_of([str(word) for word in command or ()]) if is_plain else None
    if start is None or not _is_the_jobs_own():
        return original(*args, **options)
    os.environ.update(options.get("env") or {})
    with changed(sys, "argv", [os.path.basename(args[0][0]), *map(str, args[0][1:])]):
        start()
    return subprocess.CompletedProcess(args[0], 0)


def _start_of(words: list[str]) -> Callable[[], Any] | None:
    for (program, *rest), module in COMMANDS.items():
        if words and os.path.basename(words[0]) == program and words[1:][: len(rest)] == rest:
            return importlib.import_module(module).main
    # Where it sees one device, TRL starts its script with plain Python, once its ranks have met.
    has_met = script.COMMAND_VARIABLE in os.environ and torch.distributed.is_initialized()
    if has_met and words[1:] and words[0] == sys.executable and words[1].endswith(".py"):
        return lambda: script.run(words[1], words[2:], is_module=False)
    return None


@wraps("torch.distributed.rendezvous", "_create_c10d_store")
def apart_from_the_parents(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A child that trains would find the addresses that its parent has put in the store."""
    store = original(*args, **kwargs)
    is_child = os.environ.get(script.COMMAND_VARIABLE, str(os.getpid())) != str(os.getpid())
    return torch.distributed.PrefixStore("child", store) if is_child else store
