"""Finding the scans whose rows are independent, and the best layout for one."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from graphc.card import H100, Speed
from graphc.ir.op import Kind
from graphc.loops.op import PartialSum
from graphc.loops.outline import Outlined, outline
from graphc.loops.row_layout import MOST_ELEMENTS, RowLayout, row_layouts
from graphc.loops.row_loop import RowLoopConfig
from graphc.loops.row_step import can_be_traced
from graphc.ops import reduce
from graphc.ops.core import Value
from graphc.ops.linalg import MatMul
from graphc.ops.movement import broadcast_to, expand_dims, reshape
from graphc.ops.scan import ScanParts


@dataclass(frozen=True)
class ByRows:
    """A scan as a row loop. Sums across rows feed only its ys, and are finished behind it."""

    config: RowLoopConfig
    outlined: Outlined
    original: ScanParts
    emitted: list[Value]  # what the loop stacks
    behind: dict[Value, Value | None]  # what is computed from that, with a sum's partial sums

    def stacked_ys(self, stacked: list[Value]) -> list[Value]:
        """Return the original scan's ys, given those of the row loop."""
        loop, graph = self.original, self.original.graph
        stacks = dict(zip(self.emitted, stacked, strict=True))

        def stack_of(x: Value) -> Value:
            if loop.loop in x.loops:
                return stacks[x]
            return broadcast_to(expand_dims(x, 0), (loop.length, *x.shape))

        for value, partial in self.behind.items():
            with graph.building(value.site):
                if partial is None:
                    batched = value.op.batch(loop.length)
                    assert batched is not None
                    stacks[value] = graph.apply(batched, *map(stack_of, value.operands))
                else:
                    first, last = value.op.attributes["axis"][0], partial.op.attributes["axis"]
                    total = reduce.sum(stacks[partial], [*range(first + 1, last + 2)])
                    stacks[value] = reshape(total, (loop.length, *value.shape))
        return list(map(stack_of, loop.ys))


def has_independent_rows(loop: ScanParts) -> bool:
    """Whether a scan has several rows that can run apart. That holds on any card or on none."""
    found = by_rows(loop, range(len(loop.inits)), Speed.of_gpu(H100))
    return any(each.config.layout.rows for each in found)


def by_rows(loop: ScanParts, used: Collection[int], speed: Speed) -> Iterator[ByRows]:
    """Yield a row loop for each layout that the scan's body allows."""
    body = [x for x in loop.body() if x.op.kind is not Kind.STORED and not loop.is_slice(x)]
    depths = (x.operands[0].type.extents[-1] for x in body if isinstance(x.op, MatMul))
    if not all(can_be_traced(x.op) for x in body) or max(depths, default=0) > MOST_ELEMENTS:
        return
    if not loop.inits or not loop.length or not all(x.type.count for x in loop.inits + loop.ys):
        return
    reductions = [x for x in body if isinstance(x.op, reduce.Reduce)]
    lengths = {x.operands[0].type.extents[n] for x in reductions for n in x.op.attributes["axis"]}
    state = max((x.type for x in loop.inits), key=lambda type_: type_.count)
    for layout in row_layouts(state.extents, lengths):
        if (behind := _behind_sums_across_rows(loop, body, layout)) is None:
            continue
        partials = [x for x in behind.values() if x is not None]
        read = (x for value, partial in behind.items() if partial is None for x in value.operands)
        rest = [x for x in (*loop.ys, *read) if x not in behind and loop.loop in x.loops]
        shorter = loop.emptied()
        shorter.inits, shorter.nexts = loop.inits, loop.nexts
        shorter.ys = list(dict.fromkeys(rest + partials))
        outlined = outline(shorter, used)
        if (config := RowLoopConfig(outlined.body, layout, speed)).steps is not None:
            yield ByRows(config, outlined, loop, shorter.ys, behind)


def _behind_sums_across_rows(
    loop: ScanParts, body: list[Value], layout: RowLayout
) -> dict[Value, Value | None] | None:
    """List those sums with their partial sums, and what needs them. None if that cannot wait."""
    behind: dict[Value, Value | None] = {}
    for value in body:
        if any(x in behind for x in value.operands):
            if value.op.batch(loop.length) is None:
                return None
            behind[value] = None
        elif isinstance(value.op, reduce.Sum) and layout.rows:
            rows = layout.row_axes(value.operands[0].type.extents)
            if len(rows) == len(layout.rows) and set(rows) <= set(value.op.axis):
                with loop.graph.building(value.site):
                    behind[value] = _partial_sums(value.operands[0], value.op.axis, rows, layout)
                if behind[value] is None:
                    return None
    return None if any(x in behind for x in loop.nexts) else behind


def _partial_sums(
    x: Value, axes: tuple[int, ...], rows: list[int], layout: RowLayout
) -> Value | None:
    """Sum within each row, and then over each warp's rows."""
    extents, first, last = x.type.extents, rows[0], rows[-1]
    if math.prod(extents[first : last + 1]) != layout.row_count:
        return None
    x = reduce.sum(x, [n for n in axes if n > last], keepdims=True)
    x = reshape(x, (*extents[:first], layout.row_count, *x.shape[last + 1 :]))
    return x.graph.apply(PartialSum(first, layout.rows_of_a_warp), x)
