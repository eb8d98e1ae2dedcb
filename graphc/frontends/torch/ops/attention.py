"""Scaled dot-product attention, as the fused kernels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from graphc.frontends.torch.table import AtenCall, translates
from graphc.ir import dtypes
from graphc.ir.types import broadcast_shapes
from graphc.nn.attention import mask_bias
from graphc.ops import reduce
from graphc.ops.attention import DBIAS, DKV, DQ, FORWARD, SELECT, ZEROS, Attention, attend
from graphc.ops.core import Value
from graphc.ops.movement import broadcast_to
from graphc.ops.random import keyed_uniform
from graphc.ops.reduce import wide_float
from graphc.ops.tuples import elements


def _attended(
    q: Value, k: Value, v: Value, mask: Any, draws: Any, p: float, is_causal: bool, scale: Any
) -> Value:
    scale = max(int(q.shape[3]), 1) ** -0.5 if scale is None else float(scale)
    op, bias = Attention(FORWARD, scale, is_causal, ZEROS), mask_bias(mask, q)
    if not p:
        return attend(op, (q, k, v), bias)
    return attend(op, (q, k, v), bias, keep=draws >= p, gain=1 / (1 - p) if p < 1 else 0)


@translates("scaled_dot_product_attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    call: AtenCall,
) -> Value:
    *outer, heads = broadcast_shapes((1,), call.shape[:-2])

    def in_heads(x: Value, shares_heads: bool = False) -> Value:
        own = (x.shape[-3] if shares_heads else heads, *(1, 1, *x.shape)[-2:])
        return broadcast_to(x, (*outer, *own)).reshape(math.prod(outer), *own)

    q, k, v = in_heads(q), in_heads(k, enable_gqa), in_heads(v, enable_gqa)
    mask = mask if mask is None or len(outer) < 2 else in_heads(mask)
    draws = p and call.options.draw((*q.shape[:3], k.shape[2]), dtypes.FLOAT32)
    return _attended(q, k, v, mask, draws, p, is_causal, scale).reshape(call.shape)


def _keyed(q: Value, k: Value, v: Value, mask: Any, key: Any, p: float, *options: Any) -> Value:
    """Build the forward op's node. Its dropout mask depends on `key` alone."""
    draws = p and keyed_uniform(key, 0, (*q.shape[:3], k.shape[2]), dtypes.FLOAT32)
    return _attended(q, k, v, mask, draws, p, *options).operands[0]


@translates("graphc::attention")
def attention_forward(*arguments: Any) -> list[Value]:
    return list(elements(_keyed(*arguments)))


@translates("graphc::attention_backward")
def attention_backward(
    grad: Value, output: Value, lse: Value, residual: Value, *arguments: Any
) -> list[Value]:
    forward = _keyed(*arguments)
    op, operands = forward.op, forward.operands
    assert isinstance(op, Attention)
    delta = reduce.sum(wide_float(grad) * wide_float(output), -1)
    operands[SELECT:SELECT] = grad, lse, delta, residual
    results = (grad.graph.apply(replace(op, results=each), *operands) for each in (DQ, DKV, DBIAS))
    return [each for result in results for each in elements(result)]
