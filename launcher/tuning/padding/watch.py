"""Follow a block through one eager call.

That finds the modules which treat each token by itself. It also finds what no gradient shows: a
pad may take an expert's capacity from a token, or move a detached statistic of the batch.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from ...runtime.zero import Module
from ..budget import effects
from . import layers

POINTWISE = {"add", "sub", "mul", "div", "neg", "pow", "square", "clamp", "to", "type_as", "float"}
POINTWISE |= {"silu", "gelu", "relu", "tanh", "sigmoid", "contiguous", "dtype", "device"}
# These choose within a token, if their result still has a row for each.
ROUTING = {"topk", "gather", "scatter_", "unsqueeze", "expand", "reshape", "view", "to", "bool"}
ROUTING |= {"__invert__", "masked_fill"}
WITHOUT_A_GRADIENT = {"detach", "data", "item", "tolist", "numpy", "round", "floor", "sign"}


@dataclass
class _Open:
    """A module whose call is in progress."""

    input: Any
    began: int
    state: Any
    is_by_token: bool


class Watch(TorchFunctionMode):
    def __init__(self, block: Module, hidden: torch.Tensor, shape: torch.Size) -> None:
        super().__init__()
        self._block, self._shape, self._had_gradients = block, shape, torch.is_grad_enabled()
        # The tensors that a pad's value may reach, with the number of the op that made each.
        self._made, self._ops = WeakTensorKeyDictionary({hidden: 0}), 0
        # Those among them that no gradient goes back through, such as a token's experts.
        self._choices = WeakTensorKeyDictionary()
        self._open: list[_Open] = []
        self._within_known = 0
        # For the path of each module that was called: whether it may leave the padding out.
        self.may_skip: dict[str, bool] = {}
        # The first op through which a pad may act with no gradient.
        self.blind_spot: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, module in list(self._block.named_modules())[1:]:
                after = functools.partial(self._after, path)
                stack.enter_context(
                    module.register_forward_pre_hook(self._before, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(after, prepend=True))
            with self:
                yield

    def _before(self, module: Module, args: Any, kwargs: Any) -> None:
        with torch._C.DisableTorchFunction():
            fits = not kwargs and len(args) == 1 and self._has_the_layout(args[0])
            is_by_token = layers.is_free(module) and (fits or layers.is_experts(module))
            self._within_known += _is_known(module)
            first = args[0] if args else None
            self._open.append(_Open(first, self._ops, effects.snapshot(module), is_by_token))

    def _after(self, path: str, module: Module, args: Any, output: Any) -> None:
        with torch._C.DisableTorchFunction():
            call = self._open.pop()
            if _is_known(module):
                self._within_known -= 1
                self._saw([t for t in args if torch.is_tensor(t)], [output], len(args) == 1)
                fits = call.is_by_token
            else:
                has_products = any(map(layers.is_linear, module.modules()))
                fits = call.is_by_token and has_products and self._has_the_layout(output)
            fits = fits and effects.snapshot(module) == call.state
            self.may_skip[path] = fits and self.may_skip.get(path, True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if torch.compiler.is_compiling() or self._within_known:
            return result
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        inputs = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        takes_only_a_shape = name.startswith("new_") or name.endswith("_like")
        if any(each in self._made for each in inputs):
            outputs = [each for each in tree_leaves(result) if torch.is_tensor(each)]
            outputs = inputs[:1] if name == "__setitem__" else [] if takes_only_a_shape else outputs
            self._saw(inputs, outputs, _is_by_token(name, args, kwargs))
            if not self.blind_spot and self._has_no_gradient(name, inputs, outputs, kwargs):
                self.blind_spot = name
        return result

    def _saw(self, inputs: list[Any], outputs: list[Any], is_by_token: bool) -> None:
        self._ops += 1
        for call in self._open:
            foreign = (
                t for t in inputs if t is not call.input and self._made.get(t, 0) <= call.began
            )
            call.is_by_token &= is_by_token and all(t.dim() < 2 for t in foreign)
        for output in filter(torch.is_tensor, outputs):
            self._made.setdefault(output, self._ops)

    def _has_no_gradient(self, name: str, inputs: Any, outputs: Any, kwargs: Any) -> bool:
        # An autograd function has a backward of its own, and turns both modes off.
        is_in_no_grad = torch._C._is_fwd_grad_enabled() and not torch.is_grad_enabled()
        if name in ("__bool__", "__int__", "__float__") or name in WITHOUT_A_GRADIENT:
            return torch._C._is_fwd_grad_enabled() or name not in ("detach", "data")
        if outputs and is_in_no_grad and self._had_gradients:
            return True
        sources = [each in self._choices for each in inputs if each in self._made]
        choices = [
            t for t in outputs if all(sources) or not (t.is_floating_point() or t.is_complex())
        ]
        self._choices.update((each, True) for each in choices)
        if name in ROUTING or (name in POINTWISE and any(sources)):
            return not all(map(self._has_a_row_a_token, outputs if any(sources) else choices))
        # A softmax drops a maximum's indices, and attention also returns a generator's state.
        is_idle = (
            (name == "max" and kwargs.get("dim") == -1) or "attn" in name or "attention" in name
        )
        return bool(outputs and any(sources)) or bool(choices and not is_idle)

    def _has_the_layout(self, x: Any) -> bool:
        return torch.is_tensor(x) and x.dim() == 3 and x.shape[:2] == self._shape

    def _has_a_row_a_token(self, x: torch.Tensor) -> bool:
        return x.shape[:2] == self._shape or x.shape[:1] == (self._shape.numel(),)


def _is_known(module: Module) -> bool:
    return layers.is_free(module) and (layers.is_linear(module) or layers.is_experts(module))


def _is_by_token(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("chunk", "split"):
        return kwargs.get("dim", args[2] if len(args) > 2 else 0) == -1
    return kwargs.get("p") == 0 if name == "dropout" else name in POINTWISE
