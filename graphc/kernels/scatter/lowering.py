"""Lowering scatters: to a write in place where they update state, and else to a map."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops.collective import materialize
from graphc.ops.core import Builder, Value
from graphc.ops.elementwise import maximum, minimum
from graphc.ops.indexing import Scatter, take_checked
from graphc.ops.movement import broadcast_to, reshape
from graphc.ops.passing import Cast, where
from graphc.ops.scatter_rows import ChunkSum, GatherRows, RowSum, ScatterRows, Search, SegmentSum
from graphc.passes.rewrite import rewrite_nodes
from graphc.passes.row_updates import as_scatter_rows, row_updates, same_bytes
from graphc.passes.simplify import SimplifyingBuilder, simplify

_LONGEST_SERIAL_SUM = 256  # rows
_DEEPEST = 8  # maps between a segment sum and the rows that are written


def lower_scatters(computation: Computation, may_chunk: bool = True) -> Computation:
    """Chunks make long segments faster, but where they cut one depends on all the others."""

    def to_rows(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        return as_scatter_rows(op, *operands) if isinstance(op, Scatter) else None

    if computation.has(Scatter):
        computation = simplify(computation, to_rows)
    if not computation.has(ScatterRows | SegmentSum):
        return computation
    dag, in_place = computation.dag, _in_place(computation)

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        match op := dag[node].op:
            case ScatterRows() if node in in_place:
                old = dag[same_bytes(dag, dag.operands(node)[0])]
                with graph.pinned(old.site.context):
                    return graph.apply(op, *operands)
            case ScatterRows() if operands[1].type.count >= operands[0].type.extents[op.axis]:
                return _by_rows(op.axis, *operands)
            case ScatterRows():
                return _as_map(op.axis, *operands)
            case SegmentSum(chunk=None) if (
                may_chunk and operands[0].type.count > _LONGEST_SERIAL_SUM
            ):
                # One thread then adds up at most a chunk of rows, and a total for each chunk. A
                # row comes by way of its key, and two kernels add rows, so chunks are short.
                chunk = max(math.isqrt(operands[0].type.count) // 2, 1)
                chunks = graph.apply(ChunkSum(op.axis, op.shift, chunk, op.function), *operands)
                return graph.apply(replace(op, chunk=chunk), *operands, chunks)
        return None

    return rewrite_nodes(computation, rule, into=SimplifyingBuilder()).finish()


def _in_place(computation: Computation) -> set[int]:
    """Find the scatters that can write in place: nothing needs both their old and new values."""
    dag, live = computation.dag, set(computation.live_nodes())
    updates = Counter(same_bytes(dag, node) for node in computation.updates.values())
    used = {same_bytes(dag, node) for node in computation.outputs}
    for user in (node for node in live if same_bytes(dag, node) == node):
        used.update(same_bytes(dag, operand) for operand in dag.operands(user))

    def takes_all_of_the_old(scatter: int) -> bool:
        pending, seen = [same_bytes(dag, dag.operands(scatter)[0])], {scatter}
        while pending:
            if (node := pending.pop()) in computation.results:
                return False
            pending += (fresh := live.intersection(dag.users(node)) - seen)
            seen |= fresh
        return True

    scatters = (node for node in row_updates(computation).values() if updates[node] == 1)
    return {scatter for scatter in scatters if scatter not in used or takes_all_of_the_old(scatter)}


def _by_rows(axis: int, x: Value, ids: Value, live: Value, rows: Value) -> Value:
    """Scatter more entries than x has rows. Each row sums its own, and no entry is stored."""
    graph, count = x.graph, ids.type.count
    wanted = graph.arange(x.shape[axis] + 1, dtype=dtypes.common(ids.dtype, dtypes.INT32))
    wanted = wanted.astype(dtypes.INT64) if count >> 31 else wanted
    nearest = graph.apply(Search(), ids.astype(wanted.dtype), wanted)
    bounds = materialize(nearest + (take_checked(ids, nearest, 0) < wanted))
    first = minimum(bounds[:-1], count - 1)

    @functools.cache
    def of_rows(value: Value, depth: int) -> Value:
        """Return each row's first entry of `value`, computed for that entry alone."""
        op, operands = value.op, value.operands
        if type(op) is SegmentSum and op.axis == axis and _are_ids_of(ids, operands[0]):
            return graph.apply(RowSum(**op.attributes), *operands, bounds)
        if isinstance(op, GatherRows) and op.axis == axis and operands[1] is ids:
            return operands[0] if operands[0].shape == x.shape else take_checked(value, first, axis)
        if depth and op.is_elementwise and not (op.keeps_bytes or op.is_step_slice):
            return graph.apply(op, *(of_rows(each, depth - 1) for each in operands))
        return take_checked(value, first, axis)

    is_new = (bounds[:-1] < bounds[1:]) & take_checked(live, first, 0)
    is_new = reshape(is_new, (-1, *[1] * (x.ndim - axis - 1)))
    return where(is_new, of_rows(rows, _DEEPEST), x)


def _are_ids_of(ids: Value, keys: Value) -> bool:
    shifted = ids.operands[0] if isinstance(ids.op, Cast) else ids
    return shifted.op.name == "bitwise_right_shift" and shifted.operands[0] is keys


def _as_map(axis: int, x: Value, ids: Value, live: Value, rows: Value) -> Value:
    """Scatter as a map, in which each row of x looks for its id. No dense gradient is stored."""
    wanted = x.graph.arange(x.shape[axis], dtype=ids.dtype)
    entry = x.graph.apply(Search(), ids, wanted)
    is_found = (take_checked(ids, entry, 0) == wanted) & take_checked(live, entry, 0)
    entry = where(is_found, entry, -1)
    is_new = broadcast_to(reshape(entry, (-1, *[1] * (x.ndim - axis - 1))), x.shape) >= 0
    return where(is_new, take_checked(rows, maximum(entry, 0), axis), x)
