"""Scaled dot-product attention."""

from __future__ import annotations

import math
from numbers import Real

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.nn.layers import check_probability, dropout
from graphc.ops import promotion
from graphc.ops.attention import FORWARD, Attention
from graphc.ops.core import Value
from graphc.ops.creation import is_training
from graphc.ops.elementwise import isinf, maximum, minimum
from graphc.ops.indexing import checked_index
from graphc.ops.movement import broadcast_to, repeat
from graphc.ops.operation import Operand, operation
from graphc.ops.passing import where
from graphc.ops.reduce import wide_float
from graphc.ops.tuples import element


@operation
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Operand = None,
    *,
    is_causal: bool = False,
    lengths: Operand = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Value:
    """Compute softmax(scale * query @ key.mT) @ value, on (batch, heads, time, size).

    Several heads of queries may share one of keys. A boolean mask is true where a key may be seen,
    and a float mask is added. `lengths` counts each sequence's keys.

    >>> x = graphc.Graph().input("x", (1, 1, 2, 1))
    >>> attend = graphc.compile(nn.attention(0 * x, x, x, is_causal=True), on="cpu")
    >>> attend(x=[[[[2], [4]]]]).numpy().ravel()  # equal scores: the mean of the past
    array([2., 3.], dtype=float32)
    """
    given = [query, key, value]
    q, k, v = promotion.promote(given, dtypes.floating(promotion.result_type(given)))
    if {q.ndim, k.ndim, v.ndim} != {4}:
        raise Error("query, key and value must be (batch, heads, time, size)")
    scale = max(int(q.shape[3]), 1) ** -0.5 if scale is None else scale
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise Error(f"the scale must be a number, not {scale!r}")
    masks = _bias(attn_mask, q, k), _lengths(lengths, q, k)
    op = Attention(FORWARD, float(scale), bool(is_causal))
    y = element(q.graph.apply(op, q, k, v, *masks), 0)
    if not dropout_p:
        return y
    check_probability(dropout_p, "dropout_p")
    k, v = (repeat(wide_float(x), q.shape[1] // k.shape[1], 1) for x in (k, v))
    dropped = dropout(op.weights(wide_float(q), k, *masks)[0], dropout_p) @ v
    return where(is_training(q.graph), dropped.astype(y.dtype), y)


def _bias(mask: Operand, q: Value, k: Value) -> Value:
    shape, wide = (*q.shape[:3], k.shape[2]), dtypes.widened(q.dtype)
    if mask is None:
        return q.graph.zeros(shape, wide)
    if (mask := promotion.as_value(mask, q)).dtype in dtypes.INTEGERS:
        raise Error(f"the mask must be bool, or floats to be added, not {mask.dtype}")
    if mask.dtype == dtypes.BOOL:
        mask = where(mask, q.graph.zeros((), wide), -math.inf)
    elif mask.dtype.itemsize > wide.itemsize:  # what is finite must stay so, or it would hide a key
        largest = float(np.finfo(wide).max)
        mask = where(isinf(mask), mask, maximum(minimum(mask, largest), -largest))
    return broadcast_to(mask.astype(wide), shape)


def _lengths(lengths: Operand, q: Value, k: Value) -> Value:
    if lengths is None:
        return q.graph.full(q.shape[:1], k.shape[2], dtypes.INT32)
    counts = checked_index(promotion.as_value(lengths, q), k.shape[2] + 1, wraps=False)
    return broadcast_to(counts.astype(dtypes.INT32), q.shape[:1])
