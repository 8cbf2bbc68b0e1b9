"""What DeepSpeed is given in place of the script's optimizers, whose weights it would replace."""

import contextlib
from collections import ChainMap, OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ...errors import Refusal
from ...runtime.callers import in_script
from ...runtime.zero import name_of, weights_of
from .kinds import NOT_IN_CPU_ADAM, Member, step_without_hooks


class SharedGroup(ChainMap[str, Any]):
    """One of the script's groups, with other `params`. A scheduler may hold either."""

    def __init__(self, optimizer: Any, number: int, defaults: dict[str, Any] | None = None) -> None:
        self._optimizer, self._number, self._defaults = optimizer, number, defaults or {}
        self._own = {"params": list(optimizer.param_groups[number]["params"])}

    @property
    def maps(self) -> list[Any]:  # type: ignore[override]
        """By number, since `load_state_dict` makes new groups."""
        return [self._own, self._optimizer.param_groups[self._number], self._defaults]

    def __setitem__(self, name: str, value: Any) -> None:
        self.maps[name != "params"][name] = value

    def copy(self) -> Any:
        return dict(self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def twin_of(optimizer: Any) -> Any:
    """An optimizer of the same class, with no state and no hooks."""
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        vars(twin)[name] = OrderedDict() if name.endswith("_hooks") else value
    vars(twin).update(state=defaultdict(dict), step=step_without_hooks(twin))
    if hasattr(twin, "__del__"):  # DeepSpeed's CPU optimizers would free the state that both use
        vars(optimizer).setdefault("_mylaunch_twins", []).append(twin)
    return _with_groups(twin, _groups_of(optimizer))


def cpu_adam_for(optimizer: Any) -> Any:
    """DeepSpeed's faster Adam for offload, if that is the same algorithm. Else None."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    kind, groups = type(optimizer), optimizer.param_groups
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        modes = {bool(group["decoupled_weight_decay"]) for group in groups}
    elif kind.__name__ == "FusedAdam" and kind.__module__.startswith(("deepspeed.", "apex.")):
        modes = {bool(optimizer.adam_w_mode)}
    else:
        return None
    if len(modes) > 1 or any(group.get(name) for group in groups for name in NOT_IN_CPU_ADAM):
        return None
    twin = DeepSpeedCPUAdam(weights_of(optimizer), adamw_mode=modes.pop())
    vars(twin)["step"] = step_without_hooks(twin)
    return _with_groups(twin, _groups_of(optimizer, twin.defaults))


class Composite(torch.optim.Optimizer):
    """It has the groups of optimizers that ZeRO cannot step. Its own step does nothing."""

    def __init__(self, members: list[Member]) -> None:
        seen: set[Any] = set()
        for weights in (set(weights_of(member.optimizer)) for member in members):
            if shared := seen & weights:
                raise Refusal(
                    f"{in_script('Two optimizers')} both hold {name_of(shared.pop())}. ZeRO keeps "
                    "one gradient of a weight, for one step: give each weight to one optimizer."
                )
            seen |= weights
        self.members, self.is_driven = members, False
        super().__init__([weight for member in members for weight in member.weights], {})
        self.defaults = dict(getattr(members[-1].optimizer, "defaults", {}))
        # The member and the number of the group that each of its own stands for.
        self.sources = [(m, n) for m in members for n, weights in enumerate(m.groups) if weights]
        _with_groups(self, [SharedGroup(member.optimizer, n) for member, n in self.sources])

    def train(self) -> None:
        self._on_members("train")

    def eval(self) -> None:
        self._on_members("eval")

    def _on_members(self, name: str) -> None:
        for member in self.members:
            getattr(member.optimizer, name, lambda: None)()

    def step(self, closure: Any = None) -> None:
        if not self.is_driven:
            raise Refusal(
                f"{in_script('The script')} steps ZeRO's optimizer itself, which would leave "
                f"out {', '.join(member.name for member in self.members)}. Call engine.step()."
            )


@contextlib.contextmanager
def given(twin: Any, tensors: list[list[Any]], state: Any) -> Iterator[None]:
    """Have a twin step other tensors than its own. `tensors` has a list for each of its groups."""
    groups, own_state = list(twin.param_groups), twin.state
    own = [group["params"] for group in groups]
    for group, others in zip(groups, tensors, strict=True):
        group["params"] = others
    twin.state = state
    try:
        yield
    finally:
        twin.state = own_state
        for group, before in zip(groups, own, strict=True):
            group["params"] = before


def _groups_of(optimizer: Any, defaults: dict[str, Any] | None = None) -> list[SharedGroup]:
    return [SharedGroup(optimizer, n, defaults) for n in range(len(optimizer.param_groups))]


def _with_groups(twin: Any, groups: list[SharedGroup]) -> Any:
    """torch makes new groups when it loads, and the script's would keep the old values."""
    before: list[Any] = []

    def note(loading: Any, _: Any) -> None:
        before[:] = loading.param_groups

    def put_back(loaded: Any) -> None:
        for own, new in zip(before, loaded.param_groups, strict=True):
            own.update(new)
        loaded.param_groups = list(before)

    twin.param_groups = groups
    twin.register_load_state_dict_pre_hook(note)
    twin.register_load_state_dict_post_hook(put_back)
    return twin
