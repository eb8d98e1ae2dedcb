"""Attention that is written as a softmax between two matmuls."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TypeVar

from graphc.ir import dtypes
from graphc.ir.dims import Size
from graphc.ir.types import Shape, product, with_axis
from graphc.ops.attention import (
    FORWARD,
    LARGEST_HEAD,
    ZEROS,
    Attention,
    attend,
)
from graphc.ops.core import Value
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Broadcast, Transpose, broadcast_to, permute_dims, reshape
from graphc.ops.passing import Where, where
from graphc.ops.reduce import wide_float
from graphc.patterns.numbers import is_widened, number, unwidened
from graphc.patterns.softmax import SoftmaxWeights, as_weights, keeps_matrices, key_of, scaled

_DEEPEST = 8  # ops between the first matmul and the softmax
_Number = TypeVar("_Number", bool, float)


@dataclass(frozen=True)
class _Scores:
    """where(select, scale * product, 0) + bias. `hidden` has keys of the masks that choose -inf."""

    product: Value
    scale: float = 1.0
    bias: Value | None = None
    select: Value | None = None
    hidden: tuple[Hashable, ...] = ()


def as_attention(y: Value) -> Value | None:
    p, v = y.operands
    if y.op != MatMul() or (weights := as_weights(p, v.dtype)) is None:
        return None
    if (scores := _as_scores(weights.scores, _DEEPEST)) is None:
        return None
    (q, on_q), (turned, on_k) = (_unscaled(x, v.dtype) for x in scores.product.operands)
    k, on_turned = _unscaled(_transposed(turned), v.dtype)
    scale, masked_rows = scores.scale * on_q * on_k * on_turned, _masked_rows(weights, scores)
    if masked_rows is None or not math.isfinite(scale) or not _has_kernel(q, k, v):
        return None
    leading = _batch_and_heads(q)

    def in_heads(x: Value, heads: Shape = leading[1:]) -> Value:
        return reshape(x, (leading[0], *heads, *x.shape[-2:]))

    def mask(x: Value | None, default: _Number) -> Value | _Number:
        return default if x is None else in_heads(x)

    k, v, key_heads = _unrepeated(k, v, leading[1])
    arrays = in_heads(q), in_heads(k, key_heads), in_heads(v, key_heads)
    bias, select, keep = mask(scores.bias, 0.0), mask(scores.select, True), mask(weights.keep, True)
    op = Attention(FORWARD, scale, False, masked_rows)
    return reshape(attend(op, arrays, bias, select=select, keep=keep, gain=weights.gain), y.shape)


def _has_kernel(q: Value, k: Value, v: Value) -> bool:
    fits = all(isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= LARGEST_HEAD for x in (q, v))
    return q.dtype == k.dtype == v.dtype and fits


def _masked_rows(weights: SoftmaxWeights, scores: _Scores) -> str | None:
    """Weights may be zeroed by the mask that hid their scores, which only guards against NaN."""
    if weights.zeroed is None:
        return weights.masked_rows
    return ZEROS if scores.hidden == (weights.zeroed,) else None


def _as_scores(x: Value, depth: int) -> _Scores | None:
    def inner(x: Value) -> _Scores | None:
        return _as_scores(x, depth - 1) if depth else None

    def like_x(part: Value | None) -> Value | None:
        return None if part is None else reshape(part, x.shape)

    if x.op == MatMul():
        return _Scores(x)
    if (keeps_matrices(x) or is_widened(x)) and (s := inner(x.operands[0])):
        return replace(s, bias=like_x(s.bias), select=like_x(s.select))
    if (factors := scaled(x)) and (s := inner(factors[0])):
        factor = factors[1]
        bias = None if s.bias is None else s.bias * factor
        return replace(s, scale=s.scale * factor, bias=bias) if factor > 0 or not s.hidden else None
    if x.op.name in ("add", "subtract"):
        for base, term in (x.operands, x.operands[::-1])[: 1 + x.op.is_addition]:
            if s := inner(base):
                term = wide_float(term) if x.op.is_addition else -wide_float(term)
                return replace(s, bias=term if s.bias is None else s.bias + term)
    if isinstance(x.op, Where):
        mask, yes, no = x.operands
        for base, fill, is_seen in ((yes, no, True), (no, yes, False)):
            if s := inner(base):
                return _selected(s, mask, is_seen, fill)
    return None


def _selected(s: _Scores, mask: Value, is_seen: bool, fill: Value) -> _Scores:
    choices = 0 if s.bias is None else s.bias, wide_float(fill)
    bias = where(mask, *choices[:: 1 if is_seen else -1])
    if number(fill) == -math.inf:
        return replace(s, bias=bias, hidden=(*s.hidden, key_of(mask, not is_seen)))
    select = mask if is_seen else ~mask
    return replace(
        s, bias=bias, select=select if s.select is None else s.select & select, hidden=()
    )


def _unscaled(x: Value, dtype: dtypes.DType) -> tuple[Value, float]:
    """Return x without the numbers that multiply it, and in `dtype` if it was widened from that."""
    scale = 1.0
    while factors := scaled(x):
        x, scale = factors[0], scale * factors[1]
    return unwidened(x) if x.dtype != dtype else x, scale


def _transposed(x: Value) -> Value:
    """Return x.mT, without adding a view to one that transposes it already."""
    if isinstance(op := x.op, Transpose):
        return permute_dims(x.operands[0], (*op.axes[:-2], op.axes[-1], op.axes[-2]))
    if isinstance(op, Broadcast) or keeps_matrices(x):
        view = broadcast_to if isinstance(op, Broadcast) else reshape
        return view(_transposed(x.operands[0]), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
    return x.mT


def _batch_and_heads(q: Value) -> Shape:
    """Choose the two leading sizes. Those from before a reshape let the kernel read q in place."""
    while q.ndim != 4 and keeps_matrices(q):
        (q,) = q.operands
    return product(q.shape[:-2][:1]), product(q.shape[1:-2])


def _unrepeated(k: Value, v: Value, heads: Size) -> tuple[Value, Value, Shape]:
    """Undo the repeating of grouped-query attention. Return keys, values and their heads."""
    (keys, group), (values, other) = map(_without_repeats, (k, v))
    if group == other > 1 and isinstance(heads, int) and heads % group == 0:
        return keys, values, (heads // group,)
    return k, v, (heads,)


def _without_repeats(x: Value) -> tuple[Value, int]:
    while keeps_matrices(x):
        (x,) = x.operands
    if not isinstance(op := x.op, Broadcast) or (axis := x.ndim - 3) not in op.repeated:
        return x, 1
    group = x.shape[axis]
    single = broadcast_to(x.operands[0], with_axis(x.shape, axis, 1))
    return (single, group) if isinstance(group, int) else (x, 1)
