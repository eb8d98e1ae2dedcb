"""An order of the fusions that lets go of memory early."""

from __future__ import annotations

from collections.abc import Container, Sequence

import networkx as nx

from graphc.fusion.fusion import Fusion

_NEGLIGIBLE_BYTES = 1 << 16


def frugal_order(
    fusions: Sequence[Fusion], edges: nx.DiGraph[Fusion], results: Container[int]
) -> list[Fusion]:
    """Keep the given order, but run a fusion that takes no scratch memory as soon as it can.

    So a weight is updated during the backward pass, and its gradient's operands do not pile up.
    """
    numbers = {fusion: number for number, fusion in enumerate(fusions)}

    def priority(fusion: Fusion) -> tuple[bool, int]:
        taken = sum(fusion.dag[node].type.nbytes for node in fusion.writes if node not in results)
        return taken > _NEGLIGIBLE_BYTES, numbers[fusion]

    return list(nx.lexicographical_topological_sort(edges, priority))
