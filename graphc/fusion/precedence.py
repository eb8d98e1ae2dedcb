"""A directed graph that stays acyclic, and in topological order, while it is edited."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import networkx as nx

_SEARCH_LIMIT = 256  # nodes. An edit that needs a longer search is refused: planning stays linear.


class Precedence:
    """A dynamic topological order (Pearce and Kelly, 2007). An edit moves only what it spans."""

    def __init__(self) -> None:
        self.nx: nx.DiGraph[int] = nx.DiGraph()
        self.position: dict[int, int] = {}
        self._added = 0

    def append(self, node: int, predecessors: Iterable[int]) -> None:
        self.nx.add_node(node)
        self.nx.add_edges_from((predecessor, node) for predecessor in predecessors)
        self.position[node] = self._added
        self._added += 1

    def in_order(self) -> list[int]:
        return sorted(self.position, key=self.position.__getitem__)

    def try_order(self, before: int, after: int) -> bool:
        """Add an edge, unless it would close a cycle."""
        if self.position[before] > self.position[after]:
            between = None if self.nx.has_edge(after, before) else self._between(after, before)
            if between is None:
                return False
            self._arrange([*between[0], before, after, *between[1]])
        self.nx.add_edge(before, after)
        return True

    def try_merge(self, keep: int, drop: int) -> bool:
        """Make two nodes one, unless a third lies on a path from one to the other."""
        between = self._between(*sorted((keep, drop), key=self.position.__getitem__))
        if between is None:
            return False
        self._arrange([*between[0], keep, drop, *between[1]])
        self.nx.add_edges_from([(node, keep) for node in self.nx.pred[drop] if node != keep])
        self.nx.add_edges_from([(keep, node) for node in self.nx.succ[drop] if node != keep])
        self.nx.remove_node(drop)
        del self.position[drop]
        return True

    def _between(self, early: int, late: int) -> tuple[list[int], list[int]] | None:
        """Find the nodes between two that `late` needs, and those that need `early`."""
        window = range(self.position[early] + 1, self.position[late])
        following = self._reach(early, self.nx.succ, window)
        if following is None or any(self.nx.has_edge(node, late) for node in following):
            return None
        preceding = self._reach(late, self.nx.pred, window)
        return None if preceding is None else (preceding, following)

    def _reach(self, start: int, edges: Mapping[int, Any], window: range) -> list[int] | None:
        found: set[int] = set()
        pending = [start]
        while pending:
            for node in edges[pending.pop()]:
                if self.position[node] in window and node not in found:
                    found.add(node)
                    pending.append(node)
            if len(found) > _SEARCH_LIMIT:
                return None
        return sorted(found, key=self.position.__getitem__)

    def _arrange(self, nodes: list[int]) -> None:
        positions = sorted(self.position[node] for node in nodes)
        self.position.update(zip(nodes, positions, strict=True))
