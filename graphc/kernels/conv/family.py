"""The family of convolutions. Each becomes an implicit GEMM, whose operand is an im2col view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.kernels.conv.channels_last import sink_transposes
from graphc.kernels.family import Family, LoweringOptions
from graphc.ops import reduce
from graphc.ops.collective import materialize
from graphc.ops.convolution import Convolution
from graphc.ops.core import Builder, Value
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Reshape, moveaxis, permute_dims, reshape
from graphc.ops.slicing import pad
from graphc.ops.windows import Sliding
from graphc.passes.simplify import simplify

_VECTOR = 8  # 16-bit channels that tensor cores load at once
_SMALLEST_PRODUCT = 8  # channels in times channels out, of one of several groups


class ConvFamily(Family):
    """It leaves GEMMs and reductions, whose families then fuse, configure and cost them."""

    ops = (Convolution,)

    def rewrite(self, computation: Computation, options: LoweringOptions) -> Computation:
        def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
            return _ImplicitGemm(op).result(*operands) if isinstance(op, Convolution) else None

        if not computation.has(Sliding):
            return computation
        return simplify(sink_transposes(computation), rule)


class _ImplicitGemm:
    def __init__(self, op: Convolution) -> None:
        self.op, self.groups = op, op.groups

    def result(self, a: Value, b: Value) -> Value:
        shape = self.op.infer(a.type, b.type).shape
        taps, groups = math.prod(self.op.taps), self.groups
        if self.op.gives == "weight":
            patches = self._patches(a, b.shape[1:-1])
            rows = reshape(b, (-1, groups, b.shape[-1] // groups))
            return reshape(self._weights(patches, rows), shape)
        weights = reshape(b, (groups, -1, taps, b.shape[-1]))
        if self.op.gives == "input":
            weights = permute_dims(weights, (0, 3, 2, 1))
        if groups == 1 and a.dtype in dtypes.HALVES and (spare := -int(a.shape[-1]) % _VECTOR):
            a, weights = (pad(x, [*[(0, 0)] * (x.ndim - 1), (0, spare)]) for x in (a, weights))
        return reshape(self._images(self._patches(a, self.op.extents), weights), shape)

    def _patches(self, x: Value, extents: Any) -> Value:
        """Return the windows of x as (places, taps, groups, channels)."""
        is_trivial = {*self.op.taps, *self.op.strides} == {1} and not any(self.op.before)
        if not is_trivial or extents != x.shape[1:-1]:
            x = x.graph.apply(self.op.slide(extents), _in_memory(x))
        return reshape(x, (-1, math.prod(self.op.taps), self.groups, x.shape[-1] // self.groups))

    def _images(self, patches: Value, weights: Value) -> Value:
        """Return (places, groups, outputs), from weights of (groups, outputs, taps, channels)."""
        if self._is_thin(patches, weights.shape[1]):
            factors = permute_dims(weights, (2, 3, 0, 1))
            return _sum_of_products(permute_dims(patches, (0, 1, 3, 2))[..., None], factors, (1, 2))
        rows, columns = self._by_group(patches), self._grouped(weights)
        columns = _in_memory(columns) if weights.shape[2] != 1 else columns
        return self._ungrouped(rows.graph.apply(MatMul(self.op.precision), rows, columns.mT))

    def _weights(self, patches: Value, rows: Value) -> Value:
        """Return (groups, outputs, taps, channels), from rows of (places, groups, outputs)."""
        if self._is_thin(patches, rows.shape[-1]):
            sums = _sum_of_products(patches[..., None], rows[:, None, :, None], 0)
            return permute_dims(sums, (1, 3, 0, 2))
        columns = self._grouped(permute_dims(rows, (1, 0, 2)) if self.groups > 1 else rows[None])
        return rows.graph.apply(MatMul(self.op.precision), columns.mT, self._by_group(patches))

    def _is_thin(self, patches: Value, outputs: Any) -> bool:
        return self.groups > 1 and patches.type.extents[-1] * outputs < _SMALLEST_PRODUCT

    def _by_group(self, patches: Value) -> Value:
        return self._grouped(moveaxis(patches, 2, 0) if self.groups > 1 else patches[None])

    def _grouped(self, x: Value) -> Value:
        """Reshape (groups, rows, the rest) as a stack of matrices, or as the only one."""
        return reshape(x, (*x.shape[self.groups == 1 : 2], -1))

    def _ungrouped(self, x: Value) -> Value:
        return permute_dims(x, (1, 0, 2)) if self.groups > 1 else x


def _in_memory(x: Value) -> Value:
    """Return x with its channels adjacent, so that they load as vectors."""
    source = x
    while isinstance(source.op, Reshape):
        (source,) = source.operands
    return materialize(x) if source.op.kind is Kind.VIEW else x


def _sum_of_products(a: Value, b: Value, axis: Any) -> Value:
    return reduce.sum(reduce.wide_float(a) * reduce.wide_float(b), axis).astype(a.dtype)
