"""Transposed convolutions, and the gradients of inputs, as forward convolutions.

With a stride s, every s-th pixel of the result meets the same taps of the weight. Each such phase
is a convolution with a stride of 1 and only those taps, so it multiplies no inserted zeros.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphc.ir import dtypes
from graphc.kernels.config import ceil_div
from graphc.ops.convolution import Convolution
from graphc.ops.core import Value
from graphc.ops.indexing import Take
from graphc.ops.movement import moveaxis, permute_dims, reshape
from graphc.ops.slicing import concat, narrow


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that see the same pixels, and so make one convolution."""

    taps: np.ndarray  # for each phase, in the order of the pixels
    before: int


def in_phases(
    op: Convolution, x: Value, weight: Value, forward: Callable[[Convolution, Value, Value], Value]
) -> Value:
    """Build the convolution that gives an input, from those that `forward` lowers."""
    batch, *extents, channels = op.infer(x.type, weight.type).extents
    counts = tuple(map(ceil_div, extents, op.strides))
    axes = list(zip(op.taps, op.strides, op.dilations, op.before, strict=True))
    dilations = tuple(dilation // math.gcd(stride, dilation) for _, stride, dilation, _ in axes)

    def part(phases: Sequence[_Phases]) -> Value:
        """Return (batch, rows, their phases, columns, their phases, …, channels)."""
        sizes, taps = zip(*(each.taps.shape for each in phases), strict=True)
        shape = batch, *itertools.chain(*zip(counts, sizes, strict=True)), channels
        if 0 in taps:
            return x.graph.zeros(shape, x.dtype)
        before = tuple(each.before for each in phases)
        plain = Convolution(taps, (1,) * op.rank, dilations, before, counts, "output")
        plain = replace(plain, groups=op.groups, precision=op.precision)
        y = forward(plain, x, _weight_of(weight, phases, op.groups))
        if math.prod(sizes) > 1:
            y = reshape(y, (batch, *counts, op.groups, *sizes, -1))
            pairs = ((1 + n, op.rank + 2 + n) for n in range(op.rank))
            y = permute_dims(y, (0, *itertools.chain(*pairs), op.rank + 1, y.ndim - 1))
        return reshape(y, shape)

    def joined(chosen: Sequence[_Phases]) -> Value:
        if (axis := len(chosen)) == op.rank:
            return part(chosen)
        return concat([joined([*chosen, each]) for each in _phases(*axes[axis])], 2 * axis + 2)

    result = reshape(joined([]), (batch, *np.multiply(counts, op.strides), channels))
    for axis, extent in enumerate(extents, 1):
        result = narrow(result, axis, 0, extent)
    return result


def _phases(taps: int, stride: int, dilation: int, before: int) -> Iterator[_Phases]:
    def of(phase: int) -> tuple[tuple[int, int], list[int]]:
        met = [t for t in reversed(range(taps)) if (phase + before - t * dilation) % stride == 0]
        return (len(met), (met[0] * dilation - phase - before) // stride if met else 0), met

    for (_, padding), alike in itertools.groupby(map(of, range(stride)), lambda each: each[0]):
        yield _Phases(np.array([met for _, met in alike]), padding)


def _weight_of(weight: Value, phases: Sequence[_Phases], groups: int) -> Value:
    """Turn (outputs, *taps, inputs) into (groups * phases * inputs, *the phases' taps, outputs)."""
    graph, rank, taps = weight.graph, len(phases), [each.taps.shape[1] for each in phases]
    outputs, inputs = weight.shape[0] // groups, weight.shape[-1]
    for axis, each in enumerate(phases, 1):
        if (order := each.taps.ravel()).size > 2 and len(set(np.diff(order))) > 1:
            weight = graph.apply(Take(axis), weight, graph.constant(order, dtypes.INT32))
        else:
            step = int(order[1] - order[0]) if order.size > 1 else 1
            weight = narrow(weight, axis, int(order[0]), order.size, step)
    if groups == 1 and all(len(each.taps) == 1 for each in phases):
        return moveaxis(weight, (0, -1), (-1, 0))
    split = reshape(weight, (groups, outputs, *(n for x in phases for n in x.taps.shape), inputs))
    axes = 0, *range(2, 2 * rank + 2, 2), split.ndim - 1, *range(3, 2 * rank + 3, 2), 1
    return reshape(permute_dims(split, axes), (-1, *taps, outputs))
