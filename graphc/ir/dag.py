"""The op graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import UnionType
from typing import NamedTuple

import networkx as nx

from graphc.ir.op import Op
from graphc.ir.site import Site
from graphc.ir.types import TensorType

_NO_LOOPS = frozenset[str]()  # shared, since even an empty set is larger than a node


class Node(NamedTuple):
    op: Op
    type: TensorType
    site: Site
    loops: frozenset[str]  # the scans in whose bodies it lies


class Dag:
    """Ops in a `MultiDiGraph`, whose edge keys are operand slots.

    Nodes are numbered as they are added, after their operands, so numeric order is a
    topological order.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._operands: list[list[int]] = []
        self._graph: nx.MultiDiGraph[int] = nx.MultiDiGraph()
        self._taken = 0  # the nodes that are in it with their edges, which an interrupt can part

    @property
    def nx(self) -> nx.MultiDiGraph[int]:
        """It takes in new nodes when it is asked for. Most of a pass's drafts never are."""
        if fresh := range(self._taken, len(self)):
            self._graph.add_nodes_from(fresh)
            for node in fresh:
                for slot, operand in enumerate(self._operands[node]):
                    self._graph.add_edge(operand, node, key=slot)
            self._taken = fresh.stop
        return self._graph

    def add(
        self, op: Op, operands: Sequence[int], site: Site, type_: TensorType | None = None
    ) -> int:
        """Add a node. Its type is inferred, unless the caller knows it."""
        nodes, loops = self._nodes, _NO_LOOPS
        for operand in operands:
            if own := nodes[operand].loops:
                loops |= own
        type_ = type_ or op.infer(*[nodes[operand].type for operand in operands])
        self._operands[len(nodes) :] = [list(operands)]  # over what an interrupt has left
        nodes.append(Node(op, type_, site, op.loops(loops)))
        return len(nodes) - 1

    def replace_op(self, node: int, op: Op) -> None:
        self._nodes[node] = self[node]._replace(op=op)

    def operands(self, node: int) -> list[int]:
        return self._operands[node]

    def users(self, node: int) -> list[int]:
        return list(self.nx.successors(node))

    def needed_by(self, nodes: Iterable[int]) -> list[int]:
        """`nodes` and their ancestors, in topological order."""
        return self.back_to((), nodes)

    def back_to(self, stops: Container[int], nodes: Iterable[int]) -> list[int]:
        """`nodes` and their ancestors as far as the first `stops`, in topological order."""
        pending = list(nodes)
        found = set(pending)
        while pending:
            if (node := pending.pop()) not in stops:
                for operand in self._operands[node]:
                    if operand not in found:
                        found.add(operand)
                        pending.append(operand)
        return sorted(found)

    def affected_by(self, nodes: Iterable[int]) -> set[int]:
        """`nodes` and their descendants."""
        return {node for layer in nx.bfs_layers(self.nx, list(set(nodes))) for node in layer}

    def __getitem__(self, node: int) -> Node:
        return self._nodes[node]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._nodes)


@dataclass(frozen=True)
class Computation:
    """A pure function: the nodes that it returns, and the new value of each state it updates."""

    dag: Dag
    outputs: tuple[int, ...]
    updates: Mapping[str, int] = field(default_factory=dict)

    @property
    def results(self) -> tuple[int, ...]:
        return (*self.outputs, *self.updates.values())

    @cached_property
    def _live(self) -> list[int]:
        return self.dag.needed_by(self.results)

    def live_nodes(self) -> list[int]:
        return self._live

    def has(self, kinds: type[Op] | UnionType) -> bool:
        return any(isinstance(self.dag[node].op, kinds) for node in self._live)

    def verify(self) -> None:
        """Raise `AssertionError` if a pass has broken the graph."""
        dag = self.dag
        for node in self.live_nodes():
            operands = dag.operands(node)
            assert all(operand < node for operand in operands), f"%{node} precedes an operand"
            inferred = dag[node].op.infer(*(dag[operand].type for operand in operands))
            assert inferred == dag[node].type, f"%{node} is {dag[node].type}, not {inferred}"

    def __str__(self) -> str:
        numbers = {node: f"%{number}" for number, node in enumerate(self.live_nodes())}
        lines = []
        for node, number in numbers.items():
            operands = ", ".join(numbers[operand] for operand in self.dag.operands(node))
            lines.append(f"{number}: {self.dag[node].type} = {self.dag[node].op}({operands})")
        lines += [f"{name} <- {numbers[node]}" for name, node in self.updates.items()]
        lines.append(f"return {', '.join(numbers[node] for node in self.outputs)}")
        return "\n".join(lines)
