"""One module's weights through a micro-batch.

Each module of an engine's model has a `Block`. Terms:
- A *repeated* module is one of those that are compiled as a unit, such as a decoder layer.
- A *leaf* is gathered as one, and ZeRO-3 puts no hooks inside it.
- A block *owns* a weight if it is the repeated module above it, or else the module that has it.

Repeated modules, the modules above them and the root have one pair of hooks, `_before` and
`_after`. ZeRO-3's own four hooks for such a module are called from that pair.
"""

import contextlib
import enum
import functools
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ..runs import clock
from ..runtime.callers import Scope
from ..runtime.zero import OFFLOAD, Module, is_gathered, outside_inference_mode
from . import barrier, nested
from .alone import Alone
from .weight import Turns, record_of

BLOCK, REMAINING = "_mylaunch_block", "ds_grads_remaining"
# Entered round a call of a block whose ops are being watched.
runs_eager = Scope()
_STEP_ID = "_PartitionedParameterCoordinator__step_id"


class State(enum.Enum):
    SHARDED = enum.auto()
    GATHERED = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    # Its gradients have gone to ZeRO, and its weights are released unless they are kept.
    REDUCED = enum.auto()


@dataclass
class Call:
    """A call of the module that is in progress."""

    # If Python is handling another exception when the call ends, the call has failed.
    outer_exception: BaseException | None = field(default_factory=sys.exception)
    contexts: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    barrier: torch.Tensor | None = None
    # The number of the call's first autograd node. None if it needs no gradients.
    first_node: int | None = None


class Model(Protocol):
    """What a block needs of the model that it is a part of."""

    repeated: list["Block"]
    turns: Turns
    alone: Alone | None
    forwards: int

    @property
    def is_running(self) -> bool: ...

    def call_begins(
        self, block: "Block", contexts: contextlib.ExitStack, args: Any, kwargs: dict[str, Any]
    ) -> None: ...

    def note_use(self, block: "Block") -> None: ...

    def limit_lead(self) -> None: ...


