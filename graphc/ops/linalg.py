"""Matrix products."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error, unknown
from graphc.ir import dtypes
from graphc.ir.dims import Size, may_equal
from graphc.ir.op import Kind, Op
from graphc.ir.sharding import PARTIAL, REPLICATED, Partition, Split
from graphc.ir.types import TensorType, broadcast_shapes, product, same_shape
from graphc.ops import promotion
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.movement import broadcast_to, expand_dims, reshape, squeeze
from graphc.ops.operation import operation

PRECISIONS = ("float32", "tf32", "fma", "bfloat16")


def checked_precision(precision: str | None) -> str | None:
    if precision is not None and precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    return precision


@dataclass(frozen=True)
class MatMul(Op):
    """(*batch, m, k) times (*batch, k, n). 16-bit floats accumulate in float32."""

    name, kind, is_contraction = "matmul", Kind.ANCHOR, True
    precision: str | None = None  # None leaves it to `compile`

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if not may_equal(a.shape[-1], b.shape[-2]):
            raise Error("inner sizes differ")
        if not same_shape(a.shape[:-2], b.shape[:-2]):
            raise Error("batch sizes differ")
        return TensorType((*a.shape[:-1], b.shape[-1]), a.dtype)

    def reference(self, a: np.ndarray, b: np.ndarray) -> Any:
        wide = dtypes.widened(a.dtype)
        result = a.astype(wide, copy=False) @ b.astype(wide, copy=False)
        return result.astype(a.dtype, copy=False)

    def on_empty(self, type_: TensorType, a: Value, b: Value) -> Value:
        return a.graph.zeros(type_.shape, type_.dtype)

    def vjp(self, slot: int, grad: Value, out: Value, a: Value, b: Value) -> Value:
        return grad.graph.apply(self, *((grad, b.mT) if slot == 0 else (a.mT, grad)))

    def rereads(self, slot: int) -> bool:
        return True

    def batch(self, length: Size) -> Op:
        return self

    def vmap(self, a: Examples, b: Examples) -> Any:
        """Beside a shared matrix, the examples become rows of one tall GEMM."""
        if a.is_batched and b.is_batched:
            return NotImplemented
        if b.is_batched:
            return self.vmap(*(replace(x, value=x.value.mT) for x in (b, a))).mT
        rows = len(a.shape) - 2
        return a.unmerged(b.value.graph.apply(self, a.merged(rows), b.value), rows)

    def shard(self, slot: int, split: Split, a: TensorType, b: TensorType) -> Partition:
        rows, columns = len(a.shape) - 2, len(a.shape) - 1
        if split.axis < rows:
            return Partition((split, split), split)
        if split.axis == (rows, columns)[slot]:
            return Partition((split, REPLICATED) if slot == 0 else (REPLICATED, split), split)
        return Partition((split.along(columns), split.along(rows)), PARTIAL)


@operation
def matmul(x1: Any, x2: Any, *, precision: str | None = None) -> Value:
    """The matrix product, with NumPy's vectors and batches. See numerics.md for `precision`."""
    times = functools.partial(matmul, precision=checked_precision(precision))
    a, b = promotion.promote([x1, x2])
    if a.ndim == 0 or b.ndim == 0:
        raise Error("a scalar has no matrix product: use *")
    if a.ndim == 1:
        return squeeze(times(expand_dims(a, 0), b), -2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return squeeze(times(a, expand_dims(b, 1)), -1)
    if a.dtype not in dtypes.FLOATS and a.dtype.itemsize < 4:
        return times(a.astype(dtypes.INT32), b).astype(a.dtype)
    if a.ndim > 2 and b.ndim == 2:
        # One tall product, whose gradient for b is one product too.
        rows = times(reshape(a, (product(a.shape[:-1]), a.shape[-1])), b)
        return reshape(rows, (*a.shape[:-1], b.shape[-1]))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.graph.apply(
        MatMul(precision), *(broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    )
