"""An order of the fusions that lets go of memory early."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import networkx as nx

from graphc.fusion.fusion import Fusion
from graphc.ops.spmd import Collective

_NEGLIGIBLE_BYTES = 1 << 16


def frugal_order(
    fusions: Sequence[Fusion], edges: nx.DiGraph[Fusion], results: Container[int]
) -> list[Fusion]:
    """Keep the given order, but run a fusion that takes no scratch memory as soon as it can.

    So a weight is updated during the backward pass, and its gradient's operands do not pile up.
    A collective keeps its place, and its readers leave it time until its deadline.
    """
    numbers = {fusion: number for number, fusion in enumerate(fusions)}
    collectives = {x: op for x in fusions if isinstance(op := x.leader, Collective)}
    places = {op.number: numbers[x] - 0.5 for x, op in collectives.items()}

    def priority(fusion: Fusion) -> tuple[bool, float]:
        if fusion in collectives:
            return True, numbers[fusion]
        awaited = [collectives[x] for x in edges.predecessors(fusion) if x in collectives]
        if awaited:
            deadlines = (math.inf if x.deadline is None else places[x.deadline] for x in awaited)
            return True, min(numbers[fusion], *deadlines)
        taken = sum(fusion.dag[node].type.nbytes for node in fusion.writes if node not in results)
        return taken > _NEGLIGIBLE_BYTES, numbers[fusion]

    return list(nx.lexicographical_topological_sort(edges, priority))