class Block:
    def __init__(self, model: Model, module: Module) -> None:
        self.model, self.module = model, module
        self.state = State.SHARDED
        self.weights: list[Any] = []

        self.is_repeated = self.is_leaf = self.is_optional = False
        # Every rank reduces these in each backward, in one order. None where ranks cannot differ.
        self.barrier_weights: list[Any] | None = None
        # Its entry in the path check's log.
        self.use: int | None = None
        # What the memory budget has set. The last decides for each call.
        self.keeps_weights = self.holds_gradients = False
        self.activations: Any = None

        # An earlier engine may have this module too, as a part of another model.
        earlier = block_of(module)
        self._zero_hooks: tuple[Any, Any] = (
            earlier._zero_hooks if earlier else (OrderedDict(), OrderedDict())
        )
        self._calls: list[Call] = []
        # The backward that has last gathered it, and DeepSpeed's place in its trace then.
        self._entered: tuple[int, int] = (-1, -1)
        # The most inputs of a call whose gradients tell DeepSpeed that its backward has ended.
        self._inputs = 0
        self._listed: tuple[int, list[Any]] = (-1, [])
        vars(module)[BLOCK] = self

    @property
    def has_hooks(self) -> bool:
        return _before in self.module._forward_pre_hooks.values()

    def add_hooks(self) -> None:
        module = self.module
        if not self.has_hooks:
            module.register_forward_pre_hook(_before, with_kwargs=True)
        self._add_hook_after()

    def _add_hook_after(self) -> None:
        if _after not in self.module._forward_hooks.values():
            if self.is_repeated and self.module._forward_hooks:
                self.module.register_forward_hook(_before_other_hooks, prepend=True)
            self.module.register_forward_hook(_after, with_kwargs=True, always_call=True)

    def route_forward_through_hooks(self) -> None:
        """A model may call `block.forward(x)`, which torch's hooks do not see."""
        if "forward" not in vars(self.module):
            forward = _through_hooks(type(self.module).forward)
            self.module.forward = types.MethodType(forward, self.module)

    @contextlib.contextmanager
    def taking_zeros_hooks(self) -> Iterator[None]:
        """The hooks that are registered meanwhile are called by ours. Their handles still work."""
        self.add_hooks()
        own = vars(self.module)
        outer = own["_forward_pre_hooks"], own["_forward_hooks"]
        own["_forward_pre_hooks"], own["_forward_hooks"] = self._zero_hooks
        try:
            yield
        finally:
            own["_forward_pre_hooks"], own["_forward_hooks"] = outer

    def before_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._calls.append(call := Call())
        self.model.call_begins(self, call.contexts, args, kwargs)
        if alone := self.model.alone:
            alone.enter(self.module)
            call.contexts.callback(alone.leave)
            return args, kwargs
        for hook in self._zero_hooks[0].values():  # the first of them leads to `gather`
            args = hook(self.module, args) or args
        if self._zero_hooks[0]:
            self._run_in(self.state if self._is_in_its_backward() else State.FORWARD)
        if torch.is_grad_enabled() and (self.is_repeated or self.barrier_weights):
            kwargs = self._mark_backwards_end(call, args, kwargs)
            self._inputs = max(self._inputs, vars(self.module).get(REMAINING, 0))
        if self.activations:
            call.contexts.enter_context(self.activations.around_call(self.module, args))
        return args, kwargs

    def before_other_hooks(self, output: Any) -> Any:
        """An earlier hook may keep the output, and the loss may use no other."""
        if not self._calls or self._calls[-1].first_node is None:
            return output
        change = functools.partial(self._joined_and_gathering, self._calls[-1])
        return nested.change_some(change, _results(nested.tensors(output)), output)

    def after_call(self, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if not self._calls:  # a hook before ours has failed, or the module has only this one
            return output
        call = self._calls.pop()
        with call.contexts:
            if sys.exception() is not call.outer_exception or self.model.alone:
                return output
            if call.first_node is not None:
                output = self._mark_backwards_start(call, args, kwargs, output)
            for hook in self._zero_hooks[1].values():  # the first of them leads to `release`
                changed = hook(self.module, args, output)
                output = output if changed is None else changed
        return output

    def gather(self, by_zero: Callable[[], None]) -> None:
        if not (self.model.is_running or torch.is_grad_enabled()):
            self._begin_call_of_a_part()
        if alone := self.model.alone:
            sys.modules[OFFLOAD].FWD_MODULE_STACK.append(self.module)  # ZeRO's next hook pops it
            alone.enter(self.module)
            return
        self.model.note_use(self)
        with outside_inference_mode(), clock.phase(clock.WAITING):
            by_zero()
        if not self._is_in_its_backward():
            self.state = State.GATHERED

    def release(self, by_zero: Callable[[], None]) -> None:
        """A module's backward may start a recompute that runs the module's forward to its end."""
        if alone := self.model.alone:
            alone.leave()
            return
        if self._is_in_its_backward():
            return
        with outside_inference_mode():
            by_zero()
        self.state = State.GATHERED if self.keeps_weights else State.SHARDED
        self.model.limit_lead()

    def gather_for_backward(self, by_zero: Callable[[], None], coordinator: Any) -> None:
        """DeepSpeed asks for each output that the loss uses, and ranks may use different ones.

        Each gather takes a place in its trace and starts a prefetch, so only the first is made.
        """
        backward = torch._C._current_graph_task_id()
        place = backward, getattr(coordinator, _STEP_ID)
        if self.state is State.BACKWARD and self._entered == place:
            return
        with clock.phase(clock.WAITING):
            by_zero()
        if self._inputs and vars(self.module)[REMAINING] <= 0:
            # Each call resets that count, so DeepSpeed would release only after the last call's.
            vars(self.module)[REMAINING] = self._inputs
        self._run_in(State.BACKWARD)
        self._entered = backward, getattr(coordinator, _STEP_ID)

    def release_after_backward(self, by_zero: Callable[[], None]) -> None:
        by_zero()
        self.state = State.REDUCED
        self.model.limit_lead()

    @outside_inference_mode()
    def keep_weights(self, keep: bool) -> None:
        """Whether its weights stay gathered between two uses."""
        had_kept, self.keeps_weights = self.keeps_weights, keep
        if had_kept and not keep:
            for weight in self.weights:
                if is_gathered(weight) and not (weight.ds_persist or weight.ds_active_sub_modules):
                    weight.partition()
            if self.state is State.GATHERED:
                self.state = State.SHARDED

    def named_weights(self) -> list[Any]:
        """The sharded ones. Listed in each forward, since a script may change the model."""
        if self._listed[0] != self.model.forwards:
            named = self.module.named_parameters()
            self._listed = self.model.forwards, [p for p in named if hasattr(p[1], "ds_id")]
        return self._listed[1]

    def _run_in(self, state: State) -> None:
        """A forward follows its own gather, and no leaf runs on a placeholder."""
        assert state is State.BACKWARD or self.state is State.GATHERED, self.state
        absent = self.is_leaf and [n for n, w in self.named_weights() if not is_gathered(w)]
        assert not absent, f"{absent} are not gathered in the {state.name} of their block"
        self.state = state

    def _begin_call_of_a_part(self) -> None:
        """The script itself calls a module that has only ZeRO's hooks, such as an embedding."""
        self._add_hook_after()
        self._calls.append(call := Call())
        self.model.call_begins(self, call.contexts, (), {})

    def _is_in_its_backward(self) -> bool:
        backward = torch._C._current_graph_task_id()
        return self.state is State.BACKWARD and self._entered[0] == backward != -1

    def _gathers_for_backward(self) -> bool:
        return self.is_repeated and bool(self._zero_hooks[1])

    def _mark_backwards_end(self, call: Call, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Nodes that are made before the module runs are the last that its backward runs."""
        module, weights = self.module, self.barrier_weights
        inputs = [t for t in nested.tensors((args, kwargs)) if t.requires_grad]
        if weights and not inputs and any(weight.requires_grad for weight in weights):
            # Another rank's input may need a gradient, and all must release the weights alike.
            inputs = [weights[0].new_empty(()).requires_grad_()]
        if self._gathers_for_backward() and inputs and not vars(module).get(REMAINING):
            # DeepSpeed has found no positional input that could tell it of the backward's end.
            first = inputs[0]
            inputs[0] = vars(module)["post_bwd_fn"].apply(first)
            kwargs = {
                name: inputs[0] if value is first else value for name, value in kwargs.items()
            }
        if weights is not None:
            call.barrier = barrier.add(self.model.turns, weights, inputs)
        call.first_node = torch.autograd._get_sequence_nr()
        return kwargs

    def _joined_and_gathering(self, call: Call, tensor: torch.Tensor) -> torch.Tensor:
        if self._gathers_for_backward():
            return vars(self.module)["pre_bwd_fn"].apply(_joined(call, tensor))
        return _joined(call, tensor)

    def _mark_backwards_start(self, call: Call, args: Any, kwargs: Any, output: Any) -> Any:
        """ZeRO-3's hook sees only the output. A result may also leave through an argument."""
        joined = functools.partial(_joined, call)
        joined_and_gathering = functools.partial(self._joined_and_gathering, call)
        hidden = [value for value in (*args, *kwargs.values()) if nested.can_be_filled(value)]
        if output is not None:
            nodes = [(tensor, tensor.grad_fn) for tensor in nested.tensors(hidden)]
            new = [t for t, node in nodes if node and node._sequence_nr() >= call.first_node]
            nested.change_some(joined_and_gathering, new, hidden)
            hidden = [vars(output)] if nested.is_opaque(output) else []
        nested.change_some(joined_and_gathering, _results(nested.tensors(hidden)[::-1]), hidden)
        if call.barrier is None:
            return output
        return nested.change_some(joined, _results(nested.tensors(output)), output)


def _joined(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if call.barrier is None else barrier.join(tensor, call.barrier)


def block_of(module: Any) -> Block | None:
    return vars(module).get(BLOCK)


def owner_of(weight: Any) -> Block | None:
    record = record_of(weight)
    return block_of(record.owner) if record else None


def is_kept(weight: Any) -> bool:
    owner = owner_of(weight)
    return owner is not None and owner.keeps_weights


def is_past_its_hooks(module: Module) -> bool:
    """Whether a repeated module that has our hooks is being called as `module.forward(x)`."""
    block = block_of(module)
    return block is not None and block.is_repeated and not block._calls and block.has_hooks


@torch._disable_dynamo
def _before(module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return vars(module)[BLOCK].before_call(args, kwargs)


@torch._disable_dynamo
def _after(module: Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    return vars(module)[BLOCK].after_call(args, kwargs, output)


@torch._disable_dynamo
def _before_other_hooks(module: Module, args: Any, output: Any) -> Any:
    return vars(module)[BLOCK].before_other_hooks(output)


def _through_hooks(eager: Any) -> Any:
    @functools.wraps(eager)
    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_past_its_hooks(module):
            return module._call_impl(*args, **kwargs)
        return eager(module, *args, **kwargs)

    forward.__name__ = "forward"  # pickle looks a method up by this name
    vars(forward)["eager_forward"] = eager
    return forward


def _results(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those that need a gradient. If a path that used no weight has none, any one will do."""
    floats = [t for t in tensors if t.is_floating_point() and not isinstance(t, torch.nn.Parameter)]
    return [tensor for tensor in floats if tensor.requires_grad] or floats[:1]
