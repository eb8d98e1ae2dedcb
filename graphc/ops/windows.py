"""Sliding windows. They are a view, which convolutions and pools read without a copy."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from graphc.errors import Error
from graphc.ir import dtypes
from graphc.ir.assumptions import assume_at_most
from graphc.ir.dims import Size
from graphc.ir.index import Guard, within
from graphc.ir.op import Kind, Op
from graphc.ir.scalar import Call, Element, Holds, Literal, Scalar
from graphc.ir.sharding import Partition, Split
from graphc.ir.types import Shape, TensorType, as_count, as_integer, as_shape
from graphc.ops import reduce
from graphc.ops.batching import Examples
from graphc.ops.core import Value
from graphc.ops.movement import moveaxis, reshape
from graphc.ops.operation import operation


@dataclass(frozen=True)
class Sliding(Op):
    """An op on windows. On each axis, tap k of window p is at p * stride + k * dilation - before.

    The arrays are (batch, *space, channels), and the result's space has the sizes `extents`.
    """

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    extents: Shape

    def __post_init__(self) -> None:
        others = self.strides, self.dilations, self.before, self.extents
        if any(len(each) != self.rank for each in others):
            raise Error("each spatial axis needs one size, stride, dilation and padding")
        for what in ("taps", "strides", "dilations"):
            for number in getattr(self, what):
                as_count(number, f"each of the {what}")

    @classmethod
    def of(
        cls, taps: Any, strides: Any, dilations: Any, before: Any, extents: Any, *more: Any
    ) -> Self:
        numbers = (tuple(map(int, as_shape(each))) for each in (taps, strides, dilations))
        paddings = tuple(as_integer(each, "a padding") for each in before)
        arguments: list[Any] = [*numbers, paddings, as_shape(extents), *more]
        return cls(*arguments)

    @property
    def rank(self) -> int:
        return len(self.taps)

    def on_empty(self, type_: TensorType, x: Value, *_: Value) -> Value:
        return x.graph.zeros(type_.shape, type_.dtype)

    def leaves_out(self, slot: int) -> bool:
        return slot == 0 and any(stride > 1 for stride in self.strides)


@dataclass(frozen=True)
class Slide(Sliding):
    """im2col as a view: (batch, *windows, *taps, channels), with zeros outside the operand.

    Reversed, it gives each place and tap the window that sees it so, which is the adjoint. The
    operand may have the axes of the taps too.
    """

    name, kind, cost = "slide", Kind.VIEW, 4
    pads = True

    is_reversed: bool = False

    def infer(self, x: TensorType) -> TensorType:
        if len(x.shape) < self.rank + 2 or x.shape[1 + self.rank : -1] not in ((), self.taps):
            raise Error(f"expected a batch, {self.rank} spatial axes, and channels")
        return TensorType(as_shape((x.shape[0], *self.extents, *self.taps, x.shape[-1])), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        result = np.zeros(self.infer(TensorType(x.shape, x.dtype)).extents, x.dtype)
        windows, places = (x, result) if self.is_reversed else (result, x)
        for tap in itertools.product(*map(range, self.taps)):
            keys: list[Any] = [(slice(None), slice(None))]
            for axis, (k, stride) in enumerate(zip(tap, self.strides, strict=True)):
                start = k * self.dilations[axis] - self.before[axis]
                first = max(-(start // stride), 0)
                stop = min(-((start - places.shape[axis + 1]) // stride), windows.shape[axis + 1])
                count, at = max(stop - first, 0), start + first * stride
                keys.append((slice(first, first + count), slice(at, at + count * stride, stride)))
            to, source = list(zip(*keys, strict=True))[:: -1 if self.is_reversed else 1]
            result[*to, *tap] = x[*source, *tap[: x.ndim - self.rank - 2]]
        return result

    def vjp(self, slot: int, grad: Value, out: Value, x: Value) -> Value:
        adjoint = replace(
            self, extents=x.shape[1 : 1 + self.rank], is_reversed=not self.is_reversed
        )
        return reduce.sum(x.graph.apply(adjoint, grad), range(x.ndim - 1, out.ndim - 1))

    def vmap(self, x: Examples) -> Value:
        return x.unmerged(x.value.graph.apply(self, x.merged(0)), 0)

    def shard(self, slot: int, split: Split, x: TensorType) -> Partition | None:
        axis = {0: 0, len(x.shape) - 1: 2 * self.rank + 1}.get(split.axis)
        return None if axis is None else Partition((split,), split.along(axis))

    def lower(self, at: Element) -> Scalar:
        batch, *middle, channel = at.position
        own, taps, source = middle[: self.rank], middle[self.rank :], at.operands[0].extents
        guard: Guard = ()
        position = []
        for axis, (index, tap, stride) in enumerate(zip(own, taps, self.strides, strict=True)):
            reach = tap * self.dilations[axis] - self.before[axis]
            if self.is_reversed:
                guard += within((index - reach) % stride, 1)
            position.append(
                (index - reach) // stride if self.is_reversed else index * stride + reach
            )
            guard += within(position[-1], source[axis + 1])
        seen = at.read(0, (batch, *position, *taps[: len(source) - self.rank - 2], channel), guard)
        choice = Holds(dtypes.BOOL, guard), seen, Literal(at.type.dtype, 0)
        return Call(at.type.dtype, "?", choice) if guard else seen


@operation
def slide(
    x: Value,
    taps: Any,
    strides: Any,
    dilations: Any,
    before: Any,
    extents: Any,
    is_reversed: bool = False,
) -> Value:
    """The windows of (batch, *space, channels), as (batch, *extents, *taps, channels)."""
    return x.graph.apply(Slide.of(taps, strides, dilations, before, extents, bool(is_reversed)), x)


def window_counts(
    sizes: Sequence[Size], taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Shape:
    """Count the windows that fit along axes of these sizes."""
    counts = []
    for size, count, stride, dilation in zip(sizes, taps, strides, dilations, strict=True):
        span = (count - 1) * as_count(dilation, "a dilation") + 1
        if isinstance(size, int) and size < span:
            raise Error(f"a window that spans {span} does not fit a padded size of {size}")
        assume_at_most(span, size)
        counts.append((size - span) // as_count(stride, "a stride") + 1)
    return tuple(counts)


def windows(
    x: Value, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    """Return the windows over the last axes of x, as (..., *positions, *sizes)."""
    leading, space = x.shape[: -len(sizes)], x.shape[-len(sizes) :]
    extents = window_counts(space, sizes, strides, dilations)
    images = x if len(leading) == 2 else reshape(x, (-1, 1, *space))
    slid = slide(moveaxis(images, 1, -1), sizes, strides, dilations, [0] * len(sizes), extents)
    return reshape(moveaxis(slid, -1, 1), (*leading, *extents, *sizes))
