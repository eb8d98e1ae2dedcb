"""The op graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import networkx as nx

from graphc.ir.op import Op
from graphc.ir.site import Site
from graphc.ir.types import TensorType


@dataclass(frozen=True)
class Node:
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
        self.nx: nx.MultiDiGraph[int] = nx.MultiDiGraph()
        # Passes read these far more often than networkx's views can afford. No edge ever changes.
        self._nodes: list[Node] = []
        self._operands: dict[int, list[int]] = {}

    def add(self, op: Op, operands: Sequence[int], site: Site) -> int:
        type_ = op.infer(*(self[operand].type for operand in operands))
        self.nx.add_node(node := len(self._nodes))
        loops = op.loops(frozenset().union(*(self[operand].loops for operand in operands)))
        self._nodes.append(Node(op, type_, site, loops))
        for slot, operand in enumerate(operands):
            self.nx.add_edge(operand, node, key=slot)
        return node

    def replace_op(self, node: int, op: Op) -> None:
        self._nodes[node] = replace(self[node], op=op)

    def operands(self, node: int) -> list[int]:
        if node not in self._operands:
            edges = sorted((slot, x) for x, slots in self.nx.pred[node].items() for slot in slots)
            self._operands[node] = [source for _, source in edges]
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
                pending += (fresh := set(self.operands(node)) - found)
                found |= fresh
        return sorted(found)

    def affected_by(self, nodes: Iterable[int]) -> set[int]:
        """`nodes` and their descendants."""
        return {node for layer in nx.bfs_layers(self.nx, list(set(nodes))) for node in layer}

    def __getitem__(self, node: int) -> Node:
        return self._nodes[node]

    def __iter__(self) -> Iterator[int]:
        return iter(self.nx)

    def __len__(self) -> int:
        return len(self.nx)


@dataclass(frozen=True)
class Computation:
    """A pure function: the nodes that it returns, and the new value of each state it updates."""

    dag: Dag
    outputs: tuple[int, ...]
    updates: Mapping[str, int] = field(default_factory=dict)

    @property
    def results(self) -> tuple[int, ...]:
        return (*self.outputs, *self.updates.values())

    def live_nodes(self) -> list[int]:
        return self.dag.needed_by(self.results)

    def verify(self) -> None:
        """Raise `AssertionError` if a pass has broken the graph."""
        dag = self.dag
        for node in self.live_nodes():
            slots = sorted(slot for _, _, slot in dag.nx.in_edges(node, keys=True))
            assert slots == list(range(len(slots))), f"%{node} has operand slots {slots}"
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
