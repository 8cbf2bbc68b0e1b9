"""A language model's head and its loss in one go: on labelled tokens only, and in chunks.

With a large vocabulary, the logits and the loss's copies of them are the peak of a step:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/loss/loss_utils.py

Here the head returns lazy logits. If they reach `cross_entropy` unread, the loss and the head's
gradients come straight from the hidden states. Whoever reads the logits or their gradient gets the
true values, with no collective, so one rank may do so alone.
"""

import types
import weakref
from typing import Any, cast

import torch
import torch.nn.functional as F

from ..runs import recorder
from ..runtime.zero import SMALLEST_VOCABULARY, Module, full_shape
from .lazy import Lazy, Origin

# Each chunk passes over the head's gradient and rounds it, so there are few, and none is tiny.
MOST_CHUNKS, FEWEST_ROWS = 8, 256
# A script that reads the logits in this many calls in a row is better off with the plain head.
MOST_READS = 2
TUNED = "head on labelled tokens"
HEAD = "_mylaunch_head"


class Head:
    def __init__(self) -> None:
        self.has_labels = False
        # In how many calls in a row the logits were read, and whether the last is one of them.
        self.reads, self.was_read = 0, False
        # The bytes of the logits that were left out, with a cast of them: they may yet be read.
        self.logits_bytes = 0
        self.living: weakref.WeakSet[Logits] = weakref.WeakSet()

    def note_labels(self, kwargs: dict[str, Any]) -> None:
        """Before each call of the model."""
        self.has_labels = any(kwargs.get(name) is not None for name in ("labels", "shift_labels"))

    @property
    def is_chunked(self) -> bool:
        """Whether this call of the model is going to leave the logits out."""
        return self.has_labels and self.reads < MOST_READS

    def before_the_step(self, engine: Any) -> None:
        """A script may read the logits after the step, and they come from the old weight."""
        is_a_copy = engine.zero_optimization_partition_weights() and engine.seq_dp_world_size > 1
        for logits in () if is_a_copy else list(self.living):
            logits.inputs[1:] = [t if t is None else t.clone() for t in logits.inputs[1:]]
        self.living.clear()


def take(model: Module) -> Head | None:
    layer: Any = getattr(model, "get_output_embeddings", lambda: None)()
    if type(layer) is not torch.nn.Linear or full_shape(layer.weight)[0] < SMALLEST_VOCABULARY:
        return None
    if "forward" not in vars(layer):
        layer.forward = types.MethodType(forward, layer)
    head = vars(layer)[HEAD] = Head()
    return head


def forward(head: Any, input: torch.Tensor) -> torch.Tensor:
    """Only a forward's first call of the head is lazy: a script with more has its own chunks."""
    state = None if torch.compiler.is_compiling() else vars(head).get(HEAD)
    if state and state.has_labels:
        state.has_labels = False
        if state.reads < MOST_READS and _suits(input, head.weight):
            return _Head.apply(input, head.weight, head.bias, state)
        if state.reads >= MOST_READS:
            state.logits_bytes = 0
            recorder.tuned(TUNED, False)
    return F.linear(input, head.weight, head.bias)


def _suits(hidden: torch.Tensor, weight: torch.Tensor) -> bool:
    """The gradients are made before the loss is scaled, and in fp16 they would underflow."""
    device = hidden.device.type
    cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    is_plain = type(hidden) is torch.Tensor and type(weight) is torch.nn.Parameter
    # Under a checkpoint the recompute would take the plain path, and save other tensors.
    is_watched = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    same_dtype = hidden.dtype == weight.dtype == cast != torch.float16
    return is_plain and same_dtype and torch.is_grad_enabled() and not is_watched


