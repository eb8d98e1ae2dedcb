"""An order of the parts that lets go of memory early."""

from __future__ import annotations

from collections.abc import Container, Sequence

import networkx as nx

from graphc.passes.part import Part

_NEGLIGIBLE_BYTES = 1 << 16


def frugal_order(
    parts: Sequence[Part], edges: nx.DiGraph[Part], results: Container[int]
) -> list[Part]:
    """The given order, except that a part which takes no scratch memory runs as soon as it can.

    So a weight is updated during the backward pass, and its gradient's operands do not pile up.
    """
    numbers = {part: number for number, part in enumerate(parts)}

    def priority(part: Part) -> tuple[bool, int]:
        taken = sum(part.dag[node].type.nbytes for node in part.writes if node not in results)
        return taken > _NEGLIGIBLE_BYTES, numbers[part]

    return list(nx.lexicographical_topological_sort(edges, priority))
