"""Finding the fusions that only one side of a branch needs, so that they run only if it is taken.

A fusion that does not run leaves garbage. The selects keep that from any result, but a kernel that
does run may still compute with it. So it may read only floats, from which no address follows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import networkx as nx

from graphc.fusion.fuser import FusedGraph
from graphc.fusion.fusion import Fusion
from graphc.ir import dtypes
from graphc.ir.dag import Computation, Dag
from graphc.ir.op import Kind
from graphc.ops.branching import LikelyPredicate, Predicate
from graphc.ops.passing import Where

Conditions: TypeAlias = frozenset[tuple[int, bool]]  # predicates, each with the value it must have


def skip_branches(fused: FusedGraph, can_skip: Callable[[Fusion], bool]) -> FusedGraph:
    """Give the fusions their `conditions`, and order each after its predicates."""
    if not fused.computation.has(Predicate):
        return fused
    dag, graph, needed = fused.computation.dag, fused.fusions.copy(), _needed_if(fused.computation)
    deciding = {node: x for x in graph for node in x.writes if isinstance(dag[node].op, Predicate)}
    found = {
        x: set(frozenset.intersection(*(needed.get(node, frozenset()) for node in x.writes)))
        for x in graph
        if x.writes and can_skip(x) and not deciding.keys() & set(x.writes)
    }
    for predicate, decider in deciding.items():
        earlier, sides = nx.ancestors(graph, decider), {(predicate, True), (predicate, False)}
        for fusion in (x for x in found if found[x] & sides):
            if fusion in earlier:
                found[fusion] -= sides
            else:
                graph.add_edge(decider, fusion)

    rank = {fusion: number for number, fusion in enumerate(fused.fusions)}
    order = list(nx.lexicographical_topological_sort(graph, rank.get))
    readers: dict[int, list[Fusion]] = defaultdict(list)
    new: dict[Fusion, Fusion] = {}
    for fusion in reversed(order):
        own = {each for each in found.get(fusion, ()) if each[0] in deciding}
        for node in (x for x in fusion.writes if dag[x].type.dtype not in dtypes.FLOATS):
            own.intersection_update(*(new[reader].conditions for reader in readers[node]))
        new[fusion] = replace(fusion, conditions=tuple(sorted(own)))
        for node in fusion.reads:
            readers[node].append(fusion)
    fusions: nx.DiGraph[Fusion] = nx.DiGraph()
    fusions.add_nodes_from(map(new.__getitem__, order))
    fusions.add_edges_from((new[a], new[b]) for a, b in graph.edges)
    return replace(fused, fusions=fusions)


def is_unlikely(fusion: Fusion) -> bool:
    """Whether it runs only if a `LikelyPredicate` fails."""
    failed = (node for node, side in fusion.conditions if not side)
    return any(isinstance(fusion.dag[node].op, LikelyPredicate) for node in failed)


def _needed_if(computation: Computation) -> dict[int, Conditions]:
    """Find, for each node, what holds whenever it reaches a result."""
    dag, needed = computation.dag, dict.fromkeys(computation.results, Conditions())
    for node in reversed(computation.live_nodes()):
        operands = dag.operands(node)
        predicate = _predicate_in(dag, operands[0]) if isinstance(dag[node].op, Where) else None
        for slot, operand in enumerate(operands):
            own = needed[node]
            if slot and predicate is not None:
                own |= {(predicate, slot == 1)}
            needed[operand] = needed.get(operand, own) & own
    return needed


def _predicate_in(dag: Dag, node: int) -> int | None:
    """Return the `Predicate` that a select's condition repeats, if any."""
    while dag[node].op.kind is Kind.VIEW and len(dag.operands(node)) == 1 and not dag[node].op.pads:
        (node,) = dag.operands(node)
    return node if isinstance(dag[node].op, Predicate) else None
