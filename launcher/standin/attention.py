"""`scaled_dot_product_attention` as a GPU runs it: one fused op, which keeps no scores.

Left alone, torch would take the math path. The fused op also counts as random, even without
dropout, and that changes what the compiler does with a checkpoint.
https://github.com/pytorch/pytorch/blob/v2.13.0/aten/src/ATen/native/transformers/cuda/sdp_utils.cpp
"""

import math
from typing import Any

import torch
from torch import Tensor

from .frames import unseen_by_dynamo
from .node import Node

_library = torch.library.Library("aten", "IMPL")
# The kernel's log-sum-exp has a multiple of this many rows.
ROWS = 32
_is_hollow = False


@unseen_by_dynamo
def choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch chooses: flash, else the efficient kernel, else the math path."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    is_fused = query.dim() == 4 and query.dtype != torch.float64 and query.numel() and key.numel()
    is_flash = is_fused and attn_mask is None and _suits_flash(query, key, value, is_causal)
    if is_flash and _is_hollow:  # the stand-in can only size that kernel
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if not (is_flash or (is_fused and _suits_the_efficient_kernel(query, key, value))):
        operands = query, key, value, attn_mask, dropout_p, is_causal
        math_path = torch.ops.aten._scaled_dot_product_attention_math
        return math_path(*operands, scale=scale, enable_gqa=enable_gqa)[0]
    if enable_gqa and query.shape[1] != key.shape[1]:
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    fused = torch.ops.aten._scaled_dot_product_efficient_attention
    return fused(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    has_its_shape = query.shape[-1] == value.shape[-1] <= 256
    has_its_shape = has_its_shape and (not is_causal or query.shape[2] == key.shape[2])
    return torch.backends.cuda.flash_sdp_enabled() and query.element_size() == 2 and has_its_shape


def _suits_the_efficient_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """It shares no keys among heads, and reads rows of 16 bytes."""
    is_aligned = not any(t.shape[-1] * t.element_size() % 16 for t in (query, value))
    is_enabled = torch.backends.cuda.mem_efficient_sdp_enabled()
    return is_enabled and is_aligned and query.shape[1] == key.shape[1]


def _weights(query: Tensor, key: Tensor, bias: Any, causal: bool, scale: float) -> Tensor:
    scores = query.float() @ key.float().mT * scale
    if bias is not None:
        scores += bias
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1), -math.inf)
    return torch._safe_softmax(scores, -1)


def _dropout(weights: Tensor, probability: float, seed: Tensor) -> Tensor | float:
    if not probability:
        return 1.0
    generator = torch.Generator(weights.device).manual_seed(int(seed))
    kept = torch.empty_like(weights).bernoulli_(1 - probability, generator=generator)
    return kept / (1 - probability)


def _heads_inside(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernel's results lie in memory as (batch, token, head, width)."""
    batch, heads, tokens, width = tensor.shape
    return tensor.new_empty(batch, tokens, heads, width, dtype=dtype).transpose(1, 2).copy_(tensor)


@unseen_by_dynamo
def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_sums: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    seed = torch.zeros((), dtype=torch.long, device="cpu")
    if dropout:
        seed.copy_(torch.randint(2**62, (), device=query.device))
    with torch.autocast("cuda", enabled=False):
        weights = _weights(query, key, bias, causal, scale or query.shape[-1] ** -0.5)
        output = (weights * _dropout(weights, dropout, seed)) @ value.float()
    rows = math.ceil(query.shape[2] / ROWS) * ROWS * keeps_sums
    sums = weights.new_zeros(*query.shape[:2], rows)
    return _heads_inside(output, query.dtype), sums, seed, torch.zeros_like(seed)


@unseen_by_dynamo
def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    scale, grad = scale or query.shape[-1] ** -0.5, grad.float()
    with torch.autocast("cuda", enabled=False):
        weights = _weights(query, key, bias, causal, scale)
        kept = _dropout(weights, dropout, seed)
        of_weights = grad @ value.float().mT * kept
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        of_query, of_key = of_scores @ key.float(), of_scores.mT @ query.float()
        of_inputs = of_query * scale, of_key * scale, (weights * kept).mT @ grad
    of_bias = of_scores.to(bias.dtype) if bias is not None and wanted[3] else None
    return *(_heads_inside(gradient, query.dtype) for gradient in of_inputs), of_bias


def install(node: Node) -> None:
    global _is_hollow
    _is_hollow = node.hollow
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", choose, key)
    if node.hollow:
        return
    for name, kernel in {"attention": forward, "attention_backward": backward}.items():
        _library.impl(f"_scaled_dot_product_efficient_{name}", kernel, "CUDA", allow_override=True)
