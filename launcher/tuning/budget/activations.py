"""Keep the activations of a block that the script checkpoints, so that it needs no recompute.

transformers checkpoints inside a block's forward, and a script round its call. Neither can tell.
"""

import contextlib
import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from ...runs import clock
from ...runtime.zero import Module, full_bytes, full_shape
from ...sharding.block import block_of
from . import effects
from .forecast import Measurement, Sizes, growth
from .meter import Meter

# Where transformers keeps a block's checkpoint function.
FUNCTION = "_gradient_checkpointing_func"
CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "determinism_check", "debug")
CHECKPOINT_OPTIONS += ("context_fn", "early_stop")  # type: ignore[assignment]
# A compiled backward then recomputes all pointwise results. A lower `activation_memory_budget`
# or `aggressive_recomputation` would also repeat attention kernels that torch does not know.
RECOMPUTE_WHAT_IS_CHEAP = {
    f"ban_recompute_{case}": False
    for case in ("used_far_apart", "long_fusible_chains", "materialized_backward")
}

UNSEEN = math.inf, math.inf


class Activations:
    def __init__(self, kinds: Mapping[Module, Hashable], meter: Meter) -> None:
        self.kinds = {block: kind for block, kind in kinds.items() if not effects.has_state(block)}
        self.meter = meter
        # The checkpointed blocks, the last first: its activations are freed soonest.
        self.blocks: list[Module] = []
        self.kept: set[Module] = set()
        # Those that a forward changes. A recompute changes them again, so it cannot be skipped.
        self.changing: set[Module] = set()
        # For each kind of block: the bytes that one keeps, and the inputs that it kept them for.
        self.counted: dict[Hashable, tuple[int, Sizes]] = {}
        # The seconds lost for each byte that is gathered, and the seconds of a block's forward.
        self.transfer = self.forward_seconds = 0.0
        self.is_measuring = False
        # For each block: the memory in use at its call, and an estimate of what it would keep.
        self.at_call: dict[Module, tuple[int, float]] = {}
        self._marks: list[Any] = []
        self._to_count: set[Hashable] = set()
        self._saved: Counter[Module] = Counter()

    def look_for_checkpoints(self) -> None:
        """A script may turn checkpointing on at any time."""
        for block in self.kinds:
            is_on = vars(block).get("gradient_checkpointing") and block.training
            if is_on and _is_torchs(vars(block).get(FUNCTION)):
                self.offer(block)

    def offer(self, block: Module) -> None:
        if block not in self.blocks and block not in self.changing:
            self.blocks = [b for b in reversed(self.kinds) if b is block or b in self.blocks]

    def prices(self, sizes: Sizes, measured: Measurement) -> list[float]:
        """A recompute holds a block's activations too, so the measured peak is a bound for them.

        That may be far too high, so one block of each kind is offered at a generous estimate.
        """
        scale, prices = max(growth(sizes, measured.sizes), 1), []
        counted = {kind: n * _scale(sizes, then) for kind, (n, then) in self.counted.items()}
        estimated = set()
        for block in self.blocks:
            kind, (above, estimate) = self.kinds[block], measured.of_block.get(block, UNSEEN)
            bound = min(above, math.inf if kind in estimated else estimate, measured.transient)
            prices.append(min(counted.get(kind, math.inf), max(bound, 1) * scale))
            estimated.add(kind)
        return prices

    def keep(self, count: int, sizes: Sizes) -> None:
        self.kept = set(self.blocks[:count])
        exact = {kind for kind, (_, then) in self.counted.items() if growth(sizes, then) <= 1}
        self._to_count = {self.kinds[block] for block in self.kept} - exact

    def begin(self, *, measuring: bool) -> None:
        self.is_measuring, self.at_call, self._marks = measuring, {}, []
        self.blocks = [block for block in self.blocks if block not in self.changing]
        self._saved.clear()

    def end(self, sizes: Sizes) -> None:
        for block, saved in reversed(self._saved.most_common()):
            self.counted[self.kinds[block]] = saved, sizes
        if len(self._marks) >= 4 and self.blocks:
            spans = [clock.between(*pair) for pair in itertools.pairwise(self._marks)]
            size = sum(map(full_bytes, self.blocks[0].parameters()))
            self.forward_seconds = statistics.median(spans[::2])
            self.transfer = statistics.median(spans[1::2]) / size
        self.begin(measuring=False)

    @property
    def recompute(self) -> float:
        """The seconds lost for each byte that is not kept. One block must be tried to know."""
        counts = [count for count, _ in self.counted.values()]
        return self.forward_seconds / max(max(counts), 1) if counts else float("inf")

    def around_call(self, block: Module, args: Any) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if not (_is_a_training_forward() and block in self.blocks):
            return stack
        if self.is_measuring:
            used, earlier = self.at_call.get(block, (self.meter.in_use(), 0))
            self.at_call[block] = used, earlier + _estimate(block, args)
            self._marks.append(clock.mark())
            stack.callback(lambda: self._marks.append(clock.mark()))
        stack.enter_context(self.watching(block))
        if self.keeps(block):
            stack.enter_context(_without_checkpoint(block, args))
            stack.enter_context(torch._functorch.config.patch(RECOMPUTE_WHAT_IS_CHEAP))
            if self.kinds[block] in self._to_count:
                stack.enter_context(self._counting(block))
        return stack

    def checkpoint(self, block: Module, torchs: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """The script's own `checkpoint` round a call of the block."""
        if not (_is_a_training_forward() and _changes_nothing(kwargs, args)):
            return torchs(function, *args, **kwargs)
        # Its first checkpoint may come long after the steps that were measured.
        is_new = block not in self.blocks
        self.offer(block)
        with self.watching(block, is_new=is_new):
            if not self.keeps(block):
                return torchs(function, *args, **kwargs)
            own = {name: v for name, v in kwargs.items() if name not in CHECKPOINT_OPTIONS}
            return function(*args, **own)

    def keeps(self, block: Module) -> bool:
        """Not inside another checkpoint, whose recompute has to save what its forward saved."""
        is_enclosed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        return block in self.kept and not is_enclosed

    @contextlib.contextmanager
    def watching(self, block: Module, *, is_new: bool = False) -> Iterator[None]:
        is_watched = is_new or self.is_measuring or block in self.kept
        before = effects.snapshot(block) if is_watched else None
        yield
        if before is not None and effects.snapshot(block) != before:
            self.changing.add(block)

    def _counting(self, block: Module) -> Any:
        seen: set[int] = set()

        def count(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, torch.nn.Parameter):
                return tensor  # the very object: ZeRO-3 gives it new memory for the backward
            is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
            storage = tensor.untyped_storage() if is_dense else None
            if storage is not None and storage.data_ptr() not in seen:
                seen.add(storage.data_ptr())
                self._saved[block] += storage.nbytes()
            return tensor.detach()

        return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)


