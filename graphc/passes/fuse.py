"""The second half of fusion: roots join into groups, and updates are ordered to run in place."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import networkx as nx

from graphc.ir.dag import Computation
from graphc.ir.op import Kind
from graphc.ops.creation import State
from graphc.ops.passing import Copy
from graphc.passes.group import Group
from graphc.passes.part import Part
from graphc.passes.precedence import Precedence
from graphc.passes.roots import choose_roots

_SIBLINGS_TRIED = 4


@dataclass(frozen=True)
class Fused:
    """`parts` lists its nodes in an order that its edges allow."""

    computation: Computation
    parts: nx.DiGraph[Part]


def fuse(computation: Computation) -> Fused:
    fuser = _Fuser(computation)
    for root in choose_roots(computation):
        fuser.add(root)
        fuser.merge(root)
    return fuser.finish()


class _Fuser:
    def __init__(self, computation: Computation) -> None:
        self.computation, self.dag = computation, computation.dag
        self.stored = {node for node in self.dag if self.dag[node].op.kind is Kind.STORED}
        self.results = set(computation.results)
        self.groups: dict[int, Group] = {}
        self.group_of: dict[int, int] = {}
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.order = Precedence()

    def add(self, root: int) -> None:
        """Give `root` a group of its own."""
        group = self.groups[root] = Group.of(self.dag, root, self.stored)
        producers = (self.group_of[node] for node in group.sources if node in self.group_of)
        self.order.append(root, producers)
        self.group_of[root] = root
        self.stored.add(root)
        for source in group.sources:
            self.readers[source].append(root)

    def merge(self, root: int) -> None:
        """Join `root` to its producers, largest first, then to others that read what it reads."""
        dag, group = self.dag, self.groups[root]
        producers = [node for node in group.sources if node in self.group_of]
        producers.sort(key=lambda node: (dag[node].type.nbytes, node), reverse=True)
        for producer in producers:
            self._try_join(producer, root)
        for read in group.reads:
            if read.visits > 1 and read.is_of_same_element(dag):
                for sibling in self.readers[read.source][-_SIBLINGS_TRIED - 1 : -1]:
                    a, b = (self.groups[self.group_of[node]] for node in (sibling, root))
                    if a.anchor is None and b.anchor is None:
                        self._try_join(sibling, root)

    def finish(self) -> Fused:
        dag, updates = self.dag, dict(self.computation.updates)
        overwrites = {}
        for state in [node for node in self.readers if isinstance(dag[node].op, State)]:
            if (name := dag[state].op.attributes["key"]) in updates:
                updates[name] = self._update_in_place(state, updates[name])
                overwrites[updates[name]] = state
        parts = {}
        for key in self.order.in_order():
            group = self.groups[key]
            writes = tuple(node for node in group.members if self._is_written(node))
            own = {
                node: overwrites[node] for node in writes if overwrites.get(node) in group.sources
            }
            parts[key] = Part(dag, group, writes, own)
        graph: nx.DiGraph[Part] = nx.DiGraph()
        graph.add_nodes_from(parts.values())
        graph.add_edges_from((parts[a], parts[b]) for a, b in self.order.nx.edges)
        return Fused(Computation(dag, self.computation.outputs, updates), graph)

    def _try_join(self, first: int, second: int) -> None:
        keep, drop = self.group_of[first], self.group_of[second]
        both = None if keep == drop else self.groups[keep].joined(self.groups[drop], self.dag)
        if both is not None and self.order.try_merge(keep, drop):
            self.group_of.update(dict.fromkeys(self.groups.pop(drop).members, keep))
            self.groups[keep] = both

    def _is_written(self, node: int) -> bool:
        own = self.group_of[node]
        readers = self.readers.get(node, ())
        return node in self.results or any(self.group_of[reader] != own for reader in readers)

    def _update_in_place(self, state: int, new: int) -> int:
        """The node to write over `state`, after all its readers: `new`, or else a copy of it."""
        writer = self.group_of[new]
        readers = dict.fromkeys(self.group_of[reader] for reader in self.readers[state])
        if self._reads_before_writing(self.groups[writer], state) and all(
            self.order.try_order(reader, writer) for reader in readers if reader != writer
        ):
            return new
        site = self.dag[state].site.on(self.groups[writer].pin)
        copy = self.dag.add(Copy(), [new], site)
        self.add(copy)
        self.results.add(copy)
        for reader in readers:
            self.order.try_order(reader, copy)
        return copy

    def _reads_before_writing(self, group: Group, state: int) -> bool:
        """Whether each element of `state` matters only to the thread that will overwrite it."""
        dag = self.dag
        reads = [read for read in group.reads if read.source == state]
        if reads and dag[state].type.count != group.elements:
            # All the threads of a line read its value, and a slow one may still be storing.
            full = (node for node in group.members if dag[node].type.count == group.elements)
            if any(map(self._is_written, full)):
                return False
        return all(read.is_of_same_element(dag) for read in reads)
