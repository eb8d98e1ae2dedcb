"""Finding the products of positions and angles, for which mixed precision has too few bits."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import dtypes
from graphc.ir.dag import Dag
from graphc.ir.op import Kind
from graphc.ops.creation import Constant
from graphc.ops.linalg import MatMul
from graphc.ops.passing import Cast

_WIDE_INTEGERS = dtypes.INT16, dtypes.INT32, dtypes.INT64
_LINEAR = "add", "subtract", "multiply", "divide", "astype"
_MOST_COORDINATES = 8  # of a point, whose product is too short to gain from tensor cores


def products_of_positions(dag: Dag, live: Sequence[int]) -> set[int]:
    """Find the matmuls of positions or angles, but for those that name their own precision."""
    numbers: set[int] = set()  # arrays of one number
    counts: set[int] = set()  # whole numbers above 256, perhaps scaled or shifted
    for node in live:
        op, operands = dag[node].op, dag.operands(node)
        arrays = [x for x in operands if x not in numbers]
        is_linear = op.kind is Kind.VIEW or (op.name in _LINEAR and len(arrays) == 1)
        if op.uniform_value is not None or (operands and not arrays):
            numbers.add(node)
        elif _counts(dag, node) or (is_linear and counts.intersection(arrays)):
            counts.add(node)
    angles: set[int] = set()  # what goes into a periodic function, or becomes a whole number
    for node in reversed(live):
        if _keeps_last_digits(dag, node) or (node in angles and _is_local(dag, node)):
            angles.update(dag.operands(node))

    def is_of_positions(node: int) -> bool:
        inner = dag[dag.operands(node)[0]].type.extents[-1]
        is_angle = node in angles and inner <= _MOST_COORDINATES
        return inner == 1 or is_angle or not counts.isdisjoint(dag.operands(node))

    return {node for node in live if dag[node].op == MatMul() and is_of_positions(node)}


def _counts(dag: Dag, node: int) -> bool:
    op, type_ = dag[node].op, dag[node].type
    if isinstance(op, Constant) and type_.dtype == dtypes.FLOAT32:
        return bool(abs(op.value).max() > 256 and (op.value == op.value.round()).all())
    is_float = isinstance(op, Cast) and type_.dtype in dtypes.FLOATS
    return is_float and dag[dag.operands(node)[0]].type.dtype in _WIDE_INTEGERS


def _is_local(dag: Dag, node: int) -> bool:
    return dag[node].op.kind in (Kind.VIEW, Kind.MAP) and dag[node].type.dtype in dtypes.FLOATS


def _keeps_last_digits(dag: Dag, node: int) -> bool:
    op = dag[node].op
    is_truncation = isinstance(op, Cast) and op.dtype in dtypes.INTEGERS
    return is_truncation or op.name in ("sin", "cos", "tan", "remainder", "floor", "ceil", "round")