def _estimate(block: Module, args: Any) -> float:
    """Four times what passes through each matrix in fp32, and the scores of an attention."""
    shapes = [shape for weight in block.parameters() if len(shape := full_shape(weight)) > 1]
    hidden = args[0] if args else None
    if not isinstance(hidden, torch.Tensor) or hidden.dim() != 3 or set(map(len, shapes)) != {2}:
        return math.inf
    samples, length, width = hidden.shape
    # Few heads are narrower than 32, and the samples may be the second dimension.
    scores = max(samples, length) * max(width // 32, 1)
    return 4 * 4 * samples * length * (sum(map(sum, shapes)) + scores)


def _scale(sizes: Sizes, then: Sizes) -> float:
    """Forwards that need no gradient keep nothing, so only inputs that both have count."""
    return growth({key: size for key, size in sizes.items() if key in then}, then)


def _is_torchs(function: Any) -> bool:
    return getattr(function, "func", function) is torch.utils.checkpoint.checkpoint


def _changes_nothing(options: dict[str, Any], args: Any) -> bool:
    """A reentrant checkpoint gives no gradients unless an input needs one."""
    needs_one = any(torch.is_tensor(arg) and arg.requires_grad for arg in args)
    return needs_one or options.get("use_reentrant") is False


def _just_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextlib.contextmanager
def _without_checkpoint(block: Module, args: Any) -> Iterator[None]:
    function = vars(block).get(FUNCTION)
    if not (_is_torchs(function) and _changes_nothing(getattr(function, "keywords", {}), args)):
        yield
        return
    vars(block)[FUNCTION] = _just_call
    try:
        yield
    finally:
        vars(block)[FUNCTION] = function


def _is_a_training_forward() -> bool:
    is_recompute = torch._C._current_graph_task_id() != -1
    return torch.is_grad_enabled() and not is_recompute


def checkpoint_unless_kept(torchs: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    called = function.func if isinstance(function, functools.partial) else function
    module = getattr(called, "__self__", called)
    block = block_of(module) if isinstance(module, torch.nn.Module) else None
    if block is None or block.activations is None:
        return torchs(function, *args, **kwargs)
    return block.activations.checkpoint(module, torchs, function, args, kwargs)
