"""Run a module that treats each token by itself on the needed tokens only."""

import types
from typing import Any

import torch

from ...runtime.zero import Module
from .tokens import Tokens, current

LINEARS = {
    ("torch.nn.modules.linear", "Linear.forward"),
    ("transformers.pytorch_utils", "Conv1D.forward"),
    ("bitsandbytes.nn.modules", "Linear4bit.forward"),
}


def is_linear(module: Module) -> bool:
    forward = type(module).forward
    return (forward.__module__, getattr(forward, "__qualname__", "")) in LINEARS


def is_experts(module: Module) -> bool:
    """transformers' interface for a mixture's experts, which drops no token."""
    code = getattr(type(module).forward, "__code__", None)
    return bool(code and code.co_qualname.startswith("use_experts_implementation."))


def is_free(module: Module) -> bool:
    """Whether it has its class's forward, or ours round that."""
    own = vars(module).get("forward")
    return own is None or getattr(own, "__func__", None) in FORWARDS


def skip_padding_in(module: Module) -> None:
    if is_free(module):
        forward = FORWARDS[0 if is_linear(module) else 1 if is_experts(module) else 2]
        module.forward = types.MethodType(forward, module)


def compute_padding_in(module: Module) -> None:
    if is_free(module):
        vars(module).pop("forward", None)


def of_a_linear(module: Any, *args: Any, **kwargs: Any) -> Any:
    tokens, forward = current.tokens, type(module).forward
    if tokens is None or kwargs or len(args) != 1 or not _applies(tokens, module, args[0]):
        return forward(module, *args, **kwargs)
    rows = forward(module, args[0].flatten(0, 1).index_select(0, tokens.take))
    return _in_place(rows, tokens).view(*tokens.put.shape, rows.shape[1])


def of_experts(module: Any, *args: Any, **kwargs: Any) -> Any:
    """They take the tokens, their experts and those experts' weights, with no rows."""
    tokens, forward = current.tokens, type(module).forward
    is_usual = tokens is not None and not kwargs and len(args) == 3 and args[0].dim() == 2
    if tokens is None or not is_usual or len(args[0]) != tokens.put.numel():
        return forward(module, *args, **kwargs)
    if not _is_checked(tokens, module, args[0]):
        return forward(module, *args)
    return _in_place(forward(module, *(x.index_select(0, tokens.take) for x in args)), tokens)


def of_an_mlp(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Its wide activations then exist for no pad. Otherwise each of its linears is on its own."""
    tokens = current.tokens
    if tokens is None or tokens.is_watched or _needs_the_layout(module):
        return type(module).forward(module, *args, **kwargs)
    return of_a_linear(module, *args, **kwargs)


FORWARDS = of_a_linear, of_experts, of_an_mlp
for _each in FORWARDS:
    _each.__name__ = "forward"  # pickle looks a method up by this name


def _needs_the_layout(module: Module) -> bool:
    """A hook expects it, and dropout draws by it. A script may add either at any time."""
    for part in module.modules():
        has_hooks = part._forward_pre_hooks or part._forward_hooks or part._backward_hooks
        if (has_hooks and part is not module) or (isinstance(part, torch.nn.Dropout) and part.p):
            return True
    return False


def _applies(tokens: Tokens, module: Module, x: Any) -> bool:
    has_the_layout = x.dim() == 3 and x.shape[:2] == tokens.put.shape
    return has_the_layout and _is_checked(tokens, module, x)


def _is_checked(tokens: Tokens, module: Module, x: torch.Tensor) -> bool:
    """Where no gradient passes, as in frozen first layers, none can show that a pad is read."""
    if tokens.witness is None:
        return True
    has_one = x.requires_grad or any(weight.requires_grad for weight in module.parameters())
    return has_one and torch.is_grad_enabled()


def _in_place(rows: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    if tokens.witness is None:
        return rows.index_select(0, tokens.put.flatten())
    return _Put.apply(rows, tokens.witness, tokens.take, tokens.put, tokens.is_pad)


class _Put(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Any, witness: Any, take: Any, put: Any, is_pad: Any) -> Any:
        ctx.save_for_backward(take, is_pad)
        return rows.index_select(0, put.flatten())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        take, is_pad = ctx.saved_tensors
        # After an overflow in fp16 the pads have NaN, which does not count here.
        reached = gradient.detach().abs().amax(1) > 0
        found = torch.stack([(reached & is_pad.flatten()).any(), reached.any()])
        return gradient.index_select(0, take), found.float(), None, None, None
