"""The pair of ops that attention is traced as, in place of those that PyTorch would choose.

The backward op must draw the forward op's dropout mask again, so both take its key.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphc.frontends.torch.tensors import DTYPES

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key, float p, bool is_causal, float? scale"
)

torch.library.define("graphc::attention", f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
torch.library.define(
    "graphc::attention_backward",
    f"(Tensor grad, Tensor output, Tensor lse, Tensor residual, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)


def _rows(q: Tensor, *more: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], *more), dtype=torch.promote_types(q.dtype, torch.float32))


def _forward_types(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    is_like_q = q.shape[3] == v.shape[3]
    output = torch.empty_like(q) if is_like_q else q.new_empty(*q.shape[:3], v.shape[3])
    return output, _rows(q), _rows(q)


def _backward_types(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v = arguments[4:7]
    return *map(torch.empty_like, (q, k, v)), _rows(q, k.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    *grads, of_scores = torch.ops.graphc.attention_backward(grad, *saved, *ctx.options)
    mask = saved[-2]
    is_learned = mask is not None and ctx.needs_input_grad[3]
    return (
        *grads,
        of_scores.sum_to_size(mask.shape).to(mask.dtype) if is_learned else None,
        *[None] * 4,
    )


torch.library.register_fake("graphc::attention", _forward_types)
torch.library.register_fake("graphc::attention_backward", _backward_types)
torch.library.register_autograd("graphc::attention", _backward, setup_context=_save)


def traced_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Take the place of `scaled_dot_product_attention`."""
    arguments = q, k, v, attn_mask
    is_plain = all(x.ndim == 4 and not x.is_nested and x.numel() for x in (q, k, v))
    is_plain = is_plain and q.dtype in DTYPES and q.device.type != "meta"
    is_plain = is_plain and k.shape[:2] == v.shape[:2] and q.shape[0] == k.shape[0]
    if not (is_plain and (enable_gqa or q.shape[1] == k.shape[1])):
        with sdpa_kernel(SDPBackend.MATH):
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return ATTENTION._op_dk(COMPOSITE_KEY, *arguments, dropout_p, is_causal, **options)
    key = torch.randint(1 << 32, (2,), device=q.device) if dropout_p else None
    scale = int(q.shape[3]) ** -0.5 if scale is None else scale
    return torch.ops.graphc.attention(*arguments, key, dropout_p, is_causal, scale)[0]
