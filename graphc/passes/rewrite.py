"""The driver that passes share: copy a computation, letting a rule replace any node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphc.ir.dag import Computation
from graphc.ir.op import Kind, Op
from graphc.ir.site import Site
from graphc.ir.types import TensorType
from graphc.ops.core import Builder, Value
from graphc.ops.tuples import GetTupleElement

# What a rule puts in place of a node: a value, or for a tuple those of its elements that are used.
# None keeps the node as it is.
Replacement: TypeAlias = Value | Sequence[Value] | Mapping[int, Value] | None
Rule: TypeAlias = Callable[[Builder, Op, Sequence[Value]], Replacement]  # of the new operands
NodeRule: TypeAlias = Callable[[Builder, int, Sequence[Value]], Replacement]  # and the old node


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

    def apply_typed(self, op: Op, operands: Sequence[Value], type_: TensorType | None) -> Value:
        pin = None if self.site is None or op.kind is Kind.STORED else self.site.context
        key = (op.text, pin, *[operand.node for operand in operands])
        if (value := self._existing.get(key)) is None:
            value = self._existing[key] = self.make(op, operands, type_)
        return value

    def make(self, op: Op, operands: Sequence[Value], type_: TensorType | None) -> Value:
        return super().apply_typed(op, operands, type_)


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
    rule: NodeRule,
    into: Builder | None = None,
    pins: Mapping[Any, int] | None = None,
    first: Sequence[int] = (),
) -> Draft:
    """Like `rewrite`, for a rule that looks at the old node. What `first` needs is copied first."""
    graph, dag = Builder() if into is None else into, computation.dag
    copies: dict[int, Any] = {}
    retyped = set[int]()  # the nodes whose copies have other types
    for node in dict.fromkeys(dag.needed_by(first) + computation.live_nodes()):
        (op, type_, site, _), sources = dag[node], dag.operands(node)
        operands = [copies[x] for x in sources]
        if isinstance(op, GetTupleElement) and not isinstance(operands[0], Value):
            copy = operands[0][op.number]
        else:
            with graph.building(
                site if pins is None else site.on(pins.get(site.context)), operands
            ):
                if (copy := rule(graph, node, operands)) is None:
                    copy = graph.apply_typed(
                        op, operands, type_ if retyped.isdisjoint(sources) else None
                    )
        copies[node] = copy
        if not (isinstance(copy, Value) and (copy.type is type_ or copy.type == type_)):
            retyped.add(node)
    updates = {name: copies[node] for name, node in computation.updates.items()}
    return Draft(graph, [copies[node] for node in computation.outputs], updates)


def compiler_site(operation: str) -> Site:
    """Return a site for nodes that no line of the user's asked for."""
    return Site(operation, "graphc")
