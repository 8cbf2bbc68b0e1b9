"""Which calls of a model may leave their padding out.

A kind of call first computes every position, and its backward has to show that no gradient reaches
a pad. Every later backward shows the same, and that is read once a step, before the update.
"""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...errors import Refusal
from ...runs import recorder
from ...runtime import ranks
from ...runtime.zero import Module, NotPickled, callable_ancestors, outside_inference_mode
from ...sharding import probing
from ...sharding.block import Block
from ...sharding.model import ShardedModel
from . import layers
from .tokens import MASK, Tokens, computing, current, needs_of, tokens_for
from .watch import Watch

TUNED = "padding left out"
# With less of a batch to leave out, moving the rest costs more than it saves.
LEAST_SHARE = 0.08
# A check needs a gradient that is not zero, and some calls never get one.
MOST_CHECKS = 64
PADDED = "Padding is computed, as in plain torch:"


@dataclass
class Check:
    witness: torch.Tensor
    calls: int = 0
    has_passed: bool = False
    # Whether a gradient went through every block, so that nothing in them is unchecked.
    is_complete: bool = True
    # The call in progress in which each block was watched. A recompute must run it alike.
    watched: dict[Block, Tokens] = field(default_factory=dict)


class Padding(NotPickled):
    def __init__(self, model: ShardedModel, kinds: Mapping[Module, Hashable], device: Any) -> None:
        """`kinds` gives each repeated module's kind."""
        self._model, self._kinds, self._device, self.is_on = model, kinds, device, True
        self._checks: defaultdict[Any, Check] = defaultdict(lambda: Check(self._witness()))
        self._of_later_calls = self._witness()
        self._unwatched: defaultdict[Hashable, list[Module]] | None = None
        self._mask: Any = None
        # How many positions the call in progress computes, if it has a mask.
        self.computed: int | None = None

    def around_call(self, block: Block, args: Any, kwargs: dict[str, Any]) -> Any:
        if block is self._model.root:
            return computing(self._tokens_of(_by_name(block.module, args, kwargs)))
        if (tokens := current.tokens) is None:
            return contextlib.nullcontext()
        if block.is_repeated:
            return self._around_a_block(block, tokens, (*args, *kwargs.values()))
        # A decoder, a vision tower or a second text has positions of its own.
        mask = _by_name(block.module, args, kwargs).get(MASK)
        is_another = mask is None or (_is_a_mask(mask) and _memory(mask) != self._mask)
        return computing(None if is_another else tokens)

    def _tokens_of(self, arguments: dict[str, Any]) -> Tokens | None:
        mask: Any = arguments.get(MASK)
        self.computed = mask.numel() if _is_a_mask(mask) else None
        trains = torch.is_grad_enabled()
        if not (self.is_on and self.computed) or _is_checkpointed():
            return None
        given = ((name, value) for name, value in arguments.items() if value is not None)
        call = frozenset((n, value is True) for n, value in given), self._model.root.module.training
        if not trains and not any(known == call for known, _ in self._checks):
            return None
        needed, layout = needs_of(arguments)
        count = int(needed.sum())
        if not 1 < count <= (1 - LEAST_SHARE) * self.computed:
            return None
        check, self._mask = self._checks[call, layout], _memory(mask)
        if check.has_passed and (trains or check.is_complete):
            self.computed, witness = count, self._of_later_calls if trains else None
            return tokens_for(needed, witness, self._device, is_a_check=False)
        if not trains:
            return None
        check.calls += 1
        if check.calls > MOST_CHECKS:
            self._turn_off(f"in {MOST_CHECKS} calls no gradient has shown whether pads are read.")
            return None
        self._add_hooks()
        return tokens_for(needed, check.witness, self._device, is_a_check=True)

    def _add_hooks(self) -> None:
        """A job whose batches have no padding never gets them."""
        if self._unwatched is None:
            model, self._unwatched = self._model, defaultdict(list)
            modules = [block.module for block in model.repeated]
            for module in *modules, *callable_ancestors(model.root.module, modules):
                model.blocks[module].add_hooks()
            for module in modules:
                self._unwatched[self._kinds[module]].append(module)

    def _around_a_block(self, block: Block, tokens: Tokens, inputs: Any) -> Any:
        check = next((c for c in self._checks.values() if c.witness is tokens.witness), None)
        if check is None or self._unwatched is None:
            return contextlib.nullcontext()
        if torch._C._current_graph_task_id() != -1:
            was_watched = check.watched.get(block) is tokens
            return computing(replace(tokens, is_watched=was_watched))
        hidden = next((x for x in inputs if torch.is_tensor(x) and x.is_floating_point()), None)
        if hidden is None or not (hidden.requires_grad and torch.is_grad_enabled()):
            check.is_complete = False
        kind = self._kinds[block.module]
        if hidden is None or kind not in self._unwatched:
            return contextlib.nullcontext()
        check.watched[block] = tokens
        return self._watching(block.module, self._unwatched.pop(kind), hidden, tokens)

    @contextlib.contextmanager
    def _watching(
        self, block: Module, repeats: list[Module], hidden: torch.Tensor, tokens: Tokens
    ) -> Iterator[None]:
        for module in block.modules():
            if layers.is_linear(module) or layers.is_experts(module):
                layers.skip_padding_in(module)
        watch = Watch(block, hidden, tokens.put.shape)
        with computing(replace(tokens, is_watched=True)), watch.watching():
            yield
        for repeat in repeats:
            for path, module in list(repeat.named_modules())[1:]:
                if watch.may_skip.get(path) and type(module) is type(block.get_submodule(path)):
                    layers.skip_padding_in(module)
                else:
                    layers.compute_padding_in(module)
        if watch.blind_spot:
            self._turn_off(
                f"{type(block).__name__} calls `{watch.blind_spot}` on its activations, and no "
                "gradient would show whether a pad acts through that."
            )

    def backward_ended(self, *, is_last: bool) -> None:
        """Only a check is worth a device sync before the step's last backward."""
        checks = (check for check in self._checks.values() if not check.has_passed)
        if is_last or any(check.witness.grad is not None for check in checks):
            self.read_the_witnesses()

    def read_the_witnesses(self) -> None:
        for check in self._checks.values():
            at_a_pad, anywhere = _read(check.witness)
            check.has_passed |= anywhere
            if at_a_pad:
                self._turn_off("a gradient reaches a pad, so the model or the loss reads them.")
            elif anywhere and self.is_on:
                recorder.tuned(TUNED, True)
        if _read(self._of_later_calls)[0]:
            raise Refusal(
                "The model or the loss has begun to read padded positions, which were left out "
                "since no gradient had reached one. No weight was changed by this step. Pass "
                "--set tuning.skip_padding=false, and resume from any checkpoint."
            )

    def _turn_off(self, reason: str) -> None:
        if self.is_on:
            self.is_on = False
            recorder.tuned(TUNED, False)
            ranks.tell(f"{PADDED} {reason}")

    @outside_inference_mode()
    def _witness(self) -> torch.Tensor:
        witness = torch.zeros(2, dtype=torch.float32, device=self._device, requires_grad=True)
        probing.witnesses[witness] = True
        return witness


def suits(model: ShardedModel) -> bool:
    """Whether it has blocks, and something above them that takes a mask."""
    modules = [block.module for block in model.repeated]
    above = callable_ancestors(model.root.module, modules) if not model.root.is_repeated else []
    return any(MASK in _parameters(type(module).forward) for module in above)


def _read(witness: torch.Tensor) -> list[bool]:
    found, witness.grad = witness.grad, None
    return [False, False] if found is None else [count > 0 for count in found.tolist()]


@functools.cache
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _by_name(module: Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(type(module).forward), args, strict=False), **kwargs)


def _is_a_mask(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dim() == 2


def _memory(mask: Any) -> Any:
    """ZeRO's hooks hand a module new aliases of its arguments."""
    return mask.data_ptr(), mask.shape


def _is_checkpointed() -> bool:
    """The recompute of a whole model could come to another choice than its forward."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    is_under_one = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return bool(is_under_one) or torch._C._current_graph_task_id() != -1
