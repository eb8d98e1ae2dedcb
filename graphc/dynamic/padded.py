"""A value with padding, and how its padding is masked or moved."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphc.dynamic.layout import AxisLayout, extent_of, is_static, prefix, size_of
from graphc.ir import dims, dtypes
from graphc.ir.types import Shape, with_axis
from graphc.ops.core import Builder, Value
from graphc.ops.dynamic import IsLive, along, masked, run_time_size
from graphc.ops.indexing import take_checked
from graphc.ops.movement import broadcast_to
from graphc.ops.slicing import narrow, overlay


@dataclass(frozen=True, eq=False)
class Padded:
    """A value of a static shape that holds one of a dynamic shape. Dead elements are garbage."""

    value: Value
    layouts: tuple[AxisLayout, ...]
    repeated: frozenset[int] = frozenset()  # axes along which it is constant, so any layout fits
    is_zeroed: bool = False  # its dead elements are zeros

    @staticmethod
    def of(value: Value, shape: Shape) -> Padded:
        return Padded(value, tuple(map(prefix, shape)))

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, layout in enumerate(self.layouts) if not is_static(layout)]

    def filled(self, fill: Any, axes: Iterable[int] | None = None) -> Value:
        """Return the value with `fill` in the padding of some axes; by default, of all."""
        x, own = self.value, self.dynamic_axes
        own = own if axes is None else sorted(set(axes).intersection(own))
        if not own or (self.is_zeroed and fill == 0):
            return x
        masks = (along(each, n, x) for n in own for each in _live_digits(x.graph, self.layouts[n]))
        return masked(x, functools.reduce(operator.and_, masks), fill)

    def zeroed(self) -> Padded:
        repeated = self.repeated.difference(self.dynamic_axes)
        return Padded(self.filled(0), self.layouts, repeated, is_zeroed=True)

    def conformed(self, layouts: Sequence[AxisLayout]) -> Padded:
        """Return the same true elements in other layouts."""
        return functools.reduce(lambda x, pair: x.relaid(*pair), enumerate(layouts), self)

    def relaid(self, axis: int, layout: AxisLayout) -> Padded:
        """Return the same true elements, with one axis in another layout."""
        if layout == (own := self.layouts[axis]):
            return self
        x, extent = self.value, extent_of(layout)
        if axis in self.repeated and x.shape[axis] not in (0, extent):
            x = broadcast_to(narrow(x, axis, 0, 1), with_axis(x.shape, axis, extent))
        elif axis in self.repeated or len(own) == len(layout) == 1 or 0 in (extent, x.size):
            x = fitted(x, axis, extent)
        else:
            indices = Padded(true_indices(x.graph, layout), (layout,))
            x = take_checked(x, positions(indices, own), axis)
        return Padded(x, with_axis(self.layouts, axis, layout), self.repeated)

    def compacted(self, *axes: int) -> Padded:
        """Return it with the live elements first along these axes."""
        return self.conformed(
            [
                prefix(size_of(layout)) if axis in axes and len(layout) > 1 else layout
                for axis, layout in enumerate(self.layouts)
            ]
        )

    def with_value(self, value: Value) -> Padded:
        """Return a map of it."""
        return replace(self, value=value, is_zeroed=False)


def common_layout(*axes: tuple[Padded, int]) -> AxisLayout:
    """Choose the layout in which axes of one size meet: that of the first which has no choice."""
    x, axis = min(axes, key=lambda pair: pair[1] in pair[0].repeated)
    return x.layouts[axis]


def fitted(x: Value, axis: int, extent: int) -> Value:
    """Cut x along an axis, or pad it, to `extent`."""
    if x.type.extents[axis] >= extent:
        return narrow(x, axis, 0, extent)
    return overlay(x.graph.zeros(with_axis(x.shape, axis, extent), x.dtype), x, axis, 0)


def true_indices(graph: Builder, layout: AxisLayout) -> Value:
    """Return the index of the true element at each position of an axis."""
    position, stride = graph.arange(extent_of(layout)), extent_of(layout[1:])
    index = position // stride if layout[1:] else position
    for size, capacity in layout[1:]:
        stride //= capacity
        index = index * run_time_size(graph, size) + position // stride % capacity
    return index


def positions(indices: Padded, layout: AxisLayout) -> Value:
    """Return where the elements at these true indices lie. Dead indices become 0."""
    index = indices.filled(0)
    if len(layout) == 1:
        return index
    index, stride, digits = index.astype(dtypes.INT64), 1, []
    for size, capacity in reversed(layout[1:]):
        base = run_time_size(index.graph, dims.positive_part(size - 1) + 1)
        digits.append(index % base * stride)
        index, stride = index // base, stride * capacity
    return functools.reduce(operator.add, digits, index * stride)


def _live_digits(graph: Builder, layout: AxisLayout) -> Iterable[Value]:
    for number, (size, capacity) in enumerate(layout):
        if not isinstance(size, int):
            op = IsLive(extent_of(layout), extent_of(layout[number + 1 :]), capacity)
            yield graph.apply(op, run_time_size(graph, size))
