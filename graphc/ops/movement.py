"""Ops that change an array's shape or the order of its axes. They cost no kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import Error
from graphc.ir import dims, index
from graphc.ir.dims import Size
from graphc.ir.index import Index
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Element, Scalar
from graphc.ir.sharding import Partition, Split
from graphc.ir.types import (
    Axes,
    Shape,
    ShapeLike,
    TensorType,
    as_axes,
    as_axis,
    as_shape,
    as_size,
    as_sizes,
    product,
    same_shape,
    with_axis,
)
from graphc.ops.core import Value
from graphc.ops.operation import operation


@dataclass(frozen=True)
class Reshape(Op):
    name, kind = "reshape", Kind.VIEW
    is_permutation = keeps_bytes = True
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        size = product(as_shape(self.shape))
        if not dims.may_equal(x.size, size):
            raise Error(f"{x.size} elements do not fill the shape {self.shape}, which has {size}")
        return TensorType(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape([int(size) for size in self.shape])

    def simplified(self, type_: TensorType, x: Value) -> Any:
        if type_ == x.type:
            return x
        return reshape(x.operands[0], self.shape) if isinstance(x.op, Reshape) else None

    def expression_size(self, x: TensorType) -> int:
        before, after = ([size for size in shape if size != 1] for shape in (x.shape, self.shape))
        return 1 if before == after else 8  # divisions can multiply the size of an index

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return reshape(grad, x.shape)

    def batch(self, length: Size) -> Op:
        return Reshape((length, *self.shape))

    def shard(self, slot: int, split: Split, x: TensorType) -> Partition | None:
        """A reshape works on pieces if some axis of the result is cut at the same elements."""
        shape, inner = self.infer(x).extents, math.prod(x.extents[split.axis + 1 :])
        outer, distinct = math.prod(x.extents[: split.axis]), set(split.sizes)
        for axis, extent in enumerate(shape):
            stride = math.prod(shape[axis + 1 :])
            is_aligned = stride and all(size * inner % stride == 0 for size in distinct)
            is_new = extent == 1 and x.shape[split.axis] != 1
            if math.prod(shape[:axis]) == outer and is_aligned and not is_new:
                scaled = {size: size * inner // stride for size in distinct}
                sizes = tuple(map(scaled.__getitem__, split.sizes))
                return Partition((split,), Split(axis, sizes)) if sum(sizes) == extent else None
        return None

    def lower(self, at: Element) -> Scalar:
        offset = index.flatten(at.position, at.type.extents)
        return at.read(0, index.unflatten(offset, at.operands[0].extents))


@dataclass(frozen=True)
class Transpose(Op):
    name, kind, is_permutation = "permute_dims", Kind.VIEW, True
    axes: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.axes.index(axis) for axis in range(len(self.axes)))

    def infer(self, x: TensorType) -> TensorType:
        if len(self.axes) != len(x.shape):
            raise Error(f"the axes {self.axes} must name each of {len(x.shape)} dimensions")
        return TensorType(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes)

    def simplified(self, type_: TensorType, x: Value) -> Any:
        if not isinstance(inner := x.op, Transpose):
            return None
        return permute_dims(x.operands[0], [inner.axes[axis] for axis in self.axes])

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return permute_dims(grad, self.inverse)

    def batch(self, length: Size) -> Op:
        return Transpose((0, *(axis + 1 for axis in self.axes)))

    def shard(self, slot: int, split: Split, x: TensorType) -> Partition:
        return Partition((split,), split.along(self.axes.index(split.axis)))

    def lower(self, at: Element) -> Scalar:
        return at.read(0, (at.position[axis] for axis in self.inverse))


@dataclass(frozen=True)
class Broadcast(Op):
    """Its operand, repeated along the axes in `repeated`, where it has size 1.

    They are fixed when the graph is built, so a named size that happens to be 1 never broadcasts.
    """

    name, kind, is_broadcast = "broadcast_to", Kind.VIEW, True
    shape: Shape
    repeated: tuple[int, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        return {"shape": self.shape}

    def infer(self, x: TensorType) -> TensorType:
        kept = tuple(1 if axis in self.repeated else size for axis, size in enumerate(self.shape))
        if not same_shape(x.shape, kept):
            raise Error(f"the shape {x.shape} does not broadcast to {self.shape}")
        return TensorType(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, [int(size) for size in self.shape])

    def simplified(self, type_: TensorType, x: Value) -> Any:
        return x if type_ == x.type else None

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        return grad.sum(self.repeated, keepdims=True)

    def batch(self, length: Size) -> Op:
        return Broadcast((length, *self.shape), tuple(axis + 1 for axis in self.repeated))

    def shard(self, slot: int, split: Split, x: TensorType) -> Partition | None:
        return None if split.axis in self.repeated else Partition((split,), split)

    def lower(self, at: Element) -> Scalar:
        position = enumerate(at.position)
        return at.read(0, (Index() if axis in self.repeated else i for axis, i in position))


@operation
def reshape(x: Value, shape: ShapeLike) -> Value:
    """The same elements in another shape. One size may be -1."""
    sizes = as_sizes(shape)
    if sizes.count(-1) == 1:
        axis = sizes.index(-1)
        known = product(as_shape(with_axis(sizes, axis)))
        if known == 0:
            raise Error(f"the -1 in {sizes} could stand for any size")
        sizes = with_axis(sizes, axis, x.size // known)
    return x if sizes == x.shape else x.graph.apply(Reshape(sizes), x)


@operation
def flatten(x: Value, start_axis: int = 1) -> Value:
    """x with its axes from `start_axis` on merged into one."""
    axis = as_axis(start_axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], product(x.shape[axis:])))


@operation
def expand_dims(x: Value, axis: int | Sequence[int] = 0) -> Value:
    """x with new axes of size 1."""
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    axes, sizes = as_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if position in axes else next(sizes) for position in range(rank)])


@operation
def squeeze(x: Value, axis: Axes = None) -> Value:
    """x without some axes of size 1; by default, without all of them."""
    ones = [position for position, size in enumerate(x.shape) if size == 1]
    axes = ones if axis is None else as_axes(axis, x.ndim)
    if not set(axes) <= set(ones):
        raise Error("only axes of size 1 can be removed")
    return reshape(x, [size for position, size in enumerate(x.shape) if position not in axes])


@operation
def permute_dims(x: Value, axes: Sequence[int]) -> Value:
    """x with its axes in the given order."""
    order = as_axes(axes, x.ndim)
    return x if order == tuple(range(x.ndim)) else x.graph.apply(Transpose(order), x)


@operation
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """x with its axes in the given order; by default, reversed."""
    return permute_dims(x, range(x.ndim)[::-1] if axes is None else axes)


@operation
def swapaxes(x: Value, axis1: int, axis2: int) -> Value:
    """x with two axes exchanged."""
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return permute_dims(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@operation
def matrix_transpose(x: Value) -> Value:
    """x with its last two axes exchanged."""
    return swapaxes(x, -1, -2)


@operation
def moveaxis(x: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    """x with some axes moved, and the others in their order."""
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise Error("there must be as many destinations as sources")
    moved = dict(zip(destinations, sources, strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in sources)
    return permute_dims(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.ndim)])


@operation
def broadcast_to(x: Value, shape: ShapeLike) -> Value:
    """x, repeated to fill `shape`."""
    sizes = as_shape(shape)
    if len(sizes) < x.ndim:
        raise Error(f"the shape {x.shape} does not broadcast to {sizes}")
    x = reshape(x, (1,) * (len(sizes) - x.ndim) + x.shape)
    repeated = tuple(axis for axis, size in enumerate(sizes) if x.shape[axis] == 1 and size != 1)
    return x if sizes == x.shape else x.graph.apply(Broadcast(sizes, repeated), x)


@operation
def tile(x: Value, repetitions: ShapeLike) -> Value:
    """Whole copies of x, side by side along each axis."""
    counts = as_shape(repetitions)
    rank = max(len(counts), x.ndim)
    counts, sizes = ((1,) * (rank - len(shape)) + shape for shape in (counts, x.shape))
    pairs = list(zip(counts, sizes, strict=True))
    spread = reshape(x, [each for size in sizes for each in (1, size)])
    copies = broadcast_to(spread, [each for pair in pairs for each in pair])
    return reshape(copies, [count * size for count, size in pairs])


@operation
def repeat(x: Value, repeats: Size, axis: int | None = None) -> Value:
    """Each element of x, `repeats` times in a row."""
    x, axis = (reshape(x, -1), 0) if axis is None else (x, as_axis(axis, x.ndim))
    size, count = x.shape[axis], as_size(repeats)
    copies = broadcast_to(expand_dims(x, axis + 1), with_axis(x.shape, axis, size, count))
    return reshape(copies, with_axis(x.shape, axis, size * count))
