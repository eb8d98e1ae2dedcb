"""Scaled dot-product attention."""

from __future__ import annotations

import math
from numbers import Real

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.nn.layers import check_probability
from graphc.ops import promotion
from graphc.ops.attention import FORWARD, ZEROS, Attention, attend
from graphc.ops.core import Value
from graphc.ops.creation import is_training
from graphc.ops.elementwise import isinf, maximum, minimum
from graphc.ops.indexing import checked_index
from graphc.ops.operation import Operand, operation
from graphc.ops.passing import where
from graphc.ops.random import uniform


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
    op = Attention(FORWARD, float(scale), bool(is_causal), ZEROS)
    masks = mask_bias(attn_mask, q), _lengths(lengths, q, k)
    if not dropout_p:
        return attend(op, (q, k, v), *masks)
    check_probability(dropout_p, "dropout_p")
    training, draws = is_training(q.graph), uniform(q.graph, (*q.shape[:3], k.shape[2]))
    gain = q.graph.full((), 1 / (1 - dropout_p) if dropout_p < 1 else 0, dtypes.widened(q.dtype))
    keep = where(training, draws >= dropout_p, True)
    return attend(op, (q, k, v), *masks, keep=keep, gain=where(training, gain, 1))


def mask_bias(mask: Operand, q: Value) -> Value | float:
    """Return what a boolean or an additive mask adds to the scores."""
    if mask is None:
        return 0.0
    wide = dtypes.widened(q.dtype)
    if (mask := promotion.as_value(mask, q)).dtype in dtypes.INTEGERS:
        raise Error(f"the mask must be bool, or floats to be added, not {mask.dtype}")
    if mask.dtype == dtypes.BOOL:
        return where(mask, q.graph.zeros((), wide), -math.inf)
    if mask.dtype.itemsize > wide.itemsize:  # what is finite must stay so, or it would hide a key
        largest = float(np.finfo(wide).max)
        return where(isinf(mask), mask, maximum(minimum(mask, largest), -largest))
    return mask


def _lengths(lengths: Operand, q: Value, k: Value) -> Value | None:
    if lengths is None:
        return None
    return checked_index(promotion.as_value(lengths, q), k.shape[2] + 1, wraps=False)
