"""The driver that passes share: copy a computation, letting a rule replace any node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.site import Site
from graphc.ops.core import Builder, Value
from graphc.ops.tuples import GetTupleElement

# What a rule puts in place of a node: a value, or for a tuple those of its elements that are used.
# None keeps the node as it is.
Replacement: TypeAlias = Value | Sequence[Value] | Mapping[int, Value] | None
Rule: TypeAlias = Callable[[Builder, Op, Sequence[Value]], Replacement]  # of the new operands


@dataclass
class Draft:
    """A computation that a pass is still adding to."""

    graph: Builder
    outputs: list[Value]
    updates: dict[str, Value]

    def finish(self) -> Computation:
        updates = {name: value.node for name, value in self.updates.items()}
        return Computation(self.graph.dag, tuple(value.node for value in self.outputs), updates)


class CseBuilder(Builder):
    """A builder that eliminates common subexpressions (CSE), among nodes on one context."""

    def __init__(self) -> None:
        super().__init__()
        self._existing: dict[tuple[Any, ...], Value] = {}

    def apply(self, op: Op, *operands: Value) -> Value:
        pin = None if op.kind is Kind.STORED or self.site is None else self.site.context
        key = (op.text, pin, *[operand.node for operand in operands])
        if key not in self._existing:
            self._existing[key] = self.make(op, operands)
        return self._existing[key]

    def make(self, op: Op, operands: Sequence[Value]) -> Value:
        return super().apply(op, *operands)


def rewrite(
    computation: Computation,
    rule: Rule | None = None,
    into: Builder | None = None,
    pins: Mapping[Any, int] | None = None,
) -> Draft:
    """Copy the nodes that the results need, which is all that removing dead code takes."""

    def node_rule(graph: Builder, node: int, operands: Sequence[Value]) -> Replacement:
        return rule(graph, computation.dag[node].op, operands) if rule else None

    return rewrite_nodes(computation, node_rule, into, pins)


def rewrite_nodes(
    computation: Computation,
    rule: Callable[[Builder, int, Sequence[Value]], Replacement],
    into: Builder | None = None,
    pins: Mapping[Any, int] | None = None,
    first: Sequence[int] = (),
) -> Draft:
    """Like `rewrite`, for a rule that looks at the old node. What `first` needs is copied first."""
    graph, dag = Builder() if into is None else into, computation.dag
    copies: dict[int, Any] = {}
    for node in dict.fromkeys(dag.needed_by(first) + computation.live_nodes()):
        (op, _, site, _), operands = dag[node], [copies[x] for x in dag.operands(node)]
        if isinstance(op, GetTupleElement) and not isinstance(operands[0], Value):
            copies[node] = operands[0][op.number]
            continue
        with graph.building(site if pins is None else site.on(pins.get(site.context)), operands):
            replacement = rule(graph, node, operands)
            copies[node] = graph.apply(op, *operands) if replacement is None else replacement
    updates = {name: copies[node] for name, node in computation.updates.items()}
    return Draft(graph, [copies[node] for node in computation.outputs], updates)


def compiler_site(operation: str) -> Site:
    """Return a site for nodes that no line of the user's asked for."""
    return Site(operation, "graphc")