class Logits(Origin):
    """Holds the whole weight as it was in the forward, also after ZeRO-3 has released it."""

    def __init__(self, hidden: Any, weight: Any, bias: Any, state: Head) -> None:
        self.wanted = [t is not None and t.requires_grad for t in (hidden, weight, bias)]
        self.inputs = inputs = [t if t is None else t.detach() for t in (hidden, weight, bias)]
        state.reads *= state.was_read
        state.was_read = False

        # Not a method: with a reference cycle the weight would wait for the garbage collector.
        def compute() -> torch.Tensor:
            state.reads, state.was_read = state.reads + 1, True
            logits = torch._C._nn.linear(*inputs)
            inputs.clear()
            return logits

        super().__init__(compute)
        state.living.add(self)

    def cross_entropy(self, logits: Lazy, *args: Any, **options: Any) -> torch.Tensor | None:
        [target] = args
        is_plain = all(options[name] is None for name in ("weight", "size_average", "reduce"))
        if not (logits.is_unread and is_plain) or options["label_smoothing"]:
            return None
        hidden, weight, *_ = cast("list[torch.Tensor]", self.inputs)
        rows = hidden.shape[:-1].numel()
        fits = logits.shape == (rows, len(weight)) and target.shape == (rows,)
        if not fits or target.dtype != torch.long or options["reduction"] not in ("mean", "sum"):
            return None
        recorder.tuned(TUNED, True)
        return _Loss.apply(logits, target, options["ignore_index"], options["reduction"])


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, state: Head) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight)
        like = hidden.new_empty((*hidden.shape[:-1], len(weight)), device="meta")
        state.logits_bytes = like.numel() * 4 + (like.nbytes if like.element_size() < 4 else 0)
        return Lazy.make(Logits(hidden, weight, bias, state), like, hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        if isinstance(gradient, Lazy) and gradient.is_unread:
            origin: Any = gradient.origin
            if origin.of_inputs:
                of_inputs, origin.of_inputs = origin.of_inputs, None
                return *of_inputs, None
        hidden, weight = ctx.saved_tensors
        rows, wanted = gradient.reshape(-1, len(weight)), ctx.needs_input_grad
        return (
            (rows @ weight).view(hidden.shape) if wanted[0] else None,
            rows.T @ hidden.reshape(len(rows), -1) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Any, target: Any, ignored: int, reduction: str) -> torch.Tensor:
        origin = logits.origin
        labelled = (target != ignored).nonzero().view(-1)
        total, ctx.of_inputs = _in_chunks(origin.inputs, origin.wanted, labelled, target[labelled])
        ctx.count, ctx.divisor = len(labelled), len(labelled) if reduction == "mean" else 1
        ctx.like, ctx.options = logits.on_meta(), (ignored, reduction)
        ctx.save_for_backward(target, *origin.inputs)
        return (total / ctx.divisor).to(logits.dtype)

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[Any, ...]:
        target, *inputs = ctx.saved_tensors
        like, (ignored, reduction) = ctx.like, ctx.options

        def of_logits() -> torch.Tensor:
            logits = torch._C._nn.linear(*inputs).view(like.shape).to(like.dtype).requires_grad_()
            with torch.enable_grad():
                loss = F.cross_entropy(logits, target, ignore_index=ignored, reduction=reduction)
            return torch.autograd.grad(loss, logits, scale)[0]

        # They are scaled in place, so a second backward of this graph takes the plain way.
        origin: Any = Origin(of_logits)
        origin.of_inputs, ctx.of_inputs = ctx.of_inputs, None
        for gradient in origin.of_inputs if origin.of_inputs and ctx.count else ():
            if gradient is not None:
                gradient.mul_(scale.float() / ctx.divisor)
        return Lazy.make(origin, like, scale.device), None, None, None


def _in_chunks(inputs: list[Any], wanted: list[bool], labelled: Any, labels: Any) -> Any:
    """The sum of the labelled rows' losses, and its gradient for each input that wants one."""
    hidden, weight, bias = inputs
    rows = hidden.reshape(-1, hidden.shape[-1])
    of_rows = rows.new_zeros(rows.shape) if wanted[0] else None
    of_weight = None
    of_bias = bias.new_zeros(bias.shape) if wanted[2] else None
    total = rows.new_zeros((), dtype=torch.promote_types(rows.dtype, torch.float32))
    length = max(FEWEST_ROWS, -(-len(rows) // MOST_CHUNKS))
    for numbers, targets in zip(labelled.split(length), labels.split(length), strict=True):
        chunk = rows[numbers]
        scores = torch._C._nn.linear(chunk, weight, bias).log_softmax(1, dtype=total.dtype)
        # No label is ignored here, and a wrong one is an error as before.
        total += F.nll_loss(scores, targets, reduction="sum", ignore_index=-(2**62))
        scores.exp_().scatter_add_(1, targets[:, None], scores.new_full((len(chunk), 1), -1))
        scores = scores.to(weight.dtype)
        if of_rows is not None:
            of_rows[numbers] = scores @ weight
        if wanted[1]:
            of_weight = scores.T @ chunk if of_weight is None else of_weight.addmm_(scores.T, chunk)
        if of_bias is not None:
            of_bias += scores.sum(0)
    return total, [None if of_rows is None else of_rows.view(hidden.shape), of_weight, of_bias]
