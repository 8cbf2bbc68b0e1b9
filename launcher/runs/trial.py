"""A rank's side of `mylaunch compare`: seed, note the losses, and stop after some steps."""

import json
import os
import random
import sys
from typing import Any

import torch

from . import recorder
from .directory import own_rank_dir, write_json
from .records import TRIAL_FILE, TRIAL_VARIABLE

SEED = 0

_steps_wanted = 0
_state_before: torch.Tensor | None = None
_losses: list[float] = []
_backward_losses: list[Any] = []
_output_losses: list[Any] = []


def begin() -> None:
    global _steps_wanted
    import numpy

    trial = json.loads(os.environ[TRIAL_VARIABLE])
    _steps_wanted = trial["steps"]
    random.seed(SEED)
    numpy.random.seed(SEED)
    torch.manual_seed(SEED)
    if trial["eager_random"]:
        from torch._inductor import config

        config.fallback_random = True


def saw_loss(loss: Any) -> None:
    if _steps_wanted:
        _backward_losses.append(loss.detach())


def _random_state() -> torch.Tensor:
    return torch.cuda.get_rng_state() if torch.cuda.is_initialized() else torch.get_rng_state()


def forward_started() -> None:
    global _state_before
    if _steps_wanted and _state_before is None and torch.is_grad_enabled():
        _state_before = _random_state()


def saw_output(output: Any) -> None:
    # The output's loss serves for scripts that call `loss.backward()` themselves.
    loss = getattr(output, "loss", output)
    if _steps_wanted and isinstance(loss, torch.Tensor) and loss.dim() == 0 and loss.requires_grad:
        _output_losses.append(loss.detach())


def step_ended(engine: Any) -> None:
    if not _steps_wanted:
        return
    losses = _backward_losses or _output_losses
    _losses.append(sum(map(float, losses)) / len(losses) if losses else float("nan"))
    _backward_losses.clear()
    _output_losses.clear()
    facts = {
        "losses": _losses,
        "first_step": engine.global_steps - len(_losses),
        "drew_random_numbers": _state_before is None or not _state_before.equal(_random_state()),
        "half_precision": engine.bfloat16_enabled() or engine.fp16_enabled(),
    }
    write_json(own_rank_dir() / TRIAL_FILE, facts)  # type: ignore[operator]
    if len(_losses) == _steps_wanted:
        recorder.write()
        torch.distributed.barrier()
        sys.stdout.flush()
        sys.stderr.flush()
        # Not an exception: a `finally` of the script's might save the model.
        os._exit(0)
