"""The pass that gives a graph with dynamic sizes static shapes, masks, and sizes as scalars."""

from __future__ import annotations

from typing import Any

from graphc.dynamic import indices, views  # noqa: F401  (they register their rules)
from graphc.dynamic.contractions import zeroed_slots
from graphc.dynamic.layout import prefix
from graphc.dynamic.padded import Padded
from graphc.dynamic.rules import keeps_zeros, padded, padded_scan
from graphc.ir.dag import Computation
from graphc.ir.types import TupleType
from graphc.ops.core import Builder, Value
from graphc.ops.scan import Scan
from graphc.ops.slicing import Narrow
from graphc.ops.tuples import GetTupleElement, elements
from graphc.passes.rewrite import CseBuilder, Draft


def pad(computation: Computation) -> Computation:
    """Pad every dynamic axis to its bound. Inputs and outputs have their live elements first."""
    graph, dag, to_zero = CseBuilder(), computation.dag, _sources_of_zeros(computation)
    built: dict[int, Any] = {}
    for node in computation.live_nodes():
        op, operands = dag[node].op, [built[x] for x in dag.operands(node)]
        is_element = isinstance(op, GetTupleElement)
        with graph.building(dag[node].site, () if is_element else [x.value for x in operands]):
            if isinstance(op, GetTupleElement):
                built[node] = operands[0][op.number]
            else:
                built[node] = _padded_node(graph, computation, node, operands)
            if node in to_zero:
                built[node] = built[node].zeroed()

    def result(node: int) -> Value:
        with graph.building(dag[node].site):
            return built[node].conformed(list(map(prefix, dag[node].type.shape))).value

    updates = {name: result(node) for name, node in computation.updates.items()}
    return Draft(graph, list(map(result, computation.outputs)), updates).finish()


def _padded_node(
    graph: Builder, computation: Computation, node: int, operands: list[Padded]
) -> Any:
    dag = computation.dag
    op, type_ = dag[node].op, dag[node].type
    if not any(x.dynamic_axes for x in operands) and next(op.named_sizes(), None) is None:
        value = graph.apply(op, *(x.value for x in operands))
        if isinstance(type_, TupleType):
            return [Padded.of(x, x.shape) for x in elements(value)]
        return Padded.of(value, value.shape)
    if isinstance(op, Scan):
        shapes = [dag[x].type.shape for x in dag.operands(node)[: op.carries]]
        return padded_scan(op, graph, shapes, *operands)
    return padded(op, graph, *operands)


def _sources_of_zeros(computation: Computation) -> set[int]:
    """Find the values to zero for all their readers, so that no second, masked copy is stored."""
    dag, sources = computation.dag, set[int]()
    for node in computation.live_nodes():
        operands = dag.operands(node)
        for slot in zeroed_slots(dag[node].op, *(dag[x].type for x in operands)):
            source = operands[slot]
            while keeps_zeros(dag[source].op) or _is_static_slice(computation, source):
                source = dag.operands(source)[0]
            sources.add(source)
    return sources


def _is_static_slice(computation: Computation, node: int) -> bool:
    op, dag = computation.dag[node].op, computation.dag
    return isinstance(op, Narrow) and isinstance(
        dag[dag.operands(node)[0]].type.shape[op.axis], int
    )
