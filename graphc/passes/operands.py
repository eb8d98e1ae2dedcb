"""How tensor cores need a product's operands: as matrices that lie in memory at aligned strides."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from graphc.ir.dag import Dag
from graphc.ir.index import Index, Variable, unflatten
from graphc.ir.op import Kind
from graphc.ir.scalar import Load
from graphc.ir.trace import Tracer
from graphc.ops.loop import Sliced

_ALIGNMENT = 16  # bytes
_MOST_VIEWS = 5  # fusion might store one of a longer chain, at other strides


@dataclass(frozen=True)
class Strided:
    """Lines of adjacent elements, which run along k or across it. All counts are of elements."""

    is_along_k: bool
    offset: int
    pitch: int
    batch_stride: int


def find_strided(dag: Dag, node: int, slot: int) -> tuple[int, Strided] | None:
    """The stored node behind the operand in `slot`, and how the operand lies in it."""
    source = node
    for _ in range(_MOST_VIEWS):
        if dag[source].op.kind is Kind.VIEW and len(operands := dag.operands(source)) == 1:
            (source,) = operands
    if dag[source].op.kind is Kind.VIEW or isinstance(dag[source].op, Sliced):
        return None
    strided = _trace(dag, node, slot, [source])
    return None if strided is None else (source, strided)


def _trace(dag: Dag, node: int, slot: int, stored: Container[int]) -> Strided | None:
    *batch, rows, columns = dag[node].type.extents
    names = ("other", "k") if slot == 0 else ("k", "other")
    leading = unflatten(Index.variable("batch", math.prod(batch)), batch)
    load = Tracer(dag, stored).read(node, (*leading, *map(Index.variable, names, (rows, columns))))
    if not isinstance(load, Load) or load.guard:
        return None
    strides = {x.name: scale for x, scale in load.offset.terms if isinstance(x, Variable)}
    if len(strides) < len(load.offset.terms) or min(strides.values(), default=0) < 0:
        return None
    step, pitch = sorted(strides.get(name, 0) for name in names)
    found = Strided(strides.get("k") == 1, load.offset.offset, pitch, strides.get("batch", 0))
    unit = _ALIGNMENT // load.dtype.itemsize
    is_aligned = math.gcd(unit, found.offset, found.pitch, found.batch_stride) == unit
    return found if step == 1 and is_aligned else None
