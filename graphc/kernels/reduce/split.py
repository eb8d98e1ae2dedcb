"""Splitting long sums, so that they fill the card.

A few long lines would keep a few blocks busy. Each is cut into pieces, and a second, ordinary
node combines the pieces in a fixed order: no atomics, so the same bits on every run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphc.card import Card
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ir.types import with_axis
from graphc.ops.core import Builder, Value
from graphc.ops.movement import reshape
from graphc.ops.reduce import CumulativeSum, Reduce
from graphc.ops.slicing import narrow, pad
from graphc.passes.simplify import simplify

_BLOCK_LIMIT = 1 << 16  # one block reads this many elements in about the time of two launches
_LEAST_PIECE = 1 << 13  # elements
_SERIAL_STEPS = 64  # of a cumulative sum, for one thread or warp
_WARP = 32
_ALIGNMENT = 8  # pieces start where vector loads can


def split_long_sums(computation: Computation, card: Card) -> Computation:
    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        match op:
            case Reduce():
                return _split_reduction(op, operands[0], card)
            case CumulativeSum(axis):
                return _split_cumsum(operands[0], axis, card)
        return None

    return simplify(computation, rule)


def _split_reduction(op: Reduce, x: Value, card: Card) -> Value | None:
    lines = op.lines(x.type)
    blocks = lines.outer * math.ceil(lines.inner / _WARP)
    per_block = lines.length * min(lines.inner, _WARP)
    # The pieces of a lone line, such as a loss or a check, can hide in the launches of other work.
    limit = _BLOCK_LIMIT // 2 if lines.count == 1 else _BLOCK_LIMIT
    if per_block <= limit or blocks >= 2 * card.multiprocessors:
        return None
    pieces = min(math.ceil(4 * card.multiprocessors / blocks), per_block // _LEAST_PIECE)
    whole = reshape(x, (lines.outer, lines.length, lines.inner))
    partial = x.graph.apply(type(op)((2,)), _cut(whole, 1, pieces, op.identity(x.dtype)))
    return reshape(x.graph.apply(type(op)((1,)), partial), op.infer(x.type).shape)


def _split_cumsum(x: Value, axis: int, card: Card) -> Value:
    lines = CumulativeSum(axis).lines(x.type)
    lanes = _WARP if lines.inner == 1 else 1
    pieces = lines.length // (lanes * _SERIAL_STEPS)
    if pieces < 4 or lines.count * lanes >= 1024 * card.multiprocessors:
        return x.graph.apply(CumulativeSum(axis), x)
    whole = reshape(x, (lines.outer, lines.length, lines.inner))
    within = x.graph.apply(CumulativeSum(2), _cut(whole, 1, pieces, 0))
    earlier = _split_cumsum(within[:, :-1, -1:], 1, card)
    totals = within + pad(earlier, [(0, 0), (1, 0), (0, 0), (0, 0)])
    return reshape(
        narrow(reshape(totals, (lines.outer, -1, lines.inner)), 1, 0, lines.length), x.shape
    )


def _cut(x: Value, axis: int, pieces: int, filler: Any) -> Value:
    """Cut one axis into about `pieces` pieces. An exact division is best: it needs no border."""
    extent = x.type.extents[axis]
    nearby = range(pieces, max(pieces * 2 // 3, 1), -1)
    pieces = next((count for count in nearby if extent % (count * _ALIGNMENT) == 0), pieces)
    length = math.ceil(extent / (pieces * _ALIGNMENT)) * _ALIGNMENT
    pieces = math.ceil(extent / length)
    widths = with_axis([(0, 0)] * x.ndim, axis, (0, pieces * length - extent))
    return reshape(pad(x, widths, constant_values=filler), with_axis(x.shape, axis, pieces, length))
