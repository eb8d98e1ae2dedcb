"""Gather and scatter, by indices that are data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.assumptions import assume_at_most
from graphc.ir.dims import Size
from graphc.ir.dtypes import DType
from graphc.ir.host import as_numbers
from graphc.ir.index import Index, Lookup
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Literal, Scalar
from graphc.ir.sharding import PARTIAL, REPLICATED, Partition, Split
from graphc.ir.types import Shape, TensorType, as_axis, as_size, broadcast_shapes, with_axis
from graphc.ops import promotion
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.creation import zeros_like
from graphc.ops.formula import Map
from graphc.ops.movement import broadcast_to, moveaxis, reshape
from graphc.ops.operation import operation
from graphc.ops.passing import where
from graphc.ops.slicing import narrow, pad


@dataclass(frozen=True)
class CheckedIndex(Map):
    """An index made safe: wrapped if negative, and 0 if out of range.

    `passes.guard` finds these nodes and raises the fault flag for what they hide.
    """

    name, cost = "checked_index", 3
    size: Size
    wraps: bool

    @property
    def lowest(self) -> Size:
        return -self.size if self.wraps else 0

    @property
    def valid(self) -> str:
        return f"the valid ones are {self.lowest} to {self.size - 1}"

    def infer(self, index: TensorType) -> TensorType:
        if index.dtype not in dtypes.INTEGERS:
            raise Error(f"indices must be integers, not {index.dtype}")
        if self.size == 0 and isinstance(index.size, int) and index.size > 0:
            raise Error("an index is out of range: the axis is empty")
        assume_at_most(1, self.size, given=index.size)
        return TensorType(index.shape, dtypes.common(index.dtype, dtypes.INT32))

    def gated(self, is_taken: Value, index: Value) -> Value:
        return index.graph.apply(self, where(is_taken, index, 0))

    def can_fold(self, index: np.ndarray) -> bool:
        """An index that is out of range is not folded, since it must fail when the program runs."""
        return int(self.lowest) <= int(index.min()) and int(index.max()) < int(self.size)

    def reference(self, index: np.ndarray) -> np.ndarray:
        wide = index.astype(dtypes.INT64)
        wrapped = np.where(wide < 0, wide + self.size, wide)
        is_valid = (wide >= self.lowest) & (wide < self.size)
        return np.where(is_valid, wrapped, 0).astype(dtypes.common(index.dtype, dtypes.INT32))

    def lower(self, at: Element) -> Scalar:
        bounds = (Literal(dtypes.INT64, bound) for bound in (self.lowest, self.size))
        operands = (at.read(0, at.position), *bounds)
        return Call(at.type.dtype, "checked_index", operands, takes_type=True)


@dataclass(frozen=True)
class Take(Op):
    """A gather of slices along an axis, whose indices are in range already."""

    name, kind, cost = "take", Kind.MAP, 6
    is_linear = True
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return TensorType(with_axis(x.shape, self.axis, *indices.shape), x.dtype)

    def reference(self, x: np.ndarray, indices: np.ndarray) -> Any:
        return np.take(x, indices, self.axis)

    def simplified(self, type_: TensorType, x: Value, indices: Value) -> Any:
        number = x.op.uniform_value
        return None if number is None else x.graph.full(type_.shape, number, type_.dtype)

    def on_empty(self, type_: TensorType, x: Value, indices: Value) -> Value:
        return x.graph.zeros(type_.shape, type_.dtype)  # on a context that holds none of the rows

    def leaves_out(self, slot: int) -> bool:
        return True

    def vjp(self, slot: int, grad: Value, out: Value, x: Value, indices: Value) -> Value:
        return scatter_checked(zeros_like(x), indices, grad, self.axis, adds=True)

    def vmap(self, x: Examples, indices: Examples) -> Value:
        apply, axis = x.value.graph.apply, self.axis
        if not indices.is_batched:
            return apply(replace(self, axis=axis + 1), x.value, indices.value)
        if not x.is_batched:
            return moveaxis(apply(self, x.value, indices.value), axis, 0)
        return moveaxis(apply(self, x.merged(axis), _into_merged(indices, x.shape[axis])), axis, 0)

    def shard(
        self, slot: int, split: Split, x: TensorType, indices: TensorType
    ) -> Partition | None:
        if slot == 1:
            return Partition((REPLICATED, split), split.along(self.axis + split.axis))
        shift = len(indices.shape) - 1 if split.axis > self.axis else 0
        result = split.along(split.axis + shift)
        if split.axis == self.axis:
            return Partition((split, REPLICATED), PARTIAL, is_shifted=True)
        return Partition((split, REPLICATED), result)

    def shifted(self, start: Value, x: Value, indices: Value) -> Value:
        is_own, own = _among(indices - start.astype(indices.dtype), x.shape[self.axis], 0)
        is_own = reshape(is_own, (*is_own.shape, *[1] * (x.ndim - self.axis - 1)))
        nothing = x.graph.full((), -0.0, x.dtype)  # adding it changes not even a zero
        return where(is_own, take_checked(x, own, self.axis), nothing)

    def index(self, at: Element, given: Scalar) -> Scalar:
        return given

    def lower(self, at: Element) -> Scalar:
        end = self.axis + len(at.operands[1].shape)
        index = self.index(at, at.read(1, at.position[self.axis : end]))
        along = Index.of(Lookup(index, at.operands[0].extents[self.axis] - 1))
        return at.read(0, (*at.position[: self.axis], along, *at.position[end:]))


@dataclass(frozen=True)
class Scatter(Op):
    """x with updates added or set at a vector of in-range indices."""

    kind, is_linear = Kind.ANCHOR, True
    axis: int
    adds: bool

    @property
    def name(self) -> str:
        return "scatter_add" if self.adds else "scatter"

    @property
    def reduction(self) -> str | None:
        """The elementwise function that joins x and its updates, unless the last one wins."""
        return "add" if self.adds else None

    @property
    def arguments(self) -> dict[str, Any]:
        return {"axis": self.axis}

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        return x

    def on_empty(self, type_: TensorType, x: Value, *_: Value) -> Value:
        return x

    def leaves_out(self, slot: int) -> bool:
        return not self.adds

    def vmap(self, x: Examples, indices: Examples, updates: Examples) -> Value:
        apply, axis = x.value.graph.apply, self.axis
        if not indices.is_batched:
            op = replace(self, axis=axis + 1)
            return apply(op, x.stacked(), indices.value, updates.stacked())
        flat = reshape(_into_merged(indices, x.shape[axis]), indices.value.size)
        return x.unmerged(apply(self, x.merged(axis), flat, updates.merged(axis)), axis)

    def shard(
        self, slot: int, split: Split, x: TensorType, indices: TensorType, updates: TensorType
    ) -> Partition | None:
        if (slot, split.axis) == (0, self.axis):
            return Partition((split, REPLICATED, REPLICATED), split, is_shifted=True)
        if slot != 1 and split.axis != self.axis:
            return Partition((split, REPLICATED, split), split)
        # Whichever is less travels: the indices with their updates, or copies of x to be added.
        operands = PARTIAL, split.along(0), split.along(self.axis)
        return Partition(operands, PARTIAL) if self.adds and updates.count > x.count else None

    def shifted(self, start: Value, x: Value, indices: Value, updates: Value) -> Value:
        """Scatter into a piece of x, with a spare row for the other contexts' updates."""
        extent = x.shape[self.axis]
        longer = pad(x, with_axis([(0, 0)] * x.ndim, self.axis, (0, 1)))
        _, own = _among(indices - start.astype(indices.dtype), extent, extent)
        return narrow(x.graph.apply(self, longer, own, updates), self.axis, 0, extent)

    def reference(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        key: Any = (*[slice(None)] * self.axis, indices)
        result = x.astype(updates.dtype)
        if self.adds:
            np.add.at(result, key, updates)
        else:
            result[key] = updates
        return result.astype(x.dtype, copy=False)

    def vjp(
        self, slot: int, grad: Value, out: Value, x: Value, indices: Value, updates: Value
    ) -> Value:
        if slot == 0 and self.adds:
            return grad
        if slot == 0:
            return scatter_checked(grad, indices, 0, self.axis, adds=False)
        taken = take_checked(grad, indices, self.axis)
        if self.adds:
            return taken.astype(updates.dtype)
        # Of the updates to one place, only the last is seen.
        order = x.graph.arange(indices.size)
        nobody = x.graph.full(x.shape[self.axis], -1, dtypes.INT64)
        last = take_checked(scatter_checked(nobody, indices, order, 0, adds=False), indices, 0)
        return where(
            reshape(last == order, (indices.size, *[1] * (x.ndim - self.axis - 1))), taken, 0
        )


@operation
def checked_index(indices: Value, size: Size, wraps: bool = True) -> Value:
    """Indices for an axis of `size`, made non-negative. One out of range is an error."""
    return indices.graph.apply(CheckedIndex(as_size(size), bool(wraps)), indices)


def as_checked_index(indices: Any, like: Value, size: Size) -> Value:
    """Like `checked_index`, but constant indices are checked at once, where the size is known."""
    if isinstance(indices, Value):
        return checked_index(promotion.as_value(indices, like), size)
    array = as_numbers(indices)
    if array.size and array.dtype.kind not in "iu":
        raise Error(f"indices must be integers, not {array.dtype}")
    if not isinstance(size, int):
        return checked_index(like.graph.constant(array, dtypes.INT64), size)
    op = CheckedIndex(size, wraps=True)
    if (outside := array[(array < -size) | (array >= size)]).size:
        raise Error(f"index {outside[0]} is out of range: {op.valid}")
    return like.graph.constant(op.reference(array.astype(dtypes.INT64)))


def take_checked(x: Value, indices: Value, axis: int) -> Value:
    return x.graph.apply(Take(axis), x, indices)


def scatter_checked(x: Value, indices: Value, updates: Any, axis: int, adds: bool) -> Value:
    dtype = dtypes.widened(x.dtype) if adds else x.dtype
    return x.graph.apply(
        Scatter(axis, adds), x, *scatter_operands(x, indices, updates, axis, dtype)
    )


def scatter_operands(
    x: Value, indices: Value, updates: Any, axis: int, dtype: DType
) -> tuple[Value, Value]:
    """Return the indices as a vector, and a slice of updates in `dtype` for each."""
    updates = promotion.as_value(updates, x, x.dtype).astype(dtype)
    updates = broadcast_to(updates, with_axis(x.shape, axis, *indices.shape))
    return reshape(indices, indices.size), reshape(updates, with_axis(x.shape, axis, indices.size))


def _among(indices: Value, extent: Size, otherwise: Size) -> tuple[Value, Value]:
    is_inside = (indices >= 0) & (indices < extent)
    return is_inside, where(is_inside, indices, otherwise)


def _into_merged(indices: Examples, extent: Size) -> Value:
    """Turn each example's indices into an axis of `extent` into those of the merged examples."""
    example = indices.value.graph.arange(indices.count)
    example = reshape(example, (indices.count, *[1] * len(indices.shape)))
    return flat_index([example, indices.value], (indices.count, extent))


def flat_index(indices: list[Value], sizes: Shape) -> Value:
    """Combine in-range indices into several axes into one index into those axes merged."""
    flat, *rest = indices
    for index, size in zip(rest, sizes[1:], strict=True):
        flat = flat.astype(dtypes.INT64) * size + index
    return flat


@operation
def take(x: Any, indices: Any, axis: int | None = None) -> Value:
    """The slices of x at `indices` along an axis; without one, the elements of x flattened."""
    x = x if isinstance(x, Value) else promotion.as_value(x, indices)
    x, axis = (reshape(x, x.size), 0) if axis is None else (x, as_axis(axis, x.ndim))
    return take_checked(x, as_checked_index(indices, x, x.shape[axis]), axis)


@operation
def take_along_axis(x: Value, indices: Any, axis: int = -1) -> Value:
    """For each line of x along an axis, the elements that the same line of `indices` names."""
    axis = as_axis(axis, x.ndim)
    along = as_checked_index(indices, x, x.shape[axis])
    if along.ndim != x.ndim:
        raise Error("the indices must have as many dimensions as the array")
    broadcast_shapes(with_axis(x.shape, axis), with_axis(along.shape, axis))
    return take_along_checked(x, along, axis)


def take_along_checked(x: Value, along: Value, axis: int) -> Value:
    return take_checked(reshape(x, x.size), offsets_along(x, along, axis), 0)


def offsets_along(x: Value, along: Value, axis: int) -> Value:
    """Return the offsets in x of the elements that in-range indices name along an axis."""
    position = [
        along if each == axis else x.graph.arange(size).reshape(size, *[1] * (x.ndim - each - 1))
        for each, size in enumerate(x.shape)
    ]
    return flat_index(position, x.shape)


@operation
def scatter_add(x: Value, indices: Any, updates: Any, axis: int = 0) -> Value:
    """x with `updates` added to its slices at `indices`. Repeated indices add up."""
    axis = as_axis(axis, x.ndim)
    return scatter_checked(x, as_checked_index(indices, x, x.shape[axis]), updates, axis, True)


@operation
def scatter(x: Value, indices: Any, updates: Any, axis: int = 0) -> Value:
    """x with `updates` in place of its slices at `indices`. Of repeated ones, the last wins."""
    axis = as_axis(axis, x.ndim)
    return scatter_checked(x, as_checked_index(indices, x, x.shape[axis]), updates, axis, False)
