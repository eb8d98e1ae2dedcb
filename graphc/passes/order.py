"""An order of the parts that lets go of memory early."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Container, Sequence

import networkx as nx

from graphc.ir.op import Kind
from graphc.passes.part import Part

_NEGLIGIBLE_BYTES = 1 << 16


def frugal_order(
    parts: Sequence[Part], edges: nx.DiGraph[Part], results: Container[int]
) -> list[Part]:
    """The given order, except that a part runs as soon as it can if it frees what it takes.

    So a weight is updated during the backward pass, and its gradient's operands do not pile up.
    """
    numbers = {part: number for number, part in enumerate(parts)}
    readers: dict[int, set[Part]] = defaultdict(set)
    for part in parts:
        for node in part.reads:
            if part.dag[node].op.kind is not Kind.STORED and node not in results:
                readers[node].add(part)
    waiting = dict(edges.in_degree)
    heap: list[tuple[bool, int]] = []

    def offer(part: Part) -> None:
        taken = sum(part.dag[node].type.nbytes for node in part.writes if node not in results)
        freed = sum(part.dag[node].type.nbytes for node in part.reads if readers[node] == {part})
        heapq.heappush(heap, (taken > freed + _NEGLIGIBLE_BYTES, numbers[part]))

    for part in (part for part in parts if not waiting[part]):
        offer(part)
    order: dict[Part, None] = {}
    while heap:
        if (part := parts[heapq.heappop(heap)[1]]) in order:
            continue
        order[part], changed = None, list(edges.successors(part))
        for follower in changed:
            waiting[follower] -= 1
        for node in part.reads:
            readers[node].discard(part)
            changed += readers[node] if len(readers[node]) == 1 else ()
        for each in (each for each in changed if not waiting[each]):
            offer(each)
    return list(order)
