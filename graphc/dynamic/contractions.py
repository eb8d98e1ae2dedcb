"""The padding rules of GEMMs, convolutions and attention.

Both operands of a sum over a dynamic axis have zeros in their padding, since 0 * NaN is NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from graphc.dynamic.layout import AxisLayout, is_static, prefix, size_of
from graphc.dynamic.padded import Padded, common_layout
from graphc.dynamic.rules import Result, capacities, padded
from graphc.ir import dims, dtypes
from graphc.ir.dims import Dim
from graphc.ir.op import Kind, Op
from graphc.ir.types import Shape, TensorType
from graphc.ops.attention import (
    BIAS,
    DBIAS,
    DKV,
    DQ,
    FORWARD,
    GRAD,
    KEY,
    LENGTHS,
    LSE,
    NAN,
    QUERY,
    VALUE,
    Attention,
)
from graphc.ops.convolution import Convolution
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Constant, Like
from graphc.ops.dynamic import run_time_size
from graphc.ops.elementwise import minimum
from graphc.ops.linalg import MatMul
from graphc.ops.passing import Cast, Where, where
from graphc.ops.tuples import elements
from graphc.ops.windows import Slide

_DEEPEST = 8  # ops behind a bias


@functools.singledispatch
def zeroed_slots(op: Op, *operands: TensorType) -> Sequence[int]:
    """Return the operands that must have zeros in their padding."""
    return ()


@zeroed_slots.register
def _matmul_slots(op: MatMul, a: TensorType, b: TensorType) -> Sequence[int]:
    return (0, 1) if _is_dynamic((a.shape[-1], b.shape[-2])) else ()


@zeroed_slots.register
def _window_slots(op: Slide | Convolution, x: TensorType, *rest: TensorType) -> Sequence[int]:
    if isinstance(op, Convolution) and op.gives == "weight":
        return (0, 1)
    return (0,) if _is_dynamic(x.shape[1 : 1 + op.rank]) else ()


@zeroed_slots.register
def _attention_slots(
    op: Attention, q: TensorType, k: TensorType, *rest: TensorType
) -> Sequence[int]:
    slots = [QUERY, KEY, VALUE, *[GRAD] * (op.results != FORWARD)]
    return slots if _is_dynamic((*q.shape[2:], *k.shape[2:], *rest[0].shape[2:])) else ()


def _is_dynamic(shape: Shape) -> bool:
    return any(isinstance(size, Dim) for size in shape)


def _ready(op: Op, operands: Sequence[Padded]) -> list[Value]:
    """Return the operands, which are in their final layouts, with the zeros that `op` needs."""
    types = (TensorType(tuple(map(size_of, x.layouts)), x.value.dtype) for x in operands)
    slots = zeroed_slots(op, *types)
    return [x.filled(0) if slot in slots else x.value for slot, x in enumerate(operands)]


@padded.register
def _matmul(op: MatMul, graph: Builder, a: Padded, b: Padded) -> Padded:
    rows, columns = a.value.ndim - 2, a.value.ndim - 1
    batch = [common_layout((a, axis), (b, axis)) for axis in range(rows)]
    inner = common_layout((a, columns), (b, rows))
    a, b = a.conformed([*batch, a.layouts[rows], inner]), b.conformed([*batch, inner])
    return Padded(graph.apply(op, *_ready(op, (a, b))), (*a.layouts[:-1], b.layouts[-1]))


@padded.register
def _slide(op: Slide, graph: Builder, x: Padded) -> Padded:
    x = x.compacted(*range(1, 1 + op.rank))
    value = graph.apply(replace(op, extents=capacities(op.extents)), *_ready(op, [x]))
    return Padded(value, (x.layouts[0], *map(prefix, (*op.extents, *op.taps)), x.layouts[-1]))


@padded.register
def _convolution(op: Convolution, graph: Builder, a: Padded, b: Padded) -> Padded:
    a, b = (x.compacted(*range(1, 1 + op.rank)) for x in (a, b))
    if op.gives == "weight":
        batch = common_layout((a, 0), (b, 0))
        a, b = a.relaid(0, batch), b.relaid(0, batch)
    value = graph.apply(replace(op, extents=capacities(op.extents)), *_ready(op, (a, b)))
    if op.gives == "weight":
        return Padded.of(value, value.shape)
    return Padded(value, (a.layouts[0], *map(prefix, (*op.extents, value.shape[-1]))))


@padded.register
def _attention(op: Attention, graph: Builder, *operands: Padded) -> Result:
    """Hide the dead keys by `lengths`, and give the dead queries no weights by an infinite lse."""
    q, k, v = (x.compacted(1, 2) for x in operands[:3])
    batch = common_layout((q, 0), (k, 0), (v, 0))
    shares_heads = size_of(q.layouts[1]) != size_of(k.layouts[1]) and is_static(k.layouts[1])
    rows = batch, q.layouts[1], q.layouts[2]
    keys = batch, (k if shares_heads else q).layouts[1], k.layouts[2]
    query, key, value = (*rows, q.layouts[3]), (*keys, q.layouts[3]), (*keys, v.layouts[3])
    scores, output = (*rows, keys[2]), (*rows, value[3])
    wanted: list[Sequence[AxisLayout]] = [query, key, value, scores, [batch]]
    wanted += [] if op.results == FORWARD else [output, rows, rows, rows]
    wanted += [scores, scores, [batch]]
    given = [x.conformed(own) for x, own in zip((q, k, v, *operands[3:]), wanted, strict=True)]

    arrays, queries, length = _ready(op, given), size_of(rows[2]), size_of(keys[2])
    # With no query, no key is seen.
    seen = run_time_size(graph, length * (1 if queries == length else dims.is_positive(queries)))
    lengths = minimum(arrays[LENGTHS], seen.astype(dtypes.INT32))
    if not all(map(is_static, (batch, rows[2], keys[2]))):
        arrays[LENGTHS] = given[LENGTHS].with_value(lengths).filled(0)
    if op.results == DKV:
        arrays[LSE] = given[LSE].filled(math.inf, [2])
        arrays[LSE + 1 : LSE + 3] = (x.filled(0, [2]) for x in given[LSE + 1 : LSE + 3])
        if 2 not in given[BIAS].repeated and not _is_below_infinity(arrays[BIAS], _DEEPEST):
            arrays[BIAS] = given[BIAS].filled(0, [2])

    results = elements(graph.apply(op, *arrays))
    if op.masked_rows == NAN and queries != length and isinstance(length, Dim):
        results = [where(seen > 0, x, graph.zeros((), x.dtype)) for x in results]
    layouts = {FORWARD: (output, rows, rows), DQ: (query,), DKV: (key, value), DBIAS: (scores,)}
    return list(map(Padded, results, layouts[op.results]))


def _is_below_infinity(x: Value, depth: int) -> bool:
    """Whether literals alone give x its numbers, as a causal mask's, and none is NaN or +inf."""
    op = x.op
    if isinstance(op, Constant):
        return bool((op.value < math.inf).all())
    if (number := op.fill_value if isinstance(op, Like) else op.uniform_value) is not None:
        return not isinstance(number, Dim) and bool(number <= 0)
    is_view = op.kind is Kind.VIEW and (op.is_permutation or op.is_broadcast or op.is_slice)
    is_widened = isinstance(op, Cast) and op.is_free(x.operands[0].type)
    parts = x.operands[1:] if isinstance(op, Where) else x.operands if is_view or is_widened else []
    return bool(depth and parts) and all(_is_below_infinity(part, depth - 1) for part in parts)
