"""`sort`, `argsort` and `top_k`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.assumptions import assume_at_most
from graphc.ir.dims import Size
from graphc.ir.op import Kind, Op
from graphc.ir.types import TensorType, as_axis, as_size
from graphc.ops.core import Value
from graphc.ops.indexing import offsets_along, scatter_checked, take_along_checked
from graphc.ops.movement import expand_dims, moveaxis, reshape
from graphc.ops.operation import operation
from graphc.ops.passing import where
from graphc.ops.sort_keys import SortedKeys, in_order

_MOST_COMPARED = 8  # of a top k whose gradient compares positions, and needs no scatter


@dataclass(frozen=True)
class _TopK(Op):
    """The first k of a stable sort along the last axis, in which NaN is the greatest number."""

    kind, is_macro = Kind.ANCHOR, True
    k: Size
    largest: bool

    def infer(self, x: TensorType) -> TensorType:
        if not x.shape:
            raise Error("a scalar has no axis to sort")
        k, extent = self.k, x.shape[-1]
        if isinstance(k, int) and (k < 0 or (isinstance(extent, int) and k > extent)):
            raise Error(f"k is {k}, and the axis has {extent} elements")
        if isinstance(extent, int) and extent >= 2**31 - 1:
            raise Error(f"an axis of {extent} is too long to sort")
        assume_at_most(k, extent)
        return TensorType((*x.shape[:-1], k), x.dtype)

    def batch(self, length: Size) -> Op:
        return self

    def _order(self, x: np.ndarray) -> Any:
        x = x.astype(dtypes.widened(x.dtype))
        if not self.largest:
            return np.argsort(x, kind="stable")[..., : self.k]
        return (x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][..., : self.k]


class TopIndices(_TopK):
    name = "top_k_indices"

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(super().infer(x).shape, dtypes.INT64)

    def reference(self, x: np.ndarray) -> Any:
        return self._order(x)

    def expanded(self, x: Value) -> Value:
        return in_order(x, self.k, self.largest)


class TopValues(_TopK):
    name = "top_k_values"

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, self._order(x), -1)

    def expanded(self, x: Value) -> Value:
        if x.dtype.itemsize == 8:  # a key has no room for all the bits
            return take_along_checked(x, in_order(x, self.k, self.largest), x.ndim - 1)
        return SortedKeys.of(x, self.k, self.largest).values

    def leaves_out(self, slot: int) -> bool:
        return True

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        graph, last = x.graph, x.ndim - 1
        order = graph.apply(TopIndices(self.k, self.largest), x)
        if self.k == x.shape[-1]:
            return take_along_checked(grad, argsort(order.astype(dtypes.INT32)), last)
        if isinstance(self.k, int) and self.k <= _MOST_COMPARED:
            is_chosen = expand_dims(order, -1) == graph.arange(x.shape[-1])
            return where(is_chosen, expand_dims(grad, -1), 0).sum(last)
        zeros, offsets = graph.zeros(x.size, x.dtype), offsets_along(x, order, last)
        return reshape(scatter_checked(zeros, offsets, grad, 0, adds=True), x.shape)


@operation
def top_k_values(x: Value, k: Any, largest: bool = True) -> Value:
    """The values of `top_k` along the last axis."""
    return x.graph.apply(TopValues(as_size(k), bool(largest)), x)


@operation
def top_k_indices(x: Value, k: Any, largest: bool = True) -> Value:
    """The indices of `top_k` along the last axis."""
    return x.graph.apply(TopIndices(as_size(k), bool(largest)), x)


@operation
def top_k(x: Value, k: Any, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The k largest or smallest elements along an axis, in order, and their indices.

    Of equal elements the first comes first. NaN counts as the largest number.

    >>> values, indices = graphc.top_k(graphc.Graph().constant([3, 7, 1, 7]), 3)
    >>> [each.tolist() for each in graphc.compile([values, indices], on="cpu")()]
    [[7, 7, 3], [1, 3, 0]]
    """
    rows = moveaxis(x, axis := as_axis(axis, x.ndim), -1)
    values, indices = top_k_values(rows, k, largest), top_k_indices(rows, k, largest)
    return moveaxis(values, -1, axis), moveaxis(indices, -1, axis)


@operation
def sort(x: Value, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Value:
    """x in order along an axis. The sort is always stable, and NaN comes last."""
    rows = _reversed(moveaxis(x, axis := as_axis(axis, x.ndim), -1), descending)
    return moveaxis(_reversed(top_k_values(rows, x.shape[axis], False), descending), -1, axis)


@operation
def argsort(x: Value, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Value:
    """The indices that put x in the order of `sort`."""
    rows = _reversed(moveaxis(x, axis := as_axis(axis, x.ndim), -1), descending)
    return moveaxis(top_k_indices(rows, x.shape[axis], False), -1, axis)


def _reversed(x: Value, descending: bool) -> Value:
    """Return numbers in the opposite order, from which the same step gives x back."""
    return x if not descending else -x if x.dtype in dtypes.FLOATS else ~x
