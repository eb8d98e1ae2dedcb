"""Reductions and cumulative sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.assumptions import assume_at_most
from graphc.ir.dims import Size
from graphc.ir.dtypes import DType
from graphc.ir.op import Kind, Op
from graphc.ir.reduce_shape import ReduceShape
from graphc.ir.sharding import PARTIAL, Partition, Split
from graphc.ir.types import Axes, TensorType, as_axes, as_axis, product
from graphc.ops import elementwise, movement, slicing
from graphc.ops.core import Value
from graphc.ops.operation import operation
from graphc.ops.passing import where


@dataclass(frozen=True)
class Reduce(Op):
    """A reduction of adjacent axes, which stay with size 1. `combine` is in NumPy and math.cuh."""

    kind = Kind.REDUCTION
    takes_empty: ClassVar[bool] = True
    axis: tuple[int, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        return {"axis": self.axis, "keepdims": True}

    def identity(self, dtype: DType) -> Any:
        return getattr(np, self.combine).identity

    def reduce_shape(self, x: TensorType) -> ReduceShape:
        return ReduceShape.along(x, self.axis[0], self.axis[-1])

    def infer(self, x: TensorType) -> TensorType:
        for axis in () if self.takes_empty else self.axis:
            if x.shape[axis] == 0:
                raise Error(f"an empty axis has no {self.combine}")
            assume_at_most(1, x.shape[axis])
        shape = tuple(1 if axis in self.axis else size for axis, size in enumerate(x.shape))
        return TensorType(shape, x.dtype)

    def simplified(self, type_: TensorType, x: Value) -> Any:
        return x if type_ == x.type else None

    def on_empty(self, type_: TensorType, x: Value) -> Value:
        return x.graph.full(type_.shape, self.identity(type_.dtype), type_.dtype)

    def shard(self, slot: int, split: Split, x: TensorType) -> Partition:
        return Partition((split,), PARTIAL if split.axis in self.axis else split)

    def batch(self, length: Size) -> Op:
        return type(self)(tuple(axis + 1 for axis in self.axis))

    def reference(self, x: np.ndarray) -> Any:
        # NumPy adds pairwise only along contiguous memory; float64 makes up for the rest.
        wide = dtypes.FLOAT64 if self.combine == "add" and x.dtype == dtypes.FLOAT32 else x.dtype
        total = getattr(np, self.combine).reduce(x, self.axis, wide, keepdims=True)
        return total.astype(x.dtype, copy=False)


class Sum(Reduce):
    name, combine = "sum", "add"
    is_linear = True

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return movement.broadcast_to(grad, x.shape)


class Prod(Reduce):
    name, combine = "prod", "multiply"

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Any:
        # The product of the others, without dividing by a zero.
        is_zero = x == 0
        nonzero, zeros = where(is_zero, 1, x), where(is_zero, x, 0)
        other_zeros = sum(is_zero, self.axis, keepdims=True) - is_zero
        # A lone other zero stays a factor, so that the second derivative is right too.
        lone_zero = sum(zeros, self.axis, keepdims=True) - zeros
        factor = where(other_zeros == 0, 1, where(other_zeros == 1, lone_zero, 0))
        return grad * factor * (prod(nonzero, self.axis, keepdims=True) / nonzero)


class _Extreme(Reduce):
    takes_empty = False

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        is_extreme = x == out
        return where(is_extreme, grad / sum(is_extreme, self.axis, keepdims=True), 0)


class Max(_Extreme):
    name, combine = "max", "maximum"

    def identity(self, dtype: DType) -> Any:
        return dtypes.extremes(dtype)[0]


class Min(_Extreme):
    name, combine = "min", "minimum"

    def identity(self, dtype: DType) -> Any:
        return dtypes.extremes(dtype)[1]


class _OrIdentity(_Extreme):
    """An extreme that gives its identity for an empty axis, as a named size may call for."""

    takes_empty = True

    def reference(self, x: np.ndarray) -> Any:
        extreme = getattr(np, self.combine)
        return extreme.reduce(x, self.axis, keepdims=True, initial=self.identity(x.dtype))


class Peak(_OrIdentity, Max):
    pass


class Trough(_OrIdentity, Min):
    pass


class AnyTrue(Reduce):
    name, combine = "any", "logical_or"


class AllTrue(Reduce):
    name, combine = "all", "logical_and"


@dataclass(frozen=True)
class CumulativeSum(slicing.AlongAxis):
    name, kind = "cumulative_sum", Kind.ANCHOR
    is_linear = True

    def reduce_shape(self, x: TensorType) -> ReduceShape:
        return ReduceShape.along(x, self.axis, self.axis)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.cumsum(x, self.axis, x.dtype)

    def simplified(self, type_: TensorType, x: Value) -> Any:
        return x if x.shape[self.axis] == 1 else None

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return slicing.flip(cumulative_sum(slicing.flip(grad, self.axis), self.axis), self.axis)


def reduced(op: type[Reduce], x: Value, axis: Axes, keepdims: bool) -> Value:
    """Reduce with one node for each run of adjacent axes, innermost first, in at least 32 bits."""
    axes = sorted(as_axes(axis, x.ndim))
    runs = itertools.groupby(axes, lambda each: each - axes.index(each))
    result = x.astype(dtypes.widened(x.dtype))
    for run in reversed([tuple(run) for _, run in runs]):
        result = x.graph.apply(op(run), result)
    result = result.astype(x.dtype)
    return result if keepdims else movement.squeeze(result, axes)


def peak(x: Value, axis: Axes) -> Value:
    """Return the maximum that shifts a softmax or a logsumexp: -inf for an empty axis."""
    return reduced(Peak, x, axis, keepdims=True)


def _summable(x: Value, dtype: Any) -> Value:
    if dtype is not None:
        return x.astype(dtype)
    return x if x.dtype in dtypes.FLOATS else x.astype(dtypes.INT64)


def _count(x: Value, axis: Axes) -> Size:
    return product([x.shape[each] for each in as_axes(axis, x.ndim)])


def wide_float(x: Value) -> Value:
    """Cast x to the type that statistics on it are computed in."""
    return x.astype(dtypes.widened(dtypes.floating(x.dtype)))


def like_float(result: Value, x: Value) -> Value:
    """Cast a result computed from `wide_float(x)` to the type that the caller expects."""
    return result.astype(dtypes.floating(x.dtype))


@operation
def sum(x: Value, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Value:
    """The sum. Integers and booleans add up as int64."""
    return reduced(Sum, _summable(x, dtype), axis, keepdims)


@operation
def prod(x: Value, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Value:
    """The product. Integers and booleans multiply as int64."""
    return reduced(Prod, _summable(x, dtype), axis, keepdims)


@operation
def max(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The greatest element, or NaN if there is one. Ties share the gradient."""
    return reduced(Max, x, axis, keepdims)


