"""How tensor cores need their operands: in memory, as aligned vectors of 16 bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphc.ir.dag import Dag
from graphc.ir.index import Index, Variable, unflatten
from graphc.ir.op import Kind
from graphc.ir.scalar import Call, Holds, Literal, Load, Scalar
from graphc.ir.trace import Tracer
from graphc.ops.collective import materialize
from graphc.ops.core import Value
from graphc.ops.movement import Reshape
from graphc.ops.windows import Slide

VECTOR_BYTES = 16
_MOST_VIEWS = 5  # fusion might store one of a longer chain, at other strides


@dataclass(frozen=True)
class StridedLayout:
    """Matrices with one dense axis: k, or the other. All counts are of elements."""

    is_k_major: bool
    offset: int
    pitch: int
    batch_stride: int


@dataclass(frozen=True)
class Im2colLayout:
    """The windows of an implicit GEMM: each vector has an address of its own, or is zero."""

    is_k_major: bool


OperandLayout: TypeAlias = StridedLayout | Im2colLayout


def in_memory(x: Value) -> Value:
    """Return x, or a copy, as a reshape of what will be stored."""
    source = x
    while isinstance(source.op, Reshape):
        (source,) = source.operands
    return materialize(x) if source.op.kind is Kind.VIEW else x


def views_behind(dag: Dag, node: int) -> list[int] | None:
    """List the views from `node` back to the node that will be in memory, and that one."""
    chain = [node]
    while dag[chain[-1]].op.kind is Kind.VIEW:
        if len(chain) > _MOST_VIEWS or len(operands := dag.operands(chain[-1])) != 1:
            return None
        chain += operands
    return None if dag[chain[-1]].op.is_step_slice else chain


def operand_layout(dag: Dag, node: int, slot: int) -> tuple[int, OperandLayout] | None:
    """Find the stored node behind a GEMM's operand in `slot`, and the operand's layout in it."""
    if (chain := views_behind(dag, node)) is None:
        return None
    *batch, rows, columns = dag[node].type.extents
    names, tracer = ("other", "k") if slot == 0 else ("k", "other"), Tracer(dag, chain[-1:])
    leading = unflatten(Index.variable("batch", math.prod(batch)), tuple(batch))
    plain = list(map(Index.variable, names, (rows, columns)))
    extents = dict(zip(names, (rows, columns), strict=True))
    if found := _strides(tracer.read(node, (*leading, *plain)), ("batch", *names), extents):
        offset, (batch_stride, *strides) = found
        if min(strides) == 1:
            return chain[-1], StridedLayout(
                strides[1 - slot] == 1, offset, max(strides), batch_stride
            )
    if not any(isinstance(dag[each].op, Slide) for each in chain):
        return None  # a copy costs it little, and then loads faster
    unit = VECTOR_BYTES // dag[node].type.dtype.itemsize
    element = Index.variable("element", unit)
    for axis, extent in ((1, columns), (0, rows)):
        position = plain.copy()
        position[axis] = Index.variable(names[axis], extent, unit) + element
        if extent % unit == 0 and (load := sole_load(tracer.read(node, (*leading, *position)))):
            start = load.offset - element
            moving = start.variables.union(*(each.index.variables for each in load.guard))
            if "element" not in moving and start.is_multiple_of(unit):
                return chain[-1], Im2colLayout(names[axis] == "k")
    return None


def find_strides(dag: Dag, node: int) -> tuple[int, int, list[int]] | None:
    """Find the stored node behind one whose last axis is dense, with the offset and strides."""
    if (chain := views_behind(dag, node)) is None:
        return None
    extents = dag[node].type.extents
    names = [f"axis{axis}" for axis in range(len(extents))]
    scalar = Tracer(dag, chain[-1:]).read(node, tuple(map(Index.variable, names, extents)))
    if (found := _strides(scalar, names)) is None or found[1][-1] != 1:
        return None
    is_distinct = all(
        stride or extent == 1 for stride, extent in zip(found[1], extents, strict=True)
    )
    return (chain[-1], *found) if is_distinct else None


def sole_load(scalar: Scalar) -> Load | None:
    """Return the one load that a scalar is. A guarded one gives zeros without a select."""
    match scalar:
        case Call(function="?", operands=(Holds(guard=guard), Load() as load, Literal(value=0))):
            return load if load.guard == guard else None
    return scalar if isinstance(scalar, Load) else None


def _strides(
    load: Scalar, names: Sequence[str], matrix: Mapping[str, int] | None = None
) -> tuple[int, list[int]] | None:
    """Return the offset and each variable's stride, if one is 1 and the rest are aligned.

    An axis of the `matrix` that has only one element gets whichever stride serves.
    """
    if not isinstance(load, Load) or load.guard:
        return None
    scales = {x.name: scale for x, scale in load.offset.terms if isinstance(x, Variable)}
    if len(scales) < len(load.offset.terms) or min(scales.values(), default=0) < 0:
        return None
    unit, matrix = VECTOR_BYTES // load.dtype.itemsize, matrix or {}
    for name in sorted(name for name, extent in matrix.items() if extent == 1):
        length = math.prod(matrix.values())
        scales[name] = length + -length % unit if 1 in scales.values() else 1
    strides = [scales.get(name, 0) for name in names]
    is_aligned = [x for x in strides if x % unit] == [1] and load.offset.offset % unit == 0
    return (load.offset.offset, strides) if is_aligned else None
