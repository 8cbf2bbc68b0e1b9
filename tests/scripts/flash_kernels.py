"""Stand-ins for flash attention's two kernels, built as the real ones are.

Each is an autograd function round a forward and a backward custom op, and takes the longest
length as a Python int. The ops check the bounds that they are given.
"""

import itertools

import torch
from transformers import modeling_flash_attention_utils as flash

NAME = "flash_attention_2"


def attend(q, k, v, q_bounds, k_bounds, scale, causal, window):
    """The reference, on tensors of (tokens, heads, width)."""
    outputs = []
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (q_bounds, k_bounds)), strict=True):
        keys, values = (t[c:d].repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        scores = torch.einsum("qhw,khw->hqk", q[a:b].float(), keys.float()) * scale
        behind = torch.arange(b - a)[:, None] + (d - c) - (b - a) - torch.arange(d - c)
        hidden = ((behind < 0) & causal) | ((behind.abs() > window) & (window >= 0))
        weights = scores.masked_fill(hidden.to(q.device), -torch.inf).softmax(-1)
        outputs.append((weights, keys.float(), values.float(), (a, b), (c, d)))
    return outputs


@torch.library.custom_op("stand_in::forward", mutates_args=())
def forward_op(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_bounds: torch.Tensor,
    k_bounds: torch.Tensor,
    longest: int,
    scale: float,
    causal: bool,
    window: int,
) -> torch.Tensor:
    assert q_bounds.dtype == torch.int32
    assert (int(q_bounds[-1]), int(q_bounds.diff().max())) == (len(q), longest)
    parts = attend(q, k, v, q_bounds.tolist(), k_bounds.tolist(), scale, causal, window)
    output = torch.cat([torch.einsum("hqk,khw->qhw", p[0], p[2]) for p in parts])
    return output.to(q.dtype).contiguous()


@torch.library.custom_op("stand_in::backward", mutates_args=())
def backward_op(
    grad: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_bounds: torch.Tensor,
    k_bounds: torch.Tensor,
    scale: float,
    causal: bool,
    window: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    dq, dk, dv = (t.new_zeros(t.shape) for t in (q, k, v))
    parts = attend(q, k, v, q_bounds.tolist(), k_bounds.tolist(), scale, causal, window)
    for weights, keys, values, (a, b), (c, d) in parts:
        own = grad[a:b].float()
        dweights = torch.einsum("qhw,khw->hqk", own, values)
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdim=True)) * scale
        dq[a:b] = torch.einsum("hqk,khw->qhw", dscores, keys)
        for target, left, right in (dk, dscores, q[a:b].float()), (dv, weights, own):
            by_head = torch.einsum("hqk,qhw->khw", left, right)
            target[c:d] = by_head.unflatten(1, (k.shape[1], -1)).sum(2)
    return dq, dk, dv


forward_op.register_fake(lambda q, *_: q.new_empty(q.shape))
backward_op.register_fake(lambda _, q, k, v, *__: tuple(t.new_empty(t.shape) for t in (q, k, v)))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, q_bounds, k_bounds, longest, scale, causal, window):
        ctx.save_for_backward(q, k, v, q_bounds, k_bounds)
        ctx.options = scale, causal, window
        return forward_op(q, k, v, q_bounds, k_bounds, longest, scale, causal, window)

    @staticmethod
    def backward(ctx, grad):
        return *backward_op(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6


def varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    scale = softmax_scale or q.shape[-1] ** -0.5
    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q
    return Attention.apply(q, k, v, *bounds, scale, causal, window_size[0])


def dense(q, k, v, **options):
    rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    lengths = q.shape[1], k.shape[1]
    flat = (tensor.flatten(0, 1) for tensor in (q, k, v))
    return varlen(*flat, *(rows * n for n in lengths), *lengths, **options).view(q.shape)


def install(traceable=True):
    kernels = (dense, varlen) if traceable else map(torch.compiler.disable, (dense, varlen))
    functions = *kernels, None, flash._pad_input, flash._unpad_input
    flash._lazy_imports = lambda *_, **__: functions
    flash._loaded_implementation = None
    flash.lazy_import_flash_attention(NAME)


def use_in(model):
    """`set_attn_implementation` would look for the real package."""
    model.config._attn_implementation_internal = NAME
    return model
