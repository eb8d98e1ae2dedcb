"""The padding rules of ops that move elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.dynamic.layout import (
    AxisLayout,
    capacity_of,
    extent_of,
    is_static,
    matching_runs,
    merged,
    prefix,
    regrouped,
    size_of,
)
from graphc.dynamic.padded import Padded, common_layout, fitted
from graphc.dynamic.rules import capacities, padded
from graphc.ir.dims import Size
from graphc.ir.types import with_axis
from graphc.ops.core import Builder, Value
from graphc.ops.dynamic import along, run_time_size
from graphc.ops.indexing import take_checked
from graphc.ops.movement import Broadcast, Reshape, Transpose, reshape
from graphc.ops.passing import where
from graphc.ops.slicing import Concat, Narrow, Overlay, narrow, overlay


@padded.register
def _reshape(op: Reshape, graph: Builder, x: Padded) -> Padded:
    """Regroup each run of axes. Where padding is in the way, the run is gathered as one axis."""
    if 0 in (*op.shape, x.value.size):
        return Padded.of(graph.zeros(capacities(op.shape), x.value.dtype), op.shape)
    runs = list(matching_runs(list(map(size_of, x.layouts)), op.shape))
    wholes = tuple(merged(x.layouts[axis] for axis in old) for old, _ in runs)
    constant = [all(n in x.repeated or x.value.shape[n] == 1 for n in old) for old, _ in runs]
    splits = [
        regrouped(whole, op.shape[new.start : new.stop]) or [prefix(op.shape[axis]) for axis in new]
        for whole, (_, new) in zip(wholes, runs, strict=True)
    ]
    if (wanted := tuple(map(merged, splits))) != wholes:
        flat = reshape(x.value, list(map(extent_of, wholes)))
        repeated = frozenset(number for number, holds in enumerate(constant) if holds)
        x = Padded(flat, wholes, repeated).conformed(wanted)
    layouts = tuple(layout for split in splits for layout in split)
    axes = (axis for (_, new), holds in zip(runs, constant, strict=True) if holds for axis in new)
    return Padded(
        reshape(x.value, list(map(extent_of, layouts))), layouts, frozenset(axes), x.is_zeroed
    )


@padded.register
def _transpose(op: Transpose, graph: Builder, x: Padded) -> Padded:
    layouts = tuple(x.layouts[axis] for axis in op.axes)
    repeated = frozenset(map(op.axes.index, x.repeated))
    return Padded(graph.apply(op, x.value), layouts, repeated, x.is_zeroed)


@padded.register
def _broadcast(op: Broadcast, graph: Builder, x: Padded) -> Padded:
    x = x.conformed([prefix(1) if n in op.repeated else own for n, own in enumerate(x.layouts)])
    layouts = tuple(
        prefix(op.shape[axis]) if axis in op.repeated else own for axis, own in enumerate(x.layouts)
    )
    value = graph.apply(op.resized(tuple(map(extent_of, layouts))), x.value)
    return Padded(value, layouts, x.repeated.union(op.repeated))


@padded.register
def _narrow(op: Narrow, graph: Builder, x: Padded) -> Padded:
    x, axis, layout = x.compacted(op.axis), op.axis, prefix(op.size)
    wanted = extent_of(layout)
    if is_static(layout):  # the mask tells `liveness` that no padding is picked
        x = replace(x, value=x.filled(0, [axis]))
    if isinstance(op.start, int):
        count = min(wanted, _room(op.start, op.step, x.value.type.extents[axis]))
        value = fitted(narrow(x.value, axis, op.start * bool(count), count, op.step), axis, wanted)
    else:
        indices = graph.arange(wanted) * op.step + run_time_size(graph, op.start)
        value = take_checked(x.value, Padded(indices, (layout,)).filled(0), axis)
    is_zeroed = x.is_zeroed and is_static(layout) and is_static(x.layouts[axis])
    return Padded(value, with_axis(x.layouts, axis, layout), x.repeated - {axis}, is_zeroed)


@padded.register
def _overlay(op: Overlay, graph: Builder, *operands: Padded) -> Padded:
    x, part = _side_by_side(operands, op.axis)
    return Padded(_overlaid(x.value, part, op.axis, op.start, op.step), x.layouts)


@padded.register
def _concat(op: Concat, graph: Builder, *operands: Padded) -> Padded:
    axis, parts = op.axis, _side_by_side(operands, op.axis)
    sizes = [size_of(part.layouts[axis]) for part in parts]
    extent, first = capacity_of(sum(sizes)), parts[0].value
    if all(isinstance(size, int) for size in sizes[:-1]):
        value = fitted(graph.apply(op, *(part.value for part in parts)), axis, extent)
    else:
        value = fitted(first, axis, extent)
        for number, part in enumerate(parts[1:], 1):
            value = _overlaid(value, part, axis, sum(sizes[:number]), 1)
    return Padded(value, with_axis(parts[0].layouts, axis, prefix(sum(sizes))))


def _side_by_side(parts: Sequence[Padded], axis: int) -> list[Padded]:
    """Compact the parts along `axis`, and give them one layout along each other axis."""
    others: list[AxisLayout] = [
        common_layout(*((part, n) for part in parts)) for n in range(parts[0].value.ndim)
    ]
    compact = (part.compacted(axis) for part in parts)
    return [part.conformed(with_axis(others, axis, part.layouts[axis])) for part in compact]


def _overlaid(x: Value, part: Padded, axis: int, start: Size, step: int) -> Value:
    graph, extent, size = x.graph, x.type.extents[axis], size_of(part.layouts[axis])
    distance = graph.arange(extent) - run_time_size(graph, start)
    index = distance if step == 1 else distance // step
    is_inside = (index >= 0) & (index < run_time_size(graph, size))
    is_inside = is_inside if abs(step) == 1 else is_inside & (distance % step == 0)
    if isinstance(start, int):
        count = min(part.value.type.extents[axis], _room(start, step, extent))
        placed = overlay(x, narrow(part.value, axis, 0, count), axis, start * bool(count), step)
        if isinstance(size, int):
            return placed
    else:
        placed = take_checked(part.value, where(is_inside, index, 0), axis)
    return where(along(is_inside, axis, x), placed, x)


def _room(start: int, step: int, extent: int) -> int:
    """Count the positions from `start` on, in steps, that lie within `extent`."""
    return len(range(start, extent if step > 0 else -1, step)) if 0 <= start < extent else 0
