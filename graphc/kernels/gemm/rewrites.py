"""Giving each matrix product the form that runs best."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from graphc.ir import dtypes
from graphc.ir.dag import Computation
from graphc.ir.op import Op
from graphc.ops import reduce
from graphc.ops.core import Builder, Value
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Transpose, reshape
from graphc.ops.passing import Cast
from graphc.ops.slicing import Concat, narrow
from graphc.passes.rewrite import rewrite, rewrite_nodes

_MOST_SLICES = 4


def absorb_transposes(computation: Computation) -> Computation:
    """Rewrite (a @ b).T as b.T @ a.T, so that what follows can be the GEMM's epilogue."""
    dag, live, uses = computation.dag, computation.live_nodes(), Counter(computation.results)
    sources = (dag.operands(node)[0] for node in live if _swaps_last_axes(dag[node].op))
    if not any(isinstance(dag[node].op, MatMul | Cast) for node in sources):
        return computation
    uses.update(x for node in live for x in set(dag.operands(node)))
    unshared: set[Value] = set()

    def turned(x: Value) -> Value:
        casts = []
        while isinstance(x.op, Cast):
            casts.append(x.op)
            (x,) = x.operands
        x = x.graph.apply(x.op, *map(transposed, reversed(x.operands)))
        for cast in reversed(casts):
            x = x.graph.apply(cast, x)
        return x

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        op = dag[node].op
        if isinstance(op, MatMul) and uses[node] == 1:
            unshared.add(product := graph.apply(op, *operands))
            return product
        if isinstance(op, Cast) and operands[0] in unshared and uses[node] == 1:
            unshared.add(cast := graph.apply(op, *operands))
            return cast
        return turned(operands[0]) if _swaps_last_axes(op) and operands[0] in unshared else None

    return rewrite_nodes(computation, rule).finish()


def expand_thin_products(computation: Computation) -> Computation:
    """Rewrite each GEMV and outer product as a reduction or a map, which fuses like any other."""

    def rule(graph: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        return as_thin_product(*operands) if type(op) is MatMul else None

    dag = computation.dag
    products = (node for node in computation.live_nodes() if type(dag[node].op) is MatMul)
    has_thin = any(1 in dag[x].type.shape[-2:] for node in products for x in dag.operands(node))
    return rewrite(computation, rule).finish() if has_thin else computation


def as_thin_product(a: Value, b: Value) -> Value | None:
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k == 1:
        return reshape(a * b, (*a.shape[:-1], n))
    if n == 1:
        return reshape(_times_vector(a, b), (*a.shape[:-1], n))
    if m == 1:
        return reshape(_times_vector(transposed(b), a.mT), (*a.shape[:-1], n))
    return None


def _times_vector(matrix: Value, column: Value) -> Value:
    """Build a GEMV that reduces along the axis that keeps the matrix in its order in memory."""
    wide = dtypes.widened(matrix.dtype)
    if is_transposed(matrix):
        terms, axis = transposed(matrix).astype(wide) * column.astype(wide), -2
    else:
        terms, axis = matrix.astype(wide) * column.mT.astype(wide), -1
    return reduce.sum(terms, axis, dtype=wide).astype(matrix.dtype)


def transposed(x: Value) -> Value:
    return x.operands[0] if is_transposed(x) else x.mT


def is_transposed(x: Value) -> bool:
    return _swaps_last_axes(x.op)


def _swaps_last_axes(op: Op) -> bool:
    if not isinstance(op, Transpose):
        return False
    rank = len(op.axes)
    return op.axes == (*range(rank - 2), rank - 1, rank - 2)


def cut_at_seams(a: Value, b: Value) -> list[tuple[Value, Value]]:
    """Return pairs whose products add up to a b, with no operand a concatenation along k.

    A load that chooses between two arrays is waited for at once, and so cannot run ahead.
    """
    seams = sorted({0, a.type.extents[-1], *_seams(a, a.ndim - 1), *_seams(b, b.ndim - 2)})
    if len(seams) > 1 + _MOST_SLICES:
        return [(a, b)]
    ranges = ((start, end - start) for start, end in itertools.pairwise(seams))
    return [(narrow(a, -1, *each), narrow(b, -2, *each)) for each in ranges]


def _seams(x: Value, axis: int) -> list[int]:
    while isinstance(turn := x.op, Transpose):
        x, axis = x.operands[0], turn.axes[axis]
    if isinstance(x.op, Concat) and x.op.axis == axis:
        return list(itertools.accumulate(part.type.extents[axis] for part in x.operands))
    return []
