"""The second half of fusion: roots join into groups, and updates are ordered to run in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from graphc.fusion.fusion import Fusion
from graphc.fusion.group import FusionGroup
from graphc.fusion.order import frugal_order
from graphc.fusion.precedence import Precedence
from graphc.fusion.roots import choose_roots
from graphc.fusion.rule import FusionRule
from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ops.creation import State
from graphc.ops.passing import Copy
from graphc.ops.tuples import GetTupleElement

_SIBLINGS_TRIED = 4
_RECYCLED_BYTES = 64 << 20  # smaller arrays are not worth a variant of a kernel


@dataclass(frozen=True)
class FusedGraph:
    """A computation and its graph of fusions, whose nodes are in an order that its edges allow."""

    computation: Computation
    fusions: nx.DiGraph[Fusion]
    alternating: frozenset[str]  # the state whose new value needs memory of its own


def fuse(
    computation: Computation,
    rule_of: Callable[[Op], FusionRule],
    may_alternate: bool = False,
    is_body: bool = False,
) -> FusedGraph:
    """Group the nodes into fusions, as far as their families' rules allow.

    A loop's body `may_alternate` between two buffers for a carry, which saves copying it back.
    If it `is_body`, every other result has memory of its own.
    """
    fuser, dag, live = _Fuser(computation, rule_of), computation.dag, set(computation.live_nodes())

    def can_wait(root: int) -> bool:
        """A write in place that nothing reads can wait until all have read the old rows."""
        return dag[root].op.writes_in_place and live.isdisjoint(dag.users(root))

    for root in sorted(choose_roots(computation), key=can_wait):
        if isinstance(dag[root].op, GetTupleElement):
            fuser.attach(root)
        else:
            fuser.add(root)
            fuser.merge(root)
    return fuser.finish(may_alternate, recycles=not (is_body or may_alternate))


class _Fuser:
    def __init__(self, computation: Computation, rule_of: Callable[[Op], FusionRule]) -> None:
        self.computation, self.dag, self.rule_of = computation, computation.dag, rule_of
        self.stored = {node for node in self.dag if self.dag[node].op.kind is Kind.STORED}
        self.results = set(computation.results)
        self.groups: dict[int, FusionGroup] = {}
        self.group_of: dict[int, int] = {}
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.order = Precedence()

    def add(self, root: int) -> None:
        """Give `root` a group of its own."""
        group = self.groups[root] = FusionGroup.of(self.dag, root, self.stored)
        producers = (self.group_of[node] for node in group.sources if node in self.group_of)
        self.order.append(root, producers)
        self.group_of[root] = root
        self.stored.add(root)
        for source in group.sources:
            self.readers[source].append(root)

    def attach(self, element: int) -> None:
        """Make an element of a tuple a member of that tuple's group."""
        (results,) = self.dag.operands(element)
        group = self.groups[results]
        self.groups[results] = replace(group, members=(*group.members, element))
        self.group_of[element] = results
        self.stored.add(element)
        if self.dag[results].type.shape:  # it has a workspace, and so runs whole
            self.results |= {results, element}

    def merge(self, root: int) -> None:
        """Join `root` to its producers, largest first, and then to other readers of the same."""
        dag, group = self.dag, self.groups[root]
        producers = [node for node in group.sources if node in self.group_of]
        producers.sort(key=lambda node: (dag[node].type.nbytes, node), reverse=True)
        for producer in producers:
            self._try_join(producer, root)
        for read in group.reads:
            padding = read.visits - dag[read.source].type.count
            is_padded = group.reduce_shape is not None and 0 < 8 * padding < read.visits
            if read.visits > 1 and (is_padded or read.is_of_same_element(dag)):
                for sibling in self.readers[read.source][-_SIBLINGS_TRIED - 1 : -1]:
                    a, b = (self.groups[self.group_of[node]] for node in (sibling, root))
                    if a.anchor is None and b.anchor is None:
                        self._try_join(sibling, root)

    def finish(self, may_alternate: bool, recycles: bool) -> FusedGraph:
        dag, updates = self.dag, dict(self.computation.updates)
        overwrites, alternating = {}, set()
        for state in [node for node in self.readers if isinstance(dag[node].op, State)]:
            if (name := dag[state].op.attributes["key"]) not in updates:
                continue
            if not self._try_in_place(state, updates[name]):
                assert not dag[updates[name]].op.writes_in_place, "lower_scatters rules this out"
                if may_alternate:
                    alternating.add(name)
                    continue
                updates[name] = self._copy_back(state, updates[name])
            overwrites[updates[name]] = state
        for write in (node for node in overwrites if dag[node].op.writes_in_place):
            self._try_absorb(write)
        fusions = {}
        for key in self.order.in_order():
            group = self.groups[key]
            writes = tuple(node for node in group.members if self._is_written(node))
            own = {
                node: overwrites[node] for node in writes if overwrites.get(node) in group.sources
            }
            own |= self._recycled(key, writes) if recycles else {}
            fusions[key] = Fusion(dag, group, writes, own)
        edges = nx.relabel_nodes(self.order.nx, fusions)
        graph: nx.DiGraph[Fusion] = nx.DiGraph()
        graph.add_nodes_from(frugal_order(list(fusions.values()), edges, self.results))
        graph.add_edges_from(edges.edges)
        return FusedGraph(
            Computation(dag, self.computation.outputs, updates), graph, frozenset(alternating)
        )

    def _rule(self, group: FusionGroup) -> FusionRule:
        return self.rule_of(self.dag[group.leader].op)

    def _try_join(self, first: int, second: int) -> None:
        keep, drop = self.group_of[first], self.group_of[second]
        a, b = self.groups[keep], self.groups[drop]
        if keep == drop or any(self.dag[each.leader].op.is_stored for each in (a, b)):
            return
        pairs = [(b, a) if a.is_map else (a, b)]
        pairs += [(b, a)] if a.reduce_shape and b.reduce_shape else []
        if owner := next((x for x, y in pairs if self._rule(x).admits(self.dag, x, y)), None):
            self._try_replace(keep, drop, owner)

    def _try_absorb(self, write: int) -> None:
        """Join a write in place to what computes its rows, last, so as to hinder no order."""
        (*_, rows), dag, group = self.dag.operands(write), self.dag, self.groups[write]
        for node in (x for x in dag.back_to(self.stored, [rows]) if x in self.group_of):
            if (keep := self.group_of[node]) != write and self.group_of[write] == write:
                owner = self._rule(group).owner_of_write(dag, group, self.groups[keep], self.stored)
                if owner is not None:
                    self._try_replace(keep, write, owner)

    def _try_replace(self, keep: int, drop: int, owner: FusionGroup) -> None:
        both = self.groups[keep].joined(self.groups[drop], owner, self.dag)
        if both is not None and self.order.try_merge(keep, drop):
            self.group_of.update(dict.fromkeys(self.groups.pop(drop).members, keep))
            self.groups[keep] = both

    def _recycled(self, key: int, writes: Sequence[int]) -> dict[int, int]:
        """Pair large results with like arrays that nothing else reads, whose memory they take."""
        dag, group = self.dag, self.groups[key]
        spent = {
            (dag[x].type.count, dag[x].type.dtype): x
            for x in (group.sources if group.anchor is None else ())
            if dag[x].type.nbytes >= _RECYCLED_BYTES
            and x in self.group_of
            and x not in self.results
            if self._groups_reading(x) == [key] and self._reads_before_writing(group, x)
        }
        kinds = {x: (dag[x].type.count, dag[x].type.dtype) for x in writes if x not in self.results}
        return {node: spent.pop(kind) for node, kind in kinds.items() if kind in spent}

    def _is_written(self, node: int) -> bool:
        own = self.group_of[node]
        readers = self.readers.get(node, ())
        return node in self.results or any(self.group_of[reader] != own for reader in readers)

    def _groups_reading(self, state: int) -> list[int]:
        return list(dict.fromkeys(self.group_of[reader] for reader in self.readers[state]))

    def _try_in_place(self, state: int, new: int) -> bool:
        """Order `new` after all the readers of `state`, if it can be written over it."""
        writer, others = self.group_of[new], self._groups_reading(state)
        is_safe = self._rule(self.groups[writer]).can_overwrite(self.dag, state, new)
        if is_safe is None:
            is_safe = self._reads_before_writing(self.groups[writer], state)
        return is_safe and all(self.order.try_order(x, writer) for x in others if x != writer)

    def _copy_back(self, state: int, new: int) -> int:
        """Add a copy of `new`, made after all the readers of `state`."""
        readers, pin = self._groups_reading(state), self.groups[self.group_of[new]].pin
        copy = self.dag.add(Copy(), [new], self.dag[state].site.on(pin))
        self.add(copy)
        self.results.add(copy)
        for reader in readers:
            self.order.try_order(reader, copy)
        return copy

    def _reads_before_writing(self, group: FusionGroup, state: int) -> bool:
        """Whether each element of `state` matters only to the thread that will overwrite it."""
        dag = self.dag
        reads = [read for read in group.reads if read.source == state]
        if reads and dag[state].type.count != group.elements:
            # All the threads of a row read its value, and a slow one may still be storing.
            full = (node for node in group.members if dag[node].type.count == group.elements)
            if any(map(self._is_written, full)):
                return False
        return all(read.is_of_same_element(dag) for read in reads)
