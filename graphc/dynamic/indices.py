"""The padding rules of ops that take indices. A dead index touches nothing, and fails no check."""

from __future__ import annotations

from dataclasses import replace

from graphc.dynamic.layout import capacity_of, extent_of, is_static, prefix, size_of
from graphc.dynamic.padded import Padded, common_layout, fitted, positions
from graphc.dynamic.rules import padded
from graphc.ir import dims, dtypes
from graphc.ir.types import with_axis
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.dynamic import CheckedDynamicIndex, run_time_size
from graphc.ops.elementwise import minimum
from graphc.ops.indexing import CheckedIndex, Scatter, Take, take_checked
from graphc.ops.passing import where
from graphc.ops.scatter_rows import GatherRows, ScatterRows, SegmentSum, Sort, identity_of
from graphc.ops.slicing import narrow
from graphc.ops.sort_keys import WORD, KeySort

_LAST_KEY = 2**63 - 1


@padded.register
def _checked_index(op: CheckedIndex, graph: Builder, index: Padded) -> Padded:
    dtype = dtypes.common(index.value.dtype, dtypes.INT32)
    if op.size == 0:  # a call with any live index is refused before it runs
        return index.with_value(graph.zeros(index.value.shape, dtype))
    if isinstance(op.size, int):
        return Padded(graph.apply(op, index.filled(0)), index.layouts, is_zeroed=True)
    size, given = run_time_size(graph, op.size), index.value.astype(dtypes.INT64)
    wrapped = where(given < 0, given + size, given) if op.wraps else given
    spoiled = index.with_value(where(wrapped < size, wrapped, -1).astype(dtypes.INT64))
    limits = f"the axis has the size {dims.plain_text(op.size)}"
    check = CheckedDynamicIndex(capacity_of(op.size), False, limits)
    return Padded(
        graph.apply(check, spoiled.filled(0)).astype(dtype), index.layouts, is_zeroed=True
    )


@padded.register
def _take(op: Take, graph: Builder, x: Padded, indices: Padded) -> Padded:
    value = graph.apply(op, x.value, positions(indices, x.layouts[op.axis]))
    return Padded(value, with_axis(x.layouts, op.axis, *indices.layouts))


@padded.register
def _scatter(op: Scatter, graph: Builder, x: Padded, indices: Padded, updates: Padded) -> Padded:
    axis = op.axis
    layout = common_layout((updates, axis), (indices, 0))
    layout = layout if op.reduction or len(layout) == 1 else prefix(size_of(layout))
    others = [common_layout((x, n), (updates, n)) for n in range(x.value.ndim)]
    x = x.conformed(with_axis(others, axis, x.layouts[axis]))
    indices, updates = indices.relaid(0, layout), updates.conformed(with_axis(others, axis, layout))
    places, rows = positions(indices, x.layouts[axis]), updates.value
    if not is_static(layout) and x.value.size:
        disarm = _changing_nothing if op.reduction else _repeating_the_last
        places, rows = disarm(op, x.value, Padded(places, (layout,)), updates)
    return Padded(graph.apply(op, x.value, places, rows), x.layouts)


def _changing_nothing(
    op: Scatter, x: Value, places: Padded, updates: Padded
) -> tuple[Value, Value]:
    """Spread the dead updates, so that they form no long run, and make them the identity."""
    graph, identity = x.graph, identity_of(str(op.reduction), updates.value.dtype)
    is_live = places.with_value(graph.ones(places.value.shape, dtypes.BOOL)).filled(False)
    spread = (graph.arange(places.value.size) % x.shape[op.axis]).astype(places.value.dtype)
    rows = Padded(updates.value, updates.layouts).filled(identity, [op.axis])
    return where(is_live, places.value, spread), rows


def _repeating_the_last(
    op: Scatter, x: Value, places: Padded, updates: Padded
) -> tuple[Value, Value]:
    """Have dead updates repeat the last live one; or with none, put the first row back."""
    axis = op.axis
    graph, count = x.graph, size_of(places.layouts[0])
    last = run_time_size(graph, dims.positive_part(count - 1))
    turns = minimum(graph.arange(places.value.size), last)
    rows = take_checked(updates.value, turns, axis)
    rows = where(run_time_size(graph, count) > 0, rows, narrow(x, axis, 0, 1))
    return take_checked(places.value, turns, 0), rows


@padded.register
def _sort(op: Sort, graph: Builder, keys: Padded) -> Padded:
    """Give dead keys the greatest numbers, which must be distinct too."""
    axis, layout = keys.value.ndim - 1, prefix(size_of(keys.layouts[-1]))
    dead = _LAST_KEY - graph.arange(keys.value.shape[axis])
    ordered = graph.apply(replace(op, shift=None), _with_dead(keys, dead, axis))
    return Padded(fitted(ordered, axis, extent_of(layout)), (*keys.layouts[:-1], layout))


@padded.register
def _key_sort(op: KeySort, graph: Builder, keys: Padded) -> Padded:
    """Dead keys have the greatest code, and positions behind the live ones."""
    keys = keys.compacted(axis := keys.value.ndim - 1)
    extent = keys.value.type.extents[axis]
    dead = graph.arange(extent) * 2 | (_LAST_KEY >> WORD << WORD)
    ordered = graph.apply(
        replace(op, keep=op.keep and min(op.keep, extent)), _with_dead(keys, dead, axis)
    )
    layout = keys.layouts[axis] if op.keep is None else prefix(op.keep)
    return Padded(fitted(ordered, axis, extent_of(layout)), (*keys.layouts[:-1], layout))


@padded.register
def _segment_sum(op: SegmentSum, graph: Builder, keys: Padded, rows: Padded) -> Padded:
    """A dead key has the last id, and names its own row, which adds nothing."""
    keys = keys.compacted(0)
    rows = rows.relaid(op.axis, keys.layouts[0])
    dead = graph.arange(keys.value.size) | (_LAST_KEY >> op.shift << op.shift)
    stored = materialize(_with_dead(keys, dead, 0))  # as the kernel expects of sorted keys
    terms = rows.with_value(rows.value).filled(0, [op.axis])
    return Padded(graph.apply(op, stored, terms), rows.layouts)


@padded.register
def _gather_rows(op: GatherRows, graph: Builder, x: Padded, ids: Padded) -> Padded:
    value = graph.apply(op, x.value, _beyond(x, ids, op.axis))
    return Padded(value, with_axis(x.layouts, op.axis, *ids.layouts))


@padded.register
def _scatter_rows(
    op: ScatterRows, graph: Builder, x: Padded, ids: Padded, live: Padded, rows: Padded
) -> Padded:
    live = live.conformed(ids.layouts)
    rows = rows.conformed(with_axis(x.layouts, op.axis, *ids.layouts))
    operands = x.value, _beyond(x, ids, op.axis), live.filled(False), rows.value
    return Padded(graph.apply(op, *operands), x.layouts)


def _beyond(table: Padded, ids: Padded, axis: int) -> Value:
    """Put dead ids beyond the table, which keeps all of them in order."""
    return ids.filled(table.value.shape[axis])


def _with_dead(keys: Padded, dead: Value, axis: int) -> Value:
    ones = keys.with_value(dead.graph.ones(keys.value.shape, dtypes.BOOL))
    return where(ones.filled(False, [axis]), keys.value, dead)
