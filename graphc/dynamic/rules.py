"""The table of padding rules, and those of leaves, maps and reductions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from graphc.dynamic.layout import capacity_of, extent_of, is_static, prefix
from graphc.dynamic.padded import Padded, common_layout
from graphc.errors import Error
from graphc.ir import dims, dtypes
from graphc.ir.dims import Dim
from graphc.ir.op import Op
from graphc.ir.types import Shape, product
from graphc.ops.branching import LoopCondition
from graphc.ops.core import Builder
from graphc.ops.creation import Full, Input, Iota, Like
from graphc.ops.custom import CustomGradient
from graphc.ops.dynamic import run_time_size
from graphc.ops.movement import broadcast_to
from graphc.ops.passing import Cast
from graphc.ops.random import Uniform
from graphc.ops.reduce import CumulativeSum, Reduce
from graphc.ops.scan import Carry, Scan, ScanSlice
from graphc.ops.tracking import Track
from graphc.ops.tuples import elements

Result: TypeAlias = Padded | Sequence[Padded]


@functools.singledispatch
def padded(op: Op, graph: Builder, *operands: Padded) -> Result:
    """Build an op's result at static shapes. No dead element may reach a live one."""
    if not (op.is_elementwise or op.is_barrier):
        raise Error(f"{op.name} cannot take dynamic sizes: leave its sizes out of `dynamic`")
    axes = range(operands[0].value.ndim)
    layouts = tuple(common_layout(*((x, axis) for x in operands)) for axis in axes)
    value = graph.apply(op, *(x.conformed(layouts).value for x in operands))
    repeated = frozenset.intersection(*(x.repeated for x in operands))
    return Padded(value, layouts, repeated, keeps_zeros(op) and operands[0].is_zeroed)


def keeps_zeros(op: Op) -> bool:
    """Whether a map or a view has zeros in its padding if its one operand has."""
    return op.is_permutation or op.keeps_bytes or isinstance(op, Cast)


def capacities(shape: Shape) -> tuple[int, ...]:
    return tuple(map(capacity_of, shape))


@padded.register
def _leaf(op: Input | Carry, graph: Builder) -> Padded:
    return Padded.of(graph.apply(op.resized(capacities(op.shape))), op.shape)


@padded.register
def _iota(op: Iota, graph: Builder) -> Padded:
    return Padded.of(graph.apply(replace(op, stop=capacity_of(op.stop))), (op.stop,))


@padded.register
def _full(op: Full, graph: Builder) -> Padded:
    return _uniformly(op, graph, tuple(map(prefix, op.shape)))


@padded.register
def _like(op: Like, graph: Builder, x: Padded) -> Padded:
    if isinstance(op.fill_value, Dim):
        return _uniformly(op, graph, x.layouts)
    return Padded(graph.apply(op, x.value), x.layouts, frozenset(range(x.value.ndim)))


def _uniformly(op: Full | Like, graph: Builder, layouts: Any) -> Padded:
    shape = tuple(map(extent_of, layouts))
    if isinstance(op.fill_value, Dim):
        value = broadcast_to(run_time_size(graph, op.fill_value).astype(op.dtype), shape)
    else:
        value = graph.apply(Full(shape, op.fill_value, op.dtype))
    return Padded(value, layouts, frozenset(range(len(shape))))


@padded.register
def _uniform(op: Uniform, graph: Builder, *turn: Padded) -> Padded:
    """Draw at the true offsets, and count no draw of an empty array, as an exact plan does."""
    operands = [x.value for x in turn]
    last = max((n for n, size in enumerate(op.shape) if isinstance(size, Dim)), default=0)
    if last:
        operands = operands or [graph.zeros((), dtypes.INT64)]
        operands += [run_time_size(graph, size) for size in op.shape[1 : last + 1]]
    draws = op.draws * dims.is_positive(product(op.shape))
    static = replace(op, shape=capacities(op.shape), draws=draws)
    return Padded.of(graph.apply(static, *operands), op.shape)


@padded.register
def _first_operand(op: CustomGradient, graph: Builder, x: Padded, *_: Padded) -> Padded:
    return x


@padded.register
def _track(
    op: Track, graph: Builder, x: Padded, average: Padded, observed: Padded, *moves: Padded
) -> Padded:
    operands = x, average, observed.conformed(average.layouts), *moves
    return replace(x, value=graph.apply(op, *(each.value for each in operands)))


@padded.register
def _loop_condition(op: LoopCondition, graph: Builder, goes_on: Padded, went_on: Padded) -> Padded:
    """No dead example may keep the loop going."""
    goes_on = goes_on.conformed(went_on.layouts)
    return Padded(graph.apply(op, goes_on.filled(False), went_on.value), went_on.layouts)


@padded.register
def _reduce(op: Reduce, graph: Builder, x: Padded) -> Padded:
    """Mask even what is zeroed, so that its producer need not write all those zeros."""
    value = graph.apply(op, x.with_value(x.value).filled(op.identity(x.value.dtype), op.axis))
    layouts = (prefix(1) if axis in op.axis else each for axis, each in enumerate(x.layouts))
    return Padded(value, tuple(layouts), x.repeated.difference(op.axis))


@padded.register
def _cumulative_sum(op: CumulativeSum, graph: Builder, x: Padded) -> Padded:
    return Padded(graph.apply(op, x.filled(0, [op.axis])), x.layouts)


@padded.register
def _scan_slice(op: ScanSlice, graph: Builder, xs: Padded, step: Padded) -> Padded:
    xs = xs.relaid(0, prefix(op.length))
    value = graph.apply(ScanSlice(capacity_of(op.length)), xs.value, step.value)
    return Padded(value, xs.layouts[1:], frozenset(axis - 1 for axis in xs.repeated if axis))


def padded_scan(op: Scan, graph: Builder, shapes: Sequence[Shape], *operands: Padded) -> Result:
    """Build a scan that has a count of steps. `shapes` are those of its carries."""
    layouts = [tuple(map(prefix, shape)) for shape in shapes]
    ys, steps = operands[2 * op.carries :], prefix(op.length)
    carries = (x.conformed(own) for x, own in zip(operands, layouts * 2, strict=False))
    count = None if is_static(steps) else op.length
    counted = replace(op, length=extent_of(steps), count=count)
    results = elements(graph.apply(counted, *(x.value for x in (*carries, *ys))))
    return list(map(Padded, results, layouts + [(steps, *y.layouts) for y in ys]))
