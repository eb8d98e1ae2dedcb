"""Cutting a product whose columns are only used in slices, as the gates of a recurrent cell are.

A map that combines the slices reads the product at several places, and so must wait at a barrier.
Of one product for each slice it reads the same element, and becomes their common epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.dag import Computation, Dag
from graphc.ops.core import Builder, Value
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Reshape, reshape
from graphc.ops.slicing import Narrow, narrow
from graphc.passes.rewrite import rewrite_nodes

_MOST_SLICES = 8
_DEEPEST = 16  # maps between a product and a slice


def cut_sliced_products(computation: Computation) -> Computation:
    dag, only_sliced = computation.dag, _only_sliced(computation)
    cuttable: set[Value] = set()

    def cut(value: Value, start: int, size: int, depth: int = 0) -> Value:
        op, operands = value.op, value.operands
        if value not in cuttable or depth > _DEEPEST:
            return narrow(value, -1, start, size)
        with value.graph.building(value.site):
            if isinstance(op, MatMul):
                sliced = value.graph.apply(op, operands[0], narrow(operands[1], -1, start, size))
            else:
                slices = [cut(operand, start, size, depth + 1) for operand in operands]
                sliced = value.graph.apply(op.resized((*value.shape[:-1], size)), *slices)
        cuttable.add(sliced)
        return sliced

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        op = dag[node].op
        if (columns := _columns(dag, node)) and columns[0] in only_sliced:
            whole = operands[0] if columns[0] in dag.operands(node) else operands[0].operands[0]
            if whole in cuttable:
                return reshape(cut(whole, *columns[1:]), dag[node].type.shape)
        follows = _keeps_columns(dag, node) and any(operand in cuttable for operand in operands)
        if node in only_sliced and (isinstance(op, MatMul) or follows):
            cuttable.add(value := graph.apply(op, *operands))
            return value
        return None

    return rewrite_nodes(computation, rule).finish()


def _only_sliced(computation: Computation) -> set[int]:
    dag, live, results = computation.dag, computation.live_nodes(), set(computation.results)
    is_live = set(live)
    users = {node: is_live.intersection(dag.users(node)) for node in live}
    found: set[int] = set()

    def takes_slices(user: int, node: int) -> bool:
        if _keeps_columns(dag, user):
            return user in found
        takers = (
            users[user] if isinstance(dag[user].op, Reshape) and user not in results else {user}
        )
        return all((_columns(dag, each) or [None])[0] == node for each in takers)

    for node in reversed(live):
        if node not in results and all(takes_slices(user, node) for user in users[node]):
            found.add(node)
    return found


def _keeps_columns(dag: Dag, node: int) -> bool:
    if isinstance(op := dag[node].op, Reshape):
        return dag[node].type.shape[-1:] == dag[dag.operands(node)[0]].type.shape[-1:]
    return op.is_elementwise and not op.is_step_slice


def _columns(dag: Dag, node: int) -> tuple[int, int, int] | None:
    """Return the node of which this one is a wide slice of columns, its start, and its size."""
    if not isinstance(op := dag[node].op, Narrow) or op.step != 1:
        return None
    (source,), shape = dag.operands(node), dag[node].type.extents
    start = int(op.start)
    if op.axis == len(shape) - 2 and op.size == 1 and isinstance(dag[source].op, Reshape):
        # What `split` makes: the columns fold into (slices, size), and one of those is taken.
        folded, (source,), start = dag[source].type.extents, dag.operands(source), start * shape[-1]
        if dag[source].type.shape[-1:] != (folded[-2] * folded[-1],):
            return None
    elif op.axis != len(shape) - 1:
        return None
    is_wide = shape[-1] * _MOST_SLICES >= dag[source].type.extents[-1]
    return (source, start, shape[-1]) if is_wide else None
