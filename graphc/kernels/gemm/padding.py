"""Padding the rows of a large GEMM to whole vectors, as a vocabulary of 50,257 words needs.

The padding stays on through the maps and reductions that follow, so that those use vectors too, and
the next GEMM finds its operand at an aligned pitch. What it holds is arbitrary.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.ir import dtypes
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ir.types import with_axis
from graphc.kernels.gemm.rewrites import is_transposed, transposed
from graphc.ops.collective import Materialize
from graphc.ops.core import Builder, Value
from graphc.ops.creation import Full
from graphc.ops.linalg import MatMul
from graphc.ops.movement import Broadcast, Reshape, reshape
from graphc.ops.passing import where
from graphc.ops.reduce import Reduce
from graphc.ops.slicing import narrow, pad
from graphc.passes.rewrite import rewrite_nodes
from graphc.passes.simplify import SimplifyingBuilder

_VECTOR, _CACHE_LINE = 8, 64  # elements. Long rows can afford whole cache lines.
_LEAST_ELEMENTS, _LEAST_LENGTH = 1 << 20, 256


def pad_odd_rows(computation: Computation) -> Computation:
    dag = computation.dag
    if not (gaining := _gaining(dag, computation.live_nodes())):
        return computation
    padded: dict[Value, Value] = {}

    def widened(x: Value) -> Value:
        return padded[x] if x in padded else _padded(x)

    def rule(graph: Builder, node: int, operands: Sequence[Value]) -> Value | None:
        op, shape = dag[node].op, dag[node].type.extents
        if type(op) is MatMul and node in gaining:
            a, b = operands
            wider = _padded(transposed(b), -2).mT if is_transposed(b) else _padded(b)
            result = graph.apply(op, a, wider)
        elif isinstance(op, Reduce) and dag.operands(node)[0] in gaining:
            (x,) = operands
            whole = widened(x)
            if x.ndim - 1 not in op.axis:
                return narrow(graph.apply(op, whole), -1, 0, shape[-1])
            is_real = graph.arange(whole.shape[-1], dtype=dtypes.INT32) < x.shape[-1]
            nothing = graph.full((), op.identity(x.dtype), x.dtype)
            return graph.apply(op, where(is_real, whole, nothing))
        elif node not in gaining or not any(x in padded for x in operands):
            return None
        elif isinstance(op, Reshape):
            result = reshape(padded[operands[0]], (*shape[:-1], -1))
        else:
            result = graph.apply(op, *map(widened, operands))
        padded[cut := narrow(result, -1, 0, shape[-1])] = result
        return cut

    return rewrite_nodes(computation, rule, into=SimplifyingBuilder()).finish()


def _gaining(dag: Dag, live: Sequence[int]) -> set[int]:
    """Find the nodes whose odd rows are as long as a GEMM's, and lead to a reduction or a GEMM."""
    wanted, found = set[int](), set[int]()
    for node in reversed(live):
        op, type_, operands = dag[node].op, dag[node].type, dag.operands(node)
        if node in wanted and type_.count >= _LEAST_ELEMENTS:
            length = type_.extents[-1]
            keeps_rows = isinstance(op, Reshape) and dag[operands[0]].type.shape[-1] == length
            is_map = op.is_elementwise and not (op.is_step_slice or isinstance(op, Materialize))
            if (
                length % _VECTOR
                and length >= _LEAST_LENGTH
                and (keeps_rows or is_map or type(op) is MatMul)
            ):
                found.add(node)
        sums_rows = isinstance(op, Reduce) and op.axis == (len(type_.shape) - 1,)
        if (
            node in found
            or sums_rows
            or type(op) is MatMul
            or (node in wanted and op.kind is Kind.VIEW)
        ):
            wanted.update(operands)
    lengths = {dag[node].type.shape[-1] for node in found if isinstance(dag[node].op, MatMul)}
    return {node for node in found if dag[node].type.shape[-1] in lengths}


def _padded(x: Value, axis: int = -1) -> Value:
    axis %= x.ndim
    op, length = x.op, x.type.extents[axis]
    spare = -length % (_CACHE_LINE if length >= _CACHE_LINE**2 else _VECTOR)
    if isinstance(op, Full) or (isinstance(op, Broadcast) and axis in op.repeated):
        shape = with_axis(x.shape, axis, x.shape[axis] + spare)
        return x.graph.apply(replace(op, shape=shape), *x.operands)
    return pad(x, with_axis([(0, 0)] * x.ndim, axis, (0, spare)))