@operation
def min(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The least element, or NaN if there is one. Ties share the gradient."""
    return reduced(Min, x, axis, keepdims)


@operation
def any(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether any element is not zero."""
    return reduced(AnyTrue, x.astype(dtypes.BOOL), axis, keepdims)


@operation
def all(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether no element is zero."""
    return reduced(AllTrue, x.astype(dtypes.BOOL), axis, keepdims)


@operation
def count_nonzero(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """How many elements are not zero."""
    return sum(x.astype(dtypes.BOOL), axis, keepdims=keepdims)


@operation
def mean(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The arithmetic mean."""
    return like_float(sum(wide_float(x), axis, keepdims=keepdims) / _count(x, axis), x)


@operation
def var(x: Value, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Value:
    """The variance: squared deviations from the mean, over their count less `correction`."""
    wide = wide_float(x)
    squares = elementwise.square(wide - mean(wide, axis, keepdims=True))
    freedom = elementwise.relu(x.graph.constant(_count(x, axis), wide.dtype) - correction)
    return like_float(sum(squares, axis, keepdims=keepdims) / freedom, x)


@operation
def std(x: Value, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Value:
    """The square root of `var`. Where that is zero, so is the gradient."""
    variance = var(wide_float(x), axis, correction=correction, keepdims=keepdims)
    return like_float(elementwise.sqrt(variance), x)


@operation
def vector_norm(x: Value, axis: Axes = None, *, ord: float = 2, keepdims: bool = False) -> Value:
    """sum(abs(x) ** ord) ** (1 / ord), or its limit for an infinite `ord`. 0 counts the nonzeros.

    Its gradient at zero is zero.

    >>> x = graphc.Graph().constant([3, -4])
    >>> float(graphc.compile(graphc.vector_norm(x), on="cpu")())
    5.0
    """
    if math.isnan(ord):
        raise Error("ord cannot be NaN")
    norm = like_float(_norm(wide_float(x), axis, ord), x)
    return norm if keepdims else movement.squeeze(norm, as_axes(axis, x.ndim))


def _norm(x: Value, axis: Axes, ord: float) -> Value:
    match ord:
        case 0:
            return count_nonzero(x, axis, keepdims=True)
        case 1:
            return sum(abs(x), axis, keepdims=True)
        case 2:
            return elementwise.sqrt(sum(elementwise.square(x), axis, keepdims=True))
        case math.inf:
            return elementwise.relu(peak(abs(x), axis))  # 0 for an empty axis
    if ord == -math.inf:
        return min(abs(x), axis, keepdims=True)
    return _flat_power(sum(_flat_power(abs(x), ord), axis, keepdims=True), 1 / ord)


def _flat_power(x: Value, exponent: float) -> Value:
    """Return x ** exponent, with a gradient of zero at zero."""
    return where(x == 0, 0 if exponent > 0 else math.inf, where(x == 0, 1, x) ** exponent)


def _first_extreme(op: type[Reduce], x: Value, axis: int | None, keepdims: bool) -> Value:
    if axis is None:
        first = _first_extreme(op, movement.reshape(x, -1), 0, keepdims=False)
        return movement.reshape(first, (1,) * x.ndim) if keepdims else first
    axis = as_axis(axis, x.ndim)
    x = x.astype(dtypes.widened(x.dtype))
    is_extreme = x == reduced(op, x, axis, keepdims=True)
    if x.dtype in dtypes.FLOATS:
        is_extreme = is_extreme | elementwise.isnan(x)
    extent = x.shape[axis]
    position = x.graph.arange(extent).reshape(extent, *[1] * (x.ndim - axis - 1))
    return min(where(is_extreme, position, extent), axis, keepdims=keepdims)


@operation
def argmax(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first greatest element, or of the first NaN."""
    return _first_extreme(Max, x, axis, keepdims)


@operation
def argmin(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first least element, or of the first NaN."""
    return _first_extreme(Min, x, axis, keepdims)


@operation
def cumulative_sum(
    x: Value, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Value:
    """Running totals along an axis, which only a vector may leave out."""

    def totals(terms: Value, axis: int) -> Value:
        return terms.graph.apply(CumulativeSum(axis), terms)

    return accumulated(totals, 0, x, axis, dtype, include_initial)


def accumulated(
    running: Callable[[Value, int], Value],
    identity: int,
    x: Value,
    axis: int | None,
    dtype: Any,
    include_initial: bool,
) -> Value:
    """Apply a cumulative sum or product with the array API's options, in at least 32 bits."""
    if axis is None and x.ndim > 1:
        raise Error("an array of several dimensions needs an axis")
    x = _summable(x if x.ndim else movement.reshape(x, 1), dtype)
    axis = as_axis(axis or 0, x.ndim)
    totals = running(x.astype(dtypes.widened(x.dtype)), axis).astype(x.dtype)
    widths = [(int(include_initial and each == axis), 0) for each in range(x.ndim)]
    return slicing.pad(totals, widths, constant_values=identity)
