"""Finding the updates that change only some rows of their state."""

from __future__ import annotations

from graphc.ir.dag import Computation, Dag
from graphc.ops import elementwise
from graphc.ops.core import Value
from graphc.ops.creation import State
from graphc.ops.indexing import Scatter
from graphc.ops.scatter_rows import ScatterRows, SortedIds


def row_updates(computation: Computation) -> dict[str, int]:
    """Find the scatter that makes each state's new value from its old one, if that is all."""
    dag, found = computation.dag, dict[str, int]()
    for name, new in computation.updates.items():
        if isinstance(dag[node := same_bytes(dag, new)].op, Scatter | ScatterRows):
            old = dag[same_bytes(dag, dag.operands(node)[0])].op
            found |= {name: node} if isinstance(old, State) and old.key == name else {}
    return found


def same_bytes(dag: Dag, node: int) -> int:
    """Return the first node that is this one, but for its shape."""
    while dag[node].op.keeps_bytes:
        (node,) = dag.operands(node)
    return node


def as_scatter_rows(op: Scatter, x: Value, ids: Value, updates: Value) -> Value:
    rows = SortedIds(ids, x.type.extents[op.axis], op.axis, last_first=not op.reduction)
    if op.reduction is None:
        return rows.put(x, rows.ordered(updates))
    join = getattr(elementwise, op.reduction)
    return rows.put(x, join(rows.of(x), rows.sums(updates, op.reduction)))
