"""A convolution, or its weight's gradient, as a GEMM of which one operand is an im2col view."""

from __future__ import annotations

import math
from typing import Any

from graphc.kernels.layouts import in_memory
from graphc.ops import reduce
from graphc.ops.convolution import Convolution
from graphc.ops.core import Value
from graphc.ops.linalg import MatMul
from graphc.ops.movement import moveaxis, permute_dims, reshape

_SMALLEST_PRODUCT = 8  # channels in times channels out, of one of several groups


def implicit_gemm(op: Convolution, x: Value, other: Value) -> Value:
    shape, gemm = op.infer(x.type, other.type).shape, _ImplicitGemm(op)
    if op.gives == "weight":
        rows = reshape(other, (-1, op.groups, other.shape[-1] // op.groups))
        return reshape(gemm.weights(gemm.patches(x, other.shape[1:-1]), rows), shape)
    weights = reshape(other, (op.groups, -1, math.prod(op.taps), other.shape[-1]))
    return reshape(gemm.images(gemm.patches(x, op.extents), weights), shape)


class _ImplicitGemm:
    def __init__(self, op: Convolution) -> None:
        self.op, self.groups = op, op.groups

    def patches(self, x: Value, extents: Any) -> Value:
        """Return the windows of x as (places, taps, groups, channels)."""
        is_trivial = {*self.op.taps, *self.op.strides} == {1} and not any(self.op.before)
        if not is_trivial or extents != x.shape[1:-1]:
            x = x.graph.apply(self.op.slide(extents), in_memory(x))
        return reshape(x, (-1, math.prod(self.op.taps), self.groups, x.shape[-1] // self.groups))

    def images(self, patches: Value, weights: Value) -> Value:
        """Return (places, groups, outputs), from weights of (groups, outputs, taps, channels)."""
        if self._is_thin(patches, weights.shape[1]):
            factors = permute_dims(weights, (2, 3, 0, 1))
            return _sum_of_products(permute_dims(patches, (0, 1, 3, 2))[..., None], factors, (1, 2))
        rows, columns = self._by_group(patches), self._grouped(weights)
        columns = in_memory(columns) if weights.shape[2] != 1 else columns
        return self._ungrouped(rows.graph.apply(MatMul(self.op.precision), rows, columns.mT))

    def weights(self, patches: Value, rows: Value) -> Value:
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


def _sum_of_products(a: Value, b: Value, axis: Any) -> Value:
    return reduce.sum(reduce.wide_float(a) * reduce.wide_float(b), axis).astype(a.dtype)
