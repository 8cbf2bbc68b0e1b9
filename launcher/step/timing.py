"""When an engine steps under accelerate: at the script's `optimizer.step()`, or in its backward.

accelerate alone steps in the backward, so a script may have no such call. Nothing tells it from one
that adds up gradients by hand, until it saves or ends. It is then stopped, and told what to set.
"""

from typing import Any

from ..config.settings import AUTO
from ..errors import Refusal
from ..runtime.callers import in_script

BACKWARD = "backward"
# No step has this many micro-batches.
MOST_BACKWARDS = 1000


class Timing:
    def __init__(self, setting: str, fallback_reason: str | None, *, is_served: bool) -> None:
        """`setting` is the key `optimizer_step`. `is_served` if `accelerator.backward` is its."""
        self.in_backward = setting == BACKWARD or (setting == AUTO and bool(fallback_reason))
        self._forced_by = fallback_reason if setting == AUTO else None
        self._is_served = is_served
        # The Accelerator's, when the engine was built.
        self.accumulation = 1
        # Whether the gradients are a whole step's, or those of its first micro-batches.
        self.is_due = self.is_accumulating = False
        # The backwards so far, as long as the script may be one that leaves the step to accelerate.
        self._unused: int | None = 0 if setting == AUTO and not self.in_backward else None
        self.has_direct_backward = self.was_called = False
        # The steps that were taken in a backward since the script's last call, and their settings.
        self._taken = 0
        self._settings: list[dict[str, Any]] = []

    def backward_ended(self, *, is_last: bool, is_direct: bool) -> None:
        """`is_direct` if it was no call of the engine's, but such as `loss.backward()`."""
        self.is_due, self.is_accumulating = is_last, not is_last
        self.has_direct_backward |= is_direct
        if self._unused is not None and is_last and not is_direct:
            self._unused += 1
            if self._unused > MOST_BACKWARDS:
                self.require_a_step(f"has run {MOST_BACKWARDS} backwards")

    def gradients_are_gone(self) -> None:
        self.is_due = self.is_accumulating = self.has_direct_backward = False

    def gradients_were_used(self) -> None:
        self._unused = None

    def stepping_in_backward(self, groups: list[Any]) -> None:
        self._taken, self._settings = self._taken + 1, _settings(groups)

    def require_a_step(self, what: str, *, after: int = 1) -> None:
        if (self._unused or 0) >= after:
            raise Refusal(
                f"{in_script('The script')} {what} and has never called optimizer.step(), so the "
                "model is untrained. To step in each accelerator.backward, as accelerate alone "
                "does, pass --set optimizer_step=backward. If no step is meant, =script."
            )

    def refuse_a_direct_backward(self, call: str, engine: Any) -> None:
        if self.has_direct_backward and not self._is_served:
            raise Refusal(
                f"{in_script(call)} is for a second model of one Accelerator, whose backward "
                "serves only the first. Give each model that trains an Accelerator of its own, or "
                "call accelerator.free_memory() once the first is done."
            )
        if self.has_direct_backward and engine.gradient_accumulation_steps() > 1:
            raise Refusal(
                f"{in_script(call)} follows a loss.backward() of the script's own, which DeepSpeed "
                "divides by the accumulation. Write accelerator.backward(loss)."
            )

    def check_the_scripts_step(self, engine: Any) -> None:
        """Stop where `optimizer.step()` cannot do what it does in plain torch."""
        self.was_called = True
        taken, self._taken = self._taken, 0
        self.refuse_a_direct_backward("optimizer.step()", engine)
        if _has_two_schedulers(engine):
            problem = (
                "has a scheduler of the script's and one of the DeepSpeed config's, and both set "
                "the rate. Take `scheduler` out of the config, or the scheduler out of the script."
            )
        elif self.is_accumulating:
            problem = (
                "comes between two micro-batches of a step, where ZeRO has no whole gradients. "
                "Call it on the optimizer that accelerator.prepare has returned."
            )
        elif self._forced_by and taken > 1:
            problem = (
                f"follows several backwards, but {self._forced_by} each of them takes a step. Use "
                "accelerator.accumulate, or pass --set optimizer_step=script."
            )
        elif self._forced_by and taken and not engine.lr_scheduler and self._has_changed(engine):
            problem = (
                f"follows a change to the optimizer's settings, but {self._forced_by} the backward "
                "has taken the step. Pass --set optimizer_step=script."
            )
        else:
            return
        raise Refusal(f"{in_script('optimizer.step()')} {problem}")

    def _has_changed(self, engine: Any) -> bool:
        return _settings(engine.optimizer.param_groups) != self._settings


def _has_two_schedulers(engine: Any) -> bool:
    """torch's schedulers leave `initial_lr` in each group, and DeepSpeed's own do not."""
    is_deepspeeds = type(engine.lr_scheduler).__module__.startswith("deepspeed.")
    return is_deepspeeds and "initial_lr" in engine.optimizer.param_groups[0]


def _settings(groups: list[Any]) -> list[dict[str, Any]]:
    names = ("lr", "weight_decay", "momentum", "betas")
    return [{name: repr(group.get(name)) for name in names} for group in groups]
