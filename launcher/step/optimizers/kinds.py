"""How an optimizer is stepped. A fast path goes by exact class: a subclass may do anything."""

import enum
import inspect
from types import MethodType
from typing import Any

import torch

from ...errors import Refusal
from ...runtime.callers import in_script

ELEMENTWISE = (
    *("Adadelta", "Adam", "AdamW", "Adamax", "ASGD"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
# These packages' kernels need a tensor's memory.
WITH_KERNELS = ("bitsandbytes", "apex", "torchao")
NOT_IN_CPU_ADAM = ("amsgrad", "maximize")
BY_LAYER = ("LAMB", "LARS", "NOVOGRAD")
# On a function that we have put on the optimizer: the one that was there before, or None.
REPLACED = "_mylaunch_replaced"


class Kind(enum.Enum):
    # It treats each element alike, so ZeRO steps it on flat shards.
    FLAT = enum.auto()
    # The same, but its state cannot be cut into weights.
    OPAQUE = enum.auto()
    # It needs each weight whole, and nothing else. One rank steps each.
    OWNED = enum.auto()
    GENERAL = enum.auto()


class Member:
    """One of the script's optimizers for a model."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, own = optimizer, vars(optimizer)
        for name in [name for name, value in own.items() if hasattr(value, REPLACED)]:
            if earlier := getattr(own.pop(name), REPLACED):  # it has served an earlier engine
                own[name] = earlier
        # A scheduler's wrapper only notes the call.
        is_replaced = "step" in own and not hasattr(own["step"], "_wrapped_by_lr_sched")
        self._patches = _patches_of(type(optimizer))
        self.kind = Kind.GENERAL if is_replaced or self._patches else _kind_of(optimizer)
        self.has_hooks = not is_replaced and _runs_the_hooks(type(optimizer).step)
        self.step = step_without_hooks(optimizer) if self.has_hooks else optimizer.step
        # What the script has passed to its latest `step`.
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self.groups = [[w for w in g["params"] if w.requires_grad] for g in optimizer.param_groups]
        self._members = self._members_now()
        self.weights = [weight for group in self.groups for weight in group]
        self.runs_as_cpu_adam = False
        # The last of `train` and `eval` that was called on it.
        self.mode: str | None = None

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    def _members_now(self) -> list[set[int]]:
        return [set(map(id, group["params"])) for group in self.optimizer.param_groups]

    def refuse_other_groups(self) -> None:
        now, then = self._members_now(), self._members
        runs_its_own_code = self.kind is Kind.GENERAL and len(now) == len(then)
        if not (now == then or (runs_its_own_code and set().union(*now) <= set().union(*then))):
            raise Refusal(
                f"{in_script('The step')} finds other weights in {self.name}'s param_groups than "
                "DeepSpeed built the engine with. Keep the groups as they are, and change their "
                "settings. To leave a weight out, set its grad to None before the step."
            )

    def refuse_another_step(self) -> None:
        groups = self.optimizer.param_groups if self.runs_as_cpu_adam else ()
        for name in (name for name in NOT_IN_CPU_ADAM if any(group.get(name) for group in groups)):
            raise Refusal(
                f"{in_script('The step')} finds that {name} was turned on, which DeepSpeed's CPU "
                "Adam lacks. Pass --set deepspeed.zero_force_ds_cpu_optimizer=false."
            )
        if _patches_of(type(self.optimizer)) != self._patches:
            raise Refusal(
                f"{in_script('The step')} finds that {self.name}.step was replaced after DeepSpeed "
                "built the engine. Replace it earlier, or use register_step_pre_hook."
            )

    def refuse_a_closure(self) -> None:
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise needs_a_closure(self.name)


def needs_a_closure(name: str) -> Refusal:
    return Refusal(
        f"{name} runs the model again inside its step, which DeepSpeed cannot do. Use an "
        "optimizer that needs no closure, or make both passes in the loop."
    )


def step_without_hooks(optimizer: Any) -> Any:
    step = type(optimizer).step
    return MethodType(step.__wrapped__ if _runs_the_hooks(step) else step, optimizer)


def _runs_the_hooks(step: Any) -> bool:
    """`functools.wraps` copies torch's mark to a wrapper of the script's."""
    return getattr(step, "hooked", False) and _package_of(step) == "torch"


def _package_of(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def _patches_of(kind: type[Any]) -> list[Any]:
    """The functions in a class's `step` that come from neither torch nor its own package."""
    own, step, found = ("torch", kind.__module__.partition(".")[0]), kind.step, []
    while step is not None:
        if _package_of(step) not in own:
            found.append(step)
        step = getattr(step, "__wrapped__", None)
    return found


def _kind_of(optimizer: Any) -> Kind:
    from deepspeed.runtime.zero.utils import is_zero_supported_optimizer

    kind = type(optimizer)
    package, name = kind.__module__.partition(".")[0], kind.__name__
    if package == "deepspeed":
        return Kind.FLAT if is_zero_supported_optimizer(optimizer) else Kind.OPAQUE
    if kind is getattr(torch.optim, name, None) and name in ELEMENTWISE:
        return Kind.FLAT
    if package in ("torch", "transformers") and name in ("Muon", "Adafactor"):
        return Kind.OWNED
    if package in WITH_KERNELS and not any(word in name.upper() for word in BY_LAYER):
        return Kind.OPAQUE
    return Kind.OWNED if package == "bitsandbytes" else Kind.GENERAL
