"""The optimizers' part of a step: who steps which weights, with which gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...errors import Refusal
from ...runtime.seams import changed
from ...runtime.zero import name_of
from ...tensors.gradient_store import Gradients
from ...tensors.sharded import Sharded
from ...tensors.storage import Pool
from ..clipping import Clipping
from .flat_state import FlatState
from .general import General, optimizers_in
from .kinds import Kind, Member
from .masters import Masters
from .owners import Owners
from .runs import Runs
from .twins import Composite, twin_of


class Update:
    def __init__(self, gradients: Gradients, clipping: Clipping, members: list[Member]) -> None:
        self.layout, self._gradients, self._clipping = gradients.layout, gradients, clipping
        self.members, self.runs, self.device = members, Runs(self.layout), gradients.device
        self.pool = Pool(self.layout, self.device)
        # Otherwise ZeRO steps the twin of the only member.
        self.is_composite = isinstance(self.inner, Composite)
        self._twins: dict[Member, Any] = {}
        self.flat: dict[Member, FlatState] = {}
        self.by_weight: dict[Member, Owners | General] = {}
        for member in members:
            if member.kind is Kind.GENERAL:
                self.by_weight[member] = General(member, self.pool, self.device)
            elif member.kind is Kind.OWNED:
                self.by_weight[member] = Owners(member, self.pool, self.device)
            else:
                twin = twin_of(member.optimizer) if self.is_composite else self.inner
                self._twins[member] = twin
                self.flat[member] = FlatState(member, twin, self.runs, self.pool)
        # The members that have been stepped with the present gradients, and the window of those.
        self._stepped: set[Member] = set()
        self._window = -1
        self.are_finite: bool | None = None
        self._always_absent: set[Any] | None = None

    @property
    def inner(self) -> Any:
        """The optimizer that ZeRO steps."""
        return self.layout.optimizer.optimizer

    def waiting(self) -> list[Member]:
        """The members that have not been stepped with the present gradients."""
        if self._window != self._gradients.window:
            self._window, self._stepped, self.are_finite = self._gradients.window, set(), None
        return [member for member in self.members if member not in self._stepped]

    def is_last(self, member: Member) -> bool:
        """Whether this member's step ends the engine's."""
        return self.waiting() == [member] or not self._begin()

    def run(self, engine: Any, by_engine: Callable[[], None]) -> None:
        skipped = self._gradients.absent()
        with contextlib.ExitStack() as stack:
            if self.is_composite:  # DeepSpeed still sees to an overflow, and to the model's weights
                for member in self.waiting():
                    self.step_member(member)
                stack.enter_context(changed(self.inner, "is_driven", True))
            else:
                stack.enter_context(self._changing_state(self.members[0]))
                stack.enter_context(self._clipping.by_deepspeed(engine))
                if self.members[0].kind is Kind.OPAQUE:
                    self._keep_still(skipped, stack)
                elif skipped or self.runs.scalars:
                    self._leave_out(skipped, stack)
            self._gradients.before_step()
            by_engine()

    def step_member(self, member: Member) -> None:
        if not self._begin():
            return
        self._stepped.add(member)
        skipped, driver = self._gradients.absent(), self.by_weight.get(member)
        self.layout.land_writes()
        with torch.no_grad(), self._changing_state(member):
            if isinstance(driver, General):
                args, kwargs = member.arguments
                driver.call(
                    functools.partial(member.step, *args, **kwargs),
                    lambda weight: None if weight in skipped else self._gradients.piece(weight),
                    self._gradients.left_by_the_optimizer,
                )
            elif driver:
                driver.step(self._gradients.piece, skipped)
            else:
                self._step_on_runs(member, skipped)

    def switch(self, member: Member, method: Callable[[], Any]) -> None:
        """`train` or `eval` of an optimizer that keeps other weights for an evaluation."""
        if isinstance(driver := self.by_weight[member], General):
            self.layout.land_writes()
            with torch.no_grad(), self._changing_state(member):
                driver.call(method)
            self.layout.publish()

    def load(self, member: Member, method: Callable[[], Any]) -> Any:
        """torch casts loaded state to the dtype of its weight, so that has to be fp32."""
        driver = self.by_weight.get(member)
        weights = [weight for weight in member.weights if weight in self.layout.pieces]
        masters = driver.masters if isinstance(driver, General) else Masters(weights, self.pool)
        with masters.as_the_weights():
            return method()

    def take_in_state(self) -> None:
        """What the script has done to `optimizer.state`, before a checkpoint."""
        for driver in *self.flat.values(), *self.by_weight.values():
            driver.take_in()
        for flat in self.flat.values():
            flat.show()

    def state_by_weight(self) -> list[torch.Tensor]:
        """This rank's tensors that DeepSpeed knows nothing of."""
        states = [dict(o.state) for m in self.by_weight for o in optimizers_in(m.optimizer)]
        tensors = filter(torch.is_tensor, tree_leaves(states))
        return [each.shard.local if isinstance(each, Sharded) else each for each in tensors]

    def _begin(self) -> bool:
        """Whether the gradients are finite."""
        self.waiting()
        if self.are_finite is None:
            is_finite = bool(self._gradients.total_norm().isfinite())
            self.are_finite = is_finite and not self._gradients.has_overflowed()
            self._clipping.clip_to_the_configured_limit()
        return self.are_finite

    @contextlib.contextmanager
    def _changing_state(self, member: Member) -> Iterator[None]:
        vars(member.optimizer)["_opt_called"] = True  # or a scheduler warns that it is first
        if flat := self.flat.get(member):
            flat.take_in()
        yield
        self.pool.changed()
        if flat:
            flat.show()

    def _step_on_runs(self, member: Member, skipped: set[Any]) -> None:
        twin = self._twins[member]
        flats: list[list[int]] = [[] for _ in twin.param_groups]
        for flat in range(len(self.layout.flats)):
            owner, number = self.inner.sources[self.layout.group_of(flat)]
            flats[number] += [flat] if owner is member else []
        self.runs.call(twin, twin.step, flats, self.inner.state, self._flat_gradient, skipped)

    def _flat_gradient(self, number: int) -> torch.Tensor:
        gradient = torch.zeros_like(self.layout.flats[number])
        for weight, piece in self.layout.pieces.items():
            if piece.flat == number and piece.length:
                piece.within(gradient).copy_(self._gradients.piece(weight))
        return gradient

    def _keep_still(self, skipped: set[Any], stack: contextlib.ExitStack) -> None:
        """A weight that never has a gradient keeps a state of zeros, so only decay is undone."""
        if self._always_absent is None:
            self._always_absent = skipped
        if differing := skipped ^ self._always_absent:
            weight = min(differing, key=self._gradients.index.__getitem__)
            raise Refusal(
                f"{name_of(weight)} has a gradient in only some steps, and "
                f"{self.members[0].name} cannot leave one weight out under ZeRO. Use an optimizer "
                "of torch's, or zero_grad(set_to_none=False) with a gradient in the first step."
            )
        step, flats = self.inner.step, self.layout.flats

        def step_the_others(*args: Any, **kwargs: Any) -> None:
            pieces = map(self.layout.pieces.__getitem__, skipped)
            now = {id(flat) for group in self.inner.param_groups for flat in group["params"]}
            still = [p.within(flats[p.flat]) for p in pieces if id(flats[p.flat]) in now]
            before = [part.clone() for part in still]
            step(*args, **kwargs)
            for part, value in zip(still, before, strict=True):
                part.copy_(value)

        if skipped:
            stack.enter_context(changed(self.inner, "step", step_the_others))

    def _leave_out(self, skipped: set[Any], stack: contextlib.ExitStack) -> None:
        inner, zero = self.inner, self.layout.optimizer
        step, flats = inner.step, self.layout.flats
        numbers = {id(flat): number for number, flat in enumerate(flats)}

        def step_on_runs(*args: Any, **kwargs: Any) -> None:
            now = [[numbers[id(flat)] for flat in group["params"]] for group in inner.param_groups]
            method = functools.partial(step, *args, **kwargs)
            self.runs.call(inner, method, now, inner.state, lambda n: flats[n].grad, skipped)

        stack.enter_context(changed(inner, "step", step_on_runs))
        if getattr(zero, "deepspeed_adam_offload", False):  # its shortcuts take the whole tensor
            stack.enter_context(changed(zero, "deepspeed_adam_offload", False))
